"""The task `segment`: an image in, scored boxes with masks out."""

import ctypes
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from engines.core.payloads import Result, Segments
from engines.core.plan import Plan, TensorSpec
from engines.core.tensors import Array
from engines.tasks.detect import Detect, Detection
from engines.tasks.task import Postprocessor


class Mask(BaseModel):
    size: tuple[int, int] = Field(description="Height and width of the upright image.", examples=[[480, 640]])
    counts: str = Field(description="COCO's compressed run lengths, as pycocotools decodes them.", examples=["QfV5U1"])


class MaskedDetection(Detection):
    mask: Mask


class SegmenterAnswer(BaseModel):
    detections: list[MaskedDetection] = Field(description="Best first.")


class Segmentation(Detect):
    name = "segment"
    noun = "a segmenter"
    expected_outputs = "YOLO boxes with mask coefficients, and their prototypes"
    reply_schema = SegmenterAnswer
    describes_image_input = False

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        from engines.tasks.yolo.masks import MaskPostprocessor

        return MaskPostprocessor(plan, kernels)

    def _more_fields(self, result: Result) -> dict[str, Sequence[object]]:
        assert isinstance(result, Segments)
        return {"mask": [{"size": (result.height, result.width), "counts": counts} for counts in result.masks]}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return (*super().output_specs(plan), TensorSpec(name="masks", shape=(-1,), dtype="object"))

    def output_arrays(self, result: Result) -> dict[str, Array]:
        assert isinstance(result, Segments)
        return {**vars(result), "masks": np.array(result.masks, object)}
