"""The process behind a ProcessExecutor."""

import statistics
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from engines.builds.batch_times import run_sizes, time_batches
from engines.builds.loading import open_engine
from engines.core.engine import Engine, Slot
from engines.core.errors import AbreastError
from engines.core.payloads import EncodedImage, Options, PixelFormat, RawFrame
from engines.images.memory import keep_large_buffers
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload, time_stages
from service.models.placement import Placement
from service.models.stages import has_own_engine
from service.processes.channel import Channel
from service.telemetry.board import Board
from service.telemetry.hardware import describe_hardware
from service.tools.profiler.executors import RunSpan
from service.tools.profiler.replicas import WarmUp

DEVICE_TIMEOUT_S = 10.0
TIMED_RUNS, TIMING_BUDGET_S = 15, 1.5
CROP_SIDE = 128
FRAME_SIZES = ((640, 360), (1920, 1080))


def main(channel: Channel) -> None:
    placements, board, image, timeout_s = channel.receive()
    keep_large_buffers()  # as a lane does
    try:
        with ExitStack() as stack:
            own = [placed for placed in placements if has_own_engine(placed)]
            engines = {
                placed.name: stack.enter_context(
                    open_engine(placed.artifact, placed.device, timeout_s=timeout_s or DEVICE_TIMEOUT_S)
                )
                for placed in own
            }
            channel.send({placed.replica: _warm_up(placed, engines[placed.name], board, image) for placed in own})
            work = {name: (engine, 0) for name, engine in engines.items()}
            for placed in (placed for placed in placements if not has_own_engine(placed)):
                work[placed.name] = (engines[placed.whole.name], placed.segment)
            _obey(channel, work)
    except AbreastError as error:
        channel.send(error)


def _obey(channel: Channel, work: dict[str, tuple[Engine, int]]) -> None:
    """`work` has the engine and the segment of each model."""
    commands: SimpleQueue[Sequence[Any]] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                commands.put(channel.receive())

    threading.Thread(target=listen, daemon=True).start()
    while (command := commands.get())[0] == "start":
        _, model, period_s, inputs = command
        engine, segment = work[model]
        engine.slots[0].segment = segment
        runs, ending = _repeat(engine, engine.slots[:inputs], period_s, commands)
        if ending == "close":
            return
        channel.send(runs)


def _repeat(
    engine: Engine, slots: Sequence[Slot], period_s: float, commands: "SimpleQueue[Sequence[Any]]"
) -> tuple[list[RunSpan], str]:
    """Runs the loaded slots until the next command, and gives that too."""
    runs = []
    while True:
        started = time.monotonic()
        engine.submit_batch(slots)
        engine.wait(slots[0])
        ended = time.monotonic()
        runs.append(RunSpan(started, ended))
        if period_s or not commands.empty():
            with suppress(Empty):
                return runs, commands.get(timeout=max(0.0, started + period_s - ended))[0]


def _warm_up(placed: Placement, engine: Engine, board: Board, image: bytes | None) -> WarmUp:
    """Leaves the sample in the engine's slots."""
    plan, processor = placed.artifact.plan, Processor(placed.artifact, reduced_decode=placed.config.reduced_decode)
    payload = EncodedImage(image) if image is not None and plan.image is not None else sample_payload(plan)
    crop_s, slot = None, engine.slots[0]
    if plan.image is not None:
        crop_s = _time_pixels(processor, slot, CROP_SIDE, CROP_SIDE, "rgb")
    sizes = FRAME_SIZES if plan.image else ()
    frame_s = tuple((size[0] * size[1] / 1e6, _time_pixels(processor, slot, *size, "nv12")) for size in sizes)
    time_stages(processor, engine, payload, 1, TIMING_BUDGET_S)  # a first run is slow, and says nothing of the next
    times = time_stages(processor, engine, payload, TIMED_RUNS, TIMING_BUDGET_S)._replace(batch_s=time_batches(engine))
    hardware = describe_hardware(placed.device, board, _gpu_name() if placed.device.kind == "gpu" else None)
    return WarmUp(times, crop_s, run_sizes(engine)[1:], hardware.name, hardware.stand_in, frame_s)


def _time_pixels(processor: Processor, slot: Slot, width: int, height: int, pixel_format: PixelFormat) -> float:
    """A crop and a camera's frame are decoded already."""
    pixels = np.random.default_rng(0).bytes(width * height * 3 // (2 if pixel_format == "nv12" else 1))
    frame, times = RawFrame(pixels, width, height, pixel_format), []
    for _ in range(TIMED_RUNS):
        began = time.monotonic()
        processor.load(processor.prepare(frame), slot, Options())
        times.append(time.monotonic() - began)
    return statistics.median(times)


def _gpu_name() -> str | None:
    from engines.gpu.probe import gpu_identity

    return gpu_identity().get("name")
