"""Runs the benchmarks in turn, each in a process of its own. It takes about forty minutes on an idle machine.

`cameras`, which takes twenty more, and those that need ResNet-18's file are run by themselves.

python -m benchmarks [--data FOLDER]
"""

import subprocess
import sys
from importlib.util import find_spec

from benchmarks.common import argument_parser

WITH_DATA = [
    "processing",
    "heads",
    "reduced_decode",
    "serving",
    "growth",
    "peers",
    "overload",
    "start",
    "dashboard_cost",
]
WITH_DATA += ["front", "busy_host", "accuracy", "contention_curve", "tracking"]
WITHOUT_DATA = ["simulated_admission", "decision_time", "fleet", "soak", "reloads", "publishing", "plan"]
ON_A_GPU = ["gpu_engine", "gpu_server", "gpu_contention"]


def main() -> int:
    data = ["--data", str(argument_parser(__doc__).parse_args().data)]
    has_gpu = find_spec("tensorrt") is not None and find_spec("pycuda") is not None
    failed = []
    for name in WITH_DATA + WITHOUT_DATA + (ON_A_GPU if has_gpu else []):
        print(f"\n=== {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *([] if name in WITHOUT_DATA else data)]):
            failed.append(name)
    if not has_gpu:
        print(f"\nNot run, for want of TensorRT and PyCUDA: {', '.join(ON_A_GPU)}")
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
