"""The checks that a source must pass before it is deleted. These files are a user's only originals."""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from qem_dask.archive.neighbours import Neighbours, files_linked_by
from qem_dask.archive.removal import (
    DELETION_LOCK,
    DeletionRecord,
    NotDeletedError,
    content_digest,
    copies_of,
    hidden_store_path,
    is_linked,
    make_durable,
)
from qem_dask.conversion.unfinished import writer_of
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.execution.run import Run
from qem_dask.format.envelope import Description
from qem_dask.format.parity import is_protected
from qem_dask.metadata.axes import ASSUMED
from qem_dask.metadata.selection import GIVEN, GUESSED, Selection
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources import open_source
from qem_dask.sources.guessed_shape import with_guess_checked
from qem_dask.sources.qem import open_header
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source
from qem_dask.storage import system
from qem_dask.storage.files import SourceFile, opened_for_reading, reading, reusing_listings
from qem_dask.storage.readback import not_from_storage
from qem_dask.util.fields import is_positive
from qem_dask.util.text import listed, shape_text

_SECONDS_A_DAY = 86_400
_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class DeletionPolicy:
    """The conditions under which one run deletes sources."""

    patience: float  # seconds for which the files must not have changed
    older_than: float | None  # days
    is_shape_given: bool = False  # this run has a --scan-shape that overrules a recorded one
    neighbours: Neighbours = field(default_factory=Neighbours)

    def __post_init__(self) -> None:
        for flag, value in (("--patience", self.patience), ("--older-than", self.older_than or 0)):
            if value != 0 and not is_positive(value):
                raise UsageError(f"{flag} must be a number, 0 or more, not {value!r}.")

    def is_too_new(self, source: Source) -> bool:
        """Tell whether --older-than keeps a source for now."""
        age = time.time() - max(file.modified_ns for file in source.files) / 1e9
        return self.older_than is not None and age < self.older_than * _SECONDS_A_DAY

    def postponed(self, report: ConversionReport) -> ConversionReport:
        """Add to a report that its source is too new to be deleted."""
        return replace(
            report, not_deleted=f"The source is newer than --older-than {self.older_than:g}.", too_new=True
        )

    def delete(
        self, run: Run, report: ConversionReport, source: Source, earlier_writer: str | None
    ) -> ConversionReport:
        """Delete a source that this process has just compared with its copy, or say in the report why not."""
        assert isinstance(source, RawSource)
        assert source.path
        assert report.output
        copy = report.output
        is_dry = report.status == "dry"
        with ExitStack() as stack:
            try:
                _check_report(report)
                self._check_shape(report, source)
                _check_removable(source)
                _check_no_writer(earlier_writer)
                if not is_dry:
                    self._wait_until_quiet(run, source)
                    for each in report.parts or [report]:
                        _check_copy(each, source)
                stack.enter_context(DELETION_LOCK)
                spared = self._files_to_spare(source)
                _check_unchanged(source, self.neighbours)
                files = [file for file in _in_order_of_removal(source) if file.path not in spared]
                record = DeletionRecord(source.path, "" if is_dry else content_digest(report.outputs), files)
                if is_dry:
                    return replace(
                        report, spared=tuple(sorted(spared)), would_delete=record.paths_for_report(files)
                    )
                if copies_of(copy) != list(report.outputs):  # a later run must find the same, to finish
                    raise NotDeletedError(f"The parts beside {copy} are not those verified. Run again.")
                record.log(files, report.outputs)
                record.write_beside(copy)
            except QemError as refusal:
                return replace(report, not_deleted=str(refusal))
            return replace(report, spared=tuple(sorted(spared)), deleted=record.remove(files, copy))

    def _check_shape(self, report: ConversionReport, source: RawSource) -> None:
        """Refuse a scan shape that is not certain, since no comparison shows frames arranged wrongly."""
        assert source.path
        assert report.output
        shape = shape_text(report.shape[:2])
        recorded = source.own_raster
        if source.scan_shape_from == GUESSED:
            dataset, channel, axes = map(source.selection.get, ("dataset", "channel", "axes"))
            # This raises if the counts show other rows, which a copy of an earlier version may have missed.
            open_source(source.path, Selection(dataset=dataset, channel=channel, axes=axes))
            raise NotDeletedError(
                f"The scan shape is a guess. If it is right, say so with --scan-shape {shape}."
            )
        if source.scan_shape_from == GIVEN and not (recorded or self.is_shape_given or _was_reshaped(report)):
            _check_shape_of_folder(source, shape)
        if source.axes_from == ASSUMED:
            raise NotDeletedError(
                f"The scan shape {shape} rests on an assumed order of axes. If it is right, say so with "
                f"--axes {source.axes}."
            )
        if recorded and recorded != report.shape[:2] and not (self.is_shape_given or _was_reshaped(report)):
            raise NotDeletedError(
                f"The copy's scan is {shape}, but the source records {shape_text(recorded)}. Amend the copy "
                f"or, if it is right, convert this source alone with --scan-shape {shape}."
            )

    def _wait_until_quiet(self, run: Run, source: RawSource) -> None:
        """Wait until the files are `patience` seconds old, by the clock of their own file system."""
        assert source.path
        with reading(source.path.parent), tempfile.TemporaryFile(dir=source.path.parent, prefix=".") as probe:
            now_ns = os.fstat(probe.fileno()).st_mtime_ns
        quiet = max(now_ns - max(file.changed_ns for file in (*source.files, *source.folders)), 0) / 1e9
        until = time.monotonic() + self.patience - quiet
        if quiet < self.patience:
            with run.progress.counting(f"Waiting for {source.path.name} to be quiet", 1):
                while time.monotonic() < until:
                    run.check_running()
                    time.sleep(_PAUSE_SECONDS)

    def _files_to_spare(self, source: RawSource) -> dict[Path, Path]:
        """Map each file that must stay to the file that needs it. Refuse if the whole source must stay."""
        assert source.path
        try:
            needed = self.neighbours.needing(source.path, [file.path for file in source.files])
        except SourceError as error:
            raise NotDeletedError(
                f"Another file there may need the source's files, and cannot be read. Move it away. {error}"
            ) from None
        if source.path in needed or (needed and source.folders):
            raise NotDeletedError(
                f"{listed(set(needed.values()))} needs the source. Convert and delete that first."
            )
        return needed


def _check_report(report: ConversionReport) -> None:
    """Refuse unless a copy was kept, is complete, and was verified from storage."""
    if report.status == "declined":
        raise NotDeletedError("No copy was kept. Leave out --skip-larger, or try --codec compact.")
    if not report.complete:
        way_out = " If it has gained files since, give --overwrite." if report.status == "existing" else ""
        raise NotDeletedError(f"The copy lacks {listed(report.left_out)}.{way_out}")
    if report.status != "dry" and not report.verified:
        raise NotDeletedError(not_from_storage(report.output))


def _check_shape_of_folder(source: RawSource, shape: str) -> None:
    """Refuse a shape that was given for a whole folder, if it may have been meant for its other scans."""
    way_out = f"convert this source alone with --scan-shape {shape}."
    whole = source.series and source.series.whole
    if whole and whole.repeats:
        raise NotDeletedError(
            f"Its {whole.frames:,} frames may be one larger scan. If they are a series, {way_out}"
        )
    try:
        with_guess_checked(source, Selection())
    except SourceError:
        raise NotDeletedError(
            f"Its counts show rows of another length. Amend the copy or, if it is right, {way_out}"
        ) from None


def _was_reshaped(report: ConversionReport) -> bool:
    """Tell whether a person has amended the copy's scan shape."""
    assert report.output
    return report.status != "dry" and bool(Description.of(open_header(report.output)).earlier("scan_shape"))


def _check_removable(source: RawSource) -> None:
    """Refuse unless every file can be removed, and without following a link."""
    assert source.path
    if os.path.lexists(hidden := hidden_store_path(source.path)):
        raise NotDeletedError(
            f"An earlier deletion has left {hidden}. Finish that first, with its own --out."
        )
    for path in (file.path for file in (*source.folders, *source.files)):
        if is_linked(path, source.path):
            raise NotDeletedError(
                f"{path} is a link, or lies outside {source.path.parent}. Convert the acquisition where its "
                "files are."
            )
        if not os.access(path.parent, os.W_OK):
            raise NotDeletedError(f"Files cannot be removed from {path.parent}. Check its permissions.")
        if sys.platform == "win32" and not os.access(path, os.W_OK):
            raise NotDeletedError(f"{path} is read-only. Untick that in its properties.")


def _check_copy(report: ConversionReport, source: RawSource) -> None:
    """Sync the copy, and refuse unless it is on a disk, has parity, and is the one that was verified."""
    copy = report.output
    assert copy
    if _is_in_memory(copy) and not _is_in_memory(source.files[0].path):
        raise NotDeletedError(f"{copy} is in a file system in memory. Choose an --out on a disk.")
    make_durable(copy)
    if tuple(open_header(copy).digests) != report.body_sha256 or not is_protected(copy):
        raise NotDeletedError(f"{copy} or its parity was replaced after it was verified. Run again.")


def _is_in_memory(path: Path) -> bool:
    with opened_for_reading(path) as descriptor:
        return system.is_in_memory(descriptor)


def _check_no_writer(writer: str | None) -> None:
    if writer:
        raise NotDeletedError(f"The source is still being written: {writer}. Run again once it is closed.")


def _check_unchanged(source: RawSource, neighbours: Neighbours) -> None:
    """Refuse if the source has changed since it was read, may still gain a file, or is being written."""
    assert source.path
    if absent := sorted(path for path in files_linked_by(source.path) if not os.path.exists(path)):
        raise NotDeletedError(
            f"The source links to {listed(absent)}, which may be still to come. Put that in place."
        )
    # A companion or a stray shard may have only just come.
    with reusing_listings(since=neighbours.last_arrival({file.path.parent for file in source.files})):
        now = source.reopened()
    if now.files != source.files or not isinstance(now, RawSource) or now.omissions:
        raise NotDeletedError("The source's files changed after they were read. Run again.")
    _check_no_writer(writer_of(file.path for file in source.files))


def _in_order_of_removal(source: RawSource) -> list[SourceFile]:
    """Put the first frames first, so that no run can convert what is left, and the master last."""
    return [*source.files[1:], source.files[0]]
