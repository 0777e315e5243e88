"""Pictures whose true boxes are known, for the embedded detector."""

import io
import json

import numpy as np
from PIL import Image

from service.models.defaults.embedded import SHAPES_MODEL, SHAPES_PICTURE
from tests.boxes import match_boxes
from training.scenes import encode_jpeg, make_scene, sample_scene

PICTURE = SHAPES_PICTURE.read_bytes()
SCENE = sample_scene()


def shapes_table(name, *devices, **keys):
    """The TOML of the embedded detector. The long deadline keeps a loaded machine from refusing."""
    keys = {"path": str(SHAPES_MODEL), "devices": list(devices), "deadline_ms": 60_000, **keys}
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    return "\n".join([f"[models.{json.dumps(name)}]", *lines, ""])


def distinct_pictures(count):
    return [encode_jpeg(make_scene(1000 + seed).image) for seed in range(count)]


def encoded(image, file_format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, file_format, **options)
    return file.getvalue()


def assert_shows_the_scene(detections, pixels=6):
    truth = np.column_stack([SCENE.boxes, np.ones(len(SCENE.boxes)), SCENE.class_ids])
    agreement = match_boxes(truth, detections, pixels=pixels, score=0.3)
    assert (agreement.found, agreement.extra) == (1, 0), detections


def assert_found_the_scene(reply):
    assert reply.status_code == 200, reply.text
    assert_shows_the_scene(reply.json()["detections"])


def assert_error(reply, status, code, *words):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json"), reply.text
    assert reply.json()["code"] == code
    for word in words:
        assert word in reply.json()["error"]
