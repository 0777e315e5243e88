"""Every number in the report's sentences is in its tables, and the tables say no more than was measured."""

import re
from html import unescape
from pathlib import Path

import pytest

from service.models.profiles import Interval, load_profile
from service.telemetry.board import read_board
from service.telemetry.heat import Heat
from service.tools.report import capacity, charts
from service.tools.report.content import compose
from service.tools.report.page import render_page
from tests.boards import write_jetson
from tests.service.tools.profiler.modelled_machine import Machine, overheating
from tests.service.tools.report.examples import pair, profile, replica, server, staged, timing

SAMPLE = Path(__file__).resolve().parents[4] / "docs" / "sample-profile.json"
TIMES = "\N{MULTIPLICATION SIGN}"
NUMBER = re.compile(rf"(?<![\w:.,-])\d[\d,]*(?:\.\d+)?[%{TIMES}]?(?<!,)")
NO_FIGURES = re.compile(r"99% of requests on time|500 or 503|--seconds \d+|\(segment \d\)")
THREE = {"a@dla:0": (0.004, 30.0), "b@gpu": (0.002, 60.0), "c@gpu": (0.03, 5.0)}
HOT = Heat(temperatures_c={"gpu": 99.25, "cpu": 80}, throttled={"gpu": True, "cpu": False}, module_w=41.5)


@pytest.fixture(autouse=True)
def short_simulations(monkeypatch):
    for name, value in (("REQUESTS", 40), ("LEAST_ROUNDS", 4), ("HALVINGS", 2), ("MOST_REQUESTS", 12)):
        monkeypatch.setattr(capacity, name, value)


@pytest.fixture
def no_charts(monkeypatch):
    """They take most of the time."""
    for name in vars(charts).copy():
        if name.endswith("_chart"):
            monkeypatch.setattr(charts, name, lambda *_: "")


def text_of(markup):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def rows_of(markup):
    """Each as the text of its cells."""
    rows = re.findall(r"(?s)<tr>(.*?)</tr>", markup)
    return [[text_of(cell) for cell in re.findall(r"(?s)<t[hd]\b[^>]*>(.*?)</t[hd]>", row)] for row in rows]


def section(page, name):
    return re.search(rf'(?s)<section id="{name}">.*?</section>', page)[0]


def as_in_tables(sentence):
    sentence = re.sub(r"([\d.]+)% longer", lambda match: f"{1 + float(match[1]) / 100:.2f}{TIMES}", sentence)
    return NO_FIGURES.sub("", re.sub(r"([\d.]+) times(?! a second)", rf"\1{TIMES}", sentence))


def assert_sentences_match_tables(report):
    page = render_page(report)
    cells = " ".join(cell for row in rows_of(page) for cell in row)
    tabled = set(NUMBER.findall(cells))
    # The ends of a slowdown's interval are written without their sign.
    tabled |= {f"{end}{TIMES}" for ends in re.findall(rf"{TIMES} ([\d.]+)\N{{EN DASH}}([\d.]+)", cells) for end in ends}
    sentences = [(report.headline, ""), *((each.text, "") for each in report.findings)]
    sentences += [(f"{each.title}. {each.text}", each.toml or "") for each in report.advice]
    for sentence, toml in sentences:
        proposed = {f"{float(value):,g}" for value in re.findall(r"deadline_ms = (.*)", toml)}
        assert set(NUMBER.findall(as_in_tables(sentence))) - tabled - proposed == set(), sentence

    name = r"\S+(?: \(segment \d\))?(?: on \S+)?"
    opening = rf"({name}) runs in a mean of (\S+) ms alone and (\S+) ms beside (.+?) \(([\d.]+){TIMES}"
    found = re.findall(opening, " ".join(each.text for each in report.findings))
    assert len(found) == min(3, len(report.figures.victims) if report.figures else 0)
    for name, alone, together, others, slowdown in found:
        card = section(page, "timings").split('<div class="card">')[1:][
            [x.name for x in report.figures.replicas].index(name)
        ]
        rows = {
            row[0].split(" throttled")[0]: [cell.split(" ")[0] for cell in row[1:]]
            for row in rows_of(card.split("</table>")[0])
        }
        assert (rows["alone"][0], *rows[f"beside {others}"][::3]) == (alone, together, f"{slowdown}{TIMES}")
        assert float(together) / float(alone) == pytest.approx(float(slowdown), rel=0.015)  # three digits each
    return page


def pooled_means():
    """As release 0.1.0 wrote a noisy profile: its means divide to 2.08, and its slowdown is 1.78."""
    measured = pair((1.78, 1.1))
    slowed = measured.together[0].model_copy(
        update={"timing": timing(8.3), "slowdown": Interval(value=1.78, low=1.2, high=2.64)}
    )
    return measured.model_copy(update={"together": (slowed, measured.together[1])})


def with_runs(measured, runs):
    few = [mix.model_copy(update={"timing": mix.timing.model_copy(update={"runs": runs})}) for mix in measured.together]
    return measured.model_copy(update={"together": tuple(few)})


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize(("noise", "seed"), [(0, 0), *((noise, seed) for noise in (0.03, 0.2, 0.6) for seed in (1, 2))])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_on_noisy_profiles(noise, seed, count):
    machine = Machine(dict(list(THREE.items())[:count]), noise=noise, seed=seed, core_sharing=1.1)
    assert_sentences_match_tables(compose(machine.profile(seconds=4, repeats=3, counter=machine.counter), None))


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize(
    ("measured", "live"),
    [
        (pooled_means(), None),
        (with_runs(pair(), 1), None),
        (load_profile(SAMPLE), None),
        (staged(), None),
        (staged(deadline_ms=40, pipeline_ms=15), None),
        (staged(deadline_ms=9, pipeline_ms=None), None),
        (pair(first={"deadline_ms": 6.5, "rate_per_s": 200}, levels=(10, 25)), server(policy="turns")),
        (pair((1.005, 1.0), first={"deadline_ms": 5}), None),
        (profile([replica("a", "dla:0", 8, 20), replica("a", "gpu", 2, 50)], [(0, [1], 1.1), (1, [0], 1.3)]), None),
        (None, server(counts={"failed": 601, "invalid": 57, "abandoned": 1234}, lane={"restarts": 3}, heat=HOT)),
        (None, server(policy="fifo", counts={"late": 300, "dropped": 17, "deadline_ms": 3}, observed=(2.345, 1.051))),
        (None, server(counts={"refused": 212, "refusals": {"queue": 212}}, bandwidth={"outside_gbps": 40.44})),
    ],
)
def test_on_every_kind_of_finding_and_advice(measured, live):
    assert_sentences_match_tables(compose(measured, live))


def test_the_chart_has_the_opening_times_names_the_co_runner_and_marks_a_cut_whisker():
    measured = pooled_means()
    wild = measured.replicas[0].alone.model_copy(update={"p99_ms": Interval(value=5, low=1, high=90)})
    first = measured.replicas[0].model_copy(update={"alone": wild})
    report = compose(measured.model_copy(update={"replicas": (first, measured.replicas[1])}), None)
    assert f"4.00 ms alone and 7.12 ms beside resnet (1.78{TIMES}, but anywhere from 1.20" in report.findings[0].text
    yolo, resnet = (charts.timings_chart("key", report.figures, entry) for entry in report.figures.replicas)
    assert "alone: 4.00 ms" in yolo and "beside resnet: 7.12 ms" in yolo
    assert (yolo.count('class="cut"'), resnet.count('class="cut"')) == (1, 0)


@pytest.mark.usefixtures("no_charts")
class TestLabels:
    def test_traffic_that_has_faded_is_zero(self):
        page = render_page(compose(None, server(bandwidth={"own_gbps": 3.1e-39})))
        assert ["the server's models", "0", "estimated"] in rows_of(page)

    def test_a_prediction_that_live_timings_changed_says_so(self):
        page = render_page(compose(None, server(mix={"source": "measured", "believed": 1.1, "predicted": 1.31})))
        assert f"1.31{TIMES} corrected live 1.10{TIMES} from the profile" in text_of(page)

    def test_wide_intervals_give_no_share_of_dram(self):
        measured = pair((1.3, 1.0), per_gbps=0.001, width=0.15)
        report = compose(measured, None)
        assert report.figures.replicas[0].cause is None
        assert "too noisy to tell how much DRAM slows yolo" in " ".join(each.text for each in report.findings)
        cause = section(render_page(report), "cause")
        assert {row[2] for row in rows_of(cause) if row[0]} == {"too noisy to tell"}

    def test_loads_of_a_few_runs_give_none_either(self):
        measured = pair()
        loads = [
            each.model_copy(update={"timing": each.timing.model_copy(update={"runs": 3})}) for each in measured.loads
        ]
        assert compose(measured.model_copy(update={"loads": loads}), None).figures.replicas[0].cause_unknown == "noise"

    def test_no_headline_rests_on_one_run(self):
        assert compose(with_runs(pair(), 2), None).headline == "Too noisy to tell"
        assert compose(None, server(mix={"runs": 1})).headline == "Too few runs together to tell"
        assert compose(None, server(mix={"runs": 50})).headline == "yolo takes 30% longer beside resnet"

    def test_the_peak_is_never_below_a_load(self):
        rows = rows_of(render_page(compose(pair(levels=(80, 150)), None)))
        assert ["sustainable peak", "150", "measured"] in rows

    @pytest.mark.parametrize(
        ("demand_gbps", "hot_repeats", "words"),
        [
            (0, 4, f"is 1.00{TIMES}, so it is throttling and not contention"),
            (20, 4, f"is 1.20{TIMES}, which is contention"),
            (20, 6, "Too few repeats were free of that"),
        ],
    )
    def test_a_throttled_clock_is_told_from_contention(self, demand_gbps, hot_repeats, words):
        report = compose(overheating(demand_gbps, hot_repeats).profile(seconds=4), None)
        text = " ".join(each.text for each in report.findings)
        assert report.headline.endswith("with a throttled clock") and words in text and "DRAM" not in text
        assert "a run takes 12.0 mJ for a on dla:0 and 40.0 mJ for b on gpu" in text
        assert report.advice[0].title.startswith("Cool the board")
        assert_sentences_match_tables(report)

    @pytest.mark.parametrize(
        ("board", "rows", "titles"),
        [
            (
                {"locked": True},
                {"Board": "AGX Orin, JetPack 6.2, L4T 36.4.3", "Power mode": "MAXN", "DLA clock": "locked at 1600 MHz"},
                ["Run yolo on a second DLA core"],
            ),
            (
                {"part": "p3767-0001", "name": "NVIDIA Jetson Orin NX", "power_mode": 2},
                {"Board": "Orin NX 8GB", "Power mode": "MODE_30W", "Memory clock": "governed up to 3199 MHz"},
                ["Lock the clocks"],
            ),
            (
                {"as_root": False, "l4t": "36.3.0"},
                {"Board": "JetPack 6.0", "Memory clock": "unknown", "DLA clock": "unknown", "Throttling": "unknown"},
                ["Run yolo on a second DLA core", "Lock the clocks"],
            ),
        ],
    )
    def test_the_rows_and_advice_for_a_jetson(self, tmp_path, board, rows, titles):
        measured = pair((1.0, 1.0), first={"rate_per_s": 220}, board=read_board(write_jetson(tmp_path, **board)))
        report = compose(measured, None)
        shown = {row[0]: row[1] for row in rows_of(assert_sentences_match_tables(report))}
        assert [key for key, words in rows.items() if words not in shown[key]] == []
        assert (shown["idle"], [each.title for each in report.advice], report.cautions) == ("unknown", titles, ())
