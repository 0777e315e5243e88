"""Writes the files that commands leave for users."""

import os
from pathlib import Path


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
