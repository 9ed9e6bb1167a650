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
from qem_dask.metadata.selection import AxesLike, ScanShapeLike, Selection, parse_selection
from qem_dask.scan import Scan
from qem_dask.sources import open_source
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import BodyReader, open_header, open_qem
from qem_dask.sources.source import Source
from qem_dask.storage.paths import PathLike, as_location, as_path
from qem_dask.storage.urls import Url
from qem_dask.util.text import warn_user


def open(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    keep_hot_pixels: bool = False,
    backend: str = "auto",
) -> Scan:
    """Open a .qem or a source lazily. Reductions run on the active Dask cluster.

    Parameters
    ----------
    path
        A file, or the address of a .qem.
    scan_shape, axes, dataset, channel, allow_incomplete
        For a source, as in `convert`.
    mask
        Flags more pixels: an array, or a .npy file, that is true for each.
    keep_hot_pixels
        Do not search for hot pixels, so that only flagged ones stay out of images and hand-offs.
    backend
        What decodes the counts, such as "cpu" or "cuda".

    Returns
    -------
    A `Scan`. No frame has been read yet.

    Examples
    --------
    >>> scan = qem_dask.open("scan.qem")
    >>> bright_field = scan.virtual_image(scan.disk(*scan.find_disk()))
    """
    check_backend_name(backend)
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask)
    return Scan(_opened(path, selection), backend, None, keep_hot_pixels)


class _LoadOptions(TypedDict, total=False):
    mirrors: Sequence[PathLike]
    scan_shape: ScanShapeLike | None
    axes: AxesLike | None
    dataset: str | None
    channel: str | int | None
    mask: PathLike | ArrayLike | None
    allow_incomplete: bool
    keep_hot_pixels: bool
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
    keep_hot_pixels: bool = False,
    backend: str = "auto",
) -> Scan | list[Scan]:
    """Hold a .qem or a source encoded in GPU memory, or in host memory without a GPU.

    Parameters
    ----------
    path
        A file, or a list of them. A list is refused at once if they cannot all fit.
    mirrors
        Copies of any of the .qem files on other disks, which share the reading.
    scan_shape, axes, dataset, channel, mask, allow_incomplete, keep_hot_pixels, backend
        As in `open`.

    Returns
    -------
    A `Scan`, or a list of them for a list of paths.

    Examples
    --------
    >>> with qem_dask.load("scan.qem") as scan:
    ...     phase = scan.integrated_dpc()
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
    scans = [
        Scan(source, backend, resident, keep_hot_pixels)
        for source, resident in zip(sources, residents, strict=True)
    ]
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


def file_reader(
    filename: PathLike, lazy: bool = False, *, fill: str | None = "zero", **options: Any
) -> list[dict[str, Any]]:
    """Read a scan for HyperSpy.

    Parameters
    ----------
    filename
        What `open` takes.
    lazy
        Give a Dask array, rather than all counts in memory.
    fill
        What bad pixels hold, as in `Scan.to_dask`.
    options
        Keywords of `open`.

    Returns
    -------
    A list of one signal dictionary.

    Examples
    --------
    >>> signal = hyperspy.api.load("scan.qem", lazy=True, file_format=qem_dask)
    """
    scan = open(filename, **options)
    return [signal_dictionary(scan._source, scan.to_dask(fill=fill) if lazy else scan._all_filled(fill))]
