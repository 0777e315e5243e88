import time

import pytest

from engines.core.devices import Device
from service.telemetry.board import read_board
from service.telemetry.clocks import Clock
from service.telemetry.counters_file import Counters, write_counters
from service.telemetry.hardware import describe_hardware
from tests.boards import write_files, write_jetson


@pytest.fixture(autouse=True)
def no_counters(monkeypatch):
    monkeypatch.delenv("ABREAST_COUNTERS", raising=False)


def test_an_orin_as_root(tmp_path):
    board = read_board(write_jetson(tmp_path, power_mode=2))
    assert (board.name, board.module, board.dla_cores) == ("NVIDIA Jetson AGX Orin Developer Kit", "AGX Orin", 2)
    assert (board.jetpack, board.power_mode) == ("6.2", "MODE_30W")
    assert board.build_identity() == {"soc": "tegra234", "l4t": "36.4.3"}
    assert board.emc == Clock(mhz=2133, max_mhz=3199, locked=False)
    assert board.peak_gbps == 204.7
    assert board.assumed_peak_gbps() == pytest.approx(143.3, abs=0.1)


@pytest.mark.parametrize(
    ("name", "part", "soc", "l4t", "expected"),
    [
        ("NVIDIA Jetson Orin Nano Developer Kit", "p3767-0000", "tegra234", "36.4.0", (2, 102.4, "6.1")),
        ("NVIDIA Orin NX", "p3767-0001", "tegra234", "35.4.1", (1, 102.4, "5.1.2")),
        ("NVIDIA Jetson Orin Nano Developer Kit", "p3767-0005-super", "tegra234", "36.4.30", (0, 68.3, "6")),
        ("Jetson-AGX", "galen", "tegra194", "35.6.2", (2, 136.5, "5")),
        ("NVIDIA Jetson AGX Thor", "p3834-0008", "tegra264", "38.4.0", (0, None, "7.1")),
        ("A maker's own board", "custom", "tegra234", "99.1.0", (None, None, None)),
    ],
)
def test_modules_without_root(tmp_path, name, part, soc, l4t, expected):
    board = read_board(write_jetson(tmp_path, name, part, soc, l4t, as_root=False))
    assert (board.dla_cores, board.peak_gbps, board.jetpack) == expected
    assert board.emc == Clock()


def test_the_power_mode_caps_the_peak(tmp_path):
    write_files(write_jetson(tmp_path), {"sys/kernel/nvpmodel_clk_cap/emc": 2_133_000_000})
    assert read_board(tmp_path).peak_gbps == 136.5


def test_settings_follow_locks_and_not_governors(tmp_path):
    slow, fast, locked = (
        read_board(write_jetson(tmp_path, **state)) for state in ({}, {"gpu_mhz": 918}, {"locked": True})
    )
    assert slow.gpu.mhz != fast.gpu.mhz
    assert slow.settings() == fast.settings()
    assert locked.settings()["GPU clock"] == "locked at 1300 MHz"
    assert locked.settings()["memory clock"] == "locked at 3199 MHz"
    assert locked.build_identity() == slow.build_identity()


def test_a_container_with_no_device_tree_takes_the_rest_from_the_counters(tmp_path, monkeypatch):
    files = {"family": "Tegra", "soc_id": 35, "machine": "NVIDIA Jetson Orin NX Engineering Reference Developer Kit"}
    write_files(tmp_path / "sys/devices/soc0", files)
    assert (read_board(tmp_path).soc, read_board(tmp_path).peak_gbps) == ("tegra234", None)

    monkeypatch.setenv("ABREAST_COUNTERS", str(tmp_path / "counters.json"))
    emc = Clock(mhz=2133, max_mhz=3199, locked=True)
    for age, expected in ((0, ("15W", 68.3)), (60, (None, None))):
        counters = Counters(written_at=time.time() - age, power_mode="15W", emc=emc, bytes_per_emc_clock=32)
        write_counters(tmp_path / "counters.json", counters)
        board = read_board(tmp_path)
        assert (board.power_mode, board.peak_gbps) == expected


def test_garbage_reads_as_unknown(tmp_path):
    garbage = {
        "etc/nv_tegra_release": "?",
        "var/lib/nvpmodel/status": "",
        "sys/class/devfreq/17000000.gpu/min_freq": "²",
    }
    board = read_board(write_files(write_jetson(tmp_path), garbage))
    assert (board.l4t, board.power_mode, board.gpu.locked) == (None, None, None)


def test_devices_on_another_machine_are_stand_ins(tmp_path):
    board = read_board(write_files(tmp_path, {"proc/cpuinfo": "processor : 0\nmodel name\t: Example CPU"}))
    assert (board.name, board.is_jetson, board.build_identity()) == ("Example CPU", False, {})
    assert describe_hardware(Device("cpu", 0), board, root=tmp_path) == ("Example CPU", False)
    assert describe_hardware(Device("dla", 0), board, root=tmp_path) == ("a stand-in for a DLA on Example CPU", True)
    assert describe_hardware(Device("gpu"), board, "Orin", tmp_path) == ("a stand-in for a GPU on Example CPU", True)
    write_files(tmp_path, {"dev/nvidiactl": ""})
    assert describe_hardware(Device("gpu"), board, "NVIDIA H200", tmp_path) == ("NVIDIA H200", False)
    assert not describe_hardware(Device("dla", 1), read_board(write_jetson(tmp_path))).stand_in


def test_a_capped_peak_outlasts_the_reading_that_told_of_the_cap(tmp_path):
    cap = {"sys/kernel/nvpmodel_emc_cap/emc_iso_cap": 2_133_000_000}
    told = read_board(write_files(write_jetson(tmp_path / "root"), cap))
    untold = read_board(write_jetson(tmp_path / "user", as_root=False))
    assert (untold.peak_gbps, untold.filled_from(told).peak_gbps) == (204.8, 136.5)
    assert told.filled_from(untold) == told
