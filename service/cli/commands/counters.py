"""abreast counters"""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from service.cli.options import notes


def command(
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to keep up to date.")],
) -> None:
    """Share the readings that need root, so that the server need not be root.

    Copies the memory controller's load, the clocks, heat and power into a world-readable file twice a second, until
    it is stopped. Give the server the file's name in ABREAST_COUNTERS.

    Example: sudo abreast counters --out /run/abreast/counters.json
    """
    from service.telemetry.counters_file import COUNTERS_VARIABLE
    from service.telemetry.relay import relay_counters

    os.environ.pop(COUNTERS_VARIABLE, None)  # or it would read its own file, and keep old figures fresh for ever
    if os.geteuid() != 0:
        notes.print("This is not root, so the load and the memory clock will probably be unknown. Use sudo.")
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    relay_counters(out, stop)
