"""The models of one lane, loaded and warm."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from engines.builds.loading import open_engine
from engines.core.engine import Engine, Slot
from engines.core.payloads import ImageResult, Options, Result
from engines.core.plan import Plan
from engines.tasks.processor import Processor
from engines.tasks.registry import TASKS
from engines.tasks.warm_up import StageTimes, sample_payload, time_stages
from service.lanes.messages import LaneSpec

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
    last_finish: tuple[Options | None, float] = (None, 0.0)  # the latest job's options, and its CPU time
    _runs_s: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_RUNS))

    def note_run(self, run_s: float) -> None:
        """The lower quartile, since a stall of the lane makes one run look long and the one behind it short."""
        self._runs_s.append(run_s)
        if len(self._runs_s) == _REMEMBERED_RUNS:
            self.run_s = sorted(self._runs_s)[_REMEMBERED_RUNS // 4]

    def describe(self, result: Result) -> bytes:
        """As a JSON object. It is written here since there are several lanes, and only one front."""
        assert isinstance(result, ImageResult)
        size, found = {"width": result.width, "height": result.height}, TASKS[self.plan.task].reply(result, self.labels)
        return orjson.dumps({"image": size, **found}, option=orjson.OPT_SERIALIZE_NUMPY)

    def measure(self, most_runs: int = _MOST_TIMED_RUNS) -> StageTimes:
        """Medians over a few runs of a sample. Call it only while no job holds a slot."""
        times = time_stages(self.processor, self.engine, sample_payload(self.plan), most_runs, _TIMING_BUDGET_S)
        self.run_s = times.run_s
        return times


def load_models(spec: LaneSpec, closing: ExitStack) -> dict[str, LoadedModel]:
    """Models with the same build share one loaded engine."""
    engines: dict[Path, tuple[Engine, list[Slot]]] = {}
    models = {}
    for name, artifact, labels, reduced_decode in spec.models:
        is_new = artifact.folder not in engines
        if is_new:
            engine = open_engine(
                artifact,
                spec.device,
                slots=max(_SPARE_SLOTS, spec.prepare_workers // 2) + (1 if spec.device.kind == "cpu" else 2),
                timeout_s=max(_DRIVER_TIMEOUT_S, spec.device_timeout_s or 0),
                cpu_threads=spec.cpu_threads,
            )
            engines[artifact.folder] = closing.enter_context(engine), list(engine.slots)
        processor = Processor(artifact, reduced_decode=reduced_decode)
        model = models[name] = LoadedModel(artifact.plan, processor, *engines[artifact.folder], labels)
        if is_new:
            model.measure(most_runs=1)  # a first run is slow, and says nothing of the next
        model.measure(most_runs=1)
    return models
