"""The GPU, as NVIDIA's driver reports it. No toolkit or framework is needed to ask."""

import ctypes
import sys

from deploytool.errors import CannotRunError

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def compute_capability() -> str | None:
    """Of the first visible GPU, such as "8.9"."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
    )
    return None if failed else f"{major.value}.{minor.value}"


def require_gpu(needed_for: str, otherwise: str = "") -> str:
    if capability := compute_capability():
        return capability
    raise CannotRunError(
        f"{needed_for} needs an NVIDIA GPU, and this machine shows none",
        hint=f"a machine where nvidia-smi works and CUDA_VISIBLE_DEVICES hides nothing{otherwise}",
    )
