"""Planning a conversion: all that is decided before any task runs."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qem_dask._version import VERSION
from qem_dask.backends.candidates import candidate_encodings, estimate_frame_bytes, first_frame
from qem_dask.backends.choice import get_backend
from qem_dask.backends.encoder import Survey, batch_frames, scratch_bytes
from qem_dask.format.calibration import Quantities
from qem_dask.format.codecs import COMPACT, check_codec_choice
from qem_dask.format.document import Body, Description, compose_document
from qem_dask.format.encoding import Encoding, pack_mask
from qem_dask.format.envelope import pack_envelope
from qem_dask.format.fields import serialise
from qem_dask.graphs.crew import Crew
from qem_dask.graphs.spans import chunks_per_span, cut_spans
from qem_dask.graphs.tasks import Span
from qem_dask.sources.description import Describer, with_source_hashes
from qem_dask.sources.files import SourceFile
from qem_dask.sources.shard_reader import ShardReader
from qem_dask.sources.source import Source
from qem_dask.sources.stored import FrameReader


@dataclass(frozen=True)
class Recipe:
    """The options that shape the file."""

    overrides: Quantities
    codec: str = "standard"
    narrow: bool = False
    source_hashes: bool = False

    def __post_init__(self) -> None:
        check_codec_choice(self.codec)


@dataclass(frozen=True, eq=False)
class Attempt:
    """One way to store the frames, with the header that goes with it."""

    reader: FrameReader
    encoding: Encoding
    description: Description
    body_offset: int
    frame_bytes: int  # an estimate
    hashed: tuple[tuple[int, SourceFile], ...] = ()  # files to hash, each with its first frame

    def spans(self, crew: Crew | None, first_chunk: int = 0, *, dry: bool = False) -> Iterator[Span]:
        encoding, length = self.encoding, self.encoding.chunk_frames
        # Results that wait for no writer may be twice as large, which halves Dask's share of the time.
        chunk_bytes = -(-length * self.frame_bytes // (2 if dry else 1))
        longest = chunks_per_span(crew, encoding.chunk_count, length * encoding.lanes, chunk_bytes)
        shard_starts = [-(-frame // length) for frame in self.reader.boundaries()]
        for chunks in cut_spans(range(first_chunk, encoding.chunk_count), longest, shard_starts):
            frames = range(chunks.start * length, min(chunks.stop * length, encoding.frames))
            yield Span(
                self.reader.part(frames), encoding, frames, [file for at, file in self.hashed if at in frames]
            )

    def task_bytes(self) -> int:
        """What a task needs on a CPU worker, besides its result."""
        cpu = get_backend("cpu")
        return scratch_bytes(cpu, self.encoding) + self.reader.stored_bytes(batch_frames(cpu, self.encoding))

    def envelope(self, body: Body) -> bytes:
        return pack_envelope(compose_document(self.description, self.encoding, body), self.body_offset)


class Plan:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.source, self.recipe = source, recipe
        self._first_frame = first_frame(source.reader)
        self.encodings = candidate_encodings(source, self._first_frame, recipe.codec)
        self._describer = Describer(source, recipe.overrides, source_hashes=recipe.source_hashes)

    @property
    def warnings(self) -> list[str]:
        source = self.source
        if self.recipe.codec == COMPACT.label and self.encodings[0].codec is not COMPACT:
            fallback = f"{source.name} holds {source.dtype}, which compact does not take. Using typed lanes."
            return [*source.warnings, fallback]
        return source.warnings

    @property
    def identity(self) -> str | None:
        """Equal for two plans only if they give the same file. An array cannot be recognised again."""
        source = self.source
        stamps = [(str(file.path), *file[1:]) for file in source.files]
        facts = [VERSION, stamps, source.shape, source.selection, pack_mask(source.valid), vars(self.recipe)]
        return hashlib.sha256(serialise(facts)).hexdigest() if source.path else None

    def attempt(self, encoding: Encoding) -> Attempt:
        description, body_offset = self._describer.describe(encoding)
        frame_bytes = estimate_frame_bytes(encoding, self._first_frame)
        return Attempt(self.source.reader, encoding, description, body_offset, frame_bytes, self._hashed())

    def concluded(self, attempt: Attempt, survey: Survey, digests: dict[Path, str]) -> Attempt:
        """Add what only the encoding could tell. uint8 and uint16 have the same body."""
        encoding = attempt.encoding
        if self.recipe.narrow and encoding.stored_dtype == np.uint16 and survey.highest_lane <= 0xFF:
            encoding = replace(encoding, stored_dtype=np.dtype(np.uint8))
        by_name = {self.source.relative_name(path): digest for path, digest in digests.items()}
        return replace(
            attempt, encoding=encoding, description=with_source_hashes(attempt.description, by_name)
        )

    def _hashed(self) -> tuple[tuple[int, SourceFile], ...]:
        reader = self.source.reader
        if not self.recipe.source_hashes or not isinstance(reader, ShardReader):
            return ()
        # The span that reads a shard's middle reads the most of it.
        middles = {shard.array.file: shard.first + shard.frames // 2 for shard in reader.shards}
        return tuple((middles.get(file, 0), file) for file in self.source.files)
