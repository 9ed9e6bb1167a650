"""Dectris numbers its frames, which shows a shard that is short, out of place or a stranger."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.format.fields import Json
from qem_dask.sources.hdf5 import locate, open_hdf5, open_object
from qem_dask.sources.inventory import whole_number

IMAGE_IDS = "entry/data/image_id"


class Gap(NamedTuple):
    """Frames are missing from `frame` on. An aborted run can be converted up to the first gap."""

    frame: int
    problem: str


class Numbering:
    """Checks the attributes image_nr_low and image_nr_high, shard after shard."""

    def __init__(self) -> None:
        self._offset: int | None = None  # a frame's number less its position

    def restart(self) -> None:
        """After a shard of unknown length, the next one is not to blame."""
        self._offset = None

    def gaps(self, path: Path, attributes: Json, first: int, frames: int) -> Iterator[Gap]:
        """For a shard whose `frames` frames start at position `first`."""
        low, high = whole_number(attributes, "image_nr_low"), whole_number(attributes, "image_nr_high")
        if low is None:
            return
        if self._offset is not None and low != first + self._offset:
            yield Gap(first, f"{path} starts at frame number {low}, where {first + self._offset} belongs.")
        self._offset = low - first
        if high is not None and high >= low and high - low + 1 != frames:
            problem = f"{path} should hold frame numbers {low}-{high}, but has {frames:,} frames."
            yield Gap(first + min(frames, high - low + 1), problem)
            self.restart()


def image_id_gaps(master: Path, frames: int) -> list[Gap]:
    """An NXmx master lists the number of every frame, unless its writer left the list blank."""
    with open_hdf5(master) as file:
        if (location := locate(file, IMAGE_IDS)) is None:
            return []
        with open_object(file, location) as ids:
            if (
                not isinstance(ids, h5py.Dataset)
                or ids.ndim != 1
                or ids.dtype.kind not in "iu"
                or ids.is_virtual
            ):
                return []
            numbers = ids[:frames].astype(np.int64)
    steps = np.diff(numbers)
    return [
        Gap(at + 1, f"{master}: frame number {numbers[at]} is followed by {numbers[at + 1]} (/{IMAGE_IDS}).")
        for at in np.flatnonzero(steps != 1)[:1].tolist()
        if steps.any()
    ]
