import pytest

from swishpress.execution.quantization import MatrixId
from swishpress.search.policies.quantization import QuantizeForLatency, QuantizeForSize, QuantizeOriginal
from swishpress.targets.quantization_spec import (
    FLOAT16,
    INT4_BLOCKWISE,
    INT8_BLOCKWISE,
    INT8_DYNAMIC,
    INT8_WEIGHT_ONLY,
    UNQUANTIZED,
)
from tests.helpers.fake_search import (
    TEACHER_COST,
    FakeExecutor,
    FakeStudent,
    create_candidate,
    create_expired_deadline,
    run_policy,
)

MATRIX_IDS = [MatrixId(f"layer{layer_index}") for layer_index in range(4)]


def create_candidates(bound_ratios_by_cost):
    return [create_candidate(FakeStudent(cost), bound_ratio) for cost, bound_ratio in bound_ratios_by_cost.items()]


def list_quantized_candidates(policy):
    return [(candidate.cost, candidate.quantization) for candidate in policy.candidates if candidate.trial_index >= 0]


def test_quantize_for_latency_keeps_only_matrices_that_pass_and_are_faster():
    first, inaccurate, slow, last = MATRIX_IDS
    executor = FakeExecutor(lambda student: 2 if inaccurate in student.formats else 0.5)

    def measure_seconds(_files):
        return [1, 0.99 if slow in executor.trials[-1].transform.formats else 0.5]

    policy = QuantizeForLatency(
        create_candidates({1000: 0.5}), lambda _: dict.fromkeys(MATRIX_IDS, (INT8_DYNAMIC,)), measure_seconds
    )
    run_policy(policy, executor)
    assert [set(candidate.student.formats) for candidate in policy.candidates] == [set(), {first}, {first, last}]


@pytest.mark.parametrize(("is_expired", "expected_costs"), [(False, [1000, 2000]), (True, [1000])])
def test_quantize_for_latency_skips_failed_and_much_slower_candidates(is_expired, expected_costs):
    candidates = create_candidates({4000: 0.1, 2000: 0.3, 1000: 0.5, 500: 2})
    policy = QuantizeForLatency(candidates, lambda _: {MATRIX_IDS[0]: [INT8_DYNAMIC]}, lambda _: [1, 0.5])
    run_policy(policy, FakeExecutor(lambda _: 0.5), deadline=create_expired_deadline() if is_expired else None)
    assert list_quantized_candidates(policy) == [(cost, INT8_DYNAMIC) for cost in expected_costs]


def test_quantize_for_latency_falls_back_to_more_accurate_format():
    choices = {MATRIX_IDS[0]: [INT4_BLOCKWISE, INT8_DYNAMIC, INT8_BLOCKWISE]}
    policy = QuantizeForLatency(create_candidates({1000: 0.5}), lambda _: choices, lambda _: [1, 0.5])
    trials = run_policy(policy, FakeExecutor(lambda student: 2 if student.quantization == INT4_BLOCKWISE else 0.5))
    assert len(trials) == 2
    assert list_quantized_candidates(policy) == [(1000, INT8_DYNAMIC)]


@pytest.mark.parametrize(("is_expired", "expected_count"), [(False, 2), (True, 1)])
def test_quantize_original_stops_at_first_format_that_passes(is_expired, expected_count):
    specs = [INT4_BLOCKWISE, INT8_DYNAMIC, INT8_BLOCKWISE, UNQUANTIZED]
    policy = QuantizeOriginal([], specs)
    executor = FakeExecutor(lambda student: 2 if student.quantization == INT4_BLOCKWISE else 0.5)
    run_policy(policy, executor, deadline=create_expired_deadline() if is_expired else None)
    assert list_quantized_candidates(policy) == [(TEACHER_COST, spec) for spec in specs[:expected_count]]


def create_size_executor(bound_ratio):
    return FakeExecutor(lambda _: bound_ratio, is_within_budgets=lambda student: student.byte_count <= 4000)


def test_quantize_for_size_quantizes_each_candidate_that_could_fit():
    # In float32, the files have 36,000, 12,000, 6,000 and 4,000 bytes.
    candidates = create_candidates({9000: 0.1, 3000: 0.2, 1500: 0.3, 1000: 0.5})
    policy = QuantizeForSize(candidates, INT8_WEIGHT_ONLY, max_bytes=4000)
    run_policy(policy, create_size_executor(0.5))
    assert policy.candidates[:4] == candidates
    assert list_quantized_candidates(policy) == [(1500, FLOAT16), (3000, INT8_WEIGHT_ONLY)]


def test_quantize_for_size_without_time_quantizes_only_smallest_passing_candidate():
    policy = QuantizeForSize(create_candidates({2000: 0.3, 1500: 0.5, 1200: 2}), INT8_WEIGHT_ONLY, max_bytes=4000)
    run_policy(policy, create_size_executor(0.5), deadline=create_expired_deadline())
    assert list_quantized_candidates(policy) == [(1500, FLOAT16)]


def test_quantize_for_size_without_passing_candidate_uses_lowest_bound_ratio():
    policy = QuantizeForSize(create_candidates({2000: 2, 1500: 3}), INT8_WEIGHT_ONLY, max_bytes=4000)
    run_policy(policy, create_size_executor(2))
    assert list_quantized_candidates(policy) == [(2000, FLOAT16)]
