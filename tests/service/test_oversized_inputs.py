"""Small files that declare or expand to huge contents. Each job is limited to 600 MB and four seconds."""

import io
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def serialize_graph(nodes, initializers=(), functions=()):
    x, y = (helper.make_tensor_value_info(name, 1, ["n", 8]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions, ir_version=9).SerializeToString()


def build_many_nodes():
    return serialize_graph([helper.make_node("Relu", ["x"], ["y"])] * 100_001)


def build_doubling_functions():
    def build_calls(level):
        op_type = "Relu" if level == 0 else f"f{level - 1}"
        domain = "" if level == 0 else "local"
        return [helper.make_node(op_type, [source], [target], domain=domain) for source, target in ("xh", "hy")]

    return serialize_graph(
        build_calls(40),
        functions=[
            helper.make_function("local", f"f{level}", ["x"], ["y"], build_calls(level), OPSETS) for level in range(40)
        ],
    )


def build_deep_nesting():
    model = onnx.load_model_from_string(serialize_graph([]))
    graph = model.graph
    for _ in range(100):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model.SerializeToString()


def build_huge_initializer():
    return serialize_graph(
        [helper.make_node("Relu", ["x"], ["y"])], [onnx.TensorProto(name="w", data_type=1, dims=[10**6, 10**6])]
    )


def build_huge_view():
    file = io.BytesIO()
    torch.save({"0.weight": torch.zeros(1).expand(10**5, 10**5)}, file)
    return file.getvalue()


def build_archive(member, content, declared_size=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member, content)
        archive.getinfo(member).file_size = declared_size or len(content)
    return file.getvalue()


def build_huge_array():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**10, 8)})
    return build_archive("x.npy", header.getvalue())


@pytest.mark.parametrize(
    ("field", "build_content", "expected_code", "expected_text"),
    [
        ("model", build_many_nodes, "limit_exceeded", "100,001 nodes"),
        ("model", build_doubling_functions, "limit_exceeded", "nodes; the limit is 100,000"),
        ("model", build_deep_nesting, "invalid_model", "damaged"),
        ("model", build_huge_initializer, "limit_exceeded", "bytes of weights"),
        ("model", build_huge_view, "limit_exceeded", "40,000,000,000 bytes"),
        ("model", lambda: build_archive("m/data.pkl", b"0", 2**40), "limit_exceeded", "bytes unpacked"),
        ("dataset", build_huge_array, "limit_exceeded", "bytes in one array"),
        ("dataset", lambda: build_archive("xl/workbook.xml", b"0", 2**40), "limit_exceeded", "bytes unpacked"),
        ("dataset", lambda: (b"1," * 200_000 + b"1\n") * 2, "limit_exceeded", "100,000 columns"),
    ],
)
def test_job_with_oversized_input_fails_within_memory_and_time_limits(
    authenticated_service, regressor, tmp_path, field, build_content, expected_code, expected_text
):
    (tmp_path / "file").write_bytes(build_content())
    files = {"model": regressor.model, "dataset": regressor.dataset, field: tmp_path / "file"}
    error = authenticated_service.run_job(**files, time_budget=1)["error"]
    assert error["code"] == expected_code
    assert expected_text in error["detail"]
