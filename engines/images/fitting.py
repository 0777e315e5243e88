"""Pictures brought to a model's size."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from engines.core.payloads import EncodedImage, PixelBox, RawFrame
from engines.core.plan import ImageInput
from engines.core.tensors import Array
from engines.images import scaling
from engines.images.decoding import Picture, decode_image, decode_into
from engines.images.memory import scratch

CV_INTERPOLATIONS = {"nearest": cv2.INTER_NEAREST_EXACT, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
MAX_NEAREST_SIDE = 32767  # INTER_NEAREST_EXACT counts in 16.16 bits
_PADDED = ("letterbox", "top_left")


@dataclass(slots=True)
class FittedImage:
    """The part of a model's input that the picture covers. The border of a letterbox is not stored."""

    pixels: Array  # rows x columns x 3, or rows x columns for a grey model
    bgr: bool  # the first and last channel must be swapped for the model
    top: int
    left: int
    source_width: int
    source_height: int


class Projection(NamedTuple):
    """From the upright picture to the model's input: x * scale_x + border_x, and likewise y."""

    scale_x: float
    scale_y: float
    border_x: float
    border_y: float


def fit_payload(payload: EncodedImage | RawFrame, image: ImageInput, *, reduced_decode: bool = False) -> FittedImage:
    if isinstance(payload, EncodedImage):
        if payload.keep_in is not None:
            return _fit(decode_into(payload.data, payload.keep_in), image)
        return _fit(decode_image(payload.data, partial(fit_scale, image) if reduced_decode else None), image)
    width, height = payload.width, payload.height
    stored = np.frombuffer(payload.data, np.uint8)
    if payload.crop is not None:
        return _fit(_cut_out(stored, payload, payload.crop), image)
    if payload.pixel_format != "nv12":
        return _fit(Picture(stored.reshape(height, width, 3), width, height, payload.pixel_format == "bgr"), image)
    planes = stored.reshape(-1, width)
    if fit_scale(image, width, height) >= 1:  # the fitted image may be these very pixels, so they cannot be borrowed
        return _fit(Picture(cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_NV12), width, height, bgr=False), image)
    step = _whole_step(image, (height, width), width, height)
    if step > 2 and (sampled := scaling.sample_nv12(planes, step)) is not None:
        return _fit(Picture(sampled, width, height, bgr=False), image)
    with scratch((height, width, 3)) as rgb:
        rows, columns = _centre_of(image, rgb, width, height)[0] if image.fit == "crop" else np.s_[0:height, 0:width]
        _convert_nv12(planes, rows, columns, rgb)
        return _fit(Picture(rgb, width, height, bgr=False), image)


def fit_scale(image: ImageInput, width: int, height: int) -> float:
    """Pixels of the model's input for each pixel of a picture of this size."""
    if image.fit in _PADDED:
        return min(image.width / width, image.height / height)
    return max((image.resize or 0) / min(width, height), image.width / width, image.height / height)


def projection_of(fitted: FittedImage, image: ImageInput, *, whole_border: bool = True) -> Projection:
    """YOLOv5 v7.0 does not round a letterbox's border to the whole pixels that it has."""
    width, height = fitted.source_width, fitted.source_height
    if image.fit == "stretch":
        return Projection(image.width / width, image.height / height, 0, 0)
    scale = fit_scale(image, width, height)
    if image.fit == "crop":
        left, right = _centre_span(width * scale, image.width, width)
        top, bottom = _centre_span(height * scale, image.height, height)
        scale_x, scale_y = image.width / (right - left), image.height / (bottom - top)
        return Projection(scale_x, scale_y, -left * scale_x, -top * scale_y)
    if whole_border or image.fit == "top_left":
        return Projection(scale, scale, fitted.left, fitted.top)
    return Projection(scale, scale, (image.width - width * scale) / 2, (image.height - height * scale) / 2)


def points_in_source(points: Array, fitted: FittedImage, projection: Projection) -> Array:
    """Undoes the fit for an array whose last axis holds x, y or x1, y1, x2, y2, and keeps them in the picture."""
    pairs = points.shape[-1] // 2
    moved = (points - np.array(projection[2:] * pairs)) / np.array(projection[:2] * pairs)
    inside: Array = np.minimum(np.maximum(moved, 0), (fitted.source_width, fitted.source_height) * pairs)
    return inside.astype(np.float32)


def _cut_out(stored: Array, frame: RawFrame, box: PixelBox) -> Picture:
    left, top, right, bottom = box
    if frame.pixel_format == "nv12":
        rgb = _convert_nv12(stored.reshape(-1, frame.width), slice(top, bottom), slice(left, right))
        pixels = rgb[top % 2 : top % 2 + bottom - top, left % 2 : left % 2 + right - left]
    else:
        pixels = stored.reshape(frame.height, frame.width, 3)[top:bottom, left:right]
    return Picture(pixels, right - left, bottom - top, frame.pixel_format == "bgr")


def _convert_nv12(planes: Array, rows: slice, columns: slice, whole: Array | None = None) -> Array:
    """Only this part, widened to the squares of four pixels that share a colour; in its place in `whole`, if given."""
    halved = tuple(slice(span.start // 2, (span.stop + 1) // 2) for span in (rows, columns))
    part, height = tuple(slice(2 * span.start, 2 * span.stop) for span in halved), len(planes) // 3 * 2
    luma, chroma = planes[:height], planes[height:].reshape(height // 2, -1, 2)
    target = None if whole is None else whole[part]
    return cv2.cvtColorTwoPlane(luma[part], chroma[halved], cv2.COLOR_YUV2RGB_NV12, dst=target)


def _fit(picture: Picture, image: ImageInput) -> FittedImage:
    pixels = _crop_centre(picture, image) if image.fit == "crop" or image.antialias else _scale_inside(picture, image)
    if image.channels == 1:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if picture.bgr else cv2.COLOR_RGB2GRAY)
    top, left = (image.height - pixels.shape[0]) // 2, (image.width - pixels.shape[1]) // 2
    if image.fit == "top_left":
        top = left = 0
    return FittedImage(pixels, picture.bgr != image.bgr, top, left, picture.width, picture.height)


def _inner_size(image: ImageInput, width: int, height: int) -> tuple[int, int]:
    if image.fit == "stretch":
        return image.width, image.height
    scale = fit_scale(image, width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _whole_step(image: ImageInput, stored: tuple[int, ...], width: int, height: int) -> int:
    """The whole factor by which a bilinear letterbox shrinks the stored pixels, or 0. 1080p to 640 has 3.

    Of each square of that side, the filter reads only the middle pixel if the factor is odd, or else the middle four.
    """
    columns, rows = _inner_size(image, width, height)
    step = stored[1] // columns
    is_bilinear_letterbox = image.fit in _PADDED and image.interpolation == "bilinear"
    return step if is_bilinear_letterbox and stored[:2] == (step * rows, step * columns) else 0


def _scale_inside(picture: Picture, image: ImageInput) -> Array:
    size = _inner_size(image, picture.width, picture.height)
    if picture.pixels.shape[1::-1] == size:
        return picture.pixels
    step = _whole_step(image, picture.pixels.shape, picture.width, picture.height)
    interpolation = "nearest" if step % 2 and max(picture.pixels.shape) <= MAX_NEAREST_SIDE else image.interpolation
    return cv2.resize(picture.pixels, size, interpolation=CV_INTERPOLATIONS[interpolation])


def _crop_centre(picture: Picture, image: ImageInput) -> Array:
    """With Pillow's antialiasing and torchvision's rounding, which classifiers are trained on."""
    window, box = _centre_of(image, picture.pixels, picture.width, picture.height)
    centre, size = picture.pixels[window], (image.width, image.height)
    scaled = scaling.antialias(centre, box, size, image.interpolation)
    return _scale_with_pillow(centre, box, size, image.interpolation) if scaled is None else scaled


def _centre_of(image: ImageInput, pixels: Array, width: int, height: int) -> tuple[tuple[slice, slice], scaling.Box]:
    """All that a crop reads, which is the centre and the filter's reach around it, and the centre's box in that."""
    if image.fit == "stretch":
        return np.s_[:, :], (0, 0, pixels.shape[1], pixels.shape[0])
    scale = fit_scale(image, width, height)
    left, right = _centre_span(width * scale, image.width, pixels.shape[1])
    top, bottom = _centre_span(height * scale, image.height, pixels.shape[0])
    reach = int(2 * max((right - left) / image.width, 1)) + 2
    x, y = max(int(left) - reach, 0), max(int(top) - reach, 0)
    window = slice(y, int(bottom) + reach), slice(x, int(right) + reach)
    return window, (left - x, top - y, right - x, bottom - y)


def _scale_with_pillow(centre: Array, box: scaling.Box, size: tuple[int, int], interpolation: str) -> Array:
    from PIL import Image

    with scratch((*centre.shape[:2], 4)) as padded:
        cv2.cvtColor(centre, cv2.COLOR_RGB2RGBA, dst=padded)
        # Pillow reads four bytes a pixel in place.
        source = Image.frombuffer("RGBX", centre.shape[1::-1], padded, "raw", "RGBX", 0, 1)
        resized = source.resize(size, Image.Resampling[interpolation.upper()], box, scaling.REDUCING_GAP)
    return cv2.cvtColor(np.asarray(resized), cv2.COLOR_RGBA2RGB)


def _centre_span(scaled_side: float, crop: int, stored_side: int) -> tuple[float, float]:
    side = max(int(scaled_side + 1e-6), crop)
    start = round((side - crop) / 2)
    return start * stored_side / side, (start + crop) * stored_side / side
