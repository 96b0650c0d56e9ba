"""Measure each mechanism's value: a search without it, on one core, against the full search in the same run.

Usage: python -m bench.ablation DATA MODELS [RUN ...]. A search is scored by the cost that it delivers: multiplications,
or latency for goal=fastest. The selection is repeated on several test samples, since one sample's noise would hide
most differences.
"""

import contextlib
import importlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.stats import gmean

import swishpress
from bench.frontier import configure_process, load_workload
from bench.workloads import TrainedWorkload
from swishpress.api.options import Options
from swishpress.data.splits import Split, split_rows
from swishpress.graph.signature import Array
from swishpress.problem import Problem, load_problem
from swishpress.reporting.text import format_table
from swishpress.search.driver import SearchResult
from swishpress.search.policies.gaps import list_gaps
from swishpress.search.selection import Selection, select_candidate
from swishpress.training.optimizers.soap import Soap

_SEEDS = (0, 1, 2)
# A multiple of the number of seeds.
_TEST_SAMPLE_COUNT = 12
_SMOOTH = "smooth-4x128"
_BIKE = "bike-4x256"
_CALIFORNIA = "california-4x256"
_LETTER = "letter-3x384"
_MNIST = "mnist-3x512"
_GO1 = "go1"
_NOISY = (_BIKE, _CALIFORNIA, _LETTER)
_BASELINE = "nothing"
_PRUNING = "search.policies.iterative_pruning"


@dataclass(frozen=True)
class Ablation:
    """`configs` has new values for fields of a module's `CONFIG`. `replacements` replaces other module attributes."""

    workload_names: tuple[str, ...]
    configs: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    replacements: Mapping[str, object] = field(default_factory=dict)


def _skip_refinement(_policy: object, candidate: object, _hyperparameters: object) -> Generator[None, None, object]:
    yield from ()
    return candidate


# By goal and CPU seconds, and then by the mechanism that is removed.
_ABLATIONS: dict[str, dict[str, Ablation]] = {
    "smallest-20": {
        _BASELINE: Ablation((_SMOOTH, *_NOISY, _MNIST, _GO1)),
        "SOAP's rotation": Ablation(
            (_LETTER, _GO1), replacements={"training.trainer.Soap": lambda matrices, decay, _: Soap(matrices, decay, 0)}
        ),
        "compiling the step to ONNX": Ablation(
            (_SMOOTH, _LETTER), {"training.compiled_step": {"min_step_count": 2**31}}
        ),
        "input noise": Ablation((_LETTER, _MNIST), replacements={"search.driver.calibrate_input_noise": lambda *_: 0}),
        "new students": Ablation(_NOISY, {"methods.initialization": {"min_width": 2**31}}),
        "the logit scale": Ablation((_LETTER, _MNIST), {"search.executor": {"logit_scales": ()}}),
        "Levenberg-Marquardt": Ablation((_SMOOTH,), {"training.optimizers.levenberg_marquardt": {"max_parameters": 0}}),
        "a lower learning rate near the teacher": Ablation((_GO1,), {"search.executor": {"distance_exponent": 0}}),
        "the loss on input effects": Ablation(_NOISY, {"training.loss": {"effect_weight": 0}}),
        "retraining a failed candidate": Ablation(
            (_SMOOTH, _LETTER), replacements={f"{_PRUNING}.IterativePruning._refine_candidate": _skip_refinement}
        ),
        "longer and longer trials": Ablation(_NOISY, {"search.policies.local_search": {"step_count_increment": 0}}),
        "moves above the best cost": Ablation(
            _NOISY, replacements={f"{_PRUNING}.list_gaps": lambda passing: list_gaps(passing)[:1]}
        ),
    },
    "fastest-15": {
        _BASELINE: Ablation((_SMOOTH, _CALIFORNIA, _LETTER)),
        "removing layers": Ablation(
            (_SMOOTH, _CALIFORNIA, _LETTER), replacements={"methods.compressor.find_removable_layers": lambda *_: {}}
        ),
    },
}


def _split_with_test_pool(*arguments: Any) -> Split:
    """The eval_dataset is twice the usual size, so half of the validation rows join the pool of test rows."""
    split = split_rows(*arguments)
    validation_indices, extra_indices = np.array_split(split.validation_indices, 2)
    test_indices = np.concatenate([split.test_indices, extra_indices])
    return replace(split, validation_indices=validation_indices, test_indices=test_indices)


def _build_replacements(ablation: Ablation) -> dict[str, object]:
    configs = {
        f"{name}.CONFIG": replace(importlib.import_module(f"swishpress.{name}").CONFIG, **fields)
        for name, fields in ablation.configs.items()
    }
    return {**configs, **ablation.replacements}


def measure_delivered_costs(run: str, mechanism: str, directory: Path, seed: int) -> list[float]:
    """Return the cost that one search delivers with each test sample."""
    configure_process()
    goal, seconds = run.split("-")
    options = Options(goal=goal, seed=seed, time_budget=seconds, batch_size=256)
    rng = np.random.default_rng(seed)
    problems: list[Problem] = []
    costs: list[float] = []

    def record_problem(*arguments: Any) -> Problem:
        problems.append(load_problem(*arguments))
        return problems[0]

    def select_on_each_sample(
        result: SearchResult, _: object, create_evaluator: Callable[..., Any], **flags: bool
    ) -> Selection:
        split = problems[0].split
        for _sample_index in range(_TEST_SAMPLE_COUNT):
            test_indices = np.sort(rng.choice(split.test_indices, len(split.validation_indices), replace=False))
            problem = replace(problems[0], split=replace(split, test_indices=test_indices))
            selection = select_candidate(result, problem.create_evaluator(options), create_evaluator, **flags)
            costs.append(result.objectives[selection.candidate])
        return selection

    replacements = _build_replacements(_ABLATIONS[run][mechanism]) | {
        # The budget is in CPU time, so that other load on the machine does not count against a mechanism.
        "search.deadline.time": SimpleNamespace(monotonic=time.process_time),
        "problem.split_rows": _split_with_test_pool,
        "pipeline.load_problem": record_problem,
        "pipeline.select_candidate": select_on_each_sample,
    }
    with contextlib.ExitStack() as stack:
        for name, value in replacements.items():
            stack.enter_context(patch(f"swishpress.{name}", value))
        swishpress.compress(
            directory / "model.onnx",
            directory / "data.npz",
            eval_dataset=directory / "spare.npz",
            **options.dump_non_default_values(),  # type: ignore[arg-type]
        )
    return costs


def _save_workload(workload: TrainedWorkload, directory: Path) -> None:
    """The workload's test rows are added to its validation rows, which become the eval_dataset."""
    x = np.concatenate([workload.validation_x, workload.test_x])
    y = np.concatenate([workload.validation_y, workload.test_y])
    directory.mkdir()
    replace(workload, validation_x=x, validation_y=y).save_files(directory)


def run_ablations(data_directory: Path, models_directory: Path, run: str) -> None:
    # By mechanism and workload: the costs, as [seeds, test samples].
    results: dict[str, dict[str, Array]] = {}
    all_names = _ABLATIONS[run][_BASELINE].workload_names
    with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool() as pool:
        for name in all_names:
            _save_workload(load_workload(name, data_directory, models_directory), Path(directory) / name)
        for mechanism, ablation in _ABLATIONS[run].items():
            names = ablation.workload_names
            jobs = [(run, mechanism, Path(directory) / name, seed) for name in names for seed in _SEEDS]
            costs = np.reshape(pool.starmap(measure_delivered_costs, jobs, chunksize=1), (len(names), len(_SEEDS), -1))
            results[mechanism] = dict(zip(names, costs, strict=True))
            print(mechanism, gmean(costs, axis=2).tolist(), file=sys.stderr, flush=True)

    baseline = results.pop(_BASELINE)
    seed_ranges = [_compute_range_ratio(costs) for costs in baseline.values()]
    sample_ranges = [_compute_range_ratio(costs.reshape(-1, len(_SEEDS)).T) for costs in baseline.values()]
    rows: list[list[object]] = [
        ["nothing: the cost", *(gmean(costs, axis=None) for costs in baseline.values()), ""],
        ["nothing: worst seed over best", *seed_ranges, gmean(seed_ranges)],
        ["the same, with one search", *sample_ranges, gmean(sample_ranges)],
    ]
    for mechanism, costs_by_name in results.items():
        ratios = {name: gmean(costs / baseline[name], axis=None) for name, costs in costs_by_name.items()}
        rows.append([mechanism, *(ratios.get(name, "") for name in all_names), gmean(list(ratios.values()))])
    print(format_table([f"{run}, without", *all_names, "geometric mean"], rows))


def _compute_range_ratio(costs: Array) -> float:
    """Return the geometric mean, over the columns, of the largest cost divided by the smallest."""
    return float(gmean(costs.max(0) / costs.min(0)))


if __name__ == "__main__":
    for run_name in sys.argv[3:] or _ABLATIONS:
        run_ablations(Path(sys.argv[1]), Path(sys.argv[2]), run_name)
