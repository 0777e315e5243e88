#!/bin/sh
# Installs Abreast and its locked dependencies into an environment. The images and the systemd units use it.
set -eu

case "$#:${1:-}:${3:-}" in
2:jetson: | 2:cpu: | 3:jetson:--dependencies | 3:cpu:--dependencies) ;;
*)
    echo "Usage: install.sh jetson|cpu FOLDER [--dependencies]" >&2
    echo "For example: sudo deploy/install.sh jetson /opt/abreast" >&2
    exit 2
    ;;
esac
target=$1
prefix=$2
part=${3:-}
deploy=$(dirname -- "$(readlink -f -- "$0")")
umask 022 # the server runs as another user

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

pip_install() {
    "$prefix/bin/python" -m pip install --no-cache-dir --no-deps --no-build-isolation "$@"
}

# PyCUDA has no wheels, and takes its build settings from a file in the home folder.
install_gpu_packages() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    set -- --require-hashes --requirement "$deploy/lock/gpu.txt"
    pip_install --no-index "$@" >/dev/null 2>&1 && return # already there
    "$prefix/bin/python" -m pip download --no-cache-dir --no-deps --no-build-isolation --dest "$scratch" "$@"
    printf '%s\n' 'CUDA_ROOT = "/usr/local/cuda"' 'CUDA_ENABLE_CURAND = False' 'CXXFLAGS = ["-O2", "-g0", "-w"]' \
        >"$scratch/.aksetup-defaults.py"
    (export HOME="$scratch" && pip_install --no-index --find-links "$scratch" "$@")
}

python3 -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' ||
    fail "python3 must be 3.10 to 3.12. On a Jetson, use JetPack 6."
python3 -c 'import ensurepip' 2>/dev/null || fail "python3 cannot make an environment. Run: apt install python3-venv"
${CC:-cc} --version >/dev/null 2>&1 || fail "The image kernels need a C compiler. Run: apt install gcc libc6-dev"
[ -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
    fail "Compiling the server needs Python's headers. Run: apt install python3-dev"

if [ "$target" = jetson ]; then
    [ -f /usr/local/cuda/include/cuda.h ] || fail "PyCUDA needs the CUDA toolkit. Run: apt install nvidia-jetpack"
    python3 -m venv --system-site-packages "$prefix" # TensorRT is a system package
else
    python3 -m venv "$prefix"
fi

pip_install --require-hashes --only-binary :all: --requirement "$deploy/lock/server.txt"
[ "$target" = cpu ] || install_gpu_packages
[ "$part" != --dependencies ] || exit 0
pip_install --force-reinstall "$deploy/.."
# pip hides the build's warning. With -I, Python looks at the installed copy even from within the repository.
"$prefix/bin/python" -I -c 'import sys; from engines.images import kernels; from service.common import compilation
sys.exit(kernels.absence() or compilation.absence())'
