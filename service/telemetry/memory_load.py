"""The traffic of the memory controller, from every client together: CPU, GPU, DLA and video."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from service.telemetry.board import Board
from service.telemetry.counters_file import (
    COUNTERS_VARIABLE,
    STALE_AFTER_S,
    NoReading,
    counters_path,
    read_counters,
)
from service.telemetry.sysfs import read_number
from service.telemetry.tegrastats import Tegrastats

ACTIVITY_FILES = ("sys/kernel/debug/cactmon/mc_all", "sys/kernel/actmon_avg_activity/mc_all")  # Orin, Xavier; in kHz
FROZEN_AFTER_S = 10.0  # a live average in kHz never stands still for so long
HIGHEST_EMC_MHZ = 5000  # above any Jetson's: more activity than this is in a unit that is not understood
REMEDY = f"Run `abreast counters --out FILE` as root and set {COUNTERS_VARIABLE}=FILE."


class BandwidthReading(NamedTuple):
    gbps: float | None  # None is unknown, which is not the same as idle
    source: str  # "sysfs", "counters", "tegrastats" or "none"
    reason: str | None = None  # why it is unknown


class MemoryLoad:
    """Polls the sources on a thread of its own, since a read of debugfs can wait for the firmware."""

    def __init__(self, board: Board, root: Path = Path("/"), *, interval_s: float = 0.2) -> None:
        self._board = board
        self._root = root
        self._interval_s = interval_s
        self._tegrastats = Tegrastats()
        self._activity: tuple[int | None, float] = (None, 0.0)  # and when it last changed
        self._sources: dict[str, Callable[[], float]] = {}
        if board.is_jetson:
            self._sources["sysfs"] = self._from_sysfs
        if path := counters_path():
            self._sources["counters"] = lambda: self._from_counters(path)
        if board.is_jetson:
            self._sources["tegrastats"] = self._from_tegrastats
        self._latest: tuple[BandwidthReading, float] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="memory-load", daemon=True)

    def __enter__(self) -> "MemoryLoad":
        if self._sources:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(STALE_AFTER_S)

    def read(self) -> BandwidthReading:
        """The latest reading. Never blocks."""
        if not self._sources:
            return BandwidthReading(
                None, "none", "This machine is no Jetson, so it has no memory-controller counter to read."
            )
        if self._latest is None:
            return BandwidthReading(None, "none", "The counter has not been read yet.")
        reading, taken_at = self._latest
        if time.monotonic() - taken_at > STALE_AFTER_S:
            return BandwidthReading(None, "none", "The latest reading is stale.")
        return reading

    def _watch(self) -> None:
        try:
            while not self._closing.is_set():
                self._latest = (self._poll(), time.monotonic())
                self._closing.wait(self._interval_s)
        finally:
            self._tegrastats.close()

    def _poll(self) -> BandwidthReading:
        reasons = []
        for name, source in self._sources.items():
            try:
                gbps = source()
            except (NoReading, OSError) as reason:
                reasons.append(str(reason))
                continue
            if gbps == 0:  # some JetPack releases read zero under any load, so zero proves nothing
                reasons.append(f"{name} reads zero, as a stuck counter does")
                continue
            if name != "tegrastats":
                self._tegrastats.close()
            return BandwidthReading(gbps, name)
        remedy = "" if "counters" in self._sources else f" {REMEDY}"
        return BandwidthReading(None, "none", f"No counter gives a reading: {'; '.join(reasons)}.{remedy}")

    def _from_sysfs(self) -> float:
        kilohertz, now = read_number(self._root, *ACTIVITY_FILES), time.monotonic()
        if kilohertz is None:
            raise NoReading("mc_all in sysfs is missing or needs root")
        if kilohertz > HIGHEST_EMC_MHZ * 1000:
            raise NoReading(f"mc_all in sysfs reads {kilohertz}, which is more than the memory can do")
        if kilohertz != self._activity[0]:
            self._activity = (kilohertz, now)
        elif kilohertz and now - self._activity[1] > FROZEN_AFTER_S:
            raise NoReading(f"mc_all in sysfs is stuck at {kilohertz}")
        return kilohertz * self._bytes_per_clock() / 1e6

    def _from_counters(self, path: Path) -> float:
        counters = read_counters(path)
        if counters.gbps is None:
            raise NoReading(f"`abreast counters` has none either ({counters.reason})")
        return counters.gbps

    def _from_tegrastats(self) -> float:
        width = self._bytes_per_clock()
        return self._tegrastats.read().gbps(width)

    def _bytes_per_clock(self) -> int:
        if self._board.bytes_per_emc_clock is None:
            raise NoReading("the width of this module's memory bus is unknown")
        return self._board.bytes_per_emc_clock
