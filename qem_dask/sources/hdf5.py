"""Opening HDF5 files, and following links without HDF5's own guesswork.

When a linked file is absent, HDF5 tries the working directory and says nothing. So no code here
lets it follow an external link.
"""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers the filters)

from qem_dask.errors import QemError, SourceError
from qem_dask.sources.files import reading

_MOST_LINK_HOPS = 16
# What h5py raises for a damaged file.
HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class Location(NamedTuple):
    path: Path
    name: str  # within the file; every link on the way is a hard link


class MissingFileError(SourceError):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        unfinished = self.path.with_name(self.path.name + ".tmp")
        hint = f" ({unfinished.name} is still being written)" if unfinished.exists() else ""
        return f"{self.path} is missing{hint}."


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open for reading, whatever locks there are. HDF5's errors inside become SourceErrors."""
    try:
        with _open(path) as file:
            yield file
    except QemError:
        raise
    except HDF5_ERRORS as error:
        raise _diagnose(path, error) from None


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")  # this process has it open already, and the settings must match


def _diagnose(path: Path, error: Exception) -> SourceError:
    with reading(path), path.open("rb"):
        pass
    if "signature not found" in str(error):
        return SourceError(f"{path} is not an HDF5 file. Pass the scan's _master.h5 file.")
    state = "truncated" if "truncated" in str(error) else "damaged"
    return SourceError(f"{path} is {state} ({error}). Copy it again from where it was recorded.")


def linked_path(holder: Path, target: str) -> Path:
    """Where a file named in `holder` lies: as named, or else beside `holder`."""
    folders = (holder.parent, holder.resolve().parent)
    names = (target, PureWindowsPath(target).name)
    choices = [Path(os.path.normpath(folder / name)) for name in names for folder in folders]
    return next((choice for choice in choices if choice.exists()), choices[0])


def locate(file: h5py.File, name: str, hops: int = _MOST_LINK_HOPS) -> Location | None:
    """Follow `name` through soft and external links. None if nothing has that name."""
    path, reached = Path(file.filename), "/"
    parts = [part for part in name.split("/") if part not in ("", ".")]
    for index, part in enumerate(parts):
        group = file[reached]
        link = group.get(part, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None or not hops:
            return None
        if isinstance(link, h5py.HardLink):
            reached = posixpath.join(reached, part)
        elif isinstance(link, h5py.SoftLink):
            return locate(file, posixpath.join(reached, link.path, *parts[index + 1 :]), hops - 1)
        else:
            target = linked_path(path, link.filename)
            if not target.exists():
                raise MissingFileError(target)
            with open_hdf5(target) as other:
                return locate(other, posixpath.join(link.path, *parts[index + 1 :]), hops - 1)
    return Location(path, reached)


@contextmanager
def open_object(holder: h5py.File, location: Location) -> Iterator[Any]:
    if location.path == Path(holder.filename):
        yield holder[location.name]
    else:
        with open_hdf5(location.path) as file:
            yield file[location.name]
