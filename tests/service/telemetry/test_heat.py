import os
import time
from pathlib import Path

import pytest

from service.telemetry.board import read_heat
from service.telemetry.counters_file import Counters, write_counters
from service.telemetry.heat import Heat, read_sensors
from tests.boards import AGX_RAILS, write_sensors

COOL = {"cpufreq-cpu0": 0, "cpufreq-cpu4": 0, "devfreq-17000000.gpu": 0, "cv0-throttle-alert": 0}


def test_an_agx_orin(tmp_path):
    zones = {"cpu-thermal": 61531, "GPU-therm": -12500, "cv0-thermal": -256000, "cv1-thermal": "", "tj-thermal": 63000}
    cooling = COOL | {"pwm-fan": 2, "hot-surface-alert": 1}
    heat = read_sensors(write_sensors(tmp_path, zones=zones, cooling=cooling, chips=AGX_RAILS, events=(0, 2, 40)))
    assert heat.temperatures_c == {"cpu": 61.531, "gpu": -12.5, "tj": 63}
    assert (heat.throttled, heat.overcurrent_events) == ({"cpu": False, "gpu": False, "dla": False}, 42)
    assert heat.rails_w == {"VDD_GPU_SOC": 9.562, "VDD_CPU_CV": 1.992, "VIN_SYS_5V0": 4, "VDDQ_VDD2_1V8AO": 0.7}
    assert heat.module_w == 15.554  # the memory's rail is a part of the 5 V one


@pytest.mark.parametrize(
    ("chips", "watts"),
    [
        ([[("VDD_IN", 5000, 2000), ("VDD_CPU_GPU_CV", 5000, 900), ("VDD_SOC", 5000, 500)]], 10),
        ([[*AGX_RAILS[0][:2], ("VIN_SYS_5V0", 5000, "")]], None),
        ([[("SOME_RAIL", 5000, 2000)]], None),
    ],
)
def test_the_modules_power_is_known_only_from_all_of_its_rails(tmp_path, chips, watts):
    assert read_sensors(write_sensors(tmp_path, chips=chips)).module_w == watts


@pytest.mark.parametrize(
    ("device", "part"),
    [
        ("cpufreq-cpu4", "cpu"),
        ("devfreq-17000000.ga10b", "gpu"),
        ("gpu-throttle-alert", "gpu"),
        ("cv2-throttle-alert", "dla"),
    ],
)
def test_a_cooling_device_at_work_is_throttling(tmp_path, device, part):
    throttled = read_sensors(write_sensors(tmp_path, cooling=COOL | {device: 3})).throttled
    assert [name for name in throttled if throttled[name]] == [part]


def test_a_zone_that_is_powered_off_is_left_out(tmp_path, monkeypatch):
    """Its file answers EAGAIN, as does an empty pipe that may not block."""
    write_sensors(tmp_path, zones={"cv0-thermal": 0, "tj-thermal": 50000})
    reader, writer = os.pipe2(os.O_NONBLOCK)
    read_bytes = Path.read_bytes
    with os.fdopen(reader, "rb") as pipe, os.fdopen(writer, "wb"):
        monkeypatch.setattr(Path, "read_bytes", lambda path: pipe.read() if path.match("*0/temp") else read_bytes(path))
        assert read_sensors(tmp_path).temperatures_c == {"tj": 50}


def test_what_cannot_be_read_is_unknown_unless_the_counters_have_it(tmp_path, monkeypatch):
    assert read_heat(tmp_path) == Heat() and Heat().throttled_since(Heat()) is None
    write_sensors(tmp_path, zones={"tj-thermal": 50000}, events=[0])
    shared = Heat(temperatures_c={"tj": 1}, overcurrent_events=9, module_w=12)
    write_counters(tmp_path / "counters.json", Counters(written_at=time.time(), heat=shared))
    monkeypatch.setenv("ABREAST_COUNTERS", str(tmp_path / "counters.json"))
    assert read_heat(tmp_path) == Heat(temperatures_c={"tj": 50}, overcurrent_events=0, module_w=12)


def test_an_overcurrent_event_between_two_readings_is_throttling():
    assert [Heat(overcurrent_events=n).throttled_since(Heat(overcurrent_events=5)) for n in (5, 6)] == [False, True]
