"""Goodput while other programs want all of the server's CPU, with and without precedence for the server.

    python -m benchmarks.busy_host [--data FOLDER]

The server and three busy loops share one core, and the load generator has another. Two stand-in DLA cores replay
recorded outputs after 20 ms. Their threads wait for the CPU too, which a DLA would not.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.clients import Message, answered_per_second, closed_loop, on_time_per_second
from benchmarks.common import argument_parser, coco_images, machine, split_cores
from benchmarks.flood import flood
from benchmarks.replaying import messages_for, replaying, yolo_table
from tests.servers import Server

NEIGHBOURS = {"none": (), "three busy loops": (0, 0, 0), "the same at nice 10": (10, 10, 10)}  # each one's niceness
LOADS = (0.8, 2, 10)  # times the capacity with no neighbours
DEADLINE_MS = 100
SECONDS = 4
ROUNDS = 3

# It ends with this process, however that ends.
_BUSY_LOOP = "import os, sys\nos.nice(int(sys.argv[1]))\nwhile os.getppid() == int(sys.argv[2]): sum(range(10_000))"


@contextmanager
def busy_loops(nicenesses: tuple[int, ...], prefix: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for niceness in nicenesses:
            command = [*prefix, sys.executable, "-c", _BUSY_LOOP, str(niceness), str(os.getpid())]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield


def goodput(server: Server, messages: list[Message], offered_per_second: float) -> float:
    time.sleep(1)  # for the last flood to be over
    replies = flood(server.url, messages, offered_per_second, SECONDS, DEADLINE_MS / 1000)
    return on_time_per_second(replies, DEADLINE_MS / 1000, SECONDS)


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    images = list(coco_images(data).values())
    print(f"{machine()}; YOLOv5n on stand-ins; Poisson arrivals for {SECONDS} s with a deadline of {DEADLINE_MS} ms")
    _, on_server_core = split_cores(own=1)
    hurried, shares = messages_for(images, query=f"?deadline_ms={DEADLINE_MS}"), defaultdict(list)
    with replaying(yolo_table(data, "yolo", "dla"), images, replay_ms=20, prefix=on_server_core) as server:
        capacity = answered_per_second(closed_loop(server.url, messages_for(images), 8, SECONDS), SECONDS)
        for _ in range(ROUNDS):
            for name, nicenesses in NEIGHBOURS.items():
                with busy_loops(nicenesses, on_server_core):
                    for load in LOADS:
                        shares[name, load].append(goodput(server, hurried, load * capacity) / capacity)
    print(f"On time at the client, as a share of {capacity:.0f} a second: the median of {ROUNDS} rounds, and the range")
    for (name, load), each in shares.items():
        print(f"  {name:20}{load:>4}x {statistics.median(each):5.0%} ({min(each):.0%} to {max(each):.0%})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
