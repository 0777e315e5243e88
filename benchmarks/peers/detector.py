"""What a peer runs for a request: the baseline's processing around one of two replaying engines.

The engine is kinder than the stand-in that Abreast gets: it takes FP32 and gives the head's logits in FP32, with no
layout to convert and no buffer to fill.
"""

import fcntl
import hashlib
import os
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from benchmarks import baseline

SIZE = 640
DECODERS = {"opencv": baseline.decode, "simplejpeg": partial(simplejpeg.decode_jpeg, colorspace="bgr")}


def recording_name(tensor: baseline.Array) -> str:
    return hashlib.sha256(tensor[0, :, 7::16, 7::16].tobytes()).hexdigest()[:16]


class Detector:
    def __init__(self) -> None:
        cv2.setNumThreads(1)
        folder = Path(os.environ["PEER_RECORDINGS"])
        self._run_s = float(os.environ["PEER_REPLAY_MS"]) / 1000
        self._recordings = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        self._tensor = np.empty((1, 3, SIZE, SIZE), np.float32)
        self._cores = [(folder / f"core{number}.lock").open("w") for number in range(2)]
        self._turn = os.getpid()
        self._decode = DECODERS[os.environ.get("PEER_DECODER", "opencv")]

    def detect(self, data: bytes) -> baseline.Array:
        frame = self._decode(data)
        baseline.preprocess(frame, self._tensor)
        name = recording_name(self._tensor)
        self._occupy_a_core()
        levels = [self._recordings[f"{name}-{level}"] for level in range(len(baseline.ANCHORS))]
        return baseline.postprocess(baseline.rows_from_logits(levels, SIZE), frame.shape, SIZE, SIZE).astype(np.float32)

    def _occupy_a_core(self) -> None:
        """Any number of instances share the two cores: a free one if there is one."""
        for core in self._cores:
            try:
                fcntl.flock(core, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                pass
        else:
            self._turn += 1
            core = self._cores[self._turn % 2]
            fcntl.flock(core, fcntl.LOCK_EX)
        time.sleep(self._run_s)
        fcntl.flock(core, fcntl.LOCK_UN)
