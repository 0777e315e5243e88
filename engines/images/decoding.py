"""Image files and raw frames to upright 8-bit pixels. docs/images.md states the rules."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from engines.core.errors import InputError
from engines.core.payloads import Bytes
from engines.core.tensors import Array
from engines.images.header import (
    JPEG_MARKER,
    ImageHeader,
    JpegHeader,
    damaged,
    decoded_bytes,
    exif_orientation,
    read_header,
)

if TYPE_CHECKING:
    from PIL.Image import Image

# The lane's threads each take a frame, so OpenCV's own pool would only compete with them.
cv2.setNumThreads(0)
# Pillow warns of odd metadata in files that it reads well.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Decoders spend memory on each row and column, which a limit on pixels alone would not bound.
MAX_SIDE = 1_000_000

# Each scan is a pass over the whole image. Encoders write about ten, with a table or two between them.
MAX_JPEG_SCAN_SEGMENTS = 256
JPEG_START, JPEG_END, JPEG_SCAN_START = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
JPEG_LOOKAHEAD = bytes(8)  # libjpeg reads this far past the last pixel
JPEG_SCALES = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
UPRIGHT: dict[int, Callable[[Array], Array]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


@dataclass(slots=True)
class Picture:
    """An upright image. After a reduced decode it has fewer pixels than its width and height say."""

    pixels: Array  # rows x columns x 3, uint8
    width: int
    height: int
    bgr: bool  # as the decoder left them: the order is put right later, on fewer pixels


def decode_image(data: Bytes, needed_scale: Callable[[int, int], float] | None = None) -> Picture:
    """`needed_scale` of the upright width and height allows a JPEG to be decoded that much smaller."""
    header = read_header(data)
    if max(header.width, header.height) > MAX_SIDE:
        raise InputError(
            f"The image is {header.width}x{header.height}, and no side may pass {MAX_SIDE} pixels. Send a smaller one.",
            "image_too_large",
        )
    if not isinstance(header, JpegHeader):
        return _decode_with_pillow(data, header)
    if header.components not in (1, 3):
        _jpeg_pixels(data, header, JPEG_SCALES[8])  # Pillow converts CMYK more exactly, but overlooks missing rows
        return _decode_with_pillow(data, header)
    width, height = (header.height, header.width) if header.orientation > 4 else (header.width, header.height)
    flags = cv2.IMREAD_COLOR
    if needed_scale:
        scale = needed_scale(width, height)
        flags = next((flag for divisor, flag in JPEG_SCALES.items() if divisor * scale <= 1), flags)
    pixels = _jpeg_pixels(data, header, flags)
    return Picture(pixels if header.orientation == 1 else UPRIGHT[header.orientation](pixels), width, height, bgr=True)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem)


def _jpeg_pixels(data: Bytes, header: JpegHeader, flags: int) -> Array:
    """A lone scan is decoded without its end marker.

    Given the marker, libjpeg would paint missing rows grey instead of failing, and warn of a webcam's padding.
    """
    end = _last_end_marker(data, header.scan_start)
    if end < 0:
        raise damaged("jpeg", "it is truncated")
    if header.single_scan:
        pixels = _imdecode(data, header, end, JPEG_LOOKAHEAD, flags)
        # An earlier marker, such as the start of a camera's next frame, has the same effect. Looking for one takes
        # time, so it waits for a grey corner.
        if pixels is not None and (
            header.components == 4 or pixels.item(-1) == pixels.item(-2) == pixels.item(-3) == 128
        ):
            marker = JPEG_MARKER.search(data, header.scan_start)
            if marker and marker.start() < end:
                pixels = _imdecode(data, header, marker.start(), JPEG_LOOKAHEAD, flags)
    else:
        pixels = _imdecode(data, header, end, JPEG_END, flags) if _has_all_scans(data, header) else None
    if pixels is None:
        raise _undecodable(header)
    return pixels


def _last_end_marker(data: Bytes, start: int) -> int:
    """A view cannot be searched without a copy, and the marker is nearly always at the very end."""
    return len(data) - 2 if data[start:][-2:] == JPEG_END else bytes(data).rfind(JPEG_END, start)


def _undecodable(header: ImageHeader) -> InputError:
    """Decoders fail in the same way for want of memory, so this raises MemoryError where there is too little."""
    np.empty(3 * decoded_bytes(header), np.uint8)  # with a progressive JPEG's coefficients. No page is touched
    return damaged(header.format, "it is truncated or corrupt")


def _has_all_scans(data: Bytes, header: JpegHeader) -> bool:
    """Whether the scans, up to the end marker, bring every coefficient of every component to its last bit."""
    complete: set[tuple[int, int]] = set()
    offset = header.scan_marker
    for _ in range(MAX_JPEG_SCAN_SEGMENTS):
        marker = JPEG_MARKER.search(data, offset)
        if marker is None or marker[0] == JPEG_START:
            break
        if marker[0] == JPEG_END:
            return len(complete) >= 64 * header.components
        start = marker.end()
        offset = start + int.from_bytes(data[start : start + 2], "big")
        if marker[0] == JPEG_SCAN_START and 5 <= len(scan := data[start + 3 : offset]) <= 11:
            first, last, bits = scan[-3:]
            if bits & 15 == 0:
                complete.update((component, index) for component in scan[:-3:2] for index in range(first, last + 1))
    return False


def _imdecode(data: Bytes, header: JpegHeader, end: int, ending: bytes, flags: int) -> Array | None:
    view, parts, start = memoryview(data), [], 0
    for filler_start, filler_end in header.filler:
        parts.append(view[start:filler_start])
        start = filler_end
    stream = b"".join([*parts, view[start:end], ending])
    try:
        return cv2.imdecode(np.frombuffer(stream, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error:
        return None


def _decode_with_pillow(data: Bytes, header: ImageHeader) -> Picture:
    from PIL import Image  # here, since a lane fed by cameras never needs it

    try:
        with Image.open(io.BytesIO(data), formats=[header.format.upper()]) as image:
            if image.width * image.height > header.width * header.height:
                raise damaged(header.format, "its header gives two sizes")
            image.load()  # this turns a TIFF upright by itself
            pixels = _rgb_pixels(image)
            exif = b"" if header.format == "tiff" else image.info.get("exif", b"")
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"The image is {header.width}x{header.height}, too large to decode. Send a smaller one.", "image_too_large"
        ) from error
    except Exception as error:  # Pillow's plugins raise many kinds
        raise _undecodable(header) from error
    pixels = UPRIGHT[exif_orientation(exif if isinstance(exif, bytes) else b"")](pixels)
    return Picture(pixels, pixels.shape[1], pixels.shape[0], bgr=False)


def _rgb_pixels(image: "Image") -> Array:
    if image.mode in ("I", "F"):
        raise InputError(
            "Signed, 32-bit and floating-point pixels have no known range. Save the image with 8 or 16 bits.",
            "unsupported_image",
        )
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255
        return np.asarray(cv2.cvtColor((np.asarray(image) >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
