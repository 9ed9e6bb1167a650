"""A walk over everything in an HDF5 file that follows no link out of it."""

import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from qem_dask.sources.hdf5.checked import bytes_to_read, read_whole
from qem_dask.sources.hdf5.opening import HDF5_ERRORS
from qem_dask.util.fields import Json
from qem_dask.util.text import shape_text

_MOST_VALUES = 64
_LONGEST_TEXT = 65536
_EVENTS = re.compile(r"(^|[/_])(events?|hits|toa)([/_]|$)", re.IGNORECASE)
_MOST_BYTES = _MOST_VALUES * _LONGEST_TEXT


@dataclass
class Inventory:
    # Data sets by path, and attributes as path@name. Large ones are described, not held.
    fields: Json = field(default_factory=dict)
    described: list[str] = field(default_factory=list)
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)  # those that could be a scan
    dimensions: dict[str, list[str]] = field(default_factory=dict)  # their axes' scales, or labels
    event_lists: list[str] = field(default_factory=list)
    linked_files: dict[str, h5py.ExternalLink] = field(default_factory=dict)
    inner_links: dict[str, str] = field(default_factory=dict)
    # The files that virtual data sets, and those stored outside HDF5, take their values from.
    value_files: set[str] = field(default_factory=set)

    def own_name(self, name: str) -> str:
        """The path that an object is listed under, given any path of hard links to it."""
        path = ""
        for part in name.strip("/").split("/"):
            path = posixpath.join(path, part)
            path = self.inner_links.get(path, path).lstrip("/")
        return path


def walk(group: h5py.Group, path: str = "", seen: dict[Any, str] | None = None) -> Iterator[tuple[str, Any]]:
    """Every group, data set, and soft or external link, by its path without the leading slash.

    A second hard link to a group or an array of frames, as NeXus likes them, appears as a soft link.
    This runs for every shard, so it keeps to h5py's low level, which is several times faster.
    """
    seen = seen if seen is not None else {group.id: path}
    yield path, group
    links: list[tuple[bytes, int]] = []
    group.id.links.iterate(lambda name, link: links.append((name, link.type)), info=True)
    for name, kind in links:
        inner = f"{path}/{as_text(name)}".lstrip("/")
        if kind == h5py.h5l.TYPE_EXTERNAL:
            yield inner, h5py.ExternalLink(*map(os.fsdecode, group.id.links.get_val(name)))
        elif kind == h5py.h5l.TYPE_SOFT:
            yield inner, h5py.SoftLink(as_text(group.id.links.get_val(name)))
        else:
            yield from _walk_object(h5py.h5o.open(group.id, name), inner, seen)


def _walk_object(handle: Any, path: str, seen: dict[Any, str]) -> Iterator[tuple[str, Any]]:
    is_group, is_dataset = isinstance(handle, h5py.h5g.GroupID), isinstance(handle, h5py.h5d.DatasetID)
    if (is_group or (is_dataset and handle.rank > 2)) and seen.setdefault(handle, path) != path:
        yield path, h5py.SoftLink(f"/{seen[handle]}")
    elif is_group:
        yield from walk(h5py.Group(handle), path, seen)
    else:
        yield path, h5py.Dataset(handle, readonly=True) if is_dataset else h5py.Datatype(handle)


def take_inventory(file: h5py.File) -> Inventory:
    inventory = Inventory()
    if file.userblock_size:
        inventory.described.append("(the user block)")
    for path, item in walk(h5py.Group(h5py.h5o.open(file.id, b"/"))):
        if isinstance(item, h5py.ExternalLink):
            inventory.fields[path] = f"link to {as_text(item.path)} in {as_text(item.filename)}"
            inventory.linked_files[path] = item
        elif isinstance(item, h5py.SoftLink):
            inventory.fields[path] = f"link to {item.path}"
            inventory.inner_links[path] = item.path
        else:
            if isinstance(item, h5py.Dataset):
                _note_dataset(inventory, path, item)
            for name in attribute_names(item.id):
                _note(
                    inventory, f"{path}@{as_text(name)}", _attribute_value, item, h5py.h5a.open(item.id, name)
                )
    return inventory


def attribute_names(holder: Any) -> list[bytes]:
    """Opening attributes by number would sort them all for each."""
    names: list[bytes] = []
    h5py.h5a.iterate(holder, names.append)
    return names


def _attribute_value(holder: Any, attribute: Any) -> Any:
    shape, dtype = attribute.shape, attribute.dtype
    if shape is None or dtype.kind not in "iufS":
        return holder.attrs[attribute.name]
    value = np.empty(shape, dtype)
    attribute.read(value)
    return value


def _note_dataset(inventory: Inventory, path: str, dataset: h5py.Dataset) -> None:
    shape, dtype, settings = dataset.shape or (), dataset.dtype, dataset.id.get_create_plist()
    if dtype.kind in "buifc" and (
        len(shape) in (3, 4) or (len(shape) > 4 and math.prod(shape) > _MOST_VALUES)
    ):
        inventory.arrays[path] = shape
        if any(h5py.h5a.exists(dataset.id, name) for name in (b"DIMENSION_LIST", b"DIMENSION_LABELS")):
            with suppress(*HDF5_ERRORS):
                inventory.dimensions[path] = list(map(_scale_of, dataset.dims))
    elif math.prod(shape) > 1 and _lists_events(path, dtype):
        inventory.event_lists.append(path)
    files = [os.fsdecode(settings.get_external(index)[0]) for index in range(settings.get_external_count())]
    if is_virtual := settings.get_layout() == h5py.h5d.VIRTUAL:
        files += map(settings.get_virtual_filename, range(settings.get_virtual_count()))
    inventory.value_files |= set(files) - {"."}
    # Reading what lies in other files could give fill values, or the wrong file's.
    if math.prod(shape) > _MOST_VALUES or bytes_to_read(dataset) > _MOST_BYTES or is_virtual or files:
        inventory.fields[path] = f"{dtype.name} array of shape {shape_text(shape)}"
        inventory.described.append(path)
    else:
        _note(inventory, path, read_whole, dataset)


def _scale_of(dimension: Any) -> str:
    return as_text((dimension[0].name if len(dimension) else dimension.label) or "").lstrip("/")


def _lists_events(path: str, dtype: np.dtype[Any]) -> bool:
    items = h5py.check_vlen_dtype(dtype)
    is_ragged = isinstance(items, np.dtype) and items.kind in "ui"
    return is_ragged or (dtype.kind in "uiV" and bool(_EVENTS.search(path)))


def _note(inventory: Inventory, key: str, read: Callable[..., Any], *arguments: object) -> None:
    try:
        value = read(*arguments)
        if np.size(value) > _MOST_VALUES:
            raise ValueError(f"array of shape {shape_text(np.shape(value))}")
        inventory.fields[key] = _as_json(value)
    except HDF5_ERRORS as error:
        inventory.fields[key] = f"not copied: {error}"
        inventory.described.append(key)


def as_text(value: bytes | str) -> str:
    """Bytes that are not UTF-8 are spelled out, so that none is lost."""
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def _as_json(value: Any) -> Any:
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
