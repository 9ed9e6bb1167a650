"""Which of a source's files the acquisitions around it need too."""

import math
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.execution.isolation import isolated
from qem_dask.sources import binary
from qem_dask.sources.binary.formats import READERS
from qem_dask.sources.binary.layout import read_layout
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory
from qem_dask.sources.hdf5.layouts import MASTER_ENDING, NXEM_ENDING, files_named_in, shard_stem, stem_of
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, reading, starts_with
from qem_dask.util.memory import MIB

Link = tuple[Path, Path]  # a file, and one that it needs
_HDF5_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|hspy|nc)", re.IGNORECASE)
_LARGEST_SHARD_OF_LINKS = 16 * MIB  # a larger one is a detector's, and holds frames


class Neighbours:
    """The files that may need those of one run's sources: the sources, and all in or below their folders."""

    def __init__(self, sources: Sequence[Path] = ()) -> None:
        self._began, self._sources = time.monotonic(), _Index(lambda: map(str, sources))

    def needing(self, source: Path, files: Collection[Path]) -> dict[Path, Path]:
        """Map each of a source's files that another needs to that other file.

        Raises SourceError if a file beside the source cannot tell what it needs.
        """
        indexes, own = (_index_of(source.parent), self._sources), {_key(path): path for path in files}

        def as_own(path: Path) -> Path | None:
            twin = own.get(_key(path))
            return twin if twin and os.path.exists(path) and path.samefile(twin) else None

        for index in indexes:
            index.refresh(self._began)
        for holder, error in indexes[0].unreadable.items():
            is_beside = holder.parent == source.parent and not shard_stem(holder)
            if is_beside and os.path.exists(holder) and not as_own(holder):
                raise SourceError(*error.args)
        links = [link for key in own for index in indexes for link in index.links.get(key, ())]
        needs = [(as_own(holder), holder, as_own(named)) for holder, named in links if os.path.exists(holder)]
        needed = {path: holder for inner, holder, path in needs if path and not inner}
        # What is spared keeps what it needs in turn.
        while more := {
            path: needed[inner] for inner, _, path in needs if path and inner in needed and path not in needed
        }:
            needed |= more
        return needed


class _Entry(NamedTuple):
    version: tuple[int, int, int]
    links: list[tuple[str, Link]]
    error: SourceError | None


class _Index:
    """Which of some files needs which other. A file is opened once, and again only if it has changed."""

    def __init__(self, list_files: Callable[[], Iterable[str]]) -> None:
        self._list_files, self._entries = list_files, dict[str, _Entry]()
        self._refreshed = self._due = -math.inf
        self.links: dict[str, list[Link]] = {}  # by the `_key` of the file that is needed
        self.unreadable: dict[Path, SourceError] = {}

    def refresh(self, run_began: float) -> None:
        """Look at the files again: once in a run, and then as often as a tenth of its time allows."""
        if self._refreshed >= run_began and time.monotonic() < self._due:
            return
        began, versions = time.monotonic(), {}
        for name in self._list_files():
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(name)).st_mode):
                    versions[name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        cost, known = time.monotonic() - began, self._entries
        self._entries = {
            name: known[name] if name in known and known[name].version == version else _entry(name, version)
            for name, version in versions.items()
        }
        self.links = {}
        for key, link in chain.from_iterable(entry.links for entry in self._entries.values()):
            self.links.setdefault(key, []).append(link)
        self.unreadable = {Path(name): entry.error for name, entry in self._entries.items() if entry.error}
        self._refreshed, self._due = began, time.monotonic() + 10 * cost


@lru_cache(16)
def _index_of(folder: Path) -> _Index:
    return _Index(partial(_around, folder))


def _entry(name: str, version: tuple[int, int, int]) -> _Entry:
    holder = Path(name)
    try:
        named = files_linked_by(holder)
    except SourceError as error:
        return _Entry(version, [], error.with_traceback(None))
    named |= _companions(holder, named) | _with_sidecars(holder)
    return _Entry(version, [(_key(path), (holder, path)) for path in named], None)


def _key(path: Path) -> str:
    return os.path.realpath(path).casefold()


def files_linked_by(path: Path) -> set[Path]:
    """Whether they exist or not. Only HDF5 files have links."""
    if not os.path.isfile(path):
        return set()
    if shard_stem(path) and SourceFile.at(path).size > _LARGEST_SHARD_OF_LINKS:
        return set()
    is_barred = _HDF5_ENDINGS.fullmatch(path.suffix) and not os.access(path, os.R_OK)  # opening it says so
    if not (is_barred or starts_with(path, HDF5_SIGNATURE)):
        return set()
    return files_named_in(path, isolated(path, partial(_read_links, path)))


def _around(folder: Path) -> Iterator[str]:
    with reading(folder):
        os.scandir(folder).close()
    for inner, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not (name.startswith(".") or name.endswith((".zarr", ".zspy")))
        ]
        is_top = inner == str(folder)
        for name in sorted(names):
            if not name.startswith("._") and (is_top or _HDF5_ENDINGS.fullmatch(os.path.splitext(name)[1])):
                yield os.path.join(inner, name)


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
        if binary.claims(holder):
            layout = read_layout(READERS[holder.suffix.lower()], holder)
            return {layout.file.path, *layout.sidecars}
    return set()
