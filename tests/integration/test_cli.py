"""`swishpress compress` without a service."""

import json

from bench.harness import count_multiplications
from tests.helpers.cli import run_cli, run_compress
from tests.helpers.tables import write_spark_directory


def test_compress_with_default_goal_writes_model_and_report(regressor, tmp_path):
    model_path = tmp_path / "out.onnx"
    report_path = tmp_path / "report.json"
    result = run_compress(regressor, model_path, "--report", report_path, "--seed", 3)
    assert result.exit_code == 0, result.output
    report = json.loads(report_path.read_text())
    assert count_multiplications(model_path.read_bytes()) == report["compressed"]["multiplications"] == 3504
    assert ["multiplications", "5,040", "3,504", "1.44x"] in [line.split() for line in result.output.splitlines()]


def test_compress_with_unmet_tolerance_writes_no_model(regressor, tmp_path):
    result = run_compress(regressor, tmp_path / "out.onnx", "--rank-ratio", 0.03, "--time-budget", 0.2)
    assert result.exit_code == 4
    assert "tolerance_not_met" in result.output
    assert list(tmp_path.iterdir()) == []


def test_compress_with_directory_as_dataset_reads_its_parts(regressor, tmp_path):
    directory = write_spark_directory(tmp_path / "table", [("day=1", {"x": regressor.x.tolist()})])
    result = run_cli("compress", regressor.model, "--dataset", directory, "-o", tmp_path / "out.onnx", "--json")
    assert result.exit_code == 0, result.output
    assert "'day' were not used" in " ".join(json.loads(result.stdout)["report"]["assumptions"])


def test_compress_command_with_default_values_reports_only_given_flags(regressor, tmp_path):
    flags = ["--goal", "rank", "--int8", "true", "--step-budget", 0, "--tolerance", 9, "--json"]
    result = run_compress(regressor, tmp_path / "model.onnx", *flags)
    expected = {"goal": "rank", "int8": True, "step_budget": 0, "tolerance": 9}
    assert json.loads(result.stdout)["report"]["options"] == expected
