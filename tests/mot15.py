"""The tracker's scores on two sequences of MOT15, by motmetrics, whose wheel has their ground truth."""

from pathlib import Path

import motmetrics
import numpy as np

from service.cameras.tracking import ObjectTracker

SEQUENCES = ("TUD-Campus", "TUD-Stadtmitte")
FRAMES_PER_S = 25
PAPER_CONF = 0.6


def _overlaps(truth, found):
    """As left, top, width and height. motmetrics' own function needs NumPy 1."""
    return motmetrics.distances.boxiou(truth[:, None], found[None])


def score(data: Path, sequence: str, analysed=lambda frame: True, key="track_box") -> dict[str, float]:
    """Of the detections that have a track, by their box of that key, in the frames that are analysed."""
    truth = np.loadtxt(Path(motmetrics.__file__).parent / "data" / sequence / "gt.txt", delimiter=",")
    detected = np.loadtxt(data / "tracking" / f"{sequence}-detections.txt", delimiter=",")
    tracker, tally = ObjectTracker(), motmetrics.MOTAccumulator(auto_id=True)
    for frame in filter(analysed, range(1, int(truth[:, 0].max()) + 1)):
        rows, people = detected[detected[:, 0] == frame], truth[truth[:, 0] == frame]
        detections = [{"box": [x, y, x + w, y + h], "score": s, "class_id": 0} for x, y, w, h, s in rows[:, 2:7]]
        tracker.update(detections, frame / FRAMES_PER_S, PAPER_CONF)
        tracked = [each for each in detections if "track_id" in each]
        corners = np.array([each[key] for each in tracked]).reshape(-1, 4)
        overlaps = _overlaps(people[:, 2:6], np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]))
        tally.update(
            people[:, 1], [each["track_id"] for each in tracked], np.where(overlaps >= 0.5, 1 - overlaps, np.nan)
        )
    names = ["mota", "idf1", "num_switches", "num_false_positives", "num_misses"]
    return motmetrics.metrics.create().compute(tally, metrics=names, return_dataframe=False)
