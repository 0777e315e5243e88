"""Picks the best of many scores."""

import ctypes
from typing import Any

import numpy as np

from engines.core.tensors import Array
from engines.images.kernels import keeping_gil

_MOST_COMPILED = 64  # classes asked for, which the kernel sorts by insertion
_SCORES, _INDICES = ctypes.c_float * _MOST_COMPILED, ctypes.c_int64 * _MOST_COMPILED


def best_first(scores: Array, limit: int) -> Array:
    """The indices of at most `limit` scores."""
    if len(scores) <= limit:
        return (-scores).argsort(kind="stable")
    best = np.sort(np.argpartition(-scores, limit)[:limit])
    return best[(-scores[best]).argsort(kind="stable")]


class CompiledRanking:
    """A softmax and `best_first` in one call. NumPy gives up the GIL several times for them, for each crop."""

    def __init__(self, library: ctypes.CDLL, *, softmax: bool) -> None:
        self._call, self._softmax = keeping_gil(library)["best_classes"], softmax

    def best(self, values: Array, limit: int) -> tuple[Array, Array] | None:
        """Their scores and indices. None leaves it to NumPy."""
        limit = min(limit, values.size)
        if not 0 < limit <= _MOST_COMPILED or values.dtype.char != "f":
            return None
        scores: Any = _SCORES()
        indices: Any = _INDICES()
        if self._call(values.tobytes(), values.size, self._softmax, limit, indices, scores):
            return None
        return np.frombuffer(scores, np.float32, limit), np.frombuffer(indices, np.int64, limit)
