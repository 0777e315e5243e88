"""As much of CUDA's driver as the check for a context calls. Its three variables set what it answers."""

import os
import subprocess

DRIVER = """
int status, primary_active = ACTIVE;
void *current;
int cuCtxGetCurrent(void **context) { if (!status) *context = current; return status; }
int cuDeviceGetCount(int *count) { if (!status) *count = 2; return status; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return status; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = primary_active && device == 1;
    return status;
}
"""


def build_libcuda(folder, *, primary_active=False):
    folder.mkdir()
    path = folder / "libcuda.so.1.1"
    options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-DACTIVE={primary_active:d}", "-xc", "-", "-o", path]
    subprocess.run([*os.environ.get("CC", "cc").split(), *options], input=DRIVER, text=True, check=True)
    return path
