"""Errors whose text is meant for the user: each names the cause and the remedy."""

from collections.abc import Mapping


class AbreastError(Exception):
    """Shown as it is, with no traceback."""


class ModelError(AbreastError):
    """The model file, or what the user said about it, cannot be used."""


class Unsettled(ModelError):
    """The file does not tell how to read the model for images. The text names the setting that would."""


class DoesNotFitDla(ModelError):
    """Too little of the model can run on the DLA. The other devices can still run it."""


class BuildError(AbreastError):
    """An engine or a loadable could not be built."""


class LayersRejected(BuildError):
    """TensorRT keeps these nodes off the DLA, so the model must be cut before them."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = dict(reasons)  # by ONNX node name

    def __str__(self) -> str:
        return f"TensorRT will not run {', '.join(self.reasons)} on the DLA."


class GraphRejected(BuildError):
    """TensorRT cannot keep the whole graph on the DLA, and does not say which layer is the cause."""


class DeviceUnavailable(AbreastError):
    """The device, or a library that it needs, is not on this machine."""


class DeviceFault(AbreastError):
    """The device failed or hung. Its buffers are unsafe from here on, and the process must end."""


class InputError(AbreastError):
    """A request's image or tensors cannot be used.

    `code` is one of empty_image, unsupported_image, damaged_image, image_too_large, bad_frame and bad_tensor.
    """

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message
