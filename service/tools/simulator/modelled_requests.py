"""A simulated request, and how far it has come through its stages."""

import random
from collections.abc import Callable

from service.admission.interface import JobSpec
from service.tools.simulator.world import Route

OnEnd = Callable[["ModelledRequest"], None]  # once it is answered, refused or dropped


class ModelledRequest:
    __slots__ = (
        "chance",
        "crops",
        "devices",
        "host_s",
        "is_answered",
        "is_dropped",
        "left_out",
        "on_end",
        "open_jobs",
        "run_s",
        "spec",
    )

    def __init__(self, spec: JobSpec, route: Route, chance: random.Random, on_end: OnEnd | None = None) -> None:
        self.spec, self.on_end = spec, on_end
        # One with stages has a generator of its own, or what a policy did with it would change the next one's noise.
        self.chance = random.Random(chance.getrandbits(64)) if spec.stages else chance
        self.crops = {
            stage: counts.draw(self.chance, spec.stages[stage - 1].most_inputs or 0)
            for stage, counts in route.counts.items()
        }
        self.devices: dict[int, str] = {}  # by stage
        self.open_jobs = self.left_out = 0
        self.host_s = self.run_s = 0.0  # summed over its jobs
        self.is_answered = self.is_dropped = False

    def stages_after(self, stage: int, device: str) -> list[int]:
        """Those that can begin now that a job of this one has run on that device."""
        self.devices[stage] = device
        reached, found = {stage}, []
        for index, each in enumerate(self.spec.stages, 1):
            if each.after not in reached:
                continue
            if each.only_on and each.segment_of is not None and self.devices[each.segment_of] not in each.only_on:
                reached.add(index)
            else:
                found.append(index)
        return found
