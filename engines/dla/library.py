"""Loads NVIDIA's C libraries, and turns their status codes into exceptions."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engines.core.errors import DeviceUnavailable

# Where JetPack puts them. Containers do not always have these on the loader's path.
JETPACK_FOLDERS = (
    "/usr/local/cuda/lib64",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib/aarch64-linux-gnu/tegra",
)
Signatures = Mapping[str, Sequence[Any]]  # argument types by function


class DriverError(Exception):
    """A call returned a status other than success."""

    def __init__(self, call: str, status: int, status_name: str) -> None:
        super().__init__(call, status, status_name)
        self.call, self.status, self.status_name = call, status, status_name

    def __str__(self) -> str:
        return f"{self.call} returned {self.status_name} ({self.status if self.status < 256 else hex(self.status)})"


class Library:
    """The functions of a library, as attributes. They release the GIL, and raise DriverError."""

    def __init__(
        self,
        file_name: str,
        *,
        remedy: str,
        statuses: Mapping[int, str],
        functions: Signatures,
        procedures: Signatures | None = None,
        optional: Sequence[str] = (),
    ) -> None:
        """`functions` return a status and `procedures` nothing. Those named in `optional` may be missing."""
        self._statuses = statuses
        library = _open(file_name, remedy)
        for name, arguments in {**functions, **(procedures or {})}.items():
            function = getattr(library, name, None)
            if function is None:
                if name in optional:
                    continue
                raise DeviceUnavailable(f"{file_name} has no function {name}, so it is too old or damaged. {remedy}")
            function.argtypes = arguments
            function.restype = ctypes.c_uint32 if name in functions else None
            if name in functions:
                function.errcheck = self._check
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Callable[..., None]:
        raise AttributeError(name)

    def _check(self, status: int, function: Any, arguments: object) -> None:
        if status:
            raise DriverError(function.__name__, status, self._statuses.get(status, "an unknown status"))


def _open(file_name: str, remedy: str) -> ctypes.CDLL:
    errors = []
    for path in (file_name, *(f"{folder}/{file_name}" for folder in JETPACK_FOLDERS)):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            errors.append(str(error))
    # A file that is there but empty, or lacks a dependency, says more than the places where there is none.
    telling = [error for error in errors if f"{file_name}: cannot open shared object file: No such" not in error]
    if telling:
        raise DeviceUnavailable(f"{file_name} cannot be loaded ({telling[0]}). {remedy}")
    raise DeviceUnavailable(f"{file_name} was not found on the loader's path or in JetPack's folders. {remedy}")
