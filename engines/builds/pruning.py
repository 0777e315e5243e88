"""Frees the store of what is no longer used."""

import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, get_args

from filelock import FileLock, Timeout

from engines.core.devices import DeviceKind

_ENTRY = re.compile(r"[0-9a-f]{24}(\.partial)?")


class Pruned(NamedTuple):
    removed: list[Path]
    freed_bytes: int
    in_use: list[Path]  # kept for a process that has them loaded, or is building them


@contextmanager
def holding(folder: Path, mode: int = fcntl.LOCK_SH) -> Iterator[bool]:
    """Keeps an entry from being pruned. Yields False where another process stands in the way."""
    with ExitStack() as closing:
        is_free = True
        with suppress(OSError):  # a missing folder is explained where it is read, and not all file systems lock
            closing.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(fd, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                is_free = False
        yield is_free


def prune(root: Path, keep: Collection[Path]) -> Pruned:
    """Takes only what the store itself has named, and follows no link to an entry."""
    removed, in_use, freed_bytes = [], [], 0
    for folder in sorted(path for kind in ("plans", *get_args(DeviceKind)) for path in root.glob(f"{kind}/*")):
        if folder in keep or not _ENTRY.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
            continue
        try:
            with FileLock(folder.with_suffix(".lock"), blocking=False), holding(folder, fcntl.LOCK_EX) as is_free:
                if not is_free:
                    in_use.append(folder)
                elif folder.exists():  # a draft may have been finished meanwhile
                    freed_bytes += sum(path.lstat().st_size for path in folder.iterdir())
                    shutil.rmtree(folder)
                    removed.append(folder)
        except Timeout:
            in_use.append(folder)
    return Pruned(removed, freed_bytes, in_use)
