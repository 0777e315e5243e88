"""What machine this is."""

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from service.telemetry.clocks import Clock, read_dla_clock, read_emc_clock, read_gpu_clock, read_power_mode
from service.telemetry.counters_file import Counters, NoReading, counters_path, read_counters
from service.telemetry.heat import Heat, read_sensors
from service.telemetry.sysfs import read_number, read_value

# Assumptions for a start with no profile. NVIDIA publishes no sustainable share of the peak.
SUSTAINABLE_SHARE = 0.7
UNKNOWN_JETSON_PEAK_GBPS = 59.7  # that of the slowest module with a DLA
OTHER_MACHINE_GBPS = 20.0

BYTES_PER_CHANNEL_CLOCK = 4


class Module(NamedTuple):
    name: str
    dla_cores: int
    bytes_per_emc_clock: int
    peak_gbps: float


MODULES = {
    "p3701": Module("AGX Orin", 2, 64, 204.8),
    "p3767-0000": Module("Orin NX 16GB", 2, 32, 102.4),
    "p3767-0001": Module("Orin NX 8GB", 1, 32, 102.4),
    "p3767-0003": Module("Orin Nano 8GB", 0, 32, 68.3),
    "p3767-0004": Module("Orin Nano 4GB", 0, 16, 34.1),
    "p3767-0005": Module("Orin Nano 8GB", 0, 32, 68.3),
    "p2888": Module("AGX Xavier", 2, 64, 136.5),
    "p2972": Module("AGX Xavier", 2, 64, 136.5),  # the developer kit's number
    "p3668": Module("Xavier NX", 2, 32, 59.7),
}
# The names that tell the module. "Orin Nano Developer Kit" does not: its carrier also takes an Orin NX.
PARTS_BY_NAME = {"agx orin": "p3701", "xavier nx": "p3668", "agx xavier": "p2888", "jetson-agx": "p2888"}
SOCS_BY_CHIP_ID = {0x19: "tegra194", 0x23: "tegra234", 0x26: "tegra264"}
SOCS_WITHOUT_DLA = ("tegra186", "tegra210", "tegra264")
JETPACKS = {  # by L4T release; the longest prefix counts
    "32": "4",
    "35": "5",
    "35.3.1": "5.1.1",
    "35.4.1": "5.1.2",
    "35.5.0": "5.1.3",
    "36": "6",
    "36.3": "6.0",
    "36.4.0": "6.1",
    "36.4.3": "6.2",
    "36.4.4": "6.2.1",
    "36.4.7": "6.2.1",
    "36.5.0": "6.2.2",
    "38": "7",
    "38.2": "7.0",
    "38.4": "7.1",
    "39": "7",
    "39.2.0": "7.2",
}


class Board(BaseModel):
    """None stands for what is unknown. On a machine that is no Jetson, `name` is the CPU's."""

    model_config = ConfigDict(frozen=True)

    name: str
    is_jetson: bool = False
    module: str | None = None
    soc: str | None = None  # "tegra234" is Orin, "tegra194" Xavier
    l4t: str | None = None
    jetpack: str | None = None
    dla_cores: int | None = None  # that the module should have
    power_mode: str | None = None
    emc: Clock = Clock()
    gpu: Clock = Clock()
    dla: Clock = Clock()
    bytes_per_emc_clock: int | None = None
    peak_gbps: float | None = None  # theoretical, at the highest memory clock that the settings allow

    def build_identity(self) -> dict[str, str]:
        """What a loadable or an engine is tied to, beside the versions of its libraries."""
        known = {"soc": self.soc, "l4t": self.l4t}
        return {key: value for key, value in known.items() if value}

    def settings(self) -> dict[str, str]:
        """What timings are tied to, as far as this user can read it."""
        known = {
            "board": self.name,
            "module": self.module,
            "L4T release": self.l4t,
            "power mode": self.power_mode,
            "memory clock": self.emc.setting,
            "GPU clock": self.gpu.setting,
            "DLA clock": self.dla.setting,
        }
        return {key: value for key, value in known.items() if value}

    def changes_since(self, then: "Board") -> list[str]:
        """A setting that one side could not read is no change: the profiler may have been root and the server not."""
        old, new = then.settings(), self.settings()
        return [f"the {key} was {old[key]} and is {new[key]}" for key in old if new.get(key, old[key]) != old[key]]

    def filled_from(self, earlier: "Board") -> "Board":
        """Keeps what only the counters can tell, so that a pause of `abreast counters` is no change of the board."""
        kept: dict[str, object] = {
            "power_mode": self.power_mode or earlier.power_mode,
            "gpu": _better(self.gpu, earlier.gpu),
            "dla": _better(self.dla, earlier.dla),
        }
        if not (self.emc.ceiling_mhz and self.bytes_per_emc_clock) and earlier.emc.ceiling_mhz:
            kept |= {
                "emc": self.emc if self.emc.ceiling_mhz else earlier.emc,
                "bytes_per_emc_clock": earlier.bytes_per_emc_clock,
                "peak_gbps": earlier.peak_gbps,
            }
        return self.model_copy(update={"peak_gbps": self.peak_gbps or earlier.peak_gbps, **kept})

    def assumed_peak_gbps(self) -> float:
        """The sustainable bandwidth to go by until it is measured."""
        if not self.is_jetson:
            return OTHER_MACHINE_GBPS
        return SUSTAINABLE_SHARE * (self.peak_gbps or UNKNOWN_JETSON_PEAK_GBPS)


def read_board(root: Path = Path("/")) -> Board:
    """Reads the files below `root`. What only root may read comes from `abreast counters`, where that runs."""
    soc = _read_soc(root)
    if soc is None:
        return Board(name=_read_cpu_name(root))
    name = read_value(root, "proc/device-tree/model", "sys/devices/soc0/machine") or f"NVIDIA Jetson ({soc})"
    module = _read_module(root, name)
    l4t = _read_l4t(root)
    shared = _shared_counters()
    emc = _better(read_emc_clock(root), shared.emc)
    channels = read_number(root, "sys/kernel/debug/tegra_mc_utils/num_channel") or 0
    width = channels * BYTES_PER_CHANNEL_CLOCK or (module.bytes_per_emc_clock if module else shared.bytes_per_emc_clock)
    published_peak = module.peak_gbps if module else None
    return Board(
        name=name,
        is_jetson=True,
        module=module.name if module else None,
        soc=soc,
        l4t=l4t,
        jetpack=_jetpack(l4t) if l4t else None,
        dla_cores=module.dla_cores if module else 0 if soc in SOCS_WITHOUT_DLA else None,
        power_mode=read_power_mode(root) or shared.power_mode,
        emc=emc,
        gpu=_better(read_gpu_clock(root), shared.gpu),
        dla=_better(read_dla_clock(root), shared.dla),
        bytes_per_emc_clock=width,
        peak_gbps=round(emc.ceiling_mhz * width / 1000, 1) if emc.ceiling_mhz and width else published_peak,
    )


def read_heat(root: Path = Path("/")) -> Heat:
    """What this user cannot read comes from `abreast counters`, where that runs."""
    return read_sensors(root).filled_from(_shared_counters().heat)


def _read_soc(root: Path) -> str | None:
    compatible = re.search(r"nvidia,(tegra[0-9]{3})", read_value(root, "proc/device-tree/compatible") or "")
    if compatible:
        return compatible[1]
    # Docker hides the device tree, but not the SoC bus.
    if read_value(root, "sys/devices/soc0/family") == "Tegra":
        return SOCS_BY_CHIP_ID.get(read_number(root, "sys/devices/soc0/soc_id") or 0, "tegra")
    return None


def _read_module(root: Path, name: str) -> Module | None:
    compatible = read_value(root, "proc/device-tree/compatible") or ""
    parts = [part for part in MODULES if part in compatible]
    parts += [part for words, part in PARTS_BY_NAME.items() if words in name.lower()]
    return MODULES[parts[0]] if parts else None


def _read_l4t(root: Path) -> str | None:
    release = re.search(r"R([0-9]+) .*?REVISION: ([0-9.]+)", read_value(root, "etc/nv_tegra_release") or "")
    return f"{release[1]}.{release[2]}" if release else None


def _jetpack(l4t: str) -> str | None:
    releases = [release for release in JETPACKS if f"{l4t}.".startswith(f"{release}.")]
    return JETPACKS[max(releases, key=len)] if releases else None


def _read_cpu_name(root: Path) -> str:
    cpu = re.search(r"^model name\s*:\s*(.+)$", read_value(root, "proc/cpuinfo") or "", re.MULTILINE)
    return cpu[1].strip() if cpu else read_value(root, "proc/device-tree/model") or f"{platform.machine()} CPU"


def _shared_counters() -> Counters:
    if path := counters_path():
        with suppress(NoReading):
            return read_counters(path)
    return Counters(written_at=0)


def _better(own: Clock, shared: Clock) -> Clock:
    return shared if shared.setting and not own.setting else own
