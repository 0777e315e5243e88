"""`abreast plan`, on invented profiles."""

import json
import random
from functools import partial

import pytest
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cameras.turns import Turns
from service.cli.main import app
from service.models.profiles import Batch, load_profile, profile_path
from service.tools.planning import trials
from service.tools.planning.answer import CameraPlan
from service.tools.planning.senders import arrivals
from service.tools.planning.site import VideoSource, Workload
from service.tools.report.content import compose
from tests.service.tools.planning.sites import NO_HOST, camera, model_table, write_site
from tests.service.tools.report.examples import LAPTOP, ODD_NAME, ORIN, replica, timing
from tests.service.tools.report.test_numbers import assert_sentences_match_tables

YOLO = model_table("yolo")
ON_DLA = replica("yolo", "dla:0", 22, 20)  # at 10 frames a second, 4.5 cameras fill it
GATE = camera(fps=10, deadline_ms=300)
PIPELINE = '[pipelines.cars]\ndetector = "yolo"\ndeadline_ms = 400\ncrops = [{ model = "kind" }]\n'


@pytest.fixture(autouse=True)
def short_trials(monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "JOBS", 300)
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path / "home"))


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def plan(tmp_path):
    def planned(tables, replicas, *flags, **options):
        config, stored = write_site(tmp_path, tables, replicas, **options)
        return CameraPlan.model_validate_json(run("plan", config, "--profile", stored, "--json", *flags))

    return planned


def limit(answer):
    return answer.most_cameras, answer.bottleneck.resource, answer.bottleneck.device


def test_a_dla_core_runs_out(plan):
    answer = plan(YOLO + GATE, [ON_DLA])
    assert (answer.headline, limit(answer)) == ("1 camera fits, with room for 3 more", (4, "dla", "dla:0"))
    assert [each.devices["dla:0"] for each in answer.usage] == pytest.approx([0.22, 0.88], abs=0.03)


def test_a_long_deadline_does_not_hide_a_queue_that_grows(plan):
    """Five cameras need 102% of the device, and would lose their first frame long after a simulation's end."""
    assert plan(YOLO + camera(fps=10, deadline_ms=60_000), [replica("yolo", "dla:0", 20.4, 20)]).most_cameras == 4


def test_random_phases_cost_cameras_that_the_servers_turns_keep(plan):
    tables = YOLO + camera(fps=10, deadline_ms=36)
    spread, unrelated = (plan(tables, [ON_DLA], "--source-fps", fps, *NO_HOST).most_cameras for fps in (1000, 10))
    assert (spread, unrelated) == (4, 1)


def test_a_model_with_a_min_rate_and_no_camera_is_served(plan):
    tables = YOLO + model_table("other", "min_rate = 20", "priority = 9") + GATE
    replicas = [ON_DLA, replica("other", "dla:0", 22, 20)]
    assert plan(tables, replicas).most_cameras == 2
    answer = plan(tables, replicas, "--rate", "other=50")
    assert (answer.headline, answer.bottleneck.cameras) == ("No camera fits", 0)


def test_a_model_that_nothing_calls_must_be_served_too_unless_the_user_says_so(plan):
    site = partial(plan, YOLO + model_table("other", "deadline_ms = 5") + GATE, [ON_DLA, replica("other", "gpu", 9, 1)])
    answer = site()
    assert (answer.fits, answer.bottleneck.resource, answer.bottleneck.unserved) == (
        False,
        "deadline",
        ("models.other",),
    )
    assert site("--rate", "other=0").fits


def test_crops_grow_with_cameras_and_shrink_with_tracking(plan):
    batches = [Batch(inputs=16, timing=timing(28), demand_gbps=5, demand_source="estimate")]
    replicas = [replica("yolo", "dla:0", 15, 5), replica("kind", "gpu", 7, 5, crop_ms=0.1)]
    tables = YOLO + model_table("kind") + PIPELINE
    assert limit(plan(tables + camera(model="cars", fps=5), replicas, "--crops", 8)) == (3, "gpu", "gpu")
    tracked = plan(tables + camera(model="cars", fps=10, track=True), replicas, "--crops", "kind=8")
    assert limit(tracked) == (6, "dla", "dla:0")
    replicas[1] = replicas[1].model_copy(update={"batches": tuple(batches)})
    assert plan(tables + camera(model="cars", fps=5), replicas, "--crops", "cars=8").most_cameras >= 6


def test_crowds_need_more_time_than_the_same_number_in_every_frame(plan):
    replicas = [replica("yolo", "dla:0", 15, 5), replica("kind", "gpu", 7, 5, crop_ms=0.1)]
    tables = YOLO + model_table("kind") + PIPELINE + camera(model="cars", fps=1, deadline_ms=80)
    site = partial(plan, tables, replicas, "--crops", 4, "--source-fps", 1, "--crop-spread")
    assert site("fixed").fits and not site("crowds").fits


def test_a_models_later_segments_count(plan):
    later = partial(replica, segment_of="yolo", prepare_ms=0)
    replicas = [replica("yolo", "dla:0", 5, 1), later("yolo (segment 3)", "gpu", 28, 1)]
    assert limit(plan(YOLO + GATE, replicas)) == (3, "gpu", "gpu")


@pytest.mark.parametrize(
    ("admission", "slowdown", "expected"),
    [("", 1.0, (9, "dla")), ("", 1.9, (4, "dram")), ('policy = "turns"', 1.0, (4, "turns"))],
)
def test_devices_that_get_in_each_others_way(plan, admission, slowdown, expected):
    replicas = [ON_DLA, replica("yolo", "dla:1", 22, 20)]
    pairs = [(0, [1], slowdown), (1, [0], slowdown)]
    assert limit(plan(f"[admission]\n{admission}\n{YOLO}{GATE}", replicas, pairs=pairs))[:2] == expected


@pytest.mark.parametrize(
    ("flags", "frame_ms", "expected"),
    [
        (("--decode-ms", 19, "--cores", 2), (), (2, "cpu")),  # 0.57 of a core each, and 0.03 besides
        (("--front-ms", 30), (), (2, "front")),
        (("--decode-ms", 30), (), (0, "decoder")),
        (("--cores", 1, "--size", "2000x1500", *NO_HOST), ((1, 10), (2, 20)), (2, "cpu")),  # 30 ms a frame
    ],
)
def test_the_host_runs_out(plan, flags, frame_ms, expected):
    replicas = [replica("yolo", "dla:0", 2, 20, frame_ms=frame_ms)]
    assert limit(plan(YOLO + GATE, replicas, *flags))[:2] == expected


def test_suggested_deadlines_make_a_site_fit(plan):
    def site(deadline_ms):
        cameras = "".join(camera(f"c{n}", deadline_ms=deadline_ms) for n in range(3))
        return plan(YOLO + cameras, [ON_DLA], "--source-fps", 10)

    tight = site(35)
    (row,) = tight.deadlines
    assert (tight.fits, tight.more_cameras, tight.deadline_cameras) == (False, -2, 3)
    assert 2 * 22 < row.suggested_ms < 6 * 22 and site(row.suggested_ms).fits


def test_no_deadline_is_suggested_for_more_than_a_device_can_do(plan):
    answer = plan(YOLO + "".join(camera(f"c{n}", fps=10) for n in range(6)), [ON_DLA])
    assert (answer.headline, answer.deadline_cameras) == ("6 cameras do not fit: there is room for 4", 4)
    assert answer.findings[-1] == "Longer deadlines do not help."


def test_where_longer_deadlines_help_only_some_it_says_how_many(plan):
    answer = plan(YOLO + "".join(camera(f"c{n}", deadline_ms=35) for n in range(6)), [ON_DLA], "--source-fps", 10)
    assert answer.findings[1].startswith("It is not full")
    assert (answer.most_cameras, answer.findings[2]) == (
        1,
        "With the suggested deadlines, there is room for 4 cameras.",
    )


def test_further_cameras_are_like_the_one_that_is_named(plan):
    site = partial(plan, YOLO + camera("slow", fps=5) + camera("fast", fps=17), [ON_DLA])
    assert [site(*flags).more_cameras for flags in (("--like", "slow"), (), ("--like", "fast"))] == [4, 2, 1]


def test_without_cameras_it_plans_for_the_first_detector_and_stops_somewhere(plan, monkeypatch):
    monkeypatch.setattr("service.tools.planning.answer.MOST_CAMERAS", 5)
    answer = plan(model_table("kind") + YOLO, [replica("kind", "gpu", 2, 1), ON_DLA], "--source-fps", 1)
    assert (answer.headline, answer.bottleneck) == ("There is room for at least 5 cameras", None)
    assert [row.model for row in answer.deadlines] == ["yolo", "kind"]


def test_a_simulated_camera_takes_the_frames_that_a_real_one_would():
    workload = Workload((), None, 7, 0, 1, VideoSource(25, True, 0, 0))
    chance = random.Random()
    chance.random = iter([0.3, *[0.0] * 1000]).__next__
    turns, frames = Turns(1 / 7, 0.4), [(0.3 + n) / 25 for n in range(-50, 100)]
    taken = [at for at in frames if turns.takes(at) and at > 0]
    assert list(arrivals(workload, 0.4, 4, chance)) == pytest.approx(taken)


class TestInputs:
    @pytest.fixture
    def site(self, tmp_path):
        secret = 'user = "a"\npassword_file = "absent"\n'
        return write_site(
            tmp_path, YOLO + camera(fps=30) + secret + f'[mqtt]\nurl = "mqtt://192.0.2.9"\n{secret}', [ON_DLA]
        )

    def test_it_needs_no_other_file_and_says_what_it_assumes(self, site):
        config, stored = site
        text = " ".join(run("plan", config, "--profile", stored, "--size", "gate=640x360").split())
        for words in (
            "The file of yolo is not here",
            "gate: Frames are 640x360 (given by --size)",
            "gate: 30 frames a second are sent (set with --source-fps)",
            "(set with --decode-ms)",
            "Simulated from the profile of An invented Orin, MAXN",
        ):
            assert words in text

    def test_the_stored_profile_must_be_of_this_board_as_it_is_set(self, site, tmp_path, monkeypatch):
        config, measured = site[0], load_profile(site[1])
        monkeypatch.setattr("service.telemetry.board.read_board", lambda: ORIN)
        with pytest.raises(AbreastError, match=r"no profile of these models .* Run `abreast profile .*abreast.toml`"):
            run("plan", config)
        measured.save(profile_path(tmp_path / "home", measured))
        assert run("plan", config).startswith("1 camera fits, and no more.")
        for board in (ORIN.model_copy(update={"power_mode": "15W"}), LAPTOP):
            monkeypatch.setattr("service.telemetry.board.read_board", lambda board=board: board)
            with pytest.raises(AbreastError, match=r"is stale: the .* was "):
                run("plan", config)

    @pytest.mark.parametrize(
        ("tables", "file", "cause"),
        [
            (YOLO + 'precision = "int8"', None, "models.yolo.precision has changed"),
            (YOLO + 'devices = "gpu"', None, "models.yolo.devices has changed"),
            (YOLO + model_table("new"), None, "new is not in it"),
            (YOLO, "yolo.onnx", "the file of yolo has changed"),
        ],
    )
    def test_a_stale_profile(self, site, tables, file, cause):
        config, stored = site
        config.write_text(tables)
        (config.parent / (file or "other")).write_bytes(b"retrained")
        with pytest.raises(AbreastError, match=f"is stale: {cause}. Run `abreast profile"):
            run("plan", config, "--profile", stored)

    def test_a_profile_of_the_first_release(self, site):
        config, stored = site
        load_profile(stored).model_copy(update={"models": {}, "cpu_cores": None}).save(stored)
        text = " ".join(run("plan", config, "--profile", stored).split())
        assert "older release" in text and "8 CPU cores (set with --cores)" in text
        config.write_text(YOLO + 'devices = "gpu"')
        with pytest.raises(AbreastError, match="yolo is no longer on dla:0"):
            run("plan", config, "--profile", stored)

    @pytest.mark.parametrize(
        ("flags", "message"),
        [
            (("--size", "big"), "a size such as 1280x720"),
            (("--size", "gat=640x360"), "no camera is named 'gat'. Did you mean gate"),
            (("--source-fps", "nan"), "a number from 0.01 to 1000"),
            (("--rate", "yolo=-1"), "a number from 0"),
            (("--crops", "yolo=2"), "no pipeline or crop model is named 'yolo'"),
            (("--crop-spread", "fix"), "Did you mean fixed"),
            (("--front-ms", "inf"), "Give a time"),
            (("--like", "yard"), "no camera is named 'yard'"),
        ],
    )
    def test_a_faulty_option(self, site, flags, message):
        with pytest.raises(AbreastError, match=message):
            run("plan", site[0], "--profile", site[1], *flags)

    @pytest.mark.parametrize(("keys", "message"), [({}, "no detector to feed"), ({"model": "raw"}, "takes tensors")])
    def test_a_camera_that_the_server_would_refuse(self, plan, keys, message):
        with pytest.raises(AbreastError, match=message):
            plan(model_table("raw") + camera(**keys), [replica("raw", "gpu", 1, 1)])


class TestReport:
    @pytest.fixture
    def site(self, tmp_path):
        config, stored = write_site(tmp_path, YOLO + GATE, [ON_DLA])
        fields = json.loads(stored.read_text()) | {"origin": {"config": str(config)}}
        stored.write_text(json.dumps(fields))
        return config, stored

    def test_it_opens_with_the_cameras_where_there_are_any(self, site):
        config, stored = site
        assert run("report", stored).startswith("1 camera fits, with room for 3 more\n")
        for change in (partial(config.write_text, YOLO), partial(config.write_text, "faulty"), config.unlink):
            change()
            assert json.loads(run("report", stored, "--json"))["plan"] is None

    def test_it_takes_a_plan_with_the_users_figures_if_that_is_of_its_profile(self, site, tmp_path):
        (config, stored), path = site, tmp_path / "plan.json"
        path.write_text(run("plan", config, "--profile", stored, "--front-ms", 30, "--json"))
        assert (
            "the front's one thread runs out"
            in json.loads(run("report", stored, "--plan", path, "--json"))["findings"][0]["text"]
        )
        with pytest.raises(AbreastError, match="is no plan"):
            run("report", stored, "--plan", stored)
        stored.write_text(stored.read_text().replace("2025-01-02", "2025-01-03"))
        with pytest.raises(AbreastError, match="was made from the profile of 2025-01-02"):
            run("report", stored, "--plan", path)

    @pytest.mark.parametrize("cameras", [2, 6])
    def test_its_numbers_are_in_its_tables_and_names_stay_text(self, plan, tmp_path, cameras):
        answer = plan(YOLO + "".join(camera(f"c{n}", fps=10) for n in range(cameras)), [ON_DLA])
        answer = answer.model_copy(update={"cautions": (ODD_NAME,)})
        page = assert_sentences_match_tables(compose(load_profile(tmp_path / "profile.json"), None, plan=answer))
        assert page.index('id="cameras"') < page.index('id="timings"') and "<img src=x" not in page
