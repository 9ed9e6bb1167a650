"""A data set that is no run of whole frames: its axes lie in another order, or it joins detector modules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import Arrangement
from qem_dask.sources.hdf5 import virtual
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.opening import Location, linked_path, open_hdf5
from qem_dask.sources.hdf5.shards import FrameArray
from qem_dask.sources.stored import Arranged, Box, Mosaic, Piece, counts_type
from qem_dask.util.memory import HostArray, Mask
from qem_dask.util.text import shape_text

Place = tuple[range, ...]


class Assembly(NamedTuple):
    array: Arranged
    parts: list[FrameArray]
    partly_taken: set[Path]
    covered: Mask  # False in the gaps between modules
    unwritten: list[str]  # a sentence for each part that lacks chunks


class _DataSet(NamedTuple):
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
    covered, unwritten = np.ones(arrangement.detector, bool), list(_never_written(array, arrangement))
    return Assembly(Arranged(_DataSet(array), arrangement), [array], set(), covered, unwritten)


def virtual_assembly(
    location: Location, arrangement: Arrangement, find: Callable[[Path, str], FrameArray | None]
) -> Assembly:
    """`find` gives None for a source that is virtual itself."""
    with open_hdf5(location.path) as file:
        dataset = file[location.name]
        dtype, fill, sources = counts_type(dataset.dtype), dataset.fillvalue, dataset.virtual_sources()
    shape, pieces, taken = arrangement.stored_shape, list[Piece](), defaultdict[FrameArray, set[Place]](set)
    for target, file_name, name, selection in sources:
        path = location.path if file_name == "." else linked_path(location.path, file_name.replace("%%", "%"))
        if (array := find(path, name)) is None:
            raise virtual.unsupported(*location)
        place, part = _place(target, shape), _place(selection, array.shape)
        if place is None or part is None or any(axis.step != 1 for axis in part):
            raise virtual.unsupported(*location)
        is_inside = all(axis.stop <= size for axis, size in zip(part, array.shape, strict=True))
        if array.dtype != dtype or not is_inside or _size(place) != _size(part):
            raise (IncompleteSourceError if array.dtype == dtype and not is_inside else SourceError)(
                f"{path} holds {shape_text(array.shape)} {array.dtype}, which is not what {location.path} "
                "takes from it. Put the acquisition's own files, whole, beside it."
            )
        pieces += _pieces(location, _DataSet(array), place, part)
        taken[array].add(part)
    covered = _covered(location, arrangement, [piece.place for piece in pieces])
    chunks = pieces[0].array.chunks if len(pieces[0].array.shape) == len(shape) else None
    mosaic = Mosaic(shape, dtype, chunks, pieces, None if covered.all() else fill)
    return Assembly(
        Arranged(mosaic, arrangement),
        list(taken),
        {array.file.path for array, parts in taken.items() if not _tile(parts, array.shape)},
        covered,
        [problem for array in taken for problem in _never_written(array, arrangement)],
    )


def _never_written(array: FrameArray, arrangement: Arrangement) -> Iterator[str]:
    """A series may lack its other scans. Reading a chunk that is not there is an error too."""
    with open_hdf5(array.file.path) as file:
        dataset, needed = file[array.name].id, 1
        found = dataset.get_num_chunks() if array.chunks else dataset.get_storage_size()
    if array.chunks:
        needed = math.prod(-(-size // length) for size, length in zip(array.shape, array.chunks, strict=True))
    if found * max(len(arrangement.channels), 1) < needed:
        yield f"{array.file.path}: parts of {array.name} were never written."


def _place(selection: Any, shape: tuple[int, ...]) -> Place | None:
    """None unless a dataspace selects evenly spaced indices along each axis."""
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


def _size(place: Place) -> int:
    return math.prod(map(len, place))


def _pieces(location: Location, array: _DataSet, place: Place, taken: Place) -> list[Piece]:
    here, there = ([len(axis) for axis in each if len(axis) > 1] for each in (place, taken))
    if here == there:
        return [Piece(array, place, taken)]
    if (len(place), len(taken)) != (4, 3) or list(map(len, place[2:])) != list(map(len, taken[1:])):
        raise virtual.unsupported(*location)
    width = len(place[1])  # a stack of frames fills the rows of a scan
    return [
        Piece(array, (range(row, row + 1), *place[1:]), (taken[0][index * width :][:width], *taken[1:]))
        for index, row in enumerate(place[0])
    ]


def _tile(parts: set[Place], shape: tuple[int, ...]) -> bool:
    """True if boxes hold every index once."""
    edges = [
        sorted({0, size, *(end for part in parts for end in (part[axis].start, part[axis].stop))})
        for axis, size in enumerate(shape)
    ]
    cells = np.zeros([len(each) - 1 for each in edges], np.int32)
    for part in parts:
        cells[
            tuple(slice(*np.searchsorted(e, [a.start, a.stop])) for e, a in zip(edges, part, strict=True))
        ] += 1
    return bool((cells == 1).all())


def _covered(location: Location, arrangement: Arrangement, places: list[Place]) -> Mask:
    """Each module must give every frame, once. Only strips narrower than a module may lie between them."""
    axes, modules = arrangement.axes, defaultdict[tuple[range, range], list[Place]](list)
    for place in places:
        if (
            "channel" not in arrangement.roles
            or arrangement.channel in place[arrangement.roles.index("channel")]
        ):
            modules[place[axes[-2]], place[axes[-1]]].append(tuple(place[axis] for axis in axes[:-2]))
    covered, problem = np.zeros(arrangement.detector, bool), "" if modules else "has no frames"
    for (rows, columns), shares in modules.items():
        frames = np.zeros(arrangement.shape[:-2], bool)
        for share in shares:
            frames[_slices(share)] = True
        if covered[_slices((rows, columns))].any() or sum(map(_size, shares)) > frames.sum():
            raise virtual.unsupported(*location)
        covered[_slices((rows, columns))] = True
        if not frames.all():
            problem = (
                f"maps frame {frames.argmin()} of the module at pixel {rows.start, columns.start} to no file"
            )
    if not problem and not covered.all():
        height, width = (min(len(module[axis]) for module in modules) for axis in (0, 1))
        totals = np.pad(covered.cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
        down = totals[height:] - totals[:-height]
        problem = "" if (down[:, width:] - down[:, :-width]).all() else "has no file for one of its modules"
    if problem:
        raise IncompleteSourceError(
            f"{location.path}: the virtual data set /{location.name} {problem}, so that is missing. "
            "Make it again with all its sources."
        )
    return covered[arrangement.flips[-2:]]


def _slices(place: Place) -> Box:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in place)
