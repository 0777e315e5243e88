from filelock import FileLock

from engines.builds.pruning import holding, prune
from engines.builds.store import Store


def test_only_entries_that_nobody_uses_are_removed(tmp_path):
    def entry(kind, name):
        return Store(tmp_path).entry(kind, {"name": name}, lambda folder: (folder / "file").write_text(name), print)

    kept, loaded, unused, plan = entry("dla", "kept"), entry("dla", "loaded"), entry("gpu", "x"), entry("plans", "x")
    building, killed, foreign = (
        tmp_path / "dla" / name for name in ("a" * 24 + ".partial", "b" * 24 + ".partial", "mine")
    )
    for folder in (building, killed, foreign):
        folder.mkdir()
    (tmp_path / "gpu" / ("c" * 24)).symlink_to(foreign)
    size = sum(path.stat().st_size for folder in (unused, plan) for path in folder.iterdir())
    with holding(loaded), FileLock(building.with_suffix(".lock")):
        pruned = prune(tmp_path, {kept})
    assert (set(pruned.removed), pruned.freed_bytes) == ({unused, plan, killed}, size)
    assert set(pruned.in_use) == {loaded, building}
    assert all(folder.exists() for folder in (kept, loaded, building, foreign))
    assert not any(folder.exists() for folder in pruned.removed)
