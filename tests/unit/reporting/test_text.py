import pytest

from swishpress.reporting.text import format_with_unit


@pytest.mark.parametrize(
    ("value", "metric", "option", "expected"),
    [
        (2.561, "rmse", "tolerance", "256%"),
        (2.561, "segments:rmse:price", "limits.rmse", "2.56 output units"),
        (0.004, "recall@0.1", "limits.recall@0.1", "0.4 points"),
        (0.02, "slices:log_loss", None, "0.02 nats"),
        (0.03, "perplexity", "tolerance", "3%"),
        (1e30, "non_finite_outputs", "tolerance", "not finite"),
    ],
)
def test_format_with_unit_for_each_metric_uses_its_unit(value, metric, option, expected):
    assert format_with_unit(value, metric, option) == expected
