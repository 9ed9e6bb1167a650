"""What the header of a copy records of its original, and what the copy lacks of it.

That is the original's metadata, its small files whole, and the names, dates and permissions of all its files.
docs/reference/format.md has the keys. Windows has no such permissions, so only dates count there.
"""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from qem_dask.codecs.base import Encoding
from qem_dask.errors import SourceError
from qem_dask.format.calibration import Quantities, calibration_sections
from qem_dask.format.envelope import (
    DATE_KEY,
    LATEST_BODY_OFFSET,
    Description,
    Origin,
    body_offset_bound,
    processing_record,
)
from qem_dask.format.header import Header
from qem_dask.format.scientific import SCHEMA
from qem_dask.format.source_files import (
    LARGEST_FILE,
    MOST_UNPACKED_BYTES,
    WHOLE_FILES,
    EmbeddedFile,
    Role,
    embedding_entries,
    role_text,
)
from qem_dask.metadata.selection import SidecarMetadata
from qem_dask.storage.access import Access
from qem_dask.storage.files import PERMISSIONS, SourceFile, reading, relative_name
from qem_dask.util.fields import Json, integer, naming_damage, of_kind, parse_object, serialise
from qem_dask.util.memory import MIB

_MOST_FIELD_BYTES = 2 * MIB
FOLDER_KEY, LISTING_KEY = "source_folder", "listing"  # in `metadata`, and in a store's entry of its files
_LARGEST_LISTING, _LARGEST_PACKED_LISTING = 32 * MIB, 4 * MIB
_SEARCH = 1
Embedded = dict[SourceFile, EmbeddedFile]


class Omission(NamedTuple):
    """Something that a source holds and its copy will not, so that files must be kept."""

    what: str
    files: Sequence[Path]


@dataclass(frozen=True, eq=False)
class Attachment:
    """A part of a source that is embedded in the header: as a rule, a whole file."""

    role: Role
    file: SourceFile

    def content(self) -> bytes | None:
        """Return the bytes to embed, or None if they are too many or cannot be copied faithfully."""
        with reading(self.file.path):
            return self.file.path.read_bytes() if self.file.size <= LARGEST_FILE else None

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        """List what a header lacks of this attachment, given its `content` and source `fields`.

        `content` is None if the header embeds nothing. The result is None if `content` is another file's.
        """
        if content is None:
            what = f"the {role_text(self.role, self.file.path.name)}, which the header does not hold"
            return [Omission(what, [self.file.path])]
        return [] if content == self.content() else None


class _PackedAttachment(NamedTuple):
    file: EmbeddedFile
    omissions: list[Omission]


@dataclass(frozen=True, eq=False, kw_only=True)
class Provenance:
    """The facts about an original from which the header of its copy is made. `RawSource` describes them."""

    name: str
    path: Path | None
    listed_paths: Sequence[Path]
    shape: tuple[int, int, int, int]
    origin: Origin  # as yet without what the copy lacks
    format: str
    fields: Json
    is_export: bool
    recorded: Quantities
    processing: Sequence[Json]
    attachments: Sequence[Attachment]
    omissions: Sequence[Omission]
    acquired: str | None
    sidecar: SidecarMetadata

    @cached_property
    def scientific(self) -> Json:
        """The `scientific_metadata` of a copy."""
        fields = _fitting_fields(self.fields)
        coverage = "exhaustive" if len(fields) == len(self.fields) else "reader-retained"
        sample = {"sample": self.sidecar.sample} if self.sidecar.sample else {}
        return (
            calibration_sections(self.shape, self.recorded, self.sidecar.overrides)
            | sample
            | {
                "schema": SCHEMA,
                "source_format": self.format,
                "source_metadata": fields,
                "source_metadata_coverage": coverage if self.path else "unknown",
                "source_documents": list(self.sidecar.documents),
                "processing": [
                    processing_record("lossless_storage"),
                    *self.processing,
                ],
            }
        )

    def describe(
        self, encoding: Encoding, overrides: Quantities, file_entries: Callable[[Embedded], list[Json]]
    ) -> tuple[Description, int]:
        """Return what the header of a copy says, and where its body can start.

        `file_entries` lists the source's files, given those that are embedded whole.
        Embedded files are dropped until the header fits: companions first, and the largest first.
        """
        scientific = self.scientific | calibration_sections(
            self.shape, self.recorded, {**self.sidecar.overrides, **overrides}
        )
        embedded = dict(self._packed)
        while True:
            metadata, extended = embedding_entries([packed.file for packed in embedded.values()])
            if self.path:
                whole = {
                    each.file: packed.file for each, packed in embedded.items() if each.role in WHOLE_FILES
                }
                files = file_entries(whole)
                metadata |= {"source_path": self.path.name, "source_files": files}
                metadata |= folder_entries(self.path, self.listed_paths)
            if self.acquired:
                metadata[DATE_KEY] = self.acquired
            origin = self._origin(
                {each: packed.omissions for each, packed in embedded.items()}, scientific["source_metadata"]
            )
            description = Description(scientific, metadata, origin, extended=extended)
            if (body_offset := body_offset_bound(description, encoding)) <= LATEST_BODY_OFFSET:
                return description, body_offset
            if not embedded:
                chunks = -(-encoding.frames // encoding.chunk_frames)
                raise SourceError(
                    f"{self.name} needs {chunks:,} chunks, more than a 16 MiB header can list. "
                    "Convert it in parts."
                )
            del embedded[max(embedded, key=lambda each: _dropping_order(embedded[each].file))]

    @cached_property
    def _packed(self) -> dict[Attachment, _PackedAttachment]:
        packed = {}
        room = MOST_UNPACKED_BYTES
        for each in self.attachments:
            content = each.content()
            if content is None or len(content) > room:
                continue
            room -= len(content)
            omissions = None
            if each.role == "shards":  # only their skeletons can be there in part
                omissions = each.omissions_in(content, self.scientific["source_metadata"])
            file = EmbeddedFile.pack(each.role, each.file.path.name, content)
            packed[each] = _PackedAttachment(file, omissions or [])
        return packed

    def _origin(self, embedded: dict[Attachment, list[Omission]], fields: Json) -> Origin:
        """Say how a copy relates to this source, given what it lacks of each embedded attachment."""
        omissions = list(self.omissions)
        for each in self.attachments:
            omissions += embedded[each] if each in embedded else each.omissions_in(None, fields) or []
        keep = {path for omission in omissions for path in omission.files}
        # Shards are of little use without the master that joins them.
        if self.path and keep - {attachment.file.path for attachment in self.attachments}:
            keep.add(self.path)
        return replace(
            self.origin,
            left_out=tuple(omission.what for omission in omissions),
            must_keep=tuple(sorted(relative_name(path, self.path or path) for path in keep)),
        )

    def compare(self, header: Header, name: object, mismatch: Callable[[str], Exception]) -> Origin:
        """Compare a copy's embedded files with the source, and say what the copy lacks.

        The source counts as it is now: a companion may have appeared since the conversion. `mismatch` makes
        the error for an embedded file that is not the source's.
        """
        fields = header.scientific["source_metadata"]
        found: dict[Attachment, list[Omission]] = {}
        for embedded, content in Description.of(header).unpacked(name) if self.path else ():
            # Files may have been renamed since, so any with the same role may be the one.
            peers = [each for each in self.attachments if each.role == embedded.role and each not in found]
            with naming_damage(name):
                verdicts = ((peer, peer.omissions_in(content, fields)) for peer in peers)
                peer, omissions = next((each for each in verdicts if each[1] is not None), (None, None))
            if peer:
                found[peer] = omissions or []
            elif not (self.is_export or embedded.role == "shards"):
                state = "differs from the source's" if peers else "has no counterpart in the source"
                what = role_text(embedded.role, embedded.name)
                raise mismatch(f"its embedded {what} {state}.")
        return self._origin(found, fields)


def _dropping_order(file: EmbeddedFile) -> tuple[bool, int]:
    size = len(file.record["data"])
    return size > LATEST_BODY_OFFSET or file.role == "companion", size


def _fitting_fields(fields: Json) -> Json:
    """Keep as many of a source's fields as fit their share of the header."""
    if len(serialise(fields)) <= _MOST_FIELD_BYTES:
        return fields
    kept, room = {}, _MOST_FIELD_BYTES
    for key, value in fields.items():
        if (size := len(serialise({key: value}))) <= room:
            kept[key], room = value, room - size
    return kept


# The dates and permissions of the files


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
