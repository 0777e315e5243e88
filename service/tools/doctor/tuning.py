"""Findings on what a machine serves without, but less well: power, clocks, counters, compiled code and disk space."""

import os
import shutil
import time
from collections.abc import Iterator

from engines.images import kernels
from service.common import compilation
from service.config.home import abreast_home
from service.telemetry.counters_file import counters_path
from service.telemetry.memory_load import REMEDY, BandwidthReading, MemoryLoad
from service.tools.doctor.findings import Finding, from_message
from service.tools.doctor.machine import Machine

COUNTER_PATIENCE_S = 2.0  # tegrastats needs a moment for its first line
LEAST_FREE_BYTES = 1 << 30


def tuning_findings(machine: Machine) -> Iterator[Finding]:
    if machine.board.is_jetson:
        yield _power_mode(machine)
        yield _clocks(machine)
    if machine.board.is_jetson or counters_path():
        yield _counter(machine)
    yield _compiled("image kernels", kernels.absence())
    yield _compiled("scheduler", compilation.absence())
    yield _home()


def await_reading(load: MemoryLoad) -> BandwidthReading:
    give_up = time.monotonic() + COUNTER_PATIENCE_S
    while (reading := load.read()).gbps is None and time.monotonic() < give_up:
        time.sleep(0.01)
    return reading


def _power_mode(machine: Machine) -> Finding:
    mode = machine.board.power_mode
    if mode is None:
        remedy = REMEDY if machine.in_container else "`sudo nvpmodel -q` shows it, and `sudo nvpmodel -m N` sets it."
        return Finding("power mode", "note", "It is unknown, so a profile cannot tell when it changes.", remedy)
    text = f"{mode}, with CPU cores {machine.offline_cores} offline" if machine.offline_cores else mode
    if "MAXN" in mode.upper():
        return Finding("power mode", "ok", f"{text}.")
    remedy = "For full speed, choose MAXN from /etc/nvpmodel.conf with `sudo nvpmodel -m N`, and profile again."
    return Finding("power mode", "note", f"{text}. A power budget caps the clocks.", remedy)


def _clocks(machine: Machine) -> Finding:
    board = machine.board
    clocks = {"memory": board.emc, "GPU": board.gpu} | ({"DLA": board.dla} if machine.has_dla else {})
    text = "; ".join(f"{name} {clock.setting or 'unknown'}" for name, clock in clocks.items())
    text = f"{text[0].upper()}{text[1:]}."
    if any(clock.locked is False for clock in clocks.values()):
        remedy = "Times vary as a governor moves a clock. `sudo jetson_clocks` locks them until the next boot."
        return Finding("clocks", "note", text, remedy)
    if any(clock.setting is None for clock in clocks.values()):
        return Finding("clocks", "note", text, f"Only root may read some of them. {REMEDY}")
    return Finding("clocks", "ok", text)


def _counter(machine: Machine) -> Finding:
    with MemoryLoad(machine.board, machine.root) as load:
        reading = await_reading(load)
    if reading.gbps is not None:
        return Finding("memory counter", "ok", f"{reading.gbps:.1f} GB/s now, from {reading.source}.")
    reason = (reading.reason or "").removesuffix(REMEDY).strip()
    return Finding("memory counter", "warning", f"{reason} The server runs, with the load unknown.", REMEDY)


def _compiled(part: str, absence: str | None) -> Finding:
    return from_message(part, "warning", absence) if absence else Finding(part, "ok", "Compiled.")


def _home() -> Finding:
    home = abreast_home()
    nearest = next(folder for folder in (home, *home.parents) if os.access(folder, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        text = f"{home} cannot be written, so only models that are already built can be served."
        return Finding("store", "warning", text, "Grant access there, or set ABREAST_HOME to a writable folder.")
    free = shutil.disk_usage(nearest).free
    text = f"{home} has {free / 1e9:.1f} GB free."
    if free < LEAST_FREE_BYTES:
        return Finding("store", "warning", text, "Make room for engines, or set ABREAST_HOME to another disk.")
    return Finding("store", "ok", text)
