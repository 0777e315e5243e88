import json
from types import SimpleNamespace

import pytest

from engines.core.devices import Device
from engines.core.errors import AbreastError
from service.models.profiles import find_profile, load_profile, profile_path
from service.telemetry.board import read_board
from tests.boards import write_jetson
from tests.service.tools.profiler.modelled_machine import Machine


def placed(name="yolo", device="dla:0", key="key"):
    return SimpleNamespace(
        name=name,
        device=Device.parse(device),
        artifact=SimpleNamespace(key=key, first_release_key=None, unbatched_key=None),
    )


BOTH = [placed(), placed("resnet", "gpu")]


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    board = read_board(write_jetson(tmp_path_factory.mktemp("board")))
    return Machine({"yolo@dla:0": (0.004, 30.0), "resnet@gpu": (0.002, 60.0)}).profile(board, seconds=2, repeats=2)


@pytest.fixture
def home(tmp_path, profile):
    profile.save(profile_path(tmp_path, profile))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_back_however_it_was_saved(tmp_path, profile, encoding):
    path = tmp_path / "my prófile.json"
    profile.save(path)
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding=encoding)
    assert load_profile(path) == profile


def test_saving_writes_through_a_link(tmp_path, profile):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    profile.save(tmp_path / "link.json")
    assert load_profile(tmp_path / "real.json") == profile


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"peak": {"gbps": -1, "source": "counter"}}, "peak.gbps"),
        ({"replicas": []}, "replicas"),
        ({"created": "yesterday"}, "created"),
    ],
)
def test_faults_are_named(tmp_path, profile, change, words):
    (tmp_path / "bad.json").write_text(json.dumps({**profile.model_dump(mode="json"), **change}))
    with pytest.raises(AbreastError, match=words):
        load_profile(tmp_path / "bad.json")


def test_a_victim_must_be_a_replica(tmp_path, profile):
    (tmp_path / "bad.json").write_text(profile.model_dump_json().replace('"victim":"yolo', '"victim":"gone'))
    with pytest.raises(AbreastError, match="gone@dla:0 is not among"):
        load_profile(tmp_path / "bad.json")


@pytest.mark.parametrize("state", [{}, {"gpu_mhz": 918}, {"as_root": False}])
def test_it_is_found_whatever_the_governor_does_and_whoever_asks(home, profile, state):
    assert find_profile(home, BOTH[::-1], read_board(write_jetson(home / "board", **state))) == (profile, None)


@pytest.mark.parametrize(
    ("placements", "state", "words"),
    [
        (BOTH, {"power_mode": 2}, "the power mode was MAXN and is MODE_30W"),
        (BOTH, {"locked": True}, "memory clock was governed up to 3199 MHz and is locked at 3199 MHz"),
        (BOTH, {"name": "Another Jetson"}, "and is Another Jetson"),
        ([placed(key="retrained"), BOTH[1]], {}, "yolo@dla:0 has changed"),
        ([placed(device="dla:1"), BOTH[1]], {}, "yolo@dla:0 is no longer served; yolo@dla:1 is not in it"),
    ],
)
def test_it_is_stale_and_says_why(home, placements, state, words):
    found = find_profile(home, placements, read_board(write_jetson(home / "board", **state)))
    assert found.profile is None
    assert words in found.stale_reason


def test_each_power_mode_keeps_its_profile(home, profile):
    frugal = profile.model_copy(update={"board": read_board(write_jetson(home / "board", power_mode=2))})
    frugal.save(profile_path(home, frugal))
    assert [find_profile(home, BOTH, each.board).profile for each in (profile, frugal)] == [profile, frugal]


def test_no_profile_is_not_stale_and_a_damaged_one_stops_nothing(home, profile):
    assert find_profile(home / "empty", BOTH, profile.board) == (None, None)
    assert find_profile(home, [placed("other")], profile.board) == (None, None)
    (home / "profiles" / "damaged.json").write_text("{")
    assert find_profile(home, BOTH, profile.board).profile == profile
    assert "damaged.json" in find_profile(home, [placed("other")], profile.board).stale_reason
