"""Fixtures that load fresh stand-ins into the test's own process and leave no trace of them."""

import importlib
import sys
from pathlib import Path

import pytest

from engines.tensorrt.library import take_messages, tensorrt_logger

STANDINS = Path(__file__).resolve().parents[2] / "drivers" / "python"
PACKAGES = ("tensorrt", "pycuda", "cuda")
VERSIONS = ("8.5", "8.6", "10.3", "10.13", "11.4")
SETTINGS = ("DLA_CORES", "DLA_REJECT", "DLA_BUILD_FAULT", "NO_GPU", "GPU_FAULT", "GPU_REPLAY_MS")


def _unload():
    tensorrt_logger.cache_clear()
    take_messages()
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}


@pytest.fixture(name="standins")
def standins_fixture(monkeypatch):
    """A function that starts a stand-in GPU under a TensorRT version and returns it."""
    monkeypatch.syspath_prepend(STANDINS)
    for name in SETTINGS:
        monkeypatch.delenv(f"STANDIN_{name}", raising=False)
    before = _unload()
    started = []

    def start(version="10.3"):
        _unload()
        monkeypatch.setenv("STANDIN_TENSORRT_VERSION", version)
        started.append(importlib.import_module("cuda._gpu"))
        return started[-1]

    start()
    yield start
    _unload()
    sys.modules.update(before)
    for gpu in started:
        assert not gpu.thread.contexts
        assert gpu.fault or gpu.leaks() == []
