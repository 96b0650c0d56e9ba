"""Turn the `limits` option into tasks that check each named metric."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.api.options import METRICS
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array
from swishpress.tasks.assign import TaskSet
from swishpress.tasks.metric import Metric
from swishpress.tasks.output_matching import OutputMatching, UnlabelledHeadMetrics
from swishpress.tasks.task import RowScores, Scorer, Task

_CLASSIFICATION_METRICS = ("accuracy", "auc", "average_precision", "log_loss", "calibration", "precision", "recall")
# A valid argument for each placeholder in `METRICS`.
_EXAMPLE_ARGUMENTS: dict[str | None, str] = {"T": "0.5", "K": "1"}


@dataclass(frozen=True)
class MetricLimit(Task):
    """Checks that `metric` degrades by at most `max_change`."""

    metric: Metric
    max_change: float

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        metric = self.metric
        formula = metric.formula
        if not (is_full_split or formula.is_pointwise):
            return lambda _: []
        check_ids = metric.check_ids
        sign = -1 if formula.is_higher_better else 1
        baseline = metric.get_predictions(baseline_outputs)
        labels = metric.get_labels(rows) if metric.get_labels and rows is not None else None
        targets = baseline if labels is None else labels
        perfect_values = formula.compute_row_values(baseline, baseline)
        baseline_values = perfect_values if labels is None else formula.compute_row_values(baseline, labels)
        baseline_mean = baseline_values.mean(0)
        min_unseen_loss = formula.compute_min_unseen_loss(baseline, targets)

        def to_metric_change(mean_change: Array) -> Array:
            return np.asarray(formula.transform(baseline_mean + mean_change) - formula.transform(baseline_mean))

        def score_outputs(outputs: Outputs) -> list[RowScores]:
            predictions = metric.get_predictions(outputs)
            deviation = sign * (formula.compute_row_values(predictions, baseline) - perfect_values)
            if labels is None:
                loss_delta = deviation
            else:
                loss_delta = sign * (formula.compute_row_values(predictions, labels) - baseline_values)
            if not formula.is_pointwise:
                deviation = np.broadcast_to(deviation.mean(0), loss_delta.shape)
            scores = RowScores(
                check_ids,
                self.max_change,
                to_metric_change,
                deviation,
                loss_delta,
                min_unseen_loss=min_unseen_loss,
                extra_margin=formula.compute_extra_margin(baseline, predictions, targets),
                option=_format_option_name(metric.id),
            )
            return [scores]

        return score_outputs


@dataclass(frozen=True)
class BoundedMetricLimit(Task):
    """Repeats one of the `bounded_metrics` checks of `task` with the limit `max_change`, in the same units."""

    task: Task
    metric_id: CheckId
    max_change: float

    def create_scorer(self, baseline_outputs: Outputs, rows: Array | None, *, is_full_split: bool) -> Scorer:
        scorer = self.task.create_scorer(baseline_outputs, rows, is_full_split=is_full_split)
        option = _format_option_name(self.metric_id)
        return lambda outputs: [
            replace(scores, limits=self.max_change, option=option, is_sliced=False, probabilities=None)
            for scores in scorer(outputs)
            if scores.check_ids[0].metric == self.metric_id.metric
        ]


def create_limit_tasks(tasks: TaskSet, limits: Mapping[str, float]) -> list[Task]:
    """Raise `SwishpressError` if no task supports one of the metrics in `limits`."""
    limit_tasks: list[Task] = []
    for name, max_change in limits.items():
        metric_id = CheckId.from_string(name)
        metric_tasks = _build_limit_tasks(tasks, metric_id, max_change)
        if not metric_tasks:
            raise _create_unsupported_metric_error(tasks, metric_id)
        limit_tasks += metric_tasks
    return limit_tasks


def apply_limits_to_training(tasks: TaskSet, limits: Mapping[str, float]) -> None:
    """Tighten an embedding's training loss if a `cosine` or `neighbours@K` limit is stricter than the tolerance.

    At a relative RMS distance d, a fraction of about d of the neighbors is lost, and the cosine falls by d^2 / 2.
    """
    distances = [limit for name, limit in limits.items() if CheckId.from_string(name).metric == "neighbours"]
    if "cosine" in limits:
        distances.append((2 * limits["cosine"]) ** 0.5)
    if not distances:
        return
    embeddings = [
        task.columns
        for task in tasks.evaluation_tasks
        if isinstance(task, UnlabelledHeadMetrics) and task.find_metric(CheckId("cosine"))
    ]
    for task in tasks.training_tasks:
        if isinstance(task, OutputMatching) and any(task.columns is columns for columns in embeddings):
            task.allowed_rms_error = np.minimum(task.allowed_rms_error, min(distances) * task.std)


def list_reported_metrics(tasks: TaskSet, limited_names: Iterable[str]) -> list[Metric]:
    """Return each task's default metrics, followed by those in `limited_names`."""
    metric_ids = [metric_id for task in tasks.evaluation_tasks for metric_id in task.default_metrics]
    metric_ids += map(CheckId.from_string, limited_names)
    return [metric for metric_id in dict.fromkeys(metric_ids) for metric in _find_metrics(tasks, metric_id)]


def _format_option_name(metric_id: CheckId) -> str:
    return f"limits.{metric_id}"


def _find_metrics(tasks: TaskSet, metric_id: CheckId) -> list[Metric]:
    """Unlabelled outputs are used only if no other output supports the metric."""
    matches = [(task, metric) for task in tasks.evaluation_tasks if (metric := task.find_metric(metric_id))]
    preferred = [metric for task, metric in matches if not isinstance(task, UnlabelledHeadMetrics)]
    return preferred or [metric for _, metric in matches]


def _build_limit_tasks(tasks: TaskSet, metric_id: CheckId, max_change: float) -> list[Task]:
    bounding_tasks = [task for task in tasks.evaluation_tasks if metric_id in task.bounded_metrics]
    if bounding_tasks:
        return [BoundedMetricLimit(task, metric_id, max_change) for task in bounding_tasks]
    return [MetricLimit(metric, max_change) for metric in _find_metrics(tasks, metric_id)]


def _format_supported_metrics(tasks: TaskSet) -> str:
    names = []
    for name in METRICS:
        template = CheckId.from_string(name)
        example = replace(template, argument=_EXAMPLE_ARGUMENTS.get(template.argument))
        if _build_limit_tasks(tasks, example, max_change=1):
            names.append(name)
    return format_names(names, len(METRICS))


def _create_unsupported_metric_error(tasks: TaskSet, metric_id: CheckId) -> SwishpressError:
    supported = _format_supported_metrics(tasks)
    if tasks.kind == "imitation" and metric_id.metric in _CLASSIFICATION_METRICS:
        return SwishpressError(
            Code.DATASET_MISMATCH,
            f"The limit on {metric_id} needs classes as labels, and the job has none. Set target to the label column, "
            f"or limit one of {supported}.",
        )
    return SwishpressError(
        Code.INVALID_REQUEST,
        f"The limit on {metric_id} does not suit this model's task, {tasks.kind}. Limit one of {supported}.",
    )
