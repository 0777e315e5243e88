"""What a competent user writes around YOLOv5 with NumPy and OpenCV. Other servers run it too, so it imports no more.

    frame = decode(data)
    preprocess(frame, tensor)
    rows = rows_from_logits(outputs_of_the_head_convolutions, 640)  # or rows_from_table(output_of_the_stock_export)
    boxes = postprocess(rows, frame.shape, 640, 640)

Objectness is tested before anything else is computed, and the input is written into a buffer that is used again.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_CANDIDATES = 30_000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
ANCHORS = {  # by stride: width and height, in pixels
    8: np.array([[10, 13], [16, 30], [33, 23]], np.float32),
    16: np.array([[30, 61], [62, 45], [59, 119]], np.float32),
    32: np.array([[116, 90], [156, 198], [373, 326]], np.float32),
}


def decode(data: bytes) -> Array:
    frame = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    if frame is None:
        raise ValueError("OpenCV cannot decode this image.")
    return frame


def preprocess(frame: Array, tensor: Array) -> None:
    """Letterboxes a BGR frame into `tensor`, which is FP32 RGB 1 x 3 x height x width."""
    height, width = tensor.shape[2:]
    scale = min(height / frame.shape[0], width / frame.shape[1])
    rows, columns = round(frame.shape[0] * scale), round(frame.shape[1] * scale)
    if (rows, columns) != frame.shape[:2]:
        frame = cv2.resize(frame, (columns, rows), interpolation=cv2.INTER_LINEAR)
    top, left = (height - rows) // 2, (width - columns) // 2
    sides = (top, height - rows - top, left, width - columns - left)
    boxed = cv2.copyMakeBorder(frame, *sides, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    # Faster than a transposed copy, cv2.dnn.blobFromImage, cv2.LUT, or multiplying while converting.
    for plane, out in zip(cv2.split(boxed)[::-1], tensor[0], strict=True):
        out[...] = plane
        out *= np.float32(1 / 255)


def preprocess_for_classifier(frame: Array, tensor: Array, resize: int) -> None:
    """The ImageNet recipe with Pillow's bicubic filter, for a BGR frame and a square FP32 RGB `tensor`.

    OpenCV has no antialiased bicubic filter. Only the centre is converted and scaled.
    """
    from PIL import Image

    crop, spans = tensor.shape[2], []
    for side in frame.shape[:2]:
        scaled = resize * side // min(frame.shape[:2])
        start = round((scaled - crop) / 2)
        spans.append((start * side / scaled, (start + crop) * side / scaled))
    (top, bottom), (left, right) = spans
    reach = int(2 * max((right - left) / crop, 1)) + 2
    x, y = max(int(left) - reach, 0), max(int(top) - reach, 0)
    centre = cv2.cvtColor(frame[y : int(bottom) + reach, x : int(right) + reach], cv2.COLOR_BGR2RGBA)
    source = Image.frombuffer("RGBX", centre.shape[1::-1], centre, "raw", "RGBX", 0, 1)  # with no copy
    resized = source.resize((crop, crop), Image.Resampling.BICUBIC, (left - x, top - y, right - x, bottom - y))
    for plane, out, mean, std in zip(cv2.split(np.asarray(resized)), tensor[0], MEAN, STD, strict=False):
        cv2.addWeighted(plane, 1 / 255 / std, plane, 0, -mean / std, dst=out, dtype=cv2.CV_32F)


def cut_at_the_head(model: Path) -> bytes:
    """An export's graph up to its head convolutions, unchanged."""
    import onnx
    from onnx.utils import Extractor

    export = onnx.shape_inference.infer_shapes(onnx.load(model))
    reshaped = {node.input[0] for node in export.graph.node if node.op_type == "Reshape"}
    cut = [node.output[0] for node in export.graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
    return Extractor(export).extract_model([export.graph.input[0].name], cut).SerializeToString()


def rows_from_logits(levels: Sequence[Array], height: int, conf: float = 0.25) -> Array:
    """Decodes only the cells whose objectness passes. A level is one head convolution's output, in FP32 NCHW."""
    found = []
    for level in levels:
        stride, columns = height // level.shape[2], level.shape[3]
        logits = level.reshape(len(ANCHORS[stride]), -1, level.shape[2] * columns)
        anchor, cell = np.divmod(np.flatnonzero(logits[:, 4] > np.log(conf / (1 - conf))), logits.shape[2])
        rows = 1 / (1 + np.exp(-logits[anchor, :, cell]))
        rows[:, :2] = (rows[:, :2] * 2 - 0.5 + np.column_stack([cell % columns, cell // columns])) * stride
        rows[:, 2:4] = (rows[:, 2:4] * 2) ** 2 * ANCHORS[stride][anchor]
        found.append(rows)
    return np.concatenate(found)


def rows_from_table(prediction: Array, conf: float = 0.25) -> Array:
    """The rows whose objectness passes, of a head that the engine has decoded: 1 x N x (5 + classes)."""
    return prediction[0, np.flatnonzero(prediction[0, :, 4] > conf)]


def postprocess(
    table: Array,
    frame_shape: tuple[int, ...],
    height: int,
    width: int,
    *,
    conf: float = 0.25,
    iou: float = 0.45,
    max_det: int = 300,
    multi_label: bool = False,
) -> Array:
    """Rows of x1, y1, x2, y2, score and class in pixels of the frame, best first."""
    class_scores = table[:, 5:] * table[:, 4:5]
    if multi_label:
        rows, labels = np.nonzero(class_scores > conf)
    else:
        best = class_scores.argmax(axis=1)
        rows = np.flatnonzero(class_scores[np.arange(len(table)), best] > conf)
        labels = best[rows]
    scores = class_scores[rows, labels]
    order = np.argsort(-scores)[:MAX_CANDIDATES]
    scores, labels, boxes = scores[order], labels[order], table[rows[order], :4]
    boxes[:, :2] -= boxes[:, 2:] / 2
    kept = _suppress(boxes, scores, labels, iou)[:max_det]
    boxes = boxes[kept]
    boxes[:, 2:] += boxes[:, :2]

    frame_height, frame_width = frame_shape[:2]
    scale = min(height / frame_height, width / frame_width)
    boxes -= [(width - frame_width * scale) / 2, (height - frame_height * scale) / 2] * 2
    boxes = np.clip(boxes / scale, 0, [frame_width, frame_height] * 2)
    return np.column_stack([boxes, scores[kept], labels[kept]])


def _suppress(boxes: Array, scores: Array, labels: Array, iou: float) -> Array:
    """OpenCV's batched NMS compares boxes of different classes too, so many boxes go a class at a time."""
    if len(boxes) < 200:
        return np.asarray(cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), labels.tolist(), 0, iou), int)
    kept = []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        kept.append(members[cv2.dnn.NMSBoxes(boxes[members].tolist(), scores[members].tolist(), 0, iou)])
    return np.sort(np.concatenate(kept))
