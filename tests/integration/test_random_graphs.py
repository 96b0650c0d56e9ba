"""Pruning and training on randomly generated graphs."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch

from bench.harness import predict_outputs
from swishpress.training import compiled_step
from swishpress.training.onnx_tracer import trace_to_onnx
from swishpress.training.optimizers.levenberg_marquardt import is_small_regressor
from swishpress.training.optimizers.preconditioner import Parametrization
from tests.helpers.assertions import describe_model_interface
from tests.helpers.configs import replace_config
from tests.helpers.random_graphs import RandomGraph
from tests.helpers.training import (
    add_weight_noise,
    compute_validation_loss,
    create_objective,
    create_pruner,
    run_distillation,
    run_levenberg_marquardt,
    serialize_network,
)


@pytest.mark.parametrize("seed", range(40))
def test_pruning_and_layer_removal_export_valid_equivalent_models(tmp_path, seed):
    graph = RandomGraph(seed)
    path = graph.save(tmp_path / "model.onnx")
    x = graph.rows(40)
    max_output = np.abs(predict_outputs(path.read_bytes(), x)).max()
    objective = create_objective(path, x)
    batch = objective.teacher.compute_outputs(np.arange(40)).batch
    parent = objective.teacher.network
    for _ in range(2):
        pruner = create_pruner(objective, parent)
        shallower_students = [pruner.remove_layer(index) for index in pruner.removable_layers]
        pruned = pruner.apply_allocation(pruner.allocate_sizes(0.6))
        for student in (*shallower_students, pruned):
            file = serialize_network(student)
            onnx.checker.check_model(file, full_check=True)
            assert describe_model_interface(file) == describe_model_interface(path.read_bytes())
            has_float16 = any(layer.stored_dtype.bitwidth == 16 for layer in student.model.layers)
            max_error = (5e-2 if has_float16 else 1e-3) * max_output
            outputs = student(batch)[0]
            np.testing.assert_allclose(outputs, predict_outputs(file, x).reshape(40, -1), atol=max_error)
            assert torch.equal(student(student.interpreter.preselect_inputs(batch))[0], outputs)
        assert pruned.model.multiplications <= 0.6 * parent.model.multiplications
        parent = pruned


@pytest.mark.parametrize("seed", range(24))
def test_parametrization_preserves_weights_and_compiled_step_lowers_loss(tmp_path, seed):
    graph = RandomGraph(seed)
    objective = create_objective(graph.save(tmp_path / "model.onnx"), graph.rows(200))
    network = objective.teacher.network
    parametrization = Parametrization(network, objective.get_batch(0).inputs, has_logits=False)
    rebuilt = parametrization.build_student(parametrization.initial_parameters)
    for index in parametrization.layers:
        for actual, expected in zip(rebuilt.weights[index].tensors, network.weights[index].tensors, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)

    traced_files = []

    def record_traced_file(*arguments):
        traced_files.append(trace_to_onnx(*arguments))
        return traced_files[-1]

    noisy = add_weight_noise(network, 0.2)
    with patch.object(compiled_step, "trace_to_onnx", record_traced_file):
        initial_loss = compute_validation_loss(run_distillation(noisy, objective, 1), objective)
        final_loss = compute_validation_loss(run_distillation(noisy, objective, 50), objective)
    assert final_loss < 0.7 * initial_loss
    assert len(traced_files) == 1


@pytest.mark.parametrize("seed", range(24))
def test_levenberg_marquardt_recovers_from_weight_noise(tmp_path, seed, monkeypatch):
    replace_config(monkeypatch, "training.optimizers.levenberg_marquardt", max_parameters=1000)
    graph = RandomGraph(seed)
    objective = create_objective(graph.save(tmp_path / "model.onnx"), graph.rows(200))
    network = objective.teacher.network
    has_shared_layer = any(len(layer.uses) > 1 for layer in network.model.layers)
    is_supported = not has_shared_layer and not graph.positions
    assert is_small_regressor(network, objective) == is_supported
    if is_supported:
        noisy = add_weight_noise(network, 0.01)
        trained = run_levenberg_marquardt(noisy, objective, mac_budget=7.2e9)
        assert compute_validation_loss(trained, objective) < compute_validation_loss(noisy, objective) / 5
