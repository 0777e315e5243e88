"""The server's lanes: one starts with the first model on its device, and stops with the last."""

import asyncio
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from engines.core.devices import Device
from engines.tasks.warm_up import StageTimes
from service.admission.interface import Replica
from service.config.schema import ServerConfig
from service.lanes.lane import Lane
from service.lanes.messages import LaneModel, LaneSpec
from service.models.placement import Placement, repair
from service.models.stages import has_own_engine, times_by_segment, with_segments
from service.runtime.background import BackgroundTasks, on_daemon_thread

_MOST_DECODERS = 8  # a lane's threads share one GIL, which more would only wait for


def decoders_for(cores: int, lanes: int) -> int:
    return max(1, min(_MOST_DECODERS, -(-cores // lanes)))


class LaneSet:
    def __init__(self, server: ServerConfig, shared_memory_fd: int, progress_fd: int, tasks: BackgroundTasks) -> None:
        self.by_device: dict[str, Lane] = {}
        self.decoders = 1  # images that each lane decodes at once
        self._server = server
        self._fds = shared_memory_fd, progress_fd
        self._tasks = tasks
        self._placements: list[Placement] = []
        self._supervisors: dict[Lane, asyncio.Task[None]] = {}
        self._alive: set[Lane] = set()  # also those that are starting or stopping
        self._changing = asyncio.Lock()

    async def load(
        self, placements: Sequence[Placement], labels: Mapping[str, tuple[str, ...]]
    ) -> dict[Replica, StageTimes]:
        """Loads, warms and times all of them, or else raises and keeps none. `labels` is by the models' names."""
        wanted: dict[Device, tuple[LaneModel, ...]] = {}
        replicas = list(filter(has_own_engine, with_segments(placements)))
        for each in replicas:
            model = LaneModel(each.key, each.artifact, labels.get(each.name, ()), each.config.reduced_decode)
            wanted[each.device] = (*wanted.get(each.device, ()), model)
        async with self._changing:
            if wanted and not self._placements:
                self.decoders = decoders_for(len(os.sched_getaffinity(0)), len(wanted))
            self._placements += replicas
            new = {
                device: self._new_lane(device, models)
                for device, models in wanted.items()
                if str(device) not in self.by_device
            }
            try:
                for outcome in await asyncio.gather(*(lane.start() for lane in new.values()), return_exceptions=True):
                    if outcome is not None:
                        raise outcome
                times: dict[Replica, StageTimes] = {}
                for device, models in wanted.items():  # one at a time, so that they do not slow each other
                    timed = await (new[device].measure() if device in new else self.by_device[str(device)].load(models))
                    times |= {Replica(key, str(device)): stages for key, stages in timed.items()}
            except Exception:
                await self._stop(new.values())
                await self._unload({each.key for each in replicas})
                raise
            for lane in new.values():
                self.by_device[lane.device] = lane
                self._supervisors[lane] = self._tasks.start(lane.supervise())
            return times_by_segment(placements, times)

    async def unload(self, keys: Collection[str]) -> None:
        async with self._changing:
            await self._unload(keys)

    async def stop(self) -> None:
        await self._stop(self._alive)

    async def _unload(self, keys: Collection[str]) -> None:
        self._placements = [each for each in self._placements if each.key not in keys]
        for lane in list(self.by_device.values()):
            await lane.unload(keys)
            if not lane.spec.models:
                del self.by_device[lane.device]
                (supervisor := self._supervisors.pop(lane)).cancel()
                lane.listener = None
                await asyncio.wait([supervisor])
                await self._stop([lane])

    async def _stop(self, lanes: Iterable[Lane]) -> None:
        stopping = list(lanes)
        await asyncio.gather(*(lane.stop() for lane in stopping))
        self._alive.difference_update(stopping)

    def _new_lane(self, device: Device, models: tuple[LaneModel, ...]) -> Lane:
        cpu_lanes = {each.device for each in self._placements if each.device.kind == "cpu"}
        cpu_threads = max(1, len(os.sched_getaffinity(0)) // max(1, len(cpu_lanes)))
        server = self._server
        spec = LaneSpec(
            device, models, self.decoders, cpu_threads, server.device_timeout_s, server.log_format, *self._fds
        )
        lane = Lane(spec, partial(self._repair, device))
        self._alive.add(lane)
        return lane

    async def _repair(self, device: Device) -> None:
        await on_daemon_thread(partial(repair, [each for each in self._placements if each.device == device]))
