"""Query heads are removed from grouped-query attention, and the caches keep their shapes."""

import numpy as np
import pytest

from swishpress.export.writer import export_student
from swishpress.methods.compressor import Pruner
from swishpress.targets.cost_model import CostModel
from tests.helpers.assertions import describe_model_interface
from tests.helpers.branching_models import merge_decoder
from tests.helpers.fused_models import add_empty_caches, write_fused_decoder
from tests.helpers.training import create_calibration
from tests.helpers.transformer_models import generate_transformer_rows, load_problem_and_objective, run_transformer

ROWS = generate_transformer_rows("llama", 100)


def remove_query_heads(objective, student, head_counts):
    """Return the student with `head_counts` query heads in its two layers, and the counts that the first may have."""
    pruner = Pruner(create_calibration(objective, student, vector_count=500), CostModel())
    curves = pruner.error_curves
    head_groups = [unit for unit in curves if getattr(unit, "group_size", 1) > 1]
    allocation = {unit: int(curve.sizes[-1]) for unit, curve in curves.items()}
    allocation |= dict(zip(head_groups, head_counts, strict=True))
    return pruner.apply_allocation(allocation), curves[head_groups[0]].sizes.tolist()


@pytest.mark.parametrize("layout", ["repeated", "merged", "packed_operator", "operator"])
def test_export_without_query_heads_matches_student_and_keeps_caches(transformer_paths, tmp_path, layout):
    path = transformer_paths["llama"]
    feed = ROWS
    # The graph's own repeat allows any count, and the operator needs a multiple of its two key and value heads.
    expected_sizes = [1, 2, 3, 4]
    rounds = [(3, 2), (1, 2)]
    if layout == "merged":
        path = merge_decoder(path, tmp_path / "model.onnx")
        feed = ROWS | {"use_cache_branch": np.array([True])}
    elif layout != "repeated":
        path = write_fused_decoder(tmp_path / "model.onnx", is_packed=layout == "packed_operator")
        feed = add_empty_caches(ROWS)
        expected_sizes = [2, 4, 6]
        rounds = [(4, 4), (2, 4)]
    _, objective = load_problem_and_objective(path, ROWS)
    teacher = objective.teacher.network
    student, sizes = remove_query_heads(objective, teacher, rounds[0])
    assert sizes == expected_sizes
    student, _ = remove_query_heads(objective, student, rounds[1])

    head_size = teacher.model.signature.caches[0].row_shape[-1]
    input_sizes = [layer.shape[0] for layer in student.model.layers if "o_proj" in layer.name or "out" in layer.name]
    assert input_sizes == [count * head_size for count in rounds[1]]
    exported = bytes(export_student(student))
    assert describe_model_interface(exported) == describe_model_interface(path.read_bytes())
    logits, *caches = run_transformer(exported, feed)
    is_token = ROWS["attention_mask"] > 0
    np.testing.assert_allclose(logits[is_token], student.run_graph(teacher.build_batch(ROWS))[0][is_token], atol=1e-4)
    assert [cache.shape for cache in caches] == [cache.shape for cache in run_transformer(path.read_bytes(), feed)[1:]]
