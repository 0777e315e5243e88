"""The files that commands leave for users: checked before the long work, and written after it."""

import os
import tempfile
from pathlib import Path

from engines.core.errors import AbreastError


def write_whole(path: Path, data: bytes) -> None:
    """Never leaves half a file, and keeps a link or a device such as /dev/stdout what it is."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".abreast-{os.getpid()}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def why_unwritable(folder: Path) -> str | None:
    """Tries it, since permission bits do not tell of a read-only mount. Creates no folder."""
    try:
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return error.strerror
    return None


def check_output(out: Path, example: str) -> None:
    if out.is_dir():
        raise AbreastError(f"{out} is a folder. Give -o a file, such as {out / example}.")
    is_device = out.exists() and not out.is_file()  # such as /dev/stdout, which is written in place
    if not is_device and (reason := why_unwritable(out.resolve().parent)):
        raise AbreastError(f"Cannot write {out}: {reason}. Give -o a path in a writable folder.")
