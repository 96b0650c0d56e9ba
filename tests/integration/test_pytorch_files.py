"""Whole jobs on PyTorch files: architectures that are inferred from labels, and models that keep state."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import swishpress
from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp, sample_friedman_function, train_network
from swishpress import Options, SwishpressError
from swishpress.files import File, JobFiles
from swishpress.problem import load_problem
from swishpress.targets.sessions import open_session
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.torch_files import rename_linear_layers, save_module
from tests.helpers.workloads import save_npz


def test_compress_state_dict_without_labels_requires_activation(tmp_path, regressor):
    model = save_module("state", regressor.network, None, tmp_path / "model")
    dataset = save_npz(tmp_path, x=regressor.x)
    assert "set activation" in assert_compress_raises("unsupported_model", model, dataset).detail
    assert "as activation says" in swishpress.compress(model, dataset, activation="SiLU").report.assumptions[0]


@pytest.mark.parametrize(
    ("activation_class", "activation_name", "is_classifier"),
    [(nn.ReLU, "relu", False), (nn.GELU, "gelu", True), (nn.Tanh, "tanh", True), (nn.Mish, "mish", False)],
)
def test_compress_state_dict_with_other_activation_is_refused(
    tmp_path, activation_class, activation_name, is_classifier
):
    x, y = sample_friedman_function(3000, noise_std=0.02)
    if is_classifier:
        y = np.digitize(y, np.quantile(y, [0.3, 0.7]))
    torch.manual_seed(0)
    hidden_layers = [nn.Linear(8, 24), activation_class(), nn.Linear(24, 24), activation_class()]
    module = nn.Sequential(*hidden_layers, nn.Linear(24, 3 if is_classifier else 1))
    train_network(module, x, y, 40, 2e-2)
    model = save_module("state", module, None, tmp_path / "model")
    error = assert_compress_raises("unsupported_model", model, save_npz(tmp_path, x=x, y=y))
    assert "do not clearly prefer Swish" in error.detail
    assert activation_name not in error.detail


def test_compress_state_dict_with_activation_none_matches_linear_module(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 12), nn.Dropout(), nn.Linear(12, 24), nn.Dropout(), nn.Linear(24, 24), nn.Dropout()]
    module = nn.Sequential(*layers, nn.Linear(24, 1)).eval()
    x = torch.randn(2000, 8)
    expected = module(x).detach()
    y = expected + expected.std() / 2 * torch.randn(2000, 1)
    model = save_module("state", module, None, tmp_path / "model")
    assert "or to none" in assert_compress_raises("unsupported_model", model, (x, y)).detail
    result = swishpress.compress(model, (x, y), activation="None")
    np.testing.assert_allclose(predict_outputs(result.model, x.numpy()), expected, atol=0.05 * expected.std())


def test_compress_state_dict_with_ambiguous_order_is_decided_by_labels(tmp_path, regressor):
    model = tmp_path / "model"
    safetensors.torch.save_file(rename_linear_layers(regressor.network, ["first", "zebra", "apple", "last"]), model)
    assert "'zebra' > swish > 'apple'" in swishpress.compress(model, regressor.dataset).report.assumptions[0]
    error = assert_compress_raises("unsupported_model", model, save_npz(tmp_path, x=regressor.x), activation="swish")
    assert "could be wired as" in error.detail


def test_compress_state_dict_with_weak_skip_connection_is_refused(tmp_path, regressor):
    torch.manual_seed(0)
    module = build_swish_mlp(8, 24, 24, 1)
    with torch.no_grad():
        # The residual branch dominates, so the chain without the skip connection nearly fits the labels.
        module[2].weight *= 20
        hidden = module[:2](torch.from_numpy(regressor.x))
        labels = module[4](module[2:4](hidden) + hidden)[:, 0]
    model = save_module("state", module, None, tmp_path / "model")
    dataset = save_npz(tmp_path, x=regressor.x, y=labels.numpy())
    assert "skip connections" in assert_compress_raises("unsupported_model", model, dataset, activation="swish").detail


@pytest.mark.parametrize("final_layer", [nn.Sigmoid(), nn.Tanh(), nn.ReLU(), nn.Softplus()], ids=str)
def test_load_problem_state_dict_with_final_activation_is_refused(tmp_path, final_layer):
    module, x = build_standardized_network()
    with pytest.raises(SwishpressError, match=r"unsupported_model.*activation after the last layer"):
        load_state_dict_problem(tmp_path, module, x, add_noise(final_layer(module(x))))


def test_load_problem_state_dict_with_clipped_labels_is_accepted(tmp_path):
    module, x = build_standardized_network()
    problem = load_state_dict_problem(tmp_path, module, x, add_noise(module(x)).clip(-1, 1))
    assert any("does not record a final activation" in note for note in problem.assumptions)


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3, 1e-7])
def test_load_problem_state_dict_with_batch_norm_states_or_refutes_epsilon(tmp_path, epsilon):
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(4, epsilon, momentum=None), *build_swish_mlp(4, 16, 16, 1))
    x = 0.003 * torch.randn(600, 4)
    module(x)
    labels = add_noise(module.eval()(x))
    if epsilon == 1e-5:
        assert "default, 1e-05, was assumed" in " ".join(
            load_state_dict_problem(tmp_path, module, x, labels).assumptions
        )
    else:
        with pytest.raises(SwishpressError, match=r"unsupported_model.*another BatchNorm epsilon"):
            load_state_dict_problem(tmp_path, module, x, labels)


@torch.no_grad()
def build_standardized_network():
    """Return an MLP, and inputs on which its output has mean 0 and standard deviation 1."""
    torch.manual_seed(0)
    module = build_swish_mlp(4, 16, 16, 1)
    x = torch.randn(600, 4)
    module[-1].weight /= module(x).std()
    module[-1].bias -= module(x).mean()
    return module, x


def add_noise(outputs):
    return (outputs + 0.1 * outputs.std() * torch.randn_like(outputs)).detach()


def load_state_dict_problem(directory, module, x, labels):
    model = File.from_path(save_module("state", module, None, directory / "model"))
    dataset = File.from_path(save_npz(directory, x=x.numpy(), y=labels.numpy()))
    return load_problem(JobFiles(model, dataset), Options(activation="swish"))


def test_compress_float64_state_dict_with_rare_class_is_above_chance_level(tmp_path, rare_classifier):
    rows = np.flatnonzero((rare_classifier.y == 0) | (np.arange(len(rare_classifier.y)) % 8 == 0))
    model = save_module("state", copy.deepcopy(rare_classifier.network).double(), None, tmp_path / "model")
    dataset = save_npz(tmp_path, x=rare_classifier.x[rows], y=rare_classifier.y[rows])
    assert "do not clearly prefer Swish" in assert_compress_raises("unsupported_model", model, dataset).detail
    assert swishpress.compress(model, dataset, activation="swish").report.original.quality["auc"] > 0.99


class Normalizer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.randn(1, width))

    def forward(self, x):
        assert not torch.isnan(x).any()
        if x.abs().max().item() < 1:
            raise ValueError("the observations seem to be scaled already")
        return (x - self.mean) / 2


class RecurrentPolicy(nn.Module):
    """Keeps its LSTM state in buffers, as the policies that Isaac Lab and legged_gym export do."""

    def __init__(self):
        super().__init__()
        self.normalizer = Normalizer(5)
        self.lstm = nn.LSTM(5, 3)
        self.actor = build_swish_mlp(3, 24, 24, 2)
        self.register_buffer("hidden_state", torch.zeros(1, 1, 3))
        self.register_buffer("cell_state", torch.zeros(1, 1, 3))

    def forward(self, x):
        output, (hidden, cell) = self.lstm(self.normalizer(x).unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = hidden
        self.cell_state = cell
        return self.actor(output.squeeze(0))


@torch.no_grad()
def test_compress_recurrent_policy_exposes_state_as_inputs_and_outputs(tmp_path):
    torch.manual_seed(0)
    policy = RecurrentPolicy().eval()
    path = save_module("script", policy, None, tmp_path / "policy.pt")
    rows = {"input": torch.randn(300, 5), "hidden_state": torch.randn(300, 3), "cell_state": torch.randn(300, 3)}

    with torch.enable_grad():
        result = swishpress.compress(path, rows, tolerance=0.1)

    value_names = [name for name, *_ in describe_model_interface(result.model)[0]]
    assert value_names == [*rows, "output", "next_hidden_state", "next_cell_state"]
    assert "pass that back in" in " ".join(result.report.assumptions)
    session = open_session(result.model, 1)
    state = [np.zeros((1, 1, 3), np.float32)] * 2
    for observation in 1 + torch.rand(5, 1, 5):
        action, *state = session.run(None, dict(zip(rows, [observation.numpy(), *state], strict=True)))
        np.testing.assert_allclose(action, policy(observation), atol=0.01)
        np.testing.assert_allclose(state, [policy.hidden_state, policy.cell_state], atol=1e-5)
