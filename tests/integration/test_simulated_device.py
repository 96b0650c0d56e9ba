"""Whole jobs on a simulated second device, which rejects what CUDA rejects. `tests/gpu` has those for a real one."""

import zipfile

import numpy as np
import pytest
import torch
import transformers

import swishpress
from bench.workloads import write_onnx_graph
from swishpress.api.report import Hyperparameters
from swishpress.evaluation.evaluator import Evaluator
from swishpress.execution.prediction import create_torch_predictor
from swishpress.execution.runner import OnnxRunner
from swishpress.execution.student import Student
from swishpress.graph.loading import load_model
from swishpress.methods.compressor import Pruner
from swishpress.methods.method import LayerRank
from swishpress.search.checkpoint import SearchState
from swishpress.search.constraints import ServingWorkload
from swishpress.search.goal import FastestGoal
from swishpress.targets.cost_model import CostModel
from swishpress.training import trainer
from tests.helpers.configs import replace_config
from tests.helpers.simulated_device import SIMULATED_DEVICE, count_device_memory, record_operators, simulate_device
from tests.helpers.students import calibrate_student
from tests.helpers.training import create_objective
from tests.helpers.transformer_models import (
    SEQUENCE_LENGTH,
    VOCABULARY_SIZE,
    compute_mean_divergence,
    create_transformer,
    export_transformer,
    generate_transformer_rows,
    load_problem_and_objective,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def step_logs(monkeypatch):
    """Enter the simulation, and return a list that gets the `OperatorLog` of each training step."""
    logs = []
    compile_step = trainer.compile_step

    def compile_recorded_step(step, *arguments):
        def run_recorded_step(state, inputs):
            with record_operators() as log:
                logs.append(log)
                return step(state, inputs)

        return compile_step(run_recorded_step, *arguments)

    monkeypatch.setattr(trainer, "compile_step", compile_recorded_step)
    monkeypatch.setattr("swishpress.training.compiled_step._capture_cuda_graph", lambda *_: None)
    # Latencies are replaced with file sizes, since nothing makes a tiny model measurably faster.
    monkeypatch.setattr(ServingWorkload, "measure_seconds", lambda _, files: [len(file) for file in files])
    monkeypatch.setattr(FastestGoal, "require_gain", lambda *_: None)
    replace_config(monkeypatch, "planning", gpu_stack_size=4, max_stored_activation_count=0)
    replace_config(monkeypatch, "methods.pruning.obs", min_gpu_element_count=2**11)
    with simulate_device(monkeypatch):
        yield logs


@pytest.fixture(scope="module")
def llama_path(tmp_path_factory):
    """One block is enough, and every operator on the simulated device runs in Python."""
    module = create_transformer("llama")
    del module.model.layers[1]
    return export_transformer("llama", tmp_path_factory.mktemp("llama") / "model.onnx", module=module)


@pytest.fixture(scope="module")
def float16_llama(tmp_path_factory):
    """The path and the weight count of a model that is deep enough for its weights to outweigh one layer's matrices."""
    config = create_transformer("llama").config.to_dict()
    config |= {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "head_dim": 64}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | {"initializer_range": 0.02}))
    path = export_transformer("llama", tmp_path_factory.mktemp("float16") / "model.onnx", module=module.eval().half())
    return path, module.num_parameters()


def assert_steps_never_synchronize(step_logs):
    assert step_logs
    assert all(log.operator_count for log in step_logs)
    assert {operator for log in step_logs for operator in log.synchronizations} == set()


@pytest.mark.parametrize(
    ("workload_name", "options"),
    [
        ("regressor", {"goal": "rank"}),
        ("classifier", {"goal": "smallest"}),
        ("regressor", {"goal": "fastest", "batch_size": 256}),
        ("classifier", {"goal": "closest", "max_multiplications": 2000, "tolerance": None}),
    ],
    ids=lambda value: value["goal"] if isinstance(value, dict) else value,
)
def test_compress_mlp_on_second_device_never_synchronizes_in_step(
    regressor, classifier, step_logs, workload_name, options, monkeypatch
):
    # Two trials, since the first may be trained by Levenberg-Marquardt, which has no compiled step.
    replace_config(monkeypatch, "search.policies.local_search", initial_step_count=6, step_count_increment=0)
    workload = {"regressor": regressor, "classifier": classifier}[workload_name]
    result = swishpress.compress(workload.model, workload.dataset, step_budget=12, **{"tolerance": 0.5} | options)
    assert result.report.compressed.bytes < result.report.original.bytes
    assert_steps_never_synchronize(step_logs)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    "options",
    [
        {"goal": "rank"},
        {"goal": "smallest"},
        {"goal": "fastest", "batch_size": 64},
        {"goal": "closest", "max_multiplications": 11_000, "max_bytes": 45_000, "max_opset": 21},
    ],
    ids=lambda options: options["goal"],
)
def test_compress_large_transformer_on_second_device_never_synchronizes_in_step(llama_path, step_logs, options):
    result = swishpress.compress(
        llama_path, generate_transformer_rows("llama", 200), tolerance=0.3, step_budget=2, **options
    )
    assert (
        compute_mean_divergence(llama_path.read_bytes(), result.model, generate_transformer_rows("llama", 50, 1)) < 0.3
    )
    assert_steps_never_synchronize(step_logs)


@pytest.mark.usefixtures("as_if_large", "step_logs")
def test_compress_large_model_on_second_device_runs_only_test_rows_in_onnxruntime(llama_path, monkeypatch):
    """The parity check and the inference of the tasks precede the evaluator."""
    events = []

    def record_calls(owner, name, describe_call):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(describe_call(*args)) or method(*args))

    record_calls(Evaluator, "__init__", lambda *_: "start")
    record_calls(Evaluator, "evaluate_on_validation", lambda *_: "validation")
    record_calls(Evaluator, "evaluate_on_test", lambda *_: "test")
    record_calls(OnnxRunner, "__call__", lambda runner, *_: runner)
    rows = generate_transformer_rows("llama", 200)
    result = swishpress.compress(llama_path, rows, goal="closest", max_bytes=65_000, tolerance=0.3, step_budget=0)

    assert result.report.delivered.precision == "int8_storage"
    original_runner = events[0]
    *search_events, last_event = events[events.index("start") + 1 : events.index("test")]
    assert (set(search_events), last_event) == ({"validation"}, original_runner)
    candidate_runner = events[events.index("test") + 1]
    assert isinstance(candidate_runner, OnnxRunner)
    assert candidate_runner is not original_runner


@pytest.mark.usefixtures("as_if_large")
def test_compress_float16_transformer_takes_under_ten_device_bytes_for_each_weight(
    float16_llama, monkeypatch, step_logs
):
    """That is 80 GB for 8 billion weights. The fixed allowances are scaled down, and those for each weight are kept."""
    replace_config(monkeypatch, "graph.half_precision", min_element_count=2**12)
    replace_config(monkeypatch, "planning", calibration_vector_count=100, min_calibration_vector_count=100)
    replace_config(monkeypatch, "planning", gpu_max_calibration_value_count=0, min_split_macs=0, macs_per_second=2e4)
    replace_config(monkeypatch, "methods.calibration", min_gradient_rows=16)
    replace_config(monkeypatch, "training.teacher", max_batch_value_count=0)
    replace_config(monkeypatch, "training.objective", max_cache_bytes=0)
    replace_config(monkeypatch, "training.lora", min_rank=2, max_rank=2)
    replace_config(monkeypatch, "evaluation.base_evaluator", max_macs=0, min_rows_max_macs=0)
    path, weight_count = float16_llama
    # With padding, a batch would have too few tokens to train on.
    rows = generate_transformer_rows("llama", 200)
    rows["attention_mask"][:] = 1

    with count_device_memory() as memory:
        result = swishpress.compress(path, rows, goal="smallest", tolerance=0.1, time_budget=3000, step_budget=2)

    bytes_per_weight = memory.peak_bytes / weight_count
    print(f"{bytes_per_weight:.1f} bytes for each of {weight_count:,} weights")
    assert 2 < bytes_per_weight < 10
    assert result.report.compressed.bytes < result.report.original.bytes
    assert_steps_never_synchronize(step_logs)


@pytest.mark.parametrize(("device", "expected_count"), [("cpu", 0), (SIMULATED_DEVICE, 1)])
def test_pruner_with_layer_wider_than_4096_chooses_rank_only_on_second_device(
    tmp_path, monkeypatch, step_logs, device, expected_count
):
    rng = np.random.default_rng(0)
    weights = {"a": rng.normal(size=(8, 4100)).astype("f")}
    path = write_onnx_graph(
        tmp_path / "wide.onnx", "(float[n,8] x) => (float[n,4100] y)", ["y = MatMul(x, a)"], weights
    )
    replace_config(monkeypatch, "methods.calibration", sketch_width=16, gpu_sketch_width=16)
    student = Student.from_model(load_model(path.read_bytes()), torch.device(device))
    pruner = Pruner(calibrate_student(student, {"x": rng.normal(size=(64, 8)).astype("f")}), CostModel())
    assert len([unit for unit in pruner.error_curves if isinstance(unit, LayerRank)]) == expected_count


def test_train_students_operator_count_is_independent_of_student_count(regressor, step_logs):
    objective = create_objective(regressor.model, regressor.test_x, device=SIMULATED_DEVICE)
    data = objective.create_training_set(range(1))
    hyperparameters = Hyperparameters(rate=0.1, decay=0.01, jitter=0.1, trust=0)
    for student_count in (2, 9):
        students = [objective.teacher.network] * student_count
        trainer.train_students(students, data, hyperparameters, 1, np.random.default_rng(0))
    assert_steps_never_synchronize(step_logs)
    assert step_logs[0].operator_count == step_logs[1].operator_count


def test_torch_predictor_copies_only_reduced_scores_to_host(llama_path, step_logs):
    rows = generate_transformer_rows("llama", 100)
    problem, objective = load_problem_and_objective(llama_path, rows, SIMULATED_DEVICE)
    network = objective.teacher.network
    expected = problem.runner(problem.dataset.inputs)
    with record_operators() as log:
        actual = create_torch_predictor(network)(problem.dataset.inputs, expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-3)
    assert log.bytes_to_host == sum(values.nbytes for values in actual.values())
    assert log.bytes_to_host < 100 * SEQUENCE_LENGTH * VOCABULARY_SIZE * 4 / 2


def test_compress_resumed_on_cpu_keeps_split_of_second_device(regressor, step_logs, monkeypatch, tmp_path):
    def run_job():
        checkpoint = tmp_path / "checkpoint"
        swishpress.compress(regressor.model, regressor.dataset, tolerance=0.5, step_budget=0, checkpoint=checkpoint)
        with zipfile.ZipFile(checkpoint) as archive:
            return SearchState.model_validate_json(archive.read("state.json"))

    replace_config(monkeypatch, "planning", min_split_macs=0, macs_per_second=25_000, gpu_split_factor=8)
    device_state = run_job()
    monkeypatch.setattr("swishpress.pipeline.select_device", lambda _: torch.device("cpu"))
    resumed_state = run_job()
    (tmp_path / "checkpoint").unlink()
    assert resumed_state.fingerprint == device_state.fingerprint != run_job().fingerprint


def test_simulated_device_detects_mixed_devices_and_synchronization(step_logs):
    values = torch.ones(3).to(SIMULATED_DEVICE)
    with pytest.raises(AssertionError, match="different devices"):
        values + torch.ones(3)
    for synchronize in (values.sum().item, values.cpu, lambda: values[values > 0], lambda: torch.ones(3).to(values)):
        with record_operators() as log:
            synchronize()
        assert len(log.synchronizations) == 1
