"""Finding which of a source's files are needed by the acquisitions around it."""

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

from qem_dask.archive.logs import QEM_NAME, is_temporary
from qem_dask.errors import SourceError
from qem_dask.execution.isolation import isolated
from qem_dask.sources import binary
from qem_dask.sources.binary import READERS
from qem_dask.sources.binary.layout import read_layout
from qem_dask.sources.hdf5.dectris import MASTER_ENDING, NXEM_ENDING, files_named_in, shard_stem, stem_of
from qem_dask.sources.hdf5.inventory import Inventory, take_inventory
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, reading, starts_with
from qem_dask.storage.system import changed_ns
from qem_dask.util.memory import MIB

Link = tuple[Path, Path]  # a file, and one that it needs
_HDF5_ENDINGS = re.compile(r"\.(h5|hdf5?|he5|nxs|nx5?|emd|hspy|nc)", re.IGNORECASE)
_LARGEST_SHARD_OF_LINKS = 16 * MIB  # a larger one is a detector's, and holds frames


class Neighbours:
    """The files that may need those of one run's sources: the sources, and all in or below their folders."""

    def __init__(self, sources: Sequence[Path] = ()) -> None:
        self._began = time.monotonic()
        self._sources = _LinkIndex(lambda: map(str, sources))
        self._names_seen: dict[Path, set[str]] = {}
        self._last_arrival = self._began

    def last_arrival(self, folders: Iterable[Path]) -> float:
        """List some folders, and return the monotonic time at which they were last seen to gain a file.

        An index that was made after that time lacks none of their files. What we write does not count.
        """
        earlier, self._names_seen = self._names_seen, {}
        for folder in folders:
            with reading(folder):
                self._names_seen[folder] = names = set(os.listdir(folder))
            new = names - earlier.get(folder, set())
            if not all(QEM_NAME.fullmatch(name) or is_temporary(name) for name in new):
                self._last_arrival = time.monotonic()
        return self._last_arrival

    def needing(self, source: Path, files: Collection[Path]) -> dict[Path, Path]:
        """Map each of a source's files that another needs to that other file.

        Raises SourceError if a file beside the source cannot tell what it needs.
        """
        indexes = _index_of(source.parent), self._sources
        own = {_key(path): path for path in files}

        def as_own(path: Path) -> Path | None:
            same_name = own.get(_key(path))
            return same_name if same_name and os.path.exists(path) and path.samefile(same_name) else None

        for index in indexes:
            index.refresh(self._began)
        for referrer, error in indexes[0].unreadable.items():
            is_beside = referrer.parent == source.parent and not shard_stem(referrer)
            if is_beside and os.path.exists(referrer) and not as_own(referrer):
                raise SourceError(*error.args)
        links = [link for key in own for index in indexes for link in index.links.get(key, ())]
        needs = [
            (as_own(referrer), referrer, as_own(named))
            for referrer, named in links
            if os.path.exists(referrer)
        ]
        needed = {path: referrer for inner, referrer, path in needs if path and not inner}
        # What is spared keeps what it needs in turn.
        while more := {
            path: needed[inner] for inner, _, path in needs if path and inner in needed and path not in needed
        }:
            needed |= more
        return needed


class _FileLinks(NamedTuple):
    """The files that one file needs, or the error from reading it."""

    version: tuple[int, int, int]  # its size, modification time and status change time
    links: list[tuple[str, Link]]
    error: SourceError | None


class _LinkIndex:
    """An index of which file needs which. A file is opened once, and again only if it has changed."""

    def __init__(self, list_files: Callable[[], Iterable[str]]) -> None:
        self._list_files = list_files
        self._entries: dict[str, _FileLinks] = {}
        self._refreshed = self._due = -math.inf
        self.links: dict[str, list[Link]] = {}  # by the `_key` of the file that is needed
        self.unreadable: dict[Path, SourceError] = {}

    def refresh(self, run_began: float) -> None:
        """Look at the files again: once in a run, and then as often as a tenth of its time allows."""
        if self._refreshed >= run_began and time.monotonic() < self._due:
            return
        began = time.monotonic()
        versions = {}
        for name in self._list_files():
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(name)).st_mode):
                    versions[name] = status.st_size, status.st_mtime_ns, changed_ns(Path(name), status)
        cost = time.monotonic() - began
        known = self._entries
        entries = {}
        for name, version in versions.items():
            is_unchanged = name in known and known[name].version == version
            entries[name] = known[name] if is_unchanged else _links_of(name, version)
        self._entries = entries
        self.links = {}
        for key, link in chain.from_iterable(entry.links for entry in self._entries.values()):
            self.links.setdefault(key, []).append(link)
        self.unreadable = {Path(name): entry.error for name, entry in self._entries.items() if entry.error}
        self._refreshed = began
        self._due = time.monotonic() + 10 * cost


@lru_cache(16)
def _index_of(folder: Path) -> _LinkIndex:
    return _LinkIndex(partial(_files_around, folder))


def _links_of(name: str, version: tuple[int, int, int]) -> _FileLinks:
    referrer = Path(name)
    try:
        named = files_linked_by(referrer)
    except SourceError as error:
        return _FileLinks(version, [], error.with_traceback(None))
    named |= _companions(referrer, named) | _with_sidecars(referrer)
    return _FileLinks(version, [(_key(path), (referrer, path)) for path in named], None)


def _key(path: Path) -> str:
    return os.path.realpath(path).casefold()


def files_linked_by(path: Path) -> set[Path]:
    """Return the files that an HDF5 file links to, whether they exist or not. Other files have no links."""
    if not os.path.isfile(path):
        return set()
    if shard_stem(path) and SourceFile.at(path).size > _LARGEST_SHARD_OF_LINKS:
        return set()
    # A file that looks like HDF5 and cannot be read is opened all the same, for the error that this raises.
    is_unreadable = _HDF5_ENDINGS.fullmatch(path.suffix) and not os.access(path, os.R_OK)
    if not (is_unreadable or starts_with(path, HDF5_SIGNATURE)):
        return set()
    return files_named_in(path, isolated(path, partial(_read_links, path)))


def _files_around(folder: Path) -> Iterator[str]:
    """List the files in a folder, and the HDF5 files below it."""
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


def _companions(referrer: Path, linked: Iterable[Path]) -> set[Path]:
    """Return the companions that a file may have. They are named after a master or its shards, not linked."""
    stems = {(path.parent, stem) for path in linked if (stem := shard_stem(path))}
    if stems or referrer.name.endswith(MASTER_ENDING):
        stems.add((referrer.parent, stem_of(referrer)))
    return {folder / (stem + ending) for folder, stem in stems for ending in (NXEM_ENDING, ".h5")}


def _with_sidecars(referrer: Path) -> set[Path]:
    """Return all the files of an acquisition in a binary format."""
    with suppress(SourceError):  # then the file is no acquisition
        if binary.claims(referrer):
            layout = read_layout(READERS[referrer.suffix.lower()], referrer)
            return {layout.file.path, *layout.sidecars}
    return set()
