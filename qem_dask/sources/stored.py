"""Arrays as they lie in files or memory, read a box at a time, and seen in a scan's order."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from qem_dask import _native
from qem_dask.errors import QemError, SourceError
from qem_dask.metadata.axes import Arrangement
from qem_dask.sources.source import counts_type
from qem_dask.storage.files import changed
from qem_dask.storage.system import write_at
from qem_dask.util.memory import KIB, MIB, Bytes, HostArray, Indices, as_slice, plain_bytes, split_range
from qem_dask.util.text import reason

Box = tuple[slice, ...]  # with a start and a stop for every axis
_PIECE_BYTES = 2 * MIB  # it stays in the processor's cache until it is copied to its place
_LARGEST_GAP = 4 * KIB  # reading across it beats another system call
_SIMD_LEVEL = _native.best_vectors()


class Stored(Protocol):
    """An array in a file or in memory, which is read a box at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of what must be read to get one value. None if the values lie one after another."""

    def read(self, box: Box, into: HostArray) -> None:
        """Read a box into `into`, which has the box's shape and any strides."""

    def write(self, box: Box, values: HostArray) -> None:
        """Write a box. Only scratch files, and files that are being restored, are written."""


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a contiguous array in C order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class File(Protocol):
    """A file that can be opened as a descriptor."""

    @property
    def path(self) -> Path: ...

    def opened(self) -> AbstractContextManager[int]: ...


class StridedArray(NamedTuple):
    """Uncompressed values at fixed offsets. A stride may be negative."""

    file: File
    offset: int  # of the first value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def chunks(self) -> None:
        return None

    @property
    def extent(self) -> range:
        """The range of the file's bytes from the array's first to its last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        ends = (sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0))
        return range(self.offset + ends[0], self.offset + ends[1] + self.dtype.itemsize)

    def read(self, box: Box, into: HostArray) -> None:
        with self.file.opened() as descriptor:
            if frames := self._as_whole_frames(box, into):
                swapped = 0 if self.dtype.isnative else self.dtype.itemsize
                flipped = max(-self.strides[-2], 0)  # the bytes of a row, if the last row comes first
                self._read_runs(descriptor, *frames, swapped, flipped)
                return
            for offset, stride, runs, stored, wanted in self._pieces(box, into, _LARGEST_GAP):
                self._read_runs(descriptor, offset, stride, runs)
                wanted[...] = stored

    def write(self, box: Box, values: HostArray) -> None:
        with self.file.opened() as descriptor:
            for offset, stride, runs, stored, given in self._pieces(box, values, 0):
                stored[...] = given
                for index, run in enumerate([runs.ravel()] if stride == runs.shape[1] else runs):
                    write_at(descriptor, run, offset + index * stride)

    def _read_runs(
        self, descriptor: int, offset: int, stride: int, runs: HostArray, swapped: int = 0, flipped: int = 0
    ) -> None:
        if (
            _native.read_runs(descriptor, offset, stride, len(runs), runs, swapped, flipped, _SIMD_LEVEL)
            is not None
        ):
            raise changed(self.file.path)

    def _as_whole_frames(self, box: Box, into: HostArray) -> tuple[int, int, HostArray] | None:
        """Return the offset, stride and buffer of frames that need no second copy.

        Returns None unless the box is whole frames, evenly spaced, that can be read straight into `into`.
        """
        *leading, rows, columns = self.shape
        item = self.dtype.itemsize
        are_dense = (abs(self.strides[-2]), self.strides[-1]) == (columns * item, item)
        if not (leading and are_dense and into.shape[-2:] == (rows, columns) and into.flags.c_contiguous):
            return None
        steps = [
            (size, stride) for size, stride in zip(into.shape[:-2], self.strides, strict=False) if size > 1
        ]
        is_even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(steps))
        if not is_even or into.dtype != self.dtype.newbyteorder("="):
            return None
        stride = steps[-1][1] if steps else 0
        return self._start_of(box), stride, into.reshape(-1, rows * columns)

    def _start_of(self, box: Box) -> int:
        """Return the offset of a box's first byte in the file."""
        return self.offset + sum(
            (part.start if stride > 0 else part.stop - 1) * stride
            for part, stride in zip(box, self.strides, strict=True)
        )

    def _pieces(
        self, box: Box, values: HostArray, gap: int
    ) -> Iterator[tuple[int, int, Bytes, HostArray, HostArray]]:
        """Cut a box into groups of evenly spaced runs of bytes, reading across gaps up to `gap`.

        Yields each group's offset and stride, a buffer for its runs, that buffer seen as values, and the
        matching part of `values`.
        """
        start = self._start_of(box)
        values = values[tuple(slice(None, None, 1 if stride > 0 else -1) for stride in self.strides)]
        nesting = nesting_of(self)
        values = values.transpose(nesting)
        sizes, strides = values.shape, [abs(self.strides[axis]) for axis in nesting]
        axis, span = len(sizes) - 1, self.dtype.itemsize  # a run has all the axes after this one
        while axis and (sizes[axis] == 1 or strides[axis] - span <= gap):
            if (wider := span + (sizes[axis] - 1) * strides[axis]) > _PIECE_BYTES:
                break
            axis, span = axis - 1, wider
        length = min(_PIECE_BYTES // span, sizes[axis])
        runs = plain_bytes(length * span).reshape(length, span)
        stored = np.ndarray((length, *sizes[axis + 1 :]), self.dtype, runs, 0, (span, *strides[axis + 1 :]))
        for outer in np.ndindex(sizes[:axis]):
            first = start + sum(index * stride for index, stride in zip(outer, strides, strict=False))
            for part in split_range(range(sizes[axis]), length):
                place, own = first + part.start * strides[axis], values[outer][part.start : part.stop]
                yield place, strides[axis], runs[: len(part)], stored[: len(part)], own


def nesting_of(array: Stored) -> list[int]:
    """List an array's axes, from the outermost in storage to the innermost."""
    axes = list(range(len(array.shape)))
    return (
        sorted(axes, key=lambda axis: -abs(array.strides[axis])) if isinstance(array, StridedArray) else axes
    )


class IndexedArray:
    """Another library's array: NumPy's, Zarr's, xarray's, Dask's or h5py's."""

    def __init__(self, array: Any, compute: Callable[[Any], Any] = np.asarray, name: str = "") -> None:
        """Wrap an array. `compute` turns a slice of a Dask array into values."""
        self._array, self._compute, self._name = array, compute, name
        self.shape, self.dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
        chunks = getattr(array, "chunks", None) or [1] * len(self.shape)
        self.chunks: tuple[int, ...] | None = tuple(int(np.max(lengths)) for lengths in chunks)

    def read(self, box: Box, into: HostArray) -> None:
        try:
            piece = self._array[box]
            piece = piece.data if hasattr(piece, "coords") else piece  # or xarray would choose a scheduler
            computed = self._compute(piece) if hasattr(piece, "dask") else piece
            refuse_masked(computed)
            values = np.asarray(computed)
        except QemError:
            raise
        except Exception as error:  # a lazy array runs its owner's code
            advice = "Copy it again from where it was written." if self._name else "Check that it computes."
            raise SourceError(
                f"Reading {self._name or 'the array'} failed: {reason(error)}. {advice}"
            ) from error
        # A lazy array's declared type is a promise that its chunks need not keep.
        if values.dtype.newbyteorder("=") != self.dtype.newbyteorder("=") or values.shape != into.shape:
            raise SourceError(
                f"The array declares {self.dtype} {into.shape} but gives {values.dtype} {values.shape}. "
                "Correct its dtype or chunks."
            )
        into[...] = values

    def write(self, box: Box, values: HostArray) -> None:
        self._array[box] = values


def refuse_masked(array: object) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise SourceError("A masked array would lose its mask. Pass its .data, and flag pixels with mask=.")


class Piece(NamedTuple):
    """A box of an array, and its place in a `Mosaic`. Axes of length 1 aside, the two have one shape."""

    array: Stored
    place: tuple[range, ...]  # in the mosaic
    taken: tuple[range, ...]  # of the array, without steps


@dataclass(frozen=True, eq=False)
class Mosaic:
    """An array that is put together from boxes of other arrays."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None
    pieces: Sequence[Piece]
    fill: Any = None  # of the gaps between them, if there are any

    def read(self, box: Box, into: HostArray) -> None:
        if self.fill is not None:
            into[...] = self.fill
        for array, inner, part in self._overlaps(box, into):
            array.read(inner, part)

    def write(self, box: Box, values: HostArray) -> None:
        for array, inner, part in self._overlaps(box, values):
            array.write(inner, part)

    def _overlaps(self, box: Box, values: HostArray) -> Iterator[tuple[Stored, Box, HostArray]]:
        """Yield each array that overlaps a box, with its own box and the matching view of `values`."""
        for array, place, taken in self.pieces:
            shares = [
                slice(*(len(range(own.start, min(end, own.stop), own.step)) for end in (at.start, at.stop)))
                for own, at in zip(place, box, strict=True)
            ]
            if all(share.start < share.stop for share in shares):
                spots = [own[share] for own, share in zip(place, shares, strict=True)]
                key = tuple(
                    slice(spot.start - at.start, spot.stop - at.start, spot.step)
                    for spot, at in zip(spots, box, strict=True)
                )
                long = (share for share, own in zip(shares, place, strict=True) if len(own) > 1)
                inner = [own[next(long)] if len(own) > 1 else own for own in taken]
                inner_box = tuple(slice(own.start, own.stop) for own in inner)
                yield array, inner_box, values[key].reshape(shape_of(inner_box))


@dataclass(frozen=True, eq=False)
class Arranged:
    """One scan of a stored array, unpacked, with rising axes (y, x, ky, kx) or (frame, ky, kx)."""

    stored: Stored
    arrangement: Arrangement

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrangement.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return value_type(self.stored.dtype, self.arrangement)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The chunk's shape in the scan's order. Without chunks, the two innermost axes count as one."""
        shape, chunks = self.stored.shape, self.stored.chunks
        innermost = [axis for axis in nesting_of(self.stored) if shape[axis] > 1][-2:]
        chunks = chunks or tuple(size if axis in innermost else 1 for axis, size in enumerate(shape))
        return tuple(min(chunks[axis], shape[axis]) for axis in self.arrangement.axes)

    def read(self, box: Box, into: HostArray) -> None:
        if packing := self.arrangement.reading.packing:
            codes = np.empty(into.shape, counts_type(self.stored.dtype))
            self.stored.read(*self._as_stored(box, codes))
            into[...] = packing.unpack(codes, self.arrangement.name)
        else:
            self.stored.read(*self._as_stored(box, into))

    def write(self, box: Box, values: HostArray) -> None:
        if packing := self.arrangement.reading.packing:
            values = packing.pack(values, counts_type(self.stored.dtype))
        self.stored.write(*self._as_stored(box, values))

    def _as_stored(self, box: Box, values: HostArray) -> tuple[Box, HostArray]:
        """Translate a box of the scan, and a view of its values, to the stored array's axes."""
        roles, channel, axes = self.arrangement.roles, self.arrangement.channel, self.arrangement.axes
        if self.arrangement.reading.reversed_axes:
            flips = self.arrangement.flips
            values = values[flips]
            box = tuple(
                part if flip.step == 1 else slice(size - part.stop, size - part.start)
                for part, flip, size in zip(box, flips, self.shape, strict=True)
            )
        others = (slice(channel, channel + 1) if role == "channel" else slice(0, 1) for role in roles)
        stored_box = dict(enumerate(others)) | dict(zip(axes, box, strict=True))
        padded = np.expand_dims(values, tuple(range(len(axes), len(roles))))
        return tuple(stored_box.values()), np.moveaxis(padded, range(len(axes)), axes)


def value_type(stored: np.dtype[Any], arrangement: Arrangement) -> np.dtype[Any]:
    """Return the type of a scan's values, which is a float if they are stored packed."""
    packing = arrangement.reading.packing
    return packing.value_type(counts_type(stored)) if packing else counts_type(stored)


def read_slots(array: Stored, slots: Indices, output: HostArray, rows: Indices | None = None) -> None:
    """Fill `output`, or its `rows`, with the frames at `slots`, in as few reads as boxes allow."""
    order = np.argsort(slots, kind="stable")
    targets = order if rows is None else rows[order]
    for box, share in _boxes(slots[order], array.shape):
        places = as_slice(targets[share])
        if isinstance(places, slice):
            array.read(box, output[places].reshape(shape_of(box)))
        else:
            frames = np.empty(shape_of(box), output.dtype)
            array.read(box, frames)
            output[places] = frames.reshape(places.size, -1)


def write_slots(array: Stored, slots: Indices, frames: HostArray) -> None:
    """Write frames x pixels to the rising frame numbers `slots`."""
    for box, share in _boxes(slots, array.shape):
        array.write(box, frames[share].reshape(shape_of(box)))


def _boxes(slots: Indices, shape: tuple[int, ...]) -> Iterator[tuple[Box, slice]]:
    """Cover frame numbers with boxes, and yield each box with its slice of `slots`.

    The array has one or two axes before the detector's.
    """
    width = shape[1] if len(shape) == 4 else 1
    done = 0
    # One channel of several, or one column of a scan, runs down the first axis.
    step = width if not (slots % width - slots[0] % width).any() else 1
    for run in np.split(slots, np.flatnonzero(np.diff(slots) != step) + 1):
        first, left = int(run[0]), run.size
        while left:
            row, column = divmod(first, width)
            rows, columns = (left, 1) if step == width else (1, min(width - column, left))
            if columns == width:
                rows = left // width
            leading = (slice(row, row + rows), slice(column, column + columns))[: len(shape) - 2]
            yield (*leading, slice(0, shape[-2]), slice(0, shape[-1])), slice(done, done + rows * columns)
            first += rows * columns
            left -= rows * columns
            done += rows * columns
