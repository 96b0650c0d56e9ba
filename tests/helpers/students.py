"""Calibrate and quantize a student without a dataset, tasks or a teacher."""

import math

import onnxruntime
import torch

from swishpress.execution.quantization import list_matrix_shapes
from swishpress.methods.calibration import Calibration
from swishpress.methods.quantization.quantizer import quantize_student
from swishpress.methods.quantization.tables import TableQuantizer


def calibrate_student(student, inputs, tolerance=0.1):
    """Calibrate `student` on `inputs`. The loss is the squared error of the outputs, in units of `tolerance`."""
    return Calibration(student, [student.build_batch(inputs)], _create_probe(tolerance), 0, math.inf)


def create_table_quantizer(student, inputs, tolerance=0.1):
    """The loss is that of `calibrate_student`."""
    return TableQuantizer(student, [inputs], _create_probe(tolerance), seed=0)


def quantize_uniformly(student, inputs, spec, layer_indices=None):
    """Round the layers `layer_indices`, by default all, to `spec`, whatever a cost model would choose.

    A matrix whose inputs do not fill whole blocks stays unquantized.
    """
    layers = student.model.layers
    layers = layers if layer_indices is None else [layers[index] for index in layer_indices]
    formats = {
        matrix_id: spec
        for layer in layers
        for matrix_id, (input_size, _) in list_matrix_shapes(layer).items()
        if input_size % (spec.block_size or 1) == 0
    }
    return quantize_to_formats(student, inputs, formats)


def quantize_to_formats(student, inputs, formats):
    tables = create_table_quantizer(student, inputs)
    return quantize_student(student.replace_formats(formats), [student.build_batch(inputs)], tables)


def run_in_each_runtime(file, inputs):
    """Return the first output in onnxruntime without and with its optimizations, and in OpenVINO."""
    import openvino

    outputs = []
    levels = onnxruntime.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.intra_op_num_threads = 1
        outputs.append(onnxruntime.InferenceSession(file, options).run(None, inputs)[0])
    core = openvino.Core()
    compiled_model = core.compile_model(core.read_model(file), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [*outputs, compiled_model(inputs)[0]]


def _create_probe(tolerance):
    def project_outputs(outputs, generator):
        return sum((output * sample_noise(output, generator)).sum() for output in outputs) / tolerance

    def sample_noise(like, generator):
        return torch.randn(like.shape, generator=generator).to(like)

    return project_outputs
