"""Pairing the copies in an archive with their originals, by the mirrored tree and what headers record."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from qem_dask.archive.copying import Entry
from qem_dask.archive.finding import ArchivedFile, folders_of, is_folder, qem_files, series_once
from qem_dask.archive.logs import LOGS, QEM_NAME
from qem_dask.archive.other_files import entries_below, unclaimed
from qem_dask.conversion.folders import Item, list_items
from qem_dask.errors import DamagedFileError, MismatchError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format.source_files import file_name, location_of, recorded_location
from qem_dask.reports.other_files import OtherFile
from qem_dask.sources.parts import output_with_part
from qem_dask.sources.qem import open_header
from qem_dask.sources.source import DERIVATION_KEY
from qem_dask.storage.files import pieces_of
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.urls import Url


class Original(NamedTuple):
    """An original, with the files that may be its copy."""

    source: Path | Url
    copies: list[ArchivedFile]
    problem: str | None = None  # why it could not be converted as it was found
    is_scan: bool = True  # otherwise it only looks like one, and need not have a copy
    is_contested: bool = False  # its name was used for several scans, so only the contents can tell


class _Record(NamedTuple):
    """What a copy's header says about its original."""

    name: str = ""
    location: str = ""
    is_derived: bool = False


def pair(copies: Sequence[ArchivedFile], given: Sequence[Path | Url]) -> list[Original]:
    """List the originals in or below the `given` places, each with those of `copies` that may be its own.

    Places that hold no scans but other .qem files are another archive, whose files are the originals.
    """
    own = {copy.source for copy in copies}
    items = list_items([place for place in given if isinstance(place, Path)], None, may_be_empty=True)
    scans = (item.source for item in items if item.is_scan and not is_folder(item.source))
    has_scans = any(path.suffix != ".qem" for path in scans)
    if twins := [] if has_scans else [file for file in qem_files(given) if file.source not in own]:
        by_name = {_spelled(copy.name): [copy] for copy in copies}
        return [Original(twin.source, by_name.get(_spelled(twin.name), []), twin.problem) for twin in twins]
    return _with_copies(items, given, series_once(copies))


class OtherPair(NamedTuple):
    """A file that no .qem holds, and the place of its copy. It is an item for `run_batch`."""

    entry: Entry
    copy: Path | Url

    @property
    def source(self) -> Path | Url:
        return self.entry.source

    @property
    def output(self) -> Path | None:
        return self.copy if isinstance(self.copy, Path) else None


def other_pairs(archive: Path | Url, root: Path, originals: Sequence[Original]) -> list[OtherPair]:
    """List the files below `root` that are no part of the `originals`, each with its place in the archive."""
    mirror = archive
    if (
        isinstance(archive, Path)
        and os.path.isdir(archive / root.name)
        and not os.path.isdir(root / root.name)
    ):
        mirror = archive / root.name  # as --keep-folder-names makes it
    avoided = {Path(os.path.realpath(archive))} if isinstance(archive, Path) else set()
    is_in_place = Path(os.path.realpath(root)) in avoided
    scans = [Path(str(each.source)) for each in originals if each.is_scan or each.copies]
    qem_names = {path for path in scans if QEM_NAME.fullmatch(path.name)}
    pairs = []
    for entry in unclaimed(list(entries_below(root, root, avoided)), set(), scans):
        path = entry.output
        match = QEM_NAME.fullmatch(path.name)
        is_ours = path.name in LOGS or (match and (is_in_place or path.with_name(match[1]) in qem_names))
        if not is_ours:
            pairs.append(OtherPair(entry, mirror.joinpath(*path.relative_to(root).parts)))
    return pairs


def compare_other(run: Run, pair: OtherPair) -> OtherFile:
    """Compare a file or a link with its copy, if it has one."""
    source, copy, report = Path(str(pair.source)), pair.copy, pair.entry.left()
    if isinstance(copy, Path) and os.path.realpath(copy.parent) == os.path.realpath(source.parent):
        return report
    if pair.entry.kind == "link" and isinstance(copy, Path) and os.path.islink(copy):
        is_equal, is_verified = os.readlink(copy) == os.readlink(source), True
    elif pair.entry.kind == "file" and copy.exists():
        is_verified = isinstance(copy, Url) or FromStorage([copy], run.warn).is_sure
        is_equal = all(ours == theirs for ours, theirs in zip_longest(pieces_of(source), pieces_of(copy)))
    else:
        return report
    if not is_equal:
        raise MismatchError(f"{copy} differs from {source}. Keep that, and convert with --copy-other-files.")
    return replace(report, status="equal", output=pair.output, verified=is_verified)


def _with_copies(
    items: Sequence[Item], given: Sequence[Path | Url], copies: Sequence[ArchivedFile]
) -> list[Original]:
    roots = [place for place in given if isinstance(place, Path) and is_folder(place)]
    records = [_record_of(copy) for copy in copies]
    originals = {item.source: Original(item.source, [], item.problem, item.is_scan) for item in items}
    by_location = {location_of(path): [path] for path in originals}
    for copy, record in zip(copies, records, strict=True):  # it may have been converted by name
        for path in (copy.mirrored_in(root) / record.name for root in roots if record.name):
            if os.path.isfile(path) and location_of(path) not in by_location:  # a link is no second original
                originals[path], by_location[location_of(path)] = Original(path, []), [path]

    # An original is found by its real path, by its own name, or by the usual name of its copy.
    by_place = defaultdict[tuple[str, ...], list[Path]](list)
    usual_names = {item.source: item.output.name for item in items}
    for path in originals:
        depth = max(
            (len(path.relative_to(root).parts) - 1 for root in roots if root in path.parents), default=0
        )
        for name in filter(None, (path.name, usual_names.get(path))):
            for key in _places(path, depth, name):
                by_place[key].append(path)

    def mirrored(copy: ArchivedFile, name: str) -> list[Path]:
        # The more folders' names agree, the likelier.
        keys = reversed(list(_places(copy.source, len(copy.below), name)))
        return next((by_place[key] for key in keys if key in by_place), [])

    for copy, record in zip(copies, records, strict=True):
        found = (
            by_location.get(record.location) or mirrored(copy, record.name) or mirrored(copy, _name_of(copy))
        )
        for path in () if record.is_derived else found:
            original = originals[path]
            original.copies.append(copy)
            if len(found) > 1 or len(original.copies) > 1:
                originals[path] = original._replace(is_contested=True)
    return list(originals.values())


def _record_of(copy: ArchivedFile) -> _Record:
    """Read a copy's record. One that cannot be read is empty, and says why when it is compared."""
    with suppress(SourceError, DamagedFileError):
        copy.check()
        header = open_header(copy.source)
        return _Record(
            name=file_name(str(header.metadata.get("source_path", ""))),
            location=header.origin.location if header.origin else recorded_location(header.metadata),
            is_derived=header.origin is not None and DERIVATION_KEY in header.origin.selection,
        )
    return _Record()


def _name_of(copy: ArchivedFile) -> str:
    """Return a copy's name or, for a series, the name of which its parts took the place."""
    whole = output_with_part(Path(copy.source.name)) if copy.series else None
    return (whole or copy.source).name


def _places(file: Path | Url, depth: int, name: str) -> Iterator[tuple[str, ...]]:
    """Yield `name` with more and more of the folders above a file, starting with `depth` of them.

    Two files mirror each other if they share one of these. So either tree may be given from higher up.
    """
    folders = tuple(map(_spelled, folders_of(file)))
    for count in range(depth, len(folders) + 1):
        yield (*folders[len(folders) - count :], _spelled(name))


def _spelled(name: str) -> str:
    """Spell a name in one way: macOS stores accents apart."""
    return unicodedata.normalize("NFC", name)
