"""The task `classify`: an image in, its best classes out."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from engines.core.payloads import Classes, Options, Result
from engines.core.plan import Decoding, Plan, Preprocess, TensorSpec
from engines.core.tensors import Array
from engines.tasks.ranking import CompiledRanking, best_first
from engines.tasks.task import (
    Convention,
    Evidence,
    Interpretation,
    ModelFile,
    Postprocessor,
    ScoredClass,
    Task,
    scored_classes,
)

if TYPE_CHECKING:
    from engines.graph.network import Network
    from engines.graph.partition import Cut
    from engines.tasks.outputs import ModelOutputs

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET = Convention(
    "ImageNet's",
    Preprocess(fit="crop", mean=IMAGENET_MEAN, std=IMAGENET_STD),
    may_crop=True,
    crops_a_margin=True,
    antialiases=True,
)
ULTRALYTICS_CLASSIFIER = Convention(
    "Ultralytics'", Preprocess(fit="crop"), stated=True, may_crop=True, antialiases=True
)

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
    describes_image_input = True

    def recognise(self, network: "Network", model: ModelFile, evidence: Evidence) -> Interpretation | None:
        from engines.tasks.preprocessing import image_input
        from engines.tasks.vectors import is_embedding, last_step

        asked, metadata = model.settings.task is not None, model.metadata
        shapes = {
            name: network.shapes.get(name, ()) for name in network.outputs if network.dtypes.get(name) == "float32"
        }
        flat = [name for name, shape in shapes.items() if shape[1:2] == (network.size(name),) and shape[1] > 1]
        if not flat or not (asked or len(network.outputs) == 1):
            return None
        last, count = last_step(network, flat[0]), network.size(flat[0])
        decoding: Decoding = "probabilities" if last and last.op in ("Softmax", "Sigmoid") else "logits"
        if last and decoding == "probabilities":
            evidence.found(f"Its output has a score for each class, from a {last.op}.")
        elif asked or metadata.names or model.settings.label_count == count:
            evidence.found("Its output has a logit for each class.")
        elif is_embedding(network, flat[0]):
            return None
        else:
            evidence.assume(
                f'Its {count} values are taken for logits. If they are an embedding, set task = "features".'
            )
        network.outputs = flat[:1]
        is_ultralytics = metadata.from_yolo_tools and metadata.task == "classify"
        image = image_input(model, ULTRALYTICS_CLASSIFIER if is_ultralytics else IMAGENET, evidence)
        return Interpretation("classify", decoding, image, None, count, metadata.names)

    def cut_for_dla(
        self, network: "Network", interpretation: Interpretation, cut: Callable[["Network"], "Cut"]
    ) -> tuple["Cut", Interpretation]:
        if _drop_final_softmax(network):
            interpretation = replace(interpretation, decoding="logits")
        return cut(network), interpretation

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        return _BestClasses(kernels, softmax=plan.decoding == "logits")

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        assert isinstance(result, Classes)
        return {"classes": scored_classes(result.class_ids, result.scores, labels)}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return CLASS_OUTPUTS


class _BestClasses(Postprocessor):
    def __init__(self, kernels: ctypes.CDLL | None, *, softmax: bool) -> None:
        self._softmax = softmax
        self._compiled = kernels and CompiledRanking(kernels, softmax=softmax)

    def finish(self, outputs: "ModelOutputs", options: Options) -> Classes:
        name, compiled = outputs.plan.results[0].name, self._compiled if options.classes is None else None
        values = outputs.view([name])[name]
        scores, class_ids = (compiled and compiled.best(values, options.top_k)) or self._best(values, options)
        if options.class_conf:
            scores, class_ids = scores[scores >= options.class_conf], class_ids[scores >= options.class_conf]
        return Classes(outputs.image.source_width, outputs.image.source_height, scores, class_ids)

    def _best(self, values: Array, options: Options) -> tuple[Array, Array]:
        """Classes whose value is not finite are left out."""
        values = values.ravel().astype(np.float32)
        class_ids = np.isfinite(values).nonzero()[0]
        scores = values[class_ids]
        if self._softmax and len(scores):
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        if options.classes is not None:
            wanted = np.isin(class_ids, options.classes)
            scores, class_ids = scores[wanted], class_ids[wanted]
        order = best_first(scores, options.top_k)
        return scores[order], class_ids[order]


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
