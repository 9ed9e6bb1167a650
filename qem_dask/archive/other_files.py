"""The files of a folder that no .qem holds: finding them, and choosing the places of their copies."""

import os
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from qem_dask.archive.copying import (
    Entry,
    Leftovers,
    copy_to_archive,
    make_way_for_folder,
    with_mark,
)
from qem_dask.archive.logs import COPY_LOG, LOGS, QEM_NAME, CopyLog, append_line, is_temporary, logged_copies
from qem_dask.conversion.folders import KEEP_APART, Mirror
from qem_dask.conversion.unfinished import is_part, stem_of
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run
from qem_dask.exports.restoring_hdf5 import name_inside
from qem_dask.reports.base import Failure
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.other_files import Kind, OtherFile
from qem_dask.sources.walking import SNAPSHOTS, list_folder
from qem_dask.storage.files import reusing_listings
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json
from qem_dask.util.text import escaped, listed, warn_user

_SCAN_SUFFIXES = (".h5", ".hdr", ".mib", ".raw", ".xml")  # of the files that go with a scan's main one
_COPIED = "~copied"


def entries_below(folder: Path | Url, output: Path, avoided: Collection[Path]) -> Iterator[Entry]:
    """Yield all that a folder holds, hidden or not, but for our temporary files and the `avoided` folders.

    No link is followed. `output` is the place of the folder's copy.
    """
    try:
        listing: Sequence[tuple[Path | Url, Kind | None]] = (
            _with_links(folder) if isinstance(folder, Url) else list_folder(folder, avoided)
        )
    except SourceError as error:
        yield Entry(folder, output, "unreadable folder", str(error))
        return
    if not listing:
        yield Entry(folder, output, "empty folder")
    for place, kind in listing:
        name = name_inside(str(folder), place.name) if isinstance(place, Url) else place.name
        if is_temporary(name):
            continue
        if kind or name in SNAPSHOTS:
            yield Entry(place, output / name, kind or "snapshot folder")
        else:
            yield from entries_below(place, output / name, avoided)


def _with_links(folder: Url) -> list[tuple[Url, Kind | None]]:
    """List a folder of a server, with the links that its log names. A server follows links, or has none."""
    kinds = {place.name: (place, kind) for place, kind in list_folder(folder)}
    lines = logged_copies(kinds[COPY_LOG][0]).files if COPY_LOG in kinds else {}
    links = (name for name, line in lines.items() if "link_to" in line)
    return list((kinds | {name: (folder.joinpath(name), "link") for name in links}).values())


@dataclass(frozen=True)
class OtherFiles:
    """The other files of the folders of one run."""

    mirrors: Sequence[Mirror]
    dry: bool = False
    _dated: dict[Path, int] = field(default_factory=dict)  # the folders' dates, when they were last logged

    def check_can_be_copied(self) -> None:
        if not self.mirrors or any(mirror.is_in_place for mirror in self.mirrors):
            raise UsageError("--copy-other-files copies from a folder to another. Give a folder, and --out.")

    def entries(self) -> list[Entry]:
        """List all that the folders hold. Do so before looking for scans, so that no late scan is missed."""
        found: dict[Path | Url, Entry] = {}
        for mirror in self.mirrors:
            for entry in entries_below(mirror.root, mirror.out or mirror.root, mirror.avoided):
                name = entry.source.name
                is_ours = mirror.is_in_place and (name in LOGS or QEM_NAME.fullmatch(name))
                if not (is_ours or entry.source == mirror.root):
                    found.setdefault(entry.source, entry)
        return list(found.values())

    @contextmanager
    def mirroring_folders(self, entries: Iterable[Entry]) -> Iterator[None]:
        """Make way for the folders of some entries, and log their dates from before any source is deleted."""
        sources = {} if self.dry else self._folders_of(entries)
        for output, folder in sorted(sources.items()):
            if all(folder != mirror.root for mirror in self.mirrors):  # --out itself may be a link
                make_way_for_folder(folder, output)
        before = _dates_of(sources.values())
        yield
        after = _dates_of(before)
        for output, folder in sources.items():
            if folder not in after or before[folder] == after[folder] == self._dated.get(folder):
                continue
            try:
                if not (os.path.isdir(output) and os.listdir(output)) or self._is_among_sources(output):
                    continue
                _log_date(folder, output, before[folder], after[folder])
            except (OSError, QemError) as error:
                warn_user(f"The date of {folder} is not kept. {error}")
            self._dated[folder] = after[folder]

    def _folders_of(self, entries: Iterable[Entry]) -> dict[Path, Path]:
        """Find the folders that some entries are or lie in, each by the place of its copy."""
        roots = {mirror.root for mirror in self.mirrors}
        folders: dict[Path, Path] = {}
        for entry in entries:
            source = Path(str(entry.source))
            if entry.kind == "empty folder":
                folders[entry.output] = source
            for folder, output in zip(source.parents, entry.output.parents, strict=False):
                if output in folders:
                    break
                folders[output] = folder
                if folder in roots:
                    break
        return folders

    def _is_among_sources(self, folder: Path) -> bool:
        return any(mirror.holds(folder) for mirror in self.mirrors)

    def added_to(
        self, run: Run, batch: BatchReport[ConversionReport], entries: Sequence[Entry], *, copies: bool
    ) -> BatchReport[ConversionReport]:
        """Add to a batch the `entries` that are no part of its scans, and copy them if `copies` says so."""
        held = {path for report in batch.reports for path in held_by(report)}
        failed = {Path(each.source) for each in batch.failures} - {each.root for each in self.mirrors}
        others = [each for each in unclaimed(entries, held, failed) if os.path.lexists(str(each.source))]
        if not copies:
            return replace(batch, other_files=tuple(each.left() for each in others))
        placed = self.placed(others)
        copied = run_batch(run, placed, self.copier(placed))
        files = _likely_files(entries, failed)
        failures = (_with_files(each, files.get(Path(each.source), ())) for each in batch.failures)
        return replace(
            batch,
            other_files=copied.reports,
            failures=(*failures, *copied.failures),
            seconds=batch.seconds + copied.seconds,
        )

    def placed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Keep the copies from the names of our own files, and refuse those that would harm another file."""
        claims = Counter(os.path.normcase(entry.output) for entry in entries)
        logged = cache(logged_copies)
        is_in_a_source = cache(self._is_among_sources)
        placed = []
        for entry in entries:
            output, problem = entry.output, entry.problem
            if claims[os.path.normcase(output)] > 1 and entry.kind != "empty folder":
                problem = (
                    f"{entry.source} and a file of another folder would both become {output}. {KEEP_APART}"
                )
            elif is_in_a_source(output.parent):
                problem = f"The copy of {entry.source} would lie among the sources. Choose another --out."
            try:
                if _has_a_name_of_ours(output, logged):
                    output = output.with_name(with_mark(output.name, _COPIED))
            except SourceError as error:
                problem = str(error)
            placed.append(entry._replace(output=output, problem=problem))
        return placed

    def copier(self, entries: Sequence[Entry]) -> Callable[[Run, Entry], OtherFile]:
        """Return the function that copies each of some `placed` entries."""
        leftovers = Leftovers(() if self.dry else (entry.output.parent for entry in entries))
        logged = cache(logged_copies)

        def copy(run: Run, entry: Entry) -> OtherFile:
            if entry.problem:
                raise SourceError(entry.problem)
            line = logged(entry.output.with_name(COPY_LOG)).files.get(entry.output.name, {})
            report = copy_to_archive(run, entry, line, dry=self.dry)
            leftovers.remove_for(entry.output)
            return report

        return copy


def _dates_of(folders: Iterable[Path]) -> dict[Path, int]:
    dates = {}
    for folder in folders:
        with suppress(OSError):  # it has just gone
            dates[folder] = folder.stat().st_mtime_ns
    return dates


def _log_date(folder: Path, output: Path, before: int, after: int) -> None:
    """Log a folder's date, unless that is done. The date that an earlier run's deletions gave it is none."""
    line = logged_copies(output / COPY_LOG).folder
    date = line.get("modified_ns") if before == line.get("left_at_ns") else before
    if (date, after) != (line.get("modified_ns"), line.get("left_at_ns")):
        entry = {"file": ".", "modified_ns": date, "left_at_ns": after}
        append_line(output / COPY_LOG, entry, folder, sync=False)


def held_by(report: ConversionReport) -> set[Path]:
    """Return the source files that a conversion has made needless. A store counts as one."""
    if report.status == "declined":
        return set()
    return set(report.source_files) - {each for path in report.must_keep for each in (path, *path.parents)}


def unclaimed(entries: Sequence[Entry], held: set[Path], unconverted: Iterable[Path]) -> list[Entry]:
    """Leave out the entries that are `held`, or that are named like the files of an `unconverted` scan.

    Such a scan may be half-written, and unable to list its files. An empty folder that the archive has is
    left out too: its scans may have been deleted.
    """
    claimed = held.union(*_likely_files(entries, unconverted).values())

    @cache
    def is_claimed(path: Path) -> bool:
        return path in claimed or (path != path.parent and is_claimed(path.parent))

    return [
        each
        for each in entries
        if not (is_claimed(each.source) or (each.kind == "empty folder" and os.path.isdir(each.output)))
    ]


def _likely_files(entries: Sequence[Entry], sources: Iterable[Path]) -> dict[Path, set[Path]]:
    """Find the files of each scan by their names alone."""
    names = defaultdict[Path, list[str]](list)  # sorted, as the entries are
    for entry in entries:
        assert isinstance(entry.source, Path)
        names[entry.source.parent].append(entry.source.name)
    files = {}
    with reusing_listings(since=time.monotonic()):
        for source in sources:
            alike = map(source.with_name, named_like(source, names[source.parent]))
            suffixes = (*_SCAN_SUFFIXES, source.suffix.lower())
            files[source] = {source, *(path for path in alike if path.suffix.lower() in suffixes)}
    return files


def _with_files(failure: Failure, files: Collection[Path]) -> Failure:
    """Add to the failure of a scan which files wait with it."""
    if len(files) < 2:
        return failure
    names = listed(sorted(escaped(path.name) for path in files))
    return replace(failure, error=f"{failure.error}\nIts files were not copied either: {names}.")


def named_like(source: Path, names: Sequence[str]) -> Iterator[str]:
    """Yield those of a folder's sorted `names` that go with a source, as far as a name tells."""
    stem = stem_of(source)
    for index in range(bisect_left(names, stem), len(names)):
        if not names[index].startswith(stem):
            break
        if is_part(names[index], stem):
            yield names[index]


def _has_a_name_of_ours(output: Path, logged: Callable[[Path], CopyLog]) -> bool:
    """Tell whether a copy would take the place of a log, or of a .qem that a conversion has written."""
    if not (match := QEM_NAME.fullmatch(output.name)):
        return output.name in LOGS
    copies, qem = logged(output.with_name(COPY_LOG)).files, output.with_name(match[1])
    if with_mark(qem.name, _COPIED) in copies:
        return True
    return os.path.lexists(qem) and not is_logged(qem, copies)


def is_logged(qem: Path | Url, copies: dict[str, Json]) -> bool:
    """Tell whether a .qem was copied as it is. A conversion may since have taken the name of one that was."""
    if qem.name not in copies:
        return False
    if isinstance(qem, Url) or qem.is_symlink():
        return True
    return qem.is_file() and qem.stat().st_size == copies[qem.name].get("bytes")
