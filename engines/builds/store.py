"""Built things, kept by a key of everything that went into them."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def key_digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def entry(
        self, kind: str, key: Mapping[str, object], make: Callable[[Path], None], progress: Callable[[str], None]
    ) -> Path:
        """The entry's folder. Where it is missing or damaged, `make` fills a new one, in one process only."""
        folder = self.root / kind / key_digest(key)
        if is_whole(folder, kind):  # before any write, so that a warm store may be read-only
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress("waiting for another process that is building the same")
            lock.acquire()
        try:
            if not is_whole(folder, kind):
                if folder.exists():
                    progress("the stored build is damaged or outdated, so it is built again")
                _fill(folder, kind, key, make)
        finally:
            lock.release()
        return folder


def _fill(folder: Path, kind: str, key: Mapping[str, object], make: Callable[[Path], None]) -> None:
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)  # left by a build that was killed
    draft.mkdir()
    try:
        make(draft)
        files = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        manifest = {"version": MANIFEST_VERSION, "kind": kind, "key": key, "files": files}
        (draft / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_whole(folder: Path, kind: str) -> bool:
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        return bool(
            manifest["version"] == MANIFEST_VERSION
            and manifest["kind"] == kind
            and manifest["files"]
            and all(file_digest(folder / name) == digest for name, digest in manifest["files"].items())
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
