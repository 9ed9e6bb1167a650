"""Giving back a whole tree: the originals of each scan, and the other files as they are."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from qem_dask.archive.copied import LoggedCopy
from qem_dask.archive.copying import Entry, Leftovers, copy_from_archive
from qem_dask.archive.finding import ArchivedFile, series_once
from qem_dask.archive.logs import COPY_LOG, LOGS, QEM_NAME, logged_copies
from qem_dask.archive.other_files import entries_below, is_logged
from qem_dask.archive.repairing import judging_damage
from qem_dask.conversion.folders import make_folder
from qem_dask.errors import SourceError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run
from qem_dask.exports.restoring import FilesInTheWayError, holds_source_files, restore_files
from qem_dask.exports.restoring_hdf5 import as_file_name
from qem_dask.format import parity
from qem_dask.format.header import Header
from qem_dask.format.source_files import file_name
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.other_files import OtherFile
from qem_dask.reports.restoring import RestoreReport
from qem_dask.sources.qem import open_header
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json

_NUMBER = re.compile(r"~\d+(?=(_\d{4,})?\.qem\Z)")  # of a scan whose name another had taken


@dataclass
class Tree:
    """What an archive holds, each with its place in the folder that it is restored to."""

    scans: list[ArchivedFile] = field(default_factory=list)  # each `output` is a folder
    others: list[Entry] = field(default_factory=list)
    _folders: dict[Path, Json] = field(default_factory=dict)  # what the logs say of the folders' dates
    _logged: dict[Path | Url, Json] = field(default_factory=dict)  # what the logs say of the others

    @classmethod
    def of(cls, root: Path | Url, target: Path) -> "Tree":
        """List an archive, without the parity, verdicts and logs that we keep there."""
        by_folder = defaultdict[Path, list[Entry]](list)
        for entry in entries_below(root, target, avoided={Path(os.path.realpath(target))}):
            if entry.source == root and not entry.problem:
                entry = entry._replace(problem=f"{root} is empty. Check that its disk is mounted.")
            by_folder[entry.output.parent].append(entry)
        tree = cls()
        for entries in by_folder.values():
            tree._add_folder(entries)
        tree.scans = series_once(tree.scans)
        return tree

    def _add_folder(self, entries: Sequence[Entry]) -> None:
        """Sort the entries of one folder into scans and other files."""
        by_name = {entry.source.name: entry for entry in entries}
        copies: dict[str, Json] = {}
        if log := by_name.get(COPY_LOG):
            try:
                copies, self._folders[log.output.parent] = logged_copies(log.source)
            except SourceError as error:
                self.others.append(log._replace(problem=str(error)))
            for name in sorted(copies.keys() - by_name.keys()):
                place = log.source.with_name(name)
                problem = LoggedCopy(place, copies[name]).gone_message
                self.others.append(Entry(place, log.output.with_name(name), "file", problem))
        for name, entry in by_name.items():
            match = QEM_NAME.fullmatch(name) if entry.kind in ("file", "link") else None
            if match and name == match[1] and not is_logged(entry.source, copies):
                is_namesake = (plain := _NUMBER.sub("", name)) != name and plain in by_name
                folder = entry.output.with_suffix("") if is_namesake else entry.output.parent
                self.scans.append(ArchivedFile(entry.source, output=folder))
            elif name in copies:
                own_name = as_file_name(file_name(str(copies[name].get("copy_of"))))
                is_renamed = match or own_name in LOGS
                with suppress(ValueError):  # it is no name
                    entry = entry._replace(output=entry.output.with_name(own_name)) if is_renamed else entry
                self.others.append(entry)
                self._logged[entry.source] = copies[name]
            elif match and match[2] == parity.ENDING and match[1] not in by_name:
                problem = f"{entry.source} is the parity of {match[1]}, which is missing. Put that back."
                self.others.append(entry._replace(problem=problem))
            elif not (match or name in LOGS):
                self.others.append(entry)

    def restore(self, run: Run) -> BatchReport[RestoreReport]:
        """Restore all that is not there yet.

        Files come before scans, since a file that was kept beside its scan is the original itself. Links come
        last, so that nothing is written through one.
        """
        files = [each for each in self.others if each.kind != "link"]
        links = [each for each in self.others if each.kind == "link"]
        folders = [
            *(each.output.parent for each in files),
            *(each.output for each in self.scans if each.output),
        ]
        copied: set[Path] = set()
        leftovers = Leftovers(folders)

        def give_back(run: Run, item: Entry | ArchivedFile) -> RestoreReport | OtherFile:
            if item.problem:
                raise SourceError(item.problem)
            if isinstance(item, Entry):
                report: RestoreReport | OtherFile = copy_from_archive(
                    run, item, self._logged.get(item.source, {})
                )
                copied.add(item.output)
            else:
                with judging_damage(run, item.files):
                    report = _restore_scan(run, item, copied)
            if report.output:
                leftovers.remove_for(report.output)
            return report

        turns: list[Sequence[Entry | ArchivedFile]] = [files, self.scans, links]
        batches = [run_batch(run, items, give_back) for items in turns if items]
        for folder, line in self._folders.items():
            with suppress(OSError, LookupError, TypeError, OverflowError):  # a disk or a log may have no date
                os.utime(folder, ns=(folder.stat().st_atime_ns, line["modified_ns"]))
        reports = [report for batch in batches for report in batch.reports]
        return BatchReport(
            reports=tuple(each for each in reports if isinstance(each, RestoreReport)),
            other_files=tuple(each for each in reports if isinstance(each, OtherFile)),
            failures=tuple(failure for batch in batches for failure in batch.failures),
            seconds=sum(batch.seconds for batch in batches),
        )


def _restore_scan(run: Run, scan: ArchivedFile, copied: set[Path]) -> RestoreReport | OtherFile:
    """Restore one scan or series. A .qem that holds no source's files is itself the original."""
    place, folder = scan.source, scan.output
    assert folder
    header = open_header(place)
    if not (scan.series or holds_source_files(header, place)):
        return copy_from_archive(run, Entry(place, folder / place.name, "file"), {})
    make_folder(folder, place.parent if isinstance(place, Path) else None)
    try:
        return _with_copies(restore_files(run, place, header, folder, resumes=True), header, copied)
    except FilesInTheWayError as error:
        if copied.isdisjoint(error.paths):
            raise
    # The archive also holds an earlier state of those files, as it was copied then.
    return restore_files(run, place, header, folder / Path(place.name).stem, resumes=True)


def _with_copies(report: RestoreReport, header: Header, copied: set[Path]) -> RestoreReport:
    """Correct a scan's report for those of its files that came back as they were `copied`."""
    exact = {*report.byte_for_byte, *copied.intersection(report.files)}
    must_keep = [report.output.parent / name for name in header.origin.must_keep] if header.origin else []
    made_up_for = (
        header.origin.left_out if header.origin and must_keep and copied.issuperset(must_keep) else ()
    )
    return replace(
        report,
        byte_for_byte=tuple(path for path in report.files if path in exact),
        same_contents=tuple(path for path in report.files if path not in exact),
        lacks=tuple(what for what in report.lacks if what not in made_up_for),
    )
