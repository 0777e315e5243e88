"""A server on a made-up Orin NX, in a container that hides the device tree, whose counters come and go."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import httpx
import pytest

from service.api.app import create_app
from service.config.schema import Config
from service.lanes.lane import Lane
from service.models.defaults.embedded import SHAPES_MODEL
from service.models.placement import place
from service.models.profiles import Peak, profile_path
from service.runtime.runtime import Runtime
from service.telemetry.board import read_board
from service.telemetry.clocks import Clock
from service.telemetry.counters_file import Counters, write_counters
from tests.boards import write_files
from tests.service.tools.profiler.modelled_machine import Machine

UNKNOWN, ORIN_NX, SLOWED = (pytest.approx(gbps, abs=0.05) for gbps in (41.8, 71.7, 47.8))
CONFIG = Config.model_validate(
    {"models": {"yolo": {"path": SHAPES_MODEL, "devices": ["cpu"]}}, "admission": {"budget_gbps": 30}}
)
RUN_S = 1e-5  # so quick that the graph's traffic would pass any peak


class Container:
    def __init__(self, folder):
        self.home, self.counters = folder / "home", folder / "counters.json"
        soc = {"family": "Tegra", "soc_id": 35, "machine": "NVIDIA Jetson Orin NX Engineering Reference Developer Kit"}
        write_files(folder / "sys/devices/soc0", soc)
        self.board = partial(read_board, folder)
        self.reads = 0

    def read(self):
        self.reads += 1
        return self.board()

    def relay(self, mode="MAXN", mhz=3199):
        emc = Clock(mhz=665, max_mhz=mhz, locked=False)
        write_counters(
            self.counters, Counters(written_at=time.time(), power_mode=mode, emc=emc, bytes_per_emc_clock=32)
        )

    def profile(self, gbps, source, days_ago=0):
        """Of the board as it is now."""
        (placed,) = place(CONFIG)
        made = Machine({f"yolo@{placed.device}": (0.004, 30.0)}).profile(self.board(), seconds=1, repeats=2)
        (replica,) = made.replicas
        alone = replica.alone.model_copy(
            update={"mean_ms": replica.alone.mean_ms.model_copy(update={"value": 1000 * RUN_S})}
        )
        key = placed.artifact.key
        replica = replica.model_copy(
            update={"engine_key": key, "alone": alone, "demand_gbps": gbps, "demand_source": "estimate"}
        )
        changes = {"peak": Peak(gbps=gbps, source=source), "created": made.created - timedelta(days_ago)}
        made = made.model_copy(update={"replicas": (replica,), **changes})
        made.save(profile_path(self.home, made))

    @asynccontextmanager
    async def serving(self):
        runtime = Runtime(CONFIG)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(runtime, None))) as self.http:
            self.http.base_url = "http://localhost"
            try:
                await runtime.start()
                yield
            finally:
                await runtime.stop()

    async def peak(self):
        """Once the server has acted on a reading of the board that began after this call."""
        due = self.reads + 2
        while self.reads < due:
            await asyncio.sleep(0.01)
        self.shown = (await self.http.get("/v1/contention")).json()
        gbps, source = (self.shown["bandwidth"][key] for key in ("peak_gbps", "peak_source"))
        assert self.shown["replicas"][0]["demand_gbps"] == gbps
        assert self.shown["bandwidth"]["budget_gbps"] == 30
        metrics = (await self.http.get("/metrics")).text
        exported = metrics.partition(f'abreast_bandwidth_peak_bytes_per_second{{source="{source}"}}')[2].split()[0]
        assert float(exported) == pytest.approx(1e9 * gbps)
        return gbps, source


@pytest.fixture
def container(tmp_path, monkeypatch):
    container, measure = Container(tmp_path), Lane.measure

    async def measure_as_quick(lane):
        container.while_starting()
        return {name: times._replace(run_s=RUN_S) for name, times in (await measure(lane)).items()}

    container.while_starting = lambda: None
    monkeypatch.setenv("ABREAST_HOME", str(container.home))
    monkeypatch.setenv("ABREAST_COUNTERS", str(container.counters))
    monkeypatch.setattr("service.telemetry.counters_file.STALE_AFTER_S", 3600)
    monkeypatch.setattr("service.runtime.runtime.read_board", container.read)
    monkeypatch.setattr("service.runtime.runtime._BOARD_INTERVAL_S", 0.01)
    monkeypatch.setattr(Lane, "measure", measure_as_quick)
    return container


def peaks(container, *events):
    """At the start, and after each event."""

    async def run():
        async with container.serving():
            seen = [await container.peak()]
            for event in events:
                event()
                seen.append(await container.peak())
            return seen

    return asyncio.run(run())


def test_the_assumed_peak_follows_the_counters_and_outlasts_them(container, caplog):
    caplog.set_level(logging.INFO, "abreast")
    seen = peaks(container, container.relay, container.counters.unlink, partial(container.relay, "10W", 2133))
    assert seen == [(gbps, "assumed") for gbps in (UNKNOWN, ORIN_NX, ORIN_NX, SLOWED)]
    assert "is now 71.7 GB/s (assumed), not 41.8" in caplog.text
    assert caplog.text.count("is now") == 2


def test_counters_that_arrive_during_the_start_need_no_correction(container, caplog):
    caplog.set_level(logging.INFO, "abreast")
    container.while_starting = container.relay
    assert peaks(container) == [(ORIN_NX, "assumed")]
    assert "is now" not in caplog.text


def test_a_measured_peak_stands(container):
    container.relay()
    container.profile(55, "counter")
    container.counters.unlink()
    assert peaks(container, container.relay, partial(container.relay, "10W", 2133)) == [(55, "counter")] * 3
    assert container.shown["profile"]["state"] == "stale"


def test_a_peak_that_a_profile_only_assumed_is_corrected(container):
    container.profile(41.8, "assumed")
    assert peaks(container, container.relay) == [(UNKNOWN, "assumed"), (ORIN_NX, "assumed")]
    assert container.shown["profile"]["state"] == "current"


@pytest.mark.parametrize(("has_own", "expected"), [(True, (55, "counter")), (False, (ORIN_NX, "assumed"))])
@pytest.mark.slow
def test_a_profile_of_another_power_mode_is_given_up(container, has_own, expected):
    if has_own:
        container.relay()
        container.profile(55, "counter", days_ago=1)
    container.relay("10W", 2133)
    container.profile(35, "generator")
    container.counters.unlink()
    assert peaks(container, container.relay) == [(35, "generator"), expected]
