"""Composing the header of a new file, and bounding its size before the body exists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qem_dask.codecs.base import Chunk, Encoding, Extent
from qem_dask.format.additions import additions, with_additions
from qem_dask.format.embedded import MOST_UNPACKED_BYTES, EmbeddedFile, embedded_files
from qem_dask.format.envelope import LARGEST_HEADER, PREFIX, segment_count
from qem_dask.format.header import CONTAINER, Extension, Header, Origin, pack_mask
from qem_dask.format.paths import metadata_without_folders, private_names, scientific_without_folders
from qem_dask.util.fields import Json, naming_damage, serialise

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
NARROWING_OPERATIONS = ("exact_integer_narrowing", "flagged_marker_zeroing")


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
    def of(cls, header: Header) -> "Description":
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
        """Return it as it is written: with no folder of the source, whoever made the first header."""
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
        return [{"date": each["date"], "text": each["note"]} for each in self.amendments if "note" in each]

    def earlier(self, key: str) -> list[Any]:
        """The values that amendments have replaced."""
        replaced = (each.get("earlier") for each in self.amendments)
        return [values[key] for values in replaced if isinstance(values, dict) and key in values]

    def embedded(self, name: object) -> list[EmbeddedFile]:
        with naming_damage(name):
            return list(embedded_files(self.metadata, self.extended))

    def unpacked(self, name: object) -> Iterator[tuple[EmbeddedFile, bytes]]:
        room = MOST_UNPACKED_BYTES
        with naming_damage(name):
            for file in self.embedded(name):
                content = file.content(room)
                room -= len(content)
                yield file, content


@dataclass(frozen=True)
class Body:
    chunks: Sequence[Chunk]
    checksums: Sequence[str]
    digests: Sequence[str]

    @property
    def size(self) -> int:
        return self.chunks[-1].stop


def compose_document(description: Description, encoding: Encoding, body: Body) -> Json:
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
    """Where a body of these chunks can start."""
    body = Body(chunks, [_BLANK_CHECKSUM] * len(chunks), [BLANK_DIGEST] * segment_count(chunks[-1].stop))
    size = PREFIX.size + len(serialise(compose_document(description, encoding, body)))
    return size + -size % _BODY_ALIGNMENT


def body_offset_bound(description: Description, encoding: Encoding) -> int:
    """Where the body can start, whatever the counts are. Over LATEST_BODY_OFFSET, nowhere."""
    codec, chunks = encoding.codec, -(-encoding.frames // encoding.chunk_frames)
    frames = min(encoding.chunk_frames, encoding.frames)
    tables = codec.array_bounds(frames, encoding.lanes, encoding.fields)[1:]
    sizes = [codec.stream_bound(frames) * encoding.lanes, *(bound[-1] for bound in tables)]
    body_bytes = chunks * (sum(sizes) + len(sizes) * codec.alignment)
    widest = Chunk(encoding.frames, frames, tuple(Extent(body_bytes, size) for size in sizes))
    checksum, digest = _BLANK_CHECKSUM, BLANK_DIGEST
    size = len(serialise(compose_document(description, encoding, Body([widest], [checksum], [digest]))))
    size += (chunks - 1) * len(serialise([codec.entry(widest), checksum]))
    size += segment_count(body_bytes) * len(serialise([digest]))
    size += PREFIX.size + _NARROWING_ROOM
    return size + -size % _BODY_ALIGNMENT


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
    details: tuple[Json, Json] = ({"source_dtype": source, "stored_dtype": stored}, {"value_count": zeroed})
    scientific["processing"] = scientific["processing"] + [
        {"operation": operation, "changes_measurements": False} | detail
        for operation, detail, happened in zip(
            NARROWING_OPERATIONS, details, (encoding.is_narrowed, zeroed), strict=True
        )
        if happened and operation not in declared
    ]
    return scientific, metadata
