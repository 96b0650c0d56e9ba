from types import SimpleNamespace

import numpy as np
import pytest

from swishpress.targets.latency import benchmark_interleaved, classify_speedup, select_batch_sizes


def test_classify_speedup_requires_large_and_consistent_difference():
    assert classify_speedup(1.3, np.full(20, 1.3)) == "faster"
    assert classify_speedup(0.8, np.full(20, 0.8)) == "slower"
    assert classify_speedup(1.03, np.full(20, 1.03)) == "no_difference"
    assert classify_speedup(1.3, np.tile([0.7, 1.9], 10)) == "no_difference"


@pytest.mark.parametrize(("provider", "expected"), [("CPUExecutionProvider", 0.004), ("CUDAExecutionProvider", 0.016)])
def test_benchmark_interleaved_with_waiting_thread_counts_wait_only_on_gpu(monkeypatch, provider, expected):
    clocks = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(
        "swishpress.targets.latency.time",
        SimpleNamespace(perf_counter=lambda: clocks["wall"], thread_time=lambda: clocks["cpu"]),
    )

    def create_session(cpu_seconds, preempted_seconds):
        def update_clocks(*_):
            clocks["wall"] += cpu_seconds + preempted_seconds
            clocks["cpu"] += cpu_seconds

        return SimpleNamespace(run=update_clocks, get_providers=lambda: [provider])

    durations = benchmark_interleaved([create_session(0.004, 0.012), create_session(0.003, 0)], {})
    assert list(map(np.median, durations)) == pytest.approx([expected, 0.003])


def test_select_batch_sizes_skips_expensive_batch_unless_it_is_served():
    assert select_batch_sizes(1, 1, 3_000_000, 300) == [1, 1, 32, 1024]
    assert select_batch_sizes(1, 1, 50_000_000, 300) == [1, 1, 32]
    assert select_batch_sizes(256, 1, 50_000_000, 10) == [256, 1]
