"""Models of several segments through a real server on the stand-ins."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.scenes import PICTURE, assert_error, distinct_pictures, shapes_table
from tests.segmented import segmented_classifier, with_heavy_tail
from tests.servers import eventually, serving

PICTURES = distinct_pictures(12)
PIPELINE = '[pipelines.split]\ndetector = "shapes"\ncrops = [{ model = "cpu between" }, { model = "gpu between" }]\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segments")
    blocks, tail = str(segmented_classifier(folder / "a.onnx", blocks=2)), str(with_heavy_tail(folder / "b.onnx"))
    config = (
        shapes_table("shapes", "cpu:0")
        + shapes_table("whole", "cpu:0", path=blocks)
        + shapes_table("cpu between", "dla:0", path=blocks)
        + shapes_table("gpu between", "dla:0", path=blocks, unsupported_on="gpu")
        + shapes_table("mixed", "dla:0", "cpu:0", path=blocks)
        + shapes_table("whole tail", "cpu:0", path=tail, task="features")
        + shapes_table("gpu tail", "dla:0", path=tail, task="features", unsupported_on="gpu")
    )
    with serving(config=config + PIPELINE, jetson=True) as server:
        yield server
        assert "Traceback" not in server.log


def values_in(found):
    if "outputs" in found:
        return np.array(next(iter(found["outputs"].values()))["data"])
    return np.array([each["score"] for each in sorted(found["classes"], key=lambda each: each["class_id"])])


def values(server, model, picture):
    reply = server.infer(model, picture, top_k=10)
    assert reply.status_code == 200, reply.text
    return values_in(reply.json())


def assert_is_idle(server):
    eventually(lambda: "abreast_held_bytes 0.0" in server.http.get("/metrics").text)
    eventually(lambda: not any(lane["queue_depth"] for lane in server.lanes().values()))


@pytest.mark.parametrize("model", ["cpu between", "gpu between", "mixed", "gpu tail"])
def test_more_frames_at_once_than_there_are_slots_each_get_the_whole_models_answer(server, model):
    one_by_one = [values(server, model, picture) for picture in PICTURES]
    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(lambda picture: values(server, model, picture), 2 * PICTURES))
    whole = [values(server, "whole tail" if "tail" in model else "whole", picture) for picture in PICTURES]
    assert np.array(one_by_one) == pytest.approx(np.array(whole), abs=0.02, rel=0.02)
    nearest = [np.abs(np.array(one_by_one) - each).sum(axis=1).argmin() for each in together]
    assert nearest == 2 * list(range(len(PICTURES)))
    assert_is_idle(server)


def test_each_segment_is_a_job_on_its_own_lane_and_the_dlas_has_no_cuda(server):
    values(server, "gpu between", PICTURE)
    listed = {each["name"]: each["segments"] for each in server.http.get("/v1/models").json()["models"]}
    assert [each["device"] for each in listed["gpu between"]] == ["dla", "gpu", "dla", "gpu", "dla"]
    assert sum(each["share"] for each in listed["gpu between"]) == pytest.approx(1, abs=0.01)
    replicas = server.http.get("/v1/contention").json()["replicas"]
    ran = {(each["model"], each["device"]) for each in replicas if each["observed_slowdown"] is not None}
    assert ran >= {("gpu between (segment 2)", "gpu"), ("gpu between (segment 5)", "dla:0")}
    assert "libcuda." not in Path(f"/proc/{server.lanes()['dla:0']['pid']}/maps").read_text()


def test_a_models_own_tensors_pass_through_its_segments(server):
    data = np.random.default_rng(0).normal(size=3 * 32 * 32).tolist()
    inputs = [{"name": "input", "shape": [1, 3, 32, 32], "datatype": "FP32", "data": data}]
    whole, split = (
        server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs}).json()["outputs"][0]["data"]
        for model in ("whole", "gpu between")
    )
    assert split == pytest.approx(whole, abs=0.05, rel=0.02)


def test_a_pipelines_crops_pass_through_them_too(server):
    detections = server.infer("split", PICTURE, top_k=10).json()["detections"]
    assert len({str(each["crops"]) for each in detections}) == len(detections) > 3
    for each in detections:
        assert values_in(each["crops"]["gpu between"]) == pytest.approx(
            values_in(each["crops"]["cpu between"]), abs=0.02
        )
    assert_is_idle(server)


def test_requests_that_end_between_two_segments_give_their_slots_back(server):
    """More of them than the engine has slots, whether their deadline passes or the GPU's lane dies."""
    pid = server.lanes()["gpu"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda ms: server.infer("gpu between", PICTURE, deadline_ms=ms), [700, 60_000] * 10)
        eventually(lambda: server.counts("gpu between")["dropped"] or server.lanes()["gpu"]["pid"] != pid)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        assert {reply.status_code for reply in replies} - {200, 429} <= {503, 504}
    eventually(lambda: server.http.get("/v2/health/ready").status_code == 200)
    with ThreadPoolExecutor(20) as pool:
        assert len({tuple(each) for each in pool.map(lambda _: values(server, "gpu between", PICTURE), range(20))}) == 1
    assert_is_idle(server)


def test_a_dla_lane_that_dies_while_the_gpu_has_the_frame_fails_it_once(server):
    lanes = server.lanes()
    os.kill(lanes["gpu"]["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.infer, "gpu between", PICTURE)
        eventually(lambda: server.lanes()["gpu"]["queue_depth"] and not server.lanes()["dla:0"]["queue_depth"])
        os.kill(lanes["dla:0"]["pid"], signal.SIGKILL)
        eventually(lambda: server.lanes()["dla:0"]["pid"] != lanes["dla:0"]["pid"])
        os.kill(lanes["gpu"]["pid"], signal.SIGCONT)
        assert_error(reply.result(), 503, "lane_down", "dla:0")
    assert_is_idle(server)
