"""JPEG in and boxes out, beside Triton and LitServe.

    python -m benchmarks.peers [--data FOLDER] [--decoder simplejpeg]

Every server has two engines that replay recorded outputs after 3.82 ms; no DLA runs. Each peer is tried in several
settings. Its fastest, and the one that needs the least CPU, then take turns with Abreast. The peers are installed into
the user's cache on first use. The peers' engines only sleep, so the threads of Abreast's stand-in DLA are not counted
in its CPU time either.
"""

import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.clients import Reply, answered_per_second, closed_loop, open_loop, percentile_ms
from benchmarks.common import argument_parser, coco_images, cpu_seconds, machine, reference_boxes
from benchmarks.peers import servers
from benchmarks.peers.detector import DECODERS
from benchmarks.replaying import agreement_of, detections_in, messages_for, replaying, yolo_table

CLIENTS = 12
SECONDS = 2
TRIAL_ROUNDS, ROUNDS = 2, 7
LATENCY_ROUNDS, LATENCY_SECONDS = 4, 4
LOAD_SHARE = 0.6  # of the better peer's capacity

Start = Callable[[], AbstractContextManager[servers.Running]]


class Speed(NamedTuple):
    per_second: float
    per_cpu_second: float

    def __str__(self) -> str:
        return f"{self.per_second:5.0f} a second{self.per_cpu_second:5.0f} a CPU-second"


@contextmanager
def abreast(data: Path, images: list[bytes]) -> Iterator[servers.Running]:
    with replaying(yolo_table(data, "yolo", "dla"), images) as server:
        yield servers.Running(server.url, server.process.pid, messages_for(images), detections_in)


def checked(server: servers.Running, replies: list[Reply], references: list[list]) -> list[Reply]:
    if (statuses := {reply.status for reply in replies}) != {200}:
        sys.exit(f"{server.url} answered with the statuses {statuses}")
    agreement = agreement_of(replies, references, server.boxes, pixels=2, score=0.03)
    if agreement.found < 0.97 or agreement.extra > 0.03:
        sys.exit(f"{server.url} answered wrongly: {agreement}")
    return replies


def speeds(running: dict[str, servers.Running], rounds: int, references: list[list]) -> dict[str, Speed]:
    """The servers take turns, so that a slow spell of the machine meets them all. The first round warms them up."""
    samples = defaultdict(list)
    for _ in range(1 + rounds):
        for name, server in running.items():
            cpu_before = cpu_seconds(server.pid)
            replies = closed_loop(server.url, server.messages, CLIENTS, SECONDS)
            efficiency = (len(replies) + CLIENTS) / (cpu_seconds(server.pid) - cpu_before)
            samples[name].append((answered_per_second(checked(server, replies, references), SECONDS), efficiency))
    medians = {name: Speed(*map(statistics.median, zip(*each[1:], strict=True))) for name, each in samples.items()}
    for name, speed in medians.items():
        print(f"  {name:36}{speed}", flush=True)
    return medians


def best_settings(settings: dict[str, Start], references: list[list]) -> dict[str, Start]:
    """The best by each measure of speed, which may be one and the same."""
    tried = {}
    for name, start in settings.items():
        with start() as server:
            tried |= speeds({name: server}, TRIAL_ROUNDS, references)
    fastest = max(tried, key=lambda name: tried[name].per_second)
    leanest = max(tried, key=lambda name: tried[name].per_cpu_second)
    return {name: settings[name] for name in (fastest, leanest)}


def p99s_ms(running: dict[str, servers.Running], per_second: float, references: list[list]) -> dict[str, float]:
    replies = defaultdict(list)
    for _ in range(LATENCY_ROUNDS):
        for name, server in running.items():
            replies[name] += checked(
                server, open_loop(server.url, server.messages, per_second, LATENCY_SECONDS), references
            )
    for name, each in replies.items():
        print(f"  {name:36}p50 {percentile_ms(each, 50):5.1f} ms, p99 {percentile_ms(each, 99):5.1f} ms")
    return {name: percentile_ms(each, 99) for name, each in replies.items()}


def compare(data: Path, images: list[bytes], references: list[list]) -> None:
    tritons = {f"Triton, {count} instances": partial(servers.triton, images, count) for count in (2, 3, 4, 6, 8)}
    litserves = {
        f"LitServe, {count} workers, {queue} queue": partial(servers.litserve, images, count, queue)
        for count, queue in ((2, "zmq"), (4, "zmq"), (4, "default"), (6, "default"))
    }
    print(" Trying settings:")
    finalists = {"Abreast": partial(abreast, data, images)}
    finalists |= best_settings(tritons, references) | best_settings(litserves, references)
    with ExitStack() as stack:
        running = {name: stack.enter_context(start()) for name, start in finalists.items()}
        print(" The best of each, in turns:")
        ours, *peers = speeds(running, ROUNDS, references).values()
        best = Speed(*map(max, zip(*peers, strict=True)))
        print(f" At {LOAD_SHARE * best.per_second:.0f} Poisson arrivals a second:")
        our_p99, *their_p99s = p99s_ms(running, LOAD_SHARE * best.per_second, references).values()
    print(" Abreast over the best peer by each measure:")
    print(f"  requests a CPU-second {ours.per_cpu_second / best.per_cpu_second:.2f}x")
    print(f"  requests a second {ours.per_second / best.per_second:.2f}x")
    print(f"  p99 {our_p99 / min(their_p99s):.2f}x, where less is better")


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--decoder", choices=DECODERS, default="opencv", help="the peers'; Abreast's is simplejpeg")
    arguments = parser.parse_args()
    data, os.environ["PEER_DECODER"] = arguments.data, arguments.decoder
    files, golden = dict(list(coco_images(data).items())[::2]), reference_boxes(data)
    images, references = list(files.values()), [golden[name] for name in files]
    servers.install()
    servers.record(data / "models" / "yolov5n.onnx", images)
    print(f"{machine()}, shared with {CLIENTS} clients; {len(images)} COCO images; replaying engines, no DLA")
    compare(data, images, references)
    return 0


if __name__ == "__main__":
    sys.exit(main())
