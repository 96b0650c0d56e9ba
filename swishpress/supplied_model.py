"""Read the models of a verify job. They need only run in onnxruntime, so they are neither validated nor rewritten."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from swishpress.api.errors import Code, SwishpressError, format_names, translate_errors
from swishpress.evaluation.interface import find_name_differences, pair_names
from swishpress.files import MODULE_EXPORT_KEY, File, ModelFile
from swishpress.graph.analysis.stored_size import count_multiplications, count_parameters
from swishpress.graph.protos import from_proto
from swishpress.graph.serialization import serialize_model
from swishpress.importers.file_formats import FileFormat, detect_format
from swishpress.importers.model_file import ImportedModel, read_model
from swishpress.importers.onnx_file import inline_functions, parse_onnx

_DAMAGED_GRAPH = "The model's graph is damaged or inconsistent. Export it again."


@dataclass(frozen=True)
class SuppliedCandidate:
    """The caller's candidate.

    Attributes:
        file: Its graph, with the original's input and output names where they could be paired.
        onnx_files: The uploaded ONNX file and its external data.
        name_differences: How its own input and output names break a caller of the original.
        has_original_names: Whether `file` has the same sets of input and output names as the original.
    """

    file: ModelFile
    onnx_files: list[File]
    multiplications: int | None
    parameters: int
    name_differences: list[str]
    has_original_names: bool

    @property
    def byte_count(self) -> int:
        return sum(file.size for file in self.onnx_files)


def read_original(file: File, external_data_files: Sequence[File]) -> ImportedModel:
    """Like `read_model`, but without `onnx.checker`, which rejects some operators that onnxruntime runs."""
    if not _may_be_onnx(file):
        return read_model(file, external_data_files)
    graph, used_files = parse_onnx(file, external_data_files)
    return ImportedModel(_clone_inlined(graph), onnx_files=[file, *used_files], unmodified_graph=graph)


def read_candidate(
    file: File, external_data_files: Sequence[File], original: ir.Model, *, is_original_onnx: bool
) -> SuppliedCandidate:
    """A PyTorch original has no input or output names, so any names will do, and they are paired by position."""
    if not _may_be_onnx(file):
        raise SwishpressError(
            Code.INVALID_MODEL,
            f"{format_names([file.name])} is {detect_format(file).value}. Send the ONNX file that will be served. "
            "The order of the files is original, candidate, dataset.",
        )
    model, used_files = parse_onnx(file, external_data_files)
    has_fixed_names = is_original_onnx and MODULE_EXPORT_KEY not in original.metadata_props
    name_differences = []
    new_names: dict[str, str] = {}
    for kind, list_names in (("inputs", _list_input_names), ("outputs", _list_output_names)):
        expected_names = list_names(original)
        names = list_names(model)
        new_names |= pair_names(expected_names, names)
        if has_fixed_names or len(names) != len(expected_names):
            name_differences += find_name_differences(kind, expected_names, names)
    with translate_errors(Code.INVALID_MODEL, _DAMAGED_GRAPH):
        _rename_values(model.graph, new_names)
        has_original_names = all(
            set(list_names(model)) == set(list_names(original))
            for list_names in (_list_input_names, _list_output_names)
        )
    serialized_file = serialize_model(model)
    return SuppliedCandidate(
        serialized_file, [file, *used_files], *measure_size(serialized_file), name_differences, has_original_names
    )


def measure_size(file: ModelFile) -> tuple[int | None, int]:
    """Return the multiplications per row, if they can be counted, and the number of parameters."""
    with translate_errors(Code.INVALID_MODEL, _DAMAGED_GRAPH):
        model = _clone_inlined(from_proto(onnx.load_model_from_string(file.skeleton)))
        return count_multiplications(model), count_parameters(model)


def _clone_inlined(model: ir.Model) -> ir.Model:
    with translate_errors(Code.INVALID_MODEL, _DAMAGED_GRAPH):
        clone = model.clone()
        inline_functions(clone)
    return clone


def _may_be_onnx(file: File) -> bool:
    """protobuf has no magic number, so an ONNX file with unusual first fields is of no known format."""
    with translate_errors(Code.INVALID_MODEL, f"{format_names([file.name])} is missing, truncated or damaged."):
        return detect_format(file) in (FileFormat.ONNX, FileFormat.UNKNOWN)


def _list_input_names(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.inputs if not value.is_initializer()]


def _list_output_names(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.outputs]


def _rename_values(graph: ir.Graph, new_names: Mapping[str, str]) -> None:
    """An inner value that already has one of the new names gets another."""
    node_outputs = [value for node in graph.all_nodes() for value in node.outputs]
    for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *node_outputs]):
        if value.name in new_names:
            value.name = new_names[str(value.name)]
        elif value.name in new_names.values():
            value.name = f"swishpress.renamed.{value.name}"
