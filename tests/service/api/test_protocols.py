"""KServe v2 through Triton's own client, DeepStack as Frigate calls it, and the OpenAPI page through schemathesis."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import schemathesis
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests import graphs
from tests.scenes import PICTURE, SCENE, assert_error, assert_shows_the_scene, encoded

X = np.random.default_rng(0).normal(size=(1, 5, 6, 7)).astype(np.float32)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def image_input():
    return [triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([PICTURE], object))]


def test_metadata_and_readiness(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("shapes")
    assert client.is_model_ready("shapes", "1")
    assert not client.is_model_ready("shapes", "2")
    assert not client.is_model_ready("nothing")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    shapes = client.get_model_metadata("shapes", "1")
    assert shapes["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [1]}]
    assert [each["name"] for each in shapes["outputs"]] == ["boxes", "scores", "class_ids"]
    assert client.get_model_metadata("raw")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [1, 5, 6, 7]}]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_an_encoded_image_gives_boxes(client, compression):
    result = client.infer(
        "shapes",
        image_input(),
        request_id="7",
        priority=1,
        timeout=60_000_000,
        request_compression_algorithm=compression,
    )
    assert_shows_the_scene(np.column_stack([result.as_numpy(name) for name in ("boxes", "scores", "class_ids")]))
    assert (result.get_response()["id"], result.get_response()["parameters"]["device"]) == ("7", "cpu:0")


def test_chosen_outputs_in_json_and_in_binary(client, server):
    outputs = [triton.InferRequestedOutput("scores", binary_data=False), triton.InferRequestedOutput("class_ids")]
    result = client.infer("kinds", image_input(), outputs=outputs, parameters={"top_k": 3})
    native = server.infer("kinds", PICTURE, top_k=3).json()["classes"]
    assert result.as_numpy("class_ids").tolist() == [each["class_id"] for each in native]
    assert result.as_numpy("scores").tolist() == pytest.approx([each["score"] for each in native])


def test_no_detections_are_empty_tensors(client):
    assert client.infer("shapes", image_input(), parameters={"conf": 1}).as_numpy("boxes").shape == (0, 4)


@pytest.mark.parametrize("binary", [True, False])
def test_raw_tensors(client, model_folder, binary):
    result = client.infer("raw", [triton.InferInput("x", X.shape, "FP32").set_data_from_numpy(X, binary_data=binary)])
    expected = graphs.run(model_folder / "raw.onnx", {"x": X})
    assert len(expected) == 2
    for name, values in expected.items():
        np.testing.assert_allclose(result.as_numpy(name), values, atol=1e-5)


def test_the_timeout_is_a_deadline_that_admission_checks(client):
    with pytest.raises(InferenceServerException) as caught:
        client.infer("shapes", image_input(), timeout=10)
    assert caught.value.status() == "429"


def test_an_image_in_plain_json(server):
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(PICTURE).decode()]}
    marked = json.dumps({"inputs": [tensor]}).encode("utf-8-sig")
    outputs = server.http.post("/v2/models/shapes/infer", content=marked).json()["outputs"]
    assert [each["shape"] for each in outputs] == [[5, 4], [5], [5]]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"shape": [1, 5, 7, 6]}, "[1, 5, 6, 7]"),
        ({"shape": [2, 5, 6, 7]}, "420 values"),
        ({"datatype": "FP64"}, "float32"),
        ({"datatype": "INT32"}, "INT32"),
        ({"datatype": "FLOAT"}, "no datatype"),
        ({"name": "y"}, "'x'"),
        ({"data": ["1"] * 210}, "FP32"),
        ({"data": [1e300] * 210}, "FP32"),
        ({"data": [[1], [1, 2]]}, "FP32"),
        ({"data": json.loads("[" * 70 + "1" + "]" * 70)}, "FP32"),
        ({"data": None}, "binary_data_size"),
        ({"data": None, "parameters": {"binary_data_size": 840}}, "0 follow"),
    ],
)
def test_a_wrong_tensor_is_explained(server, change, word):
    tensor = {"name": "x", "shape": X.shape, "datatype": "FP32", "data": X.tolist(), **change}
    assert_error(server.http.post("/v2/models/raw/infer", json={"inputs": [tensor]}), 400, "bad_tensor", word)


def test_a_wrong_kserve_request_is_explained(server):
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": 8}}

    def post(header, binary=b"", length=None):
        text = json.dumps(header).encode()
        headers = {"Inference-Header-Content-Length": str(length or len(text))}
        return server.http.post("/v2/models/shapes/infer", content=text + binary, headers=headers)

    assert_error(post({"inputs": [tensor]}, b"\xff" * 8), 400, "bad_tensor", "length")
    assert_error(post({"inputs": [tensor]}, length=10**6), 400, "bad_request", "Inference-Header-Content-Length")
    assert_error(post({"inputs": [tensor], "outputs": [{"name": "box"}]}), 400, "bad_tensor", "Did you mean boxes?")
    assert_error(post({}), 400, "bad_request", "inputs is missing")


def test_deepstack_as_frigate_calls_it(server):
    reply = server.http.post("/v1/vision/detection", data={"api_key": ""}, files={"image": PICTURE}).json()
    assert reply["success"] is True
    labels = server.http.get("/v1/models").json()["models"][0]["labels"]
    corners = [[each[key] for key in ("x_min", "y_min", "x_max", "y_max")] for each in reply["predictions"]]
    assert all(type(value) is int for box in corners for value in box)
    pairs = zip(corners, reply["predictions"], strict=True)
    assert_shows_the_scene([[*box, each["confidence"], labels.index(each["label"])] for box, each in pairs])


def test_deepstack_gives_the_best_twenty(server):
    crowd = encoded(np.tile(SCENE.image, (3, 2, 1)))
    assert len(server.infer("shapes", crowd, conf=0.1).json()["detections"]) > 20
    reply = server.http.post("/v1/vision/custom/shapes", data={"min_confidence": "0.1"}, files={"image": crowd})
    confidences = [each["confidence"] for each in reply.json()["predictions"]]
    assert confidences == sorted(confidences, reverse=True)
    assert len(confidences) == 20


@pytest.mark.parametrize(
    ("path", "data", "image", "status"),
    [
        ("detection", {}, b"junk", 415),
        ("detection", {"min_confidence": "40"}, PICTURE, 422),
        ("custom/kinds", {}, PICTURE, 400),
        ("custom/nothing", {}, PICTURE, 404),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_deepstack_errors_are_json_too(server, path, data, image, status):
    reply = server.http.post(f"/v1/vision/{path}", data=data, files={"image": image})
    assert (reply.status_code, reply.json()["success"]) == (status, False)


@pytest.mark.slow
def test_the_openapi_page_passes_schemathesis(server, tmp_path):
    # A schema cannot say which bytes are an image or which deadline can be met, so valid data may still be refused.
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.name" = "shapes"\n'
        '[checks.positive_data_acceptance]\nexpected-statuses = ["2xx", 400, 404, 415, 422, 429]\n'
        "[checks.negative_data_rejection]\nexpected-statuses = [400, 404, 415, 422]\n"
    )
    options = ["--checks", "all", "--max-examples", "15", "--seed", "1", "--suppress-health-check", "all"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert "passed" in run.stdout


def test_real_answers_fit_the_openapi_page(server):
    """Generated requests never hold a real image, so they reach no 200 from these routes."""
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(PICTURE).decode()]}
    for path, name, body in [
        ("/v1/models/{name}/infer", "shapes", {"content": PICTURE}),
        ("/v1/models/{name}/infer", "kinds", {"content": PICTURE}),
        ("/v2/models/{name}/infer", "shapes", {"json": {"inputs": [tensor]}}),
        ("/v1/vision/custom/{name}", "shapes", {"content": PICTURE}),
    ]:
        reply = server.http.post(path.format(name=name), **body)
        assert reply.status_code == 200
        assert schema[path]["POST"].is_valid_response(reply)
