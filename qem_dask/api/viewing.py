"""`view`: finds the scans that the user names, and serves the viewer for them."""

import operator
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from qem_dask.api import opening
from qem_dask.api.options import with_shared_options
from qem_dask.api.scan import Scan
from qem_dask.archive.finding import qem_files
from qem_dask.archive.series import warn_of_missing_parts
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.metadata.selection import AxesLike, ScanShapeLike
from qem_dask.sources import is_folder_of_scans
from qem_dask.sources.parts import named_series, part_at
from qem_dask.sources.qem import is_qem
from qem_dask.storage.files import PathLike, as_location, as_path
from qem_dask.storage.urls import Url
from qem_dask.util.text import counted, warn_user
from qem_dask.viewer.scans import ViewedFile, ViewedScan, ViewedSeries
from qem_dask.viewer.server import opened_in_browser, serving

# With one of these, a file in a folder is opened even if it does not show that it is one scan.
_LAYOUT_OPTIONS = {"scan_shape", "axes", "dataset"}


@with_shared_options
def view(
    paths: PathLike | Scan | Sequence[PathLike | Scan],
    *,
    port: int = 0,
    browser: bool = True,
    scan_shape: ScanShapeLike | None = None,
    axes: AxesLike | None = None,
    dataset: str | None = None,
    channel: str | int | None = None,
    mask: PathLike | None = None,
    allow_incomplete: bool = False,
    skip_frames: int = 0,
    backend: str = "auto",
) -> None:
    """Look through scans in the browser.

    The viewer prints its address, and runs until Ctrl+C.

    Parameters
    ----------
    paths
        A .qem, its URL or an original. Several, or a folder, are a series to step through, as is a source
        with several scans. A folder stands for its .qem files or, if it has none, its acquisitions.
        In Python, also a `Scan`.
    port : N
        The port to listen on, at 127.0.0.1. With 0, any free port.
    browser
        Open the address in the browser.
    mask : FILE
        A .npy file that is non-zero for more pixels to leave out.

    Examples
    --------
    >>> qem_dask.view("scans/standard.qem")  # doctest: +SKIP
    """
    if not 0 <= operator.index(port) < 2**16:
        raise UsageError(f"A port is from 1 to 65535, or 0 for any free one, not {port}.")
    named: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not named:
        raise UsageError("There is nothing to view. Give at least one scan.")
    options = {
        "scan_shape": scan_shape,
        "axes": axes,
        "dataset": dataset,
        "channel": channel,
        "mask": None if mask is None else str(as_path(mask)),
        "allow_incomplete": allow_incomplete or None,
        "skip_frames": skip_frames or None,
    }
    choices = {name: value for name, value in options.items() if value is not None}
    scans = [scan for each in named for scan in _open_scans(each, choices, backend)]
    warn_of_missing_parts([each.scan._source for each in scans])
    with serving(ViewedSeries(scans), port) as address, suppress(KeyboardInterrupt):
        print(f"Viewing {counted(len(scans), 'scan')} at {address}\nPress Ctrl+C to stop.", flush=True)
        with opened_in_browser(address) if browser else nullcontext():
            while True:
                time.sleep(3600)  # Windows cannot interrupt a wait for a lock


def _open_scans(given: PathLike | Scan, choices: dict[str, Any], backend: str) -> list[ViewedScan]:
    """Open a scan, or those of a folder. In a folder, one that cannot be opened does not hide the others."""
    if isinstance(given, Scan):
        return [ViewedScan(given)]
    folder = as_location(given)
    if not (folder.is_folder() if isinstance(folder, Url) else is_folder_of_scans(folder)):
        return _open_series(folder, choices, backend)
    scans: list[ViewedScan] = []
    errors: list[QemError] = []
    problems = _list_folder(folder, choices)
    for path in _in_order(problems):
        try:
            if problem := problems[path]:
                raise SourceError(problem)
            scans += _open_file(path, choices, backend)
        except QemError as error:
            errors.append(error)
    fatal = errors.pop(0) if errors and not scans else None
    for each in errors:
        warn_user(f"One scan is left out. {each}")
    if fatal:
        raise fatal
    if not scans:
        raise UsageError(f"{folder} holds no .qem and no acquisition. Pass another folder, or files by name.")
    return scans


def _open_series(place: Path | Url, choices: dict[str, Any], backend: str) -> list[ViewedScan]:
    """Open a file, or the parts that took the place of NAME.qem."""
    parts = named_series(place)
    return [
        scan for path in (parts.files if parts else [place]) for scan in _open_file(path, choices, backend)
    ]


def _open_file(path: Path | Url, choices: dict[str, Any], backend: str) -> list[ViewedScan]:
    """Open each scan that a file holds."""
    if isinstance(path, Url) or is_qem(path) or "channel" in choices:
        return [ViewedFile(opening.open, path, choices, backend)]
    scans = opening.open([path], backend=backend, **choices)
    channels = [scan._source.facts()["series"] for scan in scans]
    return [
        ViewedFile(opening.open, path, choices | ({"channel": part["name"]} if part else {}), backend, scan)
        for scan, part in zip(scans, channels, strict=True)
    ]


def _list_folder(folder: Path | Url, choices: dict[str, Any]) -> dict[Path | Url, str | None]:
    """List a folder's scans and possible scans, each with the reason for not opening it, if any."""
    listed = qem_files([folder])
    if isinstance(folder, Url) or not all(each.problem for each in listed):
        return {each.source: each.problem for each in listed}
    from qem_dask.conversion.folders import list_items

    problems: dict[Path | Url, str | None] = {}
    for item in list_items([folder], None, may_be_empty=True):
        if item.is_scan or choices.keys() & _LAYOUT_OPTIONS:
            problems[item.source] = None
        else:
            problems[item.source] = (
                f"{item.source} does not show that it is one scan, so give it by name. {item.problem}"
            )
    return problems


def _in_order(paths: Iterable[Path | Url]) -> list[Path | Url]:
    """Sort files by name, but keep the parts of each series together and in its order."""
    groups = defaultdict[object, list[tuple[int, Path | Url]]](list)
    for path in sorted(paths, key=_natural_order):
        part = part_at(path)
        groups[(path.parent, part.series_id) if part else path].append((part.index if part else 0, path))
    return [path for group in groups.values() for _, path in sorted(group, key=operator.itemgetter(0))]


def _natural_order(path: Path | Url) -> list[list[str | int]]:
    """Return a sort key that puts scan2 before scan10, whatever their case."""
    return [
        [
            int(piece) if index % 2 else piece.casefold()
            for index, piece in enumerate(re.split(r"(\d+)", part))
        ]
        for part in Path(str(path)).parts
    ]
