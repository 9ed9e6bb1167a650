"""Opening what a user gives as the original of a copy: a file or an array."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from qem_dask.errors import SourceError, UsageError
from qem_dask.execution import active_client
from qem_dask.format.envelope import MAGIC
from qem_dask.metadata.selection import Selection, ShapeMismatchError, recorded_selection
from qem_dask.scan import Scan
from qem_dask.sources import open_source
from qem_dask.sources.arrays import open_array
from qem_dask.sources.qem import open_header
from qem_dask.sources.source import Source
from qem_dask.storage.files import starts_with
from qem_dask.storage.paths import PathLike, as_path


def is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def file_behind(array: Any) -> object:
    """Return the path that a memory map or an array of h5py, Zarr or xarray reads from, or else None."""
    store, encoding = getattr(array, "store", None), getattr(array, "encoding", None)
    candidates = (
        getattr(getattr(array, "file", array), "filename", None),
        getattr(store, "root", getattr(store, "path", None)),
        encoding.get("source") if isinstance(encoding, dict) else None,
    )
    return next((each for each in candidates if is_path(each) and os.path.exists(each)), None)


def open_original(source: Any, selection: Selection, client: Any) -> Source:
    if is_path(source) and starts_with(as_path(source), MAGIC):
        raise SourceError(f"{as_path(source)} is a .qem already. To rewrite it, use export.")
    return _open_source(source, selection, client)


def _open_source(source: Any, selection: Selection, client: Any) -> Source:
    if is_path(source):
        return open_source(as_path(source), selection)
    if isinstance(source, Scan):
        raise UsageError(
            f"As an array, the scan of {source.path} would lose its mask and calibration. "
            "Pass that path, or use scan.save."
        )
    # A Dask array is computed piece by piece: on the user's cluster if there is one.
    scheduler = client or active_client() or "synchronous"
    return open_array(source, selection, lambda piece: piece.compute(scheduler=scheduler))


def source_of(
    path: Path, source: Any, client: Any = None, dataset: str | None = None, channel: str | int | None = None
) -> Source:
    """The source, opened as it was when `path` was converted."""
    selection = recorded_selection(open_header(path), path)
    selection = replace(
        selection,
        dataset=dataset or selection.dataset,
        channel=selection.channel if channel is None else channel,
        is_recorded=dataset is None and channel is None,
    )
    try:
        return _open_source(
            source,
            selection
            if is_path(source)
            else replace(selection, dataset=None, mask=None, channel=_series_channel(source, selection)),
            client,
        )
    except ShapeMismatchError as error:
        raise error.against(path) from None


def _series_channel(array: Any, selection: Selection) -> str | int | None:
    """An array that stands for a file's scan has no channels, though the file had."""
    has_channels = getattr(array, "ndim", 0) > 4 or "channel" in (selection.axes or "")
    return selection.channel if has_channels else None
