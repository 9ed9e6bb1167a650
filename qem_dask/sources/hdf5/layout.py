"""Find out how a data set is stored: its filters, and where its chunks lie.

HDF5 returns a fill value for a chunk that was never written, so every read consults the chunk index first.
"""

import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import h5py
import numpy as np

from qem_dask import _native
from qem_dask.codecs.constants import (
    INDEX_DAMAGED,
    INDEX_DISORDERLY,
    INDEX_ORDERLY,
    INDEX_UNEXPECTED,
)
from qem_dask.errors import SourceError
from qem_dask.sources.filters import (
    BITSHUFFLE,
    BLOSC,
    BLOSC2,
    BZIP2,
    CHECKSUM,
    GZIP,
    LZ4,
    LZF,
    SHUFFLE,
    SZIP,
    ZSTD,
    BadChunkError,
    ChunkFormat,
    Filter,
)
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, Location, Metadata, UnusualFileError, open_hdf5
from qem_dask.sources.source import counts_type
from qem_dask.storage.files import SourceFile, changed, opened_for_reading
from qem_dask.storage.system import read_into
from qem_dask.util.memory import (
    Allocator,
    Bytes,
    HostArray,
    Indices,
    Mask,
    as_indices,
    runs_in,
)
from qem_dask.util.threads import Result

_LAYOUT_MESSAGE = 8
_CHUNKED_WITH_BTREE = (3, 2)  # the layout message's version and class
# From this version on, a flag in that message can keep all filters from the chunks at an array's edges.
_LAYOUT_WITH_FLAGS, _UNFILTERED_EDGES = 4, 0x01
# Index nodes lie between the chunks. Reading across a gap this small beats another system call.
LARGEST_GAP = 65536
_MOST_MISSES = 10_000
_SMALLEST_ENTRY = 48  # of a B-tree
BITSHUFFLE_LZ4 = "bitshuffle+LZ4"
_NAMES = {
    GZIP: "gzip",
    SHUFFLE: "shuffle",
    CHECKSUM: "checksum",
    SZIP: "szip",
    BZIP2: "bzip2",
    LZF: "LZF",
    BLOSC: "Blosc",
    LZ4: "LZ4",
    ZSTD: "zstd",
    BLOSC2: "Blosc2",
}
_BITSHUFFLE_COMPRESSORS = {0: (0, "bitshuffle"), 2: (LZ4, BITSHUFFLE_LZ4), 3: (ZSTD, "bitshuffle+zstd")}
_OWN_COMPRESSORS = (GZIP, LZF, BLOSC, LZ4, ZSTD, BITSHUFFLE)
# How the name that a file stores beside a filter's number begins.
_STORED_NAMES = {
    b"blosc2": BLOSC2,
    b"blosc": BLOSC,
    b"bzip2": BZIP2,
    b"szip": SZIP,
    b"deflate": GZIP,
    b"shuffle": SHUFFLE,
    b"fletcher32": CHECKSUM,
    b"lzf": LZF,
    b"HDF5 lz4": LZ4,
    b"bitshuffle": BITSHUFFLE,
    b"HDF5 zstd": ZSTD,
    b"Zstandard": ZSTD,
}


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


def describe_array(file: SourceFile, opened: h5py.File, dataset: h5py.Dataset) -> FrameArray:
    """Find out how a data set of frames is stored, and refuse one that cannot be read safely."""
    path, settings = dataset.name, dataset.id.get_create_plist()
    if settings.get_external_count():
        raise SourceError(
            f"{file.path}: {path} keeps its data in raw files outside HDF5, where missing data "
            "cannot be told from zeros. Copy it into the file with h5repack."
        )
    filters = checked_filters(dataset)
    needs_plugin = not can_undo(filters)
    for code, _, _, plugin in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{file.path} needs HDF5 filter {code} ({plugin.decode(errors='replace')}), which is "
                "not installed. Install its plugin, or rewrite the file with h5repack."
            )
    names = [each.name for each in filters]
    shape, dtype, chunks = dataset.shape, dataset.dtype, dataset.chunks
    creation = opened.id.get_create_plist()
    allocates_by_frame = (
        chunks is not None
        and math.prod(chunks[:-2]) == 1
        and settings.get_alloc_time() == h5py.h5d.ALLOC_TIME_INCR
    )
    is_numpys = dataset.id.get_type().equal(h5py.h5t.py_create(dtype, logical=True))
    is_readable = is_numpys and not needs_plugin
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
    format = ChunkFormat(chunks or shape, dtype, filters) if is_readable else None
    if format and names and has_unfiltered_edges(dataset):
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
        needs_plugin,
        dataset.maxshape,
        format,
        has_addresses,
        address,
    )


def checked_filters(dataset: h5py.Dataset) -> tuple[Filter, ...]:
    """List a data set's filters in the order they were applied. Raises if its settings are damaged."""
    settings, item_bytes = dataset.id.get_create_plist(), dataset.id.get_type().get_size()
    settings.fill_value_defined()  # this raises for damage with which reading the value would crash
    if not dataset.chunks and dataset.id.get_storage_size() not in (0, math.prod(dataset.shape) * item_bytes):
        raise BadChunkError(f"the storage of {dataset.name} does not fit its shape")
    filters = []
    for code, _, values, name in map(settings.get_filter, range(settings.get_nfilters())):
        fits = code == next((meant for start, meant in _STORED_NAMES.items() if name.startswith(start)), code)
        step = Filter(code, item_bytes, name=_NAMES.get(code, f"filter {code}"))
        if code == SHUFFLE:
            fits &= values == (item_bytes,)
        elif code == GZIP:
            fits &= len(values) == 1 and values[0] <= 9
        elif code == BITSHUFFLE:
            element, block, codec = (*values, 0, 0, 0, 0, 0)[2:5]
            fits &= element == item_bytes and not block % 8 and codec in _BITSHUFFLE_COMPRESSORS
            step = Filter(code, item_bytes, block, *_BITSHUFFLE_COMPRESSORS.get(codec, (0, "")))
        if not fits:
            raise BadChunkError(f"the settings of filter {code} do not fit its data")
        filters.append(step)
    return tuple(filters)


def can_undo(filters: Sequence[Filter]) -> bool:
    """Tell whether filters are shuffles and then one compressor that we know, with checksums anywhere."""
    steps = [each for each in filters if each.code != CHECKSUM]
    if any(each.code in (BITSHUFFLE, BLOSC) and each.item_bytes not in (1, 2, 4, 8) for each in steps):
        return False
    codes = [each.code for each in steps if each.name not in ("shuffle", "bitshuffle")]
    if not codes:
        return True
    if codes == [BZIP2]:
        return filters[-1].code == BZIP2
    return codes == [steps[-1].code] and codes[0] in _OWN_COMPRESSORS


def has_unfiltered_edges(dataset: h5py.Dataset) -> bool:
    """Tell whether a data set has chunks that reach beyond it, and leaves them unfiltered.

    h5py cannot say, so this reads the object header.
    """
    if not (dataset.chunks and np.mod(dataset.shape, dataset.chunks).any()):
        return False
    file, (low, high) = dataset.file, h5py.h5g.get_objinfo(dataset.id).objno  # h5o would walk the chunk index
    with suppress(struct.error, UnusualFileError), opened_for_reading(Path(file.filename)) as descriptor:
        metadata = Metadata(descriptor, file.userblock_size)
        for kind, _, field in metadata.messages(low + (high << 32)):
            if kind == _LAYOUT_MESSAGE:
                version, _, flags = struct.unpack_from("3B", metadata[field])
                return bool(version >= _LAYOUT_WITH_FLAGS and flags & _UNFILTERED_EDGES)
    return False


def has_reliable_chunk_list(dataset: h5py.Dataset) -> bool:
    """Tell whether HDF5's list of this data set's chunks can be trusted.

    HDF5 (2.0 included) may list chunks at wrong places if the one unlimited axis is not the first.
    """
    limits = dataset.maxshape
    return limits[0] is None or limits.count(None) != 1


def read_extents(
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


# Reading the chunk index
#
# h5py's `chunk_iter` holds a global lock for 13 ms a shard, which a GPU cannot wait for. So our own code
# reads the index that most files have, a version 1 B-tree, and h5py is asked about any other.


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
    index = ChunkIndex(counting(range(cells)), columns[0], columns[1], columns[2], verdict == INDEX_ORDERLY)
    if verdict == INDEX_DISORDERLY:
        index = index.at(index.sizes > 0)
        _check_extents(array, index.addresses, index.sizes)
    return None if verdict == INDEX_UNEXPECTED else index


def _btree_address(descriptor: int, header_address: int, rank: int) -> int | None:
    """Find the root of a data set's B-tree in its object header. Returns None if there is none."""
    with suppress(struct.error, UnusualFileError):
        metadata = Metadata(descriptor)
        for kind, _, field in metadata.messages(header_address):
            if kind == _LAYOUT_MESSAGE:
                version, layout, axes, address = struct.unpack_from("<BBBq", metadata[field])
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


def stored_frames(array: FrameArray, token: str) -> Mask:
    """Tell for each slot whether the file has storage for all of its frame."""
    if array.chunks and array.has_addresses:
        return _whole_frames(array, array.chunks, cached(chunk_index, array, token).cells)
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name]
        if not array.chunks:
            return np.full(array.slots, dataset.id.get_storage_size() > 0)
        is_listed = has_reliable_chunk_list(dataset)
        cells = _index_through_h5py(array).cells if is_listed else _cells_found(array, dataset)
    return _whole_frames(array, array.chunks, cells)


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


@lru_cache(maxsize=1)
def _small_numbers() -> Indices:
    return np.arange(2**16)


def counting(numbers: range) -> Indices:
    """Give a range as an array, as a rule without allocating one."""
    known = _small_numbers()
    return known[numbers.start : numbers.stop] if numbers.stop <= known.size else as_indices(numbers)
