"""The process behind a ProcessExecutor."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from engines.builds.loading import open_engine
from engines.core.engine import Engine
from engines.core.errors import AbreastError
from engines.core.payloads import EncodedImage, Options
from engines.images.memory import keep_large_buffers
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload, time_stages
from service.admission.interface import deadline_of
from service.models.estimates import host_bytes
from service.models.placement import Placement
from service.processes.channel import Channel
from service.telemetry.board import Board
from service.telemetry.hardware import describe_hardware
from service.tools.profiler.executors import LoadedReplica, RunSpan

DEVICE_TIMEOUT_S = 10.0
TIMED_RUNS, TIMING_BUDGET_S = 15, 1.5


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


def _repeat(engine: Engine, period_s: float, commands: "SimpleQueue[Sequence[Any]]") -> tuple[list[RunSpan], str]:
    """Runs the loaded slot until the next command, and gives that too."""
    slot, runs = engine.slots[0], []
    while True:
        started = time.monotonic()
        engine.run(slot)
        ended = time.monotonic()
        runs.append(RunSpan(started, ended))
        if period_s or not commands.empty():
            with suppress(Empty):
                return runs, commands.get(timeout=max(0.0, started + period_s - ended))[0]


def _warm_up(placed: Placement, engine: Engine, board: Board, image: bytes | None) -> LoadedReplica:
    """Leaves the sample in the engine's slot."""
    plan, processor = placed.artifact.plan, Processor(placed.artifact, reduced_decode=placed.config.reduced_decode)
    payload = EncodedImage(image) if image is not None and plan.image is not None else sample_payload(plan)
    processor.run(engine, payload, Options())  # a first run is slow, and says nothing of the next
    prepare_s, run_s, finish_s, megapixels = time_stages(processor, engine, payload, TIMED_RUNS, TIMING_BUDGET_S)[:4]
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
        deadline_ms=1000 * deadline_of(placed.config.deadline_ms, run_s),
        priority=placed.config.priority,
        prepare_s=prepare_s,
        finish_s=finish_s,
        megapixels=megapixels,
        host_bytes=host_bytes(plan, megapixels),
    )


def _gpu_name() -> str | None:
    from engines.gpu.probe import gpu_identity

    return gpu_identity().get("name")
