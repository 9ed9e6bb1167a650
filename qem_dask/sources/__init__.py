"""Where frames come from, and what is known about them.

A module or folder here that defines `FAMILY` is one kind of file that a scan can be opened from.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from qem_dask.metadata.dataset_yaml import read_notes
from qem_dask.metadata.selection import Selection
from qem_dask.sources.raw import RawSource
from qem_dask.sources.row_length import with_guess_checked
from qem_dask.sources.source import Source
from qem_dask.util import plugins


class Found(NamedTuple):
    """A file of a folder that is a scan, or looks like one."""

    path: Path
    problem: str | None = None  # why it is not converted
    is_scan: bool = True  # then a problem fails the run
    gives_way: bool = False  # its copy takes a longer name, if another file has a claim to the usual one
    is_incomplete: bool = False  # its problem is that files or frames are not there yet


class Family(NamedTuple):
    rank: int  # the lowest that claims a file gets it
    claims: Callable[[Path], bool]
    open: Callable[[Path, Selection], Source]
    find: Callable[[list[Path]], Iterable[Found]] = lambda paths: ()  # among the files and stores of a folder
    stem: Callable[[Path], str] = attrgetter("stem")  # of a copy's name
    # For a library that may crash: the steps of opening a file in the scout, and of reading it if told to.
    preflight: Callable[[Path, Selection, bool], Iterable[None]] = lambda path, selection, with_frames: ()
    has_folders: bool = False  # its scans are folders


def families() -> list[Family]:
    return sorted(plugins(__name__, "FAMILY"), key=attrgetter("rank"))


def family_of(path: Path) -> Family:
    return next(family for family in families() if family.claims(path))


def open_source(path: Path, selection: Selection) -> Source:
    source = family_of(path).open(path, selection)
    if isinstance(source, RawSource):
        source = with_guess_checked(source, selection)
        notes = read_notes(
            path, family_of(path).stem(path), source.names, strictly=selection.needs_calibration
        )
        source = replace(source, notes=notes, warnings=[*source.warnings, *notes.warnings])
    return replace(source, opener=partial(open_source, path, selection))


def is_folder_of_scans(path: Path) -> bool:
    """Unlike a Zarr store, which is one."""
    return os.path.isdir(path) and not any(each.has_folders and each.claims(path) for each in families())
