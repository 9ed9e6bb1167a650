"""Walking through a tree of folders, on a disk or at a URL."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from qem_dask.errors import SourceError
from qem_dask.sources import is_folder_of_scans
from qem_dask.storage.output import PARTIAL_INFIX
from qem_dask.storage.urls import Url
from qem_dask.util.text import reason

Place = TypeVar("Place", Path, Url)


class UnreadableFolder(NamedTuple):
    place: Path | Url
    problem: str


def walk(root: Place, unreadable: list[UnreadableFolder]) -> Iterator[tuple[Place, list[Place]]]:
    """Yield `root` and each folder below it, with its files. A Zarr store counts as a file.

    Each folder that cannot be read is added to `unreadable`.
    """
    try:
        entries = sorted(_entries(root), key=lambda entry: entry[0].name)
    except OSError as error:
        problem = f"Cannot read the folder {root}: {reason(error)}. Check its permissions."
        unreadable.append(UnreadableFolder(root, problem))
        return
    except SourceError as error:
        unreadable.append(UnreadableFolder(root, str(error)))
        return
    files: list[Place] = []
    stores: list[Place] = []
    folders: list[Place] = []
    for place, is_folder in entries:
        # Hidden names include snapshots, and the ._ files that macOS leaves beside every file.
        if place.name.startswith(".") or (is_folder and PARTIAL_INFIX in place.name):
            continue
        if not is_folder:
            files.append(place)
        elif _is_store(place):
            stores.append(place)
        elif isinstance(place, Url) or not os.path.islink(place):  # a link may lead in a circle
            folders.append(place)
    yield root, files + stores
    for folder in folders:
        yield from walk(folder, unreadable)


def _entries(folder: Place) -> list[tuple[Place, bool]]:
    """List what a folder holds, each with whether it is a folder."""
    if isinstance(folder, Url):
        return list(folder.entries())
    with os.scandir(folder) as entries:
        return [
            (folder / entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
            for entry in entries
        ]


def _is_store(folder: Path | Url) -> bool:
    if isinstance(folder, Url):
        return folder.name.endswith((".zarr", ".zspy"))
    return not is_folder_of_scans(folder)
