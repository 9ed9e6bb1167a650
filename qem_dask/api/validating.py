"""`validate`: checking files without their originals."""

from collections.abc import Sequence
from typing import Any

from qem_dask.api.options import with_shared_options
from qem_dask.archive.finding import ArchivedFile, archived_files, are_several, as_list
from qem_dask.archive.scrubbing import scrub
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import start_run
from qem_dask.reports import (
    BatchReport,
    ValidationReport,
)
from qem_dask.storage.files import PathLike, as_location


@with_shared_options
def validate(
    qem: PathLike | Sequence[PathLike],
    *,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ValidationReport | BatchReport[ValidationReport]:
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
    ValidationReport or BatchReport
        A folder or a list gives a `BatchReport`, which lists failures instead of raising them.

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
    places = list(map(as_location, as_list(qem)))
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if are_several(qem):
            return run_batch(run, archived_files(places), scrub)
        return scrub(run, ArchivedFile(places[0], was_named=True))
