"""A model's configuration in Triton's terms, for clients that were written for Triton."""

import math
from collections.abc import Sequence

from pydantic import BaseModel, Field

from engines.core.plan import TensorSpec
from engines.tasks.task import own_output_specs
from service.api.crop_outputs import image_outputs
from service.api.kserve_tensors import DATATYPES
from service.models.served import Served

_TRITONS_CPP_CLIENT = "libcurl-agent/"
_ULTRALYTICS_TASKS = ("detect", "segment", "pose", "classify")
_SELECTED_FIELDS = 6  # corners, score and class
_STRIDE = 32  # its client only rounds the image's size to it


class TritonTensor(BaseModel):
    name: str
    data_type: str = Field(examples=["TYPE_FP32"])
    dims: list[int]


class TritonConfig(BaseModel):
    name: str
    platform: str = "abreast"
    backend: str = "abreast"
    max_batch_size: int = Field(0, description="Always 0: `dims` are whole shapes.")
    input: list[TritonTensor]
    output: list[TritonTensor]
    parameters: dict[str, dict[str, str]] = Field(description="`metadata` is for Ultralytics' client.")


def described_tensors(model: Served) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
    """The inputs and outputs that its KServe metadata lists."""
    if model.task.describes_image_input:
        return [TensorSpec(name="image", shape=(1,), dtype="object")], image_outputs(model)
    return model.plan.model_inputs, own_output_specs(model.plan)


def triton_config(model: Served, user_agent: str) -> TritonConfig:
    """Ultralytics can send only the model's own tensor, and perf_analyzer takes only what the metadata also lists."""
    plan = model.plan
    inputs, outputs = described_tensors(model)
    if model.crops:  # a pipeline takes only images
        return TritonConfig(name=model.name, input=_tensors(inputs), output=_tensors(outputs), parameters={})
    if not user_agent.startswith(_TRITONS_CPP_CLIENT):
        inputs, outputs = plan.model_inputs, own_output_specs(plan)
    metadata = {"metadata": {"string_value": _metadata(model)}} if plan.task in _ULTRALYTICS_TASKS else {}
    return TritonConfig(name=model.name, input=_tensors(inputs), output=_tensors(outputs), parameters=metadata)


def _tensors(specs: Sequence[TensorSpec]) -> list[TritonTensor]:
    kinds = DATATYPES | {"object": "STRING"}
    return [
        TritonTensor(name=spec.name, data_type=f"TYPE_{kinds[spec.dtype]}", dims=list(spec.shape)) for spec in specs
    ]


def _metadata(model: Served) -> str:
    """Some clients pass this to eval, and its texts again. So it is made of parsed values, never of the file's text."""
    plan = model.plan
    assert plan.image is not None
    outputs = {spec.name: spec.shape for spec in own_output_specs(plan)}
    extras = outputs.get(plan.prototypes or "", (0, 0))[1] + math.prod(plan.keypoint_shape or (0,))
    metadata = {
        "task": plan.task,
        "names": dict(enumerate(model.labels)),
        "imgsz": [plan.image.height, plan.image.width],
        "channels": plan.image.channels,
        "batch": 1,
        "stride": math.gcd(_STRIDE, plan.image.height, plan.image.width),
        "end2end": plan.task != "classify" and next(iter(outputs.values()))[-1] == _SELECTED_FIELDS + extras,
    }
    return ascii(metadata | ({"kpt_shape": list(plan.keypoint_shape)} if plan.keypoint_shape else {}))
