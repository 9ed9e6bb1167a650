"""Sorting the .mib and .hdr files of a folder into acquisitions.

Merlin writes NAME.hdr with NAME.mib, or with NAME1.mib, NAME2.mib and so on. NAME may end in digits of its
own, so scan12.mib may be a whole acquisition, the second file of scan1 or the twelfth of scan. The numbers of
its frames decide: they run on from file to file.
"""

import os
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.sources.merlin.headers import NUMBER_PERIOD, first_header, read_format
from qem_dask.storage.files import names_starting, reading, reusable


class _Contents(NamedTuple):
    """The frames of one file."""

    first_number: int
    frames: int
    format: bytes

    def follows(self, other: "_Contents") -> bool:
        return (other.first_number + other.frames - self.first_number) % NUMBER_PERIOD == 0


@dataclass
class Acquisition:
    """The files of one recording."""

    name: str  # what stands before each file's number
    settings: Path | None  # its .hdr
    parts: dict[int, Path] = field(default_factory=dict)  # its .mib files, by number, in rising order

    @property
    def first(self) -> Path:
        return next(iter(self.parts.values()))

    @property
    def is_numbered(self) -> bool:
        return self.first.stem != self.name

    @property
    def main_file(self) -> Path:
        """The file that stands for them all, and is deleted last."""
        return self.settings if self.settings and self.is_numbered else self.first

    @property
    def stem(self) -> str:
        """The name of its copy, without the ending."""
        return self.settings.stem if self.settings else self.name.rstrip("_-") or self.first.stem

    def file_name(self, number: int) -> str:
        """Name the file with this number, whether it exists or not."""
        digits = self.first.stem.removeprefix(self.name)
        return f"{self.name}{number:0{len(digits) if digits.startswith('0') else 1}}{self.first.suffix}"


def acquisition_of(path: Path) -> Acquisition | None:
    """Find the acquisition that a .mib or .hdr belongs to. A .hdr may have none."""
    pair = [path.stem + suffix for suffix in (".hdr", ".mib")]
    with reading(path.parent):
        names = names_starting(path.parent, path.stem)
        is_numbered = any(os.path.splitext(name)[0] in (f"{path.stem}1", f"{path.stem}2") for name in names)
        # Nothing else bears on a .hdr and a .mib of one name, and thousands of such pairs may share a root.
        is_pair = path.name in pair and set(pair) <= set(names) and not is_numbered
        found = _by_file(map(path.with_name, pair)) if is_pair else _with_root(path.parent, _root(path.stem))
    if path in found:
        return found[path]
    # The file system may ignore case, and then knows the file under another spelling than the user's.
    named = next(filter(path.samefile, filter(Path.exists, found)), path)
    return _by_file({*found, named}).get(named)


@reusable
def _with_root(folder: Path, root: str) -> dict[Path, Acquisition]:
    """Sort the files whose names are `root` and any number into acquisitions."""
    names = names_starting(folder, root)
    return _by_file(folder / name for name in names if _root(os.path.splitext(name)[0]) == root)


def _by_file(paths: Iterable[Path]) -> dict[Path, Acquisition]:
    found = acquisitions_among(paths)
    return {path: each for each in found for path in (each.settings, *each.parts.values()) if path}


def _root(stem: str) -> str:
    return stem.rstrip(string.digits + "_-")


def acquisitions_among(paths: Iterable[Path]) -> Iterator[Acquisition]:
    """Sort files of one folder into acquisitions. Every .mib is in exactly one."""
    files = sorted(paths, key=lambda path: (len(path.stem), path.name))
    settings = {path.stem: path for path in files if path.suffix.lower() == ".hdr" and os.path.isfile(path)}
    frames = [path for path in files if path.suffix.lower() == ".mib" and os.path.isfile(path)]
    stems = {path.stem for path in frames}

    def is_pair(stem: str) -> bool:
        """Tell whether STEM.mib and STEM.hdr go together, rather than each with numbered files."""
        if stem not in stems or stem not in settings:
            return False
        has_numbered = any(name in stems and not is_pair(name) for name in (f"{stem}1", f"{stem}2"))
        return not (has_numbered and any(name in settings for name, _ in _splits(stem)))

    pairs = set(filter(is_pair, stems))
    sorter = _Sorter({stem: path for stem, path in settings.items() if stem not in pairs})
    for path in frames:
        if path.stem in pairs:
            yield Acquisition(path.stem, settings[path.stem], {1: path})
        elif not sorter.add(path):
            yield Acquisition(path.stem, None, {1: path})
    for each in sorter.numbered.values():
        is_alone = len(each.parts) == 1 and not each.settings
        yield Acquisition(each.first.stem, None, {1: each.first}) if is_alone else each


def _splits(stem: str) -> list[tuple[str, int]]:
    """List the ways to read a file's stem as a name and a number, the shortest name first."""
    return [(stem[:at], int(stem[at:])) for at in range(len(stem.rstrip(string.digits)), len(stem))]


class _Sorter:
    """Gathers numbered files into acquisitions. The files must be added in rising order."""

    def __init__(self, settings: dict[str, Path]) -> None:
        self._settings = settings  # the .hdr files that are still free, by stem
        self._contents: dict[tuple[str, int], _Contents] = {}  # by name and number
        self._usual: dict[str, _Contents] = {}  # of each acquisition's first file
        self._record_bytes: dict[bytes, int] = {}  # by format
        self.numbered: dict[str, Acquisition] = {}

    def add(self, path: Path) -> bool:
        """Put a file into the acquisition that it fits best, and tell whether it fits any."""
        splits = _splits(path.stem)
        contents = self._read(path) if splits else None
        fits = {split: fit for split in splits if (fit := self._fit(*split, contents))}
        if not fits:
            return False
        name, number = max(fits, key=fits.__getitem__)
        if name not in self.numbered:
            self.numbered[name] = Acquisition(name, settings := self._settings_for(name))
            if settings:
                del self._settings[settings.stem]
        self.numbered[name].parts[number] = path
        if contents:
            self._contents[name, number] = contents
            self._usual.setdefault(name, contents)
        return True

    def _settings_for(self, name: str) -> Path | None:
        known = self.numbered.get(name)
        return known.settings if known else self._settings.get(name) or self._settings.get(name.rstrip("_-"))

    def _fit(self, name: str, number: int, contents: _Contents | None) -> tuple[bool, bool, int] | None:
        """Rate a file as this number of this acquisition. Higher is better, and None rules it out."""
        known, settings = self.numbered.get(name), self._settings_for(name)
        if known and number <= next(reversed(known.parts)):
            return None
        named_length = len(name) if settings else 0
        is_next = known is not None and number - 1 in known.parts
        if contents is None:  # only its name speaks
            return (is_next, False, named_length) if is_next or settings else None
        usual, before = self._usual.get(name, contents), self._contents.get((name, number - 1))
        if contents.format != usual.format:
            return None
        if before and contents.follows(before):
            return True, True, named_length
        if contents.first_number == 1:
            return (False, True, named_length) if number <= 1 and not known else None
        is_in_step = contents.first_number == 1 + (number - 1) * usual.frames
        is_possible = settings and contents.first_number >= number
        return (False, is_in_step, named_length) if is_in_step or is_possible else None

    def _read(self, path: Path) -> _Contents | None:
        """Look at a file's first header. Returns None unless it has a whole frame with a number."""
        with suppress(SourceError, OSError):  # opening its acquisition reports that
            if header := first_header(path):
                if header["format"] not in self._record_bytes:
                    self._record_bytes[header["format"]] = read_format(path).record_bytes
                frames = path.stat().st_size // self._record_bytes[header["format"]]
                if frames and int(header["number"]):
                    return _Contents(int(header["number"]), frames, header["format"])
        return None
