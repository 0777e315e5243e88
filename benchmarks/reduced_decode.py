"""What decoding large JPEGs at reduced scale costs in mAP and saves in time, on COCO images enlarged to camera sizes.

    python -m benchmarks.reduced_decode [--data FOLDER]

YOLOv5n runs on the CPU. Enlarged images have no fine detail, so a real camera's frames may differ.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks import baseline
from benchmarks.common import argument_parser
from benchmarks.processing import EVALUATION
from engines.builds.planner import make_plan
from engines.core.payloads import EncodedImage
from engines.core.plan import Artifact, BuildConfig
from engines.cpu.engine import CpuEngine
from engines.images.memory import keep_large_buffers
from engines.tasks.processor import Processor

LONG_SIDES = (1920, 3840)


def enlarged(path: Path, long_side: int) -> EncodedImage:
    pixels = baseline.decode(path.read_bytes())
    factor = long_side / max(pixels.shape)
    pixels = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC)
    return EncodedImage(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())


def score(processor: Processor, engine: CpuEngine, truth: COCO, payloads: dict[int, EncodedImage]) -> str:
    categories, rows, seconds = np.array(sorted(truth.cats)), [], 0.0
    slot = engine.slots[0]
    for image_id, payload in payloads.items():
        start = time.thread_time()
        prepared = processor.prepare(payload)
        seconds += time.thread_time() - start
        processor.load(prepared, slot, EVALUATION)
        engine.run(slot)
        result = processor.finish(prepared, slot, EVALUATION)
        image = truth.imgs[image_id]
        boxes = result.boxes * ([image["width"] / result.width, image["height"] / result.height] * 2)
        boxes[:, 2:] -= boxes[:, :2]
        rows.append(
            np.column_stack([np.full(len(boxes), image_id), boxes, result.scores, categories[result.class_ids]])
        )
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(np.concatenate(rows)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return f"{evaluation.stats[1]:9.4f}{evaluation.stats[0]:10.4f}{1000 * seconds / len(payloads):22.1f}"


def main() -> None:
    parser = argument_parser(__doc__)
    data = parser.parse_args().data
    model = data / "models" / "yolov5n.onnx"
    keep_large_buffers()
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data / "coco" / "instances.json")
    print(f"YOLOv5n in FP32 on the CPU, {len(truth.imgs)} COCO images; CPU time of one thread")
    print(f"{'long side':>9}{'decode':>9}{'mAP50':>9}{'mAP50-95':>10}{'decode and resize, ms':>22}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        artifact = Artifact(plan=make_plan(BuildConfig(path=model), "cpu", folder), folder=folder)
        with CpuEngine(artifact) as engine:
            for side in LONG_SIDES:
                payloads = {
                    key: enlarged(data / "coco" / "images" / image["file_name"], side)
                    for key, image in truth.imgs.items()
                }
                for reduced in (False, True):
                    figures = score(Processor(artifact, reduced_decode=reduced), engine, truth, payloads)
                    print(f"{side:9}{'reduced' if reduced else 'full':>9}{figures}")


if __name__ == "__main__":
    main()
