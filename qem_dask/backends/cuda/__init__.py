"""NVIDIA GPUs, through CuPy, which only the other modules here import."""

import os
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from qem_dask.backends import Kind
from qem_dask.errors import WorkerError

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Kernels


_INCLUDE = re.compile(r'^#include "(\.\./)?(.+)"$', re.MULTILINE)


def _find(asked: str) -> range:
    has_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return range(0)
    try:
        import cupy
    except ModuleNotFoundError:
        raise WorkerError(
            "CuPy is not installed (pip install 'qem-dask[cuda12]' or 'qem-dask[cuda13]')"
        ) from None
    # A dask-cuda worker sees every GPU of its host, but owns only the first.
    return range(1 if "dask_cuda" in sys.modules else cupy.cuda.runtime.getDeviceCount())


def _start(index: int) -> "Kernels":
    from qem_dask.backends.cuda.kernels import CudaKernels

    return CudaKernels(index)


KIND = Kind(("cuda",), 10, _find, _start, gives_arrays=True)


def cuda_source() -> str:
    """Every .cu file, with its headers inlined: CuPy's cache does not notice changed includes."""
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
