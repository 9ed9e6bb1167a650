"""Which data sets of an HDF5 file are the frames, and how the files of a Dectris acquisition are named."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory, text
from qem_dask.sources.hdf5.opening import linked_path, open_hdf5
from qem_dask.sources.hdf5.virtual import files_named
from qem_dask.support.text import listed, shape_text

DATA = "entry/data/data"
DETECTOR = "entry/instrument/detector"
SPECIFIC = f"{DETECTOR}/detectorSpecific"
_MEMBER = re.compile(r"entry/data/data_(\d{6,})")
MASTER_ENDING = "_master.h5"
NXEM_ENDING = "_em_metadata.h5"
_SHARD = re.compile(r"(.*)_data_\d{6,}\.h5", re.DOTALL)


class Layout(NamedTuple):
    datasets: list[str]  # joined in this order
    is_dectris: bool  # then the second of four axes is a channel, never a scan axis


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


def channel_names(inventory: Inventory, count: int) -> list[str]:
    given = inventory.fields.get("entry/data/channel")
    given = given if isinstance(given, list) else [given]
    usable = len(given) == count and all(isinstance(name, str) for name in given)
    return given if usable else [str(index) for index in range(count)]


def choose_channel(path: Path, channels: list[str], wanted: str | int | None) -> int:
    """By name, or by position counted from 0."""
    if wanted is None and len(channels) == 1:
        return 0
    for choices in (channels, [str(index) for index in range(len(channels))]):
        if str(wanted) in choices:
            return choices.index(str(wanted))
    problem = f"has {len(channels)} channels" if wanted is None else f"has no channel {wanted!r}"
    raise SourceError(f"{path} {problem}. Choose one with --channel: {listed(channels)}.")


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
