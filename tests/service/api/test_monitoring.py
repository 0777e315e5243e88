"""The dashboard and the metrics of one server, which has an API key, a fallback, a stand-in and names with markup."""

import base64
import os
import re
import signal
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.browser import chromium, visit
from tests.graphs import classifier
from tests.promtool import assert_promtool_accepts
from tests.scenes import PICTURE, SCENE, assert_error, assert_shows_the_scene, encoded, shapes_table
from tests.servers import ROOT, eventually, serving
from tests.service.api.pages import answering, wait_for_words

KEY = "a key"
DETECTOR = '<img src=x onerror="alert(1)"> a/b?#%\\é'
LABELS = ["<b>red</b>", "<script>alert(2)</script>", "&amp;", "tri'angle", "x" * 90]
# What a camera must store for a viewer to see the scene upright, by EXIF orientation.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    classifier(folder / "kinds.onnx", names=True)
    config = shapes_table(DETECTOR, "dla", fallback="cpu", labels=str(folder / "labels.txt"))
    config += shapes_table("kinds", "gpu", path=str(folder / "kinds.onnx"))
    env = {"ABREAST_API_KEY": KEY, "STANDIN_DLA_CORES": 0}
    with serving(config=config, jetson=True, env=env, headers={"x-api-key": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def shared_tab(server):
    credentials = {"username": "anyone", "password": KEY}
    with chromium() as browser, visit(browser, server.url, http_credentials=credentials) as tab:
        yield tab


@pytest.fixture
def page(shared_tab, server):
    if shared_tab.page.url != f"{server.url}/":
        shared_tab.page.goto("about:blank")
        shared_tab.page.unroute_all(behavior="ignoreErrors")
        shared_tab.page.goto(server.url)
    shared_tab.page.wait_for_selector("#status.good")
    yield shared_tab.page
    errors, shared_tab.errors[:] = list(shared_tab.errors), []
    assert (errors, shared_tab.outside) == ([], [])


def drop(page, data, model=DETECTOR):
    if page.input_value("#model") != model:
        page.evaluate("name => { document.getElementById('model').value = name }", model)
    page.evaluate(
        """text => {
            document.getElementById("answer").replaceChildren();
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], "<i>photo"));
            document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        base64.b64encode(data).decode(),
    )
    page.wait_for_selector("#answer table, #answer .bad")


def assert_boxes_frame_the_scene(page):
    """By where the boxes really are on the screen."""
    frame, boxes = page.evaluate(
        """() => {
            const labels = document.querySelectorAll(".label");
            const place = (each, at) => ({ ...each.getBoundingClientRect().toJSON(), text: labels[at]?.textContent });
            return [place(document.getElementById("frame")), [...document.querySelectorAll(".box")].map(place)];
        }"""
    )
    height, width = SCENE.image.shape[:2]
    origin, scale = np.array([frame["left"], frame["top"]] * 2), [width / frame["width"], height / frame["height"]] * 2
    detections = []
    for box in boxes:
        label, score = box["text"].rsplit(" ", 1)
        corners = ([box["left"], box["top"], box["right"], box["bottom"]] - origin) * scale
        detections.append({"box": corners.tolist(), "score": float(score), "class_id": LABELS.index(label)})
    assert_shows_the_scene(detections)


def assert_picture_is_upright(page):
    pixels = page.evaluate(
        """centres => {
            const context = document.querySelector("#frame canvas").getContext("2d");
            return centres.map(([x, y]) => [...context.getImageData(x, y, 1, 1).data.slice(0, 3)]);
        }""",
        (centres := ((SCENE.boxes[:, :2] + SCENE.boxes[:, 2:]) / 2).astype(int)).tolist(),
    )
    np.testing.assert_allclose(pixels, SCENE.image[centres[:, 1], centres[:, 0]], atol=25)


def scrape(server):
    reply = server.http.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]

    def value(name, **labels):
        found = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return sum(found) if found else None

    return value


def test_the_key_guards_the_page_its_data_and_the_metrics(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path in ("/", "/dashboard/main.js", "/dashboard/news", "/metrics"):
            assert_error(stranger.get(path), 401, "unauthorized")


def test_the_page_may_load_nothing_from_elsewhere(server):
    policy = dict(part.split(None, 1) for part in server.http.get("/").headers["content-security-policy"].split(";"))
    assert policy["default-src"] == "'none'"
    assert {sources for name, sources in policy.items() if name.endswith("-src")} == {"'none'", "'self'"}
    assert_error(server.http.get("/dashboard/..%2Fdashboard.py"), 404, "no_such_route")


def test_news_has_only_what_is_new_and_starts_over_for_another_server(server):
    seen = server.http.get("/dashboard/news").json()["seen"]
    answer = server.infer("kinds", PICTURE).json()
    assert server.infer("kinds", PICTURE, deadline_ms=0.001).status_code == 429
    news = server.http.get("/dashboard/news", params=seen).json()
    [(model, device, start_us, run_us, _, late, _)] = news["runs"]
    assert (model, device, late) == ("kinds", "gpu", False)
    assert run_us / 1000 == pytest.approx(answer["timing_ms"]["infer"], abs=0.002)
    assert 0 < start_us / 1e6 < news["now_s"]

    afresh = server.http.get("/dashboard/news", params={**news["seen"], "server": "another"}).json()
    assert len(afresh["runs"]) == news["seen"]["runs"]
    assert [model["name"] for model in afresh["models"]] == [DETECTOR, "kinds"]
    assert server.http.get("/dashboard/news", params={**seen, "runs": 10**30}).json()["runs"] == []
    assert_error(server.http.get("/dashboard/news?runs=-1"), 422, "bad_parameter", "runs")


def test_metrics_follow_the_requests(server):
    before = scrape(server)
    timings = [server.infer(quote(DETECTOR, safe=""), PICTURE).json()["timing_ms"] for _ in range(2)]
    assert server.infer(quote(DETECTOR, safe=""), PICTURE, deadline_ms=0.001).status_code == 429
    assert server.infer(quote(DETECTOR, safe=""), b"no image").status_code in (400, 415)
    assert server.infer("made-up", PICTURE).status_code == 404
    after = scrape(server)

    def rise(name, **labels):
        return after(f"abreast_{name}", model=DETECTOR, **labels) - before(f"abreast_{name}", model=DETECTOR, **labels)

    assert [rise("requests_total", outcome=each) for each in ("on_time", "refused", "invalid", "late")] == [2, 1, 1, 0]
    assert (rise("refusals_total", reason="deadline"), rise("refusals_total")) == (1, 1)
    assert rise("request_seconds_count") == rise("stage_seconds_bucket", stage="queue", le="+Inf") == 2
    for stage in ("preprocess", "infer", "postprocess"):
        stated_s = sum(each[stage] for each in timings) / 1000
        assert rise("stage_seconds_sum", stage=stage) == pytest.approx(stated_s, abs=2e-6)
    assert rise("stage_seconds_bucket", stage="infer", le="0.005") == sum(each["infer"] <= 5 for each in timings)
    assert rise("stage_seconds_sum") == pytest.approx(rise("request_seconds_sum"))
    assert rise("lane_busy_seconds_total") == pytest.approx(rise("stage_seconds_sum", stage="infer"))
    assert after("abreast_requests_total", model="made-up") is None


def test_metrics_tell_the_truth_about_devices_and_bandwidth(server):
    value, bandwidth = scrape(server), server.http.get("/v1/contention").json()["bandwidth"]
    assert [value("abreast_model_fallback", model=name) for name in (DETECTOR, "kinds")] == [1, 0]
    assert value("abreast_lane_info", device="gpu", stand_in=str(server.lanes()["gpu"]["stand_in"]).lower()) == 1
    assert value("abreast_bandwidth_measured_bytes_per_second") is None
    assert value("abreast_bandwidth_peak_bytes_per_second", source="assumed") == 1e9 * bandwidth["peak_gbps"]


def test_promtool_accepts_the_metrics(server):
    assert_promtool_accepts("check", "metrics", stdin=server.http.get("/metrics").text)


def test_the_docs_name_every_metric_and_the_alerts_no_other(server):
    def names_in(text):
        return set(re.findall(r"\babreast_\w+", text))

    served = set(re.findall(r"# TYPE (abreast_\w+)", server.http.get("/metrics").text))
    docs = (ROOT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"^\| `(abreast_\w+)`", docs, re.MULTILINE)) == served
    alerted = names_in((ROOT / "deploy" / "alerts.yml").read_text())
    assert {name for name in alerted if not name.startswith(("abreast_camera_", "abreast_mqtt_"))} <= served


def test_a_dropped_image_shows_its_boxes_and_markup_stays_text(page):
    drop(page, PICTURE)
    assert_boxes_frame_the_scene(page)
    assert sorted(page.locator("#answer tbody th").all_text_contents()) == sorted(LABELS)
    assert page.locator(".model h2").all_text_contents() == [DETECTOR, "kinds"]
    assert page.locator("main img, main script, main i, .label b").count() == 0


@pytest.mark.parametrize(("file_format", "orientation"), [("JPEG", 6), ("PNG", 3), *(("WEBP", n) for n in STORED)])
def test_boxes_fit_a_photo_that_was_stored_turned(page, file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(SCENE.image).transpose(STORED[orientation])
    drop(page, encoded(stored, file_format, exif=exif, quality=95, method=0, compress_level=1))
    assert_boxes_frame_the_scene(page)
    assert_picture_is_upright(page)


def test_a_format_that_the_browser_lacks_still_gets_its_boxes(page):
    drop(page, encoded(SCENE.image, "TIFF"))
    assert_boxes_frame_the_scene(page)
    assert "cannot show the file" in page.text_content("#answer")


def test_a_chosen_image_shows_its_classes(page, server):
    page.select_option("#model", "kinds")
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": PICTURE})
    wait_for_words(page, "#answer", "on gpu")
    expected = [each["label"] for each in server.infer("kinds", PICTURE).json()["classes"]]
    assert page.locator("#answer tbody th").all_text_contents() == expected
    assert page.locator(".box").count() == 0


def test_a_file_that_is_no_image_is_answered_in_words(page, shared_tab, server):
    drop(page, b"%PDF-1.7 and so on")
    assert page.text_content("#answer") == f"<i>photo: {server.infer('kinds', b'%PDF-1.7 and so on').json()['error']}"
    assert not page.is_visible("#frame")
    assert "Failed to load resource" in shared_tab.errors.pop()


def test_it_names_fallbacks_refusals_and_what_is_unknown(page, server):
    assert f"{DETECTOR} runs on cpu:0. Not on dla" in page.text_content("#cautions")
    assert ("Stand-ins: gpu." in page.text_content("#cautions")) == server.lanes()["gpu"]["stand_in"]
    assert page.locator("#bandwidth dd").first.text_content() == "unknown"
    assert page.get_attribute("#bandwidth .measured", "d") == ""
    server.infer("kinds", PICTURE, deadline_ms=0.001)
    refused = server.counts("kinds")["refusals"]["deadline"]
    wait_for_words(page, ".model:last-child .endings", f"{refused} refused for deadline")
    page.wait_for_selector(".model:last-child path.fill.tone-3[d*=M]", state="attached")


def test_the_timeline_shows_overlaps_and_holds(page, server):
    news = server.http.get("/dashboard/news").json()
    news["seen"].update(server="made for this test", runs=3)
    news["now_s"] = 1000.5
    news["runs"] = [
        [DETECTOR, "cpu:0", 1000_000_000, 40_000, 0, False],
        ["kinds", "gpu", 1000_020_000, 30_000, 0, False],
        ["kinds", "gpu", 1000_100_000, 10_000, 25_000, True],
    ]
    page.select_option("#span", "200")
    with answering(page, lambda route: route.fulfill(json=news)):
        wait_for_words(page, "#timeline-summary", "3 runs in 200 ms. Lanes overlapped for 10% of it. 1 hold, 25 ms")
        detector, both, hold = page.evaluate(
            """() => [".run.tone-0", ".both", ".hold"].map(
                (name) => document.querySelector(`#runs ${name}`).getBoundingClientRect().toJSON())"""
        )
        pixels_a_ms = detector["width"] / 40
        drawn_ms = np.array([both["x"] - detector["x"], both["width"], hold["x"] - detector["x"], hold["width"]])
        np.testing.assert_allclose(drawn_ms / pixels_a_ms, [20, 20, 75, 25], atol=0.5)
        page.dispatch_event("#runs", "pointermove", {"clientX": hold["x"] + 5, "clientY": hold["y"]})
        words = " ".join(page.text_content("#timeline-summary").split())
        assert words == "kinds ran for 10 ms on gpu, alone. It was held back for 25 ms. Its answer was late."
        page.click("#freeze")
        frozen = page.get_attribute("#runs .hold", "d")
        news["seen"].update(server="started again", runs=0)
        news["runs"], news["contention"]["policy"] = [], "turns"
        wait_for_words(page, "#about", "policy turns")
        assert page.get_attribute("#runs .hold", "d") == frozen != ""
        page.click("#freeze")
        assert page.get_attribute("#runs .hold", "d") == ""


def test_it_fits_a_phone_in_the_dark(page, shared_tab):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    drop(page, PICTURE)
    assert_boxes_frame_the_scene(page)
    assert page.evaluate("new Promise(requestAnimationFrame)") and not shared_tab.scrolls_sideways()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.set_viewport_size({"width": 1200, "height": 900})
    page.emulate_media(color_scheme="light")


def test_it_says_when_the_server_is_starting_or_gone_and_recovers(page, shared_tab):
    for handler, words in (
        (lambda route: route.fulfill(json={"started": False}), "building or loading"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), "status 502"),
        (lambda route: route.abort(), "does not answer"),
    ):
        with answering(page, handler):
            wait_for_words(page, "#trouble", words)
            assert page.locator("#live.stale").count() == 1
    wait_for_words(page, "#status", "live")
    assert not page.is_visible("#trouble")
    shared_tab.errors[:] = [error for error in shared_tab.errors if "Failed to load resource" not in error]


def test_a_hidden_tab_does_not_poll(page):
    polls = page.evaluate(
        """async () => {
            const [realFetch, counts] = [fetch, [0]];
            window.fetch = (...given) => (counts[counts.length - 1]++, realFetch(...given));
            for (const value of [true, false]) {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
                await new Promise((resolve) => setTimeout(resolve, 1200));
                while (!value && !counts.at(-1)) await new Promise(requestAnimationFrame);
                counts.push(0);
            }
            window.fetch = realFetch;
            return counts;
        }"""
    )
    assert polls[0] == 0 < polls[1]


def test_a_lanes_death_shows_in_both(page, server):
    os.kill(server.lanes()["cpu:0"]["pid"], signal.SIGKILL)
    eventually(lambda: (lane := server.lanes()["cpu:0"])["restarts"] and lane["state"] == "ready")
    value = scrape(server)
    assert [value("abreast_lane_restarts_total", device=device) for device in ("cpu:0", "gpu")] == [1, 0]
    assert (
        value("abreast_lane_state", device="cpu:0", state="ready") == value("abreast_lane_state", device="cpu:0") == 1
    )
    wait_for_words(page, "#lanes", f": {server.lanes()['cpu:0']['last_error']}")


def test_it_works_under_a_proxys_prefix(page, server):
    asked = []

    def proxy(route):
        asked.append(path := route.request.url.removeprefix(server.url))
        reply = server.http.request(route.request.method, path[len("/robot") :], content=route.request.post_data_buffer)
        route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)

    page.route(f"{server.url}/**", proxy)
    page.goto(f"{server.url}/robot/")
    page.wait_for_selector("#status.good")
    drop(page, PICTURE)
    assert_boxes_frame_the_scene(page)
    assert [path for path in asked if not path.startswith("/robot/")] == []
