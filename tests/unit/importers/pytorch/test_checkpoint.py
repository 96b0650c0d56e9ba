"""A model's state dict is extracted from a training checkpoint."""

import argparse
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from bench.workloads import build_swish_mlp
from swishpress.files import File
from swishpress.importers.model_file import read_model
from tests.helpers.torch_files import assert_import_matches_module


class Settings(dict):
    pass


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_import_of_checkpoint_matches_module_and_lists_skipped_tensors(tmp_path, inputs, is_zip_format):
    module = build_swish_mlp(5, 9, 9, 2)
    checkpoint = {
        "state_dict": {**module.state_dict(), "criterion.weight": torch.ones(2), "val_acc.tp": torch.ones(1)},
        "args": argparse.Namespace(rate=1),
        "loss": np.float64(1),
        "returns": [deque([1.0, 2.0], maxlen=100), deque(), deque([deque([3])])],
        "settings": Settings(rate=1, history=defaultdict(list, loss=[1])),
        "optimizer": torch.optim.Adam(module.parameters()).state_dict(),
    }
    torch.save(checkpoint, tmp_path / "model", _use_new_zipfile_serialization=is_zip_format)
    assert_import_matches_module(tmp_path / "model", module, inputs)
    assert "'criterion.weight', 'val_acc.tp'" in read_model(File.from_path(tmp_path / "model")).notes[1]
