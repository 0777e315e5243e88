"""The choice of cores. The loading itself is tested on emulated Arm, in tests/arm."""

import pytest

from engines.cpu import offline_cores


@pytest.mark.parametrize(
    ("online", "present", "shown"),
    [
        ("0-11", "0-11", None),
        ("0-7", "0-11", "0-7"),
        ("0-2,4-7", "0-7", "0-2"),
        ("0,2-3", "0-3", "0"),
        (None, "0", None),
    ],
)
def test_only_the_cores_before_the_first_gap_are_shown(tmp_path, monkeypatch, online, present, shown):
    for name, cores in (("ONLINE", online), ("PRESENT", present)):
        monkeypatch.setattr(offline_cores, name, tmp_path / name)
        if cores:
            (tmp_path / name).write_text(f"{cores}\n")
    assert offline_cores.cores_to_show() == shown
