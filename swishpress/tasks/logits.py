"""Infer whether an output of several raw logits is meant for a softmax, or for one sigmoid per column."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from swishpress.graph.signature import Array
from swishpress.tasks.ranking import ClassRanking
from swishpress.tasks.significance import is_significantly_lower


@dataclass(frozen=True)
class LogitConfig:
    # A logit below this masks its class, in the baseline and the candidate alike.
    mask_threshold: float = -1e3
    # One interpretation is preferred to another only if it lowers the error by this fraction.
    min_error_reduction: float = 0.05
    # A softmax says little about a logit whose correlation with the difference of the two is under this.
    min_softmax_correlation: float = 0.3
    min_probability: float = 1e-7


CONFIG = LogitConfig()


def remove_masks(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < CONFIG.mask_threshold, 0)


def compute_row_means(class_count: int, logits: Tensor) -> Tensor:
    """Return [rows, labels]: the mean of each label's logits, on which no softmax probability depends."""
    return remove_masks(logits).reshape(len(logits), -1, class_count).mean(2)


def find_labelled_logit(logits: Array, labels: Array) -> int | None:
    """Return the column, of two, that ranks the binary `labels` significantly better than their difference does.

    A softmax depends on the difference alone. If there is such a column, the two are the logits of separate tasks.
    """

    def compute_ranking_errors(scores: Array) -> Array:
        ranking = ClassRanking(special.log_expit(np.stack([-scores, scores], 1)))
        return np.asarray(1 - ranking.compute_row_auc(labels))

    errors = [compute_ranking_errors(column) for column in logits.T]
    best = int(np.argmin(np.mean(errors, 1)))
    softmax_errors = compute_ranking_errors(logits[:, 1] - logits[:, 0])
    return best if is_significantly_lower(errors[best], softmax_errors, CONFIG.min_error_reduction) else None


def find_unconstrained_logit(logits: Array) -> int | None:
    """Return the column, of two, that is nearly unrelated to their difference, as a value on a small scale is."""
    centered = logits - logits.mean(0)
    differences = centered[:, 1] - centered[:, 0]
    norms = np.linalg.norm(centered, axis=0) * np.linalg.norm(differences)
    is_unrelated = np.abs(differences @ centered) < CONFIG.min_softmax_correlation * norms
    return int(is_unrelated.argmax()) if is_unrelated.any() else None


def is_one_versus_rest(logits: Array, labels: Array) -> bool:
    """Return whether each column's sigmoid predicts its class about as well as the softmax does."""
    scores = torch.from_numpy(logits)
    label_cells = (np.arange(len(labels)), labels)

    def compute_log_loss(probabilities: Tensor) -> float:
        likelihoods = 1 - probabilities
        likelihoods[label_cells] = probabilities[label_cells]
        return -likelihoods.clamp_(min=CONFIG.min_probability).log_().mean().item()

    sigmoid_loss = compute_log_loss(scores.sigmoid())
    return (1 - 2 * CONFIG.min_error_reduction) * sigmoid_loss <= compute_log_loss(scores.softmax(1))
