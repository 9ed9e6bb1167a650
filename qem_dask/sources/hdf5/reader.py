"""Read frames from shards: how a shard is stored, where its chunks lie, and their bytes.

HDF5 returns a fill value for a chunk that was never written, so every read consults the chunk index first.
"""

import itertools
import math
import struct
import threading
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, cast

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
from qem_dask.execution.isolation import isolated
from qem_dask.sources.chunk_layers import LayerCache, held_bytes
from qem_dask.sources.filters import BadChunkError, ChunkFormat, UnreadableChunkError
from qem_dask.sources.hdf5.checked import BITSHUFFLE_LZ4, CheckedDataset
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, Location, Metadata, UnusualFileError, open_hdf5
from qem_dask.sources.source import Reader, counts_type, serpentine_order
from qem_dask.sources.stored import Box, StridedArray, dense_strides, read_slots, shape_of
from qem_dask.storage.files import SourceFile, changed
from qem_dask.storage.system import read_into
from qem_dask.util.memory import (
    MIB,
    Allocator,
    Bytes,
    HostArray,
    Indices,
    Mask,
    as_indices,
    new_table,
    plain_bytes,
    runs_in,
)
from qem_dask.util.text import ranges_text
from qem_dask.util.threads import Result, in_parallel, serially

_BLOCK_SIZE_FIELD = np.arange(8, BITSHUFFLE_HEADER_BYTES)  # of a chunk's header
ALLOW_INCOMPLETE_HINT = (
    "If the run was aborted, convert --allow-incomplete keeps the whole scan rows before the gap."
)
_LAYOUT_MESSAGE = 8
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
# From this version on, a flag in that message can keep all filters from the chunks at an array's edges.
_LAYOUT_WITH_FLAGS, _UNFILTERED_EDGES = 4, 0x01
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_MOST_COUNTS_READ = 2**24
_MOST_MISSES = 10_000
_SMALLEST_ENTRY = 48  # of a B-tree
_NODE_BYTES = 4096  # a gap that holds one of its nodes
_SERIAL_BYTES = 64 * MIB  # a larger box is decoded on all cores
_BYTES_PER_TIME_LIMIT = 64 * MIB  # that a plugin decodes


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
    limits: tuple[int | None, ...]  # of the shape
    # How its values, or its chunks, are stored. None if only HDF5 can undo that, or convert the type.
    format: ChunkFormat | None
    has_addresses: bool  # the bytes can be read from the file, at the addresses that HDF5 gives
    address: int | None  # of contiguous values; else of the object header, if our index reader can use that

    @property
    def location(self) -> Location:
        return Location(self.file.path, self.name.lstrip("/"))

    @property
    def slots(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis. A chunk's *cell* is its flat index in this grid."""
        lengths = self.chunks or self.shape
        return tuple(-(-size // length) for size, length in zip(self.shape, lengths, strict=True))

    @property
    def has_few_bytes(self) -> bool:
        """True if the file is too small to hold a B-tree entry for each frame."""
        return self.slots * _SMALLEST_ENTRY > self.file.size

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
    for code, _, _, plugin in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{file.path} needs HDF5 filter {code} ({plugin.decode(errors='replace')}), which is "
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
    is_numpys = dataset.id.get_type().equal(h5py.h5t.py_create(dtype, logical=True))
    is_readable = is_numpys and not checked.needs_plugin
    # A file that this process has open for writing may lag behind what HDF5 holds in memory.
    has_addresses = opened.mode == "r" and not creation.get_userblock() and has_reliable_chunk_list(dataset)
    kernels_decode = (
        names == [BITSHUFFLE_LZ4]
        and allocates_by_frame
        and has_addresses
        and chunks[-2:] == shape[-2:]
        and dtype.kind != "b"
        and dtype.itemsize in (1, 2, 4)
        and is_numpys
        and dtype.isnative
    )
    address = None
    if has_addresses and not chunks:
        address = dataset.id.get_offset()
        if address is not None and not 0 <= address <= file.size - dataset.id.get_storage_size():
            raise BadChunkError(f"the values of {path} lie outside the file")
    elif has_addresses and creation.get_sizes() == (8, 8):
        # h5o.get_info has the address too, but walks the whole chunk index on the way.
        address = opened.id.links.get_info(path.encode()).u
    format = ChunkFormat(chunks or shape, dtype, checked.filters) if is_readable else None
    if format and names and np.mod(shape, chunks).any() and _has_unfiltered_edges(file, opened, path):
        format = format._replace(filtered_within=shape)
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
        checked.needs_plugin,
        dataset.maxshape,
        format,
        has_addresses,
        address,
    )


def _has_unfiltered_edges(file: SourceFile, opened: h5py.File, name: str) -> bool:
    """Tell whether a data set leaves unfiltered the chunks that reach beyond it. h5py cannot say."""
    with suppress(struct.error, UnusualFileError), file.opened() as descriptor:
        metadata = Metadata(descriptor, opened.userblock_size)
        for kind, _, content in metadata.messages(opened.id.links.get_info(name.encode()).u):
            if kind == _LAYOUT_MESSAGE:
                version, _, flags = struct.unpack_from("3B", content)
                return bool(version >= _LAYOUT_WITH_FLAGS and flags & _UNFILTERED_EDGES)
    return False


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
    """The chunks that an array has: their rising cells, and where and how each is stored."""

    cells: Indices
    addresses: Indices
    sizes: Indices
    skipped: Indices  # a bit for each filter that was not applied
    is_orderly: bool = False  # every chunk is there, filtered, and follows closely on the one before

    def at(self, chosen: HostArray) -> "ChunkIndex":
        return ChunkIndex(
            self.cells[chosen], self.addresses[chosen], self.sizes[chosen], self.skipped[chosen]
        )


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
        self,
        shards: Sequence[Shard],
        serpentine_columns: int | None = None,
        token: str = "",
        layers: LayerCache | None = None,
    ) -> None:
        """Take the shards in order. `serpentine_columns` is set if every other row was recorded backwards."""
        self.shards, self.serpentine_columns = tuple(shards), serpentine_columns
        self.token = token or uuid.uuid4().hex  # no index outlives its run
        self._layers = layers
        if shards:
            self.dtype, self.pixels = shards[0].array.dtype, math.prod(shards[0].array.detector)
            self.frames_per_chunk = math.prod((shards[0].array.chunks or ())[:-2])
            if self.frames_per_chunk > 1:
                self._layers = layers or LayerCache()

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        """Read frames. Bitshuffle+LZ4 chunks stay packed, for the kernels; any other kind is decoded here."""
        if isinstance(positions, range) and (packed := self._read_orderly(positions, allocate)):
            return RawFrames(positions, self.pixels, self.dtype, None, packed)
        dense, packed = None, []
        for request in self._requests(as_indices(positions)):
            self._check_written(request)
            array = request.shard.array
            if array.kernels_decode:  # then each cell is a slot
                index = cached(chunk_index, array, self.token)
                chunks = index.at(np.searchsorted(index.cells, request.slots))
                is_packed = chunks.skipped == 0
                if is_packed.any():
                    packed += _read_packed(request.only(is_packed), chunks.at(is_packed), allocate)
                request = request.only(~is_packed)
            if request.slots.size:
                if dense is None:
                    dense = new_table(allocate, len(positions), self.pixels, self.dtype)
                self._read_dense(request, dense)
        return RawFrames(positions, self.pixels, self.dtype, dense, packed)

    def boundaries(self) -> list[int]:
        return [shard.first for shard in self.shards]

    def middle_frames(self) -> dict[Path, int]:
        return {shard.array.file.path: shard.first + shard.frames // 2 for shard in self.shards}

    def part(self, frames: range) -> "ShardReader":
        margin = self.serpentine_columns or 0
        low, high = np.searchsorted(self._stops, [frames.start - margin, frames.stop - 1 + margin], "right")
        return ShardReader(self.shards[low : high + 1], self.serpentine_columns, self.token, self._layers)

    def stored_bytes(self, frames: int) -> int:
        dense, array = self.pixels * self.dtype.itemsize, self.shards[0].array
        if array.kernels_decode:
            return frames * min(dense, array.file.size // array.slots)
        return frames * dense + max(frames * dense // 4, held_bytes(StoredDataset(array, self.token)))

    def batch_frames(self, most: int, block: int) -> int:
        """Take the longest batches of chunks that all cores can decode together.

        A few such batches are under way, and finish in turn, so the GPU and the sink work meanwhile. A small
        batch for each core would have them all wait for the GPU at once, and all reach the sink at the end.
        """
        array = self.shards[0].array
        if array.format and array.chunks and array.has_addresses and not array.kernels_decode:
            return most
        return super().batch_frames(most, block)

    def check_unchanged(self) -> None:
        for file in {shard.array.file for shard in self.shards}:
            file.check_unchanged()

    def recorded_order(self, positions: Indices) -> Indices:
        return serpentine_order(positions, self.serpentine_columns)

    def unwritten_frames(self, shard: Shard) -> list[range]:
        """List the runs of a shard's frames that were never written, by their numbers in the scan."""
        written = cached(_written_slots, shard.array, self.token)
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
            if shard.stride != 1 or not shard.array.kernels_decode:
                return []
            index = cached(chunk_index, shard.array, self.token)
            request = _ShardRequest(
                shard, _counting(slots), _counting(range(first - frames.start, stop - frames.start))
            )
            packed = _read_consecutive(request, index, allocate) if index.is_orderly else None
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

    def _check_written(self, request: _ShardRequest) -> None:
        if not cached(_written_slots, request.shard.array, self.token)[request.slots].all():
            request.shard.array.file.check_unchanged()
            problem = never_written(request.shard, self.unwritten_frames(request.shard))
            raise IncompleteSourceError(problem, advice=ALLOW_INCOMPLETE_HINT)

    def _read_dense(self, request: _ShardRequest, frames: HostArray) -> None:
        shard, array = request.shard, request.shard.array
        stored, width = StoredDataset(array, self.token), math.prod(array.shape[1:-2])
        takes_whole_rows = shard.stride == 1 and not shard.slot % width and not shard.frames % width
        try:
            cached = self._layers.around(stored) if self._layers and takes_whole_rows else stored
            read_slots(cached, request.slots, frames, request.rows)
        except DamagedChunkError as error:
            first = np.ravel_multi_index(error.origin[:-2], array.shape[:-2])
            slot = request.slots[request.slots >= first].min(initial=request.slots.max())
            raise request.damage(int(slot)) from None


def never_written(shard: Shard, frames: list[range]) -> str:
    noun, verb = ("frame", "was") if sum(map(len, frames)) == 1 else ("frames", "were")
    return f"{shard.array.file.path}: {noun} {ranges_text(frames)} of the scan {verb} never written."


def _read_packed(request: _ShardRequest, chunks: ChunkIndex, allocate: Allocator) -> Iterator[PackedFrames]:
    """Read a request's chunks, which lie anywhere in their file, and group them by their block size."""
    order = np.argsort(chunks.addresses, kind="stable")
    request, sizes = request.only(order), chunks.sizes[order]
    data, starts = _read_extents(
        request.shard.array.file, chunks.addresses[order], sizes, LARGEST_GAP, allocate
    )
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
    file: SourceFile, addresses: Indices, sizes: Indices, largest_gap: int, allocate: Allocator
) -> tuple[Bytes, Indices]:
    """Read chunks at rising addresses into one buffer. Returns the buffer, and each chunk's start in it."""
    ends = np.maximum.accumulate(addresses + sizes)
    starts_read = np.concatenate([[True], addresses[1:] - ends[:-1] > largest_gap])
    firsts = np.flatnonzero(starts_read)
    lengths = np.maximum.reduceat(ends, firsts) - addresses[firsts]
    places = np.cumsum(lengths) - lengths
    data = allocate(int(lengths.sum()))
    with file.opened() as descriptor:
        for first, place, length in zip(firsts.tolist(), places.tolist(), lengths.tolist(), strict=True):
            if read_into(descriptor, data[place : place + length], int(addresses[first])) < length:
                raise changed(file.path)  # the index was checked against its size
    return data, addresses + (places - addresses[firsts])[np.cumsum(starts_read) - 1]


# Reading boxes


class DamagedChunkError(SourceError):
    """A file lacks the chunk that starts at `origin`, or the chunk is damaged."""

    origin: tuple[int, ...]


@dataclass(frozen=True)
class StoredDataset:
    """Reads and writes boxes of an array. It holds no open file, so it can be pickled."""

    array: FrameArray
    token: str  # under which the chunk index is cached

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """A chunk's shape. Without filters, each layer of a chunk can be read alone."""
        array = self.array
        if not (array.chunks and array.format and array.has_addresses) or array.format.filters:
            return array.chunks
        has_small_layers = array.format.chunk_bytes < _NODE_BYTES * array.chunks[0]
        return array.chunks if has_small_layers else (1, *array.chunks[1:])

    def read(self, box: Box, into: HostArray) -> None:
        array = self.array
        if array.format and not array.chunks and array.address is not None:
            strides = dense_strides(array.shape, array.dtype.itemsize)
            StridedArray(array.file, array.address, array.shape, strides, array.format.dtype).read(box, into)
        elif array.format and array.chunks:
            try:
                self._decode(array.format, box, into)
                self._check_overhang(array.format, box)
            except UnreadableChunkError as error:
                raise _damaged_chunk(array, error) from None
        elif array.needs_plugin:  # which holds h5py's lock, and may crash
            job = partial(_read_through_hdf5, array, box)
            cost = math.prod(map(max, into.shape, array.chunks or ())) * into.itemsize
            into[...] = isolated(array.file.path, job, 1 + cost / _BYTES_PER_TIME_LIMIT)
        else:
            into[...] = _read_through_hdf5(array, box)

    def write(self, box: Box, values: HostArray) -> None:
        with h5py.File(self.array.file.path, "r+", locking=False) as file:
            CheckedDataset(file[self.array.name]).write(box, values)

    def _decode(self, format: ChunkFormat, box: Box, into: HostArray) -> None:
        """Read and decode the chunks of a box, a batch at a time, in their order in the file."""
        array = self.array
        if not array.has_addresses:
            format.decode_each(_chunks_from_hdf5(array, format, box), box, into)
            return
        index = cached(chunk_index, array, self.token)
        whole, format = format, format._replace(shape=self.chunks or ())
        layers = whole.shape[0] // format.shape[0]  # of a chunk, that are read apart
        first, *others = np.ix_(*(as_indices(each) for each in format.touched_by(box)))
        cells = np.ravel_multi_index((first // layers, *others), array.grid)
        places = np.searchsorted(index.cells, cells.ravel())
        is_absent = places == np.searchsorted(index.cells, cells.ravel(), "right")
        if is_absent.any():
            raise format.unreadable(box, int(is_absent.argmax()))
        _, addresses, sizes, skipped, _ = index.at(places)
        if layers > 1:
            addresses = (addresses.reshape(cells.shape) + first % layers * format.chunk_bytes).ravel()
            sizes //= layers
        order, gap = np.argsort(addresses), min(format.chunk_bytes + _NODE_BYTES, LARGEST_GAP)

        def decode(numbers: Indices) -> None:
            stored, starts = _read_extents(array.file, addresses[numbers], sizes[numbers], gap, plain_bytes)
            format.decode(stored, np.stack([numbers, starts, sizes[numbers], skipped[numbers]], 1), box, into)

        length = format.batch_chunks
        jobs = [partial(decode, order[at : at + length]) for at in range(0, order.size, length)]
        (in_parallel if into.nbytes > _SERIAL_BYTES else serially)(jobs)

    def _check_overhang(self, format: ChunkFormat, box: Box) -> None:
        """Refuse counts beyond an axis's end but within its limit: damage has shortened that axis."""
        axes = zip(self.shape, format.shape, self.array.limits, strict=True)
        for axis, (size, length, limit) in enumerate(axes):
            stop = min(size + -size % length, limit or 0)
            if box[axis].stop == size < stop:
                beyond = (*box[:axis], slice(size, stop), *box[axis + 1 :])
                values = np.empty(shape_of(beyond), f"u{self.dtype.itemsize}")
                self._decode(format, beyond, values)
                if (values != values.flat[0]).any():
                    raise format.unreadable(box, 0)


def _damaged_chunk(array: FrameArray, cause: UnreadableChunkError) -> DamagedChunkError:
    array.file.check_unchanged()
    error = DamagedChunkError(
        f"{array.file.path} is damaged ({cause}). Copy it again from where it was recorded."
    )
    error.origin = cause.origin
    return error


def _chunks_from_hdf5(array: FrameArray, format: ChunkFormat, box: Box) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number, skipped filters and bytes of a box's chunks. A chunk that HDF5 lacks has no bytes."""
    axes = zip(format.touched_by(box), format.shape, strict=True)
    origins = itertools.product(*([place * length for place in places] for places, length in axes))
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name].id
        for number, origin in enumerate(origins):
            try:
                skipped, stored = dataset.read_direct_chunk(origin)
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", None):  # the disk is at fault
                    raise
                skipped, stored = 0, b""
            yield number, skipped, stored


def _read_through_hdf5(array: FrameArray, box: Box) -> HostArray:
    values = np.empty(shape_of(box), array.dtype)
    with open_hdf5(array.file.path) as file:
        try:
            CheckedDataset(file[array.name]).read(box, values)
        except UnreadableChunkError as error:
            raise _damaged_chunk(array, error) from None
    return values


# Reading the chunk index
#
# h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. So our own code
# reads the index that most files have, a version 1 B-tree, and h5py is asked about any other.


def chunk_index(array: FrameArray, token: str) -> ChunkIndex:
    """List and check the chunks of an array whose chunk list is reliable."""
    index = read_chunk_index(array) or _index_through_h5py(array)
    # Without filters HDF5 ignores the sizes, and would take compressed bytes for values.
    if array.format and not array.format.filters and (index.sizes != array.format.chunk_bytes).any():
        raise _bad_index(array, "the chunks do not have the size of their values")
    return index


def read_chunk_index(array: FrameArray) -> ChunkIndex | None:
    """Read a version 1 B-tree with our own code. Returns None if the array has any other index."""
    cells = math.prod(array.grid)
    if array.address is None or cells * _SMALLEST_ENTRY > array.file.size:
        return None
    columns = np.empty((3, cells), np.int64)
    with array.file.opened() as descriptor:
        root = _btree_address(descriptor, array.address, len(array.shape))
        if root is None:
            return None
        grid, chunk = np.array([array.grid, array.chunks], np.uint64)
        verdict = _native.index_chunks(descriptor, root, array.file.size, LARGEST_GAP, grid, chunk, *columns)
    if verdict == INDEX_DAMAGED:
        raise _bad_index(array, "its entries contradict each other, or the array's shape")
    index = ChunkIndex(_counting(range(cells)), columns[0], columns[1], columns[2], verdict == INDEX_ORDERLY)
    if verdict == INDEX_DISORDERLY:
        index = index.at(index.sizes > 0)
        _check_extents(array, index.addresses, index.sizes)
    return None if verdict == INDEX_UNEXPECTED else index


def _btree_address(descriptor: int, header_address: int, rank: int) -> int | None:
    """Find the root of a data set's B-tree in its object header. Returns None if there is none."""
    with suppress(struct.error, UnusualFileError):
        for kind, _, content in Metadata(descriptor).messages(header_address):
            if kind == _LAYOUT_MESSAGE:
                version, layout, axes, address = struct.unpack_from("<BBBq", content)
                expected = (version, layout) == _CHUNKED_WITH_BTREE and axes == rank + 1
                return int(address) if expected and address > 0 else None
    return None


class _Holder:
    """Holds a value, and the lock under which one thread makes it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: object = None


@lru_cache(maxsize=96)
def _holder(make: object, array: FrameArray, token: str) -> _Holder:
    return _Holder()


def cached(make: Callable[[FrameArray, str], Result], array: FrameArray, token: str) -> Result:
    """Make a fact about an array once for each reader's `token`, however many threads ask."""
    holder = _holder(make, array, token)
    with holder.lock:
        if holder.value is None:
            holder.value = make(array, token)
        return cast(Result, holder.value)


def _bad_index(array: FrameArray, problem: str) -> SourceError:
    array.file.check_unchanged()
    return SourceError(
        f"{array.file.path} is damaged or truncated: in its chunk index, {problem}. "
        "Copy it again from where it was recorded."
    )


def _written_slots(array: FrameArray, token: str) -> Mask:
    """Tell for each slot whether its frame was written."""
    if array.chunks and array.has_addresses:
        written = _whole_frames(array, array.chunks, cached(chunk_index, array, token).cells)
        if array.allocates_by_frame:
            return written
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        if not array.chunks:
            written = np.full(array.slots, dataset.id.get_storage_size() > 0)
        elif not array.has_addresses:
            is_listed = has_reliable_chunk_list(dataset)
            cells = _index_through_h5py(array).cells if is_listed else _cells_found(array, dataset)
            written = _whole_frames(array, array.chunks, cells)
        fill = np.full(1, dataset.fillvalue, array.dtype)
    if not array.allocates_by_frame:
        _drop_trailing_fill(StoredDataset(array, token), fill.view(f"u{fill.itemsize}"), written)
    return written


def _index_through_h5py(array: FrameArray) -> ChunkIndex:
    """Build the chunk index of any array, by asking HDF5."""
    rows: list[tuple[int, ...]] = []

    def note(chunk: Any) -> bool | None:
        rows.append((*chunk[0], *chunk[1:]))
        return len(rows) > array.file.size or None  # a damaged tree may have no end

    with open_hdf5(array.file.path) as file:
        file[array.name].id.chunk_iter(note)
    assert array.chunks
    table = np.array(rows, np.uint64).astype(np.int64).reshape(-1, len(array.shape) + 3)
    origins, chunks, grid = table[:, :-3], array.chunks, array.grid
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
    gaps = (addresses[1:] - addresses[:-1] - sizes[:-1]).view(np.uint64)
    is_orderly = distinct.size == math.prod(grid) and not skipped.any() and gaps.max(initial=0) <= LARGEST_GAP
    return ChunkIndex(distinct, addresses, sizes, skipped, bool(is_orderly))


def _check_extents(array: FrameArray, addresses: Indices, sizes: Indices) -> None:
    order = np.argsort(addresses)
    room = np.diff(addresses[order], append=array.file.size)
    if ((addresses < 0) | (sizes <= 0)).any() or (sizes[order] > room).any():
        raise _bad_index(array, "chunks overlap, or lie outside the file")


def _cells_found(array: FrameArray, dataset: h5py.Dataset) -> Indices:
    """Find the stored chunks by asking for each. After many misses, the rest count as never written."""
    cells, grid, found = list[int](), array.grid, dataset.id.get_num_chunks()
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
    grid = array.grid
    if cells.size == math.prod(grid):
        return np.ones(array.slots, bool)
    leading, counts = np.unique(cells // math.prod(grid[-2:]), return_counts=True)
    whole = np.zeros(grid[:-2], bool)
    whole.flat[leading[counts == math.prod(grid[-2:])]] = True
    for axis, (size, length) in enumerate(zip(array.shape[:-2], chunks, strict=False)):
        if length > 1:
            whole = whole.repeat(min(length, size), axis)[(*[slice(None)] * axis, slice(size))]
    return whole.ravel()


def _drop_trailing_fill(array: StoredDataset, fill: HostArray, written: Mask) -> None:
    """Mark the last frames as never written if they hold only the fill value.

    Where frames share their storage, nothing else shows an abort. Zeros are also what a dark frame holds, so
    zeros count only just before chunks that are missing.
    """
    if written.all() and not fill.any():
        return
    stop = written.size if written.all() else int(written.argmin())
    count = 1  # of frames to look at next, going backwards
    pixels = math.prod(array.shape[-2:])
    while stop:
        slots = np.arange(max(stop - count, 0), stop)
        frames = np.empty((slots.size, pixels), array.dtype)
        try:
            read_slots(array, slots, frames)
        except DamagedChunkError:
            return  # reading those frames will say so
        real = slots[(frames.view(fill.dtype) != fill).any(axis=1)]
        first_blank = real[-1] + 1 if real.size else slots[0]
        written[first_blank:stop] = False
        if real.size:
            return
        stop = int(slots[0])
        count = min(2 * count, _MOST_COUNTS_READ // pixels + 1)
