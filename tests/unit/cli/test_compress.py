import pytest

from tests.helpers.cli import run_cli


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["-o", "out.onnx", "--tolerance", -1], "tolerance: Input should be"),
        (["-o", "model.onnx"], "must not overwrite another file of this job: model.onnx"),
        (["-o", "out.onnx", "--report", "out.onnx"], "must not overwrite another file of this job: out.onnx"),
        (["-o", "absent/out.onnx"], "the directory absent does not exist"),
        (["-o", "out.onnx", "--limit=mae"], "--limit expects NAME=VALUE, but got 'mae'"),
        (["-o", "out.onnx", "--limit=mae=1", "--limit=mae=2"], "pass each name once"),
        (["-o", "out.onnx", "--limit=mae=x"], "limits 'mae': Input"),
    ],
)
def test_compress_with_invalid_flag_prints_usage_error(tmp_path, monkeypatch, flags, expected_message):
    monkeypatch.chdir(tmp_path)
    result = run_cli("compress", "model.onnx", "--dataset", "data.npz", *flags)
    assert result.exit_code == 2
    assert expected_message in result.output
