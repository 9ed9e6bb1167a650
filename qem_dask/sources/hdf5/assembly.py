"""Read a data set that is not a run of whole frames, such as one whose axes lie in another order."""

import math
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.metadata.axes import Arrangement
from qem_dask.sources.hdf5.boxes import StoredDataset
from qem_dask.sources.hdf5.layout import FrameArray, chunk_index
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.stored import Arranged
from qem_dask.util.memory import Mask


class Assembly(NamedTuple):
    """A scan that is read box by box from the arrays in `parts`, rather than frame by frame from shards."""

    array: Arranged
    parts: list[FrameArray]
    partly_taken: set[Path]  # files that hold values outside the scan too
    covered: Mask  # False in the gaps between modules
    unwritten: list[str]  # a sentence for each part that lacks chunks
    in_scan: list[FrameArray]  # the other `parts` hold only other scans of a series
    of_scan: Callable[[Arrangement], "Assembly"]  # gives another scan of the series


def plain_assembly(array: FrameArray, arrangement: Arrangement, token: str = "") -> Assembly:
    """Take one array as the whole scan. Assemblies with one `token` share the chunk index."""
    token = token or uuid.uuid4().hex
    covered, unwritten = np.ones(arrangement.detector, bool), list(unwritten_parts(array, arrangement))
    scan = Arranged(StoredDataset(array, token), arrangement)
    return Assembly(
        scan, [array], set(), covered, unwritten, [array], partial(plain_assembly, array, token=token)
    )


def unwritten_parts(array: FrameArray, arrangement: Arrangement) -> Iterator[str]:
    """Yield a sentence if an array lacks chunks. A series may lack the chunks of its other scans."""
    with open_hdf5(array.file.path) as file:
        dataset = file[array.name].id
        found = dataset.get_num_chunks() if array.chunks else dataset.get_storage_size()
    problem = f"{array.file.path}: parts of {array.name} were never written"
    if found >= math.prod(array.grid):
        return
    holds_series = arrangement.other_channels and array.shape == arrangement.stored_shape
    if not (found and holds_series and array.chunks and array.has_addresses):
        yield f"{problem}."
        return
    axis = arrangement.roles.index("channel")
    layers = np.unravel_index(chunk_index(array, "").cells, array.grid)[axis]
    present = np.count_nonzero(layers == arrangement.channel // array.chunks[axis])
    if present * array.grid[axis] < math.prod(array.grid):
        yield f"{problem}, in scan {arrangement.channel}. --channel takes any other scan alone."
