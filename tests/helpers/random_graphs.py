"""Generate random MLPs from the operator patterns that exporters use."""

import numpy as np
from onnx import TensorProto

from bench.workloads import write_onnx_graph

INPUT_SIZE = 5
OUTPUT_SIZE = 2
# The NumPy type and the ONNX type of each type name in ONNX's text format.
TYPES = {
    "float": (np.float32, TensorProto.FLOAT),
    "double": (np.float64, TensorProto.DOUBLE),
    "float16": (np.float16, TensorProto.FLOAT16),
}


class RandomGraph:
    """An MLP from `x` to `y`. Each `_add` method appends nodes in ONNX's text format, and returns its output's name."""

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._opset = self._choose_item([9, 11, 13, 17, 20, 24])
        self.type_name = self._choose_item(["float"] * 4 + ["double", "float16"])
        self._dtype, self._onnx_dtype = TYPES[self.type_name]
        self._batch_size = self._choose_item(["n", "n", 1, 4])
        # The shape of the position axis between the batch and the features, if there is one.
        self.positions = self._choose_item([(), (), (3,)])
        self._lines = []
        self._weights = {}
        self.multiplications = 0

        width = int(self._rng.integers(6, 12))
        x = self._add_op("Sub", "x", self._add_constant(self._rng.normal(size=INPUT_SIZE)))
        x = self._add_activation(self._add_dense_layer(x, INPUT_SIZE, width))
        block_builders = [
            self._add_plain_block,
            self._add_plain_block,
            self._add_residual_block,
            self._add_gated_block,
            self._add_tied_block,
            self._add_factorized_block,
        ]
        for _ in range(self._rng.integers(1, 4)):
            x = self._choose_item(block_builders)(x, width)
        output = self._add_dense_layer(x, width, OUTPUT_SIZE)
        self._lines.append(f"y = Identity({output})")

    def save(self, path):
        axes = ",".join(map(str, (self._batch_size, *self.positions)))
        signature = f"({self.type_name}[{axes},{INPUT_SIZE}] x) => ({self.type_name}[{axes},{OUTPUT_SIZE}] y)"
        return write_onnx_graph(path, signature, self._lines, self._weights, self._opset, 10)

    def rows(self, row_count):
        return self._rng.normal(size=(row_count, *self.positions, INPUT_SIZE)).astype(self._dtype)

    def _choose_item(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _add_op(self, operator, *inputs):
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {operator}({', '.join(inputs)})")
        return name

    def _add_constant(self, values, dtype=None):
        name = f"c{len(self._weights)}"
        self._weights[name] = np.asarray(values, dtype or self._dtype)
        return name

    def _add_matrix(self, row_count, column_count):
        values = self._rng.normal(size=(row_count, column_count)) / max(row_count, column_count) ** 0.5
        match self._choose_item(["initializer", "initializer", "transposed", "cast", "constant node"]):
            case "transposed":
                return self._add_op("Transpose<perm=[1,0]>", self._add_constant(values.T))
            case "cast":
                return self._add_op(f"Cast<to={self._onnx_dtype}>", self._add_constant(values, np.float16))
            case "constant node" if self.type_name != "float16":
                elements = ",".join(f"{value:.6f}" for value in values.flat)
                return self._add_op(f"Constant<value={self.type_name}[{row_count},{column_count}]{{{elements}}}>")
        return self._add_constant(values)

    def _add_dense_layer(self, x, input_size, output_size):
        add_op = self._add_op
        self.multiplications += input_size * output_size
        bias = self._add_constant(self._rng.normal(size=output_size))
        patterns = ["bias last", "bias first", "no bias"]
        # Weights on the left need the input's rank, which shape inference loses at onnxruntime's own operators.
        if not any("com.microsoft" in line for line in self._lines):
            patterns.append("left matmul")
        if not self.positions:
            patterns += ["gemm", "gemm", "transA", "left gemm", "bias per row"]
        match self._choose_item(patterns):
            case "gemm":
                return add_op("Gemm<transB=1, alpha=0.5, beta=2.0>", x, self._add_matrix(output_size, input_size), bias)
            case "transA":
                transposed = add_op("Transpose", x)
                return add_op("Gemm<transA=1, alpha=1.5>", transposed, self._add_matrix(input_size, output_size), bias)
            case "left gemm":
                column_bias = self._add_constant(self._rng.normal(size=(output_size, 1)))
                product = add_op("Gemm<transB=1>", self._add_matrix(output_size, input_size), x, column_bias)
                return add_op("Transpose", product)
            case "bias per row":
                return add_op("Gemm<beta=0.5>", x, self._add_matrix(input_size, output_size), self._add_mean(x))
            case "left matmul":
                transpose = "Transpose<perm=[0,2,1]>" if self.positions else "Transpose"
                product = add_op("MatMul", self._add_matrix(output_size, input_size), add_op(transpose, x))
                return add_op(transpose, product)
            case "bias last":
                return add_op("Add", add_op("MatMul", x, self._add_matrix(input_size, output_size)), bias)
            case "bias first":
                return add_op("Add", bias, add_op("MatMul", x, self._add_matrix(input_size, output_size)))
        return add_op("MatMul", x, self._add_matrix(input_size, output_size))

    def _add_mean(self, x):
        if self._opset >= 18:
            return self._add_op("ReduceMean", x, self._add_constant([-1], np.int64))
        return self._add_op("ReduceMean<axes=[-1]>", x)

    def _add_clip(self, x):
        if self._opset >= 11:
            return self._add_op("Clip", x, self._add_constant(0), self._add_constant(1))
        return self._add_op("Clip<min=0.0>", x)

    def _list_float_activations(self):
        """Return the single-node activations of the opset. An operator that is repeated is chosen more often."""
        operators = ["Relu", "Elu<alpha=0.7>", "Selu", "LeakyRelu<alpha=0.2>", "Softplus", "Softsign", "HardSigmoid"]
        operators += ["com.microsoft.QuickGelu<alpha=1.0>", "com.microsoft.Gelu", "Softmax", "LogSoftmax"]
        if self._opset >= 14:
            operators.append("HardSwish")
        if self._opset >= 20:
            operators += ["Mish", "Gelu", 'Gelu<approximate="tanh">']
        if self._opset >= 24:
            operators += ["Swish", "Swish<alpha=0.6>"] * 3
        return operators

    def _add_activation(self, x):
        add_op = self._add_op
        add_constant = self._add_constant
        builders = [
            lambda: add_op("Mul", x, add_op("Sigmoid", x)),
            lambda: add_op("Mul", add_op("Sigmoid", add_op("Mul", x, add_constant(1.3))), x),
            lambda: add_op("Div", x, add_op("Add", add_constant(1), add_op("Exp", add_op("Neg", x)))),
            lambda: add_op("Tanh", x),
            lambda: add_op("Sin" if self.type_name == "float" else "Relu", x),
        ]
        if self.type_name == "float":
            builders += [lambda: add_op(self._choose_item(self._list_float_activations()), x)] * 5
            builders += [
                lambda: self._add_erf_gelu(x),
                lambda: add_op("PRelu", x, add_constant([0.3])),
                lambda: self._add_clip(x),
            ]
        return self._choose_item(builders)()

    def _add_erf_gelu(self, x):
        erf = self._add_op("Erf", self._add_op("Div", x, self._add_constant(2**0.5)))
        return self._add_op("Mul", x, self._add_op("Add", erf, self._add_constant(1)))

    def _add_normalization(self, x, width):
        add_op = self._add_op
        scale, bias, running_mean, running_variance = (
            self._add_constant(self._rng.uniform(0.5, 1.5, width)) for _ in range(4)
        )
        match self._choose_item(["none", "none", "batch", "layer", "rms", "decomposed", "reshaped"]):
            case "batch" if not self.positions:
                return add_op("BatchNormalization", x, scale, bias, running_mean, running_variance)
            case "layer" if self._opset >= 17:
                return add_op("LayerNormalization", x, scale, bias)
            case "rms" if self._opset >= 23 and self.type_name == "float":
                return add_op("RMSNormalization", x, scale)
            case "decomposed":
                centered = add_op("Sub", x, self._add_mean(x))
                variance = self._add_mean(add_op("Pow", centered, self._add_constant(2)))
                return add_op("Div", centered, add_op("Sqrt", add_op("Add", variance, self._add_constant(0.01))))
            case "reshaped":
                batch_size = 0 if self._batch_size == "n" else self._batch_size
                flattened = add_op("Reshape", x, self._add_constant([batch_size, -1], np.int64))
                # Before opset 14, shape inference cannot follow a computed shape.
                if self._opset >= 14:
                    shape = add_op("Shape", x)
                else:
                    shape = self._add_constant([0, *self.positions, width], np.int64)
                return add_op("Reshape", add_op("Tanh", flattened), shape)
        return x

    def _add_plain_block(self, x, width):
        return self._add_activation(self._add_normalization(self._add_dense_layer(x, width, width), width))

    def _add_residual_block(self, x, width):
        return self._add_op("Add", x, self._add_plain_block(x, width))

    def _add_gated_block(self, x, width, hidden_size=14):
        gate = self._add_activation(self._add_dense_layer(x, width, hidden_size))
        hidden = self._add_op("Mul", gate, self._add_dense_layer(x, width, hidden_size))
        return self._add_op("Tanh", self._add_dense_layer(hidden, hidden_size, width))

    def _add_tied_block(self, x, width):
        matrix = self._add_matrix(width, width)
        for _ in range(2):
            self.multiplications += width * width
            x = self._add_activation(self._add_op("MatMul", x, matrix))
        return x

    def _add_factorized_block(self, x, width, rank=4):
        bottleneck = self._add_dense_layer(x, width, rank)
        return self._add_activation(self._add_dense_layer(bottleneck, rank, width))
