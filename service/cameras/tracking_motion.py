"""Where tracked boxes will be: a Kalman filter of constant velocity, for all of a camera's tracks at once.

Every noise is a share of the box's height, and the same for its four edges. So the gains depend on neither the box nor
the edge, and a track's covariance is three numbers and not a matrix of 8 by 8.
"""

import numpy as np

from engines.core.tensors import Array

# Variances, in heights and seconds. ByteTrack states deviations of 1/20 and 1/160 for a frame, at 30 frames a second.
_MEASURED = (1 / 20) ** 2
_DRIFT = 30 * (1 / 20) ** 2
_ACCELERATION = 30 * (30 / 160) ** 2
_FIRST_COVARIANCE = (4 * _MEASURED, 0.0, (10 * 30 / 160) ** 2)


class BoxMotion:
    """A row for each track."""

    def __init__(self) -> None:
        self.boxes: Array = np.empty((0, 4))
        self._speeds: Array = np.empty((0, 4))
        self._covariances: Array = np.empty((0, 3))  # of an edge's place, of its place with its speed, of its speed

    def add(self, boxes: Array) -> None:
        self.boxes = np.concatenate([self.boxes, boxes])
        self._speeds = np.concatenate([self._speeds, np.zeros_like(boxes)])
        self._covariances = np.concatenate([self._covariances, [_FIRST_COVARIANCE] * len(boxes)])

    def keep(self, rows: Array) -> None:
        self.boxes, self._speeds, self._covariances = self.boxes[rows], self._speeds[rows], self._covariances[rows]

    def predict(self, seconds: float) -> None:
        self.boxes += seconds * self._speeds
        spread = _ACCELERATION * seconds
        transition = np.array([[1, 0, 0], [2 * seconds, 1, 0], [seconds**2, seconds, 1]])
        noise = np.array([_DRIFT * seconds + spread * seconds**2 / 3, spread * seconds / 2, spread])
        self._covariances = self._covariances @ transition + noise

    def correct(self, rows: Array, seen: Array) -> None:
        covariances, error = self._covariances[rows], seen - self.boxes[rows]
        gains = covariances[:, :2] / (covariances[:, :1] + _MEASURED)
        self.boxes[rows] += gains[:, :1] * error
        self._speeds[rows] += gains[:, 1:] * error
        covariances[:, 2] -= gains[:, 1] * covariances[:, 1]
        covariances[:, :2] = gains * _MEASURED
        self._covariances[rows] = covariances
