"""Times a model's stages on a sample."""

import statistics
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engines.core.engine import Engine
from engines.core.payloads import EncodedImage, Options, Payload, Tensors
from engines.core.plan import Plan, TensorSpec
from engines.images.header import read_header

if TYPE_CHECKING:
    from engines.tasks.processor import Processor


class StageTimes(NamedTuple):
    prepare_s: float
    run_s: float
    finish_s: float
    megapixels: float  # of the image that was timed
    later: tuple[tuple[float, float], ...] = ()  # for each DLA segment after the first: the host's work, and its run
    batch_s: tuple[float, ...] = ()  # a run of 1 to max_batch inputs, where the engine takes batches

    @property
    def total_s(self) -> float:
        """Of one input, without its GPU segments."""
        return self.prepare_s + self.run_s + sum(map(sum, self.later)) + self.finish_s


def median_times(runs: Sequence[StageTimes]) -> StageTimes:
    prepare_s, run_s, finish_s, megapixels = _medians(run[:4] for run in runs)
    later = tuple(
        (between_s, segment_s) for between_s, segment_s in map(_medians, zip(*(run.later for run in runs), strict=True))
    )
    return StageTimes(prepare_s, run_s, finish_s, megapixels, later, _medians(run.batch_s for run in runs))


def _medians(rows: Iterable[Sequence[float]]) -> tuple[float, ...]:
    return tuple(map(statistics.median, zip(*rows, strict=True)))


def time_stages(processor: "Processor", engine: Engine, payload: Payload, most_runs: int, seconds: float) -> StageTimes:
    """Medians over runs until either limit is reached.

    Uses the engine's first slot, and leaves it at its first segment, with the inputs of every segment in it.
    GPU segments are not run, since the DLA's process has no CUDA.
    """
    options, slot = Options(), engine.slots[0]
    header = read_header(payload.data) if isinstance(payload, EncodedImage) else None
    megapixels = header.width * header.height / 1e6 if header else 0.0
    parts = {
        index: partial(_stand_in, _ones(segment.outputs))
        for index, segment in enumerate(processor.plan.segments)
        if segment.device == "gpu"
    }
    runs: list[StageTimes] = []
    while len(runs) < most_runs and sum(run.total_s for run in runs) < seconds:
        began = time.monotonic()
        prepared = processor.prepare(payload)
        processor.load(prepared, slot, options)
        stages: list[tuple[float, float]] = []
        while not stages or processor.run_between(prepared, slot, parts):
            loaded = time.monotonic()
            engine.run(slot)
            stages.append((loaded - began, (began := time.monotonic()) - loaded))
        processor.finish(prepared, slot, options)
        runs.append(StageTimes(*stages[0], time.monotonic() - began, megapixels, tuple(stages[1:])))
    slot.segment = 0
    return median_times(runs)


def _stand_in(outputs: Tensors, inputs: Tensors) -> Tensors:
    return outputs


def _ones(specs: Sequence[TensorSpec]) -> Tensors:
    """Ones are valid as a divisor, a size and nearly always an index."""
    return Tensors({spec.name: np.ones(spec.shape, spec.dtype) for spec in specs})


def sample_payload(plan: Plan) -> Payload:
    """A payload of the usual cost that the model accepts, for warm-up."""
    import cv2  # here, since the front imports this module

    if plan.image is None:
        return _ones(plan.model_inputs)
    texture = np.random.default_rng(0).integers(0, 256, (120, 160, 3), dtype=np.uint8)
    return EncodedImage(
        cv2.imencode(".jpg", cv2.resize(texture, (640, 480)), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    )
