"""The source files that travel inside the header."""

import hashlib
import io
from collections.abc import Collection
from typing import Any, NamedTuple

import h5py
import numpy as np

from qem_dask.format.embedded import LARGEST_FILE, EmbeddedFile, Role
from qem_dask.sources.files import SourceFile, reading
from qem_dask.sources.hdf5 import HDF5_ERRORS, open_hdf5
from qem_dask.sources.inventory import walk


class _NotCopyableError(Exception):
    pass


class Attachment(NamedTuple):
    role: Role
    file: SourceFile
    without: tuple[str, ...] = ()  # the arrays that a skeleton leaves out

    def pack(self) -> EmbeddedFile | None:
        """None if it is too large for a header, or cannot be copied faithfully."""
        content = self._skeleton() if self.role == "skeleton" else self._whole()
        if content is None:
            return None
        packed = EmbeddedFile.pack(self.role, self.file.path.name, content)
        return packed if len(packed.record["data"]) <= LARGEST_FILE[self.role] else None

    def equals(self, content: bytes) -> bool:
        if self.role != "skeleton":
            return content == self._whole()
        # Another HDF5 version lays the same objects out differently, so their contents are compared.
        with open_hdf5(self.file.path) as original:
            try:
                with h5py.File(io.BytesIO(content), "r") as copy:
                    return _content_digest(original, self.without) == _content_digest(copy, ())
            except (_NotCopyableError, *HDF5_ERRORS):
                return False

    def _whole(self) -> bytes | None:
        with reading(self.file.path):
            return self.file.path.read_bytes() if self.file.size <= LARGEST_FILE[self.role] else None

    def _skeleton(self) -> bytes | None:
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
