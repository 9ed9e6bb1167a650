"""open, load and info. They start no Dask cluster."""

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.backends.choice import check_backend_name, choose_backend, get_backend
from qem_dask.errors import UsageError
from qem_dask.reading.file import BodyReader, open_header
from qem_dask.reading.loading import load_file, load_source
from qem_dask.reading.opened import Opened, open_any
from qem_dask.scan import Scan
from qem_dask.sources.options import PathLike, ScanShapeLike, Selection, as_path, parse_scan_shape
from qem_dask.sources.source import Source
from qem_dask.summary import describe
from qem_dask.text import warn_user


def open(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    backend: str = "auto",
) -> Scan:
    """Open a .qem or an HDF5 source lazily. Reductions run on the active Dask cluster.

    The keywords before `backend` are for a source, and are those of `convert`.
    """
    check_backend_name(backend)
    return Scan(
        _opened(path, Selection(parse_scan_shape(scan_shape), dataset, channel, allow_incomplete, mask)),
        backend,
    )


def load(
    path: PathLike,
    *,
    mirrors: Sequence[PathLike] = (),
    scan_shape: ScanShapeLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    backend: str = "auto",
) -> Scan:
    """Hold a .qem or an HDF5 source encoded in GPU memory, or in host memory without a GPU.

    `mirrors` are copies of a .qem on other disks, which share the reading.
    """
    opened = _opened(path, Selection(parse_scan_shape(scan_shape), dataset, channel, allow_incomplete, mask))
    if warning := choose_backend(backend).warning:
        warn_user(warning)
    if isinstance(opened.content, Source):
        if mirrors:
            raise UsageError(f"mirrors are copies of a .qem, and {opened.path} is a source. Leave them out.")
        resident = load_source(get_backend(backend), opened.content)
        opened.description(resident.encoding)  # packs the master now, so that saving needs no source
        return Scan(opened, backend, resident)
    others = [
        as_path(mirror) for mirror in ([mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors)
    ]
    copies = [
        BodyReader.of(opened.path, opened.content),
        *(BodyReader.of(other, open_header(other)) for other in others),
    ]
    return Scan(opened, backend, load_file(get_backend(backend), copies))


def info(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    allow_incomplete: bool = False,
) -> dict[str, Any]:
    """Facts about a .qem or a source, as plain JSON values. No frame is read."""
    return describe(
        _opened(path, Selection(parse_scan_shape(scan_shape), dataset, channel, allow_incomplete))
    )


def _opened(path: PathLike, selection: Selection) -> Opened:
    opened = open_any(path, selection)
    if isinstance(opened.content, Source):
        for warning in opened.content.warnings:
            warn_user(warning)
    elif opened.content.has_lost_markers:
        warn_user(
            f"{opened.path} was rewritten by another program, or by a later qem_dask. "
            "Flagged pixels that held 4,294,967,295 in its source read as 0."
        )
    return opened
