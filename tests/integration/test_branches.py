"""Dense layers inside the branches of an If are compressed, and both branches are evaluated."""

import numpy as np
import onnx
import pytest
import torch

import swishpress
from bench.harness import compute_output_distance
from swishpress.execution.student import Student
from swishpress.export.writer import export_student
from swishpress.graph.analysis.blocks import find_blocks
from swishpress.graph.analysis.embeddings import find_embedding_tables
from swishpress.graph.loading import load_model
from swishpress.graph.protos import from_proto
from swishpress.graph.restructuring import StructuralChanges
from swishpress.targets.sessions import open_session
from tests.helpers.assertions import describe_model_interface
from tests.helpers.branching_models import format_branch, merge_decoder, write_branching_mlp
from tests.helpers.transformer_models import (
    CACHE_NAMES,
    generate_transformer_rows,
    load_problem_and_objective,
    run_transformer,
)

X = np.random.default_rng(1).normal(size=(600, 6)).astype(np.float32)
SMALLEST = {"goal": "smallest", "tolerance": 0.1, "step_budget": 20}


def run_branch(model, mode, x=X):
    return open_session(model, 1).run(None, {"x": x, "mode": np.array(mode)})[0]


def assert_branches_match(result, path, modes):
    assert describe_model_interface(result.model) == describe_model_interface(path.read_bytes())
    onnx.checker.check_model(result.model, full_check=True)
    assert "MatMul" not in {node.op_type for node in onnx.load_from_string(result.model).graph.node}
    for mode in modes:
        assert compute_output_distance(run_branch(result.model, mode), run_branch(path.read_bytes(), mode)) < 0.1


@pytest.mark.parametrize("modes", [[1], [0, 1]], ids=["one_branch_taken", "both_branches_taken"])
def test_compress_with_weights_shared_by_branches_keeps_both_valid(tmp_path, modes):
    path = write_branching_mlp(tmp_path / "model.onnx", format_branch("Tanh"), format_branch("Relu"))
    result = swishpress.compress(path, {"x": X, "mode": np.resize(modes, len(X))}, **SMALLEST)
    assert result.report.original.multiplications == 6 * 32 + 32 * 32 + 32 * 2
    assert result.report.compressed.multiplications < 0.5 * result.report.original.multiplications
    assert not any("Fine-tuning stopped" in warning for warning in result.report.warnings)
    assert_branches_match(result, path, [0, 1])


def test_compress_with_nested_branches_keeps_all_valid(tmp_path):
    inner_if = (
        f"If(is_second) <then_branch={format_branch('Relu')}, else_branch={format_branch('Sigmoid', 'x', 'def')}>"
    )
    else_branch = f"outer () => (float[n,2] inner) {{ is_second = Equal(mode, two) inner = {inner_if} }}"
    path = write_branching_mlp(tmp_path / "model.onnx", format_branch("Tanh"), else_branch)
    result = swishpress.compress(path, {"x": X, "mode": np.ones(len(X), int)}, step_budget=0, tolerance=0.1)
    assert [layer.action for layer in result.report.layers].count("factorized") == 2
    assert_branches_match(result, path, [0, 1, 2])


def test_compress_with_branch_that_rows_cannot_run_leaves_it_unchanged(tmp_path):
    # This branch takes 12 columns, and the rows have 6.
    else_branch = format_branch("Relu", "summed", "def").replace(
        "{", "{ left, right = Split<axis=1>(x) summed = Add(left, right)"
    )
    path = write_branching_mlp(tmp_path / "model.onnx", format_branch("Tanh"), else_branch)
    result = swishpress.compress(path, {"x": X, "mode": np.ones(len(X), int)}, step_budget=0, tolerance=0.1)
    assert [layer.action for layer in result.report.layers].count("factorized") == 1
    assert any("cannot run on these rows" in note for note in result.report.assumptions)
    assert_branches_match(result, path, [1])
    wide_x = X.reshape(-1, 12)
    np.testing.assert_array_equal(run_branch(result.model, 0, wide_x), run_branch(path.read_bytes(), 0, wide_x))


def test_table_that_only_a_failing_branch_reads_is_not_quantized(tmp_path):
    # The ids are out of range on these rows.
    lookup = "{ large = Exp(x) ids = Cast<to=7>(large) rows = Gather(f, ids) "
    lookup += "top = ReduceMax<axes=[2], keepdims=0>(rows)"
    else_branch = format_branch("Relu", "top", "dec").replace("{", lookup)
    path = write_branching_mlp(tmp_path / "model.onnx", format_branch("Tanh"), else_branch)
    problem, _ = load_problem_and_objective(path, {"x": 3 * X, "mode": np.ones(len(X), int)})
    assert [table.name for table in find_embedding_tables(load_model(path.read_bytes()))] == ["f"]
    assert not find_embedding_tables(problem.model)


@pytest.fixture(scope="module")
def merged_path(transformer_paths, tmp_path_factory):
    return merge_decoder(transformer_paths["llama"], tmp_path_factory.mktemp("merged") / "decoder_model_merged.onnx")


def assert_cached_step_matches_prompt(model):
    input_ids = generate_transformer_rows("llama", 4)["input_ids"][:, :3]
    prompt = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids), "use_cache_branch": np.array([False])}
    logits, *caches = run_transformer(model, prompt)
    step = {f"past.{name}": cache[:, :, :2].copy() for name, cache in zip(CACHE_NAMES, caches, strict=True)}
    step["input_ids"] = input_ids[:, 2:].copy()
    step["position_ids"] = np.full((4, 1), 2)
    step["use_cache_branch"] = np.array([True])
    np.testing.assert_allclose(run_transformer(model, prompt | step)[0], logits[:, 2:], atol=0.02)


def test_compress_merged_decoder_shares_smaller_weights_between_branches(merged_path, transformer_paths):
    rows = generate_transformer_rows("llama", 200)
    result = swishpress.compress(merged_path, rows, rank_ratio=0.15, tolerance=0.3, step_budget=4)
    report = result.report
    assert describe_model_interface(result.model) == describe_model_interface(merged_path.read_bytes())
    assert report.task == "next_token"
    assert report.original.multiplications == load_model(transformer_paths["llama"].read_bytes()).multiplications
    assert report.compressed.multiplications < 0.7 * report.original.multiplications
    assert report.compressed.parameters < 0.7 * report.original.parameters
    assert_cached_step_matches_prompt(result.model)


@pytest.mark.parametrize("attribute_name", ["then_branch", "else_branch"])
def test_runner_on_merged_decoder_detects_error_in_either_branch(merged_path, attribute_name):
    rows = generate_transformer_rows("llama", 60)
    problem, _ = load_problem_and_objective(merged_path, rows)
    model = onnx.load(merged_path)
    branch = next(attribute.g for attribute in model.graph.node[0].attribute if attribute.name == attribute_name)
    [node for node in branch.node if node.op_type == "Sigmoid"][-1].op_type = "Neg"
    expected = problem.runner(rows)
    actual = problem.runner.create_for_file(model.SerializeToString())(rows, expected)
    assert not np.allclose(actual["output (totals)"], expected["output (totals)"], rtol=1e-4)


def test_merged_decoder_without_a_block_runs_and_is_restored_from_its_export(merged_path):
    rows = generate_transformer_rows("llama", 60)
    problem, _ = load_problem_and_objective(merged_path, rows)
    teacher = Student.from_model(problem.model, torch.device("cpu"))
    blocks = find_blocks(problem.model)
    assert [len(block.instances) for block in blocks] == [2, 2, 2, 2]
    student = teacher.restructure_graph(StructuralChanges(removed_blocks={blocks[1]: None}), teacher.weights)
    assert len(student.weights) == len(teacher.weights) - 3
    exported = bytes(export_student(student))
    assert_cached_step_matches_prompt(exported)
    restored = teacher.load_descendant(from_proto(onnx.load_from_string(exported)))
    batch = teacher.build_batch(rows)
    np.testing.assert_allclose(restored.run_graph(batch)[0], student.run_graph(batch)[0], atol=1e-6)


def test_encoder_mask_of_decoder_length_is_not_its_padding_mask(merged_path, tmp_path):
    model = onnx.load(merged_path)
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("encoder_attention_mask", onnx.TensorProto.INT64, ["batch", "source"])
    )
    onnx.save(model, tmp_path / "model.onnx")
    rows = generate_transformer_rows("llama", 60)
    rows["encoder_attention_mask"] = rows["attention_mask"]
    rows["attention_mask"] = np.ones_like(rows["attention_mask"])
    problem, _ = load_problem_and_objective(tmp_path / "model.onnx", rows)
    assert problem.model.signature.sequences.mask_input is None
    assert not problem.constant_columns
