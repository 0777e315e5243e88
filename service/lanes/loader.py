"""Loads and unloads a lane's models, on a thread of its own, while the others serve."""

import logging
import queue
import threading
import time
from collections.abc import Iterable

from engines.core.errors import AbreastError, DeviceFault
from engines.images.memory import release_freed_memory
from engines.tasks.warm_up import StageTimes, median_times
from service.lanes.messages import LaneModel, Load, Measure, Measured, NotLoaded, Unload, Unloaded
from service.lanes.models import LoadedModel, LoadedModels
from service.lanes.worker import Worker
from service.processes.channel import Channel

log = logging.getLogger("abreast")

_MOST_TIMED_RUNS = 5
_TIMING_BUDGET_S = 0.25
_TIMING_SHARE = 0.25  # of the device's time, which the models that are serving lose meanwhile
_POLL_S = 0.005


class Loader:
    def __init__(self, models: LoadedModels, worker: Worker, channel: Channel) -> None:
        self._models = models
        self._worker = worker
        self._between_jobs = worker.device.between_jobs
        self._channel = channel
        self.orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            order = self.orders.get()
            if isinstance(order, Measure):
                self._channel.send(self._between_jobs(self._measure_all))
            elif isinstance(order, Load):
                self._channel.send(self._load(order.models))
            elif isinstance(order, Unload):
                self._unload(order.keys)
                self._channel.send(Unloaded())

    def _measure_all(self) -> Measured:
        for model in self._models.by_key.values():
            model.measure()
        return Measured({key: model.measure_batches() for key, model in self._models.by_key.items()})

    def _load(self, wanted: tuple[LaneModel, ...]) -> Measured | NotLoaded:
        """All of them, or none."""
        times = {}
        for each in wanted:
            try:
                model = self._models.load(each, self._between_jobs)
                times[each.key] = model.times or self._time(model)
            except Exception as error:
                if isinstance(error, DeviceFault) and each.key in self._models.by_key:
                    raise  # in a run, after which only a new process is safe
                if not isinstance(error, AbreastError):
                    log.exception("%s could not be loaded", each.key)
                self._unload(each.key for each in wanted)
                return NotLoaded(each.key, str(error) if isinstance(error, AbreastError) else f"{error!r}.")
        return Measured(times)

    def _time(self, model: LoadedModel) -> StageTimes:
        """Each run has the device to itself, and jobs go on between the runs."""
        runs: list[StageTimes] = []
        spent_s = 0.0
        self._models.on_engines_thread(lambda: model.measure(most_runs=1), self._between_jobs)  # a slow one
        while len(runs) < _MOST_TIMED_RUNS and spent_s < _TIMING_BUDGET_S:
            runs.append(run := self._between_jobs(lambda: model.measure(most_runs=1)))
            spent_s += (taken_s := run.total_s)
            time.sleep(min(taken_s, _TIMING_BUDGET_S) * (1 / _TIMING_SHARE - 1))
        model.adopt(median_times(runs))
        return self._between_jobs(model.measure_batches)

    def _unload(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (model := self._models.by_key.get(key)) is None:
                continue
            # Its requests have ended, but the job of a client that left may still be on the device.
            while self._models.is_last_of_engine(model) and len(model.free_slots) < len(model.engine.slots):
                time.sleep(_POLL_S)
            self._worker.forget(model)
            self._models.unload(key, self._between_jobs)
        release_freed_memory()  # on a Jetson the GPU and the DLA need the same DRAM
