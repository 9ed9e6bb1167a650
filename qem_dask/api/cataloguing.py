"""catalog. Like info, it starts no Dask cluster."""

import os
from collections.abc import Sequence

from qem_dask.archive.catalog import DateLike, Query, list_archive
from qem_dask.reports import CatalogReport
from qem_dask.storage.paths import PathLike, as_location
from qem_dask.util.progress import Progress


def catalog(
    paths: PathLike | Sequence[PathLike],
    *,
    match: str | None = None,
    since: DateLike | None = None,
    until: DateLike | None = None,
    progress: bool = True,
) -> CatalogReport:
    """List the .qem files below folders or URLs, with what `info` gives for each. Only headers are read.

    `match` is text to find, in any letter case, in a file's name, folders, specimen or notes. `since` and
    `until` are dates of acquisition, both included. Files that cannot be read are listed as failures.
    """
    query = Query.parse(match, since, until)
    places = list(map(as_location, [paths] if isinstance(paths, str | os.PathLike) else paths))
    with Progress(progress, in_bytes=False) as bars:
        return list_archive(places, query, bars)
