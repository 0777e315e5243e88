"""The front's CPU time for a request, and its goodput under a storm of retries.

    python -m benchmarks.front [--data FOLDER]

The CPU time is set against that of a bare uvicorn application that only reads the same body, in two ways. Flat out,
the bare one has the clients to itself, never sleeps and keeps its caches warm. Side by side, each request goes to both
servers, so that both are woken as often and share their cores with the same decoding. The bare one has its allocator
tuned, and an untuned one is shown for comparison. The devices are stand-in DLA cores that replay recorded outputs.
"""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.clients import Message, answered_per_second, closed_loop, on_time_per_second
from benchmarks.common import argument_parser, coco_images, machine, nv12_frame, own_cpu_seconds, verdict
from benchmarks.replaying import messages_for, replaying, yolo_table
from tests.servers import ROOT

JPEG_BYTES = 160_000
CLIENTS = 8
ROUNDS, SECONDS = 5, 1.0
STORM_CLIENTS, STORM_SECONDS, STORM_RUN_MS, STORM_DEADLINE_MS = 400, 8, 8, 100


@contextmanager
def bare_server(*options: str) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "benchmarks.bare_server", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", process.pid
        finally:
            process.kill()


def cpu_ms(messages: list[Message], clients: int, *servers: tuple[str, int]) -> list[float]:
    """Of one server or two, each as its URL and process."""
    (url, *others), pids = zip(*servers, strict=True)
    before = [own_cpu_seconds(pid) for pid in pids]
    replies = closed_loop(url, messages, clients, SECONDS, *others)
    assert {reply.status for reply in replies} == {200}
    count = len(replies) + clients
    return [1000 * (own_cpu_seconds(pid) - was) / count for pid, was in zip(pids, before, strict=True)]


def cost(data: Path, jpeg: bytes) -> None:
    query, frame = nv12_frame(jpeg, 1920, 1080)
    cases = {
        f"A JPEG of {len(jpeg) // 1000} kB": (messages_for([jpeg]), 2.0),
        "A 1080p NV12 frame": (messages_for([frame], query=f"?{query}"), 0.6),
    }
    with (
        replaying(yolo_table(data, "yolo", "dla"), [jpeg]) as server,
        bare_server() as bare,
        bare_server("--untuned") as untuned,
    ):
        for name, (messages, most) in cases.items():
            closed_loop(server.url, messages, CLIENTS, 3)  # the stand-in records what it has not seen
            for clients in (CLIENTS, 1):
                front = server.url, server.process.pid
                rounds = [
                    cpu_ms(messages, clients, front, bare) + cpu_ms(messages, clients, bare) for _ in range(ROUNDS)
                ]
                ours, *floors = map(statistics.median, zip(*rounds, strict=True))
                print(f"{name}, {clients} at once: {ours:.3f} ms")
                for way, floor in zip(("side by side", "flat out"), floors, strict=True):
                    target = f". Target {most}x {verdict(ours / floor <= most)}" if clients == CLIENTS else ""
                    print(f"  bare uvicorn {way} {floor:.3f} ms: {ours / floor:.2f}x{target}")
                rounds = [cpu_ms(messages, clients, front, untuned) for _ in range(ROUNDS)]
                ours, floor = map(statistics.median, zip(*rounds, strict=True))
                print(f"  untuned, side by side {floor:.3f} ms against {ours:.3f}: {ours / floor:.2f}x")


def storm(data: Path, jpeg: bytes) -> None:
    messages = messages_for([jpeg], query=f"?deadline_ms={STORM_DEADLINE_MS}")
    with replaying(yolo_table(data, "yolo", "dla:0"), [jpeg], replay_ms=STORM_RUN_MS) as server:
        before = answered_per_second(closed_loop(server.url, messages_for([jpeg]), 4, 3), 3)
        replies = closed_loop(server.url, messages, STORM_CLIENTS, STORM_SECONDS)
        capacity = (before + answered_per_second(closed_loop(server.url, messages_for([jpeg]), 4, 3), 3)) / 2
    goodput = on_time_per_second(replies, STORM_DEADLINE_MS / 1000, STORM_SECONDS)
    print(
        f"{STORM_CLIENTS} clients that retry at once: {goodput:.0f} on time a second, of "
        f"{answered_per_second(replies, STORM_SECONDS):.0f} answered and {len(replies) / STORM_SECONDS:.0f} sent. "
        f"Capacity {capacity:.0f}: {goodput / capacity:.0%}. Target 85% {verdict(goodput >= 0.85 * capacity)}"
    )


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    jpeg = min(coco_images(data).values(), key=lambda image: abs(len(image) - JPEG_BYTES))
    print(f"{machine()}, shared with the clients; YOLOv5n on replaying stand-ins")
    cost(data, jpeg)
    storm(data, jpeg)
    return 0


if __name__ == "__main__":
    sys.exit(main())
