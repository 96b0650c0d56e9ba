"""Write a Python caller's in-memory arguments to files: a live module, arrays, a data frame or a directory.

torch, numpy and pyarrow are imported on first use, so that a client that sends paths loads none of them.
"""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swishpress.api.errors import Code, SwishpressError, format_names, translate_errors
from swishpress.api.options import LABEL_NAMES, Options, normalize_name
from swishpress.files import MODULE_EXPORT_KEY, File, JobFiles, write_directory_archive

if TYPE_CHECKING:
    import torch

type ModelLike = "str | os.PathLike[str] | torch.nn.Module"
type CandidateLike = str | os.PathLike[str] | bytes
# A path; an array or tensor; a pair (x, y); a mapping of names to arrays; or a pandas, Polars or Arrow table.
type DatasetLike = Any

# The exporter fixes an axis of length 1, so an example batch has two rows.
_EXAMPLE_ROW_COUNT = 2
_INVALID_DATASET_TYPE = "The dataset must be a path, an array, a pair (x, y), a dict of arrays or a data frame."


@contextlib.contextmanager
def stage_input_files(
    model: ModelLike,
    dataset: DatasetLike,
    eval_dataset: DatasetLike | None,
    model_data: Sequence[str | Path] | None,
    example_input: Any,
    options: Options,
) -> Iterator[JobFiles]:
    """Yield the job's files. Those that are written here are deleted when the context exits.

    A module is exported in the caller's process, so any architecture works, and is compared with its export.
    `example_input` is a batch, or a tuple or dict of batches. By default it is taken from the dataset's arrays, from a
    table's columns if the module has several inputs, or else from the first Linear layer. By default, `model_data` is
    looked up in the ONNX file's directory.
    """
    with tempfile.TemporaryDirectory(prefix="swishpress-") as directory_name:
        directory = Path(directory_name)
        dataset_file = _stage_dataset(dataset, directory / "dataset")
        eval_file = None if eval_dataset is None else _stage_dataset(eval_dataset, directory / "eval_dataset")
        if isinstance(model, str | os.PathLike):
            model_file = File.from_path(Path(model))
        else:
            model_file = File.from_path(directory / "model.onnx")
            is_remote = isinstance(dataset, str) and dataset.startswith("s3://")
            local_file = None if is_remote else dataset_file
            if example_input is None:
                example_input = _infer_example_input(model, dataset, local_file, options)
            _export_and_verify(model, example_input, model_file.path, local_file, options)
        yield JobFiles(model_file, dataset_file, eval_file, _find_data_files(model_file, model_data))


@contextlib.contextmanager
def stage_verification_files(
    original: ModelLike,
    candidate: CandidateLike,
    dataset: DatasetLike,
    original_data: Sequence[str | Path] | None,
    candidate_data: Sequence[str | Path] | None,
    example_input: Any,
    options: Options,
) -> Iterator[JobFiles]:
    """Like `stage_input_files`. `candidate` is an ONNX file's path or bytes, and `candidate_data` its external data."""
    if not isinstance(candidate, str | os.PathLike | bytes):
        raise SwishpressError(
            Code.INVALID_MODEL, "candidate must be the path or the bytes of the ONNX file that will be served."
        )
    with (
        stage_input_files(original, dataset, None, original_data, example_input, options) as files,
        stage_candidate(candidate) as candidate_file,
    ):
        if not isinstance(original, str | os.PathLike):
            _mark_as_module_export(files.model.path)
        yield replace(files, candidate=candidate_file, candidate_data=_find_data_files(candidate_file, candidate_data))


@contextlib.contextmanager
def stage_candidate(candidate: CandidateLike) -> Iterator[File]:
    if not isinstance(candidate, bytes):
        yield File.from_path(Path(candidate))
        return
    with tempfile.TemporaryDirectory(prefix="swishpress-") as directory_name:
        path = Path(directory_name) / "candidate.onnx"
        path.write_bytes(candidate)
        yield File.from_path(path)


def _find_data_files(model_file: File, paths: Sequence[str | Path] | None) -> tuple[File, ...]:
    if paths is not None:
        return tuple(map(File.from_path, paths))
    # A model that a client gives by URI has no local file, and no directory to look in.
    return model_file.find_external_data_files() if model_file.path.exists() else ()


def _mark_as_module_export(path: Path) -> None:
    import onnx

    marker = onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=MODULE_EXPORT_KEY, value="true")])
    # protobuf merges concatenated messages, so the weights need not be read and written again.
    with path.open("ab") as stream:
        stream.write(marker.SerializeToString())


def _export_and_verify(
    module: "torch.nn.Module", example: Any, path: Path, dataset_file: File | None, options: Options
) -> None:
    """Export `module` to `path`, and compare both on rows of `dataset_file`, or on `example` if there is no file."""
    from swishpress.data.dataset import read_datasets
    from swishpress.graph.signature import infer_signature
    from swishpress.importers.live_module import open_export
    from swishpress.importers.module_parity import verify_export

    with open_export(module, example, path) as exported:
        signature = infer_signature(exported.model)
        if dataset_file is None:
            rows = {spec.name: x.numpy() for spec, x in zip(signature.inputs, exported.example_inputs, strict=True)}
        else:
            rows = read_datasets(dataset_file, None, signature, options).inputs
        # The dataset may omit inputs that are derived from the tokens, such as attention_mask.
        provided = tuple(spec for spec in signature.inputs if spec.name in rows)
        derived = tuple(spec for spec in signature.inputs if spec.name not in rows)
        verify_export(exported, replace(signature, inputs=provided, generated_inputs=derived), rows)


def _stage_dataset(dataset: DatasetLike, base_path: Path) -> File:
    """Write a table as Parquet, or arrays as NPZ, to `base_path` plus a suffix.

    A directory is written as a zip archive, and a file is used as it is.
    """
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset)
        if not path.is_dir():
            return File.from_path(path)
        with translate_errors(Code.INVALID_DATASET, f"The directory {format_names([path.name])} cannot be read."):
            return write_directory_archive(path, base_path.with_suffix(".zip"))
    with translate_errors(Code.INVALID_DATASET, _INVALID_DATASET_TYPE):
        if _is_table(dataset):
            import pyarrow

            from swishpress.importers.tables.parquet import write_parquet

            path = base_path.with_suffix(".parquet")
            write_parquet(pyarrow.table(dataset), path)
        else:
            import numpy as np

            path = base_path.with_suffix(".npz")
            np.savez(path, allow_pickle=False, **_convert_to_arrays(dataset))
    return File.from_path(path)


def _is_table(dataset: DatasetLike) -> bool:
    # A pandas Series implements the Arrow stream protocol too.
    return hasattr(dataset, "__arrow_c_stream__") and getattr(dataset, "ndim", 2) == 2


def _convert_to_arrays(dataset: DatasetLike) -> dict[str, Any]:
    import numpy as np

    if isinstance(dataset, tuple):
        dataset = dict(zip(("x", "y"), dataset, strict=True))
    elif not isinstance(dataset, Mapping):
        dataset = {"x": dataset}
    arrays = {}
    for name, values in dataset.items():
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        # Strings, and frames with mixed column types, give object arrays, which could only be stored as pickles.
        arrays[name] = np.array(array.tolist()) if array.dtype == object else array
    return arrays


def _infer_example_input(
    module: "torch.nn.Module", dataset: DatasetLike, dataset_file: File | None, options: Options
) -> Any:
    import torch

    from swishpress.data.example_inputs import infer_example_inputs
    from swishpress.importers.live_module import list_required_parameters

    if isinstance(dataset, Mapping) and (keyword_inputs := _select_keyword_inputs(module, dataset, options)):
        return keyword_inputs
    if not isinstance(dataset, str | os.PathLike) and not _is_table(dataset):
        return _select_positional_inputs(dataset, options)
    parameter_names = list_required_parameters(module)
    if dataset_file and len(parameter_names) > 1:
        return infer_example_inputs(module, parameter_names, dataset_file, options)
    first_linear = next((layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)), None)
    if first_linear is None:
        raise SwishpressError(
            Code.UNSUPPORTED_MODEL, "The module has no Linear layer. Pass example_input, a batch of its inputs."
        )
    return torch.zeros(_EXAMPLE_ROW_COUNT, first_linear.in_features)


def _select_keyword_inputs(module: "torch.nn.Module", dataset: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Return arrays by parameter name, as a Hugging Face module takes a tokenized batch without its labels.

    The result is empty unless `forward` has optional parameters, and `dataset` has an array for its first parameter.
    """
    excluded_names = {normalize_name(name) for name in (*LABEL_NAMES, "labels", *options.target, *options.ignore)}
    parameters = inspect.signature(module.forward).parameters
    inputs = {
        name: array
        for name, array in _convert_to_arrays(dataset).items()
        if name in parameters and normalize_name(name) not in excluded_names
    }
    has_optional_parameter = any(parameter.default is not parameter.empty for parameter in parameters.values())
    return inputs if has_optional_parameter and next(iter(parameters)) in inputs else {}


def _select_positional_inputs(dataset: DatasetLike, options: Options) -> tuple[Any, ...]:
    excluded_names = [*LABEL_NAMES, *options.target, *options.ignore, options.group or ""]
    # A segment's array is an input only if `options.features` lists it.
    if not options.features:
        excluded_names += options.segment
    normalized_names = set(map(normalize_name, excluded_names))
    arrays = _convert_to_arrays(dataset)
    input_names = [name for name in options.features or arrays if normalize_name(name) not in normalized_names]
    return tuple(arrays[name] for name in input_names)
