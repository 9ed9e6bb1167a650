"""What is asked of HDF5 in the scout's process: which files are scans, and whether one is safe."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.errors import QemError, SourceError
from qem_dask.execution.isolation import LibraryCrashError, isolated
from qem_dask.metadata.selection import Selection
from qem_dask.sources import Found
from qem_dask.sources.hdf5.acquisition import open_acquisition
from qem_dask.sources.hdf5.inventory import take_inventory
from qem_dask.sources.hdf5.layouts import (
    DETECTOR,
    MASTER_ENDING,
    NXEM_ENDING,
    candidates_text,
    files_named_in,
    find_layout,
    is_labelled_scan,
    shard_stem,
    shards_named_like,
    stem_of,
)
from qem_dask.sources.hdf5.opening import NotHdf5Error, locate, open_hdf5
from qem_dask.sources.hdf5.reader import ShardReader
from qem_dask.sources.raw import RawSource
from qem_dask.sources.reader import Reader, frames_at
from qem_dask.storage.files import SourceFile

_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|hspy|mat|nc)", re.IGNORECASE)
_FILES_A_PATIENCE, _BYTES_A_PATIENCE = 200, 2**26
_HEAP, _END_BYTES, _SHARD_END_BYTES = b"GCOL\x01\0\0\0", 2**21, 2**15
_survived: set[SourceFile] = set()


class _Glance(NamedTuple):
    is_master: bool = False
    arrays: str = ""
    linked: frozenset[Path] = frozenset()
    problem: str = ""
    is_scan: bool = False  # of another program, and it says so


def find_scans(files: list[Path]) -> Iterator[Found]:
    """Masters, the first shard of each set without one, other programs' scans, and files with arrays."""
    shards = [path for path in files if shard_stem(path)]
    masters = [path for path in files if path.name.endswith(MASTER_ENDING)]
    stems = {stem_of(master) for master in masters}
    named = {*shards, *masters}
    companions = {stem + ending for stem in stems for ending in (NXEM_ENDING, ".h5")}
    others = {
        path: _glance(path)
        for path in files
        if _ENDINGS.fullmatch(path.suffix)
        and path.is_file()
        and path not in named
        and path.name not in companions
    }
    renamed = [path for path, seen in others.items() if seen.is_master and path.suffix == ".h5"]
    loose = [shard for shard in shards if shard_stem(shard) not in stems]
    has_strays = loose or any(seen.arrays for seen in others.values())
    holders = [*others.values(), *(map(_glance, masters) if has_strays else ())]
    linked = frozenset[Path]().union(*(seen.linked for seen in holders if seen.is_master))
    yield from map(Found, sorted([*masters, *renamed]))
    orphans = {shard_stem(shard): shard for shard in reversed(loose) if shard not in linked}
    for shard in sorted(orphans.values()):
        problem = f"{shard} has no master beside it. Put the master there, or convert each shard by name."
        yield Found(shard, problem, is_incomplete=True)
    for path, seen in others.items():
        if path in renamed or path in linked:
            continue
        if seen.is_scan:
            yield Found(path, gives_way=True)
        elif seen.problem or seen.arrays:
            yield Found(path, seen.problem or f"It holds {seen.arrays}. Convert it by name.", is_scan=False)


def _glance(path: Path) -> _Glance:
    try:
        return isolated(path, partial(_look_inside, path))
    except NotHdf5Error:
        return _Glance()
    except SourceError as error:
        return _Glance(problem=str(error))


def _look_inside(path: Path) -> _Glance:
    with open_hdf5(path) as file:
        inventory, is_master = take_inventory(file), path.name.endswith(MASTER_ENDING)
        with suppress(SourceError):
            is_master |= bool(locate(file, "entry/data") and locate(file, DETECTOR))
    held = [candidates_text(inventory)] if inventory.arrays else []
    held += [f"a list of events, /{name}" for name in inventory.event_lists[:1]]
    glance = _Glance(is_master, " and ".join(held), frozenset(files_named_in(path, inventory) - {path}))
    with suppress(SourceError):
        name = find_layout(path, inventory, None).datasets[0]
        return glance._replace(is_scan=name in inventory.arrays and is_labelled_scan(path, inventory, name))
    return glance


def open_guarded(path: Path, selection: Selection) -> RawSource:
    """HDF5 trusts the heaps that hold text and virtual mappings, and damage there can crash or hang it.

    Starting the scout takes time, so files without a heap, such as a detector's, are opened at once.
    """
    others = (
        *shards_named_like([path]),
        *(path.with_name(stem_of(path) + end) for end in (NXEM_ENDING, ".h5")),
    )
    suspects = frozenset(map(SourceFile.at, filter(_has_heap, {path, *others})))
    if not suspects <= _survived:
        try:
            isolated(path, partial(_plan, path, selection, False), _patience_for(path))
            _survived.update(suspects)
        except LibraryCrashError:
            raise
        except QemError:  # opening it says the same
            pass
    return open_acquisition(path, selection)


def _has_heap(path: Path) -> bool:
    """It lies where the file ended when the heap was made: as a rule, before the frames or after them."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                is_shard, size = shard_stem(path), os.fstat(file.fileno()).st_size
                start = file.read(length := _SHARD_END_BYTES if is_shard else _END_BYTES)
                file.seek(max(size - length, file.tell()))
                return _HEAP in start or _HEAP in file.read()
    return False


def _patience_for(path: Path) -> float:
    with suppress(OSError):
        return 1 + len(os.listdir(path.parent)) / _FILES_A_PATIENCE
    return 1


def preflight(path: Path, selection: Selection, with_frames: bool) -> Iterator[None]:
    """All that converting asks of HDF5 and its plugins. It yields between steps, to be interrupted."""
    for reader, frames in isolated(path, partial(_plan, path, selection, with_frames), _patience_for(path)):
        yield isolated(
            path,
            partial(_read, reader, frames),
            1 + reader.is_scattered * path.stat().st_size / _BYTES_A_PATIENCE,
        )


def _plan(path: Path, selection: Selection, with_frames: bool) -> list[tuple[Reader, range]]:
    """Returns the frames that plugins decode."""
    source = open_acquisition(path, selection)
    reader, everything = source.reader, range(source.frames)
    for attachment in source.attachments:
        attachment.content()
    if not (source.reference and with_frames):
        return []
    if not isinstance(
        reader, ShardReader
    ):  # a frame may cost a pass over the file, so there is no rehearsing all
        return [(reader, range(1))]
    firsts = np.sort(reader.recorded_order(np.array(reader.boundaries())))
    for first in firsts.tolist():
        _read(reader, range(first, first + 1))
        source.reference.read(np.array([first]))
    shares = reader.cut(everything) if any(shard.array.needs_plugin for shard in reader.shards) else []
    return [(reader.part(everything[share]), everything[share]) for share in shares]


def _read(reader: Reader, frames: range) -> None:
    frames_at(reader, get_backend("cpu"), np.array(frames))
