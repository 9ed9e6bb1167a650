"""`catalog`. It has a module of its own, so that listing files imports no Dask."""

import os
from collections.abc import Sequence

from qem_dask.api.options import with_shared_options
from qem_dask.archive.catalog import DateLike, Query, list_archive
from qem_dask.reports.archive import CatalogReport
from qem_dask.storage.files import PathLike, as_location
from qem_dask.util.progress import Progress


@with_shared_options
def catalog(
    paths: PathLike | Sequence[PathLike],
    *,
    match: str | None = None,
    since: DateLike | None = None,
    until: DateLike | None = None,
    progress: bool = True,
) -> CatalogReport:
    """List and search the .qem files below folders.

    Only headers are read. A file that cannot be read is listed as a failure, and does not stop the listing.

    Parameters
    ----------
    paths
        Folders, .qem files or URLs.
    match : TEXT
        Keep the files that have this text, in any letter case, in any of these: their path below `paths`,
        their specimen, their notes, their source's format, or the names of their embedded files.
    since : DATE
        Keep the files acquired on or after this date, by the microscope's clock: 2026-03-31, 2026-03 or 2026.
        Files without a date are left out, and counted.
    until : DATE
        Keep the files acquired on or before this date. A month or a year includes all its days.

    Returns
    -------
    CatalogReport
        What `info` gives for each file, and the failures.

    Examples
    --------
    >>> [facts["shape"] for facts in qem_dask.catalog("scans", match="standard").files]
    [[64, 64, 192, 192]]
    """
    query = Query.parse(match, since, until)
    places = list(map(as_location, [paths] if isinstance(paths, str | os.PathLike) else paths))
    with Progress(progress) as bars:
        return list_archive(places, query, bars)
