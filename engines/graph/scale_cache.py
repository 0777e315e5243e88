"""Reads TensorRT's calibration cache."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from engines.core.errors import AbreastError, ModelError
from engines.core.textfiles import read_text
from engines.graph.files import graphs_in, read_model

# Of a cache's names, the shares that its model may lack: in all, since a head may have been cut off, and before that.
MOST_UNKNOWN = 1 / 3
MOST_UNKNOWN_INSIDE = 0.1
_TENSORRT_NAMES = re.compile(r"Unnamed Layer|ONNXTRT_|^tmp_weight|^Reformatted ")


def read_scale_cache(path: Path) -> dict[str, float]:
    """Scales by tensor name. TensorRT writes zero or infinity where it found none, and those are left out."""
    advice = "Give a folder of images, or the cache file as TensorRT wrote it."
    try:
        text = read_text(path)
    except AbreastError as error:
        raise ModelError(f"{path} is not a calibration cache. {advice} ({error})") from error
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not lines[0][1].upper().startswith("TRT-"):
        raise ModelError(f"{path} is not a calibration cache: it does not start with TRT-. {advice}")
    bits: dict[str, int] = {}
    for number, line in lines[1:]:
        if line == lines[0][1]:  # caches joined into one file
            continue
        match = re.fullmatch(r"(.*\S)\s*:\s*([0-9a-fA-F]{8}|0)", line)
        if match is None:
            raise ModelError(f"{path}, line {number}: expected a tensor's name, a colon and 8 hex digits. {advice}")
        if bits.setdefault(match[1], int(match[2], 16)) != int(match[2], 16):
            raise ModelError(f"{path}, line {number}: {match[1]} has two different scales. Remove one.")
    scales = {name: struct.unpack(">f", value.to_bytes(4, "big"))[0] for name, value in bits.items()}
    return {name: scale for name, scale in scales.items() if 0 < scale < math.inf}


def check_cache_fits(cache: Path, names: Sequence[str], model: Path) -> None:
    """Refuses the cache of another network, which shares some tensor names with this one by chance."""
    known: set[str] = set()
    for graph in graphs_in(read_model(model).graph):
        known.update(value.name for value in (*graph.input, *graph.initializer))
        known.update(name for node in graph.node for name in (node.name, *node.output))
    names = [name for name in names if not _TENSORRT_NAMES.search(name)]
    # TensorRT names what it makes of a constant or a node after it.
    found = [name in known or name.removesuffix("_output") in known for name in names]
    inside = found[: max((index for index, there in enumerate(found) if there), default=0)]
    if found.count(False) > MOST_UNKNOWN * len(names) or inside.count(False) > MOST_UNKNOWN_INSIDE * len(names):
        raise ModelError(
            f"The calibration cache {cache} is from another network or another export: {found.count(False)} of its "
            f"{len(names)} tensor names are not in {model}, such as {names[found.index(False)]!r}. "
            "Set calibration to a folder of typical images, or to a cache made from this very file."
        )
