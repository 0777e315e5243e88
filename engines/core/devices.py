"""Names of devices."""

import re
from dataclasses import dataclass
from typing import Literal, cast

DeviceKind = Literal["dla", "gpu", "cpu"]


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Device":
        match = re.fullmatch(r"(dla|cpu)(?:\s*:\s*([0-9]{1,3}))?|gpu(?:\s*:\s*0)?", text.strip().lower())
        if match is None:
            raise ValueError(f'{text!r} is not a device. Use "dla", "dla:0", "dla:1", "gpu", "cpu" or "cpu:N"')
        return cls(cast(DeviceKind, match[1] or "gpu"), None if match[2] is None else int(match[2]))

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"
