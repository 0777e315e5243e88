import cv2
import numpy as np
import pytest
from PIL import Image

from engines.core.payloads import EncodedImage, RawFrame
from engines.core.plan import ImageInput, TensorSpec
from engines.core.tensors import TensorBuffer
from engines.images import kernels
from engines.images.compiled import choose_writer
from engines.images.fitting import fit_payload
from engines.images.inputs import model_input
from tests.engines.images.samples import encode, picture

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LAYOUTS = [
    ("float32", "linear", None),
    ("float16", "linear", None),
    ("uint8", "hwc", None),
    ("float16", "dla_hwc4", None),
    ("float16", "dla_linear", None),
    ("float16", "chw16", None),
    ("int8", "dla_hwc4", 0.00787209),
    ("int8", "dla_hwc4", 0.0061),  # bright pixels saturate
    ("int8", "dla_linear", 0.0211),
    ("int8", "chw32", 0.0211),
]


def letterboxed(rgb, image):
    scale = min(image.width / rgb.shape[1], image.height / rgb.shape[0])
    width, height = (max(1, round(side * scale)) for side in rgb.shape[1::-1])
    canvas = Image.new("RGB", (image.width, image.height), (114,) * 3)
    canvas.paste(
        Image.fromarray(cv2.resize(rgb, (width, height))), ((image.width - width) // 2, (image.height - height) // 2)
    )
    pixels = np.asarray(canvas)
    if image.channels == 1:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    return pixels.transpose(2, 0, 1)[None]


@pytest.mark.parametrize(("dtype", "layout", "scale"), LAYOUTS)
@pytest.mark.parametrize("uncached", [False, True])
@pytest.mark.parametrize("settings", [{}, IMAGENET, {"channels": 1}], ids=["unit", "normalised", "grey"])
@pytest.mark.usefixtures("each_path")
def test_each_layout_holds_the_letterboxed_frame_and_zero_padding(
    dtype, layout, scale, uncached, settings, monkeypatch
):
    monkeypatch.setattr("engines.images.inputs.STRIP_BYTES", 3000)  # several strips, the last of them short
    image = ImageInput(height=40, width=50, fit="letterbox", **settings)
    spec = TensorSpec(name="images", shape=(1, image.channels, 40, 50), dtype=dtype, layout=layout, scale=scale)
    writer, buffer = choose_writer(kernels.library(), image, spec), TensorBuffer.allocate(spec)
    buffer.uncached = uncached
    # One buffer for all, so that anything left over from the frame before shows.
    for index, (width, height) in enumerate([(50, 40), (96, 31), (33, 80), (1, 1), (3000, 2), (1, 500), (50, 21)]):
        rgb = picture(width, height, index)
        frame = (
            RawFrame(rgb[..., ::-1].tobytes(), width, height, "bgr")
            if index % 2
            else RawFrame(rgb.tobytes(), width, height, "rgb")
        )
        writer.write(fit_payload(frame, image), buffer)

        values = letterboxed(rgb, image)
        if dtype != "uint8":
            mean, std = (np.reshape(v[: image.channels], (-1, 1, 1)) for v in (image.mean, image.std))
            values = (values / 255 - mean) / std
        expected = TensorBuffer.allocate(spec)
        expected.write(values)
        if dtype == "float32":
            np.testing.assert_allclose(buffer.read(), expected.read(), atol=1e-6)
        else:
            np.testing.assert_array_equal(buffer.memory, expected.memory)


@pytest.mark.usefixtures("each_path")
def test_the_row_pitch_of_the_driver_is_followed():
    image = ImageInput(height=8, width=6, fit="letterbox")
    spec = TensorSpec(name="images", shape=(1, 3, 8, 6), dtype="int8", layout="dla_hwc4", scale=1 / 127)
    buffer = TensorBuffer(spec, np.zeros(8 * 32, np.uint8), row_pitch=32, uncached=True)
    choose_writer(kernels.library(), image, spec).write(
        fit_payload(RawFrame(bytes([255, 0, 100]) * 48, 6, 8, "rgb"), image), buffer
    )
    assert buffer.memory.tobytes() == (bytes([127, 0, 50, 0]) * 6 + bytes(8)) * 8


@pytest.mark.parametrize("size", [(200, 131), (75, 203), (47, 47), (20, 13), (1, 1)])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_a_crop_equals_resizing_the_whole_image_and_cutting_its_centre(size, interpolation):
    image = ImageInput(height=40, width=40, fit="crop", resize=47, interpolation=interpolation)
    # Noise shows any shift. Its range leaves room for overshoot, which Pillow clips between its two passes.
    rgb = np.random.default_rng(0).integers(48, 208, (*size[::-1], 3), dtype=np.uint8)
    width, height = (int(47 * side / min(size)) for side in size)
    left, top = round((width - 40) / 2), round((height - 40) / 2)
    resized = Image.fromarray(rgb).resize((width, height), Image.Resampling[interpolation.upper()])
    expected = np.asarray(resized.crop((left, top, left + 40, top + 40))).transpose(2, 0, 1)[None]
    np.testing.assert_allclose(model_input(encode(rgb, "PNG"), image) * 255, expected, atol=1.01)


def test_a_crop_covers_an_input_that_is_not_square():
    image = ImageInput(height=64, width=32, fit="crop", resize=36)
    assert fit_payload(EncodedImage(encode(picture(300, 20), "PNG")), image).pixels.shape == (64, 32, 3)


@pytest.mark.parametrize("size", [(640, 480), (64, 48), (32, 24)])
def test_nv12_frames_give_the_colours_of_rgb_frames_and_outlive_the_next_frame(size):
    image = ImageInput(height=64, width=64, fit="letterbox")
    rgb = picture(*size)
    luma, chroma = np.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420).ravel(), [size[0] * size[1]])
    nv12 = luma.tobytes() + chroma.reshape(2, -1).T.tobytes()
    fitted = fit_payload(RawFrame(nv12, *size, "nv12"), image)
    fit_payload(RawFrame(bytes(len(nv12)), *size, "nv12"), image)
    assert not fitted.bgr
    assert cv2.absdiff(fitted.pixels, cv2.resize(rgb, (64, 48))).mean() < 8


@pytest.mark.parametrize("fit", ["letterbox", "crop"])
@pytest.mark.usefixtures("each_path")
def test_converting_only_a_part_of_an_nv12_frame_changes_nothing(fit):
    random = np.random.default_rng(0)
    for width, height in [(2, 2), (2000, 34), (34, 2000), (900, 500), *(2 * random.integers(1, 99, (60, 2))).tolist()]:
        side = random.integers(1, 33).item()
        image = ImageInput(height=side, width=side, fit=fit, resize=side + 4, interpolation="bicubic")
        planes = random.integers(0, 256, (height * 3 // 2, width), dtype=np.uint8)
        rgb = cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_NV12)
        ours = fit_payload(RawFrame(memoryview(planes.tobytes()), width, height, "nv12"), image)
        expected = fit_payload(RawFrame(rgb.tobytes(), width, height, "rgb"), image)
        np.testing.assert_array_equal(ours.pixels, expected.pixels)


@pytest.mark.parametrize("fit", ["letterbox", "crop"])
def test_reduced_decoding_keeps_the_geometry(fit):
    image = ImageInput(height=64, width=64, fit=fit, resize=70)
    payload = EncodedImage(encode(picture(643, 401), "JPEG", quality=95))
    full, reduced = (fit_payload(payload, image, reduced_decode=choice) for choice in (False, True))
    assert (reduced.source_width, reduced.source_height, reduced.top) == (643, 401, full.top)
    assert 0 < cv2.absdiff(*(each.pixels[..., :: -1 if each.bgr else 1] for each in (full, reduced))).mean() < 3
