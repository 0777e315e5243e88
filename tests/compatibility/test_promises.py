"""What each release wrote or accepted still opens, and nothing that it showed is lost. See record.py."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.compatibility import surface
from tests.servers import eventually

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read(path):
    return json.loads(path.read_text())


def promised(release):
    return read(release / "promises.json")


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("release-*")), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def site(release, tmp_path_factory):
    """Its home holds the release's store and profile, as after an upgrade."""
    site = surface.Site(release, tmp_path_factory.mktemp("site"))
    shutil.copytree(release / "store", site.home / "store")
    shutil.copy(release / "profile.json", site.folder)
    (site.home / "profiles").mkdir()
    here = read(release / "profile.json") | {"board": site.json("doctor")["board"]}
    (site.home / "profiles" / "old.json").write_text(json.dumps(here))
    return site


@pytest.fixture(scope="module")
def server(site):
    with site.serving() as server:
        yield server


@pytest.fixture(scope="module")
def replies(site, server):
    return surface.replies(site, server)


@pytest.fixture(scope="module")
def changed_server(release, site):
    """Has another classifier, tighter limits, its key in a variable, and the release's entry in place of today's."""
    home = site.folder / "changed"
    entry = home / site.entries["headless@cpu:0"].relative_to(site.home)
    shutil.copytree(site.home, home)
    shutil.rmtree(entry)
    shutil.copytree(release / promised(release)["entries"]["headless@cpu:0"], entry)
    (site.folder / "other.key").write_text("key-from-a-variable")
    env = {"ABREAST_HOME": home, "ABREAST_API_KEY_FILE": site.folder / "other.key"}
    with site.serving(surface.tightened(site), "key-from-a-variable", **env) as server:
        yield server
        assert server.stop() == 0


@pytest.fixture
def off_a_jetson(site):
    if site.json("doctor")["board"]["is_jetson"]:
        pytest.skip("a Jetson's builds are tied to its SoC and L4T release, and the profile was made on stand-ins")


def test_no_command_or_flag_is_lost(release, site):
    found = {command: surface.command_flags(site, command) for command in promised(release)["flags"]}
    assert_none_lost(promised(release)["flags"], found)


@pytest.mark.timeout(900)  # it runs every command, the self-test too
@pytest.mark.slow
def test_no_key_or_exit_status_of_a_command_is_lost(release, site, server):
    found = {line: surface.command_output(site, server, line) for line in promised(release)["outputs"]}
    assert_none_lost(promised(release)["outputs"], found)


def test_no_route_error_or_key_of_a_reply_is_lost(release, replies, changed_server):
    found = replies | {"too_slow": surface.unfinished_request(changed_server)}
    assert_none_lost(promised(release)["replies"] | {"too_slow": promised(release)["too_slow"]}, found)


def test_nothing_in_the_openapi_description_is_lost(release, server):
    found = surface.described(server.http.get("/openapi.json").json())
    assert surface.lost(promised(release)["openapi"], found) == []


@pytest.mark.usefixtures("replies")
def test_no_metric_or_label_is_lost(release, server):
    assert surface.lost(promised(release)["metrics"], surface.live_metrics(server)) == []


def test_no_key_of_a_written_file_is_lost(release, site):
    assert_none_lost(promised(release)["files"], surface.written_files(site))
    assert read(site.folder / "selftest.json")["format"] == "abreast-selftest"


def test_the_source_still_names_each_variable_and_rare_error_code(release):
    assert set(promised(release)["words"]) - surface.quoted_words() == set()


@pytest.mark.parametrize("name", ["abreast.toml", "scenario.toml"])
def test_the_kept_file_uses_every_key(release, name):
    """An unknown key is an error, so the tests that open this file then guard each one."""
    table = tomllib.loads((release / "inputs" / name).read_text())
    table["models"] = [*table["models"].values()]
    used = {key.replace("models[]", "models.*").replace("[]", "") for key in surface.keys(table)}
    assert set(promised(release)["keys"][name]) - used == set()


def test_the_configuration_places_the_models(server):
    models = server.http.get("/v1/models").json()["models"]
    assert {
        each["name"]: (each["task"], each["precisions"], each["deadline_ms"], each["priority"]) for each in models
    } == {
        "headless": ("detect", {"cpu:0": "fp32"}, 60_000, 2),
        "shapes": ("detect", {"dla:0": "fp16", "gpu": "fp16", "cpu:0": "fp32"}, 61_000, 1),
        "colours": ("classify", {"cpu:0": "fp32"}, 62_000, 3),
        "quantized": ("classify", {"dla:0": "int8"}, 63_000, 2),
        "tensors": ("raw", {"gpu": "fp32"}, 64_000, 2),
    }
    assert next(each["labels"] for each in models if each["name"] == "colours") == ["red", "green", "blue"]


def test_the_configuration_shapes_the_builds(site):
    plans = {label: read(entry / "plan.json") for label, entry in site.entries.items()}
    image = {"height": 32, "width": 32, "resize": 40, "interpolation": "bicubic"}
    image |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
    assert plans["colours@cpu:0"]["image"].items() >= image.items()
    assert plans["headless@cpu:0"]["head"]["levels"][1]["anchors"] == [[30, 61], [62, 45], [59, 119]]
    assert "second" in plans["quantized@dla:0"]["fp16_nodes"]
    assert "first" in plans["quantized@dla:0"]["scales"]


def test_the_configuration_sets_up_the_server(site, server, changed_server):
    """The replies of `surface.replies` show the other limits."""
    assert server.address[0] == "127.0.0.2"
    assert server.http.get("/v1/contention").json()["bandwidth"]["budget_gbps"] == 5000
    form = {"files": {"image": site.picture}, "data": {"api_key": site.key}}
    found = server.http.post("/v1/vision/detection", headers={"X-API-Key": "", "X-Request-Id": "logged"}, **form).json()
    assert (found["model"], len(found["predictions"])) == ("shapes", 2)
    line = eventually(lambda: [line for line in server.log.split("\n")[:-1] if '"logged"' in line])[0]
    assert "logged" in json.loads(line).values()

    assert changed_server.http.get("/v1/contention").json()["policy"] == "fifo"
    assert len(server.infer("shapes", site.picture).json()["detections"]) > 2
    assert len(changed_server.infer("shapes", site.picture).json()["detections"]) == 1


def test_the_scenario_opens(site):
    outcome = site.json("simulate scenario.toml")
    camera, bursts, steady, hopeless = (outcome["models"][name] for name in ("camera", "bursts", "steady", "hopeless"))
    assert (outcome["seconds"], outcome["seed"], outcome["policy"]) == (2, 7, "deadline")
    assert camera["offered"] == camera["on_time"] == 60
    assert 7 <= camera["p99_ms"] < 10
    assert bursts["offered"] % 40 == 0
    assert bursts["refusals"]["queue"] > 0
    assert steady["offered"] == 40
    assert outcome["busy"]["cpu:0"] == pytest.approx(0.3, abs=0.02)  # 0.2 but for the change of speed
    assert hopeless["refused"] == hopeless["offered"] > 0


def test_a_scenario_takes_the_figures_of_the_profile(site):
    outcome = site.json("simulate scenario.toml --profile profile.json --policy all")
    assert "quantized@dla:0" in outcome["profiled"]["camera@dla:0"]
    assert outcome["policies"]["deadline"]["busy"]["dla:0"] < site.json("simulate scenario.toml")["busy"]["dla:0"] / 2


def test_the_profile_opens_whole(release, site, server):
    done = site.run(f"report profile.json --url {server.url} --json", ABREAST_API_KEY=site.key)
    written, opened = read(release / "profile.json"), json.loads(done.stdout)["figures"]["profile"]
    assert trimmed(opened, like=written) == written


@pytest.mark.usefixtures("off_a_jetson")
def test_the_profile_is_used_for_the_same_models_on_every_device(release, server):
    contention, profile = server.http.get("/v1/contention").json(), read(release / "profile.json")
    assert contention["profile"]["state"] == "current", contention["profile"]["reason"]
    assert contention["bandwidth"]["peak_gbps"] == profile["peak"]["gbps"]
    used, written = (
        {(each["model"], each["device"]): each["demand_gbps"] for each in source["replicas"]}
        for source in (contention, profile)
    )
    assert used == pytest.approx(written)


@pytest.mark.usefixtures("off_a_jetson")
def test_the_profile_is_stale_for_another_model_on_every_device(release, changed_server):
    profile = changed_server.http.get("/v1/contention").json()["profile"]
    assert profile["state"] == "stale"
    blamed = {label for label in promised(release)["entries"] if label in profile["reason"]}
    assert blamed == {"colours@cpu:0", "quantized@dla:0", "tensors@gpu"}


def test_the_counters_file_opens(release, server):
    def reading():
        bandwidth = server.http.get("/v1/contention").json()["bandwidth"]
        return bandwidth["source"] == "counters" and bandwidth

    assert eventually(reading, what="a reading")["measured_gbps"] == read(release / "counters.json")["gbps"] > 0


def test_a_home_with_the_old_store_serves_and_leaves_it_unharmed(release, site, server):
    for model in ("headless", "shapes", "colours", "quantized"):
        assert server.infer(model, site.picture).status_code == 200
    files = [path for path in (release / "store").rglob("*") if path.is_file()]
    assert files
    for path in files:
        assert (site.home / path.relative_to(release)).read_bytes() == path.read_bytes()


def test_an_old_entry_gives_the_same_answers_as_a_new_one(site, server, changed_server):
    """The server may run it or build it again."""
    new, old = (each.infer("headless", site.picture).json()["detections"][0] for each in (server, changed_server))
    assert (old["class_id"], old["score"]) == (new["class_id"], pytest.approx(new["score"], abs=1e-3))


def assert_none_lost(promises, found):
    lost = {name: surface.lost(promise, found.get(name, {})) for name, promise in promises.items()}
    assert {name: each for name, each in lost.items() if each} == {}


def trimmed(value, like):
    """Without the keys that later releases add."""
    if isinstance(like, dict):
        return {key: trimmed(value[key], like[key]) for key in like if key in value}
    if isinstance(like, list):
        return [trimmed(*pair) for pair in zip(value, like, strict=True)]
    return value
