"""The code that runs for every request, as mypyc compiles it at installation.

The build runs this file, so it has standard imports only.
"""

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

ROOT = Path(__file__).parents[2]
_PATTERNS = (
    "engines/images/header.py",
    "service/admission/[a-z]*.py",
    "service/api/bodies.py",
    "service/api/exchanges.py",
    "service/api/heads.py",
    "service/api/image_requests.py",
    "service/api/middleware.py",
    "service/lanes/device_thread.py",
    "service/lanes/handles.py",
    "service/lanes/host_threads.py",
    "service/lanes/idle_threads.py",
    "service/lanes/progress.py",
    "service/lanes/runs.py",
    "service/lanes/shared_work.py",
    "service/lanes/work_item.py",
    "service/lanes/work_queue.py",
    "service/lanes/worker.py",
    "service/processes/channel.py",
    "service/processes/shared_memory.py",
    "service/runtime/budget.py",
    "service/runtime/counts.py",
    "service/runtime/crops.py",
    "service/runtime/dispatcher.py",
    "service/runtime/intake.py",
    "service/runtime/ledger.py",
    "service/runtime/outbox.py",
    "service/runtime/records.py",
    "service/runtime/request.py",
    "service/runtime/stages.py",
)
# Read for their types alone: plain data for other packages to copy and pickle, and the users of NumPy.
_INTERPRETED = {"service.admission.interface", "service.admission.curve", "service.admission.priors"}
_GROUP = "service.compiled"
_LIBRARY = f"{_GROUP}__mypyc"  # which each compiled module imports
_SUFFIX = importlib.machinery.EXTENSION_SUFFIXES[0]
_DIRECT_CALLS = ["-fno-semantic-interposition", "-fno-plt"]  # no jump tables, which each request would find cold
_SETUP = f"""
import sys, mypyc.build, setuptools
options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", *sys.argv[1:]]
modules = mypyc.build.mypycify(options, opt_level="2", debug_level="0", group_name="{_GROUP}")
for module in modules:
    module.extra_compile_args = [*module.extra_compile_args, "-ffp-contract=off", "-w", *{_DIRECT_CALLS}]
setuptools.setup(ext_modules=modules, packages=[], script_args=["-q", "build_ext", "--build-lib", "built"])
"""


@cache
def sources() -> dict[str, Path]:
    """By module, relative to ROOT. mypyc is shown no others, so it builds in nothing that could change unseen."""
    paths = sorted(path.relative_to(ROOT) for pattern in _PATTERNS for path in ROOT.glob(pattern))
    return {".".join(path.with_suffix("").parts): path for path in paths}


@cache
def folder() -> Path:
    """Named after the source and the interpreter, so that another version's is never loaded."""
    source = b"".join((ROOT / path).read_bytes() for path in sources().values())
    return ROOT / "service" / f"compiled-{hashlib.sha256(source).hexdigest()[:16]}{Path(_SUFFIX).stem}"


def is_compiled() -> bool:
    return (folder() / f"{_LIBRARY.replace('.', '/')}{_SUFFIX}").exists()


def absence() -> str | None:
    """None where the compiled code is in use. Otherwise the reason in one sentence, and then the remedy."""
    if is_compiled():
        return None
    return (
        "The scheduler and the request path were not compiled for this source and this Python, so requests take more "
        "CPU time. Install a C compiler and Python's headers (`apt install gcc libc6-dev python3-dev`), then install "
        "Abreast again with pip."
    )


def compile_into(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for path in sources().values():
            Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, Path(scratch, path))
            for package in path.parents[:-1]:
                Path(scratch, package, "__init__.py").touch()
        paths = [path for name, path in sources().items() if name not in _INTERPRETED]
        subprocess.run([sys.executable, "-c", _SETUP, *paths], cwd=scratch, check=True)
        shutil.move(Path(scratch, "built"), target)


class CompiledFinder:
    """Lets the compiled modules take the place of their sources."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (name in sources() or name == _LIBRARY) and is_compiled():
            package = folder().joinpath(*name.split(".")[:-1])
            return importlib.machinery.PathFinder.find_spec(name, [str(package)])
        return None


if __name__ == "__main__":  # for the Makefile
    print(*sources().values())
