"""How much boxes overlap."""

import numpy as np

from engines.core.tensors import Array


def iou(first: Array, second: Array) -> Array:
    """A row for each of the first boxes and a column for each of the second. Boxes are x1, y1, x2, y2."""
    a, b = first[:, None], second[None]
    shared = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    # Boxes that lie wholly in the letterbox's border are clipped to no area, and still match their twins.
    return np.asarray(np.where(union > 0, shared / np.maximum(union, 1e-9), np.abs(a - b).max(-1) < 2))
