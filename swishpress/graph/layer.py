"""The structure of a dense layer: its sizes, and the nodes that apply it."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class LayerUse:
    """One application of a layer: `nodes` compute `output` from `input`.

    A `transposed` use multiplies by the transpose of the layer's matrix, as in a tied autoencoder. An
    `is_alternative` use runs instead of another use of the layer, which is in the opposite branch of an If.
    """

    input: ir.Value
    nodes: tuple[ir.Node, ...]
    transposed: bool = False
    is_alternative: bool = False

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def sides(self) -> tuple[ir.Value, ir.Value]:
        """The value whose last axis matches the matrix's rows, and the value whose last axis matches its columns."""
        return (self.output, self.input) if self.transposed else (self.input, self.output)


@dataclass(frozen=True)
class StoredProduct:
    """The graph constants of one product `alpha * x @ matrix + beta * bias`, with Gemm's attributes."""

    matrix: ir.Value
    is_transposed: bool = False
    alpha: float = 1.0
    bias: ir.Value | None = None
    beta: float = 1.0


@dataclass(frozen=True)
class DenseLayer:
    """`x @ W + b`, where W has `shape` (inputs, outputs), and is the product of two factors if `rank` is set.

    Attributes:
        dtype: The type in which the graph computes the layer.
        stored_dtype: The type in which the file stores its weights.
        stored_products: Where the file stores each factor. Empty in a graph with weight placeholders.
        hidden: Whether there is a dense layer both before and after it.
        fixed: Whether compression must leave it unchanged.
    """

    name: str
    shape: tuple[int, int]
    rank: int | None
    has_bias: bool
    uses: tuple[LayerUse, ...]
    dtype: ir.DataType
    stored_dtype: ir.DataType
    stored_products: tuple[StoredProduct, ...]
    hidden: bool = False
    fixed: bool = False

    @property
    def key(self) -> str:
        """An identifier that is the same in every graph derived from this one."""
        return str(self.uses[0].output.name)

    @property
    def weight_count(self) -> int:
        """The number of elements in its factors."""
        input_size, output_size = self.shape
        return input_size * output_size if self.rank is None else self.rank * (input_size + output_size)

    @property
    def use_count(self) -> int:
        """How often one call of the model applies it."""
        return len([use for use in self.uses if not use.is_alternative])

    @property
    def multiplications(self) -> int:
        return self.use_count * self.weight_count
