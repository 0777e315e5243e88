"""The steps that a GPU engine's build and a DLA loadable's share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx

from engines.core.errors import BuildError
from engines.core.plan import Plan
from engines.core.progress import Progress
from engines.tensorrt.library import (
    FIRST_WITHOUT_PRECISION_FLAGS,
    import_tensorrt,
    summarize,
    take_messages,
    tensorrt_logger,
    tensorrt_version,
)

PROGRESS_INTERVAL_S = 10.0
LIBRARY_TACTICS = ("CUBLAS", "CUBLAS_LT", "CUDNN")  # they would cost the lane hundreds of megabytes
WORKSPACE_BYTES = 1 << 30  # the default is all memory, which on a Jetson is also the system's


def create_config(builder: Any) -> Any:
    trt, config = import_tensorrt(), builder.create_builder_config()
    libraries = sum(
        1 << int(source) for name, source in trt.TacticSource.__members__.items() if name in LIBRARY_TACTICS
    )
    config.set_tactic_sources(config.get_tactic_sources() & ~libraries)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    return config


class ParsedNetwork:
    """An ONNX model as TensorRT's layers."""

    def __init__(self, builder: Any, model: onnx.ModelProto) -> None:
        trt = import_tensorrt()
        flags = 0
        if tensorrt_version() < (10, 0):
            flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
        elif tensorrt_version() >= FIRST_WITHOUT_PRECISION_FLAGS:
            flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = builder.create_network(flags)
        self._parser = trt.OnnxParser(self.network, tensorrt_logger())  # it owns the weights until the build ends
        if not self._parser.parse(model.SerializeToString()):
            raise BuildError(
                f"TensorRT {trt.__version__} cannot read the model ({self._parser_error(model)}). "
                'Export it without that operator or with an older opset, or run it on "cpu".'
            )
        self.inputs = [self.network.get_input(index) for index in range(self.network.num_inputs)]
        self.outputs = [self.network.get_output(index) for index in range(self.network.num_outputs)]
        self.layers = [self.network.get_layer(index) for index in range(self.network.num_layers)]
        self.node_names = _node_names(self.layers, model.graph)  # a layer each

    def _parser_error(self, model: onnx.ModelProto) -> str:
        if not self._parser.num_errors:
            return summarize(take_messages())
        error = self._parser.get_error(0)
        if not 0 <= error.node() < len(model.graph.node):
            return str(error.desc())
        node = model.graph.node[error.node()]
        return f"{node.op_type} node {node.name}: {error.desc()}"

    def set_precision(self, config: Any, plan: Plan, constraint: Any) -> None:
        """Lowers the precision by flags and ranges, as TensorRT does before version 11."""
        trt = import_tensorrt()
        if plan.precision != "fp32":
            config.set_flag(trt.BuilderFlag.FP16)
        if plan.precision != "int8":
            return
        config.set_flag(trt.BuilderFlag.INT8)
        config.set_flag(constraint)
        scales = plan.scales | {spec.name: spec.scale for spec in plan.inputs + plan.outputs if spec.scale}
        for tensor in self.inputs + [tensor for layer in self.layers for tensor in _outputs(layer)]:
            scale = scales.get(tensor.name)
            if scale is not None and not tensor.set_dynamic_range(-127 * scale, 127 * scale):
                raise BuildError(f"TensorRT refuses the INT8 scale {scale} of {tensor.name}. Calibrate again.")
        for layer, node, is_helper in zip(self.layers, self.node_names, _helpers(self.layers), strict=True):
            # With a batch that varies, the parser adds layers that compute shapes, and those have no precision.
            is_integer = any(tensor.dtype.name in ("INT32", "INT64") for tensor in _outputs(layer))
            if node in plan.fp16_nodes and not is_helper and not is_integer:
                layer.precision = trt.DataType.HALF


def _inputs(layer: Any) -> list[Any]:
    tensors = (layer.get_input(index) for index in range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _node_names(layers: list[Any], graph: onnx.GraphProto) -> list[str | None]:
    """The parser may make several layers of a node, and names only one after it. The others lead into that one."""
    nodes = {node.name for node in graph.node}
    producers = {output: node.name for node in graph.node for output in node.output}
    consumers: dict[str, str | None] = {}
    names: list[str | None] = []
    for layer in reversed(layers):
        owners = (producers.get(tensor.name) or consumers.get(tensor.name) for tensor in _outputs(layer))
        name = layer.name if layer.name in nodes else next(filter(None, owners), None)
        consumers.update((tensor.name, name) for tensor in _inputs(layer))
        names.append(name)
    return names[::-1]


def _helpers(layers: list[Any]) -> list[bool]:
    """For each layer, whether it only supplies a constant."""
    constants: set[str] = set()
    helpers = []
    for layer in layers:
        helpers.append(all(tensor.name in constants for tensor in _inputs(layer)))
        if helpers[-1]:
            constants.update(tensor.name for tensor in _outputs(layer))
    return helpers


def run_build(builder: Any, parsed: ParsedNetwork, config: Any, what: str, progress: Progress) -> bytes | None:
    """None if the build failed; `take_messages` then says why."""
    take_messages()
    progress(f"Building {what}. A first build can take minutes.")
    started = time.monotonic()
    with _reporting(config, what, progress):
        built = builder.build_serialized_network(parsed.network, config)
    if built is None:
        return None
    progress(f"Built {what} in {time.monotonic() - started:.0f} s.")
    return bytes(built)


@contextmanager
def _reporting(config: Any, what: str, progress: Progress) -> Iterator[None]:
    """Reports from a second thread, since the build is one long call."""
    phases: dict[str, tuple[int, int]] = {}
    monitor = _phase_monitor(phases) if tensorrt_version() >= (10, 0) else None
    if monitor is not None:
        config.progress_monitor = monitor
    started, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(PROGRESS_INTERVAL_S):
            name, (done, steps) = max(phases.copy().items(), key=lambda phase: phase[1][1], default=("", (0, 0)))
            detail = f" ({name}: {done} of {steps})" if steps else ""
            progress(f"Still building {what} after {time.monotonic() - started:.0f} s{detail}.")

    reporter = threading.Thread(target=report, name="build progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def _phase_monitor(phases: dict[str, tuple[int, int]]) -> Any:
    """Keeps the steps done and due of each phase that is under way."""
    trt = import_tensorrt()

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = (0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            phases[phase_name] = (step + 1, phases.get(phase_name, (0, 0))[1])
            return True

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

    return Monitor()
