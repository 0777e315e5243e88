"""What the findings are drawn from: the files below a root, and what the libraries answered."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from engines.core.devices import Device, DeviceKind
from service.telemetry.board import Board
from service.telemetry.hardware import Hardware, describe_hardware
from service.telemetry.sysfs import find, read_value
from service.tools.doctor.probes import Probes


@dataclass(frozen=True)
class Machine:
    root: Path
    board: Board
    probes: Probes

    def present(self, *patterns: str) -> list[Path]:
        # Path.exists raises where a folder is closed to this user.
        return [path for pattern in patterns for path in find(self.root, pattern) if os.access(path, os.F_OK)]

    def shown(self, path: Path) -> str:
        return f"/{path.relative_to(self.root)}"

    def hardware(self, kind: DeviceKind, index: int | None = None) -> Hardware:
        return describe_hardware(Device(kind, index), self.board, self.probes.gpu.facts.get("name"), self.root)

    @cached_property
    def in_container(self) -> bool:
        return bool(
            self.present(".dockerenv", "run/.containerenv")
            or re.search("kubepods|docker", read_value(self.root, "proc/1/cgroup") or "")
            or "KUBERNETES_SERVICE_HOST" in os.environ
        )

    @cached_property
    def has_dla(self) -> bool:
        """Whether the hardware is there, usable or not."""
        if self.dla_cores or self.probes.dla_builder.works:  # cuDLA or TensorRT has counted a core
            return True
        if self.board.dla_cores is not None:
            return self.board.dla_cores > 0
        # A container may hide which module this is.
        return self.board.is_jetson and bool(self.present("sys/bus/platform/devices/*nvdla*", "dev/nvhost-ctrl-nvdla*"))

    @property
    def dla_cores(self) -> int:
        """That cuDLA can open."""
        return int(self.probes.cudla.facts.get("cores", 0))

    @property
    def dla_works(self) -> bool:
        return self.probes.cudla.works and self.probes.dla_builder.works

    @property
    def accelerators_work(self) -> bool:
        return self.probes.gpu.works and (self.dla_works or not self.has_dla)

    @property
    def offline_cores(self) -> str | None:
        return read_value(self.root, "sys/devices/system/cpu/offline")

    @property
    def l4t_major(self) -> int | None:
        return int(self.board.l4t.partition(".")[0]) if self.board.l4t else None
