"""A job that is finished early or interrupted, that lacks cores or memory, or whose caller configured torch."""

import threading

import joblib
import pytest
import torch

import swishpress
from swishpress import Code, Options
from swishpress.files import File, JobFiles
from swishpress.pipeline import run_job
from tests.helpers.assertions import assert_compress_raises
from tests.helpers.configs import replace_config


def test_finish_event_selects_from_candidates_so_far(regressor):
    files = JobFiles(File.from_path(regressor.model), File.from_path(regressor.dataset))
    finish = threading.Event()

    def finish_when_training(progress):
        if progress.stage == "tuning":
            finish.set()

    report = run_job(files, Options(goal="smallest", time_budget=86_400), finish_when_training, finish=finish).report
    assert report.verdict == "confirmed"
    assert len([trial for trial in report.trials if trial.steps]) <= torch.get_num_threads()


def test_exception_in_progress_callback_stops_all_threads(regressor, monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", initial_step_count=10**9)
    threads = set(threading.enumerate())
    torch_thread_count = torch.get_num_threads()

    def interrupt_when_training(progress):
        if progress.stage == "tuning":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swishpress.compress(
            regressor.model, regressor.dataset, goal="smallest", time_budget=8000, progress=interrupt_when_training
        )
    assert set(threading.enumerate()) == threads
    assert torch.get_num_threads() == torch_thread_count


def test_caller_precision_settings_are_ignored_and_restored(regressor):
    expected = swishpress.compress(regressor.model, regressor.dataset).model
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert swishpress.compress(regressor.model, regressor.dataset).model == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_threads_option_is_limited_to_core_count(regressor, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    report = swishpress.compress(regressor.model, regressor.dataset, threads=256).report
    assert {latency.threads for latency in report.compressed.latency} == {1}
    assert "threads=256 was lowered to 1" in report.warnings[-1]


def test_out_of_memory_in_trial_raises_limit_exceeded(regressor, monkeypatch):
    def allocate_too_much(*_arguments, **_keywords):
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("swishpress.search.student_builder.StudentBuilder._calibrate_student", allocate_too_much)
    error = assert_compress_raises(Code.LIMIT_EXCEEDED, regressor.model, regressor.dataset)
    assert "four times the model's weights" in error.detail
