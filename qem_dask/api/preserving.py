"""`protect`, `repair` and `amend`: the functions that look after archived .qem files."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.api.options import with_shared_options
from qem_dask.archive.amending import Corrections, amend_file
from qem_dask.archive.finding import (
    ArchivedFile,
    archived_files,
    are_several,
    as_list,
    file_itself,
    files_to_change,
    is_folder,
)
from qem_dask.archive.repairing import judging_damage, repair_file
from qem_dask.archive.scrubbing import check_all
from qem_dask.conversion.parity import protect_file
from qem_dask.errors import DamagedFileError, SourceError, UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run, start_run
from qem_dask.format.parity import ENDING, parity_path
from qem_dask.metadata.selection import PairLike, ScanShapeLike, parse_overrides, parse_scan_shape
from qem_dask.reports.archive import AmendmentReport, ProtectionReport, RepairReport
from qem_dask.reports.batch import BatchReport
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import PathLike, SourceFile, as_location, as_path
from qem_dask.storage.readback import forget_cached
from qem_dask.storage.urls import Url
from qem_dask.util.text import listed
from qem_dask.verification.checksums import damaged_ranges, unreadable


@with_shared_options
def protect(
    path: PathLike | Sequence[PathLike], *, progress: bool = True
) -> ProtectionReport | BatchReport[ProtectionReport]:
    """Write the parity with which repair undoes damage.

    Each file gets a NAME.qem.parity, of about 2% of its size. Valid parity stays. A damaged file is refused,
    and keeps the parity that it has.

    Parameters
    ----------
    path
        A .qem, or a folder of them. In Python, also a list of paths.

    Returns
    -------
    ProtectionReport or BatchReport
        A folder or a list gives a `BatchReport`, which lists failures instead of raising them.

    Examples
    --------
    >>> qem_dask.protect("scans/standard.qem").parity.name
    'standard.qem.parity'
    """
    paths = list(map(as_path, as_list(path)))
    with start_run(backend="cpu", progress=progress, local=True) as run:
        if are_several(path):
            return check_all(run, paths, archived_files(paths), _protect_one, command="protect")
        return _protect_one(run, ArchivedFile(paths[0]))


@with_shared_options
def repair(
    qem: PathLike | Sequence[PathLike],
    *,
    copies: PathLike | Sequence[PathLike] | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> RepairReport | BatchReport[RepairReport]:
    """Repair damaged .qem files, from their parity or other copies.

    A file gets its exact bytes back, or else nothing changes.

    Parameters
    ----------
    qem
        The damaged file, or a folder, in which every file is checked. The result is validated before it
        replaces a file. In Python, also a list of paths.
    copies : COPY
        Another copy of the file, or a folder that mirrors `qem`. It may be damaged too, or be at a URL, and
        is only read. In Python, also a list of copies.

    Returns
    -------
    RepairReport or BatchReport
        What was repaired, if anything. A folder or a list gives a `BatchReport`, which lists failures instead
        of raising them.

    Raises
    ------
    DamagedFileError
        If one file was given, and the parity and the copies do not suffice.

    Examples
    --------
    >>> qem_dask.repair("scans/standard.qem").repaired  # this file has no damage
    False
    """
    others = {copy: is_folder(copy) for copy in map(as_location, as_list(copies or []))}
    paths = list(map(as_path, as_list(qem)))
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if not are_several(qem):
            name = paths[0].name.removesuffix(ENDING)
            named = [copy.joinpath(name) if is_mirror else copy for copy, is_mirror in others.items()]
            return repair_file(run, file_itself(paths[0]), named)
        if missing := [copy for copy, is_mirror in others.items() if not (is_mirror or copy.exists())]:
            raise SourceError(f"Cannot find {listed(missing)}. Check the path, and that its disk is mounted.")
        return check_all(run, paths, files_to_change(paths), partial(_repair_one, others), command="repair")


def _repair_one(others: dict[Path | Url, bool], run: Run, file: ArchivedFile) -> RepairReport:
    """Repair a file with those copies that are its own. `others` tells of each whether it is a folder."""
    places = (
        copy.joinpath(*file.below, file.source.name) if is_mirror else copy
        for copy, is_mirror in others.items()
    )
    path, usable = file.path, []
    for copy in (each for each in places if each.name == file.source.name and each.exists()):
        if _hold_other_bodies(path, copy):
            run.warn(f"{copy} cannot help to repair {path}: it has other counts, or another mask or codec.")
        else:
            usable.append(copy)
    return repair_file(run, path, usable)


def _hold_other_bodies(path: Path, copy: Path | Url) -> bool:
    """Tell whether two headers can be read, and show that their files differ."""
    try:
        return open_header(path).digests != open_header(copy).digests
    except (SourceError, DamagedFileError):
        return False


@with_shared_options
def amend(
    qem: PathLike | Sequence[PathLike],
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
) -> AmendmentReport | BatchReport[AmendmentReport]:
    """Correct the shape, calibration, mask or notes of .qem files.

    No source is needed, and no count changes: all are compared before the file is replaced, in one step. The
    file keeps the earlier values, with the date. Any parity is brought up to date.

    Parameters
    ----------
    qem
        The file to correct, or a folder of them. A file that says all this already is skipped. In Python,
        also a list of paths.
    scan_shape : ROWSxCOLS
        Arrange the same frames in another shape. Giving the shape that the file has confirms a guess. In a
        folder, a shape that the source recorded is not changed.
    unmask : FILE
        A .npy file that is non-zero for pixels that were flagged by mistake. In Python, also an array.
    note : TEXT
        Add a note, which `info` shows and `catalog` searches. In Python, also a list of notes.
    dataset_yaml : FILE
        Take the specimen and the calibration from a dataset.yaml of any name. A mistake in it is an error.

    Returns
    -------
    AmendmentReport or BatchReport
        Each value that changed, as it was and as it is now. A folder or a list gives a `BatchReport`, which
        lists failures instead of raising them.

    Examples
    --------
    >>> report = qem_dask.amend("scans/standard.qem", semiangle_mrad=21.4, note="Measured afterwards")
    >>> report.amended, report.notes
    (True, ('Measured afterwards',))
    """
    notes = [] if note is None else as_list(note)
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
    paths = list(map(as_path, as_list(qem)))

    def amend_one(run: Run, file: ArchivedFile) -> AmendmentReport:
        with judging_damage(run, [file.path]):
            return amend_file(run, file.path, corrections._replace(only_if_unrecorded=not file.was_named))

    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if are_several(qem):
            return run_batch(run, files_to_change(paths), amend_one)
        return amend_one(run, ArchivedFile(paths[0], was_named=True))


def _protect_one(run: Run, file: ArchivedFile) -> ProtectionReport:
    file.check()
    assert isinstance(file.source, Path)
    with judging_damage(run, [file.source]):
        return _protected(run, file.source)


def _protected(run: Run, path: Path) -> ProtectionReport:
    started = time.perf_counter()
    parity = parity_path(path)
    forget_cached(path)
    written = protect_file(run.progress, path)
    if not written:  # then nothing has read the file itself
        header = open_header(path)
        with run.progress.task("Checking", path.name, header.encoding) as advance:
            if damaged := damaged_ranges(path, header, advance):
                raise unreadable(path, header, damaged)
    return ProtectionReport(
        path=path,
        parity=parity,
        written=written,
        file_bytes=SourceFile.at(path).size,
        parity_bytes=SourceFile.at(parity).size,
        seconds=time.perf_counter() - started,
    )
