"""Undo the filters of HDF5's and Zarr's chunks, many chunks in one call that does not hold the GIL.

HDF5's own plugins trust their input: a bad chunk can crash them, make them print, or leave old memory in a
frame. kernels/cpu/chunks.c checks every size instead.
"""

import bz2
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import cramjam
import numpy as np

from qem_dask import _native
from qem_dask.sources.stored import Box
from qem_dask.util.memory import MIB, Bytes, HostArray, Indices, Mask, plain_bytes

# The numbers under which HDF5 registers its filters.
GZIP, SHUFFLE, CHECKSUM, SZIP = 1, 2, 3, 4
BZIP2, LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD, BLOSC2 = 307, 32000, 32001, 32004, 32008, 32015, 32026
GZIP_FILE = 2**16  # Zarr's gzip has a file's header and checksum; HDF5's is the zlib format
CHECKSUM_BYTES = 4
_ALL_SKIPPED = 2**32 - 1
# Python's libraries undo these, a chunk at a time, so they can only be the last filter.
_BY_LIBRARY: dict[int, Callable[[], Any]] = {
    BZIP2: bz2.BZ2Decompressor,
    GZIP_FILE: partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
}
_BATCH_BYTES, _BATCH_CHUNKS = 8 * MIB, 4096
_SIMD_LEVEL = _native.best_vectors()


class BadChunkError(ValueError):
    """Stored data is damaged. Like h5py's own errors, this one names no file."""


class UnreadableChunkError(BadChunkError):
    """The chunk that starts at `origin` is damaged, or was never written."""

    def __init__(self, origin: tuple[int, ...]) -> None:
        super().__init__(origin)
        self.origin = origin

    def __str__(self) -> str:
        return f"its chunk at {self.origin} is missing or does not decode"


class Filter(NamedTuple):
    """One filter. The three numbers after its code are those of a shuffle."""

    code: int
    item_bytes: int = 1
    block_items: int = 0
    compressor: int = 0  # of bitshuffle's blocks: LZ4, ZSTD or none
    name: str = ""


class ChunkFormat(NamedTuple):
    """How an array's chunks are stored.

    A chunk's *number* is its place, in C order, among the chunks that a box touches. Its *skipped* mask has a
    bit for each filter that was not applied to it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # with the byte order of the stored values
    filters: tuple[Filter, ...]  # in the order of writing; only a checksum follows a compressor
    # The array's shape, if the chunks that reach beyond it skip every filter, whatever their masks say.
    filtered_within: tuple[int, ...] | None = None

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def batch_chunks(self) -> int:
        """How many chunks are worth decoding in one call."""
        return min(max(_BATCH_BYTES // self.chunk_bytes, 1), _BATCH_CHUNKS)

    def touched_by(self, box: Box) -> list[range]:
        """List, for each axis, the places in the grid of chunks that a box touches."""
        return [
            range(part.start // length, -(-part.stop // length))
            for part, length in zip(box, self.shape, strict=True)
        ]

    def origin_of(self, box: Box, number: int) -> tuple[int, ...]:
        """Return the indices of the first value in one of a box's chunks."""
        touched = self.touched_by(box)
        axes = zip(touched, np.unravel_index(number, list(map(len, touched))), self.shape, strict=True)
        return tuple(places[index] * length for places, index, length in axes)

    def unreadable(self, box: Box, number: int) -> UnreadableChunkError:
        return UnreadableChunkError(self.origin_of(box, number))

    def decode_each(self, chunks: Iterable[tuple[int, int, bytes]], box: Box, into: HostArray) -> None:
        """Decode chunks that come one by one, as their number, skipped mask and bytes. See `decode`."""
        batch, most = [], self.batch_chunks
        for chunk in chunks:
            batch.append(chunk)
            if len(batch) == most:
                self.decode(*_joined(batch), box, into)
                batch.clear()
        if batch:
            self.decode(*_joined(batch), box, into)

    def decode(self, stored: Bytes, chunks: Indices, box: Box, into: HostArray) -> None:
        """Decode some of a box's chunks into their places in `into`, which may have any strides.

        `chunks` has a row for each: its number, its start and size in `stored`, and its skipped mask.
        """
        if chunks[:, 3].any():
            for number, _, _, skipped in chunks[np.unique(chunks[:, 3], return_index=True)[1]].tolist():
                if not self._may_skip(skipped):
                    raise self.unreadable(box, number)
        if self.filtered_within:
            chunks = chunks.copy()
            chunks[self._reach_beyond(self.filtered_within, box)[chunks[:, 0]], 3] = _ALL_SKIPPED
        filters = self.filters
        if filters and filters[-1].code in _BY_LIBRARY:
            stored, chunks = _joined([self._undone_by_library(stored, row, box) for row in chunks.tolist()])
            filters = filters[:-1]
        axes = [
            (length, part.start % length, part.stop - part.start)
            for part, length in zip(box, self.shape, strict=True)
        ]
        steps = np.array([each[:4] for each in filters], np.uint32)
        settings = (steps, np.array(axes, np.int64), into, not self.dtype.isnative)
        if (bad := _first_bad_chunk(stored, chunks, settings)) is not None:
            raise self.unreadable(box, int(chunks[bad, 0]))

    def _reach_beyond(self, shape: tuple[int, ...], box: Box) -> Mask:
        """Tell for each of a box's chunks whether it reaches beyond an array of this shape."""
        places = np.stack(np.meshgrid(*self.touched_by(box), indexing="ij"), -1).reshape(-1, len(shape))
        return np.asarray((places >= np.floor_divide(shape, self.shape)).any(axis=1))

    def _may_skip(self, skipped: int) -> bool:
        """Tell whether a mask is plausible.

        HDF5 skips only a filter that fails, which a shuffle never does. A writer may skip them all.
        """
        left_out = [each for index, each in enumerate(self.filters) if skipped >> index & 1]
        if any(each.code in (SHUFFLE, BITSHUFFLE) and not each.compressor for each in left_out):
            return len(left_out) == len(self.filters) and skipped.bit_count() > 1
        return True

    def _undone_by_library(self, stored: Bytes, row: list[int], box: Box) -> tuple[int, int, bytes]:
        number, start, size, skipped = row
        data = stored[start : start + size].tobytes()
        if skipped >> len(self.filters) - 1 & 1:
            return number, skipped, data
        decoder = _BY_LIBRARY[self.filters[-1].code]()
        try:
            data = decoder.decompress(data, self.chunk_bytes + CHECKSUM_BYTES * len(self.filters))
        except (OSError, zlib.error):
            raise self.unreadable(box, number) from None
        if not decoder.eof:
            raise self.unreadable(box, number)
        return number, skipped, data


def _joined(chunks: list[tuple[int, int, bytes]]) -> tuple[Bytes, Indices]:
    """Join chunks into one buffer, and make the table that `ChunkFormat.decode` takes."""
    rows, start = [], 0
    for number, skipped, data in chunks:
        rows.append((number, start, len(data), skipped))
        start += len(data)
    return np.frombuffer(b"".join(data for _, _, data in chunks), np.uint8), np.array(rows, np.int64)


def _first_bad_chunk(
    stored: Bytes, chunks: Indices, settings: tuple[HostArray, HostArray, HostArray, bool]
) -> int | None:
    """Run the kernel and, if it gathers any zstd frames, run it again with what the library makes of them."""
    # A frame takes nine bytes or more, and the kernel puts a mark of seventeen after it.
    frames, tally = plain_bytes(3 * int(chunks[:, 2].sum()) + 17 * len(chunks)), np.zeros(2, np.int64)
    bad = _native.decode_chunks(stored, chunks, *settings, frames, False, tally, _SIMD_LEVEL)
    gathered_bytes, decoded_bytes = tally.tolist()
    if bad is not None or not gathered_bytes:
        return bad
    decoded = plain_bytes(decoded_bytes)
    try:
        is_whole = cramjam.zstd.decompress_into(frames[:gathered_bytes].data, decoded.data) == decoded_bytes
    except cramjam.DecompressionError:
        is_whole = False
    if is_whole:
        return _native.decode_chunks(stored, chunks, *settings, decoded, True, tally, _SIMD_LEVEL)
    for index in range(len(chunks) - 1):
        if _first_bad_chunk(stored, chunks[index : index + 1], settings) is not None:
            return index
    return len(chunks) - 1
