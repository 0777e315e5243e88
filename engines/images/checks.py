"""Whether a payload suits a model. Loads no decoder, so that the front can refuse before admission."""

from engines.core.errors import InputError
from engines.core.payloads import Payload, RawFrame, Tensors
from engines.core.plan import Plan, TensorSpec


def check_payload(payload: Payload, plan: Plan) -> None:
    """Raises InputError. An encoded image's own bytes are left to `read_header` and the decoder."""
    if isinstance(payload, Tensors):
        _check_tensors(payload, plan.model_inputs)
    elif plan.image is None:
        remedy = plan.question or f"Send {describe_tensors(plan.model_inputs)}."
        raise InputError(f"This model takes tensors, not an image. {remedy}", "bad_tensor")
    elif isinstance(payload, RawFrame):
        _check_frame(payload)


def _check_frame(frame: RawFrame) -> None:
    width, height, nv12 = frame.width, frame.height, frame.pixel_format == "nv12"
    if width < 1 or height < 1:
        raise InputError(f"A frame cannot be {width}x{height}. Give its width and height in pixels.", "bad_frame")
    if nv12 and (width % 2 or height % 2):
        raise InputError(
            f"An NV12 frame has even sides, not {width}x{height}. Check its width and height.", "bad_frame"
        )
    expected = width * height * 3 // (2 if nv12 else 1)
    if len(frame.data) != expected:
        raise InputError(
            f"A {width}x{height} {frame.pixel_format.upper()} frame has {expected} bytes, but {len(frame.data)} came. "
            "Check its size and pixel format, and send its rows without padding.",
            "bad_frame",
        )


def _check_tensors(tensors: Tensors, specs: tuple[TensorSpec, ...]) -> None:
    if tensors.arrays.keys() != {spec.name for spec in specs}:
        given = ", ".join(map(repr, tensors.arrays)) or "no input"
        raise InputError(f"The request has {given}. Send {describe_tensors(specs)}.", "bad_tensor")
    for spec in specs:
        array = tensors.arrays[spec.name]
        if array.shape != spec.shape or array.dtype != spec.dtype:
            raise InputError(
                f"The input {spec.name!r} is {array.dtype} {list(array.shape)}. Send {describe_tensors((spec,))}.",
                "bad_tensor",
            )


def describe_tensors(specs: tuple[TensorSpec, ...]) -> str:
    return " and ".join(f"{spec.name!r} as {spec.dtype} {list(spec.shape)}" for spec in specs)
