"""Chooses INT8 scales from what a network computes on a folder of images.

Each scale starts as the one with the least squared error after the activation that follows. That alone clips too much
deep in a detector, where the rare large values are the objects, and too little at its start. So each stage of the
network is then tried with wider and narrower scales, and keeps those that change the model's results least.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from engines.core.errors import InputError, ModelError
from engines.core.plan import ImageInput
from engines.core.tensors import Array
from engines.graph.network import Network, Node, Runner
from engines.graph.sharing import STEPS, Group, activation_after

MOST_IMAGES = 200
TRIAL_IMAGES = 16
STAGES = 8
WIDENINGS = (0.7, 1.0, 1.4, 2.0)
THREADS = max(1, (os.cpu_count() or 1) // 2)

# A histogram has a bin for each value of a float's upper 16 bits, so one pass needs no range beforehand.
_BIN_CENTRES = ((np.arange(1 << 16, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_LEAST_RANGE = 1e-3  # for a tensor that was all zeros


def squared_error(result: Array, exact: Array) -> float:
    return float(np.square(result - exact).sum())


@dataclass(frozen=True)
class Objective:
    """What a calibration keeps close: the first output of this network, by this distance, on images fitted so."""

    network: Network
    image: ImageInput | None
    distance: Callable[[Array, Array], float] = squared_error


def spread_over(files: Sequence[Path], most: int) -> list[Path]:
    count = min(len(files), most)
    return [files[index * len(files) // count] for index in range(count)]


def calibrate(network: Network, objective: Objective, groups: Sequence[Group], files: Sequence[Path]) -> list[float]:
    """A scale for each group. The groups are in the order in which the network computes them."""
    image = objective.image
    assert image is not None
    sources = [name for group in groups for name in group.sources]
    histograms = _histograms(network, sources, (_load(path, image) for path in files))
    consumers = network.consumers()
    ranges = [_least_error_range({name: histograms[name] for name in group.sources}, consumers) for group in groups]

    trial = _Trial(objective, [_load(path, image) for path in spread_over(files, TRIAL_IMAGES)])
    scales = []
    for stage in _stages(network, groups):
        options = [[min(ranges[i][0] * widening, ranges[i][1]) / STEPS for i in stage] for widening in WIDENINGS]
        errors = trial.errors([groups[i] for i in stage], options)
        # Where the images cannot tell the options apart, the widest is the one that no other image can hurt.
        scales += options[len(errors) - 1 - int(np.argmin(errors[::-1]))]
    return scales


def _load(path: Path, image: ImageInput) -> Array:
    from engines.images.inputs import model_input  # here, so that planning in FP16 never imports OpenCV

    try:
        return model_input(path.read_bytes(), image)
    except InputError as error:
        raise ModelError(f"The calibration image {path} cannot be read; replace or remove it. {error}") from error


def _histograms(network: Network, names: Sequence[str], inputs: Iterable[Array]) -> dict[str, Array]:
    run = Runner(network.between(network.inputs, names), THREADS)
    histograms = {name: np.zeros(len(_BIN_CENTRES), np.int64) for name in names}
    for values in inputs:
        tensors = run({network.inputs[0]: values})
        for name, counts in histograms.items():
            counts += np.bincount(tensors[name].reshape(-1).view(np.uint16)[1::2], minlength=len(counts))
    return histograms


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * _sigmoid(x),
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
}


def _least_error_range(histograms: Mapping[str, Array], consumers: Mapping[str, list[Node]]) -> tuple[float, float]:
    """The bound that costs these tensors least in clipping and rounding together, and the largest magnitude seen."""
    seen = {name: _BIN_CENTRES[counts > 0].astype(np.float64) for name, counts in histograms.items()}
    for name, values in seen.items():
        if not np.isfinite(values).all():
            raise ModelError(f"{name} is not finite on the calibration images. Check the model and preprocess.")
    largest = max(_LEAST_RANGE, *(float(np.abs(values).max()) for values in seen.values()))
    bounds = largest * np.geomspace(1 / 32, 1, 64)[:, None]
    errors = np.zeros(len(bounds))
    for (name, values), counts in zip(seen.items(), histograms.values(), strict=True):
        after = _ACTIVATIONS.get(activation_after(consumers, name) or "", lambda x: x)
        clipped = np.clip(values, -bounds, bounds)
        rounding = np.minimum(bounds / STEPS / np.sqrt(12), np.abs(values))
        errors += sum((after(clipped + sign * rounding) - after(values)) ** 2 for sign in (-1, 1)) @ counts[counts > 0]
    return float(bounds[np.argmin(errors), 0]), largest


def _stages(network: Network, groups: Sequence[Group]) -> list[list[int]]:
    """Runs of groups with about as many values each, which makes the sensitive first layers stages of their own."""
    sizes = np.array([sum(network.size(name) for name in group.sources) for group in groups])
    stage_of = (np.cumsum(sizes) - sizes / 2) * STAGES // sizes.sum()
    return [np.flatnonzero(stage_of == stage).tolist() for stage in np.unique(stage_of)]


class _Trial:
    """Measures how far the results move when some tensors are rounded."""

    def __init__(self, objective: Objective, inputs: list[Array]) -> None:
        self._network, self._distance = objective.network, objective.distance
        self._inputs = inputs

    def errors(self, groups: Sequence[Group], options: Sequence[Sequence[float]]) -> Array:
        network = self._network
        rounded = self._rounded(groups)
        # What comes before the stage is computed once an image, and not once an option.
        changed = {name for group in groups for name in group.sources}
        for node in network.nodes:
            if changed.intersection(node.reads):
                changed.update(node.outputs)
        reused = [name for node in network.nodes if changed.intersection(node.outputs) for name in node.reads]
        reused = [name for name in dict.fromkeys(reused) if name not in changed and name not in network.constants]
        exact = Runner(network.between(network.inputs, [*reused, *network.outputs]), THREADS)
        scale_names = rounded.inputs[len(network.inputs) :]
        inexact = Runner(rounded.between([*reused, *scale_names], rounded.outputs), THREADS)

        errors = np.zeros(len(options))
        for values in self._inputs:
            known = exact({network.inputs[0]: values})
            for index, scales in enumerate(options):
                steps = {name: np.array(scale, np.float32) for name, scale in zip(scale_names, scales, strict=True)}
                errors[index] += self._distance(inexact(known | steps)[rounded.outputs[0]], known[network.outputs[0]])
        return errors

    def _rounded(self, groups: Sequence[Group]) -> Network:
        """The network with one more input a group: the scale to which its tensors are rounded."""
        network = self._network.copy()
        zero = network.new_constant("trial/zero", 0, np.int8)
        scale_of = {}
        for group in groups:
            network.inputs.append(network.new_constant("trial/scale", 1))
            del network.constants[network.inputs[-1]]
            scale_of.update(dict.fromkeys(group.sources, network.inputs[-1]))
        nodes: list[Node] = []
        renamed: dict[str, str] = {}
        for node in network.nodes:
            nodes.append(replace(node, inputs=[renamed.get(name, name) for name in node.inputs]))
            for name in filter(scale_of.__contains__, node.outputs):
                shape = network.shapes[name]
                stored = network.new_node(f"{name}/store", "QuantizeLinear", [name, scale_of[name], zero], shape)
                network.dtypes[stored.outputs[0]] = np.dtype(np.int8)
                whole = network.new_node(f"{name}/cast", "Cast", stored.outputs, shape, to=1)
                real = network.new_node(f"{name}/load", "Mul", [*whole.outputs, scale_of[name]], shape)
                nodes += [stored, whole, real]
                renamed[name] = real.outputs[0]
        return replace(network, nodes=nodes)
