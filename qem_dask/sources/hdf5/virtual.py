"""Resolving a virtual data set to the files that hold its frames.

HDF5 reads a source that it cannot open as fill values, so we never read through the virtual set.
"""

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.sources.hdf5.opening import linked_path
from qem_dask.util.memory import Indices
from qem_dask.util.text import size_text

_FRAMES_TAKEN_ON_TRUST = 2**21


class UnsupportedMappingError(Exception):
    """The mapping assembles frames from parts."""


class Mapping(NamedTuple):
    """The frames that `selection` picks in a source data set fill `slots` of the virtual one."""

    path: Path
    name: str
    slots: Indices
    selection: Any


def check_proportion(dataset: h5py.Dataset) -> None:
    """Resolving takes memory for each frame, so a few bytes must not be able to declare millions."""
    holder, frames = Path(dataset.file.filename), math.prod(dataset.shape[:-2])
    if frames > _FRAMES_TAKEN_ON_TRUST:
        names = {source.file_name for source in dataset.virtual_sources()} - {"."}
        paths = {holder, *(path for name in names for path in files_named(holder, name))}
        if (size := sum(path.stat().st_size for path in paths if path.exists())) < frames // 64:
            raise IncompleteSourceError(
                f"{holder} declares {frames:,} frames, but the files that it leads to have only "
                f"{size_text(size)}. Put the acquisition's own files, whole, beside it."
            )


def mappings_of(dataset: h5py.Dataset) -> Iterator[Mapping]:
    holder, shape = Path(dataset.file.filename), dataset.shape
    absolute_names: dict[Path, str] = {}
    unmapped = math.prod(shape[:-2])
    for target, file_name, name, selection in dataset.virtual_sources():
        slots = selected_slots(target, shape)
        if (unmapped := unmapped - slots.size) < 0:
            raise UnsupportedMappingError
        parts = [slots]
        if _is_numbered(file_name + name):
            # Each block has a source of its own, and HDF5 ends the data set at the first that is missing.
            length = math.prod(target.get_regular_hyperslab()[3][:-2])
            blocks = max(-(-slots.size // length), max(_numbers_present(holder, file_name), default=0) + 1)
            parts = [slots[block * length : (block + 1) * length] for block in range(blocks)]
        for block, part in enumerate(parts):
            given = _expand(file_name, block)
            path = holder if given == "." else linked_path(holder, given)
            if os.path.isabs(given) and (other := absolute_names.setdefault(path, given)) != given:
                raise SourceError(f"{holder} needs both {other} and {given}. Put them back there.")
            yield Mapping(path, _expand(name, block), part, selection)


def files_named(holder: Path, pattern: str) -> list[Path]:
    """The files that a virtual data set may mean by this name."""
    numbers = _numbers_present(holder, pattern) if _is_numbered(pattern) else [0]
    return [linked_path(holder, _expand(pattern, number)) for number in numbers]


def selected_slots(selection: Any, shape: tuple[int, ...]) -> Indices:
    """The slots of the whole frames that a dataspace selects in an array of `shape`, in order."""
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return np.arange(math.prod(shape[:-2]), dtype=np.int64)
    if selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        raise UnsupportedMappingError
    if selection.is_regular_hyperslab():
        return _pattern_slots(list(zip(*selection.get_regular_hyperslab(), strict=True)), shape)
    boxes = (
        [(low, 1, 1, high - low + 1) for low, high in zip(*corners, strict=True)]
        for corners in selection.get_select_hyper_blocklist().tolist()
    )
    return np.sort(np.concatenate([_pattern_slots(box, shape) for box in boxes]))


def _pattern_slots(pattern: list[tuple[int, int, int, int]], shape: tuple[int, ...]) -> Indices:
    """`pattern` has each axis's start, stride, number of blocks and block length."""
    if len(pattern) != len(shape):
        raise UnsupportedMappingError
    axes = [_axis_indices(size, *axis) for size, axis in zip(shape, pattern, strict=True)]
    wanted = [blocks * block for _, _, blocks, block in pattern]
    # Cutting any axis but the first short would shift the frames that follow.
    shifted = any(
        axis.size < size < h5py.h5s.UNLIMITED for axis, size in zip(axes[1:], wanted[1:], strict=True)
    )
    if shifted or (axes[-2].size, axes[-1].size) != shape[-2:]:
        raise UnsupportedMappingError
    return np.ravel_multi_index(np.ix_(*axes[:-2]), shape[:-2]).ravel().astype(np.int64)


def unsupported(path: Path, name: str) -> SourceError:
    return SourceError(
        f"{path}: the virtual data set /{name} assembles its frames from parts that overlap or are "
        "irregular, so missing ones could not be detected. Write it out as an ordinary data set, "
        "or pass it from Python as an array."
    )


def _axis_indices(size: int, start: int, stride: int, blocks: int, block: int) -> Indices:
    """Unlimited selections, and those of a source cut short, are clipped to the axis."""
    if blocks == 1 or stride == block:
        return np.arange(start, min(start + blocks * block, size), dtype=np.int64)
    starts = np.arange(start, min(start + blocks * stride, size), stride, dtype=np.int64)
    indices: Indices = (starts[:, None] + np.arange(min(block, size))).ravel()
    return indices[indices < size]


def _is_numbered(pattern: str) -> bool:
    return "%b" in pattern.replace("%%", "")


def _numbers_present(holder: Path, pattern: str) -> list[int]:
    """The block numbers for which a file exists."""
    numbers = set()
    for template in {pattern, os.path.basename(pattern)} if _is_numbered(pattern) else ():
        pieces = _expand(template, "\0").split("\0")
        for name in glob.glob("[0-9]*".join(map(glob.escape, pieces)), root_dir=holder.parent):
            if match := re.fullmatch("(0|[1-9][0-9]{0,5})".join(map(re.escape, pieces)), name):
                numbers.add(int(match[1]))
    return sorted(numbers)


def _expand(pattern: str, block: int | str) -> str:
    return "%".join(part.replace("%b", str(block)) for part in pattern.split("%%"))
