"""Carry the metadata of files that hold frames in a header: as skeletons, and as fields.

A skeleton has every group, link, attribute, comment and other data set of its file. The frames' own data sets
keep their shape and storage, and hold nothing. Any other array that could be a scan is left without a shape,
but for the small ones of `Recording.tables`.
"""

import base64
import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy as shallow_copy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5o, h5p, h5s

from qem_dask.format.source_files import LARGEST_FILE, private_names
from qem_dask.metadata.provenance import Attachment, Omission
from qem_dask.sources.filters import BITSHUFFLE
from qem_dask.sources.hdf5.discovery import Recording
from qem_dask.sources.hdf5.inventory import (
    Handle,
    Inventory,
    Node,
    WalkEntry,
    as_text,
    attribute_names,
    bytes_to_read,
    filter_settings,
    fingerprint,
    read_whole,
    take_inventory,
    walk,
)
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.sources.hdf5.virtual import mappings_text
from qem_dask.storage.files import SourceFile, reading, relative_name
from qem_dask.util.fields import FormatError, Json, require, serialise
from qem_dask.util.memory import MIB

_FRAME_NUMBERS = (b"image_nr_low", b"image_nr_high")
_USUAL_CLASSES = {b"entry": "NXentry", b"entry/data": "NXdata"}
_MOST_BYTES = 32 * MIB
# Export writes these again, so they need no place among the header's fields.
_USUAL_ATTRIBUTES = ("@NX_class", "@image_nr_low", "@image_nr_high")
_MOST_SHARD_FIELD_BYTES = 2**20
_MOST_BUNDLE_ITEMS = 2**21  # six for each shard, and far more shards than a header can list


class NotCopyableError(Exception):
    """No skeleton could hold all of a file's metadata."""


class ArrayPaths(NamedTuple):
    """The paths of one file's arrays, whose values a skeleton leaves out."""

    frames: Collection[str]  # the arrays that the .qem takes frames from
    all: Collection[str]


class FileOutline:
    """All that a file says, apart from the values of its arrays, in a form that can be compared.

    An outline is made from the inventory of its `source`, a file or a skeleton. The source is opened only if
    it has a user block, or a data set that the walk did not read. Raises NotCopyableError for a source that
    no skeleton could hold.
    """

    def __init__(self, source: Path | bytes, inventory: Inventory, arrays: ArrayPaths) -> None:
        self.values: list[object] = []  # every name and value
        self.details: list[object] = []  # the user block, types and comments, which 0.1.0 did not keep
        self.storage: list[object] = []  # how the frames are stored, and which names share an object
        # What tells the shards of one acquisition apart, and is in none of those lists: for each data set
        # of frames, its frame numbers and, if that can change, its length.
        self.own: Json = {}
        self.is_plain = not inventory.user_block_bytes  # a list of names and values would say as much
        self.is_bare = True  # the file has nothing but frames, as export writes them
        self._room = _MOST_BYTES

        nodes = inventory.nodes
        unread = [node for node in nodes if _has_content(node, arrays) and node.content is None]
        contents: dict[bytes, str | None] = {}
        if unread or inventory.user_block_bytes:
            with _opened(source) as (stream, file):
                if inventory.user_block_bytes:
                    self.details.append(stream.read(inventory.user_block_bytes))
                contents = {node.path: self._read_content(file, node.path) for node in unread}
        for node in nodes:
            content = contents.get(node.path, node.content) if _has_content(node, arrays) else None
            self._add(node, content, arrays)

        self.kind = repr((self.values, self.details, self.storage))  # shards of a kind share a skeleton
        parents = {posixpath.dirname(node.path) for node in nodes[1:]}
        self.is_plain &= all(node.path in parents for node in nodes if node.is_group)
        self.is_bare &= self.is_plain and all(
            node.path in parents or as_text(node.path) in self.own for node in nodes
        )

    @classmethod
    def of_skeleton(cls, skeleton: bytes, arrays: ArrayPaths) -> "FileOutline":
        """Outline a skeleton, given the `arrays` of the file that it was made from."""
        with _opened(skeleton) as (_, file):
            # The shape of a virtual array can depend on other files, which HDF5 must not look for.
            inventory = take_inventory(file, ignored=set(arrays.all) - set(arrays.frames))
        return cls(skeleton, inventory, arrays)

    def of_similar(self, inventory: Inventory) -> "FileOutline":
        """Outline a shard that differs from this one only in what `own` holds."""
        outline, node = shallow_copy(self), inventory.nodes[-1]
        outline.own = {name: _own_values(node) for name in self.own}
        return outline

    def says_the_same_as(self, other: "FileOutline") -> bool:
        return (self.values, self.details) == (other.values, other.details)

    def _add(self, node: Node, content: str | None, arrays: ArrayPaths) -> None:
        path, name = node.path, as_text(node.path)
        if node.is_alias:
            self.storage.append((path, node.target))
            self.is_plain = False
        if node.is_link:  # 0.1.0 made a soft link of most aliases, so the two count as the same
            self.values.append((path, node.target))
            return
        attributes = {key: each for key, each in node.attributes.items() if each}
        if node.comment is None or len(attributes) < len(node.attributes):
            raise NotCopyableError
        self._spend(sum(each.size for each in attributes.values()))
        types = {key: each.dtype for key, each in attributes.items()}
        if name in arrays.frames:
            self.own[name] = _own_values(node)
            for key in _FRAME_NUMBERS:
                if key.decode() in self.own[name]:
                    del attributes[key]
            self._add_storage(name, node)
        elif node.dtype is not None and name not in arrays.all:
            types[b""] = node.dtype
            self._spend(node.content_bytes)
        self.values.append(
            (path, content, sorted((key, each.fingerprint) for key, each in attributes.items()))
        )
        self.details.append(
            (path, sorted((key, _type_text(each)) for key, each in types.items()), node.comment)
        )

        self.is_bare &= attributes.keys() <= {b"NX_class"}
        self.is_plain &= not node.comment and all(map(_is_plain_type, types.values()))
        if nexus_class := attributes.get(b"NX_class"):
            text = nexus_class.scalar
            self.is_plain &= isinstance(text, str | bytes) and as_text(text) == _USUAL_CLASSES.get(path)

    def _add_storage(self, name: str, node: Node) -> None:
        storage = node.storage
        if storage is None:  # 0.1.0 left the frames without a shape
            return
        if "length" in self.own[name]:
            storage = storage._replace(shape=storage.shape[1:])
        self.storage.append((name, node.dtype, storage))

    def _read_content(self, file: h5py.File, path: bytes) -> str | None:
        """Give the fingerprint of a data set's values or, if it stores none, of where they come from."""
        handle = h5o.open(file.id, path)
        if not isinstance(handle, h5d.DatasetID):  # a named type
            return None
        dataset, settings = h5py.Dataset(handle), handle.get_create_plist()
        if not (dataset.is_virtual or settings.get_external_count()) and handle.get_storage_size():
            self._spend(bytes_to_read(dataset))
            return fingerprint(file, read_whole(dataset))
        mappings = mappings_text(dataset) if dataset.is_virtual else None
        has_fill = settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        fill = fingerprint(file, dataset.fillvalue) if has_fill else None
        return repr((handle.shape, mappings, dataset.external, fill))

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise NotCopyableError


def _own_values(node: Node) -> Json:
    """Give the frame numbers of a data set of frames and, if that can change, its length."""
    own = {}
    for key in _FRAME_NUMBERS:
        if (attribute := node.attributes.get(key)) and isinstance(attribute.scalar, np.integer):
            own[key.decode()] = int(attribute.scalar)
    if node.storage and node.storage.limits[0] == h5s.UNLIMITED:
        own["length"] = node.storage.shape[0]
    return own


def _has_content(node: Node, arrays: ArrayPaths) -> bool:
    """Tell whether a skeleton keeps the values under this name."""
    name = as_text(node.path)
    return not (node.is_link or node.is_group or name in arrays.frames or name in arrays.all)


def skeleton_of(path: Path, arrays: ArrayPaths, outline: FileOutline) -> bytes:
    """Copy a file without its arrays' values. Raises NotCopyableError unless the copy matches `outline`."""
    buffer = io.BytesIO()
    with _opened(path) as (stream, original):
        block = stream.read(original.userblock_size)
        superblock_version = stream.read(9)[8]  # it follows the signature
        oldest = {2: "v108", 3: "v110"}.get(superblock_version, "earliest")
        with h5py.File(buffer, "w", libver=(oldest, "latest"), userblock_size=len(block) or None) as copy:
            entries = list(walk(original, in_creation_order=True))
            for entry in entries:
                _copy_entry(original, copy, entry, arrays)
            for entry in entries:  # once all are there that references may lead to
                if entry.target is None:
                    _copy_attributes_and_references(original, copy, entry)
    skeleton = block + buffer.getvalue()[len(block) :]
    if not FileOutline.of_skeleton(skeleton, arrays).says_the_same_as(outline):
        raise NotCopyableError
    return skeleton


def set_own_values(file: h5py.File, own: Json) -> None:
    """Give a shared skeleton the frame numbers and the length of one shard, from its `FileOutline.own`."""
    # Found by walking, so that no name leads through a link into another file.
    for path, handle, _ in list(walk(file)):
        for key, value in own.get(as_text(path), {}).items():
            if key == "length":
                h5py.Dataset(handle).resize(value, axis=0)
            else:
                h5py.Dataset(handle).attrs.modify(key, value)


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[BinaryIO, h5py.File]]:
    """Open a file or a skeleton both as bytes and as HDF5. HDF5's errors inside become NotCopyableError."""
    with ExitStack() as stack:
        if isinstance(source, Path):
            file = stack.enter_context(open_hdf5(source))
            stack.enter_context(reading(source))
            stream: BinaryIO = stack.enter_context(source.open("rb"))
        try:
            if isinstance(source, bytes):
                stream, file = io.BytesIO(source), stack.enter_context(h5py.File(io.BytesIO(source), "r"))
            yield stream, file
        except HDF5_ERRORS:
            raise NotCopyableError from None


def _is_plain_type(dtype: np.dtype[Any]) -> bool:
    return bool(h5py.check_string_dtype(dtype) or (dtype.kind in "buif" and not h5py.check_enum_dtype(dtype)))


def _type_text(dtype: np.dtype[Any]) -> str:
    """Give a text that is equal for equal types, h5py's enumerations and variable lengths included."""
    if dtype.names:
        return repr([(name, _type_text(dtype[name])) for name in dtype.names])
    if dtype.subdtype:
        return f"{dtype.shape} {_type_text(dtype.base)}"
    return (
        f"{dtype.str} {sorted((h5py.check_enum_dtype(dtype) or {}).items())} {h5py.check_vlen_dtype(dtype)}"
    )


def _copy_entry(original: h5py.File, copy: h5py.File, entry: WalkEntry, arrays: ArrayPaths) -> None:
    """Copy one link or object, without its attributes."""
    path, handle, target = entry
    name = as_text(path)
    if isinstance(target, tuple):
        copy.id.links.create_external(path, *target)
    elif handle is None:
        copy.id.links.create_soft(path, target)
    elif target is not None:
        copy.id.links.create_hard(path, copy.id, target)
    elif isinstance(handle, h5g.GroupID):
        settings = _timeless(h5p.create(h5p.GROUP_CREATE))
        settings.set_link_creation_order(handle.get_create_plist().get_link_creation_order())
        if path:
            h5g.create(copy.id, path, gcpl=settings)
    elif name in arrays.frames:
        h5d.create(copy.id, path, handle.get_type().copy(), handle.get_space(), dcpl=_frame_settings(handle))
    elif name in arrays.all and handle.get_create_plist().get_layout() != h5d.VIRTUAL:
        settings = _timeless(h5p.create(h5p.DATASET_CREATE))
        h5d.create(copy.id, path, handle.get_type().copy(), h5s.create(h5s.NULL), dcpl=settings)
    else:
        options = h5p.create(h5p.OBJECT_COPY)
        options.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)
        h5o.copy(original.id, path, copy.id, path, options)


def _timeless(settings: Handle) -> Handle:
    """Turn time stamps off, or each conversion of one source would give another header."""
    settings.set_obj_track_times(False)
    return settings


def _frame_settings(handle: Handle) -> Handle:
    """Give creation properties that store frames as this data set does, but allocate nothing yet."""
    settings = _timeless(handle.get_create_plist())
    filters = filter_settings(settings)
    for code, _, _ in filters:
        settings.remove_filter(code)
    for code, flags, values in filters:
        # Bitshuffle puts its version and the element's size in front of whatever it is given.
        settings.set_filter(code, flags, values[3:] if code == BITSHUFFLE else values)
    if settings.get_layout() != h5d.COMPACT:
        settings.set_alloc_time(h5d.ALLOC_TIME_DEFAULT)
    return settings


def _copy_attributes_and_references(original: h5py.File, copy: h5py.File, entry: WalkEntry) -> None:
    path, handle, _ = entry
    made = h5o.open(copy.id, path or b"/")
    if comment := original.id.get_comment(path or b"."):
        copy.id.set_comment(path or b".", comment)
    for key in attribute_names(handle):
        attribute = h5a.open(handle, key)
        kind = attribute.get_type().copy()
        copied = h5a.create(made, key, kind, attribute.get_space())
        if attribute.shape is not None:
            if attribute.dtype.hasobject:
                in_memory, dtype = h5py.h5t.py_create(attribute.dtype), attribute.dtype
            else:  # bytes as they are, since converting a string to its own type can change it
                in_memory, dtype = kind, f"V{kind.get_size()}"
            value = np.zeros(attribute.shape, dtype)
            attribute.read(value, mtype=in_memory)
            copied.write(_repointed(original, copy, value), mtype=in_memory)
    if (
        isinstance(made, h5d.DatasetID)
        and made.get_type().detect_class(h5py.h5t.REFERENCE)
        and made.get_storage_size()
    ):
        h5py.Dataset(made)[()] = _repointed(original, copy, h5py.Dataset(handle)[...])


def _repointed(original: h5py.File, copy: h5py.File, value: Any) -> Any:
    """Point the references in a value to the same objects in the copy, where the addresses differ."""
    if isinstance(value, h5py.Reference):
        return copy[original[value].name].ref if value else value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        for key in value.dtype.names or np.ndindex(value.shape):
            value[key] = _repointed(original, copy, value[key])
    return value


# What the header carries


def own_metadata(master: SourceFile, recording: Recording) -> tuple[list[Attachment], Json]:
    """Gather the metadata of the master, and of every other file on the way to the frames.

    Returns the attachments, and the small values that shards hold beside their frames, keyed `file:path`.
    The values are left out if they would take too much of the header.
    """
    frames: dict[Path, set[str]] = defaultdict(set)
    for array in recording.arrays:
        frames[array.file.path].add(array.location.name)
    relative_names = {path: relative_name(path, master.path) for path in recording.files}
    header_names = private_names(relative_names.values())

    attachments, shards = [Attachment("master", master)], []
    for path, inventory in recording.inventories.items():
        arrays = ArrayPaths(frames[path], list(inventory.arrays))
        if path != master.path:
            name = header_names[relative_names[path]]
            fields = {
                f"{as_text(name)}:{key}": value
                for key, value in inventory.fields.items()
                if key not in inventory.arrays and not key.endswith(_USUAL_ATTRIBUTES)
            }
            shards.append(_ShardFile(path, name, inventory, arrays, fields))
        elif arrays.frames:  # so the master cannot be embedded whole
            left_out = [name for name in arrays.all if name not in recording.tables]
            attachments = [_Skeleton("skeleton", master, inventory, arrays._replace(all=left_out))]
    if shards:
        attachments.append(_ShardSkeletons("shards", master, shards))

    if len(serialise([shard.fields for shard in shards if shard.fields])) > _MOST_SHARD_FIELD_BYTES:
        return attachments, {}
    return attachments, {key: value for shard in shards for key, value in shard.fields.items()}


@dataclass(frozen=True, eq=False)
class _Skeleton(Attachment):
    """The skeleton of a master that holds frames itself."""

    inventory: Inventory
    arrays: ArrayPaths

    def content(self) -> bytes | None:
        with suppress(NotCopyableError):
            return skeleton_of(
                self.file.path, self.arrays, FileOutline(self.file.path, self.inventory, self.arrays)
            )
        return None

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        lacks = [_metadata_of(self.file.path)]
        if content is None:
            return lacks
        # Up to version 0.2.0 a skeleton left out the small tables too.
        tables = [name for name in self.inventory.arrays if name not in self.arrays.all]
        try:
            with _opened(content) as (_, file):
                emptied = [name for name in tables if getattr(file.get(name), "shape", ()) is None]
            arrays = self.arrays._replace(all=[*self.arrays.all, *emptied])
            # Another HDF5 version lays the same objects out differently, so their contents are compared.
            found, held = (
                FileOutline(self.file.path, self.inventory, arrays),
                FileOutline.of_skeleton(content, arrays),
            )
        except NotCopyableError:
            return None
        if (found.values, _numbers(found.own)) != (held.values, _numbers(held.own)):
            return None
        return [] if found.details == held.details and not emptied else lacks


class _ShardFile(NamedTuple):
    """A file, other than the master, on the way to the frames."""

    path: Path
    name: str  # in the header
    inventory: Inventory
    arrays: ArrayPaths
    fields: Json

    @property
    def has_large_values(self) -> bool:
        """True if some of the shard's fields only describe a value that is not an array of frames."""
        return bool(set(self.inventory.described) - set(self.inventory.arrays))


@dataclass(frozen=True, eq=False)
class _ShardSkeletons(Attachment):
    """The skeletons of all shards (see docs/reference/format.md).

    Shards that differ only in their frame numbers and length share a skeleton.
    """

    shards: list[_ShardFile]

    def content(self) -> bytes:
        return self._content[0]

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission]:
        if "_content" in vars(self) and content is self._content[0]:  # we made it, so it needs no parsing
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
    def _outlines(self) -> list[tuple[_ShardFile, FileOutline | None]]:
        made: dict[tuple[object, ...], FileOutline] = {}

        def outline(shard: _ShardFile) -> FileOutline | None:
            key = (id(shard.inventory.template or shard.inventory), *shard.arrays.frames)
            if key in made:
                return made[key].of_similar(shard.inventory)
            with suppress(NotCopyableError):
                return made.setdefault(key, FileOutline(shard.path, shard.inventory, shard.arrays))
            return None

        return [(shard, outline(shard)) for shard in self.shards]

    @cached_property
    def _content(self) -> tuple[bytes, list[tuple[_ShardFile, FileOutline | None]]]:
        """The attachment's bytes, and the shards that have no skeleton in them."""
        skeletons: list[str] = []
        indices: dict[str, int] = {}  # into `skeletons`, for each kind of shard
        files, missing = [], []
        room = LARGEST_FILE // 4
        for shard, outline in self._outlines:
            kind = outline.kind if outline else ""
            if outline and kind not in indices and room > 0:
                with suppress(NotCopyableError):
                    skeletons.append(
                        base64.b64encode(skeleton_of(shard.path, shard.arrays, outline)).decode()
                    )
                    indices[kind] = len(skeletons) - 1
                    room -= len(skeletons[-1])
            if outline and kind in indices:
                files.append({"name": shard.name, "skeleton": indices[kind], "own": outline.own})
            else:
                missing.append((shard, outline))
        return serialise({"skeletons": skeletons, "files": files}), missing

    def _missing_from(self, content: bytes | None) -> list[tuple[_ShardFile, FileOutline | None]]:
        """List the shards that have no faithful skeleton in a header's `content`.

        Files may have been renamed since, so any skeleton with the same frame numbers may be a shard's.
        """
        by_numbers = defaultdict[str, dict[bytes, None]](dict)
        for _, skeleton, own in shard_skeletons(content) if content else ():
            by_numbers[_numbers(own)][skeleton] = None

        @cache
        def held(skeleton: bytes, frames: frozenset[str], arrays: frozenset[str]) -> FileOutline | None:
            with suppress(NotCopyableError):
                return FileOutline.of_skeleton(skeleton, ArrayPaths(frames, arrays))
            return None

        def is_held(shard: _ShardFile, outline: FileOutline) -> bool:
            copies = (held(each, *map(frozenset, shard.arrays)) for each in by_numbers[_numbers(outline.own)])
            return any(copy and copy.says_the_same_as(outline) for copy in copies)

        return [
            (shard, outline) for shard, outline in self._outlines if not (outline and is_held(shard, outline))
        ]


def shard_skeletons(content: bytes) -> list[tuple[str, bytes, Json]]:
    """Parse the shards' attachment into each shard's name, skeleton and `FileOutline.own`."""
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
    """Name the shards whose skeletons hold anything that an export would not write again."""

    @cache
    def has_more(skeleton: bytes, frames: tuple[str, ...]) -> bool:
        try:
            return not FileOutline.of_skeleton(skeleton, ArrayPaths(frames, frames)).is_bare
        except NotCopyableError:
            return True

    return [name for name, skeleton, own in shard_skeletons(content) if has_more(skeleton, tuple(own))]


def _numbers(own: Json) -> str:
    """Give a text that is equal for shards with the same frame numbers."""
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
