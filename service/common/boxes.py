"""How much boxes overlap."""

import numpy as np

from engines.core.tensors import Array


def iou(first: Array, second: Array) -> Array:
    """A row for each of the first boxes and a column for each of the second. Boxes are x1, y1, x2, y2."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]  # NumPy is slow along a short last axis
    width, height = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared, a_sides, b_sides = width * height, a[2:] - a[:2], b[2:] - b[:2]
    union = a_sides[0] * a_sides[1] + b_sides[0] * b_sides[1] - shared
    has_area = union > 0
    if has_area.all():
        return np.asarray(shared / union)
    # Boxes that lie wholly in the letterbox's border are clipped to no area, and still match their twins.
    return np.asarray(np.where(has_area, shared / np.maximum(union, 1e-9), np.abs(a - b).max(0) < 2))
