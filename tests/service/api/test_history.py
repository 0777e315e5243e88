import asyncio
import sys
import time
from types import SimpleNamespace

import httpx
import pytest

from service.api.app import create_app
from service.api.history import KEPT_RUNS, KEPT_SECONDS, History, Ring
from service.config.schema import Config
from service.models.defaults.embedded import SHAPES_MODEL
from service.runtime.counts import RequestCounts
from service.runtime.errors import RequestError
from service.runtime.ledger import Ledger
from service.runtime.records import JobRecord, RequestRecord
from service.runtime.runtime import Runtime
from service.telemetry.heat import Heat
from service.telemetry.memory_load import BandwidthReading


class Past:
    """A history, with the little of a running server that it reads."""

    def __init__(self):
        scheduler = SimpleNamespace(snapshot=lambda: SimpleNamespace(own_gbps=3.0))
        self.runtime = SimpleNamespace(
            bandwidth=BandwidthReading(None, "none"), scheduler=scheduler, heat=Heat(), ledger=Ledger()
        )
        self.request_counts = RequestCounts(["yolo", "resnet"])
        self.history = History(self.runtime, self.request_counts)

    def answer(self, latency_s=0.01):
        now = time.monotonic()
        record = RequestRecord("yolo", now, now + 0.0955, 1)
        record.device, record.started, record.run_s, record.ended = "dla:0", now, 0.004, now + latency_s
        self._end(record)

    def refuse(self):
        record = RequestRecord("resnet", 0, 1, 1)
        record.error = RequestError("bandwidth", "No room.")
        self._end(record)

    def _end(self, record):
        self.request_counts.count(record)
        self.history.record(record)

    def second(self):
        self.history.end_second()
        return self.history.seconds.since(0)[-1]


def in_a_loop(test):
    async def run():
        test(Past())

    return lambda: asyncio.run(run())


@pytest.mark.parametrize(("count", "expected"), [(0, [2, 3, 4]), (2, [2, 3, 4]), (4, [4]), (5, []), (9, [])])
def test_a_ring_gives_what_came_after_a_count(count, expected):
    ring = Ring(3)
    for item in range(5):
        ring.add(item)
    assert ring.since(count) == expected


@in_a_loop
def test_each_second_sums_up_its_own_requests(past):
    for milliseconds in range(100, 0, -1):
        past.answer(milliseconds / 1000)
    past.refuse()
    first = past.second()
    yolo, resnet = first["models"]["yolo"], first["models"]["resnet"]
    assert (yolo.pop("deadlines_ms"), resnet.pop("deadlines_ms")) == ([95.5, 95.5], [1000, 1000])
    assert yolo == {"outcomes": {"on_time": 95, "late": 5}, "refusals": {}, "p50_ms": 50, "p99_ms": 99}
    assert resnet == {"outcomes": {"refused": 1}, "refusals": {"bandwidth": 1}, "p50_ms": None, "p99_ms": None}
    assert (first["measured_gbps"], first["own_gbps"]) == (None, 3)
    assert sum(late for *_, late, _inputs in past.history.runs.since(0)) == 5

    past.runtime.bandwidth = BandwidthReading(41.5, "sysfs")
    past.refuse()
    second = past.second()
    assert [model["outcomes"] for model in second["models"].values()] == [{}, {"refused": 1}]
    assert (second["measured_gbps"], second["busy"], second["models"]["yolo"]["p99_ms"]) == (41.5, {}, None)


@in_a_loop
def test_each_job_of_a_request_is_a_run_of_its_own_model_and_a_batch_is_busy_once(past):
    now = time.monotonic()
    record = RequestRecord("yolo", now, now + 1, 1)
    record.jobs = [JobRecord(model, now, now + 1, 1) for model in ("yolo", "resnet", "resnet", "resnet")]
    for job, device, inputs in zip(record.jobs, ("dla:0", "gpu", "gpu"), (1, 3, 2), strict=False):  # the last never ran
        job.device, job.started, job.run_s, job.inputs, job.joined = device, now, 0.1, inputs, inputs == 2
    record.run_s, record.ended = 0.3, now + 0.25
    past.history.record(record)
    second = past.second()
    assert [(run[0], run[-1]) for run in past.history.runs.since(0)] == [("yolo", 1), ("resnet", 3), ("resnet", 2)]
    assert second["runs"] == {"yolo": (1, 1), "resnet": (1, 5)} and second["busy"]["gpu"] == second["busy"]["dla:0"]
    assert [model["p50_ms"] for model in second["models"].values()] == [250, None]


@in_a_loop
def test_history_is_bounded_and_refusals_push_nothing_out(past):
    for _ in range(KEPT_RUNS + 100):
        past.answer()
    runs = past.history.runs.since(0)
    for _ in range(KEPT_SECONDS + 10):
        past.refuse()
        past.history.end_second()
    assert len(runs) == KEPT_RUNS and past.history.runs.since(0) == runs
    assert len(past.history.seconds.since(0)) == KEPT_SECONDS


def test_no_listener_keeps_a_record():
    async def end_one():
        runtime = Runtime(Config.model_validate({"models": {"yolo": {"path": SHAPES_MODEL}}}))
        create_app(runtime, None)
        record = RequestRecord("yolo", 0, 1, 1)
        record.device, record.ended = "gpu", 0.5
        record.started = record.run_s = record.prepare_s = record.finish_s = 0.1
        references = sys.getrefcount(record)
        runtime.ledger.add(record)
        runtime.ledger.flush()
        assert sys.getrefcount(record) == references

    asyncio.run(end_one())


def test_the_page_and_the_metrics_answer_before_the_models_are_loaded():
    async def get(*paths):
        app = create_app(Runtime(Config.model_validate({"models": {"yolo": {"path": SHAPES_MODEL}}})), None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            return [await client.get(path) for path in paths]

    page, news, metrics = asyncio.run(get("/", "/dashboard/news", "/metrics"))
    assert page.status_code == 200 and news.json() == {"started": False}
    assert "abreast_started 0.0" in metrics.text
    assert 'abreast_requests_total{model="yolo",outcome="late"} 0.0' in metrics.text
