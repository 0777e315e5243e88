"""Makes what as-arm needs, once, and prints the folder of a virtual environment that runs this checkout under qemu."""

import fcntl
import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from cpu_trees import CORES, write_cpu_tree

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]
LOCK = CHECKOUT / "deploy" / "lock" / "server.txt"
KERNELS = runpy.run_path(str(next(CHECKOUT.glob("engines/*/kernels.py"))))
CACHE = Path(os.environ.get("STANDIN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"))
CACHE = CACHE.absolute() / "abreast-arm"

PYTHON = "3.10"  # JetPack 6's, as is the C library's release
GLIBC_MINOR = 35
TEST_TOOLS = ["pytest>=8", "pytest-timeout>=2.3"]
QEMU = Path("/usr/bin/qemu-aarch64-static")
COMPILER = Path("/usr/bin/aarch64-linux-gnu-gcc")
LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
DEBIAN_PACKAGES = {
    "qemu-user-static": QEMU,
    "gcc-aarch64-linux-gnu": COMPILER,
    "libc6-dev-arm64-cross": LIBRARIES / "libc.so",
}


def run(*command, **options):
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True, **options)


@contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, inputs, make):
    """The folder that `make` has filled for these inputs. It is made in place, since it may hold its own path."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    finished = folder / ".finished"
    if not finished.exists():
        with locked(name):
            if not finished.exists():
                print(f"as-arm: making {folder}", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)
                make(folder)
                finished.touch()
    return folder


def install_debian_packages():
    if missing := [package for package, file in DEBIAN_PACKAGES.items() if not file.exists()]:
        if os.geteuid() or not shutil.which("apt-get"):
            sys.exit(f"as-arm: packages are missing. On Debian or Ubuntu: sudo apt install {' '.join(missing)}")
        with locked("apt"):
            run("apt-get", "update", "-qq")
            install = ["apt-get", "install", "-qq", "-y", "--no-install-recommends", "-o", "Dpkg::Use-Pty=0"]
            run(*install, *missing, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def conda_python(folder, *arguments):
    if not shutil.which("micromamba"):
        sys.exit("as-arm: micromamba is missing, which fetches Python for aarch64. Install it, and put it on PATH.")
    run("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", f"python={PYTHON}", *arguments)


def install_wheels(folder):
    # A native Python of the same release reads the lock's markers alike, and writes the same bytecode much sooner.
    python = cached("native-python", PYTHON, lambda home: conda_python(home, "pip")) / "bin" / "python"
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    install = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore"]
    install += ["--only-binary=:all:", *(f"--platform={tag}_aarch64" for tag in tags)]
    run(*install, "--target", folder / "locked", "--no-deps", "--require-hashes", "-r", LOCK)
    run(*install, "--target", folder / "test-tools", *TEST_TOOLS)
    run(python, "-I", "-m", "compileall", "-qq", "-j0", "-x", "/tests/", folder)


def install_python(folder):
    conda_python(folder, "--platform", "linux-aarch64")


def write_script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def make_environment(folder, python, wheels):
    site = folder / "lib" / f"python{PYTHON}" / "site-packages"
    metadata = site / f"abreast-{release()}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: abreast\nVersion: {release()}\n")
    (site / "paths.pth").write_text(f"{CHECKOUT}\n{wheels / 'locked'}\n{wheels / 'test-tools'}\n")
    (folder / "pyvenv.cfg").write_text(f"home = {python / 'bin'}\ninclude-system-site-packages = false\n")
    KERNELS["compile_library"]([COMPILER], folder / KERNELS["library_name"]("aarch64"))
    for mode in CORES:
        write_cpu_tree(folder / mode, mode)
        (folder / mode / "lib").symlink_to(LIBRARIES)

    programs = folder / "bin"
    programs.mkdir()
    home, interpreter = shlex.quote(str(folder)), shlex.quote(str(python / "bin" / f"python{PYTHON}"))
    write_script(
        programs / "python",
        f"export ABREAST_KERNELS={home}",
        "mode=${STANDIN_POWER_MODE:-maxn}",
        # That process is the DLA, which a power mode's offline CPU cores do not concern.
        """case "$*" in *"run_module('standin_dla_worker'"*) mode=maxn ;; esac""",
        # With -0 this script becomes sys.executable, so children are emulated too, with no binfmt entry.
        f'exec {QEMU} -cpu cortex-a76 -L {home}/"$mode" -0 {home}/bin/python {interpreter} "$@"',
    )
    for alias in ("python3", f"python{PYTHON}"):
        (programs / alias).symlink_to("python")
    (folder / "abreast.py").write_text("from service.__main__ import main\n\nmain()\n")
    write_script(programs / "abreast", f'exec {home}/bin/python {home}/abreast.py "$@"')


def release():
    return re.search('^version = "(.+)"', (CHECKOUT / "pyproject.toml").read_text(), re.MULTILINE)[1]


def prepare():
    install_debian_packages()
    python = cached("python", PYTHON, install_python)
    wheels = cached("wheels", (PYTHON, GLIBC_MINOR, TEST_TOOLS, LOCK.read_bytes()), install_wheels)
    scripts = [path.read_bytes() for path in sorted(HERE.glob("*.py"))]
    inputs = CHECKOUT, release(), python, wheels, scripts, KERNELS["library_name"]("aarch64"), KERNELS["FLAGS"]
    return cached("environment", inputs, lambda folder: make_environment(folder, python, wheels))


if __name__ == "__main__":
    if sys.argv[1] not in CORES:
        sys.exit(f"as-arm: there is no power mode {sys.argv[1]!r}. Set STANDIN_POWER_MODE to {', '.join(CORES)}.")
    try:
        print(prepare())
    except subprocess.CalledProcessError as error:
        sys.exit(f"as-arm: {error.cmd[0]} failed. Mend what the lines above name, and run this again.")
    except OSError as error:
        sys.exit(f"as-arm: {error}. Set STANDIN_CACHE to a folder that you can write, with 2 GB free.")
