"""Read frames from shards: how a shard is stored, where its chunks lie, and their bytes.

HDF5 returns a fill value for a chunk that was never written, so every read consults the chunk index first.
"""

import itertools
import math
import struct
import threading
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask import _native
from qem_dask.backends.frames import RawFrames
from qem_dask.codecs.constants import (
    BITSHUFFLE_DEFAULT_BLOCK_BYTES,
    BITSHUFFLE_HEADER_BYTES,
    INDEX_DAMAGED,
    INDEX_DISORDERLY,
    INDEX_ORDERLY,
    INDEX_UNEXPECTED,
)
from qem_dask.codecs.kernels import PackedFrames
from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.sources.hdf5.checked import BITSHUFFLE_LZ4, CheckedDataset, UnreadableChunkError, can_unfilter
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, Location, open_hdf5
from qem_dask.sources.source import Reader, counts_type, serpentine_order
from qem_dask.sources.stored import read_slots
from qem_dask.storage.files import SourceFile
from qem_dask.storage.system import read_into
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, Mask, as_indices, new_table, runs_in
from qem_dask.util.text import ranges_text

_BLOCK_SIZE_FIELD = np.arange(8, BITSHUFFLE_HEADER_BYTES)  # of a chunk's header
ALLOW_INCOMPLETE_HINT = (
    "If the run was aborted, convert --allow-incomplete keeps the whole scan rows before the gap."
)
_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_HEADER_READ = 4096
_MOST_HEADER_BLOCKS = 16
_MOST_COUNTS_READ = 2**24
_MOST_MISSES = 10_000


class FrameArray(NamedTuple):
    """A data set whose last two axes are frames, and how it is stored.

    A frame's *slot* is its flat index along all the other axes.
    """

    file: SourceFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as readers give it
    chunks: tuple[int, ...] | None
    storage: str  # in words
    allocates_by_frame: bool  # then the chunk index tells exactly which frames were written
    kernels_decode: bool
    needs_plugin: bool
    header_address: int | None  # of its object header, where our index reader can use it

    @property
    def location(self) -> Location:
        return Location(self.file.path, self.name.lstrip("/"))

    @property
    def slots(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def has_few_bytes(self) -> bool:
        """True if the file is too small to hold a B-tree entry for each frame."""
        return self.slots * 48 > self.file.size

    @property
    def storage_text(self) -> str:
        if self.kernels_decode:
            return f"{self.storage}, decoded by the kernels"
        return f"{self.storage}, decoded {'by h5py' if self.needs_plugin else 'on the CPU'}"

    @property
    def detector(self) -> tuple[int, int]:
        return self.shape[-2], self.shape[-1]


class Shard(NamedTuple):
    """A run of frames in one array: frame `first + i` of the acquisition is slot `slot + i * stride`."""

    array: FrameArray
    first: int
    frames: int
    slot: int = 0
    stride: int = 1

    @property
    def stop(self) -> int:
        return self.first + self.frames


def describe_array(file: SourceFile, opened: h5py.File, dataset: h5py.Dataset) -> FrameArray:
    """Find out how a data set of frames is stored, and refuse one that cannot be read safely."""
    path, settings = dataset.name, dataset.id.get_create_plist()
    if settings.get_external_count():
        raise SourceError(
            f"{file.path}: {path} keeps its data in raw files outside HDF5, where missing data "
            "cannot be told from zeros. Copy it into the file with h5repack."
        )
    checked = CheckedDataset(dataset)
    for code, _, _, filter_name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{file.path} needs HDF5 filter {code} ({filter_name.decode(errors='replace')}), which is "
                "not installed. Install its plugin, or rewrite the file with h5repack."
            )
    names = [each.name for each in checked.filters]
    shape, dtype, chunks = checked.shape, checked.dtype, checked.chunks
    creation = opened.id.get_create_plist()
    allocates_by_frame = (
        chunks is not None
        and math.prod(chunks[:-2]) == 1
        and settings.get_alloc_time() == h5py.h5d.ALLOC_TIME_INCR
    )
    kernels_decode = (
        names == [BITSHUFFLE_LZ4]
        and allocates_by_frame
        and has_reliable_chunk_list(dataset)
        and chunks[-2:] == shape[-2:]
        and dtype.kind != "b"
        and dtype.itemsize in (1, 2, 4)
        and dataset.id.get_type().equal(h5py.h5t.py_create(dtype.newbyteorder("<")))
        and not creation.get_userblock()
    )
    address = None
    if kernels_decode and creation.get_sizes() == (8, 8):
        # h5o.get_info has the address too, but walks the whole chunk index on the way.
        address = opened.id.links.get_info(path.encode()).u
    storage = "+".join(names) or ("uncompressed" if chunks else "contiguous")
    return FrameArray(
        file,
        path,
        shape,
        counts_type(dtype),
        chunks,
        storage,
        allocates_by_frame,
        kernels_decode,
        not can_unfilter(checked.filters, checked.chunk_bytes),
        address,
    )


def has_reliable_chunk_list(dataset: h5py.Dataset) -> bool:
    """Tell whether HDF5's list of this data set's chunks can be trusted.

    HDF5 (2.0 included) may list chunks at wrong places if the one unlimited axis is not the first.
    """
    limits = dataset.maxshape
    return limits[0] is None or limits.count(None) != 1


class Gap(NamedTuple):
    """A place where frames are missing. An aborted run can be converted up to its first gap."""

    frame: int
    problem: str
    is_damage: bool = False  # something is there, but wrong, so waiting will not bring those frames

    @classmethod
    def from_error(cls, frame: int, error: SourceError) -> "Gap":
        return cls(frame, str(error), is_damage=not isinstance(error, IncompleteSourceError))


class ChunkIndex(NamedTuple):
    """What is stored for each slot of an array. Only an array that the kernels decode has addresses."""

    written: Mask
    packed: Mask  # written with its filter applied
    addresses: Indices
    sizes: Indices
    is_orderly: bool = False  # every chunk is packed, and follows closely on the one before


# Reading frames


class _ShardRequest(NamedTuple):
    """The `slots` to read from one shard, and the `rows` of the result that they fill."""

    shard: Shard
    slots: Indices
    rows: Indices

    def only(self, chosen: HostArray) -> "_ShardRequest":
        return _ShardRequest(self.shard, self.slots[chosen], self.rows[chosen])

    def damage(self, slot: int) -> SourceError:
        """Make the error for a slot whose data is bad, unless the file has changed."""
        self.shard.array.file.check_unchanged()
        frame = (slot - self.shard.slot) // self.shard.stride
        return SourceError(
            f"{self.shard.array.file.path} is damaged: its frame {frame} (frame {self.shard.first + frame} "
            f"of the scan) has bad {self.shard.array.storage} data. "
            "Copy it again from where it was recorded."
        )


class ShardReader(Reader):
    """Reads an acquisition's frames from its shards."""

    def __init__(
        self, shards: Sequence[Shard], serpentine_columns: int | None = None, token: str = ""
    ) -> None:
        """Take the shards in order. `serpentine_columns` is set if every other row was recorded backwards."""
        self.shards, self.serpentine_columns = tuple(shards), serpentine_columns
        self.token = token or uuid.uuid4().hex  # no index outlives its run
        if shards:
            self.dtype, self.pixels = shards[0].array.dtype, math.prod(shards[0].array.detector)
            self.frames_per_chunk = math.prod((shards[0].array.chunks or ())[:-2])

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        """Read frames. Bitshuffle+LZ4 chunks stay packed, for the kernels; any other kind is decoded here."""
        if isinstance(positions, range) and (packed := self._read_orderly(positions, allocate)):
            return RawFrames(positions, self.pixels, self.dtype, None, packed)
        dense, packed = None, []
        for request in self._requests(as_indices(positions)):
            index = self._index_of_written(request)
            is_packed = index.packed[request.slots]
            if is_packed.any():
                packed += _read_packed(request.only(is_packed), index, allocate)
            if not is_packed.all():
                if dense is None:
                    dense = new_table(allocate, len(positions), self.pixels, self.dtype)
                _read_dense(request.only(~is_packed), dense)
        return RawFrames(positions, self.pixels, self.dtype, dense, packed)

    def boundaries(self) -> list[int]:
        return [shard.first for shard in self.shards]

    def middle_frames(self) -> dict[Path, int]:
        return {shard.array.file.path: shard.first + shard.frames // 2 for shard in self.shards}

    def part(self, frames: range) -> "ShardReader":
        margin = self.serpentine_columns or 0
        low, high = np.searchsorted(self._stops, [frames.start - margin, frames.stop - 1 + margin], "right")
        return ShardReader(self.shards[low : high + 1], self.serpentine_columns, self.token)

    def stored_bytes(self, frames: int) -> int:
        dense, array = self.pixels * self.dtype.itemsize, self.shards[0].array
        return frames * (min(dense, array.file.size // array.slots) if array.kernels_decode else 2 * dense)

    def check_unchanged(self) -> None:
        for file in {shard.array.file for shard in self.shards}:
            file.check_unchanged()

    def recorded_order(self, positions: Indices) -> Indices:
        return serpentine_order(positions, self.serpentine_columns)

    def unwritten_frames(self, shard: Shard) -> list[range]:
        """List the runs of a shard's frames that were never written, by their numbers in the scan."""
        written = cached_index(shard.array, self.token).written
        wanted = written[shard.slot :: shard.stride][: shard.frames]
        return [] if wanted.all() else runs_in(~wanted, shard.first)

    @cached_property
    def _stops(self) -> Indices:
        return np.array([shard.stop for shard in self.shards], np.int64)

    def _read_orderly(self, frames: range, allocate: Allocator) -> list[PackedFrames]:
        """Read frames that lie as a detector writes them. Returns nothing if they lie otherwise.

        This is the hot path. It makes hardly a NumPy call, since each would hand the GIL to another thread.
        """
        if self.serpentine_columns:
            return []
        stored = []
        for shard in self.shards[bisect_right(self.shards, frames.start, key=attrgetter("stop")) :]:
            if shard.first >= frames.stop:
                break
            first, stop = max(shard.first, frames.start), min(shard.stop, frames.stop)
            slots = range(shard.slot + first - shard.first, shard.slot + stop - shard.first)
            index = cached_index(shard.array, self.token)
            request = _ShardRequest(
                shard, _counting(slots), _counting(range(first - frames.start, stop - frames.start))
            )
            if shard.stride != 1 or not index.is_orderly:
                return []
            packed = _read_consecutive(request, index, allocate)
            if not packed:
                return []
            stored.append(packed)
        return stored

    def _requests(self, positions: Indices) -> Iterator[_ShardRequest]:
        frames = self.recorded_order(positions)
        owners = np.searchsorted(self._stops, frames, "right")
        for owner in np.flatnonzero(np.bincount(owners)):
            shard, rows = self.shards[owner], np.flatnonzero(owners == owner)
            yield _ShardRequest(shard, shard.slot + (frames[rows] - shard.first) * shard.stride, rows)

    def _index_of_written(self, request: _ShardRequest) -> ChunkIndex:
        index = cached_index(request.shard.array, self.token)
        if not index.written[request.slots].all():
            request.shard.array.file.check_unchanged()
            problem = never_written(request.shard, self.unwritten_frames(request.shard))
            raise IncompleteSourceError(problem, advice=ALLOW_INCOMPLETE_HINT)
        return index


def never_written(shard: Shard, frames: list[range]) -> str:
    noun, verb = ("frame", "was") if sum(map(len, frames)) == 1 else ("frames", "were")
    return f"{shard.array.file.path}: {noun} {ranges_text(frames)} of the scan {verb} never written."


def _read_packed(request: _ShardRequest, index: ChunkIndex, allocate: Allocator) -> Iterator[PackedFrames]:
    """Read chunks that lie anywhere in their file, and group them by their block size."""
    request = request.only(np.argsort(index.addresses[request.slots], kind="stable"))
    sizes = index.sizes[request.slots]
    data, starts = _read_extents(request, index.addresses[request.slots], sizes, allocate)
    if sizes.min() <= _BLOCK_SIZE_FIELD[-1]:
        raise request.damage(int(request.slots[sizes.argmin()]))
    block_sizes = data[starts[:, None] + _BLOCK_SIZE_FIELD].view(">u4").ravel()
    for block_bytes in set(block_sizes.tolist()):
        chosen = block_sizes == block_bytes
        yield _packed_frames(request.only(chosen), data, starts[chosen], sizes[chosen], block_bytes)


@lru_cache(maxsize=1)
def _small_numbers() -> Indices:
    return np.arange(2**16)


def _counting(numbers: range) -> Indices:
    """Give a range as an array, as a rule without allocating one."""
    known = _small_numbers()
    return known[numbers.start : numbers.stop] if numbers.stop <= known.size else as_indices(numbers)


def _read_consecutive(request: _ShardRequest, index: ChunkIndex, allocate: Allocator) -> PackedFrames | None:
    """Read consecutive slots of an orderly array at once. Returns None if their chunks' headers differ."""
    slots = slice(int(request.slots[0]), int(request.slots[-1]) + 1)
    addresses, sizes = index.addresses[slots], index.sizes[slots]
    data, starts = allocate(int(addresses[-1] + sizes[-1] - addresses[0])), np.empty(sizes.size, np.int64)
    with request.shard.array.file.opened() as descriptor:
        whole = read_into(descriptor, data, int(addresses[0])) == data.size
    if not whole or _native.rebase_chunks(data, addresses, starts) is not None:
        return None
    return _packed_frames(
        request, data, starts, sizes, int.from_bytes(data[8:BITSHUFFLE_HEADER_BYTES].data, "big")
    )


def _packed_frames(
    request: _ShardRequest, data: Bytes, starts: Indices, sizes: Indices, block_bytes: int
) -> PackedFrames:
    def damage(index: int) -> SourceError:
        return request.damage(int(request.slots[index]))

    block_bytes = block_bytes or BITSHUFFLE_DEFAULT_BLOCK_BYTES
    if block_bytes >= 2**31 or block_bytes % (8 * request.shard.array.dtype.itemsize):
        raise damage(0)
    return PackedFrames(data, starts, sizes, request.rows, block_bytes, damage)


def _read_extents(
    request: _ShardRequest, addresses: Indices, sizes: Indices, allocate: Allocator
) -> tuple[Bytes, Indices]:
    """Read chunks at rising addresses into one buffer. Returns the buffer, and each chunk's start in it."""
    ends = np.maximum.accumulate(addresses + sizes)
    starts_read = np.concatenate([[True], addresses[1:] - ends[:-1] > LARGEST_GAP])
    firsts = np.flatnonzero(starts_read)
    lengths = np.maximum.reduceat(ends, firsts) - addresses[firsts]
    places = np.cumsum(lengths) - lengths
    data = allocate(int(lengths.sum()))
    with request.shard.array.file.opened() as descriptor:
        for first, place, length in zip(firsts.tolist(), places.tolist(), lengths.tolist(), strict=True):
            if read_into(descriptor, data[place : place + length], int(addresses[first])) < length:
                raise request.damage(int(request.slots[first]))
    return data, addresses + (places - addresses[firsts])[np.cumsum(starts_read) - 1]


def _read_dense(request: _ShardRequest, frames: HostArray) -> None:
    array = request.shard.array
    with open_hdf5(array.file.path) as file:
        try:
            read_slots(CheckedDataset(file[array.name]), request.slots, frames, request.rows)
        except UnreadableChunkError as error:
            first = np.ravel_multi_index(error.origin[:-2], array.shape[:-2])
            raise request.damage(int(request.slots[request.slots >= first].min())) from None


# Reading the chunk index
#
# h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. So our own code
# reads the index that Dectris files have, a version 1 B-tree, and h5py is asked about any other.


def read_chunk_index(array: FrameArray) -> ChunkIndex | None:
    """Read a version 1 B-tree with our own code. Returns None if the array has any other index."""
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
    if verdict == INDEX_DAMAGED:
        raise _bad_index(array, "its entries contradict each other, or the array's shape")
    if verdict == INDEX_DISORDERLY:
        _check_extents(array, *places[:, flags[0]])
    return None if verdict == INDEX_UNEXPECTED else ChunkIndex(*columns, verdict == INDEX_ORDERLY)


def _btree_address(descriptor: int, header_address: int, rank: int) -> int | None:
    """Find the root of a data set's B-tree in its object header. Returns None if there is none."""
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
    """Yield the type and content of an object header's messages, in whichever block each lies."""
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
    """Give where an object header's first messages start and stop, and the layout of their prefix."""
    if header.startswith(b"OHDR\x02"):
        flags = header[5]
        has_times, has_limits, has_order = flags & 0x20, flags & 0x10, flags & 0x04
        at = 6 + (16 if has_times else 0) + (4 if has_limits else 0)
        start = at + (1 << (flags & 3))
        size = int.from_bytes(header[at:start], "little")
        return start, start + size, struct.Struct("<BHB2x" if has_order else "<BHB")
    size = int.from_bytes(header[8:12], "little") if header[0] == 1 else 0
    return 16, 16 + size, struct.Struct("<HHB3x")


class _IndexHolder:
    """Holds a chunk index, and the lock under which one thread builds it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.index: ChunkIndex | None = None


@lru_cache(maxsize=48)
def _index_holder(array: FrameArray, token: str) -> _IndexHolder:
    return _IndexHolder()


def cached_index(array: FrameArray, token: str) -> ChunkIndex:
    """Give an array's chunk index. It is built once for each reader's `token`, however many threads ask."""
    holder = _index_holder(array, token)
    with holder.lock:
        if holder.index is None:
            holder.index = read_chunk_index(array) or _index_through_h5py(array)
        return holder.index


def _bad_index(array: FrameArray, problem: str) -> SourceError:
    array.file.check_unchanged()
    return SourceError(
        f"{array.file.path} is damaged or truncated: in its chunk index, {problem}. "
        "Copy it again from where it was recorded."
    )


def _index_through_h5py(array: FrameArray) -> ChunkIndex:
    """Build the chunk index of any array, by asking HDF5."""
    flags, nowhere = np.zeros((2, array.slots), bool), np.zeros(0, np.int64)
    index = ChunkIndex(flags[0], flags[1], nowhere, nowhere)
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        if array.chunks is None:
            index.written[:] = dataset.id.get_storage_size()
        elif not has_reliable_chunk_list(dataset):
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


def _chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """Count the chunks along each axis. A chunk's *cell* is its flat index in this grid."""
    return tuple(-(-size // length) for size, length in zip(shape, chunks, strict=True))


def _listed_chunks(array: FrameArray, dataset: h5py.Dataset) -> tuple[Indices, Indices, Indices, Indices]:
    """Give the cells of the stored chunks, rising, with their skipped filters, addresses and sizes."""
    rows: list[tuple[int, ...]] = []

    def note(chunk: Any) -> bool | None:
        rows.append((*chunk[0], *chunk[1:]))
        return len(rows) > array.file.size or None  # a damaged tree may have no end

    dataset.id.chunk_iter(note)
    table = np.array(rows, np.uint64).astype(np.int64).reshape(-1, dataset.ndim + 3)
    origins, chunks, grid = table[:, :-3], dataset.chunks, _chunk_grid(array.shape, dataset.chunks)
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
    """Find the stored chunks by asking for each. After many misses, the rest count as never written."""
    cells, grid, found = list[int](), _chunk_grid(dataset.shape, dataset.chunks), dataset.id.get_num_chunks()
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
    """Tell for each slot whether all of its frame's chunks are among these distinct cells."""
    grid = _chunk_grid(array.shape, chunks)
    leading, counts = np.unique(cells // math.prod(grid[-2:]), return_counts=True)
    whole = np.zeros(grid[:-2], bool)
    whole.flat[leading[counts == math.prod(grid[-2:])]] = True
    for axis, (size, length) in enumerate(zip(array.shape[:-2], chunks, strict=False)):
        if length > 1:
            whole = whole.repeat(min(length, size), axis)[(*[slice(None)] * axis, slice(size))]
    return whole.ravel()


def _drop_trailing_fill(array: FrameArray, dataset: h5py.Dataset, written: Mask) -> None:
    """Mark the last frames as never written if they hold only the fill value.

    Where frames share their storage, nothing else shows an abort. Zeros are also what a dark frame holds, so
    zeros count only just before chunks that are missing.
    """
    fill = np.full(1, dataset.fillvalue, array.dtype).view(f"u{array.dtype.itemsize}")
    if written.all() and not fill.any():
        return
    stop = written.size if written.all() else int(written.argmin())
    count = 1  # of frames to look at next, going backwards
    pixels, checked = math.prod(array.detector), CheckedDataset(dataset)
    while stop:
        slots = np.arange(max(stop - count, 0), stop)
        frames = np.empty((slots.size, pixels), array.dtype)
        try:
            read_slots(checked, slots, frames)
        except UnreadableChunkError:
            return  # reading those frames will say so
        real = slots[(frames.view(fill.dtype) != fill).any(axis=1)]
        first_blank = real[-1] + 1 if real.size else slots[0]
        written[first_blank:stop] = False
        if real.size:
            return
        stop = int(slots[0])
        count = min(2 * count, _MOST_COUNTS_READ // pixels + 1)
