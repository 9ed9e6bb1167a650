"""Read boxes of a data set, in any layout and with any filter."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.execution.isolation import isolated
from qem_dask.sources.filters import (
    ChunkFormat,
    UnreadableChunkError,
)
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.layout import LARGEST_GAP, FrameArray, cached, chunk_index, read_extents
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.stored import Box, StridedArray, dense_strides, shape_of
from qem_dask.util.memory import (
    MIB,
    HostArray,
    Indices,
    as_indices,
    plain_bytes,
)
from qem_dask.util.threads import in_parallel, serially

_NODE_BYTES = 4096  # a gap that holds a node of the chunk index
_SERIAL_BYTES = 64 * MIB  # a larger box is decoded on all cores
_BYTES_PER_TIME_LIMIT = 64 * MIB  # that a plugin decodes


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
            stored, starts = read_extents(array.file, addresses[numbers], sizes[numbers], gap, plain_bytes)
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
