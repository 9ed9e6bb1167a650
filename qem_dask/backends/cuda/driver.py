"""Asking NVIDIA's driver about its GPUs without CuPy, to tell the user which CuPy to install."""

import ctypes
import sys
from typing import NamedTuple

from qem_dask.util.extras import has_package

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_OLDEST_UNDER_CUDA_13 = (7, 5)


class _Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # the newest that its driver runs


def describe_gpus() -> list[str]:
    """Describe each GPU and its driver in a line, for `doctor`."""
    lines = []
    for name, _, (major, minor) in _gpus():
        remark = ", which is too old: update it" if major < 12 else ""
        lines.append(f"{name}, with a driver for CUDA {major}.{minor}{remark}")
    return lines


def matching_extra() -> str:
    """Return the pip extra whose CuPy suits the GPUs. An installed CuPy is kept if it can run."""
    gpus = _gpus()
    runs_13 = all(gpu.cuda[0] >= 13 and gpu.capability >= _OLDEST_UNDER_CUDA_13 for gpu in gpus)
    if runs_13 and not has_package("cupy-cuda12x") and (gpus or has_package("cupy-cuda13x")):
        return "cuda13"
    return "cuda12"


def _gpus() -> list[_Gpu]:
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return []

    def number(function: str, *arguments: int) -> int:
        """Call a driver function that writes one int. Return 0 if it fails, as without a GPU."""
        result = ctypes.c_int(0)
        getattr(driver, function)(ctypes.byref(result), *arguments)
        return result.value

    driver.cuInit(0)
    version = number("cuDriverGetVersion")
    gpus = []
    for index in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(_Gpu(name.value.decode(errors="replace"), (major, minor), divmod(version // 10, 100)))
    return gpus
