"""The scheduler as mypyc compiles it at installation. The build runs this file: standard imports only."""

import hashlib
import importlib.machinery
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

PACKAGE = "service.admission"
SOURCES = Path(__file__).parents[1] / "admission"
_SUFFIX = importlib.machinery.EXTENSION_SUFFIXES[0]
_LIBRARY = "compiled"  # which each compiled module imports
# Plain data for other packages to copy and pickle, and the users of NumPy.
_INTERPRETED = {"__init__", "interface", "curve", "priors"}
_SETUP = f"""
import sys, mypyc.build, setuptools
options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", *sys.argv[1:]]
modules = mypyc.build.mypycify(options, opt_level="2", debug_level="0", group_name="{PACKAGE}.{_LIBRARY}")
for module in modules:
    module.extra_compile_args = [*module.extra_compile_args, "-ffp-contract=off", "-w"]
setuptools.setup(ext_modules=modules, packages=[], script_args=["-q", "build_ext", "--build-lib", "built"])
"""


@cache
def folder() -> Path:
    """Named after the source and the interpreter, so that another version's is never loaded."""
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.py")))
    return SOURCES / f"compiled-{hashlib.sha256(source).hexdigest()[:16]}{Path(_SUFFIX).stem}"


def is_compiled() -> bool:
    return (folder() / f"{_LIBRARY}__mypyc{_SUFFIX}").exists()


def absence() -> str | None:
    """None where the compiled scheduler is in use. Otherwise the reason in one sentence, and then the remedy."""
    if is_compiled():
        return None
    return (
        "The scheduler was not compiled for this source and this Python, so its decisions take longer. Install a C "
        "compiler and Python's headers (`apt install gcc libc6-dev python3-dev`), then install Abreast again with pip."
    )


def compile_into(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, *PACKAGE.split("."))
        copy.mkdir(parents=True)
        (copy.parent / "__init__.py").touch()
        for path in SOURCES.glob("*.py"):
            shutil.copy(path, copy)
        paths = [path.relative_to(scratch) for path in sorted(copy.glob("*.py")) if path.stem not in _INTERPRETED]
        subprocess.run([sys.executable, "-c", _SETUP, *paths], cwd=scratch, check=True)
        shutil.move(Path(scratch, "built", *PACKAGE.split(".")), target)


class CompiledFinder:
    """Lets the compiled modules take the place of their sources."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(f"{PACKAGE}.") and is_compiled():
            return importlib.machinery.PathFinder.find_spec(name, [str(folder())])
        return None
