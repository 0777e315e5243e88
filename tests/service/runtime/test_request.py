"""The runtime through its one entry, with no HTTP."""

import asyncio

import pytest

from engines.core.payloads import EncodedImage, Options
from service.admission.interface import Replica
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest
from tests import graphs
from tests.scenes import PICTURE, shapes_table
from tests.servers import eventually, is_running, run_abreast, until
from tests.service.runtime.runtimes import config_of, running


async def boxes_found(runtime, name, data=PICTURE, chosen=lambda: asyncio.sleep(0)):
    with InferenceRequest(runtime) as inference:
        inference.choose_model(name)
        await chosen()
        return len((await inference.run(EncodedImage(data), Options())).result.boxes)


def test_a_request_is_answered_counted_and_gives_its_memory_back():
    async def scenario():
        async with running("a") as runtime:
            assert await boxes_found(runtime, "a") > 0
            with pytest.raises(RequestError) as raised:
                await boxes_found(runtime, "a", b"no image at all")
            assert raised.value.code == "unsupported_image"
            with pytest.raises(ZeroDivisionError):
                await boxes_found(runtime, "a", chosen=lambda: 1 / 0)
            runtime.ledger.flush()
            assert runtime.request_counts.outcomes["a"] == {"on_time": 1, "invalid": 1, "failed": 1}
            assert runtime.budget.held == 0

    asyncio.run(scenario())


def test_models_that_leave_or_are_replaced_finish_their_requests(monkeypatch):
    monkeypatch.setattr("service.runtime.runtime._USUAL_DRAIN_S", 0)

    async def scenario():
        async with running("a", "b") as runtime:
            found, go_on = await boxes_found(runtime, "a"), asyncio.Event()
            slow = [asyncio.create_task(boxes_found(runtime, name, chosen=go_on.wait)) for name in "ab"]
            await runtime.serve_models(config_of(b={"devices": ["cpu:1"]}))
            with pytest.raises(RequestError, match="No model is named 'a'"):
                await boxes_found(runtime, "a")
            assert await boxes_found(runtime, "b") == found
            assert [(each.model, each.device) for each in runtime.snapshot().replicas] == [("b", "cpu:1")]
            old_pid = runtime.lanes["cpu:0"].pid
            go_on.set()
            assert await asyncio.gather(*slow) == [found, found]
            await asyncio.to_thread(eventually, lambda: not is_running(old_pid))
            assert list(runtime.lanes) == ["cpu:1"] and len(runtime.scheduler.snapshot().replicas) == 1

    asyncio.run(scenario())


def test_the_profile_stays_in_use_for_the_models_that_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path))
    (tmp_path / "abreast.toml").write_text(shapes_table("a", "cpu:0") + shapes_table("b", "cpu:0"))
    run_abreast("profile", tmp_path / "abreast.toml", "--seconds", 1).check_returncode()
    graphs.classifier(tmp_path / "new.onnx")

    async def scenario():
        async with running("a", "b") as runtime:
            profiled = runtime.costs.found.profile.estimates()
            await runtime.serve_models(config_of(a={"path": tmp_path / "new.onnx"}, b={"priority": 1}))
            estimates = runtime.scheduler.estimates
            a, b = (runtime.models[name].placements[0].replica for name in "ab")
            assert estimates.solo[a].run_s == runtime.costs.warm_up[a].run_s
            assert estimates.solo[b] == profiled.solo[Replica("b", "cpu:0")]
            assert "a@cpu:0 has changed" in runtime.costs.found.stale_reason
            assert "the measurements of b stay in use" in runtime.costs.found.stale_reason

    asyncio.run(scenario())


def test_a_refusal_calls_a_reloaded_model_by_its_name():
    async def scenario():
        async with running("a") as runtime:
            await runtime.serve_models(config_of(a={"deadline_ms": 0.01}))
            assert runtime.models["a"].key != "a"
            with pytest.raises(RequestError) as raised:
                await boxes_found(runtime, "a")
            assert raised.value.message.startswith("a needs about")
            runtime.scheduler.lane_down("cpu:0")
            with pytest.raises(RequestError) as raised:
                await boxes_found(runtime, "a")
            assert raised.value.message.startswith("a cannot run while cpu:0 is down")

    asyncio.run(scenario())


def test_a_lane_that_left_with_its_permits_does_not_disturb_the_next_refusal():
    async def scenario():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
        async with running("a") as runtime:
            for _ in range(5):
                await boxes_found(runtime, "a")
            await runtime.serve_models(
                config_of(a={"devices": ["cpu:1"]}, b={"devices": ["cpu:1"], "deadline_ms": 0.01})
            )
            await until(lambda: list(runtime.lanes) == ["cpu:1"])
            with pytest.raises(RequestError, match="needs about"):
                await boxes_found(runtime, "b")
            assert await boxes_found(runtime, "a") > 0

    faults = []
    asyncio.run(scenario())
    assert faults == []
