"""What a source holds besides its frames: either the header carries it, or files must be kept."""

import base64
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.format.embedded import LARGEST_FILE
from qem_dask.format.paths import private_names
from qem_dask.sources.hdf5.discovery import Recording
from qem_dask.sources.hdf5.instrument import Companion
from qem_dask.sources.hdf5.inventory import as_text
from qem_dask.sources.hdf5.layouts import files_named_in, shards_named_like
from qem_dask.sources.hdf5.opening import Location
from qem_dask.sources.hdf5.shards import FrameArray, Shard
from qem_dask.sources.hdf5.skeleton import ArrayPaths, NotCopyableError, Outline, skeleton_of
from qem_dask.sources.hdf5.superblock import bytes_past_end
from qem_dask.sources.raw import Attachment, Omission
from qem_dask.storage.files import SourceFile, relative_name
from qem_dask.util.fields import FormatError, Json, require, serialise
from qem_dask.util.text import counted, listed

# Export writes these again, so they need no place among the header's fields.
_USUAL_ATTRIBUTES = ("@NX_class", "@image_nr_low", "@image_nr_high")
_MOST_SHARD_FIELD_BYTES = 2**20
_MOST_BUNDLE_ITEMS = 2**21  # six for each shard, and far more shards than a header can list


def find_omissions(
    master: Path, recording: Recording, kept: Sequence[Shard], companions: Sequence[Companion]
) -> Iterator[Omission]:
    yield from _frames_left(master, recording, kept)
    yield from _data_sets_left(master, recording)
    yield from _bytes_left(master, recording)
    yield from _files_left(master, recording, companions)


def shard_fields(master: Path, recording: Recording) -> dict[Path, Json]:
    """Small values that shards hold beside their frames, keyed `file:path`, if the header has room."""
    fields = _all_shard_fields(master, recording)
    return fields if len(serialise(list(fields.values()))) <= _MOST_SHARD_FIELD_BYTES else {}


def _all_shard_fields(master: Path, recording: Recording) -> dict[Path, Json]:
    fields: dict[Path, Json] = defaultdict(dict)
    names = _names_in_header(master, recording)
    for path, inventory in recording.inventories.items():
        for key, value in inventory.fields.items() if path != master else ():
            if key not in inventory.arrays and not key.endswith(_USUAL_ATTRIBUTES):
                fields[path][f"{as_text(names[path])}:{key}"] = value
    return dict(fields)


def _names_in_header(master: Path, recording: Recording) -> dict[Path, str]:
    relative = {path: relative_name(path, master) for path in recording.files}
    private = private_names(relative.values())
    return {path: private[name] for path, name in relative.items()}


def _frames_left(master: Path, recording: Recording, kept: Sequence[Shard]) -> Iterator[Omission]:
    taken: dict[FrameArray, list[Shard]] = {shard.array: [] for shard in recording.shards}
    for shard in kept:
        taken[shard.array].append(shard)
    files = {array.file.path for array, shards in taken.items() if not _cover(shards, array)}
    files |= set(recording.files) - set(recording.inventories)
    files |= recording.assembly.partly_taken if recording.assembly else set()
    if others := recording.arrangement.other_channels:
        yield Omission(f"other channels ({listed(others)})", sorted({master, *files}))
    elif files:
        yield Omission("frames outside the converted scan", sorted(files))


def _cover(shards: list[Shard], array: FrameArray) -> bool:
    """Counting is not enough: a virtual data set may take one frame twice, and another not at all."""
    if any(shard.frames == array.slots for shard in shards):
        return True
    taken = np.zeros(array.slots, bool)
    for shard in shards:
        taken[shard.slot :: shard.stride][: shard.frames] = True
    return bool(taken.all())


def _data_sets_left(master: Path, recording: Recording) -> Iterator[Omission]:
    read = {Location(array.file.path, array.name.lstrip("/")) for array in recording.arrays}
    used = read | recording.resolved
    for path, inventory in recording.inventories.items():
        # A master without frames is embedded whole. A skeleton has all but the arrays.
        left = inventory.arrays if path != master or recording.has_frames_in(master) else ()
        if unused := [f"/{name}" for name in left if (path, name) not in used]:
            yield Omission(f"{listed(unused)} in {path.name}", [path])


def _bytes_left(master: Path, recording: Recording) -> Iterator[Omission]:
    """Find bytes that a skeleton cannot hold. A master without frames is embedded whole, with any such."""
    for path in recording.inventories:
        if (path != master or recording.has_frames_in(master)) and (surplus := bytes_past_end(path)):
            yield Omission(
                f"{counted(surplus, 'byte')} after the end of the HDF5 data in {path.name}", [path]
            )


def _files_left(master: Path, recording: Recording, companions: Sequence[Companion]) -> Iterator[Omission]:
    known = {*recording.files, *(companion.path for companion in companions)}
    links = {path: files_named_in(path, held) for path, held in recording.inventories.items()}
    for path, linked in (links | {each.path: set(each.linked_files) for each in companions}).items():
        if strangers := sorted(file for file in linked - known if os.path.exists(file)):
            yield Omission(f"{counted(len(strangers), 'other file')} that {path.name} links to", strangers)
            known.update(strangers)
    # Whoever deletes an acquisition goes by the names, not by the links.
    if strays := sorted(shards_named_like(recording.files) - known):
        yield Omission(f"{counted(len(strays), 'more shard')} that {master.name} does not link to", strays)


def own_attachments(master: SourceFile, recording: Recording) -> list[Attachment]:
    """The master, and the metadata of every other file on the way to the frames."""
    frames = defaultdict[Path, set[str]](set)
    for array in recording.arrays:
        frames[array.file.path].add(array.name.lstrip("/"))
    arrays = {
        path: ArrayPaths(frames[path], list(held.arrays)) for path, held in recording.inventories.items()
    }
    fields, names = _all_shard_fields(master.path, recording), _names_in_header(master.path, recording)
    shards = [
        _ShardFile(
            path,
            names[path],
            arrays[path],
            fields.get(path, {}),
            bool(set(held.described) - set(held.arrays)),
        )
        for path, held in recording.inventories.items()
        if path != master.path
    ]
    first = (
        _Skeleton("skeleton", master, arrays[master.path])
        if frames[master.path]
        else Attachment("master", master)
    )
    return [first, *([_ShardSkeletons("shards", master, shards)] if shards else [])]


@dataclass(frozen=True, eq=False)
class _Skeleton(Attachment):
    arrays: ArrayPaths

    def content(self) -> bytes | None:
        with suppress(NotCopyableError):
            return skeleton_of(self.file.path, self.arrays, Outline.of(self.file.path, self.arrays))
        return None

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        lacks = [_metadata_of(self.file.path)]
        if content is None:
            return lacks
        # Another HDF5 version lays the same objects out differently, so their contents are compared.
        try:
            found, held = Outline.of(self.file.path, self.arrays), Outline.of_skeleton(content, self.arrays)
        except NotCopyableError:
            return None
        if (found.values, _numbers(found.own)) != (held.values, _numbers(held.own)):
            return None
        return [] if found.details == held.details else lacks


class _ShardFile(NamedTuple):
    path: Path
    name: str  # in the header
    arrays: ArrayPaths
    fields: Json
    has_large_values: bool  # which its fields only describe


@dataclass(frozen=True, eq=False)
class _ShardSkeletons(Attachment):
    """Shards that differ only in their numbers and length share a skeleton (docs/reference/format.md)."""

    shards: list[_ShardFile]

    def content(self) -> bytes:
        return self._content[0]

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission]:
        if content is not None and content is vars(self).get("_content", [None])[0]:
            missing = self._content[1]
        else:
            missing = self._missing_from(content)
        return [
            _metadata_of(shard.path)
            for shard, outline in missing
            if not (
                outline
                and outline.is_plain
                and not shard.has_large_values
                and shard.fields.items() <= fields.items()
            )
        ]

    @cached_property
    def _outlines(self) -> list[tuple[_ShardFile, Outline | None]]:
        def outline(shard: _ShardFile) -> Outline | None:
            with suppress(NotCopyableError):
                return Outline.of(shard.path, shard.arrays)
            return None

        return [(shard, outline(shard)) for shard in self.shards]

    @cached_property
    def _content(self) -> tuple[bytes, list[tuple[_ShardFile, Outline | None]]]:
        """Also the shards that it leaves out."""
        indices, skeletons, files, missing, room = dict[str, int](), list[str](), [], [], LARGEST_FILE // 4
        for shard, outline in self._outlines:
            kind = repr(outline and (outline.values, outline.details, outline.storage))
            if outline and kind not in indices and room > 0:
                with suppress(NotCopyableError):
                    skeletons.append(
                        base64.b64encode(skeleton_of(shard.path, shard.arrays, outline)).decode()
                    )
                    indices[kind], room = len(skeletons) - 1, room - len(skeletons[-1])
            if outline and kind in indices:
                files.append({"name": shard.name, "skeleton": indices[kind], "own": outline.own})
            else:
                missing.append((shard, outline))
        return serialise({"skeletons": skeletons, "files": files}), missing

    def _missing_from(self, content: bytes | None) -> list[tuple[_ShardFile, Outline | None]]:
        """Files may have been renamed since, so any skeleton with the same numbers may be the one."""
        by_numbers = defaultdict[str, dict[bytes, None]](dict)
        for _, skeleton, own in shard_skeletons(content) if content else ():
            by_numbers[_numbers(own)][skeleton] = None

        @cache
        def held(skeleton: bytes, frames: frozenset[str], arrays: frozenset[str]) -> Outline | None:
            with suppress(NotCopyableError):
                return Outline.of_skeleton(skeleton, ArrayPaths(frames, arrays))
            return None

        def is_held(shard: _ShardFile, outline: Outline) -> bool:
            copies = (held(each, *map(frozenset, shard.arrays)) for each in by_numbers[_numbers(outline.own)])
            return any(copy and copy.says_the_same_as(outline) for copy in copies)

        return [
            (shard, outline) for shard, outline in self._outlines if not (outline and is_held(shard, outline))
        ]


def shard_skeletons(content: bytes) -> list[tuple[str, bytes, Json]]:
    """Each shard's name, skeleton and own values."""
    # Parsing takes some twenty times the size of a text that is all brackets and commas.
    require(content.count(b",") + content.count(b"[") <= _MOST_BUNDLE_ITEMS, "it lists too many shards")
    try:
        bundle = json.loads(content)
        skeletons = [base64.b64decode(text) for text in bundle["skeletons"]]
        return [
            (
                str(file["name"]),
                skeletons[file["skeleton"]],
                {key: dict(own) for key, own in file["own"].items()},
            )
            for file in bundle["files"]
        ]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise FormatError("its record of the shards is malformed") from None


def shards_with_more_than_frames(content: bytes) -> list[str]:
    @cache
    def has_more(skeleton: bytes, frames: tuple[str, ...]) -> bool:
        try:
            return not Outline.of_skeleton(skeleton, ArrayPaths(frames, frames)).is_bare
        except NotCopyableError:
            return True

    return [name for name, skeleton, own in shard_skeletons(content) if has_more(skeleton, tuple(own))]


def _numbers(own: Json) -> str:
    return repr(
        sorted(
            (name, key, value)
            for name, given in own.items()
            for key, value in given.items()
            if key != "length"
        )
    )


def _metadata_of(path: Path) -> Omission:
    return Omission(f"the metadata of {path.name}, which the header does not hold", [path])
