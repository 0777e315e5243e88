"""What `abreast bench` sends, and when."""

import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from engines.core.errors import AbreastError, InputError
from engines.core.plan import Record
from engines.images.folders import image_files
from engines.images.header import read_header
from service.config.fields import DeadlineMs, Priority
from service.config.schema import AnyCase
from service.config.validation import describe_validation_error

MOST_REQUESTS = 1_000_000
MOST_IMAGE_BYTES = 256 << 20  # held in memory, so that the disk takes no part


class Load(Record):
    """One stream of requests to one model."""

    model: str
    rate: Annotated[float, Field(gt=0, le=100_000, allow_inf_nan=False)] = 10.0  # requests a second, on average
    arrivals: Annotated[Literal["periodic", "poisson", "bursts"], AnyCase] = "periodic"
    burst: Annotated[int, Field(ge=1, le=10_000)] = 8  # requests that arrive at once, under "bursts"
    deadline_ms: DeadlineMs | None = None  # None leaves these two to the server
    priority: Priority | None = None


def parse_load(flag: str, defaults: Mapping[str, object]) -> Load:
    """NAME[,KEY=VALUE...]. The name itself may hold commas."""
    name, own = flag, dict[str, object]()
    while setting := re.fullmatch(r"(.*),\s*([\w-]+)\s*=([^,]*)", name):
        name = setting[1]
        own.setdefault(setting[2].lower().replace("-", "_"), setting[3].strip())
    return checked_load({**defaults, **own, "model": name.strip()}, f"--model {flag}: ")


def checked_load(fields: Mapping[str, object], where: str = "") -> Load:
    try:
        return Load.model_validate(fields)
    except ValidationError as error:
        raise AbreastError(f"{where}{describe_validation_error(error, Load)}") from error


def schedule(loads: Sequence[Load], seconds: float, seed: int) -> list[tuple[float, int]]:
    """Each request's time from the start and its load's index, in order."""
    if not 0 < seconds <= 86_400:
        raise AbreastError(f"--seconds is {seconds:g}. Give a time above 0 and up to 86400.")
    count = sum(load.rate * seconds + (load.burst if load.arrivals == "bursts" else 0) for load in loads)
    if count > MOST_REQUESTS:
        raise AbreastError(f"That is {count:,.0f} requests; the limit is {MOST_REQUESTS:,}. Lower the rate or time.")
    return sorted(
        (at, index)
        for index, load in enumerate(loads)
        for at in _arrivals(load, seconds, index / len(loads), random.Random(f"{seed} {index}"))
    )


def _arrivals(load: Load, seconds: float, phase: float, chance: random.Random) -> Iterator[float]:
    """`phase` staggers regular streams, which would otherwise all begin with a burst."""
    if load.arrivals == "poisson":
        at = 0.0
        while (at := at + chance.expovariate(load.rate)) < seconds:
            yield at
        return
    size = load.burst if load.arrivals == "bursts" else 1
    period = size / load.rate
    for number in range(math.ceil(seconds / period - 1e-9)):
        start = number * period
        yield from [start + phase * min(period, seconds - start)] * size


def read_images(source: Path) -> list[bytes]:
    """A file, or a folder's images in the order of their names, as many as fit the limit."""
    if not source.exists():
        raise AbreastError(f"{source} does not exist. Give --images a folder of images, or one image.")
    images: list[bytes] = []
    held = 0
    for path in image_files(source) if source.is_dir() else [source]:
        images.append(path.read_bytes())
        try:
            read_header(images[-1])
        except InputError as error:
            raise AbreastError(f"{path} cannot be sent; replace or remove it. {error}") from error
        if (held := held + len(images[-1])) > MOST_IMAGE_BYTES:
            break
    return images
