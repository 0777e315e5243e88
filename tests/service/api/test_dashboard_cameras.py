"""The dashboard's cameras, pipelines, segments and batches, on a real server with a key, on the stand-ins."""

import base64
import json
import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

from service.models.defaults.embedded import SHAPES_CLIP
from tests import graphs
from tests.browser import chromium, visit
from tests.cameras import events_of
from tests.mosquitto import PASSWORD, USER, Broker, free_ports
from tests.scenes import PICTURE, shapes_table
from tests.segmented import segmented_classifier
from tests.servers import ROOT, eventually, serving
from tests.service.api.pages import answering, wait_for_words

KEY = "the key"
TABLES = """
[pipelines.both]
detector = "shapes"
crops = [{{ model = "kinds" }}, {{ model = "split", max_count = 2 }}]
[pipelines.light]
detector = "shapes"
crops = {{ model = "kinds" }}
[cameras.clip]
url = {clip}
loop = true
decoder = "ffmpeg"
model = "light"
fps = 5
track = true
[cameras.absent]
url = "rtsp://127.0.0.1:{closed_port}/main"
decoder = "ffmpeg"
[mqtt]
url = "{broker.url}"
user = "{user}"
password = "{password}"
"""
# In one step of the page: its frame, the middle of the picture's red pixels, and the middle of the red disc's box.
RED_DISC = """(frame) => {
  const picture = frame.querySelector("canvas");
  const { width, height } = picture;
  const copy = new OffscreenCanvas(width, height).getContext("2d");
  copy.drawImage(picture, 0, 0);
  const { data } = copy.getImageData(0, 0, width, height);
  let [x, y, count] = [0, 0, 0];
  for (let at = 0; at < width * height; at++) {
    if (data[4 * at] < 170 || data[4 * at + 1] > 100) continue;
    [x, y, count] = [x + (at % width), y + Math.floor(at / width), count + 1];
  }
  const label = [...frame.querySelectorAll(".label")].find((each) => each.textContent.includes("red disc"));
  const box = frame.querySelector(`.box[data-rank="${label.dataset.rank}"]`).getBoundingClientRect();
  const whole = picture.getBoundingClientRect();
  const scale = width / whole.width;
  const middle = [(box.x + box.width / 2 - whole.x) * scale, (box.y + box.height / 2 - whole.y) * scale];
  return [frame.dataset.frame, [x / count, y / count], middle];
}"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """Only the last test starts it."""
    return Broker(tmp_path_factory.mktemp("broker"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, broker):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "labels.txt").write_text("".join(f"<b>kind {number}</b>\n" for number in range(10)))
    kinds = str(graphs.classifier(folder / "kinds.onnx", classes=10))
    config = (
        shapes_table("shapes", "cpu:0")
        + shapes_table("kinds", "gpu", path=kinds, max_batch=8, labels=str(folder / "labels.txt"))
        + shapes_table("split", "dla:0", path=str(segmented_classifier(folder / "split.onnx")))
        + TABLES.format(
            clip=json.dumps(str(SHAPES_CLIP)), closed_port=free_ports(1)[0], broker=broker, user=USER, password=PASSWORD
        )
    )
    with serving(config=config, jetson=True, env={"ABREAST_API_KEY": KEY}, headers={"x-api-key": KEY}) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def tab(server):
    with chromium() as browser, visit(browser, server.url, http_credentials={"username": "", "password": KEY}) as tab:
        yield tab


@pytest.fixture
def page(tab):
    wait_for_words(tab.page, "#status", "live")
    tab.page.evaluate("scrollTo(0, 0)")
    yield tab.page
    errors, tab.errors[:] = tab.errors[:], []
    assert (errors, tab.outside) == ([], [])


def card(page, name):
    return page.locator(".model").filter(has=page.locator("h2", has_text=re.compile(f"^{name}$")))


def test_a_cameras_boxes_belong_to_the_frame_that_is_shown(page):
    page.wait_for_selector("[data-camera=clip] .box")
    seen = {}

    def look():
        frame, *places = page.eval_on_selector("[data-camera=clip] .frame", RED_DISC)
        seen[frame] = places
        return len(seen) >= 5

    eventually(look)
    pictured, boxed = np.array(list(seen.values())).transpose(1, 0, 2)
    assert np.abs(pictured - boxed).max() < 4
    assert np.abs(pictured[1:] - boxed[:-1]).max() > 8  # as the boxes of the frame before would have been


def test_a_tile_has_tracks_with_their_crops_results_and_the_rate_and_age(page):
    tile = "[data-camera=clip]"
    wait_for_words(page, f"{tile} .label", re.compile(r"^#\d+ blue disc · <b>kind \d</b> 0\.\d\d$"))
    page.wait_for_selector(f"{tile} .trail[d*=L]", state="attached")
    wait_for_words(page, f"{tile} .figures", re.compile(r"Frames a second[\d.]+ of [\d.]+Age[\d.,]+ of 120,000 ms"))
    wait_for_words(page, f"{tile} .remarks", re.compile(r"640×360 · ffmpeg.* analysed · skipped: .*\d fps"))  # noqa: RUF001


def test_a_camera_and_a_broker_that_are_down_say_why(page, server):
    wait_for_words(page, "#faults", "Camera down: absent.")
    wait_for_words(page, "#faults", "Nothing listens on port")
    wait_for_words(page, "#broker", re.compile(r"not connected 0 published, [1-9]\d* waiting, 0 lost"))
    wait_for_words(
        page, "[data-camera=absent] .caution", server.http.get("/v1/cameras").json()["cameras"][1]["last_error"]
    )


def test_pictures_and_events_need_the_key_and_a_picture_is_not_sent_twice(server):
    for path in ("/dashboard/pictures?camera=clip:", "/v1/cameras/clip/events"):
        assert server.http.get(path, headers={"x-api-key": "wrong"}).status_code == 401

    def pictures(shown):
        query = {"camera": [f"clip:{shown}", "absent:", "unknown:3", ""]}
        return server.http.get("/dashboard/pictures", params=query).json()["pictures"]

    (picture,) = eventually(lambda: pictures(""))
    assert base64.b64decode(picture["jpeg"]).startswith(b"\xff\xd8")
    eventually(lambda: not pictures(pictures("")[0]["event"]["frame"]))


def test_sixteen_cameras_share_one_request_and_those_out_of_view_cost_nothing(page, tab, server):
    news = server.http.get("/dashboard/news").json()
    (picture,) = eventually(lambda: server.http.get("/dashboard/pictures?camera=clip:").json()["pictures"])
    names = [f"camera-{number}" for number in range(16)]
    news["cameras"] = [news["cameras"][0] | {"name": name} for name in names]
    news["cameras"][1] |= {"fps": 0, "age_ms": None, "last_refusal": "No time."}
    asked = []

    def answer(route):
        asked.append(dict(each.split(":") for each in parse_qs(urlsplit(route.request.url).query)["camera"]))
        new = [name for name, shown in asked[-1].items() if not shown]
        route.fulfill(json={"pictures": [picture | {"event": picture["event"] | {"camera": name}} for name in new]})

    def until_asked_for(condition):
        eventually(lambda: page.wait_for_timeout(20) or (asked and condition(list(asked[-1]))))

    with answering(page, lambda route: route.fulfill(json=news)), answering(page, answer, "dashboard/pictures"):
        page.set_viewport_size({"width": 1200, "height": 1800})
        wait_for_words(page, "[data-camera=camera-1]", re.compile(r"no events.*No time\."))
        until_asked_for(lambda cameras: cameras == names)
        page.wait_for_selector("[data-camera=camera-15] canvas")
        assert page.locator(".camera canvas").count() == 16 and page.locator(".frame.old").count() == 1
        page.set_viewport_size({"width": 360, "height": 900})
        until_asked_for(lambda cameras: len(cameras) < 5)
        assert not tab.scrolls_sideways()
    page.set_viewport_size({"width": 1200, "height": 900})
    wait_for_words(page, "[data-camera=clip]", "streaming")
    assert page.locator(".camera").count() == 2


def test_a_pipeline_is_tried_with_each_boxs_results_and_what_was_left_out(page, server):
    page.select_option("#model", "both")
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": PICTURE})
    wait_for_words(page, "#answer", "split: 3 crops beyond max_count.")
    reply = server.infer("both", PICTURE).json()
    for row, found in zip(page.locator("#answer tbody th").all(), reply["detections"], strict=True):
        best = {model: result["classes"][0] for model, result in found["crops"].items()}
        lines = [f"{model}: {each['label']} {each['score']:.2f}" for model, each in best.items()]
        assert row.inner_text().split("\n") == [found["label"], *lines]
    with answering(page, lambda route: route.fulfill(json=reply | {"crops_left_out": {"kinds": 1}}), "infer"):
        page.dispatch_event("#model", "change")
        wait_for_words(page, "#answer", "kinds: 1 crop left out, to keep the deadline.")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    card(page, "both").locator("tr", has_text=re.compile(r"^split406$")).wait_for()


def test_the_cards_tell_of_segments_and_batches(page):
    card(page, "kinds").get_by_text(re.compile(r"Batches of up to 8, lately [\d.]+ on average.*both, light")).wait_for()
    assert [card(page, name).locator(".figures").is_visible() for name in ("light", "kinds")] == [True, False]
    assert re.search(r"Segments: DLA \d+% → CPU <?\d+% → DLA \d+%", card(page, "split").inner_text())
    assert card(page, "split").locator("tbody th").all_inner_texts() == ["dla:0, FP16", "dla:0, FP16 (segment 3)"]


def test_the_timeline_draws_a_batch_as_one_run_and_a_segment_in_its_models_colour(page, server):
    news = server.http.get("/dashboard/news").json() | {"now_s": 1000.5}
    news["seen"].update(server="made up", runs=0)
    jobs = [("split (segment 3)", "dla:0", 0, 1), ("kinds", "gpu", 9000, 3), ("kinds", "gpu", 9000, 2)]
    rows = [[model, device, 1000_000_000 + at, 4000, 0, False, inputs] for model, device, at, inputs in jobs]
    with answering(page, lambda route: route.fulfill(json=news | {"runs": [rows.pop(0) for _ in rows[:]]})):
        wait_for_words(page, "#timeline-summary", "2 runs in")
        page.locator("#runs").press("ArrowLeft")
        wait_for_words(page, "#timeline-summary", "kinds ran a batch of 5 for 4 ms on gpu")
        assert page.get_attribute("#runs .run.tone-2", "d").count("M") == 1


def test_the_alerts_on_cameras_name_metrics_that_are_served(server):
    alerted = set(re.findall(r"abreast_(?:camera|mqtt)_\w+", (ROOT / "deploy" / "alerts.yml").read_text()))
    assert alerted and alerted <= set(re.findall(r"# TYPE (\w+)", server.http.get("/metrics").text))


def test_the_broker_gets_the_streams_events_and_both_hear_of_the_servers_stop(server, broker):
    broker.start()
    try:
        with broker.subscriber("abreast/#") as received:
            eventually(received)
            events = events_of(server, "clip")
            event = next(events)
            eventually(
                lambda: event in [json.loads(text) for topic, text in received() if topic.endswith("/clip/events")]
            )
            assert PASSWORD not in server.http.get("/v1/cameras").text + server.http.get("/metrics").text
            server.process.terminate()
            assert server.process.wait(50) == 0  # an open stream would be waited for, for 60 s
            list(events)
            eventually(lambda: received()[-1] == ("abreast/status", "offline"))
    finally:
        broker.kill()
    assert PASSWORD not in server.log
