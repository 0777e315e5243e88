"""Other people's models through HTTP with no setting, against their own authors' code; and small ones once misread."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco

from service.common.boxes import iou
from tests.boxes import box_rows, match_images
from tests.scenes import assert_error, shapes_table
from tests.servers import run_abreast, serving
from tests.service.lanes.test_abreast import CUDA_LIBRARY

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' own

DETECTORS = ("yolo11n", "yolo26n", "yolov8n-seg", "yolo11n-pose", "yolox_nano")
WHOLE = bool(os.environ.get("ABREAST_TEST_ZOO"))
ON_THE_DLA = DETECTORS if WHOLE else ("yolo11n", "yolov8n-seg", "yolox_nano")
SQUARE = [32, 16, 48, 32]
ANCHORS = {
    "darknet-head-given-anchors": [[4, 4, 8, 8, 12, 12], [20, 20, 30, 30, 40, 40]],
    "landmarks-read-as-classes": [[16, 16, 8, 8, 12, 12], [20, 20, 30, 30, 40, 40]],
}
CASES = {  # the setting that it needs, its count of classes, and its one box with the class
    "undecoded-grid-offsets": ("yolox", 2, [*SQUARE, 0]),
    "detector-takes-0-to-255": (None, 2, [*SQUARE, 0]),
    "darknet-head-given-anchors": ("darknet", 1, [36.83, 16, 52.83, 32, 0]),
    "landmarks-read-as-classes": ("yolov5_face", 1, [*SQUARE, 0]),
    "rows-without-objectness": ("yolov8", 3, [*SQUARE, 1]),
    "score-and-class-columns": (None, 2, [*SQUARE, 0]),
}


def zoo_tables(data, names, device):
    return "".join(shapes_table(name, device, path=str(data / "zoo" / f"{name}.onnx")) for name in names)


@pytest.fixture(scope="module")
def server(shared_data):
    def case(name, served_as=None, **keys):
        keys |= {"anchors": ANCHORS[name]} if name in ANCHORS else {}
        return shapes_table(served_as or name, "cpu:0", path=str(shared_data / "cases" / name / "model.onnx"), **keys)

    config = zoo_tables(shared_data, (*DETECTORS, "food-classifier"), "cpu:0")
    config += case("ultralytics-classifier-normalised") + case("angle-read-as-class")
    for name, (output, *_) in CASES.items():
        config += case(name, **({"output": output} if output else {}))
        config += case(name, f"unset-{name}") if output and name not in ANCHORS else ""
    with serving(config=config, ready_within=170) as server:
        yield server


@pytest.fixture(scope="module")
def jetson(shared_data):
    with serving(config=zoo_tables(shared_data, ON_THE_DLA, "dla:0"), jetson=True, ready_within=170) as server:
        yield server


def replies(server, data, name, count=40, **parameters):
    reference = dict(list(json.loads((data / "golden" / f"{name}.json").read_text()).items())[:count])
    assert len(reference) == count
    return reference, {
        file: server.infer(name, (data / "coco" / "images" / file).read_bytes(), **parameters).json()
        for file in reference
    }


def mask_is_close(expected, found):
    return coco.iou([expected], [found["mask"]], [0])[0, 0] >= 0.9


def keypoints_are_close(expected, found):
    return (np.abs(np.subtract(expected, found["keypoints"])) <= [2, 2, 0.02]).all()


def assert_like_the_reference(server, data, name, count, share, **tolerances):
    reference, answers = replies(server, data, name, count)
    found = {file: answer["detections"] for file, answer in answers.items()}
    agreement = match_images({file: [row[:6] for row in rows] for file, rows in reference.items()}, found, **tolerances)
    print(f"{name} on {next(iter(answers.values()))['device']}: {agreement}")
    assert agreement.found >= share and agreement.extra <= 1 - share
    if is_close := {"yolov8n-seg": mask_is_close, "yolo11n-pose": keypoints_are_close}.get(name):
        close = [
            bool(found[file]) and is_close(row[6], found[file][np.abs(box_rows(found[file]) - row[:6]).sum(1).argmin()])
            for file, rows in reference.items()
            for row in rows
        ]
        print(f"{is_close.__name__}: {np.mean(close):.1%}")
        assert np.mean(close) >= 0.95


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.slow
def test_a_detector_gives_its_reference_on_the_cpu(server, shared_data, name):
    assert_like_the_reference(server, shared_data, name, 40 if WHOLE else 12, 0.97, pixels=2, score=0.02)


@pytest.mark.parametrize("name", ON_THE_DLA)
@pytest.mark.slow
def test_a_detector_gives_its_reference_on_the_stand_in_dla(jetson, shared_data, name):
    assert_like_the_reference(jetson, shared_data, name, 40 if WHOLE else 8, 0.95, pixels=3, score=0.03)
    assert_no_cuda(jetson)


def assert_no_cuda(server):
    assert not CUDA_LIBRARY.search(Path(f"/proc/{server.lanes()['dla:0']['pid']}/maps").read_text())


@pytest.mark.timeout(1200)
@pytest.mark.skipif(not WHOLE, reason="calibration takes minutes; set ABREAST_TEST_ZOO=1")
@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_a_detector_in_segments_finds_its_references_boxes_in_int8(shared_data, name):
    """With the same class at an IoU of 0.5. Rounding moves a score, so a box counts from 0.1."""
    path, calibration = shared_data / "zoo" / f"{name}.onnx", shared_data / "imagenet" / "images"
    config = shapes_table(name, "dla:0", path=str(path), precision="int8", calibration=str(calibration))
    with serving(config=config, jetson=True, ready_within=900) as server:
        reference, answers = replies(server, shared_data, name, conf=0.1)
        assert_no_cuda(server)
    found = []
    for file, rows in reference.items():
        boxes = box_rows(answers[file]["detections"])
        for row in box_rows([row[:6] for row in rows]):
            found.append(iou(row[None, :4], boxes[boxes[:, 5] == row[5], :4]).max(initial=0))
    share = np.mean(np.greater_equal(found, 0.5))
    print(f"{name} in INT8: {share:.1%} of {len(found)} boxes, at a median IoU of {np.median(found):.3f}")
    assert share >= 0.9


def test_ultralytics_classifier_gives_its_reference(server, shared_data):
    reference, answers = replies(server, shared_data, "food-classifier")
    same = sum(answers[file]["classes"][0]["class_id"] == rows[0][0] for file, rows in reference.items())
    print(f"food-classifier: {same} of 40")
    assert same >= 38


def answer_to(server, data, case, model=None):
    return server.infer(model or case, (data / "cases" / case / "picture.png").read_bytes())


def view_of(server, name):
    return next(model for model in server.http.get("/v1/models").json()["models"] if model["name"] == name)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_small_detector_is_read_rightly_or_names_its_setting(server, shared_data, case):
    output, class_count, expected = CASES[case]
    (found,) = answer_to(server, shared_data, case).json()["detections"]
    assert [*found["box"], found["class_id"]] == pytest.approx(expected, abs=0.01)
    assert len(view_of(server, case)["labels"]) == class_count
    line = f'output = "{output}"'
    if case in ANCHORS:
        refused = run_abreast("serve", shared_data / "cases" / case / "abreast.toml", "--port", 0)
        assert refused.returncode == 1 and line in " ".join(refused.stderr.split())
    elif output:
        assert_error(answer_to(server, shared_data, case, f"unset-{case}"), 400, "bad_tensor", line)
        question = view_of(server, f"unset-{case}")["question"]
        assert line in question and question in server.log


def test_the_metadata_tells_a_classifiers_preprocessing_and_that_rotated_boxes_are_no_boxes(server, shared_data):
    assert answer_to(server, shared_data, "ultralytics-classifier-normalised").json()["classes"][0]["label"] == "dim"
    assert answer_to(server, shared_data, "angle-read-as-class").json()["outputs"]["t5"]["shape"] == [1, 7, 16]
    assert 'task "obb"' in view_of(server, "angle-read-as-class")["assumed"][0]
