"""A model under compression: its structure, and the only copy of its parameters."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch
from torch import Tensor

from swishpress.execution.batches import Batch
from swishpress.execution.interpreter import Interpreter, LayerFunction
from swishpress.execution.quantization import (
    Formats,
    MatrixId,
    Quantization,
    list_matrix_shapes,
    should_store_in_float16,
)
from swishpress.execution.weights import DenseWeights, load_layer_weights
from swishpress.graph.half_precision import is_half_precision, multiply_matrix
from swishpress.graph.loading import analyze_model
from swishpress.graph.model import ModelGraph
from swishpress.graph.restructuring import StructuralChanges, restructure_model
from swishpress.graph.signature import Inputs
from swishpress.targets.quantization_spec import FLOAT16, QuantizationSpec

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class LayerConfig:
    """What compression chose for one layer. `quantization` has one spec for each factor."""

    input_size: int
    output_size: int
    rank: int | None
    quantization: tuple[QuantizationSpec, ...]

    @property
    def has_integer_weights(self) -> bool:
        return any(spec.is_integer for spec in self.quantization)


@dataclass(frozen=True, eq=False, repr=False)
class Student:
    """An immutable model. Derived students share the tensors, and the interpreter, that did not change.

    The teacher is the `Student` that `from_model` makes of the original. `export.writer.export_student` writes ONNX.

    Attributes:
        weights: The floating-point parameters of each of `model.layers`, on the interpreter's device unless they are
            offloaded. An offloaded student can be exported, and needs `load_weights` before it is run.
        formats: The formats that were chosen for it. They are discarded whenever its structure changes.
        quantization: `weights` in those formats, once they have been rounded. It is discarded whenever they change.
    """

    model: ModelGraph
    interpreter: Interpreter
    weights: Sequence[DenseWeights]
    formats: Formats = field(default_factory=dict)
    quantization: Quantization = field(default_factory=Quantization)

    @classmethod
    def from_model(cls, model: ModelGraph, device: torch.device, *, layers_only: bool = False) -> "Student":
        """Load a model that was read from a file. See `Interpreter` for `layers_only`."""
        return cls(model, Interpreter(model, device, layers_only=layers_only), _read_weights(model, device))

    def load_descendant(self, onnx: ir.Model) -> "Student":
        """Load the unquantized export of a student that was derived from this one, as from a checkpoint.

        The result is offloaded.
        """
        model = analyze_model(onnx)
        if len(self.model.layers) < len(self.model.all_layers):
            model = model.freeze_layers_except({layer.key for layer in self.model.layers})
        values = ir.convenience.create_value_mapping(onnx.graph)
        model = replace(model, signature=self.model.signature, heads=[values[name] for name in self.model.head_names])
        return self._derive_student(model, StructuralChanges(), _read_weights(model, _HOST))

    def replace_weights(self, weights: Sequence[DenseWeights]) -> "Student":
        """Return a student with other `weights`, which have the same shapes and any ranks."""
        ranks = [layer_weights.rank for layer_weights in weights]
        has_same_ranks = ranks == [layer_weights.rank for layer_weights in self.weights]
        formats = self.formats if has_same_ranks else {}
        return Student(self.model.replace_ranks(ranks), self.interpreter, list(weights), formats)

    def restructure_graph(self, changes: StructuralChanges, weights: Sequence[DenseWeights]) -> "Student":
        """Return a student with `changes` applied. `weights` has an entry, in its new shape, for each current layer."""
        if changes.is_empty:
            return self.replace_weights(weights)
        return self._derive_student(self.model, changes, weights)

    def _derive_student(
        self, source: ModelGraph, changes: StructuralChanges, weights: Sequence[DenseWeights]
    ) -> "Student":
        shapes = [layer_weights.shape for layer_weights in weights]
        model = restructure_model(source, changes, shapes, self.interpreter.batch_builder.value_names)
        weights_by_key = dict(zip((layer.key for layer in source.layers), weights, strict=True))
        remaining_weights = [weights_by_key[layer.key] for layer in model.layers]
        model = model.replace_ranks([layer_weights.rank for layer_weights in remaining_weights])
        parent = self.interpreter
        interpreter = Interpreter(model, self.device, parent=parent, device_constants=parent.device_constants)
        return Student(model, interpreter, remaining_weights)

    def offload_weights(self, teacher: "Student") -> "Student":
        """Return the student with its weights in host memory, except for the layers that it shares with `teacher`."""
        shared_ids = set(map(id, teacher.weights))
        weights = [entry if id(entry) in shared_ids else entry.move_to_device(_HOST) for entry in self.weights]
        return self._replace_if_moved(weights)

    def load_weights(self) -> "Student":
        """Undo `offload_weights`."""
        return self._replace_if_moved([entry.move_to_device(self.device) for entry in self.weights])

    def _replace_if_moved(self, weights: Sequence[DenseWeights]) -> "Student":
        """Caches are keyed by a student's identity."""
        return self if all(map(operator.is_, weights, self.weights)) else replace(self, weights=weights)

    def replace_formats(self, formats: Formats) -> "Student":
        return replace(self, formats=formats, quantization=Quantization())

    def replace_quantization(self, quantization: Quantization) -> "Student":
        return replace(self, quantization=quantization)

    @property
    def device(self) -> torch.device:
        return self.interpreter.device

    @property
    def layer_configs(self) -> dict[str, LayerConfig]:
        """The configuration of each of `model.layers`, by layer key."""
        configs = {}
        for layer, weights in zip(self.model.layers, self.weights, strict=True):
            specs = tuple(map(self.quantization.get_spec, list_matrix_shapes(layer)))
            configs[layer.key] = LayerConfig(*weights.shape, weights.rank, specs)
        return configs

    @property
    def head_names(self) -> list[str]:
        return self.interpreter.head_names

    def build_batch(self, inputs: Inputs) -> Batch:
        return self.interpreter.batch_builder.build_batch(inputs)

    def apply_layer(self, layer_index: int, inputs: Tensor) -> Tensor:
        """Apply one layer, simulating its quantization."""
        weights = self.weights[layer_index]
        if not self.quantization.formats:
            return weights(inputs)
        for factor_index, factor in enumerate(weights.factors):
            matrix_id = MatrixId(self.model.layers[layer_index].key, factor_index)
            if matrix_id in self.quantization.matrices:
                inputs = self.quantization.matrices[matrix_id](inputs)
            elif is_half_precision(factor):
                inputs = multiply_matrix(inputs, factor)
            elif self.quantization.get_spec(matrix_id) == FLOAT16 and should_store_in_float16(factor):
                inputs = inputs @ factor.half().to(factor)
            else:
                inputs = inputs @ factor
        return inputs if weights.bias is None else inputs + weights.bias

    def run_graph(self, batch: Batch, apply_layer: LayerFunction | None = None) -> list[Tensor]:
        """Return the interpreter's outputs in their shapes in the graph. `apply_layer` overrides every layer."""
        return self.interpreter.run_graph(batch, apply_layer or self.apply_layer)

    def __call__(self, batch: Batch, apply_layer: LayerFunction | None = None) -> list[Tensor]:
        """As `run_graph`, with heads as [rows, width] and each boundary value as one column."""
        return self.interpreter.flatten_outputs(batch, self.run_graph(batch, apply_layer))

    def map_head_names(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """Return the heads among the `outputs` of a call, by name."""
        return dict(zip(self.head_names, outputs, strict=False))


def _read_weights(model: ModelGraph, device: torch.device) -> list[DenseWeights]:
    return [load_layer_weights(layer, model.constants, device) for layer in model.layers]
