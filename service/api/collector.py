"""The server's Prometheus metrics. Only times are counted here; all else is read from its owner at each scrape."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from service.admission.interface import Snapshot
from service.lanes.lane import LaneState
from service.models.profiles import ProfileState
from service.runtime.records import REFUSAL_CODES, Outcome, RequestRecord
from service.runtime.runtime import Runtime
from service.telemetry.hardware import describe_hardware

_STAGES = ("queue", "preprocess", "infer", "postprocess")
_STAGE_BOUNDS_S = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0)
_REQUEST_BOUNDS_S = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.033, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_GIGA = 1e9
_TIMES_AT_ONCE = 256  # requests whose times enter the histograms together

Values = Mapping[tuple[str, ...], float | None]  # by the labels' values


class _Histogram:
    """prometheus-client's own takes a lock and walks its buckets, five times a request on the event loop."""

    def __init__(self, bounds: Iterable[float]) -> None:
        self._counts = dict.fromkeys((*bounds, math.inf), 0)  # of the times up to each bound
        self._sum = 0.0

    def observe(self, seconds: Iterable[float]) -> None:
        ordered = sorted(seconds)
        self._sum += sum(ordered)
        for bound in self._counts:
            self._counts[bound] += bisect_right(ordered, bound)

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        buckets = zip(map(floatToGoString, self._counts), self._counts.values(), strict=True)
        family.add_metric(labels, list(buckets), self._sum)


class Metrics(Collector):
    """Not thread-safe: collect on the event loop."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._version = version("abreast")
        self._totals: defaultdict[str, _Histogram] = defaultdict(lambda: _Histogram(_REQUEST_BOUNDS_S))
        self._stages: defaultdict[str, list[_Histogram]] = defaultdict(
            lambda: [_Histogram(_STAGE_BOUNDS_S) for _ in _STAGES]
        )
        self._new_times: defaultdict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._busy_s: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._held_s: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._runs: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._inputs: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def count(self, record: RequestRecord) -> None:
        for job in record.jobs or (record,):
            if job.run_s is not None:
                replica = (job.model, job.device)
                self._held_s[replica] += job.held_s
                self._inputs[replica] += job.inputs
                if not job.joined:
                    self._busy_s[replica] += job.run_s
                    self._runs[replica] += 1
        if record.prepare_s is None or record.run_s is None or record.finish_s is None:
            return
        total_s, stages_s = record.ended - record.arrived, record.prepare_s + record.run_s + record.finish_s
        times = self._new_times[record.model]
        times.append((total_s, max(0.0, total_s - stages_s), record.prepare_s, record.run_s, record.finish_s))
        if len(times) == _TIMES_AT_ONCE:
            self._observe(record.model)

    def _observe(self, model: str) -> None:
        columns = zip(*self._new_times.pop(model, ()), strict=True)
        for histogram, seconds in zip((self._totals[model], *self._stages[model]), columns, strict=False):
            histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime
        runtime.ledger.flush()
        about = (self._version, runtime.config.admission.policy, runtime.board.name)
        yield gauge("info", "The version, the policy and the board.", "version policy board", {about: 1})
        yield gauge("started", "0 while the models are built and loaded.", "", {(): runtime.started})
        reloads: Values = {(outcome,): count for outcome, count in runtime.reloads.items()}
        yield counter("reloads", "Reloads by how they ended.", "outcome", reloads)
        yield gauge("reload_failed", "1 if the last reload failed.", "", {(): runtime.reload_error is not None})
        yield gauge("held_bytes", "What requests hold of limits.max_held_mb.", "", {(): runtime.budget.held})
        yield from self._requests()
        if runtime.started:
            snapshot = runtime.snapshot()
            yield from self._models()
            yield from self._lanes(snapshot)
            yield from self._replicas(snapshot)
            yield from self._bandwidth(snapshot)
            yield from self._heat()

    def _requests(self) -> Iterator[Metric]:
        """Every series exists from the start, since `rate` does not see a first step from nothing."""
        request_counts = self._runtime.request_counts
        outcomes: Values = {
            (name, outcome): counts[outcome]
            for name, counts in request_counts.outcomes.items()
            for outcome in get_args(Outcome)
        }
        yield counter("requests", "Requests by how they ended.", "model outcome", outcomes)
        refusals: Values = {
            (name, reason): counts[reason]
            for name, counts in request_counts.refusals.items()
            for reason in REFUSAL_CODES
        }
        yield counter("refusals", "Requests answered with 429, by reason.", "model reason", refusals)
        totals = HistogramMetricFamily(
            "abreast_request_seconds", "From the body's arrival to the answer.", labels=["model"]
        )
        stages = HistogramMetricFamily(
            "abreast_stage_seconds", "The stages of answered requests.", labels=["model", "stage"]
        )
        for name in request_counts.outcomes:
            self._observe(name)
            self._totals[name].add_to(totals, name)
            for stage, histogram in zip(_STAGES, self._stages[name], strict=True):
                histogram.add_to(stages, name, stage)
        yield totals
        yield stages

    def _models(self) -> Iterator[Metric]:
        runtime = self._runtime
        models = runtime.models.served.values()
        for name, meaning, value in (
            ("model_ready", "1 while one of its lanes is ready.", runtime.is_ready),
            ("model_deadline_seconds", "Of requests that name none.", lambda model: model.deadline_s),
            ("model_priority", "1 is the highest.", lambda model: model.priority),
        ):
            yield gauge(name, meaning, "model", {(model.name,): value(model) for model in models})
        moved: Values = {(name,): bool(model.placements[0].notes) for name, model in runtime.models.items()}
        yield gauge("model_fallback", "1 if it is not where it asked to be.", "model", moved)
        crops: Values = {
            (name, stage.model.name, outcome): count
            for name, pipeline in runtime.models.pipelines.items()
            for stage in pipeline.crops
            for outcome, count in runtime.request_counts.crops_of(name, stage.model.name).items()
        }
        yield counter("crops", "Of answered requests, by what became of them.", "pipeline model outcome", crops)
        states: Values = {(state,): state == runtime.costs.found.state for state in get_args(ProfileState)}
        yield gauge("profile_state", "1 for the state of the contention profile.", "state", states)

    def _lanes(self, snapshot: Snapshot) -> Iterator[Metric]:
        lanes = self._runtime.lanes.values()
        hardware = {lane.device: describe_hardware(lane.spec.device, self._runtime.board) for lane in lanes}
        about: Values = {(device, name, str(stand_in).lower()): 1 for device, (name, stand_in) in hardware.items()}
        yield gauge("lane_info", "What really runs the lane.", "device hardware stand_in", about)
        states: Values = {(lane.device, state): lane.state == state for lane in lanes for state in get_args(LaneState)}
        yield gauge("lane_state", "1 for the state that the lane is in.", "device state", states)
        restarts: Values = {(lane.device,): lane.restarts for lane in lanes}
        yield counter("lane_restarts", "Times that its process was started again.", "device", restarts)
        depths: Values = {(lane.device,): lane.queue_depth for lane in snapshot.lanes}
        yield gauge("lane_queue_depth", "Admitted and unfinished requests.", "device", depths)
        holds: Values = {(lane.device,): lane.holds for lane in snapshot.lanes}
        yield counter("lane_holds", "Ready jobs held back for another lane's sake.", "device", holds)

    def _replicas(self, snapshot: Snapshot) -> Iterator[Metric]:
        replicas = {(each.model, each.device): each for each in snapshot.replicas}
        for name, meaning, sums in (
            ("lane_runs", "Runs of the device. A batch is one.", self._runs),
            ("lane_inputs", "Images and crops in those runs.", self._inputs),
            ("lane_busy_seconds", "Time on the device.", self._busy_s),
            ("lane_held_seconds", "Time for which ready jobs were held back from a free device.", self._held_s),
        ):
            yield counter(name, meaning, "model device", {key: sums[key] for key in replicas})
        for name, meaning, field in (
            ("solo_run_seconds", "Time on the device with nothing else running.", "solo_s"),
            ("slowdown_predicted_ratio", "Of recent runs, over the solo time.", "predicted_slowdown"),
            ("slowdown_observed_ratio", "Of the same runs.", "observed_slowdown"),
        ):
            yield gauge(name, meaning, "model device", {key: getattr(each, field) for key, each in replicas.items()})
        demands: Values = {key: _GIGA * each.demand_gbps for key, each in replicas.items()}
        yield gauge("demand_bytes_per_second", "Estimated DRAM traffic while it runs.", "model device", demands)

    def _bandwidth(self, snapshot: Snapshot) -> Iterator[Metric]:
        for name, meaning, gbps in (
            ("measured", "The memory controller's reading.", self._runtime.bandwidth.gbps),
            ("own", "Estimated, from the jobs of about the last second.", snapshot.own_gbps),
            ("outside", "Measured traffic that the server cannot explain.", snapshot.outside_gbps),
            ("budget", "admission.budget_gbps.", snapshot.budget_gbps),
        ):
            yield gauge(f"bandwidth_{name}_bytes_per_second", meaning, "", {(): gbps and _GIGA * gbps})
        peak: Values = {(self._runtime.costs.peak_source,): _GIGA * snapshot.peak_gbps}
        yield gauge("bandwidth_peak_bytes_per_second", "What the memory can sustain.", "source", peak)

    def _heat(self) -> Iterator[Metric]:
        heat = self._runtime.heat
        for name, meaning, label, values in (
            ("temperature_celsius", "Of a thermal zone.", "zone", heat.temperatures_c),
            ("throttled", "1 while heat lowers this part's clock.", "part", heat.throttled),
            ("rail_power_watts", "Of a supply rail. Some rails include others.", "rail", heat.rails_w),
        ):
            yield gauge(name, meaning, label, {(key,): value for key, value in values.items()})
        yield gauge("module_power_watts", "Of the whole module.", "", {(): heat.module_w})
        yield counter("overcurrent_events", "Since boot. Each slows the clocks.", "", {(): heat.overcurrent_events})


def gauge(name: str, meaning: str, labels: str, values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"abreast_{name}", meaning, labels=labels.split()), values)


def counter(name: str, meaning: str, labels: str, values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"abreast_{name}", meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    """An unknown value is left out, since a zero would pass for a reading."""
    for labels, value in values.items():
        if value is not None:
            family.add_metric(labels, float(value))
    return family
