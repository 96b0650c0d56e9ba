"""The architecture of a state dict is inferred from its layers' names and shapes."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from bench.workloads import build_swish_mlp
from swishpress import SwishpressError
from tests.helpers.random_modules import perturb_vectors
from tests.helpers.torch_files import assert_import_matches_module, import_as_onnx, rename_linear_layers, save_module


@pytest.mark.parametrize("seed", range(5))
def test_import_with_shuffled_keys_and_wrapper_prefixes_matches_module(tmp_path, inputs, seed):
    module = build_swish_mlp(5, *[9] * 12, 2)
    layer_names = ["stem", *(f"hidden.fc{index}" for index in range(1, 12)), "head"]
    items = list(rename_linear_layers(module, [f"module._orig_mod.{name}" for name in layer_names]).items())
    state = dict(items[index] for index in np.random.default_rng(seed).permutation(len(items)))
    save_file = safetensors.torch.save_file if seed % 2 else torch.save
    save_file(state, tmp_path / "model")
    assert_import_matches_module(tmp_path / "model", module, inputs)


# L is Linear, N is BatchNorm and A is the activation.
@pytest.mark.parametrize("layer_types", ["LNALNAL", "LANLANL", "NLALAL", "LALLAL"])
def test_import_of_sequential_positions_norms_and_activations_by_index(tmp_path, inputs, layer_types):
    width = 5
    layers = []
    for layer_type in layer_types:
        layers.append({"L": nn.Linear(width, 9), "N": nn.BatchNorm1d(width), "A": nn.SiLU()}[layer_type])
        if layer_type == "L":
            width = 9
    module = perturb_vectors(nn.Sequential(*layers))
    assert_import_matches_module(save_module("state", module, inputs, tmp_path / "model"), module, inputs)


def test_import_of_module_list_beside_sequential_keeps_its_activations(tmp_path, inputs):
    module = build_swish_mlp(5, 9, 9, 9, 7, 2)
    state = rename_linear_layers(module, ["hidden.0", "hidden.1", "hidden.2", "head.0", "head.2"])
    torch.save(state, tmp_path / "model")
    assert_import_matches_module(tmp_path / "model", module, inputs)


@pytest.mark.parametrize(
    ("weight_dtype", "graph_dtype"),
    [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float64, torch.float64)],
)
def test_import_with_other_dtype_computes_in_float32_or_wider(tmp_path, inputs, weight_dtype, graph_dtype):
    module = build_swish_mlp(5, 9, 9, 2).to(weight_dtype)
    path = save_module("state", module, inputs, tmp_path / "model")
    assert_import_matches_module(path, module.to(graph_dtype), inputs.to(graph_dtype))


@pytest.mark.parametrize(
    ("build_content", "expected_message"),
    [
        (lambda state: {**state, "scale": torch.ones(5)}, "would leave 'scale' unused"),
        (lambda state: {**state, "head2.weight": torch.ones(3, 9)}, "do not fit end to end"),
        (
            lambda state: {"model": state, "ema": {key: tensor + 1 for key, tensor in state.items()}},
            "several models, 'model', 'ema'",
        ),
        (lambda state: {"0.weight": torch.zeros(1).expand(10**5, 10**5)}, "limit_exceeded"),
    ],
)
def test_import_of_weights_that_are_not_a_chain_is_refused(tmp_path, build_content, expected_message):
    torch.save(build_content(build_swish_mlp(5, 9, 9, 2).state_dict()), tmp_path / "model")
    with pytest.raises(SwishpressError, match=expected_message):
        import_as_onnx(tmp_path / "model")
