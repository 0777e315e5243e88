"""Cameras beside lower priority, on a live server. Runs are long, so that a busy machine changes no decision."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scenes import PICTURE, shapes_table
from tests.servers import serving


def replaying(folder, config, *, dla_ms, gpu_ms=1):
    env = {"STANDIN_DLA_REPLAY_MS": dla_ms, "STANDIN_GPU_REPLAY_MS": gpu_ms, "STANDIN_DLA_RECORDINGS": folder}
    return serving(config=config, jetson=True, env=env)


def paced(pool, server, model, *, count, period_s, together=1, **query):
    """Returns each request's error code, or "ok"."""
    began, replies = time.monotonic(), []
    for index in range(count):
        time.sleep(max(0.0, began + index * period_s - time.monotonic()))
        replies += [pool.submit(server.infer, model, PICTURE, **query) for _ in range(together)]
    return [reply.result().json().get("code", "ok") for reply in replies]


@pytest.mark.slow
def test_bursts_of_crops_beside_cameras_on_both_cores_are_all_served(tmp_path):
    config = shapes_table("cameras", "dla", priority=1) + shapes_table("crops", "gpu")
    with replaying(tmp_path, config, dla_ms=255, gpu_ms=75) as server, ThreadPoolExecutor(32) as pool:
        for model in ("cameras", "crops"):
            server.infer(model, PICTURE)
        frames = pool.submit(paced, pool, server, "cameras", count=24, period_s=0.2, deadline_ms=1800)
        time.sleep(1)
        crops = paced(pool, server, "crops", count=3, period_s=1, together=4, deadline_ms=1800)
        assert Counter(crops + frames.result()) == {"ok": 36}


@pytest.mark.slow
def test_held_work_of_lower_priority_does_not_cost_a_camera_its_frames(tmp_path):
    config = shapes_table("camera", "dla:0", priority=1) + shapes_table("bulk", "dla:0")
    stop = threading.Event()

    def flood():
        codes = []
        for _ in itertools.takewhile(lambda _: not stop.wait(0.05), range(400)):
            codes.append(server.infer("bulk", PICTURE).json().get("code", "ok"))
        return codes

    with replaying(tmp_path, config, dla_ms=600) as server, ThreadPoolExecutor(16) as pool:
        server.infer("camera", PICTURE)
        time.sleep(2.1)  # so that this request is no part of the camera's rhythm
        frames = pool.submit(paced, pool, server, "camera", count=8, period_s=1.6, deadline_ms=1000)
        time.sleep(3.5 * 1.6)
        floods = [pool.submit(flood) for _ in range(3)]
        try:
            assert frames.result() == ["ok"] * 8
        finally:
            stop.set()
        assert server.lanes()["dla:0"]["holds"] > 0
        assert sum(each.result().count("ok") for each in floods) >= 4
