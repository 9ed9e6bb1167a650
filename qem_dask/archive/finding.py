"""Finding the .qem files that a command is given, on a disk or at a URL, and their places in a mirror."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from qem_dask.errors import SourceError, UsageError
from qem_dask.format.parity import ENDING
from qem_dask.sources import is_folder_of_scans
from qem_dask.sources.parts import Parts, named_series, part_at
from qem_dask.sources.walking import UnreadableFolder, walk
from qem_dask.storage.files import as_location
from qem_dask.storage.urls import Url
from qem_dask.util.text import listed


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

    @property
    def files(self) -> list[Path | Url]:
        """The file, or all the parts that it stands for."""
        return self.series.files if self.series else [self.source]

    @property
    def path(self) -> Path:
        """The file that a command may change. Raises the problem, if there is one."""
        self.check()
        assert isinstance(self.source, Path)
        return file_itself(self.source)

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
    return place.is_folder() if isinstance(place, Url) else is_folder_of_scans(place)


def holds_several_scans(place: Path | Url) -> bool:
    """Tell whether a place is a folder, and not just that of one series."""
    try:
        return is_folder(place) and not named_series(place)
    except UsageError:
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


def mirrored(
    places: Sequence[Path | Url], root: Path, name_for: Callable[[Path | Url], str]
) -> list[ArchivedFile]:
    """List as `archived_files` does, and give each file its output in a mirror of its tree below `root`.

    If `root` lies inside a given folder, its files are an earlier run's outputs, and are left out.
    """
    real_root = Path(os.path.realpath(root))
    given = [Path(os.path.realpath(place)) for place in places if isinstance(place, Path)]
    files = archived_files(places)
    if any(folder in real_root.parents for folder in given):
        files = [file for file in files if file.was_named or not _lies_in(file.source, real_root)]
    files = [file._replace(output=file.mirrored_in(root) / name_for(file.source)) for file in files]
    # Many file systems ignore case, and there one output would replace the other.
    claims = defaultdict[str, list[Path | Url]](list)
    for file in files:
        claims[str(file.output).casefold()].append(file.source)
    inputs = {os.path.realpath(file.source) for file in files if isinstance(file.source, Path)}
    for index, file in enumerate(files):
        output = os.path.realpath(str(file.output))
        if output in inputs and output != os.path.realpath(str(file.source)):
            problem = f"{file.source} would become {file.output}, which is read too. Choose another folder."
            files[index] = file._replace(problem=file.problem or problem)
        elif len(rivals := claims[str(file.output).casefold()]) > 1 and not file.problem:
            problem = (
                f"{listed(rivals)} would all become {file.output}. Give each a run and a folder of its own."
            )
            files[index] = file._replace(problem=problem)
    return files


def _lies_in(place: Path | Url, real_folder: Path) -> bool:
    return isinstance(place, Path) and Path(os.path.realpath(place.parent)).is_relative_to(real_folder)


def file_itself(path: Path) -> Path:
    """Return the .qem that a path stands for: the file of a parity file, or the target of a link.

    Replacing a link would leave the file as it was.
    """
    path = path.with_suffix("") if path.name.endswith(f".qem{ENDING}") else path
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def files_to_change(paths: Sequence[Path]) -> list[ArchivedFile]:
    """List as `archived_files` does, but each file once even if links give it several names.

    A link in a folder that leads to a file which was not given is a problem: that may be another night's.
    """
    files = archived_files(paths)
    links = {file.source for file in files if not file.was_named and os.path.islink(str(file.source))}
    found = {os.path.realpath(str(file.source)): file for file in files if file.source not in links}
    for file in (file for file in files if file.source in links):
        real = os.path.realpath(str(file.source))
        problem = f"{file.source} is a link to {real}, which stays as it is. To change that too, name it."
        found.setdefault(real, file._replace(problem=problem))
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


def folders_of(place: Path | Url, *, with_own: bool = False) -> tuple[str, ...]:
    """Return the names of the folders above a place, from the top, and if asked its own name too."""
    if isinstance(place, Path):
        names = place.parts
    else:
        spelled = place.address.rstrip("/").split("/")
        names = tuple(spelled if place.address.startswith("s3:") else map(unquote, spelled))
    return names if with_own else names[:-1]


def _files_below(root: Any, endings: tuple[str, ...]) -> Iterator[ArchivedFile]:
    unreadable: list[UnreadableFolder] = []
    depth = len(folders_of(root, with_own=True))
    for folder, places in walk(root, unreadable):
        below = folders_of(folder, with_own=True)[depth:]
        yield from (ArchivedFile(place, below) for place in places if place.name.lower().endswith(endings))
    for place, problem in unreadable:
        yield ArchivedFile(place, folders_of(place)[depth:], problem)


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
