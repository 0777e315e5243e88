"""Reads from a failed build which nodes TensorRT keeps off the DLA."""

import re
from typing import Any

from engines.core.errors import BuildError, GraphRejected, LayersRejected
from engines.tensorrt.building import ParsedNetwork
from engines.tensorrt.library import Message, summarize, take_messages

# How the versions word a refusal. The name is a layer's, which may be one that the parser added for a node.
NAMED = re.compile(
    r"Layer '(.+)' \(\w+\): Unsupported on DLA"
    r"|[Ll]ayer:? '(.+)' is not supported on DLA"
    r"|layer (.+) is not (?:supported|running) on DLA"
    r"|Validation failed for DLA layer: (.+?)\.(?: |$)"
)
UNNAMED = re.compile(
    r"not all layers are running on DLA|fall ?back is not enabled|should only have one graph", re.IGNORECASE
)


def explain_failure(parsed: ParsedNetwork, config: Any, messages: list[Message]) -> BuildError:
    """The log names only the first refusal, so each layer is also asked about."""
    logged = {
        next(filter(None, match.groups())): message.text
        for message in messages
        if (match := NAMED.search(message.text))
    }
    refused: dict[str, str] = {}
    for layer, node in zip(parsed.layers, parsed.node_names, strict=True):
        if node and (reason := _refusal(config, layer) or logged.get(layer.name)):
            refused.setdefault(node, reason)
    if refused:
        return LayersRejected(refused)
    if logged or any(UNNAMED.search(message.text) for message in messages):
        return GraphRejected(f"TensorRT will not run the whole graph on the DLA ({summarize(messages)}).")
    return BuildError(
        f"TensorRT could not build the DLA loadable ({summarize(messages)}). "
        'Try another precision or a smaller input, or run the model on "gpu".'
    )


def _refusal(config: Any, layer: Any) -> str | None:
    take_messages()
    if config.can_run_on_DLA(layer):
        return None
    reasons = [message.text.removeprefix(f"{layer.name}: ") for message in take_messages()]
    return reasons[0] if reasons else "TensorRT does not run this layer on the DLA."
