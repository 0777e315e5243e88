"""Good and bad requests of every protocol, while lanes are killed at random.

    python -m benchmarks.soak [--requests 100000]

The embedded detector on two stand-in DLA cores and the stand-in GPU, all replaying, and a pipeline whose crops go to
models in segments and in batches. It fails unless every request gets exactly one answer, each with its own id and its
own image's boxes and crops, and memory and open files stay flat.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httptools
import uvloop

from benchmarks.clients import Message, post
from benchmarks.common import machine, open_files, print_checks, resident_mb
from benchmarks.replaying import CACHE
from tests import graphs
from tests.scenes import distinct_pictures, shapes_table
from tests.segmented import segmented_classifier
from tests.servers import Server, descendants, eventually, serving

CLIENTS = 16
MOST_SECONDS = 1200
MEAN_SECONDS_BETWEEN_KILLS = 6
MOST_GROWTH_MB = 8
SHED = (429, 503, 504)


@dataclass(frozen=True)
class Probe:
    kind: str
    message: Message
    status: int
    content: Callable[[dict], object]
    expected: list = field(default_factory=list)  # the content of each device's answer, taken before the load


def make_config(folder: Path) -> str:
    split, whole = str(segmented_classifier(folder / "split.onnx")), str(graphs.classifier(folder / "whole.onnx"))
    crop_models = {
        "cpu between": ("dla", {"path": split}),
        "gpu between": ("dla", {"path": split, "unsupported_on": "gpu"}),
        "batched": ("gpu", {"path": whole}),
    }
    tables = [shapes_table(device, device, deadline_ms=2000) for device in ("dla", "gpu")]
    tables += [shapes_table(name, device, deadline_ms=2000, **keys) for name, (device, keys) in crop_models.items()]
    crops = ", ".join(f'{{ model = "{name}", max_count = 2 }}' for name in crop_models)
    return "".join(tables) + f'[pipelines.stages]\ndetector = "dla"\ndeadline_ms = 2000\ncrops = [{crops}]\n'


def is_shed(status: int, answer: dict) -> bool:
    return status in SHED or any(answer.get("crops_left_out", {}).values())


def make_cases() -> list[Probe]:
    def detections(answer: dict) -> object:
        return answer["detections"]

    def code(answer: dict) -> object:
        return answer["code"]

    cases = []
    for number, picture in enumerate(distinct_pictures(48)):
        model = ("dla", "dla", "gpu")[number % 3]
        native, text = f"/v1/models/{model}/infer", base64.b64encode(picture).decode()
        form = b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + picture + b"\r\n--x--\r\n"
        tensors = json.dumps({"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [text]}]})
        cases += [
            *[Probe("raw", post(native, picture), 200, detections)] * 3,
            Probe("tight deadline", post(f"{native}?deadline_ms=25", picture), 200, detections),
            Probe("pipeline", post("/v1/models/stages/infer", picture), 200, detections),
            Probe("form", post(native, form), 200, detections),
            Probe("base64", post(native, json.dumps({"image": text}).encode()), 200, detections),
            Probe("KServe", post(f"/v2/models/{model}/infer", tensors.encode()), 200, lambda answer: answer["outputs"]),
            Probe("DeepStack", post(f"/v1/vision/custom/{model}", form), 200, lambda answer: answer["predictions"]),
            Probe("truncated", post(native, picture[: len(picture) // 2]), 400, code),
            Probe("not an image", post(native, b"<html>" + picture), 415, code),
            Probe("empty", post(native, b""), 400, code),
            Probe("bad parameter", post(f"{native}?conf=7", picture), 422, code),
            Probe("no such model", post("/v1/models/nothing/infer", picture), 404, code),
        ]
    return cases


class Client:
    """One connection. A second answer to a request would be read as the next one's, and fail on its id."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._parser = httptools.HttpResponseParser(self)
        self._id, self._body, self._answers = b"", b"", []

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"x-request-id":
            self._id = value

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        self._answers.append((self._id, self._parser.get_status_code(), json.loads(self._body)))
        self._body = b""

    def send(self, message: Message, number: int) -> None:
        self.writer.write(
            b"%b%d\r\nX-Request-Id: %d\r\n\r\n%b" % (message.head, len(message.body), number, message.body)
        )

    async def ask(self, message: Message, number: int) -> tuple[int, dict]:
        self.send(message, number)
        while not self._answers:
            data = await asyncio.wait_for(self._reader.read(1 << 16), 30)
            assert data, f"request {number} got no answer"
            self._parser.feed_data(data)
        ((request_id, status, answer),), self._answers = self._answers, []
        assert request_id == b"%d" % number, f"request {number} got the answer to {request_id!r}"
        return status, answer


async def soak(server: Server, requests: int) -> tuple[Counter, list[str], list[dict[str, float]]]:
    cases, chance = make_cases(), random.Random(1)
    tally, wrong, readings = Counter(), [], []

    async def connect() -> Client:
        return Client(*await asyncio.open_connection(*server.address))

    first = await connect()
    for case in cases:
        while is_shed(*(reply := await first.ask(case.message, 0))):  # a deadline, while outputs are being recorded
            await asyncio.sleep(0.05)
        assert reply[0] == case.status, reply
        case.expected.append(case.content(reply[1]))
    first.writer.close()
    assert len({json.dumps(case.expected[0]) for case in cases if case.kind == "raw"}) == 48

    async def load(numbers: range) -> None:
        turns = iter(numbers)

        async def client() -> None:
            connection = await connect()
            for number in turns:
                case = chance.choice(cases)
                if number % 200 == 0:  # beside the counted ones, a client that leaves without its answer
                    leaver = await connect()
                    leaver.send(case.message, 0)
                    leaver.writer.close()
                status, answer = await connection.ask(case.message, number)
                tally[status] += 1
                tally["pipelines"] += case.kind == "pipeline" and not is_shed(status, answer)
                if is_shed(status, answer):
                    await asyncio.sleep(0.01)
                elif (status, case.content(answer)) != (case.status, case.expected[0]):
                    wrong.append(f"{number} ({case.kind}): {status} {answer}")
            connection.writer.close()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def kill_at_random() -> None:
        while True:
            await asyncio.sleep(chance.expovariate(1 / MEAN_SECONDS_BETWEEN_KILLS))
            if pid := chance.choice([lane["pid"] for lane in (await asyncio.to_thread(server.lanes)).values()]):
                os.kill(pid, signal.SIGKILL)
                tally["kills"] += 1

    for tenth in range(10):
        killer = asyncio.create_task(kill_at_random())
        await load(range(1 + tenth * requests // 10, 1 + (tenth + 1) * requests // 10))
        killer.cancel()
        await asyncio.sleep(0.3)
        readings.append(await asyncio.to_thread(read_when_quiet, server))
    return tally, wrong, readings


def read_when_quiet(server: Server) -> dict[str, float]:
    eventually(lambda: all(lane["state"] == "ready" and not lane["queue_depth"] for lane in server.lanes().values()))
    front, lanes = server.process.pid, server.lanes()
    dla = [lanes[device]["pid"] for device in ("dla:0", "dla:1")]
    return {
        "front MB": resident_mb(front),
        "DLA lane MB": max(map(resident_mb, dla)),
        "front files": open_files(front),
        "DLA lane files": min(map(open_files, dla)),
        "children": len(set(descendants(front)) - {pid for lane in dla for pid in descendants(lane)}),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    requests = parser.parse_args().requests
    env = {
        "ABREAST_HOME": CACHE,
        "STANDIN_DLA_REPLAY_MS": 1,
        "STANDIN_GPU_REPLAY_MS": 1,
        "STANDIN_DLA_RECORDINGS": CACHE / "recordings",
    }
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, serving(config=make_config(Path(name)), jetson=True, env=env) as server:
        tally, wrong, readings = uvloop.run(asyncio.wait_for(soak(server, requests), MOST_SECONDS))
        ended_well = server.stop() == 0 and "Traceback" not in server.log
    kills, pipelines = tally.pop("kills", 0), tally.pop("pipelines", 0)
    print(f"{machine()}; replaying stand-ins; {time.monotonic() - began:.0f} s, {kills} lanes killed")
    print(f"Answers by status: {dict(sorted(tally.items()))}; {pipelines} were the pipeline's, with all their crops")
    for name in readings[0]:
        print(f"{name:>15} after each tenth: {' '.join(f'{reading[name]:.0f}' for reading in readings)}")

    def growth(name: str) -> float:
        return max(reading[name] for reading in readings[5:]) - max(reading[name] for reading in readings[:2])

    checks = {
        f"all {requests} answered once": tally.total() == requests,
        f"none wrong or crossed {wrong[:3] or ''}": not wrong,
        "most good requests served": tally[200] > requests * 0.4,
        "the pipeline served": pipelines > requests * 0.02,
        "memory flat": max(growth("front MB"), growth("DLA lane MB")) < MOST_GROWTH_MB,
        "open files and processes flat": max(map(growth, ("front files", "DLA lane files", "children"))) <= 0,
        "no traceback, and exit status 0": ended_well,
    }
    return print_checks(checks)


if __name__ == "__main__":
    sys.exit(main())
