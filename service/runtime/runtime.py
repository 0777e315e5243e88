"""Everything that a server runs apart from HTTP: the lanes, the scheduler and the telemetry."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from engines.images import kernels
from service.admission.interface import CostEstimates, Replica, SchedulerSettings, deadline_of
from service.admission.scheduler import Scheduler
from service.config.home import abreast_home
from service.config.labels import labels_for
from service.config.schema import Config
from service.config.validation import suggest
from service.lanes.lane import Lane
from service.lanes.messages import LaneModel, LaneSpec, StageTimes
from service.models.placement import Placement, place
from service.models.profiles import FoundProfile, PeakSource, find_profile
from service.models.registry import ServedModel, estimates_from_profile, estimates_from_warm_up, warn_if_unmeetable
from service.runtime.dispatcher import Dispatcher
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.telemetry.board import read_board
from service.telemetry.memory_load import BandwidthReading, MemoryLoad

log = logging.getLogger("abreast")

_MOST_DECODERS = 4  # a lane's threads share one GIL, so more gain nothing
_BANDWIDTH_INTERVAL_S = 0.5
_BOARD_INTERVAL_S = 10.0


class Runtime:
    """`models`, `lanes`, `estimates`, `scheduler` and `dispatcher` are filled once `started` is true."""

    estimates: CostEstimates
    scheduler: Scheduler
    dispatcher: Dispatcher

    def __init__(self, config: Config) -> None:
        self.config = config
        self.board = read_board()
        self.started = False
        self.started_at = time.monotonic()
        self.models: dict[str, ServedModel] = {}
        self.lanes: dict[str, Lane] = {}
        self.profile = FoundProfile(None, None)
        self.bandwidth = BandwidthReading(None, "none", "The counter has not been read yet.")
        self.listeners: list[Callable[[RequestRecord], None]] = []  # hear of each request to a known model, as it ends
        self._placements: list[Placement] = []
        self._warm_up: dict[Replica, StageTimes] = {}
        self._in_use = self.profile  # what admission goes by; it may have gone stale since
        self._background: list[asyncio.Task[None]] = []
        self._closing = ExitStack()

    async def start(self) -> None:
        if reason := kernels.absence():
            log.warning("%s", reason)
        placements = self._placements = await _place_in_background(self.config)
        labels = {each.name: labels_for(each.name, each.artifact.plan, each.config.labels) for each in placements}
        workers = await self._start_lanes(placements)
        # One lane at a time, so that each is timed alone.
        self._warm_up = {
            Replica(name, device): stages
            for device, lane in self.lanes.items()
            for name, stages in (await lane.measure()).items()
        }
        await self._read_board()  # the counters may have arrived during a build of minutes
        self._find_profile()
        self._use_profile()
        self.estimates = self._form_estimates()
        for name, config in self.config.models.items():
            solo_s = max(cost.run_s for replica, cost in self.estimates.solo.items() if replica.model == name)
            replicas = tuple(each for each in placements if each.name == name)
            self.models[name] = ServedModel(name, replicas, labels[name], deadline_of(config.deadline_ms, solo_s))
            warn_if_unmeetable(self.models[name], self.estimates)
        admission = self.config.admission
        settings = SchedulerSettings(
            admission.policy, admission.max_queue, admission.budget_gbps, workers, grant_ahead=True
        )
        self.scheduler = Scheduler(
            [each.terms() for each in self.models.values()], self.estimates, settings, time.monotonic
        )
        self.dispatcher = Dispatcher(self.scheduler, self.lanes, drops_late_work=admission.policy != "fifo")
        chores = [self._follow_bandwidth(), self._follow_board(), *(lane.supervise() for lane in self.lanes.values())]
        self._background = [asyncio.create_task(chore) for chore in chores]
        self.started, self.started_at = True, time.monotonic()

    @property
    def peak_source(self) -> PeakSource:
        return self._in_use.peak_source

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
            raise RequestError(503, "starting", message, retry_after_s=1)

    def model(self, name: str) -> ServedModel:
        if name not in self.config.models:
            raise RequestError(
                404, "unknown_model", f"No model is named {name[:100]!r}. {suggest(name, self.config.models)}."
            )
        self.require_started()
        return self.models[name]

    def default_detector(self) -> str:
        self.require_started()
        detectors = (name for name, model in self.models.items() if model.plan.task == "detect")
        name = self.config.deepstack.model or next(detectors, None)
        if name is None:
            raise RequestError(404, "unknown_model", "This server has no detector. Add one to its configuration.")
        return name

    def is_ready(self, model: ServedModel) -> bool:
        return any(self.lanes[device].state == "ready" for device in model.devices)

    async def _start_lanes(self, placements: list[Placement]) -> int:
        """Returns how many images each lane decodes at once."""
        devices = list(dict.fromkeys(placement.device for placement in placements))
        cores = len(os.sched_getaffinity(0))
        workers = max(1, min(_MOST_DECODERS, -(-cores // len(devices))))
        cpu_threads = max(1, cores // max(1, sum(device.kind == "cpu" for device in devices)))
        server = self.config.server
        for device in devices:
            models = tuple(
                LaneModel(each.name, each.artifact, each.config.reduced_decode)
                for each in placements
                if each.device == device
            )
            spec = LaneSpec(device, models, workers, cpu_threads, server.device_timeout_s, server.log_format)
            self.lanes[str(device)] = Lane(spec)
        for outcome in await asyncio.gather(*(lane.start() for lane in self.lanes.values()), return_exceptions=True):
            if outcome is not None:
                raise outcome
        return workers

    def _find_profile(self) -> None:
        found = find_profile(abreast_home(), self._placements, self.board)
        if found.stale_reason and found.stale_reason != self.profile.stale_reason:
            log.warning("%s", found.stale_reason)
        self.profile = found

    def _use_profile(self) -> None:
        profile = self.profile.profile
        if profile is not None and profile != self._in_use.profile:
            log.info("Admission goes by the profile of %s", f"{profile.created:%Y-%m-%d}")
        self._in_use = self.profile

    def _form_estimates(self) -> CostEstimates:
        if self._in_use.profile is not None:
            return estimates_from_profile(self._in_use.profile, self._placements, self.board)
        return estimates_from_warm_up(self._placements, self._warm_up, self.board.assumed_peak_gbps())

    async def _read_board(self) -> None:
        self.board = (await asyncio.to_thread(read_board)).filled_from(self.board)

    async def _follow_bandwidth(self) -> None:
        memory_load = self._closing.enter_context(MemoryLoad(self.board))
        while True:
            self.bandwidth = memory_load.read()
            self.scheduler.observe_bandwidth(self.bandwidth.gbps)
            await asyncio.sleep(_BANDWIDTH_INTERVAL_S)

    async def _follow_board(self) -> None:
        """The power mode and the clocks can change, and in a container they are unknown until the counters arrive."""
        while True:
            await asyncio.sleep(_BOARD_INTERVAL_S)
            before = self.board
            await self._read_board()
            if before.settings() != self.board.settings():
                await asyncio.to_thread(self._find_profile)
                # A profile that a change has made stale stays, and live timings correct it. One that turns out
                # never to have fitted this board goes, as it would have at the start.
                if self.profile.profile is not None or not self.board.changes_since(before):
                    self._use_profile()
            self._revise_estimates()

    def _revise_estimates(self) -> None:
        before, self.estimates = self.estimates, self._form_estimates()
        if self.estimates != before:
            self.scheduler.revise(self.estimates)
        if self.estimates.peak_gbps != before.peak_gbps:
            log.info(
                "The board's settings have changed or become known. The sustainable DRAM bandwidth is now %.1f GB/s "
                "(%s), not %.1f.",
                self.estimates.peak_gbps,
                self.peak_source,
                before.peak_gbps,
            )


def _place_in_background(config: Config) -> "asyncio.Future[list[Placement]]":
    """On a daemon thread, so that a signal need not wait out a build of minutes."""
    placed: Future[list[Placement]] = Future()
    placed.set_running_or_notify_cancel()

    def work() -> None:
        try:
            placed.set_result(place(config))
        except Exception as error:
            placed.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(placed)
