"""A search that is interrupted resumes from its checkpoint."""

import signal
import threading
import zipfile
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from swishpress import Options, Report
from swishpress.cli import main
from swishpress.files import File, JobFiles
from swishpress.pipeline import run_job
from swishpress.progress import StageTracker
from swishpress.search.checkpoint import SearchState, save_checkpoint
from tests.helpers.configs import replace_config
from tests.helpers.jobs import create_reference_evaluator


class JobInterruptedError(Exception):
    pass


@pytest.fixture(autouse=True)
def checkpoint_after_every_trial(monkeypatch):
    replace_config(monkeypatch, "search.scheduler", checkpoint_interval_fraction=0)


@pytest.fixture
def files(regressor):
    return JobFiles(File.from_path(regressor.model), File.from_path(regressor.dataset))


def read_state(path):
    with zipfile.ZipFile(path) as archive:
        return SearchState.model_validate_json(archive.read("state.json"))


def run_until_checkpoint(files, options, path, min_step_count):
    """Interrupt the job at its first checkpoint that has `min_step_count` steps and a finished training run."""

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        state = read_state(path)
        if state.step_count >= min_step_count and any(trial.steps for trial in state.trials):
            raise JobInterruptedError

    with patch("swishpress.search.scheduler.save_checkpoint", save_and_interrupt), pytest.raises(JobInterruptedError):
        run_job(files, options, checkpoint=path)


@pytest.mark.parametrize(
    ("options", "min_step_count"),
    [
        (Options(goal="smallest", step_budget=1500), 900),
        (Options(goal="closest", max_bytes=2500, step_budget=1200), 600),
        (Options(rank_ratio=0.03, tolerance=0.03, step_budget=700), 100),
    ],
)
def test_job_resumes_from_checkpoint_within_remaining_budget(regressor, files, tmp_path, options, min_step_count):
    path = tmp_path / "checkpoint"
    run_until_checkpoint(files, options, path, min_step_count)
    state = read_state(path)

    result = run_job(files, options, checkpoint=path)
    assert result.report.trials[: len(state.trials)] == state.trials
    new_trials = result.report.trials[len(state.trials) :]
    assert sum(trial.steps for trial in new_trials) <= options.step_budget - state.step_count
    # The initial pruning without training is not repeated.
    assert all(trial.steps for trial in new_trials if trial.parent is None and trial.action == "prune")
    assert create_reference_evaluator(regressor).is_within_tolerance(result.model, 2 * result.report.tolerance)


def test_job_ignores_checkpoint_that_is_corrupt_or_from_another_split(files, tmp_path):
    path = tmp_path / "checkpoint"
    run_until_checkpoint(files, Options(goal="smallest", seed=1), path, 300)
    for content in (path.read_bytes(), path.read_bytes()[:-100]):
        path.write_bytes(content)
        report = run_job(files, Options(goal="smallest", step_budget=0), checkpoint=path).report
        assert not any(trial.steps for trial in report.trials)


def test_job_restarted_after_finish_delivers_same_model(files, tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.scheduler", checkpoint_interval_fraction=1, checkpoint_interval_seconds=1e6)
    options = Options(goal="smallest", tolerance=0.5, time_budget=3600)
    finish_event = threading.Event()

    def finish_after_first_candidate(progress):
        if progress.best_multiplications:
            finish_event.set()

    path = tmp_path / "checkpoint"
    first = run_job(files, options, finish_after_first_candidate, checkpoint=path, finish=finish_event).report
    second = run_job(files, options, checkpoint=path).report
    assert first.stop_reason == second.stop_reason == "finished"
    assert "finished early" in second.summary
    assert second.trials == first.trials
    assert second.compressed.multiplications == first.compressed.multiplications


def test_command_saves_checkpoint_on_sigterm_and_resumes(regressor, tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.scheduler", checkpoint_interval_fraction=1, checkpoint_interval_seconds=1e6)
    shown_multiplications = []
    enter_stage = StageTracker.enter_stage

    def enter_stage_and_terminate(self, stage, elapsed_fraction=0, best_multiplications=None):
        enter_stage(self, stage, elapsed_fraction, best_multiplications)
        if stage == "tuning" and best_multiplications:
            shown_multiplications.append(best_multiplications)
            signal.raise_signal(signal.SIGTERM)

    path = tmp_path / "checkpoint"
    arguments = ["compress", regressor.model, "--dataset", regressor.dataset, "-o", tmp_path / "small.onnx"]
    arguments += ["--goal=smallest", "--tolerance=0.5", "--step-budget=300", f"--checkpoint={path}"]
    arguments = [*map(str, arguments), f"--report={tmp_path / 'report.json'}"]
    with patch.object(StageTracker, "enter_stage", enter_stage_and_terminate):
        assert CliRunner().invoke(main, arguments).exit_code == 143
    state = read_state(path)
    assert shown_multiplications[0] in [state.trials[saved.trial_index].multiplications for saved in state.candidates]

    assert CliRunner().invoke(main, arguments).exit_code == 0
    report = Report.model_validate_json((tmp_path / "report.json").read_text())
    assert report.trials[: len(state.trials)] == state.trials
    assert report.stop_reason == "step_budget"
