"""What `inspect` and `eval` are told about their one model: by options, or by its table in a configuration."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engines.core.errors import AbreastError

if TYPE_CHECKING:
    from service.config.schema import ModelConfig

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model.")]
SettingsOption = Annotated[
    Path | None, typer.Option("--config", metavar="CONFIG", help="Start from this model's settings in a TOML file.")
]
PrecisionOption = Annotated[str | None, typer.Option(metavar="P", help="fp16 (the default), int8 or fp32.")]
CalibrationOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="For int8: a folder of images, or a TensorRT calibration cache.")
]
Fp16LayerOption = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="For int8: nodes that stay FP16. May be repeated.")
]
TaskOption = Annotated[
    str | None, typer.Option(help="detect, segment, pose, classify, features or raw, where the graph does not tell.")
]
OutputFormOption = Annotated[
    str | None,
    typer.Option("--output", metavar="FORM", help="How a detector's output is read, such as yolov8, yolox or darknet."),
]
PreprocessOption = Annotated[
    str | None,
    typer.Option(metavar="KEYS", help="As in the configuration, such as 'channels = \"bgr\", scale = 1'."),
]
LabelsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, if the model has none.")]
InputSizeOption = Annotated[str | None, typer.Option(metavar="HxW", help="For a dynamic export, such as 384x640.")]
AnchorsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="W,H,...", help="For an export that ends at its head: once a level, finest first."),
]
UnsupportedOnOption = Annotated[
    str | None,
    typer.Option(metavar="D", help="Where heavy layers go that the DLA cannot run: cpu (the default) or gpu."),
]
MaxDlaSegmentsOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="The most pieces that the DLA's part is cut into. Default: 4.")
]


def model_settings(
    model: Path,
    config: Path | None,
    *,
    input_size: str | None,
    anchors: list[str] | None,
    preprocess: str | None = None,
    **options: object,
) -> "ModelConfig":
    """Options that were given replace the configuration's values."""
    from pydantic import ValidationError

    from engines.core.plan import Preprocess
    from engines.graph.files import source_files
    from service.config.schema import Config, ModelConfig
    from service.config.toml_files import read_toml
    from service.config.validation import describe_validation_error

    source_files(model)  # says what is wrong with the file before anything else is said
    table: dict[str, object] = {}
    if config is not None:
        entries = [entry for entry in read_toml(config, Config).models.values() if entry.path.samefile(model)]
        if not entries:
            raise AbreastError(f"No model in {config} has the path {model}. Add it there, or leave --config out.")
        table = {key: value for key, value in entries[0] if key in entries[0].model_fields_set}
    if input_size is not None:
        sides = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*", input_size.strip().lower())
        options["input_size"] = sides * 2 if len(sides) == 1 else sides
    if anchors:
        options["anchors"] = [re.findall(r"[^\s,\[\]]+", level) for level in anchors]
    if preprocess:
        given = table.get("preprocess")
        kept = given.model_dump(exclude_none=True) if isinstance(given, Preprocess) else {}
        options["preprocess"] = kept | _keys_and_values(preprocess)
    try:
        settings = ModelConfig.model_validate(table | {k: v for k, v in options.items() if v} | {"path": model})
    except ValidationError as error:
        raise AbreastError(f"An option is wrong: {describe_validation_error(error, ModelConfig)}") from error
    if settings.precision != "int8" and (options.get("calibration") or options.get("fp16_layers")):
        raise AbreastError("--calibration and --fp16-layer apply only to INT8. Add --precision int8.")
    return settings


def _keys_and_values(text: str) -> dict[str, object]:
    """An inline table of TOML, with or without the braces and quotes that a shell tends to eat."""
    pair = r"""\s*(\w+)\s*=\s*(\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s,\[]+)\s*,?"""
    inside = re.sub(r"^\s*preprocess\s*=", "", text).strip().removeprefix("{").removesuffix("}")
    if re.sub(pair, "", inside).strip():
        raise AbreastError(f"--preprocess is {text!r}. Give keys and values, such as channels=bgr,mean=[0.5,0.5,0.5].")
    return {
        key: re.findall(r"[^\s,\[\]]+", value) if value.startswith("[") else value.strip("\"'")
        for key, value in re.findall(pair, inside)
    }
