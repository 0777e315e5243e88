"""Real models through HTTP, against the outputs of their own authors' code."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from engines.builds.building import timing_cache_path, toolchain
from engines.builds.store import Store
from engines.core.devices import Device
from service.models.defaults.fetching import RESNET_FILE, YOLO_FILE, fetch_models
from service.telemetry.board import read_board
from service.telemetry.hardware import describe_hardware
from tests.boxes import match_images
from tests.scenes import shapes_table
from tests.servers import eventually, serving

PATIENT = {"deadline_ms": 60_000}


def yolo_agreement(server, data, model, golden="yolov5n", **tolerances):
    reference = json.loads((data / "golden" / f"{golden}.json").read_text())
    assert len(reference) == 80
    images = data / "coco" / "images"
    replies = {name: server.infer(model, (images / name).read_bytes(), **PATIENT).json() for name in reference}
    agreement = match_images(reference, {name: reply["detections"] for name, reply in replies.items()}, **tolerances)
    devices = {reply["device"] for reply in replies.values()}
    print(f"{golden} on {devices}: {agreement}")
    return agreement, devices


def assert_resnet_matches(server, data):
    reference = json.loads((data / "golden" / "resnet18-top5.json").read_text())
    assert len(reference) == 40
    matches = 0
    for name, top5 in reference.items():
        answer = server.infer("resnet18", (data / "imagenet" / "images" / name).read_bytes(), **PATIENT).json()
        matches += answer["classes"][0]["class_id"] == top5[0][0]
    print(f"resnet18 on {answer['device']}: top-1 equals the reference on {matches} of 40")
    assert matches >= 39


@pytest.fixture(scope="module")
def resnet18(shared_data):
    """The file that TEST_RESNET18 names, else the product's own download, which is kept between runs."""
    if named := os.environ.get("TEST_RESNET18"):
        return Path(named)
    folder = user_cache_path("abreast-tests") / "models"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ABREAST_OFFLINE")
        if not (folder / RESNET_FILE).exists() and (problems := fetch_models(folder, [RESNET_FILE])):
            pytest.skip(f"needs ResNet-18: {problems[RESNET_FILE]}")
    return folder / RESNET_FILE


@pytest.fixture
def home(tmp_path, shared_data, resnet18):
    """With the default models in place."""
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / YOLO_FILE).symlink_to(shared_data / "models" / "yolov5n-release-fp16.onnx")
    (tmp_path / "models" / RESNET_FILE).symlink_to(resnet18)
    return tmp_path


def test_yolov5n_on_the_cpu_and_through_cudla(shared_data):
    path = str(shared_data / "models" / "yolov5n.onnx")
    config = shapes_table("cpu", "cpu", path=path) + shapes_table("dla", "dla:1", path=path)
    with serving(config="[server]\ndevice_timeout_s = 60\n" + config, jetson=True) as server:
        on_cpu, devices = yolo_agreement(server, shared_data, "cpu", pixels=1, score=0.01)
        assert (on_cpu.found >= 0.99, on_cpu.extra <= 0.01, devices) == (True, True, {"cpu:0"}), on_cpu
        on_dla, devices = yolo_agreement(server, shared_data, "dla", pixels=2, score=0.03)
        assert (on_dla.found >= 0.97, devices) == (True, {"dla:1"}), on_dla


@pytest.mark.slow
def test_the_default_models_on_the_cpu(shared_data, home):
    with serving(env={"ABREAST_HOME": home}) as server:
        assert_resnet_matches(server, shared_data)
        agreement, _ = yolo_agreement(server, shared_data, "yolov5n", "yolov5n-release-fp16", pixels=2, score=0.03)
        assert agreement.found >= 0.97, agreement


@pytest.mark.gpu
@pytest.mark.timeout(3600)
@pytest.mark.skipif(describe_hardware(Device("gpu"), read_board()).stand_in, reason="needs a real NVIDIA GPU")
def test_the_server_on_a_real_gpu(shared_data, resnet18, tmp_path):
    """TEST_TIMING_CACHE may name TensorRT's timings from an earlier run; without them the builds take minutes."""
    pytest.importorskip("pycuda", reason="needs PyCUDA and TensorRT")
    if cache := os.environ.get("TEST_TIMING_CACHE"):
        (tmp_path / "store").mkdir()
        machine = {**read_board().build_identity(), **toolchain("gpu")}
        shutil.copy(cache, timing_cache_path(Store(tmp_path / "store"), machine))
    config = shapes_table("yolo", "gpu", path=str(shared_data / "models" / "yolov5n.onnx"))
    config += shapes_table("resnet18", "gpu", path=str(resnet18))
    config += 'preprocess = { resize = 235, crop = 224, interpolation = "bicubic" }\n'
    with serving(config=config, env={"ABREAST_HOME": tmp_path}, ready_within=3000) as server:
        with ThreadPoolExecutor(5) as pool:  # all at once, so that jobs queue on the device and the models alternate
            resnet = pool.submit(assert_resnet_matches, server, shared_data)
            runs = [pool.submit(yolo_agreement, server, shared_data, "yolo", pixels=2, score=0.03) for _ in range(4)]
        resnet.result()
        for agreement, devices in (run.result() for run in runs):
            assert (agreement.found >= 0.97, agreement.extra <= 0.03, devices) == (True, True, {"gpu"}), agreement
        os.kill(server.lanes()["gpu"]["pid"], signal.SIGKILL)
        eventually(lambda: (lane := server.lanes()["gpu"])["restarts"] == 1 and lane["state"] == "ready")
        assert_resnet_matches(server, shared_data)
        assert server.stop() == 0
        print(server.log)
        assert "Traceback" not in server.log
