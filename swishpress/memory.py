"""Return freed heap memory to the operating system."""

import ctypes
import gc


def release_freed_memory(*, collect_garbage: bool = True) -> None:
    """Call glibc's `malloc_trim`, where it exists.

    glibc retains freed memory in per-thread arenas, which doubles the peak memory of a job on a large model.

    Args:
        collect_garbage: Run a full collection first. A discarded graph keeps its weights until then, because its nodes
            form reference cycles.
    """
    if collect_garbage:
        gc.collect()
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)
