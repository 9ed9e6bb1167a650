"""Converts the acquisitions of a folder run, a watch or a deletion. Their copies may exist already."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qem_dask.archive.deleting import DeletionPolicy
from qem_dask.archive.neighbours import Neighbours
from qem_dask.archive.other_files import OtherFiles
from qem_dask.archive.removal import finish_removal, interrupted_deletions
from qem_dask.conversion.existing import BOTH_ARE_KEPT, existing_report, find_copy, is_unchanged_since
from qem_dask.conversion.folders import Item, Mirror, convert_items, list_items, make_folder
from qem_dask.conversion.graph import convert_source
from qem_dask.conversion.journal import clear_abandoned_claim, finish_publishing, was_just_published
from qem_dask.conversion.plan import Options
from qem_dask.conversion.replacing import latest_copy_from, namesakes
from qem_dask.conversion.series import convert_series, existing_series, verify_series
from qem_dask.conversion.unfinished import parts_of, still_being_written, writer_of
from qem_dask.errors import DamagedFileError, MismatchError, SourceError
from qem_dask.execution.isolation import LibraryCrashError
from qem_dask.execution.run import Run
from qem_dask.format.envelope import Description
from qem_dask.format.header import Header
from qem_dask.metadata.selection import Selection, ShapeMismatchError, recorded_selection
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources import family_of, is_folder_of_scans
from qem_dask.sources.parts import Parts, first_parts, part_at
from qem_dask.sources.qem import open_header
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.util.fields import serialise
from qem_dask.verification.comparison import verify_file


@dataclass(frozen=True)
class AcquisitionJob:
    """The settings with which each acquisition of one run is converted, and perhaps deleted."""

    open_original: Callable[[Path, Selection], Source]
    selection: Selection
    options: Options
    deletion: DeletionPolicy | None = None
    takes_own_name: bool = False  # if another scan has the output's name, add a number instead of failing

    def alone(self) -> "AcquisitionJob":
        """Return the job for the only scan of a run, for which all the flags are meant."""
        is_shape_given = self.selection.scan_shape is not None
        return replace(self, deletion=self.deletion and replace(self.deletion, is_shape_given=is_shape_given))

    def in_folder(self) -> "AcquisitionJob":
        """Return the job for one scan of several, which takes a shape or axes only if it records none."""
        return replace(self, selection=replace(self.selection, only_if_unrecorded=True), takes_own_name=True)

    def convert(self, run: Run, item: Item) -> ConversionReport:
        """Make or find the copy, and then delete the source if that was asked for."""
        deletion = self.deletion
        options = self.options
        if deletion and (finished := finish_removal(run, item, deletion.neighbours, dry=options.dry)):
            return finished
        if not options.dry:
            clear_abandoned_claim(item.output)
        found = self._find_copy(run, item)
        if found and not self._is_of_the_kind_asked_for(*found):
            found = None
        source = found[1] if found and not (options.overwrite or options.dry) else self._open(item)
        copy = found[0] if found else None
        if not deletion or deletion.is_too_new(source):
            report, _ = self._copy(run, item, source, copy, compare=False)
            return deletion.postponed(report) if deletion else report
        # A writer who leaves during the comparison need not change any file's time.
        writer = writer_of(file.path for file in source.files)
        here = replace(run, checks_here=True)
        report, source = self._copy(here, item, source, copy, compare=True)
        if run.cluster and source.series and report.output and report.status == "converted":
            parts = Parts(len(report.parts), dict(enumerate(report.outputs)))
            verdict = verify_series(here, source.series, parts, via_hdf5=source.shares_decoder)
            report = replace(report, verified=verdict.verified)
        elif run.cluster and report.output and report.status == "converted":  # its workers have compared it
            verdict = verify_file(here, report.output, source, via_hdf5=source.shares_decoder)
            report = replace(report, verified=verdict.verified)
        return deletion.delete(run, report, source, earlier_writer=writer)

    def _find_copy(self, run: Run, item: Item) -> tuple[Path, Source] | None:
        """Find the source's earlier copy, and open the source as that copy records.

        Without `takes_own_name`, the copy is whatever file has the output's name. Of a series, it is the
        first part.
        """
        firsts = first_parts(item.output) if self.selection.as_series else []
        is_used = bool(firsts) or os.path.exists(item.output)
        # A failed preflight refuses the source, unless a finished copy may have had other options.
        try:
            with_frames = self.options.verify or self.options.overwrite or not is_used
            for _ in family_of(item.source).preflight(item.source, self.selection, with_frames):
                run.check_running()
        except SourceError as error:
            if not is_used or isinstance(error, LibraryCrashError):
                raise
        if not is_used or self.options.dry or (self.options.overwrite and not self.takes_own_name):
            return None
        opener = _OpenerAsRecorded(partial(self.open_original, item.source), self.selection)
        try:
            if self.takes_own_name:
                changes = (SourceFile.at(path).changed_ns for path in parts_of(item.source))
                return find_copy([*firsts, *namesakes(item.output)], opener, max(changes, default=0))
            copy = firsts[0] if firsts else item.output
            return copy, opener(open_header(copy), copy)
        except (MismatchError, DamagedFileError) as error:
            if self.options.overwrite:
                return None
            error.add_note(BOTH_ARE_KEPT)
            raise

    def _is_of_the_kind_asked_for(self, copy: Path, source: Source) -> bool:
        """Tell whether a copy can stand for what this run would write: a series for a series, say."""
        is_one_of_several = isinstance(source, RawSource) and source.part is not None
        if is_one_of_several and self.selection.as_series != bool(source.series):
            return False
        return bool(part_at(copy)) == bool(source.series)

    def _open(self, item: Item) -> Source:
        if self.selection.allow_incomplete and (writer := writer_of(parts_of(item.source))):
            raise still_being_written(item.source, writer)
        return self.open_original(item.source, self.selection)

    def _copy(
        self, run: Run, item: Item, source: Source, copy: Path | None, *, compare: bool
    ) -> tuple[ConversionReport, Source]:
        """Report on the earlier copy, or else convert. Returns the report, and the source as opened."""
        options = self._options_for(source, compare=compare)
        if source.series:
            return self._copy_series(run, item, source, copy, compare=compare)
        if options.dry:
            return convert_source(run, source, item.output, options), source
        if copy and not options.overwrite:
            try:
                report = existing_report(run, source, copy, options, compare=compare)
                if was_just_published(item.output):  # under a number, by a run that was then killed
                    finish_publishing(Output(item.output))
                return report, source
            except (MismatchError, DamagedFileError) as error:
                if not self._is_another_scan(error, copy, source):
                    error.add_note(BOTH_ARE_KEPT)
                    raise
            source = self._open(item)
            options = self._options_for(source, compare=compare)
        make_folder(item.output.parent, item.source.parent)
        if self.takes_own_name and not options.overwrite and os.path.exists(item.output):
            copy = latest_copy_from(item.source, namesakes(item.output))
            options = replace(options, keep_both=True)
        return convert_source(run, source, copy or item.output, options), source

    def _copy_series(
        self, run: Run, item: Item, source: Source, first: Path | None, *, compare: bool
    ) -> tuple[ConversionReport, Source]:
        """Do as `_copy` does for a source with several scans. `first` begins what may be its earlier copy."""
        options = self._options_for(source, compare=compare)
        if first and source.series and not options.overwrite:
            is_own = (part := part_at(first)) and part.series_id == source.series.identity
            try:
                if report := existing_series(run, source.series, first, options, compare=compare):
                    return report, source
            except MismatchError:
                if is_own or not self.takes_own_name:
                    raise
            if not is_own:  # so the choices that it records were not meant for this source
                return self._copy(run, item, self._open(item), None, compare=compare)
            source = self.open_original(item.source, replace(source.series.selection, needs_calibration=True))
        assert source.series
        if not options.dry:
            make_folder(item.output.parent, item.source.parent)
        options = replace(options, keep_both=self.takes_own_name and not options.overwrite)
        return convert_series(run, source.series, item.output, options, compare=compare), source

    def _options_for(self, source: Source, *, compare: bool) -> Options:
        """Return the options for a source. `compare` says that it is about to be deleted."""
        needs_reference = compare and source.shares_decoder and not self.options.dry
        return replace(self.options, via_hdf5=True) if needs_reference else self.options

    def _is_another_scan(self, error: Exception, copy: Path, source: Source) -> bool:
        """Tell whether a copy differs because it holds another scan, and not by damage or other options."""
        if not self.takes_own_name or isinstance(error, DamagedFileError | SourceError):
            return False
        return not is_unchanged_since(copy, open_header(copy), source)


def convert_several(
    running: Callable[[], AbstractContextManager[Run]],
    job: AcquisitionJob,
    paths: list[Path],
    out: Path | None,
    keep_folder_names: bool,
    copy_other_files: bool,
) -> BatchReport[ConversionReport]:
    """Convert the scans among some files and below some folders, in the run that `running` starts."""
    mirrors = [Mirror.of(path, out, keep_folder_names) for path in paths if is_folder_of_scans(path)]
    others = OtherFiles(mirrors, job.options.dry)
    if copy_other_files:
        others.check_can_be_copied()
    entries = others.entries()
    may_be_empty = job.deletion is not None or (copy_other_files and bool(entries))
    items = list_items(paths, out, keep_folder_names, may_be_empty=may_be_empty)
    if job.deletion:
        items = list({item.source: item for item in [*items, *interrupted_deletions(paths, out)]}.values())
    if len(paths) == 1 and not mirrors:
        job = replace(job.alone(), takes_own_name=True)
    else:
        job = job.in_folder()
        if job.deletion:
            neighbours = Neighbours([item.source for item in items if item.is_scan])
            job = replace(job, deletion=replace(job.deletion, neighbours=neighbours))
    with running() as run, others.mirroring_folders(entries if copy_other_files else ()):
        batch = convert_items(run, items, job.convert)
        return others.added_to(run, batch, entries, copies=copy_other_files)


class _OpenerAsRecorded:
    """Opens a source as a copy says that it was converted, unless this run asks for other frames or flags."""

    def __init__(self, open_source: Callable[[Selection], Source], selection: Selection) -> None:
        self._open_source = open_source
        self._selection = selection
        self._opened: dict[bytes, Source] = {}

    def __call__(self, header: Header, copy: Path) -> Source:
        recorded = recorded_selection(header, copy)
        if not self._selection.chooses_frames:
            choices = header.origin and [header.origin.selection, header.origin.scan_shape_from]
            try:
                return self._open(serialise([choices, header.encoding.shape]), recorded)
            except ShapeMismatchError as error:
                raise error.against(copy) from None
        source = self._open(b"", self._selection)
        if list(source.shape[:2]) not in Description.of(header).earlier("scan_shape"):
            return source
        amended = replace(self._selection, scan_shape=recorded.scan_shape, only_if_unrecorded=False)
        return self._open(serialise(recorded.scan_shape), amended)

    def _open(self, key: bytes, selection: Selection) -> Source:
        """Open the source once for each `key`. A name used every day has many copies, nearly all alike."""
        if key not in self._opened:
            self._opened[key] = self._open_source(selection)
        return self._opened[key]
