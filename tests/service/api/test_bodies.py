"""Bodies that would keep other requests waiting, and parameters in unusual forms."""

import base64
import json
import socket
from itertools import pairwise

import numpy as np
import pytest

from tests.scenes import PICTURE, assert_error, assert_found_the_scene, assert_shows_the_scene
from tests.servers import descendants

IMAGE = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(PICTURE).decode()]}


def kserve(server, model, text):
    return server.http.post(f"/v2/models/{model}/infer", content=text)


def test_more_values_than_a_model_takes_are_refused_unparsed(server):
    tensor = {"name": "images", "shape": [1, 640, 640], "datatype": "FP32", "data": [0] * 409_600}
    for model in ("shapes", "raw"):
        for order in ({"inputs": [tensor]}, {"inputs": [IMAGE], "parameters": {"classes": [0] * 200_000}}):
            assert_error(kserve(server, model, json.dumps(order)[:-1]), 400, "bad_tensor", "values")  # not bad_json


@pytest.mark.parametrize(
    "classes",
    ["[" * 1020 + "]" * 1020, '{"a":' * 1020 + "1" + "}" * 1020, f'"{"0," * 2000}{" " * 70_000}"'],
    ids=["lists", "objects", "long"],
)
def test_classes_are_one_short_flat_list(server, classes):
    text = f'{{"inputs": [{json.dumps(IMAGE)}], "parameters": {{"classes": {classes}}}}}'
    assert_error(kserve(server, "shapes", text), 400, "bad_request", "classes")


def test_long_json_is_parsed_in_another_process(server):
    text = base64.b64encode(PICTURE + bytes(1 << 20)).decode()
    assert_found_the_scene(server.infer("shapes", json.dumps({"image": text})))
    assert len(descendants(server.process.pid)) == len(server.lanes()) + 1
    assert kserve(server, "shapes", json.dumps({"inputs": [{**IMAGE, "data": [text]}]})).status_code == 200
    assert_error(server.infer("shapes", json.dumps({"image": text + "!"})), 400, "bad_base64")
    assert_error(
        kserve(server, "shapes", json.dumps({"inputs": [{**IMAGE, "shape": [2], "data": [text]}]})), 400, "bad_tensor"
    )


def test_a_body_in_any_pieces_is_whole_and_the_next_request_follows_it(server):
    request = b"POST /v1/models/shapes/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(PICTURE), PICTURE)
    stream = request * 5 + b"GET /v2 HTTP/1.0\r\n\r\n"
    cuts = [0, *sorted(np.random.default_rng(0).integers(0, len(stream), 60)), len(stream)]
    with socket.create_connection(server.address, timeout=60) as connection, connection.makefile("rb") as file:
        for start, end in pairwise(cuts):
            connection.sendall(stream[start:end])
            server.http.get("/v2/health/live")  # so that the piece is read on its own
        replies = file.read().split(b"HTTP/1.1 200")[1:]
    assert len(replies) == 6
    for reply in replies[:5]:
        assert_shows_the_scene(json.loads(reply.partition(b"\r\n\r\n")[2])["detections"])


def test_conf_filters_a_classifier_only_where_it_is_given(server):
    scores = [each["score"] for each in server.infer("kinds", PICTURE).json()["classes"]]
    assert scores[-1] < 0.25
    kept = server.infer("kinds", PICTURE, conf=(scores[0] + scores[1]) / 2).json()["classes"]
    assert [each["score"] for each in kept] == scores[:1]


def test_deepstack_reads_a_decimal_comma(server):
    def reply(confidence):
        return server.http.post("/v1/vision/detection", data={"min_confidence": confidence}, files={"image": PICTURE})

    assert reply("0,45").json()["count"] == reply("0.45").json()["count"] > reply("1,0").json()["count"]
    assert_error(reply("high"), 422, "bad_parameter", "is 'high'")
