"""The models and pipelines that a server offers."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping

from service.admission.interface import CostEstimates, Replica
from service.config.pipelines import PipelineConfig
from service.models.placement import Placement
from service.models.served import Served, ServedModel, ServedPipeline

log = logging.getLogger("abreast")


class ModelRegistry(Mapping[str, ServedModel]):
    """The models by name, in the configuration's order. It knows those in use, so that one can leave without loss."""

    def __init__(self) -> None:
        self.pipelines: dict[str, ServedPipeline] = {}
        self.served: dict[str, Served] = {}  # the models, and then the pipelines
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
    def replicas(self) -> list[Placement]:
        """Also those of models that are still finishing their requests."""
        return [each for model in (*self._models.values(), *self._leaving) for each in model.replicas]

    def replace(self, models: Iterable[ServedModel], pipelines: Mapping[str, PipelineConfig]) -> list[ServedModel]:
        """New requests go to these. Returns the others, each of which is then to be passed to `drain`."""
        before, self._models = self._models, {model.name: model for model in models}
        self.pipelines = {name: ServedPipeline(name, config, self._models) for name, config in pipelines.items()}
        self.served = {**self._models, **self.pipelines}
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
            for each in model.replicas:
                text = text.replace(each.key, each.name)
        return text

    def acquire(self, name: str) -> Served | None:
        """For one request, until `release`."""
        if (served := self.served.get(name)) is not None:
            for model in served.models:
                self._requests[model] += 1
        return served

    def release(self, served: Served) -> None:
        for model in served.models:
            self._requests[model] -= 1
            if self._leaving and not self._requests[model] and model in self._leaving:
                self._leaving[model].set()


def warn_if_unmeetable(served: Served, estimates: CostEstimates) -> None:
    """A pipeline is judged with one crop for its slowest model."""
    first_s, *crops_s = (_least_s(model, estimates) for model in served.models)
    if (least_s := first_s + max(crops_s, default=0.0)) > served.deadline_s:
        log.warning(
            "%s takes about %.3g ms alone and its deadline is %g ms, so requests will be refused. Raise deadline_ms.",
            served.name,
            1000 * least_s,
            1000 * served.deadline_s,
        )


def _least_s(model: ServedModel, estimates: CostEstimates) -> float:
    def whole_s(device: str) -> float:
        later = model.segments if device in model.segmented_on else ()
        replicas = [
            Replica(model.key, device),
            *(Replica(each.key, "gpu" if each.on_gpu else device) for each in later),
        ]
        return sum(cost.prepare_s + cost.run_s + cost.finish_s for cost in map(estimates.solo.__getitem__, replicas))

    return min(map(whole_s, model.devices))
