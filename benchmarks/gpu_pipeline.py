"""Detect and classify on a GPU: one request to a pipeline, beside the same work in nine requests.

    python -m benchmarks.gpu_pipeline --resnet FILE [--data FOLDER] [--timing-cache FILE]

YOLOv5n and ResNet-18 in FP16, on the COCO JPEGs in which the detector finds eight boxes at a score of 0.1. The client
of the nine requests decodes the JPEG while the detector has it, cuts the crops, and sends all eight at once as raw RGB.
That runs twice: with the server batching the crops that wait together, as it does by default, and with `max_batch = 1`.
"""

import asyncio
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import simplejpeg
import uvloop

from benchmarks.clients import Pool, post
from benchmarks.common import argument_parser, coco_images, machine, own_cpu_seconds, print_checks
from benchmarks.gpu_server import build_with_timings
from engines.core.devices import Device
from service.config.schema import ModelConfig
from service.telemetry.board import read_board
from service.telemetry.hardware import describe_hardware
from tests.scenes import shapes_table
from tests.servers import Server, serving

CROPS = 8
QUERY = f"conf=0.1&max_det={CROPS}&top_k=1"
GENERATORS = 6
FRAMES_IN_FLIGHT = (1, 24)  # each of the nine-request frames has up to eight requests out
ROUNDS = 3
WAYS = {"pipeline": "One request", "resnet": "Nine requests, batched", "single": "Nine requests, max_batch = 1"}
PIPELINE = f'[pipelines.pipeline]\ndetector = "yolo"\ncrops = [{{ model = "resnet", max_count = {CROPS} }}]\n'


async def answer_of(pool: Pool, model: str, body: bytes, query: str) -> dict:
    status, reply = await pool.ask(post(f"/v1/models/{model}/infer?{query}", body))
    if status != 200:
        raise RuntimeError(f"{model} answered {status}: {reply!r}")
    return orjson.loads(reply)


async def classes_of(pool: Pool, way: str, jpeg: bytes) -> list[int]:
    """The best class of each crop."""
    if way == "pipeline":
        detections = (await answer_of(pool, way, jpeg, QUERY))["detections"]
        return [each["crops"]["resnet"]["classes"][0]["class_id"] for each in detections]
    detecting = asyncio.ensure_future(answer_of(pool, "yolo", jpeg, QUERY))
    await asyncio.sleep(0)
    pixels, asked = simplejpeg.decode_jpeg(jpeg), []
    for detection in (await detecting)["detections"]:
        left, top, right, bottom = detection["box"]
        crop = pixels[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)]
        query = f"format=rgb&width={crop.shape[1]}&height={crop.shape[0]}&top_k=1"
        asked.append(answer_of(pool, way, crop.tobytes(), query))
    return [each["classes"][0]["class_id"] for each in await asyncio.gather(*asked)]


def generate(at: float, url: str, way: str, jpegs: Sequence[bytes], clients: int, seconds: float) -> int:
    """Returns the frames that ended in time."""

    async def client(pool: Pool, turn: int) -> int:
        frames = 0
        while True:
            assert len(await classes_of(pool, way, jpegs[(turn + frames) % len(jpegs)])) == CROPS
            if time.monotonic() > at + seconds:
                return frames
            frames += 1

    async def run() -> int:
        pool = Pool(url)
        await pool.open(clients * CROPS)
        await asyncio.sleep(at - time.monotonic())
        frames = await asyncio.gather(*(client(pool, 5 * number) for number in range(clients)))
        pool.close()
        return sum(frames)

    return uvloop.run(run())


def rate(
    server: Server, pool: Executor, way: str, jpegs: Sequence[bytes], in_flight: int, seconds: float
) -> tuple[float, ...]:
    """Frames a second, and the front's and the lane's CPU milliseconds for a frame."""
    generators, at = min(GENERATORS, in_flight), time.monotonic() + 0.3
    pids = server.process.pid, server.lanes()["gpu"]["pid"]
    before = [own_cpu_seconds(pid) for pid in pids]
    parts = [
        pool.submit(generate, at, server.url, way, jpegs, in_flight // generators, seconds) for _ in range(generators)
    ]
    frames = max(1, sum(each.result() for each in parts))
    return frames / seconds, *(
        1000 * (own_cpu_seconds(pid) - was) / frames for pid, was in zip(pids, before, strict=True)
    )


def all_classes(url: str, way: str, jpegs: Sequence[bytes]) -> np.ndarray:
    async def run() -> list[list[int]]:
        pool = Pool(url)
        found = [await classes_of(pool, way, jpeg) for jpeg in jpegs]
        pool.close()
        return found

    return np.array(uvloop.run(run()))


def compare(server: Server, pool: Executor, jpegs: Sequence[bytes], in_flight: int, seconds: float) -> float:
    """Returns the pipeline's rate over the faster of the others'."""
    rounds = [{way: rate(server, pool, way, jpegs, in_flight, seconds) for way in WAYS} for _ in range(ROUNDS)]
    medians = {way: [*map(statistics.median, zip(*(each[way] for each in rounds), strict=True))] for way in WAYS}
    print(f"{in_flight} frame(s) in flight:")
    for way, (per_second, front_ms, lane_ms) in medians.items():
        print(
            f"  {WAYS[way]}: {per_second:.0f} frames a second ({medians['pipeline'][0] / per_second:.2f}x). "
            f"CPU a frame: front {front_ms:.2f} ms, lane {lane_ms:.2f} ms",
            flush=True,
        )
    return medians["pipeline"][0] / max(medians["resnet"][0], medians["single"][0])


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--resnet", type=Path, required=True, help="resnet18.onnx, from ABREAST_HOME/models")
    parser.add_argument("--timing-cache", type=Path, help="keeps TensorRT's timings, which take minutes")
    parser.add_argument("--home", type=Path, help="keeps the builds")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    arguments = parser.parse_args()
    yolo, resnet = {"path": str(arguments.data / "models" / "yolov5n.onnx")}, {"path": str(arguments.resnet.resolve())}
    models = {"yolo": yolo, "resnet": resnet, "single": {**resnet, "max_batch": 1}}
    config = "".join(shapes_table(name, "gpu", **keys) for name, keys in models.items()) + PIPELINE
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(GENERATORS, spawn) as pool:
        home = arguments.home or Path(scratch)
        with ProcessPoolExecutor(1, spawn) as builder:
            for keys in models.values():
                build_config = ModelConfig(**keys).build_config()
                builder.submit(build_with_timings, build_config, home, arguments.timing_cache).result()
        list(pool.map(time.sleep, [0.1] * GENERATORS))  # starts them
        with serving(config=config, env={"ABREAST_HOME": home}) as server:
            found = {jpeg: server.infer("yolo", jpeg, conf=0.1).json() for jpeg in coco_images(arguments.data).values()}
            jpegs = [jpeg for jpeg, reply in found.items() if len(reply["detections"]) >= CROPS]
            print(f"{describe_hardware(Device('gpu'), read_board()).name}, with {machine()}; {len(jpegs)} images.")
            same = all_classes(server.url, "pipeline", jpegs) == all_classes(server.url, "single", jpegs)
            print(f"{same.sum()} of {same.size} crops have the same best class in a batch as in a single run.")
            ratios = [compare(server, pool, jpegs, in_flight, arguments.seconds) for in_flight in FRAMES_IN_FLIGHT]
            if server.lanes()["gpu"]["restarts"]:
                sys.exit(f"The lane failed:\n{server.log}")
    return print_checks({"The same classes": same.all(), "3x the faster way with nine requests": ratios[-1] >= 3})


if __name__ == "__main__":
    sys.exit(main())
