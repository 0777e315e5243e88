"""What the tests of the compiled Python share, on this machine and on emulated Arm."""

import shutil
import subprocess

from tests.servers import ROOT

_PLAY = """
import dataclasses, inspect
from service.admission.scheduler import Scheduler
from tests.workloads import BASELINES, score, staged_workload, workload

print(inspect.isfunction(Scheduler.offer))
for world, part in [*((workload(seed), 4) for seed in range(4)), (staged_workload(2), 16), (staged_workload(24), 8)]:
    world = dataclasses.replace(world, seconds=world.seconds / part)
    print([score(world, policy) for policy in ("contention", *BASELINES)])
"""


def copy_packages(folder):
    for package in ("engines", "service"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))


def assert_decides_as_its_source(*python, cwd=ROOT):
    compiled, interpreted = (
        subprocess.check_output([*python, "-c", before + _PLAY], cwd=cwd, text=True).splitlines()
        for before in ("", "import service, sys; del sys.meta_path[0]")
    )
    assert (compiled[0], interpreted[0]) == ("False", "True")
    assert compiled[1:] == interpreted[1:]
