"""What a source holds that its copy will not. Each such thing means that files must be kept."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qem_dask.format.fields import Json, serialise
from qem_dask.sources.discovery import Recording
from qem_dask.sources.hdf5 import linked_path
from qem_dask.sources.shards import Shard
from qem_dask.text import counted, listed

# Export writes these again, so they need no place in the header.
_USUAL_ATTRIBUTES = ("@NX_class", "@image_nr_low", "@image_nr_high")
_MOST_SHARD_FIELD_BYTES = 2**20


class Leftover(NamedTuple):
    what: str
    files: Sequence[Path]


def frame_arrays(recording: Recording, path: Path) -> set[str]:
    """The data sets of one file that the frames come from."""
    return {shard.array.name.lstrip("/") for shard in recording.shards if shard.array.file.path == path}


def find_leftovers(
    master: Path, recording: Recording, kept: Sequence[Shard], companions: Collection[Path]
) -> Iterator[Leftover]:
    taken = Counter[tuple[Path, str]]()
    for shard in kept:
        taken[shard.array.file.path, shard.array.name.lstrip("/")] += shard.frames
    arrays = {
        (shard.array.file.path, shard.array.name.lstrip("/")): shard.array for shard in recording.shards
    }

    partial = {path for (path, name), array in arrays.items() if taken[path, name] < array.slots}
    partial |= set(recording.files) - {path for path, _ in arrays} - {master}
    if partial:
        others = [name for index, name in enumerate(recording.channels) if index != recording.channel]
        what = f"other channels ({listed(others)})" if others else "frames outside the converted scan"
        yield Leftover(what, sorted(partial))

    if len(shard_fields(master, recording)) < len(_all_shard_fields(master, recording)):
        yield Leftover("the shards' own metadata", sorted(recording.inventories))

    for path, inventory in recording.inventories.items():
        # The master is embedded, with all that it holds but arrays that could be scans.
        holds_frames = any(holder == path for holder, _ in arrays)
        names = inventory.described if path != master else list(inventory.arrays) if holds_frames else []
        if unused := [f"/{name}" for name in names if (path, name) not in arrays]:
            yield Leftover(f"{listed(unused)} in {path.name}", [path])
        linked = {linked_path(path, link.filename) for link in inventory.linked_files.values()}
        if strangers := sorted(file for file in linked - {*recording.files, *companions} if file.exists()):
            yield Leftover(f"{counted(len(strangers), 'other file')} that {path.name} links to", strangers)


def shard_fields(master: Path, recording: Recording) -> Json:
    """Small values that shards hold beside their frames, keyed `file:path`, if the header has room."""
    fields = _all_shard_fields(master, recording)
    return fields if len(serialise(fields)) <= _MOST_SHARD_FIELD_BYTES else {}


def _all_shard_fields(master: Path, recording: Recording) -> Json:
    return {
        f"{path.name}:{key}": value
        for path, inventory in recording.inventories.items()
        if path != master
        for key, value in inventory.fields.items()
        if key not in inventory.arrays and not key.endswith(_USUAL_ATTRIBUTES)
    }
