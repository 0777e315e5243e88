"""Reloads of a real server on the stand-ins. benchmarks/reloads.py is the long form."""

import asyncio
import json
import os
import signal

import pytest
from typer.testing import CliRunner

from engines.builds.pruning import prune
from engines.core.errors import AbreastError
from engines.core.payloads import EncodedImage, Options
from service.cli.main import app
from service.config.loading import read_config
from service.config.schema import Config
from service.models.selection import ConfigSource
from service.runtime.request import InferenceRequest
from tests.reloading import Site, answer_in, under_load
from tests.scenes import PICTURE, assert_error, assert_found_the_scene, shapes_table
from tests.servers import eventually, serving, until
from tests.service.runtime.runtimes import config_of, running


def abreast(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_site_changes_under_load_and_loses_no_request(tmp_path, monkeypatch):
    site, faults, report = Site(tmp_path, "gpu", "dla:0"), tmp_path / "faults", tmp_path / "report"
    (key := tmp_path / "key").write_text("first")
    env = {"ABREAST_HOME": tmp_path, "STANDIN_DLA_FAULTS": faults, "STANDIN_DLA_REPORT": report}
    env |= {"STANDIN_DLA_REPLAY_MS": 1, "STANDIN_GPU_REPLAY_MS": 1, "ABREAST_API_KEY_FILE": key}
    with serving(site.config, jetson=True, env=env, headers={"x-api-key": "first"}) as server:
        pids = {device: lane["pid"] for device, lane in server.lanes().items()}
        assert "wants its API key" in str(abreast("reload", "--url", server.url).exception)
        monkeypatch.setenv("ABREAST_API_KEY", "first")
        with under_load(server, ["changing", "changing", "steady"], pause_s=0.1) as tally:
            assert site.damage(1) in str(abreast("reload", "--url", server.url).exception)

            site.write(1)
            faults.write_text("0 cudlaCreateDevice always\n")  # once the GPU has loaded it
            assert_error(server.http.post("/v1/reload"), 409, "reload_failed", "cannot be loaded on dla:0")
            assert answer_in(server.infer("changing", PICTURE))[1] == "v0"
            assert "abreast_reload_failed 1" in server.http.get("/metrics").text

            faults.write_text("")
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: "Reloaded: changed changing." in server.log)
            assert answer_in(server.infer("changing", PICTURE))[1] == "v1"

            key.write_text("second")
            site.config.write_text(f"[limits]\nmax_body_mb = 0.001\n{site.tables}{shapes_table('more', 'dla:0')}")
            run = abreast("reload", "--url", server.url)
            assert "Reloaded: added more." in run.output
            assert "Restart the server to apply limits.max_body_mb, the API key." in run.output
            assert_found_the_scene(server.infer("more", PICTURE))
        assert set(tally.statuses) == {200}
        assert tally.is_unmixed and {version for _, version, _ in tally.answers} == {"v0", "v1"}
        assert {device: lane["pid"] for device, lane in server.lanes().items()} == pids
        assert 'abreast_reloads_total{outcome="failed"} 2' in server.http.get("/metrics").text
        assert "(reload" not in server.http.get("/v1/contention").text

        in_use = prune(tmp_path / "store", keep=()).in_use  # the first version's builds have been closed
        assert sorted(folder.parent.name for folder in in_use) == ["dla", "dla", "gpu", "gpu"]

        os.kill(pids["dla:0"], signal.SIGKILL)
        eventually(lambda: (lane := server.lanes()["dla:0"])["restarts"] and lane["state"] == "ready")
        assert_found_the_scene(server.infer("more", PICTURE))
        assert server.stop() == 0
    assert not report.exists() or not report.read_text()


def test_an_emptied_file_does_not_bring_in_the_default_models(tmp_path):
    (path := tmp_path / "abreast.toml").write_text(shapes_table("a", "cpu"))
    source = ConfigSource(path, read_config(path), None, {"port": 0})
    assert source.read_again()[0] == source.first
    path.write_text("")
    with pytest.raises(AbreastError, match="names no model"):
        source.read_again()


def test_a_pipeline_keeps_its_old_models_until_its_request_ends_and_a_faulty_one_changes_nothing():
    def with_pipeline(classes, **b):
        table = {"detector": "a", "crops": [{"model": "b", "classes": classes}]}
        return Config.model_validate({**dict(config_of(a={}, b=b)), "pipelines": {"both": table}})

    async def cropped(inference):
        record = await inference.run(EncodedImage(PICTURE), Options(), as_json=True)
        return {each["label"] for each in json.loads(record.json)["detections"] if "crops" in each}, record.jobs[-1]

    async def scenario():
        async with running("a", "b") as runtime:
            await runtime.serve_models(with_pipeline(["square"]))
            with pytest.raises(AbreastError, match="no class 'sqare'"):
                await runtime.serve_models(with_pipeline(["sqare"], priority=1))
            with InferenceRequest(runtime) as before, InferenceRequest(runtime) as after:
                before.choose_model("both")
                await runtime.serve_models(with_pipeline(["cross"], priority=1))
                after.choose_model("both")
                (old_labels, old_job), (new_labels, new_job) = await cropped(before), await cropped(after)
            assert (old_labels, new_labels) == ({"square"}, {"cross"})
            assert old_job.model_key == "b" != new_job.model_key
            await until(lambda: len(runtime.costs.warm_up) == 2)

    asyncio.run(scenario())
