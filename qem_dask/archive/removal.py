"""Removing the files of a source that has passed its checks, so that a later run can finish after a kill.

Once the first file has gone, the source can no longer be compared. So a record beside the copy lists the
files as they were verified. Only such files are ever removed: another file of the same name is a new scan's.
"""

import hashlib
import json
import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qem_dask.archive.logs import DELETION_LOG, append_line
from qem_dask.archive.neighbours import Neighbours
from qem_dask.conversion.folders import Item
from qem_dask.conversion.plan import conversion_report
from qem_dask.conversion.replacing import DELETION_ENDING
from qem_dask.conversion.series import series_report
from qem_dask.conversion.unfinished import parts_of, writer_of
from qem_dask.errors import IncompleteSourceError, OutputError, QemError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format.envelope import Description, Origin, body_digest
from qem_dask.format.source_files import location_of
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources.parts import part_at, part_in, part_path, parts_beside, series_path
from qem_dask.sources.qem import open_header, qem_source, was_verified
from qem_dask.storage import system
from qem_dask.storage.access import Access
from qem_dask.storage.files import SourceFile, reading
from qem_dask.storage.output import Output, write_whole
from qem_dask.storage.readback import FromStorage, not_from_storage
from qem_dask.util.fields import serialise
from qem_dask.util.text import counted, listed, reason
from qem_dask.verification.comparison import Comparison, compare_counts

# Of two acquisitions that share a file, the second must see that the first is gone.
DELETION_LOCK = threading.Lock()


class NotDeletedError(QemError):
    """A source is not deleted. The message says why."""


class DeletionRecord(NamedTuple):
    """The files that a deletion removes, as they were verified. The record is saved beside the copy."""

    source: Path
    copy: str  # a digest of the counts and files that the copy holds
    files: list[SourceFile]  # in the order of removal

    @classmethod
    def beside(cls, copy: Path) -> "DeletionRecord | None":
        """Read the record beside a copy, if there is one."""
        if not os.path.lexists(path := _record_path(copy)):
            return None
        try:
            with reading(path):
                found = json.loads(path.read_bytes())
            files = [SourceFile(Path(name), *map(int, stamps)) for name, *stamps in found["files"]]
            return cls(Path(found["source"]), found["copy"], files)
        except (ValueError, TypeError, LookupError):
            raise SourceError(
                f"{path}, the record of an interrupted deletion, is damaged. Validate {copy}, then move "
                "the record away."
            ) from None

    def write_beside(self, copy: Path) -> None:
        text = json.dumps(self._asdict(), default=os.fspath)
        private = Access(0, 0)  # the record names the source's folders
        output = Output(_record_path(copy), overwrite=True, access=private)
        write_whole(output, text.encode())
        with output.writing():
            output.remove_partials()

    def log(self, files: Sequence[SourceFile], copies: Sequence[Path]) -> None:
        """Say in the log beside the copies that `files` are deleted. Call this before any of them is."""
        entry = {
            "event": "deleted",
            "source": self.source,
            "held_by": [copy.name for copy in copies],
            "files": self.paths_for_report(files),
            "bytes": sum(file.size for file in files),
            "body_digests": [body_digest(open_header(copy).digests) for copy in copies],
        }
        append_line(copies[0].with_name(DELETION_LOG), entry, self.source.parent)

    def remaining(self) -> list[SourceFile]:
        """List the files that are still as they were verified."""
        links = Counter(file.inode for file in self.files)
        return [file for file in self.files if self._is_as_verified(file, links)]

    def remove(self, files: Sequence[SourceFile], copy: Path) -> tuple[Path, ...]:
        """Remove `files`, which are among the recorded ones, and then the record. Return what was removed."""
        try:
            self._remove(files, copy)
        except SourceError as error:
            entry = {"event": "stopped", "source": self.source, "reason": str(error)}
            with suppress(OutputError):  # the error itself matters more
                append_line(copy.with_name(DELETION_LOG), entry, self.source.parent)
            raise
        return self.paths_for_report(files)

    def _remove(self, files: Sequence[SourceFile], copy: Path) -> None:
        links = Counter(file.inode for file in self.files)
        try:
            is_whole_store = self._is_store and len(files) == len(self.files)
            if is_whole_store and self.current_path(files[0]) == files[0].path:
                system.rename_without_replacing(self.source, hidden_store_path(self.source))
            for number, file in enumerate(files):
                if not self._is_as_verified(file, links):
                    raise SourceError(
                        f"{file.path} changed while its acquisition was being deleted, so the rest stays. "
                        f"{copy} holds the {counted(number, 'file')} removed so far, as they were."
                    )
                self.current_path(file).unlink()
            for folder, _, _ in os.walk(hidden_store_path(self.source), topdown=False):
                os.rmdir(folder)
            for parent in filter(os.path.isdir, {self.source.parent, *(file.path.parent for file in files)}):
                system.sync_path(parent)
            _record_path(copy).unlink()
        except OSError as error:
            raise SourceError(
                f"Cannot remove {error.filename or self.source}: {reason(error)}. {copy} is a verified copy. "
                "Check the permissions and the disk, then run the same command again to finish."
            ) from None

    def paths_for_report(self, files: Sequence[SourceFile]) -> tuple[Path, ...]:
        """Name files for a report, in which a store counts as one."""
        return (self.source,) if files and self._is_store else tuple(file.path for file in files)

    def current_path(self, file: SourceFile) -> Path:
        """Return where a file is now, since a store is moved to a hidden name before it is removed."""
        is_hidden = self._is_store and os.path.isdir(hidden_store_path(self.source))
        return hidden_store_path(self.source) / file.path.relative_to(self.source) if is_hidden else file.path

    @property
    def _is_store(self) -> bool:
        return self.files[0].path.parent.is_relative_to(self.source)

    def _is_as_verified(self, file: SourceFile, links: Counter[int]) -> bool:
        """Tell whether a file has the size and times that were recorded, and is reached through no link.

        Inode numbers are not compared, since a remount may change them. The status change time is not
        compared in a hidden store, where no new scan can be, nor for one of several hard links, since
        removing one link touches the others.
        """
        place = self.current_path(file)
        ignores_change_time = place != file.path or (links[file.inode] > 1 and file.inode)
        compared = slice(1, 3 if ignores_change_time else 4)  # size, modification time, status change time
        is_there = os.path.lexists(place) and not is_linked(place, self.source)
        return is_there and file.at(place)[compared] == file[compared]


def finish_removal(run: Run, item: Item, neighbours: Neighbours, *, dry: bool) -> ConversionReport | None:
    """Finish a deletion that an earlier run began. Return None if there is a source to convert."""
    if part_at(first := part_path(item.output, 0)) and not os.path.lexists(_record_path(item.output)):
        item = item._replace(output=first)  # the record of a series lies beside its first part
    record = _record_if_begun(item, dry=dry)
    if record is None:
        return _report_if_gone(item)
    report = replace(_report_from_header(item), source_files=record.paths_for_report(record.files))
    files = record.remaining()
    if dry:
        return replace(report, would_delete=record.paths_for_report(files))
    try:
        if files:
            _check_copy_unchanged(run, item.output, record)
        with DELETION_LOCK:
            paths = list(map(record.current_path, files))
            if writer := writer_of(paths):
                raise NotDeletedError(f"{writer}.")
            if needed := neighbours.needing(item.source, paths):
                raise NotDeletedError(f"{listed(set(needed.values()))} now needs {listed(needed)}.")
            if files:
                record.log(files, report.outputs)
            report = replace(report, deleted=record.remove(files, item.output))
    except NotDeletedError as refusal:
        advice = f"To leave the files where they are, remove {_record_path(item.output)}."
        return replace(report, not_deleted=f"An earlier deletion cannot be finished: {refusal} {advice}")
    return None if os.path.lexists(item.source) else report


def interrupted_deletions(given: Sequence[Path], out: Path | None) -> list[Item]:
    """List the unfinished deletions in some folders. What is left may no longer look like an acquisition."""
    items = []
    for root in [out] if out else given:
        for path in sorted(root.rglob(f"*.qem{DELETION_ENDING}")) if os.path.isdir(root) else ():
            with suppress(SourceError):  # converting what is left of the source reports a damaged record
                copy = path.with_suffix("")
                record = DeletionRecord.beside(copy)
                if record and any(map(record.source.is_relative_to, given)):
                    items.append(Item(record.source, series_path(copy)))
    return items


def hidden_store_path(store: Path) -> Path:
    """Name the place where a store goes first, since one that lacks chunks would pass for an aborted run."""
    return store.with_name(f".{store.name}{DELETION_ENDING}")


def is_linked(path: Path, source: Path) -> bool:
    """Tell whether the way from the source's folder to `path` leaves the folder, or takes a link."""
    if not path.is_relative_to(source.parent):
        return True
    direct = Path(os.path.realpath(source.parent), path.relative_to(source.parent))
    return Path(os.path.realpath(path)) != direct


def make_durable(copy: Path) -> None:
    """Make the name of a copy outlast a crash, with the folders that this run may have made for it."""
    real = Path(os.path.realpath(copy))
    with Output(real).syncing(), suppress(PermissionError):  # Windows cannot sync a folder, but a file's name
        system.sync_path(real)
    Output(real).sync_folder()
    for folder in real.parents[1:]:
        with Output(real).syncing(), suppress(PermissionError):
            system.sync_path(folder)


def copies_of(copy: Path) -> list[Path]:
    """List the files that hold a source together with this one: itself, or all the parts of its series."""
    part = part_in(open_header(copy))
    try:
        return parts_beside(copy, part).every_file() if part else [copy]
    except IncompleteSourceError as error:
        raise NotDeletedError(*error.args) from None


def content_digest(copies: Sequence[Path]) -> str:
    """Hash the counts and files that a source's copies hold. Amending their calibration changes neither."""
    return "".join(map(_content_digest, copies))


def _content_digest(copy: Path) -> str:
    header = open_header(copy)
    contents = (content for _, content in Description.of(header).unpacked(copy))
    files = sorted(hashlib.sha256(content).hexdigest() for content in contents)
    return hashlib.sha256(serialise([header.digests, files])).hexdigest()


def _record_path(copy: Path) -> Path:
    return copy.with_name(copy.name + DELETION_ENDING)


def _record_if_begun(item: Item, *, dry: bool) -> DeletionRecord | None:
    """Return the record of an item's deletion, if that has begun.

    If no file is missing yet, the record is discarded, since the whole source can be compared again.
    """
    if (record := DeletionRecord.beside(item.output)) is None:
        return None
    if os.path.realpath(record.source) != os.path.realpath(item.source):
        raise OutputError(
            f"{item.output} is the only copy of {record.source}, whose deletion was interrupted. "
            "Finish that first, or choose another --out."
        )
    if not os.path.isdir(record.source.parent):
        raise SourceError(
            f"{record.source.parent} is missing. Mount it, or remove {_record_path(item.output)}."
        )
    if os.path.isdir(hidden_store_path(record.source)) or not all(
        os.path.lexists(file.path) for file in record.files
    ):
        return record
    if not dry:
        with Output(item.output).writing():
            _record_path(item.output).unlink()
    return None


def _check_copy_unchanged(run: Run, copy: Path, record: DeletionRecord) -> None:
    """Check from storage that the copy is the verified one, by its checksums."""
    copies = copies_of(copy)
    if content_digest(copies) != record.copy:
        raise NotDeletedError(
            f"{listed(copies, 3)} is no longer the copy that was verified. Put that one back."
        )
    for each in copies:
        storage = FromStorage([each], run.warn)
        comparison = Comparison(qem_source(each, open_header(each)), storage=storage)
        if compare_counts(replace(run, checks_here=True), comparison)[0].from_cache:
            raise NotDeletedError(not_from_storage(each))
        make_durable(each)


def _report_if_gone(item: Item) -> ConversionReport | None:
    """Report on a source that is wholly deleted, so that repeating the command succeeds."""
    if os.path.lexists(item.source) or not (os.path.isdir(item.source.parent) and item.output.is_file()):
        return None
    has_shards = any(path.suffix == item.source.suffix for path in parts_of(item.source))
    origin = open_header(item.output).origin
    is_its_copy = origin is not None and origin.location == location_of(item.source)
    return _report_from_header(item) if is_its_copy and not has_shards else None


def _report_from_header(item: Item) -> ConversionReport:
    """Report on a copy, or on the series that it begins, when the source can no longer be opened."""
    report = _report_on_file(item)
    if not (part := part_at(item.output)):
        return report
    parts = parts_beside(item.output, part)
    reports = [_report_on_file(item._replace(output=each)) for each in parts.files]
    return replace(series_report(reports, parts.omissions), source_bytes=report.source_bytes)


def _report_on_file(item: Item) -> ConversionReport:
    header = open_header(item.output)
    origin = header.origin or Origin()
    files = header.metadata.get("source_files", [])
    copy = qem_source(item.output, header)
    return replace(
        conversion_report(copy, header.encoding, origin, header.scientific, item.output),
        source=item.source,
        source_files=(),
        status="existing",
        source_bytes=sum(file.get("bytes", 0) for file in files),
        output_bytes=copy.size,
        body_sha256=tuple(header.digests),
        verified_earlier=bool(was_verified(copy)),
    )
