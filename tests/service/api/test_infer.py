import base64
import gzip
import json
from urllib.parse import quote

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.scenes import PICTURE, SCENE, assert_error, assert_found_the_scene, encoded

URL = "/v1/models/shapes/infer"
BASE64 = base64.b64encode(PICTURE).decode()
FORM = b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + PICTURE + b"\r\n--x--\r\n"


def test_the_answer_has_the_documented_shape(server):
    reply = server.infer("shapes", PICTURE)
    assert_found_the_scene(reply)
    answer = reply.json()
    assert (answer["model"], answer["device"], answer["image"]) == ("shapes", "cpu:0", {"width": 480, "height": 320})
    scores = [each["score"] for each in answer["detections"]]
    assert scores == sorted(scores, reverse=True)
    assert {each["class_id"]: each["label"] for each in answer["detections"]}[1] == "blue disc"
    timing = answer["timing_ms"]
    assert list(timing) == ["queue", "preprocess", "infer", "postprocess", "total"]
    assert timing["total"] == pytest.approx(sum(timing.values()) - timing["total"], abs=0.5)


@pytest.mark.parametrize(
    "request_",
    [
        {"content": PICTURE, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": PICTURE, "headers": {"content-type": "application/json"}},
        {"content": PICTURE, "headers": {"content-type": "multipart/form-data; boundary=x"}},
        {"content": [PICTURE[:1000], PICTURE[1000:]]},  # chunked
        {"content": gzip.compress(PICTURE), "headers": {"content-encoding": "gzip"}},
        {"files": {"image": ("a.txt", PICTURE, "text/plain")}, "data": {"camera": "door"}},
        {"content": FORM},
        {"content": b"This is a message in MIME format.\r\n\r\n" + FORM},
        {"content": b'--x\nContent-Disposition: form-data; name="image"\n\n' + PICTURE + b"\n--x--\n"},
        {"json": {"image": BASE64}},
        {"json": {"image": "data:image/jpeg;base64," + BASE64}},
        {"json": {"image": base64.encodebytes(PICTURE).decode()}},
        {"content": json.dumps({"image": base64.urlsafe_b64encode(PICTURE).decode().rstrip("=")}).encode("utf-8-sig")},
    ],
)
def test_every_way_of_sending_gives_the_same_boxes(server, request_):
    assert (
        server.http.post(URL, **request_).json()["detections"] == server.infer("shapes", PICTURE).json()["detections"]
    )


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_each_file_format(server, file_format):
    assert_found_the_scene(server.infer("shapes", encoded(SCENE.image, file_format)))


def test_the_first_detector_needs_no_name(server):
    reply = server.http.post("/v1/detect", content=PICTURE)
    assert_found_the_scene(reply)
    assert reply.json()["model"] == "shapes"


def test_boxes_and_size_are_those_of_the_upright_image(server):
    exif = Image.Exif()
    exif[274] = 6
    reply = server.infer("shapes", encoded(np.rot90(SCENE.image).copy(), "JPEG", exif=exif, quality=95))
    assert_found_the_scene(reply)
    assert reply.json()["image"] == {"width": 480, "height": 320}


def test_every_file_of_pngsuite_is_answered(server, shared_data):
    files = sorted((shared_data / "pngsuite").glob("*.png"))
    assert len(files) == 161
    assert [path.name for path in files if server.infer("kinds", path.read_bytes()).status_code != 200] == []


def _nv12(image):
    planes = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420).ravel()
    luma = image.shape[0] * image.shape[1]
    return np.concatenate([planes[:luma], planes[luma:].reshape(2, -1).T.ravel()])


@pytest.mark.parametrize(
    ("pixel_format", "pixels"), [("rgb", SCENE.image), ("BGR", SCENE.image[..., ::-1]), ("nv12", _nv12(SCENE.image))]
)
def test_raw_frames(server, pixel_format, pixels):
    query = {"format": pixel_format, "width": 480, "height": 320}
    assert_found_the_scene(server.infer("shapes", pixels.tobytes(), **query))
    assert_found_the_scene(server.http.post(URL, params=query, files={"image": pixels.tobytes()}))
    assert_error(server.infer("shapes", pixels.tobytes()[1:], **query), 400, "bad_frame", "480x320")


def test_a_raw_frame_whose_pixels_spell_json_is_still_a_frame(server):
    assert server.infer("shapes", b'{"image":"a"}...'[:12], format="rgb", width=2, height=2).status_code == 200


def test_the_query_selects_among_the_boxes(server):
    def found(**query):
        return [each["class_id"] for each in server.infer("shapes", PICTURE, **query).json()["detections"]]

    everything = found()
    assert found(max_det=2) == everything[:2]
    assert found(conf=1) == []
    assert len(found(iou=1)) > len(everything)
    assert sorted(found(classes="0,4")) == sorted(found(classes=["red disc", "cross"])) == [0, 4]


def test_names_and_labels_stay_text(server):
    answer = server.infer(quote("<i>å</i> b", safe=""), PICTURE, classes=["tri, angle", "<b>blå</b>", "2"]).json()
    assert answer["model"] == "<i>å</i> b"
    assert {each["label"] for each in answer["detections"]} == {"tri, angle", "<b>blå</b>", "正方形"}


def test_a_classifier_gives_its_best_classes(server):
    assert len(server.infer("kinds", PICTURE).json()["classes"]) == 5
    classes = server.infer("kinds", PICTURE, top_k=99).json()["classes"]
    assert sum(each["score"] for each in classes) == pytest.approx(1, abs=1e-4)
    assert [each["label"] for each in classes] == [f"kind {each['class_id']}" for each in classes]


@pytest.mark.parametrize(
    ("body", "status", "code", "word"),
    [
        (b"", 400, "empty_image", "empty"),
        (PICTURE[:100], 400, "damaged_image", "truncated"),
        (PICTURE[: len(PICTURE) // 2], 400, "damaged_image", "JPEG"),
        (encoded(SCENE.image)[:5000], 400, "damaged_image", "PNG"),
        (b"\0\0\0\x18ftypheic" + bytes(50), 415, "unsupported_image", "HEIC"),
        (b"\0\0\0\x18ftypmp42" + bytes(50), 415, "unsupported_image", "video"),
        (b"<!doctype html><title>Log in</title>", 415, "unsupported_image", "HTML"),
        (b"/etc/hostname", 415, "unsupported_image", "text"),
        (b'{"image": "http://127.0.0.1:9/a.jpg"}', 400, "bad_base64", "never fetches"),
        (b'{"image": "not base64!"}', 400, "bad_base64", "base64"),
        (b'{"image": 3}', 400, "bad_base64", "string"),
        (b'{"picture": "AAAA"}', 400, "no_image", "'picture'"),
        (b'{"image": "AAAA", "conf": 0.5}', 422, "bad_parameter", "query"),
        (b'{"image": ', 400, "bad_json", "JSON"),
        (b'{"image": [' + b"[]," * 5000 + b"0]}", 400, "bad_request", "too many"),
        (FORM[:-100], 400, "bad_form", "truncated"),
        (FORM.replace(b'"image"', b'"file"'), 400, "no_image", "'file'"),
        (FORM[:-4] + FORM[3:], 400, "bad_form", "several"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_explained(server, body, status, code, word):
    assert_error(server.infer("shapes", body), status, code, word)


@pytest.mark.parametrize(
    ("query", "word"),
    [
        ({"conf": "2"}, "conf"),
        ({"conf": "nan"}, "conf"),
        ({"max_det": "0"}, "max_det"),
        ({"deadline_ms": "-5"}, "deadline_ms"),
        ({"priority": "0"}, "priority"),
        ({"classes": "5"}, "under 5"),
        ({"classes": "unicorn"}, "unicorn"),
        ({"confidence": "0.5"}, "Did you mean conf?"),
        ({"format": "rgb"}, "width"),
    ],
)
def test_a_bad_parameter_is_explained(server, query, word):
    assert_error(server.infer("shapes", PICTURE, **query), 422, "bad_parameter", word)


def test_wrong_models_and_routes_are_explained(server):
    assert_error(server.infer("shape", PICTURE), 404, "unknown_model", "Did you mean shapes?")
    assert_error(server.infer("raw", PICTURE), 400, "bad_tensor", "/v2/models/raw/infer")
    assert_error(server.http.get("/nothing"), 404, "no_such_route", "/docs")
    assert_error(server.http.get(URL), 405, "wrong_method", "GET")


def test_a_deadline_that_cannot_be_met_is_refused_before_the_image_is_decoded(server):
    before = server.counts("shapes")
    reply = server.infer("shapes", PICTURE[: len(PICTURE) // 2], deadline_ms=0.01)  # decoding it would give a 400
    assert_error(reply, 429, "deadline")
    assert int(reply.headers["retry-after"]) >= 1
    after = server.counts("shapes")
    assert after["refusals"]["deadline"] == before["refusals"].get("deadline", 0) + 1
    assert (after["offered"], after["admitted"]) == (before["offered"] + 1, before["admitted"])


def test_the_server_describes_itself(server):
    models = {each["name"]: each for each in server.http.get("/v1/models").json()["models"]}
    assert [each["task"] for each in models.values()] == ["detect", "detect", "classify", "raw"]
    assert (models["shapes"]["devices"], models["shapes"]["precisions"]) == (["cpu:0"], {"cpu:0": "fp32"})
    lane = server.lanes()["cpu:0"]
    assert (lane["state"], lane["models"], lane["stand_in"]) == ("ready", list(models), False)
    assert lane["pid"] != server.process.pid
    contention = server.http.get("/v1/contention").json()
    assert all(each["solo_ms"] > 0 and each["demand_gbps"] > 0 for each in contention["replicas"])
    for path in ("/v2/health/live", "/v2/health/ready", "/docs"):
        assert server.http.get(path).status_code == 200


def test_a_compressed_body_of_many_steps_arrives_whole_or_is_refused(server):
    def post(body):
        return server.http.post(URL, content=body, headers={"content-encoding": "gzip"})

    bitmap = encoded(SCENE.image, "BMP")
    for level in (0, 6):
        packed = gzip.compress(bitmap, level)
        assert post(packed).json()["detections"] == server.infer("shapes", bitmap).json()["detections"]
        assert_error(post(packed[:-100]), 400, "bad_request", "Content-Encoding")
