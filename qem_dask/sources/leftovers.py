"""What a source holds that its copy will not. Each such thing means that files must be kept."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.format.fields import Json, serialise
from qem_dask.sources import names
from qem_dask.sources.companions import Companion
from qem_dask.sources.discovery import Recording
from qem_dask.sources.hdf5 import Location
from qem_dask.sources.inventory import as_text
from qem_dask.sources.shards import FrameArray, Shard
from qem_dask.text import counted, listed

# Export writes these again, so they need no place in the header.
_USUAL_ATTRIBUTES = ("@NX_class", "@image_nr_low", "@image_nr_high")
_MOST_SHARD_FIELD_BYTES = 2**20


class Leftover(NamedTuple):
    what: str
    files: Sequence[Path]


def find_leftovers(
    master: Path, recording: Recording, kept: Sequence[Shard], companions: Sequence[Companion]
) -> Iterator[Leftover]:
    yield from _frames_left(master, recording, kept)
    yield from _data_sets_left(master, recording)
    yield from _files_left(master, recording, companions)
    if _all_shard_fields(master, recording) and not shard_fields(master, recording):
        yield Leftover("the shards' own metadata", sorted(recording.inventories))


def shard_fields(master: Path, recording: Recording) -> dict[Path, Json]:
    """Small values that shards hold beside their frames, keyed `file:path`, if the header has room."""
    fields = _all_shard_fields(master, recording)
    return fields if len(serialise(list(fields.values()))) <= _MOST_SHARD_FIELD_BYTES else {}


def _all_shard_fields(master: Path, recording: Recording) -> dict[Path, Json]:
    fields: dict[Path, Json] = defaultdict(dict)
    for path, inventory in recording.inventories.items():
        for key, value in inventory.fields.items() if path != master else ():
            if key not in inventory.arrays and not key.endswith(_USUAL_ATTRIBUTES):
                name = as_text(Path(os.path.relpath(path, master.parent)).as_posix())
                fields[path][f"{name}:{key}"] = value
    return dict(fields)


def _frames_left(master: Path, recording: Recording, kept: Sequence[Shard]) -> Iterator[Leftover]:
    taken: dict[FrameArray, list[Shard]] = {shard.array: [] for shard in recording.shards}
    for shard in kept:
        taken[shard.array].append(shard)
    files = {array.file.path for array, shards in taken.items() if not _cover(shards, array)}
    files |= set(recording.files) - set(recording.inventories)
    if others := [name for index, name in enumerate(recording.channels) if index != recording.channel]:
        yield Leftover(f"other channels ({listed(others)})", sorted({master, *files}))
    elif files:
        yield Leftover("frames outside the converted scan", sorted(files))


def _cover(shards: list[Shard], array: FrameArray) -> bool:
    """Counting is not enough: a virtual data set may take one frame twice, and another not at all."""
    if any(shard.frames == array.slots for shard in shards):
        return True
    taken = np.zeros(array.slots, bool)
    for shard in shards:
        taken[shard.slot :: shard.stride][: shard.frames] = True
    return bool(taken.all())


def _data_sets_left(master: Path, recording: Recording) -> Iterator[Leftover]:
    read = {Location(shard.array.file.path, shard.array.name.lstrip("/")) for shard in recording.shards}
    used = read | recording.resolved
    for path, inventory in recording.inventories.items():
        left = [*inventory.arrays, *inventory.described]
        if path == master:  # it is embedded whole, or if it holds frames, without its arrays
            left = list(inventory.arrays) if recording.has_frames_in(master) else []
        if unused := [f"/{name}" for name in dict.fromkeys(left) if (path, name) not in used]:
            yield Leftover(f"{listed(unused)} in {path.name}", [path])


def _files_left(master: Path, recording: Recording, companions: Sequence[Companion]) -> Iterator[Leftover]:
    known = {*recording.files, *(companion.path for companion in companions)}
    links = {path: names.files_named_in(path, held) for path, held in recording.inventories.items()}
    for path, linked in (links | {each.path: set(each.linked_files) for each in companions}).items():
        if strangers := sorted(file for file in linked - known if os.path.exists(file)):
            yield Leftover(f"{counted(len(strangers), 'other file')} that {path.name} links to", strangers)
            known.update(strangers)
    # Whoever deletes an acquisition goes by the names, not by the links.
    if strays := sorted(names.shards_named_like(recording.files) - known):
        yield Leftover(f"{counted(len(strays), 'more shard')} that {master.name} does not link to", strays)
