"""A result drawn onto its picture."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from engines.core.payloads import Classes, Detections, FeatureMaps, ImageResult, Poses, Segments
from engines.core.tensors import Array
from engines.tasks.run_lengths import decode_mask

_SEEN = 0.5  # the least score of a key point that is drawn


def draw(rgb: Array, result: ImageResult, labels: Sequence[str]) -> Image.Image:
    pixels = rgb.copy()
    if isinstance(result, Segments):
        for counts, class_id in zip(result.masks, result.class_ids, strict=True):
            inside = decode_mask(counts, result.width, result.height)
            pixels[inside] = pixels[inside] // 2 + np.array(_colour(class_id), np.uint8) // 2
    picture = Image.fromarray(pixels)
    pen, line = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 320))
    captions = [((0.0, 0.0), summary(result, labels), (255, 255, 255))]
    if isinstance(result, Detections):
        for box, score, class_id in zip(result.boxes.tolist(), result.scores, result.class_ids, strict=True):
            pen.rectangle(box, outline=_colour(class_id), width=line)
            captions.append(((box[0], box[1]), f"{labels[class_id]} {score:.2f}", _colour(class_id)))
        captions = captions[:0:-1] or captions  # the best is written last, over the others
    if isinstance(result, Poses):
        for x, y, score in result.keypoints.reshape(-1, 3).tolist():
            if score >= _SEEN:
                pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), "white", "black")
    font = ImageFont.load_default(7 * max(line, 2))
    for place, text, colour in captions:
        pen.rectangle(pen.textbbox(place, text, font), colour)
        pen.text(place, text, "black", font)
    return picture


def summary(result: ImageResult, labels: Sequence[str]) -> str:
    if isinstance(result, FeatureMaps):
        return "; ".join(
            f"{name} {'x'.join(map(str, values.shape))} from {float(values.min()):.3g} to {float(values.max()):.3g}"
            for name, values in result.arrays.items()
        )
    assert isinstance(result, Detections | Classes)
    best = [f"{labels[number]} {score:.2f}" for number, score in zip(result.class_ids[:3], result.scores, strict=False)]
    more = len(result.scores) - len(best) if isinstance(result, Detections) else 0
    return ", ".join(best) + f" and {more} more" * (more > 0) or "nothing found"


def _colour(class_id: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.6, 1))
    return red, green, blue
