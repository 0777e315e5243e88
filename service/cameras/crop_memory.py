"""What a pipeline's other models said of each track, so that they need not look at it in every frame."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from service.cameras.tracking import LONGEST_GAP_S, ReplyDetection

_GROWTH = 1.5  # of a box's area. An object that has come into view or nearer is worth another look


class _Remembered(NamedTuple):
    result: dict[str, Any]
    at: float
    area: float


class CropMemory:
    """For each frame, call `skips` after the tracker and before the crops, and `fill` after the crops."""

    def __init__(self, models: Collection[str], conf: float, refresh_s: float = 1.0) -> None:
        self._models = tuple(models)
        self._conf = conf
        self._refresh_s = refresh_s
        # By track and class, since the class decides which models get the crop; then by model.
        self._recent: dict[tuple[int, int], dict[str, _Remembered]] = {}
        self._older: dict[tuple[int, int], dict[str, _Remembered]] = {}  # dropped at the next sweep, unless seen again
        self._sweep_at = 0.0

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)

    def skips(self, detections: list[ReplyDetection], at: float) -> Mapping[int, Collection[str]]:
        """By index of detection, the models that need not see it. None sees a weak one, which is mostly hidden."""
        skipped: dict[int, Collection[str]] = {}
        for index, detection in enumerate(detections):
            if detection["score"] < self._conf:
                skipped[index] = self._models
            elif "track_id" in detection:
                least_area = _area(detection) / _GROWTH
                skipped[index] = [
                    model
                    for model, known in self._of(detection).items()
                    if at - known.at < self._refresh_s and known.area >= least_area
                ]
        return skipped

    def fill(self, detections: list[ReplyDetection], at: float) -> None:
        """Remembers this frame's results. Where a track has none, adds its last, with `age_ms`."""
        for detection in detections:
            if "track_id" not in detection:
                continue
            remembered, crops = self._of(detection), detection.get("crops", {})
            for model, result in crops.items():
                remembered[model] = _Remembered(result, at, _area(detection))
            for model, known in remembered.items():
                if model not in crops:
                    crops[model] = {**known.result, "age_ms": round(1000 * max(at - known.at, 0.0), 1)}
            if crops:
                detection["crops"] = crops
        if at >= self._sweep_at:
            self._older, self._recent, self._sweep_at = self._recent, {}, at + LONGEST_GAP_S

    def _of(self, detection: ReplyDetection) -> dict[str, _Remembered]:
        key = detection["track_id"], detection["class_id"]
        if key not in self._recent:
            self._recent[key] = self._older.pop(key, {})
        return self._recent[key]


def _area(detection: ReplyDetection) -> float:
    x1, y1, x2, y2 = detection["box"]
    return float((x2 - x1) * (y2 - y1))
