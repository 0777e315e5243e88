import re
import shlex
from pathlib import Path
from typing import get_args

import pytest

from service.config.loading import read_config
from service.models.origin import origin_of
from service.models.selection import load_config
from service.runtime.records import Outcome
from service.telemetry.clocks import Clock
from service.tools.report.capacity import Capacity, RateRow
from service.tools.report.content import compose
from service.tools.report.figures import work_out
from service.tools.report.profile_advice import profile_advice
from service.tools.report.server_advice import server_advice
from tests.service.tools.report.examples import ODD_NAME, ORIN, pair, profile, replica, server, timing

ONE_CORE = ORIN.model_copy(update={"dla_cores": 1})
GOVERNED = ORIN.model_copy(update={"emc": Clock(mhz=2133, max_mhz=3199, locked=False)})
INT8 = {"precision": "int8"}


def advice_for(measured, policy=None):
    return {each.title: each for each in profile_advice(work_out(measured), policy)}


def calm(**options):
    return pair((1.0, 1.0), **options)


def on_both(gpu_slowdown, name="yolo"):
    replicas = [replica(name, "dla:0", 8, 20, **INT8), replica(name, "gpu", 2, 50, **INT8)]
    return profile(replicas, [(0, [1], 1.1), (1, [0], gpu_slowdown)])


@pytest.mark.parametrize(
    ("measured", "titles"),
    [
        (calm(), []),
        (calm(first={"deadline_ms": 1000}), []),
        (pair((1.03, 1.03)), []),
        (pair(per_gbps=0), []),
        (pair(first=INT8, second=INT8), []),
        (pair(), ["Try INT8 for resnet"]),
        (pair(second=INT8), ["Try INT8 for yolo"]),
        (calm(first={"deadline_ms": 5}), ["Give yolo a deadline that can be met"]),
        (pair(per_gbps=0, first={"deadline_ms": 1000}), ["Tell admission how soon yolo is needed"]),
        (
            pair(per_gbps=0, first={"deadline_ms": 6.5}),
            ["Give yolo the higher priority", "Relax the deadline of yolo, if you can"],
        ),
        (
            pair(per_gbps=0, first={"deadline_ms": 6.5, "priority": 1}),
            ["Relax the deadline of yolo, if you can"],
        ),
        (pair(per_gbps=0, first={"deadline_ms": 6.5, "priority": 3}), ["Give yolo a deadline that can be met"]),
        (calm(first={"rate_per_s": 220}), ["Run yolo on a second DLA core"]),
        (calm(first={"rate_per_s": 220}, board=ONE_CORE), []),
        (profile([replica("a", "dla:0", 4, 9), replica("b", "dla:0", 4, 9)]), ["Move b to the other DLA core"]),
        (
            profile([replica("a", "gpu", 4, 9), replica("b", "gpu", 17, 9, deadline_ms=99)]),
            ["Give a a deadline that can be met"],
        ),
        (on_both(1.3), ["Take yolo off the DLA, unless power matters"]),
        (on_both(1.1), []),
        (calm(board=GOVERNED), ["Lock the clocks"]),
        (calm(width=0.2), ["Measure for longer, on an idle machine"]),
        (calm(first={"stand_in": True}), ["Profile on the real board before you change anything"]),
    ],
)
def test_advice_is_given_only_where_the_profile_calls_for_it(measured, titles):
    assert list(advice_for(measured)) == titles


def test_a_server_that_already_protects_is_not_told_to():
    measured = pair(per_gbps=0, first={"deadline_ms": 6.5, "priority": 1})
    assert list(advice_for(measured, "contention")) == ["Relax the deadline of yolo, if you can"]
    assert next(iter(advice_for(measured, "fifo"))) == "Use the contention policy"


def test_locked_clocks_are_argued_from_the_paced_time():
    advice = advice_for(calm(board=GOVERNED, first={"paced": timing(6)}))["Lock the clocks"]
    assert "yolo takes 4.00 ms back to back, but 6.00 ms at 30 a second." in advice.text
    assert advice.command == "sudo jetson_clocks"


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ({}, []),
        ({"policy": "fifo"}, []),
        ({"policy": "fifo", "counts": {"late": 300}}, ["Use the contention policy", "Give yolo more slack"]),
        ({"policy": "fifo", "counts": {"late": 300}, "observed": (1.0, 1.0)}, ["Give yolo more slack"]),
        ({"profile": {"state": "none", "reason": None}}, ["Profile these models on the server's machine"]),
        ({"counts": {"refusals": {"deadline": 200}}}, ["Run yolo on a second DLA core"]),
        ({"counts": {"refusals": {"bandwidth": 200}}}, []),
        ({"counts": {"refusals": {"queue": 200}}, "board": ONE_CORE}, []),
        ({"counts": {"deadline_ms": 3}}, ["Give yolo a deadline that can be met"]),
        ({"bandwidth": {"outside_gbps": 40}}, ["Find what else uses the memory"]),
        ({"board": GOVERNED}, ["Lock the clocks"]),
    ],
)
def test_advice_is_given_only_where_the_server_calls_for_it(options, titles):
    assert [each.title for each in server_advice(server(**options))] == titles


@pytest.mark.parametrize(("policy", "titles"), [("turns", ["Use the contention policy"]), ("deadline", [])])
def test_a_policy_is_advised_for_a_clear_simulated_gain(policy, titles):
    rates = {"contention": {"resnet": 300}, "deadline": {"resnet": 290}, "turns": {"resnet": 200}, "fifo": None}
    row = RateRow(lead_per_s=120, others_per_s=rates)
    capacity = Capacity(lead="yolo", others=["resnet"], rows=[row], alone_per_s={}, noise=0.01)
    assert [each.title for each in server_advice(server(policy=policy), capacity)] == titles


@pytest.mark.parametrize("name", ["yolo", "yolo.v5 nano", "back\\slash", "]\" = '#", ODD_NAME])
def test_every_toml_loads_as_configuration_and_sets_what_it_says(name, tmp_path):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "calibration-images").mkdir()

    def loaded(advice):
        text = re.sub(r"(?m)^\[models\..*$", lambda table: f'{table[0]}\npath = "model.onnx"', advice.toml)
        (tmp_path / "abreast.toml").write_text(f'{text}\n[models.other]\npath = "model.onnx"\n', encoding="utf-8")
        return load_config(tmp_path / "abreast.toml")

    tight = {"deadline_ms": 6.5, "rate_per_s": 200, "priority": 1000}
    priority, relaxed, core, int8 = map(
        loaded, advice_for(pair(names=(name, f"{name}2"), first=tight, second={"priority": 1000})).values()
    )
    assert priority.admission.policy == "contention"
    assert (priority.models[name].priority, priority.models[f"{name}2"].priority) == (999, 1000)
    assert relaxed.models[name].deadline_ms == 8.2  # 15% above 2 ms to prepare and 5.125 ms at p99
    assert list(map(str, core.models[name].devices)) == ["dla:0", "dla:1"]
    assert int8.models[f"{name}2"].precision == "int8"
    (off_dla,) = map(loaded, advice_for(on_both(1.3, name)).values())
    assert list(map(str, off_dla.models[name].devices)) == ["gpu"]
    policy = loaded(next(server_advice(server(policy="fifo", counts={"late": 300}))))
    assert policy.admission.policy == "contention"


def test_a_lane_that_is_down_and_failed_requests_come_first():
    live = server(
        counts={"on_time": 398, "failed": 600}, lane={"state": "down", "restarts": 3, "last_error": "It hung."}
    )
    report = compose(calm(first={"deadline_ms": 5}), live)
    assert report.headline == "dla:0 is down, and 60% of the requests to yolo have failed"
    assert "600 failed in the server" in report.findings[0].text
    assert [each.title for each in report.advice[:2]] == [
        "Find out why dla:0 is down",
        "Find out why requests to yolo fail",
    ]
    assert "It hung." in report.advice[0].text


@pytest.mark.parametrize("outcome", sorted(set(get_args(Outcome)) - {"on_time"}))
def test_every_way_to_lose_requests_has_its_advice(outcome):
    advice = compose(None, server(counts={outcome: 600})).advice
    assert advice and "600" in advice[0].text


@pytest.mark.parametrize("has_file", [False, True])
def test_advice_names_the_models_as_their_user_did(has_file, tmp_path, monkeypatch):
    (tmp_path / "my yolo.onnx").touch()
    (tmp_path / "site.toml").write_text('[models.yolo]\npath = "my yolo.onnx"\ndevices = ["dla:0", "gpu"]')
    monkeypatch.chdir(tmp_path)
    given = (Path("site.toml"), []) if has_file else (None, ["yolo=my yolo.onnx@dla:0,gpu"])
    loaded = load_config(*given)
    origin = origin_of(*given, read_config(given[0]), loaded)
    live = server(origin=origin, profile={"state": "none", "reason": None}, counts={"refusals": {"deadline": 200}})
    advice = {each.title: each for each in compose(None, live).advice}

    def is_the_same(config):
        model = config.models["yolo"]
        return model.path.samefile(tmp_path / "my yolo.onnx") and model.devices == loaded.models["yolo"].devices

    monkeypatch.chdir("/")
    _, name, *words = shlex.split(advice["Profile these models on the server's machine"].command)
    assert name == "profile" and words[0] == (str(tmp_path / "site.toml") if has_file else "--model")
    assert is_the_same(load_config(Path(words[0])) if has_file else load_config(None, words[1::2]))
    starter = advice.get("Put the models into a configuration file")
    assert (starter is None) == has_file
    if starter:
        (tmp_path / "abreast.toml").write_text(starter.toml)
        assert is_the_same(load_config(tmp_path / "abreast.toml"))


def test_no_command_is_made_up_for_a_profile_that_does_not_say_how_it_was_made():
    (advice,) = advice_for(calm(width=0.2)).values()
    assert advice.command is None and "abreast profile --seconds 270 with the server's configuration" in advice.text
