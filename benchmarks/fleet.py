"""Two servers behind nginx against one, and the loss of a node under load.

    python -m benchmarks.fleet

The servers and nginx are real, on loopback, with deploy/nginx.conf. Each node has one stand-in DLA core that replays
recorded outputs after a set delay, so the figures show how the fleet scales and say nothing of a DLA's speed.
"""

import argparse
import http.client
import itertools
import json
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import verdict
from service.models.defaults.embedded import SHAPES_MODEL
from tests.deploy.nginx import NGINX, balancer
from tests.servers import serving
from training.scenes import encode_jpeg, make_scene

REPLAY_MS = 40  # slow enough that two nodes, nginx and the clients leave two cores partly idle
CLIENTS = 12
TARGET = 1.8

Cases = list[tuple[bytes, Any]]  # an image, and its detections when sent straight to a node


@dataclass(frozen=True)
class Answer:
    sent_s: float
    done_s: float
    outcome: str  # "right", or what was wrong


def ask(connection: http.client.HTTPConnection, image: bytes, expected: Any) -> str:
    """No request is repeated here: whatever the client sees, nginx could not mend."""
    try:
        connection.request("POST", "/v1/models/shapes/infer?deadline_ms=5000", image)
        reply = connection.getresponse()
        body = reply.read()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        return type(error).__name__
    if reply.status != 200:
        return f"status {reply.status}"
    return "right" if json.loads(body)["detections"] == expected else "other boxes"


def load(port: int, cases: Cases, seconds: float, halfway: Callable[[], None] = lambda: None) -> list[Answer]:
    start = time.monotonic()

    def client(number: int) -> list[Answer]:
        answers = []
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
            for case in itertools.islice(itertools.cycle(cases), number, None):
                if (sent_s := time.monotonic() - start) > seconds:
                    break
                outcome = ask(connection, *case)
                answers.append(Answer(sent_s, time.monotonic() - start, outcome))
        return answers

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(client, range(CLIENTS))
        time.sleep(seconds / 2)
        halfway()
        return list(itertools.chain.from_iterable(clients))


def rate(answers: list[Answer], start_s: float, end_s: float) -> float:
    return sum(each.outcome == "right" and start_s <= each.done_s < end_s for each in answers) / (end_s - start_s)


def failures(answers: list[Answer]) -> dict[str, int]:
    return dict(Counter(answer.outcome for answer in answers if answer.outcome != "right"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=10, choices=range(4, 61), metavar="4..60", help="of each run")
    seconds = parser.parse_args().seconds
    if NGINX is None:
        parser.error("nginx is missing. Install it: apt install nginx-light")
    print(
        f"Real servers and nginx on loopback, {os.cpu_count()} {platform.machine()} cores; {CLIENTS} clients in a "
        f"closed loop. No DLA ran: each node has one stand-in core that replays after {REPLAY_MS} ms."
    )

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {"ABREAST_HOME": folder, "ABREAST_API_KEY": "", "ABREAST_API_KEY_FILE": ""}
        settings |= {"STANDIN_DLA_CORES": 1, "STANDIN_DLA_REPLAY_MS": REPLAY_MS}
        nodes = [
            stack.enter_context(serving("--model", f"shapes={SHAPES_MODEL}@dla", jetson=True, env=settings))
            for _ in range(2)
        ]
        images = [encode_jpeg(make_scene(seed).image) for seed in range(CLIENTS)]
        first, second = (
            [node.infer("shapes", image, deadline_ms=60_000).json()["detections"] for image in images] for node in nodes
        )
        if first != second or not all(first):
            sys.exit("The nodes do not give the same boxes, or found none.")
        cases = list(zip(images, first, strict=True))
        ports = [node.address[1] for node in nodes]

        with balancer(ports[:1]) as port:
            one = load(port, cases, seconds)
        with balancer(ports) as port:
            two = load(port, cases, seconds)
            killed = load(port, cases, seconds, halfway=nodes[0].process.kill)

    alone, together = rate(one, 1, seconds), rate(two, 1, seconds)
    scales = together >= TARGET * alone > 0 and not failures(one + two)
    print(f"One node:  {alone:5.1f} right answers/s, failures: {failures(one) or 'none'}")
    print(f"Two nodes: {together:5.1f} right answers/s, failures: {failures(two) or 'none'}")
    print(f"Two against one: {together / max(alone, 1e-9):.2f}x (target {TARGET}x: {verdict(scales)})")
    before, after = rate(killed, 1, seconds / 2), rate(killed, seconds / 2 + 1, seconds)
    slowest_ms = 1000 * max(answer.done_s - answer.sent_s for answer in killed)
    print(f"SIGKILL of one node: {before:.1f}/s before, {after:.1f}/s after, slowest answer {slowest_ms:.0f} ms")
    lost = failures(killed)
    print(f"Lost: {sum(lost.values())} of {len(killed)}, failures: {lost or 'none'} (target 0: {verdict(not lost)})")
    return 0 if scales and not lost else 1


if __name__ == "__main__":
    sys.exit(main())
