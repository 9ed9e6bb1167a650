"""The permissions and dates of a source's files: recording them in a header, and giving them back.

docs/reference/format.md has the keys. Windows has no such permissions, so only dates count there.
"""

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.format.source_files import EmbeddedFile
from qem_dask.storage.files import PERMISSIONS, SourceFile
from qem_dask.storage.output import Access
from qem_dask.util.fields import Json, integer, of_kind, parse_object, serialise
from qem_dask.util.memory import MIB

FOLDER_KEY, LISTING_KEY = "source_folder", "listing"  # in `metadata`, and in a store's entry of its files
_LARGEST_LISTING, _LARGEST_PACKED_LISTING = 32 * MIB, 4 * MIB
_SEARCH = 1


class FileAttributes(NamedTuple):
    """The date, mode and group of a file, which `restore` gives back."""

    modified_ns: int
    mode: int | None = None
    group: int | None = None  # only if its members may do more than other users

    @classmethod
    def of(cls, file: SourceFile) -> "FileAttributes":
        if sys.platform == "win32":
            return cls(file.modified_ns)
        return cls(file.modified_ns, file.mode, file.group if _group_rights(file.mode) else None)

    @classmethod
    def with_access_list(cls, file: SourceFile) -> "FileAttributes":
        """Take a file's attributes, less the group rights that its access list denies.

        Under an access list, the group's bits are only an upper bound.
        """
        if _group_rights(file.mode):
            denied = ~Access.of([file.path], file.path).members << 3 & _group_rights(file.mode)
            file = file._replace(mode=file.mode & ~denied)
        return cls.of(file)

    @classmethod
    def parse(cls, entry: Json) -> "FileAttributes | None":
        """Read an entry of a header. Returns None for 0.2.0, 0.1.0 and other programs' files."""
        if "modified_ns" not in entry:
            return None
        return cls(
            integer(entry["modified_ns"], "modified_ns", -(2**63)),
            integer(entry["mode"], "mode") & PERMISSIONS if "mode" in entry else None,
            _group_in(entry),
        )

    def to_json(self) -> Json:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def apply(self, path: Path, otherwise: Access, withheld: int = 0) -> None:
        """Give a file this date and these permissions, less `withheld`, as far as its disk has them."""
        with suppress(OSError, OverflowError):
            os.utime(path, ns=(path.stat().st_atime_ns, self.modified_ns))
        if self.mode is None or sys.platform == "win32":
            otherwise.grant(path)
            return
        if self.group is not None:
            with suppress(OSError):
                os.chown(path, -1, self.group)
        if path.stat().st_gid != self.group:  # those rights were another group's
            withheld |= _group_rights(self.mode)
        with suppress(OSError):
            path.chmod(self.mode & ~withheld)


def _group_rights(mode: int) -> int:
    """Return the group's bits that other users lack."""
    return mode & stat.S_IRWXG & ~((mode & stat.S_IRWXO) << 3)


def _group_in(entry: Json) -> int | None:
    return integer(entry["group"], "group", 0, 2**32 - 2) if "group" in entry else None


def folder_entries(master: Path, files: Iterable[Path]) -> Json:
    """Record, for `metadata`, the least that any folder with these files allowed."""
    if sys.platform == "win32":
        return {}
    folders = {path.parent for path in (master, Path(os.path.realpath(master)), *files)}
    access = Access.of(folders, master)
    members, everyone = (bits if bits & _SEARCH else 0 for bits in (access.members, access.everyone))
    group = {"group": access.group} if members != everyone else {}
    return {FOLDER_KEY: {"mode": stat.S_IRWXU | members << 3 | everyone} | group}


def folder_access(metadata: Json) -> Access | None:
    """Read what the source's folders allowed, if the header says."""
    if FOLDER_KEY not in metadata:
        return None
    entry = of_kind(metadata[FOLDER_KEY], dict, FOLDER_KEY)
    mode, group = integer(entry.get("mode"), "mode"), _group_in(entry)
    return Access(mode & stat.S_IRWXO, mode >> 3 & stat.S_IRWXO, -1 if group is None else group)


def listing_entries(store: Path, contents: Mapping[str, SourceFile]) -> Json:
    """Pack the attributes of all that a store holds, unless there are too many.

    A folder's path ends in `/`.
    """
    text = serialise({name: FileAttributes.of(file).to_json() for name, file in contents.items()})
    if len(text) > _LARGEST_LISTING:
        return {}
    record = EmbeddedFile.pack("store", store.name, text).record
    del record["role"]
    return {LISTING_KEY: record} if len(record["data"]) <= _LARGEST_PACKED_LISTING else {}


def read_listing(entry: Json) -> dict[str, FileAttributes]:
    """Unpack the listing in a store's entry. It is empty if there is none."""
    if LISTING_KEY not in entry:
        return {}
    text = EmbeddedFile("store", of_kind(entry[LISTING_KEY], dict, LISTING_KEY)).content(_LARGEST_LISTING)
    listing = {}
    for name, each in parse_object(text, "the listing of its store").items():
        if attributes := FileAttributes.parse(of_kind(each, dict, "each file of the listing")):
            listing[name] = attributes
    return listing
