"""The task `features`: an image in, the model's own outputs out."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from engines.core.payloads import FeatureMaps, Options, Result
from engines.core.plan import Plan, Preprocess, TensorSpec
from engines.core.tensors import Array
from engines.tasks.classify import IMAGENET, ULTRALYTICS_CLASSIFIER
from engines.tasks.task import Convention, Evidence, Interpretation, ModelFile, Postprocessor, Task, own_output_specs

if TYPE_CHECKING:
    from engines.graph.network import Network
    from engines.tasks.outputs import ModelOutputs

_PERSON_CROPS = Convention(
    "re-identification's", IMAGENET.preprocess.model_copy(update={"fit": "stretch"}), may_crop=True, antialiases=True
)
_PLAIN = Convention("the plainest", Preprocess(fit="stretch"), may_crop=True)
_YOLO_TOOLS = Convention("Ultralytics'", Preprocess(fit="letterbox"), stated=True)


class FeatureMap(BaseModel):
    shape: list[int] = Field(examples=[[1, 3]])
    data: list[float | bool | None] = Field(description="Row-major; null where not finite.", examples=[[0.1, 0, 2.3]])


class FeaturesAnswer(BaseModel):
    outputs: dict[str, FeatureMap] = Field(description="By the model's own names.")


class Features(Task):
    name = "features"
    noun = "a feature extractor"
    own_settings = ("preprocess",)
    reply_schema = FeaturesAnswer

    def recognise(self, network: "Network", model: ModelFile, evidence: Evidence) -> Interpretation:
        from engines.tasks.preprocessing import image_input

        metadata = model.metadata
        if model.settings.task is None and metadata.task in ("detect", "segment", "pose", "obb"):
            evidence.warn(
                f'Its metadata says task "{metadata.task}", but Abreast cannot read boxes from its outputs, and gives '
                'them as they are. Set task = "features" to accept that.'
            )
        elif model.settings.task is None:
            evidence.found("Its outputs are neither boxes nor class scores, so they are given as they are.")
        _, _, height, width = network.shapes[network.inputs[0]]
        gives_vectors = all(network.size(name) in network.shapes.get(name, ()) for name in network.outputs)
        convention = (IMAGENET if height == width else _PERSON_CROPS) if gives_vectors else _PLAIN
        if (metadata.from_yolo_tools and metadata.task) or metadata.task == "obb":
            convention = ULTRALYTICS_CLASSIFIER if metadata.task == "classify" else _YOLO_TOOLS
        return Interpretation("features", "raw", image_input(model, convention, evidence))

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        return _FeatureReader()

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        arrays = self.output_arrays(result).items()
        return {"outputs": {name: {"shape": array.shape, "data": np.ravel(array)} for name, array in arrays}}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return own_output_specs(plan)

    def output_arrays(self, result: Result) -> dict[str, Array]:
        assert isinstance(result, FeatureMaps)
        return result.arrays


class _FeatureReader(Postprocessor):
    def finish(self, outputs: "ModelOutputs", options: Options) -> FeatureMaps:
        return FeatureMaps(outputs.image.source_width, outputs.image.source_height, outputs.read_all())
