"""Runs a case on a device as a lane would. Runs in a child that uses no other device."""

import base64
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from engines.builds.loading import open_engine
from engines.core.devices import Device
from engines.core.engine import Engine, Slot
from engines.core.payloads import Options, Result
from engines.core.plan import Artifact
from engines.dla import cudla
from engines.dla.descriptors import read_descriptors
from engines.dla.engine import DlaEngine
from engines.dla.loadables import loadable_file
from service.tools.doctor.selftest.cases import Case, distance
from service.tools.doctor.selftest.context import CudaState, cuda_state

QUEUED = 2
FEW_TASKS = 6  # each of three inputs on each of two slots


@dataclass
class CaseRun:
    tasks: int = 0
    error: float = 0.0  # the largest distance from the CPU's result
    failure: str | None = None
    wrong_outputs: dict[str, str] = field(default_factory=dict)  # in base64, as the device left them
    began: float = 0.0  # on the clock that all processes share
    ended: float = 0.0
    cuda: CudaState | None = None  # while the engine was open
    driver: dict[str, Any] = field(default_factory=dict)


def run_case(case: Case, device: Device, tasks: int = FEW_TASKS) -> CaseRun:
    with open_engine(case.artifact, device, slots=QUEUED) as engine:
        return _Exercise(case, engine).run(lambda done: done < tasks)


def run_case_on_cue(case: Case, device: Device, seconds: float) -> Generator[None, None, CaseRun]:
    with open_engine(case.artifact, device, slots=QUEUED) as engine:
        exercise = _Exercise(case, engine)
        yield
        end = time.monotonic() + seconds
        return exercise.run(lambda done: done < FEW_TASKS or time.monotonic() < end)


def raw_descriptors(artifact: Artifact) -> dict[str, list[dict[str, Any]]]:
    """Of all its loadables. Not through the engine, which refuses to open just where they are a surprise."""
    segments = [_descriptors_of(artifact.folder / loadable_file(index)) for index in artifact.plan.device_segments()]
    return {side: [each for segment in segments for each in segment[side]] for side in ("inputs", "outputs")}


def _descriptors_of(path: Path) -> dict[str, list[dict[str, Any]]]:
    library, loadable = cudla.load(), path.read_bytes()
    device, module = c_void_p(), c_void_p()
    with ExitStack() as owner:
        library.cudlaCreateDevice(0, device, cudla.CUDLA_STANDALONE)
        owner.callback(library.cudlaDestroyDevice, device)
        library.cudlaModuleLoadFromMemory(device, loadable, len(loadable), module, 0)
        owner.callback(library.cudlaModuleUnload, module, 0)
        inputs = read_descriptors(module, cudla.CUDLA_NUM_INPUT_TENSORS, cudla.CUDLA_INPUT_TENSOR_DESCRIPTORS)
        outputs = read_descriptors(module, cudla.CUDLA_NUM_OUTPUT_TENSORS, cudla.CUDLA_OUTPUT_TENSOR_DESCRIPTORS)
    return {"inputs": [asdict(each) for each in inputs], "outputs": [asdict(each) for each in outputs]}


class _Exercise:
    """Two tasks at a time. With three inputs in turn, no slot ever expects the result that it already holds."""

    def __init__(self, case: Case, engine: Engine) -> None:
        from engines.tasks.processor import Processor  # here, so that the doctor itself survives a broken OpenCV

        self._case, self._engine = case, engine
        self._processor = Processor(case.artifact)
        self._prepared = [self._processor.prepare(payload) for payload in case.payloads]

    def run(self, wants_more: Callable[[int], bool]) -> CaseRun:
        engine, processor, options = self._engine, self._processor, Options()
        run = CaseRun(began=time.monotonic())
        while run.failure is None and wants_more(run.tasks):
            jobs = [(slot, (run.tasks + place) % len(self._prepared)) for place, slot in enumerate(engine.slots)]
            for slot, turn in jobs:
                processor.load(self._prepared[turn], slot, options)
            for slot, _ in jobs:
                engine.submit(slot)
            for _ in range(len(self._case.artifact.plan.device_segments()) - 1):
                for slot, turn in jobs:  # so that tasks of two loadables are queued together
                    engine.wait(slot)
                    processor.advance(self._prepared[turn], slot)
                    engine.submit(slot)
            results = []
            for slot, turn in jobs:  # read at once, so that a fence which is signalled early shows
                engine.wait(slot)
                results.append(processor.finish(self._prepared[turn], slot, options))
            for (slot, turn), result in zip(jobs, results, strict=True):
                if run.failure is None:
                    self._judge(run, slot, turn, result)
        run.ended, run.cuda = time.monotonic(), cuda_state()
        if isinstance(engine, DlaEngine):
            first = engine.loadables[0]
            run.driver = {"device_version": first.device_version, "task_timeout_set": first.task_timeout_set}
        return run

    def _judge(self, run: CaseRun, slot: Slot, turn: int, result: Result) -> None:
        case = self._case
        error = distance(result, case.expected[turn])
        run.tasks, run.error = run.tasks + 1, max(run.error, error)
        if error <= case.tolerance:
            return
        outputs = {name: buffer.memory.tobytes() for name, buffer in slot.outputs.items()}
        if slot.shortlist is None and not any(map(any, outputs.values())):
            run.failure = f"Task {run.tasks} reported success and wrote nothing: its output is stale."
        elif any(distance(result, other) <= case.tolerance for other in case.expected):
            run.failure = f"Task {run.tasks} gave the result of another input: its output is stale."
        else:
            run.failure = (
                f"Task {run.tasks} is off by {error:.3f}, where {case.tolerance} is allowed. "
                "An error near 1 points to the layout, and a small one to the precision."
            )
            if not case.is_detector:  # small, and enough to work out the true layout from
                run.wrong_outputs = {name: base64.b64encode(data).decode() for name, data in outputs.items()}
