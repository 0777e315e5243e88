"""The tensors at the borders of a cut, as each device stores them."""

from collections.abc import Callable
from typing import NamedTuple

from engines.core.devices import DeviceKind
from engines.core.plan import Segment, TensorSpec
from engines.graph import layouts
from engines.graph.costs import total_multiply_adds, traffic_bytes
from engines.graph.int8 import Quantisation
from engines.graph.network import Network, Node
from engines.graph.partition import Cut

_HOST_VALUE_BYTES = {"cpu": 4, "gpu": 2}


class Borders(NamedTuple):
    """The plan's fields of these names."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    segments: tuple[Segment, ...]


def borders_of(
    network: Network, cut: Cut, target: DeviceKind, int8: Quantisation, value_bytes: Callable[[Node], int]
) -> Borders:
    device = cut.device
    specs = _dla_specs(network, cut, int8) if target == "dla" else {}

    def on_host(names: list[str]) -> tuple[TensorSpec, ...]:
        return tuple(layouts.linear(network, name) for name in names)

    def on_device(names: list[str]) -> tuple[TensorSpec, ...]:
        return tuple(specs.get(name) or layouts.linear(network, name) for name in names)

    def describe(kind: DeviceKind, graph: Network) -> Segment:
        specs_of = on_device if kind == "dla" else on_host
        return Segment(
            device=kind,
            inputs=specs_of(graph.inputs),
            outputs=specs_of(graph.outputs),
            macs=total_multiply_adds(graph),
            traffic_bytes=traffic_bytes(graph, value_bytes if kind == "dla" else lambda _: _HOST_VALUE_BYTES[kind]),
        )

    from_device = () if cut.tail else device.outputs
    results = (on_device([name]) if name in from_device else on_host([name]) for name in network.outputs)
    return Borders(
        on_device(device.inputs),
        on_device(device.outputs),
        tuple(spec for (spec,) in results),
        tuple(describe(*segment) for segment in cut.segments),
    )


def _dla_specs(network: Network, cut: Cut, int8: Quantisation) -> dict[str, TensorSpec]:
    device = cut.device
    producers, consumers = device.producers(), device.consumers()

    def scale_among(name: str, *nodes: Node) -> float | None:
        """A layer that stays FP16 must not get its input rounded to INT8 on the way."""
        return None if any(node.name in int8.fp16_nodes for node in nodes) else int8.scales.get(name)

    specs = {name: layouts.dla_output(device, name) for name in device.outputs}
    for name in device.inputs:
        scale = int8.scales.get(name) if name in network.inputs else scale_among(name, *consumers[name])
        specs[name] = layouts.dla_input(device, name, scale)
    passed_on = (name for kind, graph in cut.segments if kind == "dla" for name in graph.inputs if name in producers)
    for name in passed_on:
        scale = None if name in device.outputs else scale_among(name, producers[name], *consumers[name])
        specs[name] = layouts.dla_output(device, name, scale)
    return specs
