"""Infer the architecture of a weights-only file. A wrong guess is a silently wrong model, so ambiguity is an error."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError
from swishpress.api.options import Activation, Options
from swishpress.data.dataset import Dataset
from swishpress.data.labels import Labels
from swishpress.evaluation.data_checks import CHANCE_LEVEL_ADVICE, select_rows_covering_classes
from swishpress.execution.runner import OnnxRunner
from swishpress.graph.protos import serialize_to_bytes
from swishpress.graph.signature import Array, infer_signature, select_rows
from swishpress.importers.pytorch.chain import Chain
from swishpress.importers.pytorch.errors import create_unsupported_model_error
from swishpress.tasks.assign import create_supervised_task
from swishpress.tasks.regression import detect_clipping_bounds
from swishpress.tasks.significance import is_significantly_lower


@dataclass(frozen=True)
class ArchitectureConfig:
    row_count: int = 1024
    # One architecture is preferred to another only if it lowers the squared error by this fraction.
    min_error_reduction: float = 0.03
    # The numbers of layers that the tested skip connections span.
    skip_lengths: tuple[int, ...] = (1, 2)
    # The tested values of BatchNorm's epsilon, apart from torch's default.
    batch_norm_epsilons: tuple[float, ...] = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1)
    # Clipping at 0 helps any model whose labels are not negative, so a final ReLU needs this larger reduction.
    min_relu_error_reduction: float = 0.5


CONFIG = ArchitectureConfig()

_OTHER_ACTIVATIONS = [name for name in get_args(Activation) if name not in ("swish", "silu")]
_SMOOTH_FINAL_ACTIVATIONS = (
    torch.sigmoid,
    torch.tanh,
    torch.exp,
    torch.nn.functional.softplus,
    torch.nn.functional.silu,
    lambda x: x.softmax(1),
)


@dataclass(frozen=True)
class _Fit:
    """How well one architecture predicts the labels. `chance_evidence` is set if it is at chance level."""

    chain: Chain
    outputs: Array
    row_errors: Array
    chance_evidence: str | None

    def is_better_than(self, other: "_Fit") -> bool:
        return is_significantly_lower(self.row_errors, other.row_errors, CONFIG.min_error_reduction)


def infer_mlp_architecture(
    chains: list[Chain], options: Options, dataset: Dataset, labels: Labels | None, rows: Array
) -> Chain:
    """Return the member of `chains` that `labels`, or `options.activation`, confirms."""
    activation = options.activation or "swish"
    if labels is None:
        if not options.activation:
            raise create_unsupported_model_error(
                "The file contains only weights, and without labels its activation cannot be confirmed to be Swish. "
                "If the model is a plain chain of layers, set activation or send labels."
            )
        if len(chains) > 1:
            raise _create_ambiguity_error(chains, activation, "Without labels, they cannot be distinguished.")
        return chains[0]

    # Errors are compared on a random sample. The chance-level test also includes additional rows of rare classes.
    comparison_rows = rows[: CONFIG.row_count]
    covering_rows = select_rows_covering_classes(labels.strata, rows, CONFIG.row_count)
    inputs = {name: values.astype(np.float32) for name, values in select_rows(dataset.inputs, covering_rows).items()}

    def evaluate_outputs(chain: Chain, values: Array) -> _Fit:
        outputs = {"output": np.nan_to_num(values).clip(-1e18, 1e18)}
        task = create_supervised_task(labels, outputs, covering_rows, options.effective_tolerance)
        row_errors = task.compute_row_errors(select_rows(outputs, slice(len(comparison_rows))), comparison_rows)
        return _Fit(chain, outputs["output"], row_errors, task.check_chance_level(outputs, covering_rows))

    def evaluate_chain(chain: Chain, activation: str, skip_length: int = 0) -> _Fit:
        graph = chain.build_graph(activation, skip_length=skip_length, force_float32=True)
        runner = OnnxRunner(serialize_to_bytes(graph), infer_signature(graph), ["output"])
        return evaluate_outputs(chain, runner(inputs)["output"])

    fits = sorted((evaluate_chain(chain, activation) for chain in chains), key=lambda fit: fit.row_errors.mean())
    best = fits[0]
    for other_activation in () if options.activation else _OTHER_ACTIVATIONS:
        alternative = evaluate_chain(best.chain, other_activation)
        if not alternative.chance_evidence and (best.chance_evidence or not best.is_better_than(alternative)):
            # The activation that fits best is often not the true one, so the message does not suggest it.
            raise create_unsupported_model_error(
                "The file contains only weights, and the labels do not clearly prefer Swish to every other activation. "
                "If the model is a plain chain of layers, set activation to the one in its code, or to none."
            )
    for epsilon in CONFIG.batch_norm_epsilons if best.chain.has_batch_norm else ():
        alternative = evaluate_chain(replace(best.chain, batch_norm_epsilon=epsilon), activation)
        if not alternative.chance_evidence and alternative.is_better_than(best):
            raise create_unsupported_model_error(
                "The weights fit the labels significantly better with another BatchNorm epsilon than torch's default, "
                f"{best.chain.batch_norm_epsilon}. A file of weights does not record it."
            )
    # Class labels fit logits and probabilities equally well.
    if not labels.classes and _requires_final_activation(best, labels.values[covering_rows], evaluate_outputs):
        raise create_unsupported_model_error(
            "The weights fit the labels significantly better with an activation after the last layer, such as a "
            "sigmoid, tanh or ReLU. A file of weights does not record it."
        )
    if best.chance_evidence:
        raise create_unsupported_model_error(
            f"The weights, run as a plain chain with {activation}, do not fit the labels: they do no better than "
            f"guessing ({best.chance_evidence}). {CHANCE_LEVEL_ADVICE} If the data is correct, the model has skip "
            "connections or another architecture.",
            Code.DATASET_MISMATCH,
        )
    if any(evaluate_chain(best.chain, activation, length).is_better_than(best) for length in CONFIG.skip_lengths):
        raise create_unsupported_model_error(
            "The weights fit the labels significantly better with skip connections than as a plain chain."
        )
    if len(fits) > 1 and not best.is_better_than(fits[1]):
        raise _create_ambiguity_error([best.chain, fits[1].chain], activation, "Both fit the labels about as well.")
    return best.chain


def _requires_final_activation(fit: _Fit, labels: Array, evaluate_outputs: Callable[[Chain, Array], _Fit]) -> bool:
    """Return whether a function of `fit.outputs` predicts the regression `labels` better than they do."""

    def is_improved_by(activation: Callable[[Tensor], Tensor], baseline: _Fit, min_reduction: float) -> bool:
        alternative = evaluate_outputs(fit.chain, activation(torch.from_numpy(fit.outputs)).numpy())
        is_lower = is_significantly_lower(alternative.row_errors, baseline.row_errors, min_reduction)
        return is_lower and not alternative.chance_evidence

    # A controller's recorded actions are clipped outside its model, which a saturating activation would imitate.
    clipped = evaluate_outputs(fit.chain, fit.outputs.clip(*detect_clipping_bounds(labels)))
    return is_improved_by(torch.relu, fit, CONFIG.min_relu_error_reduction) or any(
        is_improved_by(activation, clipped, CONFIG.min_error_reduction) for activation in _SMOOTH_FINAL_ACTIVATIONS
    )


def _create_ambiguity_error(chains: list[Chain], activation: str, reason: str) -> SwishpressError:
    first, second = (chain.describe_steps(activation) for chain in chains[:2])
    return create_unsupported_model_error(
        f"The file contains only weights, which could be wired as {first}, or as {second}. {reason}"
    )
