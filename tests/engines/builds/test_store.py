import json
import multiprocessing
import time

import pytest

from engines.builds.store import MANIFEST_FILE, Store


class Maker:
    def __init__(self):
        self.calls = 0

    def __call__(self, folder):
        self.calls += 1
        (folder / "engine.bin").write_bytes(b"weights")


def test_an_entry_is_made_once_for_each_key(tmp_path):
    store, make = Store(tmp_path), Maker()
    first = store.entry("gpu", {"model": "a", "trt": "10.3"}, make, print)
    assert store.entry("gpu", {"trt": "10.3", "model": "a"}, make, print) == first
    assert make.calls == 1
    assert store.entry("gpu", {"model": "a", "trt": "10.7"}, make, print) != first
    assert make.calls == 2


def _edit_manifest(folder, **changes):
    path = folder / MANIFEST_FILE
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "engine.bin").write_bytes(b"weighty"),
        lambda folder: (folder / "engine.bin").unlink(),
        lambda folder: (folder / MANIFEST_FILE).write_text("{"),
        lambda folder: (folder / MANIFEST_FILE).write_text("[]"),
        lambda folder: (folder / MANIFEST_FILE).unlink(),
        lambda folder: _edit_manifest(folder, version=2),
        lambda folder: _edit_manifest(folder, kind="dla"),
    ],
)
def test_a_damaged_or_outdated_entry_is_rebuilt_and_says_so(tmp_path, damage):
    store, make, said = Store(tmp_path), Maker(), []
    damage(store.entry("gpu", {}, make, said.append))
    folder = store.entry("gpu", {}, make, said.append)
    assert (make.calls, (folder / "engine.bin").read_bytes()) == (2, b"weights")
    assert "damaged or outdated" in said[0]


def test_a_failed_build_leaves_no_entry(tmp_path):
    def fail(folder):
        (folder / "engine.bin").write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        Store(tmp_path).entry("gpu", {}, fail, print)
    assert not list(tmp_path.rglob("engine.bin"))


def _build_slowly(root):
    def make(folder):
        with (root / "builds").open("a") as builds:
            builds.write("x")
        time.sleep(0.3)
        (folder / "engine.bin").write_bytes(b"weights")

    assert (Store(root).entry("gpu", {}, make, print) / "engine.bin").read_bytes() == b"weights"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_want_one_entry_build_it_once(tmp_path):
    processes = [multiprocessing.get_context("fork").Process(target=_build_slowly, args=(tmp_path,)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "builds").read_text() == "x"
