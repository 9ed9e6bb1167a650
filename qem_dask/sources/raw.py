"""A source that is not yet a .qem, and what the header of its copy says about it."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import Encoding, codec_for
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import EmbeddedMismatchError, SourceError, escaped
from qem_dask.format.calibration import Quantities, calibration_sections
from qem_dask.format.envelope import (
    BLANK_DIGEST,
    DATE_KEY,
    LATEST_BODY_OFFSET,
    Description,
    Origin,
    body_offset_bound,
    pack_mask,
    processing_record,
    unpack_mask,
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
    location_of,
    role_text,
)
from qem_dask.metadata.axes import Arrangement, Labels, calibration_of, flags_of
from qem_dask.metadata.permissions import FileAttributes, folder_entries
from qem_dask.metadata.selection import GIVEN, Raster, Selection, SidecarMetadata, read_added_flags
from qem_dask.sources.source import Source, frames_at
from qem_dask.storage.files import SourceFile, reading
from qem_dask.util.fields import Json, naming_damage, serialise
from qem_dask.util.memory import MIB, HostArray
from qem_dask.util.text import counted, shape_text

_MOST_FIELD_BYTES = 2 * MIB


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


class DenseSource(Source):
    """A source whose reader gives plain counts, so that any codec for its type can store it."""

    _NARROWED_TYPES: ClassVar[tuple[str, ...]] = ("uint32",)  # stored as uint16 if every count fits

    def encodings(self, codec: str | None) -> list[Encoding]:
        choice = codec or STANDARD.choice
        exact = Encoding(
            codec_for(choice, self.dtype, self.valid.size), self.shape, self.dtype, self.dtype, self.valid
        )
        if self.dtype.name not in self._NARROWED_TYPES:
            return [exact]
        # A pixel that holds the marker throughout holds it in the first frame.
        markers = ~self.valid.ravel() & (self._first_frame == 0xFFFFFFFF) & (self.dtype == np.uint32)
        if self._first_frame[~markers].max(initial=0) > 0xFFFF:
            return [exact]
        narrow: Json = {"stored_dtype": np.dtype(np.uint16), "marker_pixels": np.flatnonzero(markers)}
        return [
            replace(exact, codec=codec_for(choice, np.dtype(np.uint16), self.valid.size), **narrow),
            exact,
        ]

    def frame_bytes(self, encoding: Encoding) -> int:
        lane_bytes = self.dtype.itemsize // encoding.lanes_per_pixel
        values = self._first_frame.view(f"u{lane_bytes}").astype(np.float32)
        values[encoding.marker_pixels] = 0
        return int(encoding.codec.likely_bits(values).sum()) // 8 + 1

    @cached_property
    def _first_frame(self) -> HostArray:
        return frames_at(self.reader, get_backend("cpu"), np.zeros(1, np.int64)).ravel()


@dataclass(frozen=True, eq=False, kw_only=True)
class RawSource(DenseSource):
    """A scan in a detector's or another program's format, or in an array."""

    scan_shape_from: str
    own_raster: tuple[int, int] | None = None  # the scan shape that it records, whatever was chosen
    format: str = "unknown"
    storage: str = "array"
    fields: Json = field(default_factory=dict)
    is_export: bool = False  # we wrote it from a .qem, so its master is not the embedded one
    recorded: Quantities = field(default_factory=dict)
    processing: list[Json] = field(default_factory=list)
    selection: Json = field(default_factory=dict)  # what verification needs to open it alike
    attachments: list[Attachment] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    axes: str = ""
    axes_from: str = ""
    acquired: str | None = None
    sidecar: SidecarMetadata = field(default_factory=SidecarMetadata)

    def with_labels(self, arrangement: Arrangement, labels: Labels, selection: Selection) -> "RawSource":
        """Return the source with the axes, calibration, date and mask that its file gives."""
        channels = list(arrangement.channels)
        chosen: Json = {}
        records = []
        if channels:
            chosen["channel"] = channels[arrangement.channel]
        if len(channels) > 1:
            records.append(processing_record("channel_selection", channels=channels, **chosen))
        if arrangement.origin == GIVEN:
            chosen["axes"] = selection.axes
        records += [processing_record(name, **each) for name, each in arrangement.reading.records().items()]
        labelled = replace(
            self,
            axes=str(arrangement),
            axes_from=arrangement.origin,
            recorded=self.recorded | calibration_of(arrangement, labels),
            acquired=labels.acquired,
            processing=[*self.processing, *records],
            selection=self.selection | chosen,
        )
        # A copy lists the file's own flags among the added ones.
        return labelled.with_added_flags(None if selection.is_recorded else flags_of(arrangement, labels))

    def as_aborted(self, planned: Raster, gaps: Sequence[str], files: Iterable[Path] = ()) -> "RawSource":
        """Return the source, marked as the start of a longer scan of the `planned` shape.

        `gaps` say why the rest is missing. The folders of the source and of `files` are taken out of them.
        """
        assert self.path
        folders = {os.path.join(path.parent, "") for path in (self.path, *files) if path.parent.name}
        for folder in sorted({*folders, *map(escaped, folders)}, key=len, reverse=True):
            gaps = [gap.replace(folder, "") for gap in gaps]
        what = f"all but the first {counted(self.shape[0], 'row')} of an aborted {shape_text(planned)} scan"
        record = processing_record(
            "incomplete_scan_truncation",
            planned_scan_shape=planned,
            frames_kept=self.frames,
            gaps=list(gaps),
        )
        return replace(
            self,
            processing=[*self.processing, record],
            selection=self.selection | {"allow_incomplete": True, "planned_scan_shape": planned},
            omissions=[Omission(what, [self.path]), *self.omissions],
        )

    def with_added_flags(self, mask: object) -> "RawSource":
        if mask is None:
            return self
        flags = read_added_flags(mask, self.shape[2:])
        if "flags" in self.selection:
            flags |= unpack_mask(self.selection["flags"], self.shape[2:])
        return replace(
            self, valid=self.valid & ~flags, selection=self.selection | {"flags": pack_mask(flags)}
        )

    @property
    def names(self) -> list[str]:
        """The other file names by which a person may know the scan."""
        return [each.file.path.name for each in self.attachments if each.role in ("remainder", "sidecar")]

    @property
    def fingerprint(self) -> str:
        """A digest of the names, sizes and times of the source's files."""
        stamps = [(self.relative_name(file.path), file.size, file.modified_ns) for file in self.files]
        return hashlib.sha256(serialise(stamps)).hexdigest()

    @property
    def location(self) -> str:
        """The SHA-256 of the real path, to compare with `Origin.location`. Empty for an array."""
        return location_of(self.path) if self.path else ""

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.path.parent / name)) for name in relative_names if self.path)

    def facts(self) -> Json:
        return {
            "kind": "source",
            "storage": self.storage,
            "files": list(map(self.relative_name, self.listed_paths)),
            "scan_shape_from": self.scan_shape_from,
            "axes": self.axes or None,
            "axes_from": self.axes_from or None,
            "acquired": self.acquired,
            "left_out": [omission.what for omission in self.omissions],
            "warnings": list(self.warnings),
        }

    @cached_property
    def scientific(self) -> Json:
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
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """Return what the header of a copy says, and where its body can start.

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
                files = self._file_entries(whole, source_hashes)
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
                raise SourceError(
                    f"{self.name} needs {len(self.chunk_ranges(encoding)):,} chunks, more than a 16 MiB "
                    "header can list. Convert it in parts."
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
        self.check_unchanged()
        return packed

    def _file_entries(self, embedded: dict[SourceFile, EmbeddedFile], hashed: bool) -> list[Json]:
        """List the files for `source_files`. With `hashed`, each has room for its SHA-256."""
        entries = []
        for file in self.files:
            entry = {"name": self.relative_name(file.path), "bytes": file.size}
            entry |= FileAttributes.with_access_list(file).to_json()
            if file in embedded:
                entry["sha256"] = embedded[file].record["sha256"]
            elif hashed:
                entry["sha256"] = BLANK_DIGEST
            entries.append(entry)
        return entries

    def _origin(self, embedded: dict[Attachment, list[Omission]], fields: Json) -> Origin:
        """Say how a copy relates to this source, given what it lacks of each embedded attachment."""
        omissions = list(self.omissions)
        for each in self.attachments:
            omissions += embedded[each] if each in embedded else each.omissions_in(None, fields) or []
        keep = {path for omission in omissions for path in omission.files}
        # Shards are of little use without the master that joins them.
        if self.path and keep - {attachment.file.path for attachment in self.attachments}:
            keep.add(self.path)
        left_out = tuple(omission.what for omission in omissions)
        must_keep = tuple(sorted(map(self.relative_name, keep)))
        return Origin(
            self.selection,
            self.scan_shape_from,
            self.fingerprint,
            left_out,
            must_keep,
            self.axes,
            self.axes_from,
            location=self.location,
        )

    def _omissions_in(self, header: Header, name: object) -> Origin:
        """Compare a copy's embedded files with the source, and say what the copy lacks.

        The source counts as it is now: a companion may have appeared since the conversion.
        """
        # The source was opened in the file's shape, which says nothing unless a person chose that shape.
        raster, own = header.encoding.shape[:2], self.own_raster
        was_chosen = header.origin and header.origin.scan_shape_from == "user"
        if own and not was_chosen and own[0] * own[1] >= self.frames and own[1] != raster[1]:
            raise self.mismatch(name, f"its scan is {shape_text(raster)}, the source's {shape_text(own)}.")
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
                raise self.mismatch(name, f"its embedded {what} {state}.", kind=EmbeddedMismatchError)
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
