"""Everything that a server runs apart from HTTP: the lanes, the scheduler and the telemetry."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from engines.images import kernels
from service.admission.interface import Replica, SchedulerSettings, deadline_of
from service.admission.scheduler import Scheduler
from service.config.labels import labels_for
from service.config.schema import Config
from service.config.validation import suggest
from service.lanes.lane import Lane
from service.lanes.messages import LaneModel, LaneSpec
from service.lanes.progress import ProgressReader
from service.models.estimates import CostSources
from service.models.origin import Origin
from service.models.placement import Placement, place, repair
from service.models.registry import (
    ModelRegistry,
    ServedModel,
    warn_if_unmeetable,
)
from service.runtime.budget import MemoryBudget
from service.runtime.counts import RequestCounts
from service.runtime.dispatcher import Dispatcher
from service.runtime.errors import RequestError
from service.runtime.intake import Intake, RefusalPacer
from service.runtime.records import RequestRecord
from service.telemetry.board import read_board, read_heat
from service.telemetry.heat import Heat
from service.telemetry.memory_load import BandwidthReading, MemoryLoad

log = logging.getLogger("abreast")

Returned = TypeVar("Returned")

_MOST_DECODERS = 8  # a lane's threads share one GIL, which more would only wait for
_BANDWIDTH_INTERVAL_S = 0.5
_HEAT_INTERVAL_S = 1.0
_BOARD_INTERVAL_S = 10.0


class Runtime:
    """Requests enter through `InferenceRequest`. The scheduler and the dispatcher exist once `started` is true."""

    scheduler: Scheduler
    dispatcher: Dispatcher

    def __init__(self, config: Config, origin: Origin | None = None) -> None:
        self.config = config
        self.origin = origin
        self.board = read_board()
        self.started = False
        self.started_at = time.monotonic()
        self.models = ModelRegistry()
        self.lanes: dict[str, Lane] = {}
        self.costs = CostSources()
        self.budget = MemoryBudget(config.limits.max_held_mb)
        self.intake = Intake()
        self.refusal_pacer = RefusalPacer()
        self.decoders = 1  # images that each lane decodes at once
        self.request_counts = RequestCounts(config.models)
        self.bandwidth = BandwidthReading(None, "none", "The counter has not been read yet.")
        self.heat = Heat()
        # They hear of each request to a known model, as it ends.
        self.listeners: list[Callable[[RequestRecord], None]] = [self.request_counts.count]
        self._background: list[asyncio.Task[None]] = []
        self._closing = ExitStack()
        self._closing.callback(self.budget.pool.close)
        self._progress = ProgressReader()
        self._closing.callback(self._progress.close)

    async def start(self) -> None:
        if reason := kernels.absence():
            log.warning("%s", reason)
        placements = await _in_background(partial(place, self.config))
        labels = {each.name: labels_for(each.name, each.artifact.plan, each.config.labels) for each in placements}
        await self._start_lanes(placements, labels)
        for device, lane in self.lanes.items():  # one at a time, so that each is timed alone
            self.costs.warm_up |= {Replica(name, device): stages for name, stages in (await lane.measure()).items()}
        await self._read_board()  # the counters may have arrived during a build of minutes
        self.costs.find_profile(placements, self.board)
        self.costs.use_found_profile()
        admission = self.config.admission
        settings = SchedulerSettings(
            admission.policy, admission.max_queue, admission.budget_gbps, self.decoders, grant_ahead=True
        )
        self.scheduler = Scheduler([], self.costs.estimates([], self.board), settings, time.monotonic)
        self.dispatcher = Dispatcher(
            self.scheduler, self.lanes, self._progress, drops_late_work=admission.policy != "fifo"
        )
        self._closing.callback(self.dispatcher.stop)
        for name in self.config.models:
            self.add_model([each for each in placements if each.name == name], labels[name])
        chores = [self._follow_bandwidth(), self._follow_heat(), self._follow_board()]
        chores += [lane.supervise() for lane in self.lanes.values()]
        self._background = [asyncio.create_task(chore) for chore in chores]
        self.started, self.started_at = True, time.monotonic()

    def add_model(self, replicas: Sequence[Placement], labels: tuple[str, ...]) -> None:
        """Starts to serve a model that its lanes have loaded and timed."""
        name, config = replicas[0].name, replicas[0].config
        estimates = self.costs.estimates([*self.models.placements, *replicas], self.board)
        run_s = max(estimates.solo[each.replica].run_s for each in replicas)
        model = ServedModel(name, tuple(replicas), labels, deadline_of(config.deadline_ms, run_s))
        warn_if_unmeetable(model, estimates)
        self.models.add(model)
        self.request_counts.include(name)
        self.scheduler.add_model(model.scheduled(), estimates)
        for device in model.devices:
            if self.lanes[device].state != "ready":
                self.scheduler.lane_down(device)

    async def remove_model(self, name: str) -> None:
        """Returns once the requests that it had are answered. The other models are not disturbed."""
        await self.models.remove(name)
        self.scheduler.remove_model(name)

    async def watch(self) -> None:
        """Never returns. Raises what a background task raised, since the server must not go on without one."""
        await asyncio.gather(*map(asyncio.shield, self._background))

    async def stop(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await asyncio.gather(*(lane.stop() for lane in self.lanes.values()))
        self._closing.close()

    def require_started(self) -> None:
        if not self.started:
            message = "The server is still building or loading its models. Retry once /v2/health/ready answers 200."
            raise RequestError("starting", message, retry_after_s=1)

    def model(self, name: str) -> ServedModel:
        if self.started and (model := self.models.get(name)):
            return model
        known = self.models if self.started else self.config.models
        if name in known:
            self.require_started()
        raise RequestError("unknown_model", f"No model is named {name[:100]!r}. {suggest(name, known)}.")

    def default_detector(self) -> str:
        self.require_started()
        detectors = (name for name, model in self.models.items() if model.plan.task == "detect")
        name = self.config.deepstack.model or next(detectors, None)
        if name is None:
            for question in filter(None, (model.plan.question for model in self.models.values())):
                raise RequestError("unknown_model", f"This server has no detector. {question}")
            raise RequestError("unknown_model", "This server has no detector. Add one to its configuration.")
        return name

    def is_ready(self, model: ServedModel) -> bool:
        return any(self.lanes[device].state == "ready" for device in model.devices)

    async def _start_lanes(self, placements: list[Placement], labels: dict[str, tuple[str, ...]]) -> None:
        devices = list(dict.fromkeys(placement.device for placement in placements))
        cores = len(os.sched_getaffinity(0))
        self.decoders = max(1, min(_MOST_DECODERS, -(-cores // len(devices))))
        cpu_threads = max(1, cores // max(1, sum(device.kind == "cpu" for device in devices)))
        server = self.config.server
        for device in devices:
            own = [each for each in placements if each.device == device]
            models = tuple(
                LaneModel(each.name, each.artifact, labels[each.name], each.config.reduced_decode) for each in own
            )
            spec = LaneSpec(
                device,
                models,
                self.decoders,
                cpu_threads,
                server.device_timeout_s,
                server.log_format,
                self.budget.pool.fd,
                self._progress.writing_fd,
            )
            self.lanes[str(device)] = Lane(spec, partial(_in_background, partial(repair, own)))
        for outcome in await asyncio.gather(*(lane.start() for lane in self.lanes.values()), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _read_board(self) -> None:
        self.board = (await asyncio.to_thread(read_board)).filled_from(self.board)

    async def _follow_bandwidth(self) -> None:
        memory_load = self._closing.enter_context(MemoryLoad(self.board))
        while True:
            self.bandwidth = memory_load.read()
            self.scheduler.observe_bandwidth(self.bandwidth.gbps)
            await asyncio.sleep(_BANDWIDTH_INTERVAL_S)

    async def _follow_heat(self) -> None:
        while True:
            self.heat = await asyncio.to_thread(read_heat)
            await asyncio.sleep(_HEAT_INTERVAL_S)

    async def _follow_board(self) -> None:
        """The power mode and the clocks can change, and in a container they are unknown until the counters arrive."""
        while True:
            await asyncio.sleep(_BOARD_INTERVAL_S)
            if any(self.heat.throttled.values()):  # which lowers the clocks' ceilings, and is no change of settings
                continue
            before = self.board
            await self._read_board()
            if before.settings() != self.board.settings():
                await asyncio.to_thread(self.costs.find_profile, self.models.placements, self.board)
                # A profile that a change has made stale stays, and live timings correct it. One that turns out
                # never to have fitted this board goes, as it would have at the start.
                if self.costs.found.profile is not None or not self.board.changes_since(before):
                    self.costs.use_found_profile()
            self._revise_estimates()

    def _revise_estimates(self) -> None:
        before, estimates = self.scheduler.estimates, self.costs.estimates(self.models.placements, self.board)
        if estimates != before:
            self.scheduler.revise(estimates)
        if estimates.peak_gbps != before.peak_gbps:
            log.info(
                "The board's settings have changed or become known. The sustainable DRAM bandwidth is now %.1f GB/s "
                "(%s), not %.1f.",
                estimates.peak_gbps,
                self.costs.peak_source,
                before.peak_gbps,
            )


def _in_background(function: Callable[[], Returned]) -> "asyncio.Future[Returned]":
    """On a daemon thread, so that a signal need not wait out a build of minutes."""
    ended: Future[Returned] = Future()
    ended.set_running_or_notify_cancel()

    def work() -> None:
        try:
            ended.set_result(function())
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(ended)
