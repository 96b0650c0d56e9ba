"""A search on a retrained model starts from the architecture of an earlier result."""

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import numpy_helper

from bench.workloads import build_swish_mlp, train_network, write_mlp_onnx
from swishpress import Code, Report, SwishpressError
from swishpress.cli import main
from tests.helpers.configs import replace_config
from tests.helpers.jobs import run_search_job

OPTIONS = {"tolerance": 0.1, "task": "imitation"}


@pytest.fixture(autouse=True)
def shorten_trials(monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", trial_overhead_macs=0, initial_step_count=100)


@pytest.fixture(scope="module")
def retrained_model(regressor, tmp_path_factory):
    torch.manual_seed(1)
    network = build_swish_mlp(8, 48, 48, 48, 1)
    train_network(network, regressor.x, regressor.y, 15, 2e-2)
    return write_mlp_onnx(network, tmp_path_factory.mktemp("retrained") / "model.onnx")


@pytest.fixture(scope="module")
def earlier(regressor, tmp_path_factory):
    """The path of a result, and its report."""
    result = run_search_job(regressor.model, regressor.dataset, step_budget=2500, **OPTIONS)
    path = tmp_path_factory.mktemp("earlier") / "earlier.onnx"
    result.save(path)
    return path, result.report


def test_command_reaches_earlier_size_before_any_other_training(retrained_model, regressor, earlier, tmp_path):
    path, earlier_report = earlier
    arguments = ["compress", retrained_model, "--dataset", regressor.dataset, "-o", tmp_path / "small.onnx"]
    arguments += ["--goal=smallest", "--tolerance=0.1", "--task=imitation", "--step-budget=1400"]
    arguments += ["--start-from", path, "--report", tmp_path / "report.json"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    report = Report.model_validate_json((tmp_path / "report.json").read_text())
    earlier_trial = earlier_report.trials[earlier_report.delivered.trial]
    assert (earlier_trial.layers, earlier_trial.multiplications) in [
        (trial.layers, trial.multiplications) for trial in report.trials if trial.steps
    ]


def test_search_does_not_depend_on_earlier_weights(retrained_model, regressor, earlier, tmp_path):
    model = onnx.load(earlier[0])
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, np.nan, np.float32), tensor.name))
    onnx.save(model, tmp_path / "nan.onnx")
    first, second = (
        run_search_job(retrained_model, regressor.dataset, step_budget=300, start_from=path, **OPTIONS)
        for path in (earlier[0], tmp_path / "nan.onnx")
    )
    assert first.report.trials == second.report.trials


def test_closest_search_starts_from_quantized_result(retrained_model, regressor, tmp_path, monkeypatch):
    replace_config(monkeypatch, "search.policies.local_search", warm_start_width_factors=())
    options = {"goal": "closest", "max_bytes": 2500, "task": "imitation"}
    earlier = run_search_job(regressor.model, regressor.dataset, step_budget=0, **options)
    assert earlier.report.delivered.precision != "original"
    earlier.save(tmp_path / "earlier.onnx")
    report = run_search_job(
        retrained_model, regressor.dataset, step_budget=100, start_from=tmp_path / "earlier.onnx", **options
    ).report
    assert earlier.report.compressed.multiplications in [
        trial.multiplications for trial in report.trials if trial.steps
    ]


def test_start_from_with_goal_rank_is_invalid(regressor, earlier):
    with pytest.raises(SwishpressError, match="start_from needs goal=") as error_info:
        run_search_job(regressor.model, regressor.dataset, goal="rank", start_from=earlier[0])
    assert error_info.value.code == Code.INVALID_REQUEST
