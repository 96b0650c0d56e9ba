import pytest
import torch

from swishpress.methods.pruning.obs import rank_channels_by_obs


def test_rank_channels_by_obs_with_balanced_partitions_keeps_the_best_of_each():
    sensitivity = torch.tensor([7.0, 9, 8, 3, 1, 2]).diag()
    ranking, errors = rank_channels_by_obs(torch.eye(6), sensitivity, 1, balanced_partition_count=2)
    assert [set(pair) for pair in ranking.view(3, 2).tolist()] == [{1, 3}, {2, 5}, {0, 4}]
    assert errors[[2, 4, 6]] == pytest.approx([49 + 1 + 64 + 4, 49 + 1, 0], rel=1e-3)
