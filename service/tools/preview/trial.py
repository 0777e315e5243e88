"""A model on the CPU with some pictures, under its own settings and under others."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from engines.builds.planner import make_plan
from engines.core.errors import AbreastError, InputError, ModelError
from engines.core.payloads import ImageResult, Options, RawFrame
from engines.core.plan import Artifact, BuildConfig, ImageInput, OutputForm, Plan, Preprocess
from engines.core.progress import Progress
from engines.core.tensors import Array
from engines.cpu.engine import CpuEngine
from engines.graph.calibration import THREADS, spread_over
from engines.images.decoding import decode_image
from engines.images.fitting import fit_payload
from engines.images.folders import image_files
from engines.tasks.classify import IMAGENET_MEAN, IMAGENET_STD
from engines.tasks.processor import Processor
from service.tools.preview.drawing import draw, summary
from service.tools.preview.steadiness import second_view, steadiness

MOST_PICTURES = 16
FEWEST_TO_JUDGE = 3
_CLEARLY_BETTER = 1.1  # times the steadiness
_LEAST_GAIN = 0.05  # a picture
_STANDARD_ERRORS = 2.5  # of that gain over the pictures
_LONGEST_SIDE = 1280
_PLAIN = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
_VALUES: tuple[dict[str, Any], ...] = (
    {"scale": 1 / 255, **_PLAIN},
    {"scale": 1.0, **_PLAIN},
    {"scale": 1 / 255, "mean": IMAGENET_MEAN, "std": IMAGENET_STD},
    {"scale": 1 / 255, "mean": (0.5,) * 3, "std": (0.5,) * 3},
    {"scale": 1.0, "mean": (103.94, 116.78, 123.68), "std": (1.0,) * 3, "bgr": True},  # Caffe's
)


@dataclass(frozen=True)
class _Candidate:
    artifact: Artifact
    engine: CpuEngine
    output: OutputForm | None
    given: Preprocess

    @property
    def image(self) -> ImageInput:
        assert self.artifact.plan.image is not None
        return self.artifact.plan.image

    def with_image(self, **changes: Any) -> "_Candidate":
        plan = self.artifact.plan.model_copy(update={"image": self.image.model_copy(update=changes)})
        return replace(self, artifact=Artifact(plan=plan, folder=self.artifact.folder))

    def runner(self) -> Callable[[Array], ImageResult]:
        processor = Processor(self.artifact)

        def run(rgb: Array) -> ImageResult:
            result = processor.run(self.engine, RawFrame(rgb.tobytes(), rgb.shape[1], rgb.shape[0], "rgb"), Options())
            assert isinstance(result, ImageResult)
            return result

        return run


def try_on_pictures(
    settings: BuildConfig, folder: Path, out: Path, labels_of: Callable[[Plan], Sequence[str]], progress: Progress
) -> dict[str, Any]:
    """Draws into `out`. Where a question is open, it is the best answer's results that are drawn."""
    files = [file for file in image_files(folder) if out.resolve() not in file.resolve().parents]
    pictures = _read(spread_over(files, MOST_PICTURES), progress)
    if not pictures:
        raise AbreastError(f"{folder} holds no image that can be read outside {out}. Give other folders.")
    views = [(rgb, second_view(rgb)) for rgb in pictures.values()]
    with tempfile.TemporaryDirectory() as scratch:
        own, readings = _readings(settings, Path(scratch), progress)
        shown, tried, better = own or readings[0], list[dict[str, Any]](), None
        if shown.artifact.plan.task != "features" and (len(views) >= FEWEST_TO_JUDGE or not own):
            progress(f"Trying several settings on {len(views)} pictures")
            best, is_clear, tried = _search(own, readings, views)
            shown, better = own or best, _lines(best, own) if is_clear else None
        run, labels, drawn = shown.runner(), labels_of(shown.artifact.plan), []
        for file, rgb in pictures.items():
            result, target = run(rgb), out / f"{file.relative_to(folder)}.jpg"
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                draw(rgb, result, labels).save(target, quality=90)
            except OSError as error:
                raise AbreastError(
                    f"Cannot write {target}: {error.strerror}. Give another folder with --out."
                ) from error
            drawn.append({"file": str(file), "drawing": str(target), "found": summary(result, labels)})
    return {"pictures": drawn, "tried": tried, "better": better}


def _read(files: Sequence[Path], progress: Progress) -> dict[Path, Array]:
    pictures = {}
    for file in files:
        try:
            picture = decode_image(file.read_bytes(), None)
        except (InputError, OSError) as error:
            progress(f"{file} is left out. {error}")
            continue
        frame = RawFrame(picture.pixels.tobytes(), picture.width, picture.height, "bgr" if picture.bgr else "rgb")
        side = min(_LONGEST_SIDE, max(picture.width, picture.height))
        fitted = fit_payload(frame, ImageInput(height=side, width=side, fit="letterbox"))
        pictures[file] = np.ascontiguousarray(fitted.pixels[..., ::-1] if fitted.bgr else fitted.pixels)
    return pictures


def _readings(settings: BuildConfig, scratch: Path, progress: Progress) -> tuple[_Candidate | None, list[_Candidate]]:
    """The model as the settings have it, unless they leave a question open, and the other ways to read its output."""

    def planned(output: OutputForm | None, name: str) -> _Candidate:
        plan = make_plan(settings.model_copy(update={"output": output}), "cpu", scratch / name)
        if plan.image is None:
            raise ModelError(plan.question or f"{settings.path} takes tensors, not images. Leave --images out.")
        artifact = Artifact(plan=plan, folder=scratch / name)
        return _Candidate(artifact, CpuEngine(artifact, threads=THREADS), output, settings.preprocess or Preprocess())

    def reading(candidate: _Candidate) -> object:
        return candidate.artifact.plan.model_dump(include={"head", "grid", "table", "class_count"})

    own, question, others = None, None, list[_Candidate]()
    try:
        own = planned(settings.output, "own")
    except ModelError as error:
        question = error
    doubt = str(question or "") + " ".join(own.artifact.plan.assumed if own else ())
    if settings.output or settings.anchors or "output" in doubt:
        progress("Trying each value of output")
        for output in get_args(OutputForm):
            with suppress(ModelError):  # the graph rules that one out
                candidate = planned(output, output)
                if reading(candidate) not in map(reading, filter(None, (own, *others))):
                    others.append(candidate)
    if question and not others:
        raise question
    return own, others


def _search(
    own: _Candidate | None, readings: list[_Candidate], views: list[tuple[Array, Array]]
) -> tuple[_Candidate, bool, list[dict[str, Any]]]:
    """One setting after another, each from the best so far. A change is kept only if it does clearly better."""
    best = own or readings[0]
    figures, tried = {}, []

    def measure(candidate: _Candidate) -> Array:
        key = candidate.artifact.folder, candidate.image
        if key not in figures:
            lines = "; ".join(_lines(candidate, own)) or "as it is"
            figures[key] = steadiness(candidate.runner(), views)
            tried.append({"settings": lines, "steadiness": float(figures[key].mean())})
        return figures[key]

    for alternatives in (lambda _: readings, _other_values, _other_channels, _other_fits):
        so_far = measure(best)
        rival = max(alternatives(best), key=lambda candidate: measure(candidate).sum(), default=best)
        if _is_clearly_better(measure(rival), so_far):
            best = rival
    rivals = [measure(each) for each in readings if each.artifact.folder != best.artifact.folder]
    is_clear = (
        best is not own if own else all(_is_clearly_better(measure(best), each) for each in [*rivals, 0 * so_far])
    )
    return best, is_clear, tried


def _is_clearly_better(figures: Array, others: Array) -> bool:
    gains = figures - others
    by_much = figures.sum() > _CLEARLY_BETTER * others.sum() and gains.mean() > _LEAST_GAIN
    return bool(by_much and gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1)))


def _other_values(best: _Candidate) -> Iterator[_Candidate]:
    if best.artifact.plan.model_inputs[0].dtype != "uint8":
        count = best.image.channels
        for values in _VALUES if count == 3 else _VALUES[:-1]:
            yield best.with_image(**values | {key: values[key][:count] for key in _PLAIN})


def _other_channels(best: _Candidate) -> Iterator[_Candidate]:
    if best.image.channels == 3:
        yield best.with_image(bgr=not best.image.bgr, mean=best.image.mean[::-1], std=best.image.std[::-1])


def _other_fits(best: _Candidate) -> Iterator[_Candidate]:
    for fit in ("stretch",) if best.artifact.plan.task == "classify" else ("letterbox", "top_left", "stretch"):
        yield best.with_image(fit=fit, resize=None, antialias=best.artifact.plan.task == "classify")


def _lines(candidate: _Candidate, own: _Candidate | None) -> list[str]:
    """The lines of a model's table that give this candidate."""
    lines = [f'output = "{candidate.output}"'] if own is None or candidate.output != own.output else []
    start = Plan.load(candidate.artifact.folder).image
    assert start is not None
    before, after = (image.as_setting().model_dump(exclude_none=True) for image in (start, candidate.image))
    changed = {key for key in after if after[key] != before.get(key)}
    if changed:
        changed |= {"scale", *_PLAIN} if changed & {"scale", *_PLAIN} else set()
        kept = candidate.given.model_dump(exclude_none=True, exclude={"resize", "crop"} if "fit" in changed else None)
        keys = kept | {key: value for key, value in after.items() if key in changed}
        texts = {key: '"1/255"' if value == 1 / 255 else json.dumps(value) for key, value in keys.items()}
        lines.append(f"preprocess = {{ {', '.join(f'{key} = {text}' for key, text in texts.items())} }}")
    return lines
