"""Judges a way to read a model without labels: a right one finds the same things in two views of a picture.

Confidence alone would not do, since a model that is given the wrong values is often sure of nonsense.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from engines.core.payloads import Classes, Detections, ImageResult
from engines.core.tensors import Array

_ZOOM = 0.8
_UNMATCHED_COST = 0.25


def second_view(rgb: Array) -> Array:
    """Mirrored, and smaller in the middle of the same frame."""
    height, width = rgb.shape[:2]
    moving = np.array([[-_ZOOM, 0, (width - 1) * (1 + _ZOOM) / 2], [0, _ZOOM, (height - 1) * (1 - _ZOOM) / 2]])
    return cv2.warpAffine(rgb, moving, (width, height), borderValue=(114, 114, 114))


def steadiness(run: Callable[[Array], ImageResult], views: Sequence[tuple[Array, Array]]) -> Array:
    """For each picture, how well its two views agree, less how well it agrees with the next picture's."""
    firsts, seconds = ([run(pair[side]) for pair in views] for side in (0, 1))
    others = seconds[1:] + seconds[:1]
    figures = []
    for first, second, other in zip(firsts, seconds, others, strict=True):
        agreed, disputed = _compare(first, second)
        by_chance = _compare(first, other)[0] if other is not second else 0
        figures.append(max(agreed - by_chance - _UNMATCHED_COST * disputed, 0))
    return np.array(figures)


def _compare(first: ImageResult, second: ImageResult) -> tuple[float, float]:
    """The score that they share, and the score that only one of them has."""
    assert isinstance(first, Detections | Classes) and isinstance(second, Detections | Classes)
    shared = np.minimum.outer(first.scores, second.scores) * np.equal.outer(first.class_ids, second.class_ids)
    if not (isinstance(first, Detections) and isinstance(second, Detections)):
        return float(shared.sum()), 0
    ours = first.boxes / ((first.width, first.height) * 2)
    theirs = ((second.boxes / ((second.width, second.height) * 2) - 0.5) * ((-1 / _ZOOM, 1 / _ZOOM) * 2) + 0.5)[
        :, [2, 1, 0, 3]
    ]
    sides = np.minimum(ours[:, None, 2:], theirs[:, 2:]) - np.maximum(ours[:, None, :2], theirs[:, :2])
    common = np.maximum(sides, 0).prod(axis=2)
    areas = np.add.outer(*((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (ours, theirs)))
    agreed = float((shared * (common / (areas - common)) ** 2).max(axis=1, initial=0).sum())
    return agreed, float(first.scores.sum() + second.scores.sum()) / 2 - agreed
