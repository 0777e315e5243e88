"""Installs, feeds and starts Triton and LitServe, on loopback and in an environment of their own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from benchmarks import baseline
from benchmarks.clients import Message, post
from benchmarks.peers.detector import SIZE, recording_name
from benchmarks.replaying import CACHE, REPLAY_MS
from engines.cpu.session import open_session
from tests.servers import ROOT, eventually

HERE = Path(__file__).parent
VENV = CACHE / "peers"
RECORDINGS = CACHE / "peer-recordings"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Running:
    url: str
    pid: int
    messages: list[Message]
    boxes: Callable[[bytes], object]  # from a reply's body


def install() -> None:
    if not VENV.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    subprocess.run([VENV / "bin" / "pip", "install", "--quiet", "-r", HERE / "requirements.txt"], check=True)


def record(model: Path, images: Sequence[bytes]) -> None:
    shutil.rmtree(RECORDINGS, ignore_errors=True)
    RECORDINGS.mkdir(parents=True)
    network, tensor = open_session(baseline.cut_at_the_head(model)), np.empty((1, 3, SIZE, SIZE), np.float32)
    for image in images:
        baseline.preprocess(baseline.decode(image), tensor)
        for level, logits in enumerate(network.run(None, {"images": tensor})):
            np.save(RECORDINGS / f"{recording_name(tensor)}-{level}.npy", logits)


@contextmanager
def triton(images: Sequence[bytes], instances: int) -> Iterator[Running]:
    """The image is a binary UINT8 tensor, which spares Triton the unpacking of BYTES."""
    home = VENV / "lib" / f"python{PYTHON}" / "site-packages" / "pytriton" / "tritonserver"
    stub = "triton_python_backend_stub"
    (home / "backends" / "python" / stub).unlink(missing_ok=True)  # another Triton may be running it
    shutil.copy(home / "python_backend_stubs" / PYTHON / stub, home / "backends" / "python" / stub)
    (home / "backends" / "python" / stub).chmod(0o755)

    def message(image: bytes) -> Message:
        tensor = {
            "name": "image",
            "shape": [len(image)],
            "datatype": "UINT8",
            "parameters": {"binary_data_size": len(image)},
        }
        header = json.dumps({"inputs": [tensor]}).encode()
        return post("/v2/models/yolo/infer", header + image, {"Inference-Header-Content-Length": len(header)})

    def boxes(body: bytes) -> object:
        return np.reshape(json.loads(body)["outputs"][0]["data"], (-1, 6))

    with tempfile.TemporaryDirectory() as repository:
        Path(repository, "yolo", "1").mkdir(parents=True)
        shutil.copy(HERE / "triton_model.py", Path(repository, "yolo", "1", "model.py"))
        for package in ("benchmarks", "engines"):  # the back end ignores PYTHONPATH
            Path(repository, "yolo", "1", package).symlink_to(ROOT / package)
        Path(repository, "yolo", "config.pbtxt").write_text(
            'backend: "python"\nmax_batch_size: 0\n'
            'input { name: "image" data_type: TYPE_UINT8 dims: [-1] }\n'
            'output { name: "boxes" data_type: TYPE_FP32 dims: [-1, 6] }\n'
            f"instance_group {{ count: {instances} kind: KIND_CPU }}\n"
        )
        port = _free_port()
        command = [
            home / "bin" / "tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={home / 'backends'}",
            *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
        ]
        with _started(command, f"http://127.0.0.1:{port}/v2/health/ready") as pid:
            yield Running(f"http://127.0.0.1:{port}", pid, [message(image) for image in images], boxes)


@contextmanager
def litserve(images: Sequence[bytes], workers: int, queue: str) -> Iterator[Running]:
    def message(image: bytes) -> Message:
        part = b'--boundary\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
        headers: dict[str, object] = {"Content-Type": "multipart/form-data; boundary=boundary"}
        return post("/predict", part + image + b"\r\n--boundary--\r\n", headers)

    port = _free_port()
    command = [VENV / "bin" / "python", "-m", "benchmarks.peers.litserve_server", str(port), str(workers), queue]
    with _started(command, f"http://127.0.0.1:{port}/health") as pid:
        yield Running(f"http://127.0.0.1:{port}", pid, [message(image) for image in images], json.loads)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _started(command: list, probe: str) -> Iterator[int]:
    env = {
        **os.environ,
        "PATH": f"{VENV / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
        "PYTHONPATH": str(ROOT),
        "OPENBLAS_NUM_THREADS": "1",
        # The same reuse of large buffers that Abreast's lanes set for themselves.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "PEER_RECORDINGS": str(RECORDINGS),
        "PEER_REPLAY_MS": str(REPLAY_MS),
    }
    log_path = CACHE / f"{Path(command[0]).name}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=CACHE, start_new_session=True)

    def is_ready() -> bool:
        assert process.poll() is None, log_path.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return httpx.get(probe, trust_env=False).status_code == 200
        time.sleep(0.2)
        return False

    try:
        eventually(is_ready, 120, "the peer's readiness")
        yield process.pid
    finally:
        process.terminate()  # first, so that Triton removes its shared memory
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
