"""How the files of a Dectris acquisition are named."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qem_dask.errors import SourceError
from qem_dask.sources.hdf5 import linked_path, locate, open_hdf5
from qem_dask.sources.inventory import Inventory, take_inventory
from qem_dask.sources.virtual import files_named

MASTER_ENDING = "_master.h5"
NXEM_ENDING = "_em_metadata.h5"
_SHARD = re.compile(r"(.*)_data_\d{6,}\.h5", re.DOTALL)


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


def sort_out(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Of one folder's HDF5 files: the masters, and the first shard of each set that has no master."""
    shards = [path for path in paths if shard_stem(path)]
    masters = [path for path in paths if path.name.endswith(MASTER_ENDING)]
    stems = {stem_of(master) for master in masters}
    companions = {stem + ending for stem in stems for ending in (NXEM_ENDING, ".h5")}
    linked: set[Path] = set()
    for path in set(paths) - {*shards, *masters}:
        if path.name not in companions and _is_renamed_master(path):
            masters.append(path)
    if any(shard_stem(shard) not in stems for shard in shards):
        linked = linked.union(*map(frame_files_named_by, masters))
    orphans = {
        shard_stem(shard): shard
        for shard in reversed(shards)
        if shard_stem(shard) not in stems and shard not in linked
    }
    return sorted(masters), sorted(orphans.values())


def _is_renamed_master(path: Path) -> bool:
    try:
        with open_hdf5(path) as file:
            return bool(locate(file, "entry/data") and locate(file, "entry/instrument/detector"))
    except SourceError:
        return False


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
