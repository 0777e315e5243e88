"""A scenario's pipelines, and its models in segments, as routes."""

from collections.abc import Sequence

from engines.core.errors import AbreastError
from service.admission.interface import CostEstimates, ScheduledModel
from service.config.validation import suggest
from service.models.profiles import Profile
from service.tools.simulator.routes import Crops, route_of
from service.tools.simulator.scenario import CropsTable, ModelTable, PipelineTable, Scenario
from service.tools.simulator.world import CropCounts, Route


def with_profiled_pipelines(scenario: Scenario, profile: Profile) -> Scenario:
    """Takes from the profile what a pipeline's table leaves out, and those of its models that have no table."""
    known, pipelines = {each.name: each for each in profile.pipelines}, dict(scenario.pipelines)
    for name in pipelines.keys() & known.keys():
        table, profiled = pipelines[name], known[name]
        crops = [
            CropsTable(model=model, mean=count, kind="fixed", max_count=count)
            for model, count in profiled.crops.items()
        ]
        taken = {"detector": table.detector or profiled.detector, "crops": table.crops or tuple(crops)}
        pipelines[name] = table.model_copy(update=taken)
    models, measured = dict(scenario.models), {entry.model for entry in profile.replicas}
    for table in pipelines.values():
        models.update({name: ModelTable() for name in table.models if name in measured and name not in models})
    return scenario.model_copy(update={"models": models, "pipelines": pipelines})


def check_routes(scenario: Scenario) -> None:
    for name, table in scenario.pipelines.items():
        if table.detector is None or not table.crops:
            key = "crops" if table.detector else "detector"
            raise AbreastError(f"pipelines.{name}.{key} is missing. Add it, or give a --profile with that pipeline.")
        for model in table.models:
            if model not in scenario.models:
                raise AbreastError(f"pipelines.{name}: no model is named {model!r}. {suggest(model, scenario.models)}.")
    used = {*scenario.arrivals, *(model for table in scenario.pipelines.values() for model in table.models)}
    if idle := [name for name in scenario.models if name not in used]:
        raise AbreastError(f"models.{idle[0]}.arrivals is missing. Add it, or use the model in a pipeline.")


def staged_routes(scenario: Scenario, models: Sequence[ScheduledModel], truth: CostEstimates) -> list[Route]:
    terms = {model.name: model for model in models}
    routes = [
        route_of(name, name, (), truth.solo, terms[name].deadline_s, terms[name].priority) for name in scenario.models
    ]
    routes += [_pipeline(name, table, terms, truth) for name, table in scenario.pipelines.items()]
    return [route for route in routes if route.stages]


def _pipeline(name: str, table: PipelineTable, terms: dict[str, ScheduledModel], truth: CostEstimates) -> Route:
    """With the server's defaults."""
    detector, *others = (terms[model] for model in table.models)
    deadline_s = detector.deadline_s + max(each.deadline_s for each in others)
    if table.deadline_ms is not None:
        deadline_s = table.deadline_ms / 1e3
    crops = [Crops(each.model, CropCounts(each.mean, each.kind), each.max_count) for each in table.crops]
    return route_of(name, detector.name, crops, truth.solo, deadline_s, table.priority or detector.priority)
