"""The string form of a check id, which is part of the report."""

import pytest

from swishpress.api.check_id import CheckId


@pytest.mark.parametrize(
    ("text", "check_id"),
    [
        ("rmse", CheckId("rmse")),
        ("rmse:price", CheckId("rmse", "price")),
        ("rmse:", CheckId("rmse", "")),
        ("recall@0.10", CheckId("recall", argument="0.10")),
        ("accuracy:label:churn", CheckId("accuracy", "label:churn")),
        ("rmse:user@host", CheckId("rmse", "user@host")),
        ("rmse:slices:a", CheckId("rmse", "slices:a")),
        ("slices:distance", CheckId("distance", scope="slices")),
        ("segments:recall@0.1:y[0]", CheckId("recall", "y[0]", "0.1", "segments")),
    ],
)
def test_check_id_with_any_parts_round_trips(text, check_id):
    assert str(check_id) == text
    assert CheckId.from_string(text) == check_id
