"""The student is the true function of the correct inputs, which it recovers from the faulty ones."""

import pytest
from scipy import special

from bench.workloads import write_mlp_onnx
from swishpress import Options
from swishpress.evaluation.mismatch import MismatchDiagnoser
from swishpress.files import File, JobFiles
from swishpress.problem import load_problem
from tests.helpers import label_check
from tests.helpers.configs import replace_config
from tests.helpers.label_check import move_columns, transform_column
from tests.helpers.workloads import save_npz

SEEDS = range(3)
UNDERTRAINED_STEP_COUNT = 200
CONVERGED_STEP_COUNT = 700
# Each fault, its inverse, and the text of its evidence.
FAULTS = {
    "swapped": (lambda x: move_columns(x, [3, 7], [7, 3]),) * 2 + ("'x[3]', 'x[7]' are swapped",),
    "shifted": (
        lambda x: transform_column(x, 1, shift=0.8),
        lambda x: transform_column(x, 1, shift=-0.8),
        "'x[1]' is rescaled or shifted",
    ),
    "enlarged": (lambda x: transform_column(x, 11, 2.2), lambda x: transform_column(x, 11, 1 / 2.2), "'x[11]' is"),
    "shrunk": (lambda x: transform_column(x, 11, 1 / 60), lambda x: transform_column(x, 11, 60), "'x[11]' is"),
    "all_shrunk": (lambda x: x / 2, lambda x: 2 * x, "all columns are rescaled"),
    "rotated": (
        lambda x: move_columns(x, [3, 4, 11], [4, 11, 3]),
        lambda x: move_columns(x, [4, 11, 3], [3, 4, 11]),
        "original",
    ),
}


def find_evidence(directory, kind, seed, step_count, apply_fault=lambda x: x, undo_fault=lambda x: x, label_scale=1):
    x, y = label_check.sample_rows(100 + seed, 6000)
    is_classifier = kind == "classifier"
    network = (label_check.train_classifier if is_classifier else label_check.train_regressor)(seed, step_count)
    model = write_mlp_onnx(network, directory / "model.onnx")
    dataset = save_npz(directory, x=apply_fault(x), y=(y > 0).astype(int) if is_classifier else label_scale * y)
    problem = load_problem(JobFiles(File.from_path(model), File.from_path(dataset)), Options())
    task = problem.tasks.supervised_task

    def run_student(inputs):
        (correct_x,) = map(undo_fault, inputs.values())
        outputs = label_scale * label_check.compute_signal(correct_x)
        if is_classifier:
            outputs = special.logit(label_check.compute_positive_probabilities(correct_x).clip(1e-6, 1 - 1e-6))
        return {task.columns.heads[0]: outputs[:, None]}

    rows = problem.split.train_indices
    diagnoser = MismatchDiagnoser(problem.runner, task, problem.dataset, rows, problem.model.multiplications)
    return diagnoser.find_evidence(run_student)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_find_evidence_for_undertrained_original_returns_none(tmp_path, kind, seed):
    assert find_evidence(tmp_path, kind, seed, UNDERTRAINED_STEP_COUNT) is None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "step_count"), [("regressor", UNDERTRAINED_STEP_COUNT), ("classifier", CONVERGED_STEP_COUNT)]
)
def test_find_evidence_for_faulty_columns_names_fault(tmp_path, kind, step_count, seed, fault):
    apply_fault, undo_fault, expected_text = FAULTS[fault]
    assert expected_text in find_evidence(tmp_path, kind, seed, step_count, apply_fault, undo_fault)


def test_find_evidence_without_probed_columns_detects_wrong_signal(tmp_path, monkeypatch):
    monkeypatch.setattr("swishpress.evaluation.mismatch._iter_probes", lambda *_: [])
    evidence = find_evidence(tmp_path, "regressor", 0, UNDERTRAINED_STEP_COUNT, *FAULTS["rotated"][:2])
    assert "unrelated to these labels" in evidence


@pytest.mark.parametrize("seed", SEEDS)
def test_find_evidence_for_rescaled_labels_returns_evidence(tmp_path, seed):
    assert "rescaled" in find_evidence(tmp_path, "regressor", seed, UNDERTRAINED_STEP_COUNT, label_scale=1.5)


def test_find_evidence_over_cost_limit_does_not_rule_out_mismatch(tmp_path, monkeypatch):
    replace_config(monkeypatch, "evaluation.mismatch", max_macs=1e6)
    assert "too large" in find_evidence(tmp_path, "regressor", 0, UNDERTRAINED_STEP_COUNT)
