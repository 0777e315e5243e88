"""The number of cameras that `abreast plan` gives, against the number that a live server holds.

    python -m benchmarks.plan [--seconds 18] [--only NAME]

The devices are stand-ins that replay, and slow enough that the CPU is not the limit, so no time here is a real
device's. Each camera loops a clip of 640x360 at 2 frames a second, at a random phase.

A server holds a number of cameras if, over the measured seconds, 99% of their frames have an event, 99% of the crops
are done, and 99% of the clients' requests are answered in time. It is tried with the planned number, and then with one
and two more while it holds, or fewer while it does not.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import machine, print_checks
from tests import graphs
from tests.cameras import camera_table, cameras_of, events_of, picture, write_clip
from tests.scenes import PICTURE, shapes_table
from tests.servers import Server, eventually, run_abreast, serving

FPS, SIZE = 2, (640, 360)
DLA_MS, GPU_MS = 60, 40
HELD_SHARE = 0.99
SETTLING_S = 4
PROFILE_S = 10
PATIENT = "[server]\ndevice_timeout_s = 60\n"  # while the stand-in records


class SiteUnderTest(NamedTuple):
    tables: str
    camera_models: tuple[str, ...]  # in turn
    deadline_ms: float
    client: tuple[str, float] | None = None  # a model, and its min_rate


def sites(classifier: Path) -> dict[str, SiteUnderTest]:
    crop_model = f'[models.kind]\npath = {json.dumps(str(classifier))}\ndevices = "gpu"\nmax_batch = 4\n'
    pipeline = '[pipelines.kinds]\ndetector = "shapes"\ncrops = [{ model = "kind", max_count = 8 }]\n'
    other = shapes_table("other", "dla:0", deadline_ms=600, priority=3, min_rate=3)
    turns = '[admission]\npolicy = "turns"\n'
    return {
        "shared-core": SiteUnderTest(shapes_table("shapes", "dla:0") + other, ("shapes",), 300, ("other", 3)),
        "pipeline": SiteUnderTest(shapes_table("shapes", "dla") + crop_model + pipeline, ("kinds",), 600),
        "turns": SiteUnderTest(
            turns + shapes_table("near", "dla:0") + shapes_table("far", "gpu"), ("near", "far"), 500
        ),
    }


def config_of(site: SiteUnderTest, cameras: int, clip: Path) -> str:
    models = itertools.islice(itertools.cycle(site.camera_models), cameras)
    keys = {"loop": True, "decoder": "ffmpeg", "deadline_ms": site.deadline_ms}
    return PATIENT + site.tables + "".join(camera_table(f"c{n}", clip, model=m, **keys) for n, m in enumerate(models))


def record(clip: Path, env: dict[str, object]) -> int:
    """So that the servers under test only replay. Gives the number of objects in a frame."""
    config = PATIENT + shapes_table("shapes", "dla:0") + camera_table("c", clip, loop=True, decoder="ffmpeg")
    with serving(config=config, jetson=True, env=env) as server:
        server.infer("shapes", PICTURE).raise_for_status()
        *_, last = itertools.islice(events_of(server, "c"), 3 * FPS)
    return len(last["detections"])


def planned(path: Path, objects: int, env: dict[str, object]) -> dict:
    figures = ("--source-fps", FPS, "--size", f"{SIZE[0]}x{SIZE[1]}", "--crops", objects, "--json")
    for name, *flags in (("profile", "--seconds", PROFILE_S, "--repeats", 2), ("plan", *figures)):
        run = run_abreast(name, path, *flags, jetson=True, env=env)
        if run.returncode:
            sys.exit(run.stderr)
    return json.loads(run.stdout)


def counts_of(server: Server) -> Counter[str]:
    counts: Counter[str] = Counter()
    for camera in cameras_of(server).values():
        skipped = {reason: count for reason, count in camera["frames"]["skipped"].items() if reason != "joining"}
        counts.update(frames=camera["frames"]["analysed"] + sum(skipped.values()), **skipped)
        counts.update(frames_served=camera["frames"]["analysed"])
    for pipeline in server.http.get("/v1/models").json()["pipelines"]:
        for crops in pipeline["crops"]:
            counts.update(crops=crops["done"] + crops["left_out"], crops_served=crops["done"])
    return counts


def call(server: Server, site: SiteUnderTest, seconds: float) -> Counter[str]:
    """Waits so long, and meanwhile sends the client's requests on their schedule."""
    began, replies = time.monotonic(), []
    with ThreadPoolExecutor(8) as pool:
        model, rate = site.client or ("", 0)
        for number in range(int(rate * seconds)):
            time.sleep(max(0.0, began + number / rate - time.monotonic()))
            replies.append(pool.submit(server.infer, model, PICTURE))
        time.sleep(max(0.0, began + seconds - time.monotonic()))
    on_time = [each for each in (reply.result() for reply in replies) if each.status_code == 200]
    deadline_ms = server.counts(model)["deadline_ms"] if replies else 0
    served = sum(each.json()["timing_ms"]["total"] <= deadline_ms for each in on_time)
    return Counter(requests=len(replies), requests_served=served)


def holds(server: Server, site: SiteUnderTest, cameras: int, seconds: float) -> bool:
    def all_send() -> bool:
        return [each["frames"]["received"] > 0 for each in cameras_of(server).values()] == [True] * cameras

    eventually(all_send, what="frames from every camera")
    call(server, site, SETTLING_S)
    before = counts_of(server)
    counts = call(server, site, seconds) + (counts_of(server) - before)
    totals = {what: counts.pop(what, 0) for what in ("frames", "crops", "requests")}
    served = {what: counts.pop(f"{what}_served", 0) for what in totals}
    is_held = totals["frames"] > 0 and all(served[what] >= HELD_SHARE * total for what, total in totals.items())
    shown = ", ".join(f"{served[what]} of {total} {what}" for what, total in totals.items() if total)
    print(f"  {cameras} cameras: {shown}; skipped {dict(counts)}; load {os.getloadavg()[0]:.1f}", flush=True)
    return is_held


def live_difference(site: SiteUnderTest, most: int, path: Path, clip: Path, env: dict, seconds: float) -> int:
    """The live server's number less the plan's. 2 and -2 may be further off."""
    path.write_text(config_of(site, most, clip))
    with serving(path, jetson=True, env=env) as server:

        def holds_with(more: int) -> bool:
            if more:
                path.write_text(config_of(site, most + more, clip))
                server.http.post("/v1/reload").raise_for_status()
            return most + more <= 0 or holds(server, site, most + more, seconds)

        if holds_with(0):
            return next((more - 1 for more in (1, 2) if not holds_with(more)), 2)
        return -1 if holds_with(-1) else -2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=18, help="for each number of cameras")
    parser.add_argument("--only", choices=list(sites(Path())))
    arguments, checks = parser.parse_args(), {}
    print(f"{machine()}, with a load of {os.getloadavg()[0]:.1f}; replaying stand-ins.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"STANDIN_DLA_REPLAY_MS": DLA_MS, "STANDIN_GPU_REPLAY_MS": GPU_MS}
        env |= {"ABREAST_HOME": folder / "home", "STANDIN_DLA_RECORDINGS": folder / "recordings"}
        clip = write_clip(folder / "clip.mp4", [picture(0, SIZE)] * 2 * FPS, fps=FPS)
        graphs.classifier(folder / "kind.onnx")
        objects, path = record(clip, env), folder / "abreast.toml"
        for title, site in sites(folder / "kind.onnx").items():
            if arguments.only in (None, title):
                path.write_text(config_of(site, 2, clip))
                plan = planned(path, objects, env)
                print(f"{title}: {plan['headline']}. {' '.join(plan['findings'])}", flush=True)
                most = plan["most_cameras"]
                difference = live_difference(site, most, path, clip, env, arguments.seconds)
                live = f"{most + difference}{' or more' * (difference == 2)}{' or fewer' * (difference == -2)}"
                checks[f"{title}: the plan's {most} is within one of the live {live}"] = abs(difference) <= 1
    return print_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
