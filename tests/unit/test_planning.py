from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

from swishpress.planning import CONFIG, ExecutionPlan, StudentProfile, TrainingBudget, TrainingMode, plan_execution

CPU = torch.device("cpu")
THREAD_COUNT = 4


@pytest.fixture(autouse=True)
def fixed_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: THREAD_COUNT)


def create_model(width, depth=4, *, has_attention=False, dtype=ir.DataType.FLOAT):
    """Return the attributes of a `ModelGraph` that planning reads, for a chain of square layers."""
    layers = [SimpleNamespace(shape=(width, width), weight_count=width**2, uses=[None], stored_dtype=dtype)] * depth
    attention_nodes = ["attention"] if has_attention else []
    return SimpleNamespace(
        layers=layers, all_layers=layers, multiplications=depth * width**2, attention_nodes=attention_nodes
    )


SMALL_MLP = create_model(64)
LARGE_MLP = create_model(2048)
SMALL_TRANSFORMER = create_model(64, has_attention=True)
LARGE_TRANSFORMER = create_model(2048, has_attention=True)


@pytest.mark.parametrize("model", [SMALL_MLP, SMALL_TRANSFORMER, create_model(2048, depth=2)])
def test_plan_for_small_model_has_no_limits(model):
    assert plan_execution(model, CPU, time_budget=60, vectors_per_row=1) == ExecutionPlan(CPU, THREAD_COUNT)


def test_plan_for_large_mlp_limits_memory_and_work():
    plan = plan_execution(LARGE_MLP, CPU, time_budget=60, vectors_per_row=1)
    assert plan.is_memory_bound
    assert not plan.has_few_training_steps
    assert plan.max_concurrency == THREAD_COUNT
    assert plan.max_macs == 60 * THREAD_COUNT * CONFIG.macs_per_second


def test_plan_for_large_transformer_runs_one_trial_at_a_time():
    plan = plan_execution(LARGE_TRANSFORMER, CPU, time_budget=60, vectors_per_row=128)
    assert plan.has_few_training_steps
    assert plan.max_concurrency == 1


def test_plan_for_gpu_runs_one_trial_at_a_time_with_larger_budget():
    gpu = torch.device("cuda")
    assert plan_execution(SMALL_MLP, gpu, time_budget=60, vectors_per_row=1).max_concurrency == 1
    plan = plan_execution(LARGE_MLP, gpu, time_budget=60, vectors_per_row=1)
    assert plan.max_concurrency == 1
    assert plan.max_macs == 60 * CONFIG.cores_per_gpu * CONFIG.macs_per_second


@pytest.mark.parametrize(
    ("time_budget", "vectors_per_row", "prunes_once", "expected_count"),
    [
        pytest.param(1, 128, False, 1024, id="minimum"),
        pytest.param(30, 128, False, 1430, id="limited by time"),
        pytest.param(30, 128, True, 5722, id="single pruning step"),
        pytest.param(10_000, 128, False, 9216, id="limited by memory"),
        pytest.param(10_000, 1, False, 4096, id="not a sequence"),
    ],
)
def test_calibration_size_of_large_model_follows_budget(time_budget, vectors_per_row, prunes_once, expected_count):
    plan = plan_execution(LARGE_TRANSFORMER, CPU, time_budget, vectors_per_row, prunes_once=prunes_once)
    assert plan.calibration_vector_count == expected_count


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [
        (LARGE_MLP, LARGE_MLP, StudentProfile(is_expensive=True, uses_adapters=True)),
        (LARGE_MLP, SMALL_MLP, StudentProfile()),
        (SMALL_TRANSFORMER, SMALL_TRANSFORMER, StudentProfile(False, True, CONFIG.attention_learning_rate_scale)),
        (LARGE_TRANSFORMER, SMALL_TRANSFORMER, StudentProfile(True, True, CONFIG.attention_learning_rate_scale)),
    ],
)
def test_student_profile_depends_on_size_and_attention(teacher, student, expected):
    assert plan_execution(teacher, CPU, time_budget=60, vectors_per_row=1).get_student_profile(student) == expected


def test_limit_step_count_stays_within_budget_fraction():
    unlimited = TrainingBudget(vectors_per_step=512)
    budget = TrainingBudget(vectors_per_step=512, max_macs=unlimited.estimate_macs(10**6, step_count=1000))
    assert unlimited.limit_step_count(10**9, 10**6) == 10**9
    assert budget.limit_step_count(10**9, 10**6, budget_fraction=0.5) == 500
    assert budget.limit_step_count(100, 10**6, budget_fraction=0.5) == 100
    assert budget.limit_step_count(100, 10**12) == CONFIG.min_step_count


@pytest.mark.parametrize(
    ("model", "device", "vectors_per_step", "expected"),
    [
        (LARGE_TRANSFORMER, "cpu", 2**16, TrainingMode()),
        (SMALL_TRANSFORMER, "cuda", 512, TrainingMode()),
        (LARGE_MLP, "cuda", 512, TrainingMode(uses_tf32=True)),
        (LARGE_TRANSFORMER, "cuda", 512, TrainingMode(uses_tf32=True, uses_bfloat16=True)),
        (LARGE_TRANSFORMER, "cuda", 2**16, TrainingMode(True, True, recomputes_activations=True)),
    ],
)
def test_training_mode_is_reduced_only_for_large_model_on_gpu(model, device, vectors_per_step, expected):
    assert ExecutionPlan(torch.device(device)).get_training_mode(model, vectors_per_step) == expected


def test_plan_for_half_precision_model_calibrates_on_fewer_vectors():
    float32_plan, float16_plan = (
        plan_execution(create_model(4096, 512, dtype=dtype), CPU, time_budget=10**9, vectors_per_row=128)
        for dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    )
    assert float16_plan.calibration_vector_count < 0.6 * float32_plan.calibration_vector_count
