"""A metric that a task can compute: its formula, and the predictions and targets that it is applied to."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.check_id import CheckId
from swishpress.execution.runner import Outputs
from swishpress.graph.signature import Array


@dataclass(frozen=True)
class MetricFormula:
    """The metric is `transform(mean(compute_row_values(predictions, targets)))`.

    Attributes:
        is_pointwise: False if a row's value depends on other rows, so that a whole sample of real rows is needed.
        compute_min_unseen_loss: Maps the baseline's predictions and the targets to `RowScores.min_unseen_loss`.
        compute_extra_margin: Maps the baseline's predictions, the candidate's and the targets to
            `RowScores.extra_margin`.
    """

    compute_row_values: Callable[[Array, Array], Array]
    is_higher_better: bool = False
    is_pointwise: bool = True
    transform: Callable[[Array], Array] = np.asarray
    compute_min_unseen_loss: Callable[[Array, Array], Array | float] = lambda *_: 0.0
    compute_extra_margin: Callable[[Array, Array, Array], Array | float] = lambda *_: 0.0


@dataclass(frozen=True)
class Metric:
    """A formula bound to some output columns.

    Attributes:
        id: The metric's name and argument, without a subject.
        reference_check_ids: The ids of another check on the same columns, which supply the subjects.
        get_labels: Maps dataset indices to labels. If None, the baseline's predictions are the targets.
    """

    id: CheckId
    reference_check_ids: list[CheckId]
    formula: MetricFormula
    get_predictions: Callable[[Outputs], Array]
    get_labels: Callable[[Array], Array] | None = None

    @property
    def check_ids(self) -> list[CheckId]:
        return [replace(self.id, subject=reference.subject) for reference in self.reference_check_ids]

    def compute_values(self, outputs: Outputs, baseline_outputs: Outputs, rows: Array) -> dict[str, float]:
        """Return the values by formatted check id. Without labels, only the worst column's value is returned."""
        predictions = self.get_predictions(outputs)
        if self.get_labels:
            targets = self.get_labels(rows)
        elif outputs is baseline_outputs:
            targets = predictions
        else:
            targets = self.get_predictions(baseline_outputs)
        values = self.formula.transform(self.formula.compute_row_values(predictions, targets).mean(0)).tolist()
        if self.get_labels or len(values) == 1:
            return dict(zip(map(str, self.check_ids), values, strict=True))
        return {str(self.id): min(values) if self.formula.is_higher_better else max(values)}
