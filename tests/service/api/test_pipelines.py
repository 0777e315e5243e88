"""Pipelines through a real server on the stand-ins: the detector on the DLA, and its crops on every kind of device."""

import base64
import io
import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests import graphs
from tests.scenes import PICTURE, assert_error, assert_shows_the_scene, encoded, shapes_table
from tests.servers import eventually, run_abreast, serving

PIXELS = np.asarray(Image.open(io.BytesIO(PICTURE)).convert("RGB"))
CROP_MODELS = ("kinds", "on dla", "inner", "vector")
PIPELINES = """
[pipelines.all]
detector = "shapes"
crops = [{ model = "kinds" }, { model = "on dla" }, { model = "inner" }, { model = "vector" }]
[pipelines.few]
detector = "shapes"
crops = { model = "kinds", max_count = 2 }
[pipelines.chosen]
detector = "shapes"
deadline_ms = 50000
priority = 7
crops = [{ model = "kinds", classes = ["cross", 1] }, { model = "inner", min_size = 5000 }]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    kinds, vector = str(graphs.classifier(folder / "kinds.onnx")), str(graphs.backbone(folder / "vector.onnx"))
    config = (
        shapes_table("shapes", "dla:0")
        + shapes_table("kinds", "gpu", path=kinds, max_batch=3)
        + shapes_table("on dla", "dla:0", path=kinds)
        + shapes_table("inner", "cpu:0")
        + shapes_table("vector", "cpu:0", path=vector, task="features")
    )
    with serving(config=config + PIPELINES, jetson=True) as server:
        yield server
        assert "Traceback" not in server.log


def answer(server, name, body=PICTURE, **query):
    reply = server.infer(name, body, **query)
    assert reply.status_code == 200, reply.text
    return reply.json()


def cut_out(pixels, box):
    return pixels[math.floor(box[1]) : math.ceil(box[3]), math.floor(box[0]) : math.ceil(box[2])]


def alone(server, model, pixels, **query):
    found = answer(server, model, encoded(pixels), **query)
    return {key: value for key, value in found.items() if key not in ("model", "device", "image", "timing_ms")}


def is_alike(one, other):
    """A batch may sum in another order."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_alike(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_alike, one, other))
    return one == pytest.approx(other, abs=1e-5)


def assert_crops_are_as_alone(server, found, pixels, models, **query):
    assert len(found["detections"]) > 3
    for detection in found["detections"]:
        for model in models:
            assert is_alike(detection["crops"][model], alone(server, model, cut_out(pixels, detection["box"]), **query))


def metric(server, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(server.http.get("/metrics").text) for each in family.samples
    )
    return next(
        each.value for each in samples if each.name == f"abreast_{name}" and labels.items() <= each.labels.items()
    )


def test_each_crop_has_the_answer_that_it_gets_when_sent_alone(server):
    found = answer(server, "all", top_k=3)
    assert (found["model"], found["device"]) == ("all", "dla:0")
    assert found["crops_left_out"] == found["crops_over_max_count"] == dict.fromkeys(CROP_MODELS, 0)
    assert_crops_are_as_alone(server, found, PIXELS, CROP_MODELS, top_k=3)
    without_crops = [{key: value for key, value in each.items() if key != "crops"} for each in found["detections"]]
    assert without_crops == answer(server, "shapes")["detections"]


def forms():
    large = cv2.resize(PIXELS, None, fx=3, fy=3)
    yield "larger than the detector's input", encoded(large), {}, large
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(np.rot90(PIXELS), "JPEG", exif=exif, quality=95)
    yield "turned", turned, {}, np.rot90(np.asarray(Image.open(io.BytesIO(turned))), -1)
    progressive = encoded(PIXELS, "JPEG", progressive=True, quality=95)
    yield "progressive", progressive, {}, np.asarray(Image.open(io.BytesIO(progressive)))
    height, width = PIXELS.shape[:2]
    size = {"width": width, "height": height}
    yield "bgr", PIXELS[..., ::-1].tobytes(), {"format": "bgr", **size}, PIXELS
    planes = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YUV_I420)
    nv12 = np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(-1, width)])
    yield "nv12", nv12.tobytes(), {"format": "nv12", **size}, cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)


@pytest.mark.parametrize("form", list(forms()), ids=lambda form: form[0])
def test_crops_come_from_the_full_upright_pixels(server, form):
    _, body, query, pixels = form
    assert_crops_are_as_alone(server, answer(server, "all", body, **query), pixels, ["vector"])


def test_the_best_are_taken_and_the_rest_are_counted(server):
    found = answer(server, "few")
    count = len(found["detections"])
    assert ["crops" in each for each in found["detections"]] == [True] * 2 + [False] * (count - 2)
    assert (found["crops_left_out"], found["crops_over_max_count"]) == ({"kinds": 0}, {"kinds": count - 2})
    assert metric(server, "crops_total", pipeline="few", outcome="over_max_count") >= count - 2


def test_classes_and_size_choose_the_crops(server):
    detections = answer(server, "chosen")["detections"]
    wanted = [each["label"] == "cross" or each["class_id"] == 1 for each in detections]
    assert len(set(wanted)) == 2
    assert [list(each.get("crops", ())) for each in detections] == [["kinds"] * each for each in wanted]


def test_an_empty_scene_needs_no_crops(server):
    found = answer(server, "few", encoded(np.zeros((64, 64, 3), np.uint8)))
    assert (found["detections"], found["crops_left_out"]) == ([], {"kinds": 0})


def test_a_frames_crops_run_in_as_few_batches_as_the_engine_allows(server):
    def counts():
        return np.array([metric(server, name, model="kinds") for name in ("lane_inputs_total", "lane_runs_total")])

    before = counts()
    crops = len(answer(server, "all")["detections"])
    assert list(counts() - before) == [crops, math.ceil(crops / 3)]


def test_kserve_gives_the_same_as_tensors(server):
    def outputs(image):
        data = [base64.b64encode(image).decode()]
        inputs = [{"name": "image", "shape": [1], "datatype": "BYTES", "data": data}]
        reply = server.http.post("/v2/models/all/infer", json={"inputs": inputs}).json()
        assert reply["parameters"]["crops_left_out"] == 0
        return {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply["outputs"]}

    given, detections = outputs(PICTURE), answer(server, "all")["detections"]
    assert [each["name"] for each in server.http.get("/v2/models/all").json()["outputs"]] == list(given)
    for index, detection in enumerate(detections):
        classes = [each["class_id"] for each in detection["crops"]["kinds"]["classes"]]
        assert given["kinds.class_ids"][given["kinds.detection"] == index].tolist() == classes
        assert (given["inner.detection"] == index).sum() == len(detection["crops"]["inner"]["detections"])
        vector = detection["crops"]["vector"]["outputs"]["vector_out"]
        assert given["vector.vector_out"][index] == pytest.approx(np.reshape(vector["data"], vector["shape"]))
    empty = outputs(encoded(np.zeros((64, 64, 3), np.uint8)))
    assert (empty["inner.boxes"].shape, empty["vector.vector_out"].shape) == ((0, 4), (0, 1, 8))


def test_deepstack_has_the_crops_in_its_predictions(server):
    found = server.http.post("/v1/vision/custom/few", files={"image": PICTURE}).json()
    native = answer(server, "few", conf=0.4)
    assert [each.get("crops") for each in found["predictions"]] == [each.get("crops") for each in native["detections"]]
    assert found["crops_over_max_count"] == native["crops_over_max_count"]
    assert "few" in server.http.post("/v1/vision/custom/list").json()["models"]


def test_a_pipeline_takes_no_tensors(server):
    (spec,) = server.http.get("/v2/models/shapes/config").json()["input"]
    body, headers = bytes(4 * math.prod(spec["dims"])), {"inference-header-content-length": "0"}
    assert_error(server.http.post("/v2/models/few/infer", content=body, headers=headers), 400, "bad_tensor", "pipeline")


def test_pipelines_are_listed_and_counted_under_their_own_names(server):
    before = server.counts("chosen")["on_time"], server.counts("shapes")["offered"]
    cropped = sum("crops" in each for each in answer(server, "chosen")["detections"])
    assert (server.counts("chosen")["on_time"] - 1, server.counts("shapes")["offered"]) == before
    listed = server.http.get("/v1/models").json()
    assert {each["name"]: each["max_batch"] for each in listed["models"]}["kinds"] == 3
    chosen = listed["pipelines"][2]
    assert (chosen["deadline_ms"], chosen["priority"], chosen["ready"]) == (50000, 7, True)
    assert chosen["crops"][0]["done"] == cropped * (before[0] + 1)
    assert_error(server.infer("chosn", PICTURE), 404, "unknown_model", "chosen")


def test_a_deadline_that_only_the_detector_could_hold_is_no_partial_answer_in_silence(server):
    for deadline_ms in np.geomspace(1, 300, 12):
        reply = server.infer("all", PICTURE, deadline_ms=deadline_ms)
        if reply.status_code != 200:
            assert reply.status_code in (429, 504), reply.text
            continue
        detections, left_out = reply.json()["detections"], reply.json()["crops_left_out"]
        assert left_out == {name: sum(name not in each.get("crops", ()) for each in detections) for name in CROP_MODELS}


def test_bench_counts_the_crops(server):
    run = run_abreast("bench", "--url", server.url, "--model", "few,rate=10", "--seconds", 0.3, "--json")
    (load,) = json.loads(run.stdout)["loads"]
    assert (load["on_time"], load["crops"]) == (3, {"done": 6, "left_out": 0, "partial_answers": 0})


@pytest.mark.parametrize("device", ["dla:0", "gpu"])
def test_a_lane_that_dies_in_mid_request_gives_one_error_and_leaks_nothing(server, device):
    pid = server.lanes()[device]["pid"]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.infer, "all", PICTURE)
        eventually(lambda: server.lanes()[device]["queue_depth"] and metric(server, "held_bytes"))
        os.kill(pid, signal.SIGKILL)
        assert_error(reply.result(), 503, "lane_down", device)
    eventually(lambda: server.http.get("/v2/models/all/ready").status_code == 200)
    eventually(lambda: not metric(server, "held_bytes"))
    assert not any(lane["queue_depth"] for lane in server.lanes().values())
    assert_shows_the_scene(answer(server, "all")["detections"])
