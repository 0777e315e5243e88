"""A runtime in the test's own process, with the embedded detector under any names."""

from contextlib import asynccontextmanager

from service.config.schema import Config
from service.models.defaults.embedded import SHAPES_MODEL
from service.runtime.runtime import Runtime

TABLE = {"path": SHAPES_MODEL, "devices": ["cpu:0"], "deadline_ms": 60_000}


def config_of(**changes):
    return Config.model_validate({"models": {name: TABLE | keys for name, keys in changes.items()}})


@asynccontextmanager
async def running(*names):
    runtime = Runtime(config_of(**{name: {} for name in names}))
    try:
        await runtime.start()
        yield runtime
    finally:
        await runtime.stop()
