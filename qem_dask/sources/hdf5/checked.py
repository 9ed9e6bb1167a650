"""Check a data set's filters and chunks, so that damage is never a fill value, old memory or a crash.

HDF5 reads a chunk only after `filters` has decoded it or, for a filter that it lacks, after the sizes in the
chunk's header have been checked.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from qem_dask.sources.filters import (
    BITSHUFFLE,
    BLOSC,
    BLOSC2,
    BZIP2,
    CHECKSUM,
    CHECKSUM_BYTES,
    GZIP,
    LZ4,
    LZF,
    SHUFFLE,
    SZIP,
    ZSTD,
    BadChunkError,
    ChunkFormat,
    Filter,
    UnreadableChunkError,
)
from qem_dask.sources.stored import Box
from qem_dask.util.memory import HostArray, split_range

_CHUNKS_AT_ONCE = 4096
_ABSENT_CHUNK_BYTES = 1024  # what reading a chunk that was never written counts for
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


class CheckedDataset:
    """Reads boxes of a data set through HDF5, and raises for a chunk that is damaged or was never written."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        settings = dataset.id.get_create_plist()
        settings.fill_value_defined()  # this raises for damage with which reading the value would crash
        self._item_bytes = dataset.id.get_type().get_size()
        self.filters = _filters_of(settings, self._item_bytes)
        self.needs_plugin = not _can_undo(self.filters)
        self.chunk_bytes = math.prod(self.chunks or self.shape) * self._item_bytes
        if not self.chunks and dataset.id.get_storage_size() not in (0, self.chunk_bytes):
            raise BadChunkError(f"the storage of {dataset.name} does not fit its shape")

    def read(self, box: Box, into: HostArray) -> None:
        if not self.chunks:
            into[...] = self._dataset[box]
            return
        # HDF5 hides what lies beyond the shape.
        frame_axes = zip(self.shape[-2:], self.chunks[-2:], self._dataset.maxshape[-2:], strict=True)
        is_shortened = any(size < min(length, limit or 0) for size, length, limit in frame_axes)
        for parts in itertools.product(*map(_cut, box, self.chunks)):
            origin, wanted, places = zip(*parts, strict=True)
            try:
                if is_shortened:
                    raise UnreadableChunkError(origin)
                self.check_chunk(origin)
                into[places] = self._dataset[wanted]
            except (BadChunkError, OSError, RuntimeError) as error:
                if getattr(error, "errno", None):  # the disk is at fault
                    raise
                raise UnreadableChunkError(origin) from None

    def write(self, box: Box, values: HostArray) -> None:
        self._dataset[box] = np.ascontiguousarray(values, self.dtype)

    def check_chunk(self, origin: tuple[int, ...]) -> None:
        """Decode a chunk and discard it or, if only a plugin can decode it, check the sizes it declares."""
        skipped, stored = self._dataset.id.read_direct_chunk(origin)
        if not self.needs_plugin:
            as_bytes = ChunkFormat((self.chunk_bytes,), np.dtype(np.uint8), self.filters)
            try:
                as_bytes.decode_each([(0, skipped, stored)], (slice(0, 1),), np.empty(1, np.uint8))
            except UnreadableChunkError:
                raise UnreadableChunkError(origin) from None
        elif not _declares_its_sizes(stored, self.filters, skipped, self.chunk_bytes):
            raise UnreadableChunkError(origin)


def _cut(wanted: slice, length: int) -> list[tuple[int, slice, slice]]:
    """List, for each chunk along an axis, its start, the wanted part, and that part's place in the result."""
    parts = []
    for start in range(wanted.start - wanted.start % length, wanted.stop, length):
        low, high = max(start, wanted.start), min(start + length, wanted.stop)
        parts.append((start, slice(low, high), slice(low - wanted.start, high - wanted.start)))
    return parts


def read_whole(dataset: h5py.Dataset, key: Any = ()) -> Any:
    """Read a data set that is not frames, of any type. Here a fill value is a value like any other."""
    if dataset.chunks and not dataset.dtype.hasobject and dataset.maxshape[1:].count(None) != 1:
        checked, chunks = CheckedDataset(dataset), list[Any]()
        dataset.id.chunk_iter(chunks.append)
        # Without filters HDF5 ignores the sizes, and would take compressed bytes for values.
        if not checked.filters and any(chunk.size != checked.chunk_bytes for chunk in chunks):
            raise BadChunkError(f"the chunks of {dataset.name} do not have the size of their values")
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


def _filters_of(settings: Any, item_bytes: int) -> tuple[Filter, ...]:
    """List and check the filters in a data set's creation properties, in the order they were applied."""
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


def _can_undo(filters: Sequence[Filter]) -> bool:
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


def _declares_its_sizes(stored: bytes, filters: Sequence[Filter], skipped: int, size: int) -> bool:
    """Check the header of a chunk that a plugin will decode, and that it has room for its checksum."""
    codes = [each.code for index, each in enumerate(filters) if not skipped >> index & 1]
    stored_size = len(stored)
    if codes[-1:] == [CHECKSUM]:
        codes, stored_size = codes[:-1], stored_size - CHECKSUM_BYTES
    if set(codes) <= {SHUFFLE}:
        return stored_size == size
    header = stored[:24].ljust(24, b"\xff")
    if codes[-1] == BLOSC:
        return bool(struct.unpack_from("<I", header, 12)[0] == stored_size)
    if codes[-1] == BLOSC2:
        return bool(struct.unpack_from(">Q", header, 16)[0] == stored_size)
    if codes in ([SZIP], [SHUFFLE, SZIP]):
        return bool(struct.unpack_from("<I", header)[0] == size)
    return stored_size > 0
