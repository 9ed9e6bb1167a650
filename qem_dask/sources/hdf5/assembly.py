"""Read a data set that is not a run of whole frames, such as one whose axes lie in another order."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.metadata.axes import Arrangement
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.hdf5.reader import FrameArray
from qem_dask.sources.stored import Arranged, Box
from qem_dask.util.memory import HostArray, Mask


class Assembly(NamedTuple):
    """A scan that is read box by box from the arrays in `parts`, rather than frame by frame from shards."""

    array: Arranged
    parts: list[FrameArray]
    partly_taken: set[Path]  # files that hold values outside the scan too
    covered: Mask  # False in the gaps between modules
    unwritten: list[str]  # a sentence for each part that lacks chunks


class StoredDataset(NamedTuple):
    """Reads and writes boxes of an array, opening its file each time, so that it can be pickled."""

    array: FrameArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return self.array.chunks

    def read(self, box: Box, into: HostArray) -> None:
        with open_hdf5(self.array.file.path) as file:
            CheckedDataset(file[self.array.name]).read(box, into)

    def write(self, box: Box, values: HostArray) -> None:
        with h5py.File(self.array.file.path, "r+", locking=False) as file:
            CheckedDataset(file[self.array.name]).write(box, values)


def plain_assembly(array: FrameArray, arrangement: Arrangement) -> Assembly:
    """Take one array as the whole scan."""
    covered, unwritten = np.ones(arrangement.detector, bool), list(unwritten_parts(array, arrangement))
    return Assembly(Arranged(StoredDataset(array), arrangement), [array], set(), covered, unwritten)


def unwritten_parts(array: FrameArray, arrangement: Arrangement) -> Iterator[str]:
    """Yield a sentence if an array lacks chunks. A series may lack the chunks of its other scans."""
    with open_hdf5(array.file.path) as file:
        dataset, needed = file[array.name].id, 1
        found = dataset.get_num_chunks() if array.chunks else dataset.get_storage_size()
    if array.chunks:
        needed = math.prod(-(-size // length) for size, length in zip(array.shape, array.chunks, strict=True))
    if found * max(len(arrangement.channels), 1) < needed:
        yield f"{array.file.path}: parts of {array.name} were never written."
