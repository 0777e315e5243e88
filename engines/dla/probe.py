"""What DLA this machine has. Nothing here opens a core."""

from ctypes import c_bool, c_uint64

from engines.core.errors import DeviceUnavailable
from engines.dla import cudla, nvsci
from engines.dla.library import DriverError, Library
from engines.dla.remedies import explain

HIGHEST_NVSCI_MINOR = 64


def core_count() -> int:
    """At least 1. Raises DeviceUnavailable, with the reason, where no core can be used."""
    library = cudla.load()
    count = c_uint64()
    try:
        library.cudlaDeviceGetCount(count)
    except DriverError as error:
        raise DeviceUnavailable(explain(error)) from error
    if not count.value:
        raise DeviceUnavailable('This board has no DLA, as is so of Orin Nano and Thor. Use the device "gpu" or "cpu".')
    nvsci.load_buf()
    nvsci.load_sync()
    return count.value


def library_versions() -> dict[str, str]:
    """By library. "unknown" where one will not say; raises DeviceUnavailable where one is missing."""
    return {
        "cudla": _cudla_version(),
        "nvscibuf": _nvsci_version(nvsci.load_buf(), "NvSciBufCheckVersionCompatibility"),
        "nvscisync": _nvsci_version(nvsci.load_sync(), "NvSciSyncCheckVersionCompatibility"),
    }


def _cudla_version() -> str:
    version = c_uint64()
    try:
        cudla.load().cudlaGetVersion(version)
    except DriverError:
        return "unknown"
    return f"{version.value // 1_000_000}.{version.value // 1000 % 1000}.{version.value % 1000}"


def _nvsci_version(library: Library, check: str) -> str:
    """NvSci only says whether it can serve a version, so this is the highest 2.x that it accepts."""
    compatible = c_bool()
    try:
        for minor in range(HIGHEST_NVSCI_MINOR, -1, -1):
            getattr(library, check)(2, minor, compatible)
            if compatible:
                return f"2.{minor}"
    except (AttributeError, DriverError):
        return "unknown"
    return "not 2.x"
