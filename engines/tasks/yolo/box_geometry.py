"""Tells what four columns of numbers say about boxes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from engines.core.tensors import Array

_MOST_ANCHORS = 12  # in one cell


@dataclass(frozen=True)
class Geometry:
    form: Literal["centres", "corners", "foreign"]  # the last for forms that Abreast does not read
    in_pixels: bool


def from_grid(calm: Array, height: int, width: int) -> Geometry | None:
    """From the boxes at logits of zero, which are all alike but for their cell. None if they show no grid."""
    calm = calm.astype(np.float64)
    if not np.isfinite(calm).all() or len(np.unique(calm[:, :2], axis=0)) < max(3, len(calm) / _MOST_ANCHORS):
        return None
    # From one cell to the next, a second corner moves with the first, and a size does not move.
    best, form, steps = 0.5, None, calm
    for lag in range(1, min(_MOST_ANCHORS, len(calm) - 1)):
        moves = calm[lag:] - calm[:-lag]
        first, second = moves[:, :2], moves[:, 2:]
        moved = np.abs(first) > 1e-5 * np.abs(calm).max()
        for name, rest in (("centres", second), ("corners", second - first)):
            share = np.mean(np.abs(rest[moved]) < 0.01 * np.abs(first[moved])) if moved.any() else 0
            if share > best + 0.1 * (form is not None):
                best, form, steps = float(share), name, np.where(moved, np.abs(first), 0)
    if form is None:
        return None
    middles = calm[:, :2] if form == "centres" else (calm[:, :2] + calm[:, 2:]) / 2
    in_pixels = bool(np.median(steps[steps > 0]) > 1.5)
    sides = np.array((width, height) if in_pixels else (1, 1))
    if not in_pixels and not 0.2 < np.ptp(middles, axis=0).max() < 1.2:
        return Geometry("foreign", in_pixels) if np.ptp(middles, axis=0).max() >= 1.2 else None
    if form == "corners":
        y_first = np.count_nonzero(steps[:, 1]) > np.count_nonzero(steps[:, 0])
        return Geometry("foreign" if y_first else "corners", in_pixels)
    off_centre, off_as_corner = (
        np.abs(points.mean(axis=0) / sides - 0.5).sum() for points in (middles, middles + calm[:, 2:] / 2)
    )
    from_top_left = middles.min() < -1e-3 and off_as_corner < off_centre
    return Geometry("foreign" if from_top_left else "centres", in_pixels)


def from_values(boxes: Array, height: int, width: int) -> Geometry | None:
    """From the boxes for some image, where there is no grid. None unless they are in pixels."""
    first, second = boxes[:, :2], boxes[:, 2:]
    spread = np.ptp(first, axis=0).min() > 4 and (first.max(axis=0) > np.array((width, height)) / 8).all()
    if not (spread and second.max() > 1):
        return None
    return Geometry("corners" if (second >= first).all() else "centres", True)


def are_shares(boxes: Array) -> bool:
    return bool(boxes.min() > -0.5 and boxes.max() < 1.5)
