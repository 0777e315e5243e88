"""The models of one lane, loaded and warm."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar

from engines.builds.batch_times import time_batches
from engines.builds.loading import open_engine
from engines.builds.pruning import holding
from engines.core.engine import Engine, Slot
from engines.core.payloads import Options
from engines.core.plan import Artifact, Plan
from engines.images.fitting import FittedImage
from engines.tasks.processor import Processor
from engines.tasks.warm_up import StageTimes, sample_payload, time_stages
from service.lanes.messages import LaneModel, LaneSpec

Returned = TypeVar("Returned")

_SPARE_SLOTS = 2  # beyond those on the device: one being filled, one being read. More with many decoders
_DRIVER_TIMEOUT_S = 20.0  # bounds warm-up; once serving, the watchdog is quicker
_REMEMBERED_RUNS = 12
_MOST_TIMED_RUNS = 7
_TIMING_BUDGET_S = 0.25


@dataclass(eq=False)
class LoadedModel:
    plan: Plan
    processor: Processor
    engine: Engine
    free_slots: list[Slot]  # shared by the models that share the engine
    labels: tuple[str, ...] = ()
    run_s: float = 0.0  # as last measured, then a quick one among the latest runs
    times: StageTimes | None = None  # as last measured
    last_finish: tuple[Options | None, float] = (None, 0.0)  # the latest job's options, and its CPU time
    max_batch: int = 1
    place_of: Callable[[Slot], int] = id  # among the engine's slots
    last_segment: int = 0  # that a device runs
    # A run's time over `run_s`, which is of one input and the first segment.
    _by_inputs: dict[int, float] = field(default_factory=dict)
    _by_segment: dict[int, float] = field(default_factory=dict)
    _runs_s: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_RUNS))

    def expected_s(self, slots: Sequence[Slot]) -> float:
        return self.run_s * self._weight(slots)

    def note_run(self, run_s: float, slots: Sequence[Slot]) -> None:
        """The lower quartile, since a stall of the lane makes one run look long and the one behind it short."""
        self._runs_s.append(run_s / self._weight(slots))
        if len(self._runs_s) == _REMEMBERED_RUNS:
            self.run_s = sorted(self._runs_s)[_REMEMBERED_RUNS // 4]

    @cached_property
    def reply(self) -> Callable[[FittedImage, Slot, Options], bytes]:
        """The JSON is written here since there are several lanes, and only one front."""
        return self.processor.replier(self.labels)

    def measure(self, most_runs: int = _MOST_TIMED_RUNS) -> StageTimes:
        """Medians over a few runs of a sample. Call it only while no job holds a slot."""
        times = time_stages(self.processor, self.engine, sample_payload(self.plan), most_runs, _TIMING_BUDGET_S)
        return self.adopt(times)

    def measure_batches(self) -> StageTimes:
        """Adds them to its `times`. Call it only while no job holds a slot."""
        assert self.times is not None
        return self.adopt(self.times._replace(batch_s=time_batches(self.engine)))

    def adopt(self, times: StageTimes) -> StageTimes:
        self.times, self.run_s = times, times.run_s
        self._by_inputs = {count: each / times.batch_s[0] for count, each in enumerate(times.batch_s, 1)}
        later = [index for index, each in enumerate(self.plan.segments) if index and each.device == "dla"]
        self._by_segment = {index: run_s / times.run_s for index, (_, run_s) in zip(later, times.later, strict=True)}
        return times

    def _weight(self, slots: Sequence[Slot]) -> float:
        if self.last_segment:
            return self._by_segment.get(slots[0].segment, 1.0)
        return self._by_inputs.get(len(slots), len(slots))


def _on_devices(plan: Plan) -> list[int]:
    return [index for index, segment in enumerate(plan.segments) if segment.device != "cpu"]


class OnDeviceThread(Protocol):
    def __call__(self, function: Callable[[], Returned], /) -> Returned: ...


def _here(function: Callable[[], Returned], /) -> Returned:
    return function()


class LoadedModels:
    """Models with the same build share one loaded engine, which is closed with the last of them."""

    def __init__(self, spec: LaneSpec) -> None:
        self.by_key: dict[str, LoadedModel] = {}
        self._spec = spec
        self._orders: dict[str, LaneModel] = {}
        self._closers: dict[Path, ExitStack] = {}  # by build

    def load_and_warm(self) -> None:
        """Those of the spec, before the lane serves."""
        for each in self._spec.models:
            if (model := self.load(each)).times is None:
                model.measure(most_runs=1)  # a first run is slow, and says nothing of the next
            model.measure(most_runs=1)

    def load(self, order: LaneModel, on_device_thread: OnDeviceThread = _here) -> LoadedModel:
        """It has its `times` already if its engine was loaded before."""
        artifact = order.artifact
        twin = next((each for each in self._orders.values() if each.artifact.folder == artifact.folder), None)
        if twin is not None and twin.reduced_decode == order.reduced_decode:
            processor = self.by_key[twin.key].processor
        else:
            processor = Processor(artifact, reduced_decode=order.reduced_decode)
        if twin is None:
            engine = self.on_engines_thread(lambda: self._open(artifact), on_device_thread)
            model = LoadedModel(artifact.plan, processor, engine, list(engine.slots), order.labels)
            model.place_of = {slot: place for place, slot in enumerate(engine.slots)}.__getitem__
            model.max_batch, model.last_segment = engine.max_batch, max(_on_devices(artifact.plan), default=0)
        else:
            model = replace(self.by_key[twin.key], processor=processor, labels=order.labels)
        self.by_key[order.key], self._orders[order.key] = model, order
        return model

    def unload(self, key: str, on_device_thread: OnDeviceThread = _here) -> None:
        is_last = self.is_last_of_engine(self.by_key[key])
        del self.by_key[key]
        folder = self._orders.pop(key).artifact.folder
        if is_last:
            self.on_engines_thread(self._closers.pop(folder).close, on_device_thread)

    def close(self) -> None:
        for key in reversed(list(self.by_key)):
            self.unload(key)

    def is_last_of_engine(self, model: LoadedModel) -> bool:
        return sum(each.engine is model.engine for each in self.by_key.values()) == 1

    def on_engines_thread(self, function: Callable[[], Returned], on_device_thread: OnDeviceThread) -> Returned:
        """One thread owns the CUDA context. Other engines open and close without holding up the device."""
        return on_device_thread(function) if self._spec.device.kind == "gpu" else function()

    def _open(self, artifact: Artifact) -> Engine:
        spec = self._spec
        between_segments = 2 * max(0, len(_on_devices(artifact.plan)) - 1)
        on_the_host = max(_SPARE_SLOTS, spec.prepare_workers // 2) + between_segments
        with ExitStack() as closing:
            closing.enter_context(holding(artifact.folder))
            engine = open_engine(
                artifact,
                spec.device,
                slots=on_the_host + (1 if spec.device.kind == "cpu" else 2),
                timeout_s=max(_DRIVER_TIMEOUT_S, spec.device_timeout_s or 0),
                cpu_threads=spec.cpu_threads,
            )
            closing.enter_context(engine)
            self._closers[artifact.folder] = closing.pop_all()
        return engine
