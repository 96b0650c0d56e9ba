"""Seeded random modules made of common PyTorch idioms. Each block maps rows of `WIDTH` values to rows of `WIDTH`."""

import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 12


class Block(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.split_index = generator.randrange(2, WIDTH - 2)
        self.group_count = generator.choice([2, 3, 4])
        self.permutation = generator.sample(range(WIDTH), WIDTH)


class SliceBlock(Block):
    def forward(self, x):
        return torch.cat([F.normalize(x[:, self.split_index :], dim=1), x[..., : self.split_index]], 1)


class SplitBlock(Block):
    def forward(self, x):
        first, second = torch.split(x, [self.split_index, x.size(1) - self.split_index], -1)
        value, gate = x.chunk(2, 1)
        return torch.cat([second, first], 1) + (value * gate.sigmoid()).repeat(1, 2)


class PermuteBlock(Block):
    def forward(self, x):
        batch_size, width = x.shape
        groups = x.view(batch_size, self.group_count, width // self.group_count)
        return groups.permute(0, 2, 1).flip(1).reshape(batch_size, -1)


class LoopBlock(Block):
    def forward(self, x):
        groups = x.reshape(-1, self.group_count, x.shape[-1] // self.group_count).unbind(1)
        return torch.stack([group * (index + 1) / 2 for index, group in enumerate(groups)], 2).flatten(1)


class IndexBlock(Block):
    def __init__(self, generator):
        super().__init__(generator)
        self.register_buffer("unused", torch.zeros(0))

    def forward(self, x):
        return x[:, self.permutation] + x.max(1, keepdim=True)[0] / x.size(1) ** 0.5


class InplaceBlock(Block):
    def forward(self, x):
        output = torch.zeros(x.size(0), x.size(1), device=x.device)
        output[:, : self.split_index] = x[:, -self.split_index :]
        output[:, 1:].add_(x[:, :-1], alpha=0.5)
        return output


class AssertionBlock(Block):
    def forward(self, x):
        assert x.size(0) > 0, f"no rows in {x.shape}"
        if x.dim() != 2:
            raise ValueError("x must be a matrix")
        with torch.no_grad():
            return torch.where(x > 0, x, 0.1 * x).clamp(-1.0, float("inf")).to(torch.float32)


def build_random_module(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    blocks = [block_class(generator) for block_class in Block.__subclasses__()]
    blocks += [nn.Linear(WIDTH, WIDTH, bias=has_bias) for has_bias in (True, False)]
    activations = [nn.SiLU(), nn.ELU(), nn.GELU(), nn.Softsign(), nn.LayerNorm(WIDTH), nn.Softshrink(0.1)]
    blocks += generator.sample(activations, 2)
    blocks += [nn.BatchNorm1d(WIDTH), nn.Dropout()]
    generator.shuffle(blocks)
    return nn.Sequential(nn.Linear(5, WIDTH), *blocks, nn.Linear(WIDTH, 3))


def perturb_vectors(module):
    """Give biases, scales and running statistics non-default values. Returns the module in evaluation mode."""
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            low, high = (0.5, 1.5) if "var" in name else (-1, 1)
            tensor.uniform_(low, high)
    return module.eval()
