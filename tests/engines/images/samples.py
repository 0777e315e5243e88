"""Generated pictures and hand-made plans."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from engines.core.engine import Slot
from engines.core.plan import Artifact, Plan, TensorSpec
from engines.core.tensors import TensorBuffer


def picture(width=96, height=64, seed=0):
    """Smooth RGB pixels with no symmetry and unrelated channels."""
    knots = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return cv2.resize(knots, (width, height), interpolation=cv2.INTER_CUBIC)


def encode(image, kind, **settings):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream, kind, **settings)
    return stream.getvalue()


def artifact(image, outputs, decoding, *, folder=Path(), **fields):
    task = {"logits": "classify", "probabilities": "classify", "raw": "raw"}.get(decoding, "detect")
    if image is not None:
        inputs = (TensorSpec(name="images", shape=(1, image.channels, image.height, image.width), dtype="float32"),)
        fields = {"model_inputs": inputs, "inputs": inputs} | fields
    fields = {"results": outputs} | fields
    plan = Plan(target="cpu", precision="fp32", task=task, decoding=decoding, image=image, outputs=outputs, **fields)
    return Artifact(plan=plan, folder=folder)


def poisoned(spec, *, uncached=False):
    """An output whose padding reads as large and positive in every type."""
    buffer = TensorBuffer.allocate(spec)
    buffer.memory.fill(0x7B)
    buffer.uncached = uncached
    return buffer


def store(buffer, values):
    """Writes values and leaves the padding as it is."""
    TensorBuffer(buffer.spec, buffer.memory, buffer.row_pitch).write(values)


def slot_for(plan, *, uncached=False):
    return Slot(
        {spec.name: TensorBuffer.allocate(spec) for spec in plan.inputs},
        {spec.name: poisoned(spec, uncached=uncached) for spec in plan.outputs},
    )
