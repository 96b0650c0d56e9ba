import pytest
from pydantic import ValidationError

from swishpress import Options


@pytest.mark.parametrize("argument", ["0.1", ".05", "0.250", "1e-3", "2.5e-04"])
def test_limits_with_probability_argument_is_accepted(argument):
    assert Options(limits={f"Recall@{argument}": 0.1}).limits == {f"recall@{argument}": 0.1}


@pytest.mark.parametrize("argument", ["0.0", "0.", "1", "1.5", "0.1x"])
def test_limits_with_invalid_argument_raises(argument):
    with pytest.raises(ValidationError, match="is not a metric"):
        Options(limits={f"recall@{argument}": 0.1})


@pytest.mark.parametrize("prefix", ["0.", "1.", "1e-"])
@pytest.mark.parametrize("digit", "01")
def test_limits_with_long_key_raises_without_backtracking(prefix, digit):
    """A pattern with quadratic backtracking would need hours for a key of this length."""
    with pytest.raises(ValidationError, match="is not a metric"):
        Options(limits={f"recall@{prefix}{digit * 10**6}x": 0.1})


def test_closest_goal_requires_budget_and_has_no_default_tolerance():
    with pytest.raises(ValidationError, match="needs max_bytes"):
        Options(goal="closest")
    options = Options(goal="Closest", max_bytes=1)
    assert options.tolerance is None
    assert Options(**options.model_dump()).tolerance is None
    assert Options().tolerance == 0.01
