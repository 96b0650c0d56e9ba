"""Run a policy's trials within the time and step budgets, report progress, and write checkpoints.

Trials run concurrently, since a small student cannot keep more than one core busy. Results are taken in the order of
their estimated finish times, not in the order of their arrival. A policy's inputs therefore do not depend on the
machine's load, and a search that does not run out of time is reproducible.
"""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from swishpress.api.report import StopReason, TrialFigures
from swishpress.execution.student import Student
from swishpress.export.precision import format_precision
from swishpress.files import ModelFile
from swishpress.memory import release_freed_memory
from swishpress.planning import ExecutionPlan
from swishpress.progress import StageTracker
from swishpress.search.candidate import Candidate
from swishpress.search.checkpoint import CandidateCheckpoint, SearchState, save_checkpoint
from swishpress.search.deadline import Deadline
from swishpress.search.executor import Executor, TrialResult, TrialRun
from swishpress.search.policies.base import SearchPolicy
from swishpress.search.trial import Restore, TrialSpec
from swishpress.tasks.task import LabelMismatch


@dataclass(frozen=True)
class SchedulerConfig:
    poll_interval_seconds: float = 1.0
    # For a large model, freed memory is returned to the system once in this many polls.
    polls_per_memory_release: int = 3
    # A checkpoint is written after this many seconds, or after this fraction of the time budget if that is sooner.
    checkpoint_interval_seconds: float = 60
    checkpoint_interval_fraction: float = 0.1
    # The `bound_ratio` that is given to a candidate that passes its checks and that `accept` rejects.
    rejected_bound_ratio: float = 3.0


CONFIG = SchedulerConfig()
# If several budgets limited the trials, the first of these is the search's `stop_reason`.
_BUDGET_STOP_REASONS: tuple[StopReason, ...] = ("finished", "time_budget", "step_budget")


@dataclass(order=True)
class _RunningTrial:
    """Ordered by `finish_macs`, the estimated work from the policy's start to this trial's end."""

    finish_macs: float
    sequence_number: int
    trial: TrialSpec = field(compare=False)
    step_count: int = field(compare=False)
    start_fraction: float = field(compare=False)
    future: futures.Future[TrialResult | None] = field(compare=False)
    # Empty until training starts. Then it holds a function that returns the student in its current state.
    snapshot_getters: list[Callable[[], Student]] = field(compare=False)


class Scheduler:
    """Updates `state` with every trial. It may come from a checkpoint, whose budgets are then already partly used.

    A checkpoint is written at intervals, when the search ends, and when `SystemExit` or `KeyboardInterrupt` is raised.

    Args:
        is_accepted: Tests each candidate that passes its checks. None if the goal does not require it to pass.
    """

    def __init__(
        self,
        state: SearchState,
        plan: ExecutionPlan,
        deadline: Deadline,
        stages: StageTracker,
        *,
        seed: int = 0,
        step_budget: int | None = None,
        is_accepted: Callable[[ModelFile], bool] | None = None,
        checkpoint_path: Path | None = None,
    ) -> None:
        self.state = state
        self._plan = plan
        self._deadline = deadline
        self._stages = stages
        self.step_budget = step_budget
        self._is_accepted = is_accepted
        self._checkpoint_path = checkpoint_path
        self._rng = np.random.default_rng(seed)
        # Each trial gets the next child generator. A resumed search skips those that its logged trials used.
        self._rng.spawn(len(state.trials))
        deadline.add_elapsed_seconds(state.elapsed_seconds)
        self._last_checkpoint_seconds = state.elapsed_seconds
        self._thread_count = torch.get_num_threads()
        self._sequence_numbers = itertools.count()
        self._abort_event = threading.Event()
        # The fraction of the time budget that the last trial without training took. No trial is shorter than that.
        self._min_trial_fraction = 0.0
        self._best_multiplications: int | None = None
        self._reached_budgets: set[StopReason] = set()
        # Until its candidates are restored, the existing checkpoint holds more than a new one would.
        self._unrestored_count = len(state.candidates)

    def run_policy(self, policy: SearchPolicy, executor: Executor) -> None:
        """Return when `policy` proposes no more trials that the budgets allow."""
        running: list[_RunningTrial] = []
        elapsed_macs = 0.0
        pool = futures.ThreadPoolExecutor(self._plan.max_concurrency)
        try:
            while True:
                while trials := policy.propose_trials(self._plan.max_concurrency - len(running)):
                    for trial in trials:
                        if self._is_within_budgets(trial, policy):
                            heapq.heappush(running, self._submit_trial(trial, policy, executor, pool, elapsed_macs))
                        else:
                            policy.cancel_trial(trial)
                if not running:
                    return
                self._wait_for_first_trial(running, policy)
                finished = heapq.heappop(running)
                elapsed_macs = finished.finish_macs
                policy.record_result(finished.trial, *self._collect_candidates(finished))
                if isinstance(finished.trial.transform, Restore):
                    self._unrestored_count -= 1
                self._report_progress(finished)
        except (SystemExit, KeyboardInterrupt):
            self._write_checkpoint(policy.candidates, running)
            raise
        finally:
            self._abort_event.set()
            pool.shutdown()
            self._abort_event.clear()
            torch.set_num_threads(self._thread_count)

    def record_label_mismatch(self, mismatch: LabelMismatch) -> None:
        """Discard the checkpoint's candidates, which may have been trained on the labels."""
        self.state.label_mismatch = mismatch
        self._best_multiplications = None
        self._unrestored_count = 0
        self._write_checkpoint([])

    def end_search(self, candidates: Sequence[Candidate]) -> StopReason:
        """Write the last checkpoint. A search that resumes from it runs only the trials that ignore the budgets."""
        reasons = (reason for reason in _BUDGET_STOP_REASONS if reason in self._reached_budgets)
        stop_reason = self.state.stop_reason or next(reasons, "converged")
        self.state.stop_reason = stop_reason
        self._write_checkpoint(candidates)
        return stop_reason

    def _record_timeout(self) -> None:
        self._reached_budgets.add("finished" if self._deadline.is_finish_requested else "time_budget")

    def _limit_step_count(self, trial: TrialSpec) -> int:
        if self.step_budget is None:
            return trial.step_count
        remaining_step_count = self.step_budget - self.state.step_count
        if trial.step_count > max(0, remaining_step_count):
            self._reached_budgets.add("step_budget")
        return max(0, min(trial.step_count, remaining_step_count))

    def _is_within_budgets(self, trial: TrialSpec, policy: SearchPolicy) -> bool:
        if trial.ignores_budget:
            return True
        if self.state.stop_reason:
            return False
        if self._deadline.elapsed_fraction + self._min_trial_fraction >= policy.deadline_fraction:
            self._record_timeout()
            return False
        return trial.step_count == 0 or self._limit_step_count(trial) > 0

    def _submit_trial(
        self, trial: TrialSpec, policy: SearchPolicy, executor: Executor, pool: futures.Executor, elapsed_macs: float
    ) -> _RunningTrial:
        step_count = self._limit_step_count(trial)
        macs = executor.training_budget.estimate_macs(trial.multiplications, step_count)
        self.state.step_count += step_count
        self.state.training_macs += macs
        start_fraction = self._deadline.elapsed_fraction
        end_fraction = policy.deadline_fraction
        thread_count = max(1, self._thread_count // policy.concurrency)

        def get_elapsed_fraction() -> float:
            fraction = self._deadline.elapsed_fraction
            if self._abort_event.is_set() or fraction >= end_fraction:
                return 1
            return (fraction - start_fraction) / (end_fraction - start_fraction)

        def execute_trial() -> TrialResult | None:
            _configure_thread(thread_count, self._plan.device)
            result = executor.execute_trial(trial, run)
            if step_count and self._deadline.elapsed_fraction >= end_fraction:
                self._record_timeout()
            return result

        snapshot_getters: list[Callable[[], Student]] = []
        rng = self._rng.spawn(1)[0]
        run = TrialRun(step_count, rng, self.state.training_macs, get_elapsed_fraction, snapshot_getters.append)
        future = pool.submit(execute_trial)
        sequence_number = next(self._sequence_numbers)
        return _RunningTrial(
            elapsed_macs + macs, sequence_number, trial, step_count, start_fraction, future, snapshot_getters
        )

    def _wait_for_first_trial(self, running: Sequence[_RunningTrial], policy: SearchPolicy) -> None:
        first = running[0]
        for poll_index in itertools.count():
            if self._plan.is_memory_bound and poll_index % CONFIG.polls_per_memory_release == 0:
                release_freed_memory(collect_garbage=False)
            self._report_progress(first)
            if self._is_checkpoint_due(self._last_checkpoint_seconds):
                self._write_checkpoint(policy.candidates, running)
            if futures.wait([first.future], CONFIG.poll_interval_seconds).done:
                return

    def _collect_candidates(self, finished: _RunningTrial) -> list[Candidate]:
        if finished.step_count == 0:
            self._min_trial_fraction = self._deadline.elapsed_fraction - finished.start_fraction
        result = finished.future.result()
        if result is None:
            return []
        candidates = map(self._apply_accept_callback, result.candidates)
        return [self._log_trial(finished.trial, candidate, result.step_count) for candidate in candidates]

    def _apply_accept_callback(self, candidate: Candidate) -> Candidate:
        if candidate.passes and self._is_accepted:
            if self._is_accepted(candidate.file):
                previous_best = self._best_multiplications or candidate.multiplications
                self._best_multiplications = min(candidate.multiplications, previous_best)
            else:
                candidate = replace(candidate, bound_ratio=CONFIG.rejected_bound_ratio)
        return candidate

    def _log_trial(self, trial: TrialSpec, candidate: Candidate, step_count: int) -> Candidate:
        """Return `candidate` with its index in the log. A restored candidate is there already."""
        if isinstance(trial.transform, Restore):
            saved = trial.transform.checkpoint
            if saved.trial_index is not None and saved.tuning:
                return replace(
                    candidate, trial_index=saved.trial_index, tuning=saved.tuning, hyperparameters=saved.hyperparameters
                )
        record = TrialFigures(
            parent=trial.parent.trial_index if trial.parent else None,
            action=trial.action,
            hyperparameters=trial.hyperparameters if step_count else None,
            steps=step_count,
            layers=candidate.depth,
            multiplications=candidate.multiplications,
            distance=candidate.tuning.distance_after,
            risk=candidate.bound_ratio,
        )
        self.state.trials.append(record)
        return replace(candidate, trial_index=len(self.state.trials) - 1)

    def _report_progress(self, running: _RunningTrial) -> None:
        step_fraction = self.state.step_count / self.step_budget if self.step_budget else 0
        elapsed_fraction = max(self._deadline.elapsed_fraction, step_fraction)
        stage = "tuning" if running.step_count else "factorizing"
        self._stages.enter_stage(stage, elapsed_fraction, self._best_multiplications)

    def _is_checkpoint_due(self, since_seconds: float) -> bool:
        """This uses `elapsed_seconds`, since `elapsed_fraction` jumps to 1 when the search is finished early."""
        interval = min(
            CONFIG.checkpoint_interval_seconds, CONFIG.checkpoint_interval_fraction * self._deadline.budget_seconds
        )
        return self._deadline.elapsed_seconds - since_seconds >= interval

    def _write_checkpoint(self, candidates: Sequence[Candidate], running: Sequence[_RunningTrial] = ()) -> None:
        """Also save the current weights of each trial that has run for a whole checkpoint interval."""
        if self._checkpoint_path is None or self._unrestored_count > 0:
            return
        students = [candidate.student for candidate in candidates]
        entries = [_describe_candidate(candidate) for candidate in candidates]
        for unfinished in running:
            start_seconds = unfinished.start_fraction * self._deadline.budget_seconds
            if unfinished.snapshot_getters and self._is_checkpoint_due(start_seconds):
                students.append(unfinished.snapshot_getters[-1]())
                entries.append(CandidateCheckpoint(precision=format_precision(unfinished.trial.quantization)))
        if students or self.state.label_mismatch:
            self.state.elapsed_seconds = self._deadline.elapsed_seconds
            self.state.candidates = entries
            save_checkpoint(self._checkpoint_path, self.state, students)
            self._last_checkpoint_seconds = self._deadline.elapsed_seconds


def _describe_candidate(candidate: Candidate) -> CandidateCheckpoint:
    return CandidateCheckpoint(
        trial_index=candidate.trial_index,
        precision=format_precision(candidate.quantization),
        tuning=candidate.tuning,
        hyperparameters=candidate.hyperparameters,
    )


def _configure_thread(thread_count: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(thread_count)
    # This affects the calling thread only. The gradients of dead neurons decay into denormals, which are slow.
    torch.set_flush_denormal(True)
