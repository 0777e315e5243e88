"""Compiles the image kernels for wheels and editable installs. Without a compiler, the build goes on without."""

import os
import platform
import re
import runpy
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(str(next(Path(self.root).glob("engines/*/kernels.py"))))
        home = kernels["SOURCES"].with_name(kernels["library_name"](platform.machine()))
        self._scratch = tempfile.TemporaryDirectory(dir=home.parent if version == "editable" else None)
        built = Path(self._scratch.name, home.name)
        try:
            kernels["compile_library"](shlex.split(os.environ.get("CC") or "cc"), built)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"NumPy will do the work of the image kernels, which did not compile: {error}")
            return
        if version == "editable":
            built.replace(home)  # in one step, since a server or another install may be using it
            for old in set(home.parent.glob("kernels-*.so")) - {home}:
                old.unlink(missing_ok=True)
        else:
            build_data["force_include"][str(built)] = home.relative_to(self.root).as_posix()
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{re.sub('[-.]', '_', sysconfig.get_platform())}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
