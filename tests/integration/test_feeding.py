"""Inputs other than a plain batch of finite rows, and the errors when the original model fails on them."""

import numpy as np
import onnx
import pytest

import swishpress
from bench.harness import compute_output_distance, predict_outputs
from bench.workloads import write_onnx_graph
from swishpress.targets.sessions import open_session
from tests.helpers.assertions import assert_compress_raises, describe_model_interface

X = np.random.default_rng(0).normal(size=(600, 8)).astype("f")
SEARCH_OPTIONS = {"goal": "smallest", "task": "imitation", "tolerance": 0.05, "step_budget": 60}
PLAIN_SIGNATURE = "(float[n,8] x) => (float[n,8] y)"


def write_wrapped_mlp(directory, signature, input_nodes, output_nodes=("y = Identity(out)",), **constants):
    """`input_nodes` produce `first`, and `output_nodes` read `out`. Each weight matrix has rank 2."""
    rng = np.random.default_rng(1)
    shapes = {"a": (8, 24), "b": (24, 24), "c": (24, 8)}
    weights = {
        name: (rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns)) / rows).astype("f")
        for name, (rows, columns) in shapes.items()
    }
    mlp_nodes = ["z = MatMul(first, a)", "h = Tanh(z)", "u = MatMul(h, b)", "k = Tanh(u)", "out = MatMul(k, c)"]
    return write_onnx_graph(
        directory / "model.onnx", signature, [*input_nodes, *mlp_nodes, *output_nodes], weights | constants
    )


def write_csv(path, rows):
    """Write each NaN as an empty cell."""
    lines = [",".join("" if np.isnan(value) else repr(float(value)) for value in row) for row in rows]
    path.write_text("\n".join([",".join(f"c{index}" for index in range(rows.shape[1])), *lines]))
    return path


@pytest.mark.parametrize("options", [{"tolerance": 0.05}, SEARCH_OPTIONS])
def test_compress_empty_cells_are_accepted_only_in_imputed_columns(tmp_path, options):
    imputer_nodes = ["missing = IsNaN(x)", "imputed = And(missing, first_four)", "first = Where(imputed, two, x)"]
    constants = {"first_four": np.arange(8) < 4, "two": np.float32(2)}
    model = write_wrapped_mlp(tmp_path, PLAIN_SIGNATURE, imputer_nodes, **constants)
    x = np.where((np.random.default_rng(2).random(X.shape) < 0.2) & constants["first_four"], np.nan, X)
    result = swishpress.compress(model, write_csv(tmp_path / "data.csv", x[:400]), **options)
    assert (
        compute_output_distance(predict_outputs(result.model, x[400:]), predict_outputs(model.read_bytes(), x[400:]))
        < 0.05
    )

    x[300, [0, 6]] = np.nan
    error = assert_compress_raises("invalid_dataset", model, write_csv(tmp_path / "data.csv", x), **options)
    assert error.detail.startswith("Row 302, column 'c6' is empty")


@pytest.mark.parametrize("batch", ["n", "1", "2"])
def test_compress_recurrent_state_is_batched_on_second_axis(tmp_path, batch):
    signature = f"(float[{batch},8] x, float[3,{batch},8] state) => (float[{batch},8] y, float[3,{batch},8] next)"
    input_nodes = ["top = Gather(state, last)", "first = Add(x, top)"]
    output_nodes = ["y = Identity(out)", "next = Mul(state, out)"]
    model = write_wrapped_mlp(tmp_path, signature, input_nodes, output_nodes, last=np.int64(2))
    states = np.random.default_rng(3).normal(size=(600, 3, 8)).astype("f")
    result = swishpress.compress(model, {"x": X[:400], "state": states[:400]}, **SEARCH_OPTIONS | {"tolerance": 0.1})
    assert describe_model_interface(result.model) == describe_model_interface(model.read_bytes())
    assert sum(check.metric.startswith("distance") for check in result.report.checks) == 8 + 3 * 8

    def predict_next_state(model_bytes):
        session = open_session(model_bytes, 1)
        batch_size = 2 if batch == "2" else 1
        batches = (slice(start, start + batch_size) for start in range(400, 600, batch_size))
        feeds = ({"x": X[rows], "state": states[rows].swapaxes(0, 1).copy()} for rows in batches)
        return np.concatenate([session.run(["next"], feed)[0] for feed in feeds], 1)[0]

    assert compute_output_distance(predict_next_state(result.model), predict_next_state(model.read_bytes())) < 0.1


@pytest.mark.parametrize("scales", [np.full(600, 0.5), np.random.default_rng(4).uniform(0.5, 2, 600)])
def test_compress_scalar_input_uses_value_of_each_row(tmp_path, scales):
    model = write_wrapped_mlp(tmp_path, "(float[n,8] x, float scale) => (float[n,8] y)", ["first = Mul(x, scale)"])
    feeds = [{"x": row[None], "scale": np.array(scale, "f")} for row, scale in zip(X, scales, strict=True)]
    session = open_session(model.read_bytes(), 1)
    y = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    noisy_y = y + 0.1 * y.std(0) * np.random.default_rng(5).normal(size=y.shape)
    result = swishpress.compress(model, {"x": X, "scale": scales, "y": noisy_y}, tolerance=0.05)
    assert result.report.original.quality["rmse:y[0]"] == pytest.approx(0.1 * y[:, 0].std(), rel=0.2)
    assert describe_model_interface(result.model) == describe_model_interface(model.read_bytes())


def test_compress_embedding_index_out_of_range_names_cell(tmp_path):
    input_nodes = ["a0 = Gather(colours, colour)", "a1 = Gather(cities, city)", "first = Add(a0, a1)"]
    signature = "(int64[n] city, int64[n] colour) => (float[n,8] y)"
    model = write_wrapped_mlp(tmp_path, signature, input_nodes, colours=X[:10], cities=X[10:110])
    colours = np.random.default_rng(6).integers(10, size=600)
    for row_index in (70, 333, 599):
        dataset = {"city": np.arange(600) % 100, "colour": np.where(np.arange(600) == row_index, 55, colours)}
        detail = assert_compress_raises("dataset_mismatch", model, dataset).detail
        assert detail.startswith(f"Row {row_index + 1}, column 'colour', leads to the index 55")
        assert "from 0 to 9" in detail


def test_compress_model_that_always_fails_is_unsupported(tmp_path):
    input_nodes = ["shape = Shape(x)", "wrong_shape = Add(shape, offset)", "first = Reshape(x, wrong_shape)"]
    model = write_wrapped_mlp(tmp_path, PLAIN_SIGNATURE, input_nodes, offset=np.array([1, 0]))
    onnx.checker.check_model(model)
    assert "the dataset is not at fault" in assert_compress_raises("unsupported_model", model, X).detail


def test_compress_shifted_target_is_named(tmp_path):
    model = write_wrapped_mlp(tmp_path, PLAIN_SIGNATURE, ["first = Identity(x)"])
    y = predict_outputs(model.read_bytes(), X)
    y += 0.1 * y.std(0) * np.random.default_rng(7).normal(size=y.shape)
    y[:, 5] += 50
    assert "because of 'y[5]'" in assert_compress_raises("dataset_mismatch", model, (X, y)).detail
