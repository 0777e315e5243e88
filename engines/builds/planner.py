"""ONNX in, plan out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

from engines.builds.segment_specs import borders_of
from engines.core.devices import DeviceKind
from engines.core.errors import BuildError, DoesNotFitDla, ModelError
from engines.core.plan import (
    DEVICE_GRAPH_FILE,
    OWN_OUTPUTS_GRAPH_FILE,
    SEGMENT_GRAPH_FILE,
    TAIL_GRAPH_FILE,
    BuildConfig,
    Plan,
    TensorSpec,
)
from engines.graph import layouts
from engines.graph.costs import total_multiply_adds, traffic_bytes
from engines.graph.folding import load_network
from engines.graph.int8 import Quantisation, quantise
from engines.graph.network import Network, Node, Runner, probe_inputs
from engines.graph.opsets import TENSORRT_OPSET, lower_opset
from engines.graph.outputs import continued
from engines.graph.partition import COULD_RUN, Cut, cut_for_dla
from engines.graph.rewrites import rewrite_for_dla
from engines.graph.segments import cut_into_segments
from engines.tasks.recognition import read_task
from engines.tasks.registry import TASKS

LEAST_DLA_SHARE = 0.2  # of the multiply-adds: below it, a "DLA model" would really be a CPU model
LEAST_SHARE_BY_RETURNING = 0.9  # for a model that fits only in segments. With more on the CPU, the GPU is better
MOST_DLA_SEGMENTS = 4  # of a core's 16 loadables, so that two such models can be reloaded at once
_SLOW_FP16 = (
    "FP16 is several times slower than INT8 on Orin's DLA. For INT8, on JetPack 6, "
    'set precision = "int8" and calibration to a folder of 50 to 200 typical images.'
)
_HEAD_ONLY = (
    "TensorRT could not build the usual mix of INT8 and FP16, so only the head stays FP16. "
    "That can cost accuracy: check it with `abreast eval`."
)
_NONE: Mapping[str, str] = MappingProxyType({})


def make_plan(
    build_config: BuildConfig,
    target: DeviceKind,
    folder: Path,
    *,
    rejected: Mapping[str, str] = _NONE,
    head_only: bool = False,
) -> Plan:
    """Writes the plan and its graphs into the folder.

    `rejected` gives, by node name, what TensorRT objected to. With `head_only`, INT8 spares only the head.
    """
    plan, cut = draft_plan(build_config, target, rejected, head_only)
    if reason := poor_fit(plan, cut):
        raise DoesNotFitDla(f"{build_config.path} does not fit the DLA: {reason}")
    folder.mkdir(parents=True, exist_ok=True)
    for graph in [graph for kind, graph in cut.segments if kind == "cpu"] or filter(None, [cut.tail]):
        Runner(graph)  # an operator that ONNX Runtime lacks is better found before a long build than after it
    graphs = {DEVICE_GRAPH_FILE: cut.device, TAIL_GRAPH_FILE: cut.tail, OWN_OUTPUTS_GRAPH_FILE: cut.own_tail}
    graphs |= {plan.graph_file(index): segment.graph for index, segment in enumerate(cut.segments)}
    for stale in (*map(folder.joinpath, graphs), *folder.glob(SEGMENT_GRAPH_FILE.format("*"))):
        stale.unlink(missing_ok=True)
    for file, network in graphs.items():
        if network:
            (folder / file).write_bytes(network.to_model().SerializeToString())
    plan.save(folder)
    return plan


def draft_plan(
    build_config: BuildConfig, target: DeviceKind, rejected: Mapping[str, str] = _NONE, head_only: bool = False
) -> tuple[Plan, Cut]:
    """The plan and its graphs in memory, however little of the model is on the device."""
    precision = "fp32" if target == "cpu" else build_config.precision
    if target == "dla" and precision == "fp32":
        raise ModelError('The DLA has no FP32. Set precision to "fp16" or "int8", or use another device.')
    network, lifted = load_network(build_config)
    lower_opset(network)
    network, interpretation = read_task(network, build_config)
    task, model, evidence = TASKS[interpretation.task], interpretation.model, interpretation.evidence
    interpretation = task.end_for(network, interpretation, target)
    cut, notes = Cut(network), rewrite_for_dla(network) if target == "dla" else []
    uncut = network.copy()
    if target == "dla":
        cut, interpretation = task.cut_for_dla(network, interpretation, partial(_cut, build_config, rejected))
    own_outputs: tuple[TensorSpec, ...] = ()
    if model and network.outputs != model.planes.network.outputs:
        whole = model.planes.network
        rest = continued(uncut, whole, uncut.outputs, whole.outputs)
        own_tail = rest.between([*network.outputs, *network.inputs], whole.outputs)
        if own_outputs := _output_specs(own_tail):
            cut = replace(cut, own_tail=own_tail)
    device = cut.device
    if (stuck := lower_opset(device)) and target != "cpu":
        notes.append(
            f"The graph stays at opset {device.opsets['']}, since {', '.join(stuck)} cannot be written in opset "
            f"{TENSORRT_OPSET}. TensorRT 8.5 may not read it."
        )
    for segment in cut.segments[::2]:
        lower_opset(segment.graph)
    device_macs, total_macs = total_multiply_adds(device), total_multiply_adds(network)
    int8 = Quantisation()
    if precision == "int8" and (target != "dla" or _enough(device_macs, total_macs)):
        objective = task.calibration_objective(network, interpretation)
        int8 = quantise(network, device, objective, build_config, lifted, target, head_only)
    warnings = [_SLOW_FP16] if target == "dla" and precision == "fp16" else [_HEAD_ONLY] * head_only

    def value_bytes(node: Node) -> int:
        return 2 if node.name in int8.fp16_nodes else {"fp32": 4, "fp16": 2, "int8": 1}[precision]

    borders = borders_of(network, cut, target, int8, value_bytes)
    plan = Plan(
        target=target,
        precision=precision,
        task=interpretation.task,
        decoding=interpretation.decoding,
        image=interpretation.image,
        model_inputs=(model.own_input,) if model else tuple(layouts.linear(network, name) for name in network.inputs),
        channels_last=bool(model and model.planes.channels_last),
        inputs=borders.inputs,
        outputs=borders.outputs,
        tail_inputs=tuple(cut.tail.inputs) if cut.tail else (),
        segments=borders.segments,
        results=borders.results,
        own_outputs=own_outputs,
        head=interpretation.head,
        grid=interpretation.grid,
        table=None if interpretation.grid else interpretation.table,
        nms=interpretation.nms,
        prototypes=interpretation.prototypes,
        keypoint_shape=interpretation.keypoint_shape,
        class_count=interpretation.class_count,
        labels=interpretation.labels,
        scales=int8.scales,
        fp16_nodes=int8.fp16_nodes,
        reading=tuple(evidence.reading),
        assumed=tuple(evidence.assumed),
        question=interpretation.question,
        moved=cut.moved,
        rewrites=(*notes, *int8.notes),
        warnings=(*evidence.warnings, *warnings),
        device_macs=device_macs,
        total_macs=total_macs,
        traffic_bytes=traffic_bytes(device, value_bytes),
    )
    return plan, cut


def poor_fit(plan: Plan, cut: Cut) -> str | None:
    """Why the DLA is refused, with the remedy, or None."""
    if plan.target != "dla" or _enough(plan.device_macs, plan.total_macs):
        return None
    cause = "it has no convolution for the DLA to run"
    if plan.total_macs:
        first = next(moved for moved in cut.moved if not moved.reason.startswith(COULD_RUN))
        share = plan.device_macs / plan.total_macs
        cause = f"{share:.0%} of its multiply-adds would run there. It stops at {first.name}: {first.reason}"
    advice = 'Set its devices to "gpu" or "cpu"'
    if any("Quant" in moved.op or moved.op.startswith("QLinear") for moved in cut.moved):
        advice += ', or give the unquantised export with precision = "int8"'
    return f"{cause}. {advice}."


def _output_specs(own_tail: Network) -> tuple[TensorSpec, ...]:
    """None where those layers do not run on the CPU, as TensorRT's plugins do not. The results then stand in."""
    try:
        values = Runner(own_tail)(probe_inputs(own_tail))
    except ModelError:
        return ()
    return tuple(
        TensorSpec(name=name, shape=own_tail.shapes.get(name, (-1,) * array.ndim), dtype=array.dtype.name)
        for name, array in values.items()
    )


def _enough(device_macs: int, total_macs: int) -> bool:
    return device_macs > 0 and device_macs >= LEAST_DLA_SHARE * total_macs


def _cut(build_config: BuildConfig, rejected: Mapping[str, str], network: Network) -> Cut:
    if unknown := sorted(set(rejected) - {node.name for node in network.nodes}):
        raise BuildError(
            f"TensorRT rejects {', '.join(unknown)}, which the graph has no node for, so there is no place to cut. "
            "Run this model on the GPU."
        )
    in_one, total_macs = cut_for_dla(network, rejected), total_multiply_adds(network)
    use_gpu = build_config.unsupported_on == "gpu"
    cut = cut_into_segments(network, in_one, rejected, build_config.max_dla_segments or MOST_DLA_SEGMENTS, use_gpu)
    fits_anyway = use_gpu or _enough(total_multiply_adds(in_one.device), total_macs)
    return cut if fits_anyway or total_multiply_adds(cut.device) >= LEAST_SHARE_BY_RETURNING * total_macs else in_one
