"""Which frames of a data set were ever written, and where their chunks lie.

HDF5 returns a fill value for a chunk that was never written, so this is asked before every read.

h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. So we read the index
that Dectris files have, a version 1 B-tree, ourselves, and ask h5py about anything unexpected.
"""

import itertools
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask import _native
from qem_dask.errors import SourceError
from qem_dask.sources.hdf5.checked import CheckedDataset, UnreadableChunkError
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.sources.hdf5.shards import FrameArray, lists_chunks_truly
from qem_dask.sources.stored import read_slots
from qem_dask.storage.system import read_into
from qem_dask.util.memory import Indices, Mask, runs_in

_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
_UNEXPECTED, _DISORDERLY, _ORDERLY, _DAMAGED = range(4)  # verdicts of kernels/cpu/btree.c
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_HEADER_READ, _MOST_HEADER_BLOCKS = 4096, 16
_MOST_COUNTS_READ = 2**24
_MOST_MISSES = 10_000


class ChunkIndex(NamedTuple):
    """By slot. Only an array that the kernels decode has addresses and sizes."""

    written: Mask
    packed: Mask  # written with its filter applied
    addresses: Indices
    sizes: Indices
    is_orderly: bool = False  # every chunk is packed, and follows closely on the one before


def read_chunk_index(array: FrameArray) -> ChunkIndex | None:
    if array.header_address is None or array.has_few_bytes:
        return None
    flags, places = np.empty((2, array.slots), bool), np.empty((2, array.slots), np.int64)
    columns = (flags[0], flags[1], places[0], places[1])
    with array.file.opened() as descriptor:
        root = _btree_address(descriptor, array.header_address, len(array.shape))
        if root is None:
            return None
        shape = np.array(array.shape, np.uint64)
        verdict = _native.index_chunks(descriptor, root, array.file.size, LARGEST_GAP, shape, *columns)
    if verdict == _DAMAGED:
        raise _bad_index(array, "its entries contradict each other, or the array's shape")
    if verdict == _DISORDERLY:
        _check_extents(array, *places[:, flags[0]])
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
            pending.index = read_chunk_index(array) or _index_through_h5py(array)
        return pending.index


def _bad_index(array: FrameArray, problem: str) -> SourceError:
    array.file.check_unchanged()
    return SourceError(
        f"{array.file.path} is damaged or truncated: in its chunk index, {problem}. "
        "Copy it again from where it was recorded."
    )


def _index_through_h5py(array: FrameArray) -> ChunkIndex:
    flags, nowhere = np.zeros((2, array.slots), bool), np.zeros(0, np.int64)
    index = ChunkIndex(flags[0], flags[1], nowhere, nowhere)
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        if array.chunks is None:
            index.written[:] = dataset.id.get_storage_size()
        elif not lists_chunks_truly(dataset):
            index.written[:] = _whole_frames(array, array.chunks, _cells_found(dataset))
        else:
            cells, skipped, addresses, sizes = _listed_chunks(array, dataset)
            if array.kernels_decode:  # then each cell is a slot
                index.written[cells], index.packed[cells] = True, skipped == 0
                places = np.zeros((2, cells.max(initial=-1) + 1), np.int64)
                places[:, cells] = addresses, sizes
                gaps = (addresses[1:] - addresses[:-1] - sizes[:-1]).view(np.uint64)
                is_orderly = bool(index.packed.all() and gaps.max(initial=0) <= LARGEST_GAP)
                return index._replace(addresses=places[0], sizes=places[1], is_orderly=is_orderly)
            index.written[:] = _whole_frames(array, array.chunks, cells)
        if not array.allocates_by_frame:
            _drop_trailing_fill(array, dataset, index.written)
    return index


def _grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // length) for size, length in zip(shape, chunks, strict=True))


def _listed_chunks(array: FrameArray, dataset: h5py.Dataset) -> tuple[Indices, Indices, Indices, Indices]:
    """Rising cells of the grid of chunks, with their skipped filters, addresses and sizes."""
    rows: list[tuple[int, ...]] = []

    def note(chunk: Any) -> bool | None:
        rows.append((*chunk[0], *chunk[1:]))
        return len(rows) > array.file.size or None  # a damaged tree may have no end

    dataset.id.chunk_iter(note)
    table = np.array(rows, np.uint64).astype(np.int64).reshape(-1, dataset.ndim + 3)
    origins, chunks, grid = table[:, :-3], dataset.chunks, _grid(array.shape, dataset.chunks)
    inside = ((origins >= 0) & (origins < array.shape)).all(axis=1)
    cells = np.ravel_multi_index(tuple((origins[inside] // chunks).T), grid)
    distinct, order = np.unique(cells, return_index=True)
    if distinct.size < len(table):
        problem = "a chunk is listed twice, or outside the array"
        if missing := runs_in(~_whole_frames(array, chunks, distinct)):
            problem += f", and its frame {missing[0].start} is missing"
        raise _bad_index(array, problem)
    skipped, addresses, sizes = np.ascontiguousarray(table[order, -3:].T)
    _check_extents(array, addresses, sizes)
    CheckedDataset(dataset).check_listed_sizes(sizes)
    return distinct, skipped, addresses, sizes


def _check_extents(array: FrameArray, addresses: Indices, sizes: Indices) -> None:
    order = np.argsort(addresses)
    room = np.diff(addresses[order], append=array.file.size)
    if ((addresses < 0) | (sizes <= 0)).any() or (sizes[order] > room).any():
        raise _bad_index(array, "chunks overlap, or lie outside the file")


def _cells_found(dataset: h5py.Dataset) -> Indices:
    """By asking for each. After many misses, the rest count as never written."""
    cells, grid, found = list[int](), _grid(dataset.shape, dataset.chunks), dataset.id.get_num_chunks()
    if found == math.prod(grid):
        return np.arange(found)
    starts = (range(0, size, length) for size, length in zip(dataset.shape, dataset.chunks, strict=True))
    for cell, origin in enumerate(itertools.product(*starts)):
        if len(cells) == found or cell - len(cells) > found + _MOST_MISSES:
            break
        with suppress(*HDF5_ERRORS):
            dataset.id.read_direct_chunk(origin)
            cells.append(cell)
    return np.array(cells, np.int64)


def _whole_frames(array: FrameArray, chunks: tuple[int, ...], cells: Indices) -> Mask:
    """By slot: whether all of a frame's chunks are among these distinct cells."""
    grid = _grid(array.shape, chunks)
    leading, counts = np.unique(cells // math.prod(grid[-2:]), return_counts=True)
    whole = np.zeros(grid[:-2], bool)
    whole.flat[leading[counts == math.prod(grid[-2:])]] = True
    for axis, (size, length) in enumerate(zip(array.shape[:-2], chunks, strict=False)):
        if length > 1:
            whole = whole.repeat(min(length, size), axis)[(*[slice(None)] * axis, slice(size))]
    return whole.ravel()


def _drop_trailing_fill(array: FrameArray, dataset: h5py.Dataset, written: Mask) -> None:
    """Where frames share their storage, those after an abort show only by holding the fill value.

    Zeros are also what a dark frame holds, so they count only just before chunks that are missing.
    """
    fill = np.full(1, dataset.fillvalue, array.dtype).view(f"u{array.dtype.itemsize}")
    if written.all() and not fill.any():
        return
    stop, count = written.size if written.all() else int(written.argmin()), 1
    pixels, checked = math.prod(array.detector), CheckedDataset(dataset)
    while stop:
        slots = np.arange(max(stop - count, 0), stop)
        frames = np.empty((slots.size, pixels), array.dtype)
        try:
            read_slots(checked, slots, frames)
        except UnreadableChunkError:
            return  # reading those frames will say so
        real = slots[(frames.view(fill.dtype) != fill).any(axis=1)]
        written[real[-1] + 1 if real.size else slots[0] : stop] = False
        stop, count = 0 if real.size else int(slots[0]), min(2 * count, _MOST_COUNTS_READ // pixels + 1)
