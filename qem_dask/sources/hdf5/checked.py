"""Check a data set's filters and chunks, so that damage is never a fill value, old memory or a crash.

HDF5 reads a chunk only after `filters` has decoded it or, for a filter that it lacks, after the sizes in the
chunk's header have been checked.
"""

import itertools
import math
import os
import struct
from collections.abc import Sequence
from functools import cached_property

import h5py
import numpy as np

from qem_dask.sources.filters import (
    BLOSC,
    BLOSC2,
    CHECKSUM,
    CHECKSUM_BYTES,
    SHUFFLE,
    SZIP,
    BadChunkError,
    ChunkFormat,
    Filter,
    UnreadableChunkError,
)
from qem_dask.sources.hdf5.layout import can_undo, checked_filters, has_unfiltered_edges
from qem_dask.sources.stored import Box
from qem_dask.util.memory import HostArray


class CheckedDataset:
    """Reads boxes of a data set through HDF5, and raises for a chunk that is damaged or was never written."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        self.filters = checked_filters(dataset)
        self.chunk_bytes = math.prod(self.chunks or self.shape) * dataset.id.get_type().get_size()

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
        if len(stored) == self.chunk_bytes and self._is_unfiltered_edge(origin):
            return
        if can_undo(self.filters):
            as_bytes = ChunkFormat((self.chunk_bytes,), np.dtype(np.uint8), self.filters)
            try:
                as_bytes.decode_each([(0, skipped, stored)], (slice(0, 1),), np.empty(1, np.uint8))
            except UnreadableChunkError:
                raise UnreadableChunkError(origin) from None
        elif not _declares_its_sizes(stored, self.filters, skipped, self.chunk_bytes):
            raise UnreadableChunkError(origin)

    def _is_unfiltered_edge(self, origin: tuple[int, ...]) -> bool:
        return bool((np.add(origin, self.chunks) > self.shape).any()) and self._has_unfiltered_edges

    @cached_property
    def _has_unfiltered_edges(self) -> bool:
        is_skeleton = not os.path.isfile(self._dataset.file.filename)  # in memory, and written by us
        return is_skeleton or has_unfiltered_edges(self._dataset)


def _cut(wanted: slice, length: int) -> list[tuple[int, slice, slice]]:
    """List, for each chunk along an axis, its start, the wanted part, and that part's place in the result."""
    parts = []
    for start in range(wanted.start - wanted.start % length, wanted.stop, length):
        low, high = max(start, wanted.start), min(start + length, wanted.stop)
        parts.append((start, slice(low, high), slice(low - wanted.start, high - wanted.start)))
    return parts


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
