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
from typing import NamedTuple, get_args

from benchmarks.common import argument_parser, verdict
from benchmarks.polled_lanes import LoadWork, Now, PolledExecutor, PolledGenerator, PolledServer, Poller, Stream, Work
from engines.core.errors import AbreastError
from service.admission.interface import Policy, ScheduledModel, SchedulerSettings
from service.admission.priors import SlowdownPriors
from service.common.percentiles import nearest_rank
from service.models.profiles import Profile
from service.telemetry.board import Board
from service.tools.profiler import intervals
from service.tools.profiler.executors import LoadedReplica
from service.tools.profiler.measurement import Method, measure_profile
from service.tools.profiler.trials import Trial, TrialRunner

ON_TIME, FIFO_ON_TIME, PREDICTION_ERROR = 0.99, 0.5, 0.06
SMALL_MULTIPROCESSORS = 16
PROFILED_LEVELS = tuple(step / 16 for step in range(2, 17, 2))
HELD_OUT_LEVELS = tuple(step / 16 for step in range(1, 16, 2))
FLOOD_DEADLINE_S = 0.05
SECONDS_A_POLICY, ROUNDS = 3.0, 2


class Pacing(NamedTuple):
    """In terms of the profile, so that it means the same on another GPU."""

    period: float  # in solo run times
    deadline: float  # from the solo run time (0) to that beside the flood (1)


# The checks are made on the first. Its deadline is near the longest that fifo misses, because Python takes a third of
# a millisecond of the slack. The others show less slack and half the rate.
PACINGS = (Pacing(2.5, 0.9), Pacing(2.5, 0.75), Pacing(5.0, 0.9))


@dataclass
class Testbed:
    board: Board
    frames: LoadedReplica
    flood: LoadedReplica
    work: dict[str, Work]  # by model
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


@dataclass
class PolicyResult:
    frames: int
    on_time_share: float
    refused: int
    p50_ms: float
    p99_ms: float
    flood_per_s: float  # on time


@dataclass
class Comparison:
    frames_per_s: float
    deadline_ms: float
    turns_bound_per_s: float  # the flood's rate if it had every moment that no frame needs
    outcomes: dict[str, PolicyResult]  # by policy

    @property
    def gain(self) -> float:
        """Over taking turns with no gaps. The measured `turns` also pays for this harness's one Python thread."""
        return self.outcomes["contention"].flood_per_s / self.turns_bound_per_s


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
            [runner.time_runs(Trial((bed.frames,), each), trial_s)[bed.frames] for each in (level, None)]
            for _ in range(3)
        ]
        gbps = runner.generated_gbps(level, trial_s)
        measured = intervals.slowdown(*zip(*repeats, strict=True)).value
        predicted = priors.under_load(profile.replicas[0].replica, gbps)
        predictions.append(SlowdownCheck(gbps, predicted, measured))
    return profile, predictions


def compare_policies(bed: Testbed, profile: Profile, pacing: Pacing, seconds: float) -> Comparison:
    """Each policy runs for `seconds` in all, in interleaved rounds that each start from the profile alone."""
    solo_s, flood_s = (entry.alone.mean_ms.value / 1000 for entry in profile.replicas)
    deadline_s = solo_s * (1 + pacing.deadline * (profile.together[0].slowdown.value - 1))
    frame_model = ScheduledModel(bed.frames.model, (bed.frames.device,), deadline_s, priority=1)
    flood_model = ScheduledModel(bed.flood.model, (bed.flood.device,), FLOOD_DEADLINE_S, priority=2)
    rounds: dict[Policy, list[tuple[Stream, Stream]]] = {policy: [] for policy in get_args(Policy)}
    for _ in range(ROUNDS):
        for policy, played in rounds.items():
            frames = Stream(frame_model, bed.work[frame_model.name], pacing.period * solo_s)
            flood = Stream(flood_model, bed.work[flood_model.name], None)
            settings = SchedulerSettings(policy, grant_ahead=True)
            PolledServer([frames, flood], profile.estimates(), settings, bed.now).serve(seconds / ROUNDS)
            played.append((frames, flood))
    outcomes: dict[str, PolicyResult] = {policy: _outcome(played, seconds) for policy, played in rounds.items()}
    return Comparison(1 / (pacing.period * solo_s), 1000 * deadline_s, (1 - 1 / pacing.period) / flood_s, outcomes)


def _outcome(played: list[tuple[Stream, Stream]], seconds: float) -> PolicyResult:
    offered = sum(frames.offered for frames, _ in played)
    latencies_ms = sorted(1000 * each for frames, _ in played for each in frames.latencies) or [0.0]
    return PolicyResult(
        frames=offered,
        on_time_share=sum(frames.on_time for frames, _ in played) / offered,
        refused=sum(frames.refused for frames, _ in played),
        p50_ms=nearest_rank(latencies_ms, 50),
        p99_ms=nearest_rank(latencies_ms, 99),
        flood_per_s=sum(flood.on_time for _, flood in played) / seconds,
    )


def verdicts(predictions: list[SlowdownCheck], judged: Comparison) -> dict[str, bool]:
    kept, fifo = (judged.outcomes[policy].on_time_share for policy in ("contention", "fifo"))
    worst = max(abs(prediction.error) for prediction in predictions)
    return {
        f"contention keeps {kept:.2%} of frames on time (at least {ON_TIME:.0%})": kept >= ON_TIME,
        f"fifo keeps {fifo:.2%} (under {FIFO_ON_TIME:.0%})": fifo < FIFO_ON_TIME,
        f"the worst prediction is {worst:.1%} off (at most {PREDICTION_ERROR:.0%})": worst <= PREDICTION_ERROR,
    }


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
        print(f"\n{comparison.frames_per_s:.0f} frames a second, deadline {comparison.deadline_ms:.2f} ms")
        print("policy      frames  on time  refused  p50 ms  p99 ms  flood jobs a second")
        for policy, outcome in comparison.outcomes.items():
            print("{:11} {:6} {:8.2%} {:8} {:7.2f} {:7.2f} {:8.0f}".format(policy, *asdict(outcome).values()))
        bound = comparison.turns_bound_per_s
        print(f"taking turns with no gaps would give {bound:.0f}; contention does {comparison.gain:.2f}x that")


def run(bed: Testbed, scale: float) -> tuple[Profile, list[SlowdownCheck], list[Comparison]]:
    gc.collect()
    gc.freeze()  # or a full collection stalls the only thread for many frames
    profile, predictions = profile_and_predict(bed, 16 * scale)
    comparisons = [compare_policies(bed, profile, pacing, SECONDS_A_POLICY * scale) for pacing in PACINGS]
    frames, flood = profile.replicas
    replicas = (frames.model_copy(update={"deadline_ms": round(comparisons[0].deadline_ms, 2)}), flood)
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
        work: dict[str, Work] = {frames.model: EngineWork(gpu, engine, stream), copies.model: flood}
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
    parser.add_argument("--scale", type=float, default=1.0, help="of the minute that it takes")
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
    results = {**verdicts(predictions, comparisons[0]), **checks}
    print(f"\nOn a real GPU and no DLA: {profile.board.name}")
    for claim, holds in results.items():
        print(f"{verdict(holds):7}{claim}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
