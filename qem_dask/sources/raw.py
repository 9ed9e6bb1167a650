"""A source whose counts no codec of ours has touched, and what the header of its copy says about it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs import codec_for
from qem_dask.codecs.base import Encoding
from qem_dask.codecs.lanes import TYPED_LANES
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import SourceError
from qem_dask.format.calibration import Quantities, calibration_sections
from qem_dask.format.document import BLANK_DIGEST, LATEST_BODY_OFFSET, Description, body_offset_bound
from qem_dask.format.embedded import LARGEST_FILE, EmbeddedFile, Role, embedding_entries, unpacked_files
from qem_dask.format.header import Header, Origin, pack_mask
from qem_dask.format.scientific import SCHEMA
from qem_dask.sources.options import read_added_flags
from qem_dask.sources.reader import frames_at
from qem_dask.sources.source import Source, SourceFile, reading
from qem_dask.support.fields import Json, serialise
from qem_dask.support.memory import MIB, HostArray
from qem_dask.support.text import shape_text

# A block of 512 frames must stay below 4 GiB in the standard codec.
MOST_PIXELS = 4_000_000
# 8192x8192 positions: the list of chunks then fills most of the largest header.
MOST_FRAMES = 2**26
_MOST_FIELD_BYTES = 2 * MIB


class Leftover(NamedTuple):
    """Something that a source holds and its copy will not, so that files must be kept."""

    what: str
    files: Sequence[Path]


@dataclass(frozen=True)
class Attachment:
    """A source file that travels inside the header."""

    role: Role
    file: SourceFile

    def content(self) -> bytes | None:
        """None if it is too large for a header, or cannot be copied faithfully."""
        with reading(self.file.path):
            return self.file.path.read_bytes() if self.file.size <= LARGEST_FILE[self.role] else None

    def equals(self, content: bytes) -> bool:
        return content == self.content()

    def pack(self) -> EmbeddedFile | None:
        if (content := self.content()) is None:
            return None
        packed = EmbeddedFile.pack(self.role, self.file.path.name, content)
        return packed if len(packed.record["data"]) <= LARGEST_FILE[self.role] else None


@dataclass(frozen=True, eq=False, kw_only=True)
class RawSource(Source):
    scan_shape_from: str
    own_raster: tuple[int, int] | None = None  # the scan shape that it records, whatever was chosen
    format: str = "unknown"
    storage: str = "array"
    fields: Json = field(default_factory=dict)
    shard_fields: dict[Path, Json] = field(default_factory=dict)  # those that no embedded file holds
    recorded: Quantities = field(default_factory=dict)
    processing: list[Json] = field(default_factory=list)
    selection: Json = field(default_factory=dict)  # what verification needs to open it alike
    attachments: list[Attachment] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)

    def with_added_flags(self, mask: object) -> "RawSource":
        if mask is None:
            return self
        flags = read_added_flags(mask, self.shape[2:])
        return replace(
            self, valid=self.valid & ~flags, selection=self.selection | {"flags": pack_mask(flags)}
        )

    @property
    def fingerprint(self) -> str:
        stamps = [(self.relative_name(file.path), file.size, file.modified_ns) for file in self.files]
        return hashlib.sha256(serialise(stamps)).hexdigest()

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.path.parent / name)) for name in relative_names if self.path)

    def facts(self) -> Json:
        return {
            "kind": "source",
            "storage": self.storage,
            "files": [self.relative_name(file.path) for file in self.files],
            "scan_shape_from": self.scan_shape_from,
            "left_out": [leftover.what for leftover in self.leftovers],
            "warnings": list(self.warnings),
        }

    # How its counts can be stored

    def encodings(self, codec: str | None) -> list[Encoding]:
        choice = codec or STANDARD.choice
        exact = Encoding(codec_for(choice, self.dtype.name), self.shape, self.dtype, self.dtype, self.valid)
        if self.dtype != np.uint32:
            return [exact]
        # A pixel that holds the marker throughout holds it in the first frame.
        markers = ~self.valid.ravel() & (self._first_frame == 0xFFFFFFFF)
        if self._first_frame[~markers].max(initial=0) > 0xFFFF:
            return [exact]
        narrow: Json = {"stored_dtype": np.dtype(np.uint16), "marker_pixels": np.flatnonzero(markers)}
        return [replace(exact, codec=codec_for(choice, "uint16"), **narrow), exact]

    def frame_bytes(self, encoding: Encoding) -> int:
        values = self._first_frame.view(f"u{self.dtype.itemsize // encoding.lanes_per_pixel}").astype(
            np.float32
        )
        values[encoding.marker_pixels] = 0
        return int(encoding.codec.likely_bits(values).sum()) // 8 + 1

    @cached_property
    def _first_frame(self) -> HostArray:
        return frames_at(self.reader, get_backend("cpu"), np.zeros(1, np.int64)).ravel()

    # What a copy says

    @cached_property
    def scientific(self) -> Json:
        fields = _fitting_fields(self.fields)
        coverage = "exhaustive" if len(fields) == len(self.fields) else "reader-retained"
        return calibration_sections(self.shape, self.recorded, {}) | {
            "schema": SCHEMA,
            "source_format": self.format,
            "source_metadata": fields,
            "source_metadata_coverage": coverage if self.path else "unknown",
            "source_documents": [],
            "processing": [
                {"operation": "lossless_storage", "changes_measurements": False},
                *self.processing,
            ],
        }

    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        """Cut down until it fits: companions are left out first, then the master."""
        scientific = self.scientific | calibration_sections(self.shape, self.recorded, overrides)
        embedded = dict(self._packed)
        while True:
            metadata = embedding_entries(list(embedded.values()))
            if self.path:
                files = [
                    self._file_entry(file, embedded.get(file.path), source_hashes) for file in self.files
                ]
                metadata |= {"source_path": str(self.path), "source_files": files}
            origin = self._origin([each for each in self.attachments if each.file.path not in embedded])
            description = Description(scientific, metadata, origin)
            if (body_offset := body_offset_bound(description, encoding)) <= LATEST_BODY_OFFSET:
                return description, body_offset
            if not embedded:
                raise SourceError(
                    f"{self.name} needs {len(self.chunk_ranges(encoding)):,} chunks, more than a 16 MiB "
                    "header can list. Convert it in parts."
                )
            del embedded[max(embedded, key=lambda path: _dropping_order(embedded[path]))]

    @cached_property
    def _packed(self) -> dict[Path, EmbeddedFile]:
        packed = {each.file.path: file for each in self.attachments if (file := each.pack())}
        for attachment in self.attachments:
            attachment.file.check_unchanged()
        return packed

    def _file_entry(self, file: SourceFile, embedded: EmbeddedFile | None, hashed: bool) -> Json:
        entry: Json = {"name": self.relative_name(file.path), "bytes": file.size}
        if embedded and embedded.role != "skeleton":
            return entry | {"sha256": embedded.record["sha256"]}
        return entry | {"sha256": BLANK_DIGEST} if hashed else entry

    def _origin(self, not_embedded: Sequence[Attachment]) -> Origin:
        """How a copy that lacks these attachments relates to this source."""
        leftovers = list(self.leftovers)
        for attachment in not_embedded:
            role, path = attachment.role, attachment.file.path
            what = f"the metadata of {path.name}" if role == "skeleton" else f"the {role} {path.name}"
            leftovers.append(Leftover(f"{what}, which the header does not hold", [path]))
        keep = {path for leftover in leftovers for path in leftover.files}
        # Shards are of little use without the master that joins them.
        if self.path and keep - {attachment.file.path for attachment in self.attachments}:
            keep.add(self.path)
        left_out = tuple(leftover.what for leftover in leftovers)
        must_keep = tuple(sorted(map(self.relative_name, keep)))
        return Origin(self.selection, self.scan_shape_from, self.fingerprint, left_out, must_keep)

    def _lacking_in(self, header: Header, name: object) -> Origin:
        """Judged against the source as it is now: a companion may have appeared since."""
        # The source was opened in the file's shape, which says nothing unless a person chose that shape.
        raster, own = header.encoding.shape[:2], self.own_raster
        was_chosen = header.origin and header.origin.scan_shape_from == "user"
        if own and not was_chosen and own[0] * own[1] >= self.frames and own[1] != raster[1]:
            raise self.mismatch(name, f"its scan is {shape_text(raster)}, the source's {shape_text(own)}.")
        remaining = list(self.attachments)
        for embedded, content in unpacked_files(header.metadata, name) if self.path else ():
            # Files may have been renamed since, so any with the same role may be the one.
            peers = [attachment for attachment in remaining if attachment.role == embedded.role]
            equal = next((peer for peer in peers if peer.equals(content)), None)
            if equal is None:
                state = "differs from the source's" if peers else "has no counterpart in the source"
                raise self.mismatch(name, f"its embedded {embedded.role} {embedded.name} {state}.")
            remaining.remove(equal)
        # Another program's header lacks the small values that shards hold.
        held = header.scientific["source_metadata"].items()
        undescribed = [
            file for file in self.files if not self.shard_fields.get(file.path, {}).items() <= held
        ]
        return self._origin([*remaining, *(Attachment("skeleton", file) for file in undescribed)])


def check_frames(name: str, frames: int, detector: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """What a source may be, checked before anything is allocated for it."""
    if dtype.name not in TYPED_LANES.dtypes:
        raise SourceError(
            f"{name} holds {dtype} values, but a .qem holds integers and floats of up to 64 bits. "
            "Convert the values first, and pass them from Python as an array."
        )
    if not 0 < detector[0] * detector[1] <= MOST_PIXELS:
        raise SourceError(
            f"{name} has frames of {shape_text(detector)} pixels; the limit is 1 to {MOST_PIXELS:,} pixels. "
            "Check that the last two axes are the detector's."
        )
    if frames > MOST_FRAMES:
        raise SourceError(
            f"{name} has {frames:,} frames; the limit is {MOST_FRAMES:,}. Make it several scans."
        )


def _dropping_order(file: EmbeddedFile) -> tuple[bool, int]:
    return file.role == "companion", len(file.record["data"])


def _fitting_fields(fields: Json) -> Json:
    if len(serialise(fields)) <= _MOST_FIELD_BYTES:
        return fields
    kept, room = {}, _MOST_FIELD_BYTES
    for key, value in fields.items():
        if (size := len(serialise({key: value}))) <= room:
            kept[key], room = value, room - size
    return kept
