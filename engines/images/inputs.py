"""Fitted pixels written in an engine's own layout and type, with no FP32 tensor in between."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from engines.core.errors import InputError
from engines.core.payloads import EncodedImage
from engines.core.plan import ImageInput, TensorSpec
from engines.core.tensors import Array, TensorBuffer, lane_count
from engines.images.fitting import FittedImage, fit_payload
from engines.images.memory import scratch

BORDER_GREY = 114
# Pixels are converted a strip at a time, so that only the first read and the last write leave the cache.
STRIP_BYTES = 320 << 10

WindowWriter = Callable[[FittedImage, Array, bool], None]  # fills [block][H][W][lane], which may be uncached
PlaneEncoder = Callable[[Array, Array | None], Array]  # one channel's stored values, into a target or a new array
LaneEncoder = Callable[[Array, int], Array]  # four stored values a pixel, given OpenCV's code for conversion to RGBA


def model_input(data: bytes, image: ImageInput) -> Array:
    """An image file as the FP32 tensor 1 x C x H x W that the model was trained on."""
    return float_input(fit_payload(EncodedImage(data), image), image)


def float_input(fitted: FittedImage, image: ImageInput) -> Array:
    spec = TensorSpec(name="image", shape=(1, image.channels, image.height, image.width), dtype="float32")
    tensor = np.empty(spec.shape, np.float32)
    InputWriter(image, spec).write(fitted, TensorBuffer(spec, tensor.reshape(-1).view(np.uint8)))
    return tensor


def pixels_of(tensor: Array, image: ImageInput) -> Array:
    """The inverse, to the nearest pixel values, for an engine that takes only those."""
    mean, std = (np.array(values[: image.channels], np.float32)[:, None, None] for values in (image.mean, image.std))
    pixels: Array = np.rint((tensor * std + mean) / np.float32(image.scale))
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise InputError(
            "On the GPU this model takes 8-bit pixels, and the tensor has values that no image gives. "
            'Scale it as the model\'s `preprocess` in /v1/models says, or serve the model with task = "raw".',
            "bad_tensor",
        )
    return pixels


class InputWriter:
    """Keeps nothing about a buffer between calls, so threads and other writers may share the buffers."""

    def __init__(self, image: ImageInput, spec: TensorSpec) -> None:
        lanes = lane_count(spec)
        # FP16 and INT8 values travel as their bits, which every OpenCV can look up and copy.
        self._stored = np.dtype({"float16": "uint16", "int8": "uint8"}.get(spec.dtype, spec.dtype))
        tables = value_tables(image, spec).view(self._stored)
        self._write_window: WindowWriter
        if lanes == 1:
            self._write_window = partial(_write_planes, [_plane_encoder(table) for table in tables])
            border = tables[:, BORDER_GREY, None]
        else:
            self._write_window = (
                _write_pixels if spec.dtype == "uint8" else partial(_write_lanes, _lane_encoder(tables))
            )
            border = np.zeros((1, lanes), self._stored)
            border[0, : image.channels] = tables[:, BORDER_GREY]
        self._border_row = np.tile(border[:, None, None, :], (1, 1, image.width, 1))

    def write(self, fitted: FittedImage, buffer: TensorBuffer) -> None:
        tensor, buffer.writers_note = buffer.blocks[0].view(self._stored), None
        rows = slice(fitted.top, fitted.top + fitted.pixels.shape[0])
        columns = slice(fitted.left, fitted.left + fitted.pixels.shape[1])
        border = self._border_row
        tensor[:, : rows.start] = tensor[:, rows.stop :] = border
        tensor[:, rows, : columns.start] = border[:, :, : columns.start]
        tensor[:, rows, columns.stop :] = border[:, :, columns.stop :]
        self._write_window(fitted, tensor[:, rows, columns], buffer.uncached)


def _write_pixels(fitted: FittedImage, window: Array, uncached: bool) -> None:
    if fitted.bgr and not uncached:
        cv2.cvtColor(fitted.pixels, cv2.COLOR_BGR2RGB, dst=window[0])
    else:
        window[0] = cv2.cvtColor(fitted.pixels, cv2.COLOR_BGR2RGB) if fitted.bgr else fitted.pixels


def _write_planes(encoders: list[PlaneEncoder], fitted: FittedImage, window: Array, uncached: bool) -> None:
    with scratch(window.shape[:3]) as memory:
        planes = list(memory)
        cv2.split(fitted.pixels, planes[::-1] if fitted.bgr else planes)
        for encode, plane, target in zip(encoders, planes, window[..., 0], strict=True):
            if uncached:
                target[...] = encode(plane, None)
            else:
                encode(plane, target)


def _write_lanes(encode: LaneEncoder, fitted: FittedImage, window: Array, uncached: bool) -> None:
    """Only ever writes to the window, whole rows in order, which is all that uncached memory asks."""
    _, height, width, lanes = window.shape
    grey = fitted.pixels.ndim == 2
    colour = cv2.COLOR_GRAY2RGBA if grey else cv2.COLOR_BGR2RGBA if fitted.bgr else cv2.COLOR_RGB2RGBA
    # Four lanes are one word, and masking it zeroes those that are no channel.
    word = np.dtype(f"u{4 * window.itemsize}")
    mask = word.type((1 << 8 * window.itemsize * (1 if grey else 3)) - 1)
    rows = max(STRIP_BYTES // (width * word.itemsize), 1)
    staged = None if lanes == 4 else np.zeros((min(rows, height), width, lanes), window.dtype)
    for top in range(0, height, rows):
        words, target = encode(fitted.pixels[top : top + rows], colour).view(word), window[0, top : top + rows]
        if staged is None:
            np.bitwise_and(words, mask, out=target.view(word))
        else:
            np.bitwise_and(words, mask, out=staged[: len(words)].view(word)[..., :1])
            target[...] = staged[: len(words)]


def value_tables(image: ImageInput, spec: TensorSpec) -> Array:
    """For each channel, the stored value of each of the 256 pixel values."""
    pixels = np.tile(np.arange(256), (image.channels, 1))
    if spec.dtype == "uint8":
        return pixels.astype(np.uint8)
    mean, std = (np.array(values[: image.channels])[:, None] for values in (image.mean, image.std))
    values: Array = (pixels / (1 / image.scale) - mean) / std
    if spec.scale is not None:
        values = np.clip(np.rint(values / spec.scale), -128, 127)
    return values.astype(spec.dtype)


def _plane_encoder(table: Array) -> PlaneEncoder:
    if table.dtype != np.float32:
        return lambda plane, target: cv2.LUT(plane, table, dst=target)
    offset, gain = float(table[0]), (float(table[255]) - float(table[0])) / 255
    return lambda plane, target: cv2.addWeighted(plane, gain, plane, 0, offset, dst=target, dtype=cv2.CV_32F)


def _lane_encoder(tables: Array) -> LaneEncoder:
    channels = len(tables)
    table = np.zeros((1, 256, 4), tables.dtype)
    table[0, :, :channels] = tables.T
    gain = rounding_gain(tables[0])

    def multiply(pixels: Array, colour: int) -> Array:
        if tables.itemsize == 1:
            return cv2.cvtColor(cv2.convertScaleAbs(pixels, alpha=gain), colour)
        # OpenCV's only scaled conversion to FP16 in Python. It divides by the largest value: the alpha's 255.
        rgba = cv2.cvtColor(pixels, colour)
        return cv2.normalize(rgba, np.empty(rgba.shape, np.float16), 1, 0, cv2.NORM_INF, cv2.CV_16F)

    # A multiplication vectorises and a lookup does not, so it is used wherever it gives the very same values.
    trial = multiply(np.arange(256, dtype=np.uint8)[None], cv2.COLOR_GRAY2RGBA).view(table.dtype)
    if np.array_equal(trial[..., :channels], table[..., :channels]):
        return multiply
    return lambda pixels, colour: cv2.LUT(cv2.cvtColor(pixels, colour), table)


def rounding_gain(table: Array) -> float:
    """The middle of the factors that round every pixel value to its entry, where there are any."""
    pixels, entries = np.arange(1, len(table)), table[1:].astype(np.float64)
    return float(np.max((entries - 0.5) / pixels) + np.min((entries + 0.5) / pixels)) / 2
