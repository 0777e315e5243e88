"""Cameras over time: what 200 disconnections leave behind, and how old events are after ten minutes of overload.

    python -m benchmarks.cameras [--disconnections 200] [--minutes 10]

The cameras are H.264 clips that mediamtx serves over RTSP on loopback, with a key frame every second. The model is the
embedded detector on a stand-in DLA core that replays, so no time here is a DLA's. 0 leaves either part out.
"""

import argparse
import bisect
import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from benchmarks.common import machine, open_files, print_checks, resident_mb
from benchmarks.replaying import CACHE
from tests.cameras import Publisher, camera_table, cameras_of, events_of, picture, rtsp_server, write_clip
from tests.programs import find
from tests.scenes import shapes_table
from tests.servers import Server, descendants, eventually, serving

FPS = 15
MOST_RESUME_S = 5
MOST_GROWTH_MB = 4
LONG_ABSENCE_S, LONG_ABSENCE_EVERY = 4, 10  # long enough for the retries to be at their slowest
CAMERAS, DEADLINE_MS = 4, 250
RUN_MS = 3 * 1000 / (CAMERAS * FPS)


def on_stand_in(config: str, run_ms: float):
    env = {"ABREAST_HOME": CACHE, "STANDIN_DLA_REPLAY_MS": run_ms, "STANDIN_DLA_RECORDINGS": CACHE / "recordings"}
    patient = "[server]\ndevice_timeout_s = 60\n"  # while the stand-in records
    return serving(config=patient + shapes_table("shapes", "dla:0") + config, jetson=True, env=env)


def follow(server: Server, camera: str) -> list[tuple[float, int, float, float]]:
    """A list that grows. Of each event: when it was read, its frame, that frame's arrival, and its age_ms."""
    events = []

    def read() -> None:
        with suppress(httpx.HTTPError):
            for event in events_of(server, camera):
                events.append((time.time(), event["frame"], event["time"], event["age_ms"]))

    threading.Thread(target=read, daemon=True).start()
    return events


def reading_of(server: Server) -> dict[str, float]:
    front, camera = server.process.pid, cameras_of(server)["gate"]["pid"]
    shared = next(each for each in Path(f"/proc/{front}/fd").iterdir() if "abreast-requests" in str(each.readlink()))
    return {
        "front MB": resident_mb(front),
        "camera MB": resident_mb(camera),
        "shared MB": shared.stat().st_blocks * 512 / 1e6,
        "front files": open_files(front),
        "camera files": open_files(camera),
        "processes": len(descendants(front)),
    }


def disconnections(count: int, rtsp: str, clip: Path) -> dict[str, bool]:
    url, resumes_s, readings = f"{rtsp}/open-gate", [], []
    with on_stand_in(camera_table("gate", url, track=True, timeout_s=3), 4) as server:
        events = follow(server, "gate")
        for number in range(count + 1):
            began = time.time()
            with Publisher(clip, url):
                eventually(lambda began=began: events and events[-1][2] > began, what="an event")
                resumes_s.append(next(read_at for read_at, _, arrived, _ in events if arrived > began) - began)
                if number and number % max(1, count // 10) == 0:
                    readings.append(reading_of(server))
                    print(
                        f"{number:4}:",
                        ", ".join(f"{key} {value:.4g}" for key, value in readings[-1].items()),
                        flush=True,
                    )
            eventually(lambda: cameras_of(server)["gate"]["state"] == "down", what="the disconnection")
            events.clear()
            time.sleep(LONG_ABSENCE_S if number % LONG_ABSENCE_EVERY == 1 else 0)
        reconnections = cameras_of(server)["gate"]["reconnections"]
    del resumes_s[0]  # in which the stand-in records its outputs
    median_s = statistics.median(resumes_s)
    print(f"From a camera's return to its first event: median {median_s:.2f} s, most {max(resumes_s):.2f} s")
    growth = {key: value - readings[0][key] for key, value in readings[-1].items()}
    return {
        f"{count} disconnections were noticed": reconnections >= count,
        f"Events resume within {MOST_RESUME_S} s": max(resumes_s) <= MOST_RESUME_S,
        "Memory is flat": all(value <= MOST_GROWTH_MB for key, value in growth.items() if "MB" in key),
        "Open files and processes are flat": all(value <= 0 for key, value in growth.items() if "MB" not in key),
    }


def ages_ms(events: list[tuple[float, int, float, float]], sent_at: list[float]) -> list[float]:
    """From the sender's clock and the frames' numbers, so a queue that the server does not know of shows too.

    Over RTSP a frame has arrived when the next begins. The quickest of the first events tells which frame is which.
    """
    offset = min(bisect.bisect(sent_at, arrived) - 1 - frame for _, frame, arrived, _ in events[:20])
    return [1000 * (read_at - sent_at[frame + offset]) for read_at, frame, _, _ in events]


def overload(minutes: float, rtsp: str, clip: Path) -> dict[str, bool]:
    urls = {f"camera{number}": f"{rtsp}/open-{number}" for number in range(CAMERAS)}
    tables = "".join(camera_table(name, url, deadline_ms=DEADLINE_MS) for name, url in urls.items())
    with ExitStack() as stack:
        senders = {name: stack.enter_context(Publisher(clip, url)) for name, url in urls.items()}
        server = stack.enter_context(on_stand_in(tables, RUN_MS))
        eventually(lambda: all(each["frames"]["analysed"] > 20 for each in cameras_of(server).values()), 120)
        events, began = {name: follow(server, name) for name in urls}, time.monotonic()
        while (left_s := began + 60 * minutes - time.monotonic()) > 0:
            time.sleep(min(60.0, left_s))
            print(
                ", ".join(f"{each['fps']} a second, {each['age_ms']} ms old" for each in cameras_of(server).values()),
                flush=True,
            )
        events, views = {name: list(each) for name, each in events.items()}, cameras_of(server)
    rates = [len(each) / 60 / minutes for each in events.values()]
    ages = [ages_ms(events[name], senders[name].sent_at) for name in urls]
    first, last = (
        [age for each in ages for age in part(each)]
        for part in (lambda a: a[: len(a) // 10], lambda a: a[-len(a) // 10 :])
    )
    stated_ms, read_ms = (
        max(age for each in events.values() for *_, age in each),
        sorted(age for each in ages for age in each),
    )
    for name, rate in zip(urls, rates, strict=True):
        print(f"{name}: {rate:.2f} events a second, {views[name]['frames']}")
    print(
        f"{len(read_ms)} events; the device could give {1000 / RUN_MS:g} a second and gave {sum(rates):.1f}. "
        f"The oldest by its age_ms: {stated_ms:.1f} ms. From the sender to the subscriber: a median of "
        f"{statistics.median(first):.0f} ms in the first tenth and {statistics.median(last):.0f} ms in the last, "
        f"the oldest {read_ms[-1]:.1f} ms, "
        f"{sum(age > DEADLINE_MS for age in read_ms)} over the deadline."
    )
    return {
        f"No event is older than {DEADLINE_MS} ms when it is published": stated_ms <= DEADLINE_MS,
        "None is when it is read, counted from its sending": read_ms[-1] <= DEADLINE_MS,
        "The cameras' rates are within 10%": min(rates) >= 0.9 * max(rates),
        "Events come at 85% of the device's rate": sum(rates) >= 0.85 * 1000 / RUN_MS,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--disconnections", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=10)
    arguments, checks = parser.parse_args(), {}
    if (mediamtx := find("mediamtx")) is None:
        sys.exit("This needs mediamtx on the PATH. conda-forge has it.")
    print(f"{machine()}, with a load of {os.getloadavg()[0]:.1f}; a replaying stand-in DLA.", flush=True)
    with tempfile.TemporaryDirectory() as folder, rtsp_server(mediamtx) as port:
        pictures = [picture(number, (640, 360)) for number in range(FPS)]
        clip, rtsp = (
            write_clip(Path(folder) / "clip.mp4", pictures, fps=FPS, options={"g": str(FPS)}),
            f"rtsp://127.0.0.1:{port}",
        )
        if arguments.disconnections:
            checks |= disconnections(arguments.disconnections, rtsp, clip)
        if arguments.minutes:
            checks |= overload(arguments.minutes, rtsp, clip)
    return print_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
