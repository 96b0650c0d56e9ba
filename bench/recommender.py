"""A recommender with large id tables, trained on real pairs: which words occur near which in WikiText-2."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bench.text import TextWorkload
from swishpress.graph.signature import Inputs, count_rows, select_rows
from swishpress.importers.live_module import export_module

_EMBEDDING_WIDTH = 64
_EPOCH_COUNT = 2
_BATCH_SIZE = 4096
_LEARNING_RATE = 0.01
# The pairs that the model is not trained on: the job's dataset, and the test rows.
_DATASET_ROW_COUNT = 30_000
_TEST_ROW_COUNT = 30_000


class PairScorer(nn.Module):
    """Neural collaborative filtering (He et al., 2017), with a word as the user and the next word as the item."""

    def __init__(self, id_count: int) -> None:
        super().__init__()
        self.users = nn.Embedding(id_count, _EMBEDDING_WIDTH)
        self.items = nn.Embedding(id_count, _EMBEDDING_WIDTH)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.05)
        self.scorer = nn.Sequential(
            nn.Linear(3 * _EMBEDDING_WIDTH, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        user_vectors = self.users(user)
        item_vectors = self.items(item)
        logits: Tensor = self.scorer(torch.cat([user_vectors, item_vectors, user_vectors * item_vectors], 1))
        return logits


def _load_pairs(text_directory: Path) -> Inputs:
    """Each adjacent pair of words is a positive row. A negative row has a word from a random position as its item."""
    words = gzip.decompress((text_directory / "wikitext2.txt.gz").read_bytes()).decode().split()
    ids = np.unique(words, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    rows = {
        "user": np.tile(ids[:-1], 2),
        "item": np.concatenate([ids[1:], rng.permutation(ids[1:])]),
        "label": np.repeat([1, 0], len(ids) - 1),
    }
    return select_rows(rows, rng.permutation(count_rows(rows)))


def _train_scorer(rows: Inputs, id_count: int) -> PairScorer:
    torch.manual_seed(0)
    module = PairScorer(id_count)
    optimizer = torch.optim.Adam(module.parameters(), _LEARNING_RATE, fused=True)
    users, items, labels = (torch.from_numpy(rows[name]) for name in ("user", "item", "label"))
    for _ in range(_EPOCH_COUNT):
        for batch in torch.randperm(len(labels)).split(_BATCH_SIZE):
            logits = module(users[batch], items[batch])[:, 0]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels[batch].float()).backward()
            optimizer.step()
    return module.eval()


def load_recommender_workload(text_directory: Path, cache_directory: Path) -> TextWorkload:
    rows = _load_pairs(text_directory)
    train_start = _DATASET_ROW_COUNT + _TEST_ROW_COUNT
    model_path = cache_directory / "recommender.onnx"
    if not model_path.exists():
        id_count = int(max(rows["user"].max(), rows["item"].max())) + 1
        module = _train_scorer(select_rows(rows, slice(train_start, None)), id_count)
        export_module(module, {name: rows[name][:2] for name in ("user", "item")}, model_path)
    dataset = select_rows(rows, slice(_DATASET_ROW_COUNT))
    test_rows = select_rows(rows, slice(_DATASET_ROW_COUNT, train_start))
    return TextWorkload("recommender", model_path, dataset, None, test_rows)
