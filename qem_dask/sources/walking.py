"""Walking through a tree of folders, on a disk or at a URL."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from qem_dask.errors import SourceError
from qem_dask.reports.other_files import Kind
from qem_dask.sources import is_folder_of_scans
from qem_dask.storage.output import PARTIAL_INFIX
from qem_dask.storage.urls import Url
from qem_dask.util.text import reason

Place = TypeVar("Place", Path, Url)
SNAPSHOTS = (".snapshot", ".snapshots", ".zfs")  # in which a file server shows the whole tree many times


class UnreadableFolder(NamedTuple):
    place: Path | Url
    problem: str


def walk(
    root: Place, unreadable: list[UnreadableFolder], avoided: Collection[Path] = ()
) -> Iterator[tuple[Place, list[Place]]]:
    """Yield `root` and each folder below it, with its files. A Zarr store counts as a file.

    Each folder that cannot be read is added to `unreadable`. `avoided` are real paths to leave out.
    """
    try:
        entries = list_folder(root, avoided)
    except SourceError as error:
        unreadable.append(UnreadableFolder(root, str(error)))
        return
    files: list[Place] = []
    stores: list[Place] = []
    folders: list[Place] = []
    for place, kind in entries:
        is_folder = kind is None or (kind == "link" and os.path.isdir(str(place)))
        # Hidden names include snapshots, and the ._ files that macOS leaves beside every file.
        if place.name.startswith(".") or (is_folder and PARTIAL_INFIX in place.name):
            continue
        if not is_folder:
            files.append(place)
        elif is_store(place):
            stores.append(place)
        elif kind != "link":  # a link may lead in a circle
            folders.append(place)
    yield root, files + stores
    for folder in folders:
        yield from walk(folder, unreadable, avoided)


def list_folder(folder: Place, avoided: Collection[Path] = ()) -> list[tuple[Place, Kind | None]]:
    """List by name what a folder holds, but for the `avoided`, each with its kind: None for a folder."""
    entries: list[tuple[Place, Kind | None]]
    if isinstance(folder, Url):
        entries = [(place, None if is_folder else "file") for place, is_folder in folder.entries()]
    else:
        try:
            with os.scandir(folder) as found:
                entries = [(folder / each.name, _kind_of(each)) for each in found]
        except OSError as error:
            raise SourceError(
                f"Cannot read the folder {folder}: {reason(error)}. Check its permissions."
            ) from None
        if avoided:
            entries = [(path, kind) for path, kind in entries if kind or path.resolve() not in avoided]
    return sorted(entries, key=lambda entry: entry[0].name)


def _kind_of(found: os.DirEntry[str]) -> Kind | None:
    if found.is_symlink():
        return "link"
    if found.is_dir():
        return None
    return "file" if found.is_file() else "special file"


def is_store(folder: Path | Url) -> bool:
    if isinstance(folder, Url):
        return folder.name.endswith((".zarr", ".zspy"))
    return not is_folder_of_scans(folder)
