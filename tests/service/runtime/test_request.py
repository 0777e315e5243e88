"""The runtime through its one entry, with no HTTP."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from engines.core.payloads import EncodedImage, Options
from service.admission.interface import Replica
from service.config.schema import Config
from service.models.defaults.embedded import SHAPES_MODEL
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest
from service.runtime.runtime import Runtime
from tests.scenes import PICTURE, shapes_table
from tests.servers import run_abreast

TABLE = {"path": SHAPES_MODEL, "devices": ["cpu:0"], "deadline_ms": 60_000}


@asynccontextmanager
async def running(*names):
    runtime = Runtime(Config.model_validate({"models": dict.fromkeys(names, TABLE)}))
    try:
        await runtime.start()
        yield runtime
    finally:
        await runtime.stop()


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
            assert runtime.request_counts.outcomes["a"] == {"on_time": 1, "invalid": 1, "failed": 1}
            assert runtime.budget.held == 0

    asyncio.run(scenario())


def test_a_model_leaves_once_its_requests_are_answered_and_can_join_again():
    async def scenario():
        async with running("a", "b") as runtime:
            model, go_on = runtime.models["a"], asyncio.Event()
            slow = asyncio.create_task(boxes_found(runtime, "a", chosen=go_on.wait))
            leaving = asyncio.create_task(runtime.remove_model("a"))
            found = await boxes_found(runtime, "b")
            with pytest.raises(RequestError, match="No model is named 'a'"):
                await boxes_found(runtime, "a")
            assert not leaving.done()
            go_on.set()
            assert await slow == found
            await leaving
            assert [each.model for each in runtime.scheduler.snapshot().replicas] == ["b"]
            runtime.add_model(model.placements, model.labels)
            assert await boxes_found(runtime, "a") == found

    asyncio.run(scenario())


def test_the_profile_stays_in_use_for_the_models_that_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path))
    (tmp_path / "abreast.toml").write_text(shapes_table("a", "cpu:0") + shapes_table("b", "cpu:0"))
    run_abreast("profile", tmp_path / "abreast.toml", "--seconds", 1).check_returncode()

    async def scenario():
        async with running("a", "b") as runtime:
            profiled, (old,) = runtime.costs.found.profile.estimates().solo, runtime.models["a"].placements
            await runtime.remove_model("a")
            retrained = old.artifact.model_copy(update={"folder": tmp_path, "first_release_key": None})
            runtime.add_model([type(old)("a", old.device, retrained, old.config)], ())
            solo, a, b = runtime.scheduler.estimates.solo, Replica("a", "cpu:0"), Replica("b", "cpu:0")
            assert (solo[a].run_s, solo[b]) == (runtime.costs.warm_up[a].run_s, profiled[b])

    asyncio.run(scenario())
