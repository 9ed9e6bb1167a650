"""Where frames come from, and what is known about them.

A module or folder here that defines `FAMILY` is one kind of file that a scan can be opened from.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from qem_dask.sources.options import Selection
from qem_dask.sources.source import Source
from qem_dask.support import plugins


class Found(NamedTuple):
    """A file of a folder that is a scan, or looks like one."""

    path: Path
    problem: str | None = None  # why it is not converted
    is_scan: bool = True  # then a problem fails the run


class Family(NamedTuple):
    rank: int  # the lowest that claims a file gets it
    claims: Callable[[Path], bool]
    open: Callable[[Path, Selection], Source]
    find: Callable[[list[Path]], Iterable[Found]] = lambda paths: ()  # among the files of one folder
    stem: Callable[[Path], str] = attrgetter("stem")  # of a copy's name
    # For a library that may crash: the steps of opening a file in the scout, and of reading it if told to.
    rehearse: Callable[[Path, Selection, bool], Iterable[None]] = lambda path, selection, with_frames: ()


def families() -> list[Family]:
    return sorted(plugins(__name__, "FAMILY"), key=attrgetter("rank"))


def family_of(path: Path) -> Family:
    return next(family for family in families() if family.claims(path))


def open_source(path: Path, selection: Selection) -> Source:
    return replace(family_of(path).open(path, selection), opener=partial(open_source, path, selection))
