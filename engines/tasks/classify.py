"""The task `classify`: an image in, its best classes out."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from engines.core.errors import ModelError
from engines.core.payloads import Classes, Options, Result
from engines.core.plan import BuildConfig, Decoding, ImageInput, Plan, Preprocess, TensorSpec
from engines.tasks.ranking import best_first
from engines.tasks.task import Interpretation, Postprocessor, ScoredClass, Task, scored_classes

if TYPE_CHECKING:
    from engines.graph.network import Network
    from engines.graph.partition import Cut
    from engines.tasks.outputs import ModelOutputs

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_CROP_SHARE = 224 / 256

CLASS_OUTPUTS = (
    TensorSpec(name="scores", shape=(-1,), dtype="float32"),
    TensorSpec(name="class_ids", shape=(-1,), dtype="int32"),
)


class ClassifierAnswer(BaseModel):
    classes: list[ScoredClass] = Field(description="Best first.")


class Classify(Task):
    name = "classify"
    noun = "a classifier"
    expected_outputs = "one score a class"
    own_settings = ("preprocess",)
    reply_schema = ClassifierAnswer

    def recognise(
        self, network: "Network", build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
    ) -> Interpretation | None:
        from engines.graph.network import RESHAPES

        shapes = {name: network.shapes[name] for name in network.outputs if network.dtypes[name] == np.float32}
        flat = [name for name, shape in shapes.items() if shape[1:2] == (network.size(name),) and shape[1] > 1]
        if not flat or not (asked or len(network.outputs) == 1):
            return None
        network.outputs = flat[:1]
        producers = network.producers()
        last = producers.get(flat[0])
        while last and last.op in RESHAPES:
            last = producers.get(last.inputs[0])
        decoding: Decoding = "probabilities" if last and last.op in ("Softmax", "Sigmoid") else "logits"
        image = _cropped_image(network, build_config.preprocess or Preprocess())
        return Interpretation("classify", decoding, image, None, network.size(flat[0]), names)

    def cut_for_dla(
        self, network: "Network", interpretation: Interpretation, cut: Callable[["Network"], "Cut"]
    ) -> tuple["Cut", Interpretation]:
        if _drop_final_softmax(network):
            interpretation = replace(interpretation, decoding="logits")
        return cut(network), interpretation

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        return _BestClasses(softmax=plan.decoding == "logits")

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        assert isinstance(result, Classes)
        return {"classes": scored_classes(result.class_ids, result.scores, labels)}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return CLASS_OUTPUTS


class _BestClasses(Postprocessor):
    def __init__(self, *, softmax: bool) -> None:
        self._softmax = softmax

    def finish(self, outputs: "ModelOutputs", options: Options) -> Classes:
        """Classes whose value is not finite are left out."""
        values = outputs.view_first().ravel().astype(np.float32)
        class_ids = np.isfinite(values).nonzero()[0]
        scores = values[class_ids]
        if self._softmax and len(scores):
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        if options.classes is not None:
            wanted = np.isin(class_ids, options.classes)
            scores, class_ids = scores[wanted], class_ids[wanted]
        order = best_first(scores, options.top_k)
        if options.class_conf:
            order = order[scores[order] >= options.class_conf]
        return Classes(outputs.image.source_width, outputs.image.source_height, scores[order], class_ids[order])


def _drop_final_softmax(network: "Network") -> bool:
    """Ends a classifier before its last reshapes and softmax, which the decoding does anyway. True if it had one."""
    from engines.graph.network import RESHAPES

    producers, dropped = network.producers(), False
    while (node := producers.get(network.outputs[0])) and node.inputs[0] in producers:
        shape = network.shapes[node.inputs[0]]
        over_all_classes = node.op == "Softmax" and shape[node.get("axis", -1)] == network.size(node.inputs[0])
        if node.op not in RESHAPES and (dropped or not over_all_classes):
            break
        dropped |= over_all_classes
        network.outputs = [node.inputs[0]]
    network.prune()
    return dropped


def _cropped_image(network: "Network", given: Preprocess) -> ImageInput:
    _, channels, height, width = network.shapes[network.inputs[0]]
    if given.crop and (given.crop, given.crop) != (height, width):
        raise ModelError(f"preprocess.crop is {given.crop}, but the model takes {height}x{width}. Remove crop.")
    resize = given.resize or round(max(height, width) / IMAGENET_CROP_SHARE)
    if resize < max(height, width):
        raise ModelError(
            f"preprocess.resize is {resize}, less than the {height}x{width} that is then cut out. "
            f"Set it to {max(height, width)} or more."
        )
    mean, std = given.mean or IMAGENET_MEAN, given.std or IMAGENET_STD
    return ImageInput(
        height=height,
        width=width,
        channels=3 if channels == 3 else 1,
        fit="crop",
        resize=resize,
        interpolation=given.interpolation or "bilinear",
        mean=mean if channels == 3 else (sum(mean) / 3,),
        std=std if channels == 3 else (sum(std) / 3,),
    )
