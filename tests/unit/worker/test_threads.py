import os

import threadpoolctl
import torch

from swishpress_worker.threads import limit_threads


def test_limit_threads_resizes_every_loaded_pool(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    original_thread_count = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(2):
        limit_threads(1)
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {torch.get_num_threads()} == {1}
    torch.set_num_threads(original_thread_count)
