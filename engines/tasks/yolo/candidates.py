"""Scored boxes from each kind of detector output, before overlaps are removed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engines.core.engine import Shortlist
from engines.core.payloads import Options
from engines.core.tensors import Array
from engines.tasks.ranking import best_first
from engines.tasks.yolo.head_reader import OBJECTNESS, HeadReader, sigmoid


class Rows(NamedTuple):
    """Decoded rows of any detector's output."""

    boxes: Array  # N x 4: centre x, centre y, width, height in the model's input
    scores: Array  # N x classes
    objectness: Array  # ones where the model has none
    positions: Array


def centres(corners: Array) -> Array:
    return np.concatenate(((corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]), axis=1)


@dataclass(frozen=True)
class Candidates:
    """Best first, and all finite."""

    boxes: Array  # N x 4: centre x, centre y, width, height in the model's input
    scores: Array
    class_ids: Array
    positions: Array  # where each lies among all that the model gives


def from_head(head: HeadReader, shortlist: Shortlist, options: Options) -> Candidates:
    logits, positions = shortlist.logits.astype(np.float32, copy=False), shortlist.positions
    if (finite := _finite_rows(logits)) is not None:
        logits, positions = logits[finite], positions[finite]
    rows, scores, class_ids = _best(logits[:, head.classes], sigmoid(logits[:, OBJECTNESS]), options, sigmoid)
    return Candidates(head.boxes(positions[rows], logits[rows, :4]), scores, class_ids, positions[rows])


def from_rows(rows: Rows, options: Options) -> Candidates:
    usable = np.isfinite(rows.boxes).all(axis=1) & np.isfinite(rows.scores).all(axis=1) & np.isfinite(rows.objectness)
    boxes, classes, objectness, positions = (field[usable] for field in rows)
    kept, scores, class_ids = _best(classes, objectness, options, np.asarray)
    return Candidates(boxes[kept], scores, class_ids, positions[kept])


def _finite_rows(table: Array) -> Array | None:
    """None where all are."""
    finite = np.isfinite(table)
    return None if finite.all() else np.asarray(finite.all(axis=1))


def _best(
    classes: Array, objectness: Array, options: Options, probability: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """The row, score and class of each candidate, best first."""
    if options.multi_label:
        scores = (probability(classes) * objectness[:, None]).ravel()
        passing = (scores > options.conf).nonzero()[0]
        rows, class_ids = np.divmod(passing, classes.shape[1])
        scores = scores[passing]
    else:
        class_ids = classes.argmax(axis=1)
        scores = probability(classes[np.arange(len(classes)), class_ids]) * objectness
        rows = (scores > options.conf).nonzero()[0]
        scores, class_ids = scores[rows], class_ids[rows]
    if options.classes is not None:
        keep = wanted_classes(options.classes, classes.shape[1])[class_ids]
        rows, scores, class_ids = rows[keep], scores[keep], class_ids[keep]
    order = best_first(scores, options.max_candidates)
    return rows[order], scores[order], class_ids[order]


def wanted_classes(class_ids: tuple[int, ...], class_count: int) -> Array:
    """A flag for each class."""
    wanted = np.zeros(class_count, np.bool_)
    wanted[[class_id for class_id in class_ids if 0 <= class_id < class_count]] = True
    return wanted
