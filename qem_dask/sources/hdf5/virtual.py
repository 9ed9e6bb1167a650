"""Resolve a virtual data set to the arrays that hold its frames.

HDF5 reads a source that it cannot open as fill values, so the converter never reads through a virtual data
set. Whole frames resolve to shards, and parts of frames to an `Assembly`.
"""

import glob
import itertools
import math
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import Arrangement
from qem_dask.metadata.selection import check_frames
from qem_dask.sources.hdf5.assembly import Assembly, unwritten_parts
from qem_dask.sources.hdf5.boxes import StoredDataset
from qem_dask.sources.hdf5.layout import FrameArray
from qem_dask.sources.hdf5.opening import Location, linked_path, missing_file
from qem_dask.sources.hdf5.reader import Gap, Shard
from qem_dask.sources.source import counts_type
from qem_dask.sources.stored import Arranged, Box, Mosaic, Piece
from qem_dask.util.memory import Indices, Mask, runs_in
from qem_dask.util.text import ranges_text, shape_text, size_text

_DEEPEST_NESTING = 8  # of virtual data sets
Place = tuple[range, ...]  # the indices that are selected along each axis
_FRAMES_TAKEN_ON_TRUST = 2**21


class UnsupportedMappingError(Exception):
    """A mapping selects something other than whole frames."""


class FrameMapping(NamedTuple):
    """The frames that `selection` picks in a source data set fill `slots` of the virtual one."""

    path: Path
    name: str
    slots: Indices
    selection: Any


class VirtualDataset:
    """The mappings of a virtual data set. They stay valid after its file is closed."""

    def __init__(self, location: Location, dataset: h5py.Dataset) -> None:
        self.location, self.sources = location, dataset.virtual_sources()
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype = counts_type(dataset.dtype)
        dataset.id.get_create_plist().fill_value_defined()  # raises where reading the value would crash
        self.fill_value = dataset.fillvalue
        self._absolute_names: dict[Path, str] = {}
        self._check_frame_count()
        self.frame_mappings: list[FrameMapping] | None = None  # None unless all sources give whole frames
        with suppress(UnsupportedMappingError):
            self.frame_mappings = list(self._frame_mappings())

    def locate(self, source: Any, block: int = 0) -> tuple[Path, str]:
        """Give the file and the name of one of `sources`. `block` replaces a %b in either."""
        holder, given = self.location.path, _expand(source.file_name, block)
        path = holder if given == "." else linked_path(holder, given)
        if os.path.isabs(given) and (other := self._absolute_names.setdefault(path, given)) != given:
            raise SourceError(f"{holder} needs both {other} and {given}. Put them back there.")
        return path, _expand(source.dset_name, block)

    def _check_frame_count(self) -> None:
        """Refuse millions of frames that a few bytes declare, since resolving takes memory for each."""
        holder, frames = self.location.path, math.prod(self.shape[:-2])
        if frames > _FRAMES_TAKEN_ON_TRUST:
            names = {source.file_name for source in self.sources} - {"."}
            paths = {holder, *(path for name in names for path in files_named(holder, name))}
            if (size := sum(path.stat().st_size for path in paths if path.exists())) < frames // 64:
                raise IncompleteSourceError(
                    f"{holder} declares {frames:,} frames, but the files that it leads to have only "
                    f"{size_text(size)}. Put the acquisition's own files, whole, beside it."
                )

    def _frame_mappings(self) -> Iterator[FrameMapping]:
        unmapped = math.prod(self.shape[:-2])
        for source in self.sources:
            slots = selected_slots(source.vspace, self.shape)
            unmapped -= slots.size
            if unmapped < 0:
                raise UnsupportedMappingError
            parts = [slots]
            if _is_numbered(source.file_name + source.dset_name):
                # Each block has a source of its own, and HDF5 ends the data set at the first that is missing.
                length = math.prod(source.vspace.get_regular_hyperslab()[3][:-2])
                last_present = max(_numbers_present(self.location.path, source.file_name), default=0)
                blocks = max(-(-slots.size // length), last_present + 1)
                parts = [slots[block * length : (block + 1) * length] for block in range(blocks)]
            for block, part in enumerate(parts):
                yield FrameMapping(*self.locate(source, block), part, source.src_space)


FoundDataset = FrameArray | VirtualDataset


def unsupported(path: Path, name: str) -> SourceError:
    """Make the error for a virtual data set whose mappings cannot be checked for missing frames."""
    return SourceError(
        f"{path}: the virtual data set /{name} assembles its frames from parts that overlap or are "
        "irregular, so missing ones could not be detected. Write it out as an ordinary data set, "
        "or pass it from Python as an array."
    )


def files_named(holder: Path, pattern: str) -> list[Path]:
    """List the files that a virtual data set in `holder` may mean by this name."""
    numbers = _numbers_present(holder, pattern) if _is_numbered(pattern) else [0]
    return [linked_path(holder, _expand(pattern, number)) for number in numbers]


def declared_sources(
    dataset: h5py.Dataset, channel: int
) -> Iterator[tuple[str, str, range, tuple[int, ...]]]:
    """Yield what a virtual data set says of each source of a channel, without looking for any file.

    That is the file's name, the data set's name, the frames that the source gives, and its shape after the
    first axis.
    """
    inner = dataset.shape[1:]
    for space, file_name, name, selected in dataset.virtual_sources():
        frames, channels = np.divmod(selected_slots(space, dataset.shape), math.prod(inner[:-2]))
        if channel in channels:
            shape = selected.shape[1:] if selected.shape else inner
            yield file_name, name, range(int(frames[0]), int(frames[-1]) + 1), shape


def mappings_text(dataset: h5py.Dataset) -> str:
    """Spell out the mappings of a virtual data set, to compare them with a copy's."""
    sources = dataset.virtual_sources()
    return repr([(_selected(here), *names, _selected(there)) for here, *names, there in sources])


def _selected(space: Any) -> object:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return space.get_select_type()
    if space.is_regular_hyperslab():
        return space.get_regular_hyperslab()
    return space.get_select_hyper_blocklist().tolist()


# Sources that give whole frames


@dataclass
class ShardResolver:
    """Follows virtual data sets, through any that are nested in them, down to shards."""

    find: Callable[[Path, str], FoundDataset | None]  # gives None if the frames have another shape or type
    check_numbers: Callable[[FrameArray, int], None]  # is told of each array that is taken whole, and where
    add_file: Callable[[Path], object]  # is told of each source that gives no wanted frame
    visited: set[Location]  # collects the virtual data sets on the way

    def resolve(
        self, virtual: VirtualDataset, frames: Indices, slots: Indices, depth: int = 0
    ) -> Iterator[Shard | Gap]:
        """Yield the shards that give `frames`, which lie at the rising `slots` of `virtual`, and the gaps."""
        if virtual.frame_mappings is None:
            raise unsupported(*virtual.location)
        self.visited.add(virtual.location)
        unmapped = np.ones(slots.size, bool)
        for mapping in sorted(virtual.frame_mappings, key=lambda mapping: mapping.slots[:1].tolist()):
            places = np.searchsorted(slots, mapping.slots).clip(max=slots.size - 1)
            used = np.flatnonzero(slots[places] == mapping.slots) if slots.size else places[:0]
            if used.size:
                if not unmapped[places[used]].all() or depth > _DEEPEST_NESTING:
                    raise unsupported(*virtual.location)
                unmapped[places[used]] = False
                yield from self._resolve_mapping(virtual, mapping, frames[places[used]], used, depth)
            elif mapping.path.exists():  # a file of other channels still belongs to the acquisition
                self.add_file(mapping.path)
            elif not mapping.slots.size:  # an unlimited data set shrinks to the sources that are there
                yield Gap.from_error(int(frames[-1]) + 1 if frames.size else 0, missing_file(mapping.path))
        if unmapped.any():
            missing = frames[unmapped]
            problem = (
                f"{virtual.location.path}: frames {ranges_text(runs_in(missing))} are mapped to no file."
            )
            yield Gap(int(missing[0]), problem)

    def _resolve_mapping(
        self, virtual: VirtualDataset, mapping: FrameMapping, frames: Indices, used: Indices, depth: int
    ) -> Iterator[Shard | Gap]:
        """Resolve `frames`, which are numbers `used` of the frames that the mapping selects."""
        try:
            source = self.find(mapping.path, mapping.name)
            if source is None:
                return
            check_frames(mapping.path, math.prod(source.shape[:-2]), source.shape[-2:])
            if len(source.shape) > 4:
                raise UnsupportedMappingError
            available = selected_slots(mapping.selection, source.shape)
        except SourceError as error:
            yield Gap.from_error(int(frames[0]), error)
            return
        except UnsupportedMappingError:
            raise unsupported(*virtual.location) from None
        present = used < available.size
        if not present.all():
            missing = frames[~present]
            problem = (
                f"{mapping.path} is too short: it lacks frames {ranges_text(runs_in(missing))} of the scan."
            )
            yield Gap(int(missing[0]), problem)
        frames, slots = frames[present], available[used[present]]
        if isinstance(source, VirtualDataset):
            yield from self.resolve(source, frames, slots, depth + 1)
        elif slots.size:
            if depth == 0 and slots.size == source.shape[0] and frames[-1] - frames[0] == slots.size - 1:
                self.check_numbers(source, int(frames[0]))
            yield from _as_shards(source, frames, slots)


def _as_shards(array: FrameArray, frames: Indices, slots: Indices) -> list[Shard]:
    """Cut frames into shards, wherever the frames stop being consecutive or the slots evenly spaced."""
    stride = int(slots[1] - slots[0]) if slots.size > 1 else 1
    cuts = np.flatnonzero((np.diff(frames) != 1) | (np.diff(slots) != stride)) + 1
    starts, stops = [0, *cuts.tolist()], [*cuts.tolist(), slots.size]
    return [
        Shard(array, int(frames[start]), stop - start, int(slots[start]), stride)
        for start, stop in zip(starts, stops, strict=True)
    ]


def selected_slots(selection: Any, shape: tuple[int, ...]) -> Indices:
    """Give the slots of the whole frames that a dataspace selects in an array of `shape`, in order."""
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
    """Give the slots of a regular hyperslab. `pattern` has each axis's start, stride, count and block."""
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


def _axis_indices(size: int, start: int, stride: int, blocks: int, block: int) -> Indices:
    """Give what a hyperslab selects along one axis, clipped to the axis's `size`."""
    if blocks == 1 or stride == block:
        return np.arange(start, min(start + blocks * block, size), dtype=np.int64)
    starts = np.arange(start, min(start + blocks * stride, size), stride, dtype=np.int64)
    indices: Indices = (starts[:, None] + np.arange(min(block, size))).ravel()
    return indices[indices < size]


def _is_numbered(pattern: str) -> bool:
    return "%b" in pattern.replace("%%", "")


def _numbers_present(holder: Path, pattern: str) -> list[int]:
    """List the block numbers for which a file with this numbered name exists."""
    numbers = set()
    for template in {pattern, os.path.basename(pattern)} if _is_numbered(pattern) else ():
        pieces = _expand(template, "\0").split("\0")
        for name in glob.glob("[0-9]*".join(map(glob.escape, pieces)), root_dir=holder.parent):
            if match := re.fullmatch("(0|[1-9][0-9]{0,5})".join(map(re.escape, pieces)), name):
                numbers.add(int(match[1]))
    return sorted(numbers)


def _expand(pattern: str, block: int | str) -> str:
    """Replace %b in a source's name by the block number, and %% by %, as HDF5 does."""
    return "%".join(part.replace("%b", str(block)) for part in pattern.split("%%"))


# Sources that give parts of frames


def virtual_assembly(
    virtual: VirtualDataset, arrangement: Arrangement, find: Callable[[Path, str], FoundDataset]
) -> Assembly:
    """Join the sources of a virtual data set that takes parts of frames, such as detector modules."""
    location, dtype = virtual.location, virtual.dtype
    shape, token = arrangement.stored_shape, uuid.uuid4().hex
    pieces: list[tuple[FrameArray, Piece]] = []
    taken: dict[FrameArray, set[Place]] = defaultdict(set)
    for source in virtual.sources:
        path, name = virtual.locate(source)
        array = find(path, name)
        if isinstance(array, VirtualDataset):
            raise unsupported(*location)
        place, part = _place(source.vspace, shape), _place(source.src_space, array.shape)
        if place is None or part is None or any(axis.step != 1 for axis in part):
            raise unsupported(*location)
        is_inside = all(axis.stop <= size for axis, size in zip(part, array.shape, strict=True))
        if array.dtype != dtype or not is_inside or _size(place) != _size(part):
            is_short = array.dtype == dtype and not is_inside
            error_type = IncompleteSourceError if is_short else SourceError
            raise error_type(
                f"{path} holds {shape_text(array.shape)} {array.dtype}, which is not what {location.path} "
                "takes from it. Put the acquisition's own files, whole, beside it."
            )
        pieces += ((array, each) for each in _pieces(location, StoredDataset(array, token), place, part))
        taken[array].add(part)
    partly_taken = {
        array.file.path for array, parts in taken.items() if not _tile_exactly(parts, array.shape)
    }
    return _Mappings(location, dtype, virtual.fill_value, pieces, list(taken), partly_taken).of_scan(
        arrangement
    )


class _Mappings(NamedTuple):
    """The checked mappings of a virtual data set, which may hold a series."""

    location: Location
    dtype: np.dtype[Any]
    fill: Any
    pieces: list[tuple[FrameArray, Piece]]
    arrays: list[FrameArray]
    partly_taken: set[Path]

    def of_scan(self, arrangement: Arrangement) -> Assembly:
        own = [(array, piece) for array, piece in self.pieces if _is_in_scan(piece.place, arrangement)]
        arrays, pieces = list(dict.fromkeys(array for array, _ in own)), [piece for _, piece in own]
        covered = _covered(self.location, arrangement, [piece.place for piece in pieces])
        shape, first = arrangement.stored_shape, pieces[0].array
        chunks = first.chunks if len(first.shape) == len(shape) else None
        mosaic = Mosaic(shape, self.dtype, chunks, pieces, None if covered.all() else self.fill)
        unwritten = [problem for array in arrays for problem in unwritten_parts(array, arrangement)]
        scan = Arranged(mosaic, arrangement)
        return Assembly(scan, self.arrays, self.partly_taken, covered, unwritten, arrays, self.of_scan)


def _place(selection: Any, shape: tuple[int, ...]) -> Place | None:
    """Give the indices that a dataspace selects along each axis, or None unless they are evenly spaced."""
    if selection.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(map(range, shape))
    with suppress(RuntimeError, ValueError):
        place = []
        for start, stride, blocks, block in zip(*selection.get_regular_hyperslab(), strict=True):
            if h5py.h5s.UNLIMITED in (blocks, block) or (1 not in (blocks, block) and stride != block):
                return None
            step = stride if block == 1 < blocks else 1
            place.append(range(start, start + (blocks * block - 1) * step + 1, step))
        return tuple(place) if len(place) == len(shape) else None
    return None


def _is_in_scan(place: Place, arrangement: Arrangement) -> bool:
    """Tell whether a box has any of the chosen channel."""
    roles = arrangement.roles
    return "channel" not in roles or arrangement.channel in place[roles.index("channel")]


def _size(place: Place) -> int:
    return math.prod(map(len, place))


def _pieces(location: Location, array: StoredDataset, place: Place, taken: Place) -> list[Piece]:
    """Pair the part `taken` from a source with its `place` in the virtual data set, in boxes of one shape."""
    here, there = ([len(axis) for axis in each if len(axis) > 1] for each in (place, taken))
    if here == there:
        return [Piece(array, place, taken)]
    if len(place) < 4 or len(taken) != 3 or list(map(len, place[-2:])) != list(map(len, taken[1:])):
        raise unsupported(*location)
    width = len(place[-3])  # a stack of frames fills the rows of a scan, or of several scans
    rows = itertools.product(*([range(at, at + 1) for at in axis] for axis in place[:-3]))
    return [
        Piece(array, (*row, *place[-3:]), (taken[0][index * width :][:width], *taken[1:]))
        for index, row in enumerate(rows)
    ]


def _tile_exactly(parts: set[Place], shape: tuple[int, ...]) -> bool:
    """Tell whether the boxes hold every index of `shape` exactly once."""
    edges = [
        sorted({0, size, *(end for part in parts for end in (part[axis].start, part[axis].stop))})
        for axis, size in enumerate(shape)
    ]
    cells = np.zeros([len(each) - 1 for each in edges], np.int32)
    for part in parts:
        ends = (
            np.searchsorted(each, [axis.start, axis.stop]) for each, axis in zip(edges, part, strict=True)
        )
        cells[tuple(slice(*pair) for pair in ends)] += 1
    return bool((cells == 1).all())


def _covered(location: Location, arrangement: Arrangement, places: list[Place]) -> Mask:
    """Find the pixels that the detector's modules cover, and refuse an incomplete data set.

    Each module must give every frame, once. Only strips narrower than a module may lie between modules.
    """
    axes = arrangement.axes
    modules: dict[tuple[range, range], list[Place]] = defaultdict(list)  # the frames that each gives
    for place in places:
        modules[place[axes[-2]], place[axes[-1]]].append(tuple(place[axis] for axis in axes[:-2]))
    covered = np.zeros(arrangement.detector, bool)
    scan = f"scan {arrangement.channel} of its series" if arrangement.other_channels else "its scan"
    problem = "" if modules else f"maps {scan} to no file"
    for (rows, columns), shares in modules.items():
        frames = np.zeros(arrangement.shape[:-2], bool)
        for share in shares:
            frames[_slices(share)] = True
        if covered[_slices((rows, columns))].any() or sum(map(_size, shares)) > frames.sum():
            raise unsupported(*location)
        covered[_slices((rows, columns))] = True
        if not frames.all():
            problem = (
                f"maps frame {frames.argmin()} of the module at pixel {rows.start, columns.start} to no file"
            )
    if not problem and not covered.all():
        height, width = (min(len(module[axis]) for module in modules) for axis in (0, 1))
        # A summed-area table counts the covered pixels in every window of a module's size.
        totals = np.pad(covered.cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
        down = totals[height:] - totals[:-height]
        if not (down[:, width:] - down[:, :-width]).all():
            problem = "has no file for one of its modules"
    if problem:
        raise IncompleteSourceError(
            f"{location.path}: the virtual data set /{location.name} {problem}, so that is missing. "
            "Make it again with all its sources."
        )
    return covered[arrangement.flips[-2:]]


def _slices(place: Place) -> Box:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in place)
