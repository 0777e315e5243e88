"""abreast eval"""

import os
from collections.abc import Iterator, Sequence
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
    from engines.core.payloads import Options, Result
    from engines.core.plan import Artifact, Plan
    from service.config.schema import ModelConfig
    from service.tools.evaluation.class_folders import ClassFolders

DEFAULT_MIN_AGREEMENT = 0.9


def command(
    model: ModelArgument,
    images: Annotated[
        Path,
        typer.Option(metavar="DIR", help="A folder of images. For top-1 and top-5: with a subfolder for each class."),
    ],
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
    max_drop: Annotated[
        float | None, typer.Option(help="Exit with 1 if mAP50-95, or top-1, is more than this below that of FP32.")
    ] = None,
    labels: LabelsOption = None,
    task: TaskOption = None,
    output: OutputFormOption = None,
    preprocess: PreprocessOption = None,
    input_size: InputSizeOption = None,
    anchors: AnchorsOption = None,
    unsupported_on: UnsupportedOnOption = None,
    max_dla_segments: MaxDlaSegmentsOption = None,
    config: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's accuracy on a device, class by class and beside FP32: mAP, top-1, or their agreement.

    Example: abreast eval yolov5s.onnx --images val2017 --annotations instances_val2017.json --device dla
    """
    from engines.images.folders import image_files
    from service.tools.evaluation.figures import describe

    for flag, share in (("--threshold", threshold), ("--max-drop", max_drop)):
        if share is not None and not 0 <= share <= 1:
            raise AbreastError(f"{flag} is {share:g}. Give a share from 0 to 1.")
    settings = model_settings(
        model,
        config,
        devices=device,
        precision=precision,
        calibration=calibration,
        fp16_layers=fp16_layer,
        labels=labels,
        task=task,
        output=output,
        preprocess=preprocess,
        input_size=input_size,
        anchors=anchors,
        unsupported_on=unsupported_on,
        max_dla_segments=max_dla_segments,
    )
    files = image_files(images)
    if annotations is None:
        figures = _agreement(settings, images, files, needs_labels=max_drop is not None)
        threshold = DEFAULT_MIN_AGREEMENT if threshold is None else threshold
    else:
        figures = _mean_average_precision(settings, files, annotations)
    failures = list(_failures(figures, threshold, max_drop))
    if as_json:
        limits = {"threshold": threshold, "max_drop": max_drop}
        print_json({"model": str(model), **figures, **limits, "passed": not failures})
    else:
        results.print(describe(str(model), figures), soft_wrap=True)
    if failures:
        remedy = ["Calibrate on more images like these, or keep layers in FP16."] * (figures["precision"] == "int8")
        _note(" ".join(failures + remedy))
        raise typer.Exit(1)


def _failures(figures: dict[str, Any], threshold: float | None, max_drop: float | None) -> Iterator[str]:
    key, name = ("agreement", "The agreement") if "agreement" in figures else ("map50_95", "mAP50-95")
    if threshold is not None and figures[key] < threshold:
        yield f"{name} is {figures[key]:.4f}, below the threshold of {threshold:g}."
    key, name = ("top1", "Top-1") if "top1" in figures else ("map50_95", "mAP50-95")
    if max_drop is not None and (drop := round(figures["fp32"][key] - figures[key], 9)) > max_drop:
        yield f"{name} is {drop:.4f} below that of FP32, and --max-drop is {max_drop:g}."


def _mean_average_precision(settings: "ModelConfig", files: Sequence[Path], path: Path) -> dict[str, Any]:
    from service.config.labels import labels_for
    from service.tools.evaluation import accuracy
    from service.tools.evaluation.annotations import locate_images, match_categories, read_annotations
    from service.tools.evaluation.figures import detector_figures

    accuracy.require_pycocotools()
    annotations = read_annotations(path)
    located = locate_images(annotations, files)
    if missing := len(annotations.images) - len(located):
        _note(f"{missing} of the {len(annotations.images)} listed images are not in the folder, and are left out.")
    artifact, device = _build(settings)
    plan = artifact.plan
    if plan.task in ("classify", "features"):
        raise AbreastError(
            "--annotations is for models that give boxes. Leave it out; for a classifier's top-1, give --images a "
            "subfolder for each class."
        )
    names = labels_for(settings.path.stem, plan, settings.labels) if settings.labels else plan.labels
    categories, how = match_categories(annotations, names, plan.class_count)
    found, exact = _run_beside_fp32(settings, artifact, device, list(located.values()), accuracy.MAP_OPTIONS)
    by_image = dict(zip(located, found, strict=True))
    reference = by_image if exact is found else dict(zip(located, exact, strict=True))
    scores = detector_figures(annotations, categories, by_image, reference)
    return {"device": str(device), "precision": plan.precision, "images": len(found), "classes": how, **scores}


def _agreement(settings: "ModelConfig", root: Path, files: Sequence[Path], needs_labels: bool) -> dict[str, Any]:
    """With top-1 and top-5 too, for a classifier whose images lie in the folders of their classes."""
    from service.config.labels import labels_for
    from service.tools.evaluation.accuracy import AGREEMENT_OPTIONS
    from service.tools.evaluation.class_folders import folder_of
    from service.tools.evaluation.figures import agreement_figures, classifier_figures

    artifact, device = _build(settings)
    plan = artifact.plan
    labels = labels_for(settings.path.stem, plan, settings.labels)
    folders = [folder_of(root, file) for file in files]
    matched = _class_folders(folders, labels if settings.labels else plan.labels, plan)
    if not matched and needs_labels:
        raise AbreastError("--max-drop needs labels: --annotations, or for a classifier a subfolder for each class.")
    if not matched and device.kind == "cpu":
        _note("The CPU is the reference, so this compares it with itself. Give labelled images, or another --device.")
    found, exact = _run_beside_fp32(settings, artifact, device, files, AGREEMENT_OPTIONS)
    figures = agreement_figures(found, exact, labels)
    if matched:
        figures |= classifier_figures(matched, folders, found, exact)
    return {"device": str(device), "precision": plan.precision, "images": len(files), **figures}


def _class_folders(folders: Sequence[str | None], names: Sequence[str] | None, plan: "Plan") -> "ClassFolders | None":
    from service.tools.evaluation.class_folders import match_folders

    if plan.task != "classify" or not any(folders):
        return None
    matched = match_folders(set(filter(None, folders)), names, plan.class_count)
    if left_out := sum(folder not in matched.classes for folder in folders):
        unknown = ", ".join(map(repr, matched.unmatched[:5]))
        _note(
            f"Top-1 and top-5 leave out {left_out} of the {len(folders)} images, which are in no class's folder."
            + f" The model has no class {unknown}: rename the folders, or give --labels." * bool(unknown)
        )
    return matched if matched.classes else None


def _run_beside_fp32(
    settings: "ModelConfig", artifact: "Artifact", device: Device, files: Sequence[Path], options: "Options"
) -> tuple[list["Result"], list["Result"]]:
    from service.models.placement import build

    found = _run(artifact, device, files, options)
    if device.kind == "cpu":
        return found, found
    return found, _run(build(settings.build_config(), "cpu"), Device("cpu"), files, options)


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
    if artifact.plan.question or artifact.plan.task == "raw":
        raise AbreastError(
            artifact.plan.question or f"{settings.path} takes tensors and no image. Give eval an image model."
        )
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


def _note(text: str) -> None:
    notes.print(text, soft_wrap=True)
