"""KServe v2's requests and tensors, in JSON and in Triton's binary extension."""

import math
import struct
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, model_validator

from engines.core.errors import InputError
from engines.core.payloads import Bytes
from engines.core.tensors import Array
from service.api.parameters import ResultParameters, checked
from service.api.uploads import decode_base64, parse_json_object

DTYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()} | {"object": "BYTES"}

_LENGTH = struct.Struct("<I")
Size = Annotated[int, Field(ge=0, le=1 << 40)]


class _Message(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        """Clients that are generated from the protocol's schema write null for what they leave out."""
        if not isinstance(fields, dict) or None not in fields.values():
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class InputParameters(BaseModel):
    binary_data_size: Size | None = Field(None, description="Its bytes follow the JSON, in place of `data`.")


class Input(_Message):
    name: str = Field(examples=["image"])
    shape: list[Size] = Field(max_length=16, examples=[[1]])
    datatype: str = Field(examples=["BYTES"])
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = Field(None, description="Row-major; BYTES in base64.", examples=[["/9j/4AAQ..."]])


class OutputParameters(BaseModel):
    binary_data: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_that_changes_the_reply(cls, fields: object) -> object:
        """Other servers' clients add their own, which do no harm."""
        for key in ("classification", "shared_memory_region"):
            if isinstance(fields, dict) and fields.get(key):
                raise ValueError(f"{key} is an extension of Triton that Abreast does not offer. Leave it out")
        return fields


class RequestedOutput(_Message):
    name: str = Field(examples=["boxes"])
    parameters: OutputParameters = OutputParameters()


class RequestParameters(ResultParameters, extra="ignore"):  # other servers' clients add their own
    priority: int = Field(0, ge=0, le=1000, description="1 is highest; 0 is the model's.")
    timeout: int = Field(0, ge=0, le=3_600_000_000, description="The deadline in microseconds; 0 is the model's.")
    binary_data_output: bool = False


class KServeRequest(_Message):
    id: str | None = Field(None, max_length=256)
    parameters: RequestParameters = RequestParameters()
    inputs: list[Input] = Field(min_length=1, max_length=256)
    outputs: list[RequestedOutput] = Field([], max_length=256, description="Default: all.")


def parse_request(text: bytes) -> KServeRequest:
    """Each input's `data` becomes a list of one: its array, or its bytes."""
    request = checked(KServeRequest, parse_json_object(text), "bad_request")
    for each in request.inputs:
        if each.data is not None:
            each.data = [_read_input(each, None)]
    return request


def read_inputs(inputs: list[Input], binary: memoryview) -> dict[str, Array | Bytes]:
    """A BYTES input has one element, an encoded image."""
    declared = sum(each.parameters.binary_data_size or 0 for each in inputs)
    if declared != len(binary):
        raise _bad(
            f"The inputs declare {declared} binary bytes, and {len(binary)} follow the JSON. "
            "Check binary_data_size and Inference-Header-Content-Length."
        )
    values: dict[str, Array | Bytes] = {}
    for each in inputs:
        size = each.parameters.binary_data_size
        if each.name in values or (size is None) == (each.data is None):
            raise _bad(f"Give the input {each.name[:100]!r} once, with either `data` or binary_data_size.")
        if each.data is not None:
            values[each.name] = each.data[0]
        else:
            values[each.name], binary = _read_input(each, binary[:size]), binary[size:]
    return values


def _read_input(tensor: Input, binary: memoryview | None) -> Array | Bytes:
    return _read_bytes(tensor, binary) if tensor.datatype == "BYTES" else _read_array(tensor, binary)


def _read_bytes(tensor: Input, binary: memoryview | None) -> Bytes:
    if math.prod(tensor.shape) != 1 or (tensor.data is not None and len(tensor.data) != 1):
        raise _bad(f"The input {tensor.name[:100]!r} must have one element. Send one image a request, with shape [1].")
    if binary is None:
        element: object = tensor.data
        while isinstance(element, list) and len(element) == 1:
            element = element[0]
        return decode_base64(element)
    if len(binary) < _LENGTH.size or _LENGTH.unpack_from(binary)[0] != len(binary) - _LENGTH.size:
        raise _bad("The BYTES element does not match its length. Put that before it, as 4 little-endian bytes.")
    return binary[_LENGTH.size :]


def _read_array(tensor: Input, binary: memoryview | None) -> Array:
    if tensor.datatype not in DTYPES:
        raise _bad(f"{tensor.datatype[:20]!r} is no datatype. Use BYTES, {', '.join(DTYPES)}.")
    dtype = np.dtype(DTYPES[tensor.datatype])
    try:
        flat = _from_json(tensor.data, dtype) if binary is None else np.frombuffer(binary, dtype)
        return flat.reshape(tensor.shape)
    except (ValueError, TypeError, OverflowError, FloatingPointError):
        raise _bad(
            f"The data of {tensor.name[:100]!r} is not {math.prod(tensor.shape)} values of {tensor.datatype}, "
            f"as its shape {tensor.shape} says. Correct one or the other."
        ) from None


def _from_json(data: object, dtype: "np.dtype[Any]") -> Array:
    # As objects first: left to guess, NumPy would size every element for the longest string among them.
    elements = np.array(data, object).ravel()
    if not set(map(type, elements)) <= {bool, int, float}:
        raise TypeError
    with np.errstate(all="raise", under="ignore"):
        array = elements.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(array.astype(object), elements):  # a fraction, or out of range
        raise ValueError
    return array


def write_output(name: str, array: Array, as_binary: bool) -> tuple[dict[str, object], bytes]:
    entry: dict[str, object] = {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
    is_text = array.dtype == object
    if as_binary:
        texts = (text.encode() for text in array)
        binary = b"".join(_LENGTH.pack(len(text)) + text for text in texts) if is_text else array.tobytes()
        return {**entry, "parameters": {"binary_data_size": len(binary)}}, binary
    if is_text:
        return {**entry, "data": array.tolist()}, b""
    return {**entry, "data": array.astype(np.float32 if array.dtype == np.float16 else array.dtype).ravel()}, b""


def _bad(message: str) -> InputError:
    return InputError(message, "bad_tensor")
