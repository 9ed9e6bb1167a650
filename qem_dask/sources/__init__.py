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


class Family(NamedTuple):
    rank: int  # the lowest that claims a file gets it
    claims: Callable[[Path], bool]
    open: Callable[[Path, Selection], Source]
    # Among the files of one folder: each scan to convert, with the reason if it cannot be.
    find: Callable[[list[Path]], Iterable[tuple[Path, str | None]]] = lambda paths: ()
    stem: Callable[[Path], str] = attrgetter("stem")  # of a copy's name


def families() -> list[Family]:
    return sorted(plugins(__name__, "FAMILY"), key=attrgetter("rank"))


def family_of(path: Path) -> Family:
    return next(family for family in families() if family.claims(path))


def open_source(path: Path, selection: Selection) -> Source:
    return replace(family_of(path).open(path, selection), opener=partial(open_source, path, selection))
