"""Run jobs on the example workloads, and measure their results independently of Swishpress."""

import onnx
import onnxruntime

import swishpress
from bench.harness import ReferenceEvaluator, compute_output_distance, predict_outputs


def run_search_job(model, dataset, **options):
    """Compress with a step budget, so that the result does not depend on the clock. The default goal is `smallest`."""
    return swishpress.compress(model, dataset, **{"goal": "smallest", "step_budget": 2000} | options)


def create_reference_evaluator(example):
    """Return an evaluator on the rows of `example` that are not in its dataset."""
    return ReferenceEvaluator(example.model.read_bytes(), example.test_x, example.test_y)


def compute_unseen_loss(example, result):
    return create_reference_evaluator(example).compute_quality_loss(result.model)


def compute_distance_from_original(model_bytes, original_path, x):
    return compute_output_distance(predict_outputs(model_bytes, x), predict_outputs(original_path.read_bytes(), x))


def list_initializer_types(model_bytes):
    return {tensor.data_type for tensor in onnx.load_model_from_string(model_bytes).graph.initializer}


def count_integer_products(model_bytes, directory):
    """Return the number of matrix products that onnxruntime computes in integers, after it optimizes the graph."""
    return list_optimized_operators(model_bytes, directory).count("MatMulIntegerToFloat")


def list_optimized_operators(model_bytes, directory):
    """Write onnxruntime's optimized graph to `optimized.onnx` in `directory`, and return the type of each node."""
    path = directory / "optimized.onnx"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model_bytes, options)
    return [node.op_type for node in onnx.load(path).graph.node]
