"""What NVIDIA's driver says of itself and its GPUs, without CuPy, and so which CuPy to install."""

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
    return [
        f"{name}, with a driver for CUDA {major}.{minor}" + (", which is too old: update it" * (major < 12))
        for name, _, (major, minor) in _gpus()
    ]


def matching_extra() -> str:
    """A CuPy that is installed stays, if it can run."""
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
        """0 if the call fails, as all do where there is no GPU."""
        result = ctypes.c_int(0)
        getattr(driver, function)(ctypes.byref(result), *arguments)
        return result.value

    driver.cuInit(0)
    version, gpus = number("cuDriverGetVersion"), []
    for index in range(number("cuDeviceGetCount")):
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(_Gpu(name.value.decode(errors="replace"), (major, minor), divmod(version // 10, 100)))
    return gpus
