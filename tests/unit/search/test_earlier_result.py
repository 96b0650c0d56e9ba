import numpy as np
import pytest
import torch

from bench.workloads import build_swish_mlp, write_mlp_onnx
from swishpress import SwishpressError
from swishpress.export.writer import export_student
from swishpress.files import File
from swishpress.methods.layer_shapes import LayerShape, prune_to_shapes
from swishpress.search.earlier_result import read_earlier_result
from tests.helpers.training import create_objective, create_pruner

WIDTHS = (12, 32, 32, 32, 32, 2)


def create_mlp_objective(directory, widths, seed=0):
    torch.manual_seed(seed)
    path = write_mlp_onnx(build_swish_mlp(*widths), directory / "model.onnx")
    return create_objective(path, np.random.default_rng(0).standard_normal((500, widths[0]), np.float32))


def prune_teacher(objective, shapes, width_factor=1):
    teacher = objective.teacher.network
    return prune_to_shapes(teacher, shapes, width_factor, lambda student: create_pruner(objective, student))


def create_shapes(objective):
    """Select inputs, factorize the second layer and remove the third."""
    keys = [layer.key for layer in objective.teacher.network.model.layers]
    return {
        keys[0]: LayerShape(3, 13, input_indices=(1, 4, 11)),
        keys[1]: LayerShape(13, 11, rank=2),
        keys[3]: LayerShape(11, 5),
        keys[4]: LayerShape(5, 2),
    }


@pytest.fixture
def earlier_file(tmp_path):
    objective = create_mlp_objective(tmp_path, WIDTHS)
    export_student(prune_teacher(objective, create_shapes(objective))).save_to_path(tmp_path / "earlier.onnx")
    return File.from_path(tmp_path / "earlier.onnx")


def test_read_earlier_result_returns_shapes_ranks_and_selected_inputs(tmp_path, earlier_file):
    objective = create_mlp_objective(tmp_path, WIDTHS, seed=1)
    earlier = read_earlier_result(earlier_file, objective.teacher.network)
    assert earlier.shapes == create_shapes(objective)
    assert earlier.multiplications == 3 * 13 + 2 * (13 + 11) + 11 * 5 + 5 * 2


def test_prune_to_shapes_with_width_factor_widens_only_hidden_channels(tmp_path):
    objective = create_mlp_objective(tmp_path, WIDTHS)
    layers = prune_teacher(objective, create_shapes(objective), width_factor=2).model.layers
    assert (layers[0].shape[0], layers[1].rank, layers[-1].shape) == (3, 4, (10, 2))


@pytest.mark.parametrize(
    ("widths", "expected_reason"),
    [
        ((12, 32, 32, 2), "the model has no layer"),
        ((12, 32, 32, 32, 32, 32, 2), "it lacks the layer"),
        ((12, 32, 32, 32, 32, 3), "is 5x2, and the model's is 32x3"),
        ((12, 8, 32, 32, 32, 2), "is 3x13, and the model's is 12x8"),
        ((9, 32, 32, 32, 32, 2), "the model's is 9x32"),
    ],
)
def test_read_earlier_result_of_other_architecture_names_difference(tmp_path, earlier_file, widths, expected_reason):
    teacher = create_mlp_objective(tmp_path, widths).teacher.network
    with pytest.raises(SwishpressError, match=f"invalid_request: start_from: .*{expected_reason}"):
        read_earlier_result(earlier_file, teacher)


def test_read_earlier_result_of_other_file_is_refused(tmp_path):
    teacher = create_mlp_objective(tmp_path, WIDTHS).teacher.network
    with pytest.raises(SwishpressError, match="none of its layers was written by Swishpress"):
        read_earlier_result(File.from_path(tmp_path / "model.onnx"), teacher)
    (tmp_path / "report.json").write_text('{"summary": "text"}')
    for name in ("report.json", "missing.onnx"):
        with pytest.raises(SwishpressError, match=r"invalid_model: start_from: .* not a readable ONNX file"):
            read_earlier_result(File.from_path(tmp_path / name), teacher)
