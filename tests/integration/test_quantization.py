"""Whole jobs that choose number formats."""

import zipfile

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import swishpress
from bench.workloads import write_onnx_graph
from swishpress import Options
from swishpress.api.errors import Code
from swishpress.files import File, JobFiles
from swishpress.pipeline import run_job
from swishpress.search.checkpoint import SearchState
from swishpress.search.constraints import ServingWorkload
from swishpress.search.formats import create_table_quantizer
from swishpress.search.goal import FastestGoal
from swishpress.targets import latency
from swishpress.targets.sessions import open_session
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.configs import replace_config
from tests.helpers.transformer_models import (
    HIDDEN_SIZE,
    VOCABULARY_SIZE,
    compute_mean_divergence,
    generate_transformer_rows,
    load_problem_and_objective,
)

ID_COUNT = 5000


@pytest.fixture
def recommender_path(tmp_path):
    """Two tables hold 99% of its bytes."""
    rng = np.random.default_rng(0)
    shapes = {"users": (ID_COUNT, 32), "items": (ID_COUNT, 32), "a": (64, 32), "b": (32, 16), "c": (16, 1)}
    weights = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    weights |= {name: weights[name] / len(weights[name]) ** 0.5 for name in "abc"}
    nodes = [
        *("u = Gather(users, user)", "i = Gather(items, item)", "x = Concat<axis=1>(u, i)", "z = MatMul(x, a)"),
        *("h = Tanh(z)", "v = MatMul(h, b)", "g = Tanh(v)", "score = MatMul(g, c)"),
    ]
    signature = "(int64[n] user, int64[n] item) => (float[n,1] score)"
    return write_onnx_graph(tmp_path / "recommender.onnx", signature, nodes, weights)


@pytest.fixture
def wide_model_path(tmp_path):
    """Its matrices have full rank, so that only quantization shrinks it without a large loss."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 128**-0.5, (128, 128)).astype("f") for name in "abc"}
    nodes = ["z = MatMul(x, a)", "h = Tanh(z)", "v = MatMul(h, b)", "g = Tanh(v)", "y = MatMul(g, c)"]
    return write_onnx_graph(tmp_path / "wide.onnx", "(float[n,128] x) => (float[n,128] y)", nodes, weights)


def sample_ids(low, high, row_count=3000):
    user, item = np.random.default_rng(low).integers(low, high, (2, row_count))
    return {"user": user, "item": item}


def sample_vectors(row_count=1500):
    return {"x": np.random.default_rng(1).normal(size=(row_count, 128)).astype("f")}


def compute_distance(original, compressed, inputs):
    expected, actual = (open_session(file, 1).run(None, inputs)[0] for file in (original, compressed))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_closest_at_size_of_quantize_dynamic_is_closer_on_unseen_ids(recommender_path, tmp_path):
    peer_path = tmp_path / "peer.onnx"
    quantize_dynamic(recommender_path, peer_path)
    max_bytes = peer_path.stat().st_size
    result = swishpress.compress(
        recommender_path, sample_ids(0, ID_COUNT // 2), goal="closest", max_bytes=max_bytes, step_budget=0
    )
    assert len(result.model) <= max_bytes
    original = recommender_path.read_bytes()
    unseen = sample_ids(ID_COUNT // 2, ID_COUNT)
    assert compute_distance(original, result.model, unseen) < compute_distance(original, peer_path.read_bytes(), unseen)


def test_closest_stores_tables_in_4_bits_at_original_opset(recommender_path):
    options = {"goal": "closest", "max_bytes": 195_000, "step_budget": 0}
    result = swishpress.compress(recommender_path, sample_ids(0, ID_COUNT), **options)
    assert result.report.delivered.precision == "int4_storage"
    assert "stored in INT4" in result.report.summary
    assert "max_opset" not in result.report.summary
    original = recommender_path.read_bytes()
    assert describe_model_interface(result.model) == describe_model_interface(original)
    assert compute_distance(original, result.model, sample_ids(1, ID_COUNT)) < 0.12

    # With `layers`, no table may change beyond float16.
    assert_compress_raises(Code.NO_GAIN, recommender_path, sample_ids(0, ID_COUNT), layers=["b"], **options)


@pytest.mark.parametrize("goal", ["closest", "smallest"])
def test_max_bytes_below_4_bit_tables_lowers_their_rank(recommender_path, tmp_path, monkeypatch, goal):
    """The model reads only 16 directions of its two tables together."""
    replace_config(monkeypatch, "search.scheduler", checkpoint_interval_fraction=0)
    options = {"goal": goal, "max_bytes": 130_000, "tolerance": 0.3, "step_budget": 0}
    arguments = (recommender_path, sample_ids(0, ID_COUNT // 2))
    result = swishpress.compress(*arguments, checkpoint=tmp_path / "checkpoint", **options)

    assert len(result.model) <= 130_000
    assert "of its embedding tables at a lower rank" in result.report.summary
    assert result.report.delivered.multiplications == result.report.compressed.multiplications
    original = recommender_path.read_bytes()
    assert describe_model_interface(result.model) == describe_model_interface(original)
    unseen = sample_ids(ID_COUNT // 2, ID_COUNT)
    assert compute_distance(original, result.model, unseen) < (0.1 if goal == "closest" else 0.3)
    resumed = swishpress.compress(*arguments, checkpoint=tmp_path / "checkpoint", **options)
    assert compute_distance(result.model, resumed.model, unseen) < 1e-3


def test_max_opset_allows_blockwise_weights_and_is_suggested_without_it(wide_model_path):
    options = {"goal": "closest", "max_bytes": 36_000, "step_budget": 0}
    default = swishpress.compress(wide_model_path, sample_vectors(), **options)
    blockwise = swishpress.compress(wide_model_path, sample_vectors(), max_opset=21, **options)

    opsets = [onnx.load_model_from_string(result.model).opset_import[0].version for result in (default, blockwise)]
    assert opsets == [17, 21]
    assert "set max_opset=21" in default.report.summary
    assert "max_opset" not in blockwise.report.summary
    assert "4 bits in 2 of its 3 dense layers. Its other weights are stored in INT8" in blockwise.report.summary
    assert blockwise.report.trials[0].action == "quantize"
    original = wide_model_path.read_bytes()
    distances = [compute_distance(original, result.model, sample_vectors()) for result in (default, blockwise)]
    assert distances[1] < distances[0] / 2


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [({"max_opset": 13}, "below the original's opset, 17"), ({"sequence_length": 1}, "dynamic sequence axis")],
)
def test_option_that_model_cannot_meet_is_rejected(wide_model_path, options, expected_text):
    error = assert_compress_raises(Code.INVALID_REQUEST, wide_model_path, sample_vectors(100), **options)
    assert expected_text in error.detail


def test_fastest_tries_quantized_original_first(wide_model_path, monkeypatch):
    """Latencies are replaced with file sizes, so that the test does not depend on the clock."""
    monkeypatch.setattr(ServingWorkload, "measure_seconds", lambda _, files: [len(file) for file in files])
    monkeypatch.setattr(FastestGoal, "require_gain", lambda *_: None)
    options = {"goal": "fastest", "batch_size": 256, "tolerance": 0.06, "step_budget": 0}
    report = swishpress.compress(wide_model_path, sample_vectors(), **options).report
    assert (report.trials[0].action, report.trials[0].multiplications) == ("quantize", 3 * 128**2)
    assert report.delivered.precision == "int8"


def test_resumed_job_restores_format_of_each_matrix(wide_model_path, tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.scheduler", checkpoint_interval_fraction=0)
    dataset_path = tmp_path / "rows.npz"
    np.savez(dataset_path, **sample_vectors())
    files = JobFiles(File.from_path(wide_model_path), File.from_path(dataset_path))
    options = Options(goal="closest", max_bytes=45_000, max_opset=21, step_budget=1)
    checkpoint = tmp_path / "checkpoint"
    first = run_job(files, options, checkpoint=checkpoint)
    with zipfile.ZipFile(checkpoint) as archive:
        state = SearchState.model_validate_json(archive.read("state.json"))
    assert len({spec for _, spec in state.candidates[0].formats if spec.is_integer}) > 1

    resumed = run_job(files, options, checkpoint=checkpoint)
    assert resumed.report.trials == state.trials
    assert len(resumed.model) == len(first.model)
    assert compute_distance(first.model, resumed.model, sample_vectors()) < 1e-3


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_transformer_tables_have_gradients(transformer_paths, family):
    _, objective = load_problem_and_objective(transformer_paths[family], generate_transformer_rows(family, 100))
    tables = create_table_quantizer(objective, is_enabled=True)
    word_table = max(tables.list_tables(objective.teacher.network), key=lambda table: table.shape[1])
    assert word_table.shape == (HIDDEN_SIZE, VOCABULARY_SIZE)
    assert bool(word_table.products) == (family == "gpt2")
    assert tables.has_gradient(word_table)


@pytest.mark.usefixtures("as_if_large")
def test_decoder_with_tied_table_is_quantized_and_timed_at_sequence_length(transformer_paths, monkeypatch):
    token_shapes = set()
    benchmark_interleaved = latency.benchmark_interleaved

    def record_shape(sessions, feed):
        token_shapes.add(feed["input_ids"].shape[1:] + feed["position_ids"].shape[1:])
        return benchmark_interleaved(sessions, feed)

    monkeypatch.setattr(latency, "benchmark_interleaved", record_shape)
    path = transformer_paths["llama"]
    max_bytes = int(0.55 * path.stat().st_size)
    options = {"goal": "closest", "max_bytes": max_bytes, "max_opset": 21, "sequence_length": 1, "step_budget": 0}
    result = swishpress.compress(path, generate_transformer_rows("llama", 200), **options)

    assert token_shapes == {(1, 1)}
    assert len(result.model) <= max_bytes
    assert result.report.delivered.int8
    unseen_rows = generate_transformer_rows("llama", 100, seed=1)
    assert compute_mean_divergence(path.read_bytes(), result.model, unseen_rows) < 0.01
