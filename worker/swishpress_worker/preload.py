"""Imported once by the forkserver. It must run no torch operation, because a fork after a parallel one hangs."""

import gc
import importlib
import sys

from swishpress_worker.sandbox import find_importable_paths
from swishpress_worker.threads import get_threadpool_controller

for module in (
    "swishpress_worker.job_runner",
    "swishpress.importers.tables.delimited",
    "swishpress.importers.tables.json_lines",
    "swishpress.importers.tables.parquet_parts",
    "swishpress.importers.tables.workbook",
    *(["py_landlock"] if sys.platform == "linux" else []),
):
    importlib.import_module(module)

# Fill these caches once, so that every job inherits them.
get_threadpool_controller()
find_importable_paths()
# Otherwise a garbage collection in a job would write to, and so copy, every page that it inherited.
gc.freeze()
