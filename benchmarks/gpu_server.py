"""The whole server on a GPU: its rate, its CPU time for a request, and its goodput against the offered load.

    python -m benchmarks.gpu_server [--data FOLDER] [--timing-cache FILE]

YOLOv5n in FP16 over HTTP, with raw 640x360 NV12 frames and with COCO JPEGs. The device's limit is that of the same
engine, with its copies and the next run always queued. The load comes from several processes on the same host. In
overload they are open loops: an arrival that finds no connection free opens one, however many are open already.
"""

import json
import multiprocessing
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import baseline
from benchmarks.clients import Message, Reply, closed_loop, on_time_per_second, percentile_ms
from benchmarks.common import (
    argument_parser,
    coco_images,
    machine,
    nv12_frame,
    own_cpu_seconds,
    reference_boxes,
    verdict,
)
from benchmarks.flood import UNSENT, flood
from benchmarks.replaying import agreement_of, messages_for
from engines.core.devices import Device
from engines.core.plan import Artifact, BuildConfig
from service.config.schema import ModelConfig
from service.telemetry.board import read_board
from service.telemetry.hardware import describe_hardware
from tests.scenes import shapes_table
from tests.servers import Server, serving

GENERATORS = 8  # four could not send ten times the capacity
CLIENTS = 32  # of all generators together
SECONDS = 3
LOADS = (0.8, 2, 10)  # times the capacity
DEADLINE_MS = 100
PROBES = 10


def build_with_timings(build_config: BuildConfig, home: Path, timing_cache: Path | None) -> Artifact:
    """Into the store that the server will use."""
    from engines.builds.building import build_artifact, timing_cache_path, toolchain
    from engines.builds.store import Store

    store, board = Store(home / "store"), read_board().build_identity()
    stored_timings = timing_cache_path(store, {**board, **toolchain("gpu")})
    if timing_cache and timing_cache.exists():
        store.root.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(timing_cache, stored_timings)
    artifact = build_artifact(build_config, "gpu", store, partial(print, flush=True), board)
    if timing_cache:
        try:
            shutil.copyfile(stored_timings, timing_cache)
        except OSError as error:
            print(f"The new timings are not kept: {error}", file=sys.stderr)
    return artifact


def device_limit(build_config: BuildConfig, home: Path, timing_cache: Path | None) -> float:
    """The engine's runs a second."""
    from engines.builds.loading import open_engine

    with open_engine(build_with_timings(build_config, home, timing_cache), Device("gpu"), slots=2) as gpu:
        for slot in gpu.slots:
            slot.score_floor = 0.0  # as for a usual frame: the shortlist is enough
            gpu.run(slot)
        gpu.submit(gpu.slots[0])
        runs, began = 0, time.monotonic()
        while (elapsed := time.monotonic() - began) < 1:
            gpu.submit(gpu.slots[(runs + 1) % 2])
            gpu.wait(gpu.slots[runs % 2])
            runs += 1
        gpu.wait(gpu.slots[runs % 2])
    return runs / elapsed


def generate(at: float, loop: Callable[..., list[Reply]], *arguments: object) -> tuple[list[Reply], float]:
    """Also returns the share of a core that this generator took."""
    time.sleep(max(0.0, at - time.monotonic()))
    before = time.process_time()
    return loop(*arguments), (time.process_time() - before) / SECONDS


def together(pool: Executor, loop: Callable[..., list[Reply]], *arguments: object) -> tuple[list[Reply], float]:
    at = time.monotonic() + 0.3
    parts = [each.result() for each in [pool.submit(generate, at, loop, *arguments) for _ in range(GENERATORS)]]
    return [reply for replies, _ in parts for reply in replies], max(busy for _, busy in parts)


def capacity(server: Server, pool: Executor, messages: list[Message], limit: float, target: float) -> list[Reply]:
    pids = server.process.pid, server.lanes()["gpu"]["pid"]
    closed_loop(server.url, messages, 8, 0.3)
    before = [own_cpu_seconds(pid) for pid in pids]
    replies, busy = together(pool, closed_loop, server.url, messages, CLIENTS // GENERATORS, SECONDS)
    served = [reply for reply in replies if reply.status == 200]
    front, lane = (1000 * (own_cpu_seconds(pid) - was) / len(served) for pid, was in zip(pids, before, strict=True))
    share = len(served) / SECONDS / limit
    print(
        f"  {CLIENTS} clients: {len(served) / SECONDS:.0f} a second, {share:.0%} of the limit. Target {target:.0%} "
        f"{verdict(share >= target)}. CPU a request: front {front:.2f} ms, lane {lane:.2f} ms. "
        f"p50 {percentile_ms(served, 50):.1f} ms. The busiest generator took {busy:.0%} of a core"
    )
    timings = [json.loads(reply.body)["timing_ms"] for reply in served]
    print(
        "  Median ms:", ", ".join(f"{key} {statistics.median(each[key] for each in timings):.2f}" for key in timings[0])
    )
    return served


def probe_s(server: Server) -> float:
    """The longest that a liveness probe takes on a new connection, during a run."""
    times = []
    for _ in range(PROBES):
        time.sleep(SECONDS / PROBES)
        began = time.monotonic()
        with socket.create_connection(server.address, timeout=30) as connection:
            connection.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
            assert connection.recv(12).endswith(b"200")
        times.append(time.monotonic() - began)
    return max(times)


def decode_ms(jpegs: list[bytes]) -> float:
    """Tells a fast host from a slow one."""
    began = time.thread_time()
    for jpeg in jpegs:
        baseline.decode(jpeg)
    return 1000 * (time.thread_time() - began) / len(jpegs)


def overload(server: Server, pool: Executor, messages: list[Message], per_second: float) -> None:
    for load in LOADS:
        arguments = server.url, messages, load * per_second / GENERATORS, SECONDS, DEADLINE_MS / 1000
        before = own_cpu_seconds(server.process.pid)
        with ThreadPoolExecutor(1) as prober:
            probe = prober.submit(probe_s, server)
            replies, busy = together(pool, flood, *arguments)
        front = (own_cpu_seconds(server.process.pid) - before) / SECONDS
        goodput = on_time_per_second(replies, DEADLINE_MS / 1000, SECONDS)
        late = sum(each.status == 200 and each.latency_s > DEADLINE_MS / 1000 for each in replies)
        target = f" Target 85% {verdict(goodput >= 0.85 * per_second)}." if load == LOADS[-1] else ""
        statuses = dict(Counter(each.status for each in replies))
        sent = len(replies) - statuses.get(UNSENT, 0)
        refusals_ms = [1000 * each.latency_s for each in replies if each.status == 429] or [0]
        print(
            f"  {load:>4}x: {len(replies) / SECONDS:.0f} offered, {sent / SECONDS:.0f} sent and {goodput:.0f} on time "
            f"a second, {goodput / per_second:.0%} of capacity.{target} {statuses}, "
            f"{late} of them late; "
            f"the median refusal took {statistics.median(refusals_ms):.0f} ms, "
            f"and the slowest probe {1000 * probe.result():.0f} ms; front {front:.0%}, generator {busy:.0%}",
            flush=True,
        )


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--timing-cache", type=Path, help="keeps TensorRT's timings, which take minutes")
    arguments = parser.parse_args()
    files, golden = coco_images(arguments.data), reference_boxes(arguments.data)
    jpegs, model = list(files.values()), arguments.data / "models" / "yolov5n.onnx"
    queries, frames = zip(*(nv12_frame(jpeg, 640, 360) for jpeg in jpegs[:16]), strict=True)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as home, ProcessPoolExecutor(GENERATORS, spawn) as pool:
        list(pool.map(time.sleep, [0.1] * GENERATORS))  # starts them
        with ProcessPoolExecutor(1, spawn) as builder:
            build_config = ModelConfig(path=model).build_config()
            limit = builder.submit(device_limit, build_config, Path(home), arguments.timing_cache).result()
        hardware = describe_hardware(Device("gpu"), read_board()).name
        print(f"{hardware}, with {machine()}, on which a bare decode takes {decode_ms(jpegs):.2f} ms.")
        print(f"The device's limit is {limit:.0f} runs a second.", flush=True)
        with serving(config=shapes_table("yolo", "gpu", path=str(model)), env={"ABREAST_HOME": home}) as server:
            for name, bodies, query, target in (("Frames", frames, queries[0], 0.7), ("JPEGs", jpegs, "", 0.5)):
                print(name)
                served = capacity(server, pool, messages_for(bodies, query=f"?{query}"), limit, target)
                hurried = messages_for(bodies, query=f"?deadline_ms={DEADLINE_MS}&{query}")
                overload(server, pool, hurried, len(served) / SECONDS)
            if server.lanes()["gpu"]["restarts"]:
                sys.exit(f"The lane failed:\n{server.log}")
    agreement = agreement_of(served, [golden[name] for name in files], pixels=2, score=0.03)
    print(f"The JPEGs' boxes against the reference: {agreement}")
    return 0 if agreement.found >= 0.97 else 1


if __name__ == "__main__":
    sys.exit(main())
