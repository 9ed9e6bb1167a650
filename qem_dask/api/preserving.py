"""`protect`, `repair` and `amend`: the functions that look after archived .qem files."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.api.options import with_shared_options
from qem_dask.archive.amending import Corrections, amend_file
from qem_dask.archive.finding import ArchivedFile, archived_files, are_several, as_list
from qem_dask.archive.repairing import repair_file
from qem_dask.conversion.parity import protect_file
from qem_dask.errors import UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run, start_run
from qem_dask.format.parity import ENDING, parity_path
from qem_dask.metadata.selection import PairLike, ScanShapeLike, parse_overrides, parse_scan_shape
from qem_dask.reports import (
    AmendmentReport,
    BatchReport,
    ProtectionReport,
    RepairReport,
)
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import PathLike, SourceFile, as_path
from qem_dask.storage.readback import forget_cached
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
            return run_batch(run, archived_files(paths), _protect_one)
        return _protect_one(run, ArchivedFile(paths[0]))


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
    others = [as_path(copy) for copy in as_list(copies or [])]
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
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        return amend_file(run, _file_itself(qem), corrections)


def _protect_one(run: Run, file: ArchivedFile) -> ProtectionReport:
    file.check()
    path = file.source
    assert isinstance(path, Path)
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


def _file_itself(qem: PathLike) -> Path:
    """Return the .qem that a path stands for: the file of a parity file, or the target of a link.

    Replacing a link would leave the file as it was.
    """
    path = as_path(qem)
    path = path.with_suffix("") if path.name.endswith(f".qem{ENDING}") else path
    return Path(os.path.realpath(path)) if os.path.islink(path) else path
