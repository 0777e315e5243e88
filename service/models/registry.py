"""The models that a server offers."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from engines.core.plan import Plan
from engines.tasks.registry import TASKS
from engines.tasks.task import Task
from service.admission.interface import CostEstimates, Replica, ScheduledModel
from service.config.schema import ModelConfig
from service.models.placement import Placement

log = logging.getLogger("abreast")


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    placements: tuple[Placement, ...]
    labels: tuple[str, ...]
    deadline_s: float

    @cached_property
    def key(self) -> str:
        return self.placements[0].key

    @cached_property
    def config(self) -> ModelConfig:
        return self.placements[0].config

    @cached_property
    def plan(self) -> Plan:
        """The first replica's. They all agree on the task, the inputs and the results."""
        return self.placements[0].artifact.plan

    @cached_property
    def priority(self) -> int:
        return self.config.priority

    @property
    def task(self) -> Task:
        return TASKS[self.plan.task]

    @cached_property
    def devices(self) -> tuple[str, ...]:
        return tuple(str(placement.device) for placement in self.placements)

    @cached_property
    def class_numbers(self) -> dict[str, list[int]]:
        """By label, which two classes may share."""
        numbers: dict[str, list[int]] = {}
        for number, label in enumerate(self.labels):
            numbers.setdefault(label, []).append(number)
        return numbers

    def scheduled(self) -> ScheduledModel:
        config = self.config
        return ScheduledModel(
            self.key, self.devices, self.deadline_s, config.priority, config.max_slowdown, config.min_rate
        )


class ModelRegistry(Mapping[str, ServedModel]):
    """By name, in the configuration's order. It knows which are in use, so that one can leave without loss."""

    def __init__(self) -> None:
        self._models: dict[str, ServedModel] = {}
        self._requests: dict[ServedModel, int] = {}
        self._leaving: dict[ServedModel, asyncio.Event] = {}

    def __getitem__(self, name: str) -> ServedModel:
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def placements(self) -> list[Placement]:
        """Also those of models that are still finishing their requests."""
        return [placement for model in (*self._models.values(), *self._leaving) for placement in model.placements]

    def replace(self, models: Iterable[ServedModel]) -> list[ServedModel]:
        """New requests go to these. Returns the others, each of which is then to be passed to `drain`."""
        before, self._models = self._models, {model.name: model for model in models}
        leaving = [model for name, model in before.items() if self._models.get(name) is not model]
        self._leaving |= {model: asyncio.Event() for model in leaving}
        self._requests = dict.fromkeys(self._models.values(), 0) | self._requests
        return leaving

    async def drain(self, model: ServedModel) -> None:
        """Returns once the requests that it has have ended."""
        if self._requests[model]:
            await self._leaving[model].wait()
        del self._leaving[model], self._requests[model]

    def with_names(self, text: str) -> str:
        """For a message of the scheduler, which knows a reloaded model only by its key."""
        for model in self._requests:
            text = text.replace(model.key, model.name)
        return text

    def acquire(self, name: str) -> ServedModel | None:
        """For one request, until `release`."""
        if (model := self._models.get(name)) is not None:
            self._requests[model] += 1
        return model

    def release(self, model: ServedModel) -> None:
        self._requests[model] -= 1
        if self._leaving and not self._requests[model] and model in self._leaving:
            self._leaving[model].set()


def warn_if_unmeetable(model: ServedModel, estimates: CostEstimates) -> None:
    costs = (estimates.solo[Replica(model.key, device)] for device in model.devices)
    least_s = min(cost.prepare_s + cost.run_s + cost.finish_s for cost in costs)
    if least_s > model.deadline_s:
        log.warning(
            "%s takes about %.3g ms alone and its deadline is %g ms, so requests will be refused. Raise deadline_ms.",
            model.name,
            1000 * least_s,
            1000 * model.deadline_s,
        )
