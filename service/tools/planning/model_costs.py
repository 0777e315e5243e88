"""What the configured models cost, by the profile."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from service.admission.interface import CostEstimates, ScheduledModel, deadline_of
from service.config.schema import Config
from service.models.profiles import Profile, ReplicaProfile
from service.tools.planning.site import VideoSource, Workload
from service.tools.simulator.routes import mean_inputs, run_s
from service.tools.simulator.world import Route

_P99_IN_DEVIATIONS = 2.33
_LEAST_NOISE, _MOST_NOISE = 0.01, 0.2


class ModelCosts:
    def __init__(self, config: Config, profile: Profile) -> None:
        self._config, self._profile = config, profile
        self._entries: dict[str, list[ReplicaProfile]] = {}  # a later segment is a model here
        for entry in profile.replicas:
            if entry.whole_model in config.models:
                self._entries.setdefault(entry.model, []).append(entry)
        self._all = [entry for entries in self._entries.values() for entry in entries]
        self._estimates = profile.estimates().of({entry.replica for entry in self._all})
        self.solo = self._estimates.solo
        cpu_lanes = {entry.device for entry in profile.replicas if entry.device.startswith("cpu")}
        self._cpu_threads = max(1, (profile.cpu_cores or 1) // max(1, len(cpu_lanes)))

    def deadline_s(self, model: str) -> float:
        wholes = ([first, *self._profile.later_segments(first)] for first in self._entries[model])
        solo_s = max(sum(self.solo[entry.replica].run_s for entry in whole) for whole in wholes)
        return deadline_of(self._config.models[model].deadline_ms, solo_s)

    def scheduled(self) -> tuple[ScheduledModel, ...]:
        models = []
        for name, entries in self._entries.items():
            whole, devices = entries[0].whole_model, tuple(entry.device for entry in entries)
            table = self._config.models[whole]
            terms = table.priority, table.max_slowdown, table.min_rate if name == whole else None
            models.append(ScheduledModel(name, devices, self.deadline_s(whole), *terms))
        return tuple(models)

    def noise(self) -> float:
        """The relative deviation of run times. Long runs count for more."""
        tail = sum(entry.alone_p99_ms for entry in self._all) / sum(entry.alone.p50_ms.value for entry in self._all)
        return min(max(math.log(tail) / _P99_IN_DEVIATIONS, _LEAST_NOISE), _MOST_NOISE)

    def has_timed_frames(self, model: str) -> bool:
        return all(entry.frame_ms for entry in self._entries[model])

    def with_frames(self, megapixels: Mapping[str, float]) -> CostEstimates:
        """In which those models prepare cameras' frames of that size."""
        solo = {
            entry.replica: replace(self.solo[entry.replica], prepare_s=_prepare_s(entry, megapixels.get(entry.model)))
            for entry in self._all
        }
        return replace(self._estimates, solo=solo)

    def workload(
        self, route: Route, per_second: float, megapixels: float | None, source: VideoSource | None
    ) -> Workload:
        """Replicas share the work as they are fast."""
        host_s = jobs = 0.0
        for stage, (model, inputs) in enumerate(mean_inputs(route)):
            entries = self._entries[model]
            speed = sum(1 / self.solo[entry.replica].run_s for entry in entries)
            for entry in entries:
                cost = self.solo[entry.replica]
                share, device_s = 1 / cost.run_s / speed, run_s(cost, inputs) * inputs / max(1, math.ceil(inputs))
                each_s = cost.each_crop_s if stage in route.counts else _prepare_s(entry, None if stage else megapixels)
                around_s = inputs * (each_s + cost.finish_s)
                host_s += share * (around_s + device_s * self._cpu_threads * entry.device.startswith("cpu"))
                jobs += share * max(min(1.0, inputs), inputs / cost.max_batch)
        return Workload((), route, per_second, host_s, jobs, source)


def _prepare_s(entry: ReplicaProfile, megapixels: float | None) -> float:
    """A frame of that size, on the line through the sizes that were timed; else the profile's image."""
    if megapixels is None or len({size for size, _ in entry.frame_ms}) < 2:
        return entry.prepare_ms / 1000
    sizes, times_ms = zip(*entry.frame_ms, strict=True)
    slope, intercept = statistics.linear_regression(sizes, times_ms)
    return max(min(times_ms), intercept + slope * megapixels) / 1000
