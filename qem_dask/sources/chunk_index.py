"""Which frames of a data set were ever written, and where their chunks lie.

HDF5 returns a fill value for a chunk that was never written, so this is asked before every read.
"""

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format.encoding import Mask
from qem_dask.memory import HostArray
from qem_dask.sources.btree import read_chunk_index
from qem_dask.sources.hdf5 import open_hdf5
from qem_dask.sources.shards import FrameArray
from qem_dask.sources.stored import Indices


class ChunkIndex(NamedTuple):
    """By slot. Only an array that the kernels decode has addresses and sizes."""

    written: Mask
    packed: Mask  # written with its filter applied
    addresses: Indices
    sizes: Indices


class _Pending:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.index: ChunkIndex | None = None


@lru_cache(maxsize=48)
def _pending(array: FrameArray, run: str) -> _Pending:
    return _Pending()


def cached_index(array: FrameArray, run: str) -> ChunkIndex:
    """Built once for each `run`, however many threads ask."""
    pending = _pending(array, run)
    with pending.lock:
        if pending.index is None:
            pending.index = _packed_index(array) if array.kernels_decode else _written_index(array)
        return pending.index


def _packed_index(array: FrameArray) -> ChunkIndex:
    if array.header_address is not None:
        with array.file.opened() as descriptor:
            entries = read_chunk_index(descriptor, array.header_address, len(array.shape), array.slots)
        if entries is not None:
            index = _by_slot(
                array, entries["origin"], entries["skipped"], entries["address"], entries["size"]
            )
            if index:
                return index
    with open_hdf5(array.file.path) as file:
        index = _by_slot(array, *_listed_chunks(file[array.name]))
    if not index:
        raise SourceError(
            f"{array.file.path} is truncated or damaged: its index lists chunks that it does not hold. "
            "Copy it again from where it was recorded."
        )
    return index


def _listed_chunks(dataset: h5py.Dataset) -> tuple[Indices, Indices, Indices, Indices]:
    """Origins, skipped filters, addresses and sizes, as h5py lists them."""
    rows: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: rows.append((*chunk[0], *chunk[1:])))
    table = np.array(rows, np.uint64).astype(np.int64).reshape(-1, dataset.ndim + 3)
    return table[:, :-3], table[:, -3], table[:, -2], table[:, -1]


def _by_slot(
    array: FrameArray, origins: HostArray, skipped: HostArray, addresses: HostArray, sizes: HostArray
) -> ChunkIndex | None:
    """None unless each chunk is one frame of the array, listed once, inside the file."""
    try:
        slots = np.ravel_multi_index(tuple(origins.T), (*array.shape[:-2], 1, 1))
    except ValueError:
        return None
    index = _empty_index(array.slots, array.slots)
    index.written[slots] = True
    index.packed[slots] = skipped == 0
    index.addresses[slots], index.sizes[slots] = addresses, sizes
    inside = (index.addresses >= 0) & (index.sizes >= 0) & (index.sizes <= array.file.size - index.addresses)
    return index if inside.all() and np.count_nonzero(index.written) == len(origins) else None


def _empty_index(slots: int, addressed: int) -> ChunkIndex:
    flags = np.zeros((2, slots), bool)
    return ChunkIndex(flags[0], flags[1], np.zeros(addressed, np.int64), np.zeros(addressed, np.int64))


def _written_index(array: FrameArray) -> ChunkIndex:
    index = _empty_index(array.slots, 0)
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        if array.chunks is None:
            index.written[:] = dataset.id.get_storage_size() > 0
            return index
        grid = tuple(-(-size // chunk) for size, chunk in zip(array.shape, array.chunks, strict=True))
        if dataset.id.get_num_chunks() == math.prod(grid):
            index.written[:] = True
            return index
        present = np.zeros(grid, bool)
        present[tuple((_listed_chunks(dataset)[0] // array.chunks).T)] = True
    cells = [np.arange(size) // chunk for size, chunk in zip(array.shape[:-2], array.chunks, strict=False)]
    index.written[:] = np.asarray(present.all(axis=(-2, -1)))[np.ix_(*cells)].ravel()
    return index
