"""A frame as a JPEG, for people to look at."""

import math

import numpy as np
import simplejpeg

from engines.core.payloads import RawFrame

_QUALITY = 85


def _to_full_range(black: float, span: float, centre: float) -> bytes:
    return np.clip(np.round((np.arange(256) - black) * 255 / span + centre), 0, 255).astype(np.uint8).tobytes()


_LUMA = np.frombuffer(_to_full_range(16, 219, 0), np.uint8)
_CHROMA = np.frombuffer(_to_full_range(128, 224, 128), np.uint8)


def encode_jpeg(frame: RawFrame, max_width: int | None = None) -> bytes:
    """Every n-th pixel makes it smaller. The long steps give up the GIL, so call it on a thread."""
    step = math.ceil(frame.width / max_width) if max_width else 1
    stored = np.frombuffer(frame.data, np.uint8)
    jpeg: bytes
    if frame.pixel_format != "nv12":
        pixels = np.ascontiguousarray(stored.reshape(frame.height, frame.width, 3)[::step, ::step])
        jpeg = simplejpeg.encode_jpeg(pixels, _QUALITY, frame.pixel_format.upper(), "420", fastdct=True)
    else:
        rows = stored.reshape(-1, frame.width)
        chroma = rows[frame.height :].reshape(frame.height // 2, -1, 2)[::step, ::step]
        planes = _LUMA.take(rows[: frame.height : step, ::step]), *(_CHROMA.take(chroma[..., each]) for each in (0, 1))
        jpeg = simplejpeg.encode_jpeg_yuv_planes(*planes, _QUALITY, fastdct=True)
    return jpeg
