"""The root side of the counters file."""

import threading
import time
from pathlib import Path

from engines.core.errors import AbreastError
from service.telemetry.board import read_board
from service.telemetry.counters_file import Counters, write_counters
from service.telemetry.heat import read_sensors
from service.telemetry.memory_load import REMEDY, MemoryLoad

INTERVAL_S = 0.5


def relay_counters(out: Path, stop: threading.Event, root: Path = Path("/")) -> None:
    board = read_board(root)
    if not board.is_jetson:
        raise AbreastError(f"This machine ({board.name}) is no Jetson and has no counters. Run this on the Jetson.")
    if out.is_dir():
        raise AbreastError(f"{out} is a folder. Give --out a file, such as {out / 'counters.json'}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with MemoryLoad(board, root) as load:
        while not stop.is_set():
            board, reading = read_board(root), load.read()
            counters = Counters(
                written_at=time.time(),
                gbps=reading.gbps,
                heat=read_sensors(root),
                reason=reading.reason and reading.reason.removesuffix(REMEDY).strip(),
                **board.model_dump(include={"power_mode", "emc", "gpu", "dla", "bytes_per_emc_clock"}),
            )
            write_counters(out, counters)
            stop.wait(INTERVAL_S)
