"""Resize a job's thread pools, which each library sized for the whole machine when the forkserver imported it."""

import functools
import os

import torch
from threadpoolctl import ThreadpoolController

# Read by libraries that are not loaded yet, and by joblib, from which the job gets its core count.
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


@functools.cache
def get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def limit_threads(thread_count: int) -> None:
    get_threadpool_controller().limit(limits=thread_count)
    torch.set_num_threads(thread_count)
    os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)))
