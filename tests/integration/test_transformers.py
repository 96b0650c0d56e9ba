"""Transformers go through the same pipeline, search and selection as any other model."""

import json

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from transformers import BatchEncoding

import swishpress
from bench.harness import compute_output_distance
from swishpress import Code
from swishpress.cli import main
from swishpress.execution.prediction import create_torch_predictor
from swishpress.execution.student import Student
from swishpress.graph.analysis.blocks import find_blocks
from swishpress.graph.loading import load_model
from swishpress.graph.signature import concatenate_rows, select_rows
from swishpress.methods.compressor import Pruner
from swishpress.targets.cost_model import CostModel
from tests.helpers.assertions import assert_compress_raises, decode_test_mask, describe_model_interface
from tests.helpers.training import create_calibration
from tests.helpers.transformer_models import (
    HIDDEN_SIZE,
    SEQUENCE_LENGTH,
    VOCABULARY_SIZE,
    compute_log_probabilities,
    compute_mean_divergence,
    create_transformer,
    export_transformer,
    generate_transformer_rows,
    load_problem_and_objective,
    run_transformer,
)


@pytest.mark.parametrize(
    ("family", "attention_layer_count", "feed_forward_layer_count"),
    [("llama", 2, 3), ("gpt2", 2, 2), ("bert", 4, 2), ("vit", 4, 2)],
)
def test_residual_blocks_are_detected_and_listed_by_inspect(
    transformer_paths, family, attention_layer_count, feed_forward_layer_count
):
    path = transformer_paths[family]
    # A key or value projection that feeds a cache output cannot be removed, so it is not part of its block.
    expected = [("attention", attention_layer_count), ("feed_forward", feed_forward_layer_count)] * 2
    assert [(block.kind, len(block.layers)) for block in find_blocks(load_model(path.read_bytes()))] == expected
    layers = json.loads(CliRunner().invoke(main, ["inspect", str(path), "--json"]).output)["layers"]
    assert {layer["block"] for layer in layers if layer["planned_rank"]} == {"feed-forward 1", "feed-forward 2"}


# Each feed-forward matrix has the shape of the tied embedding, unless it is factorized.
@pytest.mark.parametrize(
    ("patterns", "factorized_name", "embedding_shape_count"), [([], "mlp", 1), (["*.0.self_attn.*"], ".0.self_attn", 7)]
)
def test_rank_factorizes_feed_forward_blocks_unless_layers_is_set(
    transformer_paths, patterns, factorized_name, embedding_shape_count
):
    options = {"layers": patterns, "rank_ratio": 0.3, "tolerance": 0.5, "step_budget": 0}
    result = swishpress.compress(transformer_paths["llama"], generate_transformer_rows("llama", 300), **options)
    layers = result.report.layers
    assert [layer.action == "factorized" for layer in layers] == [factorized_name in layer.name for layer in layers]
    shapes = [sorted(tensor.dims) for tensor in onnx.load_from_string(result.model).graph.initializer]
    assert shapes.count([HIDDEN_SIZE, VOCABULARY_SIZE]) == embedding_shape_count


def test_layers_pattern_without_match_lists_layer_names(transformer_paths):
    rows = generate_transformer_rows("llama", 300)
    error = assert_compress_raises(Code.INVALID_REQUEST, transformer_paths["llama"], rows, layers=["*.ffn.*"])
    assert "q_proj" in error.detail


def test_reported_perplexity_is_that_of_delivered_file_on_unpadded_tokens(transformer_paths):
    path = transformer_paths["llama"]
    rows = concatenate_rows(
        generate_transformer_rows("llama", 250), generate_transformer_rows("llama", 250, seed=1, pad_left=True)
    )
    result = swishpress.compress(path, rows, goal="closest", max_multiplications=9000, step_budget=0)
    report = result.report
    test_rows = select_rows(rows, decode_test_mask(report.data.held_out_mask, 500))
    _, original_scores = compute_log_probabilities(path.read_bytes(), test_rows)
    _, scores = compute_log_probabilities(result.model, test_rows)
    changes = {check.metric: check.change for check in report.checks}
    assert report.task == "next_token"
    assert changes.keys() == {"perplexity", "divergence", "slices:perplexity"}
    assert report.compressed.quality["perplexity"] == pytest.approx(np.exp(-scores.mean()), rel=1e-4)
    assert changes["perplexity"] == pytest.approx(np.expm1((original_scores - scores).mean()), abs=1e-5)
    divergence = compute_mean_divergence(path.read_bytes(), result.model, test_rows)
    assert changes["divergence"] == pytest.approx(divergence, rel=0.3)


def test_streamed_calibration_prunes_as_well_as_single_batch(transformer_paths):
    _, objective = load_problem_and_objective(transformer_paths["llama"], generate_transformer_rows("llama", 400))
    teacher = objective.teacher
    teacher_outputs = teacher.compute_outputs(teacher.train_indices[:50])
    distances = {}
    for max_rows_per_batch in (1000, 50):
        teacher.max_rows_per_batch = max_rows_per_batch
        calibration = create_calibration(objective, vector_count=1500)
        pruner = Pruner(calibration, CostModel())
        pruned = pruner.apply_allocation(pruner.allocate_sizes(0.45))
        distances[calibration.is_streamed] = teacher.compute_distance(teacher_outputs, pruned(teacher_outputs.batch))
    assert 0 < distances[True] < 1.3 * distances[False] < 0.5


def test_torch_predictor_matches_onnxruntime(transformer_paths):
    rows = generate_transformer_rows("llama", 60)
    problem, objective = load_problem_and_objective(transformer_paths["llama"], rows)
    network = objective.teacher.network
    expected = problem.runner(rows)
    for name, values in create_torch_predictor(network)(rows, expected).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4)


def test_embedding_model_is_evaluated_without_padding_tokens(transformer_paths):
    path = transformer_paths["bert"]
    rows = generate_transformer_rows("bert", 600)
    limits = {"neighbours@10": 0.2, "cosine": 0.01}
    result = swishpress.compress(path, rows, limits=limits, goal="smallest", tolerance=0.3, step_budget=0)
    assert {"cosine", "neighbours@10", "distance:output"} <= {check.metric for check in result.report.checks}
    assert result.report.compressed.multiplications < 0.7 * result.report.original.multiplications

    unseen_rows = generate_transformer_rows("bert", 300, seed=1)
    is_token = unseen_rows["attention_mask"] > 0
    expected = run_transformer(path.read_bytes(), unseen_rows)[0][is_token]
    assert compute_output_distance(run_transformer(result.model, unseen_rows)[0][is_token], expected) < 0.3

    padding_ids = np.arange(SEQUENCE_LENGTH) + 7
    repadded_rows = rows | {"input_ids": np.where(rows["attention_mask"], rows["input_ids"], padding_ids)}
    problem, _ = load_problem_and_objective(path, repadded_rows)
    for name, values in problem.runner(repadded_rows).items():
        np.testing.assert_allclose(values, problem.runner(rows)[name], atol=1e-5)


def test_export_with_fixed_shapes_keeps_its_interface(tmp_path):
    model = export_transformer("bert", tmp_path / "model.onnx", fixed_batch_size=1)
    rows = generate_transformer_rows("bert", 150)
    result = swishpress.compress(model, rows, rank_ratio=0.3, tolerance=0.5, step_budget=0)
    assert describe_model_interface(result.model) == describe_model_interface(model.read_bytes())
    assert any("are padding" in note for note in result.report.assumptions)
    assert not result.report.warnings


def test_padded_rows_without_attention_mask_are_rejected(transformer_paths):
    rows = {"input_ids": generate_transformer_rows("bert", 100)["input_ids"]}
    assert "attention_mask" in assert_compress_raises(Code.DATASET_MISMATCH, transformer_paths["bert"], rows).detail


def test_hugging_face_module_is_compressed_with_its_batch_encoding():
    def to_tensors(rows):
        return {name: torch.from_numpy(values) for name, values in rows.items()}

    module = create_transformer("classifier")
    batch = to_tensors(generate_transformer_rows("bert", 1500))
    logits = module(**batch).logits.detach()
    # Centered logits give balanced classes.
    module.classifier.bias.data -= logits.mean(0)
    encoding = BatchEncoding(batch | {"labels": (logits - logits.mean(0)).argmax(1)})
    result = swishpress.compress(module.train(), encoding, goal="smallest", tolerance=0.1, step_budget=0)
    assert module.training
    assert result.report.task == "classification"
    assert result.report.verdict == "confirmed"
    assert result.report.compressed.multiplications < 0.7 * result.report.original.multiplications

    shorter_rows = {name: values[:, :7] for name, values in generate_transformer_rows("bert", 400, seed=1).items()}
    expected = module.eval()(**to_tensors(shorter_rows)).logits.argmax(1).numpy()
    assert (run_transformer(result.model, shorter_rows)[0].argmax(1) == expected).mean() > 0.9


def test_forward_pass_reads_no_value_from_device(transformer_paths):
    """Reading a value from the meta device raises an error, where a GPU would have to synchronize."""
    rows = generate_transformer_rows("llama", 60)
    problem, _ = load_problem_and_objective(transformer_paths["llama"], rows)
    network = Student.from_model(problem.model, torch.device("meta"))
    assert network(network.build_batch(rows))[1].shape == (60, SEQUENCE_LENGTH - 1, VOCABULARY_SIZE)
