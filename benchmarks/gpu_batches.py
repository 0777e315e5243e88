"""A GPU run's time by the size of its batch, beside a run of the same model's engine without batches. In FP16.

    python -m benchmarks.gpu_batches resnet18.onnx --timing-cache abreast.cache

It needs an NVIDIA GPU. Without timings from an earlier run, each of the two builds takes minutes.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.common import print_checks
from benchmarks.gpu_engine import median_ms
from engines.builds.batch_times import fill_slots
from engines.builds.planner import make_plan
from engines.core.engine import Slot
from engines.core.errors import AbreastError, BuildError
from engines.core.payloads import Options
from engines.core.plan import Artifact, BuildConfig
from engines.gpu.builder import build_engine
from engines.gpu.driver import import_pycuda
from engines.gpu.engine import GpuEngine
from engines.gpu.manifest import ENGINE_FILE, BatchManifest
from engines.gpu.probe import gpu_identity
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload

QUEUED_RUNS = 20
MOST_SINGLE_RATIO = 1.05  # for noise


def build(arguments: argparse.Namespace, folder: Path) -> tuple[Artifact, Artifact]:
    """The model without batches and with them. Both have the same static engine."""
    plain, batched = folder / "plain", folder / "batched"
    plan = make_plan(BuildConfig(path=arguments.model), "gpu", batched)
    cache = arguments.timing_cache or folder / "timings"
    build_engine(plan, batched, batched, timing_cache=cache, max_batch=arguments.max_batch, progress=print)
    if not BatchManifest.is_in(batched):
        raise BuildError("The model has no engine for batches, so there is nothing to compare.")
    shutil.copytree(batched, plain, ignore=shutil.ignore_patterns(BatchManifest.file, BatchManifest.engine_file))
    sizes = [(batched / name).stat().st_size / 1e6 for name in (BatchManifest.engine_file, ENGINE_FILE)]
    print("The engine for batches has {:.0f} MB, and the static one {:.0f} MB.".format(*sizes))
    return Artifact(plan=plan, folder=plain), Artifact(plan=plan, folder=batched)


def open_filled(artifact: Artifact, name: str) -> GpuEngine:
    free, began = import_pycuda().mem_get_info()[0], time.perf_counter()
    engine = GpuEngine(artifact, slots=4)
    taken = (free - import_pycuda().mem_get_info()[0]) / 1e6
    print(f"{name}: opens in {time.perf_counter() - began:.2f} s, with {taken:.0f} MB of the device's memory.")
    Processor(artifact).run(engine, sample_payload(artifact.plan), Options())
    fill_slots(engine.slots)
    return engine


def run(engine: GpuEngine, slots: Sequence[Slot]) -> None:
    engine.submit_batch(slots)
    engine.wait(slots[0])


def keep_queue_full(engine: GpuEngine, count: int) -> None:
    runs = engine.slots[:count], engine.slots[count : 2 * count]
    engine.submit_batch(runs[0])
    for index in range(1, QUEUED_RUNS):
        engine.submit_batch(runs[index % 2])
        engine.wait(runs[(index - 1) % 2][0])
    engine.wait(runs[(QUEUED_RUNS - 1) % 2][0])


def compare(plain: GpuEngine, batched: GpuEngine, rounds: int) -> int:
    counts = range(1, min(batched.max_batch, len(batched.slots) // 2) + 1)
    cases = {"no batches": (plain, 1)} | {f"batch of {count}": (batched, count) for count in counts}
    adjacent, apart = (
        median_ms(
            {name: partial(run, each, each.slots[::step][:count]) for name, (each, count) in cases.items()}, rounds
        )
        for step in (1, 2)
    )
    queued = median_ms({name: partial(keep_queue_full, *case) for name, case in cases.items()}, max(rounds // 10, 1))
    print(f"\n{'A run, in ms':14}{'alone':>8}{'slots apart':>13}{'queued':>9}{'inputs a second, queued':>26}")
    for name, (_, count) in cases.items():
        each, gain = queued[name] / QUEUED_RUNS, count * queued["no batches"] / queued[name]
        print(f"{name:14}{adjacent[name]:8.3f}{apart[name]:13.3f}{each:9.3f}{1000 * count / each:18.0f}{gain:7.2f}x")
    ratios = {"alone": adjacent, "queued": queued}
    return print_checks(
        {
            f"One input, {how}, takes {ratio:.2f}x as long as without batches": ratio <= MOST_SINGLE_RATIO
            for how, ratio in ((how, times["batch of 1"] / times["no batches"]) for how, times in ratios.items())
        }
    )


def measure(arguments: argparse.Namespace, folder: Path) -> int:
    identity = gpu_identity()
    print(f"{identity['name']}, TensorRT {identity['tensorrt']}; {arguments.model.name}; wall time with the copies.")
    plain, batched = build(arguments, folder)
    context = import_pycuda().Device(0).retain_primary_context()
    context.push()
    try:
        GpuEngine(plain).close()  # the first engine of a process also pays for TensorRT's own kernels
        with open_filled(plain, "Without batches") as without, open_filled(batched, "With batches") as engine:
            return compare(without, engine, arguments.rounds)
    finally:
        context.pop()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--max-batch", type=int, default=16)
    parser.add_argument("--timing-cache", type=Path, help="keeps TensorRT's timings")
    parser.add_argument("--rounds", type=int, default=200, help="measurements of which the median counts")
    try:
        with tempfile.TemporaryDirectory() as folder:
            return measure(parser.parse_args(), Path(folder))
    except AbreastError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
