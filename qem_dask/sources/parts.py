"""Naming the .qem files of a series, and finding them again.

A name is only the first place to look. What makes a file a part is its header, which has the series' identity
and the part's index. So a renamed part is found, and a file of another series is never taken for one.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from qem_dask.errors import DamagedFileError, IncompleteSourceError, SourceError, UsageError
from qem_dask.format.envelope import Part
from qem_dask.format.header import Header
from qem_dask.sources import is_folder_of_scans
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import SourceFile
from qem_dask.storage.urls import Url
from qem_dask.util.text import listed

Place = TypeVar("Place", Path, Url)
_PART_NAME = re.compile(r"(.*)_(\d{4,})(~\d+)?\.qem", re.DOTALL)


def part_path(output: Place, index: int) -> Place:
    """Name one part of the series that takes the place of `output`: NAME_0000.qem for NAME.qem."""
    return output.with_name(f"{output.name.removesuffix('.qem')}_{index:04}.qem")


def output_with_part(path: Path) -> Path | None:
    """Return the `output` for which `part_path` could give this path, going by its name alone."""
    match = _PART_NAME.fullmatch(path.name)
    return path.with_name(f"{match[1]}.qem") if match else None


def series_path(first: Path) -> Path:
    """Return the `output` for which `part_path` gives this first part, or else the path as it is."""
    is_first = first.name.endswith("_0000.qem") and part_at(first) is not None
    return first.with_name(first.name.removesuffix("_0000.qem") + ".qem") if is_first else first


def part_in(header: Header) -> Part | None:
    """Return a file's place in its series, if it was converted as a part of one."""
    part = header.origin and header.origin.part
    return part if part and part.series_id else None


def part_at(place: Path | Url) -> Part | None:
    """Return `part_in` of a file's header. A file that is absent or cannot be read is no part."""
    with suppress(SourceError, DamagedFileError):
        return part_in(open_header(place))
    return None


def name_of_part(known: str, known_index: int, index: int) -> str | None:
    """Name a part after the file of another, unless that file was renamed."""
    match = _PART_NAME.fullmatch(known)
    return f"{match[1]}_{index:04}{match[3] or ''}.qem" if match and int(match[2]) == known_index else None


@dataclass(frozen=True)
class Parts(Generic[Place]):
    """The files of one series that were found, by their index."""

    count: int
    found: dict[int, Place]

    @property
    def files(self) -> list[Place]:
        return [self.found[index] for index in sorted(self.found)]

    @property
    def missing(self) -> list[str]:
        """The names of the parts that were not found."""
        return [self.name_for(index) or f"part {index}" for index in self.missing_indices]

    @property
    def missing_indices(self) -> list[int]:
        return [index for index in range(self.count) if index not in self.found]

    @property
    def omissions(self) -> list[str]:
        """What a report lists as left out because parts are missing."""
        return [f"{listed(self.missing)}: missing, damaged or of another series"] if self.missing else []

    def name_for(self, index: int) -> str | None:
        """Name a part after those that were found."""
        names = (name_of_part(place.name, known, index) for known, place in self.found.items())
        return next(filter(None, names), None)

    def every_file(self) -> list[Place]:
        """Return the files in order, or raise an error that names those that are missing."""
        if self.missing:
            raise IncompleteSourceError(
                f"The series of {self.files[0]} has {self.count:,} parts, and lacks {self.omissions[0]}. "
                "Put all its parts into one folder, and repair any that is damaged."
            )
        return self.files


def parts_beside(place: Place, part: Part) -> Parts[Place]:
    """Find the series of a file, whose header says that it is `part`, in the file's folder."""
    names = (name_of_part(place.name, part.index, index) for index in range(part.count))
    expected = (place.with_name(name) for name in names if name and name != place.name)
    parts = _among(expected, part, {part.index: place})
    if parts.missing and isinstance(place, Path):  # on a server, each header would cost several requests
        return _among(_qem_files_in(place.parent), part, parts.found)
    return parts


def parts_named_like(output: Path, part: Part) -> Parts[Path]:
    """Find the parts of a series that earlier runs wrote in place of `output`."""
    for path in _qem_files_in(output.parent, output.name.removesuffix(".qem")):
        if (found := part_at(path)) and found.series_id == part.series_id:
            return parts_beside(path, found)
    return Parts(part.count, {})


def first_parts(output: Path) -> list[Path]:
    """List the first part of each series that was written in place of `output`, or of a numbered namesake.

    The latest comes first.
    """
    if not os.path.exists(part_path(output, 0)):
        return []
    stem = output.name.removesuffix(".qem")
    named = re.compile(rf"{re.escape(stem)}(~\d+)?_0000(~\d+)?\.qem")
    firsts = (path for path in _qem_files_in(output.parent, stem) if named.fullmatch(path.name))
    return sorted(filter(part_at, firsts), key=lambda path: -SourceFile.at(path).modified_ns)


def named_series(path: Path | Url) -> Parts[Any] | None:
    """Find the series that a folder holds, or that took the place of NAME.qem. Any other path gives None.

    Raises UsageError for a folder with several series, or with other .qem files too.
    """
    place: Any = path
    is_remote = isinstance(place, Url)
    if place.name.endswith(".qem") and not (place.exists() if is_remote else os.path.lexists(place)):
        part = part_at(part_path(place, 0))
        return parts_beside(part_path(place, 0), part) if part else None
    if not (place.is_folder() if is_remote else is_folder_of_scans(place)):
        return None
    files = {file: part_at(file) for file in _qem_files_in(place)}
    examples = {part.series_id: (file, part) for file, part in reversed(files.items()) if part}
    if len(examples) > 1:
        names = sorted(file.name for file, _ in examples.values())
        raise UsageError(f"{path} holds {len(names):,} series. Name a part of one: {listed(names)}.")
    if not examples:
        return None
    ((file, part),) = examples.values()
    parts = _among(files, part, {part.index: file})
    if (others := [each.name for each in files if not files[each]]) and not parts.missing:
        raise UsageError(f"{path} holds {listed(others)} besides a series. Name one file, such as {file}.")
    return parts


def _among(places: Iterable[Place], part: Part, known: dict[int, Place]) -> Parts[Place]:
    """Add the files of a series to those that are `known`. Of two copies of a part, the first counts."""
    found, seen = dict(known), set(known.values())
    for place in places:
        other = None if place in seen else part_at(place)
        if other and (other.series_id, other.count) == (part.series_id, part.count):
            found.setdefault(other.index, place)
    return Parts(part.count, found)


def _qem_files_in(folder: Place, start: str = "") -> Sequence[Place]:
    with suppress(OSError, SourceError):  # a folder may let its files be read, but not listed
        names = [each.name for each, _ in folder.entries()] if isinstance(folder, Url) else os.listdir(folder)
        names = [name for name in names if name.startswith(start) and not name.startswith(".")]
        return [folder.joinpath(name) for name in sorted(names) if name.lower().endswith(".qem")]
    return []
