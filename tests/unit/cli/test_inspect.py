from tests.helpers.cli import run_cli


def test_inspect_with_default_options_prints_planned_ranks(regressor):
    rows = [line.split() for line in run_cli("inspect", regressor.model).output.splitlines()]
    assert ["w1", "48", "x", "48", "1", "2,304", "16", "1,536"] in rows
