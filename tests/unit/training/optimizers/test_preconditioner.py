import itertools

import numpy as np
import pytest
import torch

from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress.execution.weights import DenseWeights
from swishpress.training.optimizers.preconditioner import Parametrization
from tests.helpers.training import create_objective


@pytest.mark.parametrize("sizes", [(5, 3), (5, 2, 3)], ids=["dense", "factorized"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_preconditioner_jacobian_matches_autograd(tmp_path, sizes, has_bias):
    torch.manual_seed(0)
    path = write_mlp_onnx(build_swish_mlp(5, 3), tmp_path / "model.onnx")
    x = torch.randn(20, 5) + 3
    weights = DenseWeights(tuple(map(torch.randn, itertools.pairwise(sizes))), torch.randn(3) if has_bias else None)
    student = create_objective(path, x.numpy()).teacher.network.replace_weights([weights])
    parametrization = Parametrization(student, student.build_batch({"x": x.numpy()}), has_logits=False)
    output_gradients = torch.randn(20, 3)

    def project_outputs(*parameters):
        return (parametrization.build_student(parameters).weights[0](x) * output_gradients).sum(1)

    jacobians = torch.autograd.functional.jacobian(project_outputs, tuple(parametrization.initial_parameters))
    expected = torch.cat([jacobian.flatten(1) for jacobian in jacobians], 1)
    (preconditioner,) = parametrization.layers.values()
    actual = preconditioner.compute_jacobian(weights, x, output_gradients)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
