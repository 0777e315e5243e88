"""Where models land, seen through `abreast build` and `abreast serve`."""

import json
import resource
import socket
from pathlib import Path

import onnx
import pytest

from engines.core.plan import Plan
from service.models.defaults.embedded import SHAPES_MODEL
from tests import graphs
from tests.scenes import shapes_table
from tests.servers import run_abreast


@pytest.fixture
def build(tmp_path):
    def build(config, **options):
        (tmp_path / "abreast.toml").write_text(config)
        return run_abreast("build", tmp_path / "abreast.toml", "--json", **options)

    return build


def builds_of(run):
    assert run.returncode == 0, run.stderr
    return {(each["model"], each["device"]): each for each in json.loads(run.stdout)["builds"]}


def assert_one_sentence(run, *words):
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    for word in words:
        assert word in run.stderr.splitlines()[-1]


def test_replicas_share_a_build_and_plain_cpu_gets_a_lane_of_its_own(build):
    config = shapes_table("a", "dla", "gpu") + shapes_table("b", "dla:1") + shapes_table("c", "cpu")
    builds = builds_of(build(config + shapes_table("d", "cpu:0") + shapes_table("e", "cpu"), jetson=True))
    assert list(builds) == [
        *[("a", "dla:0"), ("a", "dla:1"), ("a", "gpu"), ("b", "dla:1")],
        *[("c", "cpu:1"), ("d", "cpu:0"), ("e", "cpu:2")],
    ]
    assert len({each["folder"] for each in builds.values()}) == 3


def test_a_fallback_is_used_only_where_no_device_exists_and_never_in_silence(build):
    config = shapes_table("a", "dla", fallback="cpu") + shapes_table("b", "dla", "gpu", fallback="cpu")
    run = build(config, jetson=True, env={"STANDIN_DLA_CORES": 0})
    assert list(builds_of(run)) == [("a", "cpu:0"), ("b", "gpu")]
    assert "a runs on cpu:0. Not on dla" in run.stderr
    assert "b runs on gpu. Not on dla" in run.stderr


def test_a_missing_device_without_a_fallback_is_an_error(build):
    run = build(shapes_table("a", "dla:1"), jetson=True, env={"STANDIN_DLA_CORES": 1})
    assert_one_sentence(run, "models.a", "1 DLA core", 'fallback = "cpu"')


@pytest.mark.slow
def test_a_layer_that_the_builder_rejects_is_cut_off_and_the_build_tried_again(build, tmp_path):
    graphs.detector(tmp_path / "detector.onnx")
    table = shapes_table("a", "dla:0", path="detector.onnx")
    whole = Plan.load(Path(builds_of(build(table, jetson=True))["a", "dla:0"]["folder"]))
    last = next(
        node for node in onnx.load(tmp_path / "detector.onnx").graph.node if node.output[0] == whole.outputs[-1].name
    )
    run = build(table, jetson=True, env={"STANDIN_DLA_REJECT": last.name, "ABREAST_HOME": tmp_path / "home"})
    cut = Plan.load(Path(builds_of(run)["a", "dla:0"]["folder"]))
    assert "Cutting before that" in run.stderr
    assert last.name in [node.name for node in cut.moved]
    assert cut.tail_inputs
    assert cut.device_macs < whole.device_macs


@pytest.mark.parametrize("fault", ["error", "split", "crash"])
@pytest.mark.slow
def test_a_failed_dla_build_moves_on_loudly_and_stops_only_where_nothing_is_left(build, tmp_path, fault):
    failing = {"jetson": True, "env": {"STANDIN_DLA_BUILD_FAULT": fault, "ABREAST_HOME": tmp_path / "home"}}
    graphs.classifier(tmp_path / "m.onnx")
    run = build(
        shapes_table("a", "dla", "gpu", path="m.onnx") + shapes_table("b", "dla", path="m.onnx", fallback="cpu"),
        **failing,
    )
    assert list(builds_of(run)) == [("a", "gpu"), ("b", "cpu:0")]
    assert "a runs on gpu. Not on dla" in run.stderr and "b runs on cpu:0. Not on dla" in run.stderr
    assert_one_sentence(build(shapes_table("c", "dla", path="m.onnx"), **failing), "models.c", 'fallback = "cpu"')


def test_fp16_on_the_dla_is_said_to_be_slow_at_every_start(build):
    for _ in ("built", "stored"):
        run = build(shapes_table("a", "dla") + shapes_table("b", "gpu"), jetson=True)
        assert run.stderr.count("FP16 is several times slower than INT8") == 1


def test_a_model_that_does_not_fit_the_dla_runs_on_its_other_devices(build, tmp_path):
    graph = graphs.Graph(0)
    graph.save(tmp_path / "erf.onnx", [graph.conv(graph.add("Erf", graph.input("x", [1, 5, 6, 7])), 5, 9, 3)])
    run = build(shapes_table("a", "dla", "gpu", path="erf.onnx"), jetson=True)
    assert list(builds_of(run)) == [("a", "gpu")]
    assert "Erf" in run.stderr


def test_labels_must_be_as_many_as_the_classes(build, tmp_path):
    (tmp_path / "labels.txt").write_text("one\ntwo\n")
    assert_one_sentence(build(shapes_table("a", "cpu", labels="labels.txt")), "labels.txt", "2 names", "5 classes")


def test_a_port_in_use_gives_a_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = run_abreast("serve", "--model", f"a={SHAPES_MODEL}@cpu", "--port", taken.getsockname()[1])
    assert_one_sentence(run, "already in use", "--port")


def test_a_home_that_cannot_be_written_gives_a_sentence(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    run = run_abreast("serve", "--port", 0, env={"ABREAST_HOME": tmp_path / "file" / "home"})
    assert_one_sentence(run, "Cannot write to", "ABREAST_HOME")


def test_a_disk_that_fills_during_a_build_gives_a_sentence(build, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    run = build(shapes_table("a", "cpu"), env={"ABREAST_HOME": tmp_path / "home"}, preexec_fn=limit_file_size)
    assert_one_sentence(run, "Cannot write to", "Make room")
    assert not list((tmp_path / "home").rglob("*.onnx"))
