"""Figures that the design assumes and only a board can give. Runs in a child."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from engines.core.plan import Artifact
from engines.core.tensors import Array
from engines.dla.engine import DlaEngine
from service.telemetry.board import Board
from service.telemetry.memory_load import MemoryLoad
from service.tools.doctor.tuning import await_reading
from service.tools.profiler.cpu_generator import CpuGenerator

LONE_ACCESSES = 2048
VECTOR = "V32"  # the lanes of one pixel, which is what the head's reader fetches at a time
PAUSE_S = 0.7  # the kernel powers a core down after 500 ms
SETTLING_S = 1.0  # `abreast counters` writes twice a second
SAMPLING_S = 1.0


def measure_memory(artifact: Artifact, core: int) -> dict[str, Any]:
    """On the input buffer of an engine that runs nothing, and on ordinary memory of the same size."""
    with DlaEngine(artifact, core=core) as engine:
        (buffer,) = engine.slots[0].inputs.values()
        uncached, cached = _access_speeds(buffer.memory), _access_speeds(buffer.cached_twin().memory)
        return {
            "bytes": buffer.memory.size,
            "uncached": uncached,
            "cached": cached,
            "bytes_per_lone_read": uncached["lone_read_ns"] * uncached["bulk_read_gbps"],
        }


def measure_waking(artifact: Artifact, core: int) -> dict[str, float]:
    """Both include the waking of the CPU that waits, as a request's time does."""
    with DlaEngine(artifact, core=core) as engine:

        def run() -> None:
            engine.run(engine.slots[0])

        run()
        busy_s, woken_s = _median_s(run, 9), _median_s(run, 3, PAUSE_S)
    return {"back_to_back_ms": busy_s * 1e3, "after_pause_ms": woken_s * 1e3, "pause_ms": PAUSE_S * 1e3}


def measure_counter(board: Board, root: Path) -> dict[str, Any]:
    """The counter at rest, and while CPU cores copy memory at a rate that they count themselves."""
    generator = CpuGenerator()
    try:
        with MemoryLoad(board, root) as load:
            await_reading(load)
            idle = _mean_reading(load)
            generator.start(1.0)
            loaded, reading = _mean_reading(load), load.read()
            copied = generator.stop()
    finally:
        generator.close()
    return {
        "idle_gbps": idle,
        "loaded_gbps": loaded,
        "copied_gbps": copied,
        "source": reading.source,
        "reason": reading.reason,
    }


def _access_speeds(memory: Array) -> dict[str, float]:
    ordinary, vectors = np.zeros_like(memory), memory.view(VECTOR)
    places = np.random.default_rng(0).choice(len(vectors), LONE_ACCESSES, replace=False)
    values = np.zeros(LONE_ACCESSES, VECTOR)
    return {
        "bulk_read_gbps": memory.size / _median_s(lambda: np.copyto(ordinary, memory), 15) / 1e9,
        "bulk_write_gbps": memory.size / _median_s(lambda: np.copyto(memory, ordinary), 15) / 1e9,
        "lone_read_ns": _median_s(lambda: vectors.take(places, mode="clip"), 15) / LONE_ACCESSES * 1e9,
        "lone_write_ns": _median_s(lambda: vectors.put(places, values, mode="clip"), 15) / LONE_ACCESSES * 1e9,
    }


def _median_s(action: Callable[[], object], times: int, pause_s: float = 0.0) -> float:
    durations = []
    for _ in range(times):
        if pause_s:
            time.sleep(pause_s)
        began = time.perf_counter()
        action()
        durations.append(time.perf_counter() - began)
    return statistics.median(durations)


def _mean_reading(load: MemoryLoad) -> float | None:
    time.sleep(SETTLING_S)
    readings = []
    for _ in range(10):
        time.sleep(SAMPLING_S / 10)
        readings.append(load.read().gbps)
    known = [gbps for gbps in readings if gbps is not None]
    return statistics.fmean(known) if known else None
