import base64
import re
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from engines.core.errors import InputError
from engines.images import jpeg
from engines.images.decoding import decode_image
from engines.images.header import read_header
from tests.engines.images.samples import encode, picture

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

RGB = picture()
CLEAN = Image.fromarray(RGB)
GREY = np.asarray(CLEAN.convert("L"))
PALETTE = CLEAN.quantize(256)
JPEG = encode(RGB, "JPEG", quality=95)
PROGRESSIVE = encode(RGB, "JPEG", quality=95, progressive=True)
WITH_ALPHA = np.dstack([RGB, GREY])
LOSSY = 3  # mean error of a pixel value


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def without_huffman_tables(jpeg):
    while (start := jpeg.find(b"\xff\xc4", 0, jpeg.index(b"\xff\xda"))) > 0:
        jpeg = jpeg[:start] + jpeg[start + 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big") :]
    return jpeg


def deep(pixels, extension):
    return cv2.imencode(extension, pixels.astype(np.uint16) * 257)[1].tobytes()


def top_down(bmp):
    return bmp[:22] + struct.pack("<i", -64) + bmp[26:54] + RGB[..., ::-1].tobytes()


def rgb(data):
    decoded = decode_image(data)
    assert decoded.pixels.shape == (decoded.height, decoded.width, 3)
    assert decoded.pixels.dtype == np.uint8
    return decoded.pixels[..., ::-1] if decoded.bgr else decoded.pixels


def refusal(function, data):
    with pytest.raises(InputError) as caught:
        function(data)
    return caught.value


AS_GREY = np.dstack([GREY] * 3)
AS_PALETTE = np.asarray(PALETTE.convert("RGB"))
FILES = {
    "jpeg": (JPEG, RGB, LOSSY),
    "jpeg progressive": (PROGRESSIVE, RGB, LOSSY),
    "jpeg progressive grey": (encode(GREY, "JPEG", quality=95, progressive=True), AS_GREY, LOSSY),
    "jpeg progressive with trailing bytes": (PROGRESSIVE + JPEG[:900], RGB, LOSSY),
    "jpeg cmyk": (encode(CLEAN.convert("CMYK"), "JPEG", quality=95), RGB, LOSSY),
    "jpeg grey": (encode(GREY, "JPEG", quality=95), AS_GREY, LOSSY),
    "jpeg with restart markers": (encode(RGB, "JPEG", quality=95, restart_marker_rows=1), RGB, LOSSY),
    "jpeg with trailing bytes": (JPEG + b"\0\xff\xd8 more" * 99, RGB, LOSSY),
    "jpeg with a second picture": (JPEG + encode(picture(seed=1), "JPEG"), RGB, LOSSY),
    "jpeg without huffman tables": (without_huffman_tables(JPEG), RGB, LOSSY),
    "jpeg padded by a webcam": (JPEG[:-2] + bytes(300) + JPEG[-2:], RGB, LOSSY),
    "jpeg with filler in its header": (JPEG.replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1), RGB, LOSSY),
    "jpeg with a thumbnail": (JPEG[:2] + segment(0xE2, encode(picture(8, 8), "JPEG")) + JPEG[2:], RGB, LOSSY),
    "jpeg with broken exif": (JPEG[:2] + segment(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xff") + JPEG[2:], RGB, LOSSY),
    "jpeg all mid-grey": (encode(np.full_like(RGB, 128), "JPEG") * 2, np.full_like(RGB, 128), 0),
    "png": (encode(RGB, "PNG"), RGB, 0),
    "png alpha": (encode(WITH_ALPHA, "PNG"), RGB, 0),
    "png grey and alpha": (encode(np.dstack([GREY, GREY]), "PNG"), AS_GREY, 0),
    "png palette": (encode(PALETTE, "PNG", transparency=bytes(range(256))), AS_PALETTE, 0),
    "png 16-bit": (deep(RGB[..., ::-1], ".png"), RGB, 0),
    "png 16-bit grey": (deep(GREY, ".png"), AS_GREY, 0),
    "webp": (encode(RGB, "WEBP", quality=98), RGB, LOSSY),
    "webp lossless": (encode(RGB, "WEBP", lossless=True), RGB, 0),
    "webp alpha": (encode(WITH_ALPHA, "WEBP", quality=98, exact=True), RGB, LOSSY),
    "webp animated": (encode(RGB, "WEBP", lossless=True, save_all=True, append_images=[CLEAN.rotate(9)]), RGB, 0),
    "bmp": (encode(RGB, "BMP"), RGB, 0),
    "bmp top row first": (top_down(encode(RGB, "BMP")), RGB, 0),
    "bmp palette": (encode(PALETTE, "BMP"), AS_PALETTE, 0),
    "tiff": (encode(RGB, "TIFF"), RGB, 0),
    "tiff big": (encode(RGB, "TIFF", big_tiff=True), RGB, 0),
    "tiff lzw alpha": (encode(WITH_ALPHA, "TIFF", compression="tiff_lzw"), RGB, 0),
    "tiff cmyk": (encode(CLEAN.convert("CMYK"), "TIFF"), RGB, 0),
    "tiff 16-bit": (deep(RGB[..., ::-1], ".tiff"), RGB, 0),
    "tiff 16-bit grey": (deep(GREY, ".tiff"), AS_GREY, 0),
    "tiff 16-bit big-endian": (encode(Image.fromarray((GREY.astype("u2") << 8).astype(">u2")), "TIFF"), AS_GREY, 0),
    "gif": (encode(PALETTE, "GIF", comment=b",;!" * 200), AS_PALETTE, 0),
    "gif animated": (encode(PALETTE, "GIF", save_all=True, append_images=[PALETTE.rotate(9)]), AS_PALETTE, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_clean_image_in_silence(name, capfd):
    data, expected, tolerance = FILES[name]
    header = read_header(data)
    assert (header.format, header.width, header.height) == (name.split()[0], 96, 64)
    assert cv2.absdiff(rgb(data), expected).mean() <= tolerance
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    stored = {
        1: RGB,
        2: RGB[:, ::-1],
        3: RGB[::-1, ::-1],
        4: RGB[::-1],
        5: RGB.swapaxes(0, 1),
        6: np.rot90(RGB),
        7: RGB[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(RGB, -1),
    }[orientation]
    data = encode(stored, kind, exif=exif(orientation), **({} if kind == "TIFF" else {"quality": 98}))
    if kind == "JPEG":  # editors may put XMP, which has the same marker, before EXIF
        data = data[:2] + segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0<x/>") + data[2:]
    assert read_header(data).width == stored.shape[1]
    assert cv2.absdiff(rgb(data), RGB).mean() < LOSSY


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
@pytest.mark.parametrize("size", [(1, 1), (16000, 1), (2, 16000)])
def test_tiny_and_long_images(kind, size):
    assert rgb(encode(Image.new("RGB", size, (255, 0, 0)), kind)).mean((0, 1)) == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize("name", [name for name in FILES if not re.search("trailing|second|animated|mid-", name)])
def test_truncated_files_are_refused_in_silence(name, capfd):
    data = FILES[name][0]
    for length in (14, 25, 60, len(data) // 3, len(data) // 2, len(data) * 9 // 10):
        error = refusal(decode_image, data[:length])
        assert (error.code, "truncated" in error.message) == ("damaged_image", True)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["jpeg", "jpeg progressive", "jpeg with restart markers", "jpeg grey", "jpeg cmyk"])
@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(9000), JPEG], ids=["end marker", "zeros", "next frame"])
def test_a_jpeg_cut_short_and_then_ended_is_refused(name, ending):
    data = FILES[name][0]
    for share in (0.4, 0.6, 0.8):
        assert refusal(decode_image, data[: int(len(data) * share)] + ending).code == "damaged_image"


def test_both_jpeg_decoders_give_the_same_pixels_and_refuse_the_same_files(monkeypatch):
    def outcome(data):
        try:
            return rgb(data).tobytes()
        except InputError as error:
            return error.code

    random, files = np.random.default_rng(0), [data for name, (data, _, _) in FILES.items() if "jpeg" in name]
    files += [encode(picture(33, 17), "JPEG", subsampling=kind) for kind in (0, 1, 2)]
    padded_rows = re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(20), FILES["jpeg with restart markers"][0])
    for data in [*files, padded_rows]:
        start = read_header(data).scan_start
        for end in (len(data) - 2, len(data) - 3, *random.integers(start, len(data), 8)):
            files += [data[:end] + ending for ending in (b"", b"\xff\xd9", bytes(30) + b"\xff\xd9", JPEG)]
    ours = list(map(outcome, files))
    monkeypatch.setattr(jpeg, "simplejpeg", None)
    assert [index for index, data in enumerate(files) if outcome(data) != ours[index]] == []


@pytest.mark.parametrize("name", ["jpeg", "jpeg grey", "jpeg without huffman tables", "jpeg padded by a webcam"])
def test_a_cameras_jpeg_is_decoded_once_and_in_place(name, monkeypatch):
    monkeypatch.delattr(jpeg, "decode_any")
    data, expected, tolerance = FILES[name]
    assert cv2.absdiff(rgb(memoryview(data)), expected).mean() <= tolerance


def test_corrupt_files_give_an_image_or_an_input_error():
    random, outcomes = np.random.default_rng(0), set()
    for data, _, _ in FILES.values():
        for _ in range(12):
            corrupt = np.frombuffer(data, np.uint8).copy()
            corrupt[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
            try:
                header = read_header(corrupt.tobytes())
                if header.width * header.height < 100_000:
                    assert rgb(corrupt.tobytes()).size <= header.width * header.height * 3
                    outcomes.add("image")
            except InputError as error:
                outcomes.add(error.code)
    assert outcomes >= {"image", "damaged_image", "unsupported_image"}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b"\0\0\0\x20ftypisom\0\0\2\0", "video"),
        (b"\x1a\x45\xdf\xa3\x01", "video"),
        (b"RIFF\0\0\0\0AVI LIST", "video"),
        (b"\0\0\0\1\x67\x42", "video"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b'{"image": "x"}', "JSON"),
        (b"%PDF-1.7", "PDF"),
        (base64.b64encode(JPEG), "base64"),
        (b"data:image/png;base64,iVBOR", "base64"),
        (b"https://camera.invalid/1.jpg", "URL"),
        (b"BMW in the drive, photo.jpg", "is text"),
        (bytes(range(128, 256)), "no known kind"),
        (JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "deeper than 8 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(data, words):
    error = refusal(read_header, data)
    assert (error.code, words in error.message) == ("unsupported_image", True)


def test_empty_and_floating_point_files():
    assert refusal(read_header, b"").code == "empty_image"
    assert refusal(decode_image, encode(GREY.astype(np.float32), "TIFF")).code == "unsupported_image"


def test_the_header_gives_what_the_decoder_would_allocate():
    png = FILES["png"][0]
    huge = png[:16] + struct.pack(">II", 2**31 - 1, 9) + png[24:]
    assert (read_header(huge).width, refusal(decode_image, huge).code) == (2**31 - 1, "image_too_large")

    gif = encode(PALETTE, "GIF")
    small_canvas = gif[:6] + struct.pack("<HH", 1, 1) + gif[10:]
    assert (read_header(small_canvas).width, read_header(small_canvas).height) == (96, 64)

    small = encode(picture(4, 4), "PNG")
    assert "two sizes" in refusal(decode_image, small[:33] + png[8:]).message
    frame = segment(0xC0, struct.pack(">BHHB", 8, 1, 1, 1) + b"\1\x11\0")
    assert "two sizes" in refusal(read_header, JPEG[:2] + frame + JPEG[2:]).message

    tags = b"".join(
        struct.pack("<HHII", tag, 4, 1, side) for tag, side in {256: 8, 257: 8, 322: 2**15, 323: 2**15}.items()
    )
    assert "tiles" in refusal(read_header, b"II*\0\x08\0\0\0\4\0" + tags).message


def test_the_work_on_a_header_is_bounded():
    comment = segment(0xFE, b"")
    assert read_header(JPEG[:2] + (comment + bytes(100)) * 100 + JPEG[2:]).width == 96
    for padding in (comment * 3000, (comment + bytes(1000)) * 100):
        assert refusal(read_header, JPEG[:2] + padding + JPEG[2:]).code == "damaged_image"


def test_checks_before_admission_load_no_decoder():
    code = "import sys, engines.images.header, engines.images.checks; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "engines.images.header" in modules
    assert not {"cv2", "PIL", "onnxruntime"} & set(modules)


def test_pngsuite_agrees_with_libpng(shared_data):
    paths = sorted((shared_data / "pngsuite").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        expected = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        assert np.array_equal(rgb(path.read_bytes()), expected), path.name
