"""Third-party published models, converted to `nn.Sequential` MLPs so that every compared tool can read them.

The conversion keeps the dense layers and activations. It drops the input normalization, and QLKNN's output formulas.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from bench.workloads import TrainedWorkload, split_indices
from swishpress.execution.student import Student
from swishpress.graph.loading import load_model


class PublishedModel(NamedTuple):
    file_name: str
    activation: type[nn.Module]
    # If set, the model keeps only this many outputs and applies tanh to them.
    tanh_output_count: int | None = None


PUBLISHED_MODELS = {
    "go1": PublishedModel("mujoco_go1_swish.onnx", nn.SiLU, tanh_output_count=12),
    "g1": PublishedModel("isaaclab_g1_elu.onnx", nn.ELU),
    "qlknn": PublishedModel("qlknn_fusion_tanh.onnx", nn.Tanh),
}
_ROW_COUNT = 30_000
_LATENT_FACTOR_COUNT = 6


def load_published_workload(name: str, model_directory: Path) -> TrainedWorkload:
    """Load a model with synthetic rows, since none is published with data.

    The rows are random mixtures of a few latent factors, so that their columns are correlated like real observations.
    """
    spec = PUBLISHED_MODELS[name]
    model = load_model((model_directory / spec.file_name).read_bytes())
    *hidden_weights, output_weights = Student.from_model(model, torch.device("cpu")).weights
    modules: list[nn.Module] = []
    for weights in (*hidden_weights, output_weights.select_channels(slice(None), slice(spec.tanh_output_count))):
        linear = nn.Linear(*weights.shape)
        linear.load_state_dict({"weight": weights.factors[0].T, "bias": weights.bias})
        modules += [linear, spec.activation()]
    network = nn.Sequential(*modules[:-1])
    if spec.tanh_output_count:
        network.append(nn.Tanh())
    network.eval()

    rng = np.random.default_rng(0)
    factors = rng.normal(size=(_ROW_COUNT, _LATENT_FACTOR_COUNT))
    loadings = rng.normal(size=(_LATENT_FACTOR_COUNT, hidden_weights[0].shape[0]))
    x = (factors @ loadings / _LATENT_FACTOR_COUNT**0.5).astype(np.float32)
    with torch.no_grad():
        y = network(torch.from_numpy(x)).numpy()
    return TrainedWorkload.from_splits(network, x, y, split_indices(np.arange(_ROW_COUNT)), has_labels=False)
