"""Made-up file trees of Jetsons."""

BPMP = "sys/kernel/debug/bpmp/debug/clk"
ACTIVITY = "sys/kernel/debug/cactmon/mc_all"


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name("draft")
        draft.write_text(f"{text}\n")
        draft.replace(path)  # a reader on another thread never sees it empty
    return root


def write_jetson(
    root,
    name="NVIDIA Jetson AGX Orin Developer Kit",
    part="p3701-0005",
    soc="tegra234",
    l4t="36.4.3",
    *,
    as_root=True,
    locked=False,
    gpu_mhz=306,
    power_mode=0,
):
    release, revision = l4t.split(".", 1)
    files = {
        "proc/device-tree/model": f"{name}\0",
        "proc/device-tree/compatible": f"nvidia,p3737-0000+{part}\0nvidia,{part}\0nvidia,{soc}\0",
        "etc/nv_tegra_release": f"# R{release} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64",
        "etc/nvpmodel.conf": "# < POWER_MODEL ID=2 NAME=example >\n"
        "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >",
        "var/lib/nvpmodel/status": f"pmode:{power_mode:04}",
        "sys/class/devfreq/17000000.gpu/cur_freq": 1_300_500_000 if locked else gpu_mhz * 10**6,
        "sys/class/devfreq/17000000.gpu/min_freq": 1_300_500_000 if locked else 306_000_000,
        "sys/class/devfreq/17000000.gpu/max_freq": 1_300_500_000,
    }
    if as_root:
        files |= {
            f"{BPMP}/emc/rate": 3_199_000_000 if locked else 2_133_000_000,
            f"{BPMP}/emc/max_rate": 3_199_000_000,
            f"{BPMP}/emc/mrq_rate_locked": int(locked),
            f"{BPMP}/nafll_dla0_core/rate": 1_600_000_000,
            f"{BPMP}/nafll_dla0_core/max_rate": 1_600_000_000,
            f"{BPMP}/nafll_dla0_core/mrq_rate_locked": int(locked),
        }
    return write_files(root, files)


AGX_RAILS = [
    [("VDD_GPU_SOC", 19920, 480), ("VDD_CPU_CV", 19920, 100), ("VIN_SYS_5V0", 5000, 800)],
    [("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 140)],
]


def write_sensors(root, *, zones=(), cooling=(), chips=(), events=()):
    """`zones` and `cooling` map a type to its raw value, and each chip lists its channels' label, mV and mA."""
    files = {}
    for index, (kind, millidegrees) in enumerate(dict(zones).items()):
        files |= {f"thermal/thermal_zone{index}/type": kind, f"thermal/thermal_zone{index}/temp": millidegrees}
    for index, (kind, state) in enumerate(dict(cooling).items()):
        files |= {f"thermal/cooling_device{index}/type": kind, f"thermal/cooling_device{index}/cur_state": state}
    for index, channels in enumerate(chips):
        chip = {"name": "ina3221", "in7_label": "sum of shunt voltages", "in7_input": 4000}
        for n, (label, millivolts, milliamps) in enumerate(channels, 1):
            chip |= {f"in{n}_label": label, f"in{n}_input": millivolts, f"curr{n}_input": milliamps}
        files |= {f"hwmon/hwmon{index}/{name}": text for name, text in chip.items()}
    files |= {f"hwmon/hwmon9/oc{n}_event_cnt": count for n, count in enumerate(events, 1)}
    write_files(root / "sys/class", files)
    return root
