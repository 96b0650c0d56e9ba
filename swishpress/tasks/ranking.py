"""AUC and average precision as means over rows, so that their confidence bounds are computed like any other's."""

import numpy as np

from swishpress.graph.signature import Array


class ClassRanking:
    """The rank of each row by each class's score, from `log_probabilities` [rows, classes]. Tied rows share a rank.

    An AUC is one-versus-rest, averaged over the classes that are present. It is 0.5 if there is only one.
    """

    def __init__(self, log_probabilities: Array) -> None:
        self._ranks = {
            class_index: np.unique(scores, return_inverse=True, return_counts=True)[1:]
            for class_index, scores in _get_class_scores(log_probabilities).items()
        }

    def compute_row_auc(self, classes: Array) -> Array:
        """Return the AUC plus each row's influence on it (DeLong's method)."""
        row_count = len(classes)
        totals = np.zeros(row_count)
        class_count = 0
        for class_index, (ranks, rank_sizes) in self._ranks.items():
            positive_rows = np.flatnonzero(classes == class_index)
            positive_count = len(positive_rows)
            negative_count = row_count - positive_count
            if not positive_count or not negative_count:
                continue
            positive_ranks = ranks[positive_rows]
            positives = np.bincount(positive_ranks, minlength=len(rank_sizes))
            negatives_below = _count_rows_below(rank_sizes - positives)[positive_ranks] / negative_count
            positives_above = 1 - _count_rows_below(positives) / positive_count
            auc = negatives_below.mean()
            influences = ((positives_above - auc) * (row_count / negative_count))[ranks]
            influences[positive_rows] = (negatives_below - auc) * (row_count / positive_count)
            totals += auc + influences
            class_count += 1
        return totals / class_count if class_count else np.full(row_count, 0.5)

    def compute_soft_auc(self, memberships: Array) -> float:
        """Return the AUC against soft labels. `memberships` is [rows, classes]."""
        memberships_by_class = np.ascontiguousarray(memberships.T)
        aucs = []
        for class_index, (ranks, _) in self._ranks.items():
            weights = memberships_by_class[class_index]
            if not 0 < weights.mean() < 1:
                continue
            positives = np.bincount(ranks, weights)
            negatives = np.bincount(ranks, 1 - weights)
            aucs.append(positives @ _count_rows_below(negatives) / positives.sum() / negatives.sum())
        return float(np.mean(aucs)) if aucs else 0.5


def _count_rows_below(rank_sizes: Array) -> Array:
    """Return the number of rows below each rank. A tie counts as half."""
    return np.asarray(rank_sizes.cumsum() - rank_sizes / 2)


def compute_auc(log_probabilities: Array, classes: Array) -> float:
    """Return the mean of `ClassRanking.compute_row_auc`. It is faster, since only the positives are ranked."""
    aucs = []
    for class_index, scores in _get_class_scores(log_probabilities).items():
        positives = np.sort(scores[classes == class_index])
        negative_count = len(scores) - len(positives)
        if not len(positives) or not negative_count:
            continue
        sorted_scores = np.sort(scores)
        rank_sum = sorted_scores.searchsorted(positives).sum() + sorted_scores.searchsorted(positives, "right").sum()
        # The Mann-Whitney statistic: the pairs in which a positive is above any row, less the pairs of two positives.
        aucs.append((rank_sum - len(positives) ** 2) / (2 * len(positives) * negative_count))
    return float(np.mean(aucs)) if aucs else 0.5


def _get_class_scores(log_probabilities: Array) -> dict[int, Array]:
    if log_probabilities.shape[1] == 2:
        # Log-odds still distinguish rows whose probabilities round to 1.
        return {1: log_probabilities[:, 1] - log_probabilities[:, 0]}
    return dict(enumerate(np.ascontiguousarray(log_probabilities.T)))


def compute_row_average_precision(scores: Array, positives: Array) -> Array:
    """Return one class's average precision plus each row's influence on it. `positives` must not be all zero."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positive_counts = np.bincount(ranks, positives)
    true_positives = positive_counts[::-1].cumsum()[::-1]
    predicted_positives = np.bincount(ranks)[::-1].cumsum()[::-1]
    precision = true_positives / predicted_positives
    average = positive_counts @ precision / positives.sum()
    # A row also changes the precision at each positive row that it ties with or outranks.
    increase = np.cumsum(positive_counts / predicted_positives)[ranks]
    decrease = np.cumsum(positive_counts * precision / predicted_positives)[ranks]
    return np.asarray(average + (positives * (precision[ranks] - average + increase) - decrease) / positives.mean())
