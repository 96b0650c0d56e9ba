"""Run a verify job: the verdict on a candidate that the caller supplies."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swishpress.api.check_id import CheckId
from swishpress.api.errors import Code, SwishpressError, is_out_of_memory, translate_out_of_memory, truncate_message
from swishpress.api.options import Options, VerifyOptions
from swishpress.api.report import Latency, Report
from swishpress.data.storage import spill_large_arrays
from swishpress.evaluation.interface import find_declared_differences, find_output_differences
from swishpress.evaluation.results import INTERFACE, CheckResult
from swishpress.evaluation.run_errors import diagnose_run_errors
from swishpress.evaluation.selection import run_fixed_sequence_test
from swishpress.evaluation.verifier import VerificationResult
from swishpress.execution.runner import OnnxRunner, Outputs, RunError
from swishpress.files import File, JobFiles
from swishpress.graph.dependencies import find_row_dependent_values
from swishpress.graph.signature import Inputs
from swishpress.job_setup import limit_threads, select_serving_target
from swishpress.problem import build_problem
from swishpress.progress import Progress, StageTracker
from swishpress.reporting.measurements import compare_latency
from swishpress.reporting.outcome import VerificationOutcome
from swishpress.reporting.verification import build_verification_report, measure_verification
from swishpress.staging import CandidateLike, DatasetLike, ModelLike, stage_verification_files
from swishpress.supplied_model import SuppliedCandidate, read_candidate, read_original
from swishpress.targets.latency import build_feed

# The batch size at which the outputs' shapes are compared. It is unlikely to equal the length of another axis.
_PROBE_BATCH_SIZE = 7


def verify(
    original: ModelLike,
    candidate: CandidateLike,
    dataset: DatasetLike,
    *,
    original_data: Sequence[str | Path] | None = None,
    candidate_data: Sequence[str | Path] | None = None,
    example_input: Any = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Report:
    """Check in this process whether the ONNX file `candidate` can replace `original`. Read the report's `verdict`.

    Every row of `dataset` is a test row, so leave out those on which `candidate` was trained or calibrated. The options
    are the `VERIFY_OPTION_NAMES` of `Options`; see `stage_verification_files` for the rest.
    Raises `SwishpressError` for invalid input, but not for a miss.
    """
    validated_options = VerifyOptions(**options)
    with (
        translate_out_of_memory(),
        spill_large_arrays(),
        stage_verification_files(
            original, candidate, dataset, original_data, candidate_data, example_input, validated_options
        ) as files,
    ):
        return run_verification(files, validated_options, progress)


@spill_large_arrays()
def run_verification(files: JobFiles, options: Options, progress: Callable[[Progress], None] | None = None) -> Report:
    assert files.candidate is not None
    stages = StageTracker(progress)
    stages.enter_stage("reading")
    session = VerificationSession(files, options)
    stages.enter_stage("judging")
    outcome = session.evaluate_candidate(files.candidate, files.candidate_data)
    stages.enter_stage("measuring")
    return build_verification_report(outcome, measure_verification(outcome, files, stages))


class _CandidateRunError(Exception):
    """onnxruntime failed to run the candidate on rows that the original accepts."""


class VerificationSession:
    """The original and the dataset of `files`, loaded once for any number of candidates."""

    def __init__(self, files: JobFiles, options: Options) -> None:
        with _attribute_errors("original"):
            source = read_original(files.model, files.model_data)
        self._problem = build_problem(source, files, options, "verify")
        self._options = limit_threads(options, self._problem)
        with diagnose_run_errors(self._problem.runner, self._problem.dataset):
            self._verifier = self._problem.create_verifier(self._options)
        self._target = select_serving_target(self._problem, self._options)
        problem = self._problem
        self._target.validate_sequence_length(problem.file, problem.model.signature, self._verifier.test_sample.inputs)

    def evaluate_candidate(self, file: File, external_data_files: Sequence[File] = ()) -> VerificationOutcome:
        problem = self._problem
        with _attribute_errors("candidate"):
            candidate = read_candidate(
                file, external_data_files, problem.model.onnx, is_original_onnx=bool(problem.onnx_files)
            )
            runner = None
            if candidate.has_original_names:
                runner = problem.runner.create_for_file(candidate.file, as_served=True)
                runner.get_session()
        if self._options.max_multiplications and candidate.multiplications is None:
            raise SwishpressError(
                Code.INVALID_REQUEST,
                "max_multiplications cannot be checked, since the candidate's multiplications cannot be counted. "
                "Use max_bytes or max_latency_ms.",
            )

        result, differences = self._compare_models(candidate, runner)
        latencies = None
        if result.has_scores and self._options.max_latency_ms:
            rows = self._verifier.test_sample.inputs
            latencies = compare_latency(problem, self._options, candidate.file, rows, self._target)
        checks = [*result.evaluation.checks, *self._check_budgets(candidate, latencies[1] if latencies else [])]
        if differences:
            checks.append(_create_interface_check(differences))
        evaluation = replace(result.evaluation, checks=checks)
        # A sequence of one candidate, so that the verdict follows the same rule as a search's.
        verdict = run_fixed_sequence_test([candidate.file], len, lambda _: evaluation, lambda *_: evaluation).verdict
        return VerificationOutcome(
            options=self._options,
            problem=problem,
            verdict=verdict,
            file=candidate.file,
            evaluator=self._verifier,
            test_result=replace(result, evaluation=evaluation),
            candidate=candidate,
            target=self._target,
            interface_differences=differences,
            latencies=latencies,
        )

    def _compare_models(
        self, candidate: SuppliedCandidate, runner: OnnxRunner | None
    ) -> tuple[VerificationResult, list[str]]:
        """Return the result, and the differences in the interface. The rows are scored if only the names differ."""
        differences = []
        if runner:
            try:
                differences = self._find_differences(runner)
                if not differences:
                    with diagnose_run_errors(self._problem.runner, self._problem.dataset):
                        result = self._verifier.evaluate_candidate(functools.partial(_run_candidate, runner))
                    return result, candidate.name_differences
            except _CandidateRunError as error:
                reason = truncate_message(error.__cause__ or error)
                differences = [f"it fails on rows that the original accepts (onnxruntime error: {reason})"]
            finally:
                runner.close()
        differences = candidate.name_differences + differences
        return VerificationResult(**vars(self._verifier.create_unscored_result([]))), differences

    def _find_differences(self, runner: OnnxRunner) -> list[str]:
        problem = self._problem
        original = problem.runner.create_for_file(problem.file, as_served=True).get_session()
        if differences := list(find_declared_differences(original, runner.get_session())):
            return differences
        signature = problem.model.signature
        batch_size = signature.get_served_batch_size(min(_PROBE_BATCH_SIZE, signature.rows_per_call))
        feed = build_feed(signature, self._verifier.test_sample.inputs, batch_size)
        graph = problem.model.onnx.graph
        row_dependent = find_row_dependent_values(graph)
        constant_names = [str(output.name) for output in graph.outputs if output not in row_dependent]
        expected_outputs = original.run(None, feed)
        names = [argument.name for argument in original.get_outputs()]
        try:
            outputs = runner.get_session().run(names, feed)
        except Exception as error:
            # onnxruntime's exceptions have no common base class.
            if is_out_of_memory(error):
                raise
            raise _CandidateRunError from error
        return list(find_output_differences(names, expected_outputs, outputs, constant_names))

    def _check_budgets(self, candidate: SuppliedCandidate, latencies: list[Latency]) -> Iterator[CheckResult]:
        served_size = self._problem.model.signature.get_served_batch_size(self._options.batch_size)
        usage = {
            "max_bytes": candidate.byte_count,
            "max_multiplications": candidate.multiplications,
            "max_latency_ms": next((entry.median_ms for entry in latencies if entry.batch_size == served_size), None),
        }
        for name, budget in self._options.budgets.items():
            if (amount := usage[name]) is not None:
                yield replace(
                    CheckResult.from_exact_value(CheckId(name.removeprefix("max_")), amount, budget), option=name
                )


def _run_candidate(runner: OnnxRunner, inputs: Inputs, baseline_outputs: Outputs | None) -> Outputs:
    """Distinguish the candidate's failures from the original's, which are errors in the job's input."""
    try:
        return runner(inputs, baseline_outputs)
    except RunError as error:
        raise _CandidateRunError from error.__cause__


def _create_interface_check(differences: list[str]) -> CheckResult:
    check = CheckResult.from_exact_value(CheckId(INTERFACE), len(differences), 0, differences[0])
    return replace(check, option=INTERFACE)


@contextlib.contextmanager
def _attribute_errors(field: str) -> Iterator[None]:
    """Name the file that an error is about, and the field for its external data."""
    try:
        yield
    except SwishpressError as error:
        detail = error.detail.replace("model_data", f"{field}_data")
        raise SwishpressError(error.code, f"In {field}: {detail}") from error
