"""Gives the same object the same number from frame to frame, by ByteTrack's method (Zhang et al., ECCV 2022).

Strong detections are matched to the tracks first. Tracks that are left over then get a second chance among the weak
ones, since an object that is partly hidden scores low. Only a clearly strong detection starts a track. The thresholds
are those of the authors' own tracker.
"""

from typing import Any

import lap
import numpy as np

from engines.core.tensors import Array
from service.cameras.tracking_motion import BoxMotion
from service.common.boxes import iou

ReplyDetection = dict[str, Any]

LONGEST_GAP_S = 10.0  # between two frames. After a longer one nothing is the same object

_LEAST_SCORE = 0.1
_AUTHORS_CONF, _START_MARGIN = 0.6, 0.1
_LEAST_LIKENESS, _LEAST_NEW_LIKENESS = 0.2, 0.3  # the IoU times a strong detection's weight
_LEAST_WEAK_IOU = 0.5
_LOST_S = 1.0  # the paper's 30 frames
_OTHER_CLASS_IOU = 0.5  # more that a box of another class must overlap: a car may turn into a truck, but no passer-by


def detector_conf(conf: float) -> float:
    """What to ask of the detector, so that the weak detections reach the tracker."""
    return min(conf, _LEAST_SCORE)


def without_strays(detections: list[ReplyDetection], conf: float) -> list[ReplyDetection]:
    """Leaves out the weak detections that continue no track."""
    return [each for each in detections if each["score"] >= conf or "track_id" in each]


class ObjectTracker:
    """One camera's tracks. A track gets its number when it is seen in a second frame running, or in the very first."""

    def __init__(self) -> None:
        self._motion = BoxMotion()
        self._ids: Array = np.empty(0, int)  # 0 until then
        self._classes: Array = np.empty(0, int)
        self._seen_at: Array = np.empty(0)
        self._is_visible: Array = np.empty(0, bool)  # in the last frame
        self._last_id = 0
        self._at = -np.inf

    def update(self, detections: list[ReplyDetection], at: float, conf: float) -> None:
        """Sets `track_id` and `track_box` in the detections that have a track. Scores under `conf` are weak."""
        elapsed_s, self._at = max(at - self._at, 0.0), max(at, self._at)
        if len(self._ids):
            self._forget_ended(elapsed_s)
            self._motion.predict(elapsed_s)
        if not detections:
            self._is_visible[:] = False
            return
        table = np.array([[*each["box"], each["score"], each["class_id"]] for each in detections], float)
        boxes, scores, classes = table[:, :4], table[:, 4], table[:, 5].astype(int)
        rows, columns = self._match(boxes, scores >= conf, _weights(scores, conf), classes)
        self._continue(rows, boxes[columns], classes[columns])
        starts = scores >= conf + _START_MARGIN * min(1.0, (1 - conf) / (1 - _AUTHORS_CONF))
        starts[columns] = False
        if starts.any():
            self._start(boxes[starts], classes[starts])
        if elapsed_s > LONGEST_GAP_S:  # no earlier frame could have confirmed them
            rows, columns = np.arange(len(self._ids)), starts.nonzero()[0]
        for row in rows[self._ids[rows] == 0]:
            self._last_id = self._ids[row] = self._last_id + 1
        tracks = zip(self._ids[rows].tolist(), self._motion.boxes[rows].round(2).tolist(), strict=True)
        for column, track in zip(columns.tolist(), tracks, strict=True):
            detections[column]["track_id"], detections[column]["track_box"] = track

    def _forget_ended(self, elapsed_s: float) -> None:
        if elapsed_s <= LONGEST_GAP_S and self._is_visible.all():
            return
        may_return = (self._ids > 0) & (self._seen_at >= self._at - _LOST_S)
        kept = (self._is_visible | may_return) & (elapsed_s <= LONGEST_GAP_S)
        if not kept.all():
            self._motion.keep(kept)
            self._ids, self._classes = self._ids[kept], self._classes[kept]
            self._seen_at, self._is_visible = self._seen_at[kept], self._is_visible[kept]

    def _match(self, boxes: Array, is_strong: Array, weights: Array, classes: Array) -> tuple[Array, Array]:
        """The tracks' rows, and their detections."""
        overlaps = iou(self._motion.boxes, boxes) - _OTHER_CLASS_IOU * (self._classes[:, None] != classes)
        likeness = overlaps * np.where(is_strong, weights, 1.0)
        has_id = self._ids > 0
        found = np.full(len(has_id), -1)
        is_free = is_strong.copy()
        for tracks, candidates, least in (
            (has_id, is_free, _LEAST_LIKENESS),
            (has_id & self._is_visible, ~is_strong, _LEAST_WEAK_IOU),
            (~has_id, is_free, _LEAST_NEW_LIKENESS),
        ):
            rows, columns = (tracks & (found < 0)).nonzero()[0], candidates.nonzero()[0]
            if len(rows) and len(columns):
                paired_rows, paired_columns = _best_pairs(likeness[rows][:, columns], least)
                taken = found[rows[paired_rows]] = columns[paired_columns]
                is_free[taken] = False
        rows = (found >= 0).nonzero()[0]
        return rows, found[rows]

    def _continue(self, rows: Array, boxes: Array, classes: Array) -> None:
        self._motion.correct(rows, boxes)
        self._classes[rows], self._seen_at[rows] = classes, self._at
        self._is_visible[:] = False
        self._is_visible[rows] = True

    def _start(self, boxes: Array, classes: Array) -> None:
        count = len(boxes)
        self._motion.add(boxes)
        self._ids = np.concatenate([self._ids, np.zeros(count, int)])
        self._classes = np.concatenate([self._classes, classes])
        self._seen_at = np.concatenate([self._seen_at, [self._at] * count])
        self._is_visible = np.concatenate([self._is_visible, [True] * count])


def _weights(scores: Array, conf: float) -> Array:
    """The scores, stretched so that `conf` counts as the authors' does. A low score would else match nothing."""
    weights: Array = 1 - (1 - scores) * (1 - _AUTHORS_CONF) / max(1 - conf, 1e-6)
    return weights


def _best_pairs(likeness: Array, least: float) -> tuple[Array, Array]:
    """Rows and columns, each at most once, with the greatest sum of likeness beyond `least`."""
    rows, columns = (likeness >= least).nonzero()
    if len(set(rows.tolist())) == len(rows) == len(set(columns.tolist())):  # as in most frames: there is no choice
        return rows, columns
    chosen = lap.lapjv(-np.maximum(likeness - least, 0), extend_cost=True, return_cost=False)[0]
    is_chosen = chosen[rows] == columns
    return rows[is_chosen], columns[is_chosen]
