"""Turn a problem and its options into the objects that a search needs. No module under `search` reads `Options`."""

import joblib
import numpy as np
import onnx_ir as ir
import torch

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Options
from swishpress.evaluation.mismatch import MismatchDiagnoser
from swishpress.execution.parity import create_verified_predictor, load_verified_student
from swishpress.export.opset import can_raise_opset
from swishpress.files import File, compute_sha256
from swishpress.planning import count_parity_rows, plan_execution, should_validate_on_device
from swishpress.problem import Problem
from swishpress.search.constraints import AcceptCallback, ConstraintSet, ServingWorkload
from swishpress.search.driver import SearchSetup
from swishpress.search.earlier_result import read_earlier_result
from swishpress.search.goal import ClosestGoal, FastestGoal, Goal, RankGoal, SmallestGoal
from swishpress.targets.cpu import CpuTarget
from swishpress.targets.cuda import CudaTarget
from swishpress.targets.quantization_spec import BLOCKWISE_OPSET, INT8_SYMMETRIC
from swishpress.targets.target import ServingTarget
from swishpress.tasks.task import RowPrediction
from swishpress.training.teacher import Teacher


def prepare_search(
    problem: Problem,
    options: Options,
    device: torch.device,
    accept: AcceptCallback | None,
    start_from: File | None = None,
) -> SearchSetup:
    target = select_serving_target(problem, options)
    model = problem.model
    train_indices = problem.split.train_indices
    parity_inputs = problem.get_inputs(train_indices[: count_parity_rows(model)])
    network = load_verified_student(model, problem.runner, parity_inputs, device)
    teacher = Teacher(
        network, problem.tasks, problem.dataset.inputs, train_indices, options.seed, problem.tokens_per_row
    )
    device_baseline = None
    if should_validate_on_device(model, device):
        device_baseline = create_verified_predictor(network, problem.runner, parity_inputs)
    evaluator = problem.create_evaluator(options, teacher.vectors_per_row, device_baseline=device_baseline)
    workload = ServingWorkload(
        target,
        model.signature,
        evaluator.validation_sample.inputs,
        model.signature.get_served_batch_size(options.batch_size),
    )
    workload.target.validate_sequence_length(problem.file, model.signature, workload.rows)
    served_vector_count = options.sequence_length or teacher.vectors_per_row
    goal = _create_goal(problem, options, ConstraintSet(options.budgets, workload, accept), served_vector_count)
    return SearchSetup(
        goal=goal,
        teacher=teacher,
        evaluator=evaluator,
        plan=plan_execution(model, device, options.time_budget, teacher.vectors_per_row, prunes_once=goal.prunes_once),
        validation_indices=problem.split.validation_indices,
        tolerance=options.effective_tolerance,
        derivative_tolerance=options.derivative_tolerance,
        trusts_labels=options.trust_labels,
        diagnoser=_create_diagnoser(problem, teacher),
        limits_agreement="agreement" in options.limits,
        earlier_result=read_earlier_result(start_from, network) if start_from else None,
    )


def select_serving_target(problem: Problem, options: Options) -> ServingTarget:
    """Also make `problem` evaluate candidates there. The CPU provider would widen a float16 product to float32."""
    if options.serving_device == "cpu":
        return CpuTarget(options.threads, options.sequence_length)
    device_index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    target = CudaTarget(options.threads, options.sequence_length, device_index)
    target.require_provider()
    problem.runner.serving_provider = target.provider
    return target


def limit_threads(options: Options, problem: Problem) -> Options:
    """Lower `threads` to the available cores, and add a warning to `problem` if that changes it."""
    core_count = joblib.cpu_count()
    if options.threads <= core_count:
        return options
    problem.warnings.append(f"threads={options.threads} was lowered to {core_count}, the cores that the job had.")
    return options.model_copy(update={"threads": core_count})


def compute_search_fingerprint(problem: Problem, options: Options) -> str:
    """Identify the search that a checkpoint belongs to. `threads` is left out, since it depends on the machine."""
    request = options.model_dump_json(exclude={"threads"})
    split = problem.split
    return compute_sha256([problem.source_hash.encode(), request.encode(), split.train_indices, split.test_indices])


def _select_opset(problem: Problem, options: Options) -> int:
    """Return the opset whose formats the result may have. The writer raises the opset only for blockwise weights."""
    model = problem.model.onnx
    opset = model.opset_imports[""]
    if options.max_opset is None:
        return opset
    if options.max_opset < opset:
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"max_opset={options.max_opset} is below the original's opset, {opset}, and an opset is never lowered. "
            f"Export the model at opset {options.max_opset}, or raise max_opset.",
        )
    if options.max_opset < BLOCKWISE_OPSET:
        return opset
    if can_raise_opset(model, BLOCKWISE_OPSET):
        return max(opset, BLOCKWISE_OPSET)
    problem.warnings.append(
        f"onnx cannot convert the model from opset {opset} to {BLOCKWISE_OPSET}, so no blockwise weights were tried. "
        f"Export it at opset {BLOCKWISE_OPSET}, with standard operators."
    )
    return opset


def _create_diagnoser(problem: Problem, teacher: Teacher) -> MismatchDiagnoser | None:
    if not isinstance(teacher.supervised_task, RowPrediction):
        return None
    rows = np.concatenate([problem.split.validation_indices, problem.split.train_indices])
    macs_per_row = problem.model.multiplications * teacher.vectors_per_row
    return MismatchDiagnoser(problem.runner, teacher.supervised_task, problem.dataset, rows, macs_per_row)


def _create_goal(problem: Problem, options: Options, constraints: ConstraintSet, vectors_per_row: int) -> Goal:
    quantizations = constraints.workload.target.list_quantization_specs(_select_opset(problem, options))
    if not options.int8:
        quantizations = [spec for spec in quantizations if not spec.is_integer]
    # A quantized activation is a step function, whose derivative is useless.
    if options.derivative_tolerance:
        quantizations = [spec for spec in quantizations if not spec.quantizes_activations]
    # Only a float32 layer takes this format, and it would displace the weight-only formats that the others need.
    if any(layer.dtype != ir.DataType.FLOAT for layer in problem.model.layers):
        quantizations = [spec for spec in quantizations if spec != INT8_SYMMETRIC]
    arguments = (problem.model, problem.file, constraints, quantizations, vectors_per_row)
    # `layers` names all that may change.
    quantizes_tables = not options.layers
    match options.goal:
        case "rank":
            may_raise_ranks = options.rank_ratio is None
            return RankGoal(
                *arguments,
                problem.rank_plan,
                options.effective_tolerance,
                may_raise_ranks,
                quantizes_tables=quantizes_tables,
            )
        case "smallest":
            return SmallestGoal(*arguments, quantizes_tables=quantizes_tables)
        case "fastest":
            return FastestGoal(*arguments, quantizes_tables=quantizes_tables)
        case "closest":
            return ClosestGoal(*arguments, quantizes_tables=quantizes_tables)
