import json

import pytest
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cli.main import app
from tests import graphs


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
