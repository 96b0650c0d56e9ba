"""The budgets `max_bytes`, `max_multiplications` and `max_latency_ms`, under goal=closest and under other goals."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest

import swishpress
from bench.harness import count_multiplications, predict_outputs
from bench.workloads import export_network
from swishpress import Code
from swishpress.search import selection
from swishpress.search.constraints import ServingWorkload
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.evaluation import evaluate_candidate
from tests.helpers.jobs import compute_unseen_loss, list_initializer_types


def run_closest_job(example, **options):
    return swishpress.compress(example.model, example.dataset, **{"goal": "closest", "step_budget": 1300} | options)


def test_closest_fills_budget_and_reports_least_confirmed_tolerance(regressor, tmp_path):
    untrained = run_closest_job(regressor, max_multiplications=120, step_budget=0)
    result = run_closest_job(regressor, max_multiplications=120, step_budget=2000)
    report = result.report
    assert 90 < count_multiplications(result.model) <= 120
    assert compute_unseen_loss(regressor, result) <= report.tolerance < untrained.report.tolerance / 2
    assert report.verdict == "confirmed"
    assert report.tolerance_confirmed == report.tolerance
    assert f"tolerance of {report.tolerance:g}, confirmed" in report.summary

    path = tmp_path / "compressed.onnx"
    result.save(path)

    def is_confirmed(tolerance):
        return evaluate_candidate(regressor.model, path, regressor.dataset, tolerance=tolerance)[0].is_confirmed

    assert is_confirmed(report.tolerance)
    assert not is_confirmed(0.8 * report.tolerance)


@pytest.mark.parametrize("int8", [True, False])
def test_closest_meets_max_bytes_and_uses_int8_only_if_allowed(classifier, int8):
    result = run_closest_job(classifier, max_bytes=2500, int8=int8)
    assert len(result.model) == result.report.compressed.bytes <= 2500
    assert compute_unseen_loss(classifier, result) <= result.report.tolerance < 0.1
    assert describe_model_interface(result.model) == describe_model_interface(classifier.model.read_bytes())
    if not int8:
        assert {onnx.TensorProto.INT8 in list_initializer_types(file) for file in result.candidates} == {False}
        assert onnx.TensorProto.FLOAT16 in list_initializer_types(result.model)


def test_closest_with_tolerance_enforces_it(regressor):
    options = {"goal": "closest", "max_multiplications": 20, "step_budget": 0}
    error = assert_compress_raises(
        Code.TOLERANCE_NOT_MET, regressor.model, regressor.dataset, tolerance=0.01, **options
    )
    assert "raise max_multiplications" in error.detail
    report = run_closest_job(regressor, tolerance=100, **options).report
    assert report.tolerance_confirmed < report.tolerance == 100


def test_closest_returns_original_that_is_within_budget(regressor):
    result = run_closest_job(regressor, max_bytes=10**6, step_budget=None)
    assert len(result.report.trials) == 1
    expected = predict_outputs(regressor.model.read_bytes(), regressor.x)
    assert np.array_equal(predict_outputs(result.model, regressor.x), expected)


def test_closest_with_infeasible_max_bytes_reports_feasible_size(regressor):
    error = assert_compress_raises(Code.NO_GAIN, regressor.model, regressor.dataset, goal="closest", max_bytes=100)
    min_bytes = int(error.detail.partition("The least that was reached is ")[2].partition(" bytes")[0])
    result = run_closest_job(regressor, max_bytes=min_bytes, step_budget=0, tolerance=100)
    assert len(result.model) <= min_bytes < 1000


def test_closest_with_infeasible_max_latency_names_budget(regressor):
    options = {"goal": "closest", "max_latency_ms": 1e-5}
    error = assert_compress_raises(Code.NO_GAIN, regressor.model, regressor.dataset, **options)
    assert "max_latency_ms=1e-05" in error.detail


@pytest.fixture
def latency_by_size(monkeypatch):
    """During the search, a call takes a microsecond for each byte of the file."""
    monkeypatch.setattr(ServingWorkload, "measure_seconds", lambda _, files: [len(file) / 1e6 for file in files])


def test_max_latency_filters_candidates_before_single_selection(regressor, monkeypatch, latency_by_size):
    slow_files = []
    compare_latency = ServingWorkload.compare_latency

    def measure_small_files_as_slow(workload, original, file):
        original_latency, latency = compare_latency(workload, original, file)
        latency.median_ms = len(file) / 1000
        if len(file) < 5000:
            slow_files.append(file)
            latency.median_ms += 99
        return original_latency, latency

    monkeypatch.setattr(ServingWorkload, "compare_latency", measure_small_files_as_slow)
    with patch.object(selection, "run_fixed_sequence_test", wraps=selection.run_fixed_sequence_test) as spy:
        result = swishpress.compress(
            regressor.model, regressor.dataset, goal="smallest", step_budget=0, max_latency_ms=15, tolerance=0.2
        )
    spy.assert_called_once()
    assert slow_files
    assert not any(candidate.file in slow_files for candidate in spy.call_args.args[0])
    assert result.report.compressed.latency[0].median_ms == len(result.model) / 1000 <= 15


def test_closest_fills_max_latency(regressor, latency_by_size):
    assert 2000 < len(run_closest_job(regressor, max_latency_ms=4, step_budget=0, int8=False).model) < 4000


def test_rank_with_max_bytes_quantizes_weights(regressor):
    unquantized_size = len(swishpress.compress(regressor.model, regressor.dataset).model)
    for size_fraction, expected_type in ((0.7, onnx.TensorProto.FLOAT16), (0.45, onnx.TensorProto.INT8)):
        max_bytes = int(size_fraction * unquantized_size)
        result = swishpress.compress(regressor.model, regressor.dataset, max_bytes=max_bytes, tolerance=0.05)
        assert len(result.model) <= max_bytes
        assert expected_type in list_initializer_types(result.model)
        assert result.report.compressed.multiplications == 3504


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (
            {"max_bytes": 10**4, "rank_ratio": 0.3, "tolerance": 1e-7, "step_budget": 0},
            Code.TOLERANCE_NOT_MET,
            "raise tolerance",
        ),
        ({"max_multiplications": 3000}, Code.NO_GAIN, "The least that was reached is 3504 multiplications"),
        ({"goal": "smallest", "step_budget": 0, "max_multiplications": 20}, Code.NO_GAIN, "goal=closest"),
    ],
)
def test_other_goal_with_budget_names_cause_of_failure(regressor, options, code, message):
    assert message in assert_compress_raises(code, regressor.model, regressor.dataset, **options).detail


def test_result_keeps_user_metadata_and_drops_exporter_metadata(regressor, tmp_path):
    path = export_network(regressor.network, regressor.x[:2], tmp_path / "model.onnx")
    model = onnx.load(path)
    model.metadata_props.add(key="owner", value="ranking")
    model.graph.output[0].metadata_props.add(key="unit", value="metres")
    onnx.save(model, path)
    assert b"site-packages" in path.read_bytes()

    result = swishpress.compress(path, regressor.dataset)
    assert b"site-packages" not in result.model
    assert b"pkg." not in result.model
    assert b"ranking" in result.model
    assert b"metres" in result.model
    assert not onnx.load_model_from_string(result.model).graph.value_info
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
