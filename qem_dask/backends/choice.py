"""Finding the backends that work in this process."""

import itertools
import os
import shutil
import sys
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.backends.base import Backend, Block
from qem_dask.backends.cpu import CpuBackend
from qem_dask.backends.reference import ReferenceBackend
from qem_dask.errors import UsageError, WorkerError
from qem_dask.text import reason

# "portable" and "reference" are for tests.
_HOST_BACKENDS = ("cpu", "portable", "reference")
_lock = threading.RLock()
_turns = itertools.count()
_started: list[Backend] = []


class Choice(NamedTuple):
    name: str
    gpus: int = 0
    warning: str | None = None


def check_backend_name(name: str) -> None:
    if name not in ("auto", "cuda", *_HOST_BACKENDS):
        raise UsageError(f"There is no backend {name!r}. Choose auto, cuda or cpu.")


def choose_backend(name: str) -> Choice:
    """Settle `auto`, and refuse `cuda` where it cannot work."""
    check_backend_name(name)
    if name in _HOST_BACKENDS:
        return Choice(name)
    with _lock:
        gpus, problem = _start_gpus()
    if gpus:
        return Choice("cuda", len(gpus))
    if name == "cuda":
        raise WorkerError(f"The cuda backend cannot run: {problem or 'no GPU was found'}. Use --backend cpu.")
    return Choice("cpu", warning=problem and f"A GPU is present but unusable: {problem}. Using the CPU.")


def get_backend(name: str, *, any_gpu: bool = False) -> Backend:
    """The backend for a name. It has CuPy's current GPU or, with `any_gpu`, each in turn."""
    choice = choose_backend(name)
    with _lock:
        if not choice.gpus:
            return _host_backend(choice.name)
        gpus = _start_gpus()[0]
    if any_gpu:
        return list(gpus.values())[next(_turns) % len(gpus)]
    import cupy

    return gpus.get(cupy.cuda.runtime.getDevice(), next(iter(gpus.values())))


def release_backends(*, host: bool) -> None:
    for backend in _started:
        backend.release(host=host)


@cache
def _host_backend(name: str) -> Backend:
    _started.append(ReferenceBackend() if name == "reference" else CpuBackend(portable=name == "portable"))
    return _started[-1]


def _gpu_is_present() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


@cache
def _start_gpus() -> tuple[dict[int, Backend], str | None]:
    """The GPUs that pass a self-test, or why a GPU that is present does not."""
    if not _gpu_is_present():
        return {}, None
    try:
        import cupy

        from qem_dask.backends.cuda.backend import CudaBackend

        # A dask-cuda worker sees every GPU of its host, but owns only the first.
        count = 1 if "dask_cuda" in sys.modules else cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        return {}, "CuPy is not installed (pip install 'qem-dask[cuda12]' or 'qem-dask[cuda13]')"
    except Exception as error:  # CuPy and the driver raise many kinds
        return {}, reason(error).strip()
    problem = None
    gpus: dict[int, Backend] = {}
    for index in range(count):
        try:
            gpus[index] = _self_tested(CudaBackend(index))
        except Exception as error:
            problem = reason(error).strip()
    _started.extend(gpus.values())
    return gpus, problem


def _self_tested(backend: Backend) -> Backend:
    values = (np.arange(40 * 6).reshape(40, 6) % np.array([1, 2, 5, 31, 47, 240])).astype(np.uint16)
    with backend.working(0):
        (streams,), _ = backend.encode(backend.upload(values), None)
        decoded = backend.download(backend.decode_streams([Block(streams, 0, 6, 0, 40)]))
    if not np.array_equal(decoded, values):
        raise WorkerError("it failed a self-test")
    return backend
