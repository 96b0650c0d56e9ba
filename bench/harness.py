"""Reference measurements of ONNX files, independent of Swishpress's own evaluation code."""

import math
import re
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from scipy.special import entr, softmax
from sklearn import metrics

from swishpress.graph.signature import Array
from swishpress.targets.sessions import open_session

onnxruntime.set_default_logger_severity(3)

# Rows in each call to a model whose batch size is dynamic.
_DEFAULT_BATCH_SIZE = 4096
# The latency benchmark alternates between the models for this many rounds.
_LATENCY_ROUND_COUNT = 15
# Duration of each model's calls in one round.
_SECONDS_PER_ROUND = 0.002


def predict_outputs(model: bytes, x: Array) -> Array:
    """Return the first output of a model with one input. `x` is padded to a multiple of the model's batch size."""
    session = open_session(model, threads=0)
    (model_input,) = session.get_inputs()
    batch_size = model_input.shape[0] if isinstance(model_input.shape[0], int) else _DEFAULT_BATCH_SIZE
    batch_count = math.ceil(len(x) / batch_size)
    batches = np.resize(x, (batch_count, batch_size, *x.shape[1:]))
    outputs = [session.run(None, {model_input.name: batch})[0] for batch in batches]
    return np.concatenate(outputs, dtype=np.float64)[: len(x)]


def list_weight_shapes(model: bytes) -> list[tuple[int, ...]]:
    """Return the weight shape of each matrix multiplication, in graph order."""
    graph = onnx.load_model_from_string(model).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    # In NNCF's files, weights pass through QuantizeLinear and DequantizeLinear nodes.
    for node in graph.node:
        if "quantizelinear" in node.op_type.lower() and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
    return [shapes[node.input[1]] for node in graph.node if "Gemm" in node.op_type or "MatMul" in node.op_type]


def count_multiplications(model: bytes) -> int:
    return sum(row_count * column_count for row_count, column_count in list_weight_shapes(model))


def compute_rms(errors: Array) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def compute_output_distance(outputs: Array, original_outputs: Array) -> float:
    """Return the RMS difference, with each column divided by its standard deviation in `original_outputs`."""
    return compute_rms((outputs - original_outputs) / original_outputs.std(0))


class ReferenceEvaluator:
    """Computes with scikit-learn the metrics that Swishpress bounds. `y` is None if the rows have no labels."""

    def __init__(self, original: bytes, x: Array, y: Array | None) -> None:
        self._x = x
        self._y = y
        self._original_outputs = predict_outputs(original, x)
        self._original_scores = self._compute_scores(self._original_outputs)

    def _compute_scores(self, outputs: Array) -> Array:
        """Return the metrics, scaled so that each reaches its limit when it decreases by the tolerance."""
        if self._y is None:
            return self._compute_distance_scores(outputs)
        if self._y.dtype.kind == "f":
            labels = self._y.reshape(len(outputs), -1).T
            errors = zip(outputs.T - labels, self._original_outputs.T - labels, strict=True)
            return np.array([-compute_rms(actual) / compute_rms(original) for actual, original in errors])
        return _compute_classification_scores(outputs, self._y)

    def _compute_distance_scores(self, outputs: Array) -> Array:
        """Positive outputs that span more than three decades are also compared on a log scale."""
        distances = [compute_output_distance(outputs, self._original_outputs)]
        if self._original_outputs.min() > 0 and np.ptp(np.log10(self._original_outputs)) > 3:
            distances.append(compute_output_distance(np.log(outputs.clip(1e-30)), np.log(self._original_outputs)))
        return -np.array(distances)

    def compute_quality_loss(self, model: bytes) -> float:
        """Return the smallest tolerance that `model` meets. It is negative if `model` is better than the original."""
        scores = self._compute_scores(np.nan_to_num(predict_outputs(model, self._x)))
        return float((self._original_scores - scores).max())

    def is_within_tolerance(self, model: bytes, tolerance: float = 0.01) -> bool:
        return self.compute_quality_loss(model) <= tolerance + 1e-12


def _compute_classification_scores(logits: Array, y: Array) -> Array:
    probabilities = softmax(logits, axis=1)
    predictions = logits.argmax(1)
    is_binary = logits.shape[1] == 2
    accuracy = metrics.accuracy_score(y, predictions)
    balanced_accuracy = metrics.balanced_accuracy_score(y, predictions)
    auc = metrics.roc_auc_score(y, probabilities[:, 1] if is_binary else probabilities, multi_class="ovr")
    log_loss = -np.log(probabilities[np.arange(len(y)), y].clip(np.finfo(np.float32).eps)).mean()
    label_entropy = entr(np.bincount(y) / len(y)).sum()
    return np.array([accuracy, auc, balanced_accuracy / 2, -log_loss / (2 * label_entropy)])


def measure_latency_microseconds(models: list[bytes], x: Array) -> list[float]:
    """Return each model's median latency for the batch `x` on one thread. The models' calls are interleaved."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(model, options) for model in models]
    durations_by_model: list[list[float]] = [[] for _ in models]
    for _ in range(_LATENCY_ROUND_COUNT):
        for session, durations in zip(sessions, durations_by_model, strict=True):
            inputs = {session.get_inputs()[0].name: x}
            session.run(None, inputs)  # Warm-up.
            deadline = time.perf_counter() + _SECONDS_PER_ROUND
            while (start_time := time.perf_counter()) < deadline:
                session.run(None, inputs)
                durations.append(time.perf_counter() - start_time)
    return [1e6 * float(np.median(durations)) for durations in durations_by_model]


def create_empty_model() -> bytes:
    """Return a model that only outputs its input's shape, to measure onnxruntime's overhead for each call."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n,m] x) => (int64[2] y) { y = Shape(x) }'
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def read_memory_bytes(field: str, pid: int | str = "self") -> int:
    """Read `field` from a process's status on Linux: VmRSS for resident memory, or VmHWM for its peak."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def compute_geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))
