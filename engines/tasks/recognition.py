"""Finds which task a network has."""

import ast

import numpy as np

from engines.core.errors import ModelError
from engines.core.plan import BuildConfig, TaskName
from engines.graph.network import Network
from engines.tasks.registry import TASKS
from engines.tasks.task import USE_RAW, Interpretation

_RAW = Interpretation("raw", "raw")


def read_task(network: Network, build_config: BuildConfig) -> Interpretation:
    """Also ends the network at the tensors that the task decodes."""
    interpretation = _read(network, build_config, build_config.task or ("detect" if build_config.anchors else None))
    for task in TASKS.values():
        for key in task.own_settings:
            if getattr(build_config, key) and key not in TASKS[interpretation.task].own_settings:
                raise ModelError(
                    f"{key} is for {task.noun.partition(' ')[2]}s, "
                    f'and the task of {build_config.path} is "{interpretation.task}". Remove it.'
                )
    return interpretation


def _read(network: Network, build_config: BuildConfig, asked: TaskName | None) -> Interpretation:
    if asked == "raw":
        return _RAW
    path, names = build_config.path, _class_names(network)
    if fault := _input_fault(network):
        if asked is None and names is None:
            return _RAW
        raise ModelError(f"{path} cannot take images: {fault}. Export it that way. Or: {USE_RAW}")

    outputs = ", ".join("x".join(map(str, network.shapes[name])) for name in network.outputs)
    for task in [TASKS[asked]] if asked else TASKS.values():
        if interpretation := task.recognise(network, build_config, names, asked is not None):
            break
    else:
        raise ModelError(f"The outputs of {path} ({outputs}) are not {task.expected_outputs}. {USE_RAW}")
    if interpretation.labels is not None and len(interpretation.labels) != interpretation.class_count:
        raise ModelError(
            f"{path} names {len(interpretation.labels)} classes in its metadata, but its output has "
            f"{interpretation.class_count}. Export it again, or correct its `names` entry"
            + (" or the anchors." if build_config.anchors else ".")
        )
    network.prune()
    return interpretation


def _input_fault(network: Network) -> str | None:
    shape, dtype = network.shapes[network.inputs[0]], network.dtypes[network.inputs[0]]
    if len(network.inputs) != 1:
        return f"it has {len(network.inputs)} inputs, and needs one"
    if len(shape) != 4 or shape[0] != 1 or shape[1] not in (1, 3) or dtype != np.float32:
        return f"its input is {dtype} {'x'.join(map(str, shape))}, and needs to be float 1x3xHxW or 1x1xHxW"
    return None


def _class_names(network: Network) -> tuple[str, ...] | None:
    """Exporters write a Python literal: a list, or a dict by class number."""
    try:
        names = ast.literal_eval(network.metadata.get("names", "").strip())
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(by_number))]
    except (ValueError, SyntaxError, KeyError, TypeError, RecursionError, MemoryError):
        return None
    return tuple(str(name) for name in names) if isinstance(names, list | tuple) and names else None
