"""Read the architecture of an earlier result, for `start_from`.

Its weights are never used. They were trained on rows that may be among this job's test rows.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, replace

import onnx
from onnx import numpy_helper

from swishpress.api.errors import Code, SwishpressError, format_names, translate_errors
from swishpress.execution.student import Student
from swishpress.export.writer import get_matrix_stem, parse_matrix_name
from swishpress.files import File
from swishpress.graph.analysis.channels import find_removable_layers
from swishpress.graph.limits import MAX_WEIGHT_BYTES, require_within_limit
from swishpress.methods.layer_shapes import LayerShape, LayerShapes


@dataclass(frozen=True)
class EarlierResult:
    shapes: LayerShapes
    multiplications: int


def read_earlier_result(file: File, teacher: Student) -> EarlierResult:
    """Raises `SwishpressError` unless pruning `teacher` could have given the architecture in `file`."""
    with translate_errors(Code.INVALID_MODEL, f"start_from: {format_names([file.name])} is not a readable ONNX file."):
        require_within_limit("bytes", file.size, MAX_WEIGHT_BYTES)
        graph = onnx.load_model_from_string(file.path.read_bytes()).graph
        stored_shapes = _read_stored_shapes(graph)
        selections = _read_input_selections(graph)
    if not stored_shapes:
        raise _create_unrelated_error(file, "none of its layers was written by Swishpress")

    model = teacher.model
    shapes = {}
    resized_layers = [layer for layer in model.all_layers if layer.fixed]
    for layer in model.layers:
        if queue := stored_shapes[get_matrix_stem(layer)]:
            shape = queue.popleft()
            indices = selections.get((str(layer.uses[0].input.name), shape.input_size))
            shapes[layer.key] = replace(shape, input_indices=indices)
            resized_layers.append(replace(layer, shape=(shape.input_size, shape.output_size), rank=shape.rank))
    if unknown_stems := [stem for stem, queue in stored_shapes.items() if queue]:
        raise _create_unrelated_error(file, f"the model has no layer {format_names(unknown_stems)}")
    if difference := _find_difference(teacher, shapes):
        raise _create_unrelated_error(file, difference)
    return EarlierResult(shapes, sum(layer.multiplications for layer in resized_layers))


def _read_stored_shapes(graph: onnx.GraphProto) -> defaultdict[str, deque[LayerShape]]:
    """Return the layers' shapes by their stem, in order. Every weight format stores a matrix as [inputs, outputs]."""
    shapes = defaultdict[str, deque[LayerShape]](deque)
    first_factor_inputs: dict[str, int] = {}
    for tensor in graph.initializer:
        parsed_name = parse_matrix_name(tensor.name)
        if parsed_name is None or len(tensor.dims) != 2 or min(tensor.dims) < 1:
            continue
        stem, is_last_factor = parsed_name
        row_count, column_count = tensor.dims
        if not is_last_factor:
            first_factor_inputs[stem] = row_count
        elif stem in first_factor_inputs:
            shapes[stem].append(LayerShape(first_factor_inputs.pop(stem), column_count, rank=row_count))
        else:
            shapes[stem].append(LayerShape(row_count, column_count))
    return shapes


def _read_input_selections(graph: onnx.GraphProto) -> dict[tuple[str, int], tuple[int, ...]]:
    """Return the indices of each Gather on a last axis, by the name of its input and by their number."""
    tensors = {
        tensor.name: tensor
        for tensor in graph.initializer
        if len(tensor.dims) == 1 and tensor.data_type == tensor.INT64 and tensor.data_location != tensor.EXTERNAL
    }
    selections = {}
    for node in graph.node:
        is_selection = node.op_type == "Gather" and any(attribute.i == -1 for attribute in node.attribute)
        if is_selection and node.input[1] in tensors:
            indices = tuple(numpy_helper.to_array(tensors[node.input[1]]).tolist())
            selections[node.input[0], len(indices)] = indices
    return selections


def _find_difference(teacher: Student, shapes: LayerShapes) -> str | None:
    interpreter = teacher.interpreter
    layers = teacher.model.layers
    block_layers = {index for block in interpreter.blocks for index in block.layers}
    removable = block_layers | find_removable_layers(teacher.model, interpreter.channels).keys()
    narrowable = block_layers | {index for group in interpreter.channels for index in group.producers}
    first_layers = interpreter.first_layers
    for index, layer in enumerate(layers):
        name = format_names([get_matrix_stem(layer)])
        shape = shapes.get(layer.key)
        if shape is None:
            if index not in removable:
                return f"it lacks the layer {name}"
            continue
        input_size, output_size = layer.shape
        has_valid_outputs = (
            shape.output_size <= output_size if index in narrowable else shape.output_size == output_size
        )
        # Another layer may have more inputs, if it took them over from a removed one.
        has_valid_inputs = index not in first_layers or shape.input_size <= input_size
        has_valid_indices = all(0 <= column < input_size for column in shape.input_indices or ())
        if not (has_valid_outputs and has_valid_inputs and has_valid_indices):
            return (
                f"its layer {name} is {shape.input_size}x{shape.output_size}, "
                f"and the model's is {input_size}x{output_size}"
            )
    return None


def _create_unrelated_error(file: File, reason: str) -> SwishpressError:
    return SwishpressError(
        Code.INVALID_REQUEST,
        f"start_from: {format_names([file.name])} is not a result for this architecture: {reason}. Give the result of "
        "an earlier job on a model with the same layers and layer names, or remove start_from.",
    )
