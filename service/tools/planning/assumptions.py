"""What a configuration cannot tell: the user's figures, the defaults, and a record of which were used."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from engines.core.errors import AbreastError
from service.config.validation import suggest
from service.models.profiles import Part

Value = TypeVar("Value")
Size = tuple[int, int]
CropSpread = Literal["fixed", "poisson", "crowds"]

SOURCE_FPS = 30.0
SIZE = (1920, 1080)
CROPS = 8.0
CROP_SPREADS: dict[CropSpread, str] = {
    "fixed": "is the same in every frame",
    "poisson": "varies at random from frame to frame",
    "crowds": "is often none, and now and then a crowd",
}
CORES = 8
FRONT_MS = 1.0
SOFTWARE_MS_PER_MEGAPIXEL = 4.0
HARDWARE_MS_PER_MEGAPIXEL = 1.0  # the CPU still reads the stream, and copies the frame
CALLS_PER_S = 1.0
CALLED_SHARE = 0.05  # of its device's time, at most


class Assumption(Part):
    text: str
    names: tuple[str, ...]  # that it holds for; none where it holds for the whole
    flag: str | None  # that sets it
    given: bool  # by that flag


@dataclass(frozen=True)
class ByName(Generic[Value]):
    """The values of a flag that is written as VALUE or NAME=VALUE."""

    flag: str
    values: Mapping[str | None, Value] = field(default_factory=dict)

    def of(self, *names: str) -> Value | None:
        return next((self.values[name] for name in (*names, None) if name in self.values), None)

    def check_names(self, known: Collection[str], noun: str) -> None:
        for name in self.values:
            if name is not None and name not in known:
                remedy = suggest(name, known) if known else "Leave the name out"
                raise AbreastError(f"{self.flag}: no {noun} is named {name!r}. {remedy}.")


@dataclass(frozen=True)
class GivenFigures:
    source_fps: ByName[float] = ByName("--source-fps")
    size: ByName[Size] = ByName("--size")
    decode_ms: ByName[float] = ByName("--decode-ms")
    crops: ByName[float] = ByName("--crops")
    rate: ByName[float] = ByName("--rate")
    crop_spread: CropSpread | None = None
    front_ms: float | None = None
    cores: int | None = None
    like: str | None = None


class AssumptionLog:
    """What holds for several cameras is said once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str | None, bool], list[str]] = {}

    def note(self, text: str, name: str | None = None, flag: str | None = None, *, given: bool = False) -> None:
        names = self._names.setdefault((text, flag, given), [])
        if name is not None and name not in names:
            names.append(name)

    def entries(self) -> tuple[Assumption, ...]:
        return tuple(
            Assumption(text=text, names=tuple(names), flag=flag, given=given)
            for (text, flag, given), names in self._names.items()
        )


def numbers(flag: str, texts: Sequence[str] | None, least: float, most: float) -> ByName[float]:
    def parse(text: str) -> float | None:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        return value if least <= value <= most else None

    return _by_name(flag, texts, parse, f"a number from {least:g} to {most:g}")


def crop_spread(flag: str, text: str | None) -> CropSpread | None:
    found = next((each for each in CROP_SPREADS if each == text), None)
    if text is not None and found is None:
        raise AbreastError(f"{flag} {text!r} cannot be used. {suggest(text, CROP_SPREADS)}.")
    return found


def sizes(flag: str, texts: Sequence[str] | None) -> ByName[Size]:
    def parse(text: str) -> Size | None:
        sides = re.fullmatch(r"([1-9][0-9]{0,4})[xX]([1-9][0-9]{0,4})", text.strip())
        return (int(sides[1]), int(sides[2])) if sides else None

    return _by_name(flag, texts, parse, "a size such as 1280x720")


def _by_name(flag: str, texts: Sequence[str] | None, parse: Callable[[str], Value | None], form: str) -> ByName[Value]:
    values: dict[str | None, Value] = {}
    for text in texts or ():
        name, _, written = text.rpartition("=")
        if (value := parse(written)) is None:
            raise AbreastError(f"{flag} {text!r} cannot be used. Give {form}, alone or after NAME=.")
        values[name or None] = value
    return ByName(flag, values)
