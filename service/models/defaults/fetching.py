"""Fills the models folder with the default models that it lacks."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from service.models.defaults import sources
from service.models.defaults.download import download_all, without_credentials
from service.models.defaults.sources import Source
from service.processes.calls import CallFailed, Child

log = logging.getLogger("abreast")

YOLO_FILE = "yolov5n.onnx"
RESNET_FILE = "resnet18.onnx"
_SCRATCH_PREFIX = ".fetching-"


def find_file(folder: Path, name: str) -> Path | None:
    """Whatever the letter case of its name."""
    with contextlib.suppress(OSError):
        if (folder / name).is_file():
            return folder / name
        return next((path for path in sorted(folder.iterdir()) if path.name.lower() == name and path.is_file()), None)
    return None


def fetch_models(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Makes each file appear whole or not at all. Returns the cause and the remedy, for each that could not be made."""
    try:
        with _scratch_folder(folder) as scratch:
            # Another process may have made them while this one waited for the lock.
            return _fetch(folder, scratch, [name for name in names if find_file(folder, name) is None])
    except OSError as error:
        problem = (
            f"{folder} cannot be written to ({error.strerror or error}). "
            "Check its permissions and the free space, or set ABREAST_HOME to another folder."
        )
        return dict.fromkeys(names, problem)


@contextlib.contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        log.info("Waiting for another process that is fetching the default models.")
        lock.acquire()
    try:
        for leftover in folder.glob(f"{_SCRATCH_PREFIX}*"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=folder, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
    finally:
        lock.release()


def _fetch(folder: Path, scratch: Path, names: Collection[str]) -> dict[str, str]:
    needs = {YOLO_FILE: [sources.YOLOV5N], RESNET_FILE: [sources.RESNET18_WEIGHTS, sources.IMAGENET_NAMES]}
    wanted = [source for name in names for source in needs[name]]
    files = {source: path for source in wanted if (path := _saved_copy(folder, source))}
    failures = download_all([source for source in wanted if source not in files], scratch)
    files = {source: files.get(source, scratch / source.name) for source in wanted if source not in failures}
    problems = {
        name: _explain(source, failures[source], folder) for name in names if (source := needs[name][0]) in failures
    }

    if sources.YOLOV5N in files:
        _publish(files[sources.YOLOV5N], folder / YOLO_FILE)
    if sources.RESNET18_WEIGHTS in files:
        arguments = files[sources.RESNET18_WEIGHTS], files.get(sources.IMAGENET_NAMES), scratch / RESNET_FILE
        try:
            with Child() as child:
                child.call(_convert_resnet, *arguments, seconds=None, progress=log.info)
        except CallFailed as failure:
            if isinstance(failure.error, OSError):
                raise failure.error from None
            return {**problems, RESNET_FILE: str(failure)}
        _publish(scratch / RESNET_FILE, folder / RESNET_FILE)
        if missed := failures.get(sources.IMAGENET_NAMES):
            remedy = _explain(sources.IMAGENET_NAMES, missed, folder)
            log.warning("resnet18 will give class numbers, not names: %s Then delete %s there.", remedy, RESNET_FILE)
    return problems


def _saved_copy(folder: Path, source: Source) -> Path | None:
    """The raw download, where the user fetched it by hand."""
    path = find_file(folder, source.name)
    if path is None:
        return None
    try:
        if path.stat().st_size == source.size and hashlib.sha256(path.read_bytes()).hexdigest() == source.sha256:
            return path
        log.warning("%s is not used, since it is cut short or another file: its sha256 is not %s.", path, source.sha256)
    except OSError as error:
        log.warning("%s is not used, since it cannot be read (%s). Check its permissions.", path, error.strerror)
    return None


def _explain(source: Source, failure: str, folder: Path) -> str:
    return (
        f"{source.name} was not downloaded ({failure}). "
        f"Fetch {without_credentials(source.url)} elsewhere and save it as {folder / source.name}."
    )


def _publish(draft: Path, target: Path) -> None:
    with draft.open("rb") as file:
        os.fsync(file.fileno())  # boards lose power, and the name must not reach the disk before the content
    draft.replace(target)


def _convert_resnet(weights: Path, config: Path | None, out: Path, progress: Callable[[str], None]) -> None:
    """Runs in a child, so that the front never imports onnx."""
    from safetensors.numpy import load

    from service.models.defaults.resnet import onnx_from_weights

    progress("Converting ResNet-18 to ONNX.")
    names = None
    if config is not None:
        by_number = json.loads(config.read_bytes())["id2label"]
        names = [by_number[str(number)] for number in range(len(by_number))]
    out.write_bytes(onnx_from_weights(load(weights.read_bytes()), names).SerializeToString())
