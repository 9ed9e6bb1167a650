"""What a folder run asks of HDF5 in the scout's process: which files are scans, and whether one is safe."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.errors import SourceError
from qem_dask.sources import Found
from qem_dask.sources.hdf5.acquisition import open_acquisition
from qem_dask.sources.hdf5.inventory import take_inventory
from qem_dask.sources.hdf5.layouts import (
    DETECTOR,
    MASTER_ENDING,
    NXEM_ENDING,
    candidates_text,
    files_named_in,
    shard_stem,
    stem_of,
)
from qem_dask.sources.hdf5.opening import locate, open_hdf5
from qem_dask.sources.hdf5.reader import ShardReader
from qem_dask.sources.options import Selection
from qem_dask.sources.reader import frames_at
from qem_dask.sources.scout import scouted

_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|hspy|mat|nc)", re.IGNORECASE)
_FILES_A_PATIENCE = 200


class _Glance(NamedTuple):
    is_master: bool = False
    arrays: str = ""
    linked: frozenset[Path] = frozenset()
    problem: str = ""


def find_scans(files: list[Path]) -> Iterator[Found]:
    """The masters, the first shard of each set that has no master, and other files with arrays."""
    shards = [path for path in files if shard_stem(path)]
    masters = [path for path in files if path.name.endswith(MASTER_ENDING)]
    stems = {stem_of(master) for master in masters}
    named = {*shards, *masters}
    companions = {stem + ending for stem in stems for ending in (NXEM_ENDING, ".h5")}
    others = {
        path: _glance(path)
        for path in files
        if _ENDINGS.fullmatch(path.suffix) and path not in named and path.name not in companions
    }
    renamed = [path for path, seen in others.items() if seen.is_master and path.suffix == ".h5"]
    loose = [shard for shard in shards if shard_stem(shard) not in stems]
    has_strays = loose or any(seen.arrays for seen in others.values())
    holders = [*others.values(), *(map(_glance, masters) if has_strays else ())]
    linked = frozenset[Path]().union(*(seen.linked for seen in holders if seen.is_master))
    yield from map(Found, sorted([*masters, *renamed]))
    orphans = {shard_stem(shard): shard for shard in reversed(loose) if shard not in linked}
    for shard in sorted(orphans.values()):
        yield Found(
            shard, f"{shard} has no master beside it. Put the master there, or convert each shard by name."
        )
    for path, seen in others.items():
        if (seen.problem or seen.arrays) and path not in renamed and path not in linked:
            yield Found(path, seen.problem or f"It holds {seen.arrays}. Convert it by name.", is_scan=False)


def _glance(path: Path) -> _Glance:
    try:
        return scouted(path, partial(_look_inside, path))
    except SourceError as error:
        return _Glance(problem="" if "is not an HDF5 file" in str(error) else str(error))


def _look_inside(path: Path) -> _Glance:
    with open_hdf5(path) as file:
        inventory, is_master = take_inventory(file), path.name.endswith(MASTER_ENDING)
        with suppress(SourceError):
            is_master |= bool(locate(file, "entry/data") and locate(file, DETECTOR))
    arrays = candidates_text(inventory) if inventory.arrays else ""
    return _Glance(is_master, arrays, frozenset(files_named_in(path, inventory) - {path}))


def rehearse(path: Path, selection: Selection, with_frames: bool) -> Iterator[None]:
    """All that converting asks of HDF5 and its plugins. It yields between steps, to be interrupted."""
    patience = 1.0
    with suppress(OSError):
        patience += len(os.listdir(path.parent)) / _FILES_A_PATIENCE
    for reader, frames in scouted(path, partial(_plan, path, selection, with_frames), patience):
        yield scouted(path, partial(_read, reader, frames))


def _plan(path: Path, selection: Selection, with_frames: bool) -> list[tuple[ShardReader, range]]:
    """Returns the frames that plugins decode."""
    source = open_acquisition(path, selection)
    reader, everything = source.reader, range(source.frames)
    assert isinstance(reader, ShardReader)
    source.description_of_copy()
    if not (source.witness and with_frames):
        return []
    firsts = np.sort(reader.recorded_order(np.array(reader.boundaries())))
    for first in firsts.tolist():
        _read(reader, range(first, first + 1))
        source.witness.read(np.array([first]))
    shares = reader.cut(everything) if any(shard.array.needs_plugin for shard in reader.shards) else []
    return [(reader.part(everything[share]), everything[share]) for share in shares]


def _read(reader: ShardReader, frames: range) -> None:
    frames_at(reader, get_backend("cpu"), np.array(frames))
