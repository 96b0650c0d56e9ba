import pytest
import torch

from swishpress.planning import FULL_PRECISION, TrainingMode
from swishpress.training.precision import run_forward_pass, use_training_precision
from tests.helpers.transformer_models import export_transformer, generate_transformer_rows, load_problem_and_objective


@pytest.fixture(scope="module")
def objective(tmp_path_factory):
    path = export_transformer("llama", tmp_path_factory.mktemp("llama") / "model.onnx")
    return load_problem_and_objective(path, generate_transformer_rows("llama", 100))[1]


def compute_gradients(objective, mode):
    """Return the gradient by all matrices of a shrunken teacher, and the values that the backward pass stored."""
    network = objective.teacher.network
    batch = objective.get_batch(0)
    layers = [
        weights.replace_tensors([(0.7 * tensor).requires_grad_() for tensor in weights.tensors])
        for weights in network.weights
    ]
    stored_counts = []

    def count_values(tensor):
        stored_counts.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count_values, lambda tensor: tensor):
        outputs = run_forward_pass(network, batch.inputs, lambda index, inputs: layers[index](inputs), mode)
    loss = objective.loss.compute_loss(batch, outputs, label_weight=0)
    gradients = torch.autograd.grad(loss, [layer.factors[0] for layer in layers])
    return torch.cat([gradient.flatten() for gradient in gradients]), sum(stored_counts)


def test_run_forward_pass_with_recomputation_stores_less_for_same_gradients(objective):
    expected, expected_count = compute_gradients(objective, FULL_PRECISION)
    actual, stored_count = compute_gradients(objective, TrainingMode(recomputes_activations=True))
    torch.testing.assert_close(actual, expected)
    assert stored_count < expected_count / 2


@pytest.mark.parametrize("recomputes_activations", [False, True])
def test_run_forward_pass_in_bfloat16_gives_close_float32_gradients(objective, recomputes_activations):
    expected, _ = compute_gradients(objective, FULL_PRECISION)
    mode = TrainingMode(uses_bfloat16=True, recomputes_activations=recomputes_activations)
    actual, _ = compute_gradients(objective, mode)
    assert actual.dtype == torch.float32
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.05


def test_use_training_precision_restores_tf32_setting():
    backend = torch.backends.cuda.matmul
    previous_precision = backend.fp32_precision
    with use_training_precision(TrainingMode(uses_tf32=True)):
        assert backend.fp32_precision == "tf32"
    assert backend.fp32_precision == previous_precision != "tf32"
