"""`validate`, `protect`, `repair` and `amend`: the functions that look after archived .qem files."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.api.options import with_shared_options
from qem_dask.archive.amending import Corrections, amend_file
from qem_dask.archive.finding import is_folder
from qem_dask.archive.repairing import repair_file
from qem_dask.archive.scrubbing import (
    ArchivedFile,
    archived_files,
    report_or_failure,
    reports_in_order,
    scrub,
)
from qem_dask.conversion.parity import protect_file
from qem_dask.errors import UsageError
from qem_dask.execution.run import start_run
from qem_dask.format.parity import ENDING, parity_path
from qem_dask.metadata.selection import PairLike, ScanShapeLike, parse_overrides, parse_scan_shape
from qem_dask.reports import (
    AmendmentReport,
    ArchiveReport,
    Failure,
    ProtectionReport,
    RepairReport,
    ValidationReport,
)
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import PathLike, SourceFile, as_location, as_path
from qem_dask.storage.readback import forget_cached
from qem_dask.util.progress import Progress
from qem_dask.verification.checksums import damaged_ranges, unreadable


@with_shared_options
def validate(
    qem: PathLike | Sequence[PathLike],
    *,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ValidationReport | ArchiveReport:
    """Check .qem files for damage, without their originals.

    The checksums, layout, metadata, encoded counts and stored sums are checked, and any parity beside a file.

    Parameters
    ----------
    qem
        A .qem, which is always decoded, or a folder, which is searched to any depth. In a folder, a file that
        was verified earlier is not decoded again: its checksums show that no byte has changed.
        In Python, also a list of paths.

    Returns
    -------
    ValidationReport or ArchiveReport
        A folder or a list gives an `ArchiveReport`, which lists failures instead of raising them.

    Raises
    ------
    DamagedFileError
        If one file was given, and is damaged.

    Examples
    --------
    >>> qem_dask.validate("scans/standard.qem").counts_decoded
    150994944
    >>> qem_dask.validate("scans").failures
    ()
    """
    running: dict[str, Any] = {
        "backend": backend,
        "client": client,
        "scheduler": scheduler,
        "progress": progress,
    }
    if _are_several(qem):
        return archive_report(validate_each(_as_list(qem), **running))
    with start_run(**running) as run:
        return scrub(run, ArchivedFile(as_location(*_as_list(qem)), was_named=True))


def validate_each(paths: Sequence[PathLike], **running: Any) -> Iterator[ValidationReport | Failure]:
    """Validate files and folders, and yield each file's outcome as soon as it is known."""
    files = archived_files(list(map(as_location, paths)))
    with start_run(**running) as run:
        yield from reports_in_order(files, partial(scrub, run), run.stopping.set)


@with_shared_options
def protect(
    path: PathLike | Sequence[PathLike], *, progress: bool = True
) -> ProtectionReport | ArchiveReport:
    """Write the parity with which repair undoes damage.

    Each file gets a NAME.qem.parity, of about 2% of its size. Valid parity stays. A damaged file is refused,
    and keeps the parity that it has.

    Parameters
    ----------
    path
        A .qem, or a folder of them. In Python, also a list of paths.

    Returns
    -------
    ProtectionReport or ArchiveReport
        A folder or a list gives an `ArchiveReport`, which lists failures instead of raising them.

    Examples
    --------
    >>> qem_dask.protect("scans/standard.qem").parity.name
    'standard.qem.parity'
    """
    paths = list(map(as_path, _as_list(path)))
    if _are_several(path):
        return archive_report(protect_each(paths, progress=progress))
    with Progress(progress) as bars:
        return _protect_one(bars, ArchivedFile(paths[0]))


def protect_each(paths: Sequence[PathLike], *, progress: bool = True) -> Iterator[ProtectionReport | Failure]:
    """Protect files and folders, and yield each file's outcome as soon as it is known."""
    with Progress(progress) as bars:
        yield from (
            report_or_failure(partial(_protect_one, bars), kept)
            for kept in archived_files(list(map(as_path, paths)))
        )


@with_shared_options
def repair(
    qem: PathLike,
    *,
    copies: PathLike | Sequence[PathLike] | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> RepairReport:
    """Repair a damaged .qem, from its parity or other copies.

    The file gets its exact bytes back, or else nothing changes.

    Parameters
    ----------
    qem
        The damaged file. The result is validated before it replaces the file.
    copies : COPY
        Another copy of the file, which may be damaged too, and is only read. In Python, also a list of
        copies.

    Returns
    -------
    RepairReport
        What was repaired, if anything.

    Raises
    ------
    DamagedFileError
        If the parity and the copies do not suffice.

    Examples
    --------
    >>> qem_dask.repair("scans/standard.qem").repaired  # this file has no damage
    False
    """
    others = [as_path(copy) for copy in _as_list(copies or [])]
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        return repair_file(run, _file_itself(qem), others)


@with_shared_options
def amend(
    qem: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    voltage_kv: float | None = None,
    semiangle_mrad: float | None = None,
    scan_sampling_a: PairLike | None = None,
    detector_sampling_mrad: PairLike | None = None,
    rotation_deg: float | None = None,
    mirrored: bool | None = None,
    mask: PathLike | ArrayLike | None = None,
    unmask: PathLike | ArrayLike | None = None,
    note: str | Sequence[str] | None = None,
    dataset_yaml: PathLike | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> AmendmentReport:
    """Correct a .qem's shape, calibration, mask or notes.

    No source is needed, and no count changes: all are compared before the file is replaced, in one step. The
    file keeps the earlier values, with the date. Any parity is brought up to date.

    Parameters
    ----------
    qem
        The file to correct.
    scan_shape : ROWSxCOLS
        Arrange the same frames in another shape. Giving the shape that the file has confirms a guess.
    unmask : FILE
        A .npy file that is non-zero for pixels that were flagged by mistake. In Python, also an array.
    note : TEXT
        Add a note, which `info` shows and `catalog` searches. In Python, also a list of notes.
    dataset_yaml : FILE
        Take the specimen and the calibration from a dataset.yaml of any name. A mistake in it is an error.

    Returns
    -------
    AmendmentReport
        Each value that changed, as it was and as it is now.

    Examples
    --------
    >>> report = qem_dask.amend("scans/standard.qem", semiangle_mrad=21.4, note="Measured afterwards")
    >>> report.amended, report.notes
    (True, ('Measured afterwards',))
    """
    notes = [] if note is None else _as_list(note)
    if not all(isinstance(each, str) and each.strip() for each in notes):
        raise UsageError("A note must be text, and not empty.")
    overrides = parse_overrides(
        voltage_kv, semiangle_mrad, scan_sampling_a, detector_sampling_mrad, rotation_deg, mirrored
    )
    if not (notes or overrides) and all(each is None for each in (scan_shape, mask, unmask, dataset_yaml)):
        raise UsageError("Say what to amend: a scan shape, a calibration, a mask, a note or a dataset.yaml.")
    yaml_path = None if dataset_yaml is None else as_path(dataset_yaml)
    corrections = Corrections(
        parse_scan_shape(scan_shape), overrides, mask, unmask, list(map(str, notes)), yaml_path
    )
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        return amend_file(run, _file_itself(qem), corrections)


def archive_report(found: Iterable[ValidationReport | ProtectionReport | Failure]) -> ArchiveReport:
    """Collect the outcomes of several files into one report, timing how long they take to come."""
    started = time.perf_counter()
    done = list(found)
    return ArchiveReport(
        reports=tuple(each for each in done if not isinstance(each, Failure)),
        failures=tuple(each for each in done if isinstance(each, Failure)),
        seconds=time.perf_counter() - started,
    )


def _protect_one(bars: Progress, kept: ArchivedFile) -> ProtectionReport:
    assert isinstance(kept.path, Path)
    started = time.perf_counter()
    parity = parity_path(kept.path)
    forget_cached(kept.path)
    written = protect_file(bars, kept.path)
    if not written:  # then nothing has read the file itself
        header = open_header(kept.path)
        with bars.task("Checking", kept.path.name, header.encoding) as advance:
            if damaged := damaged_ranges(kept.path, header, advance):
                raise unreadable(kept.path, header, damaged)
    return ProtectionReport(
        path=kept.path,
        parity=parity,
        written=written,
        file_bytes=SourceFile.at(kept.path).size,
        parity_bytes=SourceFile.at(parity).size,
        seconds=time.perf_counter() - started,
    )


def _are_several(given: Any) -> bool:
    return isinstance(given, list | tuple) or is_folder(as_location(given))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _file_itself(qem: PathLike) -> Path:
    """Return the .qem that a path stands for: the file of a parity file, or the target of a link.

    Replacing a link would leave the file as it was.
    """
    path = as_path(qem)
    path = path.with_suffix("") if path.name.endswith(f".qem{ENDING}") else path
    return Path(os.path.realpath(path)) if os.path.islink(path) else path
