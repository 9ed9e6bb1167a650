"""Resolving a virtual data set to the files that hold its frames.

HDF5 reads a source that it cannot open as fill values, so we never read through the virtual set.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.hdf5 import linked_path
from qem_dask.sources.stored import Indices


class UnsupportedMappingError(Exception):
    """The mapping assembles frames from parts."""


class Mapping(NamedTuple):
    """The frames that `selection` picks in a source data set fill `slots` of the virtual one."""

    path: Path
    name: str
    slots: Indices
    selection: Any


def mappings_of(dataset: h5py.Dataset) -> Iterator[Mapping]:
    holder = Path(dataset.file.filename)
    for target, file_name, name, selection in dataset.virtual_sources():
        slots = selected_slots(target, dataset.shape)
        numbered = "%b" in (file_name + name).replace("%%", "")
        # With %b in a name, each block of the selection comes from a source of its own.
        length = int(np.prod(target.get_regular_hyperslab()[3][:-2])) if numbered else max(slots.size, 1)
        for block, start in zip(count(), range(0, slots.size, length)):
            path = holder if file_name == "." else linked_path(holder, _expand(file_name, block))
            yield Mapping(path, _expand(name, block), slots[start : start + length], selection)


def selected_slots(selection: Any, shape: tuple[int, ...]) -> Indices:
    """The slots of the whole frames that a dataspace selects in an array of `shape`, in order."""
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return np.arange(int(np.prod(shape[:-2])), dtype=np.int64)
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        raise UnsupportedMappingError
    pattern = list(zip(*selection.get_regular_hyperslab(), strict=True))
    if len(pattern) != len(shape):
        raise UnsupportedMappingError
    axes = [_axis_indices(size, *axis) for size, axis in zip(shape, pattern, strict=True)]
    if (axes[-2].size, axes[-1].size) != shape[-2:]:
        raise UnsupportedMappingError
    return np.ravel_multi_index(np.ix_(*axes[:-2]), shape[:-2]).ravel().astype(np.int64)


def unsupported(path: Path, name: str) -> SourceError:
    return SourceError(
        f"{path}: the virtual data set {name} assembles its frames from parts, and missing parts could "
        "not be detected. Write it out as an ordinary data set, or pass it from Python as an array."
    )


def _axis_indices(size: int, start: int, stride: int, blocks: int, block: int) -> Indices:
    """Unlimited selections, and those of a source cut short, are clipped to the axis."""
    indices = np.arange(max(size - start, 0), dtype=np.int64)
    if blocks == 1:
        return start + indices[: min(block, size)]
    return start + indices[(indices % stride < block) & (indices // stride < min(blocks, size))]


def _expand(pattern: str, block: int) -> str:
    return "%".join(part.replace("%b", str(block)) for part in pattern.split("%%"))
