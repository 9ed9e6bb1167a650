"""Collecting frames from a store into one array, on the host or the GPU."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from qem_dask.backends.base import Array, Backend
from qem_dask.memory import MIB, aligned_bytes
from qem_dask.reading.stores import Destination, Store
from qem_dask.sources.stored import Indices
from qem_dask.system import usable_cores

_Result = TypeVar("_Result")
_STAGING_BYTES = 32 * MIB


def side_by_side(
    backend: Backend, jobs: Sequence[Callable[[], _Result]], threads: int | None = None
) -> list[_Result]:
    """Run jobs in this process, outside Dask."""
    if len(jobs) < 2 or threads == 1:
        return [job() for job in jobs]
    if backend.name == "cuda":
        return backend.run_all(jobs, _STAGING_BYTES)
    with ThreadPoolExecutor(threads or usable_cores(), "qem-read") as pool:
        return list(pool.map(lambda job: job(), jobs))


def fetch(
    store: Store,
    backend: Backend,
    positions: Indices,
    pixels: Indices | None,
    *,
    device: bool = False,
    threads: int | None = None,
) -> Array:
    """Positions x pixels. With `device`, a CuPy array from the caller's own pool."""
    shape = (positions.size, store.valid.size if pixels is None else pixels.size)
    if device:
        with backend.xp.cuda.Device(getattr(backend, "index", None)):
            result = backend.xp.empty(shape, store.dtype)
            # The block may still be in use by work queued on the caller's stream.
            backend.xp.cuda.get_current_stream().synchronize()
    else:
        result = aligned_bytes(math.prod(shape) * store.dtype.itemsize).view(store.dtype).reshape(shape)
    if result.size:
        side_by_side(
            backend, store.readers(backend, positions, pixels, Destination(backend, result)), threads
        )
    return result
