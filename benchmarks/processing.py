"""Pre-processing, head decoding and NMS beside a competent user's NumPy and OpenCV, and how their cost grows.

    python -m benchmarks.processing [--data FOLDER]

All of it runs on the CPU. The DLA's buffers are ordinary memory in the DLA's layouts, handled as if it were uncached.
ONNX Runtime computes the network from each side's own input buffer, outside the timings.
"""

import mmap
import platform
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks import baseline
from benchmarks.common import argument_parser, coco_images, reference_boxes
from engines.builds.planner import make_plan
from engines.core.engine import Slot
from engines.core.payloads import EncodedImage, Options, Payload, RawFrame
from engines.core.plan import DEVICE_GRAPH_FILE, Artifact, BuildConfig, ImageInput, TensorSpec
from engines.core.tensors import Array, TensorBuffer
from engines.cpu.session import open_session
from engines.images import kernels
from engines.images.compiled import choose_writer
from engines.images.fitting import fit_payload
from engines.images.header import read_header
from engines.images.memory import POOLED_FROM_BYTES, BufferPool, keep_large_buffers
from engines.tasks.processor import Processor
from tests.boxes import Agreement, box_rows, match_boxes
from tests.numpy_processor import numpy_processor

ROUNDS = 5
ORDER = random.Random(1)
SIZE = 640
EVALUATION = Options(conf=0.001, iou=0.6, multi_label=True)
FRAME_SIZES = [(640, 480), (1280, 720), (1920, 1080), (3840, 2160)]
RESNET = ImageInput(
    height=224, width=224, fit="crop", resize=235, interpolation="bicubic", mean=baseline.MEAN, std=baseline.STD
)
RESNET_INPUTS = {
    "DLA INT8": {"dtype": "int8", "layout": "dla_hwc4", "scale": 2.64 / 127},
    "DLA FP16": {"dtype": "float16", "layout": "dla_hwc4"},
    "GPU bytes": {"dtype": "uint8", "layout": "hwc"},
    "CPU FP32": {"dtype": "float32"},
}


def cpu_ms(steps: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median CPU time of each step. They take turns in a changing order, so that the caches favour none."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name, step in ORDER.sample(list(steps.items()), len(steps)):
            start = time.thread_time()
            step()
            times[name].append(1000 * (time.thread_time() - start))
    return {name: statistics.median(times[name]) for name in steps}


def mean_ms(timings: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.mean(timing[name] for timing in timings) for name in timings[0]}


class Abreast:
    """The product's processor for one kind of buffer."""

    def __init__(
        self, model: Path, folder: Path, target: str, *, int8_input: bool = False, compiled: bool = True
    ) -> None:
        plan = make_plan(BuildConfig(path=model), target, folder)
        if int8_input:
            # As an INT8 build has it: quantised pixels in, and head convolutions that stay FP16.
            inputs = tuple(spec.model_copy(update={"dtype": "int8", "scale": 1 / 127}) for spec in plan.inputs)
            plan = plan.model_copy(update={"inputs": inputs})
        self.artifact = Artifact(plan=plan, folder=folder)
        self.processor = Processor(self.artifact) if compiled else numpy_processor(self.artifact)
        self._network = open_session(folder / DEVICE_GRAPH_FILE)
        buffers = [
            {spec.name: replace(TensorBuffer.allocate(spec), uncached=target == "dla") for spec in specs}
            for specs in (plan.inputs, plan.outputs)
        ]
        self._slot = Slot(*buffers)

    def before(self, payload: Payload, options: Options) -> None:
        self._prepared = self.processor.prepare(payload)
        self.processor.load(self._prepared, self._slot, options)

    def network(self) -> None:
        outputs = self._slot.outputs
        values = self._network.run(list(outputs), {name: buffer.read() for name, buffer in self._slot.inputs.items()})
        for buffer, value in zip(outputs.values(), values, strict=True):
            buffer.write(value)

    def after(self, options: Options) -> object:
        return self.processor.finish(self._prepared, self._slot, options)


class Baseline:
    """It is given FP32 NCHW both ways, so it has no DLA layout to convert."""

    def __init__(self, model: Path) -> None:
        self._network = open_session(baseline.cut_at_the_head(model))
        self._tensor = np.empty((1, 3, SIZE, SIZE), np.float32)

    def before(self, payload: Payload, options: Options) -> None:
        if isinstance(payload, RawFrame):
            frame = np.frombuffer(payload.data, np.uint8).reshape(payload.height, payload.width, 3)
        else:
            frame = baseline.decode(payload.data)
        self._shape = frame.shape
        baseline.preprocess(frame, self._tensor)

    def network(self) -> None:
        self._logits = self._network.run(None, {"images": self._tensor})

    def after(self, options: Options) -> Array:
        rows = baseline.rows_from_logits(self._logits, SIZE, options.conf)
        settings = {"conf": options.conf, "iou": options.iou, "multi_label": options.multi_label}
        return baseline.postprocess(rows, self._shape, SIZE, SIZE, **settings)


@dataclass
class Side:
    """A contestant, and how near the reference its boxes must come."""

    name: str
    steps: Abreast | Baseline
    pixels: float = 1
    score: float = 0.01
    share: float = 0.99
    agreement: Agreement = field(default_factory=Agreement)

    def is_right(self) -> bool:
        return self.agreement.found >= self.share and self.agreement.extra <= 1 - self.share


def bgr_frame(pixels: Array) -> RawFrame:
    return RawFrame(pixels.tobytes(), pixels.shape[1], pixels.shape[0], "bgr")


def compare(sides: list[Side], files: dict[str, bytes], golden: dict[str, list]) -> bool:
    options, timings = Options(), []
    for name, data in files.items():
        frame = bgr_frame(baseline.decode(data))
        steps = {}
        for side in sides:
            side.steps.before(frame, options)
            side.steps.network()
            boxes = side.steps.after(options)
            side.agreement += match_boxes(golden[name], boxes, pixels=side.pixels, score=side.score)
            steps[f"{side.name} in"] = partial(side.steps.before, frame, options)
            steps[f"{side.name} out"] = partial(side.steps.after, options)
        steps["decode"] = partial(baseline.decode, data)
        steps["header"] = partial(read_header, data)
        steps["prepare"] = partial(sides[-1].steps.processor.prepare, EncodedImage(data))
        timings.append(cpu_ms(steps, rounds=3))
    ms = mean_ms(timings)
    total = {side.name: ms[f"{side.name} in"] + ms[f"{side.name} out"] for side in sides}
    print(f"\nDecoded frame to input, and head logits to boxes: ms an image over {len(files)} COCO images")
    print(f"{'':16}{'in':>7}{'out':>7}{'both':>7}{'faster':>8}  boxes against the reference")
    for side in sides:
        print(
            f"{side.name:16}{ms[f'{side.name} in']:7.2f}{ms[f'{side.name} out']:7.2f}{total[side.name]:7.2f}"
            f"{total['baseline'] / total[side.name]:7.2f}x  {side.agreement} within {side.pixels} px and {side.score}: "
            f"{'right' if side.is_right() else 'WRONG'}"
        )
    print(f"A bare JPEG decode takes {ms['decode']:.2f} ms and reading its header {1000 * ms['header']:.0f} us.")
    for side in sides[1:]:
        decodes = (ms["prepare"] + total[side.name]) / ms["decode"]
        print(f"{side.name}: JPEG to boxes without the network is {decodes:.2f}x a bare decode")
    return all(side.is_right() for side in sides)


def grow_confidence(theirs: Baseline, ours: Abreast, files: list[bytes]) -> bool:
    settings = {f"conf {conf}": Options(conf=conf) for conf in (0.25, 0.05, 0.01, 0.001)}
    settings["conf 0.001, several labels"] = EVALUATION
    timings, agreements = defaultdict(list), defaultdict(Agreement)
    for data in files:
        for steps in (theirs, ours):
            steps.before(EncodedImage(data), EVALUATION)
            steps.network()
        for name, options in settings.items():
            expected = theirs.after(options)
            agreements[name] += match_boxes(expected, box_rows(ours.after(options)), pixels=2, score=0.03)
            timings[name].append(
                cpu_ms({"baseline": partial(theirs.after, options), "ours": partial(ours.after, options)}, 3)
            )
    print(f"\nHead logits to boxes by confidence: ms an image over {len(files)} images")
    print(f"{'':28}{'baseline':>9}{'DLA FP16':>9}{'faster':>8}  boxes against the baseline's, within 2 px and 0.03")
    for name in settings:
        ms = mean_ms(timings[name])
        print(f"{name:28}{ms['baseline']:9.2f}{ms['ours']:9.2f}{ms['baseline'] / ms['ours']:7.2f}x  {agreements[name]}")
    return all(agreement.found >= 0.97 and agreement.extra <= 0.03 for agreement in agreements.values())


def grow_frames(theirs: Baseline, ours: Abreast, files: list[bytes]) -> None:
    reduced = Processor(ours.artifact, reduced_decode=True)
    slot = Slot({spec.name: replace(TensorBuffer.allocate(spec), uncached=True) for spec in reduced.plan.inputs}, {})
    options = Options()

    def load_reduced(payload: Payload) -> None:
        reduced.load(reduced.prepare(payload), slot, options)

    print(f"\nPayload to DLA FP16 input by size: ms an image over {len(files)} enlarged images")
    for size in FRAME_SIZES:
        timings = []
        for data in files:
            pixels = cv2.resize(baseline.decode(data), size, interpolation=cv2.INTER_CUBIC)
            jpeg = EncodedImage(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
            luma, chroma = np.split(cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420).ravel(), [size[0] * size[1]])
            nv12 = RawFrame(luma.tobytes() + chroma.reshape(2, -1).T.tobytes(), *size, "nv12")
            steps = {
                "bare decode": partial(baseline.decode, jpeg.data),
                "baseline": partial(theirs.before, jpeg, options),
                "JPEG": partial(ours.before, jpeg, options),
                "JPEG reduced": partial(load_reduced, jpeg),
                "BGR frame": partial(ours.before, bgr_frame(pixels), options),
                "NV12 frame": partial(ours.before, nv12, options),
            }
            timings.append(cpu_ms(steps, 3))
        ms = mean_ms(timings)
        if size == FRAME_SIZES[0]:
            print(" " * 10 + "".join(f"{name:>14}" for name in ms))
        print(f"{size[0]:>5}x{size[1]:<4}" + "".join(f"{value:14.2f}" for value in ms.values()))


def compare_classifier(files: list[bytes]) -> bool:
    specs = {name: TensorSpec(name="image", shape=(1, 3, 224, 224), **kind) for name, kind in RESNET_INPUTS.items()}
    buffers = {name: replace(TensorBuffer.allocate(spec), uncached="DLA" in name) for name, spec in specs.items()}
    writers = {name: choose_writer(kernels.library(), RESNET, spec) for name, spec in specs.items()}
    tensor, worst = np.empty((1, 3, 224, 224), np.float32), 0.0

    def load(name: str, frame: RawFrame) -> None:
        writers[name].write(fit_payload(frame, RESNET), buffers[name])

    print(f"\nDecoded frame to ResNet-18's input: ms an image over {len(files)} images, and how many times faster")
    print(f"{'':10}{'baseline':>9}" + "".join(f"{name:>14}" for name in specs))
    for size in (None, (640, 360), (1920, 1080)):
        timings = []
        for data in files:
            pixels = baseline.decode(data)
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC) if size else pixels
            frame = bgr_frame(pixels)
            shared = np.frombuffer(frame.data, np.uint8).reshape(pixels.shape)  # so that the caches favour neither
            steps = {"baseline": partial(baseline.preprocess_for_classifier, shared, tensor, RESNET.resize)}
            timings.append(cpu_ms(steps | {name: partial(load, name, frame) for name in specs}, 3))
            worst = max(worst, np.abs(buffers["CPU FP32"].read() - tensor).max())
        ms = mean_ms(timings)
        cells = "".join(f"{ms[name]:8.2f}{ms['baseline'] / ms[name]:5.1f}x" for name in specs)
        print(f"{'x'.join(map(str, size)) if size else 'COCO':10}{ms['baseline']:9.2f}{cells}")
    right = worst < 1e-5  # one level is 0.017
    print(f"The FP32 input differs from the baseline's by at most {worst:.1g}: {'right' if right else 'WRONG'}")
    return right


def measure_buffers() -> None:
    """Must come first, since glibc adapts to the buffers that a process has freed."""
    pool = BufferPool()

    def fresh(size: int) -> None:
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            np.frombuffer(memory, np.uint8).fill(1)

    def allocated(size: int) -> None:
        for buffer in [np.empty(size, np.uint8) for _ in range(3)]:
            buffer.fill(1)

    def pooled(size: int) -> None:
        with pool.borrow((size,)) as first, pool.borrow((size,)) as second, pool.borrow((size,)) as third:
            for buffer in (first, second, third):
                buffer.fill(1)

    sizes = [kilobytes << 10 for kilobytes in (16, 128, 256, 512, 1024, 8192)]

    def row(name: str, step: Callable[[int], None], buffers: int) -> None:
        costs = [1000 * cpu_ms({name: partial(step, size)}, 41)[name] / buffers for size in sizes]
        print(f"{name:32}" + "".join(f"{cost:9.1f}" for cost in costs))

    print(f"\nTaking and filling three buffers: us each. The pool serves {POOLED_FROM_BYTES >> 10} kB and up")
    print(" " * 32 + "".join(f"{size >> 10:>6} kB" for size in sizes))
    row("fresh pages", fresh, 1)
    row("allocator", allocated, 3)
    row("pool", pooled, 3)
    keep_large_buffers()
    row("allocator, keeping large buffers", allocated, 3)


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    model = data / "models" / "yolov5n.onnx"
    print(
        f"CPU time of one thread on {platform.machine()}; no DLA ran. Python {platform.python_version()}, "
        f"NumPy {np.__version__}, OpenCV {cv2.__version__}; YOLOv5n at {SIZE}."
    )
    print(kernels.absence() or "The compiled kernels are in use, except in the rows named NumPy.")
    measure_buffers()  # both sides then run with large buffers kept
    files, golden = coco_images(data), reference_boxes(data)
    with tempfile.TemporaryDirectory() as folder:
        theirs, fp16 = Baseline(model), Abreast(model, Path(folder, "fp16"), "dla")
        numpy_only = partial(Abreast, model, compiled=False)
        sides = [
            Side("baseline", theirs),
            Side("DLA INT8", Abreast(model, Path(folder, "int8"), "dla", int8_input=True), 2, 0.03, 0.97),
            Side("DLA FP16", fp16, 2, 0.03, 0.97),
            Side("CPU FP32", Abreast(model, Path(folder, "cpu"), "cpu")),
            Side("NumPy INT8", numpy_only(Path(folder, "numpy-int8"), "dla", int8_input=True), 2, 0.03, 0.97),
            Side("NumPy FP16", numpy_only(Path(folder, "numpy-fp16"), "dla"), 2, 0.03, 0.97),
            Side("NumPy FP32", numpy_only(Path(folder, "numpy-cpu"), "cpu")),
        ]
    right = compare(sides, files, golden)
    right &= grow_confidence(theirs, fp16, list(files.values())[::5])
    grow_frames(theirs, fp16, list(files.values())[::20])
    right &= compare_classifier(list(files.values())[::2])
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
