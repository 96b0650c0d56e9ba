"""Fidelity checks: candidates that keep the original's score against the labels but not the meaning of its outputs."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import swishpress
from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp, train_network, write_mlp_onnx, write_onnx_graph
from swishpress import Code
from tests.helpers.assertions import assert_compress_raises
from tests.helpers.evaluation import evaluate_candidate

ROW_COUNT = 20_000


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def write_quadratic(path, weights, bias=0.0, interaction=0.0, output_operator="Identity"):
    """Write y = output_operator(x @ weights + bias + interaction * x[:, 0] * x[:, -1])."""
    weights = np.float32(weights).reshape(len(weights), -1)
    constants = {"w": weights, "b": np.float32(bias), "c": np.float32(interaction), "first": [0], "last": [-1]}
    nodes = [
        "z = MatMul(x, w) u = Gather<axis=1>(x, first) v = Gather<axis=1>(x, last)",
        f"uv = Mul(u, v) cuv = Mul(uv, c) s = Add(z, cuv) t = Add(s, b) y = {output_operator}(t)",
    ]
    return write_onnx_graph(path, "(float[n,{}] x) => (float[n,{}] y)".format(*weights.shape), nodes, constants)


def find_failed_checks(tmp_path, dataset, original, candidate, **options):
    """Return the failed checks by metric. `candidate` overrides `original`, the arguments of `write_quadratic`."""
    original_path = write_quadratic(tmp_path / "original.onnx", **original)
    candidate_path = write_quadratic(tmp_path / "candidate.onnx", **(original | candidate))
    _, checks = evaluate_candidate(original_path, candidate_path, dataset, goal="smallest", **options)
    return {name: check for name, check in checks.items() if check.upper > check.limit}


def sample_treated_rows(treatment):
    x = sample_normal(0, ROW_COUNT, 5)
    if treatment == "one_hot":
        x[:, 2:] = np.eye(3)[np.random.default_rng(1).integers(3, size=ROW_COUNT)]
    elif treatment != "dose":
        x[:, -1] = x[:, -1] > {"flag": 0, "rare_flag": 1.5}[treatment]
    return x


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("treatment", ["flag", "rare_flag", "dose", "one_hot"])
def test_input_effects_with_dropped_treatment_fail(tmp_path, treatment, task):
    x = sample_treated_rows(treatment)
    weights = np.array([0.7, 0.7, 0, 0, 0.1])
    labels = x @ weights + 1.5 * sample_normal(2, ROW_COUNT)
    original = {"weights": weights}
    if task == "classification":
        labels = (labels > 0).astype(int)
        original["output_operator"] = "Sigmoid"

    def scale_treatment(factor):
        return {"weights": weights * [1, 1, 1, 1, factor], "bias": 0.1 * (1 - factor) * x[:, -1].mean()}

    failed = find_failed_checks(tmp_path, (x, labels), original, scale_treatment(0))
    assert failed.keys() - {"thresholds"} == {"input_effects"}
    assert failed["input_effects"].location == "x[4]" or treatment == "one_hot"
    assert not find_failed_checks(tmp_path, (x, labels), original, scale_treatment(0.9))


def test_input_effects_with_uniform_uplift_instead_of_varying_uplift_fail(tmp_path):
    x = sample_treated_rows("flag")
    weights = np.array([0.7, 0.7, 0, 0, 0.1])
    labels = x @ weights + 0.12 * x[:, 0] * x[:, 4] + 1.5 * sample_normal(2, ROW_COUNT)
    uniform = {"weights": weights + np.array([0.06, 0, 0, 0, 0]), "interaction": 0}
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": weights, "interaction": 0.12}, uniform)
    assert {name: check.location for name, check in failed.items()} == {"input_effects": "x[4]"}


def test_input_effects_with_treatment_small_beside_other_signals_fail(tmp_path):
    x = sample_treated_rows("flag")
    weights = np.array([7, 7, 0, 0, 0.1])
    labels = x @ weights + sample_normal(2, ROW_COUNT)
    untreated = {"weights": weights * [1, 1, 1, 1, 0], "bias": 0.05}
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": weights}, untreated)
    assert {name: check.location for name, check in failed.items()} == {"input_effects": "x[4]"}


@pytest.mark.parametrize("treatment", ["flag", "price"])
def test_input_effects_with_confounded_treatment_fail(tmp_path, treatment):
    x = sample_normal(0, ROW_COUNT, 3)
    x[:, 2] = 2 * x[:, 0] + x[:, 2]
    if treatment == "flag":
        x[:, 2] = x[:, 2] > 0
    labels = x @ [0.7, 0.7, 0.1] + 1.5 * sample_normal(2, ROW_COUNT)
    slope, intercept = np.polyfit(x[:, 0], 0.1 * x[:, 2], 1)
    confounded = {"weights": [0.7 + slope, 0.7, 0], "bias": intercept}
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": [0.7, 0.7, 0.1]}, confounded)
    assert list(failed) == ["input_effects"]


def test_input_effects_with_dropped_arm_of_embedded_treatment_fail(tmp_path):
    def write_model(name, arm_effects):
        constants = {"w": np.ones((2, 1), "f"), "table": np.float32(arm_effects)[:, None]}
        nodes = ["z = MatMul(x, w) e = Gather(table, arm) y = Add(z, e)"]
        return write_onnx_graph(tmp_path / name, "(float[n,2] x, int64[n] arm) => (float[n,1] y)", nodes, constants)

    x = sample_normal(0, ROW_COUNT, 2)
    arm = np.random.default_rng(1).integers(3, size=ROW_COUNT)
    labels = x.sum(1) + 0.1 * (arm == 1) + 1.5 * sample_normal(2, ROW_COUNT)
    original = write_model("original.onnx", [0, 0.1, 0])
    candidate = write_model("candidate.onnx", [0.033] * 3)
    _, checks = evaluate_candidate(original, candidate, {"x": x, "arm": arm, "y": labels}, goal="smallest")
    assert checks["rmse"].upper < checks["rmse"].limit
    assert checks["input_effects"].value > 0.8
    assert checks["input_effects"].location == "arm"


@pytest.mark.parametrize(("features", "treatment"), [("one_hot", "flag"), ("embedding", "price")])
def test_input_effects_with_dropped_treatment_in_wide_array_fail(tmp_path, features, treatment):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 3001), np.float32)
    weights = rng.normal(size=3001)
    if features == "one_hot":
        x[:, :-1] = rng.integers(3000, size=(len(x), 1)) == np.arange(3000)
    else:
        weights /= np.sqrt(3000)
    if treatment == "flag":
        x[:, -1] = x[:, -1] > 0.5
    weights[-1] = 0.1
    dataset = (x, x @ weights + sample_normal(2, len(x)))
    untreated = {"weights": np.append(weights[:-1], 0), "bias": 0.1 * x[:, -1].mean()}
    failed = find_failed_checks(tmp_path, dataset, {"weights": weights}, untreated)
    assert failed["input_effects"].location == "x[3000]"


def test_input_effects_with_duplicate_column_may_move_to_its_copy(tmp_path):
    x = sample_normal(0, ROW_COUNT, 3)
    x[:, 2] = 2 * x[:, 1]
    labels = x.sum(1) + sample_normal(2, ROW_COUNT)
    assert not find_failed_checks(tmp_path, (x, labels), {"weights": [1, 1, 1]}, {"weights": [1, 3, 0]})


@pytest.mark.parametrize("shift", [-0.06, 0.06])
def test_bias_with_shifted_output_fails_within_rmse_tolerance(tmp_path, shift):
    x = sample_normal(0, ROW_COUNT, 3)
    labels = x.sum(1) + sample_normal(2, ROW_COUNT)
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": [1, 1, 1]}, {"bias": shift})
    assert list(failed) == ["bias"]
    assert failed["bias"].value == pytest.approx(0.06, rel=0.05)


def test_coverage_with_quantile_moved_on_low_noise_rows_fails(tmp_path):
    x = sample_normal(0, ROW_COUNT, 3)
    x[:, 2] = x[:, 2] > 0
    labels = 3 * x[:, :2].sum(1) + (0.02 + 2 * x[:, 2]) * sample_normal(2, ROW_COUNT)
    quantile = stats.norm.ppf(0.9)
    original = {"weights": [3, 3, 2 * quantile], "bias": 0.02 * quantile}
    assert list(find_failed_checks(tmp_path, (x, labels), original, {"bias": 0})) == ["coverage"]


def test_coverage_with_few_very_noisy_rows_is_checked(tmp_path):
    x = sample_normal(0, ROW_COUNT, 2)
    x[:, 1] = x[:, 1] > 2
    labels = 3 * x[:, 0] + (0.02 + 8 * x[:, 1]) * sample_normal(2, ROW_COUNT)
    quantile = stats.norm.ppf(0.65)
    original = {"weights": [3, 8 * quantile], "bias": 0.02 * quantile}
    assert list(find_failed_checks(tmp_path, (x, labels), original, {"bias": 0})) == ["coverage"]


def test_coverage_with_doubled_tail_of_extreme_quantile_fails(tmp_path):
    x = sample_normal(0, ROW_COUNT, 3)
    x[:, 2] = x[:, 2] > 0
    labels = 9 * x[:, :2].sum(1) + (0.05 + 2 * x[:, 2]) * sample_normal(2, ROW_COUNT)
    quantile = stats.norm.ppf(0.99)
    original = {"weights": [9, 9, 2 * quantile], "bias": 0.05 * quantile}
    failed = find_failed_checks(tmp_path, (x, labels), original, {"bias": 0.05 * stats.norm.ppf(0.97)})
    assert list(failed) == ["coverage"]
    assert failed["coverage"].upper < 0.015


@pytest.mark.parametrize(("statistic", "has_coverage_check"), [("median", True), ("mean", False)])
def test_coverage_with_skewed_noise_is_checked_only_for_median(tmp_path, statistic, has_coverage_check):
    x = sample_normal(0, ROW_COUNT, 3)
    labels = 3 * x.sum(1) + np.exp(sample_normal(2, ROW_COUNT))
    model = write_quadratic(tmp_path / "model.onnx", [3, 3, 3], bias=getattr(stats.lognorm(1), statistic)())
    _, checks = evaluate_candidate(model, model, (x, labels), goal="smallest")
    assert ("coverage" in checks) == has_coverage_check


def test_logit_distance_with_small_value_beside_logit_fails(tmp_path):
    x = sample_normal(0, ROW_COUNT, 3)
    weights = np.array([[0.05, 0], [0, 2], [0, 1]])
    labels = (np.random.default_rng(2).logistic(size=ROW_COUNT) < (x @ weights)[:, 1]).astype(int)
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": weights}, {"weights": weights * [0, 1]})
    assert "logit_distance" in failed


def test_logit_distance_with_row_dependent_shift_fails(tmp_path):
    x = sample_normal(0, ROW_COUNT, 4)
    weights = sample_normal(1, 4, 3)
    labels = (x @ weights + np.random.default_rng(2).gumbel(size=(ROW_COUNT, 3))).argmax(1)
    shifted = {"weights": weights + np.array([[0.5], [0], [0], [0]])}
    assert list(find_failed_checks(tmp_path, (x, labels), {"weights": weights}, shifted)) == ["logit_distance"]
    assert not find_failed_checks(tmp_path, (x, labels), {"weights": weights, "output_operator": "Softmax"}, shifted)


@pytest.mark.parametrize("column_order", [[0, 1], [1, 0]])
def test_two_task_logits_are_evaluated_separately(tmp_path, column_order):
    x = sample_normal(0, ROW_COUNT, 3)
    weights = np.array([[2, 0], [0, 2], [1, 1]])
    labels = (np.random.default_rng(2).logistic(size=ROW_COUNT) < (x @ weights)[:, 1]).astype(int)

    def find_failures(column_factors):
        original = {"weights": weights[:, column_order]}
        candidate = {"weights": (weights * column_factors)[:, column_order]}
        return list(find_failed_checks(tmp_path, (x, labels), original, candidate))

    assert find_failures([0.7, 1]) == ["logit_distance"]
    assert "auc" in find_failures([1, -1])


def test_one_versus_rest_logits_keep_each_sigmoid(tmp_path):
    x = sample_normal(0, ROW_COUNT, 3)
    weights = 0.3 * (np.eye(3) - 1 / 3)
    original = {"weights": weights, "bias": special.logit(1 / 3)}
    labels = (x @ weights * 2 / 3 + np.random.default_rng(2).gumbel(size=(ROW_COUNT, 3))).argmax(1)
    failed = find_failed_checks(tmp_path, (x, labels), original, {"bias": 0})
    assert {"log_loss:0", "log_loss:1", "log_loss:2"} <= failed.keys()
    assert "log_loss" not in failed


@pytest.mark.parametrize("has_labels", [False, True])
def test_increment_distance_with_weakened_dynamics_fails(tmp_path, has_labels):
    x = sample_normal(0, ROW_COUNT, 2)
    dynamics = 0.03 * np.array([[0, -1], [1, 0]])
    # The outputs are in the opposite order to the inputs.
    original = {"weights": (np.eye(2) + dynamics)[:, ::-1]}
    dataset = (x, x @ original["weights"] + 0.1 * sample_normal(2, ROW_COUNT, 2)) if has_labels else x
    failed = find_failed_checks(tmp_path, dataset, original, {"weights": (np.eye(2) + 0.9 * dynamics)[:, ::-1]})
    assert list(failed) == ["increment_distance:y[0]", "increment_distance:y[1]"]
    assert failed["increment_distance:y[0]"].value == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(("state_mean", "output_offset"), [(0, 0), (300, 0), (300, -273)])
def test_increment_distance_with_action_input_and_offsets_covers_state_outputs(tmp_path, state_mean, output_offset):
    def write_model(name, step):
        constants = {
            "w": np.eye(2, dtype="f"),
            "v": np.float32([[step, 1]]),
            "b": np.float32([output_offset, 0]),
        }
        nodes = ["s = MatMul(state, w) a = MatMul(action, v) z = Add(s, a) y = Add(z, b)"]
        signature = "(float[n,2] state, float[n,1] action) => (float[n,2] y)"
        return write_onnx_graph(tmp_path / name, signature, nodes, constants)

    inputs = {"state": state_mean + sample_normal(0, ROW_COUNT, 2), "action": sample_normal(1, ROW_COUNT, 1)}
    original = write_model("original.onnx", 0.03)
    _, checks = evaluate_candidate(original, write_model("candidate.onnx", 0.027), inputs, goal="smallest")
    assert [name for name, check in checks.items() if check.upper > check.limit] == ["increment_distance:y[0]"]
    assert checks["increment_distance:y[0]"].value == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("spurious_weight", [1e-5, 0.1])
def test_quality_floor_with_uninformative_column_ignores_it(tmp_path, task, spurious_weight):
    x = sample_normal(0, ROW_COUNT, 3)
    labels = np.outer(x[:, 0], [1, 0]) + sample_normal(2, ROW_COUNT, 2)
    original = {"weights": [[1, 0], [0, spurious_weight], [0, 0]]}
    if task == "classification":
        labels = (labels > 0).astype(int)
        original["output_operator"] = "Sigmoid"

    def find_failures(weights):
        return find_failed_checks(tmp_path, (x, labels), original, {"weights": weights}).keys()

    assert not {"quality_floor", "input_effects"} & find_failures([[1, 0], [0, 0], [0, 0.01]])
    assert {"quality_floor", "input_effects"} <= find_failures([[0.1, 0], [0, spurious_weight], [0, 0]])


def test_log_loss_with_label_that_never_occurs_accepts_negligible_change(tmp_path):
    x = sample_normal(0, ROW_COUNT, 2)
    labels = np.stack([x[:, 0] + sample_normal(2, ROW_COUNT) > 0, np.zeros(ROW_COUNT)], 1).astype(int)
    original = {"weights": [[1.7, 0], [0, 0.1]], "bias": [0, -12], "output_operator": "Sigmoid"}
    assert not find_failed_checks(tmp_path, (x, labels), original, {"bias": [0, -11.8]})
    assert "log_loss:y[1]" in find_failed_checks(tmp_path, (x, labels), original, {"bias": [0, -6]})


def test_quality_floor_with_weak_signal_rejects_constant(tmp_path):
    x = sample_normal(0, 4 * ROW_COUNT, 3)
    labels = 0.1 * x[:, 0] + sample_normal(2, len(x))
    failed = find_failed_checks(tmp_path, (x, labels), {"weights": [0.1, 0, 0]}, {"weights": [0, 0, 0]})
    assert "rmse" not in failed
    assert failed["quality_floor"].value == pytest.approx(1, rel=0.01)


def test_closest_below_quality_floor_fails_or_is_not_recommended(tmp_path):
    torch.manual_seed(0)
    model = write_mlp_onnx(build_swish_mlp(16, 32, 32, 8), tmp_path / "model.onnx")
    x = sample_normal(0, 2000, 16)
    options = {"goal": "closest", "max_multiplications": 30, "step_budget": 0}
    error = assert_compress_raises(Code.TOLERANCE_NOT_MET, model, x, **options)
    assert "constant prediction" in error.detail
    assert "raise max_multiplications" in error.detail
    assert "tolerance" not in error.detail + error.report.summary

    report = swishpress.compress(model, x, tolerance=2, **options).report
    assert (report.verdict, report.recommended) == ("confirmed", False)
    assert "quality floor" in report.summary
    assert "Do not ship" in report.html()


def test_closest_without_tolerance_reports_that_none_was_set(regressor):
    options = {"goal": "closest", "max_multiplications": 600, "step_budget": 0}
    report = swishpress.compress(regressor.model, regressor.dataset, **options).report
    assert report.options == options
    assert "had no tolerance to meet" in report.summary
    page = report.html()
    assert "<dt>Tolerance</dt><dd>none set</dd>" in page
    assert "within the tolerance" not in page
    assert "limit used" not in page.partition("<h2>Candidates")[2]


def test_smallest_with_quantile_forecast_keeps_coverage(tmp_path):
    x = sample_normal(0, 2 * ROW_COUNT, 4)
    means = np.sin(x[:, 0]) + x[:, 1]
    labels = means + 0.5 * sample_normal(1, len(x))
    torch.manual_seed(0)
    network = build_swish_mlp(4, 48, 48, 1)
    train_network(network, x[:8000], means[:8000] + np.float32(0.5 * stats.norm.ppf(0.8)), 20, learning_rate=0.02)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    result = swishpress.compress(model, (x[:ROW_COUNT], labels[:ROW_COUNT]), goal="smallest", step_budget=1500)
    assert result.report.warnings == []
    assert any("quantile" in note for note in result.report.assumptions)
    assert result.report.compressed.multiplications < result.report.original.multiplications / 10
    coverage = (predict_outputs(result.model, x[ROW_COUNT:])[:, 0] > labels[ROW_COUNT:]).mean()
    assert coverage == pytest.approx(0.8, abs=0.015)
