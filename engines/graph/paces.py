"""Rough times on an Orin, by which cuts are compared. They are estimates from published figures, not measurements."""

from dataclasses import dataclass

from engines.core.devices import DeviceKind
from engines.core.tensors import size_bytes
from engines.graph.costs import multiply_adds
from engines.graph.layouts import dla_output
from engines.graph.network import RESHAPES, Network, Node


@dataclass(frozen=True)
class Pace:
    """In nanoseconds."""

    multiply_add: float
    value: float  # that a layer reads or writes
    start: float  # of a segment: its submission, and the threads and processes that it wakes
    crossing_byte: float  # between the device's buffers and the CPU's own arrays


PACES: dict[DeviceKind, Pace] = {
    # Between a nano YOLO's FP16 and INT8 on an AGX Orin, so that both precisions get one cut. Its buffers are uncached.
    "dla": Pace(multiply_add=0.005, value=0.05, start=500_000, crossing_byte=2),
    "cpu": Pace(multiply_add=0.1, value=0.5, start=0, crossing_byte=0),  # one Cortex-A78AE core in FP32
    "gpu": Pace(multiply_add=0.002, value=0.02, start=1_000_000, crossing_byte=0.5),
}


def layer_ns(network: Network, node: Node, device: DeviceKind) -> int:
    pace = PACES[device]
    is_free = node.op in RESHAPES and device != "dla"
    values = 0 if is_free else sum(map(network.size, {*network.variables(node), *node.outputs}))
    return round(pace.multiply_add * multiply_adds(network, node) + pace.value * values)


def crossing_ns(network: Network, name: str) -> int:
    """For a tensor that both the DLA and the host have."""
    return round(PACES["dla"].crossing_byte * size_bytes(dla_output(network, name)))


def is_faster_on_gpu(block: Network) -> bool:
    """Than on the CPU of the DLA's own process, from which its tensors must then travel."""
    travelling = sum(block.size(name) * block.dtypes[name].itemsize for name in (*block.inputs, *block.outputs))
    saved = sum(layer_ns(block, node, "cpu") - layer_ns(block, node, "gpu") for node in block.nodes)
    return saved > PACES["gpu"].start + PACES["gpu"].crossing_byte * travelling
