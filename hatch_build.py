"""Compiles the image kernels and the request path for wheels and editable installs. What fails is left out."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompilingHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._editable, self._build_data = version == "editable", build_data
        self._scratch = tempfile.TemporaryDirectory(prefix=".build-", dir=self.root if self._editable else None)
        for step, otherwise in (
            (self._compile_kernels, "NumPy will do the work of the image kernels, which did not compile"),
            (self._compile_python, "Python will interpret the scheduler and the request path, which did not compile"),
        ):
            try:
                step()
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"{otherwise}: {error}")
                return  # without a compiler, the next step would only fail more slowly

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile_kernels(self) -> None:
        kernels = runpy.run_path(str(Path(self.root, "engines/images/kernels.py")))
        home = kernels["SOURCES"].with_name(kernels["library_name"](platform.machine()))
        built = Path(self._scratch.name, home.name)
        kernels["compile_library"](shlex.split(os.environ.get("CC") or "cc"), built)
        self._deliver(built, home, "kernels-*.so")

    def _compile_python(self) -> None:
        compilation = runpy.run_path(str(Path(self.root, "service/common/compilation.py")))
        built = home = compilation["folder"]()
        if not compilation["is_compiled"]():  # as an earlier editable install may have left it
            compilation["compile_into"](built := Path(self._scratch.name, home.name))
        self._deliver(built, home, f"compiled-*{home.suffix}")

    def _deliver(self, built: Path, home: Path, versions: str) -> None:
        if not self._editable:
            self._build_data["force_include"][str(built)] = home.relative_to(self.root).as_posix()
            self._build_data.update(pure_python=False, infer_tag=True)
            return
        built.replace(home)  # in one step, since a server or another install may be using it
        for old in set(home.parent.glob(versions)) - {home}:
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
