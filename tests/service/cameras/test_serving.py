"""Cameras in a real server."""

import base64
import itertools
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

import av
import cv2
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import graphs
from tests.boxes import match_boxes
from tests.cameras import (
    PASSWORD,
    USER,
    Publisher,
    camera_table,
    cameras_of,
    events_of,
    gstreamer_stand_ins,
    mjpeg_server,
    picture,
    write_clip,
)
from tests.scenes import assert_error, encoded, shapes_table
from tests.servers import descendants, environment, eventually, is_running, serving

MODELS = "[limits]\nmax_megapixels = 0.5\n" + shapes_table("shapes", "cpu") + shapes_table("second", "cpu")


class Site:
    """One server, whose cameras each test sets by a reload."""

    def __init__(self, server, config):
        self.server, self._config = server, config

    def reload(self, *tables):
        self._config.write_text(MODELS + "".join(tables))
        return self.server.http.post("/v1/reload")

    def use(self, *tables):
        reply = self.reload(*tables)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def wait_for(self, name, condition):
        return eventually(lambda: condition(camera := cameras_of(self.server)[name]) and camera, what=name)

    def events(self, name, count):
        with closing(events_of(self.server, name)) as events:
            return list(itertools.islice(events, count))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    (config := tmp_path_factory.mktemp("site") / "abreast.toml").write_text(MODELS)
    with serving(config, env=gstreamer_stand_ins()) as server:
        yield Site(server, config)


@pytest.fixture
def site(running):
    """A removed camera leaves no process behind, and nothing has raised."""
    pid = running.server.process.pid
    children = set(descendants(pid))
    yield running
    running.use()
    eventually(lambda: set(descendants(pid)) <= children, what="the end of the cameras' processes")
    assert "Traceback" not in running.server.log


@pytest.fixture(scope="module")
def still(tmp_path_factory):
    """For a check of an event's objects, since timing decides which frame it is of."""
    return write_clip(tmp_path_factory.mktemp("still") / "still.mp4", [picture(0)] * 5)


def loaded_with(modules):
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    return set(subprocess.run(command, env=environment(), capture_output=True, text=True).stdout.split())


def is_streaming(camera):
    return camera["state"] == "streaming" and camera["fps"] > 0


def test_a_server_with_no_camera_has_none_and_loads_nothing_for_them(site):
    assert site.server.http.get("/v1/cameras").json() == {"cameras": [], "mqtt": None}
    assert_error(site.server.http.get("/v1/cameras/gate/frame.jpg"), 404, "unknown_camera", "Add one")
    modules = loaded_with("service.api.server, service.cli.camera_flags")
    assert "service.api.cameras" in modules
    assert not [name for name in modules if name.startswith(("service.cameras", "av.", "lap", "paho"))]


def test_a_cameras_process_loads_little_so_that_it_is_soon_back():
    assert {"av", "pydantic", "cv2", "asyncio"} & loaded_with("service.cameras.process") == {"av"}


@pytest.mark.parametrize("decoder", ["ffmpeg", "gstreamer"])
def test_a_clips_events_have_the_boxes_of_its_frames_sent_over_rest(site, clips, decoder, request):
    if decoder == "gstreamer":
        request.getfixturevalue("gstreamer")
    site.use(camera_table("clip", clips["h264"], loop=True, decoder=decoder))
    events = site.events("clip", 10)
    with av.open(str(clips["h264"])) as file:
        frames = list(file.decode())
    for event in events:
        frame, size = frames[event["frame"] % 10], {"width": 320, "height": 180}
        reply = site.server.infer("shapes", frame.to_ndarray(format="nv12").tobytes(), format="nv12", **size).json()
        assert event["detections"] == reply["detections"] and len(reply["detections"]) >= 4
        assert event.keys() - reply.keys() == {"camera", "frame", "time", "age_ms"} and event.keys() > reply.keys()
    as_file = site.server.infer("shapes", encoded(frame.to_ndarray(format="rgb24"))).json()
    assert match_boxes(as_file["detections"], event["detections"], pixels=1, score=0.03).found == 1
    assert cameras_of(site.server)["clip"]["decoder"].startswith(decoder)


def test_every_frame_is_counted_and_the_last_can_be_seen(site, tmp_path):
    site.use(camera_table("once", write_clip(tmp_path / "clip.mp4", [picture(0)] * 12, fps=40), fps=10))
    counts = lambda camera: camera["frames"]["analysed"] + sum(camera["frames"]["skipped"].values())  # noqa: E731
    camera = site.wait_for("once", lambda camera: camera["state"] == "ended" and counts(camera) == 12)
    frames = camera["frames"]
    assert frames["received"] == 12 and frames["skipped"]["fps"] >= 8 and frames["analysed"] >= 1
    families = text_string_to_metric_families(site.server.http.get("/metrics").text)
    samples = next(each for each in families if each.name == "abreast_camera_frames").samples
    assert {each.labels["outcome"]: each.value for each in samples} == {
        "analysed": frames["analysed"],
        **frames["skipped"],
    }
    reply = site.server.http.get("/v1/cameras/once/frame.jpg")
    assert (reply.headers["content-type"], int(reply.headers["x-frame"]) < 12) == ("image/jpeg", True)
    shown = cv2.imdecode(np.frombuffer(reply.content, np.uint8), cv2.IMREAD_COLOR)
    assert cv2.absdiff(shown[..., ::-1], picture(0)).mean() < 4


def test_a_camera_survives_absence_stalls_a_new_size_and_a_crash_and_no_other_notices(site, rtsp, clips, tmp_path):
    url, larger = f"{rtsp}/open-gate", write_clip(tmp_path / "larger.mp4", [picture(0, (480, 270))] * 5)
    site.use(camera_table("gate", url, fps=5, timeout_s=1.5), camera_table("other", clips["h264"], loop=True, fps=2))
    assert site.wait_for("gate", lambda camera: camera["state"] == "down")["last_error_code"] == "address"
    assert_error(site.server.http.get("/v1/cameras/gate/frame.jpg"), 503, "no_frame")
    other = site.wait_for("other", is_streaming)
    with Publisher(clips["h264"], url) as publisher:
        assert site.events("gate", 1)[0]["image"] == {"width": 320, "height": 180}
        publisher.spoils = 3
        site.wait_for("gate", lambda camera: camera["frames"]["skipped"]["damaged"])
        publisher.is_paused = True
        eventually(lambda: "No frame has come for 1.5 s" in site.server.log)
        publisher.is_paused = False
        site.wait_for("gate", is_streaming)
    site.wait_for("gate", lambda camera: camera["state"] == "down")
    with Publisher(larger, url):
        eventually(lambda: site.events("gate", 1)[0]["image"] == {"width": 480, "height": 270})
        os.kill(pid := site.wait_for("gate", is_streaming)["pid"], signal.SIGKILL)
        gate = site.wait_for("gate", lambda camera: camera["pid"] != pid and is_streaming(camera))
        assert gate["reconnections"] >= 3 and site.events("gate", 1)
    assert "was ended by signal 9" in site.server.log
    after = cameras_of(site.server)["other"]
    assert (after["pid"], after["reconnections"], after["last_error"]) == (other["pid"], 0, None)


def test_a_size_may_change_within_a_stream(site):
    jpegs = [encoded(picture(0), "JPEG")]
    with mjpeg_server(jpegs, fps=5) as port:
        site.use(camera_table("web", f"http://127.0.0.1:{port}/stream"))
        for width, height in ((320, 180), (641, 361), (320, 180)):
            jpegs[0] = encoded(picture(0, (width, height)), "JPEG")
            size = {"width": width, "height": height}
            assert (
                len(
                    eventually(lambda size=size: (event := site.events("web", 1)[0])["image"] == size and event)[
                        "detections"
                    ]
                )
                >= 4
            )
        assert cameras_of(site.server)["web"]["reconnections"] == 0


def test_a_reload_touches_only_the_cameras_that_change(site, clips, still):
    def table(name, clip=still, **keys):
        return camera_table(name, clip, loop=True, fps=4, **keys)

    site.use(table("tuned"), table("moved"), table("gone"))
    before = {name: site.wait_for(name, is_streaming) for name in ("tuned", "moved", "gone")}
    with closing(events_of(site.server, "gone")) as events:
        next(events)
        tables = table("tuned", model="second", classes=["square"]), table("moved", clips["h265"])
        answer = site.use(*tables)
        list(events)  # which ends
    assert answer["cameras"] == {"added": [], "changed": ["tuned", "moved"], "removed": ["gone"], "unchanged": []}
    assert "changed camera tuned, camera moved; removed camera gone" in site.server.log
    event = site.events("tuned", 3)[-1]
    assert (event["model"], [each["label"] for each in event["detections"]]) == (
        "second",
        ["square"],
    )
    assert cameras_of(site.server)["tuned"]["pid"] == before["tuned"]["pid"]
    site.wait_for("moved", lambda camera: camera["decoder"] == "ffmpeg (hevc)" and is_streaming(camera))
    assert not is_running(before["moved"]["pid"])

    for bad, words in (
        (table("new", classes=["squares"]), "Did you mean square?"),
        (table("new", transport="udp"), "only for rtsp"),
    ):
        assert_error(
            site.reload(*tables, bad, shapes_table("third", "cpu")), 409, "reload_failed", "cameras.new", words
        )
    assert list(cameras_of(site.server)) == ["tuned", "moved"]
    assert site.server.http.get("/v2/models/third").status_code == 404


def test_a_tracks_crop_is_looked_at_once_and_then_remembered(site, still, tmp_path):
    models = shapes_table("kind", "cpu", path=str(graphs.classifier(tmp_path / "kind.onnx")))
    pipeline = '[pipelines.both]\ndetector = "shapes"\ncrops = [{ model = "kind", classes = ["square"] }]\n'
    reply = site.reload(models, camera_table("gate", still, model="kind", track=True))
    assert_error(reply, 409, "reload_failed", "kind finds no boxes to track")
    keys = {"loop": True, "fps": 5, "model": "both"}
    tables = camera_table("gate", still, track=True, reclassify_s=600, **keys), camera_table("plain", still, **keys)
    assert site.use(models, pipeline, *tables)["pipelines"]["added"] == ["both"]
    tracked, plain = (
        next(each for each in site.events(name, 4)[-1]["detections"] if "crops" in each) for name in ("gate", "plain")
    )
    assert (tracked["label"], "track_id" in tracked, "track_id" in plain) == ("square", True, False)
    assert tracked["crops"]["kind"]["age_ms"] > 0 and "age_ms" not in plain["crops"]["kind"]
    assert tracked["crops"]["kind"]["classes"][0]["class_id"] == plain["crops"]["kind"]["classes"][0]["class_id"]


def test_a_deadline_that_cannot_be_met_gives_no_event_and_says_why(site, clips):
    site.use(camera_table("hurried", clips["h264"], loop=True, deadline_ms=0.01))
    camera = site.wait_for("hurried", lambda camera: camera["last_refusal"] and camera["frames"]["received"] > 5)
    assert (camera["state"], camera["frames"]["analysed"]) == ("streaming", 0)
    assert "deadline_ms" in camera["last_refusal"]


def test_frames_past_the_limit_are_named(site):
    with mjpeg_server([encoded(picture(0, (1280, 720)), "JPEG")], fps=5) as port:
        site.use(camera_table("large", f"http://127.0.0.1:{port}/stream"))
        camera = site.wait_for("large", lambda camera: camera["last_error"])
    assert camera["last_error_code"] == "size" and "1280x720" in camera["last_error"]


def test_a_csi_camera(site, gstreamer):
    site.use(
        camera_table("csi", "csi://0", capture_size=[640, 480], max_width=320, fps=2), camera_table("absent", "csi://1")
    )
    assert site.events("csi", 1)[0]["image"] == {"width": 320, "height": 240}
    absent = site.wait_for("absent", lambda camera: camera["state"] == "down")
    assert absent["last_error_code"] == "address" and "nvargus-daemon" in absent["last_error"]
    eventually(lambda: "The camera absent printed: Error generated" in site.server.log)


def test_no_password_shows_anywhere(rtsp, clips, still, tmp_path):
    """Also where a library prints all that it is given."""
    wrong, address = "wr0ng/pass word", rtsp.removeprefix("rtsp://")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if sys.argv[0] == '-c' and 'service.cameras.process' in sys.orig_argv:\n"
        "    import av, os\n"
        "    def chatty(url, *arguments, open=av.open, **options):\n"
        "        os.write(1, f'opening {url}\\nas {url.partition(\"://\")[2]}\\n'.encode())\n"
        "        return open(url, *arguments, **options)\n"
        "    av.open = chatty\n"
    )
    config = shapes_table("shapes", "cpu") + camera_table("wrong", f"{rtsp}/locked", user=USER, password=wrong)
    flags = "--camera", f"gate=rtsp://{USER}:{quote(PASSWORD)}@{address}/locked", f"--camera=clip={still}"
    with ExitStack() as stack:
        stack.enter_context(Publisher(clips["h264"], f"{rtsp}/locked"))
        server = stack.enter_context(serving(*flags, config=config, env={"PYTHONPATH": tmp_path}))
        site = Site(server, None)
        assert all("track_id" in each for each in site.events("clip", 3)[-1]["detections"])
        site.wait_for("gate", is_streaming)
        assert site.wait_for("wrong", lambda camera: camera["last_error"])["last_error_code"] == "password"
        seen = [server.http.get(path).text for path in ("/v1/cameras", "/metrics", "/v1/models", "/v1/contention")]
        for pid in (pids := [server.process.pid, *descendants(server.process.pid)]):
            seen += [Path(f"/proc/{pid}/{part}").read_text() for part in ("cmdline", "environ")]
        assert server.stop() == 0
        eventually(lambda: not any(map(is_running, pids)))
        seen.append(log := server.log)
    assert "The camera gate printed: as gate:***@" in log and "A --camera has a password" in log
    for password in (PASSWORD, wrong):
        token = base64.b64encode(f"{USER}:{password}".encode()).decode()
        for spelling in (password, quote(password), quote(password, safe=""), token):
            assert not [text for text in seen if spelling in text]
