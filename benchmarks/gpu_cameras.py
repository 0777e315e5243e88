"""How many cameras a GPU and its host can serve through a pipeline, beside a script with a thread for each camera.

    python -m benchmarks.gpu_cameras --resnet FILE [--data FOLDER] [--timing-cache FILE]

Each camera is a file of 1280x720 H.264 at 15 frames a second and 2 Mbit/s, which pans over COCO images, is played at
its own speed and is decoded on the CPU. YOLOv5n finds objects, and ResNet-18 classifies the best eight, both in FP16.
A number of cameras holds if 99.9% of their frames have a result with all its crops within 100 ms; a skipped frame
counts against it. Abreast's time runs until a subscriber has read the event. The script's ends with its JSON.

Tracking is off, so that both sides do the same work.
"""

import asyncio
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import av
import cv2
import onnx
import orjson

from benchmarks import baseline, camera_script
from benchmarks.common import argument_parser, coco_images, cpu_seconds, machine, own_cpu_seconds, verdict
from benchmarks.gpu_server import build_with_timings
from engines.builds.store import file_digest, key_digest
from engines.core.devices import Device
from engines.gpu.probe import gpu_identity
from service.models.selection import load_config
from service.telemetry.board import read_board
from service.telemetry.hardware import describe_hardware
from tests.cameras import camera_table, cameras_of
from tests.scenes import shapes_table
from tests.servers import Server, eventually, serving

WIDTH, HEIGHT, FPS, BIT_RATE = 1280, 720, 15, 2_000_000
SCENES, SCENE_FRAMES = 8, 30  # each begins with a key frame
MOST_CROPS, LEAST_SIDE, RESIZE = 8, 16, 235
SHARE, TARGET_CAMERAS = 0.999, 16
SETTLING_S = 2

Result = tuple[float, float, int]  # of a frame with all its crops: its arrival, its age in seconds, and how many


def write_clips(folder: Path, jpegs: Sequence[bytes]) -> list[Path]:
    """The same scenes, each clip from another one on, so that the cameras do not all see a crowd at once."""
    with av.open(str(folder / "all.mp4"), "w") as file:
        options = {"g": str(SCENE_FRAMES), "bf": "0", "sc_threshold": "0", "preset": "veryfast"}
        stream = file.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT, bit_rate=BIT_RATE)
        stream.codec_context.thread_type = "FRAME"
        for jpeg in jpegs[:SCENES]:
            scene = cv2.resize(baseline.decode(jpeg), (WIDTH + 4 * SCENE_FRAMES, HEIGHT))
            for left in range(0, 4 * SCENE_FRAMES, 4):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + WIDTH].copy(), "bgr24")))
        file.mux(stream.encode(None))
    clips = [folder / f"from-{scene}.mp4" for scene in range(SCENES)]
    for scene, clip in enumerate(clips):
        with av.open(str(folder / "all.mp4")) as whole, av.open(str(clip), "w") as file:
            stream, packets = (
                file.add_stream_from_template(whole.streams.video[0]),
                [each for each in whole.demux() if each.size],
            )
            times = [each.dts for each in packets]
            for packet, at in zip(
                packets[scene * SCENE_FRAMES :] + packets[: scene * SCENE_FRAMES], times, strict=True
            ):
                packet.stream, packet.pts, packet.dts = stream, at, at
                file.mux(packet)
    return clips


def build_for_script(model: Path, timings: Path, home: Path) -> Path:
    """For one input. TensorRT can fail on timings that were merged, so each build has a file of its own."""
    from benchmarks.gpu_engine import build_stock_engine

    key = key_digest({"model": file_digest(model), **gpu_identity()})
    if (engine := home / f"script-{key}.engine").exists():
        return engine
    home.mkdir(parents=True, exist_ok=True)
    export = onnx.load(model)
    for value in (*export.graph.input[:1], *export.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(export, engine.with_suffix(".onnx"))
    if timings.exists():
        shutil.copyfile(timings, engine.with_suffix(".timings"))
    engine.write_bytes(build_stock_engine(engine.with_suffix(".onnx"), engine.with_suffix(".timings")))
    return engine


def holds(cameras: int, results: Sequence[Result], began: float, arguments: Namespace, remarks: str) -> bool:
    measured = [each for each in results if began <= each[0] < began + arguments.seconds]
    ages_ms, frames = sorted(1000 * age_s for _, age_s, _ in measured) or [0.0], cameras * FPS * arguments.seconds
    share = sum(age_s <= arguments.deadline_ms / 1000 for _, age_s, _ in measured) / frames
    crops = sum(each[2] for each in measured) / max(1, len(measured))
    print(
        f"  {cameras:3} cameras: {share:8.3%} of {frames} frames in time; p50 {statistics.median(ages_ms):.1f} ms, "
        f"most {ages_ms[-1]:.1f} ms; {crops:.1f} crops a frame; {remarks}",
        flush=True,
    )
    return share >= SHARE


def most_that_hold(trial: Callable[[int], bool], arguments: Namespace) -> str:
    """Doubles, then halves the gap until it is a tenth."""
    good, bad, cameras, trial_s = 0, None, arguments.first, 0.0
    ends = time.monotonic() + 60 * arguments.minutes
    while cameras > good and time.monotonic() + trial_s < ends:
        began = time.monotonic()
        good, bad = (cameras, bad) if trial(cameras) else (good, cameras)
        trial_s = time.monotonic() - began
        cameras = 2 * good if bad is None else (good + bad) // 2 if bad - good > good / 10 else good
    return f"{good} hold" + (f", and {bad} do not" if bad else ", and more were not tried")


async def read_events(server: Server, names: Sequence[str], seconds: float) -> list[tuple[float, bytes]]:
    lines: list[tuple[float, bytes]] = []

    async def follow(name: str) -> None:
        reader, writer = await asyncio.open_connection(*server.address, limit=1 << 20)
        writer.write(f"GET /v1/cameras/{name}/events HTTP/1.1\r\nHost: abreast\r\n\r\n".encode())
        try:
            while line := await reader.readline():
                if line.startswith(b"data: "):
                    lines.append((time.time(), line[6:]))
        finally:
            writer.close()

    await asyncio.wait([asyncio.create_task(follow(name)) for name in names], timeout=seconds)
    return lines


class AbreastTrials:
    def __init__(self, server: Server, config: Path, clips: Sequence[Path], arguments: Namespace) -> None:
        self.held: set[int] = set()
        self._server, self._config, self._clips, self._arguments = server, config, clips, arguments
        self._models = config.read_text()

    def __call__(self, cameras: int, track: bool = False) -> bool:
        server, seconds, names = self._server, self._arguments.seconds, [f"camera{each}" for each in range(cameras)]
        clips = self._clips * cameras
        tables = (camera_table(*each, model="both", loop=True, track=track) for each in zip(names, clips, strict=False))
        self._config.write_text(self._models + "".join(tables))
        server.http.post("/v1/reload").raise_for_status()
        eventually(lambda: time.sleep(0.2) or all(each["frames"]["received"] for each in cameras_of(server).values()))
        time.sleep(SETTLING_S - 0.5)
        pids = server.process.pid, server.lanes()["gpu"]["pid"]
        before, skipped = [cpu_seconds(pids[0]), *map(own_cpu_seconds, pids)], self._skipped()
        began, watched_s = time.time() + 0.5, seconds + 0.5 + self._arguments.deadline_ms / 1000 + 0.1
        events = [(at, orjson.loads(line)) for at, line in asyncio.run(read_events(server, names, watched_s))]
        after = [cpu_seconds(pids[0]), *map(own_cpu_seconds, pids)]
        whole, front, lane = ((now - was) / watched_s for now, was in zip(after, before, strict=True))
        results = [
            (event["time"], at - event["time"], sum(map(_has_fresh_crop, event["detections"])))
            for at, event in events
            if not any(event.get("crops_left_out", {}).values())
        ]
        remarks = f"{whole:.1f} cores, {front:.2f} of them the front's and {lane:.1f} the lane's; "
        remarks += f"{len(events) - len(results)} events lack crops; skipped {dict(self._skipped() - skipped)}"
        if is_held := holds(cameras, results, began, self._arguments, remarks):
            self.held.add(cameras)
        return is_held

    def _skipped(self) -> Counter[str]:
        return sum((Counter(each["frames"]["skipped"]) for each in cameras_of(self._server).values()), Counter())


def _has_fresh_crop(detection: dict) -> bool:
    return any("age_ms" not in each for each in detection.get("crops", {}).values())


def script_trial(engines: Sequence[Path], clips: Sequence[Path], arguments: Namespace, cameras: int) -> bool:
    crops = {"most_crops": MOST_CROPS, "least_side": LEAST_SIDE, "resize": RESIZE}
    run = partial(camera_script.run, engines, (clips * cameras)[:cameras], FPS, arguments.seconds, SETTLING_S, **crops)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        began, results, cores = process.submit(run).result()
    return holds(cameras, results, began, arguments, f"{cores:.1f} cores")


def parse_arguments() -> Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--resnet", type=Path, required=True, help="the default model's resnet18.onnx")
    parser.add_argument("--timing-cache", type=Path, help="keeps TensorRT's timings, which take minutes")
    parser.add_argument("--home", type=Path, help="keeps the builds")
    parser.add_argument("--minutes", type=float, default=1.5, help="the most for each side's search")
    parser.add_argument("--seconds", type=int, default=8, help="measured for each number of cameras")
    parser.add_argument("--first", type=int, default=TARGET_CAMERAS, help="the number of cameras to begin with")
    parser.add_argument("--deadline-ms", type=float, default=100, help="for a rehearsal on the stand-ins")
    return parser.parse_args()


def main() -> int:
    arguments, began = parse_arguments(), time.monotonic()
    yolo, resnet = arguments.data / "models" / "yolov5n.onnx", arguments.resnet.resolve()
    timings = arguments.data / "timing-caches"
    print(f"{describe_hardware(Device('gpu'), read_board()).name}, with {machine()}.", flush=True)
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        folder, home = Path(name), (arguments.home or Path(name)).resolve()
        builds = [
            pool.submit(build_for_script, yolo, timings / "yolov5n-stock-fp16.cache", home),
            pool.submit(build_for_script, resnet, timings / "resnet18-fp16.cache", home),
        ]
        (config := folder / "abreast.toml").write_text(
            shapes_table("yolo", "gpu", path=str(yolo))
            + shapes_table("resnet", "gpu", path=str(resnet))
            + f'preprocess = {{ resize = {RESIZE}, crop = 224, interpolation = "bicubic" }}\n'
            + f'[pipelines.both]\ndetector = "yolo"\ndeadline_ms = {arguments.deadline_ms}\n'
            + f'crops = [{{ model = "resnet", min_size = {LEAST_SIDE}, max_count = {MOST_CROPS} }}]\n'
        )
        writing = pool.submit(write_clips, folder, list(coco_images(arguments.data).values()))
        for model in load_config(config).models.values():
            pool.submit(build_with_timings, model.build_config(), home, arguments.timing_cache).result()
        clips = writing.result()
        pool.shutdown()  # its processes have contexts on the GPU
        with serving(config, env={"ABREAST_HOME": home}) as server:
            print(f"The builds took {time.monotonic() - began:.0f} s.\nAbreast", flush=True)
            trials = AbreastTrials(server, config, clips, arguments)
            print(" ", ours := most_that_hold(trials, arguments), flush=True)
            most = max(trials.held, default=0)
            print("Abreast, with track = true", flush=True)
            trials(max(most, arguments.first), track=True)
            if server.lanes()["gpu"]["restarts"] or "Traceback" in server.log:
                sys.exit(f"The server failed:\n{server.log}")
        print("The script", flush=True)
        engines = [each.result() for each in builds]
        theirs = most_that_hold(partial(script_trial, engines, clips, arguments), arguments)
    print(f"Abreast: {ours}. The script: {theirs}. At least {TARGET_CAMERAS}: {verdict(most >= TARGET_CAMERAS)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
