import json

import numpy as np
import pytest
from PIL import Image

from engines.builds.planner import make_plan
from engines.core.payloads import EncodedImage, Options, RawFrame
from engines.core.plan import Artifact, BuildConfig
from engines.cpu.engine import CpuEngine
from engines.tasks.processor import Processor
from service.models.defaults.embedded import SHAPES_MODEL, SHAPES_PICTURE
from tests.boxes import match_boxes, match_images
from tests.engines.images.samples import encode

SCENE = Image.open(SHAPES_PICTURE).convert("RGB")


def detector(path, folder):
    artifact = Artifact(plan=make_plan(BuildConfig(path=path), "cpu", folder), folder=folder)
    engine = CpuEngine(artifact)
    return lambda payload, **settings: Processor(artifact, **settings).run(engine, payload, Options())


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return detector(SHAPES_MODEL, tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="module")
def clean(shapes):
    result = shapes(EncodedImage(SHAPES_PICTURE.read_bytes()))
    assert sorted(result.class_ids) == [0, 1, 2, 3, 4]
    return result


@pytest.mark.usefixtures("each_path")
def test_files_and_frames_agree_on_red_and_blue(shapes, clean):
    rgb = np.asarray(SCENE)
    for payload in (
        EncodedImage(encode(SCENE, "PNG")),
        RawFrame(rgb.tobytes(), *SCENE.size, "rgb"),
        RawFrame(rgb[..., ::-1].tobytes(), *SCENE.size, "bgr"),
    ):
        assert match_boxes(clean, shapes(payload)).found == 1
    assert match_boxes(clean, shapes(RawFrame(rgb.tobytes(), *SCENE.size, "bgr"))).found < 0.7


@pytest.mark.parametrize("reduced_decode", [False, True])
def test_boxes_of_a_large_sideways_photo_are_in_its_upright_pixels(shapes, clean, reduced_decode):
    exif = Image.Exif()
    exif[274] = 6
    photo = SCENE.resize((SCENE.width * 3, SCENE.height * 3)).transpose(Image.Transpose.ROTATE_90)
    result = shapes(EncodedImage(encode(photo, "JPEG", quality=95, exif=exif)), reduced_decode=reduced_decode)
    assert (result.width, result.height) == (clean.width * 3, clean.height * 3)
    rows = np.column_stack([result.boxes / 3, result.scores, result.class_ids])
    agreement = match_boxes(clean, rows, pixels=2, score=0.03)
    assert (agreement.found, agreement.extra) == (1, 0)


def test_a_model_that_is_not_square_gives_the_reference_boxes(shared_data, tmp_path):
    detect = detector(shared_data / "models" / "yolov5n-384x640.onnx", tmp_path)
    golden = json.loads((shared_data / "golden" / "yolov5n-384x640.json").read_bytes())
    found = {name: detect(EncodedImage((shared_data / "coco" / "images" / name).read_bytes())) for name in golden}
    agreement = match_images(golden, found)
    assert agreement.found >= 0.99
    assert agreement.extra <= 0.01
