"""Reading frames through an array's own indexing: NumPy's, Zarr's, Dask's or h5py's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qem_dask.backends.frames import RawFrames
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.sources.options import Declared, Selection, guess_warnings, settle_scan_shape
from qem_dask.sources.raw import RawSource, check_frames
from qem_dask.sources.reader import LocalReader
from qem_dask.support.memory import (
    Allocator,
    HostArray,
    Indices,
    as_indices,
    as_slice,
    new_table,
)
from qem_dask.support.text import reason

Key = tuple[int | slice, ...]


def open_array(array: Any, selection: Selection, compute: Callable[[Any], Any]) -> RawSource:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise UsageError(f"A source is a path or a 3D or 4D array, not {type(array).__name__}.")
    if selection.dataset is not None or selection.channel is not None:
        raise UsageError("An array has no data sets or channels to choose from. Index it instead.")
    refuse_masked(array)
    shape = tuple(array.shape)
    if len(shape) not in (3, 4) or not all(size >= 1 for size in shape):  # NaN, from Dask, fails too
        raise SourceError(
            f"The array has shape {shape}. Pass one with 3 or 4 axes, the last two the detector's."
        )
    detector = int(shape[-2]), int(shape[-1])
    reader, frames = ArrayReader(array, compute), int(np.prod(shape[:-2], dtype=object))
    check_frames("The array", frames, detector, reader.dtype)
    own = (int(shape[0]), int(shape[1])) if len(shape) == 4 else None
    declared = Declared(own, "array", "its shape") if own else None
    if selection.scan_shape:
        declared = Declared(selection.scan_shape, "user", "--scan-shape")
    declared, raster = settle_scan_shape(
        "The array", frames, declared, None, aborted=False, allow_incomplete=None
    )
    valid, warnings = np.ones(detector, bool), guess_warnings("The array", declared)
    source = RawSource(
        None,
        reader,
        (*raster, *detector),
        valid,
        scan_shape_from=declared.origin,
        own_raster=own,
        warnings=warnings,
    )
    return source.with_added_flags(selection.mask)


def refuse_masked(array: object) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise SourceError("A masked array would lose its mask. Pass its .data, and flag pixels with mask=.")


class ArrayReader(LocalReader):
    def __init__(self, array: Any, compute: Callable[[Any], Any]) -> None:
        """`compute` turns a slice of a lazy array into values."""
        self._array, self._compute = array, compute
        self.dtype, self.pixels = (
            np.dtype(array.dtype).newbyteorder("="),
            int(array.shape[-2] * array.shape[-1]),
        )

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        return RawFrames(positions, self.pixels, self.dtype, self._frames(as_indices(positions), allocate))

    def _frames(self, positions: Indices, allocate: Allocator) -> HostArray:
        frames = new_table(allocate, positions.size, self.pixels, self.dtype)
        read_slots(self._slice, tuple(self._array.shape), positions, frames)
        return frames

    def _slice(self, key: Key) -> Any:
        try:
            piece = self._array[key]
            computed = self._compute(piece) if hasattr(piece, "dask") else piece
            refuse_masked(computed)
            values = np.asarray(computed)
        except QemError:
            raise
        except Exception as error:  # a lazy array runs its owner's code
            raise SourceError(
                f"Reading the array failed: {reason(error)}. Check that it computes."
            ) from error
        # A lazy array's declared type is a promise that its chunks need not keep.
        if values.dtype.newbyteorder("=") != self.dtype or values.shape != tuple(piece.shape):
            raise SourceError(
                f"The array declares {self.dtype} {tuple(piece.shape)} but gives {values.dtype} "
                f"{values.shape}. "
                "Correct its dtype or chunks."
            )
        return values


def read_slots(
    read: Callable[[Key], Any],
    shape: tuple[int, ...],
    slots: Indices,
    output: HostArray,
    rows: Indices | None = None,
) -> None:
    """Fill `output`, or its `rows`, with the frames at `slots`, in as few reads as slices allow."""
    order = np.argsort(slots, kind="stable")
    done, targets = 0, order if rows is None else rows[order]
    for key in _keys(slots[order], shape[:-2]):
        frames = np.asarray(read(key)).reshape(-1, output.shape[1])
        output[as_slice(targets[done : done + len(frames)])] = frames
        done += len(frames)


def write_slots(array: Any, slots: Indices, frames: HostArray) -> None:
    """The other way round, for rising slots."""
    leading, done = np.broadcast_to(False, array.shape[:-2]), 0
    for key in _keys(slots, array.shape[:-2]):
        count = leading[key].size
        array[key] = frames[done : done + count].reshape(*leading[key].shape, *array.shape[-2:])
        done += count


def _keys(slots: Indices, leading: tuple[int, ...]) -> Iterator[Key]:
    width = leading[1] if len(leading) == 2 else 1
    # One channel of several, or one column of a scan, runs down the first axis.
    step = width if not (slots % width - slots[0] % width).any() else 1
    for run in np.split(slots, np.flatnonzero(np.diff(slots) != step) + 1):
        first, last = int(run[0]), int(run[-1])
        if step == width:
            yield (slice(first // width, last // width + 1), first % width)[: len(leading)]
        else:
            yield from _raster_keys(first, last + 1, width)


def _raster_keys(first: int, stop: int, width: int) -> Iterator[Key]:
    while first < stop:
        row, column = divmod(first, width)
        rows = 0 if column else (stop - first) // width
        count = rows * width or min(width - column, stop - first)
        yield (slice(row, row + rows),) if rows else (row, slice(column, column + count))
        first += count
