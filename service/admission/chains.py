"""The stages of a pipeline or of a model in several segments, and the numbers of crops that they have had."""

import math
from collections.abc import Mapping
from typing import Final

from service.admission.costs import ReplicaCost
from service.admission.interface import JobSpec, StageSpec

_COUNT_MEMORY: Final = 32  # requests
_CROWD_DEVIATIONS: Final = 1.5


class CropCount:
    """Until the first request has been seen, the most that there may be."""

    def __init__(self, most: int) -> None:
        self.mean = float(most)
        self.crowd = most  # few requests have more
        self._most = most
        self._variance = 0.0
        self._count = 0

    def planned(self, crowding: float) -> int:
        """A crowd at 1, the mean at 0, and a single crop at -1."""
        reach = self.crowd - self.mean if crowding > 0 else self.mean
        return max(1, round(self.mean + crowding * reach))

    def add(self, crops: int) -> None:
        self._count += 1
        gain, error = 1 / min(self._count, _COUNT_MEMORY), crops - self.mean
        self.mean += gain * error
        self._variance = (1 - gain) * (self._variance + gain * error * error)
        self.crowd = max(1, min(self._most, round(self.mean + _CROWD_DEVIATIONS * math.sqrt(self._variance))))


class Stage:
    def __init__(self, index: int, spec: StageSpec) -> None:
        self.index = index
        self.model, self.after, self.lane_of = spec.model, spec.after, spec.lane_of
        self.segment_of, self._only_on = spec.segment_of, spec.only_on
        self.crops = None if spec.most_inputs is None else CropCount(spec.most_inputs)
        self.has_followers = False
        # The first stage on the same lanes. To other streams, all of those are one stream with one run.
        self.home = self
        self.label = ""  # of that stream

    def exists_after(self, device: str) -> bool:
        """Whether its model, begun on that lane, has this segment."""
        return not self._only_on or device in self._only_on

    def most_in_a_job(self, cost: ReplicaCost) -> int:
        return 1 if self.crops is None else cost.max_batch


class Chain:
    def __init__(self, request: JobSpec, costs: Mapping[str, list[ReplicaCost]]) -> None:
        self.name = request.chain or request.model
        self._model, self._specs = request.model, request.stages
        self.stages = [Stage(index, spec) for index, spec in enumerate((StageSpec(request.model, -1), *request.stages))]
        homes: dict[frozenset[str], Stage] = {}
        for stage in self.stages:
            if stage.index:
                self.stages[stage.after].has_followers = True
            if stage.lane_of is not None:
                stage.home = self.stages[stage.lane_of].home
            else:
                stage.home = homes.setdefault(frozenset(costs[stage.model][0].model.devices), stage)
            stage.label = f"{self.name}\n{stage.home.model}"

    def serves(self, request: JobSpec) -> bool:
        return request.model == self._model and (request.stages is self._specs or request.stages == self._specs)

    def has_model(self, name: str) -> bool:
        return any(stage.model == name for stage in self.stages)
