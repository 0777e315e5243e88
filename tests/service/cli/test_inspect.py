import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cli.main import app
from service.models.defaults.embedded import SHAPES_MODEL
from tests import graphs
from tests.heads import Detector, Form
from tests.scenes import distinct_pictures
from tests.segmented import segmented_classifier


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_a_detector_that_fits(tmp_path):
    path = graphs.detector(tmp_path / "[bold]m.onnx")
    facts = inspect(path, "--json")
    assert (facts["fits_dla"], facts["dla_share"], facts["moved"]) == (True, 1, [])
    assert facts["crossing_bytes"] == (64 + 16 + 4) * 32 * 2
    text = inspect(path, "--nodes")
    for part in ("[bold]m.onnx: a detector of 3 named classes", "100% of", "5,376", "116,90  156,198", "stem"):
        assert part in text
    assert "several times slower than INT8" in text and 'precision = "int8"' in text


def test_moved_nodes_are_listed_with_their_reasons(tmp_path):
    path = graphs.detector(tmp_path / "m.onnx", obstacle="Erf")
    facts = inspect(path, "--json")
    assert 0.9 < facts["dla_share"] < 1
    assert {"name": "obstacle", "op": "Erf", "reason": "the DLA has no Erf layer"} in facts["moved"]
    assert "it comes after obstacle" in inspect(path)


def test_a_model_that_does_not_fit_is_explained(tmp_path):
    graph = graphs.Graph()
    path = graph.save(tmp_path / "m.onnx", [graph.conv(graph.add("Erf", graph.input("x", [1, 4, 8, 8])), 4, 4)])
    assert inspect(path, "--json", "--precision", "int8")["fits_dla"] is False
    assert "does not fit the DLA: 0% of its multiply-adds" in inspect(path)


def test_settings_come_from_options_or_a_configuration(tmp_path):
    path = graphs.detector(tmp_path / "m.onnx", ending="convolutions", anchors=((1, 2, 3, 4), (5, 6, 7, 8)))
    (tmp_path / "a.toml").write_text('[models.m]\npath = "m.onnx"\ndevices = ["dla"]\nanchors = [[1,2,3,4], [5,6,7,8]]')
    by_options = inspect(path, "--json", "--anchors", "1,2, 3,4", "--anchors", "[5 6 7 8]")
    assert by_options["head"]["levels"][1]["anchors"] == [[5, 6], [7, 8]]
    assert inspect(path, "--json", "--config", tmp_path / "a.toml") == by_options

    dynamic = graphs.classifier(tmp_path / "dynamic.onnx", size=None)
    assert inspect(dynamic, "--json", "--input-size", "32X48")["inputs"][0]["shape"] == [1, 3, 32, 48]
    for arguments, message in (
        (["--config", tmp_path / "a.toml"], "No model in"),
        (["--precision", "fp8"], "precision is 'fp8'"),
        (["--input-size", "big"], "input_size"),
        (["--calibration", tmp_path], "Add --precision int8"),
    ):
        with pytest.raises(AbreastError, match=message):
            inspect(dynamic, *arguments)


def test_the_reading_is_stated_with_what_is_assumed_or_open(tmp_path):
    text = inspect(Detector(Form("yolox", "undecoded"), tmp_path / "m.onnx").path, "--preprocess", "{fit='Stretch'}")
    assert "YOLOX's offsets" in text and "stretched to 64x96, in BGR from 0 to 255" in text
    assert "does not tell the channels, scale, mean and std" in text
    path = Detector(Form("yolox", "undecoded", one_layer=True), tmp_path / "m.onnx").path
    assert 'Set output = "yolox"' in inspect(path, "--json")["question"]
    assert inspect(path, "--json", "--output", "YOLOX")["class_count"] == 3
    with pytest.raises(AbreastError, match="Give keys and values"):
        inspect(path, "--preprocess", "bgr")


def test_pictures_are_drawn_and_a_better_setting_is_named(tmp_path):
    frames, out = tmp_path / "frames", tmp_path / "frames" / "drawn"
    frames.mkdir()
    for number, picture in enumerate([*distinct_pictures(5), b"no picture"]):
        (frames / f"{number}.jpg").write_bytes(picture)
    arguments = SHAPES_MODEL, "--images", frames, "--out", out
    text = inspect(*arguments, "--preprocess", "scale=1")
    line = text.split("Put it in the model's table:")[1].strip()
    trial = inspect(*arguments, "--json", "--preprocess", line)["trial"]
    assert 'scale = "1/255"' in line and "bgr" not in line and trial["better"] is None
    assert len(trial["pictures"]) == len(list(out.iterdir())) == 5
    first = trial["pictures"][0]
    drawn, original = (np.asarray(Image.open(first[key]), float) for key in ("drawing", "file"))
    assert 0.005 < (np.abs(drawn - original) > 60).mean() < 0.3


@pytest.mark.parametrize(("extras", "found"), [("masks", "0.82"), ("keypoints", "0.82"), ("angle", "1x120x8 from")])
def test_every_task_is_drawn(tmp_path, extras, found):
    detector = Detector(Form("distributions", extras=extras), tmp_path / "m.onnx")
    Image.frombytes("RGB", (192, 128), detector.frame.data).save(tmp_path / "a.png")
    task = ("--task", "features") if extras == "angle" else ()
    (picture,) = inspect(detector.path, "--json", "--images", tmp_path, "--out", tmp_path / "o", *task)["trial"][
        "pictures"
    ]
    assert found in picture["found"] and Image.open(picture["drawing"]).size == (192, 128)


def test_a_model_without_classes_is_not_said_to_have_any(tmp_path):
    graphs.backbone(tmp_path / "b.onnx")
    (line,) = (line for line in inspect(tmp_path / "b.onnx").splitlines() if "a feature extractor" in line)
    assert line.endswith(": a feature extractor, for 32x32 images")


def test_segments_and_the_pipelines_of_a_configuration_are_shown(tmp_path):
    path = segmented_classifier(tmp_path / "m.onnx", tail=True)
    (tmp_path / "a.toml").write_text(
        f'[models.finder]\npath = "{SHAPES_MODEL}"\n[models.m]\npath = "m.onnx"\nunsupported_on = "gpu"\n'
        '[pipelines.both]\ndetector = "finder"\ncrops = [{ model = "m", classes = ["circle", 2], max_count = 3 }]'
    )
    facts = inspect(path, "--json")
    assert [segment["device"] for segment in facts["segments"]] == ["dla", "cpu", "dla", "cpu"]
    assert facts["dla_share"] == sum(segment["macs"] for segment in facts["segments"][::2]) / facts["total_macs"]
    assert "after0" in {node["name"] for node in facts["dla_nodes"]} & set(facts["segments"][2]["nodes"])
    assert inspect(path, "--json", "--max-dla-segments", 1)["segments"] == []
    text = " ".join(inspect(path, "--config", tmp_path / "a.toml").split())
    for part in ("2 GPU 12 nodes", "reads 32,768 bytes where", "to the GPU: 12 nodes", "to the CPU: 1 node "):
        assert part in text
    assert "both finder, then m on up to 3 crops of circle, 2" in text
