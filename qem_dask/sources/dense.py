"""Reading frames through an array's own indexing: h5py's, NumPy's, Zarr's or Dask's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qem_dask.memory import HostArray
from qem_dask.sources.stored import Indices, as_slice

Key = tuple[int | slice, ...]


def read_slots(read: Callable[[Key], Any], shape: tuple[int, ...], slots: Indices, output: HostArray) -> None:
    """Fill the rows of `output` with the frames at `slots`, in as few reads as slices allow."""
    order = np.argsort(slots, kind="stable")
    done = 0
    for key in _keys(slots[order], shape[:-2]):
        frames = np.asarray(read(key)).reshape(-1, output.shape[1])
        output[as_slice(order[done : done + len(frames)])] = frames
        done += len(frames)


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
