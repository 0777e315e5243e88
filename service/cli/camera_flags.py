"""--camera NAME=URL"""

import ctypes
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from engines.core.errors import AbreastError
from service.config.cameras import CameraConfig
from service.config.credentials import masked
from service.config.validation import describe_validation_error

log = logging.getLogger("abreast")

_ARGUMENTS_IN_STAT = slice(45, 47)  # arg_start and arg_end, fields 48 and 49 of proc(5), counted after the name


def cameras_of(flags: Sequence[str]) -> dict[str, CameraConfig]:
    """Each tracks with the first detector, and a file loops. No error quotes a flag, which may hold a password."""
    if with_passwords := [flag for flag in flags if _masked(flag) != flag]:
        _hide(with_passwords)
        log.warning(
            "A --camera has a password. It stays in the shell's history, and in the command line of whatever started "
            "the server. Put the camera in a configuration file, with password_file."
        )
    cameras = {}
    for flag in flags:
        name, _, url = flag.partition("=")
        if not name or not url or "/" in name or ":" in name:
            raise AbreastError("A --camera is not NAME=URL. Write it as --camera gate=rtsp://192.0.2.7/main.")
        if name in cameras:
            raise AbreastError(f"Two cameras are named {name!r}. Give each --camera a name of its own.")
        try:
            camera = CameraConfig.model_validate({"url": url, "track": True})
        except ValidationError as error:
            raise AbreastError(f"--camera {name}: {describe_validation_error(error, CameraConfig)}") from None
        cameras[name] = camera.model_copy(update={"loop": camera.address.kind == "file"})
    return cameras


def _masked(flag: str) -> str:
    name, equals, url = flag.partition("=")
    return masked(flag) if ":" in name else name + equals + masked(url)


def _hide(flags: Sequence[str]) -> None:
    """From `ps`, which reads the arguments in this process's own memory."""
    with suppress(OSError, ValueError):
        start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_ARGUMENTS_IN_STAT])
        if 0 < start < end:
            arguments = ctypes.string_at(start, end - start)
            for flag in flags:
                arguments = arguments.replace(os.fsencode(flag), os.fsencode(_masked(flag)))
            ctypes.memmove(start, arguments.ljust(end - start, b"\0"), end - start)
