"""Benchmarks. Each takes the folder of data sets as its argument; see docs/benchmarks.md."""

import swishpress  # noqa: F401  (first, so that onnxruntime is imported with its telemetry off)
