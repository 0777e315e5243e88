"""The dashboard and /docs tell the truth when things go wrong. The server is behind a proxy's path, and has a key."""

import base64
import itertools
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from service.telemetry.counters_file import Counters, write_counters
from service.telemetry.heat import Heat
from tests.browser import chromium, visit
from tests.scenes import PICTURE, SCENE, shapes_table
from tests.servers import eventually, serving
from tests.service.api.pages import answering, proxy, wait_for_words

KEY = "first"
CONFIG = f"[limits]\nmax_body_mb = 1\n{shapes_table('shapes', 'cpu:0')}"
HEIGHT, WIDTH = SCENE.image.shape[:2]


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    return tmp_path_factory.mktemp("counters") / "counters.json"


@pytest.fixture(scope="module")
def server(counters):
    with serving(
        config=CONFIG, env={"ABREAST_API_KEY": KEY, "ABREAST_COUNTERS": counters}, headers={"x-api-key": KEY}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def front(server):
    with proxy(server.url) as front:
        yield front


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def tab(browser, front):
    with visit(browser, front.url, http_credentials={"username": "", "password": KEY}, has_touch=True) as tab:
        yield tab


@pytest.fixture
def page(tab):
    wait_for_words(tab.page, "#status", "live")
    yield tab.page
    errors, tab.errors[:] = [error for error in tab.errors if "Failed to load resource" not in error], []
    assert (errors, tab.outside) == ([], [])


def made_up_news(server):
    news = server.http.get("/dashboard/news").json()
    news["seen"].update(server=f"made up at {time.monotonic()}", runs=0)
    return news | {"runs": [], "seconds": []}


def choose(page, data=PICTURE, name="a.jpg"):
    page.evaluate("document.getElementById('answer').replaceChildren()")
    page.set_input_files("#file", {"name": name, "mimeType": "image/jpeg", "buffer": data})


def show(page, server, **result):
    """The page's drawing of a reply that holds this result."""
    reply = server.infer("shapes", PICTURE).json()
    del reply["detections"]
    with answering(page, lambda route: route.fulfill(json=reply | result), "infer"):
        choose(page)
        wait_for_words(page, "#answer", "on cpu:0")


def rectangles(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map((each) => each.getBoundingClientRect().toJSON())")


def test_damaged_images_count_against_on_time(page, server):
    assert [server.infer("shapes", PICTURE[:2000]).status_code for _ in range(29)] == [400] * 29
    assert server.infer("shapes", PICTURE).status_code == 200
    wait_for_words(page, ".endings", "29 invalid")
    wait_for_words(page, ".model .figures dd.hot", re.compile("^3%$"))
    page.wait_for_selector(".model path.fill.tone-0[d*=M]", state="attached")


def test_every_ending_is_shown(page, server):
    news = made_up_news(server)
    counts = news["contention"]["models"][0]
    outcomes = dict(
        zip(("on_time", "late", "dropped", "abandoned", "invalid", "failed"), (1, 2, 3, 4, 5, 6), strict=True)
    )
    counts.update(outcomes, refusals={"queue": 79})
    second = {"outcomes": outcomes | {"refused": 79}, "refusals": {"queue": 79}, "p50_ms": 1, "p99_ms": 1}
    common = {"ended_s": news["now_s"], "length_s": 1, "measured_gbps": None, "own_gbps": 0, "busy": {}}
    news["seconds"] = [common | {"models": {"shapes": second}}]
    with answering(page, lambda route: route.fulfill(json=news)):
        wait_for_words(page, ".endings", "4 abandoned by the client")
        assert sum(map(int, re.findall(r"\d+", page.inner_text(".endings")))) == 100
        assert page.locator(".model .figures dd").nth(1).inner_text() == "1%"


def test_the_chart_shows_deadlines_that_requests_bring(page, server):
    assert "deadline 60 s" in page.inner_text(".model .legend")
    assert [server.infer("shapes", PICTURE, deadline_ms=ms).status_code for ms in (0.5, 0.5)] == [429, 429]
    wait_for_words(page, ".model .legend", "requests' own deadlines: 0.5 ms to 60 s")
    assert "M" in page.get_attribute(".model path.deadline", "d")


def test_a_tap_or_a_key_marks_the_nearest_run_and_freezes_the_timeline(page, server):
    news = made_up_news(server) | {"now_s": 1000.5}
    news["runs"] = [
        ["shapes", "cpu:0", 1000_000_000 + at, length, 0, False]
        for at, length in ((0, 100), (3000, 200), (100_000, 9000))
    ]
    page.select_option("#span", "200")
    with answering(page, lambda route: route.fulfill(json=news)):
        wait_for_words(page, "#timeline-summary", "runs in 200 ms")
        news["runs"] = []
        page.evaluate("scrollTo(0, 0)")
        (runs,) = rectangles(page, "#runs .run")
        pixels_a_ms = runs["width"] / 109
        for at_ms, start_ms, words in ((-2, 0, "0.1 ms"), (1.2, 0, "0.1 ms"), (2, 3, "0.2 ms")):
            page.touchscreen.tap(runs["x"] + at_ms * pixels_a_ms, runs["y"] + 5)
            assert f"ran for {words}" in page.inner_text("#timeline-summary")
            (mark,) = rectangles(page, "#runs .marked")
            assert mark["left"] < runs["x"] + start_ms * pixels_a_ms < mark["right"] < mark["left"] + 9
        assert page.inner_text("#frozen").startswith("frozen at ")
        for key, words in (("ArrowRight", "9 ms"), ("ArrowRight", "9 ms"), ("ArrowLeft", "0.2 ms")):
            page.press("#runs", key)
            assert f"ran for {words}" in page.inner_text("#timeline-summary")
        page.press("#runs", "Escape")
        assert not page.is_visible("#frozen") and page.locator(".marked").count() == 0


def test_a_file_that_cannot_be_sent_gets_its_real_cause_with_no_upload(page, tmp_path):
    uploads = []
    with answering(page, uploads.append, "infer"):
        choose(page, bytes(3 << 20), "big.jpg")
        wait_for_words(page, "#answer", "big.jpg is 3 MB, and the server takes 1 MB")

        (tmp_path / "photos").mkdir()
        (place,) = rectangles(page, "#drop")
        drag = {"x": place["x"] + 9, "y": place["y"] + 9}
        drag["data"] = {"items": [], "files": [str(tmp_path / "photos")], "dragOperationsMask": 1}
        devtools = page.context.new_cdp_session(page)
        for kind in ("dragEnter", "dragOver", "drop"):
            devtools.send("Input.dispatchDragEvent", {"type": kind, **drag})
        wait_for_words(page, "#answer", "photos is a folder")

        # A file that changes between the choice and the reading: another input holds it meanwhile.
        (tmp_path / "a.jpg").write_bytes(PICTURE)
        page.evaluate("document.body.append(Object.assign(document.createElement('input'), {type: 'file', id: 'x'}))")
        page.set_input_files("#x", tmp_path / "a.jpg")
        page.evaluate("x.files[0].arrayBuffer().then(() => 0)")
        (tmp_path / "a.jpg").unlink()
        page.evaluate("file.files = x.files; file.dispatchEvent(new Event('change')); x.remove()")
        wait_for_words(page, "#answer", "a.jpg cannot be read. It has changed")
    assert uploads == []


def test_a_changed_file_can_still_be_sent_to_another_model(page, tmp_path):
    (tmp_path / "a.jpg").write_bytes(PICTURE)
    page.set_input_files("#file", tmp_path / "a.jpg")
    wait_for_words(page, "#answer", "found 5 objects")
    (tmp_path / "a.jpg").unlink()
    page.evaluate("answer.replaceChildren(); model.dispatchEvent(new Event('change'))")
    wait_for_words(page, "#answer", "found 5 objects")


def test_a_hung_server_is_called_so_and_an_upload_gives_up(page, server):
    # Timeouts end when the test says, and not by the clock.
    page.evaluate(
        """() => {
            window.timeouts = [];
            window.realTimeout = AbortSignal.timeout;
            AbortSignal.timeout = (ms) => timeouts[timeouts.push({ ms, end: new AbortController() }) - 1].end.signal;
        }"""
    )
    expire = "(most) => timeouts.filter(({ ms }) => ms <= most).forEach(({ end }) => end.abort())"
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        choose(page)
        wait_for_words(page, "#answer", "Sending a.jpg")
        eventually(lambda: page.evaluate(expire, 5000) or "not answered for 5 s" in page.inner_text("#answer"))
        page.evaluate(expire, 90_000)
        wait_for_words(page, "#answer", "a.jpg: The server has not answered for 90 s")
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
        page.evaluate("() => { AbortSignal.timeout = realTimeout }")


def test_a_crowded_picture_has_readable_labels_and_all_its_rows(page, server):
    corners = np.random.default_rng(0).random((80, 2)) * [WIDTH / 2, HEIGHT / 2]
    found = [
        {"box": [x, y, x + 90, y + 60], "label": f"thing {rank}", "score": 0.9, "class_id": rank}
        for rank, (x, y) in enumerate(corners.tolist())
    ]
    show(page, server, detections=found)
    assert page.locator("#answer tbody tr").count() == 80
    labels, (frame,) = rectangles(page, ".label:not(.crowded)"), rectangles(page, "#frame")
    assert 20 < len(labels) < 80
    for a, b in itertools.combinations(labels, 2):
        assert min(a["right"] - b["left"], b["right"] - a["left"], a["bottom"] - b["top"], b["bottom"] - a["top"]) < 0.1
    assert all(frame["left"] <= each["left"] and frame["top"] <= each["top"] for each in labels)
    on_top = """all => all.every((label) => {
        const { x, y, width } = label.getBoundingClientRect();
        return [2, width / 2, width - 2].every((across) => document.elementFromPoint(x + across, y + 8) === label);
    })"""
    page.locator("#frame").scroll_into_view_if_needed()
    assert page.eval_on_selector_all(".label:not(.crowded)", on_top)
    hidden = page.locator(".label.crowded").first
    page.locator("#answer tbody tr").nth(int(hidden.get_attribute("data-rank"))).focus()
    assert hidden.is_visible()


def test_masks_and_key_points_are_drawn_where_they_are(page, server):
    y, x = np.indices((HEIGHT, WIDTH))
    mask = (abs(np.hypot(x - 200, y - 150) - 80) < 25) | (abs(x - 400) < 3) | (x + y < 4)
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    points = [[20 + 10 * index, 300 - 5 * index, 0.1 if index == 16 else 0.9] for index in range(17)]
    detection = {"box": [0, 0, 410, HEIGHT], "label": "ring", "score": 0.9, "class_id": 0, "keypoints": points}
    show(
        page, server, detections=[detection | {"mask": {"size": encoded["size"], "counts": encoded["counts"].decode()}}]
    )
    probes = [*np.random.default_rng(0).integers(0, [WIDTH, HEIGHT], (400, 2)).tolist(), [0, 0], [400, HEIGHT - 1]]
    filled = page.eval_on_selector(
        ".mask", "(mask, all) => all.map(([x, y]) => mask.isPointInFill(new DOMPoint(x + 0.5, y + 0.5)))", probes
    )
    assert filled == [bool(mask[y, x]) for x, y in probes]
    (frame,), (joints,) = rectangles(page, "#frame"), rectangles(page, ".joints")
    corners = (
        np.array([joints["left"], joints["top"], joints["right"], joints["bottom"]]) - [frame["x"], frame["y"]] * 2
    )
    np.testing.assert_allclose(corners * WIDTH / frame["width"], [20, 225, 170, 300], atol=1)
    assert page.get_attribute(".limbs", "d").count("L") == 15  # all but the one to the unseen ankle


def test_a_models_own_outputs_are_drawn(page, server):
    maps = np.zeros((1, 2, 3, 4))
    maps[0, :, 1, 2], maps[0, 0, 0, 0] = 4, -4
    outputs = {"<b>maps": {"shape": maps.shape, "data": maps.ravel().tolist()}}
    show(page, server, outputs=outputs | {"vector": {"shape": [1, 4], "data": [0.25, None, 1, 0]}})
    text = page.inner_text("#answer").replace("\N{MULTIPLICATION SIGN}", "x")
    assert "<b>maps 1x2x3x4" in text and "from -4 to 4" in text and "from 0 to 1; 1 value not finite" in text
    pixels = page.eval_on_selector(".output canvas", "(map) => [...map.getContext('2d').getImageData(0, 0, 4, 3).data]")
    np.testing.assert_allclose(np.reshape(pixels, (3, 4, 4))[..., 3], 255 * abs(maps[0].mean(0)) / 4, atol=1)
    assert page.is_visible("#frame canvas")


def test_heat_and_power_reach_the_metrics_and_the_page(page, server, counters):
    """By the counters file, and with no temperature, since this machine may have sensors of its own."""
    heat = Heat(throttled={"gpu": True}, rails_w={"<b>IN": 14.5}, module_w=14.5, overcurrent_events=7)
    assert "\nabreast_module_power_watts " not in server.http.get("/metrics").text

    def is_shown():
        write_counters(counters, Counters(written_at=time.time(), heat=heat))
        metrics = server.http.get("/metrics").text
        wait_for_words(page, "#status", "live")
        return (
            "gpu" in page.inner_text("#faults")
            and "\nabreast_module" in metrics
            and (metrics, page.inner_text("#heat"))
        )

    metrics, card = eventually(is_shown)
    assert {
        "abreast_module_power_watts 14.5",
        'abreast_rail_power_watts{rail="<b>IN"} 14.5',
        'abreast_throttled{part="gpu"} 1.0',
        "abreast_overcurrent_events_total 7.0",
    } <= set(metrics.splitlines())
    assert "gpu throttled" in card and "<b>IN 14.5 W" in card
    counters.unlink()
    eventually(lambda: wait_for_words(page, "#status", "live") or not page.inner_text("#faults"))


def test_a_failed_reload_leaves_a_notice_until_one_succeeds(page, server):
    config = Path(server.http.get("/v1/contention").json()["origin"]["config"])
    config.write_text(f'{CONFIG}"<b>" = 1')
    assert server.http.post("/v1/reload").status_code == 409
    wait_for_words(page, "#cautions", "<b> is not a known key")
    config.write_text(CONFIG)
    assert server.http.post("/v1/reload").json()["unchanged"] == ["shapes"]
    page.locator("#cautions", has_text="reload").wait_for(state="detached")


def test_a_lanes_death_leaves_a_notice_with_its_time_until_it_is_dismissed(page, server):
    before = time.time()
    os.kill(server.lanes()["cpu:0"]["pid"], signal.SIGKILL)
    lane = eventually(lambda: (lane := server.lanes()["cpu:0"])["restarts"] and lane["state"] == "ready" and lane)
    assert before <= lane["last_error_at"] <= time.time()
    when = time.strftime("%H:%M:%S", time.localtime(lane["last_error_at"]))
    wait_for_words(page, "#faults", f"{when}, and has been started again. Cause: {lane['last_error']}")
    assert "cpu:0 (shapes) failed at" in page.inner_text("#faults")
    page.click("#faults button")

    news = made_up_news(server)
    news["contention"]["policy"] = "turns"
    with answering(page, lambda route: route.fulfill(json=news)):
        wait_for_words(page, "#about", "policy turns")
        assert page.inner_text("#faults") == ""
        news["contention"]["lanes"][0]["state"], news["models"][0]["ready"] = "down", False
        wait_for_words(page, "#faults", "shapes has no lane left")
        assert "is down and being started again" in page.inner_text("#faults")


def test_after_a_restart_with_a_new_key_the_page_asks_once_for_it(browser, server):
    new_key = "zweiter Schlüssel 鍵"
    with (
        serving(config=CONFIG, env={"ABREAST_API_KEY": new_key}, ready_within=None) as restarted,
        proxy(server.url) as front,
        visit(browser, front.url.replace("//", f"//:{KEY}@")) as tab,
    ):
        page = tab.page
        wait_for_words(page, "#status", "live")
        front.upstream = restarted.url
        wait_for_words(page, "#trouble", "The key was refused")
        page.keyboard.type(new_key[:5])
        polls = len(front.challenges)
        eventually(lambda: wait_for_words(page, "#status", "key refused") or len(front.challenges) > polls + 1)
        page.keyboard.type(f"{new_key[5:]}\n")
        wait_for_words(page, "#status", "live")
        assert not page.is_visible("#key-form")
        assert set(front.challenges) == {'Bearer realm="Abreast"'}, "with Basic, the browser would prompt too"


def test_a_browser_gets_errors_as_pages(browser, front, page, server):
    with visit(browser, front.url, http_credentials={"username": "", "password": "wrong"}) as stranger:
        assert stranger.page.inner_text("h1") == "The key was refused"
        assert "as the password" in stranger.page.inner_text("body")
    accept = "text/html,application/xhtml+xml"
    assert "GET /&lt;b&gt;" in server.http.get("/<b>", headers={"accept": accept}).text


def test_the_docs_work_behind_a_proxy_and_their_examples_are_true(browser, front, server):
    credentials = {"username": "", "password": KEY}
    with visit(browser, f"{front.url}docs", http_credentials=credentials) as tab:
        route = tab.page.locator(".opblock", has=tab.page.locator('[data-path="/v2/models/{name}/infer"]'))
        route.locator(".opblock-summary-control").click()
        route.locator(".try-out__btn").click()
        for status, code in {
            400: "damaged_image",
            401: "unauthorized",
            404: "unknown_model",
            504: "deadline_missed",
        }.items():
            assert f'"{code}"' in route.locator(f'tr[data-code="{status}"]').inner_text()
        route.locator('input[placeholder="name"]').fill("shapes")
        body = route.locator("textarea")
        body.fill(body.input_value().replace("AN IMAGE FILE IN BASE64", base64.b64encode(PICTURE).decode()))
        with tab.page.expect_response("**/robot/v2/models/shapes/infer") as answer:
            route.locator(".execute").click()
        assert answer.value.status == 200
        assert (tab.errors, tab.outside) == ([], [])
