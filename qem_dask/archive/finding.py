"""Finding the .qem files below folders, on a disk or at a URL."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.format.envelope import MAGIC
from qem_dask.storage.urls import Url
from qem_dask.util.text import reason


class ListedFile(NamedTuple):
    """A file that was found, or a folder that could not be listed."""

    place: Path | Url
    name: str  # below the folder that was given
    problem: str | None = None  # why this folder could not be listed


def qem_files(places: Iterable[Path | Url], endings: tuple[str, ...] = (".qem",)) -> list[ListedFile]:
    """List the files below some folders, once each. A place that is no folder is taken for a .qem."""
    found: dict[Path | Url, ListedFile] = {}
    for place in places:
        for each in _files_below(place, "", endings) if is_folder(place) else [ListedFile(place, place.name)]:
            found.setdefault(each.place, each)
    return list(found.values())


def is_folder(place: Path | Url) -> bool:
    """Tell whether a place is a folder. A server is asked only if the address does not tell."""
    if isinstance(place, Path):
        return os.path.isdir(place)
    if place.address.endswith(("/", ".qem")):
        return place.address.endswith("/")
    try:
        return place.open().read(len(MAGIC)) != MAGIC
    except SourceError:  # listing it says why
        return True


def _files_below(folder: Path | Url, prefix: str, endings: tuple[str, ...]) -> Iterator[ListedFile]:
    try:
        entries = sorted(_entries(folder), key=lambda entry: entry[0].name)
    except OSError as error:
        yield ListedFile(
            folder, prefix, f"Cannot read the folder {folder}: {reason(error)}. Check its permissions."
        )
    except SourceError as error:
        yield ListedFile(folder, prefix, str(error))
    else:
        for place, is_subfolder in entries:
            # Hidden names include snapshots, and the ._ files that macOS leaves beside every file.
            if place.name.startswith(".") or (is_subfolder and place.name.endswith((".zarr", ".zspy"))):
                continue
            if is_subfolder:
                yield from _files_below(place, f"{prefix}{place.name}/", endings)
            elif place.name.lower().endswith(endings):
                yield ListedFile(place, prefix + place.name)


def _entries(folder: Path | Url) -> Iterable[tuple[Path | Url, bool]]:
    if isinstance(folder, Url):
        return folder.entries()
    with os.scandir(folder) as entries:  # a link to a folder may lead in a circle
        return [(folder / entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
