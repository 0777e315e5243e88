"""Temperatures, throttling and power, from the kernel's thermal and hwmon classes. What cannot be read is left out."""

import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from service.telemetry.sysfs import find, read_number, read_value

_COLDEST_C, _HOTTEST_C = -60, 200  # a zone that is powered off reads -256 on some releases, and fails on others
# Cooling devices that lower a clock, or report that it is lowered. The fan and the hot-surface alert do neither.
_THROTTLES = re.compile(r"(?:thermal-)?(cpu)freq-.*|devfreq-.*(gpu|ga10b|gv11b).*|([a-z]+)[0-9]*-throttle-alert")
_PART_NAMES = {"ga10b": "gpu", "gv11b": "gpu", "cv": "dla"}  # the DLA is in the computer-vision cluster
# The rails that make up a module's power with none counted twice: on an NX or a Nano, and on an AGX Orin.
_WHOLE_MODULE = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))


class Heat(BaseModel):
    """Empty or null is unknown."""

    model_config = ConfigDict(frozen=True)

    temperatures_c: dict[str, FiniteFloat] = Field(default_factory=dict, description="By thermal zone.")
    throttled: dict[str, bool] = Field(default_factory=dict, description="By part: whether heat lowers its clock.")
    overcurrent_events: int | None = Field(None, ge=0, description="Since boot. Each slows the clocks briefly.")
    rails_w: dict[str, FiniteFloat] = Field(default_factory=dict, description="Some rails include others.")
    module_w: FiniteFloat | None = Field(None, description="The whole module, without the carrier board.")

    def throttled_since(self, before: "Heat") -> bool | None:
        """Whether heat or current lowered a clock, at either reading or between them."""
        signs = [*before.throttled.values(), *self.throttled.values()]
        if before.overcurrent_events is not None and self.overcurrent_events is not None:
            signs.append(self.overcurrent_events > before.overcurrent_events)
        return any(signs) if signs else None

    def filled_from(self, other: "Heat") -> "Heat":
        return self.model_copy(update={key: value for key, value in other if getattr(self, key) in (None, {})})


def read_sensors(root: Path = Path("/")) -> Heat:
    """Takes milliseconds, since the rails are read over I2C and the temperatures from the firmware."""
    rails = _rails(root)
    whole = next((names for names in _WHOLE_MODULE if rails.keys() >= set(names)), None)
    events = [read_number(path.parent, path.name) for path in find(root, "sys/class/hwmon/hwmon*/oc*_event_cnt")]
    return Heat(
        temperatures_c=_temperatures(root),
        throttled=_throttled(root),
        overcurrent_events=sum(filter(None, events)) if events and None not in events else None,
        rails_w=rails,
        module_w=round(sum(rails[name] for name in whole), 3) if whole else None,
    )


def _temperatures(root: Path) -> dict[str, float]:
    found: dict[str, float] = {}
    for zone in find(root, "sys/class/thermal/thermal_zone*"):
        name, millidegrees = read_value(zone, "type"), read_number(zone, "temp", signed=True)
        if name and millidegrees is not None and _COLDEST_C < (degrees := millidegrees / 1000) < _HOTTEST_C:
            name = re.sub(r"[-_]therm(al)?$", "", name).lower()  # JetPack 5 has CPU-therm, and 6 cpu-thermal
            found[name] = max(degrees, found.get(name, degrees))
    return found


def _throttled(root: Path) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for device in find(root, "sys/class/thermal/cooling_device*"):
        kind = _THROTTLES.fullmatch(read_value(device, "type") or "")
        if kind and (state := read_number(device, "cur_state")) is not None:
            name = next(filter(None, kind.groups()))
            part = _PART_NAMES.get(name, name)
            found[part] = found.get(part, False) or state > 0
    return found


def _rails(root: Path) -> dict[str, float]:
    """An INA3221 has three channels, each with a voltage in mV and a current in mA."""
    found = {}
    for chip in find(root, "sys/class/hwmon/hwmon*"):
        for channel in (1, 2, 3) if read_value(chip, "name") == "ina3221" else ():
            name = read_value(chip, f"in{channel}_label")
            millivolts, milliamps = (read_number(chip, f"{kind}{channel}_input") for kind in ("in", "curr"))
            if name and name != "NC" and millivolts and milliamps is not None:
                found[name] = round(millivolts * milliamps / 1e6, 3)
    return found
