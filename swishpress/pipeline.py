"""Run one job: load, plan, search, select, report."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swishpress.api.errors import Code, SwishpressError, require_goal_for_start_from, translate_out_of_memory
from swishpress.api.options import Options
from swishpress.api.report import Result
from swishpress.device import select_device, use_full_precision
from swishpress.evaluation.run_errors import diagnose_run_errors
from swishpress.files import File, JobFiles
from swishpress.job_setup import compute_search_fingerprint, limit_threads, prepare_search
from swishpress.memory import release_freed_memory
from swishpress.planning import count_split_cores
from swishpress.problem import Problem, load_problem
from swishpress.progress import Progress, StageTracker
from swishpress.reporting.builder import build_report
from swishpress.reporting.measurements import measure_result
from swishpress.reporting.outcome import CompressionOutcome
from swishpress.search.checkpoint import load_checkpoint, read_split_core_count
from swishpress.search.constraints import AcceptCallback
from swishpress.search.deadline import Deadline
from swishpress.search.driver import SearchResult, SearchSetup, run_search
from swishpress.search.scheduler import Scheduler
from swishpress.search.selection import select_candidate
from swishpress.staging import DatasetLike, ModelLike, stage_input_files


def compress(
    model: ModelLike,
    dataset: DatasetLike,
    *,
    eval_dataset: DatasetLike | None = None,
    model_data: Sequence[str | Path] | None = None,
    example_input: Any = None,
    progress: Callable[[Progress], None] | None = None,
    accept: AcceptCallback | None = None,
    start_from: str | Path | None = None,
    checkpoint: str | Path | None = None,
    **options: Any,
) -> Result:
    """Compress a model in this process. The options are the fields of `Options`; see `stage_input_files` for the rest.

    `accept` is given candidates' bytes, and must return true for the one that is delivered.
    `start_from` is the path of an earlier result, whose architecture the search tries first.
    The search saves its state to the file `checkpoint`, and resumes from it if the job is the same.
    Raises `SwishpressError` for invalid input and for a missed tolerance.
    """
    validated_options = Options(**options)
    if start_from is not None:
        require_goal_for_start_from(validated_options.goal)
    with (
        translate_out_of_memory(),
        stage_input_files(model, dataset, eval_dataset, model_data, example_input, validated_options) as files,
    ):
        files = replace(files, start_from=None if start_from is None else File.from_path(start_from))
        return run_job(files, validated_options, progress, accept, checkpoint=Path(checkpoint) if checkpoint else None)


def run_job(
    files: JobFiles,
    options: Options,
    progress: Callable[[Progress], None] | None = None,
    accept: AcceptCallback | None = None,
    *,
    checkpoint: Path | None = None,
    finish: threading.Event | None = None,
) -> Result:
    """The search saves its state to `checkpoint`, and resumes from that file if it exists.

    Setting `finish` ends the search early, and a result is selected from the candidates so far.
    """
    device = select_device(options)
    with use_full_precision(device), translate_out_of_memory():
        stages = StageTracker(progress)
        deadline = Deadline(options.time_budget, finish)

        stages.enter_stage("reading")
        split_core_count = read_split_core_count(checkpoint) or count_split_cores(device)
        problem = load_problem(files, options, split_core_count)
        options = limit_threads(options, problem)
        if accept and problem.file.external_data_name:
            raise SwishpressError(Code.INVALID_REQUEST, "accept is given one file, so it is for models of up to 2 GiB.")
        with diagnose_run_errors(problem.runner, problem.dataset):
            setup = prepare_search(problem, options, device, accept, files.start_from)
            problem.runner.close()

            stages.enter_stage("factorizing")
            search_result = _run_resumable_search(setup, problem, options, deadline, stages, checkpoint)
            # This runs the original on the test rows, where a failure also needs a diagnosis.
            _ = setup.evaluator.test_sample
        problem.runner.close()

        stages.enter_stage("judging")
        selection = select_candidate(
            search_result,
            setup.evaluator,
            functools.partial(problem.create_evaluator, options, setup.teacher.vectors_per_row),
            requires_tolerance=setup.goal.requires_tolerance,
            has_tolerance=options.tolerance is not None,
        )

        stages.enter_stage("measuring")
        outcome = CompressionOutcome(
            options=options,
            problem=problem,
            verdict=selection.verdict,
            file=selection.candidate.file,
            evaluator=selection.evaluator,
            test_result=selection.test_result,
            goal=setup.goal,
            teacher=setup.teacher,
            search_result=search_result,
            selection=selection,
        )
        report = build_report(outcome, measure_result(outcome, files, stages))

    result = Result(report, [candidate.file for candidate in selection.stored_candidates])
    if not selection.is_delivered:
        raise SwishpressError(Code.TOLERANCE_NOT_MET, str(report.advice), result)
    setup.goal.require_gain(report)
    return result


def _run_resumable_search(
    setup: SearchSetup,
    problem: Problem,
    options: Options,
    deadline: Deadline,
    stages: StageTracker,
    checkpoint_path: Path | None,
) -> SearchResult:
    network = setup.teacher.network
    state, restored_students = load_checkpoint(checkpoint_path, compute_search_fingerprint(problem, options), network)
    state.split_core_count = problem.split_core_count
    scheduler = Scheduler(
        state,
        setup.plan,
        deadline,
        stages,
        seed=options.seed,
        step_budget=options.step_budget,
        is_accepted=setup.goal.constraints.is_accepted if setup.goal.requires_tolerance else None,
        checkpoint_path=checkpoint_path,
    )
    result = run_search(setup, scheduler, restored_students)
    if setup.plan.is_memory_bound:
        network.interpreter.batch_builder.close()
        release_freed_memory()
    return result
