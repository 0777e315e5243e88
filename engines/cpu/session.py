"""ONNX Runtime sessions on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engines.core.errors import ModelError
from engines.core.tensors import Array


def open_session(graph: Path | bytes, threads: int = 1) -> Any:
    import onnxruntime  # here, so that a DLA lane with no tail never pays for it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A spinning pool would take the cores that decode the next frame.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base class
        raise ModelError(
            f"ONNX Runtime cannot load the model ({error}). Export it again with standard ONNX operators."
        ) from error


def run_session(session: Any, names: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> dict[str, Array]:
    """An output that is also an input is taken from the feed.

    ONNX Runtime 1.23, the last for Python 3.10, would give a view of the input that does not keep it alive.
    """
    values = session.run(list(names), dict(feed), options)
    return {name: feed.get(name, value) for name, value in zip(names, values, strict=True)}
