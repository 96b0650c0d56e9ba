"""Whole jobs on files from real exporters, and on published models."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import swishpress
from bench.harness import compute_rms
from swishpress.cli import main
from swishpress.execution.runner import OnnxRunner
from swishpress.files import File
from swishpress.graph.loading import analyze_model
from swishpress.graph.protos import serialize_to_bytes
from swishpress.importers.model_file import read_model
from swishpress.targets.sessions import open_session
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.workloads import save_npz

pytestmark = pytest.mark.slow

CASE_FILES = Path(__file__).parents[3].glob("shared/models/exporters/*/case.json")
CASE_NAMES = sorted(path.parent.name for path in CASE_FILES)
# The number of rows in each case's check.npz.
CHECK_ROW_COUNT = 200
# The error code and a fragment of the detail.
EXPECTED_REFUSALS = {
    "refuse_lfs_pointer": ("invalid_model", "Git LFS"),
    "refuse_missing_side_file": ("invalid_model", "model.onnx.data"),
    "refuse_nan_weight": ("invalid_model", "NaN"),
    "refuse_one_hidden_layer": ("unsupported_model", "no hidden-to-hidden matrix"),
    "refuse_residual_state_dict": ("dataset_mismatch", "run as a plain chain with swish, do not fit the labels"),
    "refuse_tree_ensemble": ("unsupported_model", "no dense layer"),
    "refuse_truncated": ("invalid_model", "truncated or damaged file"),
}
PUBLISHED_MULTIPLICATIONS = {
    "mujoco_go1_swish.onnx": 191_488,
    "mlagents_ragdoll_walker_swish.onnx": 70_528,
    "mlagents_volleyball_swish.onnx": 71_168,
    "isaaclab_g1_elu.onnx": 413_312,
    "qlknn_fusion_tanh.onnx": 73_150,
    "keras_housing_relu.onnx": 327_712,
    "neuralfoil_xxlarge_silu_ckpt.pth": 319_232,
    "booster_t1_elu_torchscript.pt": 62_720,
}


def compute_check_outputs(onnx_bytes, check_arrays):
    """Return the tensor outputs for the inputs `in0`, `in1`, ... in `check_arrays`."""
    session = open_session(onnx_bytes, threads=1)
    inputs = {spec.name: check_arrays[f"in{index}"] for index, spec in enumerate(session.get_inputs())}
    batch_axis = session.get_inputs()[0].shape[0]
    batch_size = batch_axis if isinstance(batch_axis, int) else CHECK_ROW_COUNT
    calls = [
        session.run(None, {name: values[start : start + batch_size] for name, values in inputs.items()})
        for start in range(0, CHECK_ROW_COUNT, batch_size)
    ]
    return [np.concatenate(batches) for batches in zip(*calls, strict=True) if isinstance(batches[0], np.ndarray)]


@pytest.mark.parametrize("name", CASE_NAMES or ["none found"])
def test_compress_exporter_case_gives_expected_outcome(shared_directory, name):
    case_directory = shared_directory / "models/exporters" / name
    case = json.loads((case_directory / "case.json").read_text())
    model = case_directory / case["model"]
    dataset = case_directory / "data.npz"
    if case["expect"] == "refuse":
        code, expected_message = EXPECTED_REFUSALS[name]
        assert expected_message in assert_compress_raises(code, model, dataset, tolerance=0.1).detail
        return

    try:
        result = swishpress.compress(model, dataset, tolerance=0.1, **case["form"])
    except swishpress.SwishpressError as error:
        assert "set activation" in error.detail
        assert "activation" not in case["form"]
        result = swishpress.compress(model, dataset, tolerance=0.1, activation="swish", **case["form"])

    report = result.report
    assert report.compressed.multiplications < report.original.multiplications == case["multiplications"]
    onnx.checker.check_model(result.model, full_check=True)
    if name.startswith("onnx"):
        assert describe_model_interface(result.model) == describe_model_interface(model.read_bytes())
    with np.load(case_directory / "check.npz") as check_arrays:
        for index, actual in enumerate(compute_check_outputs(result.model, check_arrays)):
            expected = check_arrays[f"out{index}"]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert compute_rms(actual.astype(float) - expected) <= 0.15 * expected.astype(float).std()
    # Converting a PyTorch program a second time would take longer than the rest of the test.
    if "The PyTorch model was read" not in " ".join(report.assumptions):
        last_line = CliRunner().invoke(main, ["inspect", str(model)]).output.splitlines()[-1]
        assert last_line.split() == ["total", f"{case['multiplications']:,}", f"{report.compressed.multiplications:,}"]


def generate_rows(model, row_count, generator):
    """Return rank-6 rows, correlated as observations are, in the range that a built-in normalizer expects."""
    inverse_operations = {"Sub": np.add, "Div": np.multiply, "Mul": np.divide}
    factors = generator.normal(size=(row_count, 6))
    rows = {}
    for graph_input in model.onnx.graph.inputs:
        values = factors @ generator.normal(size=(6, graph_input.shape[1])) / 6**0.5
        normalizer_nodes = []
        node = graph_input.consumers()[0]
        while node.op_type in inverse_operations and node.inputs[1] in model.constants:
            normalizer_nodes.append(node)
            node = node.outputs[0].consumers()[0]
        for node in reversed(normalizer_nodes):
            values = inverse_operations[node.op_type](values, model.constants[node.inputs[1]].numpy())
        rows[graph_input.name] = (np.ones_like(values) if "mask" in graph_input.name else values).astype(np.float32)
    return rows


@pytest.mark.parametrize(("name", "multiplications"), PUBLISHED_MULTIPLICATIONS.items())
def test_compress_published_model_preserves_outputs_on_unseen_rows(shared_directory, tmp_path, name, multiplications):
    path = shared_directory / "models/published" / name
    imported = read_model(File.from_path(path))
    model = analyze_model(imported.get_graph("swish"))
    rows = generate_rows(model, 3000, np.random.default_rng(0))
    dataset = save_npz(tmp_path, **{key: values[500:] for key, values in rows.items()})

    result = swishpress.compress(path, dataset, tolerance=0.1, activation="swish" if imported.chains else None)

    assert result.report.compressed.multiplications < result.report.original.multiplications == multiplications
    if name.endswith(".onnx"):
        assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
    unseen_rows = {key: values[:500] for key, values in rows.items()}
    expected_outputs = OnnxRunner(serialize_to_bytes(model.onnx), model.signature, model.head_names)(unseen_rows)
    actual_outputs = OnnxRunner(result.model, model.signature, model.head_names)(unseen_rows)
    for expected, actual in zip(expected_outputs.values(), actual_outputs.values(), strict=True):
        assert compute_rms(actual - expected) <= 0.15 * expected.std()


def test_compress_published_checkpoint_with_unused_tensors_is_refused(shared_directory, tmp_path):
    path = shared_directory / "models/published/options_pricer_tanh_ckpt.pth"
    error = assert_compress_raises(
        "unsupported_model", path, save_npz(tmp_path, x=np.zeros((100, 5))), activation="tanh"
    )
    assert "'input_mean', 'input_std'" in error.detail
    assert "torch.onnx.export" in error.detail
