"""Opening a scan from a file, in whichever format it is.

A module or folder here that defines `FAMILY` is one kind of file that a scan can be opened from.
"""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from qem_dask.metadata.dataset_yaml import MISNAMED_SIDECARS, SIDECAR_NAMES, find_sidecar
from qem_dask.metadata.selection import GUESSED, Selection
from qem_dask.sources.guessed_shape import check_repeats, with_guess_checked
from qem_dask.sources.raw import RawSource
from qem_dask.sources.series import OpenWhole, chosen_scan
from qem_dask.sources.source import Source
from qem_dask.storage.files import HDF5_SIGNATURE, starts_with
from qem_dask.util import plugins


class Found(NamedTuple):
    """A file in a folder that is a scan, or looks like one."""

    path: Path
    problem: str | None = None  # why it is not converted
    is_scan: bool = True  # then a problem fails the run
    gives_way: bool = False  # its copy takes a longer name, if another file has a claim to the usual one
    is_incomplete: bool = False  # its problem is that files or frames are not there yet


class Family(NamedTuple):
    """A family of file formats: how to recognise its files, open them, and find them in a folder."""

    rank: int  # the lowest that claims a file gets it
    claims: Callable[[Path], bool]
    open: Callable[[Path, Selection], Source]
    find: Callable[[list[Path]], Iterable[Found]] = lambda paths: ()  # among the files and stores of a folder
    stem: Callable[[Path], str] = attrgetter("stem")  # of a copy's name
    # For a library that may crash: the steps of opening a file in isolation, and of reading it if told to.
    preflight: Callable[[Path, Selection, bool], Iterable[None]] = lambda path, selection, with_frames: ()
    has_folders: bool = False  # its scans are folders
    suffixes: Collection[str] = ()  # in lower case. If there are any, `claims` is asked only about these
    signature: bytes = b""  # the first bytes of a file that is this family's under any name
    main_file: Callable[[Path], Path] = Path  # which stands for a scan that any of its files can name

    def recognises(self, path: Path) -> bool:
        """Tell whether a file or folder belongs to this family."""
        if self.signature and starts_with(path, self.signature):
            return True
        if self.suffixes and path.suffix.lower() not in self.suffixes:
            return False
        return self.claims(path)


def families() -> list[Family]:
    """List the families, in the order in which they are asked about a file."""
    return sorted(plugins(__name__, "FAMILY"), key=attrgetter("rank"))


def family_of(path: Path) -> Family:
    """Return the family of a file. The last one, HDF5, takes whatever the others do not."""
    from qem_dask.sources.hdf5 import FAMILY as HDF5
    from qem_dask.sources.hdf5.dectris import MASTER_ENDING

    if path.name.endswith(MASTER_ENDING) and starts_with(path, HDF5_SIGNATURE):
        return HDF5  # without waiting for the other families to be imported
    return next(family for family in families() if family.recognises(path))


def open_source(path: Path, selection: Selection) -> Source:
    """Open the scan that a file holds, or the selected one of several."""
    whole = _open_whole(path, selection)
    if isinstance(whole, RawSource) and (whole.part or whole.repeats or selection.channel is not None):
        return chosen_scan(partial(_open_whole, path), whole, selection)
    return whole


def _open_whole(path: Path, selection: Selection, open_channel: OpenWhole | None = None) -> Source:
    """Open all the frames of one channel, check a guessed shape, and read the dataset.yaml beside them."""
    family = family_of(path)
    source = open_channel(selection) if open_channel else family.open(path, selection)
    if isinstance(source, RawSource):
        if source.open_channel:
            source = replace(
                source, open_channel=partial(_open_whole, path, open_channel=source.open_channel)
            )
        if source.scan_shape_from == GUESSED:
            source = with_guess_checked(source, selection)
        elif source.repeats and selection.only_if_unrecorded and not source.own_raster:
            check_repeats(
                source, selection
            )  # a folder's --scan-shape may have been meant for its smaller scans
        if any(os.path.lexists(path.with_name(name)) for name in SIDECAR_NAMES + MISNAMED_SIDECARS):
            strictly = selection.needs_calibration
            sidecar = find_sidecar(path, family.stem(path), source.names, strictly=strictly)
            source = replace(source, sidecar=sidecar, warnings=[*source.warnings, *sidecar.warnings])
    return replace(source, opener=partial(open_source, path, selection))


def is_folder_of_scans(path: Path) -> bool:
    """Tell whether a path is an ordinary folder, rather than one scan such as a Zarr store."""
    return os.path.isdir(path) and not any(each.has_folders and each.recognises(path) for each in families())
