"""abreast eval"""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engines.core.devices import Device
from engines.core.errors import AbreastError, BuildError, DeviceUnavailable, DoesNotFitDla
from service.cli.model_settings import (
    AnchorsOption,
    CalibrationOption,
    Fp16LayerOption,
    InputSizeOption,
    ModelArgument,
    PrecisionOption,
    SettingsOption,
    TaskOption,
    model_settings,
)
from service.cli.options import JsonOption, notes, print_json, results

if TYPE_CHECKING:
    from engines.core.payloads import Options, Result
    from engines.core.plan import Artifact
    from service.config.schema import ModelConfig

DEFAULT_MIN_AGREEMENT = 0.9


def command(
    model: ModelArgument,
    images: Annotated[Path, typer.Option(metavar="DIR", help="A folder of images.")],
    annotations: Annotated[
        Path | None, typer.Option(metavar="COCO.json", help="Labelled boxes. Without them: agreement with FP32.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="dla, dla:1, gpu or cpu. Default: the first that can run it.")
    ] = None,
    precision: PrecisionOption = None,
    calibration: CalibrationOption = None,
    fp16_layer: Fp16LayerOption = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if mAP50-95, or the agreement, is below this. Default: 0.9 for the agreement."),
    ] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, for --annotations.")] = None,
    task: TaskOption = None,
    input_size: InputSizeOption = None,
    anchors: AnchorsOption = None,
    config: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's accuracy on a device: mAP against labels, or agreement with the model in FP32.

    Example: abreast eval yolov5s.onnx --images val2017 --annotations instances_val2017.json --device dla
    """
    from engines.images.folders import image_files

    if threshold is not None and not 0 <= threshold <= 1:
        raise AbreastError(f"--threshold is {threshold:g}. Give a share from 0 to 1, such as 0.9.")
    if labels is not None and annotations is None:
        raise AbreastError("--labels matches classes with the categories of --annotations. Give both, or neither.")
    settings = model_settings(
        model,
        config,
        devices=device,
        precision=precision,
        calibration=calibration,
        fp16_layers=fp16_layer,
        labels=labels,
        task=task,
        input_size=input_size,
        anchors=anchors,
    )
    files = image_files(images)
    if annotations is None:
        figures = _agreement(settings, files)
        key, name, threshold = "agreement", "The agreement", DEFAULT_MIN_AGREEMENT if threshold is None else threshold
    else:
        figures = _mean_average_precision(settings, files, annotations)
        key, name = "map50_95", "mAP50-95"
    passed = threshold is None or figures[key] >= threshold
    if as_json:
        print_json({"model": str(model), **figures, "threshold": threshold, "passed": passed})
    else:
        results.print(_describe(model, figures), soft_wrap=True)
    if not passed:
        _note(
            f"{name} is {figures[key]:.4f}, below the threshold of {threshold:g}."
            + " Calibrate on more images like these, or keep layers in FP16." * (figures["precision"] == "int8")
        )
        raise typer.Exit(1)


def _mean_average_precision(settings: "ModelConfig", files: Sequence[Path], path: Path) -> dict[str, Any]:
    from service.config.labels import labels_for
    from service.tools.evaluation import accuracy
    from service.tools.evaluation.annotations import locate_images, match_categories, read_annotations

    accuracy.require_pycocotools()
    annotations = read_annotations(path)
    located = locate_images(annotations, files)
    if missing := len(annotations.images) - len(located):
        _note(f"{missing} of the {len(annotations.images)} listed images are not in the folder, and are left out.")
    artifact, device = _build(settings)
    plan = artifact.plan
    if plan.task != "detect":
        raise AbreastError("--annotations is for detectors. Leave it out to measure the agreement with FP32.")
    names = labels_for(settings.path.stem, plan, settings.labels) if settings.labels else plan.labels
    categories, how = match_categories(annotations, names, plan.class_count)
    found = _run(artifact, device, list(located.values()), accuracy.MAP_OPTIONS)
    scores = accuracy.mean_average_precision(annotations, categories, dict(zip(located, found, strict=True)))
    return {"device": str(device), "precision": plan.precision, "images": len(found), "classes": how, **asdict(scores)}


def _agreement(settings: "ModelConfig", files: Sequence[Path]) -> dict[str, Any]:
    from service.models.placement import build
    from service.tools.evaluation import accuracy

    artifact, device = _build(settings)
    found = _run(artifact, device, files, accuracy.AGREEMENT_OPTIONS)
    if device.kind == "cpu":
        _note("The CPU is the reference, so this compares it with itself. Give --annotations, or another --device.")
        expected = found
    else:
        expected = _run(build(settings.build_config(), "cpu"), Device("cpu"), files, accuracy.AGREEMENT_OPTIONS)
    figures = asdict(accuracy.agreement(expected, found))
    return {"device": str(device), "precision": artifact.plan.precision, "images": len(files), **figures}


def _build(settings: "ModelConfig") -> tuple["Artifact", Device]:
    from service.models.placement import build

    best_first = [Device("gpu"), Device("cpu")]
    if settings.precision != "fp32":
        best_first.insert(0, Device("dla"))
    *preferred, device = settings.devices[:1] if settings.devices else best_first
    for candidate in preferred:
        try:
            artifact, device = build(settings.build_config(), candidate.kind), candidate
            break
        except (DeviceUnavailable, DoesNotFitDla, BuildError) as error:
            _note(f"Not on the {candidate.kind.upper()}: {error}")
    else:
        artifact = build(settings.build_config(), device.kind)
    if artifact.plan.task == "raw":
        raise AbreastError(f"{settings.path} is neither a detector nor a classifier that Abreast can decode.")
    if "precision" in settings.model_fields_set and artifact.plan.precision != settings.precision:
        _note(f"The CPU computes in FP32, so these figures say nothing about {settings.precision.upper()}.")
    return artifact, Device("dla", device.index or 0) if device.kind == "dla" else device


def _run(artifact: "Artifact", device: Device, files: Sequence[Path], options: "Options") -> list["Result"]:
    from service.cli.progress import progress_bar
    from service.tools.evaluation.accuracy import run_images

    found = []
    with progress_bar() as show:
        for result in run_images(artifact, device, files, options, threads=len(os.sched_getaffinity(0))):
            found.append(result)
            show(len(found) / len(files), f"of {len(files)} images on {device}")
    return found


def _describe(model: Path, figures: dict[str, Any]) -> str:
    lines = [f"{model} on {figures['device']} in {figures['precision'].upper()}, {figures['images']} images"]
    if "map50" in figures:
        lines += [
            f"mAP50     {figures['map50']:.4f}",
            f"mAP50-95  {figures['map50_95']:.4f}",
            f"Classes were matched {figures['classes']}.",
        ]
    else:
        what = "best classes" if figures["mean_iou"] is None else "boxes"
        lines += [
            f"Agreement with FP32 on the CPU  {figures['agreement']:.4f} of {figures['compared']} {what}",
            f"Mean difference in score        {figures['mean_score_difference']:.4f}",
        ]
        if figures["mean_iou"] is not None:
            lines.append(f"Mean IoU of matched boxes       {figures['mean_iou']:.4f}")
    return "\n".join(lines)


def _note(text: str) -> None:
    notes.print(text, soft_wrap=True)
