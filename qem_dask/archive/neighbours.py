"""Which of a source's files the acquisitions around it need too."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from qem_dask.errors import SourceError
from qem_dask.sources import strided
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory
from qem_dask.sources.hdf5.layouts import MASTER_ENDING, NXEM_ENDING, files_named_in, shard_stem, stem_of
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.scout import scouted
from qem_dask.sources.source import HDF5_SIGNATURE, SourceFile, reading, starts_with
from qem_dask.sources.strided.formats import READERS
from qem_dask.sources.strided.layout import read_layout
from qem_dask.support.memory import MIB

_HDF5_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|hspy|nc)", re.IGNORECASE)
_LARGEST_SHARD_OF_LINKS = 16 * MIB  # a larger one is a detector's, and holds frames


def needed_by_others(source: Path, files: Collection[Path], also: Iterable[Path]) -> dict[Path, Path]:
    """Each such file, with one that needs it. The others lie in or below the source's folder, or are `also`.

    Raises SourceError if a file beside the source cannot tell what it needs.
    """
    own = {os.path.realpath(path).casefold(): path for path in files}
    needed, has_sidecars = dict[Path, Path](), strided.claims(source)

    def as_own(path: Path) -> Path | None:
        twin = own.get(os.path.realpath(path).casefold())
        return twin if twin and os.path.exists(path) and path.samefile(twin) else None

    others = dict.fromkeys([*_around(source.parent), *also])
    holders = [path for path in others if os.path.isfile(path) and not as_own(path)]
    for holder in holders:  # it grows: what is spared keeps what it needs in turn
        try:
            named = files_linked_by(holder)
            named |= _companions(holder, named) | (_with_sidecars(holder) if has_sidecars else set())
        except SourceError:
            if holder.parent == source.parent and not shard_stem(holder) and os.path.exists(holder):
                raise
            continue
        for path in filter(None, map(as_own, named)):
            if path not in needed:
                needed[path] = needed.get(holder, holder)
                holders.append(path)
    return needed


def files_linked_by(path: Path) -> set[Path]:
    """Whether they exist or not. Only HDF5 files have links."""
    if not os.path.isfile(path):
        return set()
    file = SourceFile.at(path)
    if shard_stem(path) and file.size > _LARGEST_SHARD_OF_LINKS:
        return set()
    is_barred = _HDF5_ENDINGS.fullmatch(path.suffix) and not os.access(path, os.R_OK)  # opening it says so
    return files_named_in(path, _links_in(file)) if is_barred or starts_with(path, HDF5_SIGNATURE) else set()


def _around(folder: Path) -> Iterator[Path]:
    with reading(folder):
        os.listdir(folder)
    for inner, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not (name.startswith(".") or name.endswith((".zarr", ".zspy")))
        ]
        paths = (Path(inner, name) for name in sorted(names) if not name.startswith("._"))
        yield from (path for path in paths if path.parent == folder or _HDF5_ENDINGS.fullmatch(path.suffix))


@lru_cache(4096)  # every deletion in a folder asks about the same files
def _links_in(file: SourceFile) -> Inventory:
    return scouted(file.path, partial(_read_links, file.path))


def _read_links(path: Path) -> Inventory:
    with open_hdf5(path) as file:
        whole = take_inventory(file)
    return Inventory(linked_files=whole.linked_files, value_files=whole.value_files)


def _companions(holder: Path, linked: Iterable[Path]) -> set[Path]:
    """No link leads to these. They go by the name of the master, or by that of its shards."""
    stems = {(path.parent, stem) for path in linked if (stem := shard_stem(path))}
    if stems or holder.name.endswith(MASTER_ENDING):
        stems.add((holder.parent, stem_of(holder)))
    return {folder / (stem + ending) for folder, stem in stems for ending in (NXEM_ENDING, ".h5")}


def _with_sidecars(holder: Path) -> set[Path]:
    with suppress(SourceError):  # then it is no acquisition
        if strided.claims(holder):
            layout = read_layout(READERS[holder.suffix.lower()], holder)
            return {layout.file.path, *layout.sidecars}
    return set()
