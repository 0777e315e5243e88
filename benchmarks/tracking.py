"""The tracker's accuracy on two sequences of MOT15, and what tracking a frame costs the front.

python -m benchmarks.tracking [--data FOLDER]
"""

import sys
import time

import numpy as np

from benchmarks.common import argument_parser, machine, print_checks
from service.cameras.crop_memory import CropMemory
from service.cameras.tracking import ObjectTracker, without_strays
from tests import mot15

SORT_MOTA = 0.627  # on TUD-Campus with the same detections, by its README


def crowd(count: int, frames: int) -> list[list[dict]]:
    """Boxes that drift over a 720p frame. One in ten is missed, and one in ten is weak."""
    random = np.random.default_rng(0)
    corners, speeds = random.uniform(0, (1280, 720), (count, 2)), random.normal(0, 2, (count, 2))
    sizes = random.uniform(30, 120, (count, 2))
    scenes = []
    for frame in range(frames):
        boxes = np.hstack([corners, corners + sizes]) + np.tile(frame * speeds, 2) + random.normal(0, 1, (count, 4))
        scores = random.choice([0, 0.15, 0.8], count, p=[0.1, 0.1, 0.8]).tolist()
        scenes.append([{"box": b, "score": s, "class_id": 0} for b, s in zip(boxes.tolist(), scores, strict=True) if s])
    return scenes


def microseconds_a_frame(count: int) -> float:
    scenes, tracker, memory = crowd(count, 300), ObjectTracker(), CropMemory(["kinds"], 0.25)
    began = time.thread_time()
    for frame, detections in enumerate(scenes):
        tracker.update(detections, frame / 15, 0.25)
        skips = memory.skips(detections, frame / 15)
        for index, detection in enumerate(detections):
            if not skips.get(index):
                detection["crops"] = {"kinds": {"classes": []}}
        memory.fill(without_strays(detections, 0.25), frame / 15)
    return 1e6 * (time.thread_time() - began) / len(scenes)


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    print(machine())
    uneven = set(np.flatnonzero(np.random.default_rng(0).random(200) < 1 / 3))
    ways = {"track_box": {}, "box": {"key": "box"}, "a random third of the frames": {"analysed": uneven.__contains__}}
    for sequence in mot15.SEQUENCES:
        for way, how in ways.items():
            scores = mot15.score(data, sequence, **how)
            print(f"{sequence}, {way}:", ", ".join(f"{name} {value:.3g}" for name, value in scores.items()))
    for count in (0, 3, 10, 30, 100, 300):
        print(f"{count} objects: {min(microseconds_a_frame(count) for _ in range(3)):.0f} us of CPU a frame")
    return print_checks({"MOTA on TUD-Campus is at least SORT's": mot15.score(data, "TUD-Campus")["mota"] >= SORT_MOTA})


if __name__ == "__main__":
    sys.exit(main())
