"""Reads TensorRT's calibration cache."""

import math
import re
import struct
from pathlib import Path

from engines.core.errors import AbreastError, ModelError
from engines.core.textfiles import read_text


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
