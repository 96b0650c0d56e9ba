"""TorchScript code is interpreted as data, with access to nothing but tensors."""

import zipfile

import pytest
import torch
from torch import nn

from swishpress import SwishpressError
from swishpress.files import File
from swishpress.importers.model_file import read_model
from swishpress.importers.pytorch import torchscript_code
from tests.helpers.torch_files import import_as_onnx, save_module


def scale_output(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return 2 * output


def save_with_statement(path, statement):
    """Save a scripted Linear layer whose forward starts with `statement`."""
    with zipfile.ZipFile(save_module("script", nn.Linear(5, 2), None, path)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    first_line = b"    weight = self.weight\n"
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(first_line, f"    {statement}\n".encode() + first_line))
    return File.from_path(path)


def test_read_model_with_forward_hook_is_refused(tmp_path):
    module = nn.Linear(5, 2)
    module.register_forward_hook(scale_output)
    with pytest.raises(SwishpressError, match="has hooks"):
        import_as_onnx(save_module("script", module, None, tmp_path / "model"))


@pytest.mark.parametrize(
    "statement",
    [
        "torch.save(input, PATH)",
        "torch.from_file(PATH, True, 4)",
        "open(PATH, 'w')",
        "__import__('os').mkdir(PATH)",
        "import os; os.mkdir(PATH)",
        "input.numpy().tofile(PATH)",
        "getattr(input, '__class__')",
    ],
)
def test_read_model_with_side_effect_is_refused_without_executing_it(tmp_path, statement):
    marker = tmp_path / "executed"
    file = save_with_statement(tmp_path / "model", statement.replace("PATH", repr(str(marker))))
    with pytest.raises(SwishpressError, match=r"unsupported_model.*not supported"):
        read_model(file)
    assert not marker.exists()


@pytest.mark.parametrize("statement", ["while True: pass", "_0 = torch.mul([0], 10000000000)"])
def test_read_model_with_unbounded_work_exceeds_limit(tmp_path, monkeypatch, statement):
    monkeypatch.setattr(torchscript_code, "_MAX_STEPS", 1000)
    with pytest.raises(SwishpressError, match="limit_exceeded"):
        read_model(save_with_statement(tmp_path / "model", statement))


def test_read_model_with_mismatched_lstm_shapes_is_refused_without_crash(tmp_path):
    state = "[torch.zeros([1, 1, 3]), torch.zeros([1, 1, 3])]"
    weights = "[torch.ones([12, 5]), torch.ones([12, 3])]"
    statement = f"torch.lstm(torch.ones([9, 99, 5]), {state}, {weights}, False, 1, 0., False, False, False)"
    with pytest.raises(SwishpressError, match="none that was tried fits"):
        read_model(save_with_statement(tmp_path / "model", statement))


def test_read_model_reports_damage_only_with_wrong_checksum(tmp_path):
    file = save_with_statement(tmp_path / "model", "_0, _1 = None")
    with pytest.raises(SwishpressError, match="unsupported_model") as error_info:
        read_model(file)
    assert "damaged" not in error_info.value.detail
    file.path.write_bytes(file.path.read_bytes().replace(b"_0, _1", b"_0, _2"))
    with pytest.raises(SwishpressError, match=r"invalid_model.*damaged"):
        read_model(file)
