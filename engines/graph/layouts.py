"""Chooses the memory layout of each tensor that enters or leaves a device."""

from engines.core.plan import Layout, TensorSpec
from engines.core.tensors import size_bytes
from engines.graph.network import Network
from engines.graph.rules import MAX_HWC4_GROUPS


def linear(network: Network, name: str) -> TensorSpec:
    return TensorSpec(name=name, shape=network.shapes[name], dtype=network.dtypes[name].name)


def dla_input(network: Network, name: str, scale: float | None = None) -> TensorSpec:
    """INT8 where there is a scale, which the caller gives only if the layers that read the input are INT8."""

    def spec(layout: Layout) -> TensorSpec:
        dtype = "float16" if scale is None else "int8"
        return TensorSpec(name=name, shape=network.shapes[name], dtype=dtype, layout=layout, scale=scale)

    first, *others = network.consumers()[name]
    # The DLA's image format: convolutions read it without padding the channels to 16 or 32 first.
    feeds_one_convolution = not others and first.op == "Conv" and first.get("group", 1) <= MAX_HWC4_GROUPS
    if feeds_one_convolution and network.shapes[name][1] in (1, 3, 4):
        return spec("dla_hwc4")
    return min(spec("dla_linear"), spec("chw16" if scale is None else "chw32"), key=size_bytes)


def dla_output(network: Network, name: str, scale: float | None = None) -> TensorSpec:
    """The DLA's own feature format, unless a tensor has so few channels that it would be mostly padding."""
    blocked = TensorSpec(name=name, shape=network.shapes[name], dtype="float16", layout="chw16")
    if scale is not None:
        blocked = blocked.model_copy(update={"dtype": "int8", "layout": "chw32", "scale": scale})
    planar = blocked.model_copy(update={"layout": "dla_linear"})
    return planar if 2 * size_bytes(planar) < size_bytes(blocked) else blocked
