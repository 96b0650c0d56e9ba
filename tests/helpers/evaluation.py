"""Run a job's checks on outputs or model files that a test supplies."""

import numpy as np

import swishpress
from swishpress.data.labels import Labels
from swishpress.evaluation.bounds import Clusters
from swishpress.evaluation.checks import compute_bounded_checks
from swishpress.problem import load_problem
from swishpress.staging import stage_input_files
from swishpress.tasks.assign import HeadInfo, assign_tasks


def create_binary_labels(y):
    return Labels(["y"], y[:, None], ["0", "1"])


def get_check_values(checks, *metrics):
    return tuple(checks[metric].value for metric in metrics)


def run_checks_on_arrays(original_outputs, labels, candidate_outputs, cluster_ids=None):
    """Return the bounded checks by metric. The arrays in each list of outputs are named `head0`, `head1` and so on."""
    row_indices = np.arange(len(original_outputs[0]))
    original = {f"head{index}": output for index, output in enumerate(original_outputs)}
    candidate = dict(zip(original, candidate_outputs, strict=True))
    tasks = assign_tasks(list(map(HeadInfo, original)), [], labels, original, row_indices, 0.01)
    clusters = Clusters(row_indices if cluster_ids is None else cluster_ids)
    checks = {}
    for task in tasks.evaluation_tasks:
        compute_scores = task.create_scorer(original, row_indices, is_full_split=True)
        for scores in compute_scores(candidate):
            checks |= {check.metric: check for check in compute_bounded_checks(scores, clusters, [])}
    return checks


def evaluate_candidate(model, candidate, dataset, **options):
    """Evaluate the file at path `candidate` on a job's test rows. Return the evaluation and its checks by metric."""
    job_options = swishpress.Options(**options)
    with stage_input_files(model, dataset, None, None, None, job_options) as files:
        evaluator = load_problem(files, job_options).create_evaluator(job_options)
    candidate_bytes = candidate.read_bytes()
    validation_result = evaluator.evaluate_on_validation(candidate_bytes)
    evaluation = evaluator.evaluate_on_test(candidate_bytes, validation_result).evaluation
    return evaluation, {check.metric: check for check in evaluation.checks}
