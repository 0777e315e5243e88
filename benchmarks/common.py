"""What the benchmarks share: the reference data, the name of the machine, and readings of processes."""

import argparse
import json
import os
import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from service.telemetry.board import read_board
from tests.servers import descendants


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=_data_folder, default="../shared/data", help="holds models/, coco/ and golden/")
    return parser


def _data_folder(text: str) -> Path:
    if not (Path(text) / "models" / "yolov5n.onnx").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no models/yolov5n.onnx. Name the folder of the reference data.")
    return Path(text).resolve()


def coco_images(data: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted((data / "coco" / "images").glob("*.jpg"))}


def nv12_frame(jpeg: bytes, width: int, height: int) -> tuple[str, bytes]:
    """The query that describes it, and its bytes."""
    pixels = cv2.resize(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR), (width, height))
    planes = cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420).ravel()
    luma, chroma = planes[: width * height], planes[width * height :].reshape(2, -1)
    return f"format=nv12&width={width}&height={height}", luma.tobytes() + chroma.T.tobytes()


def reference_boxes(data: Path) -> dict[str, list]:
    return json.loads((data / "golden" / "yolov5n.json").read_bytes())


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_checks(checks: dict[str, bool]) -> int:
    """Returns the exit status."""
    for claim, met in checks.items():
        print(f"{claim}: {verdict(met)}")
    return 0 if all(checks.values()) else 1


def machine() -> str:
    return f"{len(os.sched_getaffinity(0))} cores of {read_board().name}, Python {platform.python_version()}"


def _seconds_in(stat: Path) -> float:
    return sum(map(int, stat.read_text().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


def own_cpu_seconds(pid: int) -> float:
    """Without the threads that stand in for a DLA's cores, whose work a DLA would do."""
    stand_ins = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().strip() == "standin-dla":
                stand_ins.append(_seconds_in(thread / "stat"))
    return time.clock_gettime(~pid << 3 | 2) - sum(
        stand_ins
    )  # the process's CPU clock, as clock_getcpuclockid gives it


def cpu_seconds(pid: int) -> float:
    """Of a process and all that live below it."""
    seconds = 0.0
    for each in (pid, *descendants(pid)):
        with suppress(OSError):
            seconds += own_cpu_seconds(each)
    return seconds


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def open_files(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def split_cores(own: Literal[0, 1]) -> tuple[int, list[str]]:
    """Keeps this process to one of its first two cores. Returns that, and a prefix that runs a command on the other."""
    cores = sorted(os.sched_getaffinity(0))
    own_core, other_core = cores[own], cores[1 - own]
    os.sched_setaffinity(0, {own_core})
    return own_core, ["taskset", "--cpu-list", str(other_core)]


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})
