"""The models and pipelines that the server offers, as plain data."""

from typing import Literal

from pydantic import BaseModel, Field

from engines.core.plan import Precision, Preprocess, TaskName
from service.models.served import ServedModel, ServedPipeline
from service.runtime.runtime import Runtime


class SegmentView(BaseModel):
    device: Literal["dla", "gpu", "cpu"]
    share: float = Field(description="Of the model's multiply-adds.")


class ModelView(BaseModel):
    name: str
    task: TaskName
    devices: list[str] = Field(examples=[["dla:0", "dla:1"]])
    precisions: dict[str, Precision] = Field(description="By device.")
    ready: bool
    deadline_ms: float
    priority: int
    input_size: tuple[int, int] | None = Field(description="Height and width that images are fitted to.")
    labels: list[str]
    sha256: str | None = Field(description="Of the model's file.")
    preprocess: Preprocess | None = Field(description="How an image becomes its input, in the configuration's keys.")
    reading: list[str] = Field(description="How the model is read, and on what evidence.")
    assumed: list[str] = Field(description="What the file does not tell.")
    question: str | None = Field(description="Why it takes no images, and the setting with which it would.")
    notes: list[str] = Field(description="Why it is not on a device that it asked for.")
    max_batch: int = Field(description="The most inputs in one run on the GPU. 1 where it runs no batches.")
    segments: list[SegmentView] = Field(description="In order. Empty unless it is split into several on the DLA.")


class CropView(BaseModel):
    model: str
    classes: list[str] | None = Field(description="The detector's labels that it looks at. Null is all.")
    min_size: int
    max_count: int
    done: int = Field(description="Crops since the server started.")
    left_out: int = Field(description="Those for which the deadline left no time.")
    over_max_count: int


class PipelineView(BaseModel):
    name: str
    detector: str
    crops: list[CropView]
    ready: bool
    deadline_ms: float
    priority: int


class Models(BaseModel):
    models: list[ModelView]
    pipelines: list[PipelineView]


def model_view(runtime: Runtime, model: ServedModel) -> ModelView:
    image = model.plan.image
    split = max((each.artifact.plan for each in model.placements), key=lambda plan: len(plan.segments))
    costs = [runtime.scheduler.estimates.solo[each.replica] for each in model.placements]
    return ModelView(
        name=model.name,
        task=model.plan.task,
        devices=list(model.devices),
        precisions={str(each.device): each.artifact.plan.precision for each in model.placements},
        ready=runtime.is_ready(model),
        deadline_ms=1000 * model.deadline_s,
        priority=model.config.priority,
        input_size=(image.height, image.width) if image else None,
        labels=list(model.labels),
        sha256=model.placements[0].artifact.sha256,
        preprocess=image.as_setting() if image else None,
        reading=list(model.plan.reading),
        assumed=list(model.plan.assumed),
        question=model.plan.question,
        notes=list(model.placements[0].notes),
        max_batch=max(1, *(len(cost.batch_s) for cost in costs)),
        segments=[SegmentView(device=each.device, share=each.macs / split.total_macs) for each in split.segments],
    )


def pipeline_view(runtime: Runtime, pipeline: ServedPipeline) -> PipelineView:
    runtime.ledger.flush()
    crops = [
        CropView(
            model=model.name,
            classes=None if ids is None else [pipeline.labels[number] for number in sorted(ids)],
            min_size=config.min_size,
            max_count=config.max_count,
            **runtime.request_counts.crops_of(pipeline.name, model.name),
        )
        for model, config, ids, _ in pipeline.crops
    ]
    return PipelineView(
        name=pipeline.name,
        detector=pipeline.first.name,
        crops=crops,
        ready=runtime.is_ready(pipeline),
        deadline_ms=1000 * pipeline.deadline_s,
        priority=pipeline.priority,
    )
