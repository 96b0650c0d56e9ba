"""The unit, direction and description of each metric that a report can contain."""

from dataclasses import dataclass

from swishpress.api.check_id import CheckId


@dataclass(frozen=True)
class Unit:
    """A value is multiplied by `scale`, and followed by `suffix`, or by `singular_suffix` if it is then 1."""

    suffix: str
    scale: float = 1
    singular_suffix: str | None = None


PERCENT = Unit("%", scale=100)
OUTPUT_UNITS = Unit(" output units")
_POINTS = Unit(" points", scale=100, singular_suffix=" point")
_STD = Unit(" std. dev.")
_RESIDUAL_STD = Unit(" std. dev. of the residuals")
_TOLERANCES = Unit(" of tolerance")


@dataclass(frozen=True)
class MetricSpec:
    """How a metric is displayed.

    Attributes:
        unit: The unit of a check's change, bounds and limit.
        description: An explanation, for a metric whose name is not standard.
        is_error_magnitude: The metric's scale depends on the model. Two values are compared by their ratio, and an
            entry of `limits` bounds their difference in output units.
        is_two_sided: Neither a higher nor a lower value is better.
    """

    unit: Unit
    description: str | None = None
    higher_is_better: bool = False
    is_error_magnitude: bool = False
    is_two_sided: bool = False


METRIC_SPECS = {
    "accuracy": MetricSpec(_POINTS, higher_is_better=True),
    "balanced_accuracy": MetricSpec(_POINTS, higher_is_better=True),
    "auc": MetricSpec(_POINTS, higher_is_better=True),
    "average_precision": MetricSpec(_POINTS, higher_is_better=True),
    "precision": MetricSpec(_POINTS, higher_is_better=True),
    "recall": MetricSpec(_POINTS, higher_is_better=True),
    "agreement": MetricSpec(_POINTS, "rows with the same prediction as the original", higher_is_better=True),
    "balanced_agreement": MetricSpec(_POINTS, higher_is_better=True),
    "neighbours": MetricSpec(_POINTS, higher_is_better=True),
    "cosine": MetricSpec(Unit(" of cosine"), higher_is_better=True),
    "calibration": MetricSpec(_POINTS),
    "log_loss": MetricSpec(Unit(" nats")),
    "thresholds": MetricSpec(PERCENT, "rows that cross a probability threshold"),
    "rmse": MetricSpec(PERCENT, is_error_magnitude=True),
    "log_rmse": MetricSpec(PERCENT, "RMSE, on a log scale", is_error_magnitude=True),
    "mae": MetricSpec(OUTPUT_UNITS, is_error_magnitude=True),
    "p99_error": MetricSpec(OUTPUT_UNITS, is_error_magnitude=True),
    "relative_error": MetricSpec(_POINTS),
    "bias": MetricSpec(_RESIDUAL_STD, "shift in the mean output"),
    "log_bias": MetricSpec(_RESIDUAL_STD, "shift in the mean output, on a log scale"),
    "coverage": MetricSpec(_POINTS, "fraction of labels below the output", is_two_sided=True),
    "log_coverage": MetricSpec(_POINTS, "fraction of labels below the output", is_two_sided=True),
    "perplexity": MetricSpec(PERCENT, is_error_magnitude=True),
    "divergence": MetricSpec(Unit(" nats per token"), "from the original's probabilities"),
    "distance": MetricSpec(_STD, "RMS distance from the original's output"),
    "log_distance": MetricSpec(_STD, "RMS distance, on a log scale"),
    "unmasked_distance": MetricSpec(_STD, "RMS distance, without masked values"),
    "logit_distance": MetricSpec(_STD, "the raw logits that the labels do not constrain"),
    "increment_distance": MetricSpec(PERCENT, "RMS distance, relative to the output's difference from its input"),
    "departure": MetricSpec(_TOLERANCES, "deviation from the original's predictions"),
    "log_departure": MetricSpec(_TOLERANCES, "deviation from the original's predictions, on a log scale"),
    "interface": MetricSpec(Unit(" differences", singular_suffix=" difference")),
    "bytes": MetricSpec(Unit(" bytes"), "the size of the candidate's files"),
    "multiplications": MetricSpec(Unit(" multiplications"), "per row"),
    "latency_ms": MetricSpec(Unit(" ms"), "one call at the served batch size"),
    "non_finite_outputs": MetricSpec(_TOLERANCES),
    "input_effects": MetricSpec(PERCENT, "the effect of one input on the prediction"),
    "derivative": MetricSpec(PERCENT, "relative error of the input derivatives"),
    "quality_floor": MetricSpec(PERCENT, "advantage over a constant prediction that is lost"),
}
# For a metric in a report from a newer service.
_UNKNOWN_METRIC_SPEC = MetricSpec(Unit(""))


def get_metric_spec(name: str) -> MetricSpec:
    """Return the spec for a check or a metric, by its full `name`, such as `slices:rmse:price` or `recall@0.1`."""
    return METRIC_SPECS.get(CheckId.from_string(name).metric, _UNKNOWN_METRIC_SPEC)
