"""What a user can do about a failed driver call."""

from engines.dla.library import DriverError

DOCTOR = "`abreast doctor` checks the board, its libraries and the permissions of its devices."
REPORT = "Run `abreast doctor --selftest`, and attach its file to a bug report."
REBUILD = "Delete that folder and run `abreast build`."


def explain(error: DriverError) -> str:
    return f"{error}. {_remedy(error.call, error.status_name)}"


def _remedy(call: str, status: str) -> str:
    if status == "cudlaErrorDriverNotFound":
        return f"cuDLA cannot open the board's driver, libnvcudla.so. A container needs --runtime nvidia. {DOCTOR}"
    if status == "cudlaErrorIncompatibleDlaSWVersion":
        return "libcudla and the board's DLA driver are of different releases. Install both from one JetPack."
    if status in ("cudlaErrorOutOfResources", "NvSciError_InsufficientMemory", "cudlaErrorDlaErrNoMem"):
        return (
            "Memory is short, or the core already holds its limit of 16 models, of which each DLA segment is one. "
            "Free memory, serve fewer models, or lower max_dla_segments."
        )
    if call in ("cudlaDeviceGetCount", "cudlaCreateDevice", "NvSciBufModuleOpen", "NvSciSyncModuleOpen"):
        return f"The board has no DLA, or this user is not in the group `video`. {DOCTOR}"
    if status == "cudlaErrorUnsupportedOperation" and call != "cudlaSubmitTask":
        return f"cuDLA may have failed to start NvSci. Check that nvidia-l4t-nvsci is of this JetPack. {DOCTOR}"
    if call == "cudlaImportExternalSemaphore":
        return f"cuDLA refuses the kind of fence that NvSci chose, as some JetPack 5 releases do. {REPORT}"
    if status.startswith("cudlaErrorDlaErr"):
        return f"The DLA failed during a task. If that recurs, check power, cooling and `dmesg`. {REPORT}"
    return REPORT
