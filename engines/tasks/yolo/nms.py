"""Greedy non-maximum suppression within each class."""

import cv2
import numpy as np

from engines.core.tensors import Array
from engines.tasks.yolo.candidates import Candidates

# OpenCV's time grows with the square of what it is given, so it gets no more than this at once.
BATCH = 256


def suppress(candidates: Candidates, iou: float, limit: int) -> Array:
    """The indices of the best `limit` candidates that no better one of their class overlaps by more than `iou`.

    Only better candidates decide a box's fate, so it works down in batches and stops when it has enough.
    """
    boxes, class_ids = candidates.boxes, candidates.class_ids
    kept = _suppress_batch(boxes[:BATCH], class_ids[:BATCH], iou)
    for start in range(BATCH, len(boxes), BATCH):
        if len(kept) >= limit:
            break
        batch = start + _clear_of(candidates, slice(start, start + BATCH), kept, iou)
        kept = np.concatenate((kept, batch[_suppress_batch(boxes[batch], class_ids[batch], iou)]))
    return kept[:limit]


def corners(boxes: Array) -> Array:
    """x1, y1, x2, y2 from centres and sizes."""
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate((centres - halves, centres + halves), axis=1)


def _suppress_batch(boxes: Array, class_ids: Array, iou: float) -> Array:
    if len(boxes) < 2:
        return np.arange(len(boxes))
    rectangles = boxes.astype(np.float64)
    rectangles[:, :2] -= rectangles[:, 2:] / 2
    # Each class is moved to a region of its own, so that one pass serves them all.
    rectangles[:, 0] += class_ids * (3 * float(np.abs(rectangles).max()) + 1)
    ranks = list(range(len(boxes), 0, -1))
    return np.asarray(cv2.dnn.NMSBoxes(rectangles.tolist(), ranks, 0, iou), np.intp).ravel()


def _clear_of(candidates: Candidates, batch: slice, kept: Array, iou: float) -> Array:
    """The indices within the batch of boxes that no kept box suppresses. Only pairs of one class are measured."""
    class_ids = candidates.class_ids[batch]
    kept = kept[candidates.class_ids[kept].argsort(kind="stable")]
    first = candidates.class_ids[kept].searchsorted(class_ids)
    counts = candidates.class_ids[kept].searchsorted(class_ids, side="right") - first
    # Each box is repeated once for every kept box of its class, and those lie side by side.
    rivals = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
    ours = _corners_and_areas(candidates.boxes[batch]).repeat(counts, axis=1)
    theirs = _corners_and_areas(candidates.boxes[kept]).take(rivals, axis=1)
    sides = np.maximum(np.minimum(ours[2:4], theirs[2:4]) - np.maximum(ours[:2], theirs[:2]), 0)
    shared = sides[0] * sides[1]
    overlapping = (shared > iou * (ours[4] + theirs[4] - shared)).nonzero()[0]
    clear = np.ones(len(class_ids), np.bool_)
    clear[counts.cumsum().searchsorted(overlapping, side="right")] = False
    return clear.nonzero()[0]


def _corners_and_areas(boxes: Array) -> Array:
    """5 x N."""
    return np.vstack((corners(boxes).T, boxes[:, 2] * boxes[:, 3]))
