"""Everything that a server runs apart from HTTP: the lanes, the scheduler and the telemetry."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NoReturn

from engines.core.errors import AbreastError
from engines.core.plan import Plan
from engines.images import kernels
from service.admission.interface import Replica, SchedulerSettings, Snapshot, deadline_of
from service.admission.scheduler import Scheduler
from service.common import compilation
from service.config.labels import labels_for
from service.config.schema import Config
from service.config.validation import suggest
from service.lanes.progress import ProgressReader
from service.models.estimates import CostSources, ProfileChoice, choose_profile
from service.models.origin import Origin
from service.models.placement import Placement, are_alike, place
from service.models.registry import ModelRegistry, warn_if_unmeetable
from service.models.served import Served, ServedModel, check_fit
from service.models.stages import with_segments
from service.runtime.background import BackgroundTasks, on_daemon_thread
from service.runtime.budget import MemoryBudget
from service.runtime.counts import RequestCounts
from service.runtime.dispatcher import Dispatcher
from service.runtime.errors import RequestError
from service.runtime.intake import Intake, RefusalPacer
from service.runtime.lane_set import LaneSet
from service.runtime.ledger import Ledger
from service.telemetry.board import read_board, read_heat
from service.telemetry.heat import Heat
from service.telemetry.memory_load import BandwidthReading, MemoryLoad

log = logging.getLogger("abreast")

Labels = Mapping[str, tuple[str, ...]]  # by model
ConfigCheck = Callable[[Config, Mapping[str, Plan], Labels], None]

_USUAL_DRAIN_S = 1.0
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
        self.has_started = asyncio.Event()
        self.started_at = time.monotonic()
        self.models = ModelRegistry()
        self.reloads = {"done": 0, "failed": 0}
        self.reload_error: str | None = None  # of the last one
        self.costs = CostSources()
        self.budget = MemoryBudget(config.limits.max_held_mb)
        self.intake = Intake()
        self.refusal_pacer = RefusalPacer()
        self.decoders = 1  # images that each lane decodes at once
        self.request_counts = RequestCounts([*config.models, *config.pipelines])
        self.bandwidth = BandwidthReading(None, "none", "The counter has not been read yet.")
        self.heat = Heat()
        self.ledger = Ledger()  # of each request to a known model
        self.ledger.listeners += [self.request_counts.count, lambda each: self.refusal_pacer.count_request(each.ended)]
        self.config_checks: list[ConfigCheck] = [check_fit]  # before anything is loaded; they raise
        self.on_switch: list[Callable[[], None]] = []  # called once started, and after each reload
        self._tasks = BackgroundTasks()
        self._retiring: set[asyncio.Task[None]] = set()
        self._closing = ExitStack()
        self._closing.callback(self.budget.pool.close)
        self._progress = ProgressReader()
        self._closing.callback(self._progress.close)
        self._lane_set = LaneSet(config.server, self.budget.pool.fd, self._progress.writing_fd, self._tasks)
        self.lanes = self._lane_set.by_device

    async def start(self) -> None:
        for reason in filter(None, (kernels.absence(), compilation.absence())):
            log.warning("%s", reason)
        placements, labels = await self._place(self.config, ())
        self.costs.warm_up |= await self._lane_set.load(placements, labels)
        self.decoders = self._lane_set.decoders
        await self._read_board()  # the counters may have arrived during a build of minutes
        admission = self.config.admission
        settings = SchedulerSettings(
            admission.policy, admission.max_queue, admission.budget_gbps, self.decoders, grant_ahead=True
        )
        self.scheduler = Scheduler([], self.costs.estimates([], self.board), settings, time.monotonic)
        self.dispatcher = Dispatcher(
            self.scheduler, self.lanes, self._progress, drops_late_work=admission.policy != "fifo"
        )
        self._closing.callback(self.dispatcher.stop)
        self.ledger.listeners.append(self.dispatcher.note_reply)
        self._switch(self.config, placements, labels, choose_profile(with_segments(placements), self.board))
        for chore in (self._follow_bandwidth(), self._follow_heat(), self._follow_board()):
            self._tasks.start(chore)
        self.started, self.started_at = True, time.monotonic()
        self.has_started.set()
        self._announce_switch()

    async def serve_models(self, config: Config) -> None:
        """Changes over to this configuration's models at one moment, or raises and changes nothing.

        One call at a time. A model that has not changed is not touched, and one that leaves finishes its requests.
        """
        current = [each for model in self.models.values() for each in model.placements]
        placed, labels = await self._place(config, current)
        profile = await asyncio.to_thread(choose_profile, with_segments(placed), self.board)
        joining: list[Placement] = []
        for name in config.models:
            replicas, old = [each for each in placed if each.name == name], self.models.get(name)
            if old is None or old.labels != labels[name] or not are_alike(old.placements, replicas):
                joining += self._with_free_key(replicas, config)
        retiring = set(self._retiring)
        try:
            self.costs.warm_up |= await self._lane_set.load(joining, labels)
        except AbreastError:
            if not retiring:
                raise
            await asyncio.wait(retiring)  # they may hold the handles or the memory that were short
            self.costs.warm_up |= await self._lane_set.load(joining, labels)
        self._switch(config, joining, labels, profile)
        self._announce_switch()
        if self._retiring:  # so that the caller finds them gone, unless a slow client keeps one
            await asyncio.wait(self._retiring, timeout=_USUAL_DRAIN_S)

    def snapshot(self) -> Snapshot:
        """The scheduler's, by the models' names, and without those that are leaving."""
        snapshot = self.scheduler.snapshot()
        names = {each.key: each.name for model in self.models.values() for each in model.replicas}
        replicas = []
        for each in snapshot.replicas:
            if each.model in names:
                mixes = tuple(
                    replace(mix, beside=tuple(Replica(names[other.model], other.device) for other in mix.beside))
                    for mix in each.mixes
                    if all(other.model in names for other in mix.beside)
                )
                replicas.append(replace(each, model=names[each.model], mixes=mixes))
        lanes = tuple(lane for lane in snapshot.lanes if lane.device in self.lanes)
        return replace(snapshot, replicas=tuple(replicas), lanes=lanes)

    async def watch(self) -> None:
        await self._tasks.watch()

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._lane_set.stop()
        self._closing.close()

    def require_started(self) -> None:
        if not self.started:
            message = "The server is still building or loading its models. Retry once /v2/health/ready answers 200."
            raise RequestError("starting", message, retry_after_s=1)

    def model(self, name: str) -> Served:
        return self.models.served.get(name) or self.refuse_model(name)

    def refuse_model(self, name: str) -> NoReturn:
        known = [*self.config.models, *self.config.pipelines]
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

    def is_ready(self, served: Served) -> bool:
        return all(any(self._can_run(each) for each in model.placements) for model in served.models)

    def _can_run(self, placement: Placement) -> bool:
        return all(self.lanes[str(each.device)].state == "ready" for each in with_segments([placement]))

    async def _place(self, config: Config, current: Sequence[Placement]) -> tuple[list[Placement], Labels]:
        placements, labels = await on_daemon_thread(partial(_place_and_label, config, current))
        for check in self.config_checks:
            check(config, {each.name: each.artifact.plan for each in placements}, labels)
        return placements, labels

    def _with_free_key(self, replicas: Sequence[Placement], config: Config) -> list[Placement]:
        first = replicas[0]
        taken = {each.model for each in self.costs.warm_up} | (config.models.keys() - {first.name})
        numbers = itertools.chain([0], itertools.count(1 + sum(self.reloads.values())))
        number = next(number for number in numbers if replace(first, reload=number).key not in taken)
        return [replace(each, reload=number) for each in replicas]

    def _switch(self, config: Config, joining: Sequence[Placement], labels: Labels, profile: ProfileChoice) -> None:
        """To the configuration's models, of which those that join are loaded and timed."""
        self.costs.adopt(profile, or_keep=True)
        estimates = self.costs.estimates([*self.models.replicas, *with_segments(joining)], self.board)
        self.scheduler.revise(estimates)
        models = dict(self.models)
        for name in dict.fromkeys(each.name for each in joining):
            replicas = tuple(each for each in joining if each.name == name)
            run_s = max(sum(estimates.solo[each.replica].run_s for each in with_segments([one])) for one in replicas)
            deadline_s = deadline_of(config.models[name].deadline_ms, run_s)
            model = models[name] = ServedModel(name, replicas, labels[name], deadline_s)
            warn_if_unmeetable(model, estimates)
            for scheduled in model.scheduled():
                self.scheduler.add_model(scheduled, estimates)
        for lane in self.lanes.values():
            if lane.listener is None:  # a new one
                lane.listener = self.dispatcher
                (self.scheduler.lane_up if lane.state == "ready" else self.scheduler.lane_down)(lane.device)
        self.config = config
        for model in self.models.replace((models[name] for name in config.models), config.pipelines):
            self._retiring.add(task := self._tasks.start(self._retire(model)))
            task.add_done_callback(self._retiring.discard)
        for name in self.models.served:
            self.request_counts.include(name)
        for pipeline in self.models.pipelines.values():
            warn_if_unmeetable(pipeline, estimates)

    def _announce_switch(self) -> None:
        for listener in self.on_switch:
            listener()

    async def _retire(self, model: ServedModel) -> None:
        await self.models.drain(model)
        self.ledger.flush()
        keys = {each.key for each in model.replicas}
        for key in keys:
            self.scheduler.remove_model(key)
        await self._lane_set.unload(keys)
        for each in model.replicas:  # last, since its key counts as taken until then
            del self.costs.warm_up[each.replica]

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
                placements = [each for model in self.models.values() for each in model.replicas]
                profile = await asyncio.to_thread(choose_profile, placements, self.board)
                # A profile that a change has made stale stays. One that turns out never to have fitted this board
                # goes, as it would have at the start.
                self.costs.adopt(profile, or_keep=bool(self.board.changes_since(before)))
            self._revise_estimates()

    def _revise_estimates(self) -> None:
        before, estimates = self.scheduler.estimates, self.costs.estimates(self.models.replicas, self.board)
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


def _place_and_label(config: Config, current: Sequence[Placement]) -> tuple[list[Placement], Labels]:
    placements = place(config, current)
    return placements, {each.name: labels_for(each.name, each.artifact.plan, each.config.labels) for each in placements}
