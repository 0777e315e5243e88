"""Times a model's three stages on a sample."""

import statistics
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engines.core.engine import Engine
from engines.core.payloads import EncodedImage, Options, Payload, Tensors
from engines.core.plan import Plan
from engines.images.header import read_header

if TYPE_CHECKING:
    from engines.tasks.processor import Processor


class StageTimes(NamedTuple):
    prepare_s: float
    run_s: float
    finish_s: float
    megapixels: float  # of the image that was timed


def time_stages(processor: "Processor", engine: Engine, payload: Payload, most_runs: int, seconds: float) -> StageTimes:
    """Medians over runs until either limit is reached. Uses the engine's first slot, and leaves the payload in it."""
    options, slot = Options(), engine.slots[0]
    stages: list[tuple[float, float, float]] = []
    while len(stages) < most_runs and sum(map(sum, stages)) < seconds:
        began = time.monotonic()
        prepared = processor.prepare(payload)
        processor.load(prepared, slot, options)
        loaded = time.monotonic()
        engine.run(slot)
        ran = time.monotonic()
        processor.finish(prepared, slot, options)
        stages.append((loaded - began, ran - loaded, time.monotonic() - ran))
    prepare_s, run_s, finish_s = map(statistics.median, zip(*stages, strict=True))
    header = read_header(payload.data) if isinstance(payload, EncodedImage) else None
    return StageTimes(prepare_s, run_s, finish_s, header.width * header.height / 1e6 if header else 0.0)


def sample_payload(plan: Plan) -> Payload:
    """A payload of the usual cost that the model accepts, for warm-up."""
    import cv2  # here, since the front imports this module

    if plan.image is None:
        # Ones are valid as a divisor, a size and nearly always an index.
        return Tensors({spec.name: np.ones(spec.shape, spec.dtype) for spec in plan.model_inputs})
    texture = np.random.default_rng(0).integers(0, 256, (120, 160, 3), dtype=np.uint8)
    return EncodedImage(
        cv2.imencode(".jpg", cv2.resize(texture, (640, 480)), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    )
