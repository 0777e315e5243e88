"""Masks, key points and features through each protocol; a model's own tensors; and other servers' clients."""

import ast
import hashlib
import json

import numpy as np
import pytest
import schemathesis
import tritonclient.http as triton

from engines.images.inputs import model_input
from engines.tasks.run_lengths import decode_mask
from tests import graphs
from tests.engines.graph.plans import plan_for
from tests.heads import ANCHORS, HEIGHT, WIDTH, Detector, Form
from tests.scenes import assert_error, encoded, shapes_table
from tests.servers import serving

STRIDES = (4, 8)
MODELS = {
    "masks": ("dla:0", Form("distributions", extras="masks", strides=STRIDES, transposed=True)),
    "points": ("gpu", Form("distributions", extras="keypoints", takes="nhwc_uint8")),
    "boxes": ("gpu", Form("yolov5", one_layer=True, strides=STRIDES)),
    "open": ("cpu:0", Form("yolov5", "joined", one_layer=True)),
}
EVIL = "'); import os; ('\\ å"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def models(folder):
    return {name: Detector(form, folder / f"{name}.onnx") for name, (_, form) in MODELS.items()}


@pytest.fixture(scope="module")
def server(folder, models):
    (folder / "labels.json").write_text(json.dumps([EVIL, "b", "c"]))
    config = shapes_table("vector", "gpu", path=str(graphs.backbone(folder / "vector.onnx")), precision="fp32")
    for name, (device, _) in MODELS.items():
        more = {"labels": str(folder / "labels.json")} if name == "points" else {}
        config += shapes_table(name, device, path=str(models[name].path), **more)
    with serving(config=config, jetson=True) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def picture(detector):
    return encoded(np.frombuffer(detector.frame.data, np.uint8).reshape(2 * HEIGHT, 2 * WIDTH, 3))


def image_input(data):
    return [triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([data], object))]


def tensor_input(name, array, binary=True):
    kind = "UINT8" if array.dtype == np.uint8 else "FP32"
    return [triton.InferInput(name, array.shape, kind).set_data_from_numpy(array, binary)]


def documented_answer(server, name, data):
    reply = server.infer(name, data)
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    assert schema["/v1/models/{name}/infer"]["POST"].is_valid_response(reply)
    return reply.json()


def test_masks(server, client, models):
    detector, data = models["masks"], picture(models["masks"])
    (found,) = documented_answer(server, "masks", data)["detections"]
    assert found["mask"]["size"] == [2 * HEIGHT, 2 * WIDTH]
    assert np.array_equal(decode_mask(found["mask"]["counts"], 2 * WIDTH, 2 * HEIGHT), detector.mask)
    assert client.infer("masks", image_input(data)).as_numpy("masks").tolist() == [found["mask"]["counts"].encode()]
    in_json = client.infer("masks", image_input(data), outputs=[triton.InferRequestedOutput("masks", False)])
    assert in_json.as_numpy("masks").tolist() == [found["mask"]["counts"]]
    assert client.infer("masks", image_input(data), parameters={"conf": 1}).as_numpy("boxes").shape == (0, 4)


def test_key_points(server, client, models):
    detector, data = models["points"], picture(models["points"])
    (found,) = documented_answer(server, "points", data)["detections"]
    np.testing.assert_allclose(found["keypoints"], detector.keypoints, atol=0.1)
    np.testing.assert_allclose(
        client.infer("points", image_input(data)).as_numpy("keypoints"), [detector.keypoints], atol=0.1
    )
    assert client.get_model_metadata("points")["image_outputs"][-1]["shape"] == [-1, 3, 3]
    assert server.infer("points", data, conf=1).json()["detections"] == []


def test_a_backbone_gives_its_vector_and_no_class(server, client, models, folder):
    data, path = picture(models["masks"]), folder / "vector.onnx"
    ((name, expected),) = graphs.run(path, {"input": model_input(data, plan_for(path, "cpu")[0].image)}).items()
    found = documented_answer(server, "vector", data)["outputs"][name]
    assert found == {"shape": [1, 8], "data": pytest.approx(expected[0], abs=1e-4)}
    np.testing.assert_allclose(client.infer("vector", image_input(data)).as_numpy(name), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "binary"), [*((name, True) for name in MODELS), ("vector", True), ("masks", False)])
def test_every_model_takes_its_own_tensors(client, folder, name, binary):
    config, random = client.get_model_config(name), np.random.default_rng(0)
    (wanted,) = config["input"]
    pixels = random.integers(0, 256, wanted["dims"], np.uint8)
    array = {"points": pixels, "vector": np.float32(pixels / 7 - 20)}.get(name, np.float32(pixels / 255))
    result = client.infer(name, tensor_input(wanted["name"], array, binary))
    expected = graphs.run(folder / f"{name}.onnx", {wanted["name"]: array})
    assert [(each["name"], tuple(each["dims"])) for each in config["output"]] == [
        (k, v.shape) for k, v in expected.items()
    ]
    for output, values in expected.items():
        np.testing.assert_allclose(result.as_numpy(output), values, rtol=0.01, atol=0.02)  # FP16
    if name != "boxes":  # as they did when they were served as raw
        assert client.get_model_metadata(name)["inputs"][0]["shape"] == wanted["dims"]


def bare(server, name, body):
    return server.http.post(f"/v2/models/{name}/infer", content=body, headers={"Inference-Header-Content-Length": "0"})


def test_a_body_without_json_is_the_one_input(server, client, models):
    def outputs(name, body):
        reply = bare(server, name, body)
        return client.parse_response_body(
            reply.content, header_length=int(reply.headers["Inference-Header-Content-Length"])
        )

    assert outputs("boxes", picture(models["boxes"])).as_numpy("boxes")[0] == pytest.approx(
        models["boxes"].row[:4], abs=0.1
    )
    zeros = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
    ((name, expected),) = graphs.run(models["open"].path, {"images": zeros}).items()
    np.testing.assert_allclose(outputs("open", zeros.tobytes()).as_numpy(name), expected, atol=1e-5)
    assert_error(bare(server, "open", bytes(7)), 400, "bad_tensor", "7 bytes came")
    assert_error(bare(server, "boxes", (zeros + 2).tobytes()), 400, "bad_tensor", "8-bit pixels")


def test_nulls_and_unknown_parameters_pass_unless_they_would_change_the_reply(server):
    def post(parameters):
        tensor = {"name": "input", "shape": [1, 3, 32, 32], "datatype": "FP32", "data": [0] * 3072, "parameters": None}
        outputs = [{"name": "vector_out", "parameters": parameters}]
        order = {"id": None, "parameters": None, "inputs": [tensor], "outputs": outputs}
        return server.http.post("/v2/models/vector/infer", json=order)

    for parameters in (None, {"content_type": "np", "classification": 0}):
        assert len(post(parameters).json()["outputs"][0]["data"]) == 8
    assert_error(post({"classification": 3}), 400, "bad_request", "classification")


def test_tritons_configuration_holds_only_literals(client):
    config = client.get_model_config("points", "1")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (0, "TYPE_UINT8")
    metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
    assert metadata.items() >= {"task": "pose", "kpt_shape": [3, 3], "imgsz": [HEIGHT, WIDTH], "end2end": False}.items()
    assert metadata["names"] == {0: EVIL, 1: "b", 2: "c"}


@pytest.mark.parametrize("name", ["boxes", "masks"])
def test_perf_analyzer_gets_a_configuration_that_agrees_with_the_metadata(server, client, name):
    config = server.http.get(f"/v2/models/{name}/config", headers={"user-agent": "libcurl-agent/1.0"}).json()
    for side in ("input", "output"):
        listed = client.get_model_metadata(name)[f"{side}s"]
        assert [(each["name"], each["dims"]) for each in config[side]] == [
            (each["name"], each["shape"]) for each in listed
        ]


def test_codeproject_ais_clients(server, models):
    listed = server.http.post("/v1/vision/custom/list").json()
    assert listed == {"success": True, "models": ["masks", "points", "boxes"]}
    assert server.http.get("/v1/status/updateavailable").json()["updateAvailable"] is False
    reply = server.http.post("/v1/vision/custom/masks", files={"image": picture(models["masks"])})
    assert int(reply.headers["content-length"]) == len(reply.content)
    assert reply.json()["count"] == 1 and 0 <= reply.json()["inferenceMs"] <= reply.json()["processMs"]


def test_the_reading_and_an_open_question_are_told(server, models):
    views = {view["name"]: view for view in server.http.get("/v1/models").json()["models"]}
    points = views["points"]
    assert points["sha256"] == hashlib.sha256(models["points"].path.read_bytes()).hexdigest()
    assert (points["preprocess"]["scale"], points["question"]) == (1, None)
    assert any("3 key points" in sentence for sentence in points["reading"])
    assert all(sentence in server.log for sentence in points["reading"] + points["assumed"])
    assert f"{len(ANCHORS)} lists" in views["open"]["question"]
    assert_error(server.infer("open", picture(models["open"])), 400, "bad_tensor", "Set anchors")
