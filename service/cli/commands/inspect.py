"""abreast inspect"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engines.core.errors import AbreastError, Unsettled
from service.cli.model_settings import (
    AnchorsOption,
    CalibrationOption,
    Fp16LayerOption,
    InputSizeOption,
    LabelsOption,
    MaxDlaSegmentsOption,
    ModelArgument,
    OutputFormOption,
    PrecisionOption,
    PreprocessOption,
    SettingsOption,
    TaskOption,
    UnsupportedOnOption,
    model_settings,
)
from service.cli.options import JsonOption, notes, print_json, results

if TYPE_CHECKING:
    from collections.abc import Sequence

    from engines.core.plan import BuildConfig, TensorSpec
    from service.config.schema import ModelConfig

_LEAST_STEADINESS = 0.05
_WORTH_A_LOOK = 1.1  # times the steadiness of the model as it is


def command(
    model: ModelArgument,
    precision: PrecisionOption = None,
    calibration: CalibrationOption = None,
    fp16_layer: Fp16LayerOption = None,
    task: TaskOption = None,
    output: OutputFormOption = None,
    preprocess: PreprocessOption = None,
    input_size: InputSizeOption = None,
    anchors: AnchorsOption = None,
    labels: LabelsOption = None,
    unsupported_on: UnsupportedOnOption = None,
    max_dla_segments: MaxDlaSegmentsOption = None,
    config: SettingsOption = None,
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Run it on up to 16 of these pictures, and try other ways to read it."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the pictures are drawn. Default: MODEL-results.")
    ] = None,
    nodes: Annotated[
        bool, typer.Option("--nodes", help="Also list the DLA's nodes, as --fp16-layer names them.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how a model is read, what runs on the DLA, and what moves off it and why. Needs no Jetson.

    Example: abreast inspect yolov5s.onnx
    """
    settings = model_settings(
        model,
        config,
        precision=precision,
        calibration=calibration,
        fp16_layers=fp16_layer,
        task=task,
        output=output,
        preprocess=preprocess,
        labels=labels,
        input_size=input_size,
        anchors=anchors,
        unsupported_on=unsupported_on,
        max_dla_segments=max_dla_segments,
    )
    if out and not images:
        raise AbreastError("--out is where the results for --images are drawn. Give --images too.")
    trial = _try(settings, images, out or Path(f"{model.stem}-results")) if images else None
    try:
        facts = {"model": str(model), **_inspect(settings.build_config()), **({"trial": trial} if trial else {})}
    except Unsettled as question:
        if trial is None:
            raise
        raise AbreastError("\n".join([str(question), *_trial(trial, is_open=True)])) from None
    facts["pipelines"] = _pipelines_with(model, config) if config else []
    if as_json:
        print_json(facts)
        return
    lines = [f"{model}: {_task(facts)}", *_reading(facts), *_cut(facts), *_pipelines(facts)]
    if nodes:
        lines += ["", "Nodes on the DLA", *_columns([list(node.values()) for node in facts["dla_nodes"]])]
    if trial:
        lines += _trial(trial, is_open=facts["question"] is not None)
    results.print("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines), soft_wrap=True)


def _try(settings: "ModelConfig", images: Path, out: Path) -> dict[str, Any]:
    from service.config.labels import labels_for
    from service.tools.preview.trial import try_on_pictures

    on_the_cpu = settings.build_config().model_copy(update={"precision": "fp32", "calibration": None})
    return {
        "folder": str(out),
        **try_on_pictures(
            on_the_cpu,
            images,
            out,
            lambda plan: labels_for(settings.path.stem, plan, settings.labels),
            lambda text: notes.print(text, soft_wrap=True),
        ),
    }


def _inspect(build_config: "BuildConfig") -> dict[str, Any]:
    from engines.builds.planner import draft_plan, poor_fit
    from engines.core.tensors import size_bytes

    def described(specs: "Sequence[TensorSpec]") -> list[dict[str, Any]]:
        return [{**spec.model_dump(), "bytes": size_bytes(spec)} for spec in specs]

    plan, cut = draft_plan(build_config, "dla")
    refusal = poor_fit(plan, cut)
    return {
        **plan.model_dump(include={"task", "decoding", "precision", "image", "head", "class_count", "labels"}),
        **plan.model_dump(include={"grid", "table", "reading", "assumed", "question"}),
        "fits_dla": refusal is None,
        "refusal": refusal,
        "dla_share": plan.device_macs / plan.total_macs if plan.total_macs else 0.0,
        "dla_macs": plan.device_macs,
        "total_macs": plan.total_macs,
        "crossing_bytes": sum(size_bytes(spec) for spec in plan.outputs),
        "traffic_bytes": plan.traffic_bytes,
        "inputs": described(plan.inputs),
        "outputs": described(plan.outputs),
        "segments": [
            {
                **segment.model_dump(),
                "inputs": described(segment.inputs),
                "outputs": described(segment.outputs),
                "nodes": [node.name for node in subgraph.graph.nodes],
            }
            for segment, subgraph in zip(plan.segments, cut.segments, strict=True)
        ],
        **plan.model_dump(include={"moved", "rewrites", "warnings"}),
        "dla_nodes": [
            {"name": node.name, "op": node.op, "precision": "fp16" if node.name in plan.fp16_nodes else plan.precision}
            for node in cut.device.nodes
        ],
    }


def _pipelines_with(model: Path, config: Path) -> list[dict[str, Any]]:
    from service.config.schema import Config
    from service.config.toml_files import read_toml

    settings = read_toml(config, Config)
    names = {name for name, entry in settings.models.items() if entry.path.samefile(model)}
    return [
        {"name": name, **pipeline.model_dump()}
        for name, pipeline in settings.pipelines.items()
        if names.intersection(pipeline.models)
    ]


def _task(facts: dict[str, Any]) -> str:
    if facts["task"] == "raw":
        return "tensors in, tensors out (task raw)"
    from engines.tasks.registry import TASKS

    kind = TASKS[facts["task"]].noun
    names = "named" if facts["labels"] else "unnamed"
    classes = f"{facts['class_count']} {names} class{'es' * (facts['class_count'] > 1)}"
    kind += f" of {classes}" * (facts["class_count"] > 0)
    return f"{kind}, for {facts['image']['height']}x{facts['image']['width']} images"


def _reading(facts: dict[str, Any]) -> list[str]:
    parts = {
        "How it is read": facts["reading"],
        "Assumed": facts["assumed"],
        "It takes no images until this is settled": [facts["question"]] * bool(facts["question"]),
    }
    return [line for title, texts in parts.items() if texts for line in ("", title, *(f"  {text}" for text in texts))]


def _trial(trial: dict[str, Any], *, is_open: bool) -> list[str]:
    pictures = [[Path(each["file"]).name, each["found"]] for each in trial["pictures"]]
    lines = ["", f"On the CPU in FP32, and drawn in {trial['folder']}", *_columns(pictures), ""]
    if not trial["tried"]:
        return [*lines, "Other settings are compared only for boxes or classes, and on three pictures or more."]
    lines += ["Steadiness: the score that a picture shares with a mirrored, smaller view of itself"]
    lines += [*_columns([[f"{each['steadiness']:.2f}", each["settings"]] for each in trial["tried"]]), ""]
    if trial["better"]:
        return [*lines, "This does clearly better. Put it in the model's table:", *(f"  {x}" for x in trial["better"])]
    best = max(trial["tried"], key=lambda each: each["steadiness"])
    if best["steadiness"] < _LEAST_STEADINESS:
        return [*lines, "No setting finds anything steady. Give pictures that show what the model was trained on."]
    lines.append("These pictures do not settle it." if is_open else "No other setting does clearly better.")
    if best["steadiness"] > _WORTH_A_LOOK * trial["tried"][0]["steadiness"]:
        lines.append(f"This scores higher, perhaps by chance, so try it on other pictures too: {best['settings']}")
    return lines


def _cut(facts: dict[str, Any]) -> list[str]:
    lines = [""]
    if facts["refusal"]:
        lines.append(f"It does not fit the DLA: {facts['refusal']}")
    else:
        summary = [
            ["On the DLA", f"{len(facts['dla_nodes'])} nodes in {facts['precision'].upper()}"],
            ["Multiply-adds there", f"{_share(facts['dla_share'])} of {facts['total_macs'] / 1e6:,.1f} million"],
            ["Bytes that cross to the CPU", f"{facts['crossing_bytes']:,} a frame"],
            ["DRAM traffic", f"about {facts['traffic_bytes'] / 1e6:,.1f} MB a frame, estimated from the graph"],
        ]
        tensors = [
            [way, t["name"], "x".join(map(str, t["shape"])), t["dtype"], t["layout"], f"{t['bytes']:,} bytes"]
            for way, key in (("in", "inputs"), ("out", "outputs"))
            for t in facts[key]
        ]
        lines += [*_columns(summary, indent=""), "", "The cut", *_columns(tensors), *_segments(facts)]
    if facts["head"]:
        lines += ["", "The YOLO head: Abreast decodes the boxes on the CPU, in place of the nodes after the cut"]
        lines += _columns(
            [
                [f"stride {level['stride']:g}", "anchors " + "  ".join(f"{w:g},{h:g}" for w, h in level["anchors"])]
                for level in facts["head"]["levels"]
            ]
        )
    if facts["grid"]:
        lines += ["", "The anchor-free head: Abreast decodes the boxes on the CPU, in place of its last nodes"]
    if facts["rewrites"]:
        lines += ["", "Changes", *(f"  {note}" for note in facts["rewrites"])]
    on_gpu = {name for segment in facts["segments"] if segment["device"] == "gpu" for name in segment["nodes"]}
    for device in ("CPU", "GPU"):
        if moved := [node for node in facts["moved"] if (node["name"] in on_gpu) == (device == "GPU")]:
            lines += ["", f"Moved to the {device}: {_nodes(moved)}"]
            lines += _columns([[node["name"], node["op"], node["reason"]] for node in moved])
    if not facts["refusal"]:
        lines += ["", "This follows Orin's documented rules. TensorRT may move more nodes in `abreast build`."]
        lines += [warning for warning in facts["warnings"] if warning not in facts["assumed"]]
    return lines


def _segments(facts: dict[str, Any]) -> list[str]:
    from_host, rows = {tensor["name"] for tensor in facts["inputs"]}, []
    for number, segment in enumerate(facts["segments"], 1):
        share = f"{_share(segment['macs'] / facts['total_macs'])} of the multiply-adds"
        passed = [
            tensor for tensor in segment["inputs"] if segment["device"] == "dla" and tensor["name"] not in from_host
        ]
        in_place = f"reads {sum(tensor['bytes'] for tensor in passed):,} bytes where the DLA left them" * bool(passed)
        rows.append([str(number), segment["device"].upper(), _nodes(segment["nodes"]), share, in_place])
    return ["", "Segments, in the order in which they run", *_columns(rows)] if rows else []


def _pipelines(facts: dict[str, Any]) -> list[str]:
    def crop(each: dict[str, Any]) -> str:
        classes = ", ".join(map(str, each["classes"] or ["any class"]))
        return f"{each['model']} on up to {each['max_count']} crops of {classes}"

    rows = [
        [pipeline["name"], f"{pipeline['detector']}, then {'; '.join(map(crop, pipeline['crops']))}"]
        for pipeline in facts["pipelines"]
    ]
    return ["", "Its pipelines", *_columns(rows)] if rows else []


def _nodes(nodes: list[Any]) -> str:
    return f"{len(nodes)} node{'s' * (len(nodes) != 1)}"


def _share(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


def _columns(rows: list[list[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
