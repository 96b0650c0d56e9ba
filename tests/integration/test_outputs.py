"""Jobs evaluate every output as the caller receives it, and also the scores that precede a discrete decision."""

import numpy as np
import onnxruntime
import pytest
from numpy.random import default_rng
from sklearn import metrics

import swishpress
from bench.harness import compute_output_distance, compute_rms, predict_outputs
from bench.workloads import write_onnx_graph
from swishpress.graph.loading import load_model
from tests.helpers.assertions import decode_test_mask
from tests.helpers.evaluation import evaluate_candidate
from tests.helpers.graphs import write_mlp_with_nodes

CONSTANTS = {
    "half": np.float32(0.5),
    "plus": np.float32(1),
    "minus": np.float32(-1),
    "second": np.int64(1),
    "two": [2],
}
FLAG_ABOVE_THRESHOLD = ["g = Greater(p, threshold)", "y = Cast<to=1>(g)"]


def write_mlp_with_head(directory, head_nodes, outputs, **constants):
    """Write an MLP whose `head_nodes` compute `outputs` from `h3`, its last hidden layer of width 24.

    Return the model's path, the dataset's path and the input rows.
    """
    return write_mlp_with_nodes(directory, ["m = Identity(h2)"], head_nodes, outputs, **constants)


def write_mlp_with_postprocessing(directory, nodes, outputs, **constants):
    """Like `write_mlp_with_head`, but `nodes` read `z`, the four columns of a linear output layer."""
    return write_mlp_with_head(directory, ["z = MatMul(h3, w3)", *nodes], outputs, **CONSTANTS | constants)


def write_flag_model(directory, bias, flag_nodes):
    """Write a model whose `flag_nodes` compute `y` from `p = sigmoid(1.5 * x[:, 0] + bias)` and `threshold = 0.1`."""
    nodes = ["h = MatMul(x, w0)", "k = Identity(h)", "s = MatMul(k, w1)", "z = Add(s, bias)", "p = Sigmoid(z)"]
    initializers = CONSTANTS | {
        "w0": np.float32([[1, 1], [0, 0]]),
        "w1": np.float32([[1], [0.5]]),
        "bias": np.float32(bias),
        "threshold": np.float32(0.1),
    }
    signature = "(float[n,2] x) => (float[n,1] y)"
    return write_onnx_graph(directory / f"{bias}.onnx", signature, [*nodes, *flag_nodes], initializers)


@pytest.mark.parametrize(
    ("nodes", "outputs", "expected_heads", "expected_decisions"),
    [
        (["y = Greater(z, half)"], "bool[n,4] y", ["z"], ["y"]),
        (["p = Sigmoid(z)", "g = Greater(p, half)", "y = Cast<to=1>(g)"], "float[n,4] y", ["p"], ["y"]),
        (["g = Less(z, half)", "y = Where(g, plus, minus)"], "float[n,4] y", ["z"], ["y"]),
        (["y = Sign(z)"], "float[n,4] y", ["z"], ["y"]),
        (["y = Hardmax(z)"], "float[n,4] y", ["z"], ["y"]),
        (["y = Round(z)"], "float[n,4] y", ["z"], ["y"]),
        (["y = Cast<to=7>(z)"], "int64[n,4] y", ["z"], ["y"]),
        (["top = ArgMax<axis=1>(z)", "y = Cast<to=1>(top)"], "float[n,1] y", ["z"], ["y"]),
        (["best, y = TopK(z, two)"], "int64[n,2] y", ["z"], ["y"]),
        (["p = Softmax(z)", "y = ArgMax<axis=1>(z)"], "int64[n,1] y, float[n,4] p", ["p"], ["y"]),
        (
            ["p = Softmax(z)", "q = Gather<axis=1>(p, second)", "y = Greater(q, half)"],
            "float[n,4] p, bool[n] y",
            ["p"],
            ["y"],
        ),
        (["s = Sign(z)", "y = Concat<axis=1>(z, s)"], "float[n,8] y", ["z"], ["s"]),
        (["p = Softmax(z)", "l = Log(p)", "y = Multinomial(l)"], "int32[n,1] y", ["p"], ["y"]),
        (["noise = RandomNormalLike(z)", "y = Add(z, noise)"], "float[n,4] y", ["y", "z"], []),
        (["y = Identity(z)", "copy = Identity(y)"], "float[n,4] y, float[n,4] copy", ["y"], []),
    ],
)
def test_compress_with_postprocessing_checks_scores_and_decisions(
    tmp_path, nodes, outputs, expected_heads, expected_decisions
):
    model_path, dataset, _ = write_mlp_with_postprocessing(tmp_path, nodes, outputs)
    model = load_model(model_path.read_bytes())
    assert model.head_names == expected_heads
    assert [decision.name for decision in model.decisions] == expected_decisions
    report = swishpress.compress(model_path, dataset).report
    checked_values = {check.metric.split(":")[-1].split("[")[0] for check in report.checks}
    assert checked_values == {*expected_heads, *expected_decisions}
    assert (report.verdict, report.warnings) == ("confirmed", [])
    assert report.distance.rms < 0.01


@pytest.mark.parametrize("offset_expression", ["Log(e)", "Clip(e, low, high)"])
def test_quality_with_offset_computed_from_inputs_includes_offset(tmp_path, offset_expression):
    nodes = [
        "columns = Gather<axis=1>(x, indices)",
        "e = Exp(columns)",
        f"offset = {offset_expression}",
        "y = Add(z, offset)",
    ]
    model, _, x = write_mlp_with_postprocessing(
        tmp_path, nodes, "float[n,4] y", indices=np.arange(4), low=np.float32(-1e6), high=np.float32(1e6)
    )
    y = predict_outputs(model.read_bytes(), x) + default_rng(1).normal(0, 0.05, (len(x), 4))
    quality = swishpress.compress(model, (x, y)).report.original.quality
    assert [quality[f"rmse:y[{index}]"] for index in range(4)] == pytest.approx([0.05] * 4, rel=0.25)


@pytest.mark.parametrize(
    ("flag_nodes", "positive_value"),
    [
        (FLAG_ABOVE_THRESHOLD, 1),
        (["g = Less(p, threshold)", "y = Cast<to=1>(g)"], 0),
        (["g = Greater(p, threshold)", "y = Where(g, minus, plus)"], -1),
    ],
)
def test_balanced_accuracy_of_flag_output_uses_threshold_in_graph(tmp_path, flag_nodes, positive_value):
    x = default_rng(0).normal(size=(30_000, 2)).astype("f")
    y = (default_rng(1).logistic(size=len(x)) < 1.5 * x[:, 0] - 5).astype(int)
    original = write_flag_model(tmp_path, -5, flag_nodes)
    candidate = write_flag_model(tmp_path, -5.6, flag_nodes)
    report = swishpress.compress(original, (x, y), goal="smallest", time_budget=1e-9).report
    test_mask = decode_test_mask(report.data.held_out_mask, len(x))

    def compute_balanced_accuracy(model):
        flags = predict_outputs(model.read_bytes(), x[test_mask])[:, 0]
        return metrics.balanced_accuracy_score(y[test_mask], flags == positive_value)

    original_score = compute_balanced_accuracy(original)
    assert report.original.quality["balanced_accuracy"] == pytest.approx(original_score)
    _, checks = evaluate_candidate(original, candidate, (x, y), goal="smallest")
    assert checks["balanced_accuracy"].value == pytest.approx(original_score - compute_balanced_accuracy(candidate))
    assert checks["balanced_accuracy"].value_ratio > 1


def test_rare_flag_without_labels_is_protected_by_balanced_agreement(tmp_path):
    x = default_rng(0).normal(size=(30_000, 2)).astype("f")
    original = write_flag_model(tmp_path, -6, FLAG_ABOVE_THRESHOLD)
    candidate = write_flag_model(tmp_path, -6.6, FLAG_ABOVE_THRESHOLD)
    _, checks = evaluate_candidate(original, candidate, x, goal="smallest")
    assert checks["agreement:y"].value_ratio < 1 < checks["balanced_agreement:y"].value_ratio


@pytest.mark.parametrize("output_node", ["y = Log(p)", "y = Mul(p, hundred)"])
def test_score_that_is_neither_logit_nor_probability_is_evaluated_by_distance(tmp_path, output_node):
    nodes = ["s = MatMul(h3, column)", "p = Sigmoid(s)", output_node]
    column = default_rng(1).normal(size=(24, 1)).astype("f")
    model, _, x = write_mlp_with_head(tmp_path, nodes, "float[n,1] y", column=column, hundred=np.float32(100))
    scores = predict_outputs(model.read_bytes(), x)[:, 0]
    y = (scores > np.median(scores)).astype(int)
    report = swishpress.compress(model, (x, y)).report
    assert (report.task, report.checks[0].metric, report.warnings) == ("imitation", "distance", [])


def test_rounded_output_is_scored_against_labels(tmp_path):
    model, _, x = write_mlp_with_postprocessing(tmp_path, ["y = Round(z)"], "float[n,4] y")
    rounded = predict_outputs(model.read_bytes(), x)
    y = rounded + default_rng(1).normal(0, 0.2, (len(x), 4))
    report = swishpress.compress(model, (x, y)).report
    test_mask = decode_test_mask(report.data.held_out_mask, len(x))
    assert report.original.quality["rmse:y[0]"] == pytest.approx(compute_rms((rounded - y)[test_mask, 0]))


def test_layers_after_random_node_are_compressed_and_evaluated_with_same_noise(tmp_path):
    model, dataset, _ = write_mlp_with_nodes(tmp_path, ["noise = RandomNormalLike(h2)", "m = Add(h2, noise)"])
    report = swishpress.compress(model, dataset).report
    assert [layer.rank for layer in report.layers] == [None, 8, 8, None]
    assert (report.checks[0].metric, report.warnings) == ("distance:y[0]", [])
    assert report.distance.rms < 0.01


@pytest.mark.parametrize("auxiliary_width", [3, 6])
def test_search_with_labels_for_second_output_keeps_label_assignment(tmp_path, auxiliary_width):
    auxiliary_weights = default_rng(1).normal(size=(24, auxiliary_width)).astype("f")
    model, _, x = write_mlp_with_head(
        tmp_path,
        ["auxiliary = MatMul(h3, auxiliary_weights)", "y = MatMul(h3, class_weights)"],
        f"float[n,{auxiliary_width}] auxiliary, float[n,3] y",
        auxiliary_weights=auxiliary_weights,
        class_weights=auxiliary_weights[::-1, :3].copy(),
    )
    auxiliary_outputs, logits = onnxruntime.InferenceSession(model).run(None, {"x": x})
    result = swishpress.compress(model, (x, logits.argmax(1)), goal="smallest", tolerance=0.2, time_budget=1e-9)
    assert compute_output_distance(predict_outputs(result.model, x), auxiliary_outputs) < 0.2
    assert result.report.original.quality["accuracy"] == 1
    assert result.report.delivered.tuning.distance_after < 1.5 * result.report.distance.rms
