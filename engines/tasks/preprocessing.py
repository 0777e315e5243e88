"""How an image becomes a model's input: the user's word first, then the graph's, then the custom of its kind."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engines.core.errors import ModelError
from engines.core.plan import ImageInput, Preprocess
from engines.graph.image_input import largest_first_filter
from engines.tasks.task import Convention, Evidence, ModelFile

_CROP_SHARE = 224 / 256
_PLAIN: dict[str, Any] = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_VALUES = ("scale", "mean", "std")
_FITS = {
    "letterbox": "letterboxed to",
    "top_left": "padded at the right and bottom to",
    "stretch": "stretched to",
    "crop": "cropped at the centre to",
}
# With its normalisation folded in, a trained detector's first filters are as long as its pixels are small. The
# longest is 4 to 50 in nine detectors that take 0 to 1, 0.7 before training, and 0.26 in YOLOX, which takes 0 to 255.
_FILTER_FOR_BYTES = 0.4
_FILTER_FOR_SHARES = 3.0
_FEWEST_CONVOLUTIONS = 20  # a small network may have been trained without normalisation


@dataclass
class _Choices:
    values: dict[str, Any]
    settled: set[str] = field(default_factory=set)

    def settle(self, **values: Any) -> None:
        self.values |= values
        self.settled |= values.keys()


def image_input(model: ModelFile, convention: Convention, evidence: Evidence) -> ImageInput:
    given = model.settings.preprocess or Preprocess()
    usual = {"channels": "rgb", "scale": 1 / 255, "interpolation": "bilinear", **_PLAIN}
    choices = _Choices(usual | convention.preprocess.model_dump(exclude_none=True))
    if convention.stated:
        choices.settle(**choices.values)
    if given.mean or given.std:  # they are for values from 0 to 1, unless a scale comes with them
        choices.settle(scale=1 / 255, mean=choices.values["mean"], std=choices.values["std"])
    elif not given.scale:
        _read_values(model, convention, choices, evidence)
    if given.scale:
        is_usual = math.isclose(given.scale, 1 / 255, rel_tol=0.01)
        choices.settle(**({key: choices.values[key] for key in _PLAIN} if is_usual else _PLAIN))
    if (given.resize or given.crop) and not given.fit and convention.may_crop:
        choices.settle(fit="crop")
    choices.settle(**given.model_dump(exclude_none=True))

    image = _image(model, choices.values, convention)
    if model.own_input.dtype == "uint8" and (image.scale, any(image.mean), set(image.std)) != (1, False, {1}):
        raise ModelError(f"{model.settings.path} takes uint8 pixels. Remove scale, mean and std from preprocess.")
    if doubt := _doubt(model, image, given):
        evidence.warn(doubt)
    evidence.found(f"Images are {describe_input(image)}.")
    keys = ("fit", *(("channels",) if image.channels == 3 else ()), *_VALUES)
    if unknown := [key for key in keys if key not in choices.settled]:
        evidence.assume(
            f"The file does not tell the {_listed(unknown)} of preprocess, so {convention.name} custom is followed. "
            "Check it with `abreast inspect --images`."
        )
    return image


def _doubt(model: ModelFile, image: ImageInput, given: Preprocess) -> str | None:
    """For values that are allowed, and nearly always a slip."""
    span = 255 * image.scale / image.std[0]
    if span > 2 * 255:
        return f'preprocess gives values that span {span:g}. Pixels are multiplied by scale: did you mean "1/255"?'
    if max(image.mean) > 255 * image.scale:
        return "preprocess.mean is larger than any scaled pixel. If it is for pixels from 0 to 255, add scale = 1."
    if (given.scale or given.mean or given.std) and span * model.planes.gain < 0.1:
        return "The graph divides its input itself, and so does preprocess. Remove scale, mean and std."
    return None


def _read_values(model: ModelFile, convention: Convention, choices: _Choices, evidence: Evidence) -> None:
    gain, shift = model.planes.gain, model.planes.shift
    if model.own_input.dtype == "uint8":
        choices.settle(scale=1.0, **_PLAIN)
        evidence.found("The input is uint8, so it takes pixels as they are.")
    elif 1 / 300 < gain < 1 / 40 or shift < -30 * gain < 0:
        choices.settle(scale=1.0, **_PLAIN)
        evidence.found("The graph scales or centres its input as pixels from 0 to 255 need.")
    elif (gain > 1.5 and -0.7 < shift / gain < -0.3) or 200 < gain < 300:
        choices.settle(scale=1 / 255, **_PLAIN)
        evidence.found("The graph scales or centres its input as values from 0 to 1 need.")
    elif convention.folds_normalisation and (length := _first_filter(model)):
        if length < _FILTER_FOR_BYTES and choices.values["scale"] < 1:
            choices.values["scale"] = 1.0
            evidence.warn(
                "Its first layer's weights are as small as those for pixels from 0 to 255, so it is given such. "
                'Confirm that with preprocess = { scale = 1 }, or undo it with scale = "1/255".'
            )
        elif length > _FILTER_FOR_SHARES and choices.values["scale"] == 1:
            evidence.warn(
                "It is given pixels from 0 to 255, but its first layer's weights suit smaller values, as those of "
                "YOLOX before 0.1.1 do. Find its preprocess with `abreast inspect --images`."
            )


def has_weights_for_bytes(model: ModelFile) -> bool:
    return (_first_filter(model) or math.inf) < _FILTER_FOR_BYTES


def _first_filter(model: ModelFile) -> float | None:
    network = model.planes.network
    is_deep = sum(node.op == "Conv" for node in network.nodes) >= _FEWEST_CONVOLUTIONS
    return largest_first_filter(network) if is_deep else None


def _image(model: ModelFile, values: dict[str, Any], convention: Convention) -> ImageInput:
    network = model.planes.network
    _, channels, height, width = network.shapes[network.inputs[0]]
    resize, crop, side = values.get("resize"), values.get("crop"), max(height, width)
    if values["fit"] != "crop" and (resize or crop):
        raise ModelError(
            f'preprocess.{"resize" if resize else "crop"} is for fit = "crop", and this model\'s images are '
            f"{_FITS[values['fit']]} its size. Remove it, or set that fit."
        )
    if crop and (crop, crop) != (height, width):
        raise ModelError(f"preprocess.crop is {crop}, but the model takes {height}x{width}. Remove crop.")
    if resize and resize < side:
        raise ModelError(
            f"preprocess.resize is {resize}, less than the {height}x{width} that is then cut out. "
            f"Set it to {side} or more."
        )
    if values["fit"] == "crop":
        resize = resize or (round(side / _CROP_SHARE) if convention.crops_a_margin else side)
    mean, std = (values[key] if channels == 3 else (sum(values[key]) / 3,) for key in ("mean", "std"))
    return ImageInput(
        height=height,
        width=width,
        channels=3 if channels == 3 else 1,
        bgr=values["channels"] == "bgr" and channels == 3,
        fit=values["fit"],
        resize=resize,
        interpolation=values["interpolation"],
        antialias=values["fit"] == "stretch" and convention.antialiases,
        scale=1 / 255 if math.isclose(values["scale"], 1 / 255, rel_tol=1e-3) else values["scale"],
        mean=mean,
        std=std,
    )


def describe_input(image: ImageInput) -> str:
    scaled = f"scaled to a shorter side of {image.resize} and " if image.resize else ""
    colours = "grey" if image.channels == 1 else "BGR" if image.bgr else "RGB"
    text = f"{scaled}{_FITS[image.fit]} {image.height}x{image.width}, in {colours} from 0 to {255 * image.scale:.4g}"
    if any(image.mean) or set(image.std) != {1}:
        mean, std = (", ".join(f"{value:g}" for value in np.round(values, 4)) for values in (image.mean, image.std))
        text += f", less a mean of {mean} and over a deviation of {std}"
    return text


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
