"""Time onnxruntime sessions against each other.

The sessions run in short interleaved rounds, so that other load on the machine affects all of them equally.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnxruntime
from scipy import special

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.report import Latency
from swishpress.graph.signature import Array, Inputs, Signature, count_rows, select_rows
from swishpress.targets.sessions import CUDA_PROVIDER

# Two sessions of one file differ by up to this ratio, depending on where their weights lie in memory.
LATENCY_NOISE_RATIO = 1.05


@dataclass(frozen=True)
class LatencyConfig:
    # The batch sizes that a report lists besides the served one.
    standard_batch_sizes: tuple[int, ...] = (1, 32, 1024)
    # In one call. A large batch of long sequences would take more memory than the rest of the job.
    max_vector_count: int = 16_384
    # In one call, for each second of the time budget. Timing a batch size then takes about 1% of the budget.
    multiplications_per_budget_second: float = 2e7
    # A shorter time budget counts as this many seconds.
    min_time_budget: float = 5
    # The time spent on one batch size.
    seconds_per_batch: float = 0.08
    # The time for which one session runs before the next one does.
    seconds_per_round: float = 0.001
    # A shorter call finds another model in the CPU cache, which it would not when served, so it gets a warm-up call.
    warm_up_below_seconds: float = 0.005
    # With fewer rounds, not even winning all of them passes the sign test.
    min_round_count: int = 8
    sign_test_alpha: float = 0.05
    # A measurement is marked busy if its CPU time is under this fraction of its wall time.
    min_cpu_fraction: float = 0.8
    # The total size of the files that are open at once.
    max_open_bytes: int = 2**30


CONFIG = LatencyConfig()


def select_batch_sizes(served_size: int, vectors_per_row: int, multiplications: int, time_budget: float) -> list[int]:
    """Return `served_size`, and the standard batch sizes that are cheap enough to time."""
    budget = CONFIG.multiplications_per_budget_second * max(time_budget, CONFIG.min_time_budget)
    max_vector_count = min(CONFIG.max_vector_count, budget / multiplications)
    return [served_size, *(size for size in CONFIG.standard_batch_sizes if size * vectors_per_row <= max_vector_count)]


def build_feed(signature: Signature, rows: Inputs, batch_size: int, sequence_length: int | None = None) -> Inputs:
    """Return the inputs of one served call. `rows` are repeated if there are fewer than `batch_size`."""
    rows = select_rows(rows, np.arange(batch_size) % count_rows(rows))
    if sequence_length is not None:
        rows = _resize_sequences(signature, rows, sequence_length)
    return signature.as_served.untrimmed.build_feed(rows)


def _resize_sequences(signature: Signature, rows: Inputs, length: int) -> Inputs:
    """Cut or repeat the inputs whose rows have a dynamic first axis."""
    names = [spec.name for spec in signature.inputs if spec.row_shape[:1] == (None,)]
    if not names:
        raise SwishpressError(
            Code.INVALID_REQUEST,
            f"sequence_length={length} needs an input whose axis after the batch is dynamic, and the model has none. "
            "Unset it, or export the model with a dynamic sequence axis.",
        )
    return rows | {name: np.ascontiguousarray(rows[name].take(np.arange(length), 1, mode="wrap")) for name in names}


def measure_median_seconds(sessions: Sequence[onnxruntime.InferenceSession], feed: Inputs) -> list[float]:
    return [float(np.median(seconds)) for seconds in benchmark_interleaved(sessions, feed)]


def compare_sessions(
    sessions: Sequence[onnxruntime.InferenceSession], feed: Inputs, batch_size: int, threads: int
) -> tuple[Latency, Latency]:
    """Time the original's session and the compressed model's. The second result has the speedup and the verdict."""
    cpu_start = time.thread_time()
    wall_start = time.perf_counter()
    original_seconds, compressed_seconds = benchmark_interleaved(sessions, feed)
    is_busy = time.thread_time() - cpu_start < CONFIG.min_cpu_fraction * (time.perf_counter() - wall_start)
    original, compressed = (
        Latency(
            batch_size=batch_size,
            threads=threads,
            runs=seconds.size,
            median_ms=1000 * np.median(seconds),
            p95_ms=1000 * np.quantile(seconds, 0.95),
            busy=is_busy and _is_on_cpu(sessions),
        )
        for seconds in (original_seconds, compressed_seconds)
    )
    compressed.speedup = original.median_ms / compressed.median_ms
    round_speedups = np.median(original_seconds, axis=1) / np.median(compressed_seconds, axis=1)
    compressed.verdict = classify_speedup(compressed.speedup, round_speedups)
    return original, compressed


def benchmark_interleaved(sessions: Sequence[onnxruntime.InferenceSession], feed: Inputs) -> list[Array]:
    """Return the seconds of each session's calls, as [round, call]."""
    is_on_cpu = _is_on_cpu(sessions)

    def measure_calls(session: onnxruntime.InferenceSession, call_count: int) -> Array:
        """On a busy core, longer calls are pre-empted more often, so no call counts for more than the CPU time."""
        cpu_start = time.thread_time()
        timestamps = [time.perf_counter()]
        for _ in range(call_count):
            session.run(None, feed)
            timestamps.append(time.perf_counter())
        max_seconds = time.thread_time() - cpu_start if is_on_cpu else np.inf
        return np.asarray(np.minimum(np.diff(timestamps), max_seconds))

    call_seconds = np.array([min(measure_calls(session, 1)[0] for _ in range(2)) for session in sessions])
    call_counts = np.maximum(1, CONFIG.seconds_per_round // call_seconds).astype(int)
    warm_up_counts = np.where(call_seconds < CONFIG.warm_up_below_seconds, 1, 0)
    round_seconds = (call_counts + warm_up_counts) @ call_seconds
    min_round_count = CONFIG.min_round_count
    if len(sessions) != 2:
        # Many slow candidates are only listed or sorted, which takes no sign test. They get about one second.
        min_round_count = int(np.clip(1 / round_seconds, 1, min_round_count))
    round_count = max(int(CONFIG.seconds_per_batch / round_seconds), min_round_count)
    seconds = [np.empty((round_count, call_count)) for call_count in call_counts]
    for round_index in range(round_count):
        for index in np.roll(range(len(sessions)), round_index):
            measure_calls(sessions[index], int(warm_up_counts[index]))
            seconds[index][round_index] = measure_calls(sessions[index], call_counts[index])
    return seconds


def _is_on_cpu(sessions: Sequence[onnxruntime.InferenceSession]) -> bool:
    """A thread that waits for a GPU may sleep, so its CPU time says nothing about the call."""
    return CUDA_PROVIDER not in sessions[0].get_providers()


def classify_speedup(speedup: float, round_speedups: Array) -> Literal["faster", "slower", "no_difference"]:
    """A difference must exceed `LATENCY_NOISE_RATIO`, and pass a sign test over the rounds."""

    def is_significant(is_win: Array) -> bool:
        return bool(special.bdtrc(int(is_win.sum()) - 1, len(is_win), 0.5) < CONFIG.sign_test_alpha)

    if speedup > LATENCY_NOISE_RATIO and is_significant(round_speedups > 1):
        return "faster"
    if speedup < 1 / LATENCY_NOISE_RATIO and is_significant(round_speedups < 1):
        return "slower"
    return "no_difference"
