"""Reading a data set's values so that damage is an error, and never a fill value, old memory or a crash."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from qem_dask.sources.hdf5.filters import BadChunkError, filters_of, unfiltered
from qem_dask.support.memory import HostArray, Indices

Origin = tuple[int, ...]


class UnreadableChunkError(BadChunkError):
    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message)
        self.origin = origin


class CheckedDataset:
    """Takes integers and slices without a step. A chunk that was never written is an error too."""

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

    def __getitem__(self, key: tuple[int | slice, ...]) -> HostArray:
        if not self.chunks:
            return np.asarray(self._dataset[key])
        key = (*key, *[slice(None)] * (len(self.shape) - len(key)))
        box = [
            range(size)[item] if isinstance(item, slice) else range(item, item + 1)
            for item, size in zip(key, self.shape, strict=True)
        ]
        values = np.empty(tuple(map(len, box)), self.dtype)
        for parts in itertools.product(*map(_cut, box, self.chunks)):
            origin, inside, places = zip(*parts, strict=True)
            values[places] = self._chunk(origin)[inside]
        return values[tuple(slice(None) if isinstance(item, slice) else 0 for item in key)]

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
    return dataset[key]


def bytes_to_read(dataset: h5py.Dataset) -> int:
    """A few values may lie in a huge chunk."""
    return int(max(math.prod(dataset.shape or ()), math.prod(dataset.chunks or ())) * dataset.dtype.itemsize)
