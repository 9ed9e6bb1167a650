"""Telling an acquisition that is still being written from one that was aborted."""

import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from qem_dask.errors import IncompleteSourceError, StillBeingWrittenError
from qem_dask.sources import family_of
from qem_dask.sources.hdf5.dectris import shard_stem
from qem_dask.storage import system
from qem_dask.storage.files import names_starting

# A detector finishes a shard every few seconds, and a share may show that up to a minute late.
_RECENT_SECONDS = 120
# What follows the stem in the name of a shard or a companion. A file in transit has a further ending.
_PART = re.compile(
    r"(_master|_data_\d+|_em_metadata|_meta|_x\d+_y\d+|[_-]*\d+(?=\.(?i:mib)))?(\.(?!qem\b)\w+)+"
)


def stem_of(source: Path) -> str:
    return shard_stem(source) or family_of(source).stem(source)


def is_part(name: str, stem: str) -> bool:
    """Tell by its name alone whether a file belongs to a scan.

    A half-written master cannot list its files.
    """
    name = name.removeprefix(".")  # as rsync hides what it is copying
    return (
        name.startswith(stem) and bool(_PART.fullmatch(name, len(stem))) and ".qem" not in name[len(stem) :]
    )


def parts_of(source: Path) -> list[Path]:
    """List the files that are named like a source's, or that lie in it if it is a store."""
    with suppress(OSError):
        if os.path.isdir(source):
            return [source, *sorted(source.rglob("*"))]
        stem = stem_of(source)
        names = [name for start in (f".{stem}", stem) for name in names_starting(source.parent, start)]
        return [source.with_name(name) for name in names if is_part(name, stem)]
    return []


def writer_of(paths: Iterable[Path]) -> str | None:
    """Say which of these files is open for writing. Where the kernel will not tell, ask the processes."""
    unknown = {}
    for path in paths:
        is_open = system.is_open_for_writing(path)
        if is_open or (is_open is None and os.path.isfile(path) and system.is_locked_by_a_writer(path)):
            return f"a program has {path} open for writing"
        if is_open is None:
            with suppress(OSError):
                unknown[_identity(path)] = path
    for process in psutil.process_iter(["name", "open_files"]) if unknown else ():
        # Only Linux tells a reader from a writer.
        usual_mode = "r" if process.pid == os.getpid() else "w"
        for file in process.info["open_files"] or ():
            with suppress(OSError):
                if getattr(file, "mode", usual_mode) != "r" and (opened := unknown.get(_identity(file.path))):
                    return f"{process.info['name']} has {opened} open for writing"
    return None


def _identity(path: Path | str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _recent_change(paths: Iterable[Path]) -> str | None:
    ages = []
    for path in paths:
        with suppress(OSError):
            ages.append((abs(time.time() - path.stat().st_mtime), path.name))
    age, name = min(ages, default=(_RECENT_SECONDS, ""))
    return f"{name} changed {age:.0f} s ago" if age < _RECENT_SECONDS else None


def explained(source: Path, error: Exception) -> Exception:
    """Turn an error about an incomplete source into `StillBeingWrittenError`, if the source shows signs of
    that.
    """
    if isinstance(error, IncompleteSourceError):
        parts = parts_of(source)
        if sign := _recent_change(parts) or writer_of(parts):
            return still_being_written(source, sign, error.args)
    return error


def still_being_written(source: Path, sign: str, found: Sequence[str] = ()) -> StillBeingWrittenError:
    """Make the error.

    `found` is what opening the source showed, without advice that would lose later frames.
    """
    return StillBeingWrittenError(
        f"{source} is still being written: {sign}. Run again once it is finished.",
        *(["As it is now:", *found] if found else []),
    )
