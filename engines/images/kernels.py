"""The library that installation compiles from kernel_sources. The build runs this file: standard imports only."""

import ctypes
import hashlib
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).with_name("kernel_sources")
# Nothing here depends on the building CPU. Without fused multiply-adds, x86 and Arm round alike.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fPIC", "-shared"]
REMEDY = "Install a C compiler (`apt install gcc libc6-dev`), then install Abreast again with pip."


def compile_library(compiler: list[str], target: Path) -> None:
    subprocess.run([*compiler, *FLAGS, *sorted(SOURCES.glob("*.c")), "-o", target, "-lm"], check=True)


def library_name(machine: str) -> str:
    """Named after the source, so that a library left from another version is never loaded."""
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return f"kernels-{machine}-{hashlib.sha256(source).hexdigest()[:16]}.so"


def library_path() -> Path:
    """ABREAST_KERNELS names another folder, for a machine that runs a checkout which it did not install."""
    return Path(os.environ.get("ABREAST_KERNELS") or SOURCES.parent, library_name(platform.machine()))


def library() -> ctypes.CDLL | None:
    """Its calls release the GIL. `absence` says why there is none."""
    loaded = _load()
    return None if isinstance(loaded, str) else loaded


def keeping_gil(library: ctypes.CDLL) -> ctypes.PyDLL:
    """The same library, for calls that take less time than getting the GIL back would."""
    return ctypes.PyDLL(library._name)


def absence() -> str | None:
    """None where the kernels are in use. Otherwise the reason in one sentence, and then the remedy."""
    loaded = _load()
    if isinstance(loaded, str):
        return f"The compiled image kernels {loaded}, so NumPy does their work, more slowly. {REMEDY}"
    return None


@cache
def _load() -> ctypes.CDLL | str:
    try:
        path = library_path()
        if path.exists():
            return ctypes.CDLL(str(path))
    except OSError as error:
        return f"do not load ({error})"
    if any(path.parent.glob("kernels-*.so")):
        return "were built from another source or for another machine"
    return "were not built at installation"
