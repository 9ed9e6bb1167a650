"""A walk over everything in an HDF5 file that follows no link out of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from qem_dask.format.fields import Json
from qem_dask.sources.hdf5 import HDF5_ERRORS
from qem_dask.text import shape_text

_MOST_VALUES = 64
_LONGEST_TEXT = 65536


@dataclass
class Inventory:
    # Data sets by path, and attributes as path@name. Large ones are described, not held.
    fields: Json = field(default_factory=dict)
    described: list[str] = field(default_factory=list)
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)  # those that could be a scan
    linked_files: dict[str, h5py.ExternalLink] = field(default_factory=dict)


def walk(group: h5py.Group, path: str = "", seen: set[Any] | None = None) -> Iterator[tuple[str, Any]]:
    """Every group, data set, and soft or external link, by its path without the leading slash."""
    seen = seen if seen is not None else set()
    yield path, group
    seen.add(group.id)
    for name in group:
        inner = f"{path}/{as_text(name)}".lstrip("/")
        link = group.get(name, getlink=True)
        item = group[name] if isinstance(link, h5py.HardLink) else link
        if not isinstance(item, h5py.Group):
            yield inner, item
        elif item.id not in seen:
            yield from walk(item, inner, seen)


def take_inventory(file: h5py.File) -> Inventory:
    inventory = Inventory()
    for path, item in walk(file):
        if isinstance(item, h5py.ExternalLink):
            inventory.fields[path] = f"link to {item.path} in {item.filename}"
            inventory.linked_files[path] = item
        elif isinstance(item, h5py.SoftLink):
            inventory.fields[path] = f"link to {item.path}"
        else:
            if isinstance(item, h5py.Dataset):
                _note_dataset(inventory, path, item)
            for name in item.attrs:
                _note(inventory, f"{path}@{as_text(name)}", item.attrs.__getitem__, name)
    return inventory


def _note_dataset(inventory: Inventory, path: str, dataset: h5py.Dataset) -> None:
    shape = dataset.shape or ()
    if len(shape) in (3, 4) and dataset.dtype.kind in "buifc":
        inventory.arrays[path] = shape
    # Reading what lies in other files could give fill values, or the wrong file's.
    if math.prod(shape) > _MOST_VALUES or dataset.is_virtual or dataset.external:
        inventory.fields[path] = f"{dataset.dtype} array of shape {shape_text(shape)}"
        inventory.described.append(path)
    else:
        _note(inventory, path, dataset.__getitem__, ())


def _note(inventory: Inventory, key: str, read: Callable[[Any], Any], argument: object) -> None:
    try:
        value = read(argument)
        if np.size(value) > _MOST_VALUES:
            raise ValueError(f"array of shape {shape_text(np.shape(value))}")
        inventory.fields[key] = _as_json(value)
    except HDF5_ERRORS as error:
        inventory.fields[key] = f"not copied: {error}"
        inventory.described.append(key)


def as_text(value: bytes | str) -> str:
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
    return raw.decode(errors="replace")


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


def scalar(fields: Json, key: str) -> Any:
    """A field's value, unwrapped if it was written as an array of one."""
    value = fields.get(key)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def whole_number(fields: Json, key: str) -> int | None:
    value = scalar(fields, key)
    return int(value) if type(value) in (int, float) and value >= 0 and value == int(value) else None


def text(fields: Json, key: str) -> str:
    value = scalar(fields, key)
    return value.strip() if isinstance(value, str) else ""
