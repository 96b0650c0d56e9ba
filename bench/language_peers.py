"""Two baselines that remove a third of a language model's feed-forward weights. Both modify the module in place."""

import time

import numpy as np
import torch
import torch_pruning
from torch import Tensor, nn

_CALIBRATION_ROW_COUNT = 128
# The number of rows over which gradients are accumulated for Taylor importance.
_GRADIENT_ROW_COUNT = 16
_BATCH_SIZE = 2
_LEARNING_RATE = 2e-4
_WARMUP_FRACTION = 0.05


def _find_feed_forward_blocks(module: nn.Module) -> list[nn.Module]:
    return [block for name, block in module.named_modules() if name.endswith(".mlp")]


@torch.no_grad()
def apply_whitened_svd(module: nn.Module, token_ids: Tensor) -> None:
    """Apply SVD-LLM's truncation (Wang et al., 2024): the SVD of W S, where S S' is the covariance of the inputs."""
    blocks = _find_feed_forward_blocks(module)
    layers = [layer for block in blocks for layer in block.children() if isinstance(layer, nn.Linear)]
    covariances = {layer: torch.zeros(layer.in_features, layer.in_features) for layer in layers}

    def accumulate_covariance(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2)
        covariances[layer].addmm_(x.T, x)

    hooks = [layer.register_forward_pre_hook(accumulate_covariance) for layer in layers]
    for batch in token_ids[:_CALIBRATION_ROW_COUNT].split(8):
        module.get_submodule("model")(batch)
    for hook, layer in zip(hooks, layers, strict=True):
        hook.remove()
        output_size, input_size = layer.weight.shape
        # At this rank, the two factors have two thirds as many weights as the dense matrix.
        rank = 2 * input_size * output_size // (3 * (input_size + output_size))
        covariance = covariances.pop(layer).double()
        cholesky = torch.linalg.cholesky(covariance + 1e-6 * covariance.diagonal().mean() * torch.eye(input_size))
        left_vectors = torch.linalg.svd(layer.weight.double() @ cholesky, full_matrices=False)[0][:, :rank]
        layer.weight.copy_(left_vectors @ (left_vectors.T @ layer.weight.double()))


def apply_torch_pruning(module: nn.Module, token_ids: Tensor, time_budget: float) -> None:
    """Prune by Taylor importance, like LLM-Pruner, then fine-tune with AdamW for the rest of `time_budget` seconds."""
    deadline = time.monotonic() + time_budget
    for batch in token_ids[:_GRADIENT_ROW_COUNT].split(_BATCH_SIZE):
        module(batch, labels=batch).loss.backward()
    for block in _find_feed_forward_blocks(module):
        output_layer = block.get_submodule("down_proj")
        example_input = torch.zeros(1, output_layer.get_parameter("weight").shape[0])
        importance = torch_pruning.importance.GroupTaylorImportance()
        pruner = torch_pruning.pruner.BasePruner(
            block, example_input, importance, pruning_ratio=1 / 3, ignored_layers=[output_layer]
        )
        pruner.step()
    module.zero_grad()

    optimizer = torch.optim.AdamW(module.get_submodule("model.layers").parameters(), weight_decay=0, fused=True)
    module.get_submodule("model.embed_tokens").requires_grad_(False)
    start_time = time.monotonic()
    for batch in token_ids[np.random.default_rng(0).permutation(len(token_ids))].split(_BATCH_SIZE):
        elapsed_fraction = (time.monotonic() - start_time) / (deadline - start_time)
        if elapsed_fraction >= 1:
            return
        schedule_factor = min(elapsed_fraction / _WARMUP_FRACTION, 1 - elapsed_fraction)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * schedule_factor
        module(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
