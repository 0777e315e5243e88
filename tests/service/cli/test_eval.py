import json

import numpy as np
import pytest
from PIL import Image

from service.models.defaults.embedded import SHAPES_MODEL
from tests.graphs import Graph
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
    assert sorted(row["label"] for row in figures["per_class"]) == sorted(NAMES)
    assert figures["map50_95"] == pytest.approx(np.mean([row["map50_95"] for row in figures["per_class"]]))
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
    assert sum(row["count"] for row in figures["per_class"]) == figures["compared"]


def test_fp32_stands_beside_int8_and_a_drop_sets_the_exit_code(folder):
    (folder / "dark").mkdir()
    Image.new("RGB", (64, 64), (114, 114, 114)).save(
        folder / "dark" / "grey.png"
    )  # scales from this are far too narrow
    options = ("--annotations", "coco.json", "--precision", "int8", "--calibration", "dark", "--max-drop", "0.05")
    run = evaluate(folder, *options, jetson=True)
    assert run.returncode == 1 and "below that of FP32" in run.stderr
    rows = {line.split("  ")[0]: line.split() for line in run.stdout.splitlines()}
    int8, fp32, change = map(float, rows["mAP50-95"][1:])
    assert fp32 > 0.6 and change == pytest.approx(int8 - fp32) and change < -0.05
    assert np.mean([float(rows[name][-2]) for name in NAMES]) == pytest.approx(fp32, abs=1e-4)


def test_top_1_and_top_5_come_from_a_folder_for_each_class(tmp_path):
    """The classifier ranks the strongest colour first, then three classes that are never right, then the rest."""
    graph = Graph()
    weight = np.vstack([np.eye(3), np.zeros((3, 3))])
    means = graph.add("Flatten", graph.add("GlobalAveragePool", graph.input("x", [1, 3, 8, 8])))
    names = str(dict(enumerate(["red", "green, verdant", "blue", "a", "b", "c"])))
    graph.save(tmp_path / "m.onnx", [graph.add("Gemm", means, weight, transB=1)], {"names": names})
    red, green = (255, 60, 0), (0, 255, 60)
    for name, colour in {"Red/1": red, "Red/2": green, "verdant/1": green, "verdant/2": red, "cat/1": red}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), colour).save(tmp_path / "set" / f"{name}.png")
    run = run_abreast("eval", "m.onnx", "--images", "set", "--device", "cpu", "--json", cwd=tmp_path)
    figures = json.loads(run.stdout)
    assert [figures[key] for key in ("images", "labelled", "top1", "top5", "agreement")] == [5, 4, 0.5, 0.75, 1]
    assert [(row["label"], row["top1"], row["top5"]) for row in figures["per_class"]] == [
        ("Red", 0.5, 0.5),
        ("verdant", 0.5, 1),
    ]
    assert "leave out 1 of the 5 images" in run.stderr and "no class 'cat'" in run.stderr
    run = run_abreast("eval", "m.onnx", "--images", "set", "--device", "cpu", "--task", "features", cwd=tmp_path)
    assert "Cosine similarity with FP32 on the CPU  1.0000" in run.stdout, run.stderr


def test_labels_name_the_classes_without_annotations_too(folder):
    (folder / "names.txt").write_text("\n".join(name.upper() for name in NAMES))
    run = evaluate(folder, "--device", "cpu", "--labels", "names.txt", "--json")
    labels = {row["label"] for row in json.loads(run.stdout)["per_class"]}
    assert labels and labels <= {name.upper() for name in NAMES}
