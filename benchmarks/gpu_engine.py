"""The GPU engine beside a competent PyCUDA loop and beside bare CUDA graph replay, on YOLOv5n in FP16.

    python -m benchmarks.gpu_engine --timing-cache abreast.cache --stock-timing-cache stock.cache

It needs an NVIDIA GPU. Without timings from an earlier run, each of the two builds takes many minutes. Each build reads
and updates a file of its own, since TensorRT can fail on timings that were merged from several.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx

from benchmarks import baseline
from benchmarks.common import argument_parser, coco_images, reference_boxes
from engines.builds.planner import make_plan
from engines.core.errors import AbreastError, BuildError
from engines.core.payloads import Options, RawFrame
from engines.core.plan import Artifact, BuildConfig
from engines.core.tensors import Array
from engines.gpu.builder import build_engine
from engines.gpu.driver import import_pycuda
from engines.gpu.engine import GpuEngine
from engines.gpu.manifest import ENGINE_FILE
from engines.gpu.probe import gpu_identity
from engines.gpu.replay import CudaGraph
from engines.gpu.timing_cache import TimingCache
from engines.images.memory import keep_large_buffers
from engines.tasks.processor import Processor
from engines.tensorrt.building import ParsedNetwork, create_config, run_build
from engines.tensorrt.library import (
    FIRST_WITHOUT_PRECISION_FLAGS,
    NUMPY_TYPES,
    create_builder,
    create_runtime,
    import_tensorrt,
    summarize,
    take_messages,
    tensorrt_version,
)
from tests.boxes import match_images


def build_stock_engine(model: Path, timing_cache: Path) -> bytes:
    """The export as it is, with its head, in FP16 and with the builder's settings that Abreast's engine gets."""
    if tensorrt_version() >= FIRST_WITHOUT_PRECISION_FLAGS:
        raise BuildError("This TensorRT has no FP16 flag to build the baseline with. Use TensorRT 10 or older.")
    builder = create_builder()
    parsed, config = ParsedNetwork(builder, onnx.load(model)), create_config(builder)
    config.set_flag(import_tensorrt().BuilderFlag.FP16)
    cache = TimingCache(config, timing_cache)
    engine = run_build(builder, parsed, config, "the stock export in FP16", print)
    if engine is None:
        raise BuildError(
            f"TensorRT could not build the stock export ({summarize(take_messages())}). "
            "Free some memory, or run without --stock-timing-cache."
        )
    cache.save()
    return engine


class PlainEngine:
    """TensorRT as its samples drive it: pinned buffers, one stream, every tensor copied on every run."""

    def __init__(self, serialized: bytes) -> None:
        self._cuda = cuda = import_pycuda()
        self._runtime = create_runtime()
        self._engine = engine = self._runtime.deserialize_cuda_engine(serialized)
        self._context = engine.create_execution_context()
        self._stream = cuda.Stream()
        self._graph: CudaGraph | None = None
        self.host: dict[str, Array] = {}
        self._device = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = NUMPY_TYPES[engine.get_tensor_dtype(name).name]
            self.host[name] = cuda.pagelocked_zeros(tuple(engine.get_tensor_shape(name)), dtype)
            self._device[name] = cuda.mem_alloc(self.host[name].nbytes)
            self._context.set_tensor_address(name, int(self._device[name]))

    def infer(self, name: str) -> None:
        """Runs on what the caller has written into `host[name]`."""
        self._cuda.memcpy_htod_async(self._device[name], self.host[name], self._stream)
        self._enqueue()
        for output in self.host.keys() - {name}:
            self._cuda.memcpy_dtoh_async(self.host[output], self._device[output], self._stream)
        self._stream.synchronize()

    def replay(self, count: int) -> None:
        """Runs the last input again, with no copies."""
        self._graph = self._graph or CudaGraph(self._stream.handle, self._enqueue)
        for _ in range(count):
            self._graph.launch()
        self._stream.synchronize()

    def _enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream.handle):
            raise RuntimeError("TensorRT cannot start a run.")

    def close(self) -> None:
        if self._graph is not None:
            self._graph.close()
        del self._context, self._engine, self._runtime, self._stream, self._device, self.host


def detect_with_pycuda(stock: PlainEngine, frame: Array) -> Array:
    """The baseline. TensorRT decodes the head, and the host works in the pinned buffers with no copy of its own."""
    tensor = stock.host["images"]
    baseline.preprocess(frame, tensor)
    stock.infer("images")
    return baseline.postprocess(baseline.rows_from_table(stock.host["output0"]), frame.shape, *tensor.shape[2:])


def median_ms(sides: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The sides take turns, so that they share any drift. The first round is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            started = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(values[1:]) for name, values in times.items()}


def compare_frames(
    engine: GpuEngine, processor: Processor, stock: PlainEngine, frames: dict[str, Array], golden: Any, rounds: int
) -> bool:
    """Returns whether every side found the reference's boxes."""
    raw = {name: RawFrame(frame.tobytes(), frame.shape[1], frame.shape[0], "bgr") for name, frame in frames.items()}
    sides: dict[str, Callable[[], Any]] = {
        "PyCUDA loop": lambda: {name: detect_with_pycuda(stock, frame) for name, frame in frames.items()},
        "Abreast": lambda: {name: processor.run(engine, frame, Options()) for name, frame in raw.items()},
    }
    times = median_ms(sides, rounds)
    agreements = {name: match_images(golden, side(), pixels=2, score=0.03) for name, side in sides.items()}
    print(f"\nFrame in to boxes out, one at a time, mean of {len(frames)} frames:")
    for name, total in times.items():
        print(f"  {name:28}{total / len(frames):7.3f} ms  {total / times['Abreast']:5.2f}x  {agreements[name]}")
    return all(agreement.found >= 0.97 and agreement.extra <= 0.03 for agreement in agreements.values())


def keep_queue_full(engine: GpuEngine, count: int) -> None:
    slots = engine.slots
    engine.submit(slots[0])
    for index in range(1, count):
        engine.submit(slots[index % 2])
        engine.wait(slots[(index - 1) % 2])
    engine.wait(slots[(count - 1) % 2])


def compare_device(engine: GpuEngine, same: PlainEngine, stock: PlainEngine, runs: int, rounds: int) -> None:
    sides: dict[str, tuple[Callable[[int], None], Callable[[], None]]] = {
        "bare replay, same engine": (same.replay, partial(same.replay, 1)),
        "Abreast, with its copies": (partial(keep_queue_full, engine), partial(engine.run, engine.slots[0])),
        "bare replay, stock export": (stock.replay, partial(stock.replay, 1)),
    }
    queued = median_ms({name: partial(many, runs) for name, (many, _) in sides.items()}, rounds)
    alone = median_ms({name: one for name, (_, one) in sides.items()}, runs)
    print(f"\n{'Device time of a run:':30}{'queued':>10}{'launch to result':>20}")
    for name in sides:
        print(f"  {name:28}{queued[name] / runs:7.3f} ms{alone[name]:17.3f} ms")
    ours, bare = "Abreast, with its copies", "bare replay, same engine"
    for how, times in (("queued", queued), ("launch to result", alone)):
        print(f"  Abreast over bare replay of the same engine, {how}: {times[ours] / times[bare]:.3f}x")


def time_opening(artifact: Artifact, rounds: int) -> None:
    """A reload keeps the GPU from starting jobs for this long."""
    opened: list[GpuEngine] = []
    steps = {"open": lambda: opened.append(GpuEngine(artifact, slots=4)), "close": lambda: opened.pop().close()}
    times = median_ms(steps, rounds)
    print(
        f"\nBeside an open engine, another takes {times['open']:.0f} ms to open and {times['close']:.0f} ms to close."
    )


def measure(arguments: argparse.Namespace, folder: Path) -> bool:
    identity = gpu_identity()
    print(f"{identity['name']}, TensorRT {identity['tensorrt']}; YOLOv5n in FP16; one host thread; wall time.")
    model = arguments.data / "models" / "yolov5n.onnx"
    plan = make_plan(BuildConfig(path=model), "gpu", folder)
    build_engine(plan, folder, folder, timing_cache=arguments.timing_cache or folder / "timings", progress=print)
    stock_engine = build_stock_engine(model, arguments.stock_timing_cache or folder / "stock-timings")

    files = list(coco_images(arguments.data).items())[: arguments.frames]
    frames = {name: baseline.decode(data) for name, data in files}
    golden = reference_boxes(arguments.data)
    artifact = Artifact(plan=plan, folder=folder)
    context = import_pycuda().Device(0).retain_primary_context()
    context.push()
    try:
        with (
            GpuEngine(artifact, slots=2) as engine,
            closing(PlainEngine((folder / ENGINE_FILE).read_bytes())) as same,
            closing(PlainEngine(stock_engine)) as stock,
        ):
            is_right = compare_frames(engine, Processor(artifact), stock, frames, golden, arguments.rounds)
            first, second = engine.slots
            (pixels,) = first.inputs.values()
            second.inputs[pixels.spec.name].write(pixels.read())
            second.score_floor = first.score_floor
            name = next(name for name, array in same.host.items() if array.dtype == np.uint8)
            same.host[name][...] = pixels.blocks[0]
            same.infer(name)
            compare_device(engine, same, stock, arguments.runs, arguments.rounds)
            time_opening(artifact, arguments.rounds)
    finally:
        context.pop()
    return is_right


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--timing-cache", type=Path, help="keeps TensorRT's timings for Abreast's engine")
    parser.add_argument("--stock-timing-cache", type=Path, help="keeps them for the baseline's engine")
    parser.add_argument("--frames", type=int, default=80, help="how many of the COCO images to use")
    parser.add_argument("--runs", type=int, default=500, help="runs in one measurement of device time")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of which the median counts")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    keep_large_buffers()  # for both sides
    try:
        with tempfile.TemporaryDirectory() as folder:
            is_right = measure(arguments, Path(folder))
    except AbreastError as error:
        print(error, file=sys.stderr)
        return 2
    if not is_right:
        print("The boxes do not match the reference, so the times mean nothing.", file=sys.stderr)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
