"""Find the frames of an HDF5 file: choose its data sets, join them in order, and note every gap."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format.calibration import date_in
from qem_dask.metadata.axes import (
    ASSUMED,
    PLAIN_ORDERS,
    Arrangement,
    Labels,
    arrange,
    order_of,
    says_it_is_a_scan,
)
from qem_dask.metadata.conventions import Tree, labels_of, main_array
from qem_dask.metadata.selection import AS_STORED, Reading, Selection, as_raster, check_frames, check_type
from qem_dask.sources.hdf5.assembly import Assembly, plain_assembly
from qem_dask.sources.hdf5.dectris import DATA, DETECTOR, MASTER_ENDING, SPECIFIC, ShardTemplate, shard_stem
from qem_dask.sources.hdf5.inventory import Inventory, bytes_to_read, read_whole, take_inventory
from qem_dask.sources.hdf5.layout import FrameArray, describe_array
from qem_dask.sources.hdf5.opening import Location, linked_path, locate, missing_file, open_hdf5, open_object
from qem_dask.sources.hdf5.reader import Gap, Shard
from qem_dask.sources.hdf5.virtual import (
    FoundDataset,
    ShardResolver,
    VirtualDataset,
    unsupported,
    virtual_assembly,
)
from qem_dask.storage.files import SourceFile
from qem_dask.util.fields import Json, text, whole_number
from qem_dask.util.memory import MIB, HostArray
from qem_dask.util.text import listed, shape_text

IMAGE_IDS = "entry/data/image_id"
_RUNS_OF_FRAMES = [tuple(order.split(",")) for order in (*PLAIN_ORDERS, "frame,channel,ky,kx")]
_MEMBER = re.compile(r"entry/data/data_(\d{6,})")
_TOPSPIN_FRAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/0/Data$", re.IGNORECASE)
_MOST_TABLE_BYTES, _MOST_STORED_TABLE_BYTES = 16 * MIB, 4 * MIB
_MOST_CHANNELS = 4  # thresholds of a detector
_MOST_LABEL_BYTES = 64 * MIB


# Choosing the data sets


class FrameDatasets(NamedTuple):
    """The data sets of a file that hold the scan's frames."""

    datasets: list[str]  # joined in this order
    is_dectris: bool


def choose_datasets(path: Path, inventory: Inventory, dataset: str | None) -> FrameDatasets:
    """Choose the data sets that hold the frames, or take the `dataset` that the user has named."""
    members = sorted((int(match[1]), match[0]) for match in map(_MEMBER.fullmatch, inventory.fields) if match)
    if dataset is not None:
        name = dataset.strip("/")
        return FrameDatasets(
            [name], name.startswith(("entry/data/", DETECTOR)) and _is_dectris(path, inventory)
        )
    if members and inventory.own_name(DATA) not in inventory.arrays:
        # A number that is skipped is listed all the same, to be reported as missing.
        numbers = range(1, min(members[-1][0], 10 * len(members)) + 1)
        named = {number: f"entry/data/data_{number:06}" for number in numbers} | dict(members)
        return FrameDatasets([named[number] for number in sorted(named)], True)
    if DATA in inventory.fields and _is_dectris(path, inventory):
        return FrameDatasets([DATA], True)
    candidates = list(inventory.arrays) or [name for name in inventory.linked_files if name == DATA]
    is_scan = partial(is_labelled_scan, path, inventory)
    main = main_array(inventory.arrays, is_scan)
    if main is not None and (not inventory.event_lists or is_scan(main)):
        return FrameDatasets([main], False)
    if inventory.event_lists:
        others = f" --dataset takes an array beside it: {candidates_text(inventory)}." if candidates else ""
        raise SourceError(
            f"{path} holds a list of events, /{inventory.event_lists[0]}, and a .qem holds frames. "
            f"Keep the file, or make frames with the program that wrote it.{others}"
        )
    if len(candidates) == 1:
        return FrameDatasets(candidates, False)
    if not candidates:
        raise SourceError(
            topspin_refusal(path, inventory)
            or f"{path} holds no 3D or 4D array, so it is no scan of a kind that qem_dask knows. "
            f"Of a Dectris scan, pass the {MASTER_ENDING} file. "
            "Read any other in Python, and convert the array."
        )
    raise SourceError(
        f"{path} holds several arrays. Choose one with --dataset: {candidates_text(inventory)}."
    )


def topspin_refusal(path: Path, inventory: Inventory) -> str | None:
    """Say what to do with a file of NanoMegas' Topspin. Returns None for any other file."""
    if not any(map(_TOPSPIN_FRAME.search, inventory.fields)):
        return None
    return (
        f"{path} is a Topspin scan, with a data set for each frame, which qem_dask does not read. Keep it. "
        "Export a .blo from Topspin, or read it with rsciio.topspin in Python and convert the array."
    )


def candidates_text(inventory: Inventory) -> str:
    """List a file's arrays and their shapes, for a message."""
    return (
        listed(f"/{name} ({shape_text(shape)})" for name, shape in inventory.arrays.items())
        or "there are none"
    )


def _is_dectris(path: Path, inventory: Inventory) -> bool:
    fields = inventory.fields
    return bool(
        path.name.endswith(MASTER_ENDING)
        or shard_stem(path)
        or {"entry/data/channel", "entry/data/image_id", f"{DATA}@image_nr_low"} & set(fields)
        or text(fields, "entry/definition") == "NXmx"
        or re.search("dectris|arina|eiger", text(fields, f"{DETECTOR}/description"), re.IGNORECASE)
        or any(key.startswith(SPECIFIC) for key in fields)
    )


def labels_in(path: Path, inventory: Inventory, name: str, shape: tuple[int, ...]) -> Labels:
    """Read what another program's conventions say about the axes of an array."""
    dimensions = inventory.dimensions.get(name, ())
    numbers = partial(_numbers, path, inventory)
    return labels_of(Tree(name, shape, inventory.fields, numbers, dimensions, partial(numbers, axes=2)))


def is_labelled_scan(path: Path, inventory: Inventory, name: str) -> bool:
    """Tell whether the file says that this array is a 4D scan."""
    labels = labels_in(path, inventory, name, inventory.arrays[name])
    with suppress(SourceError):
        arrangement = order_of(name, inventory.arrays[name], labels)
        navigates = any(axis.navigates for axis in labels.axes)
        is_labelled = arrangement.origin != ASSUMED or navigates or "datacube" in name.lower()
        is_real = not text(inventory.fields, name).startswith("complex")
        return is_labelled and is_real and says_it_is_a_scan(arrangement, labels)
    return False


def dectris_labels(inventory: Inventory, shape: tuple[int, ...], selection: Selection) -> Labels:
    """Label the axes of a Dectris array.

    The second of four axes is a channel, unless nothing names channels and the axis looks like a scan's.
    """
    given, fields = inventory.fields.get("entry/data/channel"), inventory.fields
    names = [name for name in (given if isinstance(given, list) else [given]) if isinstance(name, str)]
    order = "frame,ky,kx" if len(shape) == 3 else ""
    if len(shape) == 4:
        is_scan_shape = shape[1] > 1 and shape[:2] in (
            selection.scan_shape,
            as_raster(fields.get("@scan_shape")),
        )
        is_grid = given is None and selection.channel is None and (is_scan_shape or shape[1] > _MOST_CHANNELS)
        order = "y,x,ky,kx" if is_grid else "frame,channel,ky,kx"
    return Labels(order=order, channels=names, acquired=date_in(fields))


def _numbers(path: Path, inventory: Inventory, name: str, axes: int = 1) -> HostArray | None:
    """Read an array of numbers that describes the scan, such as an axis's coordinates, if there is one."""
    if name not in inventory.fields or name in inventory.linked_files:
        return None
    with suppress(SourceError), open_hdf5(path) as file:
        item = file.get(inventory.own_name(name))
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "buif" and not item.is_virtual:
            if item.ndim == axes and bytes_to_read(item) <= _MOST_LABEL_BYTES:
                return np.asarray(read_whole(item))
            if (item.ndim, axes) == (2, 1) and math.prod(item.chunks or ()) <= _MOST_LABEL_BYTES:
                return np.asarray(item[: 2**20, 0])
    return None


# Joining them


class Numbering:
    """Checks Dectris' frame numbers, which show a shard that is short, misplaced or of another scan."""

    def __init__(self) -> None:
        self._offset: int | None = None  # a frame's number less its position

    def restart(self) -> None:
        """Accept any number next. After a shard of unknown length, the next shard is not to blame."""
        self._offset = None

    def gaps(self, path: Path, attributes: Json, first: int, frames: int) -> Iterator[Gap]:
        """Yield what is wrong with the numbers of a shard whose `frames` frames start at position `first`."""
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
    """Find the first jump in the frame numbers that an NXmx master lists, unless the list is blank."""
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
    other_shards: list[Shard] = field(default_factory=list)  # of the other channels, in a series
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
        """The arrays that frames are taken from."""
        shards = (*self.shards, *self.other_shards)
        return self.assembly.parts if self.assembly else [shard.array for shard in shards]

    def has_frames_in(self, path: Path) -> bool:
        return any(array.file.path == path for array in self.arrays)

    @cached_property
    def tables(self) -> list[str]:
        """The small 3D arrays, such as fpd's settings, that a copy holds besides the frames.

        Only a scan in one file has any. Each is smaller than the scan, and together they fit a header.
        """
        (path, inventory), *other_files = self.inventories.items()
        frames = {array.location.name for array in self.arrays}
        scan_values = self.frames * math.prod(self.arrangement.detector)
        names = [
            name
            for name, shape in inventory.arrays.items()
            if len(shape) == 3 and math.prod(shape) < scan_values and name not in frames
        ]
        if other_files or self.resolved or inventory.value_files or not names:
            return []
        with open_hdf5(path) as file:
            tables = [file.get(name) for name in names]  # a name that is not UTF-8 is not found
            fit = (
                None not in tables
                and sum(map(bytes_to_read, tables)) <= _MOST_TABLE_BYTES
                and sum(table.id.get_storage_size() for table in tables) <= _MOST_STORED_TABLE_BYTES
            )
        return names if fit else []


def discover(
    master: SourceFile,
    inventory: Inventory,
    layout: FrameDatasets,
    selection: Selection,
    before_opening: Callable[[Path], None] | None = None,
) -> Recording:
    """Join a file's data sets into one run of frames, and note all that is wrong with them.

    `before_opening` is called with each further file that HDF5 has to open.
    """
    if layout.is_dectris and selection.axes == AS_STORED:
        selection = replace(selection, axes=None)
    joiner = _Joiner(master, inventory, layout, selection, before_opening)
    for name in layout.datasets:
        joiner.join(name)
    joiner.recording.shards.sort(key=lambda shard: shard.first)
    if layout.is_dectris and layout.datasets == [DATA] and IMAGE_IDS in inventory.fields:
        joiner.recording.gaps += image_id_gaps(master.path, joiner.recording.frames)
    return joiner.recording


class _Joiner:
    """Builds a `Recording`, one data set at a time."""

    def __init__(
        self,
        master: SourceFile,
        inventory: Inventory,
        layout: FrameDatasets,
        selection: Selection,
        before_opening: Callable[[Path], None] | None,
    ) -> None:
        self.recording = Recording(files={master.path: master}, inventories={master.path: inventory})
        self._master, self._inventory, self._layout = master.path, inventory, layout
        self._selection, self._before_opening = selection, before_opening
        self._first: FoundDataset | None = None
        self._template: ShardTemplate | None = None
        self._numbering = Numbering()
        self._joined: dict[Location, str] = {}
        self._found: dict[tuple[Path, str], FoundDataset] = {}

    def join(self, name: str) -> None:
        """Add the frames of the master's data set `name`, or a gap if it cannot be read."""
        recording = self.recording
        try:
            found = self._find(self._master, name)
        except SourceError as error:
            if len(self._layout.datasets) == 1 and name not in self._inventory.linked_files:
                raise
            recording.gaps.append(Gap.from_error(recording.frames, error))
            self._numbering.restart()
            return
        if (earlier_name := self._joined.setdefault(found.location, name)) != name:
            recording.faults.append(f"/{earlier_name} and /{name} both lead to {found.location.path}.")
        if not self._matches_first(found):
            self._numbering.restart()
            return
        if found is self._first:
            self._arrange(found)
        is_as_stored = recording.arrangement.reading == Reading()
        if recording.arrangement.roles not in _RUNS_OF_FRAMES or not is_as_stored or _joins_parts(found):
            self._assemble(found)
            return
        slots = self._wanted_slots(found)
        check_frames(found.location.path, recording.frames + len(slots), found.shape[-2:])
        if slots and not isinstance(found, VirtualDataset):
            self._check_numbers(found, recording.frames)
        # A detector's channels may lie in files of their own. Every part lists them all, in one order.
        takes_all = self._selection.as_series and 1 < len(recording.arrangement.channels) <= _MOST_CHANNELS
        for first in range(slots.step) if takes_all else [slots.start]:
            is_own = first == slots.start
            for each in self._shards_in(found, range(first, slots.stop, slots.step), is_own=is_own):
                if not isinstance(each, Gap):
                    (recording.shards if is_own else recording.other_shards).append(each)
                elif is_own:
                    recording.gaps.append(each)
        recording.frames += len(slots)

    def _find(self, path: Path, name: str) -> FoundDataset:
        """Follow a name to its data set. The usual layouts open each file once: there may be thousands."""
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
        identity = self._add_file(path)
        if not known and self._template and (alike := self._template.applied_to(identity, name)):
            self.recording.inventories[path], self._found[path, name] = alike
            return self._found[path, name]
        if not known and self._before_opening:
            self._before_opening(path)
        with open_hdf5(path) as file:
            known = known or take_inventory(file)
            self.recording.inventories[path] = known
            location = Location(path, name) if name.lstrip("/") in known.arrays else locate(file, name)
            if location and location.path == path:
                own_name = known.own_name(location.name)
                found = self._found[path, name] = self._describe(identity, Location(path, own_name), file)
                if isinstance(found, FrameArray):
                    self._template = ShardTemplate.of(file, known, found)
                return found
        if location is None:
            arrays = candidates_text(self.recording.inventories[path])
            raise SourceError(
                f"{path} has no data set /{name.lstrip('/')} (its arrays: {arrays}). "
                "Check the file, and --dataset if it is given."
            )
        return self._find(*location)

    def _describe(self, file: SourceFile, location: Location, opened: h5py.File) -> FoundDataset:
        handle = h5py.h5o.open(opened.id, f"/{location.name}".encode())
        dataset = h5py.Dataset(handle, readonly=True) if isinstance(handle, h5py.h5d.DatasetID) else None
        if dataset is None or len(dataset.shape or ()) < 3:
            raise SourceError(
                f"{file.path}: /{location.name} is not a 3D or 4D array. Choose another with --dataset."
            )
        check_type(file.path, dataset.dtype)
        if dataset.is_virtual:
            return VirtualDataset(location, dataset)
        return describe_array(file, opened, dataset)

    def _add_file(self, path: Path) -> SourceFile:
        return self.recording.files.setdefault(path, SourceFile.at(path))

    def _shards_in(self, found: FoundDataset, slots: range, *, is_own: bool) -> Iterable[Shard | Gap]:
        """Find the frames at some slots of a data set. Only the chosen channel's numbers are checked."""

        def find_matching(path: Path, name: str) -> FoundDataset | None:
            source = self._find(path, name)
            return source if self._matches_first(source, frames_only=True) else None

        recording = self.recording
        if not isinstance(found, VirtualDataset):
            return [Shard(found, recording.frames, len(slots), slots.start, slots.step)] if slots else []
        check_numbers = self._check_numbers if is_own else lambda shard, first: None
        resolver = ShardResolver(find_matching, check_numbers, self._add_file, recording.resolved)
        frames = np.arange(len(slots)) + recording.frames
        return resolver.resolve(found, frames, np.arange(slots.start, slots.stop, slots.step))

    def _matches_first(self, found: FoundDataset, *, frames_only: bool = False) -> bool:
        """Tell whether a data set has the shape and type of the first one, and note a fault if not."""
        if self._first is None:
            self._first = found
        first = self._first
        start = -2 if frames_only else 1
        if (found.shape[start:], found.dtype) == (first.shape[start:], first.dtype):
            return True
        self.recording.faults.append(
            f"{found.location.path} holds {shape_text(found.shape[start:])} {found.dtype} frames, but "
            f"{first.location.path.name} holds {shape_text(first.shape[start:])} {first.dtype}."
        )
        return False

    def _arrange(self, found: FoundDataset) -> None:
        """Decide from the first data set what each axis means."""
        recording, subject = self.recording, str(self._master)
        path, name = found.location
        if self._layout.is_dectris:
            recording.labels = dectris_labels(self._inventory, found.shape, self._selection)
        else:
            recording.labels = labels_in(path, recording.inventories[path], name, found.shape)
            subject += f": /{self._layout.datasets[0]}"
        recording.arrangement = arrange(subject, found.shape, recording.labels, self._selection)
        recording.first_attributes = self._attributes(found)

    def _assemble(self, found: FoundDataset) -> None:
        """Take a data set that is not a run of whole frames as the whole scan."""
        recording, arrangement = self.recording, self.recording.arrangement
        if len(self._layout.datasets) > 1:
            if _joins_parts(found):
                raise unsupported(*found.location)
            raise SourceError(
                f"{self._master} has shards, which hold whole frames in order. Leave out --axes."
            )
        check_frames(found.location.path, arrangement.frames, arrangement.detector)
        if isinstance(found, FrameArray):
            recording.assembly = plain_assembly(found, arrangement)
        else:
            recording.resolved.add(found.location)
            recording.assembly = virtual_assembly(found, arrangement, self._find)
        recording.gaps += [Gap(0, problem) for problem in recording.assembly.unwritten]
        recording.frames = arrangement.frames
        recording.raster = arrangement.declared and arrangement.declared.raster

    def _wanted_slots(self, found: FoundDataset) -> range:
        recording, leading = self.recording, found.shape[:-2]
        if recording.arrangement.channels:
            return range(recording.arrangement.channel, math.prod(leading), leading[1])
        if len(leading) == 2:
            earlier_rows = recording.raster[0] if recording.raster else 0
            recording.raster = (earlier_rows + leading[0], leading[1])
        return range(math.prod(leading))

    def _attributes(self, found: FoundDataset) -> Json:
        fields, prefix = self.recording.inventories[found.location.path].fields, f"{found.location.name}@"
        return {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}

    def _check_numbers(self, shard: FoundDataset, first: int) -> None:
        if self._layout.is_dectris and not self.recording.raster:
            self.recording.gaps += self._numbering.gaps(
                shard.location.path, self._attributes(shard), first, shard.shape[0]
            )


def _joins_parts(found: FoundDataset) -> bool:
    """Tell whether a data set is virtual, and takes anything but whole frames from its sources."""
    return isinstance(found, VirtualDataset) and found.frame_mappings is None
