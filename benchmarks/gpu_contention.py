"""The profiler, the contention model and the scheduler against real memory contention, on one GPU split in two.

    python -m benchmarks.gpu_contention [--data FOLDER] [--profile PROFILE.json] [--json FIGURES.json]

YOLOv5n runs on 16 multiprocessors as a periodic stream. On all the others runs a flood of large copies at a lower
priority. The two share only the L2 cache and the DRAM. This is a GPU and no DLA. It needs TensorRT, PyCUDA,
cuda-bindings, nvcc, and a GPU with green contexts and 8 GiB free.

Frames are decoded beforehand. A frame's time runs from its scheduled arrival until its outputs are on the host, and
a frame that is refused or dropped counts as missed.
"""

import gc
import json
import statistics
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.common import argument_parser, verdict
from benchmarks.policy_trial import FLOOD_DEADLINE_S, SCENARIOS, Comparison, Device, Scenario, compare, print_comparison
from benchmarks.polled_lanes import LoadWork, Now, PolledExecutor, PolledGenerator, Poller, RepeatableWork
from engines.core.errors import AbreastError
from service.admission.priors import SlowdownPriors
from service.models.profiles import Profile
from service.telemetry.board import Board
from service.tools.profiler import intervals
from service.tools.profiler.executors import LoadedReplica
from service.tools.profiler.measurement import Method, measure_profile
from service.tools.profiler.trials import Trial, TrialRunner

SMALL_MULTIPROCESSORS = 16
PROFILED_LEVELS = tuple(step / 16 for step in range(2, 17, 2))
HELD_OUT_LEVELS = tuple(step / 16 for step in range(1, 16, 2))
SECONDS_A_REPEAT, REPEATS = 1.5, 5


@dataclass
class Testbed:
    board: Board
    frames: LoadedReplica
    flood: LoadedReplica
    work: dict[str, RepeatableWork]  # by model
    generator: LoadWork
    generator_description: str
    now: Now = time.monotonic


@dataclass
class SlowdownCheck:
    outside_gbps: float
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def profile_and_predict(bed: Testbed, seconds: float) -> tuple[Profile, list[SlowdownCheck]]:
    """Profiles, and then measures at loads halfway between the profiled ones."""
    poller = Poller(bed.now)
    executors = [PolledExecutor(poller, bed.work[replica.model], [replica]) for replica in (bed.frames, bed.flood)]
    generator = PolledGenerator(poller, bed.generator, bed.generator_description)
    method = Method(seconds, levels=PROFILED_LEVELS, rates={replica.model: 200 for replica in (bed.frames, bed.flood)})
    profile = measure_profile(executors, generator, bed.board, method, timer=poller)

    priors, runner = SlowdownPriors(profile.estimates()), TrialRunner(executors, generator, poller)
    trial_s = seconds / 200
    predictions = []
    for level in HELD_OUT_LEVELS:
        repeats = [
            [runner.time_runs(Trial((bed.frames,), each), trial_s).lengths[bed.frames] for each in (level, None)]
            for _ in range(3)
        ]
        gbps = runner.generated_gbps(level, trial_s)
        measured = intervals.slowdown(*zip(*repeats, strict=True)).value
        predicted = priors.under_load(profile.replicas[0].replica, gbps)
        predictions.append(SlowdownCheck(gbps, predicted, measured))
    return profile, predictions


def compare_policies(bed: Testbed, profile: Profile, scenario: Scenario, seconds: float, repeats: int) -> Comparison:
    frames, flood = (Device(entry.replica, bed.work[entry.model]) for entry in profile.replicas)
    return compare(scenario, (frames, flood), profile.estimates(), bed.now, seconds, repeats)


def print_figures(profile: Profile, predictions: list[SlowdownCheck], comparisons: list[Comparison]) -> None:
    for entry, pair, control in zip(profile.replicas, profile.together, profile.controls, strict=True):
        print(
            f"{entry.model} on {entry.hardware}: {entry.alone.mean_ms.value:.3f} ms alone, "
            f"{pair.slowdown.value:.2f}x beside the other, {control.slowdown.value:.2f}x beside compute only"
        )
    print("\nLoads that were not profiled\n    GB/s  predicted  measured   error")
    for each in predictions:
        print(f"{each.outside_gbps:8.0f} {each.predicted:10.3f} {each.measured:9.3f} {each.error:+7.1%}")
    print(f"mean error {statistics.mean(abs(each.error) for each in predictions):.1%}")
    for comparison in comparisons:
        print_comparison(comparison)


def run(bed: Testbed, scale: float) -> tuple[Profile, list[SlowdownCheck], list[Comparison]]:
    gc.collect()
    gc.freeze()  # or a full collection stalls the only thread for many frames
    profile, predictions = profile_and_predict(bed, 16 * scale)
    comparisons = [compare_policies(bed, profile, each, SECONDS_A_REPEAT * scale, REPEATS) for each in SCENARIOS]
    frames, flood = profile.replicas
    deadline_ms = round(SCENARIOS[1].deadline * frames.alone.mean_ms.value, 2)
    replicas = (frames.model_copy(update={"deadline_ms": deadline_ms}), flood)
    note = "Both devices are parts of one GPU, which share its L2 cache and its DRAM. No DLA and no Jetson took part."
    return profile.model_copy(update={"replicas": replicas, "notes": (note, *profile.notes)}), predictions, comparisons


def run_on_gpu(
    data: Path, flood_mib: int, scale: float
) -> tuple[Profile, list[SlowdownCheck], list[Comparison], dict[str, bool]]:
    from benchmarks.borrowed_stream import BorrowingEngine
    from benchmarks.split_gpu import EngineWork, FloodWork, GeneratorWork, SplitGpu
    from engines.builds.building import build_artifact
    from engines.builds.store import Store
    from engines.core.payloads import EncodedImage, Options
    from engines.core.plan import BuildConfig
    from engines.tasks.processor import Processor
    from service.config.home import abreast_home
    from tests.boxes import match_boxes

    artifact = build_artifact(
        BuildConfig(path=data / "models" / "yolov5n.onnx"), "gpu", Store(abreast_home() / "store")
    )
    gpu = SplitGpu(SMALL_MULTIPROCESSORS)
    stream, flood, small, large = gpu.small.stream(), FloodWork(gpu, flood_mib << 20), gpu.small, gpu.large
    frames = LoadedReplica(
        model="yolov5n",
        device=f"gpu:{small.multiprocessors}sm",
        hardware=f"{small.multiprocessors} multiprocessors of an {gpu.name}",
        engine_key=artifact.key,
        precision=artifact.plan.precision,
        deadline_ms=1000,  # until the profile sets it
        run_s=0.001,
        traffic_bytes=artifact.plan.traffic_bytes,
        priority=1,
    )
    copies = replace(
        frames,
        model=f"copy-{flood_mib}MiB",
        device=f"gpu:{large.multiprocessors}sm",
        hardware=f"the other {large.multiprocessors} multiprocessors of an {gpu.name}",
        engine_key="gpu_load.cu",
        precision="fp32",
        traffic_bytes=flood.traffic_bytes,
        deadline_ms=1000 * FLOOD_DEADLINE_S,
        priority=2,
    )
    processor = Processor(artifact)
    picture = max((data / "coco" / "images").iterdir(), key=lambda path: path.stat().st_size)
    payload = EncodedImage(picture.read_bytes())
    with BorrowingEngine(artifact, stream=stream) as engine:
        undisturbed = processor.run(engine, payload, Options())
        for _ in range(200):  # until the clocks are up
            engine.run(engine.slots[0])
        work: dict[str, RepeatableWork] = {frames.model: EngineWork(gpu, engine, stream), copies.model: flood}
        description = f"a copy kernel on {large.multiprocessors} multiprocessors of the same GPU"
        board = Board(name=f"{gpu.name}, split in two by green contexts")
        figures = run(Testbed(board, frames, copies, work, GeneratorWork(gpu), description), scale)
        last = processor.finish(processor.prepare(payload), engine.slots[0], Options())
    boxes = len(getattr(undisturbed, "boxes", ()))
    same = boxes > 0 and match_boxes(undisturbed, last, pixels=0.01, score=1e-4).found == 1
    checks = {
        f"the last frame has the {boxes} boxes of the first": same,
        "the flood copied its whole buffer": flood.has_copied_everything(),
    }
    return *figures, checks


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--flood-mib", type=int, choices=(512, 1024, 2048), default=1024, help="that a job copies")
    parser.add_argument("--scale", type=float, default=1.0, help="of the five minutes that it takes")
    parser.add_argument("--profile", type=Path, help="write the profile here, for `abreast report`")
    parser.add_argument("--json", type=Path, help="write the figures here")
    arguments = parser.parse_args()
    try:
        profile, predictions, comparisons, checks = run_on_gpu(arguments.data, arguments.flood_mib, arguments.scale)
    except AbreastError as error:
        sys.exit(str(error))
    print_figures(profile, predictions, comparisons)
    if arguments.profile:
        profile.save(arguments.profile)
    if arguments.json:
        figures = {"predictions": list(map(asdict, predictions)), "comparisons": list(map(asdict, comparisons))}
        arguments.json.write_text(json.dumps({"hardware": profile.board.name, **figures}, indent=1))
    print(f"\nOn a real GPU and no DLA: {profile.board.name}")
    for claim, holds in checks.items():
        print(f"{verdict(holds):7}{claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
