"""A live module is exported without lossy rewrites, compared with its export, and left unchanged."""

import copy
import warnings

import numpy as np
import onnx
import pandas
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import swishpress
from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp
from swishpress import Options, SwishpressError
from swishpress.importers.live_module import export_module
from swishpress.importers.pytorch.errors import EXPORT_COMMAND
from swishpress.staging import stage_input_files
from tests.helpers.transformer_models import create_transformer, generate_transformer_rows

ROWS = (10 ** np.random.default_rng(0).uniform(-12, 0, (600, 4))).astype(np.float32)


class Wrapper(nn.Module):
    """Computes `function(network, x)`."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.network = build_swish_mlp(4, 32, 32, 1)
        self.function = function

    def forward(self, x):
        return self.function(self.network, x)


def apply_to_logarithm(network, x):
    return network(torch.log(x + 1e-9) / 10)


def clamp_outside_export(network, x):
    """Differs from its export on about one row in 30, and on neither of the example's."""
    return network(x if torch.compiler.is_exporting() else x.clamp(max=0.8))


def stage_module(module, dataset):
    """Return the bytes of the verified export."""
    with stage_input_files(module, dataset, None, None, None, Options()) as files:
        return files.model.path.read_bytes()


def test_compress_with_small_epsilon_matches_module():
    module = Wrapper(apply_to_logarithm)
    result = swishpress.compress(module, ROWS, tolerance=0.05)
    expected = module(torch.from_numpy(ROWS)).detach().numpy()
    assert np.sqrt(np.mean((predict_outputs(result.model, ROWS) - expected) ** 2)) < 0.05 * expected.std()


def test_export_command_with_small_epsilon_gives_compressible_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Wrapper(apply_to_logarithm)
    with warnings.catch_warnings(action="ignore"):
        exec(EXPORT_COMMAND, {"torch": torch, "model": module, "example_batch": torch.from_numpy(ROWS[:2])})
    result = swishpress.compress("model.onnx", ROWS, tolerance=0.05)
    expected = module(torch.from_numpy(ROWS)).detach().numpy()
    assert np.sqrt(np.mean((predict_outputs(result.model, ROWS) - expected) ** 2)) < 0.05 * expected.std()
    assert result.report.original.multiplications == 4 * 32 + 32 * 32 + 32
    assert not result.report.warnings


def test_export_with_neutral_elements_removes_only_exact_ones(tmp_path):
    module = Wrapper(lambda network, x: network((x * 1.000001 - 1e-9) * 1.0 + 0.0))
    module.network.insert(1, nn.BatchNorm1d(32))
    graph = onnx.load(export_module(module, ROWS, tmp_path / "model.onnx")).graph
    hidden_layer = ["Gemm", "Sigmoid", "Mul"]
    assert [node.op_type for node in graph.node] == ["Mul", "Sub", *hidden_layer, *hidden_layer, "Gemm"]


@pytest.mark.parametrize("dataset_type", ["array", "frame", "path"])
def test_staging_with_export_that_differs_on_dataset_rows_is_refused(tmp_path, dataset_type):
    frame = pandas.DataFrame(ROWS, columns=["a", "b", "c", "d"]).assign(label=1.0)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    dataset = {"array": ROWS, "frame": frame, "path": tmp_path / "rows.csv"}[dataset_type]
    with pytest.raises(SwishpressError, match=r"unsupported_model.*does not match the module.*of 600 values"):
        stage_module(Wrapper(clamp_outside_export), dataset)


def test_client_with_export_that_differs_is_refused_before_upload():
    with swishpress.Client("http://127.0.0.1:1") as client, pytest.raises(SwishpressError, match="does not match"):
        client.submit(Wrapper(clamp_outside_export), ROWS)


def test_staging_with_random_numbers_from_numpy_is_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(SwishpressError, match="keeps state or draws random numbers outside torch"):
        stage_module(Wrapper(lambda network, x: network(x) + generator.normal()), ROWS)


def test_staging_with_noise_and_rounded_outputs_is_accepted():
    module = Wrapper(lambda network, x: (network(x) + torch.randn_like(x), (1e5 * network(x)).round()))
    random_state = torch.get_rng_state()
    operators = {node.op_type for node in onnx.load_from_string(stage_module(module, ROWS)).graph.node}
    assert {"RandomNormalLike", "Round"} <= operators
    assert torch.equal(torch.get_rng_state(), random_state)


def test_staging_with_left_padded_decoder_is_accepted():
    graph = onnx.load_from_string(
        stage_module(create_transformer("llama"), generate_transformer_rows("llama", 60, pad_left=True))
    ).graph
    assert [value.name for value in graph.output] == ["logits"]


class MergingLinear(nn.Linear):
    """Adds to its weight when it enters evaluation mode, as a LoRA layer merges its adapter."""

    def train(self, mode=True):
        if self.training != mode:
            self.weight.data += -0.1 if mode else 0.1
        return super().train(mode)


def test_staging_in_training_mode_exports_evaluation_behaviour_and_changes_nothing():
    # The closure refers to the caller's layers, even from a copy of the module.
    dropout = nn.Dropout()
    module = Wrapper(lambda network, x: network(dropout(x)))
    module.dropout = dropout
    module.network.extend([MergingLinear(1, 3), nn.BatchNorm1d(3), nn.Dropout().eval()])
    prune.l1_unstructured(module.network[0], "weight", 0.5)
    state = copy.deepcopy(module.state_dict())
    modes = [layer.training for layer in module.modules()]

    onnx_bytes = stage_module(module, ROWS)

    assert [layer.training for layer in module.modules()] == modes
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    np.testing.assert_allclose(
        predict_outputs(onnx_bytes, ROWS), module.eval()(torch.from_numpy(ROWS)).detach(), atol=1e-5
    )


def test_staging_with_colored_error_message_has_no_ansi_codes():
    def raise_colored_error(network, x):
        raise RuntimeError("\x1b[1;96mstep 1/3\x1b[0m failed")

    with pytest.raises(SwishpressError) as error_info:
        stage_module(Wrapper(raise_colored_error), ROWS)
    assert error_info.value.detail.endswith("(torch reported: step 1/3 failed)")
