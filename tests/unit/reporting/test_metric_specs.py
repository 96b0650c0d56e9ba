from swishpress.api.check_id import CheckId
from swishpress.api.options import METRICS
from swishpress.reporting.metric_specs import METRIC_SPECS, get_metric_spec


def test_metric_specs_cover_every_metric_of_limits():
    assert {CheckId.from_string(name).metric for name in METRICS} <= METRIC_SPECS.keys()


def test_get_metric_spec_ignores_scope_argument_and_subject():
    assert get_metric_spec("segments:recall@0.1:rmse:a@b") is METRIC_SPECS["recall"]
