"""What Linux shows of an Orin's CPU in each power mode. qemu reads these files in place of the host's."""

CORES = {"maxn": (12, 12), "agx-30w": (8, 12), "nx-15w": (4, 8)}  # online, present
CLUSTER = 4
FEATURES = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"


def span(first, stop):
    return f"{first}-{stop - 1}" if stop > first else ""


def core_files(core, online):
    cluster = core // CLUSTER
    topology = {
        "core_id": core % CLUSTER,
        "cluster_id": cluster,
        "physical_package_id": cluster,
        "core_cpus_list": core,
        "thread_siblings_list": core,
        **dict.fromkeys(
            ("cluster_cpus_list", "core_siblings_list", "package_cpus_list"),
            span(cluster * CLUSTER, (cluster + 1) * CLUSTER),
        ),
    }
    return {
        "online": int(online),
        "cpufreq/cpuinfo_min_freq": 115_200,
        "cpufreq/cpuinfo_max_freq": 2_201_600,
        # An offline core has no topology, but a missing file would let the host's show through.
        **{f"topology/{name}": value if online else "" for name, value in topology.items()},
    }


def cpuinfo_entry(core):
    fields = {
        "processor": core,
        "BogoMIPS": "62.50",
        "Features": FEATURES,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x0",
        "CPU part": "0xd42",  # Cortex-A78AE
        "CPU revision": 1,
    }
    return "".join(f"{name}\t: {value}\n" for name, value in fields.items())


def write_cpu_tree(root, mode):
    online, present = CORES[mode]
    cpu = {
        "kernel_max": 255,
        "possible": span(0, present),
        "present": span(0, present),
        "online": span(0, online),
        "offline": span(online, present),
    }
    for core in range(present):
        cpu |= {f"cpu{core}/{name}": value for name, value in core_files(core, core < online).items()}
    files = {f"sys/devices/system/cpu/{name}": value for name, value in cpu.items()}
    files["proc/cpuinfo"] = "\n".join(map(cpuinfo_entry, range(online)))
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n" if value != "" else "")
