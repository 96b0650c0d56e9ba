"""`serving_device=cuda`, with onnxruntime's CPU provider in place of its CUDA provider."""

import numpy as np
import onnx
import onnxruntime
import pytest

import swishpress
from bench.harness import ReferenceEvaluator
from bench.workloads import write_onnx_graph
from swishpress.execution import runner
from swishpress.search.constraints import ServingWorkload
from swishpress.search.goal import FastestGoal
from swishpress.targets.cuda import CudaTarget
from swishpress.targets.sessions import CPU_PROVIDER, CUDA_PROVIDER, open_session
from tests.helpers.configs import replace_config

# The options distinguish it from the provider that runs the original.
SUBSTITUTE_PROVIDER = (CPU_PROVIDER, {})
without_cuda_provider = pytest.mark.skipif(
    CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is installed"
)


@pytest.fixture
def served_files(monkeypatch):
    """Return a list that gets each file that is evaluated on the target's provider."""
    files = []

    def open_recorded_session(file, threads, provider, **options):
        if provider == SUBSTITUTE_PROVIDER:
            files.append(bytes(file))
        return open_session(file, threads, provider, **options)

    monkeypatch.setattr(CudaTarget, "provider", SUBSTITUTE_PROVIDER)
    monkeypatch.setattr(runner, "open_session", open_recorded_session)
    return files


def test_fastest_for_cuda_delivers_float16_products_evaluated_on_target(regressor, served_files, monkeypatch):
    """Latencies are replaced with file sizes, and launches are free, since float16 does not speed up a tiny model."""
    monkeypatch.setattr(ServingWorkload, "measure_seconds", lambda _, files: [len(file) for file in files])
    monkeypatch.setattr(FastestGoal, "require_gain", lambda *_: None)
    replace_config(monkeypatch, "targets.cuda", launch_cost=1)
    options = {"goal": "fastest", "serving_device": "cuda", "tolerance": 0.05, "step_budget": 0}
    result = swishpress.compress(regressor.model, regressor.dataset, **options)

    assert result.report.delivered.precision == "float16"
    assert "dense layers in float16" in result.report.summary
    assert "serving_device" in result.report.hardware
    assert result.model in served_files
    graph = onnx.load_model_from_string(result.model).graph
    half_names = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}
    assert half_names
    assert half_names <= {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    evaluator = ReferenceEvaluator(regressor.model.read_bytes(), regressor.test_x, regressor.test_y)
    assert evaluator.is_within_tolerance(result.model, 0.1)


def compress_to_third_of_float32_size(tmp_path, dtype):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 128**-0.5, (128, 128)).astype(dtype) for name in "ab"}
    type_name = "float" if dtype == np.float32 else "float16"
    signature = f"({type_name}[n,128] x) => ({type_name}[n,128] y)"
    nodes = ["z = MatMul(x, a)", "h = Tanh(z)", "y = MatMul(h, b)"]
    path = write_onnx_graph(tmp_path / "model.onnx", signature, nodes, weights)
    rows = {"x": rng.normal(size=(1000, 128)).astype(dtype)}
    max_bytes = 4 * sum(matrix.size for matrix in weights.values()) // 3
    return swishpress.compress(path, rows, goal="closest", max_bytes=max_bytes, serving_device="cuda", step_budget=0)


def test_max_bytes_for_cuda_delivers_symmetric_int8_in_form_that_tensorrt_requires(tmp_path, served_files):
    result = compress_to_third_of_float32_size(tmp_path, np.float32)

    assert result.report.delivered.precision == "int8"
    assert result.model in served_files
    graph = onnx.load_model_from_string(result.model).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    casts = [node for node in graph.node if node.op_type == "Cast" and node.input[0] in constants]
    assert all(constants[node.input[0]].dtype != np.int8 for node in casts)
    constants |= {node.output[0]: constants[node.input[0]] for node in casts}
    assert any(node.op_type == "QuantizeLinear" for node in graph.node)
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (scale > 0).all()
            assert (zero_point.dtype, zero_point.shape) == (np.int8, scale.shape)
            assert not zero_point.any()


@pytest.mark.usefixtures("served_files")
def test_max_bytes_for_cuda_with_float16_layers_delivers_int8_storage(tmp_path):
    assert compress_to_third_of_float32_size(tmp_path, np.float16).report.delivered.precision == "int8_storage"


def test_verify_for_cuda_evaluates_candidate_on_target(regressor, served_files):
    report = swishpress.verify(regressor.model, regressor.model, regressor.dataset, serving_device="cuda")
    assert served_files
    assert "serving_device" in report.hardware


@without_cuda_provider
def test_compress_and_verify_without_cuda_provider_are_device_unavailable(regressor):
    for function, models in ((swishpress.compress, [regressor.model]), (swishpress.verify, [regressor.model] * 2)):
        with pytest.raises(swishpress.SwishpressError, match="Install onnxruntime-gpu") as raised:
            function(*models, regressor.dataset, serving_device="cuda")
        assert raised.value.code == "device_unavailable"


@without_cuda_provider
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_open_session_that_falls_back_to_cpu_is_device_unavailable(regressor, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    with pytest.raises(swishpress.SwishpressError, match=f"has not loaded {CUDA_PROVIDER}"):
        open_session(regressor.model.read_bytes(), 1, CUDA_PROVIDER)
