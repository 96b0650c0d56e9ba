import numpy as np
import pytest
import torch

from swishpress.graph.operators import OPERATORS
from swishpress.targets.sessions import open_session
from swishpress.training.onnx_tracer import UnsupportedOperatorError, trace_to_onnx

_VECTOR = torch.linspace(0.5, 2, 6)
# By operator: its inputs after the first.
_CONSTANT_INPUTS = {
    **dict.fromkeys(["Swish", "Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Tanh", "Sigmoid", "Softplus"], ()),
    **dict.fromkeys(["Softsign", "HardSigmoid", "Erf", "Exp", "Abs", "Sin", "Softmax", "LogSoftmax", "Split"], ()),
    **dict.fromkeys(["ReduceMean", "ReduceSum", "Transpose", "Flatten"], ()),
    **dict.fromkeys(["PRelu", "Div", "Sub", "RMSNormalization"], (_VECTOR,)),
    "LayerNormalization": (_VECTOR, _VECTOR),
    "BatchNormalization": (_VECTOR,) * 4,
    "Pow": (torch.tensor(3.0),),
}


@pytest.mark.parametrize("op_type", _CONSTANT_INPUTS)
def test_traced_operator_and_gradient_match_torch_on_other_input(op_type):
    def compute_output_and_gradient(inputs):
        x = inputs[0].detach().requires_grad_()
        y = OPERATORS[op_type]({"opset": 17, "outputs": 2, "axis": -1}, x, *_CONSTANT_INPUTS[op_type])
        if op_type == "Split":
            y = y[1]
        return [y, *torch.autograd.grad(y.sin().sum(), x)]

    traced_input = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    other_input = torch.randn(5, 6, generator=torch.Generator().manual_seed(1))
    session = open_session(trace_to_onnx(compute_output_and_gradient, [traced_input]), 1)
    (graph_input,) = session.get_inputs()
    outputs = session.run(None, {graph_input.name: other_input.numpy()})
    for actual, expected in zip(outputs, compute_output_and_gradient([other_input]), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-3, atol=1e-4)


def test_trace_with_unsupported_operator_raises():
    with pytest.raises(UnsupportedOperatorError):
        trace_to_onnx(lambda tensors: [tensors[0] + tensors[1].sort()[0]], [torch.zeros(2), torch.ones(2)])
