"""A pipeline's crops as KServe's output tensors.

Each output of a crop model is there as MODEL.OUTPUT, with the rows of all crops one after another. MODEL.detection
gives each row's detection.
"""

from collections.abc import Sequence

import numpy as np

from engines.core.payloads import ImageResult
from engines.core.plan import TensorSpec
from engines.core.tensors import Array
from service.models.served import Served, ServedModel
from service.runtime.crops import Crops


def image_outputs(served: Served) -> list[TensorSpec]:
    """All that a model or a pipeline gives for an image."""
    specs = list(served.task.output_specs(served.plan))
    for model in served.models[1:]:
        own = [*_by_row(model), TensorSpec(name="detection", shape=(-1,), dtype="int32")]
        own += [TensorSpec(name=name, shape=(1,), dtype="int32") for name in ("left_out", "over_max_count")]
        specs += [spec.model_copy(update={"name": f"{model.name}.{spec.name}"}) for spec in own]
    return specs


def crop_arrays(served: Served, all_crops: Sequence[Crops]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for model, crops in zip(served.models[1:], all_crops, strict=True):
        specs, detections = _by_row(model), []
        rows: dict[str, list[Array]] = {spec.name: [] for spec in specs}
        for index, result in sorted(crops.answers.items()):
            assert isinstance(result, ImageResult)
            values = model.task.output_arrays(result)
            for name, parts in rows.items():
                parts.append(values[name] if _has_rows(model) else values[name][None])
            detections += [index] * len(parts[-1])
        own = {spec.name: _joined(rows[spec.name], spec) for spec in specs}
        own["detection"] = np.array(detections)
        own["left_out"], own["over_max_count"] = np.array([crops.left_out]), np.array([crops.over_max_count])
        arrays |= {f"{model.name}.{name}": array for name, array in own.items()}
    return arrays


def _has_rows(model: ServedModel) -> bool:
    """One for each class or box. A model's own outputs have none, so each crop's are one row."""
    return model.task.describes_image_input


def _by_row(model: ServedModel) -> Sequence[TensorSpec]:
    specs = model.task.output_specs(model.plan)
    return specs if _has_rows(model) else [spec.model_copy(update={"shape": (-1, *spec.shape)}) for spec in specs]


def _joined(parts: Sequence[Array], spec: TensorSpec) -> Array:
    return np.concatenate(parts) if parts else np.empty([max(0, side) for side in spec.shape], spec.dtype)
