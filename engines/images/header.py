"""An image's format and size from its first bytes: cheap enough to run before admission, with no decoder loaded."""

import re
import struct
from collections.abc import Callable
from typing import Final, Literal

import numpy as np

from engines.core.errors import InputError
from engines.core.payloads import Bytes, RawFrame

ImageFormat = Literal["jpeg", "png", "webp", "bmp", "tiff", "gif"]

SEND_INSTEAD = "Send a JPEG, PNG, WebP, BMP, TIFF or GIF image."

# Real files have a few dozen segments or tags. The bound keeps the time of a header small whatever the file holds.
MAX_ENTRIES: Final = 2048
MAX_JPEG_FILLER_BYTES: Final = 65536
MAX_SPARE_TILE_PIXELS = 2048 * 2048

JPEG_MARKER: Final = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
JPEG_SEGMENT: Final = struct.Struct(">HH")  # its marker and its length
JPEG_MARKERS: Final = frozenset(range(0xFF01, 0xFFFF)) - frozenset(range(0xFFD0, 0xFFD8))
JPEG_FRAMES: Final = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
JPEG_SEQUENTIAL: Final = (0xC0, 0xC1)
JPEG_PROGRESSIVE: Final = (0xC2,)
JPEG_IGNORED: Final = frozenset((0xFFC4, 0xFFDB, 0xFFE0, *range(0xFFE2, 0xFFFF)))  # tables and most metadata
JPEG_SCAN: Final = 0xDA
JPEG_RESTART_INTERVAL: Final = 0xDD
JPEG_APP1: Final = 0xE1
TIFF_WIDTH, TIFF_HEIGHT, TIFF_ORIENTATION, TIFF_TILE_WIDTH, TIFF_TILE_HEIGHT = 256, 257, 274, 322, 323
TIFF_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}

TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
OTHER_FILES = [
    (re.compile(pattern, re.DOTALL), name)
    for pattern, name in (
        (rb"....ftyp(?:avi[fs]|mif1.{4,20}avif)", "an AVIF image"),
        (rb"....ftyp(?:he[iv][cxms]|m[is]f1)", "a HEIC image"),
        (rb"....(?:ftyp|moov)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\x00\x00\x01[\xb3\xba]", "a video"),
        (rb"\x00\x00\x00\x01[\x09\x27\x40\x46\x67]|G.{187}G.{187}G", "a video"),
        (rb"\xff\x0a|\x00\x00\x00\x0cJXL ", "a JPEG XL image"),
        (rb"\xff\x4f\xff\x51|\x00\x00\x00\x0cjP  ", "a JPEG 2000 image"),
        (rb"P[1-7]\s", "a Netpbm image"),
        (rb"%PDF-", "a PDF document"),
        (rb"PK\x03\x04|\x1f\x8b", "a compressed archive"),
        (TEXT_START + rb"(?:<[?!].*)?<svg", "an SVG drawing"),
        (TEXT_START + rb"<\?xml", "an XML document"),
        (TEXT_START + rb"<[!a-zA-Z]", "an HTML page"),
        (TEXT_START + rb"[{\[]", "JSON"),
        (TEXT_START + rb"(?:https?|rtsp|file)://", "a URL, which the server never fetches"),
        (rb"--[ -~]+\r\n(?i:content-)", "a multipart form without its Content-Type header"),
        (TEXT_START + rb"\"?(?:data:[a-z]+/|[A-Za-z0-9+/_-]{40})", "base64 text"),
        (rb"[ -~\s]+\Z", "text"),
    )
]


class ImageHeader:
    """The size is the stored one: an EXIF orientation may still swap the sides."""

    def __init__(self, image_format: ImageFormat, width: int, height: int) -> None:
        self.format: ImageFormat = image_format
        self.width, self.height = width, height


class JpegHeader(ImageHeader):
    components: int
    orientation: int  # as in EXIF; 1 is upright
    scan_start: int  # the offset of the first compressed pixels
    scan_marker: int  # and of the segment that announces them
    single_scan: bool
    has_restarts: bool
    filler: list[tuple[int, int]]  # where some cameras leave bytes between segments, from and to


def read_header(data: Bytes) -> ImageHeader:
    """Raises InputError for a file that is empty, of another kind, or damaged within its header."""
    if not data:
        raise InputError(f"The image is empty. {SEND_INSTEAD}", "empty_image")
    for signature, name, read in READERS:
        if signature.match(data):
            try:
                header = read(data)
            except (struct.error, IndexError, OverflowError):
                raise damaged(name, "it is truncated within its header") from None
            if header.width <= 0 or header.height <= 0:
                raise damaged(name, f"its header gives a size of {header.width}x{header.height}")
            return header
    start = bytes(data[:512])
    kind = next((name for pattern, name in OTHER_FILES if pattern.match(start)), None)
    cause = f"This is {kind}." if kind else "This is no known kind of image."
    raise InputError(f"{cause} {SEND_INSTEAD}", "unsupported_image")


def decoded_bytes(header: ImageHeader | RawFrame) -> int:
    """The most that its pixels take. Only a JPEG's or a frame's size rules out 16-bit RGBA."""
    is_shallow = isinstance(header, RawFrame) or header.format == "jpeg"
    return header.width * header.height * (3 if is_shallow else 8)


def damaged(image_format: str, cause: str) -> InputError:
    return InputError(
        f"The {image_format.upper()} image is damaged: {cause}. Send the whole file, or save it again.", "damaged_image"
    )


def undecodable(header: ImageHeader) -> InputError:
    """Decoders fail in the same way for want of memory, so this raises MemoryError where there is too little."""
    np.empty(3 * decoded_bytes(header), np.uint8)  # with a progressive JPEG's coefficients. No page is touched
    return damaged(header.format, "it is truncated or corrupt")


def _read_jpeg(data: Bytes) -> JpegHeader:
    frame = orientation = None
    offset, filler_left = 2, MAX_JPEG_FILLER_BYTES
    filler, has_restarts = [], False
    for _ in range(MAX_ENTRIES):
        marker, length = JPEG_SEGMENT.unpack_from(data, offset)
        if marker in JPEG_IGNORED:
            offset += 2 + length
            continue
        if marker not in JPEG_MARKERS:
            if (found := JPEG_MARKER.search(data, offset, offset + filler_left + 2)) is None:
                raise damaged("jpeg", "it is truncated within its header")
            filler.append((offset, found.start()))
            offset, filler_left = found.start(), filler_left - (found.start() - offset)
            marker, length = JPEG_SEGMENT.unpack_from(data, offset)
        marker, start = marker & 0xFF, offset + 2
        if marker in (0x01, 0xD8, 0xD9):  # these have no length
            raise damaged("jpeg", "it ends before its pixels")
        offset = start + length
        if marker in JPEG_FRAMES:
            if frame is not None:
                raise damaged("jpeg", "its header gives two sizes")
            frame = (marker, *struct.unpack_from(">BHHB", data, start + 2))
        elif marker == JPEG_APP1 and orientation is None and data[start + 2 : start + 8] == b"Exif\0\0":
            orientation = exif_orientation(bytes(data[start + 8 : offset]))
        elif marker == JPEG_RESTART_INTERVAL:
            has_restarts = True
        elif marker == JPEG_SCAN:
            break
    else:
        raise damaged("jpeg", f"its header has more than {MAX_ENTRIES} segments")
    if frame is None:
        raise damaged("jpeg", "its header gives no size")
    coding, bits, height, width, components = frame
    if bits != 8 or coding not in JPEG_SEQUENTIAL + JPEG_PROGRESSIVE:
        raise InputError(
            "This JPEG is lossless, arithmetic-coded or deeper than 8 bits. Save it as an ordinary JPEG or a PNG.",
            "unsupported_image",
        )
    header = JpegHeader("jpeg", width, height)
    header.components, header.orientation = components, orientation or 1
    header.scan_start, header.scan_marker = offset, start - 2
    header.single_scan = coding in JPEG_SEQUENTIAL and data[start + 2] == components
    header.has_restarts, header.filler = has_restarts, filler
    return header


def exif_orientation(exif: bytes) -> int:
    """Broken EXIF data counts as upright, as it does in viewers."""
    try:
        orientation = _tiff_tags(exif.removeprefix(b"Exif\0\0"), (TIFF_ORIENTATION,)).get(TIFF_ORIENTATION, 1)
    except (struct.error, OverflowError):
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _tiff_tags(data: Bytes, wanted: tuple[int, ...]) -> dict[int, int]:
    """Integer tags of the first directory. Of a repeated tag, the largest value."""
    order = "<" if data[:2] == b"II" else ">"
    big = struct.unpack_from(order + "H", data, 2)[0] == 43
    (directory,) = struct.unpack_from(order + ("8xQ" if big else "4xI"), data)
    count_format = struct.Struct(order + ("Q" if big else "H"))
    entry = struct.Struct(order + ("HH8x8s" if big else "HH4x4s"))
    (count,) = count_format.unpack_from(data, directory)
    if count > MAX_ENTRIES:
        raise struct.error("too many tags")
    tags: dict[int, int] = {}
    for index in range(count):
        tag, kind, value = entry.unpack_from(data, directory + count_format.size + index * entry.size)
        if tag in wanted and kind in TIFF_INTEGERS:
            tags[tag] = max(tags.get(tag, 0), struct.unpack_from(order + TIFF_INTEGERS[kind], value)[0])
    return tags


def _read_tiff(data: Bytes) -> ImageHeader:
    tags = _tiff_tags(data, (TIFF_WIDTH, TIFF_HEIGHT, TIFF_TILE_WIDTH, TIFF_TILE_HEIGHT))
    width, height = tags.get(TIFF_WIDTH, 0), tags.get(TIFF_HEIGHT, 0)
    # The decoder allocates a whole tile, however small the image is.
    if tags.get(TIFF_TILE_WIDTH, 0) * tags.get(TIFF_TILE_HEIGHT, 0) > width * height + MAX_SPARE_TILE_PIXELS:
        raise damaged("tiff", "its tiles are far larger than the image")
    return ImageHeader("tiff", width, height)


def _read_png(data: Bytes) -> ImageHeader:
    chunk, width, height = struct.unpack_from(">4sII", data, 12)
    if chunk != b"IHDR":
        raise damaged("png", "it does not begin with its size")
    return ImageHeader("png", width, height)


def _read_webp(data: Bytes) -> ImageHeader:
    chunk = data[12:16]
    if chunk == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return ImageHeader("webp", width & 0x3FFF, height & 0x3FFF)
    if chunk == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return ImageHeader("webp", (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
    sides = struct.unpack_from("3s3s", data, 24)
    if chunk != b"VP8X":
        raise damaged("webp", "it does not begin with its size")
    return ImageHeader("webp", *(int.from_bytes(side, "little") + 1 for side in sides))


def _read_bmp(data: Bytes) -> ImageHeader:
    (header_bytes,) = struct.unpack_from("<I", data, 14)
    width, height = struct.unpack_from("<HH" if header_bytes == 12 else "<ii", data, 18)
    return ImageHeader("bmp", width, abs(height))  # negative where the top row comes first


def _read_gif(data: Bytes) -> ImageHeader:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    offset = 13 + (6 << (flags & 7) if flags & 0x80 else 0)
    in_extension = False
    for _ in range(4 * MAX_ENTRIES):  # metadata comes in blocks of at most 255 bytes
        byte = data[offset]
        if in_extension:
            offset, in_extension = offset + 1 + byte, byte > 0
        elif byte == ord("!"):
            offset, in_extension = offset + 2, True
        elif byte == ord(","):
            # A frame that overhangs the canvas enlarges it.
            left, top, frame_width, frame_height = struct.unpack_from("<4H", data, offset + 1)
            return ImageHeader("gif", max(width, left + frame_width), max(height, top + frame_height))
        else:
            offset += 1
    raise damaged("gif", "no frame follows its header")


READERS: list[tuple[re.Pattern[bytes], ImageFormat, Callable[[Bytes], ImageHeader]]] = [
    (re.compile(rb"\xff\xd8"), "jpeg", _read_jpeg),
    (re.compile(rb"\x89PNG"), "png", _read_png),
    (re.compile(rb"RIFF....WEBP", re.DOTALL), "webp", _read_webp),
    (re.compile(rb"BM(?:.{13}\0\0\0|.{0,15}\Z)", re.DOTALL), "bmp", _read_bmp),
    (re.compile(rb"II[*+]\0|MM\0[*+]"), "tiff", _read_tiff),
    (re.compile(rb"GIF8[79]a"), "gif", _read_gif),
]
