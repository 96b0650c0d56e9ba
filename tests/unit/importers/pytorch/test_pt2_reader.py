"""The axes that a `.pt2` declares dynamic stay dynamic."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from swishpress.targets.sessions import open_session
from tests.helpers.torch_files import import_as_onnx


class TokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(9, 8)
        self.positions = nn.Embedding(12, 8)
        self.projection = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, token_ids, weights, context):
        x = self.tokens(token_ids) + self.positions(torch.arange(token_ids.shape[1]))
        heads = x.view(x.shape[0], x.shape[1], 2, 4).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        x = self.projection(attended.transpose(1, 2).flatten(2))
        return self.head(x * weights[:, :, None] + context[:, None])


def sample_inputs(batch_size, length):
    return torch.randint(9, (batch_size, length)), torch.rand(batch_size, length), torch.rand(batch_size, 8)


@pytest.mark.parametrize(("example_length", "has_dynamic_batch"), [(5, True), (12, False)])
@torch.no_grad()
def test_import_pt2_with_dynamic_sequence_runs_on_other_lengths(tmp_path, example_length, has_dynamic_batch):
    module = TokenModel().eval()
    batch_axes = {0: torch.export.Dim("batch")} if has_dynamic_batch else {}
    token_axes = batch_axes | {1: torch.export.Dim("length", max=12)}
    dynamic_shapes = (token_axes, token_axes, batch_axes)
    program = torch.export.export(module, sample_inputs(3, example_length), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, tmp_path / "model.pt2")

    (onnx_bytes,) = import_as_onnx(tmp_path / "model.pt2")

    graph = onnx.load_from_string(onnx_bytes).graph
    assert list(map(onnx.helper.printable_value_info, (*graph.input, *graph.output))) == [
        "%input[INT64, batchxsequence]",
        "%input_1[FLOAT, batchxsequence]",
        "%input_2[FLOAT, batchx8]",
        "%output[FLOAT, batchxsequencex2]",
    ]
    session = open_session(onnx_bytes, 1)
    for length in (1, 7, 12):
        inputs = sample_inputs(4, length)
        (actual,) = session.run(None, {value.name: x.numpy() for value, x in zip(graph.input, inputs, strict=True)})
        np.testing.assert_allclose(actual, module(*inputs), atol=1e-5)
