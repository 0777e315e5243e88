"""Made-up Jetsons, down to their device nodes and their libraries' answers."""

from service.tools.doctor.probes import Probe, Probes
from tests.boards import ACTIVITY, write_files, write_jetson

COMPILER = "usr/lib/aarch64-linux-gnu/nvidia/libnvdla_compiler.so"
WORKING = Probes(
    onnxruntime=Probe({"version": "1.20.1"}),
    opencv=Probe({"version": "4.11.0", "numpy": "1.26.4"}),
    cudla=Probe({"cores": 2, "cudla": "1.3.0", "nvscibuf": "2.10", "nvscisync": "2.6"}),
    tensorrt=Probe({"version": "10.3.0"}),
    dla_builder=Probe({"tensorrt": "10.3.0"}),
    gpu=Probe({"name": "Orin", "compute_capability": "8.7"}),
    cuda_bindings=Probe(),
    video=Probe({"version": "17.1.0"}),
    hardware_decoder=Probe({"missing": []}),
)


def write_board(root, *, cores=2, driver=True, locked=True, **settings):
    write_files(write_jetson(root, locked=locked, **settings), {ACTIVITY: 100_000})
    if driver:
        nodes = ["dev/nvmap", "dev/dri/renderD128", *(f"dev/nvhost-ctrl-nvdla{core}" for core in range(cores))]
        write_files(root, dict.fromkeys([*nodes, COMPILER, "sbin/lsmod", "tmp/argus_socket"], "not empty"))
    return root
