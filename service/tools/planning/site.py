"""The load that is planned for, and the board that serves it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from service.admission.interface import CostEstimates, ScheduledModel, SchedulerSettings
from service.tools.simulator.world import Route


@dataclass(frozen=True)
class VideoSource:
    fps: float  # that it sends
    takes_turns: bool  # its table has an `fps`
    decode_s: float  # of one core, for each frame that it sends
    gbps: float  # of decoding, and of handing frames over


@dataclass(frozen=True)
class Workload:
    """Cameras that are alike, or the clients of a model or a pipeline."""

    tables: tuple[str, ...]  # of the configuration, such as cameras.gate
    route: Route
    per_second: float  # of each camera, or of all clients
    host_s: float  # of one core: a request's pre- and post-processing, and its runs on CPU lanes
    jobs: float  # of a request
    source: VideoSource | None = None


@dataclass(frozen=True)
class Site:
    workloads: tuple[Workload, ...]
    configured: tuple[int, ...]  # each camera's workload, in the configuration's order
    added: tuple[int, ...]  # further cameras are like these, in turn
    models: tuple[ScheduledModel, ...]
    estimates: CostEstimates
    settings: SchedulerSettings
    noise: float
    cores: int
    front_s: float  # for each job

    def senders(self, cameras: int) -> list[int]:
        """The workload of each of so many cameras, and then those of clients."""
        kinds = itertools.chain(self.configured, itertools.cycle(self.added))
        clients = (index for index, each in enumerate(self.workloads) if each.source is None)
        return [*itertools.islice(kinds, cameras), *clients]

    def load(self, cameras: int) -> list[Workload]:
        return [self.workloads[index] for index in self.senders(cameras)]

    def front_share(self, cameras: int) -> float:
        return sum(each.per_second * each.jobs * self.front_s for each in self.load(cameras))

    def busy_cores(self, cameras: int) -> dict[str, float]:
        """By what they do."""
        load = self.load(cameras)
        return {
            "decoding": sum(each.source.fps * each.source.decode_s for each in load if each.source),
            "lanes": sum(each.per_second * each.host_s for each in load),
            "front": self.front_share(cameras),
        }

    def video_gbps(self, cameras: int) -> float:
        return sum(each.source.gbps for each in self.load(cameras) if each.source)

    def with_deadlines(self, deadlines_s: Mapping[int, float]) -> "Site":
        """By workload."""
        workloads = (
            replace(each, route=replace(each.route, deadline_s=deadlines_s.get(index, each.route.deadline_s)))
            for index, each in enumerate(self.workloads)
        )
        return replace(self, workloads=tuple(workloads))
