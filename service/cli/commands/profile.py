"""abreast profile"""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from engines.core.errors import AbreastError
from service.cli.options import ConfigArgument, JsonOption, ModelOption, notes, print_json, results
from service.common.writing import check_output, why_unwritable


def command(
    config: ConfigArgument = None,
    model: ModelOption = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="PROFILE.json", help="Also write it here.")] = None,
    seconds: Annotated[float, typer.Option(help="About how long to measure. More narrows the intervals.")] = 90,
    repeats: Annotated[int, typer.Option(min=2, max=100, help="How often each trial is run in that time.")] = 6,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="A model's serving rate, in requests a second.  [default: 30]"),
    ] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="A typical frame, to time decoding on.")] = None,
    crops: Annotated[int, typer.Option(min=1, help="A frame's typical number of crops, for pipelines' times.")] = 8,
    as_json: JsonOption = False,
) -> None:
    """Measure each model alone, beside the others and beside memory load.

    `abreast serve` finds the result by itself, and `abreast report` draws it. Stop the server first, and leave the
    machine otherwise idle.

    Example: abreast profile abreast.toml -o profile.json
    """
    from service.cli.progress import progress_bar
    from service.config.home import abreast_home
    from service.config.loading import read_config
    from service.models.origin import origin_of
    from service.models.placement import place
    from service.models.profiles import PipelineProfile, profile_path
    from service.models.selection import with_models
    from service.tools.profiler.measurement import Method
    from service.tools.profiler.profile_run import profile_placements
    from service.tools.profiler.summary import print_summary

    if not 0 < seconds <= 86_400:
        raise AbreastError(f"--seconds is {seconds:g}. Give a time above 0 and up to 86400.")
    if out is not None:
        _check_output(out, config)
    frame = None if image is None else _read_image(image)
    written = read_config(config)
    settings = with_models(written, model)
    method = Method(seconds, repeats, rates=dict(_parse_rate(flag, settings.models) for flag in rate or ()))
    keep = _can_keep(abreast_home() / "profiles", has_copy=out is not None or as_json)
    placements = place(settings)
    with progress_bar() as progress:
        profile = profile_placements(placements, method, frame, settings.server.device_timeout_s, progress)
    pipelines = tuple(
        PipelineProfile(
            name=name,
            detector=pipeline.detector,
            crops={each.model: min(crops, each.max_count) for each in pipeline.crops},
            deadline_ms=pipeline.deadline_ms,
        )
        for name, pipeline in settings.pipelines.items()
    )
    origin = origin_of(config, model, written, settings)
    profile = profile.model_copy(update={"origin": origin, "pipelines": pipelines})

    if as_json:  # before saving, so that a full disk does not cost the measurement
        print_json(profile.model_dump(mode="json"))
    else:
        print_summary(profile, results)
    if out is not None:
        profile.save(out)
        notes.print(f"Wrote {out}.", soft_wrap=True)
    if keep:
        kept = profile_path(abreast_home(), profile)
        profile.save(kept)
        notes.print(f"Saved in {kept}, where `abreast serve` finds it.", soft_wrap=True)


def _check_output(out: Path, config: Path | None) -> None:
    if out.suffix.lower() == ".onnx" or (config is not None and out.resolve() == config.resolve()):
        raise AbreastError(f"-o would overwrite {out}. Give it a file of its own, such as profile.json.")
    check_output(out, "profile.json")


def _can_keep(folder: Path, *, has_copy: bool) -> bool:
    """A read-only home must show before the minutes of measuring, and stops them only if they would be lost."""
    reason = why_unwritable(folder)
    if reason is None:
        return True
    fault = f"Cannot write to {folder}: {reason}."
    if not has_copy:
        raise AbreastError(f"{fault} Grant access there, set ABREAST_HOME to a writable folder, or give -o a file.")
    notes.print(f"{fault} `abreast serve` will find the profile only once you copy it there.", soft_wrap=True)
    return False


def _read_image(path: Path) -> bytes:
    from engines.core.errors import InputError
    from engines.images.header import read_header

    data = path.read_bytes()
    try:
        read_header(data)
    except InputError as error:
        raise AbreastError(f"--image {path}: {error}") from error
    return data


def _parse_rate(flag: str, models: Collection[str]) -> tuple[str, float]:
    from service.config.validation import suggest

    name, _, number = flag.rpartition("=")
    try:
        rate = float(number)
    except ValueError:
        rate = math.nan
    if not name or not 1 <= rate < math.inf:
        raise AbreastError(f"--rate {flag!r} is not NAME=N with N at least 1. Write it as --rate yolo=30.")
    if name not in models:
        raise AbreastError(f"--rate: no model is named {name!r}. {suggest(name, models)}.")
    return name, rate
