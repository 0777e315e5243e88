"""What goes into a model and what comes out."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from engines.core.tensors import Array

Bytes = bytes | memoryview
PixelFormat = Literal["rgb", "bgr", "nv12"]
PixelBox = tuple[int, int, int, int]  # left, top, right and bottom; the last two are outside it


@dataclass(slots=True)
class EncodedImage:
    data: Bytes
    keep_in: memoryview | None = None  # gets all of its upright pixels, as RGB, when it is decoded


@dataclass(slots=True)
class RawFrame:
    data: Bytes
    width: int
    height: int
    pixel_format: PixelFormat
    crop: PixelBox | None = None  # only this part is the image


@dataclass(frozen=True)
class Tensors:
    """A model's own inputs or outputs."""

    arrays: dict[str, Array]


@dataclass(frozen=True)
class Options:
    conf: float = 0.25
    iou: float = 0.45
    max_det: int = 300
    classes: tuple[int, ...] | None = None
    top_k: int = 5
    multi_label: bool = False  # every class above `conf` for a box, as mAP is scored, and not only the best
    max_candidates: int = 30_000  # the best of them enter NMS
    class_conf: float = 0.0  # a classifier's `conf`: unless asked, it gives its best classes however weak


@dataclass(frozen=True)
class ImageResult:
    """What a task found in an image of this upright size."""

    width: int
    height: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Small arrays as bytes, since NumPy's own pickling takes longer than writing the reply."""
        values = vars(self).values()
        fields = [
            (each.shape, each.dtype.str, each.tobytes()) if type(each) is np.ndarray else [each] for each in values
        ]
        return _unpickle_result, (type(self), fields)


def _unpickle_result(kind: type[ImageResult], fields: list[Any]) -> ImageResult:
    values: list[Any] = [np.ndarray(*each) if type(each) is tuple else each[0] for each in fields]
    return kind(*values)


@dataclass(frozen=True)
class Detections(ImageResult):
    """Best first, in pixels of the upright image."""

    boxes: Array  # N x 4 float32: x1, y1, x2, y2
    scores: Array
    class_ids: Array


@dataclass(frozen=True)
class Segments(Detections):
    masks: list[str]  # COCO's compressed run lengths, each over the whole image


@dataclass(frozen=True)
class Poses(Detections):
    keypoints: Array  # N x points x 3 float32: x, y, score


@dataclass(frozen=True)
class FeatureMaps(ImageResult):
    arrays: dict[str, Array]  # the model's own outputs


@dataclass(frozen=True)
class Classes(ImageResult):
    """Best first."""

    scores: Array
    class_ids: Array


Payload = EncodedImage | RawFrame | Tensors
Result = ImageResult | Tensors
