"""Finding the .qem files that a command is given, on a disk or at a URL, and their places in a mirror."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.errors import SourceError
from qem_dask.format.envelope import MAGIC
from qem_dask.format.parity import ENDING
from qem_dask.sources.parts import Parts, part_at
from qem_dask.sources.walking import UnreadableFolder, walk
from qem_dask.storage.files import as_location
from qem_dask.storage.urls import Url


class ArchivedFile(NamedTuple):
    """A .qem that was named or found, or a place with a problem. It is an item for `run_batch`."""

    source: Path | Url
    below: tuple[str, ...] = ()  # the folders between the one that was given and the file
    problem: str | None = None
    was_named: bool = False  # by the user, and not found in a folder
    output: Path | None = None  # what is to be made of it
    series: Parts[Any] | None = None  # if it stands for all the parts that were found: see `series_once`

    @property
    def name(self) -> str:
        """Its path below the folder that was given."""
        return "/".join([*self.below, self.source.name])

    def mirrored_in(self, root: Path) -> Path:
        """Return the folder that is to `root` as the file's folder is to the one that was given."""
        return root.joinpath(*self.below)

    def check(self) -> None:
        if self.problem:
            raise SourceError(self.problem)


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def are_several(given: Any) -> bool:
    """Tell whether a user's argument is a list or a folder, and so gives a `BatchReport`."""
    return isinstance(given, list | tuple) or is_folder(as_location(given))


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


def qem_files(places: Iterable[Path | Url], endings: tuple[str, ...] = (".qem",)) -> list[ArchivedFile]:
    """List the files below some folders, once each. A place that is no folder is taken for a .qem."""
    found: dict[Path | Url, ArchivedFile] = {}
    for place in places:
        if is_folder(place):
            files = sorted(_files_below(place, endings), key=lambda file: (*file.below, file.source.name))
        else:
            files = [ArchivedFile(place, was_named=True)]
        for file in files:
            found.setdefault(file.source, file)
    return list(found.values())


def archived_files(places: Iterable[Path | Url]) -> list[ArchivedFile]:
    """List each .qem once. Parity whose file is gone, and an empty or unreadable folder, are problems."""
    found: dict[Path | Url, ArchivedFile] = {}
    for place in places:
        files = list(map(_protected_file, qem_files([place], (".qem", f".qem{ENDING}"))))
        empty = ArchivedFile(place, problem=f"{place} holds no .qem file. Check that its disk is mounted.")
        for file in files or [empty]:
            found.setdefault(file.source, file)
    return list(found.values())


def series_once(files: Sequence[ArchivedFile]) -> list[ArchivedFile]:
    """Let the first part of each series stand for all its parts in the same folder. Reads every header."""
    kept: list[ArchivedFile] = []
    known: dict[tuple[str, str], Parts[Any]] = {}  # by folder and identity
    for file in files:
        part = None if file.problem else part_at(file.source)
        if part is None:
            kept.append(file)
            continue
        key = (str(file.source).rpartition(file.source.name)[0], part.series_id)
        if key not in known or part.index in known[key].found:  # that would begin a second copy of the series
            known[key] = Parts(part.count, {})
            kept.append(file._replace(series=known[key]))
        known[key].found[part.index] = file.source
    return kept


def _files_below(root: Any, endings: tuple[str, ...]) -> Iterator[ArchivedFile]:
    unreadable: list[UnreadableFolder] = []
    for folder, places in walk(root, unreadable):
        below = _between(root, folder)
        yield from (ArchivedFile(place, below) for place in places if place.name.lower().endswith(endings))
    for place, problem in unreadable:
        yield ArchivedFile(place, _between(root, place)[:-1], problem)


def _between(root: Any, folder: Path | Url) -> tuple[str, ...]:
    """Return the names that lead from `root` to a folder below it."""
    if isinstance(folder, Path):
        return folder.relative_to(root).parts
    steps = folder.address.removeprefix(root.address).split("/")
    return tuple(replace(folder, address=f"{root.address.rstrip('/')}/{step}").name for step in steps if step)


def _protected_file(file: ArchivedFile) -> ArchivedFile:
    """Return the .qem that a listed file is or, for a parity file, protects."""
    place = file.source
    if file.problem or not place.name.endswith(ENDING):
        return file
    if isinstance(place, Url):
        return ArchivedFile(replace(place, address=place.address.removesuffix(ENDING)), file.below)
    if os.path.lexists(qem := place.with_suffix("")) or not os.path.lexists(place):
        return ArchivedFile(qem, file.below)
    problem = f"{qem} is missing, though its parity is there. Put it back from a backup."
    return ArchivedFile(qem, file.below, problem)
