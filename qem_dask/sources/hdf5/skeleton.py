"""A file that holds frames, without them: copying it, and telling whether a copy is faithful.

A skeleton has every group, link, attribute, comment and other data set of its file. The frames' own data sets
keep their shape and storage, and hold nothing. Any other array that could be a scan is left without a shape.

This runs for every shard, so it keeps to h5py's low level, which is several times faster.
"""

import hashlib
import io
import math
import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5s

from qem_dask.sources.hdf5.checked import bytes_to_read, read_whole
from qem_dask.sources.hdf5.filters import BITSHUFFLE
from qem_dask.sources.hdf5.inventory import as_text, attribute_names
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.storage.files import reading
from qem_dask.util.fields import Json
from qem_dask.util.memory import MIB

_NUMBERS = (b"image_nr_low", b"image_nr_high")
_USUAL_CLASSES = {b"entry": "NXentry", b"entry/data": "NXdata"}
_MOST_BYTES = 32 * MIB
_Handle = Any


class NotCopyableError(Exception):
    pass


class ArrayPaths(NamedTuple):
    """Of one file, by their paths."""

    frames: Collection[str]  # those that the copy takes frames from
    all: Collection[str]


class _Entry(NamedTuple):
    path: bytes
    handle: _Handle = None  # None for a soft or external link
    # Where such a link leads, or the first path of an object that has several.
    target: bytes | tuple[bytes, bytes] | None = None


class Outline:
    """All that a file says, apart from the values of its arrays."""

    def __init__(self, stream: BinaryIO, file: h5py.File, arrays: ArrayPaths) -> None:
        self.values: list[object] = []  # every name and value
        # The user block, types and comments, which the first release did not keep.
        self.details: list[object] = [stream.read(file.userblock_size)]
        self.storage: list[object] = []  # how the frames lie, and which names share an object
        # What tells the shards of one acquisition apart, and is in none of those lists: for each data set
        # of frames, its numbers and, if that can change, its length.
        self.own: Json = {}
        self.is_plain = not file.userblock_size  # a list of its names and values would say as much
        self.is_bare = True  # it has nothing but frames, as export writes them
        self._room = _MOST_BYTES
        entries = list(_walk(file.id, b"", {}))
        for entry in entries:
            self._add(file, entry, arrays)
        parents = {posixpath.dirname(entry.path) for entry in entries[1:]}
        self.is_plain &= all(
            entry.path in parents for entry in entries if isinstance(entry.handle, h5g.GroupID)
        )
        self.is_bare &= self.is_plain and all(
            entry.path in parents or as_text(entry.path) in self.own for entry in entries
        )

    @classmethod
    def of(cls, path: Path, arrays: ArrayPaths) -> "Outline":
        with open_hdf5(path) as file, reading(path), path.open("rb") as stream, _or_not_copyable():
            return cls(stream, file, arrays)

    @classmethod
    def of_skeleton(cls, skeleton: bytes, arrays: ArrayPaths) -> "Outline":
        with _or_not_copyable(), h5py.File(io.BytesIO(skeleton), "r") as file:
            return cls(io.BytesIO(skeleton), file, arrays)

    def says_the_same_as(self, other: "Outline") -> bool:
        return (self.values, self.details) == (other.values, other.details)

    def _add(self, file: h5py.File, entry: _Entry, arrays: ArrayPaths) -> None:
        path, handle, target = entry
        if handle is not None and target is not None:
            self.storage.append((path, target))
            self.is_plain = False
            # The first release made a soft link of such a name, unless it led to a small data set.
            if isinstance(handle, h5g.GroupID) or getattr(handle, "rank", 0) > 2:
                handle = None
        if handle is None:
            self.values.append((path, target))
            return
        name, attributes = (
            as_text(path),
            {key: self._attribute(handle, key) for key in attribute_names(handle)},
        )
        types, content = {key: dtype for key, (_, dtype) in attributes.items()}, None
        if name in arrays.frames:
            numbers = {key: attributes[key][0] for key in _NUMBERS if key in attributes}
            self.own[name] = {
                key.decode(): int(attributes.pop(key)[0])
                for key, value in numbers.items()
                if isinstance(value, np.integer)
            }
            self._add_frames(name, h5py.Dataset(handle))
        elif not isinstance(handle, h5g.GroupID) and name not in arrays.all:
            types[b""] = handle.dtype
            content = self._content(file, handle) if isinstance(handle, h5d.DatasetID) else None
        comment = file.id.get_comment(path or b".")
        self.values.append(
            (path, content, sorted((key, _value_text(file, value)) for key, (value, _) in attributes.items()))
        )
        self.details.append((path, sorted((key, _type_text(dtype)) for key, dtype in types.items()), comment))
        self.is_bare &= attributes.keys() <= {b"NX_class"}
        kind = attributes.get(b"NX_class", [None])[0]
        is_usual = kind is None or (
            isinstance(kind, str | bytes) and as_text(kind) == _USUAL_CLASSES.get(path)
        )
        self.is_plain &= is_usual and not comment and all(map(_is_plain_type, types.values()))

    def _add_frames(self, name: str, dataset: h5py.Dataset) -> None:
        if dataset.shape is None:  # as the first release left it
            return
        shape, limits = dataset.shape, dataset.maxshape
        if limits[0] is None:
            self.own[name]["length"], shape = shape[0], shape[1:]
        filters = _filters(dataset.id.get_create_plist())
        self.storage.append(
            (name, shape, limits, dataset.dtype, dataset.chunks, filters, repr(dataset.fillvalue))
        )

    def _content(self, file: h5py.File, handle: _Handle) -> str:
        settings = handle.get_create_plist()
        dataset, is_virtual = h5py.Dataset(handle), settings.get_layout() == h5d.VIRTUAL
        if is_virtual or settings.get_external_count() or not handle.get_storage_size():
            mappings = (
                [
                    (_selected(here), *names, _selected(there))
                    for here, *names, there in dataset.virtual_sources()
                ]
                if is_virtual
                else []
            )
            has_fill = settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
            return repr(
                (handle.shape, mappings, dataset.external, has_fill and _value_text(file, dataset.fillvalue))
            )
        self._spend(bytes_to_read(dataset))
        return _value_text(file, read_whole(dataset))

    def _attribute(self, holder: _Handle, key: bytes) -> tuple[Any, np.dtype[Any]]:
        attribute = h5a.open(holder, key)
        shape, dtype = attribute.shape, attribute.dtype
        if shape is None:
            return None, dtype
        self._spend(math.prod(shape) * dtype.itemsize)
        attribute.read(value := np.zeros(shape, dtype), mtype=h5py.h5t.py_create(dtype))
        return value[()], dtype

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise NotCopyableError


def skeleton_of(path: Path, arrays: ArrayPaths, outline: Outline) -> bytes:
    """Raises NotCopyableError unless the copy is faithful."""
    buffer = io.BytesIO()
    with open_hdf5(path) as original, reading(path), path.open("rb") as stream, _or_not_copyable():
        block, superblock_version = stream.read(original.userblock_size), stream.read(9)[8]
        oldest = {2: "v108", 3: "v110"}.get(superblock_version, "earliest")
        with h5py.File(buffer, "w", libver=(oldest, "latest"), userblock_size=len(block) or None) as copy:
            entries = list(_walk(original.id, b"", {}, as_made=True))
            for entry in entries:
                _copy_entry(original, copy, entry, arrays)
            for entry in entries:  # once all are there that references may lead to
                if entry.target is None:
                    _copy_attributes_and_references(original, copy, entry)
    skeleton = block + buffer.getvalue()[len(block) :]
    if not Outline.of_skeleton(skeleton, arrays).says_the_same_as(outline):
        raise NotCopyableError
    return skeleton


def set_own_values(file: h5py.File, own: Json) -> None:
    """Make a skeleton that of another shard."""
    # Found by walking, so that no name leads through a link into another file.
    for path, handle, _ in list(_walk(file.id, b"", {})):
        for key, value in own.get(as_text(path), {}).items():
            if key == "length":
                h5py.Dataset(handle).resize(value, axis=0)
            else:
                h5py.Dataset(handle).attrs.modify(key, value)


@contextmanager
def _or_not_copyable() -> Iterator[None]:
    try:
        yield
    except HDF5_ERRORS:
        raise NotCopyableError from None


def _walk(
    parent: _Handle, path: bytes, seen: dict[_Handle, bytes], *, as_made: bool = False
) -> Iterator[_Entry]:
    """By name or, `as_made`, in the order of their making where a group tracks that."""
    handle = h5o.open(parent, posixpath.basename(path) or b"/")
    first = seen.setdefault(handle, path)
    yield _Entry(path, handle, None if first == path else b"/" + first)
    if first != path or not isinstance(handle, h5g.GroupID):
        return
    links: list[tuple[bytes, int]] = []
    is_ordered = as_made and handle.get_create_plist().get_link_creation_order()
    order = h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME
    handle.links.iterate(lambda name, link: links.append((name, link.type)), info=True, idx_type=order)
    for name, kind in links:
        inner = posixpath.join(path, name)
        if kind == h5l.TYPE_HARD:
            yield from _walk(handle, inner, seen, as_made=as_made)
        else:
            yield _Entry(inner, None, handle.links.get_val(name))


def _selected(space: _Handle) -> object:
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return space.get_select_type()
    return (
        space.get_regular_hyperslab()
        if space.is_regular_hyperslab()
        else space.get_select_hyper_blocklist().tolist()
    )


def _filters(settings: _Handle) -> list[tuple[int, int, tuple[int, ...]]]:
    return [settings.get_filter(index)[:3] for index in range(settings.get_nfilters())]


def _is_plain_type(dtype: np.dtype[Any]) -> bool:
    return bool(h5py.check_string_dtype(dtype) or (dtype.kind in "buif" and not h5py.check_enum_dtype(dtype)))


def _type_text(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return repr([(name, _type_text(dtype[name])) for name in dtype.names])
    if dtype.subdtype:
        return f"{dtype.shape} {_type_text(dtype.base)}"
    return (
        f"{dtype.str} {sorted((h5py.check_enum_dtype(dtype) or {}).items())} {h5py.check_vlen_dtype(dtype)}"
    )


def _value_text(file: h5py.File, value: Any) -> str:
    if isinstance(value, h5py.RegionReference):
        raise NotCopyableError
    if isinstance(value, h5py.Reference):
        return f"reference to {file[value].name if value else None}"
    if value is None or isinstance(value, str | bytes | h5py.Empty):
        return repr(value)
    array = np.asarray(value)
    if array.dtype.names:
        return repr([_value_text(file, array[name]) for name in array.dtype.names])
    if array.dtype.hasobject:
        return f"{array.shape}{[_value_text(file, item) for item in array.flat]}"
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _copy_entry(original: h5py.File, copy: h5py.File, entry: _Entry, arrays: ArrayPaths) -> None:
    (path, handle, target), name = entry, as_text(entry.path)
    if isinstance(target, tuple):
        copy.id.links.create_external(path, *target)
    elif target is not None:
        copy.id.links.create_soft(path, target) if handle is None else copy.id.links.create_hard(
            path, copy.id, target
        )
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


def _timeless(settings: _Handle) -> _Handle:
    """Or each conversion of one source would give another header."""
    settings.set_obj_track_times(False)
    return settings


def _frame_settings(handle: _Handle) -> _Handle:
    settings = _timeless(handle.get_create_plist())
    filters = _filters(settings)
    for code, _, _ in filters:
        settings.remove_filter(code)
    for code, flags, values in filters:
        # Bitshuffle puts its version and the element's size in front of whatever it is given.
        settings.set_filter(code, flags, values[3:] if code == BITSHUFFLE else values)
    if settings.get_layout() != h5d.COMPACT:
        settings.set_alloc_time(h5d.ALLOC_TIME_DEFAULT)
    return settings


def _copy_attributes_and_references(original: h5py.File, copy: h5py.File, entry: _Entry) -> None:
    path, handle, _ = entry
    made = h5o.open(copy.id, path or b"/")
    if comment := original.id.get_comment(path or b"."):
        copy.id.set_comment(path or b".", comment)
    for key in attribute_names(handle):
        attribute = h5a.open(handle, key)
        kind = attribute.get_type().copy()
        twin = h5a.create(made, key, kind, attribute.get_space())
        if attribute.shape is not None:
            # Bytes as they are, since converting a string to its own type can change it.
            in_memory = h5py.h5t.py_create(attribute.dtype) if attribute.dtype.hasobject else kind
            value = np.zeros(
                attribute.shape, attribute.dtype if attribute.dtype.hasobject else f"V{kind.get_size()}"
            )
            attribute.read(value, mtype=in_memory)
            twin.write(_repointed(original, copy, value), mtype=in_memory)
    if (
        isinstance(made, h5d.DatasetID)
        and made.get_type().detect_class(h5py.h5t.REFERENCE)
        and made.get_storage_size()
    ):
        h5py.Dataset(made)[()] = _repointed(original, copy, h5py.Dataset(handle)[...])


def _repointed(original: h5py.File, copy: h5py.File, value: Any) -> Any:
    """A reference holds an address, which is another in the copy."""
    if isinstance(value, h5py.Reference):
        return copy[original[value].name].ref if value else value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        for key in value.dtype.names or np.ndindex(value.shape):
            value[key] = _repointed(original, copy, value[key])
    return value
