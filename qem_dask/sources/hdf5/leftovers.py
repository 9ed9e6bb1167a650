"""What a source holds besides its frames: either the header carries it, or files must be kept."""

import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from qem_dask.format.embedded import LARGEST_FILE
from qem_dask.sources.hdf5.discovery import Recording
from qem_dask.sources.hdf5.instrument import Companion
from qem_dask.sources.hdf5.inventory import as_text, walk
from qem_dask.sources.hdf5.layouts import files_named_in, shards_named_like
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, Location, open_hdf5
from qem_dask.sources.hdf5.shards import FrameArray, Shard
from qem_dask.sources.raw import Attachment, Leftover
from qem_dask.support.fields import Json, serialise
from qem_dask.support.text import counted, listed

# Export writes these again, so they need no place in the header.
_USUAL_ATTRIBUTES = ("@NX_class", "@image_nr_low", "@image_nr_high")
_MOST_SHARD_FIELD_BYTES = 2**20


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
    links = {path: files_named_in(path, held) for path, held in recording.inventories.items()}
    for path, linked in (links | {each.path: set(each.linked_files) for each in companions}).items():
        if strangers := sorted(file for file in linked - known if os.path.exists(file)):
            yield Leftover(f"{counted(len(strangers), 'other file')} that {path.name} links to", strangers)
            known.update(strangers)
    # Whoever deletes an acquisition goes by the names, not by the links.
    if strays := sorted(shards_named_like(recording.files) - known):
        yield Leftover(f"{counted(len(strays), 'more shard')} that {master.name} does not link to", strays)


class _NotCopyableError(Exception):
    pass


@dataclass(frozen=True)
class Skeleton(Attachment):
    """A file that holds frames itself, copied without them."""

    without: tuple[str, ...]  # the arrays that it leaves out

    def equals(self, content: bytes) -> bool:
        # Another HDF5 version lays the same objects out differently, so their contents are compared.
        with open_hdf5(self.file.path) as original:
            try:
                with h5py.File(io.BytesIO(content), "r") as copy:
                    return _content_digest(original, self.without) == _content_digest(copy, ())
            except (_NotCopyableError, *HDF5_ERRORS):
                return False

    def content(self) -> bytes | None:
        buffer = io.BytesIO()
        with open_hdf5(self.file.path) as original:
            sizes = (
                item.nbytes for path, item in walk(original) if _has_values(item) and path not in self.without
            )
            if sum(sizes) > LARGEST_FILE[self.role] // 2 or original.userblock_size:
                return None
            try:
                with h5py.File(buffer, "w") as copy:
                    _copy_without(original, copy, self.without)
            except HDF5_ERRORS:
                return None
        return buffer.getvalue() if self.equals(buffer.getvalue()) else None


def _has_values(item: object) -> bool:
    return (
        isinstance(item, h5py.Dataset) and item.shape is not None and not (item.is_virtual or item.external)
    )


def _copy_without(original: h5py.File, copy: h5py.File, without: Collection[str]) -> None:
    """An array that is left out becomes an empty data set, which keeps its attributes."""
    for path, item in walk(original):
        if isinstance(item, h5py.SoftLink | h5py.ExternalLink):
            copy[path] = item
        elif isinstance(item, h5py.Group) or path in without:
            is_group = isinstance(item, h5py.Group)
            made = (
                copy.require_group(path or "/") if is_group else copy.create_dataset(path, dtype=item.dtype)
            )
            for name in item.attrs:
                made.attrs.create(name, item.attrs[name], dtype=item.attrs.get_id(name).dtype)
        else:
            original.copy(item, copy, path)


def _content_digest(file: h5py.File, without: Collection[str]) -> bytes:
    entries = []
    for path, item in walk(file):
        if isinstance(item, h5py.SoftLink | h5py.ExternalLink):
            entries.append((path, item.path, getattr(item, "filename", "")))
            continue
        values = _value_digest(item[()]) if _has_values(item) and path not in without else ""
        attributes = sorted((str(name), _value_digest(item.attrs[name])) for name in item.attrs)
        entries.append((path, values, repr(attributes)))
    return hashlib.sha256(repr(sorted(entries)).encode()).digest()


def _value_digest(value: Any) -> str:
    if isinstance(value, h5py.Reference):  # it holds an address in the file, which a copy breaks
        raise _NotCopyableError
    if isinstance(value, str | bytes | h5py.Empty):
        return repr(value)
    array = np.asarray(value)
    if array.dtype.names:
        return repr([_value_digest(array[name]) for name in array.dtype.names])
    if array.dtype.hasobject:
        return repr([_value_digest(item) for item in array.flat])
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
