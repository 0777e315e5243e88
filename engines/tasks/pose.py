"""The task `pose`: an image in, scored boxes with key points out."""

import ctypes
from collections.abc import Sequence

from pydantic import BaseModel, Field

from engines.core.payloads import Poses, Result
from engines.core.plan import Plan, TensorSpec
from engines.tasks.detect import Detect, Detection
from engines.tasks.task import Postprocessor


class PosedDetection(Detection):
    keypoints: list[tuple[float, float, float]] = Field(
        description="x and y in pixels of the upright image, and a score.", examples=[[[419.7, 161.96, 0.99]]]
    )


class PoseAnswer(BaseModel):
    detections: list[PosedDetection] = Field(description="Best first.")


class Pose(Detect):
    name = "pose"
    noun = "a pose model"
    expected_outputs = "YOLO boxes with key points"
    reply_schema = PoseAnswer
    describes_image_input = False

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        from engines.tasks.yolo.keypoints import KeypointPostprocessor

        return KeypointPostprocessor(plan, kernels)

    def _more_fields(self, result: Result) -> dict[str, Sequence[object]]:
        assert isinstance(result, Poses)
        points = result.keypoints.astype(float)
        points[..., :2] = points[..., :2].round(2)
        return {"keypoints": points.round(4).tolist()}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        assert plan.keypoint_shape is not None
        keypoints = TensorSpec(name="keypoints", shape=(-1, plan.keypoint_shape[0], 3), dtype="float32")
        return (*super().output_specs(plan), keypoints)
