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
from engines.images import jpeg
from engines.images.header import ImageHeader, JpegHeader, damaged, exif_orientation, read_header, undecodable

if TYPE_CHECKING:
    from PIL.Image import Image

# The lane's threads each take a frame, so OpenCV's own pool would only compete with them.
cv2.setNumThreads(0)
# Pillow warns of odd metadata in files that it reads well.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Decoders spend memory on each row and column, which a limit on pixels alone would not bound.
MAX_SIDE = 1_000_000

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
    return _decode(data, needed_scale, None)


def decode_into(data: Bytes, memory: memoryview) -> Picture:
    """At its full size and as RGB, at the start of `memory`, which has three bytes for each pixel of the header."""
    picture = _decode(data, None, memory)
    pixels = np.ndarray(picture.pixels.shape, np.uint8, memory)
    if picture.bgr:
        cv2.cvtColor(picture.pixels, cv2.COLOR_BGR2RGB, dst=pixels)
    elif not np.may_share_memory(pixels, picture.pixels):
        pixels[...] = picture.pixels
    return Picture(pixels, picture.width, picture.height, bgr=False)


def _decode(data: Bytes, needed_scale: Callable[[int, int], float] | None, into: memoryview | None) -> Picture:
    header = read_header(data)
    if max(header.width, header.height) > MAX_SIDE:
        raise InputError(
            f"The image is {header.width}x{header.height}, and no side may pass {MAX_SIDE} pixels. Send a smaller one.",
            "image_too_large",
        )
    if not isinstance(header, JpegHeader):
        return _decode_with_pillow(data, header)
    if header.components not in (1, 3):
        jpeg.decode_any(data, header, jpeg.SCALES[8])  # Pillow converts CMYK more exactly, but overlooks missing rows
        return _decode_with_pillow(data, header)
    width, height = (header.height, header.width) if header.orientation > 4 else (header.width, header.height)
    flags = cv2.IMREAD_COLOR
    if needed_scale:
        scale = needed_scale(width, height)
        flags = next((flag for divisor, flag in jpeg.SCALES.items() if divisor * scale <= 1), flags)
    rgb = jpeg.decode_plain(data, header, into) if flags == cv2.IMREAD_COLOR else None
    pixels = jpeg.decode_any(data, header, flags) if rgb is None else rgb
    upright = pixels if header.orientation == 1 else UPRIGHT[header.orientation](pixels)
    return Picture(upright, width, height, bgr=rgb is None)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem)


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
        raise undecodable(header) from error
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
