"""Picks the best of many scores."""

import numpy as np

from engines.core.tensors import Array


def best_first(scores: Array, limit: int) -> Array:
    """The indices of at most `limit` scores."""
    if len(scores) <= limit:
        return (-scores).argsort(kind="stable")
    best = np.sort(np.argpartition(-scores, limit)[:limit])
    return best[(-scores[best]).argsort(kind="stable")]
