"""Which frames of a data set were ever written, and where their chunks lie.

HDF5 returns a fill value for a chunk that was never written, so this is asked before every read.

h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. So we read the index
that Dectris files have, a version 1 B-tree, ourselves, and ask h5py about anything unexpected.
"""

import math
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask import _native
from qem_dask.errors import SourceError
from qem_dask.sources.arrays import read_slots
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.sources.hdf5.shards import FrameArray, first_misframed_slot, lists_chunks_truly
from qem_dask.support.memory import HostArray, Indices, Mask
from qem_dask.support.system import read_into

_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
_UNEXPECTED, _ORDERLY = 0, 2  # verdicts of kernels/cpu/btree.c
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_HEADER_READ, _MOST_HEADER_BLOCKS = 4096, 16
_MOST_COUNTS_READ = 2**24


class ChunkIndex(NamedTuple):
    """By slot. Only an array that the kernels decode has addresses and sizes."""

    written: Mask
    packed: Mask  # written with its filter applied
    addresses: Indices
    sizes: Indices
    is_orderly: bool = False  # every chunk is packed, and follows closely on the one before


def read_chunk_index(array: FrameArray) -> ChunkIndex | None:
    if array.header_address is None:
        return None
    flags, places = np.empty((2, array.slots), bool), np.empty((2, array.slots), np.int64)
    columns = (flags[0], flags[1], places[0], places[1])
    with array.file.opened() as descriptor:
        root = _btree_address(descriptor, array.header_address, len(array.shape))
        if root is None:
            return None
        shape = np.array(array.shape, np.uint64)
        verdict = _native.index_chunks(descriptor, root, array.file.size, LARGEST_GAP, shape, *columns)
    return None if verdict == _UNEXPECTED else ChunkIndex(*columns, verdict == _ORDERLY)


def _btree_address(descriptor: int, header_address: int, rank: int) -> int | None:
    try:
        for kind, content in _messages(descriptor, header_address):
            if kind == _LAYOUT_MESSAGE:
                version, layout, axes, address = struct.unpack_from("<BBBq", content)
                expected = (version, layout) == _CHUNKED_WITH_BTREE and axes == rank + 1
                return int(address) if expected and address > 0 else None
    except (struct.error, IndexError):
        pass
    return None


def _messages(descriptor: int, header_address: int) -> Iterator[tuple[int, bytes]]:
    """An object header's messages. Adding attributes can push any of them into a later block."""
    header = _read_block(descriptor, header_address)
    start, stop, prefix = _message_area(header)
    frame = 4 if header.startswith(b"OHDR") else 0  # a signature before a later block, a checksum after
    blocks = [header[start:stop]]
    for block in blocks:
        at = 0
        while at + prefix.size <= len(block):
            kind, size, _ = prefix.unpack_from(block, at)
            at += prefix.size + size
            yield kind, block[at - size : at]
            if kind == _CONTINUATION_MESSAGE and len(blocks) < _MOST_HEADER_BLOCKS:
                address, length = struct.unpack_from("<qq", block, at - size)
                blocks.append(_read_block(descriptor, max(address, 0))[frame : length - frame])


def _read_block(descriptor: int, address: int) -> bytes:
    buffer = np.empty(_HEADER_READ, np.uint8)
    return buffer[: read_into(descriptor, buffer, address)].tobytes()


def _message_area(header: bytes) -> tuple[int, int, struct.Struct]:
    """Where an object header's first messages start and stop, and the prefix of each."""
    if header.startswith(b"OHDR\x02"):
        flags = header[5]
        has_times, has_limits, has_order = flags & 0x20, flags & 0x10, flags & 0x04
        at = 6 + (16 if has_times else 0) + (4 if has_limits else 0)
        start = at + (1 << (flags & 3))
        size = int.from_bytes(header[at:start], "little")
        return start, start + size, struct.Struct("<BHB2x" if has_order else "<BHB")
    size = int.from_bytes(header[8:12], "little") if header[0] == 1 else 0
    return 16, 16 + size, struct.Struct("<HHB3x")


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
