"""What a loadable says of its tensors, held against what the plan says.

A descriptor has no scale and may count padding as channels, so the plan stays the manifest. The descriptor gives the
order of the tensors and the pitch of their rows.
"""

from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import dataclass

from engines.core.plan import TensorSpec
from engines.core.tensors import block_count, lane_count, row_bytes, size_bytes
from engines.dla import cudla

DATA_TYPES = {"float16": cudla.CUDLA_DATA_TYPE_HALF, "int8": cudla.CUDLA_DATA_TYPE_INT8}
DATA_FORMATS = {
    "dla_linear": cudla.CUDLA_DATA_FORMAT_NCHW,
    "dla_hwc4": cudla.CUDLA_DATA_FORMAT_NHWC,
    "chw16": cudla.CUDLA_DATA_FORMAT_NCxHWx,
    "chw32": cudla.CUDLA_DATA_FORMAT_NCxHWx,
}


class Mismatch(Exception):
    """The loadable is not the one that the plan describes."""


@dataclass(frozen=True)
class Descriptor:
    """A cudlaModuleTensorDescriptor as the driver gave it."""

    name: str
    size: int
    shape: tuple[int, int, int, int]
    data_format: int
    data_type: int
    data_category: int
    pixel_format: int
    pixel_mapping: int
    strides: tuple[int, ...]

    @property
    def row_pitch(self) -> int | None:
        return self.strides[1] or None


def read_descriptors(module: c_void_p, count_attribute: int, descriptors_attribute: int) -> list[Descriptor]:
    library = cudla.load()
    count = cudla.cudlaModuleAttribute()
    library.cudlaModuleGetAttributes(module, count_attribute, count)
    array = (cudla.cudlaModuleTensorDescriptor * count.numInputTensors)()
    library.cudlaModuleGetAttributes(module, descriptors_attribute, cudla.cudlaModuleAttribute(inputTensorDesc=array))
    return [
        Descriptor(
            raw.name.decode(errors="ignore"),  # a long name may be cut within a character
            raw.size,
            (raw.n, raw.c, raw.h, raw.w),
            raw.dataFormat,
            raw.dataType,
            raw.dataCategory,
            raw.pixelFormat,
            raw.pixelMapping,
            tuple(raw.stride),
        )
        for raw in array
    ]


def match(descriptors: Sequence[Descriptor], specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The plan's tensor for each descriptor. Position says nothing: descriptors are not in the graph's order."""
    if len(descriptors) != len(specs):
        raise Mismatch(f"it has {_names(descriptors)} where the plan has {_names(specs)}")
    matched = [_find(descriptor, specs) for descriptor in descriptors]
    if len({spec.name for spec in matched}) != len(specs):
        raise Mismatch(f"its tensors {_names(descriptors)} cannot be paired with the plan's {_names(specs)}")
    for descriptor, spec in zip(descriptors, matched, strict=True):
        difference = _difference(descriptor, spec)
        if difference:
            raise Mismatch(f"{spec.name!r} has {difference}")
    return matched


def _names(tensors: Sequence[Descriptor] | Sequence[TensorSpec]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _find(descriptor: Descriptor, specs: Sequence[TensorSpec]) -> TensorSpec:
    """The compiler adds an apostrophe and the driver cuts long names. Failing the name, only a unique shape will do."""
    limit = cudla.CUDLA_RUNTIME_TENSOR_DESC_NAME_MAX_LEN
    named = [spec for spec in specs if f"{spec.name}'".encode()[:limit].decode(errors="ignore") == descriptor.name]
    named = named or [spec for spec in specs if spec.name == descriptor.name.rstrip("'")]
    if len(named) == 1:
        return named[0]
    fitting = [spec for spec in named or specs if not _difference(descriptor, spec)]
    if len(fitting) != 1:
        raise Mismatch(f"neither name nor shape tells which of {_names(specs)} its tensor {descriptor.name!r} is")
    return fitting[0]


def _difference(descriptor: Descriptor, spec: TensorSpec) -> str | None:
    if spec.layout not in DATA_FORMATS or spec.dtype not in DATA_TYPES or len(spec.shape) != 4:
        return f"a form in the plan that no DLA has ({spec.dtype}, {spec.layout}, {spec.shape})"
    if spec.dtype == "int8" and spec.scale is None:
        return "no scale in the plan, and INT8 values mean nothing without one"
    if descriptor.data_type != DATA_TYPES[spec.dtype]:
        return f"cuDLA's data type {descriptor.data_type}, which is not {spec.dtype}"
    batch, channels, height, width = descriptor.shape
    padded_channels = block_count(spec) * lane_count(spec)
    if (batch, height, width) != (spec.shape[0], *spec.shape[2:]) or not spec.shape[1] <= channels <= padded_channels:
        return f"the shape {descriptor.shape}, not {spec.shape}"
    pitch = descriptor.row_pitch or row_bytes(spec)
    # NVIDIA does not say which format each layout reports, so the format counts only where the pitch is a surprise too.
    if descriptor.data_format != DATA_FORMATS[spec.layout] and pitch not in (row_bytes(spec), row_bytes(spec, 32)):
        return f"cuDLA's data format {descriptor.data_format} with rows of {pitch} bytes, which is not {spec.layout}"
    if pitch < row_bytes(spec, hwc4_alignment=1):
        return f"rows of {pitch} bytes, too short for {spec.layout}"
    if descriptor.size != size_bytes(spec, pitch):
        return f"{descriptor.size} bytes, not the {size_bytes(spec, pitch)} of {spec.layout} with rows of {pitch}"
    if block_count(spec) > 1 and descriptor.strides[2] not in (0, pitch * height):
        return f"planes of {descriptor.strides[2]} bytes, not {pitch * height}"
    return None
