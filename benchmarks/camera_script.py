"""What a competent user writes for several cameras with OpenCV, TensorRT and PyCUDA: a thread for each.

Each thread has its own engines, stream and pinned buffers, and waits once for the detector and once for all of a
frame's crops. A thread that is behind skips to the newest frame. The heavy calls all give up the GIL.
"""

import json
import math
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks import baseline
from engines.gpu.driver import import_pycuda
from engines.tensorrt.library import create_runtime


class Runner:
    """An engine with the input "images" and one output, in FP32, and buffers for `count` runs."""

    def __init__(self, serialized: bytes, cuda: Any, stream: Any, count: int) -> None:
        self._runtime = create_runtime()
        self._engine = engine = self._runtime.deserialize_cuda_engine(serialized)
        self._cuda, self._stream, self._context = cuda, stream, engine.create_execution_context()
        names = sorted(map(engine.get_tensor_name, range(2)), key=lambda name: name != "images")
        shapes = [(count, *engine.get_tensor_shape(name)) for name in names]
        self.inputs, self.outputs = (cuda.pagelocked_zeros(shape, np.float32) for shape in shapes)
        self._device = [cuda.mem_alloc(each[0].nbytes) for each in (self.inputs, self.outputs)]
        for name, memory in zip(names, self._device, strict=True):
            self._context.set_tensor_address(name, int(memory))

    def __del__(self) -> None:
        del self._context, self._engine, self._runtime  # TensorRT wants this order

    def enqueue(self, index: int) -> None:
        self._cuda.memcpy_htod_async(self._device[0], self.inputs[index], self._stream)
        if not self._context.execute_async_v3(self._stream.handle):
            raise RuntimeError("TensorRT cannot start a run.")
        self._cuda.memcpy_dtoh_async(self.outputs[index], self._device[1], self._stream)


class Analyser:
    def __init__(self, engines: Sequence[bytes], cuda: Any, most_crops: int, least_side: int, resize: int) -> None:
        self._stream, self._least_side, self._resize = cuda.Stream(), least_side, resize
        self._detector, self._classifier = (
            Runner(engine, cuda, self._stream, count) for engine, count in zip(engines, (1, most_crops), strict=True)
        )

    def __call__(self, frame: baseline.Array) -> list[dict[str, Any]]:
        detector, classifier = self._detector, self._classifier
        baseline.preprocess(frame, detector.inputs[0])
        detector.enqueue(0)
        self._stream.synchronize()
        rows = baseline.postprocess(
            baseline.rows_from_table(detector.outputs[0]), frame.shape, *detector.inputs.shape[3:]
        )
        detections, cropped = [{"box": row[:4], "score": row[4], "class_id": int(row[5])} for row in rows.tolist()], []
        for detection in detections:
            x1, y1, x2, y2 = detection["box"]
            crop = frame[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)]
            if min(crop.shape[:2]) >= self._least_side and len(cropped) < len(classifier.inputs):
                baseline.preprocess_for_classifier(crop, classifier.inputs[len(cropped)], self._resize)
                classifier.enqueue(len(cropped))  # it runs while the next is prepared
                cropped.append(detection)
        self._stream.synchronize()
        for detection, logits in zip(cropped, classifier.outputs[:, 0], strict=False):
            scores, best = np.exp(logits - logits.max()), int(logits.argmax())
            detection["crops"] = {"class_id": best, "score": float(scores[best] / scores.sum())}
        return detections


def watch(clip: Path, analyse: Analyser, fps: float, begins: float, ends: float) -> list[tuple[float, float, int]]:
    """Plays a clip as a camera would send it. Of each result: its frame's arrival, its age, and its number of crops."""
    video, results = cv2.VideoCapture(str(clip), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]), []
    for number in range(int((ends - begins) * fps)):
        arrived = begins + number / fps
        time.sleep(max(0.0, arrived - time.time()))
        if not video.grab():
            video.set(cv2.CAP_PROP_POS_FRAMES, 0)
            video.grab()
        if time.time() < arrived + 1 / fps:  # else a newer frame has come
            json.dumps(detections := analyse(video.retrieve()[1]))
            results.append((arrived, time.time() - arrived, sum("crops" in each for each in detections)))
        elif time.time() > ends:
            break
    return results


def run(
    engine_files: Sequence[Path], clips: Sequence[Path], fps: float, seconds: float, settling_s: float, **crops: int
) -> tuple[float, list[tuple[float, float, int]], float]:
    """A camera for each clip. Returns when the measured time began, all results, and the cores that it kept busy."""
    cv2.setNumThreads(1)
    (cuda := import_pycuda()).init()
    context = cuda.Device(0).retain_primary_context()
    engines, loading = [each.read_bytes() for each in engine_files], threading.Lock()
    results: list[tuple[float, float, int]] = []
    failures: list[BaseException] = []
    begins: list[float] = []
    together, rng = threading.Barrier(len(clips) + 1, lambda: begins.append(time.time())), random.Random(1)

    def camera(clip: Path, phase: float) -> None:
        context.push()
        try:
            with loading:
                analyse = Analyser(engines, cuda, **crops)
            together.wait()
            results.extend(watch(clip, analyse, fps, begins[0] + phase / fps, begins[0] + settling_s + seconds + 0.5))
            del analyse
        except BaseException as error:
            failures.append(error)
            together.abort()
        finally:
            context.pop()

    threads = [threading.Thread(target=camera, args=(clip, rng.random())) for clip in clips]
    for thread in threads:
        thread.start()
    with suppress(threading.BrokenBarrierError):
        together.wait()
    before = time.process_time()
    for thread in threads:
        thread.join()
    cores = (time.process_time() - before) / (settling_s + seconds + 0.5)
    if failures:
        raise failures[0]
    return begins[0] + settling_s, results, cores
