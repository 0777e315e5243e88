"""A JPEG's stored pixels. Rows that are missing are an error, and are never filled in."""

import cv2
import numpy as np

from engines.core.payloads import Bytes
from engines.core.tensors import Array
from engines.images.header import JPEG_MARKER, JpegHeader, damaged, undecodable

try:
    import simplejpeg
except ImportError:  # OpenCV alone decodes every JPEG
    simplejpeg = None

# Each scan is a pass over the whole image. Encoders write about ten, with a table or two between them.
MAX_JPEG_SCAN_SEGMENTS = 256
JPEG_START, JPEG_END, JPEG_SCAN_START = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
JPEG_LOOKAHEAD = bytes(8)  # libjpeg reads this far past the last pixel
SCALES = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_PADDED_AFTER_THE_LAST_ROW = "extraneous bytes before marker 0xd9"  # as webcams do
# libjpeg-turbo's x86 code writes aligned rows past the cache, and the next step would have to fetch them again.
_MISALIGNMENT = 8


def decode_plain(data: Bytes, header: JpegHeader, into: memoryview | None = None) -> Array | None:
    """The RGB of a sound file with one scan, which is read where it lies. None leaves the file to `decode_any`."""
    # Only the first warning is told, and one of padding before a restart marker would hide missing rows.
    if simplejpeg is None or not header.single_scan or header.filler or header.has_restarts:
        return None
    size = 3 * header.height * header.width
    if into is None:
        memory = np.empty(_MISALIGNMENT + size, np.uint8)[_MISALIGNMENT:]
    else:
        memory = np.frombuffer(into, np.uint8, size)
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, buffer=memory)
    except ValueError as warning:
        return memory.reshape(header.height, -1, 3) if str(warning).endswith(_PADDED_AFTER_THE_LAST_ROW) else None
    return pixels if pixels.size == memory.size else None


def decode_any(data: Bytes, header: JpegHeader, flags: int) -> Array:
    """BGR, at the scale of OpenCV's `flags`. A lone scan is decoded without its end marker.

    Given the marker, libjpeg would paint missing rows grey instead of failing, and warn of a webcam's padding.
    """
    end = _last_end_marker(data, header.scan_start)
    if end < 0:
        raise damaged("jpeg", "it is truncated")
    if header.single_scan:
        pixels = _imdecode(data, header, end, JPEG_LOOKAHEAD, flags)
        # An earlier marker, such as the start of a camera's next frame, has the same effect. Looking for one takes
        # time, so it waits for a grey corner.
        if pixels is not None and (header.components == 4 or (pixels[-1, -1] == 128).all()):
            marker = JPEG_MARKER.search(data, header.scan_start)
            if marker and marker.start() < end:
                pixels = _imdecode(data, header, marker.start(), JPEG_LOOKAHEAD, flags)
    else:
        pixels = _imdecode(data, header, end, JPEG_END, flags) if _has_all_scans(data, header) else None
    if pixels is None:
        raise undecodable(header)
    return pixels


def _last_end_marker(data: Bytes, start: int) -> int:
    """A view cannot be searched without a copy, and the marker is nearly always at the very end."""
    return len(data) - 2 if data[start:][-2:] == JPEG_END else bytes(data).rfind(JPEG_END, start)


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
