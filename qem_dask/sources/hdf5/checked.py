"""Read a data set's values so that damage is an error, and never a fill value, old memory or a crash.

HDF5's filter plugins trust their input: a bad chunk can crash them, make them print, or leave old memory in a
frame. Nor does HDF5 check how much a plugin returns. So this module undoes the common filters itself.
"""

import bz2
import itertools
import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import cramjam
import h5py
import numpy as np

from qem_dask import _native
from qem_dask.codecs.constants import BITSHUFFLE_DEFAULT_BLOCK_BYTES
from qem_dask.sources.stored import Box
from qem_dask.util.memory import GIB, Bytes, HostArray, Indices, plain_bytes, split_range

ChunkOrigin = tuple[int, ...]  # the indices of a chunk's first value
_CHUNKS_AT_ONCE = 4096
_ABSENT_CHUNK_BYTES = 1024  # what reading a chunk that was never written counts for
GZIP, SHUFFLE, CHECKSUM, SZIP = 1, 2, 3, 4
BZIP2, LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD, BLOSC2 = 307, 32000, 32001, 32004, 32008, 32015, 32026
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
_BITSHUFFLE_NAMES = {0: "bitshuffle", 2: BITSHUFFLE_LZ4, 3: "bitshuffle+zstd"}
_SHUFFLES = ("shuffle", "bitshuffle")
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
_HEADER, _LENGTH = struct.Struct(">QI"), struct.Struct(">I")
_SIMD_LEVEL = _native.best_vectors()


class BadChunkError(ValueError):
    """Stored data is damaged. Like h5py's own errors, this one names no file."""


class UnreadableChunkError(BadChunkError):
    """The chunk that starts at `origin` is damaged, or was never written."""

    def __init__(self, message: str, origin: ChunkOrigin) -> None:
        super().__init__(message)
        self.origin = origin


class CheckedDataset:
    """Reads boxes of a data set, and raises for a chunk that is damaged or was never written."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self._limits = dataset.maxshape
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        settings = dataset.id.get_create_plist()
        settings.fill_value_defined()  # this raises for damage with which reading the value would crash
        itemsize = dataset.id.get_type().get_size()
        self.filters = filters_of(settings, itemsize)
        self.chunk_bytes = math.prod(self.chunks or self.shape) * itemsize
        self._latest: tuple[ChunkOrigin, HostArray] | None = None
        if not self.chunks and dataset.id.get_storage_size() not in (0, self.chunk_bytes):
            raise BadChunkError(f"the storage of {dataset.name} does not fit its shape")

    @cached_property
    def _needs_conversion(self) -> bool:
        """True if the stored bytes are not NumPy's, so that HDF5 must convert them."""
        return not self._dataset.id.get_type().equal(h5py.h5t.py_create(self.dtype, logical=True))

    def read(self, box: Box, into: HostArray) -> None:
        if not self.chunks:
            into[...] = self._dataset[box]
            return
        wanted = (range(part.start, part.stop) for part in box)
        for parts in itertools.product(*map(_cut, wanted, self.chunks)):
            origin, inside, places = zip(*parts, strict=True)
            into[places] = self._chunk(origin)[inside]

    def write(self, box: Box, values: HostArray) -> None:
        self._dataset[box] = np.ascontiguousarray(values, self.dtype)

    def check_listed_sizes(self, sizes: Sequence[int] | Indices) -> None:
        """Check the sizes that the chunk index lists.

        Without filters HDF5 ignores the sizes, and would take compressed bytes for values.
        """
        if not self.filters and np.not_equal(sizes, self.chunk_bytes).any():
            raise BadChunkError(f"the chunks of {self._dataset.name} do not have the size of their values")

    def check_chunk(self, origin: ChunkOrigin) -> HostArray | None:
        """Check a chunk and return its decoded bytes, or None if only a plugin can decode it."""
        skipped, stored = self._dataset.id.read_direct_chunk(origin)
        return unfiltered(stored, self.filters, skipped, self.chunk_bytes)

    def _chunk(self, origin: ChunkOrigin) -> HostArray:
        """Decode one chunk. The latest is kept, since the next read often wants more of it."""
        if (latest := self._latest) and latest[0] == origin:
            return latest[1]
        try:
            data = self.check_chunk(origin)
            if data is None or self._needs_conversion:
                # HDF5 hides what lies beyond the shape.
                axes = zip(self.shape[-2:], self.chunks[-2:], self._limits[-2:], strict=True)
                if any(size < min(length, limit or 0) for size, length, limit in axes):
                    raise BadChunkError("it is larger than the array's frames")
                box = (slice(at, at + length) for at, length in zip(origin, self.chunks, strict=True))
                values = self._dataset[tuple(box)]
            else:
                values = data.view(self.dtype).reshape(self.chunks)
                self._check_overhang(origin, values)
        except (BadChunkError, RuntimeError, OSError) as error:
            if getattr(error, "errno", None):  # the disk is at fault
                raise
            raise UnreadableChunkError(f"the chunk at {origin} is bad: {error}", origin) from None
        self._latest = origin, values
        return np.asarray(values)

    def _check_overhang(self, origin: ChunkOrigin, values: HostArray) -> None:
        """Refuse counts beyond an axis's end but within its limit: damage has shortened that axis."""
        for axis, (start, size, limit) in enumerate(zip(origin, self.shape, self._limits, strict=True)):
            if limit and limit > size and start + self.chunks[axis] > size:
                beyond = values.view(f"u{values.itemsize}").swapaxes(0, axis)[size - start : limit - start]
                if (beyond != beyond.flat[0]).any():
                    raise BadChunkError("it holds values outside the array's shape")


def _cut(wanted: range, length: int) -> list[tuple[int, slice, slice]]:
    """List, for each chunk along an axis, its start, the wanted part, and that part's place in the result."""
    parts = []
    for start in range(wanted.start - wanted.start % length, wanted.stop, length):
        low, high = max(start, wanted.start), min(start + length, wanted.stop)
        parts.append(
            (start, slice(low - start, high - start), slice(low - wanted.start, high - wanted.start))
        )
    return parts


def read_whole(dataset: h5py.Dataset, key: Any = ()) -> Any:
    """Read a data set that is not frames, of any type. Here a fill value is a value like any other."""
    if dataset.chunks and not dataset.dtype.hasobject and dataset.maxshape[1:].count(None) != 1:
        checked, chunks = CheckedDataset(dataset), list[Any]()
        dataset.id.chunk_iter(chunks.append)
        checked.check_listed_sizes([chunk.size for chunk in chunks])
        for chunk in chunks:
            checked.check_chunk(chunk.chunk_offset)
    if not (dataset.chunks and dataset.size):
        return dataset[key]
    # HDF5 takes some kB for each chunk of one read.
    step = dataset.chunks[0] * max(_CHUNKS_AT_ONCE // _chunk_count(dataset, 1), 1)
    rows = range(len(dataset))[key or slice(None)]
    if len(rows) <= step:
        return dataset[key]
    return np.concatenate([dataset[part.start : part.stop] for part in split_range(rows, step)])


def _chunk_count(dataset: h5py.Dataset, first_axis: int = 0) -> int:
    return math.prod(
        -(-size // n) for size, n in zip(dataset.shape[first_axis:], dataset.chunks[first_axis:], strict=True)
    )


def bytes_to_read(dataset: h5py.Dataset) -> int:
    """Estimate the cost, in bytes, of reading a whole data set.

    A few values may lie in a huge chunk. Chunks that were never written take no room in the file, but take
    time.
    """
    values = max(math.prod(dataset.shape or ()), math.prod(dataset.chunks or ()))
    absent = _chunk_count(dataset) - dataset.id.get_num_chunks() if dataset.chunks else 0
    return int(values * dataset.dtype.itemsize + absent * _ABSENT_CHUNK_BYTES)


# Undoing filters


class Filter(NamedTuple):
    """One of a data set's filters: its registered number, and its parameters."""

    code: int
    values: tuple[int, ...]

    @property
    def name(self) -> str:
        if self.code == BITSHUFFLE:
            return _BITSHUFFLE_NAMES[self.values[4] if len(self.values) > 4 else 0]
        return _NAMES.get(self.code, f"filter {self.code}")


def filters_of(settings: Any, itemsize: int) -> tuple[Filter, ...]:
    """List and check the filters in a data set's creation properties, in the order they were applied."""
    filters = []
    for code, _, values, name in map(settings.get_filter, range(settings.get_nfilters())):
        fits = code == next((meant for start, meant in _STORED_NAMES.items() if name.startswith(start)), code)
        if code == SHUFFLE:
            fits &= values == (itemsize,)
        elif code == GZIP:
            fits &= len(values) == 1 and values[0] <= 9
        elif code == BITSHUFFLE:
            element, block, codec = (*values, 0, 0, 0, 0, 0)[2:5]
            fits &= element == itemsize and not block % 8 and codec in _BITSHUFFLE_NAMES
        if not fits:
            raise BadChunkError(f"the settings of filter {code} do not fit its data")
        filters.append(Filter(code, values))
    return tuple(filters)


def can_unfilter(filters: Sequence[Filter], size: int) -> bool:
    """Tell whether `unfiltered` can decode chunks of this size without a plugin."""
    return all(_decoder(*step) for step in _steps(filters, size))


def unfiltered(stored: bytes, filters: Sequence[Filter], skipped: int, size: int) -> Bytes | None:
    """Undo a chunk's filters, to exactly `size` bytes. `skipped` has a bit for each filter not applied.

    Raises BadChunkError for damage. Returns None if the chunk seems valid, but only a plugin can decode it.
    """
    data = np.frombuffer(stored, np.uint8)
    applied = [each for index, each in enumerate(filters) if not skipped >> index & 1]
    # HDF5 skips only a filter that fails, which a shuffle never does. A writer may skip them all.
    lacks_shuffle = any(each.name in _SHUFFLES and each not in applied for each in filters)
    if lacks_shuffle and (applied or skipped.bit_count() == 1):
        raise BadChunkError("its index says that one chunk was not shuffled")
    try:
        for each, before in reversed(list(_steps(applied, size))):
            if not (decode := _decoder(each, before)):
                _check_declared_sizes(each, data, before)
                return None
            data = decode(data)
            _require(before in (None, data.size))
    except (struct.error, zlib.error, OSError, cramjam.DecompressionError):
        raise BadChunkError("a chunk does not decode") from None
    _require(data.size == size)
    return data


def _steps(filters: Sequence[Filter], size: int | None) -> Iterator[tuple[Filter, int | None]]:
    """Pair each filter with the size of its input, which is None after a compressor."""
    for each in filters:
        yield each, size
        if size and each.code == CHECKSUM:
            size += 4
        elif not size or each.name not in _SHUFFLES:
            size = None


def _decoder(step: Filter, size: int | None) -> Callable[[Bytes], Bytes] | None:
    """Choose the function that undoes a filter, to `size` bytes. Returns None if we have none."""
    if step.code == CHECKSUM:
        return _without_checksum
    if step.code == SHUFFLE:
        return partial(_unshuffled_bytes, step.values[0])
    if size is None:
        return None
    if step.code == BITSHUFFLE:
        suits_kernels = step.values[2] in (1, 2, 4, 8) and not size % step.values[2] and size < GIB
        return partial(_bitshuffle, step, size) if suits_kernels else None
    return partial(_COMPRESSORS[step.code], size) if step.code in _COMPRESSORS else None


def _require(condition: object) -> None:
    if not condition:
        raise BadChunkError("a chunk does not decode to its size")


def _check_declared_sizes(step: Filter, data: Bytes, size: int | None) -> None:
    """Check the sizes in the header of a chunk that a plugin will decode."""
    if step.code == BLOSC:
        decoded, _, stored = struct.unpack_from("<III", data.data, 4)
        _require(stored == data.size and size in (None, decoded))
    elif step.code == BLOSC2:
        _require(struct.unpack_from(">Q", data.data, 16)[0] == data.size)
    elif step.code == SZIP:
        _require(size in (None, struct.unpack_from("<I", data.data)[0]))


def _without_checksum(data: Bytes) -> Bytes:
    """Check and remove a Fletcher-32 checksum, which sums big-endian words.

    HDF5 writes a sum of 0 as 65,535, unless all words are 0.
    """
    _require(data.size >= 4)
    body, recorded = data[:-4], data[-4:].view("<u2")
    words = np.append(body, np.zeros(body.size % 2, np.uint8)).view(">u2")
    running = np.cumsum(words, dtype=np.uint64) % 65535
    if [int(running[-1:].sum()), int(running.sum()) % 65535] != (recorded % 65535).tolist():
        raise BadChunkError("a chunk fails its checksum")
    return body


def _unshuffled_bytes(itemsize: int, data: Bytes) -> Bytes:
    result, whole = data.copy(), data.size - data.size % itemsize
    for byte, plane in enumerate(data[:whole].reshape(itemsize, -1)):
        result[byte:whole:itemsize] = plane
    return result


def _streamed(start: Callable[[], Any], size: int, data: Bytes) -> Bytes:
    decoder = start()
    result = decoder.decompress(data, size + 1)
    _require(decoder.eof)
    return np.frombuffer(result, np.uint8)


def _zstd(size: int, data: Any) -> Bytes:
    result = plain_bytes(size)
    return result[: cramjam.zstd.decompress_into(data, result.data)]


def _lzf(size: int, data: Bytes) -> Bytes:
    result = plain_bytes(size)
    _require(_native.decode_lzf(data, result) is None)
    return result


def _lz4(size: int, data: Bytes) -> Bytes:
    result, (declared, block_bytes) = plain_bytes(size), _HEADER.unpack_from(data.data)
    _require(declared == size and block_bytes)
    starts = range(0, size, block_bytes)
    for start, block in zip(starts, _blocks(data, len(starts), 0), strict=True):
        room = result[start : start + block_bytes]
        if block.size == room.size:  # it would not compress
            room[:] = block
        else:
            _require(cramjam.lz4.decompress_block_into(block.data, room.data, room.size) == room.size)
    return result


def _bitshuffle(step: Filter, size: int, data: Bytes) -> Bytes:
    """Undo bitshuffle, and its compressor if it has one. kernels/bitshuffle.h has the layout.

    Without a compressor, a chunk has no header and its blocks have no lengths.
    """
    result, itemsize = plain_bytes(size), step.values[2]
    tail_bytes = size % (8 * itemsize)  # fewer than 8 values are left as they are
    if step.name == "bitshuffle":
        declared, block_bytes = data.size, sum(step.values[3:4]) * itemsize
    else:
        declared, block_bytes = _HEADER.unpack_from(data.data)
    block_bytes = block_bytes or BITSHUFFLE_DEFAULT_BLOCK_BYTES
    _require(declared == size and block_bytes < 2**31 and not block_bytes % (8 * itemsize))
    layout = (size, block_bytes, itemsize, result, _SIMD_LEVEL)
    if step.name == BITSHUFFLE_LZ4:
        zero, sizes = np.zeros(1, np.int64), np.array([data.size], np.int64)
        _require(_native.unpack_frames(data, zero, sizes, zero, *layout) is None)
        return result
    planes = data[: size - tail_bytes]
    if step.name != "bitshuffle":
        blocks = _blocks(data, -(-(size - tail_bytes) // block_bytes), tail_bytes)
        planes = _zstd(size - tail_bytes, b"".join(block.data for block in blocks)) if blocks else data[:0]
    _require(planes.size == size - tail_bytes)
    _native.unshuffle_bits(planes, *layout[1:])
    result[planes.size :] = data[data.size - tail_bytes :]
    return result


def _blocks(data: Bytes, count: int, tail_bytes: int) -> list[Bytes]:
    """Cut out the compressed blocks, which follow the header, each behind its length."""
    blocks, at = [], _HEADER.size
    for _ in range(count):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data.data, at)[0]
        blocks.append(data[start:at])
    _require(at + tail_bytes == data.size)
    return blocks


_COMPRESSORS: dict[int, Callable[[int, Bytes], Bytes]] = {
    GZIP: partial(_streamed, zlib.decompressobj),
    BZIP2: partial(_streamed, bz2.BZ2Decompressor),
    LZF: _lzf,
    LZ4: _lz4,
    ZSTD: _zstd,
}
