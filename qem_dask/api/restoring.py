"""`restore`: giving back the files that were converted."""

from typing import Any

from qem_dask.api.options import with_shared_options
from qem_dask.archive.finding import is_folder
from qem_dask.archive.repairing import judging_damage
from qem_dask.archive.restoring import Tree
from qem_dask.execution.run import start_run
from qem_dask.exports.restoring import restore_files
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.restoring import RestoreReport
from qem_dask.sources.parts import named_series
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import PathLike, as_location, as_path


@with_shared_options
def restore(
    qem: PathLike,
    folder: PathLike,
    *,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> RestoreReport | BatchReport[RestoreReport]:
    """Give back the originals of a .qem, or a whole folder.

    The files get their own names, once they have been read back and compared. The report says which came back
    byte for byte, and which with the same contents.

    Parameters
    ----------
    qem
        A .qem or a folder, on a disk or at a URL. Any part of a series stands for all the parts. A folder
        gives its whole tree, other files too. A failure stops nothing else, and a second run resumes.
    folder
        Where the originals go. Nothing in the folder is replaced.

    Returns
    -------
    RestoreReport or BatchReport
        Its `output` is the master, and `lacks` says what the files do not have of the originals. A folder
        gives a `BatchReport`, which lists failures instead of raising them.

    Examples
    --------
    >>> qem_dask.restore("scans/standard.qem", "originals").output.name
    'standard_master.h5'
    >>> _ = qem_dask.convert("scans", "archive", copy_other_files=True)
    >>> qem_dask.restore("archive", "everything").failures
    ()
    """
    place, target = as_location(qem), as_path(folder)
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        if not is_folder(place):
            series = named_series(place)
            files = series.files if series else [place]
            with judging_damage(run, files):
                return restore_files(run, files[0], open_header(files[0]), target)
        return Tree.of(place, target).restore(run)
