"""Reading a data set's values so that damage is an error, and never a fill value, old memory or a crash."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from qem_dask.sources.hdf5.filters import BadChunkError, filters_of, unfiltered
from qem_dask.sources.stored import Box
from qem_dask.util.memory import HostArray, Indices, split_range

Origin = tuple[int, ...]
_CHUNKS_AT_ONCE, _ABSENT_CHUNK_BYTES = 4096, 1024


class UnreadableChunkError(BadChunkError):
    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message)
        self.origin = origin


class CheckedDataset:
    """A chunk that was never written is an error too."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._type, self._limits = dataset, dataset.id.get_type(), dataset.maxshape
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        settings = dataset.id.get_create_plist()
        settings.fill_value_defined()  # this raises for damage with which reading the value would crash
        self.filters = filters_of(settings, self._type.get_size())
        self.chunk_bytes = math.prod(self.chunks or self.shape) * self._type.get_size()
        self._is_standard = self._type.equal(h5py.h5t.py_create(self.dtype, logical=True))
        self._axes = list(zip(self.shape, self.chunks or self.shape, self._limits, strict=True))
        self._latest: tuple[Origin, HostArray] | None = None
        if not self.chunks and dataset.id.get_storage_size() not in (0, self.chunk_bytes):
            raise BadChunkError(f"the storage of {dataset.name} does not fit its shape")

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
        """Without filters HDF5 ignores them, and would take compressed bytes for values."""
        if not self.filters and np.not_equal(sizes, self.chunk_bytes).any():
            raise BadChunkError(f"the chunks of {self._dataset.name} do not have the size of their values")

    def check_chunk(self, origin: Origin) -> HostArray | None:
        """Its bytes, unless only a plugin can decode them."""
        skipped, stored = self._dataset.id.read_direct_chunk(origin)
        return unfiltered(stored, self.filters, skipped, self.chunk_bytes)

    def _chunk(self, origin: Origin) -> HostArray:
        if (latest := self._latest) and latest[0] == origin:
            return latest[1]
        try:
            data = self.check_chunk(origin)
            if data is None or not self._is_standard:
                # HDF5 hides what lies beyond the shape.
                if any(size < min(n, limit or 0) for size, n, limit in self._axes[-2:]):
                    raise BadChunkError("it is larger than the array's frames")
                values = self._dataset[tuple(slice(at, at + n) for at, n in zip(origin, self.chunks))]  # noqa: B905
            else:
                self._check_overhang(origin, values := data.view(self.dtype).reshape(self.chunks))
        except (BadChunkError, RuntimeError, OSError) as error:
            if getattr(error, "errno", None):  # the disk is at fault
                raise
            raise UnreadableChunkError(f"the chunk at {origin} is bad: {error}", origin) from None
        self._latest = origin, values
        return np.asarray(values)

    def _check_overhang(self, origin: Origin, values: HostArray) -> None:
        """Counts beyond an axis's end, but within its limit, mean that damage has shortened the axis."""
        for axis, (start, size, limit) in enumerate(zip(origin, self.shape, self._limits, strict=True)):
            if limit and limit > size and start + self.chunks[axis] > size:
                beyond = values.view(f"u{values.itemsize}").swapaxes(0, axis)[size - start : limit - start]
                if (beyond != beyond.flat[0]).any():
                    raise BadChunkError("it holds values outside the array's shape")


def _cut(wanted: range, length: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along an axis: its start, what is wanted of it, and where that goes."""
    parts = []
    for start in range(wanted.start - wanted.start % length, wanted.stop, length):
        low, high = max(start, wanted.start), min(start + length, wanted.stop)
        parts.append(
            (start, slice(low - start, high - start), slice(low - wanted.start, high - wanted.start))
        )
    return parts


def read_whole(dataset: h5py.Dataset, key: Any = ()) -> Any:
    """For what is not frames, where any type occurs and a fill value is a value."""
    if dataset.chunks and not dataset.dtype.hasobject and dataset.maxshape[1:].count(None) != 1:
        checked, chunks = CheckedDataset(dataset), list[Any]()
        dataset.id.chunk_iter(chunks.append)
        checked.check_listed_sizes([chunk.size for chunk in chunks])
        for chunk in chunks:
            checked.check_chunk(chunk.chunk_offset)
    # HDF5 takes some kB for each chunk of one read.
    step = (
        dataset.chunks[0] * max(_CHUNKS_AT_ONCE // _chunk_count(dataset, 1), 1)
        if dataset.chunks and dataset.size
        else 0
    )
    if not step or len(rows := range(len(dataset))[key or slice(None)]) <= step:
        return dataset[key]
    return np.concatenate([dataset[part.start : part.stop] for part in split_range(rows, step)])


def _chunk_count(dataset: h5py.Dataset, first_axis: int = 0) -> int:
    return math.prod(
        -(-size // n) for size, n in zip(dataset.shape[first_axis:], dataset.chunks[first_axis:], strict=True)
    )


def bytes_to_read(dataset: h5py.Dataset) -> int:
    """A few values may lie in a huge chunk. Chunks that were never written cost no file size, but time."""
    values = max(math.prod(dataset.shape or ()), math.prod(dataset.chunks or ()))
    absent = _chunk_count(dataset) - dataset.id.get_num_chunks() if dataset.chunks else 0
    return int(values * dataset.dtype.itemsize + absent * _ABSENT_CHUNK_BYTES)
