"""Planning a conversion: all that is decided before any task runs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask._version import VERSION
from qem_dask.cluster.crew import Crew
from qem_dask.cluster.run import chunks_per_span, cut_spans, joined
from qem_dask.codecs import chosen_codec
from qem_dask.codecs.base import EncodedChunk, Encoding, Survey
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import UsageError
from qem_dask.format.calibration import Quantities
from qem_dask.format.document import Body, compose_document
from qem_dask.format.envelope import pack_envelope
from qem_dask.format.header import pack_mask
from qem_dask.sources.dataset_yaml import Notes
from qem_dask.sources.raw import RawSource
from qem_dask.sources.reader import Reader
from qem_dask.sources.source import Source, SourceFile
from qem_dask.support.fields import serialise


@dataclass(frozen=True, kw_only=True)
class Options:
    # These shape the file.
    overrides: Quantities = field(default_factory=dict)
    codec: str | None = None  # by default the source's own, or the standard one
    narrow: bool = False
    source_hashes: bool = False
    # These leave its bytes alone.
    verify: bool = False
    via_hdf5: bool = False
    dry: bool = False
    overwrite: bool = False
    keep_both: bool = False  # if the output is another scan's copy, take a name beside it
    parity: bool = False
    skip_larger: bool = False
    every_host_writes: bool = False
    profile: bool = False
    protected: Sequence[Path] = ()  # other inputs, which the output must not replace

    def __post_init__(self) -> None:
        if self.codec is not None:
            chosen_codec(self.codec)
        if self.dry and self.verify:
            raise UsageError("--dry writes nothing, so there is nothing to verify. Choose one of them.")


class Span(NamedTuple):
    """The work of one task."""

    reader: Reader
    encoding: Encoding
    chunks: Sequence[range]
    hashed: Sequence[SourceFile] = ()  # hashed while the page cache still holds them


class EncodedSpan(NamedTuple):
    chunks: list[EncodedChunk]
    digests: dict[Path, str]  # of source files

    def without_bytes(self) -> "EncodedSpan":
        return self._replace(chunks=[chunk._replace(data=None) for chunk in self.chunks])


class Plan:
    """One way to store a source, with the header that goes with it."""

    def __init__(self, source: Source, encoding: Encoding, options: Options) -> None:
        self.source, self.encoding, self._options = source, encoding, options
        # This reads every shard's metadata. Doing it beside the first tasks gains nothing: both need the GIL.
        self.description, self.body_offset = source.describe(
            encoding, options.overrides, source_hashes=options.source_hashes
        )
        self.chunks = source.chunk_ranges(encoding)
        self.frame_bytes = source.frame_bytes(encoding)  # an estimate
        self.hashed = source.files if options.source_hashes else []

    def spans(self, crew: Crew | None, first_chunk: int = 0) -> Iterator[Span]:
        reader, length = self.source.reader, len(self.chunks[0])
        # Results that wait for no writer may be twice as large, which halves Dask's share of the time.
        chunk_bytes = -(-length * self.frame_bytes // (2 if self._options.dry else 1))
        longest = chunks_per_span(crew, len(self.chunks), length * self.encoding.lanes, chunk_bytes)
        middles = reader.middle_frames()  # the span that reads a shard's middle reads the most of it
        for chunks in cut_spans(self.chunks[first_chunk:], longest, reader.boundaries()):
            frames = joined(chunks)
            hashed = [file for file in self.hashed if middles.get(file.path, 0) in frames]
            yield Span(reader.part(frames), self.encoding, chunks, hashed)

    def conclude(self, survey: Survey, digests: dict[Path, str]) -> None:
        """Add what only encoding could tell. uint8 and uint16 have the same body."""
        if self._options.narrow and self.encoding.stored_dtype == np.uint16 and survey.highest_lane <= 0xFF:
            self.encoding = replace(self.encoding, stored_dtype=np.dtype(np.uint8))
        if digests:
            metadata = self.description.metadata
            listed = self.source.listed_digests([digests[file.path] for file in self.source.files])
            files = zip(metadata["source_files"], listed, strict=True)
            entries = [entry | {"sha256": digest} for entry, digest in files]
            self.description = replace(self.description, metadata=metadata | {"source_files": entries})

    def envelope(self, body: Body) -> bytes:
        return pack_envelope(compose_document(self.description, self.encoding, body), self.body_offset)


def plan_warnings(source: Source, options: Options) -> list[str]:
    warnings, notes = list(source.warnings), source.notes if isinstance(source, RawSource) else Notes()
    warnings += [f"For {source.name}, {warning}" for warning in notes.displaced_by(options.overrides)]
    if options.codec not in (None, source.encodings(options.codec)[0].codec.choice):
        warnings.append(
            f"{source.name} holds {source.dtype}, which {options.codec} does not take. "
            "Storing it as --codec standard would."
        )
    return warnings


def identity_of(source: Source, options: Options) -> str | None:
    """Equal for two runs only if they give the same file. With None, a run cannot be resumed.

    Its second word alone differs if the source was touched in between, which may or may not have changed it.
    """
    if not (source.path and isinstance(source, RawSource)):
        return None
    shaping = [options.overrides, options.codec or STANDARD.choice, options.narrow, options.source_hashes]
    shaping += [source.axes, dict(source.notes.overrides), source.notes.sample]
    facts = [VERSION, source.expectations, source.shape, source.selection, pack_mask(source.valid), shaping]
    stamps = [(file.changed_ns, file.inode) for file in source.files]
    return " ".join(hashlib.sha256(serialise(part)).hexdigest() for part in (facts, stamps))
