"""Joining a file's data sets into one run of frames, and finding all that is wrong with it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import PLAIN_ORDERS, Arrangement, Labels, arrange
from qem_dask.metadata.selection import AS_STORED, Reading, Selection, check_frames, check_type
from qem_dask.sources.hdf5 import virtual
from qem_dask.sources.hdf5.assembly import Assembly, plain_assembly, virtual_assembly
from qem_dask.sources.hdf5.checked import read_whole
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory
from qem_dask.sources.hdf5.layouts import DATA, Layout, candidates_text, dectris_labels, labels_in
from qem_dask.sources.hdf5.opening import Location, linked_path, locate, missing_file, open_hdf5, open_object
from qem_dask.sources.hdf5.shards import FrameArray, Shard, describe_array
from qem_dask.sources.stored import counts_type
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json, whole_number
from qem_dask.util.memory import Indices, runs_in
from qem_dask.util.text import ranges_text, shape_text

IMAGE_IDS = "entry/data/image_id"
_RUNS_OF_FRAMES = [tuple(order.split(",")) for order in (*PLAIN_ORDERS, "frame,channel,ky,kx")]
_DEEPEST_NESTING = 8  # of virtual data sets


class Gap(NamedTuple):
    """Frames are missing from `frame` on. An aborted run can be converted up to the first gap."""

    frame: int
    problem: str
    is_damage: bool = False  # something is there, but wrong, so waiting will not bring those frames

    @classmethod
    def from_error(cls, frame: int, error: SourceError) -> "Gap":
        return cls(frame, str(error), is_damage=not isinstance(error, IncompleteSourceError))


class Numbering:
    """Dectris numbers its frames, which shows a shard that is short, out of place or a stranger."""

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
            problem = f"{path} starts at frame number {low}, where {first + self._offset} belongs."
            yield Gap(first, problem, is_damage=True)
        self._offset = low - first
        if high is not None and high >= low and high - low + 1 != frames:
            problem = f"{path} should hold frame numbers {low}-{high}, but has {frames:,} frames."
            yield Gap(first + min(frames, high - low + 1), problem, is_damage=frames > high - low + 1)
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
            numbers = read_whole(ids, slice(frames)).astype(np.int64)
    steps = np.diff(numbers)
    return [
        Gap(at + 1, f"{master}: frame number {numbers[at]} is followed by {numbers[at + 1]} (/{IMAGE_IDS}).")
        for at in np.flatnonzero(steps != 1)[:1].tolist()
        if steps.any()
    ]


@dataclass
class Recording:
    """The frames of an acquisition in the order recorded. Shards after a gap may be misnumbered."""

    shards: list[Shard] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # problems that no flag can waive
    frames: int = 0
    files: dict[Path, SourceFile] = field(default_factory=dict)
    inventories: dict[Path, Inventory] = field(default_factory=dict)
    resolved: set[Location] = field(default_factory=set)  # the virtual data sets on the way
    raster: tuple[int, int] | None = None  # the first two axes of a 4D array
    arrangement: Arrangement = field(init=False)  # of the first data set
    labels: Labels = field(default_factory=Labels)
    assembly: Assembly | None = None  # in place of shards
    first_attributes: Json = field(default_factory=dict)

    @property
    def arrays(self) -> list[FrameArray]:
        """Those that frames are taken from."""
        return self.assembly.parts if self.assembly else [shard.array for shard in self.shards]

    def has_frames_in(self, path: Path) -> bool:
        return any(array.file.path == path for array in self.arrays)


class _Found(NamedTuple):
    """A data set that is virtual, with its mappings, or real, with its array."""

    location: Location
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    array: FrameArray | None
    mappings: list[virtual.Mapping] | None  # None unless they take whole frames


def discover(master: SourceFile, inventory: Inventory, layout: Layout, selection: Selection) -> Recording:
    if layout.is_dectris and selection.axes == AS_STORED:
        selection = replace(selection, axes=None)
    walker = _Walker(master, inventory, layout, selection)
    for name in layout.datasets:
        walker.join(name)
    if layout.is_dectris and layout.datasets == [DATA] and IMAGE_IDS in inventory.fields:
        walker.recording.gaps += image_id_gaps(master.path, walker.recording.frames)
    return walker.recording


class _Walker:
    def __init__(self, master: SourceFile, inventory: Inventory, layout: Layout, selection: Selection):
        self.recording = Recording(files={master.path: master}, inventories={master.path: inventory})
        self._master, self._inventory, self._layout = master.path, inventory, layout
        self._selection = selection
        self._first: _Found | None = None
        self._numbering = Numbering()
        self._joined: dict[Location, str] = {}
        self._found: dict[tuple[Path, str], _Found] = {}

    def join(self, name: str) -> None:
        recording = self.recording
        try:
            found = self._find(self._master, name)
        except SourceError as error:
            if len(self._layout.datasets) == 1 and name not in self._inventory.linked_files:
                raise
            recording.gaps.append(Gap.from_error(recording.frames, error))
            self._numbering.restart()
            return
        if (twin := self._joined.setdefault(found.location, name)) != name:
            recording.faults.append(f"/{twin} and /{name} both lead to {found.location.path}.")
        if not self._matches_first(found):
            self._numbering.restart()
            return
        if found is self._first:
            self._arrange(found)
        is_as_stored = recording.arrangement.reading == Reading()
        if recording.arrangement.roles not in _RUNS_OF_FRAMES or not is_as_stored or found.mappings is None:
            self._assemble(found)
            return
        slots = self._wanted_slots(found)
        check_frames(found.location.path, recording.frames + len(slots), found.shape[-2:])
        if found.array is None:
            frames = np.arange(len(slots)) + recording.frames
            self._add_virtual(found, frames, np.arange(slots.start, slots.stop, slots.step))
            recording.shards.sort(key=lambda shard: shard.first)
        elif slots:
            self._check_numbers(found, recording.frames)
            recording.shards.append(Shard(found.array, recording.frames, len(slots), slots.start, slots.step))
        recording.frames += len(slots)

    def _find(self, path: Path, name: str) -> _Found:
        """Each file is opened once on the usual paths: there may be thousands."""
        if (path, name) in self._found:
            return self._found[path, name]
        known = self.recording.inventories.get(path)
        if known and name in known.linked_files:
            link = known.linked_files[name]
            target = linked_path(path, link.filename)
            if target != path and target not in self.recording.inventories:
                return self._find(target, link.path)
        if not path.exists():
            raise missing_file(path)
        identity = self.recording.files.setdefault(path, SourceFile.at(path))
        with open_hdf5(path) as file:
            known = self.recording.inventories[path] = known or take_inventory(file)
            location = Location(path, name) if name.lstrip("/") in known.arrays else locate(file, name)
            if location and location.path == path:
                own_name = known.own_name(location.name)
                self._found[path, name] = self._describe(identity, Location(path, own_name), file)
                return self._found[path, name]
        if location is None:
            arrays = candidates_text(self.recording.inventories[path])
            raise SourceError(
                f"{path} has no data set /{name.lstrip('/')} (its arrays: {arrays}). "
                "Check the file, and --dataset if it is given."
            )
        return self._find(*location)

    def _describe(self, file: SourceFile, location: Location, opened: h5py.File) -> _Found:
        handle = h5py.h5o.open(opened.id, f"/{location.name}".encode())
        if not isinstance(handle, h5py.h5d.DatasetID) or handle.rank < 3:
            raise SourceError(
                f"{file.path}: /{location.name} is not a 3D or 4D array. Choose another with --dataset."
            )
        dataset = h5py.Dataset(handle, readonly=True)
        check_type(file.path, dataset.dtype)
        shape, dtype = dataset.shape, counts_type(dataset.dtype)
        if not dataset.is_virtual:
            return _Found(location, shape, dtype, describe_array(file, opened, dataset), [])
        virtual.check_proportion(dataset)
        with suppress(virtual.UnsupportedMappingError):
            return _Found(location, shape, dtype, None, list(virtual.mappings_of(dataset)))
        return _Found(location, shape, dtype, None, None)

    def _matches_first(self, found: _Found, *, frames_only: bool = False) -> bool:
        first = self._first = self._first or found
        start = -2 if frames_only else 1
        if (found.shape[start:], found.dtype) == (first.shape[start:], first.dtype):
            return True
        self.recording.faults.append(
            f"{found.location.path} holds {shape_text(found.shape[start:])} {found.dtype} frames, but "
            f"{first.location.path.name} holds {shape_text(first.shape[start:])} {first.dtype}."
        )
        return False

    def _arrange(self, found: _Found) -> None:
        recording, (path, name), subject = self.recording, found.location, str(self._master)
        if self._layout.is_dectris:
            recording.labels = dectris_labels(self._inventory, found.shape, self._selection)
        else:
            recording.labels = labels_in(path, recording.inventories[path], name, found.shape)
            subject += f": /{self._layout.datasets[0]}"
        recording.arrangement = arrange(subject, found.shape, recording.labels, self._selection)
        recording.first_attributes = self._attributes(found)

    def _assemble(self, found: _Found) -> None:
        recording, arrangement = self.recording, self.recording.arrangement
        if len(self._layout.datasets) > 1:
            if found.mappings is None:
                raise virtual.unsupported(*found.location)
            raise SourceError(
                f"{self._master} has shards, which hold whole frames in order. Leave out --axes."
            )
        check_frames(found.location.path, arrangement.frames, arrangement.detector)
        if found.array:
            recording.assembly = plain_assembly(found.array, arrangement)
        else:
            recording.resolved.add(found.location)
            recording.assembly = virtual_assembly(
                found.location, arrangement, lambda path, name: self._find(path, name).array
            )
        recording.gaps += [Gap(0, problem) for problem in recording.assembly.unwritten]
        recording.frames = arrangement.frames
        recording.raster = arrangement.declared and arrangement.declared.raster

    def _wanted_slots(self, found: _Found) -> range:
        recording, leading = self.recording, found.shape[:-2]
        if recording.arrangement.channels:
            return range(recording.arrangement.channel, math.prod(leading), leading[1])
        if len(leading) == 2:
            recording.raster = (leading[0] + (recording.raster or (0,))[0], leading[1])
        return range(math.prod(leading))

    def _attributes(self, found: _Found) -> Json:
        fields, prefix = self.recording.inventories[found.location.path].fields, f"{found.location.name}@"
        return {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}

    def _check_numbers(self, shard: _Found, first: int) -> None:
        if self._layout.is_dectris and not self.recording.raster:
            self.recording.gaps += self._numbering.gaps(
                shard.location.path, self._attributes(shard), first, shard.shape[0]
            )

    def _add_virtual(self, found: _Found, frames: Indices, slots: Indices, depth: int = 0) -> None:
        """Add the shards that give `frames`, which lie at the rising `slots` of a virtual data set."""
        if found.mappings is None:
            raise virtual.unsupported(*found.location)
        self.recording.resolved.add(found.location)
        unmapped = np.ones(slots.size, bool)
        for mapping in sorted(found.mappings, key=lambda mapping: mapping.slots[:1].tolist()):
            places = np.searchsorted(slots, mapping.slots).clip(max=slots.size - 1)
            used = np.flatnonzero(slots[places] == mapping.slots) if slots.size else places[:0]
            if not used.size:
                self._note_unused(mapping, int(frames[-1]) + 1 if frames.size else 0)
                continue
            if not unmapped[places[used]].all() or depth > _DEEPEST_NESTING:
                raise virtual.unsupported(*found.location)
            unmapped[places[used]] = False
            self._add_mapping(found, mapping, frames[places[used]], used, depth)
        if unmapped.any():
            missing = frames[unmapped]
            problem = f"{found.location.path}: frames {ranges_text(runs_in(missing))} are mapped to no file."
            self.recording.gaps.append(Gap(int(missing[0]), problem))

    def _note_unused(self, mapping: virtual.Mapping, stop: int) -> None:
        """A file that holds only other channels still belongs to the acquisition."""
        if mapping.path.exists():
            self.recording.files.setdefault(mapping.path, SourceFile.at(mapping.path))
        elif not mapping.slots.size:  # an unlimited data set shrinks to the sources that are there
            self.recording.gaps.append(Gap.from_error(stop, missing_file(mapping.path)))

    def _add_mapping(
        self, found: _Found, mapping: virtual.Mapping, frames: Indices, used: Indices, depth: int
    ) -> None:
        try:
            source = self._find(mapping.path, mapping.name)
            if not self._matches_first(source, frames_only=True):
                return
            check_frames(mapping.path, math.prod(source.shape[:-2]), source.shape[-2:])
            if len(source.shape) > 4:
                raise virtual.UnsupportedMappingError
            available = virtual.selected_slots(mapping.selection, source.shape)
        except SourceError as error:
            self.recording.gaps.append(Gap.from_error(int(frames[0]), error))
            return
        except virtual.UnsupportedMappingError:
            raise virtual.unsupported(*found.location) from None
        present = used < available.size
        if not present.all():
            missing = frames[~present]
            problem = (
                f"{mapping.path} is too short: it lacks frames {ranges_text(runs_in(missing))} of the scan."
            )
            self.recording.gaps.append(Gap(int(missing[0]), problem))
        frames, slots = frames[present], available[used[present]]
        if source.array is None:
            self._add_virtual(source, frames, slots, depth + 1)
        elif slots.size:
            if depth == 0 and slots.size == source.shape[0] and frames[-1] - frames[0] == slots.size - 1:
                self._check_numbers(source, int(frames[0]))
            self.recording.shards += _as_shards(source.array, frames, slots)


def _as_shards(array: FrameArray, frames: Indices, slots: Indices) -> list[Shard]:
    """Cut wherever the frames stop being consecutive, or the slots evenly spaced."""
    stride = int(slots[1] - slots[0]) if slots.size > 1 else 1
    cuts = np.flatnonzero((np.diff(frames) != 1) | (np.diff(slots) != stride)) + 1
    starts, stops = [0, *cuts.tolist()], [*cuts.tolist(), slots.size]
    return [
        Shard(array, int(frames[start]), stop - start, int(slots[start]), stride)
        for start, stop in zip(starts, stops, strict=True)
    ]
