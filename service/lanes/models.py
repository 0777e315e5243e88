"""The models of one lane, loaded and warm."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from engines.builds.loading import open_engine
from engines.core.engine import Engine, Slot
from engines.core.payloads import EncodedImage, Options
from engines.core.plan import Plan
from engines.images.header import read_header
from engines.tasks.processor import Processor, sample_payload
from service.lanes.messages import LaneSpec, StageTimes

_SPARE_SLOTS = 2  # beyond those on the device: one being filled, one being read
_DRIVER_TIMEOUT_S = 20.0  # bounds warm-up; once serving, the watchdog is quicker
_MOST_TIMED_RUNS = 7
_TIMING_BUDGET_S = 0.25


@dataclass(eq=False)
class LoadedModel:
    plan: Plan
    processor: Processor
    engine: Engine
    free_slots: list[Slot]  # shared by the models that share the engine
    run_s: float = 0.0  # alone: as last measured, or the quickest run since
    finish_s: float = 0.0  # of the latest job

    def measure(self, most_runs: int = _MOST_TIMED_RUNS) -> StageTimes:
        """Medians over a few runs of a sample. Call it only while no job holds a slot."""
        payload, options, slot = sample_payload(self.plan), Options(), self.engine.slots[0]
        stages: list[tuple[float, float, float]] = []
        while len(stages) < most_runs and sum(map(sum, stages)) < _TIMING_BUDGET_S:
            began = time.monotonic()
            prepared = self.processor.prepare(payload)
            self.processor.load(prepared, slot, options)
            loaded = time.monotonic()
            self.engine.run(slot)
            ran = time.monotonic()
            self.processor.finish(prepared, slot, options)
            stages.append((loaded - began, ran - loaded, time.monotonic() - ran))
        prepare_s, self.run_s, finish_s = map(statistics.median, zip(*stages, strict=True))
        header = read_header(payload.data) if isinstance(payload, EncodedImage) else None
        return StageTimes(prepare_s, self.run_s, finish_s, header.width * header.height / 1e6 if header else 0.0)


def load_models(spec: LaneSpec, closing: ExitStack) -> dict[str, LoadedModel]:
    """Models with the same build share one loaded engine."""
    engines: dict[Path, tuple[Engine, list[Slot]]] = {}
    models = {}
    for name, artifact, reduced_decode in spec.models:
        is_new = artifact.folder not in engines
        if is_new:
            engine = open_engine(
                artifact,
                spec.device,
                slots=_SPARE_SLOTS + (1 if spec.device.kind == "cpu" else 2),
                timeout_s=max(_DRIVER_TIMEOUT_S, spec.device_timeout_s or 0),
                cpu_threads=spec.cpu_threads,
            )
            engines[artifact.folder] = closing.enter_context(engine), list(engine.slots)
        processor = Processor(artifact, reduced_decode=reduced_decode)
        model = models[name] = LoadedModel(artifact.plan, processor, *engines[artifact.folder])
        if is_new:
            model.measure(most_runs=1)  # a first run is slow, and says nothing of the next
        model.measure(most_runs=1)
    return models
