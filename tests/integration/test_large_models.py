"""The code paths for models with millions of weights, run on tiny transformers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import swishpress
from bench.harness import compute_output_distance
from swishpress.graph.analysis.blocks import ResidualBlock
from swishpress.graph.analysis.channels import ChannelGroup
from swishpress.methods.compressor import Pruner
from swishpress.search.constraints import ServingWorkload
from swishpress.search.goal import FastestGoal
from swishpress.targets.cost_model import CostModel
from swishpress.targets.cpu import IntegerKernel
from swishpress.targets.quantization_spec import INT8_DYNAMIC
from swishpress.training.lora import CONFIG as LORA_CONFIG
from swishpress.training.optimizers import preconditioner
from tests.helpers.assertions import describe_model_interface
from tests.helpers.configs import replace_config
from tests.helpers.jobs import count_integer_products
from tests.helpers.students import quantize_uniformly
from tests.helpers.training import (
    compute_validation_loss,
    create_calibration,
    create_pruner,
    run_distillation,
    serialize_network,
)
from tests.helpers.transformer_models import (
    CACHE_NAMES,
    HEAD_SIZE,
    compute_mean_divergence,
    create_transformer,
    export_transformer,
    generate_transformer_rows,
    load_problem_and_objective,
    run_transformer,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_if_large")]


def test_compressed_decoder_keeps_cache_and_decodes_incrementally(transformer_paths):
    path = transformer_paths["llama"]
    options = {"goal": "fastest", "batch_size": 64, "tolerance": 0.05, "step_budget": 8}
    result = swishpress.compress(path, generate_transformer_rows("llama", 400), **options)
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
    assert result.report.compressed.multiplications < 0.6 * result.report.original.multiplications

    token_ids = generate_transformer_rows("llama", 1)["input_ids"][:, :3]
    mask = np.ones((1, 3), np.int64)
    expected = run_transformer(result.model, {"input_ids": token_ids, "attention_mask": mask})[0][:, 2:]
    _, *cache = run_transformer(result.model, {"input_ids": token_ids[:, :2], "attention_mask": mask[:, :2]})
    past = {f"past.{name}": values for name, values in zip(CACHE_NAMES, cache, strict=True)}
    last_token = {"input_ids": token_ids[:, 2:], "attention_mask": mask, "position_ids": np.int64([[2]])}
    np.testing.assert_allclose(run_transformer(result.model, last_token | past)[0], expected, atol=0.02)

    unseen_rows = generate_transformer_rows("llama", 300, seed=1)
    assert compute_mean_divergence(path.read_bytes(), result.model, unseen_rows) < 2 * np.log1p(0.05)


@pytest.mark.parametrize("family", ["bert", "gpt2", "vit"])
def test_export_without_heads_and_blocks_matches_student(transformer_paths, family):
    rows = generate_transformer_rows(family, 200)
    _, objective = load_problem_and_objective(transformer_paths[family], rows)
    network = objective.teacher.network
    pruner = Pruner(create_calibration(objective, float32_min_width=1, vector_count=1000), CostModel())
    allocation = pruner.allocate_sizes(0.99)
    first_heads, second_heads = [
        unit for unit in allocation if isinstance(unit, ChannelGroup) and unit.group_size == HEAD_SIZE
    ]
    removed_block = next(unit for unit in allocation if isinstance(unit, ResidualBlock) and unit.kind == "feed_forward")
    pruned = pruner.apply_allocation(allocation | {first_heads: 1, second_heads: 3, removed_block: 0})

    assert len(pruned.weights) == len(network.weights) - 2
    attention_blocks = [block for block in pruned.interpreter.blocks if block.kind == "attention"]
    assert [pruned.weights[block.last_layer].shape[0] for block in attention_blocks] == [HEAD_SIZE, 3 * HEAD_SIZE]
    expected = pruned.run_graph(network.build_batch(rows))[0]
    np.testing.assert_allclose(run_transformer(serialize_network(pruned), rows)[0], expected, atol=1e-4)


def test_closest_prunes_to_budget_and_then_only_trains(transformer_paths):
    path = transformer_paths["vit"]
    rows = generate_transformer_rows("vit", 400)
    result = swishpress.compress(path, rows, goal="closest", max_multiplications=9500, step_budget=40)
    report = result.report
    assert [(trial.action, trial.steps) for trial in report.trials] == [("prune", 0), ("prune", 0), ("refine", 40)]
    assert 0.95 * 9500 < report.compressed.multiplications <= 9500
    tuning = report.delivered.tuning
    assert tuning.kept_step == 40
    assert tuning.distance_after < tuning.distance_before
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())

    unseen_rows = generate_transformer_rows("vit", 300, seed=1)
    expected = run_transformer(path.read_bytes(), unseen_rows)[0]
    assert compute_output_distance(run_transformer(result.model, unseen_rows)[0], expected) < report.tolerance < 0.15


def test_lora_training_lowers_loss_with_low_rank_updates(transformer_paths):
    _, objective = load_problem_and_objective(transformer_paths["vit"], generate_transformer_rows("vit", 1000))
    pruner = create_pruner(objective)
    pruned = pruner.apply_allocation(pruner.allocate_sizes(0.4))
    trained = run_distillation(pruned, objective, 60, learning_rate=0.003, uses_adapters=True)
    assert compute_validation_loss(trained, objective) < 0.9 * compute_validation_loss(pruned, objective)

    update_ranks = [
        int(torch.linalg.matrix_rank(after.factors[-1] - before.factors[-1], rtol=1e-3))
        for before, after in zip(pruned.weights, trained.weights, strict=True)
        if before.weight_count >= preconditioner.CONFIG.min_adapter_weights
        and min(before.factors[-1].shape) > LORA_CONFIG.min_rank
    ]
    assert update_ranks
    assert all(0 < rank <= LORA_CONFIG.min_rank for rank in update_ranks)


def test_input_scales_give_int8_layers_despite_outlier_channel(tmp_path, monkeypatch):
    # Scaling a norm's gain up and the next matrices' rows down leaves the outputs unchanged.
    module = create_transformer("llama")
    for layer in module.model.layers:
        layer.post_attention_layernorm.weight.data[0] *= 300
        layer.mlp.gate_proj.weight.data[:, 0] /= 300
        layer.mlp.up_proj.weight.data[:, 0] /= 300
    path = export_transformer("llama", tmp_path / "model.onnx", module=module)
    _, objective = load_problem_and_objective(path, generate_transformer_rows("llama", 400))
    teacher = objective.teacher
    quantized = quantize_uniformly(teacher.network, teacher.inputs, INT8_DYNAMIC)

    matrices = quantized.quantization.matrices
    names = {layer.key: layer.name for layer in quantized.model.layers}
    smoothed_names = [names[key] for (key, _), matrix in matrices.items() if matrix.grid.input_scales is not None]
    assert len([name for name in smoothed_names if "gate_proj" in name or "up_proj" in name]) == 4
    file = serialize_network(quantized)
    assert count_integer_products(file, tmp_path) == len(matrices)

    unseen_rows = generate_transformer_rows("llama", 300, seed=1)
    replace_config(monkeypatch, "methods.quantization.grid", max_dynamic_error_ratio=1e-30)
    unsmoothed_file = serialize_network(quantize_uniformly(teacher.network, teacher.inputs, INT8_DYNAMIC))
    divergence = compute_mean_divergence(path.read_bytes(), file, unseen_rows)
    assert divergence < np.log1p(0.01)
    assert divergence < compute_mean_divergence(path.read_bytes(), unsmoothed_file, unseen_rows) / 10


def test_fastest_delivers_int8_layers(transformer_paths, tmp_path, monkeypatch):
    """Latencies are replaced with file sizes, since INT8 does not make a tiny model faster."""
    monkeypatch.setattr(ServingWorkload, "measure_seconds", lambda _, files: [len(file) for file in files])
    replace_config(monkeypatch, "targets.cpu", integer_kernels=(IntegerKernel(INT8_DYNAMIC, 3.5, 0.35, 0, 0),))
    monkeypatch.setattr(FastestGoal, "require_gain", lambda *_: None)
    path = transformer_paths["llama"]
    options = {"goal": "fastest", "batch_size": 64, "tolerance": 0.05, "step_budget": 0}
    result = swishpress.compress(path, generate_transformer_rows("llama", 400), **options)
    assert "dense layers in INT8" in result.report.summary
    assert count_integer_products(result.model, tmp_path) > 0
    unseen_rows = generate_transformer_rows("llama", 300, seed=1)
    assert compute_mean_divergence(path.read_bytes(), result.model, unseen_rows) < np.log1p(0.05)


def test_external_data_is_written_and_read_back(transformer_paths, tmp_path, monkeypatch):
    rows = generate_transformer_rows("vit", 200)
    options = {"rank_ratio": 0.4, "tolerance": 0.5, "step_budget": 0}
    single_file_result = swishpress.compress(transformer_paths["vit"], rows, **options)
    assert single_file_result.report.compressed.bytes == len(single_file_result.model)

    monkeypatch.setattr("swishpress.graph.serialization.MAX_FILE_BYTES", 10_000)
    result = swishpress.compress(transformer_paths["vit"], rows, **options)
    path = tmp_path / "compressed.onnx"
    result.save(path)
    external_data = result.report.delivered.side_file
    file_sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert file_sizes == {path.name: len(result.model), external_data.name: external_data.bytes}
    onnx.checker.check_model(path)
    expected = run_transformer(single_file_result.model, rows)[0]
    np.testing.assert_array_equal(onnxruntime.InferenceSession(path).run(None, rows)[0], expected)

    recompressed = swishpress.compress(path, rows, **options | {"rank_ratio": 0.3})
    assert [file.name for file in recompressed.report.inputs[:2]] == [path.name, external_data.name]
