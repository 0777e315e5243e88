"""Lets ONNX Runtime load on Arm while CPU cores are offline, as they are in an Orin's factory power mode.

Its cpuinfo library counts the cores that are online, but hands out the numbers of all that are present, the last
cluster first. ONNX Runtime indexes a table of that count by those numbers, and aborts while it is being loaded.

So this process loads a copy of the library from memory, in which the path of the list of present cores is changed to
that of a shorter list. That takes no privilege, compiler, writable folder or variable that other programs inherit.
"""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from engines.core.errors import DeviceUnavailable

EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
FIRST_FIXED_RELEASE = (1, 27)  # which needs Python 3.11; JetPack 6 has 3.10
ONLINE = Path("/sys/devices/system/cpu/online")
PRESENT = Path("/sys/devices/system/cpu/present")
ALL_CORES_ON = "Choose a power mode that keeps all cores on: `sudo nvpmodel -m 0`, and reboot if it asks."

_PRESENT_IN_LIBRARY = "/sys/devices/system/cpu/present"
_PROVIDER_BRIDGE = "libonnxruntime_providers_shared.so"
_MFD_CLOEXEC = 1


def guard_onnxruntime() -> None:
    """Call it before anything imports ONNX Runtime. It does no work until then, and none if all cores are online."""
    if platform.machine() == "aarch64":
        sys.meta_path.insert(0, _Finder())


def cores_shown() -> str | None:
    """The cores that the loaded ONNX Runtime was told of, or None if it reads the kernel's own list."""
    loader = getattr(sys.modules.get(EXTENSION), "__loader__", None)
    return loader.cores if isinstance(loader, _Loader) else None


def cores_to_show() -> str | None:
    """The online cores before the first gap, so that no number exceeds their count. None if that is every core."""
    try:
        online, present = ONLINE.read_text().strip(), PRESENT.read_text().strip()
    except OSError:  # then cpuinfo cannot read them either
        return None
    return None if online == present else online.partition(",")[0]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != EXTENSION or _is_fixed() or (cores := cores_to_show()) is None:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin, cores)
        return spec


class _Loader(ExtensionFileLoader):
    def __init__(self, name: str, path: str, cores: str) -> None:
        super().__init__(name, path)
        self.cores = cores

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            module = super().create_module(ModuleSpec(spec.name, self, origin=self._copy()))
        except (OSError, ImportError) as error:
            raise DeviceUnavailable(
                f"ONNX Runtime would abort because CPU cores are offline, and the way around that failed ({error}). "
                f"{ALL_CORES_ON} "
                "Or use the `onnxruntime` wheel from PyPI, and allow this process memfd_create and /proc."
            ) from error
        module.__file__ = self.path
        return module

    def _copy(self) -> str:
        if not self.cores.startswith("0"):
            raise ImportError("it needs core 0 online")
        library = Path(self.path).read_bytes()
        if _PRESENT_IN_LIBRARY.encode() not in library:
            raise ImportError("this build does not hold cpuinfo")
        library = _with_string(library, _PRESENT_IN_LIBRARY, _memory_file("cores", f"{self.cores}\n".encode()))
        # It warns unless it finds this file in its own folder, which for the copy is /proc/self/fd.
        if (bridge := Path(self.path).with_name(_PROVIDER_BRIDGE)).exists():
            library = _with_string(library, _PROVIDER_BRIDGE, str(os.open(bridge, os.O_RDONLY)))
        return _memory_file("onnxruntime", library)


def _is_fixed() -> bool:
    """The package sets its version before it loads the extension."""
    version = getattr(sys.modules.get("onnxruntime"), "__version__", "")
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= FIRST_FIXED_RELEASE


def _with_string(library: bytes, old: str, shorter: str) -> bytes:
    """The linker may keep another string, such as "present", in the end of the old one, so that end stays."""
    before, after = f"{old}\0".encode(), f"{shorter}\0".encode()
    return library.replace(before, after + before[len(after) :])


def _memory_file(name: str, content: bytes) -> str:
    """Returns its path. It stays open, since the dynamic loader would take a later file of that path for this one."""
    # Not os.memfd_create, which portable builds of Python lack.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
    except OSError:
        os.close(descriptor)
        raise
    return f"/proc/self/fd/{descriptor}"
