"""Detect a model file's format from its content, and pass it to the reader for that format."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx_ir as ir
import safetensors.torch

from swishpress.api.errors import (
    Code,
    SwishpressError,
    format_names,
    is_out_of_memory,
    translate_errors,
    truncate_message,
)
from swishpress.api.options import Activation
from swishpress.files import File
from swishpress.importers.file_formats import (
    DATASET_FORMATS,
    LFS_ADVICE,
    TORCH_ARCHIVE_FORMATS,
    FileFormat,
    detect_format,
)
from swishpress.importers.graph_networks import list_declared_inputs, require_no_edge_list
from swishpress.importers.onnx_file import normalize_onnx, parse_onnx
from swishpress.importers.pytorch.chain import Chain, find_chains
from swishpress.importers.pytorch.checkpoint import extract_state_dict
from swishpress.importers.pytorch.convert import convert_program
from swishpress.importers.pytorch.errors import create_unsupported_model_error, get_root_cause
from swishpress.importers.pytorch.pt2_reader import read_pt2
from swishpress.importers.pytorch.sequential_reader import is_module, read_sequential
from swishpress.importers.pytorch.torchscript_reader import read_torchscript
from swishpress.importers.pytorch.unpickle import load_legacy_file, load_zip_file, open_archive

# The remedy for each format that is recognized, and is not supported as a model.
_REMEDIES = {
    **dict.fromkeys(DATASET_FORMATS, "If it is the dataset, the two files are swapped: the model comes first."),
    **dict.fromkeys(
        [FileFormat.ZIP, FileFormat.GZIP], "If it holds the model, unpack it. If it holds data, send it as the dataset."
    ),
    **dict.fromkeys(
        [FileFormat.HDF5, FileFormat.KERAS], 'Export a Keras model with model.export("model.onnx", format="onnx").'
    ),
    **dict.fromkeys([FileFormat.TFLITE, FileFormat.GGUF], "Export the model that it was converted from as ONNX."),
    FileFormat.PICKLE: "Export the model as ONNX, or save a PyTorch model with torch.save.",
    FileFormat.LFS_POINTER: LFS_ADVICE,
}


@dataclass(frozen=True)
class ImportedModel:
    # The graph; or, for a file that holds only weights, the chains that are consistent with them.
    content: ir.Model | list[Chain]
    # How the file was interpreted, for the report's assumptions.
    notes: list[str] = field(default_factory=list)
    # The ONNX file and the external data files that it used. Empty for a PyTorch file.
    onnx_files: list[File] = field(default_factory=list)
    # The graph of an ONNX file before any pass changed it. It shares its weights with `content`.
    unmodified_graph: ir.Model | None = None

    @property
    def chains(self) -> list[Chain]:
        return self.content if isinstance(self.content, list) else []

    def get_graph(self, activation: Activation = "swish") -> ir.Model:
        """Return the graph. For a file that holds only weights, build the likeliest chain with `activation`."""
        return self.content[0].build_graph(activation) if isinstance(self.content, list) else self.content


def read_model(file: File, external_data_files: Sequence[File] | None = None) -> ImportedModel:
    """By default, the `external_data_files` of an ONNX file are looked up in its directory."""
    name = format_names([file.name])
    with translate_errors(
        Code.INVALID_MODEL, f"{name} is not a PyTorch model, or it is a truncated or damaged file. Save it again."
    ):
        file_format = detect_format(file)
        if file_format in _REMEDIES:
            detail = f"{name} is not an ONNX or PyTorch model: it is {file_format.value}. {_REMEDIES[file_format]}"
            raise SwishpressError(Code.INVALID_MODEL, detail)
        if file_format in TORCH_ARCHIVE_FORMATS:
            return _read_torch_archive(file, file_format)
        if file_format in (FileFormat.SAFETENSORS, FileFormat.LEGACY_TORCH):
            load_file = safetensors.torch.load_file if file_format is FileFormat.SAFETENSORS else load_legacy_file
            content = load_file(file.path)
            with _translate_reader_errors():
                return _import_loaded_object(content)
    if external_data_files is None:
        external_data_files = file.find_external_data_files()
    graph, used_files = parse_onnx(file, external_data_files)
    require_no_edge_list(list_declared_inputs(graph.graph))
    return ImportedModel(normalize_onnx(graph, file), onnx_files=[file, *used_files], unmodified_graph=graph)


@contextmanager
def _translate_reader_errors(archive: zipfile.ZipFile | None = None) -> Iterator[None]:
    """Report a failure as a damaged file only if a checksum in `archive` is wrong, and otherwise as unsupported."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if archive and (damaged_member := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {damaged_member} is wrong") from error
        if isinstance(error, SwishpressError):
            raise
        reason = truncate_message(get_root_cause(error))
        raise create_unsupported_model_error(
            f"The PyTorch file holds something that is not supported ({reason})."
        ) from error


def _read_torch_archive(file: File, file_format: FileFormat) -> ImportedModel:
    with open_archive(file.path) as archive, _translate_reader_errors(archive):
        if file_format is FileFormat.TORCH:
            return _import_loaded_object(load_zip_file(file.path, archive))
        program = read_pt2(archive) if file_format is FileFormat.PT2 else read_torchscript(archive)
        return ImportedModel(*convert_program(program))


def _import_loaded_object(content: object) -> ImportedModel:
    """Import a pickled module, a state dict, or a checkpoint that holds either. A state dict takes precedence."""
    values = content.values() if isinstance(content, dict) else [content]
    modules = [
        value for value in values if is_module(value) and not value.class_name.startswith("torch.nn.modules.loss")
    ]
    has_state_dict = isinstance(content, dict) and any("state" in str(key) for key in content)
    if len(modules) == 1 and not has_state_dict:
        return ImportedModel(*convert_program(read_sequential(modules[0])))
    state, notes = extract_state_dict(content)
    chains = find_chains(state)
    return ImportedModel(chains, [*notes, *chains[0].list_assumptions()])
