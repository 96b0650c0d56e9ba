"""The inputs of a live module are inferred from a table's columns."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from torch import nn

from swishpress import Options, SwishpressError
from swishpress.data.example_inputs import infer_example_inputs
from swishpress.files import File
from swishpress.importers.live_module import list_required_parameters
from swishpress.staging import stage_input_files

GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(GENERATOR.normal(size=(50, 6)), columns=["a", "b", "c", "d", "e", "label"])
STORES = GENERATOR.integers(7, size=50)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user_tower = nn.Linear(3, 4)
        self.item_tower = nn.Linear(2, 4)

    def forward(self, user, item):
        return (self.user_tower(user) * self.item_tower(item)).sum(1)


class Concatenating(nn.Linear):
    def forward(self, x, time, scale=1.0):
        return scale * super().forward(torch.cat([x, time], 1))


class Scaling(nn.Linear):
    def forward(self, x, exposure):
        return super().forward(x) * exposure


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.stores = nn.Embedding(7, 2)
        self.head = nn.Linear(7, 1)

    def forward(self, store, numeric):
        return self.head(torch.cat([self.stores(store), numeric], 1))


def describe_example(directory, module, frame, **options):
    frame.to_csv(directory / "rows.csv", index=False)
    file = File.from_path(directory / "rows.csv")
    example = infer_example_inputs(module, list_required_parameters(module), file, Options(**options))
    return [(batch.dtype, *batch.shape[1:]) for batch in example]


@pytest.mark.parametrize(
    ("module", "frame", "options", "expected"),
    [
        (TwoTowers(), FRAME, {}, [(torch.float32, 3), (torch.float32, 2)]),
        (TwoTowers(), FRAME.assign(city="Rome"), {"features": list("edcba")}, [(torch.float32, 3), (torch.float32, 2)]),
        (Concatenating(5, 1), FRAME.rename(columns={"a": "time"}), {}, [(torch.float32, 4), (torch.float32, 1)]),
        (Scaling(4, 1), FRAME, {}, [(torch.float32, 4), (torch.float32, 1)]),
        (Embedding(), FRAME.assign(store=STORES), {}, [(torch.int64,), (torch.float32, 5)]),
    ],
    ids=["by position", "features", "by name", "broadcast", "index"],
)
def test_infer_example_inputs_with_unique_division_gives_its_shapes(tmp_path, module, frame, options, expected):
    assert describe_example(tmp_path, module, frame, **options) == expected


@pytest.mark.parametrize(
    ("module", "frame", "expected_message"),
    [
        (Concatenating(5, 1), FRAME, "several ways to divide.*x_0, x_1"),
        (TwoTowers(), FRAME.assign(spare=1.5), "runs on no division.*torch reported"),
    ],
)
def test_infer_example_inputs_without_unique_division_names_fix(tmp_path, module, frame, expected_message):
    with pytest.raises(SwishpressError, match=f"dataset_mismatch.*{expected_message}"):
        describe_example(tmp_path, module, frame)


def test_staging_several_inputs_and_data_frame_exports_each_parameter():
    with stage_input_files(Embedding(), FRAME.assign(store=STORES), None, None, None, Options()) as files:
        inputs = onnx.load(files.model.path).graph.input
    assert [onnx.helper.printable_value_info(value) for value in inputs] == [
        "%store[INT64, batch]",
        "%numeric[FLOAT, batchx5]",
    ]
