"""The backend for NVIDIA GPUs. It uses CuPy, which is imported only when such a GPU is present."""

import ctypes
import os
import re
import shutil
import sys
from contextlib import suppress
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from qem_dask.backends import Kind
from qem_dask.backends.cuda.driver import DRIVER, describe_gpus, matching_extra
from qem_dask.errors import WorkerError
from qem_dask.util.extras import extra_line

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Kernels


_INCLUDE = re.compile(r'^#include "(\.\./)?(.+)"$', re.MULTILINE)


def _find(asked: str) -> range:
    """List the indices of the GPUs that this process may use."""
    has_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return range(0)
    try:
        import cupy
    except ModuleNotFoundError:
        raise WorkerError(f"CuPy is not installed ({extra_line(matching_extra())})") from None
    # A dask-cuda worker sees every GPU of its host, but owns only the first.
    return range(1 if "dask_cuda" in sys.modules else cupy.cuda.runtime.getDeviceCount())


def _wake() -> None:
    """Create the first GPU's context, which takes half a second, so that CuPy finds it ready."""
    with suppress(OSError):
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and find_spec("cupy"):
            driver = ctypes.CDLL(DRIVER)
            if not driver.cuInit(0):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def _start(index: int) -> "Kernels":
    from qem_dask.backends.cuda.kernels import CudaKernels

    return CudaKernels(index)


def _extra() -> str | None:
    return None if sys.platform == "darwin" else matching_extra()


KIND = Kind(("cuda",), 10, _find, _start, gives_arrays=True, wake=_wake, describe=describe_gpus, extra=_extra)


def cuda_source() -> str:
    """Return every .cu file as one text, with headers inlined: CuPy's cache ignores changed includes."""
    root = files("qem_dask.kernels")
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        folder = root / "cuda" if name.endswith((".cu", ".cuh")) else root
        return _INCLUDE.sub(lambda match: expand(match[2]), (folder / name).read_text())

    names = sorted(file.name for file in (root / "cuda").iterdir())
    return "".join(expand(name) for name in names if name.endswith(".cu"))
