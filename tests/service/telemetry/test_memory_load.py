import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from engines.core.errors import AbreastError
from service.telemetry import memory_load, tegrastats
from service.telemetry.board import Board, read_board
from service.telemetry.counters_file import read_counters
from service.telemetry.memory_load import MemoryLoad
from service.telemetry.relay import relay_counters
from service.telemetry.tegrastats import parse_emc
from tests.boards import ACTIVITY, write_files, write_jetson

ORIN_NX = Board(name="Orin NX", is_jetson=True, bytes_per_emc_clock=32)
BUSY_LINE = "RAM 1/2MB (lfb 1x2MB) CPU [1%@729] EMC_FREQ 43%@2133 GR3D_FREQ 63%@[621]"


@pytest.fixture(autouse=True)
def no_sources(monkeypatch, tmp_path):
    monkeypatch.delenv("ABREAST_COUNTERS", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def install_tegrastats(folder, line, then="exec /bin/sleep 60"):
    program = folder / "tegrastats"
    program.write_text(f"#!/bin/sh\necho $$ > '{folder}/pid'\necho '{line}'\n{then}\n")
    program.chmod(0o755)


def eventually(check):
    for _ in range(3000):
        if result := check():
            return result
        time.sleep(0.01)
    pytest.fail("it never happened")


def reading_with(load, words):
    """The first reading whose source or reason has these words."""
    return eventually(lambda: words in ((reading := load.read()).reason or reading.source) and reading)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_every_published_line(shared_data):
    text = (shared_data / "tegrastats-samples.txt").read_text()
    samples = re.findall(r"expect: emc_pct=(\S+) emc_mhz=(\S+).*\n(.+)", text)
    assert len(samples) == 16
    for percent, mhz, line in samples:
        assert parse_emc(line) == (None if mhz == "-" else (int(percent), int(mhz))), line


def test_sysfs_comes_first_and_zero_or_nonsense_is_unknown(tmp_path):
    write_files(tmp_path, {ACTIVITY: 500_000})
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        assert reading_with(load, "sysfs") == (16.0, "sysfs", None)
        for text, words in (
            (0, "reads zero"),
            (10**9, "more than the memory can do"),
            ("n/a", "missing or needs root"),
        ):
            write_files(tmp_path, {ACTIVITY: text})
            reading = reading_with(load, words)
            assert reading.gbps is None
            assert "abreast counters" in reading.reason


def test_a_frozen_counter_is_unknown_until_it_moves(tmp_path, monkeypatch):
    write_files(tmp_path, {ACTIVITY: 500_000})
    monkeypatch.setattr(memory_load, "FROZEN_AFTER_S", 0.0)
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        assert reading_with(load, "stuck at 500000").gbps is None
        monkeypatch.setattr(memory_load, "FROZEN_AFTER_S", 60.0)
        write_files(tmp_path, {ACTIVITY: 250_000})
        eventually(lambda: load.read().gbps == 8.0)


def test_a_source_that_hangs_does_not_block_a_read(tmp_path, monkeypatch):
    pipe = write_files(tmp_path, {ACTIVITY: 500_000}) / "pipe"
    os.mkfifo(pipe)
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        reading_with(load, "sysfs")
        pipe.replace(tmp_path / ACTIVITY)
        with (tmp_path / ACTIVITY).open("w"):  # returns once the poller reads, and keeps it waiting
            monkeypatch.setattr(memory_load, "STALE_AFTER_S", 0.05)
            assert reading_with(load, "stale").gbps is None
            write_files(tmp_path, {ACTIVITY: 1})


def test_the_counters_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_COUNTERS", str(tmp_path / "file"))
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        assert reading_with(load, "cannot be read").gbps is None
        for fields, words in (
            ({"written_at": time.time() - 100, "gbps": 12.5}, "is stale"),
            ({"version": 2}, "newer Abreast"),
            ([1], "was not written by"),
            ({"written_at": time.time(), "reason": "no debugfs"}, "no debugfs"),
        ):
            write_files(tmp_path, {"file": json.dumps(fields)})
            assert reading_with(load, words).gbps is None
        write_files(tmp_path, {"file": json.dumps({"written_at": time.time(), "gbps": 12.5})})
        eventually(lambda: load.read() == (12.5, "counters", None))


def test_tegrastats_stands_in_for_a_stuck_counter_and_ends_with_the_reader(tmp_path):
    install_tegrastats(write_files(tmp_path, {ACTIVITY: 0}), BUSY_LINE)
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        assert eventually(lambda: load.read().gbps) == pytest.approx(29.35, abs=0.01)
    assert has_ended(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("line", "then", "words"),
    [
        (BUSY_LINE.replace("43%@2133", "0%"), "exec /bin/sleep 60", "only to root"),
        (BUSY_LINE.replace("43%", "0%"), "exec /bin/sleep 60", "tegrastats reads zero"),
        (BUSY_LINE, "exit 3", "ended with status 3"),
    ],
)
def test_tegrastats_that_says_nothing_useful(tmp_path, line, then, words):
    install_tegrastats(tmp_path, line, then)
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        assert reading_with(load, words).gbps is None


def test_tegrastats_that_falls_silent(tmp_path, monkeypatch):
    install_tegrastats(tmp_path, BUSY_LINE)
    with MemoryLoad(ORIN_NX, tmp_path, interval_s=0.01) as load:
        eventually(lambda: load.read().gbps)
        monkeypatch.setattr(tegrastats, "STALE_AFTER_S", 0.0)
        assert reading_with(load, "stopped printing").gbps is None


def test_tegrastats_dies_with_a_killed_parent(tmp_path):
    install_tegrastats(tmp_path, BUSY_LINE)
    program = (
        "import time; from service.telemetry.tegrastats import *\n"
        "reader = Tegrastats()\ntry: reader.read()\nfinally: time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[3]) as parent:
        try:
            pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
            assert not has_ended(pid)
        finally:
            parent.kill()
    eventually(lambda: has_ended(pid))


def test_the_relay_gives_a_user_what_root_reads(tmp_path):
    root = write_files(write_jetson(tmp_path / "root", locked=True), {ACTIVITY: 500_000})
    out, stop = tmp_path / "run" / "counters.json", threading.Event()
    relay = threading.Thread(target=relay_counters, args=(out, stop, root))
    relay.start()
    try:
        assert eventually(lambda: out.exists() and read_counters(out).gbps) == 32.0
    finally:
        stop.set()
        relay.join()
    assert json.loads(out.read_text())["emc"] == read_board(root).emc.model_dump()
    assert out.stat().st_mode & 0o777 == 0o644
    assert list(out.parent.iterdir()) == [out]


def test_another_machine_has_no_counter(tmp_path):
    with MemoryLoad(read_board(tmp_path)) as load:
        assert load.read().gbps is None
        assert "no Jetson" in load.read().reason
    with pytest.raises(AbreastError, match="no Jetson"):
        relay_counters(tmp_path / "counters.json", threading.Event(), tmp_path)
