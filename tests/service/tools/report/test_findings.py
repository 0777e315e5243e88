import pytest

from service.tools.report import words
from service.tools.report.content import headline
from service.tools.report.figures import work_out
from service.tools.report.findings import profile_findings
from service.tools.report.server_findings import server_findings
from tests.service.tools.profiler.modelled_machine import Machine
from tests.service.tools.report.examples import LAPTOP, pair, profile, replica, server


def opening(measured):
    figures = work_out(measured)
    return headline(figures, None, None), {each.text: each.basis for each in profile_findings(figures, None)}


def test_the_worst_slowdown_comes_first_with_its_cause_and_its_cost():
    title, findings = opening(pair(first={"deadline_ms": 6.5}))
    assert title == "yolo takes 25% longer beside resnet"
    assert findings == {
        "yolo runs in a mean of 4.00 ms alone and 5.00 ms beside resnet (1.25\N{MULTIPLICATION SIGN}). "
        "resnet runs in a mean of 2.00 ms alone and 2.20 ms beside yolo (1.10\N{MULTIPLICATION SIGN}). "
        "Running at once still does 1.71 times the work of taking turns.": "measured",
        "DRAM is the main cause: the demand of resnet, 50.0 GB/s, explains all of the slowdown of yolo.": "estimated",
        "The slowdown costs yolo its deadline of 6.5 ms: "
        "a whole request takes 6.10 ms alone and 7.12 ms together, at p99.": "estimated",
    }


@pytest.mark.parametrize(
    ("measured", "title", "phrase"),
    [
        (pair((1.0, 2.4)), "resnet takes 2.40 times as long beside yolo", "yolo is not slowed beyond noise"),
        (pair((2.0, 2.0)), "yolo takes 2.00 times as long beside resnet", "gains little or nothing"),
        (pair((1.005, 1.0)), "No contention beyond noise", "rule out more than 1.02"),
        (pair((1.005, 1.0), width=0.001), "No contention beyond noise", "do not slow each other"),
        (pair((1.2, 1.0), width=0.25), "Too noisy to tell", "could hide up to 1.50"),
        (pair((0.8, 1.0)), "No contention beyond noise", "yolo even ran faster"),
        (pair(per_gbps=0), "yolo takes 25% longer beside resnet", "DRAM is not the main cause"),
        (pair(levels=(10, 25)), "yolo takes 25% longer beside resnet", "DRAM explains at least 53%"),
        (pair(levels=(10,), per_gbps=0), "yolo takes 25% longer beside resnet", "DRAM explains an unknown part"),
        (pair(board=LAPTOP), "yolo takes 25% longer beside resnet", "The device of resnet has memory of its own"),
        (pair(first={"deadline_ms": 5}), "yolo takes 25% longer beside resnet", "of 5 ms even alone"),
        (profile([replica("a", "gpu", 2, 9)]), "a takes 40% longer beside a load of 80.0 GB/s", "puts 100% of that"),
        (profile([replica("a", "gpu", 2, 9)], per_gbps=0), "No contention beyond noise", "80.0 GB/s, a is not slowed"),
        (profile([replica("a", "gpu", 2, 9)], levels=()), "a: measured alone only", "No other model ran"),
        (
            profile([replica("a", "gpu", 2, 9), replica("b", "gpu", 2, 9)], levels=()),
            "a and b: measured alone only",
            "share one device",
        ),
        (
            profile([replica("a", "dla:0", 2, 9), replica("a", "dla:1", 2, 9)], [(0, [1], 1.1), (1, [0], 1.0)]),
            "a on dla:0 takes 10% longer beside a on dla:1",
            "a on dla:1 is not slowed",
        ),
    ],
)
def test_the_opening_follows_the_figures(measured, title, phrase):
    found_title, findings = opening(measured)
    assert found_title == title
    assert phrase in " ".join(findings)


def test_with_no_load_points_no_cause_is_named():
    assert "DRAM" not in " ".join(opening(pair(levels=()))[1])


def test_what_the_control_causes_too_is_not_put_down_to_dram():
    only_cores = work_out(pair(per_gbps=0, control=1.3))["yolo@dla:0"]
    assert (only_cores.load_dram_share, only_cores.cause.dram_share) == (0, 0)
    half = work_out(pair(control=1.4))["yolo@dla:0"]  # 1.4 by the control, and 1.4 again by 80 GB/s
    assert half.load_dram_share == 0.5
    assert [half.curve[0], half.curve[-1]] == [(0, 1.4), (80, pytest.approx(1.96, abs=0.01))]


def test_the_profilers_own_output_gives_back_the_modelled_cause():
    machine = Machine({"a@dla:0": (0.004, 10), "b@gpu": (0.002, 30)}, core_sharing=1.1)
    figures = work_out(machine.profile(counter=machine.counter))
    assert headline(figures, None, None) == "a takes 30% longer beside b"
    assert figures["a@dla:0"].cause.dram_share == pytest.approx(1, abs=0.02)
    assert figures["a@dla:0"].load_dram_share == pytest.approx(0.78, abs=0.02)  # ln 1.4 / ln 1.54
    assert (figures.demand_gbps, figures.demand_basis) == (pytest.approx(40, abs=0.5), "measured")


def test_demand_counts_one_model_a_device_and_no_memory_of_a_graphics_card():
    replicas = [replica("a", "cpu:0", 2, 5), replica("b", "cpu:0", 2, 7, demand_source="estimate")]
    figures = work_out(profile([*replicas, replica("c", "gpu", 1, 900)], board=LAPTOP))
    assert (figures.drawing, figures.demand_gbps, figures.demand_basis) == (("b@cpu:0",), 7, "estimated")


@pytest.mark.parametrize(
    ("observed", "title"),
    [
        ((1.3, 1.02), "yolo takes 30% longer beside resnet"),
        ((1.04, None), "No contention beyond noise"),
        ((None, None), "No two models have run together on this server yet"),
    ],
)
def test_a_server_alone(observed, title):
    live = server(observed=observed, counts={"offered": 1034, "refused": 30, "dropped": 4})
    assert headline(None, live, None) == title
    assert (
        "1,996 of 2,034 requests on time. Of the rest, 4 were late, 4 were dropped and 30 were refused."
        in [*server_findings(live)][-1].text
    )


def test_figures_are_written_plainly():
    assert [words.number(value) for value in (0, 0.000123, 9.996, 12.34, 123456.7)] == [
        *("0", "0.000123", "10.0", "12.3", "123,457")
    ]
    assert [words.setting(value) for value in (0, 6.5, 1000, 100.0)] == ["0", "6.5", "1,000", "100"]
    assert [words.percent(share) for share in (0, 0.015, 0.25, 0.996, 0.99999)] == [
        "0%",
        "1.5%",
        "25%",
        "99.6%",
        "100%",
    ]
    assert [words.round_up(value) for value in (0.111, 8.2, 8.21, 991)] == [0.12, 8.2, 8.3, 1000]
    assert [words.round_down(value) for value in (0, 0.29, 46.69, 3029)] == [0, 0.29, 46.6, 3020]
