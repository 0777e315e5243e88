import subprocess
import sys
import warnings
from pathlib import Path

import matplotlib
import pytest

from service.models.profiles import load_profile
from service.tools.report import capacity
from service.tools.report.content import compose
from service.tools.report.figures import work_out
from service.tools.report.findings import profile_findings
from service.tools.report.page import render_page
from tests.browser import chromium, visit
from tests.service.tools.report.examples import LAPTOP, ODD_NAME, pair, profile, replica, server

DOCS = Path(__file__).resolve().parents[4] / "docs"
NAMES = (f"{ODD_NAME}{'w' * 60}", "<b>模型</b> $x^$")
SECTIONS = ["timings", "matrix", "curves", "demand", "cause", "energy", "rates", "server", "machine", "advice"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def whole_report():
    """Every section, with markup in every text that comes from outside."""
    measured = pair(names=NAMES, first={"deadline_ms": 6.5, "priority": 1, "hardware": ODD_NAME})
    measured = measured.model_copy(update={"generator": ODD_NAME, "notes": (ODD_NAME,)})
    live = server(names=NAMES, bandwidth={"reason": ODD_NAME}, counts={"refused": 1, "refusals": {"<img src=y>": 1}})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("REQUESTS", 50), ("LEAST_ROUNDS", 10), ("HALVINGS", 2)):
            patch.setattr(capacity, name, value)
        return compose(measured, live)


@pytest.fixture(scope="module")
def whole_page(whole_report, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    with warnings.catch_warnings(), matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        warnings.filterwarnings("error", "Glyph")
        path.write_text(render_page(whole_report), encoding="utf-8")
    return path.as_uri()


def sections(tab):
    return tab.page.eval_on_selector_all("section", "all => all.map(each => each.id)")


def test_the_whole_page_opens_offline_and_names_stay_text(browser, whole_report, whole_page):
    with visit(browser, whole_page) as tab:
        page = tab.page
        assert sections(tab) == SECTIONS
        assert page.inner_text("h1") == f"{NAMES[0]} takes 25% longer beside {NAMES[1]}"
        assert page.title().startswith(NAMES[0])
        assert page.locator("img, script, h1 *, h3 b, svg b, [onerror]").count() == 0
        assert f"{NAMES[1]}, requests a second" in page.text_content("#rates svg")
        assert page.locator("#rates tbody td").count() == 4 * 3
        assert page.locator("pre").all_text_contents() == [each.toml for each in whole_report.advice]
        assert set(page.locator(".findings .basis").all_text_contents()) == {"measured", "estimated", "simulated"}
        assert "locked at 1300 MHz" in page.inner_text("#machine")
        assert page.locator(".caution").count() == 0

        ids = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
        targets = page.eval_on_selector_all(
            "use, [clip-path]", "all => all.map(each => each.getAttribute('href') ?? each.getAttribute('clip-path'))"
        )
        assert page.locator("svg").count() == 7
        assert len(ids) == len(set(ids))
        assert targets and {target.strip("url()").lstrip("#") for target in targets} <= set(ids)
        assert (tab.errors, tab.outside) == ([], [])


def test_it_fits_a_phone_follows_dark_mode_and_prints_light(browser, whole_page):
    def brightness(selector, colour):
        text = tab.page.eval_on_selector(selector, f"each => getComputedStyle(each).{colour}")
        return int(text.removeprefix("rgb(").split(",")[1])

    with visit(browser, whole_page, width=360, dark=True) as tab:
        assert not tab.scrolls_sideways()
        assert brightness("body", "backgroundColor") < 50 and brightness("svg text", "fill") > 150
        assert tab.page.locator("svg text").first.bounding_box()["height"] >= 10
        tab.page.emulate_media(media="print")
        assert brightness("body", "backgroundColor") == 255 and brightness("svg text", "fill") < 120


@pytest.mark.parametrize(
    ("measured", "live", "shown", "phrases"),
    [
        (
            profile([replica("a", "cpu:0", 2, 9, hardware="a laptop's CPU", demand_source="estimate")], board=LAPTOP),
            None,
            ["timings", "curves", "demand", "cause"],
            ["This is not a Jetson, and no DLA ran. The figures hold for a laptop's CPU only.", "9.00\testimated"],
        ),
        (
            pair((1.0, 1.0), levels=(), first={"stand_in": True, "deadline_ms": 1}, board=LAPTOP),
            None,
            ["timings", "matrix", "curves", "demand", "rates"],
            ["No contention beyond noise", "no load points", "Stand-ins ran in place of dla:0.", "No rate can be held"],
        ),
        (None, server(), ["server"], ["outside traffic\tunknown", "Nothing in these figures calls for a change."]),
    ],
    ids=["one model", "no load points", "a server alone"],
)
def test_a_page_has_only_the_sections_that_it_has_figures_for(browser, tmp_path, measured, live, shown, phrases):
    (tmp_path / "report.html").write_text(render_page(compose(measured, live)), encoding="utf-8")
    with visit(browser, (tmp_path / "report.html").as_uri(), width=360) as tab:
        assert sections(tab) == [*shown, "machine", "advice"]
        text = tab.page.inner_text("main")
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert (tab.errors, tab.outside, tab.scrolls_sideways()) == ([], [], False)


def test_the_sample_in_the_docs_is_that_of_the_sample_profile(browser):
    figures = work_out(load_profile(DOCS / "sample-profile.json"))
    with visit(browser, (DOCS / "sample-report.html").as_uri(), width=360) as tab:
        text = tab.page.inner_text("main")
        assert tab.page.eval_on_selector_all(".scroll", "all => all.every(box => box.scrollWidth <= box.clientWidth)")
        assert (tab.errors, tab.outside) == ([], [])
    expected = [*(each.text for each in profile_findings(figures, None)), *(each.hardware for each in figures.replicas)]
    assert [phrase for phrase in expected if phrase not in text] == [], "remake it as docs/reports.md says"


def test_a_profile_of_other_models_than_the_servers_is_called_so():
    report = compose(profile([replica("yolo", "dla:0", 4, 20, precision="int8")]), server())
    assert report.cautions == (
        "The profile does not describe this server: resnet@gpu was not profiled; yolo@dla:0 has another precision.",
    )


def test_the_server_does_not_import_the_plotting_library():
    code = "import sys, service.cli.main, service.api.app; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
