"""Reading a header, our extension included, and checking all that can be checked without the body."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from qem_dask.codecs.base import (
    LONGEST_AXIS,
    Chunk,
    Codec,
    Encoding,
    Shape,
    UnsupportedCodecError,
    codec_named,
)
from qem_dask.codecs.lanes import FLOAT8_TYPES
from qem_dask.format.envelope import (
    CONTAINER,
    EXTENSION_KEY,
    EXTENSION_VERSION,
    MOST_PARTS,
    Envelope,
    Extension,
    Origin,
    Part,
    body_digest,
    read_envelope,
    segment_count,
    unpack_mask,
)
from qem_dask.format.scientific import check_changes_are_declared, check_scientific_metadata, update_words
from qem_dask.format.source_files import recorded_location
from qem_dask.util.extras import install_line
from qem_dask.util.fields import (
    FormatError,
    Json,
    all_of_kind,
    integer,
    integers,
    is_digest,
    is_finite,
    of_kind,
    require,
)
from qem_dask.util.memory import Mask
from qem_dask.util.text import positions_text, shape_text

_CHECKSUM = re.compile("[0-9a-f]{16}")
_WHOLE_NUMBER_TYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]


def read_extension(
    scientific: Json, metadata: Json, digests: Sequence[str], chunks: int, pixels: int
) -> Extension | None:
    """Parse our extension. Returns None if it is absent, of another version, or about another body."""
    found = scientific.get("extensions", {}).get(EXTENSION_KEY)
    if not isinstance(found, dict):
        return None
    if found.get("version") != EXTENSION_VERSION or found.get("body") != body_digest(digests):
        return None
    checksums = _texts(found, "chunk_xxh3")
    require(
        len(checksums) == chunks and all(map(_CHECKSUM.fullmatch, checksums)),
        "chunk_xxh3 must hold one checksum for each chunk",
    )
    markers = of_kind(found.get("marker_pixels"), list, "marker_pixels")
    origin = None
    if "complete" in found:
        verified = found.get("verified")
        origin = Origin(
            of_kind(found.get("selection"), dict, "selection"),
            of_kind(found.get("scan_shape_from"), str, "scan_shape_from"),
            of_kind(found.get("fingerprint"), str, "fingerprint"),
            _texts(found, "left_out"),
            _texts(found, "must_keep"),
            of_kind(found.get("axes", ""), str, "axes"),
            of_kind(found.get("axes_from", ""), str, "axes_from"),
            verified=verified if isinstance(verified, bool) else None,
            location=of_kind(found.get("location", recorded_location(metadata)), str, "location"),
            part=_part(of_kind(found["part"], dict, "part")) if "part" in found else None,
        )
    amendments = _objects(found, "amendments")
    for amendment in amendments:
        of_kind(amendment.get("date"), str, "the date of an amendment")
        of_kind(amendment.get("note", ""), str, "a note")
    markers = [integer(pixel, "a marker pixel", 0, pixels - 1) for pixel in markers]
    return Extension(checksums, markers, origin, _objects(found, "embedded"), amendments)


def _part(found: Json) -> Part:
    count = integer(found.get("count"), "the count of a series", 1, MOST_PARTS)
    name, axis, unit, series = (
        of_kind(found.get(key, ""), str, f"the {key} of a part")
        for key in ("name", "axis", "unit", "series_id")
    )
    index, value = integer(found.get("index"), "the index of a part", 0, count - 1), found.get("value")
    return Part(index, count, name, axis, value if is_finite(value) else None, unit, series)


def _objects(section: Json, key: str) -> list[Json]:
    return list(all_of_kind(of_kind(section.get(key, []), list, key), dict, f"each of {key}"))


def _texts(section: Json, key: str) -> tuple[str, ...]:
    return tuple(all_of_kind(of_kind(section.get(key), list, key), str, f"each of {key}"))


@dataclass(frozen=True)
class Header:
    """A header that was read and checked."""

    document: Json
    sha256: str  # of the header as it is stored
    encoding: Encoding
    chunks: list[Chunk]
    digests: list[str]
    body_offset: int
    body_bytes: int
    extension: Extension | None

    @property
    def scientific(self) -> Json:
        return of_kind(self.document["scientific_metadata"], dict, "scientific_metadata")

    @property
    def metadata(self) -> Json:
        return of_kind(self.document.get("metadata", {}), dict, "metadata")

    @property
    def origin(self) -> Origin | None:
        return self.extension.origin if self.extension else None

    @property
    def has_lost_markers(self) -> bool:
        """Whether the file lists marker pixels in an extension that no longer applies."""
        found = self.scientific.get("extensions", {}).get(EXTENSION_KEY)
        return self.extension is None and isinstance(found, dict) and bool(found.get("marker_pixels"))


def read_header(file: BinaryIO, file_bytes: int | None) -> Header:
    """Read and check a file's header. With no `file_bytes`, the body may be cut short or missing."""
    envelope = read_envelope(file)
    try:
        return _checked_header(envelope, file_bytes)
    except (_WrongSizeError, UnsupportedCodecError):
        raise
    except FormatError as error:  # the header's checksum is right, so no repair would change it
        raise UnsupportedCodecError(
            f"its header is intact, but of a kind that this version does not know: {error}. "
            "Upgrade qem_dask, or use the program that wrote it"
        ) from None


class _WrongSizeError(FormatError):
    """A file is shorter or longer than its header says."""


def _checked_header(envelope: Envelope, file_bytes: int | None) -> Header:
    document, sha256, body_offset = envelope
    for key, expected in CONTAINER.items():
        found = document.get(key)
        require(
            found == expected and type(found) is type(expected), f"{key} is {found!r:.40}, not {expected!r}"
        )
    codec = codec_named(of_kind(document.get("codec"), str, "codec"))
    require(document.get("profile") == codec.name, "profile must equal codec")
    codec.check_header(document)
    codec = codec.for_file(document)

    body_bytes = integer(document.get("bytes"), "bytes", 1)
    expected_bytes = body_offset + body_bytes
    if file_bytes is not None and file_bytes != expected_bytes:
        problem = f"it has {file_bytes:,} bytes where its header says {expected_bytes:,}"
        if file_bytes < expected_bytes:
            problem += _truncation(document, codec, file_bytes - body_offset)
        raise _WrongSizeError(problem)
    digests = of_kind(document.get("sha256"), list, "sha256")
    require(
        len(digests) == segment_count(body_bytes) and all(map(is_digest, digests)),
        "sha256 must hold one digest for each 64 MiB of the body",
    )

    shape = _read_shape(document)
    # The body bounds the detector, so a lying shape cannot make us allocate a huge mask.
    require(shape[2] * shape[3] <= body_bytes, f"the body is too small for {shape_text(shape[2:])} pixels")
    stored_dtype = _stored_dtype(document["dtype"])
    encoding = Encoding(codec, shape, stored_dtype, stored_dtype, _read_valid(document, codec, shape))
    chunks = _read_chunks(document, codec)
    _check_chunks(chunks, encoding, body_bytes)
    codec.dark_frame(document, shape[2:])  # to check it

    scientific = of_kind(document.get("scientific_metadata"), dict, "scientific_metadata")
    check_scientific_metadata(scientific, shape)
    metadata = of_kind(document.get("metadata", {}), dict, "metadata")
    check_changes_are_declared(metadata, document["dtype"], scientific["processing"])
    extension = read_extension(scientific, metadata, digests, len(chunks), encoding.pixels)
    encoding = _as_in_source(encoding, metadata, scientific, extension)
    update_words(scientific, metadata, is_ours=bool(extension and extension.origin))
    is_whole = extension and any(each.get("role") in ("remainder", "store") for each in extension.embedded)
    if extension and extension.origin and "source_dtype" not in metadata and not is_whole:
        extension = replace(extension, origin=_without_metadata(extension.origin, scientific))
    return Header(document, sha256, encoding, chunks, digests, body_offset, body_bytes, extension)


def _truncation(document: Json, codec: Codec, body_present: int) -> str:
    """Say which scan positions a truncated file has lost, as the end of a sentence."""
    shape = _read_shape(document)
    for chunk in _read_chunks(document, codec):
        if chunk.stop > body_present:
            total = shape[0] * shape[1]
            frames = range(integer(chunk.first, "first", 0, total - 1), total)
            return f", so it is truncated, and {positions_text([frames], shape)} cannot be read"
    return ", so it is truncated"


def _read_shape(document: Json) -> Shape:
    sizes = of_kind(document.get("shape"), list, "shape")
    require(len(sizes) == 4, "shape must have four axes")
    rows, columns, height, width = (integer(size, "an axis", 1, LONGEST_AXIS) for size in sizes)
    return rows, columns, height, width


def _stored_dtype(name: str) -> np.dtype[Any]:
    if name not in FLOAT8_TYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedCodecError(
            f"it holds {name}, which NumPy lacks. Install ml_dtypes ({install_line('ml_dtypes')})"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def _read_valid(document: Json, codec: Codec, shape: Shape) -> Mask:
    if not codec.has_valid:
        return np.ones(shape[2:], bool)
    text = of_kind(document.get("valid"), str, "valid")
    digits = 2 * -(-shape[2] * shape[3] // 8)
    require(len(text) == digits and re.fullmatch("[0-9a-f]*", text), f"valid must be {digits} hex digits")
    return unpack_mask(text, shape[2:])


def _read_chunks(document: Json, codec: Codec) -> list[Chunk]:
    """Parse the list of chunks, a field at a time, which is much quicker than a chunk at a time."""
    entries = all_of_kind(of_kind(document.get("chunks"), list, "chunks"), dict, "a chunk")
    firsts, frames = integers(entries, "first"), integers(entries, "scans", 1)
    return list(map(Chunk, firsts, frames, zip(*codec.read_arrays(entries), strict=True)))


def _check_chunks(chunks: Sequence[Chunk], encoding: Encoding, body_bytes: int) -> None:
    """Check that the chunks cover the frames and the body without a gap.

    There may be very many, so no message is made before it is needed.
    """
    codec, alignment = encoding.codec, encoding.codec.alignment
    next_frame = next_byte = 0
    bounds = {
        frames: [
            (each.start, each.stop) for each in codec.array_bounds(frames, encoding.lanes, encoding.fields)
        ]
        for frames in {chunk.frames for chunk in chunks}
    }
    for chunk in chunks:
        first, frames, arrays = chunk
        if first != next_frame:
            raise FormatError(f"the chunks have a gap or an overlap at frame {next_frame}")
        for (offset, size), (least, too_large) in zip(arrays, bounds[frames], strict=True):
            if not least <= size < too_large:
                raise FormatError(f"an array of {chunk} has the wrong size")
            if offset != next_byte + -next_byte % alignment:
                raise FormatError(f"an array of {chunk} is misplaced")
            next_byte = offset + size
        next_frame = first + frames
    require(next_frame == encoding.frames, f"the chunks hold {next_frame:,} of {encoding.frames:,} frames")
    require(next_byte == body_bytes, "the last array does not end where the body does")


def _without_metadata(origin: Origin, scientific: Json) -> Origin:
    """Mark a copy as incomplete because another program dropped its embedded files.

    When quantem.gpu's Swift writer saves a file again, it keeps our extension and replaces `metadata`.
    """
    if scientific["source_metadata_coverage"] == "unknown":  # an array has no files
        return origin
    lost = "the source's embedded files, which another program dropped when it saved this one"
    return replace(origin, left_out=(*origin.left_out, lost))


def _as_in_source(
    encoding: Encoding, metadata: Json, scientific: Json, extension: Extension | None
) -> Encoding:
    """Undo the narrowing that the file declares, so that readers get the source's type and values."""
    if encoding.codec.is_lossy:
        return replace(encoding, dtype=np.dtype(np.float32))
    records = (each for each in scientific["processing"] if each["operation"] == "exact_integer_narrowing")
    name = metadata.get("source_dtype") or next((each.get("source_dtype") for each in records), None)
    if name in _WHOLE_NUMBER_TYPES and encoding.lanes_are_counts and np.can_cast(encoding.dtype, name):
        encoding = replace(encoding, dtype=np.dtype(name))
    if extension and extension.marker_pixels:
        markers = np.array(extension.marker_pixels, np.int64)
        require(
            encoding.is_narrowed and encoding.dtype == np.uint32 and not encoding.valid.flat[markers].any(),
            "marker pixels must be flagged pixels of a narrowed uint32 source",
        )
        encoding = replace(encoding, marker_pixels=markers)
    return encoding
