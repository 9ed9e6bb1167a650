"""List everything in an HDF5 file, in one walk that follows no link out of the file.

Finding the frames, the header's fields and the outlines of skeletons all work from this list. A file is
opened again only to read a large array by its name, or to copy it.
"""

import hashlib
import math
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5s

from qem_dask.sources.filters import BadChunkError
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.util.fields import Json
from qem_dask.util.memory import split_range

_MOST_VALUES = 64
_LONGEST_TEXT = 65536
_QUICK_KINDS = "iufS"  # of types that h5py's quicker low-level interface reads just as its usual one does
_EVENTS = re.compile(r"(^|[/_])(events?|hits|toa)([/_]|$)", re.IGNORECASE)
_MOST_BYTES = _MOST_VALUES * _LONGEST_TEXT
_CHUNKS_AT_ONCE = 4096
_ABSENT_CHUNK_BYTES = 1024  # what reading a chunk that was never written counts for
Handle = Any  # an identifier of h5py's low-level interface
# Where a link leads: a path, or a file and a path.
LinkTarget = bytes | tuple[bytes, bytes]


class WalkEntry(NamedTuple):
    """One name in an open file."""

    path: bytes  # without the leading slash
    handle: Handle  # None for a soft or external link
    target: LinkTarget | None  # of such a link; or the first path of an object that has several


class Attribute(NamedTuple):
    """What tells one attribute from another."""

    fingerprint: str
    dtype: np.dtype[Any]
    size: int  # in bytes
    scalar: np.integer[Any] | str | bytes | None  # the value, if that is one integer or one text


class ArrayStorage(NamedTuple):
    """How an array of three or more axes is stored."""

    shape: tuple[int, ...]
    limits: tuple[int, ...]  # of the shape; h5s.UNLIMITED for an unlimited axis
    chunks: tuple[int, ...] | None
    filters: list[tuple[int, int, tuple[int, ...]]]
    fill_value: bytes


@dataclass
class Node:
    """What the walk saw under one name, exactly enough to tell whether a copy of the file is faithful."""

    path: bytes
    target: LinkTarget | None
    is_group: bool
    is_alias: bool  # a further hard link to an object that the walk has met
    is_link: bool = False  # then the fields below are not filled in
    attributes: dict[bytes, Attribute | None] = field(default_factory=dict)  # None if it cannot be copied
    comment: bytes | None = None  # None if it cannot be read
    dtype: np.dtype[Any] | None = None  # None for a group, and for a data set that was ignored
    storage: ArrayStorage | None = None
    content: str | None = None  # the fingerprint of a data set that is small enough for the walk to read
    content_bytes: int = 0


@dataclass
class Inventory:
    """All that one walk over a file has found. It stays valid after the file is closed."""

    # Data sets by path, and attributes as path@name. Large ones are described, not held.
    fields: Json = field(default_factory=dict)
    described: list[str] = field(default_factory=list)  # the keys of the fields that are not held
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)  # those that could be a scan
    dimensions: dict[str, list[str]] = field(default_factory=dict)  # their axes' scales, or labels
    event_lists: list[str] = field(default_factory=list)
    linked_files: dict[str, h5py.ExternalLink] = field(default_factory=dict)
    inner_links: dict[str, str] = field(default_factory=dict)
    # The files that virtual data sets, and those stored outside HDF5, take their values from.
    value_files: set[str] = field(default_factory=set)
    nodes: list[Node] = field(default_factory=list)
    user_block_bytes: int = 0
    # That of a shard which differs only in its frame numbers and length, if this one was copied from it.
    template: "Inventory | None" = None

    def add_description(self, key: str, description: str) -> None:
        """Add a field whose value is not held."""
        self.fields[key] = description
        self.described.append(key)

    def shorten_last_array(self, shape: tuple[int, ...]) -> bool:
        """Give the last node fewer frames. Returns False if a walk might then list it in another way."""
        node = self.nodes[-1]
        assert node.dtype
        assert node.storage
        if shape > node.storage.shape or math.prod(shape) <= _MOST_VALUES:
            return False
        name = as_text(node.path)
        node.storage = node.storage._replace(shape=shape)
        self.arrays = {name: shape}
        self.fields[name] = f"{node.dtype.name} {_array_description(shape)}"
        return True

    def own_name(self, name: str) -> str:
        """Give the path that an object is listed under, for any path of hard links to it."""
        path = ""
        for part in name.strip("/").split("/"):
            path = posixpath.join(path, part)
            path = self.inner_links.get(path, path).lstrip("/")
        return path


def walk(file: h5py.File, *, in_creation_order: bool = False) -> Iterator[WalkEntry]:
    """Yield every name in a file, each group before its members.

    Members come by name or, with `in_creation_order`, in the order of creation where a group tracks that.
    This runs for every shard, so it uses h5py's low-level interface, which is several times faster.
    """
    root = h5o.open(file.id, b"/")
    first_paths = {h5o.get_info(root).addr: b""}  # by the object's address

    def members(group: Handle, path: bytes) -> Iterator[WalkEntry]:
        links: list[tuple[bytes, int, int]] = []
        is_ordered = in_creation_order and group.get_create_plist().get_link_creation_order()
        order = h5.INDEX_CRT_ORDER if is_ordered else h5.INDEX_NAME
        group.links.iterate(
            lambda name, link: links.append((name, link.type, link.u)), info=True, idx_type=order
        )
        for name, kind, address in links:
            inner = path + b"/" + name if path else name
            if kind in (h5l.TYPE_SOFT, h5l.TYPE_EXTERNAL):
                yield WalkEntry(inner, None, group.links.get_val(name))
                continue
            handle = h5o.open(group, name)
            if address in first_paths:
                yield WalkEntry(inner, handle, b"/" + first_paths[address])
                continue
            first_paths[address] = inner
            yield WalkEntry(inner, handle, None)
            if isinstance(handle, h5g.GroupID):
                yield from members(handle, inner)

    yield WalkEntry(b"", root, None)
    yield from members(root, b"")


def take_inventory(file: h5py.File, ignored: Collection[str] = ()) -> Inventory:
    """Walk an open file and list what it holds. Of the `ignored` data sets, only attributes are listed."""
    inventory = Inventory(user_block_bytes=file.userblock_size)
    if inventory.user_block_bytes:
        inventory.described.append("(the user block)")
    for path, handle, target in walk(file):
        name, is_group = as_text(path), isinstance(handle, h5g.GroupID)
        is_dataset = isinstance(handle, h5d.DatasetID)
        node = Node(path, target, is_group, is_alias=handle is not None and target is not None)
        inventory.nodes.append(node)
        # NeXus likes to give a group or an array a second name. That is listed like a soft link.
        node.is_link = handle is None or (node.is_alias and (is_group or (is_dataset and handle.rank > 2)))
        if node.is_link:
            _add_link(inventory, name, target)
            continue
        if is_dataset and name not in ignored:
            _add_dataset(inventory, file, node, handle)
        with suppress(*HDF5_ERRORS):
            if not (is_group or is_dataset):  # a named type
                node.dtype = handle.dtype
            node.comment = file.id.get_comment(path or b".")
        for key in attribute_names(handle):
            node.attributes[key] = _add_attribute(inventory, file, f"{name}@{as_text(key)}", handle, key)
    return inventory


def read_inventory(path: Path) -> Inventory:
    """Open a file and list what it holds."""
    with open_hdf5(path) as file:
        return take_inventory(file)


def _add_link(inventory: Inventory, name: str, target: Any) -> None:
    if isinstance(target, tuple):
        link = inventory.linked_files[name] = h5py.ExternalLink(*map(os.fsdecode, target))
        inventory.fields[name] = f"link to {as_text(link.path)} in {as_text(link.filename)}"
    else:
        inventory.inner_links[name] = as_text(target)
        inventory.fields[name] = f"link to {as_text(target)}"


def _add_attribute(
    inventory: Inventory, file: h5py.File, field_name: str, holder: Handle, key: bytes
) -> Attribute | None:
    """Read an attribute into the inventory's fields. Returns None if the attribute cannot be copied."""
    attribute = h5a.open(holder, key)
    try:
        shape, dtype = attribute.shape, attribute.dtype
        if shape is None or dtype.kind not in _QUICK_KINDS:
            value = h5py.AttributeManager(h5py.HLObject(holder))[key]
        else:
            array = np.empty(shape, dtype)
            attribute.read(array)
            value = array[()]
    except HDF5_ERRORS as error:
        inventory.add_description(field_name, f"not copied: {error}")
        return None
    _add_value(inventory, field_name, value)
    with suppress(*HDF5_ERRORS):
        scalar = value if isinstance(value, np.integer | str | bytes) else None
        return Attribute(fingerprint(file, value), dtype, math.prod(shape or ()) * dtype.itemsize, scalar)
    return None


def attribute_names(holder: Any) -> list[bytes]:
    """List the names of an object's attributes. Opening them by number would sort them all each time."""
    names: list[bytes] = []
    h5py.h5a.iterate(holder, names.append)
    return names


def _add_dataset(inventory: Inventory, file: h5py.File, node: Node, handle: Handle) -> None:
    name, settings = as_text(node.path), handle.get_create_plist()
    space = handle.get_space()
    shape = space.shape or ()
    size = math.prod(shape)
    try:
        dtype = node.dtype = handle.dtype
    except (TypeError, ValueError) as error:  # HDF5 has types that NumPy lacks
        inventory.add_description(name, f"not copied: {error}")
        return
    if dtype.kind in "buifc" and (len(shape) in (3, 4) or (len(shape) > 4 and size > _MOST_VALUES)):
        inventory.arrays[name] = shape
        if any(h5a.exists(handle, key) for key in (b"DIMENSION_LIST", b"DIMENSION_LABELS")):
            with suppress(*HDF5_ERRORS):
                inventory.dimensions[name] = list(map(_scale_of, h5py.Dataset(handle).dims))
    elif size > 1 and _lists_events(name, dtype):
        inventory.event_lists.append(name)

    files = [os.fsdecode(settings.get_external(index)[0]) for index in range(settings.get_external_count())]
    layout = settings.get_layout()
    is_virtual = layout == h5d.VIRTUAL
    if is_virtual:
        files += map(settings.get_virtual_filename, range(settings.get_virtual_count()))
    elif len(shape) > 2 and not dtype.hasobject:
        with suppress(*HDF5_ERRORS):
            node.storage = _storage_of(space, dtype, settings)
    inventory.value_files |= set(files) - {"."}

    # Reading what lies in other files could give fill values, or the wrong file's.
    is_small = size <= _MOST_VALUES and not (is_virtual or files)
    cost = size * dtype.itemsize
    if is_small and layout == h5d.CHUNKED:
        cost = bytes_to_read(h5py.Dataset(handle))
    if not is_small or cost > _MOST_BYTES:
        inventory.add_description(name, f"{dtype.name} {_array_description(shape)}")
        return
    try:
        if layout == h5d.CHUNKED or dtype.kind not in _QUICK_KINDS or not space.get_simple_extent_npoints():
            value = read_whole(h5py.Dataset(handle, readonly=True))
        else:
            array = np.zeros(shape, dtype)
            handle.read(h5s.ALL, h5s.ALL, array)
            value = array[()]
    except HDF5_ERRORS as error:
        inventory.add_description(name, f"not copied: {error}")
        return
    _add_value(inventory, name, value)
    with suppress(*HDF5_ERRORS):
        if handle.get_storage_size():
            node.content, node.content_bytes = fingerprint(file, value), cost


def _array_description(shape: tuple[int, ...]) -> str:
    """Describe an array that a header does not hold. Restoring reads the shape back from this form."""
    return "array of shape " + "x".join(map(str, shape))


def _storage_of(space: Handle, dtype: np.dtype[Any], settings: Handle) -> ArrayStorage:
    fill = np.zeros(1, dtype)
    # Asking first raises for damage with which reading the value would crash.
    if settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        settings.get_fill_value(fill)
    chunks = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else None
    limits = space.get_simple_extent_dims(maxdims=True)
    return ArrayStorage(space.shape, limits, chunks, filter_settings(settings), fill.tobytes())


def filter_settings(settings: Handle) -> list[tuple[int, int, tuple[int, ...]]]:
    """List the code, flags and parameters of each filter in a data set's creation properties."""
    return [settings.get_filter(index)[:3] for index in range(settings.get_nfilters())]


def _add_value(inventory: Inventory, key: str, value: Any) -> None:
    try:
        if np.size(value) > _MOST_VALUES:
            raise ValueError(_array_description(np.shape(value)))
        inventory.fields[key] = _as_json(value)
    except HDF5_ERRORS as error:
        inventory.add_description(key, f"not copied: {error}")


def fingerprint(file: h5py.File, value: Any) -> str:
    """Give a text that is equal for equal values, in any file. Raises ValueError for a region reference."""
    if isinstance(value, h5py.RegionReference):
        raise ValueError("a region reference cannot be compared")
    if isinstance(value, h5py.Reference):
        return f"reference to {file[value].name if value else None}"
    if isinstance(value, str | bytes | h5py.Empty):
        return repr(value)
    array = np.asarray(value)
    if array.dtype.names:
        return repr([fingerprint(file, array[name]) for name in array.dtype.names])
    if array.dtype.hasobject:
        return f"{array.shape}{[fingerprint(file, item) for item in array.flat]}"
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _scale_of(dimension: Any) -> str:
    """Give the path of an axis's dimension scale or, without one, the axis's label."""
    return as_text((dimension[0].name if len(dimension) else dimension.label) or "").lstrip("/")


def _lists_events(path: str, dtype: np.dtype[Any]) -> bool:
    """Tell whether a data set looks like a detector's list of events."""
    items = h5py.check_vlen_dtype(dtype)
    is_ragged = isinstance(items, np.dtype) and items.kind in "ui"
    return is_ragged or (dtype.kind in "uiV" and bool(_EVENTS.search(path)))


def as_text(value: bytes | str) -> str:
    """Decode a name or a value. Bytes that are not UTF-8 are spelled out, so that none is lost."""
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def _as_json(value: Any) -> Any:
    """Convert a value for the header. Raises ValueError or TypeError if the header cannot hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes | str):
        if len(value) > _LONGEST_TEXT:
            raise ValueError(f"text of {len(value):,} characters")
        return as_text(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value
    if isinstance(value, h5py.Empty):
        return None
    raise TypeError(type(value).__name__)


# Reading values


def read_whole(dataset: h5py.Dataset, key: Any = ()) -> Any:
    """Read a data set that is not frames, of any type. Here a fill value is a value like any other."""
    if dataset.chunks and not dataset.dtype.hasobject and dataset.maxshape[1:].count(None) != 1:
        checked, chunks = CheckedDataset(dataset), list[Any]()
        dataset.id.chunk_iter(chunks.append)
        # Without filters HDF5 ignores the sizes, and would take compressed bytes for values.
        if not checked.filters and any(chunk.size != checked.chunk_bytes for chunk in chunks):
            raise BadChunkError(f"the chunks of {dataset.name} do not have the size of their values")
        for chunk in chunks:
            checked.check_chunk(chunk.chunk_offset)
    if not (dataset.chunks and dataset.size):
        return dataset[key]
    # HDF5 takes some kB for each chunk of one read.
    step = dataset.chunks[0] * max(_CHUNKS_AT_ONCE // _chunk_count(dataset, 1), 1)
    rows = range(len(dataset))[key or slice(None)]
    if len(rows) <= step:
        return dataset[key]
    return np.concatenate([dataset[part.start : part.stop] for part in split_range(rows, step)])


def _chunk_count(dataset: h5py.Dataset, first_axis: int = 0) -> int:
    return math.prod(
        -(-size // n) for size, n in zip(dataset.shape[first_axis:], dataset.chunks[first_axis:], strict=True)
    )


def bytes_to_read(dataset: h5py.Dataset) -> int:
    """Estimate the cost, in bytes, of reading a whole data set.

    A few values may lie in a huge chunk. Chunks that were never written take no room in the file, but take
    time.
    """
    values = max(math.prod(dataset.shape or ()), math.prod(dataset.chunks or ()))
    absent = _chunk_count(dataset) - dataset.id.get_num_chunks() if dataset.chunks else 0
    return int(values * dataset.dtype.itemsize + absent * _ABSENT_CHUNK_BYTES)
