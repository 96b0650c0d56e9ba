"""Compression jobs that train on a CUDA device."""

import numpy as np
import onnxruntime
import pytest
import torch

import swishpress
from bench.harness import ReferenceEvaluator
from swishpress.targets.sessions import CUDA_PROVIDER
from swishpress.training.compiled_step import compile_step
from tests.helpers.configs import replace_config
from tests.helpers.transformer_models import compute_mean_divergence, export_transformer, generate_transformer_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_cuda_provider = pytest.mark.skipif(
    CUDA_PROVIDER not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)


@pytest.fixture
def graph_replays(monkeypatch):
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    return replays


@pytest.mark.parametrize("goal", ["rank", "smallest", "fastest"])
@pytest.mark.parametrize("workload_name", ["regressor", "classifier"])
def test_compress_on_cuda_meets_tolerance(request, workload_name, goal):
    example = request.getfixturevalue(workload_name)
    result = swishpress.compress(
        example.model, example.dataset, goal=goal, device="cuda", step_budget=3000, batch_size=256
    )
    assert result.report.hardware["training_device"] == torch.cuda.get_device_name()
    evaluator = ReferenceEvaluator(example.model.read_bytes(), example.test_x, example.test_y)
    assert evaluator.is_within_tolerance(result.model, 0.02)


def test_training_step_of_small_model_is_captured_as_cuda_graph(regressor, graph_replays, caplog):
    swishpress.compress(regressor.model, regressor.dataset, goal="smallest", device="cuda", step_budget=300)
    assert graph_replays
    assert "could not be captured" not in caplog.text


@pytest.mark.parametrize("max_stored_activation_count", [0, 2**29], ids=["recomputed", "stored"])
def test_training_step_of_large_model_is_captured_in_bfloat16(
    tmp_path, monkeypatch, graph_replays, caplog, max_stored_activation_count
):
    replace_config(
        monkeypatch, "planning", max_small_weight_count=0, max_stored_activation_count=max_stored_activation_count
    )
    replace_config(monkeypatch, "training.optimizers.preconditioner", min_adapter_weights=512)
    path = export_transformer("llama", tmp_path / "model.onnx")
    rows = generate_transformer_rows("llama", 400)
    result = swishpress.compress(path, rows, tolerance=0.05, device="cuda", step_budget=200)
    assert graph_replays
    assert "could not be captured" not in caplog.text
    assert compute_mean_divergence(path.read_bytes(), result.model, generate_transformer_rows("llama", 100, 1)) < 0.1


def test_compile_step_that_synchronizes_runs_eagerly(graph_replays, caplog):
    def add_sum(state, inputs):
        return [state[0] + inputs[0].sum().item()]

    inputs = [torch.ones(3, device="cuda")]
    state, run_step = compile_step(add_sum, [torch.zeros(1, device="cuda")], inputs, step_count=100)
    run_step(inputs)
    assert state[0].item() == 3
    assert not graph_replays
    assert "synchronizes with the host" in caplog.text


@needs_cuda_provider
def test_compress_for_cuda_is_within_tolerance_on_cuda_provider(regressor):
    result = swishpress.compress(
        regressor.model, regressor.dataset, serving_device="cuda", tolerance=0.05, step_budget=500
    )
    assert result.report.hardware["serving_device"] == torch.cuda.get_device_name()
    errors = []
    for model in (regressor.model.read_bytes(), result.model):
        session = onnxruntime.InferenceSession(model, providers=[CUDA_PROVIDER])
        assert CUDA_PROVIDER in session.get_providers()
        (outputs,) = session.run(None, {session.get_inputs()[0].name: regressor.test_x})
        errors.append(np.sqrt(np.mean((outputs.ravel() - regressor.test_y.ravel()) ** 2)))
    assert errors[1] < 1.1 * errors[0]


def test_sandboxed_job_with_cuda_device_trains_on_gpu(service, regressor):
    job = service.run_job(model=regressor.model, dataset=regressor.dataset, device="cuda")
    assert job["report"]["hardware"]["training_device"] == torch.cuda.get_device_name()
