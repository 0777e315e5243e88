"""From a pose model's outputs to boxes with key points."""

import numpy as np

from engines.core.payloads import Options, Poses
from engines.images.fitting import points_in_source
from engines.tasks.outputs import ModelOutputs
from engines.tasks.yolo.head_reader import HeadReader
from engines.tasks.yolo.postprocessing import BoxPostprocessor


class KeypointPostprocessor(BoxPostprocessor):
    def finish(self, outputs: ModelOutputs, options: Options) -> Poses:
        found, shape = self._find(outputs, options), self._plan.keypoint_shape
        assert shape is not None and not isinstance(self._reader, HeadReader)
        values = self._reader.keypoints(found.tensors, found.positions, shape)
        keypoints = np.ones((len(values), shape[0], 3), np.float32)  # a model without scores is sure of every point
        keypoints[..., : shape[1]] = values
        keypoints[~np.isfinite(keypoints).all(axis=2)] = 0
        keypoints[..., :2] = points_in_source(keypoints[..., :2], outputs.image, found.projection)
        return Poses(**vars(found.detections), keypoints=keypoints)
