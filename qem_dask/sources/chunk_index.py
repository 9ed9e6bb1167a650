"""Which frames of a data set were ever written, and where their chunks lie.

HDF5 returns a fill value for a chunk that was never written, so this is asked before every read.
"""

import math
import threading
from contextlib import suppress
from functools import lru_cache

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format.encoding import Mask
from qem_dask.memory import HostArray
from qem_dask.sources.btree import LARGEST_GAP, ChunkIndex, read_chunk_index
from qem_dask.sources.dense import read_slots
from qem_dask.sources.framing import first_misframed_slot
from qem_dask.sources.hdf5 import HDF5_ERRORS, open_hdf5
from qem_dask.sources.shards import FrameArray, lists_chunks_truly
from qem_dask.sources.stored import Indices

_MOST_COUNTS_READ = 2**24


class _Pending:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.index: ChunkIndex | None = None


@lru_cache(maxsize=48)
def _pending(array: FrameArray, token: str) -> _Pending:
    return _Pending()


def cached_index(array: FrameArray, token: str) -> ChunkIndex:
    """Built once for each reader's `token`, however many threads ask."""
    pending = _pending(array, token)
    with pending.lock:
        if pending.index is None:
            pending.index = _packed_index(array) if array.kernels_decode else _written_index(array)
        return pending.index


def _packed_index(array: FrameArray) -> ChunkIndex:
    if index := read_chunk_index(array):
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
    if not inside.all() or np.count_nonzero(index.written) != len(origins):
        return None
    gaps = (index.addresses[1:] - index.addresses[:-1] - index.sizes[:-1]).view(np.uint64)
    return index._replace(is_orderly=bool(index.packed.all() and gaps.max(initial=0) <= LARGEST_GAP))


def _empty_index(slots: int, addressed: int) -> ChunkIndex:
    flags = np.zeros((2, slots), bool)
    return ChunkIndex(flags[0], flags[1], np.zeros(addressed, np.int64), np.zeros(addressed, np.int64))


def _written_index(array: FrameArray) -> ChunkIndex:
    index = _empty_index(array.slots, 0)
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        index.written[:] = _allocated(array, dataset)
        if not array.allocates_by_frame:
            _drop_trailing_fill(array, dataset, index.written)
    return index


def _allocated(array: FrameArray, dataset: h5py.Dataset) -> Mask | bool:
    if array.chunks is None:
        return bool(dataset.id.get_storage_size())
    grid = tuple(-(-size // chunk) for size, chunk in zip(array.shape, array.chunks, strict=True))
    if dataset.id.get_num_chunks() == math.prod(grid):
        return True
    present = np.zeros(grid, bool)
    if lists_chunks_truly(dataset):
        present[tuple((_listed_chunks(dataset)[0] // array.chunks).T)] = True
    else:
        for cell in np.ndindex(grid):
            with suppress(*HDF5_ERRORS):
                dataset.id.read_direct_chunk(tuple(np.multiply(cell, array.chunks).tolist()))
                present[cell] = True
    cells = [np.arange(size) // chunk for size, chunk in zip(array.shape[:-2], array.chunks, strict=False)]
    allocated: Mask = np.asarray(present.all(axis=(-2, -1)))[np.ix_(*cells)].ravel()
    return allocated


def _drop_trailing_fill(array: FrameArray, dataset: h5py.Dataset, written: Mask) -> None:
    """Where frames share their storage, those after an abort show only by holding the fill value.

    Zeros are also what a dark frame holds, so they count only just before chunks that are missing.
    """
    fill = np.full(1, dataset.fillvalue, array.dtype).view(f"u{array.dtype.itemsize}")
    if written.all() and not fill.any():
        return
    stop, count = written.size if written.all() else int(written.argmin()), 1
    pixels = math.prod(array.detector)
    while stop:
        slots = np.arange(max(stop - count, 0), stop)
        if first_misframed_slot(array, dataset, slots) is not None:
            return  # reading those frames will say so
        frames = np.empty((slots.size, pixels), array.dtype)
        read_slots(dataset.__getitem__, array.shape, slots, frames)
        real = slots[(frames.view(fill.dtype) != fill).any(axis=1)]
        written[real[-1] + 1 if real.size else slots[0] : stop] = False
        stop, count = 0 if real.size else int(slots[0]), min(2 * count, _MOST_COUNTS_READ // pixels)
