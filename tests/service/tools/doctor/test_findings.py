import json
import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from service.tools.doctor import tuning
from service.tools.doctor.examination import examine
from service.tools.doctor.findings import from_message
from service.tools.doctor.probes import Probe
from tests.boards import ACTIVITY, write_files
from tests.service.tools.doctor.machines import COMPILER, WORKING, write_board

NO_LIBCUDLA = Probe(error="libcudla.so.1 was not found on the loader's path. Install CUDA's libcudla package.")
NO_CORE = Probe(error='This board has no DLA, as is so of Orin Nano and Thor. Use the device "gpu" or "cpu".')
NO_TENSORRT = Probe(error="TensorRT is not installed for this Python. Use --system-site-packages.")
WITHOUT_DLA = replace(WORKING, cudla=NO_CORE, dla_builder=Probe(error="TensorRT finds no DLA core. Thor has none."))
WITHOUT_TENSORRT = replace(WORKING, tensorrt=NO_TENSORRT, dla_builder=NO_TENSORRT, gpu=NO_TENSORRT)
NOTHING = replace(WITHOUT_TENSORRT, cudla=NO_LIBCUDLA, cuda_bindings=Probe(error="It is missing. Install it."))
ABORT = Probe(error="The process was ended by signal 6 (Aborted).", crashed=True)


@pytest.fixture(autouse=True)
def _as_a_user_on_a_plain_host(monkeypatch):
    access = os.access

    def by_the_owners_bits(path, mode):  # root, which CI may be, can open anything
        return access(path, os.F_OK) and (Path(path).stat().st_mode >> 6) & mode == mode

    monkeypatch.setattr(os, "access", by_the_owners_bits)
    monkeypatch.setattr(tuning, "COUNTER_PATIENCE_S", 30)
    monkeypatch.setattr(tuning, "LEAST_FREE_BYTES", 1)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("PATH", "")  # no tegrastats


def look(root, probes=WORKING):
    examination = examine(root, probes)
    assert all(finding.remedy for finding in examination.findings if finding.level in ("warning", "failure"))
    json.dumps(examination.as_data())
    return examination, {finding.topic: finding for finding in examination.findings}


def failed(examination):
    return [finding.topic for finding in examination.failures]


def with_cores(count):
    return replace(WORKING, cudla=Probe({**WORKING.cudla.facts, "cores": count}))


@pytest.mark.parametrize(
    ("part", "soc", "l4t", "cores", "module", "jetpack"),
    [
        ("p3701-0005", "tegra234", "36.4.3", 2, "AGX Orin", "JetPack 6.2"),
        ("p3767-0000", "tegra234", "36.3.0", 2, "Orin NX 16GB", "JetPack 6.0"),
        ("p3767-0001", "tegra234", "36.4.0", 1, "Orin NX 8GB", "JetPack 6.1"),
        ("p2888-0001", "tegra194", "35.4.1", 2, "AGX Xavier", "JetPack 5.1.2"),
        ("p3668-0001", "tegra194", "35.5.0", 2, "Xavier NX", "JetPack 5.1.3"),
    ],
)
def test_a_healthy_board_has_nothing_to_remedy(tmp_path, part, soc, l4t, cores, module, jetpack):
    write_board(tmp_path, name="Jetson", part=part, soc=soc, l4t=l4t, cores=cores)
    examination, found = look(tmp_path, with_cores(cores))
    assert {finding.level for finding in examination.findings} == {"ok"}
    assert module in found["board"].text and jetpack in found["JetPack"].text
    assert examination.devices == [*["dla:0", "dla:1"][:cores], "gpu", "cpu"]


@pytest.mark.parametrize("libraries", [WITHOUT_DLA, replace(WITHOUT_DLA, cudla=NO_LIBCUDLA)])
@pytest.mark.parametrize(
    ("name", "part", "soc", "l4t"),
    [("Orin Nano", "p3767-0003", "tegra234", "36.4.3"), ("AGX Thor", "p3834-0008", "tegra264", "38.2.0")],
)
def test_a_board_without_a_dla_is_told_so_and_has_no_fault(tmp_path, monkeypatch, libraries, name, part, soc, l4t):
    monkeypatch.setattr(tuning, "COUNTER_PATIENCE_S", 0)
    examination, found = look(write_board(tmp_path, name=name, part=part, soc=soc, l4t=l4t, cores=0), libraries)
    assert name in found["DLA"].text and "has no DLA" in found["DLA"].text
    assert (failed(examination), examination.devices) == ([], ["gpu", "cpu"])


@pytest.mark.parametrize(("kernel_has_dla", "level"), [(False, "note"), (True, "failure")])
def test_where_docker_hides_the_module_the_kernel_tells_a_nano_from_an_nx(tmp_path, monkeypatch, kernel_has_dla, level):
    monkeypatch.setattr(tuning, "COUNTER_PATIENCE_S", 0)
    soc = {"family": "Tegra", "soc_id": 35, "machine": "NVIDIA Jetson Orin Nano Developer Kit"}
    write_files(tmp_path, {f"sys/devices/soc0/{name}": text for name, text in soc.items()})
    write_files(tmp_path, {".dockerenv": "", "dev/nvmap": ""})
    if kernel_has_dla:
        write_files(tmp_path, {"sys/bus/platform/devices/15880000.nvdla0/uevent": ""})
    _, found = look(tmp_path, WITHOUT_DLA)
    assert found["DLA"].level == level
    assert ("host-files-for-container.d" in (found["devices"].remedy or "")) == kernel_has_dla
    assert "-v /etc/nv_tegra_release" in found["JetPack"].remedy


def test_a_laptop_is_calmly_told_of_its_cpu(tmp_path):
    examination, _ = look(write_files(tmp_path, {"proc/cpuinfo": "model name : A laptop"}), NOTHING)
    assert {finding.level for finding in examination.findings} == {"ok", "note"}
    assert examination.summary == "Models will run on the CPU."


def test_a_desktop_learns_how_to_use_its_gpu(tmp_path):
    examination, found = look(write_files(tmp_path, {"dev/nvidiactl": ""}), NOTHING)
    assert not failed(examination) and "install TensorRT" in found["GPU"].remedy
    examination, found = look(tmp_path, replace(WITHOUT_DLA, cudla=NO_LIBCUDLA))
    assert found["GPU"].level == "ok" and examination.devices == ["gpu", "cpu"]


def test_a_dla_that_only_tensorrt_sees_is_a_fault_even_on_an_unknown_machine(tmp_path):
    examination, found = look(tmp_path, replace(WORKING, cudla=NO_LIBCUDLA))
    assert failed(examination) == ["DLA"] and "libcudla" in found["DLA"].text


@pytest.mark.parametrize("sign", [{".dockerenv": ""}, {"run/.containerenv": ""}, {"proc/1/cgroup": "0::/kubepods/x"}])
def test_a_container_without_the_runtime(tmp_path, sign):
    examination, found = look(write_files(write_board(tmp_path, driver=False), sign), NOTHING)
    assert failed(examination)[0] == "container" and "--runtime nvidia" in found["container"].remedy
    assert "devices" not in found and "DLA compiler" not in found
    assert "Mend the first" in examination.summary


@pytest.mark.parametrize(
    ("settings", "level"),
    [('{"runtimes": {"nvidia": {}}}', "ok"), ("{}", "warning"), ("[1", "warning"), ("3", "warning")],
)
def test_docker_on_the_host(tmp_path, settings, level):
    write_files(write_board(tmp_path), {"usr/bin/dockerd": "", "etc/docker/daemon.json": settings})
    assert look(tmp_path)[1]["container"].level == level


@pytest.mark.parametrize(("empty", "words"), [(True, "is empty"), (False, "There is no libnvdla_compiler.so")])
def test_the_dla_compiler_is_empty_or_missing(tmp_path, empty, words):
    compiler = write_board(tmp_path) / COMPILER
    compiler.write_bytes(b"") if empty else compiler.unlink()
    examination, found = look(tmp_path, WITHOUT_TENSORRT)
    assert failed(examination) == ["DLA compiler", "TensorRT"]
    assert words in found["DLA compiler"].text and "nvidia-l4t-dla-compiler" in found["DLA compiler"].remedy


@pytest.mark.parametrize(("container", "words"), [(False, "usermod -aG"), (True, "--group-add")])
def test_a_device_node_is_closed(tmp_path, container, words):
    node = write_board(tmp_path) / "dev/nvhost-ctrl-nvdla1"
    if node.stat().st_gid == 0:
        os.chown(node, -1, 44)
    node.chmod(stat.S_IRUSR)
    if container:
        write_files(tmp_path, {".dockerenv": ""})
    examination, found = look(tmp_path, WITHOUT_DLA)
    assert failed(examination)[0] == "devices"
    assert found["devices"].text == "This user may not open /dev/nvhost-ctrl-nvdla1."
    assert words in found["devices"].remedy
    assert look(tmp_path)[1]["devices"].level == "warning", "where all works, the node was not needed"


def test_the_kernel_has_not_started_the_dla(tmp_path):
    examination, found = look(write_board(tmp_path, cores=0), WITHOUT_DLA)
    assert failed(examination) == ["devices", "DLA", "TensorRT"]
    assert found["DLA"].text == "cuDLA counts no core, though AGX Orin has a DLA."
    assert examination.devices == ["gpu", "cpu"]


@pytest.mark.parametrize(("l4t", "words"), [("32.7.1", "has no cuDLA"), ("35.4.1", "only for Python 3.8")])
def test_an_old_jetpack(tmp_path, l4t, words):
    examination, found = look(write_board(tmp_path, l4t=l4t), NOTHING)
    assert failed(examination)[0] == "JetPack" and words in found["JetPack"].text


@pytest.mark.parametrize(
    ("change", "topic", "level", "words"),
    [
        ({"cudla": NO_LIBCUDLA}, "DLA", "failure", "libcudla package"),
        ({"cudla": ABORT}, "DLA", "failure", "dmesg"),
        ({"cudla": with_cores(1).cudla}, "DLA", "warning", "power mode"),
        ({"cudla": Probe({**WORKING.cudla.facts, "nvscibuf": "not 2.x"})}, "DLA", "warning", "--selftest"),
        ({"dla_builder": Probe(error="It is 10.16. Use JetPack 6.2.")}, "TensorRT", "failure", "JetPack 6.2"),
        ({"gpu": Probe(error="The GPU needs PyCUDA. Install it.")}, "GPU", "failure", "Install it"),
        ({"cuda_bindings": NOTHING.cuda_bindings}, "CUDA graphs", "warning", "abreast[gpu]"),
        ({"opencv": ABORT}, "OpenCV", "failure", "opencv-python-headless"),
        ({"opencv": Probe({"version": "4.8.0", "numpy": "1.26"})}, "OpenCV", "warning", "opencv-python-headless"),
        ({"onnxruntime": ABORT}, "ONNX Runtime", "failure", "reinstall"),
        ({"video": ABORT}, "cameras", "warning", "reinstall av"),
        ({"hardware_decoder": ABORT}, "video decoder", "warning", 'decoder = "ffmpeg"'),
        ({"hardware_decoder": Probe({"missing": ["h264parse"]})}, "video decoder", "warning", "plugins-bad"),
    ],
)
def test_a_fault_of_one_library_is_one_finding(tmp_path, monkeypatch, change, topic, level, words):
    monkeypatch.setattr("engines.images.kernels.absence", lambda: None)
    examination, found = look(write_board(tmp_path), replace(WORKING, **change))
    assert {each.topic: each.level for each in examination.findings if each.level != "ok"} == {topic: level}
    assert words in found[topic].remedy


@pytest.mark.parametrize(("missing", "words"), [("nvv4l2decoder", "on the host"), ("h264parse", "to the image")])
def test_in_a_container_a_missing_part_of_the_decoder_is_the_hosts_or_the_images(tmp_path, missing, words):
    root = write_files(write_board(tmp_path), {".dockerenv": ""})
    _, found = look(root, replace(WORKING, hardware_decoder=Probe({"missing": [missing]})))
    assert missing in found["video decoder"].text and words in found["video decoder"].remedy


def test_what_keeps_cameras_on_the_board_from_working_is_named_and_is_no_failure(tmp_path):
    root = write_files(write_board(tmp_path), {"dev/video0": "", "dev/video1": ""})
    (root / "dev/video1").chmod(0o060)
    for path in ("sbin/lsmod", "tmp/argus_socket"):
        (root / path).unlink()
    examination, found = look(root)
    assert failed(examination) == [] and "may not open /dev/video1." in found["USB cameras"].text
    assert "kmod" in found["video decoder"].remedy and "nvargus-daemon" in found["CSI cameras"].remedy


def test_onnx_runtime_aborts_while_cores_are_offline(tmp_path):
    write_files(write_board(tmp_path, power_mode=2), {"sys/devices/system/cpu/offline": "8-11"})
    examination, found = look(tmp_path, replace(WORKING, onnxruntime=ABORT))
    assert "8-11" in found["ONNX Runtime"].remedy and "nvpmodel -m 0" in found["ONNX Runtime"].remedy
    assert examination.summary == "1 failure. No model can run."


def test_offline_cores_are_a_note_where_onnx_runtime_was_kept_from_aborting(tmp_path):
    write_files(write_board(tmp_path, power_mode=2), {"sys/devices/system/cpu/offline": "8-11"})
    assert "offline cores" not in look(tmp_path, WORKING)[1]
    guarded = replace(WORKING.onnxruntime, facts={"version": "1.23.2", "cores_shown": "0-7"})
    examination, found = look(tmp_path, replace(WORKING, onnxruntime=guarded))
    assert "8-11 are offline" in found["offline cores"].text and "only cores 0-7" in found["offline cores"].text
    assert not failed(examination)


def test_power_and_clocks_are_advice(tmp_path):
    examination, found = look(write_board(tmp_path, power_mode=2, locked=False))
    assert "MODE_30W" in found["power mode"].text and "nvpmodel" in found["power mode"].remedy
    assert "governed" in found["clocks"].text and "jetson_clocks" in found["clocks"].remedy
    assert not failed(examination)


@pytest.mark.parametrize("stuck", [False, True])
def test_a_counter_that_is_closed_or_stuck_is_a_warning(tmp_path, monkeypatch, stuck):
    monkeypatch.setattr(tuning, "COUNTER_PATIENCE_S", 0.1)
    counter = write_board(tmp_path, as_root=False) / ACTIVITY
    counter.write_text("0") if stuck else counter.unlink()
    examination, found = look(tmp_path)
    assert found["memory counter"].level == "warning" and "abreast counters" in found["memory counter"].remedy
    assert "Only root" in found["clocks"].remedy and not failed(examination)


def test_missing_kernels_are_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("engines.images.kernels._load", lambda: "were not built at installation")
    finding = look(tmp_path, NOTHING)[1]["image kernels"]
    assert finding.level == "warning"
    assert "NumPy does their work" in finding.text
    assert finding.remedy.startswith("Install a C compiler")


def test_a_store_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", str(write_files(tmp_path, {"file": ""}) / "file" / "home"))
    assert "cannot be written" in look(tmp_path, NOTHING)[1]["store"].text


def test_a_librarys_own_sentences_stay_with_the_cause():
    finding = from_message("GPU", "failure", "It cannot start (No device. Error 100.). Join video. Log in again.")
    assert (finding.text, finding.remedy) == ("It cannot start (No device. Error 100.).", "Join video. Log in again.")
