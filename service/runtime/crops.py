"""Which of a detector's boxes go to a pipeline's other models, and how their results enter the reply."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson

from engines.core.payloads import PixelBox
from service.lanes.messages import Answer
from service.models.served import CropStage


class Crops:
    """Those of one request for one model, best first."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.detections: list[int] = []  # the index of each one's detection
        self.boxes: list[PixelBox] = []
        self.answers: dict[int, Answer] = {}  # by that index
        self.over_max_count = 0

    @property
    def left_out(self) -> int:
        """For lack of time."""
        return len(self.detections) - len(self.answers)


def choose_crops(
    stage: CropStage,
    boxes: Sequence[Sequence[float]],
    class_ids: Sequence[int],
    size: tuple[int, int],
    skips: Mapping[int, Collection[str]],
) -> Crops:
    """From detections that come best first, in an image of this width and height."""
    name, wanted, least, most = stage.model.name, stage.class_ids, max(1, stage.config.min_size), stage.config.max_count
    crops = Crops(name)
    for index, box in enumerate(boxes):
        if (wanted is not None and class_ids[index] not in wanted) or name in skips.get(index, ()):
            continue
        left, top = max(0, math.floor(box[0])), max(0, math.floor(box[1]))
        right, bottom = min(size[0], math.ceil(box[2])), min(size[1], math.ceil(box[3]))
        if right - left < least or bottom - top < least:
            continue
        if len(crops.boxes) < most:
            crops.detections.append(index)
            crops.boxes.append((left, top, right, bottom))
        else:
            crops.over_max_count += 1
    return crops


def counts_of_missing(all_crops: Sequence[Crops]) -> dict[str, dict[str, int]]:
    """The reply's keys that say so. Only a pipeline has them."""
    if not all_crops:
        return {}
    return {
        "crops_left_out": {crops.model: crops.left_out for crops in all_crops},
        "crops_over_max_count": {crops.model: crops.over_max_count for crops in all_crops},
    }


def reply_with_crops(reply: dict[str, Any], all_crops: Sequence[Crops]) -> bytes:
    """From the detector's reply, and the crops' own as JSON."""
    detections = reply["detections"]
    for crops in all_crops:
        for index, answer in crops.answers.items():
            assert isinstance(answer, bytes)
            without_size = b"{" + answer[answer.index(b"},") + 2 :]  # `image` comes first
            detections[index].setdefault("crops", {})[crops.model] = orjson.Fragment(without_size)
    reply.update(counts_of_missing(all_crops))
    return orjson.dumps(reply)
