"""Scrubbing an archive: checking each file and its parity, and reporting all the damage."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qem_dask.archive.damaged import has_parity_file
from qem_dask.archive.finding import ArchivedFile
from qem_dask.archive.repairing import find_damage, judging_damage, with_verdict
from qem_dask.conversion.parity import parity_fault, parity_place, prefix_of
from qem_dask.errors import DamagedFileError, SourceError, SourceUnreadableError, damaged
from qem_dask.execution.batch import AnyReport, run_batch
from qem_dask.execution.checkpoint import Checkpoint, stamp_of
from qem_dask.execution.run import Run
from qem_dask.format.header import Header
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.verifying import ValidationReport
from qem_dask.sources.qem import open_header, qem_source, was_verified
from qem_dask.storage.files import SourceFile
from qem_dask.storage.readback import forget_cached
from qem_dask.storage.urls import Url
from qem_dask.verification.checksums import unreadable
from qem_dask.verification.comparison import validate_file, validation_report


def check_all(
    run: Run,
    places: Sequence[Path | Url],
    files: Sequence[ArchivedFile],
    check: Callable[[Run, ArchivedFile], AnyReport],
    *,
    command: str,
) -> BatchReport[AnyReport]:
    """Check the files of some places, but for those that passed before the same command was interrupted.

    `check` reads a file and its parity. It may write the parity. A file that it replaces is checked again.
    """

    def check_unless_passed(run: Run, file: ArchivedFile) -> AnyReport | None:
        file.check()
        if _stamp_with_parity(file.source) in checkpoint:
            return None
        before = stamp_of([file.source])
        report = check(run, file)
        after = _stamp_with_parity(file.source)
        if stamp_of([file.source]) == before:
            checkpoint.add(after)
        return report

    with Checkpoint(command, places) as checkpoint:
        return run_batch(run, files, check_unless_passed)


def _stamp_with_parity(place: Path | Url) -> str | None:
    return stamp_of([place, *_on_disk(place)])


def scrub(run: Run, file: ArchivedFile) -> ValidationReport:
    """Validate a file and its parity. If either is replaced meanwhile, as by amend, begin again."""
    file.check()
    while True:
        before = _file_stamps(file.source)
        try:
            return _scrub(run, file, [each.path for each in before])
        except (DamagedFileError, SourceError):
            if _file_stamps(file.source) == before:
                raise


def _file_stamps(path: Path | Url) -> list[SourceFile]:
    return list(map(SourceFile.at, _on_disk(path)))


def _on_disk(path: Path | Url) -> list[Path]:
    """List a file and its parity, as far as they are on a disk."""
    return [each for each in (path, parity_place(path)) if isinstance(each, Path) and os.path.isfile(each)]


def _scrub(run: Run, file: ArchivedFile, on_disk: Sequence[Path]) -> ValidationReport:
    path, parity = file.source, parity_place(file.source)
    if not file.was_named:  # what is cached may be valid, though the disk is not
        for each in on_disk:
            forget_cached(each)
    with judging_damage(run, [path]):
        header = _header_of(path)
    has_parity = has_parity_file(path)
    if not file.was_named and was_verified(qem_source(path, header)):
        report = _validate_checksums(run, path, header)
    else:
        report = _validate_counts(run, path, header)
    if has_parity and (fault := parity_fault(path, prefix_of(path))):
        raise DamagedFileError(f"{parity} {fault}. {path.name} itself is valid: run protect on it again.")
    return replace(report, protected=has_parity)


def _header_of(path: Path | Url) -> Header:
    try:
        return open_header(path)
    except SourceUnreadableError:
        if isinstance(path, Url):
            raise
        prefix_of(path)  # which fails only if the file will not even open
        raise damaged(path, "its header gives a read error") from None


def _validate_counts(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    """Validate a file by decoding every count."""
    try:
        return validate_file(run, path, header)
    except (DamagedFileError, SourceUnreadableError) as error:  # which names only the first damage
        _validate_checksums(run, path, header)
        if isinstance(error, DamagedFileError):
            raise with_verdict(run, path, error, []) from None
        raise


def _validate_checksums(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    """Validate a file by its checksums alone, which is enough for a file that was decoded when verified."""
    started = time.perf_counter()
    if bad_ranges := find_damage(run, path, header):
        if open_header(path).document != header.document:  # on a server, where nothing else tells
            raise SourceError(f"{path} was replaced while it was being read. Run again.") from None
        raise with_verdict(run, path, unreadable(path, header, bad_ranges), bad_ranges) from None
    return validation_report(path, header, 0, "cpu", started)
