"""Which data sets of an HDF5 file are the frames, and how the files of a Dectris acquisition are named."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.metadata.axes import ASSUMED, Labels, order_of, says_it_is_a_scan
from qem_dask.metadata.conventions import Tree, date_in, labels_of, main_array
from qem_dask.metadata.selection import Selection, as_raster
from qem_dask.sources.hdf5.checked import bytes_to_read, read_whole
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory
from qem_dask.sources.hdf5.opening import linked_path, open_hdf5
from qem_dask.sources.hdf5.virtual import files_named
from qem_dask.util.fields import text
from qem_dask.util.memory import MIB, HostArray
from qem_dask.util.text import listed, shape_text

DATA = "entry/data/data"
DETECTOR = "entry/instrument/detector"
SPECIFIC = f"{DETECTOR}/detectorSpecific"
_MEMBER = re.compile(r"entry/data/data_(\d{6,})")
MASTER_ENDING = "_master.h5"
NXEM_ENDING = "_em_metadata.h5"
_SHARD = re.compile(r"(.*)_data_\d{6,}\.h5", re.DOTALL)
_MOST_CHANNELS = 4  # thresholds of a detector
_MOST_LABEL_BYTES = 64 * MIB


class Layout(NamedTuple):
    datasets: list[str]  # joined in this order
    is_dectris: bool


def find_layout(path: Path, inventory: Inventory, dataset: str | None) -> Layout:
    members = sorted((int(match[1]), match[0]) for match in map(_MEMBER.fullmatch, inventory.fields) if match)
    if dataset is not None:
        name = dataset.strip("/")
        return Layout([name], name.startswith(("entry/data/", DETECTOR)) and _is_dectris(path, inventory))
    if members and inventory.own_name(DATA) not in inventory.arrays:
        # A number that is skipped is listed all the same, to be reported as missing.
        numbers = range(1, min(members[-1][0], 10 * len(members)) + 1)
        named = {number: f"entry/data/data_{number:06}" for number in numbers} | dict(members)
        return Layout([named[number] for number in sorted(named)], True)
    if DATA in inventory.fields and _is_dectris(path, inventory):
        return Layout([DATA], True)
    candidates = list(inventory.arrays) or [name for name in inventory.linked_files if name == DATA]
    is_scan = partial(is_labelled_scan, path, inventory)
    main = main_array(inventory.arrays, is_scan)
    if main is not None and (not inventory.event_lists or is_scan(main)):
        return Layout([main], False)
    if inventory.event_lists:
        others = f" --dataset takes an array beside it: {candidates_text(inventory)}." if candidates else ""
        raise SourceError(
            f"{path} holds a list of events, /{inventory.event_lists[0]}, and a .qem holds frames. "
            f"Keep the file, or make frames with the program that wrote it.{others}"
        )
    if len(candidates) == 1:
        return Layout(candidates, False)
    if not candidates:
        raise SourceError(f"{path} holds no 3D or 4D array. Pass the scan's {MASTER_ENDING} file.")
    raise SourceError(
        f"{path} holds several arrays. Choose one with --dataset: {candidates_text(inventory)}."
    )


def candidates_text(inventory: Inventory) -> str:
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
    dimensions = inventory.dimensions.get(name, ())
    numbers = partial(_numbers, path, inventory)
    return labels_of(Tree(name, shape, inventory.fields, numbers, dimensions, partial(numbers, axes=2)))


def is_labelled_scan(path: Path, inventory: Inventory, name: str) -> bool:
    """True if the file says that this array is a 4D scan."""
    labels = labels_in(path, inventory, name, inventory.arrays[name])
    with suppress(SourceError):
        arrangement = order_of(name, inventory.arrays[name], labels)
        navigates = any(axis.navigates for axis in labels.axes)
        is_labelled = arrangement.origin != ASSUMED or navigates or "datacube" in name.lower()
        is_real = not text(inventory.fields, name).startswith("complex")
        return is_labelled and is_real and says_it_is_a_scan(arrangement, labels)
    return False


def dectris_labels(inventory: Inventory, shape: tuple[int, ...], selection: Selection) -> Labels:
    """The second of four axes is a channel, unless nothing names channels and it looks like a scan's."""
    given, fields = inventory.fields.get("entry/data/channel"), inventory.fields
    names = [name for name in (given if isinstance(given, list) else [given]) if isinstance(name, str)]
    order = "frame,ky,kx" if len(shape) == 3 else ""
    if len(shape) == 4:
        is_said = shape[1] > 1 and shape[:2] in (selection.scan_shape, as_raster(fields.get("@scan_shape")))
        is_grid = given is None and selection.channel is None and (is_said or shape[1] > _MOST_CHANNELS)
        order = "y,x,ky,kx" if is_grid else "frame,channel,ky,kx"
    return Labels(order=order, channels=names, acquired=date_in(fields))


def _numbers(path: Path, inventory: Inventory, name: str, axes: int = 1) -> HostArray | None:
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


def stem_of(path: Path) -> str:
    return path.name.removesuffix(MASTER_ENDING) if path.name.endswith(MASTER_ENDING) else path.stem


def shard_stem(path: Path) -> str | None:
    match = _SHARD.fullmatch(path.name)
    return match[1] if match else None


def master_beside(path: Path) -> Path | None:
    """The master that a shard or companion belongs to, if it lies in the same folder."""
    if path.name.endswith(MASTER_ENDING):
        return None
    stem = shard_stem(path) or (
        path.name.removesuffix(NXEM_ENDING) if path.name.endswith(NXEM_ENDING) else None
    )
    master = path.with_name((stem or path.stem) + MASTER_ENDING)
    if master.exists() and path.suffix == ".h5":
        return master
    shard = path if shard_stem(path) else path.with_name(f"{stem or path.stem}_data_000001.h5")
    if not shard.exists() or shard in frame_files_named_by(path):
        return None
    others = (other for other in sorted(path.parent.glob("*.h5")) if not shard_stem(other))
    return next((other for other in others if shard in frame_files_named_by(other)), None)


def shards_named_like(paths: Iterable[Path]) -> set[Path]:
    """Every shard, finished or not, whose name puts it in one acquisition with any of these files."""
    stems = {(path.parent, shard_stem(path) or path.name.removesuffix(MASTER_ENDING)) for path in paths}
    found = set()
    for folder in {folder for folder, _ in stems}:
        with suppress(OSError):  # a folder may let its files be read, but not listed
            for name in os.listdir(folder):
                match = _SHARD.fullmatch(name.removesuffix(".tmp"))
                if match and (folder, match[1]) in stems:
                    found.add(folder / name)
    return found


def frame_files_named_by(master: Path) -> set[Path]:
    """The files that a master leads to, which finds the shards of a renamed master."""
    try:
        with open_hdf5(master) as file:
            return files_named_in(master, take_inventory(file)) - {master}
    except SourceError:
        return set()


def files_named_in(holder: Path, inventory: Inventory) -> set[Path]:
    linked = {linked_path(holder, link.filename) for link in inventory.linked_files.values()}
    return linked.union(*(files_named(holder, pattern) for pattern in inventory.value_files))
