"""Compiles a plan's graph into a loadable for cuDLA. TensorRT is the only front end to the DLA compiler."""

import re
from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from engines.core.errors import BuildError, DeviceUnavailable, GraphRejected, LayersRejected
from engines.core.plan import Plan
from engines.core.progress import Progress
from engines.dla.loadables import LOADABLE_FILES, loadable_file
from engines.dla.refusals import explain_failure
from engines.graph.layouts import dla_output
from engines.graph.network import Network
from engines.tensorrt.building import ParsedNetwork, create_config, run_build
from engines.tensorrt.library import (
    FIRST_WITHOUT_PRECISION_FLAGS,
    check_precision,
    create_builder,
    create_runtime,
    import_tensorrt,
    take_messages,
    tensorrt_type,
    tensorrt_version,
)

FIRST_WITHOUT_DLA, FIRST_WITH_DLA_AGAIN = (10, 8), (11, 4, 1)
L4T_RELEASE_FILE = Path("/etc/nv_tegra_release")
SOC_FILE = Path("/proc/device-tree/compatible")


def builder_identity() -> dict[str, str]:
    """What a loadable depends on besides its plan. Raises DeviceUnavailable where none can be built."""
    return {
        "tensorrt": _import_tensorrt_with_dla().__version__,
        "l4t": _find(L4T_RELEASE_FILE, r"R\d+.*REVISION: [\d.]+"),
        "soc": _find(SOC_FILE, r"tegra\d+"),
    }


def build_loadable(plan: Plan, plan_folder: Path, out: Path, *, progress: Progress = lambda text: None) -> None:
    """Writes one for each DLA segment into `out`. Raises LayersRejected or GraphRejected where the cut must change."""
    for stale in out.glob(LOADABLE_FILES):
        stale.unlink()
    for index in plan.device_segments():
        if plan.segments:
            progress(f"Segment {index + 1} of {len(plan.segments)} is for the DLA.")
        model = onnx.load(plan_folder / plan.graph_file(index))
        try:
            loadable = _compile(_plan_of_segment(plan, index, model), model, progress)
        except BuildError as error:
            if index == 0 or isinstance(error, LayersRejected | GraphRejected):
                raise
            raise BuildError(f"{error} That is its segment {index + 1}, which max_dla_segments = 1 avoids.") from error
        out.mkdir(parents=True, exist_ok=True)
        (out / loadable_file(index)).write_bytes(loadable)


def _plan_of_segment(plan: Plan, index: int, model: onnx.ModelProto) -> Plan:
    if not plan.segments:
        return plan
    segment = plan.segments[index]
    # TensorRT refuses an INT8 build in which no tensor has a range.
    precision = "fp16" if {node.name for node in model.graph.node} <= set(plan.fp16_nodes) else plan.precision
    return plan.model_copy(update={"inputs": segment.inputs, "outputs": segment.outputs, "precision": precision})


def first_rejected_node(plan: Plan, plan_folder: Path, progress: Progress) -> str:
    """For a graph that TensorRT rejects as a whole: the node that ends the shortest beginning which it rejects too.

    That graph is the first for which the folder has no loadable.
    """
    index = next(index for index in plan.device_segments() if not (plan_folder / loadable_file(index)).exists())
    model = onnx.load(plan_folder / plan.graph_file(index))
    graph, plan = Network.from_model(model), _plan_of_segment(plan, index, model)

    def fails_with(last: int) -> bool:
        progress(f"Trying the first {last + 1} of {len(graph.nodes)} layers.")
        read_later = {*graph.outputs, *(name for node in graph.nodes[last + 1 :] for name in node.reads)}
        crossing = [name for node in graph.nodes[: last + 1] for name in node.outputs if name in read_later]
        part = plan.model_copy(update={"outputs": tuple(dla_output(graph, name) for name in crossing)})
        try:
            _compile(part, graph.between(graph.inputs, crossing).to_model(), lambda text: None)
        except BuildError:
            return True
        return False

    return graph.nodes[bisect_left(range(len(graph.nodes) - 1), True, key=fails_with)].name


def _compile(plan: Plan, model: onnx.ModelProto, progress: Progress) -> bytes:
    trt = _import_tensorrt_with_dla()
    if plan.precision == "fp32":
        raise BuildError('The DLA has no FP32. Set precision to "fp16" or "int8", or use another device.')
    check_precision(plan.precision)
    has_flags = tensorrt_version() < FIRST_WITHOUT_PRECISION_FLAGS
    builder = create_builder()
    parsed = ParsedNetwork(builder, model if has_flags else _in_half(model))
    config = create_config(builder)
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = 0  # a loadable runs on either
    config.engine_capability = trt.EngineCapability.DLA_STANDALONE
    config.set_flag(trt.BuilderFlag.DIRECT_IO)
    if has_flags:
        parsed.set_precision(config, plan, trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    specs = {spec.name: spec for spec in plan.inputs + plan.outputs}
    for tensor in parsed.inputs + parsed.outputs:
        if has_flags:
            tensor.dtype = tensorrt_type(specs[tensor.name].dtype)
        tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, specs[tensor.name].layout.upper()))

    loadable = run_build(builder, parsed, config, f"the {plan.precision.upper()} DLA loadable", progress)
    if loadable is None:
        raise explain_failure(parsed, config, take_messages())
    return loadable


def _in_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """FP16 from the inputs to the outputs, with no cast. ONNX allows only FP32 for a Resize's scales."""
    graph = Network.from_model(model)
    scales = {name for node in graph.nodes if node.op == "Resize" for name in node.inputs[2:3]}
    for name, dtype in list(graph.dtypes.items()):
        if dtype == np.float32 and name not in scales:
            graph.dtypes[name] = np.dtype(np.float16)
            if name in graph.constants:
                graph.set_constant(name, graph.constants[name].astype(np.float16))
    return graph.to_model()


def _import_tensorrt_with_dla() -> Any:
    trt = import_tensorrt()
    if FIRST_WITHOUT_DLA <= tensorrt_version() < FIRST_WITH_DLA_AGAIN:
        raise DeviceUnavailable(
            f"DLA loadables need TensorRT 10.7 or older, and this is {trt.__version__}. The DLA is back in 11.4.1. "
            'Use JetPack 6, or 7.2.2 on an AGX Orin, or run the model on "gpu".'
        )
    if create_runtime().num_DLA_cores < 1:
        raise DeviceUnavailable(
            "TensorRT finds no DLA core. Orin Nano and Thor have none; on other boards, "
            "check that this user is in the group video and that containers start with --runtime nvidia."
        )
    return trt


def _find(path: Path, pattern: str) -> str:
    try:
        match = re.search(pattern, path.read_text(encoding="ascii", errors="replace"))
    except OSError:
        match = None
    return match[0] if match else "unknown"
