import ast
import dataclasses

import av
import cv2
import numpy as np
import onnx

from service.models.defaults.embedded import SHAPES_CLIP, SHAPES_MODEL, SHAPES_PICTURE
from training import clip
from training.evaluate import measure
from training.examples import make_example
from training.scenes import BLUE_DISC, CLASS_NAMES, RED_DISC, sample_scene


def test_it_finds_the_shapes_of_held_out_scenes():
    accuracy = measure(SHAPES_MODEL, map(make_example, range(40)))
    assert accuracy.shapes > 100
    assert min(accuracy.precision, accuracy.recall) > 0.95
    assert accuracy.mean_iou > 0.93


def test_swapped_channels_turn_red_discs_blue():
    swapped = [dataclasses.replace(scene, image=scene.image[..., ::-1]) for scene in map(make_example, range(10))]
    assert measure(SHAPES_MODEL, swapped).recall < 0.8
    for scene in swapped:
        discs = np.isin(scene.class_ids, (RED_DISC, BLUE_DISC))
        scene.class_ids[discs] = RED_DISC + BLUE_DISC - scene.class_ids[discs]
    assert measure(SHAPES_MODEL, swapped).recall > 0.95


def test_the_file_is_small_and_describes_itself():
    assert SHAPES_MODEL.stat().st_size <= 1_000_000
    model = onnx.load(SHAPES_MODEL)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert ast.literal_eval(metadata["names"]) == dict(enumerate(CLASS_NAMES))
    assert metadata["stride"] == "32"
    assert not any(node.doc_string for node in model.graph.node)  # where exporters leave source paths


def test_the_picture_is_the_sample_scene():
    scene = sample_scene()
    picture = cv2.imdecode(np.fromfile(SHAPES_PICTURE, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert picture.shape == (320, 480, 3)
    assert np.abs(picture.astype(int) - scene.image).mean() < 2
    assert sorted(scene.class_ids) == list(range(len(CLASS_NAMES)))


def test_the_clip_is_small_and_shows_its_scenes():
    assert SHAPES_CLIP.stat().st_size <= 200_000
    with av.open(SHAPES_CLIP) as file:
        frames = list(file.decode(video=0))
    assert len(frames) == clip.FRAMES
    for number in (0, 77, clip.FRAMES - 1):
        assert np.abs(frames[number].to_ndarray(format="rgb24").astype(int) - clip.clip_scene(number).image).mean() < 2
    assert np.allclose(clip.clip_scene(clip.FRAMES).boxes, clip.clip_scene(0).boxes)
