"""Measurements on real models: latency in onnxruntime, and the error of data-aware factorization."""

import numpy as np

import swishpress
from bench.factorization import measure_factorization_errors
from bench.harness import compute_geometric_mean
from bench.workloads import build_swish_mlp, write_mlp_onnx, write_onnx_graph
from swishpress.graph.signature import InputSpec, Signature
from swishpress.targets.cpu import CpuTarget


def test_compare_latency_distinguishes_model_sizes_but_not_identical_models(tmp_path, monkeypatch):
    # Restore the measurement duration, which conftest.py shortens for every test.
    monkeypatch.undo()
    small = write_mlp_onnx(build_swish_mlp(8, 32, 32, 1), tmp_path / "small.onnx").read_bytes()
    large = write_mlp_onnx(build_swish_mlp(8, 512, 512, 1), tmp_path / "large.onnx").read_bytes()
    signature = Signature((InputSpec("x", np.dtype("float32"), (8,)),), None)
    rows = {"x": np.ones((10, 8), np.float32)}

    def measure_verdicts(baseline, candidate):
        _, timings = CpuTarget().compare_latency(baseline, candidate, signature, rows, [16, 32, 64])
        return [timing.verdict for timing in timings]

    assert measure_verdicts(small, small).count("no_difference") >= 2
    assert measure_verdicts(large, small) == ["faster"] * 3
    assert measure_verdicts(small, large) == ["slower"] * 3


def test_compress_with_long_sequences_skips_timing_of_large_default_batches(tmp_path):
    rng = np.random.default_rng(0)
    weights = {name: (rng.normal(size=(8, 1)) @ rng.normal(size=(1, 8))).astype("f") for name in "abc"}
    lines = ["z = MatMul(x, a)", "h = Tanh(z)", "u = MatMul(h, b)", "k = Tanh(u)", "y = MatMul(k, c)"]
    model = write_onnx_graph(tmp_path / "model.onnx", "(float[n,64,8] x) => (float[n,64,8] y)", lines, weights)
    report = swishpress.compress(model, rng.normal(size=(50, 64, 8)), batch_size=300).report
    assert [timing.batch_size for timing in report.compressed.latency] == [1, 32, 300]


def test_data_aware_factorization_has_ten_times_lower_error_than_truncated_svd(regressor, classifier, tmp_path):
    error_ratios = [
        np.divide(*measure_factorization_errors(workload, tmp_path)) for workload in (regressor, classifier)
    ]
    assert compute_geometric_mean(error_ratios) >= 10
