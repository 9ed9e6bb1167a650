"""view."""

import operator
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from qem_dask.api import opening
from qem_dask.archive.finding import qem_files
from qem_dask.errors import DamagedFileError, SourceError, UsageError
from qem_dask.scan import Scan
from qem_dask.sources import is_folder_of_scans
from qem_dask.sources.options import AxesLike, PathLike, ScanShapeLike, as_path
from qem_dask.support.remote import is_url
from qem_dask.support.text import counted, warn_user
from qem_dask.viewer.series import Series, Subject
from qem_dask.viewer.server import opened_in_browser, serving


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
    backend: str = "auto",
) -> None:
    """Show a scan, or a series of them, in the browser. It prints its address, and runs until interrupted.

    A folder stands for its .qem files or, if it has none, its acquisitions. Port 0 is any free one.
    The keywords after `browser` are those of `open`, for each path; `mask` is a .npy file.
    """
    if not 0 <= operator.index(port) < 2**16:
        raise UsageError(f"A port is from 1 to 65535, or 0 for any free one, not {port}.")
    named: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not named:
        raise UsageError("There is nothing to view. Give at least one scan.")
    choices = {"scan_shape": scan_shape, "axes": axes, "dataset": dataset, "channel": channel}
    choices |= {
        "mask": None if mask is None else str(as_path(mask)),
        "allow_incomplete": allow_incomplete or None,
    }
    made = {name: value for name, value in choices.items() if value is not None}
    subjects = [subject for each in named for subject in _subjects_in(each, made, backend)]
    with serving(Series(subjects), port) as address, suppress(KeyboardInterrupt):
        print(f"Viewing {counted(len(subjects), 'scan')} at {address}\nPress Ctrl+C to stop.", flush=True)
        with opened_in_browser(address) if browser else nullcontext():
            while True:
                time.sleep(3600)  # Windows cannot interrupt a wait for a lock


def _subjects_in(given: PathLike | Scan, choices: dict[str, Any], backend: str) -> list[Subject]:
    """In a folder, one scan that is damaged or still being written does not hide the others."""
    if isinstance(given, Scan) or is_url(given) or not is_folder_of_scans(folder := as_path(given)):
        return [_subject(given, choices, backend)]
    subjects, errors = [], []
    for path in _scans_in(folder):
        try:
            subjects.append(_subject(path, choices, backend))
        except (SourceError, DamagedFileError) as error:
            errors.append(error)
    if not subjects:
        raise errors[0]
    for each in errors:
        warn_user(f"One scan is left out. {each}")
    return subjects


def _scans_in(folder: Path) -> Sequence[PathLike]:
    if copies := [str(each.place) for each in qem_files([folder]) if not each.problem]:
        return copies
    from qem_dask.pipeline.folders import list_items  # it imports distributed, which is slow

    scans = [item.source for item in list_items([folder], None, may_be_empty=True) if item.is_scan]
    if not scans:
        raise UsageError(f"{folder} holds no .qem and no acquisition. Pass another folder, or files by name.")
    return scans


def _subject(given: PathLike | Scan, choices: dict[str, Any], backend: str) -> Subject:
    if isinstance(given, Scan):
        return Subject(given)
    scan = opening.open(given, backend=backend, **choices)
    arguments = [repr(scan._source.name), *(f"{name}={value!r}" for name, value in choices.items())]
    return Subject(scan, f"qem_dask.open({', '.join(arguments)})")
