"""Invalid input raises an error that has a stable code and names the cause."""

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.torch
import torch

import swishpress
from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress import SwishpressError
from tests.helpers.assertions import assert_compress_raises
from tests.helpers.configs import replace_config
from tests.helpers.tables import build_zip, write_xlsx
from tests.helpers.torch_files import save_module
from tests.helpers.workloads import save_npz


@pytest.mark.parametrize("content", [b"", b"hello, world\n" * 9, b"PK\x03\x04 not a zip", b"\x80\x02junk"])
def test_compress_unknown_model_format_is_invalid_model(regressor, tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    assert (
        "'model.onnx' is not a"
        in assert_compress_raises("invalid_model", tmp_path / "model.onnx", regressor.dataset).detail
    )


def test_compress_model_as_dataset_names_file_kind(regressor, tmp_path):
    x = torch.from_numpy(regressor.x)
    network = regressor.network
    safetensors.torch.save_file(network.state_dict(), tmp_path / "weights")
    (tmp_path / "zip").write_bytes(build_zip(regressor.model.read_bytes(), "model.onnx", ()))
    kind_by_path = {
        regressor.model: "an ONNX model",
        tmp_path / "zip": "an ONNX model",
        tmp_path / "weights": "a safetensors file",
        save_module("script", network, x, tmp_path / "script"): "a TorchScript model",
        save_module("state", network, x, tmp_path / "state"): "a PyTorch file",
        save_module("legacy", network, x, tmp_path / "legacy"): "a PyTorch file in the old format",
    }
    for path, kind in kind_by_path.items():
        detail = assert_compress_raises("invalid_dataset", regressor.model, path).detail
        assert f"is not a dataset: it is {kind}. If it is the model" in detail


def test_compress_dataset_as_model_names_file_kind(regressor, tmp_path):
    rows = regressor.x[:40]
    np.save(tmp_path / "x.npy", rows)
    np.savetxt(tmp_path / "csv", rows, delimiter=",")
    (tmp_path / "zip").write_bytes(build_zip((tmp_path / "csv").read_bytes()))
    pyarrow.parquet.write_table(pa.table({"x": rows.tolist()}), tmp_path / "parquet")
    kind_by_path = {
        regressor.dataset: "an NPZ file",
        tmp_path / "x.npy": "an NPY array",
        tmp_path / "csv": "text, such as a CSV table",
        tmp_path / "zip": "a zip archive",
        tmp_path / "parquet": "a Parquet table",
        write_xlsx(tmp_path / "xlsx", rows.tolist()): "a workbook",
    }
    for path, kind in kind_by_path.items():
        detail = assert_compress_raises("invalid_model", path, regressor.model).detail
        assert f"it is {kind}" in detail
        assert "the dataset" in detail
        assert "damaged" not in detail


def save_with_external_data(regressor, directory, location):
    """Return the paths of the model and its external data file, which the model refers to as `location`."""
    directory.mkdir()
    model = onnx.load(regressor.model)
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    model = onnx.load(directory / "m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    (directory / "m.onnx").write_bytes(model.SerializeToString())
    return directory / "m.onnx", directory / "m.data"


def test_compress_external_data_is_matched_by_name_and_must_be_complete(regressor, tmp_path):
    model, data_path = save_with_external_data(regressor, tmp_path / "in", "weights\\m.data")
    assert swishpress.compress(model, regressor.dataset).report.inputs[1].name == "m.data"
    assert (
        "'m.data', which is missing"
        in assert_compress_raises("invalid_model", model, regressor.dataset, model_data=[]).detail
    )
    data_path.write_bytes(data_path.read_bytes()[:-1])
    assert "'m.data' is truncated" in assert_compress_raises("invalid_model", model, regressor.dataset).detail


@pytest.mark.parametrize("is_absolute", [True, False])
def test_compress_external_data_outside_model_directory_is_not_read(regressor, tmp_path, is_absolute):
    model, data_path = save_with_external_data(
        regressor, tmp_path / "in", str(tmp_path / "m.data") if is_absolute else "../m.data"
    )
    data_path.rename(tmp_path / "m.data")
    assert "missing" in assert_compress_raises("invalid_model", model, regressor.dataset).detail


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_compress_non_finite_weight_is_invalid_model(regressor, tmp_path, value, name):
    network = build_swish_mlp(8, 12, 12, 1)
    getattr(network[2], name).data[3] = value
    error = assert_compress_raises("invalid_model", write_mlp_onnx(network, tmp_path / "model.onnx"), regressor.dataset)
    assert "NaN or infinity" in error.detail


def test_compress_single_hidden_layer_is_unsupported(regressor, tmp_path):
    error = assert_compress_raises(
        "unsupported_model", write_mlp_onnx(build_swish_mlp(8, 12, 1), tmp_path / "model.onnx"), regressor.dataset
    )
    assert "no hidden-to-hidden matrix" in error.detail
    assert all(goal in error.detail for goal in ("goal=smallest", "fastest", "closest"))


def replace_value(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build_arrays", "code", "expected_message"),
    [
        (lambda x, y: {"x": replace_value(x, (6, 2), np.nan)}, "invalid_dataset", "Row 7, column 'x[2]' holds 'nan'"),
        (lambda x, y: {"x": replace_value(x, (0, 0), 1e300)}, "invalid_dataset", "finite number that fits float32"),
        (lambda x, y: {"x": x, "y": replace_value(y, 9, np.inf)}, "invalid_dataset", "Row 10, column 'y' holds 'inf'"),
        (
            lambda x, y: {"x": replace_value(x, np.s_[:20, 0], 1e30)},
            "dataset_mismatch",
            "a placeholder or a damaged number",
        ),
        (lambda x, y: {"x": x[:, :7]}, "dataset_mismatch", "takes 8 values per row for 'x', and the dataset has 7"),
        (lambda x, y: {"x": x[:20]}, "invalid_dataset", "too few rows: 20"),
        (lambda x, y: {"x": np.tile(x[:5], (100, 1))}, "invalid_dataset", "too few rows: 5 distinct"),
        (lambda x, y: {"x": x[:0]}, "invalid_dataset", "no rows"),
        (lambda x, y: {"x": x, "y": y[1:]}, "invalid_dataset", "'x' has 3000, 'y' has 2999"),
        (lambda x, y: {"x": x, "y": x[:, :2]}, "dataset_mismatch", "2 label column(s)"),
        (lambda x, y: {"x": x.astype(object)}, "invalid_dataset", "pickled"),
    ],
)
def test_compress_invalid_arrays_names_cause(regressor, tmp_path, build_arrays, code, expected_message):
    dataset = save_npz(tmp_path, **build_arrays(regressor.x, regressor.y))
    assert expected_message in assert_compress_raises(code, regressor.model, dataset).detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_compress_cuda_without_gpu_is_device_unavailable(regressor):
    assert (
        "device=auto"
        in assert_compress_raises("device_unavailable", regressor.model, regressor.dataset, device="cuda").detail
    )


def generate_corrupted_copies(content, seed, count):
    """Yield copies of `content` that are truncated or have up to three flipped bits."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(content)
        for index in rng.integers(len(copy), size=rng.integers(1, 4)):
            copy[index] ^= 1 << rng.integers(8)
        yield content[: rng.integers(len(content))] if rng.random() < 0.2 else copy


@pytest.mark.parametrize(
    "kind", ["onnx", "state", "legacy", "safetensors", "module", "script", "pt2", "npz", "csv", "parquet", "xlsx"]
)
def test_compress_corrupted_file_never_raises_internal_error(tmp_path, monkeypatch, kind):
    replace_config(monkeypatch, "targets.latency", seconds_per_batch=0)
    torch.manual_seed(0)
    network = build_swish_mlp(3, 6, 6, 2)
    x = np.random.default_rng(0).random((40, 3), np.float32)
    model = write_mlp_onnx(network, tmp_path / "model.onnx")
    dataset = save_npz(tmp_path, x=x)
    path = tmp_path / "file"
    if kind == "onnx":
        path = model
    elif kind == "npz":
        path = dataset
    elif kind == "csv":
        np.savetxt(path, x, "%.3f", ",", header="x0,x1,x2")
        dataset = path
    elif kind == "parquet":
        pyarrow.parquet.write_table(pa.table({"x": x.tolist()}), path)
        dataset = path
    elif kind == "xlsx":
        dataset = write_xlsx(path, [["x0", "x1", "x2"], *x.tolist()])
    elif kind == "safetensors":
        safetensors.torch.save_file(network.state_dict(), path)
        model = path
    else:
        model = save_module(kind, network, torch.from_numpy(x), path)

    # A copy that is still valid goes through torch's exporter, which is slow.
    copy_count = 4 if kind in ("module", "script") else 16
    error_count = 0
    for copy in generate_corrupted_copies(path.read_bytes(), 0, copy_count):
        path.write_bytes(copy)
        try:
            swishpress.compress(model, dataset, activation="swish", time_budget=1e-9, rank_ratio=0.3, tolerance=9)
        except SwishpressError as error:
            assert error.code != "internal"
            error_count += 1
    assert error_count >= copy_count / 8
