"""Generated scenes of shapes, with their true boxes. Needs only NumPy and OpenCV."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

# The two discs differ in colour alone, so swapped channels show as a wrong class.
CLASS_NAMES = ("red disc", "blue disc", "square", "triangle", "cross")
RED_DISC, BLUE_DISC, SQUARE, TRIANGLE, CROSS = range(len(CLASS_NAMES))
MAX_SHAPES = 8

_MIN_CONTRAST = 80.0  # distance in RGB between a shape and the mean of what it covers
_SUBPIXEL_BITS = 4

Image = NDArray[np.uint8]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scene:
    image: Image  # height x width x 3, RGB
    boxes: Floats  # N x 4: x1, y1, x2, y2 in pixels
    class_ids: NDArray[np.int64]


def make_scene(seed: int, width: int = 480, height: int = 320, *, shapes: int | None = None) -> Scene:
    """Draws up to `shapes` shapes (default: 3 to 8) that do not overlap. The first always finds room."""
    rng = np.random.default_rng(seed)
    image = _background(rng, width, height)
    wanted = int(rng.integers(3, MAX_SHAPES + 1)) if shapes is None else shapes
    boxes: list[Floats] = []
    class_ids: list[int] = []
    for _ in range(4 * wanted):
        class_id = int(rng.integers(len(CLASS_NAMES)))
        outline = _placed(rng, unit_outline(rng, class_id), width, height)
        box = np.concatenate([outline.min(axis=0), outline.max(axis=0)])
        if any((box[:2] < other[2:]).all() and (other[:2] < box[2:]).all() for other in boxes):
            continue
        left, top, right, bottom = box.astype(int)
        behind = np.array(cv2.mean(image[top : bottom + 1, left : right + 1])[:3])
        paint(image, outline, _colour(rng, class_id, behind).tolist())
        boxes.append(box)
        class_ids.append(class_id)
        if len(boxes) == wanted:
            break
    return Scene(image, np.array(boxes, np.float64).reshape(-1, 4), np.array(class_ids, np.int64))


def sample_scene() -> Scene:
    """The scene of the sample picture: 480 x 320, with one shape of each class."""
    return make_scene(15)


def encode_jpeg(image: Image, quality: int = 90) -> bytes:
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def paint(image: Image, outline: Floats, colour: Sequence[float]) -> None:
    corners = np.round((outline - 0.5) * (1 << _SUBPIXEL_BITS)).astype(np.int32)
    cv2.fillPoly(image, [corners], colour, cv2.LINE_AA, _SUBPIXEL_BITS)


def _background(rng: np.random.Generator, width: int, height: int) -> Image:
    cells = int(rng.integers(1, 9))
    base = rng.uniform(0, 255) + rng.normal(0, 25, 3)
    patches = np.clip(base + rng.normal(0, rng.uniform(0, 35), (cells, cells, 3)), 0, 255).astype(np.uint8)
    image = np.asarray(cv2.resize(patches, (width, height), interpolation=cv2.INTER_CUBIC), np.uint8)
    for _ in range(int(rng.integers(0, 6))):
        start, end = rng.integers(0, (width, height), (2, 2)).tolist()
        thickness = 1 + int(rng.uniform(0, max(width, height) / 150))
        cv2.line(image, start, end, rng.uniform(0, 255, 3).tolist(), thickness, cv2.LINE_AA)
    return image


def unit_outline(rng: np.random.Generator, class_id: int) -> Floats:
    if class_id == CROSS:
        arm = rng.uniform(0.22, 0.36)
        points = (np.array([1 - arm * 1j, 1 + arm * 1j, arm + arm * 1j]) * 1j ** np.arange(4)[:, None]).ravel()
    else:
        sides = {SQUARE: 4, TRIANGLE: 3}.get(class_id, 64)
        points = np.exp(2j * np.pi * np.arange(sides) / sides)
    points = points * np.exp(2j * np.pi * rng.random())
    return np.stack([points.real * rng.uniform(0.8, 1.25), points.imag], axis=1)


def _placed(rng: np.random.Generator, outline: Floats, width: int, height: int) -> Floats:
    extent = min(np.exp(rng.uniform(np.log(0.07), np.log(0.55))) * max(width, height), 0.9 * min(width, height))
    outline = outline - outline.min(axis=0)
    outline *= extent / outline.max()
    outline += rng.random(2) * ((width, height) - outline.max(axis=0))
    return outline


def _colour(rng: np.random.Generator, class_id: int, behind: Floats) -> Floats:
    if class_id in (RED_DISC, BLUE_DISC):
        colours = rng.uniform(0, 90, (16, 3))
        colours[:, 0 if class_id == RED_DISC else 2] = rng.uniform(170, 255, 16)
    else:
        colours = rng.uniform(0, 255, (16, 3))
    contrast = np.linalg.norm(colours - behind, axis=1)
    return np.asarray(colours[np.minimum(contrast, _MIN_CONTRAST).argmax()])
