"""From a segmenter's outputs to boxes with masks. Only the inside of each box is ever computed."""

import math

import cv2
import numpy as np

from engines.core.payloads import Options, Segments
from engines.core.tensors import Array, TensorBuffer
from engines.tasks.outputs import ModelOutputs
from engines.tasks.run_lengths import encode_mask
from engines.tasks.yolo.head_reader import HeadReader
from engines.tasks.yolo.postprocessing import BoxPostprocessor


class MaskPostprocessor(BoxPostprocessor):
    def finish(self, outputs: ModelOutputs, options: Options) -> Segments:
        found = self._find(outputs, options)
        detections, projection = found.detections, found.projection
        if not len(detections.boxes):
            return Segments(**vars(detections), masks=[])
        assert not isinstance(self._reader, HeadReader)
        spec = next(spec for spec in self._plan.results if spec.name == self._plan.prototypes)
        stored = found.tensors[spec.name]
        prototypes = stored.read()[0] if isinstance(stored, TensorBuffer) else stored.reshape(spec.shape[1:])
        fitted, image = outputs.image, self._image
        if image.fit != "crop":  # rounding to whole pixels has left each side with a scale of its own
            rows, columns = fitted.pixels.shape[:2]
            projection = projection._replace(scale_x=columns / detections.width, scale_y=rows / detections.height)
        across = _Axis(spec.shape[3], image.width, detections.width, projection.scale_x, projection.border_x)
        down = _Axis(spec.shape[2], image.height, detections.height, projection.scale_y, projection.border_y)
        coefficients = self._reader.extras(found.tensors, found.positions)
        masks = [_mask(prototypes, *each, across, down) for each in zip(coefficients, detections.boxes, strict=True)]
        return Segments(**vars(detections), masks=masks)


class _Axis:
    """Where the picture's pixels lie among the prototypes' cells."""

    def __init__(self, cells: int, input_side: int, side: int, scale: float, border: float) -> None:
        self.side, self.step, self._last = side, scale * cells / input_side, cells - 1
        self._origin = border * cells / input_side + self.step / 2 - 0.5

    def span(self, low: float, high: float) -> tuple[range, slice, float]:
        """The pixels from low to high, the cells that they are blended from, and the first one's place in those."""
        pixels = range(math.ceil(low), math.ceil(high))
        places = self._origin + self.step * pixels.start, self._origin + self.step * pixels.stop + 1
        first, last = (min(max(math.floor(place), 0), self._last) for place in places)
        return pixels, slice(first, last + 1), places[0] - first


def _mask(prototypes: Array, coefficients: Array, box: Array, across: _Axis, down: _Axis) -> str:
    (xs, columns, left), (ys, rows, top) = across.span(box[0], box[2]), down.span(box[1], box[3])
    by_column = np.zeros((0, 0), np.bool_)
    if xs and ys:
        logits = np.einsum("c,cyx->xy", coefficients, prototypes[:, rows, columns], order="C")
        placing = np.array([[down.step, 0, top], [0, across.step, left]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        by_column = cv2.warpAffine(logits, placing, (len(ys), len(xs)), None, flags, cv2.BORDER_REPLICATE) > 0
    return encode_mask(by_column, xs.start, ys.start, across.side, down.side)
