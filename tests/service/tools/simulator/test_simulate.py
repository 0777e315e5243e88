import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.simulated_admission import GAIN_OVER_TURNS, measure
from engines.core.errors import AbreastError
from service.cli.commands import simulate as command
from service.telemetry.board import read_board
from service.tools.simulator.routes import run_s
from service.tools.simulator.scenario import BelievedTable, load_scenario
from service.tools.simulator.scenario_world import world_from
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import CropCounts
from tests.service.tools.profiler.modelled_machine import Machine
from tests.service.tools.report.examples import staged

SCENARIOS = Path(__file__).resolve().parents[4] / "scenarios"
CAMERA = """
seconds = 1
noise = 0
[models.camera]
device = "dla:0"
prepare_ms = 2.0
run_ms = 4
deadline_ms = 20
arrivals = { kind = "periodic", per_second = 30, streams = 4 }
"""
BUSY = """
[models.busy]
device = "gpu"
run_ms = 5
priority = 3
arrivals = { kind = "periodic", per_second = 400 }
"""
PIPELINE = """
seconds = 1
noise = 0
[pipelines.cars]
detector = "yolo"
crops = [{ model = "resnet", mean = 6, kind = "fixed" }]
deadline_ms = 30
arrivals = { per_second = 20, cameras = true }
[models.yolo]
device = "dla:0"
prepare_ms = 2
run_ms = 2
segments = [{ device = "gpu", run_ms = 0.5 }, { cpu_ms = 1, run_ms = 1.5 }]
finish_ms = 0.5
[models.resnet]
device = "gpu"
crop_ms = 0.25
run_ms = 1
max_batch = 11
batch_ms = 3
"""


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(command.command)

    def run(text, *flags, encoding="utf-8", as_json=True):
        path = tmp_path / "a scénario.toml"
        path.write_text(text, encoding=encoding)
        flags = [*map(str, flags), *(["--json"] if as_json else [])]
        output = CliRunner().invoke(app, [str(path), *flags], catch_exceptions=False).stdout
        return json.loads(output) if as_json else output

    return run


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    machine = Machine({"yolo@dla:0": (0.008, 30.0), "resnet@gpu": (0.002, 60.0)})
    machine.profile(read_board(folder), seconds=2, repeats=2).save(folder / "profile.json")
    return folder / "profile.json"


def shipped(name, seconds):
    return replace(world_from(load_scenario(SCENARIOS / f"{name}.toml")), seconds=seconds)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_idle_server_answers_in_the_sum_of_its_stages(run, encoding):
    answer = run(CAMERA + "finish_ms = 1", encoding=encoding)
    camera = answer["models"]["camera"]
    assert answer["simulated"] is True
    assert [camera[key] for key in ("offered", "refused", "on_time", "late", "goodput_per_s")] == [120, 0, 120, 0, 120]
    assert camera["p99_ms"] == pytest.approx(7)
    assert answer["busy"]["dla:0"] == pytest.approx(0.48, abs=0.01)


def test_the_hardware_slows_by_the_scenario_whatever_is_believed(run):
    answer = run(CAMERA + "slowdown = { busy = 1.5 }\nbelieved = { run = 0.5 }" + BUSY, "--policy", "FIFO")
    assert answer["models"]["camera"]["p99_ms"] == pytest.approx(2 + 4 * 1.5)


def test_clocks_and_outside_load_change_midway(run):
    slowed = run(CAMERA + "[[changes]]\nat_s = 0.5\nspeed = { DLA = 0.8 }")
    loaded = run(CAMERA + "demand_gbps = 30\n[[changes]]\nat_s = 0.5\noutside_gbps = 50")
    assert slowed["models"]["camera"]["p99_ms"] == pytest.approx(2 + 4 / 0.8)
    assert loaded["models"]["camera"]["p99_ms"] == pytest.approx(2 + 4 * 1.2)


@pytest.mark.parametrize("kind", ["poisson", "bursts"])
def test_every_policy_meets_the_same_load_and_accounts_for_all_of_it(run, kind):
    text = CAMERA.replace("periodic", kind).replace("streams = 4", "streams = 10")
    policies = run(text, "--policy", "all")["policies"]
    cameras = [each["models"]["camera"] for each in policies.values()]
    assert list(policies) == ["contention", "deadline", "turns", "fifo"]
    assert {each["refused"] + each["on_time"] + each["late"] for each in cameras} == {cameras[0]["offered"]}
    assert run(text)["models"]["camera"] == cameras[0] != run(text, "--seed", 2)["models"]["camera"]


def test_models_with_nothing_to_show_are_still_shown(run):
    text = CAMERA.replace("deadline_ms = 20", "deadline_ms = 0.5") + BUSY.replace("400", "0").replace("busy", '"[b]x"')
    assert [model["p99_ms"] for model in run(text)["models"].values()] == [None, None]
    table = run(text, as_json=False)
    assert "Simulated" in table
    assert "[b]x" in table


@pytest.mark.parametrize(("device", "streams"), [("dla:0", 8), ("dla", 16)])
def test_how_many_cameras_fit(run, device, streams):
    assert run(CAMERA.replace("dla:0", device), "--fit", "camera")["fit"]["streams"] == streams


def test_cameras_fit_only_while_every_model_is_served(run):
    """The second model needs half of the same core: 4 cameras take 48% of it, and 5 take 60%."""
    second = BUSY.replace("gpu", "dla:0").replace("400", "100").replace("priority", "deadline_ms = 40\npriority")
    answer = run(CAMERA + second, "--fit", "camera")
    fit, busy = answer["fit"], answer["models"]["busy"]
    assert (fit["streams"], fit["unserved"], fit["out_of_cores"]) == (4, ["busy"], False)
    assert busy["on_time"] >= 0.99 * busy["offered"] and fit["streams_ignoring_others"] >= 7
    assert "With 5, that fails for busy." in " ".join(run(CAMERA + second, "--fit", "camera", as_json=False).split())


def test_cameras_fit_only_while_the_cpu_keeps_up(run):
    fit = run(CAMERA.replace("prepare_ms = 2.0", "prepare_ms = 8"), "--fit", "camera", "--cores", "1")["fit"]
    assert (fit["streams"], fit["out_of_cores"], fit["cores_needed"], fit["cores_assumed"]) == (3, True, 0.72, False)


def test_a_profile_stands_in_for_the_figures(run, profile):
    answer = run(CAMERA, "--profile", profile, "--fit", "camera")
    assert answer["fit"]["streams"] == 4
    assert "yolo@dla:0" in answer["profiled"]["camera@dla:0"]
    by_name = run("seconds = 1\n[models.resnet]\narrivals = { per_second = 100 }", "--profile", profile)
    assert by_name["busy"]["gpu"] == pytest.approx(0.2, rel=0.05)


def test_a_profiles_slowdowns_follow_the_models_to_their_new_names(run, profile):
    alone, beside = (
        run(text, "--profile", profile, "--policy", "fifo")["busy"]["dla:0"]
        for text in (CAMERA.replace("= 4 }", "= 2 }"), CAMERA.replace("= 4 }", "= 2 }") + BUSY)
    )
    assert beside > 1.03 * alone


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("run_ms", "run_sm", "Did you mean run_ms"),
        ("run_ms = 4", "", "run_ms is missing"),
        ("run_ms = 4", "run_ms = nan", "run_ms"),
        ('device = "dla:0"', "", "device is missing"),
        ("dla:0", "tpu", "not a device"),
        ("periodic", "steady", "poisson"),
        (CAMERA, CAMERA + BUSY + "slowdown = { camra = 1.2 }", "Did you mean camera"),
        ("run_ms = 4", "run_ms = 4\nslowdown = { camera = 0.5 }", "greater than or equal to 1"),
        ("seconds = 1", "seconds = 80000", "Lower seconds"),
        ("seconds = 1", "version = 2", "Upgrade"),
        ("seconds = 1", "changes = [{ at_s = 1, speed = { gpu = 0.5 } }]", "no model runs on gpu"),
        ("seconds = 1", "changes = [{ at_s = 1, sped = 1 }]", "Did you mean speed"),
        (CAMERA, "", "models is missing"),
    ],
)
def test_a_mistake_in_the_scenario_is_named(run, old, new, words):
    with pytest.raises(AbreastError, match=words):
        run(CAMERA.replace(old, new))


def test_an_idle_server_answers_a_pipeline_in_the_sum_of_its_segments_and_one_batch(run):
    for outcome in run(PIPELINE, "--policy", "all")["policies"].values():
        cars = outcome["models"]["cars"]
        assert cars["p99_ms"] == pytest.approx((2 + 2 + 0.5 + 1 + 1.5 + 0.5) + 6 * 0.25 + 2)
        assert (cars["on_time"], cars["crops"]) == (20, {"found": 120, "left_out": 0, "partial": 0})
        assert outcome["busy"] == pytest.approx({"dla:0": 0.07, "gpu": 0.05}, rel=0.02)


def test_crops_that_are_left_out_are_reported_and_count_against_a_pipeline(run):
    crowded = PIPELINE.replace("mean = 6", "mean = 16").replace("= 30", "= 11")
    cars = run(crowded)["models"]["cars"]
    assert cars["on_time"] == cars["crops"]["partial"] == 20
    assert 0 < cars["served"] == pytest.approx(20 * (1 - cars["crops"]["left_out"] / 320)) == cars["goodput_per_s"]
    assert f"cars left out {cars['crops']['left_out']} of 320 crops" in run(crowded, as_json=False)
    assert run(crowded, "--fit", "cars")["fit"]["streams"] == 0


def test_a_pipeline_with_its_segments_and_batches_can_come_from_a_profile(run, tmp_path):
    staged().save(tmp_path / "staged.json")
    text = 'seconds = 1\n[pipelines."my cars"]\narrivals = { per_second = 10 }'
    outcome = run(text, "--profile", tmp_path / "staged.json")
    assert {"yolo (segment 2)@gpu", "yolo (segment 3)@dla:0", "resnet@gpu"} < outcome["profiled"].keys()
    assert outcome["models"]["my cars"]["crops"] == {"found": 70, "left_out": 0, "partial": 0}
    solo = {replica.model: cost for replica, cost in staged().estimates().solo.items()}
    gpu_s = solo["yolo (segment 2)"].run_s + run_s(solo["resnet"], 7)
    assert outcome["busy"]["gpu"] == pytest.approx(10 * gpu_s, rel=0.03)


@pytest.mark.parametrize(("kind", "variance"), [("fixed", 0.25), ("poisson", 2.5), ("crowds", 2.5 * 3.5)])
def test_crops_are_drawn_with_their_mean(kind, variance):
    chance = random.Random(1)
    counts = [CropCounts(2.5, kind).draw(chance, 300) for _ in range(5000)]
    assert (statistics.fmean(counts), statistics.variance(counts)) == pytest.approx((2.5, variance), rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('model = "resnet"', 'model = "resnte"', "Did you mean resnet"),
        ('detector = "yolo"', "", "detector is missing"),
        ("pipelines.cars", "pipelines.yolo", "a model has that name too"),
        ('model = "resnet"', 'model = "yolo"', "models.resnet.arrivals is missing"),
        ("batch_ms = 3", "", "both max_batch"),
        ("batch_ms = 3", "batch_ms = 0.3", "the whole batch"),
        ('device = "gpu"\ncrop', 'device = "dla"\ncrop', "only the GPU"),
        ('"dla:0"', '["dla:0", "gpu"]', "only a model on the DLA"),
        ("cameras = true", 'cameras = true, kind = "poisson"', "cameras have a period"),
        ("models.resnet", 'models."yolo (segment 2)"', "the name of a segment"),
    ],
)
def test_a_mistake_in_a_pipeline_is_named(run, old, new, words):
    with pytest.raises(AbreastError, match=words):
        run(PIPELINE.replace(old, new))


def test_the_shipped_pipeline_keeps_its_crops_beside_a_flood():
    results = simulate(shipped("pipeline", 1)).models
    assert results["vehicles"].on_time_share >= 0.97 and results["flood"].goodput_per_s > 300


def test_a_model_runs_alone_with_the_slowdown_of_an_absent_one(run, monkeypatch):
    said = []
    monkeypatch.setattr(command.notes, "print", lambda text, **_: said.append(text))
    alone = CAMERA + "slowdown = { flood = 1.22 }"
    assert run(alone) == run(CAMERA)
    assert "no model is named 'flood'" in said[0]


def test_a_mistake_in_the_options_is_named(run, profile):
    for text, flags, words in [
        (CAMERA, ["--policy", "turn"], "Did you mean turns"),
        (CAMERA, ["--fit", "cam"], "Did you mean camera"),
        (CAMERA.replace("= 30", "= 0"), ["--fit", "camera"], "rate of one stream"),
        (CAMERA.replace("dla:0", "cpu"), ["--profile", profile], "matches nothing.*yolo on dla:0"),
        (CAMERA + 'profiled_as = "yolov"', ["--profile", profile], "Did you mean yolo"),
    ]:
        with pytest.raises(AbreastError, match=words):
            run(text, *flags)


@pytest.mark.parametrize("name", GAIN_OVER_TURNS)
def test_contention_protects_like_turns_and_does_more(name):
    ours, turns = (measure(shipped(name, 2), policy, 1) for policy in ("contention", "turns"))
    assert ours.kept >= 0.999
    assert ours.frames_on_time >= turns.frames_on_time - 0.01
    assert ours.gpu_runs_per_s >= GAIN_OVER_TURNS[name] * turns.gpu_any_runs_per_s


@pytest.mark.parametrize("policy", ["deadline", "fifo"])
def test_without_the_contention_term_tight_frames_are_lost(policy):
    assert measure(shipped("tight", 1), policy, 1).frames_on_time < 0.1


@pytest.mark.parametrize("wrong", [{"run": 0.7}, {"run": 1.3}, {"prepare": 1.3}, {"slowdown": 0.7}])
def test_wrong_beliefs_are_corrected_within_a_second(wrong):
    scenario = load_scenario(SCENARIOS / "tight.toml")
    models = {
        name: table.model_copy(update={"believed": BelievedTable(**wrong)}) for name, table in scenario.models.items()
    }
    after = measure(world_from(scenario.model_copy(update={"models": models, "seconds": 2})), "contention", 1, 1)
    assert after.frames_on_time >= 0.99
    assert after.gpu_runs_per_s > 380


def test_the_shipped_surprises_are_survived():
    world = shipped("surprises", 3)
    early = replace(world, changes=[replace(change, at_s=change.at_s / 20) for change in world.changes])
    assert simulate(early).models["camera"].on_time_share >= 0.97
