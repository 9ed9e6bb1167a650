"""Find the HDF5 scans in a folder, and try each in a helper process before it is converted."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.errors import SourceError
from qem_dask.execution.isolation import isolated
from qem_dask.metadata.selection import Selection
from qem_dask.sources import Found
from qem_dask.sources.hdf5.acquisition import open_with_attachments, time_factor
from qem_dask.sources.hdf5.dectris import (
    DETECTOR,
    MASTER_ENDING,
    NXEM_ENDING,
    files_named_in,
    shard_stem,
    stem_of,
)
from qem_dask.sources.hdf5.discovery import (
    candidates_text,
    choose_datasets,
    is_labelled_scan,
    topspin_refusal,
)
from qem_dask.sources.hdf5.inventory import take_inventory
from qem_dask.sources.hdf5.opening import NotHdf5Error, locate, open_hdf5
from qem_dask.sources.hdf5.reader import ShardReader
from qem_dask.sources.source import Reader, frames_at
from qem_dask.storage.files import reusing_listings

_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|de5|app5|hspy|mat|nc)", re.IGNORECASE)
_BYTES_PER_TIME_LIMIT = 2**26


class _FileProbe(NamedTuple):
    """What a first look into an HDF5 file has shown."""

    is_master: bool = False
    arrays: str = ""  # in words
    linked: frozenset[Path] = frozenset()
    problem: str = ""
    is_scan: bool = False  # of another program, and it says so


def find_scans(files: list[Path]) -> Iterator[Found]:
    """Yield the HDF5 files of a folder that are scans, or look like scans.

    These are the masters, the first shard of each set that has no master, other programs' scans, and other
    files with arrays.
    """
    shards = [path for path in files if shard_stem(path)]
    masters = [path for path in files if path.name.endswith(MASTER_ENDING)]
    stems = {stem_of(master) for master in masters}
    named = {*shards, *masters}
    companions = {stem + ending for stem in stems for ending in (NXEM_ENDING, ".h5")}
    others = {
        path: _probe(path)
        for path in files
        if _ENDINGS.fullmatch(path.suffix)
        and path.is_file()
        and path not in named
        and path.name not in companions
    }
    renamed = [path for path, probe in others.items() if probe.is_master and path.suffix == ".h5"]
    unclaimed = [shard for shard in shards if shard_stem(shard) not in stems]
    needs_links = unclaimed or any(probe.arrays for probe in others.values())
    holders = [*others.values(), *(map(_probe, masters) if needs_links else ())]
    linked = frozenset[Path]().union(*(probe.linked for probe in holders if probe.is_master))
    yield from map(Found, sorted([*masters, *renamed]))
    orphans = {shard_stem(shard): shard for shard in reversed(unclaimed) if shard not in linked}
    for shard in sorted(orphans.values()):
        problem = f"{shard} has no master beside it. Put the master there, or convert each shard by name."
        yield Found(shard, problem, is_incomplete=True)
    for path, probe in others.items():
        if path in renamed or path in linked:
            continue
        if probe.is_scan:
            yield Found(path, gives_way=True)
        elif probe.problem or probe.arrays:
            yield Found(path, probe.problem or f"It holds {probe.arrays}. Convert it by name.", is_scan=False)


def _probe(path: Path) -> _FileProbe:
    """Look into a file in the helper process."""
    try:
        return isolated(path, partial(_look_inside, path))
    except NotHdf5Error:
        return _FileProbe()
    except SourceError as error:
        return _FileProbe(problem=str(error))


def _look_inside(path: Path) -> _FileProbe:
    with open_hdf5(path) as file:
        inventory = take_inventory(file)
        is_master = path.name.endswith(MASTER_ENDING)
        with suppress(SourceError):
            is_master |= bool(locate(file, "entry/data") and locate(file, DETECTOR))
    held = [candidates_text(inventory)] if inventory.arrays else []
    held += [f"a list of events, /{name}" for name in inventory.event_lists[:1]]
    if refusal := topspin_refusal(path, inventory):
        return _FileProbe(problem=refusal)
    probe = _FileProbe(is_master, " and ".join(held), frozenset(files_named_in(path, inventory) - {path}))
    with suppress(SourceError):
        name = choose_datasets(path, inventory, None).datasets[0]
        return probe._replace(is_scan=name in inventory.arrays and is_labelled_scan(path, inventory, name))
    return probe


def preflight(path: Path, selection: Selection, with_frames: bool) -> Iterator[None]:
    """Do in the helper process all that converting will ask of HDF5 and its plugins.

    This generator yields between steps, so that the caller can be interrupted.
    """
    for reader, frames in isolated(path, partial(_plan, path, selection, with_frames), time_factor(path)):
        # Reading a scattered frame costs a pass over the file.
        size = path.stat().st_size if reader.is_scattered else 0
        yield isolated(path, partial(_read, reader, frames), 1 + size / _BYTES_PER_TIME_LIMIT)


def _plan(path: Path, selection: Selection, with_frames: bool) -> list[tuple[Reader, range]]:
    """Open an acquisition and read each shard's first frame. Returns the frames still to be tried."""
    with reusing_listings():  # nothing is concluded from them here
        source = open_with_attachments(path, selection)
    reader = source.reader
    if not (source.reference and with_frames):
        return []
    if not isinstance(reader, ShardReader):  # a frame may cost a pass over the file, so only one is tried
        return [(reader, range(1))]
    firsts = np.sort(reader.recorded_order(np.array(reader.boundaries())))
    for first in firsts.tolist():
        _read(reader, range(first, first + 1))
        source.reference.read(np.array([first]))
    return []


def _read(reader: Reader, frames: range) -> None:
    frames_at(reader, get_backend("cpu"), np.array(frames))
