"""open, load, info, and the reader that HyperSpy calls. They start no Dask cluster."""

import os
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, cast, overload

from numpy.typing import ArrayLike

from qem_dask.analysis.loading import load_scans
from qem_dask.analysis.summary import describe
from qem_dask.backends import check_backend_name
from qem_dask.errors import UsageError
from qem_dask.exports.handoffs import signal_dictionary
from qem_dask.scan import Scan
from qem_dask.sources import open_source
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.options import (
    AxesLike,
    PathLike,
    ScanShapeLike,
    Selection,
    as_location,
    as_path,
    parse_selection,
)
from qem_dask.sources.qem import BodyReader, open_header, open_qem
from qem_dask.sources.source import Source
from qem_dask.support.remote import Url
from qem_dask.support.text import warn_user


def open(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    backend: str = "auto",
) -> Scan:
    """Open a .qem or a source lazily. Reductions run on the active Dask cluster.

    `mask` flags more pixels. The other keywords before `backend` are for a source, as in `convert`.
    """
    check_backend_name(backend)
    return Scan(
        _opened(
            path,
            parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask),
        ),
        backend,
    )


class _LoadOptions(TypedDict, total=False):
    mirrors: Sequence[PathLike]
    scan_shape: ScanShapeLike | None
    axes: AxesLike | None
    dataset: str | None
    channel: str | int | None
    mask: PathLike | ArrayLike | None
    allow_incomplete: bool
    backend: str


@overload
def load(path: PathLike, **options: Unpack[_LoadOptions]) -> Scan: ...
@overload
def load(path: list[Any] | tuple[Any, ...], **options: Unpack[_LoadOptions]) -> list[Scan]: ...
def load(
    path: PathLike | Sequence[PathLike],
    *,
    mirrors: Sequence[PathLike] = (),
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    backend: str = "auto",
) -> Scan | list[Scan]:
    """Hold a .qem or a source encoded in GPU memory, or in host memory without a GPU.

    A list of paths gives a list of scans, and is refused at once if they cannot all fit.
    `mirrors` are copies of any of the .qem files on other disks, which share the reading.
    """
    check_backend_name(backend)
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask)
    is_list = isinstance(path, list | tuple)
    sources = [_opened(each, selection) for each in cast(Any, path if is_list else [path])]
    if not sources:
        return []
    if mirrors and not any(isinstance(source, EncodedSource) for source in sources):
        raise UsageError(f"mirrors are copies of a .qem, and {sources[0].name} is a source. Leave them out.")
    others = map(as_path, [mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors)
    residents = load_scans(sources, backend, [BodyReader(other, open_header(other)) for other in others])
    scans = [Scan(source, backend, resident) for source, resident in zip(sources, residents, strict=True)]
    return scans if is_list else scans[0]


def info(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    allow_incomplete: bool = False,
) -> dict[str, Any]:
    """Facts about a .qem or a source, as plain JSON values. No frame is read."""
    return describe(
        _opened(
            path,
            parse_selection(scan_shape, axes, dataset, channel, allow_incomplete),
        )
    )


def _opened(path: PathLike, selection: Selection) -> Source:
    place = as_location(path)
    source = open_qem(place, selection) if isinstance(place, Url) else open_source(place, selection)
    for warning in source.warnings:
        warn_user(warning)
    return source


def file_reader(filename: PathLike, lazy: bool = False, **options: Any) -> list[dict[str, Any]]:
    """For `hs.load(path, file_format=qem_dask)`. `options` are those of `qem_dask.open`."""
    scan = open(filename, **options)
    return [signal_dictionary(scan._source, scan.to_dask() if lazy else scan[...])]
