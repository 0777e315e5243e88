"""The process behind a ProcessExecutor."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from engines.builds.loading import open_engine
from engines.core.engine import Engine
from engines.core.errors import AbreastError
from engines.core.payloads import EncodedImage, Options
from engines.images.header import read_header
from engines.images.memory import keep_large_buffers
from engines.tasks.processor import Processor, sample_payload
from service.admission.interface import deadline_of
from service.models.placement import Placement
from service.models.registry import host_bytes
from service.processes.channel import Channel
from service.telemetry.board import Board
from service.telemetry.hardware import describe_hardware
from service.tools.profiler.executors import LoadedReplica, Run

DEVICE_TIMEOUT_S = 10.0
STAGE_RUNS, STAGE_SECONDS = 15, 0.5  # a stage is timed until either is reached


def main(channel: Channel) -> None:
    placements, board, image, timeout_s = channel.receive()
    keep_large_buffers()  # as a lane does
    try:
        with ExitStack() as stack:
            engines = {
                placed.name: stack.enter_context(
                    open_engine(placed.artifact, placed.device, timeout_s=timeout_s or DEVICE_TIMEOUT_S)
                )
                for placed in placements
            }
            channel.send([_warm_up(placed, engines[placed.name], board, image) for placed in placements])
            _obey(channel, engines)
    except AbreastError as error:
        channel.send(error)


def _obey(channel: Channel, engines: dict[str, Engine]) -> None:
    commands: SimpleQueue[Sequence[Any]] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                commands.put(channel.receive())

    threading.Thread(target=listen, daemon=True).start()
    while (command := commands.get())[0] == "start":
        runs, ending = _repeat(engines[command[1]], command[2], commands)
        if ending == "close":
            return
        channel.send(runs)


def _repeat(engine: Engine, period_s: float, commands: "SimpleQueue[Sequence[Any]]") -> tuple[list[Run], str]:
    """Runs the loaded slot until the next command, and gives that too."""
    slot, runs = engine.slots[0], []
    while True:
        started = time.monotonic()
        engine.run(slot)
        ended = time.monotonic()
        runs.append(Run(started, ended))
        if period_s or not commands.empty():
            with suppress(Empty):
                return runs, commands.get(timeout=max(0.0, started + period_s - ended))[0]


def _warm_up(placed: Placement, engine: Engine, board: Board, image: bytes | None) -> LoadedReplica:
    """Leaves the sample in the engine's slot."""
    plan, slot, options = placed.artifact.plan, engine.slots[0], Options()
    processor = Processor(placed.artifact, reduced_decode=placed.config.reduced_decode)
    payload = EncodedImage(image) if image is not None and plan.image is not None else sample_payload(plan)
    prepared = processor.prepare(payload)
    prepare_s = _median_s(lambda: processor.load(processor.prepare(payload), slot, options))
    run_s = _median_s(lambda: engine.run(slot))
    finish_s = _median_s(lambda: processor.finish(prepared, slot, options))
    pixels = 0
    if isinstance(payload, EncodedImage):
        header = read_header(payload.data)
        pixels = header.width * header.height
    hardware = describe_hardware(placed.device, board, _gpu_name() if placed.device.kind == "gpu" else None)
    return LoadedReplica(
        model=placed.name,
        device=str(placed.device),
        hardware=hardware.name,
        stand_in=hardware.stand_in,
        engine_key=placed.artifact.key,
        precision=plan.precision,
        run_s=run_s,
        traffic_bytes=plan.traffic_bytes,
        deadline_ms=1000 * deadline_of(placed.config.deadline_ms, prepare_s + run_s + finish_s),
        priority=placed.config.priority,
        prepare_s=prepare_s,
        finish_s=finish_s,
        megapixels=pixels / 1e6,
        host_bytes=host_bytes(plan, pixels / 1e6),
    )


def _gpu_name() -> str | None:
    from engines.gpu.probe import gpu_identity

    return gpu_identity().get("name")


def _median_s(stage: Callable[[], object]) -> float:
    stage()
    lengths: list[float] = []
    while len(lengths) < STAGE_RUNS and sum(lengths) < STAGE_SECONDS:
        started = time.perf_counter()
        stage()
        lengths.append(time.perf_counter() - started)
    return statistics.median(lengths)
