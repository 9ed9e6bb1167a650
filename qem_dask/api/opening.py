"""`open`, `load`, `info`, and the reader that HyperSpy calls. None of them starts a Dask cluster."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from numpy.typing import ArrayLike

from qem_dask.analysis.loading import load_scans
from qem_dask.analysis.summary import describe
from qem_dask.api.options import with_shared_options
from qem_dask.api.scan import Scan
from qem_dask.api.series import Series
from qem_dask.archive.series import warn_of_missing_parts, with_their_series
from qem_dask.backends import check_backend_name
from qem_dask.errors import UsageError
from qem_dask.exports.handoffs import signal_dictionary
from qem_dask.metadata.selection import AxesLike, ScanShapeLike, Selection, parse_selection
from qem_dask.sources import open_source
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.parts import named_series
from qem_dask.sources.qem import BodyReader, open_header, open_qem
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, as_location
from qem_dask.storage.urls import Url
from qem_dask.util.text import warn_user


@overload
def open(path: PathLike, **options: Any) -> Scan: ...
@overload
def open(path: list[Any] | tuple[Any, ...], **options: Any) -> Series: ...
@with_shared_options  # type: ignore[misc]  # the overloads leave the options to this signature
def open(
    path: PathLike | Sequence[PathLike],
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | ArrayLike | None = None,
    allow_incomplete: bool = False,
    skip_frames: int = 0,
    keep_hot_pixels: bool = False,
    backend: str = "auto",
) -> Scan | Series:
    """Open a .qem or a source, reading frames only when they are needed.

    Reductions run on the active Dask cluster, if there is one.

    Parameters
    ----------
    path
        A file, a list of them, or a folder with the parts of one series. A .qem or a folder may be a URL.

    Returns
    -------
    Scan or Series
        The scan, which reads from the file for each request. A list, a folder or a source that holds several
        scans gives a series.

    Examples
    --------
    >>> scan = qem_dask.open("scans/standard.qem")
    >>> scan.virtual_image(scan.disk(*scan.find_disk())).shape
    (64, 64)
    """
    check_backend_name(backend)
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask, skip_frames)
    scans = [Scan(source, backend, None, keep_hot_pixels) for source in _open_each(path, selection)]
    return Series(scans) if _is_list(path) or len(scans) > 1 else scans[0]


@overload
def load(path: PathLike, **options: Any) -> Scan: ...
@overload
def load(path: list[Any] | tuple[Any, ...], **options: Any) -> Series: ...
@with_shared_options  # type: ignore[misc]  # the overloads leave the options to this signature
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
    skip_frames: int = 0,
    keep_hot_pixels: bool = False,
    backend: str = "auto",
) -> Scan | Series:
    """Load a .qem or a source, still encoded, into GPU memory, or into host memory without a GPU.

    The scan goes to CuPy's current GPU, if there is one. In a forked child, such a scan reads from its file.

    Parameters
    ----------
    path
        As in `open`. A series is refused at once if its scans cannot all fit.
    mirrors
        Copies of any of the .qem files on other disks or at URLs, which share the reading.

    Returns
    -------
    Scan or Series
        As `open` does. Closing a scan frees its memory.

    Examples
    --------
    >>> with qem_dask.load("scans/standard.qem") as scan:
    ...     scan.mean_pattern().shape
    (192, 192)
    """
    check_backend_name(backend)
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, mask, skip_frames)
    sources = _open_each(path, selection)
    if not sources:
        return Series()
    if mirrors and not any(isinstance(source, EncodedSource) for source in sources):
        raise UsageError(f"mirrors are copies of a .qem, and {sources[0].name} is a source. Leave them out.")
    others = map(as_location, [mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors)
    residents = load_scans(sources, backend, [BodyReader(other, open_header(other)) for other in others])
    scans = [
        Scan(source, backend, resident, keep_hot_pixels)
        for source, resident in zip(sources, residents, strict=True)
    ]
    return Series(scans) if _is_list(path) or len(scans) > 1 else scans[0]


@with_shared_options
def info(
    path: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    allow_incomplete: bool = False,
    skip_frames: int = 0,
) -> dict[str, Any]:
    """Show a scan's shape, calibration and specimen.

    The counts are not checked. Frames are read only where the scan's shape had to be guessed: then a sample
    of them tests the guess.

    Parameters
    ----------
    path
        A .qem or an original. Of a source or a folder with a series, the first scan is shown.

    Returns
    -------
    dict
        Plain JSON values, such as `shape`, `dtype`, `calibration`, `acquired`, `sample` and `notes`. The
        reference of the command line lists them all.

    Examples
    --------
    >>> facts = qem_dask.info("scans/standard.qem")
    >>> facts["shape"], facts["dtype"]
    ([64, 64, 192, 192], 'uint16')
    """
    selection = parse_selection(scan_shape, axes, dataset, channel, allow_incomplete, None, skip_frames)
    place = as_location(path)
    if series := named_series(place):
        place = series.files[0]
    source = _open_with_warnings(place, replace(selection, as_series=channel is None))
    facts = describe(source)
    if source.series:
        return facts | {"left_out": facts["left_out"][1:]}  # converting it takes the other scans too
    return with_their_series({place: facts})[0]


def open_one(path: PathLike, selection: Selection, backend: str, keep_hot_pixels: bool = False) -> Scan:
    """Open a scan for work that cannot take a series. A source with several asks for --channel."""
    check_backend_name(backend)
    return Scan(_open_with_warnings(as_location(path), selection), backend, None, keep_hot_pixels)


def _is_list(path: object) -> bool:
    return isinstance(path, list | tuple)


def _open_each(path: Any, selection: Selection) -> list[Source]:
    """Open every scan that a path, or each path of a list, stands for."""
    if isinstance(path, Iterator | Set):
        raise UsageError("These paths come in no fixed order. Give a list, such as sorted(paths).")
    sources: list[Source] = []
    for given in map(as_location, path if _is_list(path) else [path]):
        parts = named_series(given)
        for place in parts.every_file() if parts else [given]:
            source = _open_with_warnings(place, replace(selection, as_series=selection.channel is None))
            sources += source.series.scans() if source.series else [source]
    warn_of_missing_parts(sources)
    return sources


def _open_with_warnings(place: Path | Url, selection: Selection) -> Source:
    source = open_qem(place, selection) if isinstance(place, Url) else open_source(place, selection)
    for warning in source.warnings:
        warn_user(warning)
    return source


def file_reader(
    filename: PathLike, lazy: bool = False, *, fill: str | None = "zero", **options: Any
) -> list[dict[str, Any]]:
    """Read a scan for HyperSpy, which calls this for `load(path, file_format=qem_dask)`.

    Parameters
    ----------
    filename
        A file, or the URL of a .qem.
    lazy
        Give a Dask array, rather than all counts in memory.
    fill
        What bad pixels hold, as in `Scan.to_dask`.
    options
        Keywords of `open`.

    Returns
    -------
    list of dict
        A signal dictionary for each scan.

    Examples
    --------
    >>> qem_dask.file_reader("scans/standard.qem", lazy=True)[0]["data"].shape
    (64, 64, 192, 192)
    """
    return [
        signal_dictionary(scan._source, scan.to_dask(fill=fill) if lazy else scan._all_filled(fill))
        for scan in open([filename], **options)
    ]
