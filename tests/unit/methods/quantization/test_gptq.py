from dataclasses import replace

import numpy as np
import torch

from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress.graph.analysis.size import compute_model_size
from swishpress.graph.loading import load_model
from swishpress.methods.quantization.gptq import round_to_nearest
from swishpress.targets.quantization_spec import INT8_WEIGHT_ONLY
from tests.helpers.students import quantize_uniformly
from tests.helpers.training import create_objective, serialize_network


def requantize_to_nearest(student):
    """Quantize `student` again on its own grids, and without error compensation."""
    weights = {layer.key: entry for layer, entry in zip(student.model.layers, student.weights, strict=True)}
    matrices = {
        matrix_id: round_to_nearest(weights[matrix_id.key].factors[0], matrix.grid)
        for matrix_id, matrix in student.quantization.matrices.items()
    }
    return student.replace_quantization(replace(student.quantization, matrices=matrices))


def test_gptq_has_lower_error_than_rounding_to_nearest(regressor, tmp_path):
    # One input has other units, so a single scale for the whole matrix would round its weights to zero.
    input_scales = np.float32([1000] + [1] * 7)
    network = build_swish_mlp(8, 48, 48, 48, 1)
    network.load_state_dict(regressor.network.state_dict())
    network[0].weight.data /= torch.from_numpy(input_scales)
    path = write_mlp_onnx(network, tmp_path / "model.onnx")
    teacher = create_objective(path, regressor.x * input_scales).teacher
    x = regressor.test_x * input_scales
    expected = predict_outputs(path.read_bytes(), x)

    def measure_error(student):
        return (predict_outputs(serialize_network(student), x) - expected).std()

    # Only correlated inputs, as those of the hidden layers, can compensate for each other.
    hidden = quantize_uniformly(teacher.network, teacher.inputs, INT8_WEIGHT_ONLY, layer_indices=[1, 2])
    assert measure_error(hidden) < measure_error(requantize_to_nearest(hidden)) / 2
    quantized = quantize_uniformly(teacher.network, teacher.inputs, INT8_WEIGHT_ONLY, layer_indices=[0, 1, 2])
    assert measure_error(quantized) < 0.02 * expected.std()
    file = serialize_network(quantized)
    exported_size = compute_model_size(load_model(file))
    assert exported_size.multiplications == 5040
    assert compute_model_size(quantized.model).parameters <= exported_size.parameters
