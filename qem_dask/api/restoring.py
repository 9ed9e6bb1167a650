"""`restore`: giving back the files that were converted."""

import time
from dataclasses import replace
from typing import Any

from qem_dask.api.options import with_shared_options
from qem_dask.execution.run import start_run
from qem_dask.exports.restoring import restore_files
from qem_dask.reports import ExportReport
from qem_dask.sources.parts import named_series
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import PathLike, as_path


@with_shared_options
def restore(
    qem: PathLike,
    folder: PathLike,
    *,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ExportReport:
    """Give back the files that a .qem was converted from.

    The files get their own names, once every count has been read back and compared.

    Parameters
    ----------
    qem
        The file whose originals are wanted. Any part of a series, or its folder, stands for all the parts.
    folder
        Where the originals go. Nothing in the folder is replaced.

    Returns
    -------
    ExportReport
        Its `output` is the master, and `lacks` says what the files do not have of the originals.

    Examples
    --------
    >>> qem_dask.restore("scans/standard.qem", "originals").output.name
    'standard_master.h5'
    """
    started = time.perf_counter()
    series = named_series(as_path(qem))
    path = series.files[0] if series else as_path(qem)
    target = as_path(folder)
    header = open_header(path)
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        report = restore_files(run, path, header, target)
    return replace(report, seconds=time.perf_counter() - started)
