"""Models with embedding tables and feature interactions."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import swishpress
from bench.workloads import build_swish_mlp, write_onnx_graph
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.loading import load_model
from swishpress.graph.protos import from_proto
from swishpress.graph.restructuring import StructuralChanges
from swishpress.methods.pruning.channels import map_kept_indices, select_kept_weights
from swishpress.targets.sessions import open_session

_RNG = np.random.default_rng(0)
ROWS = {"dense": _RNG.normal(size=(500, 4)).astype(np.float32), "ids": _RNG.integers(20, size=(500, 3))}


class Dlrm(nn.Module):
    """The pairwise dot products of a dense feature vector and three embeddings feed a second MLP."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bottom = build_swish_mlp(4, 32, 32, 4)
        self.tables = nn.ModuleList(nn.Embedding(20, 4) for _ in range(3))
        self.top = build_swish_mlp(10, 32, 32, 1)
        self.register_buffer("pairs", torch.tril_indices(4, 4, -1))

    def forward(self, dense, ids):
        x = self.bottom(dense)
        vectors = torch.stack([x, *(table(ids[:, index]) for index, table in enumerate(self.tables))], 1)
        products = vectors @ vectors.transpose(1, 2)
        return self.top(torch.cat([x, products[:, self.pairs[0], self.pairs[1]]], 1))


def test_compress_live_dlrm_trains_through_gather_nd():
    result = swishpress.compress(Dlrm().eval(), ROWS, tolerance=0.3, step_budget=10)
    assert "GatherND" in {node.op_type for node in onnx.load_from_string(result.model).graph.node}
    assert not any("Fine-tuning stopped" in warning for warning in result.report.warnings)
    assert result.report.compressed.multiplications < result.report.original.multiplications


_CONCATENATED = ["u = Gather(users, user)", "i = Gather(items, item)", "joined = Concat<axis=1>(u, i)"]
_STACKED = [
    *_CONCATENATED[:2],
    "u3 = Unsqueeze(u, axes)",
    "i3 = Unsqueeze(i, axes)",
    "stacked = Concat<axis=1>(u3, i3)",
    "joined = Flatten(stacked)",
]


@pytest.mark.parametrize(
    ("lookups", "ending", "kept_indices", "remaining_tables"),
    [
        (_CONCATENATED, ["y = MatMul(h, last)"], [4, 6, 7], {"items"}),
        (_STACKED, ["y = MatMul(h, last)"], [0, 3], {"users"}),
        (_CONCATENATED, ["y = MatMul(h, last)"], [3, 4], {"users", "items"}),
        (_CONCATENATED, ["v = MatMul(h, last)", "y = Add(v, u)"], [4, 6, 7], {"users", "items"}),
    ],
    ids=["concatenated", "stacked", "partly_read", "read_elsewhere"],
)
def test_export_after_input_selection_omits_only_unread_tables(
    tmp_path, lookups, ending, kept_indices, remaining_tables
):
    shapes = {"users": (50, 4), "items": (30, 4), "scale": (8,), "first": (8, 16), "last": (16, 4)}
    weights = {name: _RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    nodes = [*lookups, "x = Mul(joined, scale)", "z = MatMul(x, first)", "h = Tanh(z)", *ending]
    signature = "(int64[n] user, int64[n] item) => (float[n,4] y)"
    path = write_onnx_graph(tmp_path / "model.onnx", signature, nodes, weights | {"axes": [1]})
    teacher = Student.from_model(load_model(path.read_bytes()), torch.device("cpu"))
    (inputs,) = (channels for channels in teacher.interpreter.channels if not channels.producers)
    kept_channels = {inputs: torch.tensor(kept_indices)}
    kept_weights = select_kept_weights(teacher, *map_kept_indices(teacher, kept_channels))
    student = teacher.restructure_graph(StructuralChanges(kept_channels), kept_weights)

    exported = onnx.load_from_string(bytes(export_student(student)))
    assert {tensor.name for tensor in exported.graph.initializer} & {"users", "items"} == remaining_tables
    rows = {"user": np.arange(30), "item": np.arange(30)}
    (actual,) = open_session(exported.SerializeToString(), 1).run(None, rows)
    for model in (student, teacher.load_descendant(from_proto(exported))):
        np.testing.assert_allclose(actual, model.run_graph(teacher.build_batch(rows))[0], atol=1e-5)
