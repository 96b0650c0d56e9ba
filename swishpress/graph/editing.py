"""Add nodes and initializers to a graph, with names that do not collide with existing ones."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import onnx_ir as ir

from swishpress.graph.signature import Array

# The name prefix of everything that export replaces, so that the exported names, and therefore the file size, do not
# depend on earlier graphs.
PLACEHOLDER_STEM = "placeholder"


class GraphEditor:
    """Inserts new nodes before `insertion_point`, or appends them if it is None."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._results: dict[Hashable, object] = {}
        self.insertion_point: ir.Node | None = None
        self._used_names = set(ir.convenience.create_value_mapping(graph))
        self._used_names.update(str(node.name) for node in graph.all_nodes())
        self._suffixes = itertools.count(1)

    def generate_name(self, stem: str) -> str:
        name = stem
        while name in self._used_names:
            name = f"{stem}_{next(self._suffixes)}"
        self._used_names.add(name)
        return name

    def add_constant(self, array: Array, stem: str = "constant") -> ir.Value:
        tensor = ir.Tensor(array, name=self.generate_name(stem))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_placeholder(self, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """Add an initializer that has a type and a shape, and no data."""
        value = ir.Value(name=self.generate_name(PLACEHOLDER_STEM), type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self.graph.initializers.add(value)
        return value

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        output_count: int = 1,
        *,
        name_stem: str = "",
        **attributes: Any,
    ) -> ir.Node:
        outputs = [ir.Value(name=self.generate_name(name_stem or op_type)) for _ in range(output_count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)
        if self.insertion_point is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.insertion_point, node)
        return node

    def add_op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.add_node(op_type, inputs, **attributes).outputs[0]

    def add_once[T](self, key: Hashable, add_nodes: Callable[[], T]) -> T:
        """Call `add_nodes` only for a new `key`. Sort the graph if its result is later used at an earlier position."""
        if key not in self._results:
            self._results[key] = add_nodes()
        return cast("T", self._results[key])

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Replace every use of `old` with `new`, which takes its name and type. Remove the producer of `old`."""
        node = old.producer()
        assert node is not None
        new.name = old.name
        new.type = old.type
        new.shape = old.shape
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
