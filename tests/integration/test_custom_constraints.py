"""Whole jobs with the options `limits`, `segment` and `accept`."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import swishpress
from bench.harness import compute_rms, predict_outputs
from bench.workloads import build_swish_mlp, write_mlp_onnx
from examples import closed_loop
from swishpress import Code
from swishpress.reporting.text import format_comparison
from tests.helpers.assertions import assert_compress_raises, decode_test_mask
from tests.helpers.evaluation import evaluate_candidate
from tests.helpers.workloads import save_npz

FEATURE_NAMES = list("abcdefgh")


def compress_to_smallest(model, dataset, step_budget=700, **options):
    return swishpress.compress(model, dataset, goal="smallest", step_budget=step_budget, **options)


def create_data_frame(workload, **extra_columns):
    return pd.DataFrame(workload.x, columns=FEATURE_NAMES).assign(**extra_columns, y=workload.y)


def test_limit_constrains_search_and_holds_on_new_rows(classifier):
    original_classes = predict_outputs(classifier.model.read_bytes(), classifier.test_x).argmax(1)

    def compute_disagreement(result):
        return np.mean(predict_outputs(result.model, classifier.test_x).argmax(1) != original_classes)

    unconstrained = compress_to_smallest(classifier.model, classifier.dataset, tolerance=0.3, limits={})
    constrained = compress_to_smallest(
        classifier.model, classifier.dataset, step_budget=1200, tolerance=0.3, limits={"Agreement": 0.015}
    )
    assert compute_disagreement(constrained) <= 0.015 < compute_disagreement(unconstrained)
    report = constrained.report
    assert report.verdict == "confirmed"
    assert report.compressed.multiplications < report.original.multiplications / 3
    assert "and the limit on agreement, confirmed" in report.summary
    (limit_check,) = (check for check in report.checks if check.option == "limits.agreement")
    assert limit_check.change == pytest.approx(1 - report.compressed.quality["agreement"])


def test_report_without_limits_has_standard_classification_metrics(classifier):
    result = swishpress.compress(classifier.model, classifier.dataset)
    test_mask = decode_test_mask(result.report.data.held_out_mask, len(classifier.x))
    probabilities = softmax(predict_outputs(result.model, classifier.x[test_mask]), 1)
    y = classifier.y[test_mask]
    class_recalls = [(probabilities[y == label, label] >= 0.5).mean() for label in range(3)]
    quality = result.report.compressed.quality
    assert quality["recall@0.5"] == pytest.approx(np.mean(class_recalls))
    assert {"average_precision", "calibration", "precision@0.5", "agreement"} < quality.keys()
    assert result.report.original.quality["agreement"] == 1


def test_report_without_limits_has_standard_regression_metrics(regressor):
    report = swishpress.compress(regressor.model, regressor.dataset).report
    assert list(report.compressed.quality) == ["rmse", "mae", "relative_error", "p99_error"]
    assert "goal=smallest can go much further" in report.summary


def test_missed_limit_error_suggests_value_that_passes(regressor):
    options = {"rank_ratio": 0.05, "step_budget": 0, "tolerance": 100}
    error = assert_compress_raises(
        Code.TOLERANCE_NOT_MET, regressor.model, regressor.dataset, limits={"mae": 1e-5}, **options
    )
    assert "misses the limit on mae of 1e-05" in error.report.summary
    assert "goal=smallest" not in error.report.summary
    suggested_limit = float(re.search(r"raise the limit on mae to (\S*\d)", error.detail)[1])
    assert swishpress.compress(regressor.model, regressor.dataset, limits={"mae": suggested_limit}, **options).model


@pytest.mark.parametrize(
    ("workload_name", "metric", "options", "code", "expected_message"),
    [
        (
            "regressor",
            "auc",
            {},
            Code.INVALID_REQUEST,
            "does not suit this model's task, regression. Limit one of 'rmse'",
        ),
        ("classifier", "mae", {}, Code.INVALID_REQUEST, "'recall@T'"),
        ("regressor", "cosine", {"task": "imitation"}, Code.INVALID_REQUEST, "does not suit"),
        ("classifier", "recall@0.1", {"task": "imitation"}, Code.DATASET_MISMATCH, "needs classes as labels"),
    ],
)
def test_inapplicable_limit_is_rejected_in_reading_stage(
    request, workload_name, metric, options, code, expected_message
):
    workload = request.getfixturevalue(workload_name)
    updates = []
    error = assert_compress_raises(
        code, workload.model, workload.dataset, limits={metric: 1}, progress=updates.append, **options
    )
    assert expected_message in error.detail
    assert {update.stage for update in updates} == {"reading"}


def test_agreement_limit_without_labels_checks_each_sigmoid(tmp_path):
    torch.manual_seed(0)
    network = build_swish_mlp(4, 16, 3)
    x = np.random.default_rng(0).normal(size=(3000, 4)).astype(np.float32)
    network[2].bias.data[:] = torch.tensor([5, 0, 0])
    original = write_mlp_onnx(network, tmp_path / "original.onnx", "Sigmoid")
    network[2].bias.data[1] = 0.05
    candidate = write_mlp_onnx(network, tmp_path / "candidate.onnx", "Sigmoid")
    _, checks = evaluate_candidate(original, candidate, x, goal="smallest", limits={"agreement": 0.01})
    assert [checks[f"agreement:y[{index}]"].value > 0.01 for index in range(3)] == [False, True, False]


def test_segments_are_all_reported_and_small_segment_is_unconfirmed(regressor, tmp_path):
    regions = np.where(regressor.x[:, 0] < 0.3, "North, East", "South").astype(object)
    regions[:40] = "<b>Island"
    regions[40:60] = " south"
    create_data_frame(regressor, region=regions).to_csv(tmp_path / "rows.csv", index=False)
    result = compress_to_smallest(regressor.model, tmp_path / "rows.csv", segment="Region", tolerance=0.05)
    report = result.report
    assert report.data.features == FEATURE_NAMES
    assert [(segment.value, segment.verdict) for segment in report.segments] == [
        ("<b>Island", "unconfirmed"),
        ("North, East", "confirmed"),
        ("South", "confirmed"),
    ]
    assert "Region = <b>Island" in report.warnings[-1]
    assert "Region = &lt;b&gt;Island" in report.html()
    assert "Region = North, East" in format_comparison(report)
    assert sum(segment.rows for segment in report.segments) == report.data.held_out_rows

    def compute_rmse(model_bytes, x, y):
        return compute_rms(predict_outputs(model_bytes, x)[:, 0] - y)

    north_mask = decode_test_mask(report.data.held_out_mask, len(regions)) & (regions == "North, East")
    expected_rmse = compute_rmse(result.model, regressor.x[north_mask], regressor.y[north_mask])
    assert report.segments[1].compressed["rmse"] == pytest.approx(expected_rmse, rel=1e-3)
    for segment_mask in (regressor.test_x[:, 0] < 0.3, regressor.test_x[:, 0] >= 0.3):
        x = regressor.test_x[segment_mask]
        y = regressor.test_y[segment_mask]
        assert compute_rmse(result.model, x, y) <= 1.05 * compute_rmse(regressor.model.read_bytes(), x, y)


@pytest.mark.parametrize(
    ("segment_fraction", "offset"), [(0.08, 0.025), (0.01, 0.045)], ids=["large_segment", "small_segment"]
)
def test_segment_check_detects_offset_that_slice_check_allows(tmp_path, segment_fraction, offset):
    """The candidate differs by `offset` standard deviations on the rows whose last input is 1."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(6000, 3)), rng.random(6000) < segment_fraction]).astype(np.float32)
    torch.manual_seed(0)
    network = build_swish_mlp(4, 16, 16, 1)
    first_layer, hidden_layer, output_layer = network[::2]
    # Channel 0 of both hidden layers is 20 inside the segment and 0 outside. The original does not read it.
    first_layer.weight.data[0] = torch.tensor([0, 0, 0, 40])
    first_layer.bias.data[0] = -20
    hidden_layer.weight.data[:, 0] = 0
    hidden_layer.weight.data[0] = torch.eye(16)[0]
    hidden_layer.bias.data[0] = 0
    output_layer.weight.data[0, 0] = 0
    original = write_mlp_onnx(network, tmp_path / "original.onnx")
    output_layer.weight.data[0, 0] = offset * predict_outputs(original.read_bytes(), x).std() / 20
    candidate = write_mlp_onnx(network, tmp_path / "candidate.onnx")
    dataset = save_npz(tmp_path, x=x)

    evaluation, _ = evaluate_candidate(original, candidate, dataset)
    assert evaluation.is_confirmed
    evaluation, _ = evaluate_candidate(original, candidate, dataset, segment="x[3]")
    failed_checks = [(check.metric, check.location) for check in evaluation.checks if check.upper > check.limit]
    assert failed_checks == [("segments:distance", "x[3] = '1'")]


@pytest.mark.parametrize(
    ("segment", "code", "expected_message"),
    [
        ("tier", Code.DATASET_MISMATCH, "segment='tier' is not in the dataset"),
        ("x", Code.DATASET_MISMATCH, "'x[0]' to 'x[7]'"),
        ("x[0]", Code.LIMIT_EXCEEDED, "more than 1,000 different"),
    ],
)
def test_invalid_segment_column_is_rejected(regressor, segment, code, expected_message):
    assert expected_message in assert_compress_raises(code, regressor.model, regressor.dataset, segment=segment).detail


def test_segment_values_are_text_in_data_frame_and_csv(regressor, tmp_path):
    frame = create_data_frame(regressor, version=np.resize(["1.1", "1.10", None, "2.0", "2"], 3000))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for dataset in (frame, tmp_path / "rows.csv"):
        report = swishpress.compress(regressor.model, dataset, segment="version", step_budget=0, tolerance=0.1).report
        assert [segment.value for segment in report.segments] == ["", "1.1", "1.10", "2"]


def test_segment_column_may_be_input_or_label(classifier):
    frame = create_data_frame(classifier)
    frame["h"] = (frame["h"] > 0.5).astype(float)
    report = swishpress.compress(classifier.model, frame, segment=["h", "y"], target="y", tolerance=0.05).report
    assert report.data.features == FEATURE_NAMES
    assert [f"{segment.column}{segment.value}" for segment in report.segments] == ["h0", "h1", "y0", "y1", "y2"]


def test_closest_with_first_candidate_rejected_by_accept_delivers_later_candidate(regressor):
    offered_models = []

    def accept_after_first_call(model_bytes):
        offered_models.append(model_bytes)
        # A list, because `accept` may return any truthy or falsy value.
        return offered_models[1:]

    options = {"goal": "closest", "max_multiplications": 1000, "step_budget": 1200}
    result = swishpress.compress(regressor.model, regressor.dataset, accept=accept_after_first_call, **options)
    assert result.model in offered_models[1:]


def test_closed_loop_example_is_stable_only_with_accept(capsys):
    closed_loop.main()
    line_without_accept, line_with_accept = capsys.readouterr().out.splitlines()
    assert line_without_accept.endswith("falls")
    assert line_with_accept.endswith("balances")


@pytest.mark.parametrize("options", [{}, {"goal": "smallest"}, {"goal": "closest", "max_multiplications": 500}])
def test_accept_that_rejects_everything_fails_job_and_sees_each_model_once(regressor, options):
    offered_models = []
    error = assert_compress_raises(
        Code.TOLERANCE_NOT_MET,
        regressor.model,
        regressor.dataset,
        step_budget=0,
        accept=offered_models.append,
        **options,
    )
    assert "accept did not return true" in error.detail
    assert 0 < len(offered_models) == len(set(offered_models))


def test_rank_goal_with_default_result_rejected_by_accept_increases_ranks(regressor):
    default_result = swishpress.compress(regressor.model, regressor.dataset)
    result = swishpress.compress(
        regressor.model, regressor.dataset, accept=lambda model_bytes: len(model_bytes) > len(default_result.model)
    )
    assert default_result.report.compressed.multiplications < result.report.compressed.multiplications < 5040
