"""Interpret a Dectris acquisition: which files belong to it, and what they say about the instrument.

An acquisition is a master file, the shards that hold its frames, and the companions that scan software adds.
"""

import os
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities, measured, paired
from qem_dask.sources.hdf5.inventory import Inventory, fingerprint, read_inventory, read_whole
from qem_dask.sources.hdf5.layout import FrameArray
from qem_dask.sources.hdf5.opening import (
    Metadata,
    UnusualFileError,
    linked_path,
    locate,
    open_hdf5,
    open_object,
)
from qem_dask.sources.hdf5.virtual import files_named
from qem_dask.storage.files import SourceFile, names_starting
from qem_dask.util.fields import Json, scalar, text, whole_number
from qem_dask.util.memory import Mask
from qem_dask.util.text import shape_text

DATA = "entry/data/data"
DETECTOR = "entry/instrument/detector"
SPECIFIC = f"{DETECTOR}/detectorSpecific"
MASTER_ENDING = "_master.h5"
NXEM_ENDING = "_em_metadata.h5"
_SHARD = re.compile(r"(.*)_data_\d{6,}\.h5", re.DOTALL)
# Software that streams frames asks for the most triggers there can be, and stops when it likes.
_OPEN_ENDED = 2**24 - 1
_FRAME_NUMBERS = (b"image_nr_low", b"image_nr_high")
_SHAPE_MESSAGE, _ATTRIBUTE_MESSAGE, _SYMBOL_TABLE_MESSAGE = 1, 12, 17
_SHARED_MESSAGE = 0x02  # a flag
# These messages say whether a heap and a B-tree list an object's links, or its attributes.
_LIST_MESSAGES, _NO_HEAP = (2, 21), b"\xff" * 16
NXEM_LINK = "entry/instrument/electron_microscope"
NXEM_GROUP, STEM_GROUP = "electron_microscope", "STEM Metadata"
_REGULAR = f"{NXEM_GROUP}/scan_controller/regular_scan"
# The fields that give the scan's rows and columns.
NXEM_SIZES = (f"{_REGULAR}/n_pixels_y", f"{_REGULAR}/n_pixels_x")
STEM_SIZES = (f"{STEM_GROUP}@NumPixelsY", f"{STEM_GROUP}@NumPixelsX")


# Which files belong together


def stem_of(path: Path) -> str:
    """Give the name of a file without `_master.h5` or, if it ends otherwise, without its suffix."""
    return path.name.removesuffix(MASTER_ENDING) if path.name.endswith(MASTER_ENDING) else path.stem


def shard_stem(path: Path) -> str | None:
    """Give the name of a shard without its `_data_NNNNNN.h5`, or None for any other file."""
    match = _SHARD.fullmatch(path.name)
    return match[1] if match else None


def master_beside(path: Path) -> Path | None:
    """Find the master that a shard or companion belongs to, if it lies in the same folder."""
    if path.name.endswith(MASTER_ENDING):
        return None
    stem = shard_stem(path) or path.stem
    if path.name.endswith(NXEM_ENDING):
        stem = path.name.removesuffix(NXEM_ENDING) or stem
    master = path.with_name(stem + MASTER_ENDING)
    if master.exists() and path.suffix == ".h5":
        return master
    shard = path if shard_stem(path) else path.with_name(f"{stem}_data_000001.h5")
    if not shard.exists() or shard in frame_files_named_by(path):
        return None
    others = (other for other in sorted(path.parent.glob("*.h5")) if not shard_stem(other))
    return next((other for other in others if shard in frame_files_named_by(other)), None)


def shards_named_like(paths: Iterable[Path]) -> set[Path]:
    """Find every shard, finished or not, whose name puts it in one acquisition with any of these files."""
    stems = {(path.parent, shard_stem(path) or path.name.removesuffix(MASTER_ENDING)) for path in paths}
    found = set()
    for folder, stem in stems:
        with suppress(OSError):  # a folder may let its files be read, but not listed
            for name in names_starting(folder, f"{stem}_data_"):
                match = _SHARD.fullmatch(name.removesuffix(".tmp"))
                if match and match[1] == stem:
                    found.add(folder / name)
    return found


def frame_files_named_by(master: Path) -> set[Path]:
    """Find the files that a master leads to, so that a renamed master is matched with its shards."""
    try:
        return files_named_in(master, read_inventory(master)) - {master}
    except SourceError:
        return set()


def files_named_in(holder: Path, inventory: Inventory) -> set[Path]:
    """Find the files that `holder` names in links, virtual data sets and external storage."""
    linked = {linked_path(holder, link.filename) for link in inventory.linked_files.values()}
    return linked.union(*(files_named(holder, pattern) for pattern in inventory.value_files))


# Shards that are alike


class ShardTemplate(NamedTuple):
    """A shard that HDF5 has opened, and that spares it opening the others.

    If a shard has the same metadata byte for byte, HDF5 would find the same in it. Only its times, its size,
    its frame numbers and, in a detector's last shard, the number of frames may differ.
    """

    inventory: Inventory
    array: FrameArray
    metadata: Metadata
    # Fields of that metadata.
    size: range
    numbers: dict[bytes, range]  # the values of the attributes that number the frames
    length: range

    @classmethod
    def of(cls, opened: h5py.File, inventory: Inventory, array: FrameArray) -> "ShardTemplate | None":
        """Make a template of a file, if it holds nothing but an array in chunks, and plain attributes."""
        *groups, last = inventory.nodes
        attributes = [each for node in inventory.nodes for each in node.attributes.values()]
        is_plain = all(each and not each.dtype.hasobject for each in attributes)
        is_bare = all(node.is_group and not node.is_link for node in groups) and not last.is_link
        if not (is_plain and is_bare and array.chunks and array.address and last.storage):
            return None
        addresses = [opened.id.links.get_info(node.path).u for node in inventory.nodes[1:]]
        with suppress(UnusualFileError, SourceError, struct.error), array.file.opened() as descriptor:
            metadata = Metadata(descriptor)
            root, size = metadata.read_superblock()
            *_, (length, values) = (_read_object(metadata, address) for address in [root, *addresses])
            numbers = {key: field for key, field in values.items() if key in _FRAME_NUMBERS}
            for key in numbers:
                attribute = last.attributes.get(key)
                if not (attribute and isinstance(attribute.scalar, np.integer)):
                    return None
            metadata.varying += numbers.values()
            # Nothing else depends on the length of an array that grows a frame at a time.
            if array.limits[0] is None and array.allocates_by_frame and array.chunks[-2:] == array.detector:
                metadata.varying.append(length)
            if (metadata.number(size), metadata.number(length)) == (array.file.size, array.shape[0]):
                return cls(inventory, array, metadata, size, numbers, length)
        return None

    def applied_to(self, file: SourceFile, name: str) -> tuple[Inventory, FrameArray] | None:
        """Return the inventory of another shard and its array `name`, or None unless it is like this one."""
        own_name = self.array.name.lstrip("/")
        metadata = self._metadata_of(file) if name.strip("/") == own_name else None
        if metadata is None:
            return None
        *groups, last = self.inventory.nodes
        fields, attributes = dict(self.inventory.fields), dict(last.attributes)
        for key, place in self.numbers.items():
            attribute = attributes[key]
            assert attribute
            number = np.frombuffer(metadata[place], attribute.dtype)[0]
            attributes[key] = attribute._replace(fingerprint=fingerprint(None, number), scalar=number)
            fields[f"{own_name}@{key.decode()}"] = int(number)
        nodes = [*groups, replace(last, attributes=attributes)]
        inventory = replace(self.inventory, fields=fields, nodes=nodes, template=self.inventory)
        shape = (metadata.number(self.length), *self.array.shape[1:])
        if shape != self.array.shape and not inventory.shorten_last_array(shape):
            return None
        return inventory, self.array._replace(file=file, shape=shape)

    def _metadata_of(self, file: SourceFile) -> Metadata | None:
        if os.path.isfile(file.path):  # a pipe would block
            with suppress(UnusualFileError, SourceError), file.opened() as descriptor:
                metadata = Metadata(descriptor)
                if metadata.read_alike(self.metadata) and metadata.number(self.size) == file.size:
                    return metadata
        return None


def _read_object(metadata: Metadata, address: int) -> tuple[range, dict[bytes, range]]:
    """Read all of a group or an array, and raise if it has a part elsewhere.

    Returns the field with the length of its first axis, and those with the first value of each attribute.
    """
    length, values = range(0), {}
    for kind, flags, content in metadata.messages(address):
        is_dense = kind in _LIST_MESSAGES and _NO_HEAP not in metadata[content]
        if is_dense or flags & _SHARED_MESSAGE:
            raise UnusualFileError
        if kind == _SYMBOL_TABLE_MESSAGE:
            metadata.read_members(content)
        elif kind == _SHAPE_MESSAGE:
            is_old = metadata.number(content[:1]) == 1
            length = content[8:16] if is_old else content[4:12]
        elif kind == _ATTRIBUTE_MESSAGE:
            key, value = _attribute_in(metadata, content)
            values[key] = value
    return length, values


def _attribute_in(metadata: Metadata, message: range) -> tuple[bytes, range]:
    """Return an attribute's name and the field of its first value. Its type and shape lie between them."""
    version, flags, *sizes = struct.unpack_from("<BB3H", metadata[message])
    if flags:  # its type or its shape is stored elsewhere
        raise UnusualFileError
    padded = [size + -size % 8 for size in sizes] if version == 1 else sizes
    name_at, type_at, _, value_at = accumulate(padded, initial=9 if version == 3 else 8)
    value_bytes = metadata.number(message[type_at + 4 : type_at + 8])
    return metadata[message[name_at : name_at + sizes[0] - 1]], message[value_at : value_at + value_bytes]


# What the master says


def measure(fields: Json, quantity: str, key: str, default_unit: str = "", file: str = "") -> Measured | None:
    """Read a quantity from the field `key`, in the unit that the field's `units` attribute gives."""
    unit = text(fields, f"{key}@units") or default_unit
    return measured(quantity, scalar(fields, key), unit, f"{file}: {key}" if file else key)


def is_arina(fields: Json) -> bool:
    return "arina" in text(fields, f"{DETECTOR}/description").lower()


def master_calibration(fields: Json) -> Quantities:
    """Read the voltage and the dwell time from a master's fields."""
    # On an ARINA, photon_energy is the electron energy; elsewhere it is a threshold setting.
    voltage, dwell_time = (
        partial(measure, fields, path) for path in (calibration.VOLTAGE, calibration.DWELL_TIME)
    )
    return paired(
        {
            calibration.VOLTAGE: voltage(f"{DETECTOR}/incident_energy")
            or voltage("entry/instrument/beam/incident_energy")
            or (voltage(f"{SPECIFIC}/photon_energy", "eV") if is_arina(fields) else None),
            calibration.DWELL_TIME: dwell_time(f"{DETECTOR}/count_time", "s")
            or dwell_time(f"{DETECTOR}/frame_time", "s"),
        }
    )


def planned_frames(fields: Json) -> int | None:
    """Give the number of frames that the detector was set to record, if it had a limit."""
    triggers = whole_number(fields, f"{SPECIFIC}/ntrigger")
    images = whole_number(fields, f"{SPECIFIC}/nimages") or 1
    return triggers * images if triggers and max(triggers, images) < _OPEN_ENDED else None


def has_several_frames_a_position(fields: Json, positions: int) -> bool:
    """Tell whether the detector was set to take several frames at each of so many triggers."""
    triggers, images = (whole_number(fields, f"{SPECIFIC}/{name}") or 1 for name in ("ntrigger", "nimages"))
    return triggers == positions and images > 1


def frame_seconds(fields: Json) -> float | None:
    """Give the time from the start of one frame to that of the next, as the detector was set."""
    found = measure(fields, calibration.DWELL_TIME, f"{DETECTOR}/frame_time", "s")
    return found.value / 1e6 if found else None


def read_mask(master: Path, channel: str | None, detector: tuple[int, ...]) -> tuple[Mask, str | None]:
    """Read which pixels are usable. Also returns a warning if the mask is not as a detector writes it."""
    groups = [SPECIFIC, DETECTOR]
    if channel:
        groups.insert(0, f"{DETECTOR}/{channel}_channel")
    problem = "has no pixel mask"
    try:
        with open_hdf5(master) as file:
            for location in filter(None, (locate(file, f"{group}/pixel_mask") for group in groups)):
                with open_object(file, location) as mask:
                    if problem := _mask_problem(mask, detector):
                        break
                    odd_type = mask.dtype.newbyteorder("=") != np.uint32
                    warning = (
                        f"{master} has a pixel mask of {mask.dtype}, not uint32. Non-zero pixels are flagged."
                    )
                    return read_whole(mask) == 0, warning if odd_type else None
    except SourceError as error:
        problem = f"has a pixel mask that cannot be read ({error})"
    return np.ones(detector, bool), f"{master} {problem}, so it flags no pixel. --mask can flag some."


def _mask_problem(mask: object, detector: tuple[int, ...]) -> str:
    if not isinstance(mask, h5py.Dataset) or mask.dtype.kind not in "buif" or mask.is_virtual:
        return "has a pixel mask that is not a plain array of numbers"
    if mask.shape != detector:
        return f"has a {shape_text(mask.shape or (0,))} pixel mask for {shape_text(detector)} frames"
    return ""


# What the companions say


@dataclass(frozen=True)
class Companion:
    """What a file that scan software has left beside the master says about the scan."""

    path: Path
    fields: Json = field(default_factory=dict)
    raster: tuple[int, int] | None = None
    recorded: Quantities = field(default_factory=dict)
    serpentine: bool = False
    unusual_scan: str | None = None  # why the frames are not one raster
    unreadable: str | None = None
    linked_files: frozenset[Path] = frozenset()
    repeats: int = 1  # of the scan

    def reverses_rows_of(self, raster: tuple[int, int]) -> bool:
        """Tell whether every other row of a scan of this shape was recorded backwards.

        Reversing rows of another length than the recorded one would scramble the frames. Repeated scans
        that are stored as one stay in the order recorded.
        """
        if self.repeats > 1:
            return self.serpentine and self.raster == raster
        return self.serpentine and (self.raster or raster)[1] == raster[1]


def companion_paths(master: Path, inventory: Inventory, first_shard: Path) -> list[Path]:
    """List a master's companions, the one to take calibration from first.

    The companions of a renamed master are found by the name of its shards.
    """
    link = inventory.linked_files.get(NXEM_LINK)
    paths = [linked_path(master, link.filename)] if link else []
    stems = ((master, stem_of(master)), (first_shard, shard_stem(first_shard)))
    for ending in (NXEM_ENDING, ".h5"):  # only the first kind can tell of a serpentine scan
        paths += [neighbour.with_name(stem + ending) for neighbour, stem in stems if stem]
    return [path for path in dict.fromkeys(paths) if path != master and path.is_file()]


def read_companion(path: Path) -> Companion:
    """Read a companion. A file that cannot be read gives a `Companion` that says why."""
    try:
        inventory = read_inventory(path)
    except SourceError as error:
        return Companion(path, unreadable=str(error))
    fields = inventory.fields
    if nxem := {key: value for key, value in fields.items() if key.startswith(f"{NXEM_GROUP}/")}:
        companion = _nxem_companion(path, nxem)
    elif stem := {key: value for key, value in fields.items() if key.startswith(f"{STEM_GROUP}@")}:
        companion = _stem_companion(path, stem)
    else:
        companion = Companion(path, unreadable=f"{path} holds no scan metadata.")
    return replace(companion, linked_files=frozenset(files_named_in(path, inventory)))


def _raster(fields: Json, rows_key: str, columns_key: str) -> tuple[int, int] | None:
    rows, columns = whole_number(fields, rows_key), whole_number(fields, columns_key)
    return (rows, columns) if rows and columns else None


def _nxem_companion(path: Path, fields: Json) -> Companion:
    """Interpret the fields of a companion in the NeXus NXem layout."""
    keys = {
        quantity: quantity.replace("_row", "_y").replace("_column", "_x") for quantity in calibration.UNITS
    }
    found = {
        quantity: measure(fields, quantity, f"{NXEM_GROUP}/{key}", file=path.name)
        for quantity, key in keys.items()
        if quantity != calibration.BEAM_ENERGY
    }
    kind = text(fields, f"{NXEM_GROUP}/scan_controller/scan_type").lower()
    pattern = text(fields, f"{_REGULAR}/scan_pattern").lower()
    repeats = whole_number(fields, f"{_REGULAR}/n_frames") or 1
    raster = _raster(fields, *NXEM_SIZES)
    unusual = None
    if kind not in ("", "regular"):
        unusual = f"the scan is irregular (scan_type is {kind!r}), so its positions form no grid"
    elif repeats > 1 and pattern == "serpentine" and (raster or (1,))[0] % 2:
        unusual = f"a serpentine scan with an odd number of rows was repeated {repeats} times (n_frames)"
    elif pattern not in ("", "raster", "serpentine"):
        unusual = f"the scan pattern is {pattern!r}, neither raster nor serpentine"
    is_serpentine = pattern == "serpentine" and not unusual
    return Companion(path, fields, raster, paired(found), is_serpentine, unusual, repeats=repeats)


def _stem_companion(path: Path, fields: Json) -> Companion:
    """Interpret the attributes of a companion's "STEM Metadata" group."""
    found = {
        quantity: measure(fields, quantity, f"{STEM_GROUP}@{name}", unit, path.name)
        for quantity, name, unit in (
            (calibration.VOLTAGE, "High Tension", "V"),
            (calibration.CAMERA_LENGTH, "Camera Length", "m"),
        )
    }
    step = measure(fields, calibration.SCAN_STEP[0], f"{STEM_GROUP}@Pixel Size", "nm", path.name)
    if scalar(fields, f"{STEM_GROUP}@IsPixelSizeCalibrated") == 1:
        found |= dict.fromkeys(calibration.SCAN_STEP, step)
    elif step:
        fields = fields | {calibration.NOMINAL_STEP_KEY: step.value}
    return Companion(path, fields, _raster(fields, *STEM_SIZES), paired(found))
