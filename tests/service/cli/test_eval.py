import json

import pytest

from service.models.defaults.embedded import SHAPES_MODEL
from tests.servers import run_abreast
from training.scenes import encode_jpeg, make_scene

NAMES = ("red disc", "blue disc", "square", "triangle", "cross")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Generated scenes, whose categories are numbered against the model's order."""
    folder = tmp_path_factory.mktemp("eval")
    coco = {"images": [], "annotations": [], "categories": [{"id": 9 - n, "name": x} for n, x in enumerate(NAMES)]}
    for part, seeds in (("images", range(4)), ("calibration", range(4, 6))):
        (folder / part).mkdir()
        for seed in seeds:
            scene = make_scene(seed)
            (folder / part / f"{seed}.jpg").write_bytes(encode_jpeg(scene.image))
            coco["images"].append({"id": seed, "file_name": f"{seed}.jpg"})
            for (x1, y1, x2, y2), class_id in zip(scene.boxes.tolist(), scene.class_ids.tolist(), strict=True):
                box = [x1, y1, x2 - x1, y2 - y1]
                coco["annotations"].append({"image_id": seed, "category_id": 9 - class_id, "bbox": box})
    (folder / "coco.json").write_text(json.dumps(coco))
    return folder


def evaluate(folder, *arguments, jetson=False):
    command = ("eval", SHAPES_MODEL, "--images", "images", *arguments)
    return run_abreast(*command, jetson=jetson, cwd=folder, env={"ABREAST_HOME": folder / "home"})


def test_map_on_the_cpu_says_what_it_ran_on(folder):
    run = evaluate(folder, "--annotations", "coco.json", "--device", "cpu", "--precision", "fp16", "--json")
    figures = json.loads(run.stdout)
    assert (run.returncode, figures["device"], figures["precision"], figures["images"]) == (0, "cpu", "fp32", 4)
    assert figures["map50"] > 0.9 and 0.6 < figures["map50_95"] < figures["map50"]
    assert "2 of the 6 listed images" in run.stderr and "say nothing about FP16" in run.stderr


def test_a_figure_under_the_threshold_sets_the_exit_code(folder):
    run = evaluate(folder, "--annotations", "coco.json", "--device", "cpu", "--threshold", "1")
    assert run.returncode == 1
    assert "mAP50-95" in run.stdout and "below the threshold of 1" in run.stderr


def test_int8_on_the_stand_in_dla_agrees_with_fp32(folder):
    run = evaluate(folder, "--precision", "int8", "--calibration", "calibration", "--json", jetson=True)
    assert run.returncode == 0, run.stderr
    figures = json.loads(run.stdout)
    assert (figures["device"], figures["precision"], figures["passed"]) == ("dla:0", "int8", True)
    assert figures["compared"] > 10 and 0.9 < figures["mean_iou"] < 0.999
