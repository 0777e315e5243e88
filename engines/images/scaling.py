"""The calls into the kernels that scale a picture. Each gives None for what it leaves to Pillow or OpenCV."""

from ctypes import CFUNCTYPE, c_float, c_int64, c_void_p

import numpy as np

from engines.core.tensors import Array
from engines.images import kernels

Box = tuple[float, float, float, float]  # left, top, right, bottom

ANTIALIAS = CFUNCTYPE(c_int64, c_void_p, *[c_int64] * 3, *[c_float] * 4, c_int64, c_void_p, c_int64, c_int64)
SAMPLE_NV12 = CFUNCTYPE(c_int64, c_void_p, *[c_int64] * 4, c_void_p)

FILTER_RADII = {"bilinear": 1, "bicubic": 2}
# From twice this factor Pillow first averages blocks of pixels. C does not, and has no room for more taps.
REDUCING_GAP = 3.0


def antialias(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> Array | None:
    """The bits that Pillow's `resize` gives. The rows of `pixels` may lie apart."""
    (rows, columns), (width, height), (left, top, right, bottom) = pixels.shape[:2], size, box
    if not (0 <= left < right <= columns and 0 <= top < bottom <= rows and min(size) > 0):
        raise ValueError(f"{box} of {columns}x{rows} pixels cannot be scaled to {size}.")
    is_packed = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) and pixels.strides[1:] == (3, 1)
    is_direct = max((right - left) / width, (bottom - top) / height) < 2 * REDUCING_GAP
    # Where it saves work, a recent Pillow scales down before across, which rounds and clips differently.
    is_across_first = rows - height <= max(2 * (columns - width), 0)
    library = kernels.library()
    if library is None or interpolation not in FILTER_RADII or not (is_packed and is_direct and is_across_first):
        return None
    scaled = np.empty((height, width, 3), np.uint8)
    call = ANTIALIAS(("antialias", library))
    source = (pixels.ctypes.data, rows, columns, pixels.strides[0], *box)
    return None if call(*source, FILTER_RADII[interpolation], scaled.ctypes.data, height, width) else scaled


def sample_nv12(planes: Array, step: int) -> Array | None:
    """The RGB of only those pixels that bilinear scaling by 1 / `step` reads."""
    rows, columns = len(planes) // 3 * 2, planes.shape[1]
    is_frame = planes.dtype == np.uint8 and planes.flags.c_contiguous and not (len(planes) % 3 or columns % 2)
    if not (is_frame and 0 < step <= min(rows, columns)):
        raise ValueError(f"{planes.shape} is no NV12 frame that can shrink {step} times.")
    library = kernels.library()
    if library is None:
        return None
    middle = 2 - step % 2
    sampled = np.empty((rows // step * middle, columns // step * middle, 3), np.uint8)
    call = SAMPLE_NV12(("sample_nv12", library))
    return None if call(planes.ctypes.data, rows, columns, step, middle, sampled.ctypes.data) else sampled
