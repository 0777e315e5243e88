"""Findings on what cameras need. None is a failure, since a server without cameras needs none of it."""

import os
from collections.abc import Iterator

from service.tools.doctor.findings import Finding
from service.tools.doctor.machine import Machine
from service.tools.doctor.system import access_remedy

_NVIDIA_ELEMENTS = ("nvv4l2decoder", "nvvidconv")
_ARGUS_SOCKET = "tmp/argus_socket"


def video_findings(machine: Machine) -> Iterator[Finding]:
    probe = machine.probes.video
    if not probe.works:
        remedy = "pip install --force-reinstall av lap paho-mqtt"
        yield Finding("cameras", "warning", f"No camera can be used. {probe.error}", remedy)
        return
    yield Finding("cameras", "ok", f"PyAV {probe.facts['version']} decodes a clip on the CPU.")
    if machine.board.is_jetson:
        yield _hardware_decoder(machine)
    yield from _local_cameras(machine)


def _hardware_decoder(machine: Machine) -> Finding:
    probe, otherwise = machine.probes.hardware_decoder, 'Until then, give each camera decoder = "ffmpeg".'
    if not probe.works:
        remedy = f"Reinstall nvidia-l4t-gstreamer on the host, and delete ~/.cache/gstreamer-1.0. {otherwise}"
        return Finding("video decoder", "warning", f"GStreamer failed when it was tried. {probe.error}", remedy)
    if missing := probe.facts["missing"]:
        remedy = "sudo apt install nvidia-l4t-gstreamer gstreamer1.0-plugins-base gstreamer1.0-plugins-bad"
        if machine.in_container and set(missing) <= set(_NVIDIA_ELEMENTS):
            remedy = "Install nvidia-l4t-gstreamer on the host, and make the container anew with the NVIDIA runtime"
        elif machine.in_container:
            remedy = "Add gstreamer1.0-plugins-base and gstreamer1.0-plugins-bad to the image"
        text = f"GStreamer lacks {', '.join(missing)}, so cameras cannot use the hardware decoder."
        return Finding("video decoder", "warning", text, f"{remedy}. {otherwise}")
    if not machine.present("sbin/lsmod", "usr/sbin/lsmod", "bin/lsmod", "usr/bin/lsmod"):
        text = "There is no lsmod, without which NVIDIA's decoder is reported not to start."
        return Finding("video decoder", "warning", text, "Install the package kmod.")
    return Finding("video decoder", "ok", "GStreamer has NVIDIA's decoder and scaler.")


def _local_cameras(machine: Machine) -> Iterator[Finding]:
    if closed := [node for node in machine.present("dev/video*") if not os.access(node, os.R_OK | os.W_OK)]:
        text = f"This user may not open {', '.join(map(machine.shown, closed))}. That matters only for a USB camera."
        yield Finding("USB cameras", "note", text, access_remedy(machine, closed))
    if machine.board.is_jetson and not machine.present(_ARGUS_SOCKET):
        remedy = "sudo systemctl start nvargus-daemon"
        if machine.in_container:
            remedy = "Mount it from the host, as deploy/compose.cameras.yaml does."
        yield Finding(
            "CSI cameras", "note", f"There is no /{_ARGUS_SOCKET}. That matters only for a CSI camera.", remedy
        )
