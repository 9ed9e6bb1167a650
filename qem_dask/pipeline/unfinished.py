"""Telling an acquisition that is still being written from one that was aborted."""

import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from qem_dask.errors import SourceError
from qem_dask.sources import family_of
from qem_dask.sources.hdf5.layouts import shard_stem

if sys.platform == "win32":
    from qem_dask.support import windows

# A detector finishes a shard every few seconds, and a share may show that up to a minute late.
_RECENT_SECONDS = 120
# What follows the stem in the name of a shard or a companion. A file in transit has a further ending.
_PART = re.compile(r"(_master|_data_\d+|_em_metadata|_meta|_x\d+_y\d+)?(\.(?!qem\b)\w+)+")
_SYMPTOMS = re.compile(
    "--allow-incomplete|is missing|truncated|no master|holds no (whole )?frame|changed while"
)
_ADVICE_FOR_THE_ABORTED = re.compile(r" ?If the run was aborted, [^.]*\.( Otherwise)?")


class StillBeingWrittenError(SourceError):
    pass


def stem_of(source: Path) -> str:
    return shard_stem(source) or family_of(source).stem(source)


def is_part(name: str, stem: str) -> bool:
    """By its name alone: a master that is half written cannot say which its files are."""
    name = name.removeprefix(".")  # as rsync hides what it is copying
    return (
        name.startswith(stem) and bool(_PART.fullmatch(name, len(stem))) and ".qem" not in name[len(stem) :]
    )


def parts_of(source: Path) -> list[Path]:
    with suppress(OSError):
        stem = stem_of(source)
        return [source.with_name(name) for name in sorted(os.listdir(source.parent)) if is_part(name, stem)]
    return []


def writer_of(paths: Iterable[Path]) -> str | None:
    """Which program has one of them open for writing, as far as this host and this user can see."""
    if sys.platform == "win32":  # there, psutil cannot tell a writer from a reader
        held = next(filter(windows.is_open_for_writing, paths), None)
        return f"a program has {held.name} open for writing" if held else None
    names = set(map(os.path.realpath, paths))
    for process in psutil.process_iter(["name", "open_files"]):
        for file in process.info["open_files"] or ():
            if file.path in names and getattr(file, "mode", "r") != "r":
                return f"{process.info['name']} has {os.path.basename(file.path)} open for writing"
    return None


def _recent_change(paths: Iterable[Path]) -> str | None:
    ages = []
    for path in paths:
        with suppress(OSError):
            ages.append((abs(time.time() - path.stat().st_mtime), path.name))
    age, name = min(ages, default=(_RECENT_SECONDS, ""))
    return f"{name} changed {age:.0f} s ago" if age < _RECENT_SECONDS else None


def explained(source: Path, error: Exception) -> Exception:
    """The same error, unless the source merely is not all there yet."""
    if isinstance(error, SourceError) and _SYMPTOMS.search(str(error)):
        parts = parts_of(source)
        if sign := _recent_change(parts) or writer_of(parts):
            return still_being_written(source, sign, str(error))
    return error


def still_being_written(source: Path, sign: str, problem: str = "") -> StillBeingWrittenError:
    """`problem` is what opening it has found. Cutting it short now would lose the frames still to come."""
    found = _ADVICE_FOR_THE_ABORTED.sub("", problem).splitlines()
    return StillBeingWrittenError(
        f"{source} is still being written: {sign}. Run again once it is finished.",
        *(["As it is now:", *found] if found else []),
    )
