"""The envelope of a .qem: everything before the body, which is a prefix of 56 bytes and a JSON header.

This module composes a header, with our extension in it, and bounds its size before the body exists.
`header.py` parses and checks a header that was read. docs/reference/format.md specifies the keys.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from qem_dask.codecs.base import Chunk, Encoding, Extent, UnsupportedCodecError
from qem_dask.format.source_files import (
    MOST_UNPACKED_BYTES,
    EmbeddedFile,
    embedded_files,
    metadata_without_folders,
    private_names,
    scientific_without_folders,
)
from qem_dask.util.fields import Json, naming_damage, parse_object, require, serialise
from qem_dask.util.memory import Mask

if TYPE_CHECKING:
    from qem_dask.format.header import Header

MAGIC = b"QEMDATA1"
_PAIRED_MAGIC = b"QGPUPAIR"
PREFIX = struct.Struct("<8sQQ32s")
LARGEST_HEADER = 16 * 2**20
MOST_PARTS = 10_000  # of a series, whose files are numbered with four digits
SEGMENT_BYTES = 64 * 2**20  # the header has a SHA-256 for each segment of the body
CONTAINER = {"container": "quantem.qem", "container_version": 1, "version": 1}
EXTENSION_KEY, EXTENSION_VERSION = "qem_dask", 1
_SCAN_SECTION = "scan"  # of our extension: see `additions`

_BODY_ALIGNMENT = 4096  # a page, so that the header, written last, shares none with the body
LATEST_BODY_OFFSET = (PREFIX.size + LARGEST_HEADER) // _BODY_ALIGNMENT * _BODY_ALIGNMENT
# Narrowing is decided after the room is reserved; this covers its keys and records.
_NARROWING_ROOM = 512
_BLANK_CHECKSUM, BLANK_DIGEST = "0" * 16, "0" * 64
_OUR_KEYS = {
    *CONTAINER,
    *("codec", "profile", "shape", "dtype", "valid", "bytes", "sha256", "chunks"),
    *("scientific_metadata", "metadata"),
}
DATE_KEY = "acquisition_date"  # in `metadata`
_NARROWING, _ZEROING = "exact_integer_narrowing", "flagged_marker_zeroing"
NARROWING_OPERATIONS = (_NARROWING, _ZEROING)


# The prefix, and the digests of the body


def segment_count(body_bytes: int) -> int:
    """Return how many segments, each with its own SHA-256, cover so many bytes of a body."""
    return -(-body_bytes // SEGMENT_BYTES)


def segment_range(segment: int, body_bytes: int) -> range:
    """Return the bytes of the body that a segment covers."""
    return range(segment * SEGMENT_BYTES, min((segment + 1) * SEGMENT_BYTES, body_bytes))


def pack_envelope(document: Json, body_offset: int) -> bytes:
    """Serialise everything before the body, padded with spaces to reach `body_offset`."""
    room = body_offset - PREFIX.size
    header = serialise(document).ljust(room)
    if len(header) > room:
        raise AssertionError(f"a header of {len(header)} bytes outgrew the {room} reserved for it")
    return PREFIX.pack(MAGIC, room, body_offset, hashlib.sha256(header).digest()) + header


class Envelope(NamedTuple):
    """A file's header as JSON, the header's SHA-256, and the position of the body."""

    document: Json
    sha256: str
    body_offset: int


def read_envelope(file: BinaryIO) -> Envelope:
    """Read what stands before a file's body, and check the header's SHA-256."""
    prefix = file.read(PREFIX.size)
    if prefix.startswith(_PAIRED_MAGIC):
        raise UnsupportedCodecError(
            "it is in quantem.gpu's paired format. Save it as a .qem with that program"
        )
    require(prefix.startswith(MAGIC), f"it does not begin with {MAGIC.decode()}")
    require(len(prefix) == PREFIX.size, "it ends before its header")
    _, length, body_offset, digest = PREFIX.unpack(prefix)
    require(1 <= length <= LARGEST_HEADER, f"its header claims {length:,} bytes")
    require(body_offset == PREFIX.size + length, "its body does not start where its header ends")
    header = file.read(length)
    require(len(header) == length, "it ends inside its header")
    found = hashlib.sha256(header).digest()
    require(found == digest, f"its header has SHA-256 {found.hex()}, not the recorded {digest.hex()}")
    return Envelope(parse_object(header, "the header"), digest.hex(), body_offset)


def body_digest(digests: Sequence[str]) -> str:
    """Return one SHA-256 that identifies a body, from the digests of its segments."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


# Our extension


@dataclass(frozen=True)
class Part:
    """The place of a scan among the several that its source holds."""

    index: int
    count: int
    name: str  # as --channel takes it
    axis: str = ""  # what changes from scan to scan, such as "time" or "tilt"
    value: float | None = None  # along that axis
    unit: str = ""
    # What the files of one series share. Empty for a scan that was converted alone, or derived.
    series_id: str = ""


@dataclass(frozen=True)
class Origin:
    """How a copy relates to its source: what was chosen, and what was left out."""

    # The dataset, channel and so on that were converted; verification makes the same choice.
    selection: Json = field(default_factory=dict)
    scan_shape_from: str = "unknown"
    fingerprint: str = ""  # of the source files' names, sizes and times
    left_out: tuple[str, ...] = ()
    must_keep: tuple[str, ...] = ()  # source files, relative to the master's folder
    axes: str = ""  # as the source stores them; empty for a Dectris acquisition
    axes_from: str = ""  # user, file or assumed
    # The file got its name only after every count was compared. None if its writer did not say.
    verified: bool | None = None
    location: str = ""  # the SHA-256 of the source's real path; empty for an array
    # A part of a series has the series' other scans first in `left_out`: alone, it is never complete.
    part: Part | None = None

    @property
    def complete(self) -> bool:
        return not self.left_out


@dataclass(frozen=True)
class Extension:
    """What qem_dask records about a body, under `scientific_metadata.extensions.qem_dask`."""

    chunk_checksums: Sequence[str]  # xxh3-64 of each chunk, from its first array to its last
    marker_pixels: Sequence[int]
    origin: Origin | None  # None if another program made the first copy
    embedded: Sequence[Json] = ()
    amendments: Sequence[Json] = ()  # oldest first: each has a `date`, and a `note` or `earlier` values

    def to_json(self, body_digests: Sequence[str]) -> Json:
        section = asdict(self.origin) | {"complete": self.origin.complete} if self.origin else {}
        if not section.get("part"):
            section.pop("part", None)
        section |= {
            "version": EXTENSION_VERSION,
            "body": body_digest(body_digests),
            "chunk_xxh3": list(self.chunk_checksums),
            "marker_pixels": list(self.marker_pixels),
        }
        if self.embedded:
            section["embedded"] = list(self.embedded)
        if self.amendments:
            section["amendments"] = list(self.amendments)
        return section


def additions(scientific: Json) -> Json:
    """Return what our extension says about the scan, by name. The values are unchecked.

    These entries hold what the format has no place for. Unlike the rest of the extension they describe the
    scan and not the body, so every copy carries them on, and they still hold after another program has
    rewritten the body.
    """
    extension = scientific.get("extensions", {}).get(EXTENSION_KEY)
    found = extension.get(_SCAN_SECTION) if isinstance(extension, dict) else None
    return found if isinstance(found, dict) else {}


def first_body(scientific: Json, digests: Sequence[str]) -> str:
    """Return the digest that a file's body had before it was first encoded anew in place.

    It stands for the source in a file that names none, so that an audit knows the file again.
    """
    return str(additions(scientific).get("first_body") or body_digest(digests))


def with_additions(scientific: Json, entries: Json, about_body: Json | None = None) -> Json:
    """Return the metadata with our extension made anew, from exactly these entries and `about_body`."""
    others = {key: each for key, each in scientific.get("extensions", {}).items() if key != EXTENSION_KEY}
    extension = dict(about_body or {})
    if entries:
        extension[_SCAN_SECTION] = entries
    if extension:
        return scientific | {"extensions": others | {EXTENSION_KEY: extension}}
    return scientific | {"extensions": others} if "extensions" in scientific else scientific


# Composing a header


@dataclass(frozen=True)
class Description:
    """What a header says about a scan, whichever way its counts are stored."""

    scientific: Json
    metadata: Json
    origin: Origin | None
    others: Json = field(default_factory=dict)  # top-level keys of a copied header that we do not write
    extended: Sequence[Json] = ()  # embedded files for which `metadata` has no key
    amendments: Sequence[Json] = ()

    @classmethod
    def of(cls, header: "Header") -> "Description":
        """Take the description from a header that was read."""
        ours = _OUR_KEYS | header.encoding.codec.header_keys().keys()
        others = {key: value for key, value in header.document.items() if key not in ours}
        return cls(
            header.scientific,
            header.metadata,
            header.origin,
            others,
            header.extension.embedded if header.extension else (),
            header.extension.amendments if header.extension else (),
        )

    def without_folders(self) -> "Description":
        """Return the description as it is written: with no folder of the source in it."""
        origin = self.origin
        if origin:
            origin = replace(origin, must_keep=tuple(private_names(origin.must_keep).values()))
        return replace(
            self,
            scientific=scientific_without_folders(self.scientific),
            metadata=metadata_without_folders(self.metadata),
            origin=origin,
        )

    @property
    def notes(self) -> list[Json]:
        """The notes that `amend` has added, oldest first."""
        return [{"date": each["date"], "text": each["note"]} for each in self.amendments if "note" in each]

    def earlier(self, key: str) -> list[Any]:
        """List the values of `key` that amendments have replaced, oldest first."""
        replaced = (each.get("earlier") for each in self.amendments)
        return [values[key] for values in replaced if isinstance(values, dict) and key in values]

    def embedded(self, name: object) -> list[EmbeddedFile]:
        """List the embedded files, still packed. `name` is what an error calls the .qem."""
        with naming_damage(name):
            return list(embedded_files(self.metadata, self.extended))

    def unpacked(self, name: object) -> Iterator[tuple[EmbeddedFile, bytes]]:
        """Yield each embedded file with its contents, within the limit for all of them together."""
        room = MOST_UNPACKED_BYTES
        with naming_damage(name):
            for file in self.embedded(name):
                content = file.content(room)
                room -= len(content)
                yield file, content


@dataclass(frozen=True)
class Body:
    """What a header must know of a finished body: its chunks, their xxh3, and each segment's SHA-256."""

    chunks: Sequence[Chunk]
    checksums: Sequence[str]
    digests: Sequence[str]

    @property
    def size(self) -> int:
        return self.chunks[-1].stop


def compose_document(description: Description, encoding: Encoding, body: Body) -> Json:
    """Compose the header of a new file, as JSON."""
    description = description.without_folders()
    ours = Extension(
        body.checksums,
        encoding.marker_pixels.tolist(),
        description.origin,
        description.extended,
        description.amendments,
    )
    scientific, metadata = _with_narrowing(description, encoding)
    scientific = with_additions(scientific, additions(scientific), ours.to_json(body.digests))
    document = (
        description.others
        | CONTAINER
        | {
            "codec": encoding.codec.name,
            "profile": encoding.codec.name,
            "shape": list(encoding.shape),
            "dtype": encoding.stored_dtype.name,
            "valid": pack_mask(encoding.valid),
            "bytes": body.size,
            "sha256": list(body.digests),
            "chunks": [encoding.codec.entry(chunk) for chunk in body.chunks],
            "scientific_metadata": scientific,
            "metadata": metadata,
        }
    )
    if not encoding.codec.has_valid:
        del document["valid"]
    return document | encoding.codec.header_keys()


def body_offset_for(description: Description, encoding: Encoding, chunks: Sequence[Chunk]) -> int:
    """Return where a body of exactly these chunks can start."""
    body = Body(chunks, [_BLANK_CHECKSUM] * len(chunks), [BLANK_DIGEST] * segment_count(chunks[-1].stop))
    size = PREFIX.size + len(serialise(compose_document(description, encoding, body)))
    return size + -size % _BODY_ALIGNMENT


def body_offset_bound(description: Description, encoding: Encoding) -> int:
    """Return an offset for the body that leaves room for the header, whatever the counts are.

    A result above LATEST_BODY_OFFSET means that the header may not fit.
    """
    codec = encoding.codec
    chunks = -(-encoding.frames // encoding.chunk_frames)
    frames = min(encoding.chunk_frames, encoding.frames)
    tables = codec.array_bounds(frames, encoding.lanes, encoding.fields)[1:]
    sizes = [codec.stream_bound(frames) * encoding.lanes, *(bound[-1] for bound in tables)]
    body_bytes = chunks * (sum(sizes) + len(sizes) * codec.alignment)
    widest = Chunk(encoding.frames, frames, tuple(Extent(body_bytes, size) for size in sizes))
    one_chunk = Body([widest], [_BLANK_CHECKSUM], [BLANK_DIGEST])
    size = len(serialise(compose_document(description, encoding, one_chunk)))
    size += (chunks - 1) * len(serialise([codec.entry(widest), _BLANK_CHECKSUM]))
    size += segment_count(body_bytes) * len(serialise([BLANK_DIGEST]))
    size += PREFIX.size + _NARROWING_ROOM
    return size + -size % _BODY_ALIGNMENT


def processing_record(operation: str, **details: object) -> Json:
    """Make an entry of `processing`, for a step that changes no measurement."""
    return {"operation": operation, "changes_measurements": False, **details}


def _with_narrowing(description: Description, encoding: Encoding) -> tuple[Json, Json]:
    """Declare how the stored values stand to the source's, unless the header is a copy."""
    scientific, metadata = dict(description.scientific), dict(description.metadata)
    if "source_dtype" in metadata or description.origin is None:
        return scientific, metadata
    source, stored = encoding.dtype.name, encoding.stored_dtype.name
    zeroed = encoding.marker_pixels.size * encoding.frames
    metadata = (
        {
            "file_counts_exact": not zeroed,
            "working_counts_exact": True,
            "flagged_markers_stored_as_zero": zeroed,
            "detector_mask_policy": "flagged-markers-stored-as-zero" if zeroed else "preserve-stored-counts",
        }
        | metadata
        | {"source_dtype": source, "dtype": stored}
    )
    declared = [record["operation"] for record in scientific["processing"]]  # if Swift has saved it since
    records = list(scientific["processing"])
    if encoding.is_narrowed and _NARROWING not in declared:
        records.append(processing_record(_NARROWING, source_dtype=source, stored_dtype=stored))
    if zeroed and _ZEROING not in declared:
        records.append(processing_record(_ZEROING, value_count=zeroed))
    scientific["processing"] = records
    return scientific, metadata


def pack_mask(mask: Mask) -> str:
    """Spell a mask as a header does: in hex, with one bit for each pixel."""
    return np.packbits(mask).tobytes().hex()


def unpack_mask(text: str, detector: tuple[int, int]) -> Mask:
    """Read a mask that `pack_mask` has spelled."""
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8))
    return bits[: detector[0] * detector[1]].astype(bool).reshape(detector)
