import threading
from pathlib import Path

import pytest

from swishpress.api.report import Hyperparameters
from swishpress.search.checkpoint import CandidateCheckpoint, SearchState
from swishpress.search.policies.base import SearchPolicy
from swishpress.search.trial import PruneToCost, Restore, TrialSpec
from swishpress.tasks.task import LabelMismatch
from tests.helpers.fake_search import (
    TEACHER_DEPTH,
    FakeDeadline,
    FakeExecutor,
    FakeStudent,
    create_candidate,
    create_expired_deadline,
    create_scheduler,
    run_policy,
)

HYPERPARAMETERS = Hyperparameters(rate=0.1, decay=0, jitter=0, trust=0)
# It ends a test that would otherwise deadlock.
TIMEOUT_SECONDS = 60


class ScriptedPolicy(SearchPolicy):
    """Runs each of `sequences` of trials concurrently with the others, and retains every candidate."""

    def __init__(self, *sequences, deadline_fraction=1.0):
        super().__init__(deadline_fraction)
        self._sequences = sequences

    def _iter_stages(self):
        yield [self._run_sequence(trials) for trials in self._sequences]

    def _run_sequence(self, trials):
        for trial in trials:
            self.candidates.append((yield trial))


def create_trial(cost=1000, step_count=100, **fields):
    return TrialSpec("prune", None, PruneToCost(cost, TEACHER_DEPTH), cost, HYPERPARAMETERS, step_count, **fields)


def create_executor(on_trial=None):
    return FakeExecutor(lambda student: 500 / student.cost, on_trial=on_trial)


def create_timed_executor(deadline, seconds_per_trial):
    return create_executor(lambda *_: deadline.add_elapsed_seconds(seconds_per_trial))


@pytest.fixture
def saved_states(monkeypatch):
    """A copy of the state of each checkpoint. No file is written."""
    states = []
    monkeypatch.setattr(
        "swishpress.search.scheduler.save_checkpoint",
        lambda _path, state, _students: states.append(state.model_copy(deep=True)),
    )
    return states


def test_step_budget_shortens_last_trial_and_cancels_later_ones():
    policy = ScriptedPolicy([create_trial() for _ in range(5)])
    assert [trial.steps for trial in run_policy(policy, create_executor(), step_budget=250)] == [100, 100, 50]


def test_exhausted_step_budget_allows_trial_without_training():
    trials = run_policy(ScriptedPolicy([create_trial(step_count=0)]), create_executor(), step_budget=0)
    assert [(trial.steps, trial.hyperparameters) for trial in trials] == [(0, None)]


@pytest.mark.parametrize(("deadline_fraction", "expected_trial_count"), [(1, 4), (0.5, 2)])
def test_no_trial_starts_after_policy_deadline(deadline_fraction, expected_trial_count):
    deadline = FakeDeadline(100)
    policy = ScriptedPolicy([create_trial() for _ in range(9)], deadline_fraction=deadline_fraction)
    assert len(run_policy(policy, create_timed_executor(deadline, 30), deadline=deadline)) == expected_trial_count


def test_no_trial_starts_with_less_time_left_than_untrained_trial_took():
    deadline = FakeDeadline(100)
    policy = ScriptedPolicy([create_trial(step_count=0) for _ in range(9)])
    assert len(run_policy(policy, create_timed_executor(deadline, 30), deadline=deadline)) == 3


def test_expired_deadline_allows_only_trials_that_ignore_budget():
    policy = ScriptedPolicy([create_trial(2000, ignores_budget=True), create_trial(1000)])
    trials = run_policy(policy, create_executor(), deadline=create_expired_deadline())
    assert [trial.multiplications for trial in trials] == [2000]


def test_trial_sees_fraction_of_time_that_was_left_at_its_start():
    deadline = FakeDeadline(100)
    fractions = []

    def record_fraction(_trial, run):
        deadline.add_elapsed_seconds(40)
        fractions.append(run.get_elapsed_fraction())

    policy = ScriptedPolicy([create_trial() for _ in range(3)])
    run_policy(policy, create_executor(record_fraction), deadline=deadline)
    assert fractions == pytest.approx([40 / 100, 40 / 60, 1])


def test_results_are_recorded_in_order_of_estimated_finish_time():
    short_trial = create_trial(step_count=10)
    long_trial = create_trial(step_count=1000)
    long_trial_finished = threading.Event()

    class ReorderingExecutor(FakeExecutor):
        def execute_trial(self, trial, run):
            if trial is short_trial:
                assert long_trial_finished.wait(TIMEOUT_SECONDS)
            result = super().execute_trial(trial, run)
            long_trial_finished.set()
            return result

    executor = ReorderingExecutor(lambda _: 0.5)
    trials = run_policy(ScriptedPolicy([long_trial], [short_trial]), executor, max_concurrency=2)
    assert executor.trials == [long_trial, short_trial]
    assert [trial.steps for trial in trials] == [10, 1000]


def test_exception_in_trial_propagates_and_expires_other_trials():
    failing_trial = create_trial(step_count=10)

    def fail_or_run_until_expired(trial, run):
        if trial is failing_trial:
            raise ZeroDivisionError
        for _ in range(100 * TIMEOUT_SECONDS):
            if run.is_expired():
                expired_trials.append(trial)
                return
            threading.Event().wait(0.01)

    expired_trials = []
    other_trial = create_trial(step_count=1000)
    with pytest.raises(ZeroDivisionError):
        policy = ScriptedPolicy([failing_trial], [other_trial])
        run_policy(policy, create_executor(fail_or_run_until_expired), max_concurrency=2)
    assert expired_trials == [other_trial]


def test_rejected_candidate_fails_and_is_not_reported_as_best():
    tested_sizes = []
    updates = []

    def is_accepted(file):
        tested_sizes.append(len(file))
        return len(file) > 4000

    policy = ScriptedPolicy([create_trial(2000), create_trial(1000), create_trial(100)])
    run_policy(policy, create_executor(), is_accepted=is_accepted, on_progress=updates.append)
    assert [candidate.passes for candidate in policy.candidates] == [True, False, False]
    # A candidate that fails its checks is not given to `is_accepted`.
    assert tested_sizes == [8000, 4000]
    assert updates[-1].best_multiplications == 2000


def test_checkpoint_is_written_once_per_interval(saved_states):
    deadline = FakeDeadline(100)

    class TimedPolicy(ScriptedPolicy):
        def record_result(self, trial, candidate):
            deadline.add_elapsed_seconds(4)
            super().record_result(trial, candidate)

    policy = TimedPolicy([create_trial() for _ in range(8)])
    run_policy(policy, create_executor(), deadline=deadline, checkpoint_path=Path("unused"))
    assert [state.elapsed_seconds for state in saved_states] == [12, 24]
    assert [candidate.trial_index for candidate in saved_states[0].candidates] == [0, 1, 2]


def test_finish_event_does_not_trigger_periodic_checkpoints(saved_states):
    finish_event = threading.Event()
    finish_event.set()
    policy = ScriptedPolicy([create_trial(ignores_budget=True) for _ in range(3)] + [create_trial()])
    deadline = FakeDeadline(100, finish_event)
    assert len(run_policy(policy, create_executor(), deadline=deadline, checkpoint_path=Path("unused"))) == 3
    assert not saved_states


@pytest.mark.parametrize(
    ("used_budget", "expected_step_counts"), [({"step_count": 870}, [100, 30]), ({"elapsed_seconds": 95}, [100])]
)
def test_resumed_state_counts_against_budgets(used_budget, expected_step_counts):
    deadline = FakeDeadline(100)
    policy = ScriptedPolicy([create_trial() for _ in range(9)])
    state = SearchState(fingerprint="job", **used_budget)
    trials = run_policy(policy, create_timed_executor(deadline, 10), state=state, deadline=deadline, step_budget=1000)
    assert [trial.steps for trial in trials] == expected_step_counts


def test_restored_candidate_keeps_its_history_and_is_not_logged_again():
    scheduler = create_scheduler()
    scheduler.run_policy(ScriptedPolicy([create_trial(2000), create_trial(1000)]), create_executor())
    tuning = create_candidate(FakeStudent(step_count=100), 0.5).tuning
    finished = CandidateCheckpoint(trial_index=0, tuning=tuning, hyperparameters=HYPERPARAMETERS)
    unfinished = CandidateCheckpoint()
    policy = ScriptedPolicy(
        [TrialSpec("train", None, Restore(FakeStudent(2000), checkpoint)) for checkpoint in (finished, unfinished)]
    )
    assert len(run_policy(policy, create_executor(), state=scheduler.state)) == 3
    assert [candidate.trial_index for candidate in policy.candidates] == [0, 2]
    assert policy.candidates[0].tuning == tuning
    assert policy.candidates[0].hyperparameters == HYPERPARAMETERS


def run_to_end(policy, executor, **options):
    scheduler = create_scheduler(**options)
    scheduler.run_policy(policy, executor)
    return scheduler.end_search(policy.candidates)


@pytest.mark.parametrize(
    ("seconds_per_trial", "step_budget", "expected"),
    [
        (33, 300, "converged"),
        (0, 250, "step_budget"),
        (0, 0, "step_budget"),
        # The deadline shortens the last trial, and no trial is cancelled.
        (40, None, "time_budget"),
        (60, 150, "time_budget"),
    ],
)
def test_end_search_returns_budget_that_limited_trials(seconds_per_trial, step_budget, expected):
    deadline = FakeDeadline(100)
    policy = ScriptedPolicy([create_trial() for _ in range(3)])
    executor = create_timed_executor(deadline, seconds_per_trial)
    assert run_to_end(policy, executor, deadline=deadline, step_budget=step_budget) == expected


def test_end_search_after_finish_saves_all_candidates_and_resumed_search_only_restores(saved_states):
    finish_event = threading.Event()
    trials = [create_trial(cost) for cost in (2000, 1000, 600)]
    executor = create_executor(lambda trial, _: trial is trials[1] and finish_event.set())
    deadline = FakeDeadline(100, finish_event)
    assert run_to_end(ScriptedPolicy(trials), executor, deadline=deadline, checkpoint_path=Path("unused")) == "finished"
    (state,) = saved_states
    assert [candidate.trial_index for candidate in state.candidates] == [0, 1]

    policy = ScriptedPolicy([*create_restore_trials(state), create_trial()])
    assert run_to_end(policy, create_executor(), state=state) == "finished"
    assert [candidate.trial_index for candidate in policy.candidates] == [0, 1]


def create_restore_trials(state):
    return [TrialSpec("train", None, Restore(FakeStudent(), saved), ignores_budget=True) for saved in state.candidates]


def create_interrupting_executor(interrupted_trial, exception_type):
    def raise_exception(trial, _run):
        if trial is interrupted_trial:
            raise exception_type

    return create_executor(raise_exception)


@pytest.mark.parametrize("exception_type", [SystemExit, KeyboardInterrupt])
def test_interrupt_saves_finished_candidates(saved_states, exception_type):
    trials = [create_trial() for _ in range(3)]
    executor = create_interrupting_executor(trials[2], exception_type)
    with pytest.raises(exception_type):
        run_policy(ScriptedPolicy(trials), executor, checkpoint_path=Path("unused"))
    assert [(len(state.candidates), state.stop_reason) for state in saved_states] == [(2, None)]


@pytest.mark.parametrize(("interrupted_index", "expected_candidate_counts"), [(1, []), (2, [2])])
def test_interrupt_replaces_checkpoint_only_after_restore(saved_states, interrupted_index, expected_candidate_counts):
    state = SearchState(fingerprint="job", candidates=[CandidateCheckpoint(), CandidateCheckpoint()])
    trials = [*create_restore_trials(state), create_trial()]
    executor = create_interrupting_executor(trials[interrupted_index], SystemExit)
    with pytest.raises(SystemExit):
        run_policy(ScriptedPolicy(trials), executor, state=state, checkpoint_path=Path("unused"))
    assert [len(state.candidates) for state in saved_states] == expected_candidate_counts


def test_record_label_mismatch_saves_checkpoint_without_candidates(saved_states):
    scheduler = create_scheduler(checkpoint_path=Path("unused"))
    scheduler.run_policy(ScriptedPolicy([create_trial()]), create_executor())
    mismatch = LabelMismatch(strictness=2, suggests_mismatch=True)
    scheduler.record_label_mismatch(mismatch)
    assert [(state.candidates, state.label_mismatch) for state in saved_states] == [([], mismatch)]
