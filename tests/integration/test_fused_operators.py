"""Files with onnxruntime's fused operators are trained through and compressed, and gain no non-standard operator."""

import numpy as np
import onnx
import pytest

import swishpress
from bench.harness import compute_output_distance
from swishpress import Code
from swishpress.export.writer import export_student
from swishpress.graph.restructuring import StructuralChanges
from tests.helpers.assertions import assert_compress_raises, describe_model_interface
from tests.helpers.fused_models import add_empty_caches, write_fused_decoder, write_fused_encoder
from tests.helpers.graphs import write_mlp_with_nodes
from tests.helpers.transformer_models import (
    compute_mean_divergence,
    generate_transformer_rows,
    load_problem_and_objective,
    run_transformer,
)

ROWS = generate_transformer_rows("bert", 300)
UNSEEN_ROWS = generate_transformer_rows("bert", 200, seed=1)


def list_non_standard_operators(model_bytes):
    model = onnx.load_from_string(model_bytes)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    return {node.op_type for node in model.graph.node if node.domain or not onnx.defs.has(node.op_type, opset)}


def compress_fused_model(path, tolerance):
    result = swishpress.compress(path, ROWS, goal="smallest", tolerance=tolerance, step_budget=4)
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
    assert list_non_standard_operators(result.model) <= list_non_standard_operators(path.read_bytes())
    assert not any("Fine-tuning stopped" in warning for warning in result.report.warnings)
    assert any("are padding" in note for note in result.report.assumptions)
    assert result.report.compressed.multiplications < 0.8 * result.report.original.multiplications
    return result


def test_compress_fused_encoder_excludes_padding(tmp_path):
    path = write_fused_encoder(tmp_path / "model.onnx")
    result = compress_fused_model(path, 0.2)
    is_token = UNSEEN_ROWS["attention_mask"] > 0
    actual, expected = (run_transformer(model, UNSEEN_ROWS)[0][is_token] for model in (result.model, path.read_bytes()))
    assert compute_output_distance(actual, expected) < 0.2


def test_compress_decoder_with_group_query_attention_feeds_empty_caches(tmp_path):
    path = write_fused_decoder(tmp_path / "model.onnx")
    result = compress_fused_model(path, 0.05)
    assert result.report.task == "next_token"
    assert compute_mean_divergence(path.read_bytes(), result.model, add_empty_caches(UNSEEN_ROWS)) < 2 * np.log1p(0.05)


@pytest.mark.parametrize(("write_model", "block_count"), [(write_fused_encoder, 4), (write_fused_decoder, 2)])
def test_export_without_block_before_fused_normalization_matches_student(tmp_path, write_model, block_count):
    _, objective = load_problem_and_objective(write_model(tmp_path / "model.onnx"), ROWS)
    teacher = objective.teacher.network
    blocks = teacher.interpreter.blocks
    assert len(blocks) == block_count
    student = teacher.restructure_graph(StructuralChanges(removed_blocks={blocks[0]: None}), teacher.weights)
    assert len(student.weights) == len(teacher.weights) - len(blocks[0].layers)
    is_token = ROWS["attention_mask"] > 0
    feed = add_empty_caches(ROWS) if teacher.model.signature.caches else ROWS
    actual = run_transformer(export_student(student), feed)[0]
    np.testing.assert_allclose(actual[is_token], student.run_graph(teacher.build_batch(ROWS))[0][is_token], atol=1e-4)


def test_compress_with_fused_matmul_factorizes_it(tmp_path):
    middle = ["m = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(h2, matrix)"]
    matrix = np.outer(np.linspace(-1, 1, 24), np.linspace(0, 0.5, 24)).astype(np.float32)
    model, dataset, x = write_mlp_with_nodes(tmp_path, middle, matrix=matrix)
    result = swishpress.compress(model, dataset, step_budget=0)
    assert [layer.action for layer in result.report.layers].count("factorized") == 3
    expected = run_transformer(model.read_bytes(), {"x": x})[0]
    np.testing.assert_allclose(run_transformer(result.model, {"x": x})[0], expected, atol=0.01)


def test_compress_with_unknown_operator_names_it(tmp_path):
    model, dataset, _ = write_mlp_with_nodes(tmp_path, ["m = NoSuchOperator(h2)"])
    assert "NoSuchOperator" in assert_compress_raises(Code.UNSUPPORTED_MODEL, model, dataset).detail
