"""Whole compression jobs on graphs with unusual operators, weights and inputs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import swishpress
from bench.harness import compute_output_distance, compute_rms, list_weight_shapes, predict_outputs
from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress.graph import operators
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.contractions import build_model_bytes, list_verified_layers, sample_normal
from tests.helpers.graphs import write_mlp_with_nodes
from tests.helpers.random_graphs import RandomGraph
from tests.helpers.workloads import save_npz

IDENTITY = ["m = Identity(h2)"]


def assert_outputs_match(result, model_path, x):
    expected = predict_outputs(model_path.read_bytes(), x)
    assert compute_output_distance(predict_outputs(result.model, x), expected) < 0.01


@pytest.mark.parametrize("seed", range(200, 212))
def test_compress_random_graph_reduces_multiplications(tmp_path, seed):
    graph = RandomGraph(seed)
    model = graph.save(tmp_path / "model.onnx")
    dataset = save_npz(tmp_path, x=graph.rows(200))
    result = swishpress.compress(model, dataset, tolerance=5, step_budget=60, rank_ratio=0.15)
    multiplications = compute_model_size(load_model(result.model)).multiplications
    assert multiplications == result.report.candidates[0].multiplications
    assert multiplications < graph.multiplications
    assert result.report.warnings == []


def test_compress_with_lstm_stops_fine_tuning_at_it(tmp_path):
    gates = np.random.default_rng(1).normal(0, 0.3, (1, 96, 24)).astype("f")
    middle = ["s = Unsqueeze(h2, zero)", "all, last = LSTM<hidden_size=24>(s, gates, gates)", "m = Squeeze(last, zero)"]
    model, dataset, x = write_mlp_with_nodes(tmp_path, middle, gates=gates, zero=[0])
    result = swishpress.compress(model, dataset)
    assert [layer.rank for layer in result.report.layers] == [None, 8, 8, None]
    assert "Fine-tuning stopped at 'LSTM'" in result.report.warnings[0]
    assert_outputs_match(result, model, x)


def test_compress_with_value_captured_by_subgraph_preserves_outputs(tmp_path):
    branch = "g () => (float[n,24] out) {{ out = {}(h2) }}"
    middle = [f"m = If<then_branch={branch.format('Neg')}, else_branch={branch.format('Abs')}>(flag)"]
    model, dataset, x = write_mlp_with_nodes(tmp_path, middle, flag=True)
    assert_outputs_match(swishpress.compress(model, dataset), model, x)


def test_compress_with_incorrect_torch_operator_does_not_train_through_it(tmp_path, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Sin", lambda _, x: torch.cos(x))
    model, dataset, x = write_mlp_with_nodes(tmp_path, ["m = Sin(h2)"])
    result = swishpress.compress(model, dataset)
    assert "'Sin'" in result.report.warnings[0]
    assert_outputs_match(result, model, x)


def test_compress_with_fused_gemm_factorizes_it(tmp_path):
    fused_gemm = 'm = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(h2, matrix, bias)'
    model, dataset, x = write_mlp_with_nodes(
        tmp_path, [fused_gemm], matrix=np.full((24, 24), 0.1, "f"), bias=np.ones(24, "f")
    )
    result = swishpress.compress(model, dataset)
    assert [layer.rank for layer in result.report.layers] == [None, 8, 8, 8, None]
    assert_outputs_match(result, model, x)


def test_compress_convolutions_with_tied_weights_factorizes_the_tied_layer(tmp_path):
    values = ["x", "a0", "a1", "a2", "y"]
    nodes = []
    for index, weight_name in enumerate(["first", "tied", "tied", "last"]):
        nodes.append(helper.make_node("Conv", [values[index], weight_name], [f"z{index}"]))
        nodes.append(helper.make_node("Tanh", [f"z{index}"], [values[index + 1]]))
    matrices = {
        "first": sample_normal(24, 3) / 2,
        "tied": sample_normal(24, 4) @ sample_normal(4, 24) / 12,
        "last": sample_normal(2, 24) / 5,
    }
    kernels = {name: matrix[..., None] for name, matrix in matrices.items()}
    model_bytes = build_model_bytes(nodes, ["batch", 3, 1], 3, **kernels)
    model = tmp_path / "model.onnx"
    model.write_bytes(model_bytes)
    x = sample_normal(1000, 3, 1)
    assert list_verified_layers(model_bytes, x) == [("first", (3, 24)), ("tied", (24, 24)), ("last", (24, 2))]

    result = swishpress.compress(model, x)

    assert (result.report.original.multiplications, result.report.compressed.multiplications) == (1272, 888)
    assert describe_model_interface(result.model) == describe_model_interface(model_bytes)
    expected = predict_outputs(model_bytes, x)
    assert compute_rms(predict_outputs(result.model, x) - expected) < 0.01 * expected.std()


def test_compress_with_initializers_as_inputs_and_no_batch_axis_preserves_interface(tmp_path):
    path, dataset, _ = write_mlp_with_nodes(tmp_path, IDENTITY)
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        del value.type.tensor_type.shape.dim[0]
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, onnx.TensorProto.FLOAT, tensor.dims))
    onnx.save(model, path)
    result = swishpress.compress(path, dataset)
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
    assert result.report.compressed.bytes < result.report.original.bytes


def test_compress_already_factorized_model_lowers_ranks_until_no_gain(regressor, tmp_path):
    path = tmp_path / "compressed.onnx"
    swishpress.compress(regressor.model, regressor.dataset, rank_ratio=0.4).save(path)
    recompressed = swishpress.compress(path, regressor.dataset)
    assert list_weight_shapes(recompressed.model) == [(8, 48), *[(48, 16), (16, 48)] * 2, (48, 1)]
    assert [layer.original_rank for layer in recompressed.report.layers] == [None, 19, 19, None]
    recompressed.save(path)
    assert "already factorized" in assert_compress_raises("no_gain", path, regressor.dataset).detail


def test_compress_with_few_rows_constant_columns_and_dead_neurons_generalizes(tmp_path):
    torch.manual_seed(0)
    module = build_swish_mlp(6, 96, 96, 96, 2)
    with torch.no_grad():
        module[0].bias[:40] = -1e4
        module[2].weight[:50] = 0
        module[2].bias[:50] = 0
    x = np.random.default_rng(0).normal(size=(240, 6)).astype("f")
    x[:, :2] = [0, 7]
    model = write_mlp_onnx(module, tmp_path / "model.onnx")
    result = swishpress.compress(model, save_npz(tmp_path, x=x[:40]))
    assert [layer.rank for layer in result.report.layers] == [None, 32, 32, None]
    assert_outputs_match(result, model, x[40:])


@pytest.mark.parametrize("mask_value", [-100, 999, -1e9, -np.inf, np.inf])
@pytest.mark.parametrize(
    "mask_lines",
    [["y = Where(allowed, logits, fill)"], ["penalty = Where(allowed, zero, fill)", "y = Add(logits, penalty)"]],
)
def test_compress_with_masked_logits_measures_distance_on_unmasked_logits(tmp_path, mask_lines, mask_value):
    ending = ["logits = MatMul(h3, w3)", "flags = Gather<axis=1>(x, columns)", "allowed = Greater(flags, zero)"]
    constants = {"columns": np.arange(4), "zero": np.float32(0), "fill": np.float32(mask_value)}
    model, dataset, _ = write_mlp_with_nodes(tmp_path, IDENTITY, ending + mask_lines, **constants)
    error = assert_compress_raises("tolerance_not_met", model, dataset, rank_ratio=0.05, time_budget=1e-9)
    assert error.report.distance.rms > 0.05
    assert swishpress.compress(model, dataset).report.distance.rms < 0.01


def test_compress_with_class_labels_assigns_them_to_head_with_matching_width(tmp_path):
    model, _, x = write_mlp_with_nodes(tmp_path, IDENTITY, output="float[n,24] h3, float[n,4] y")
    labels = onnxruntime.InferenceSession(model).run(["y"], {"x": x})[0].argmax(1)
    labels[:4] = range(4)
    result = swishpress.compress(model, save_npz(tmp_path, x=x, y=labels), tolerance=0.05)
    assert result.report.original.quality["accuracy"] > 0.9


def test_compress_with_ids_in_float_input_does_not_perturb_them_out_of_range(tmp_path):
    middle = [
        "id = Gather<axis=1>(x, first)",
        "row = Cast<to=7>(id)",
        "embedding = Gather(table, row)",
        "m = Add(h2, embedding)",
    ]
    model, _, x = write_mlp_with_nodes(tmp_path, middle, first=0, table=np.zeros((5000, 24), "f"))
    x[:, 0] = np.resize([0, 2000, 4999], len(x))
    assert swishpress.compress(model, save_npz(tmp_path, x=x), tolerance=0.1).report.distance.derivative < 1


def test_compress_with_non_finite_baseline_outputs_raises_dataset_mismatch(tmp_path):
    middle = ["first = Gather<axis=1>(x, column)", "log = Log(first)", "m = Add(h2, log)"]
    model, _, _ = write_mlp_with_nodes(tmp_path, middle, column=[0])
    x = np.abs(np.random.default_rng(0).normal(size=(9000, 5))).astype("f")
    x[::2000, 0] = -999
    assert "NaN or infinity" in assert_compress_raises("dataset_mismatch", model, save_npz(tmp_path, x=x)).detail
