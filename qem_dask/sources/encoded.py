"""A source that is encoded already: a .qem, or a scan loaded into memory. A copy keeps its header."""

import copy
import os
from abc import abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import CodedFrames, LoadedChunk, StoredChunk
from qem_dask.codecs.base import AUTO, Chunk, EncodedChunk, Encoding, codec_for
from qem_dask.codecs.kernels import DamagedStreamError
from qem_dask.errors import DamagedFileError, OutputError, UsageError, damaged
from qem_dask.format import envelope
from qem_dask.format.calibration import Quantities
from qem_dask.format.envelope import (
    DATE_KEY,
    EXTENSION_KEY,
    LATEST_BODY_OFFSET,
    NARROWING_OPERATIONS,
    Description,
    Origin,
    additions,
    body_offset_bound,
    body_offset_for,
    pack_mask,
)
from qem_dask.format.header import Header
from qem_dask.format.source_files import PARTS, embedding_entries, location_of, recorded_location, role_text
from qem_dask.metadata.selection import read_added_flags
from qem_dask.sources.source import DERIVATION_KEY, Reader, Source
from qem_dask.storage.files import FileStamp
from qem_dask.util.fields import FormatError, Json
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, available_memory, split_range
from qem_dask.util.progress import stage
from qem_dask.util.text import positions_text

# What a header says about how counts are stored, and where they once were, is no part of the scan.
_STORAGE_KEYS = {
    *("dtype", "source_dtype", "source_path", "file_counts_exact", "working_counts_exact"),
    *("flagged_markers_stored_as_zero", "detector_mask_policy"),
}


class ChunkReader(Reader):
    """A reader of encoded chunks, wherever they lie."""

    def __init__(self, name: str, encoding: Encoding, chunks: Sequence[Chunk]) -> None:
        self.name, self.encoding, self.chunks = name, encoding, chunks
        self.dtype, self.pixels = encoding.dtype, encoding.pixels
        self.block_frames = min(encoding.codec.block_frames(chunks[0].frames), chunks[0].frames)

    @abstractmethod
    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        """Return a chunk's bytes, after checking them, and their checksum."""

    def read(self, positions: Indices | range, allocate: Allocator) -> CodedFrames:
        chunks = [self.for_backend(index, allocate) for index in self._chunks_holding(positions)]
        return CodedFrames(positions, self.encoding, chunks, self.damage)

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[CodedFrames]:
        with stage("read"):
            whole = self.read(frames, allocate)
        return in_ranges(whole, split_range(frames, length))

    def has_chunks_of(self, encoding: Encoding) -> bool:
        """Tell whether the stored chunks are valid under another encoding.

        Stored sums leave flagged pixels out, so another mask changes them.
        """
        own = self.encoding
        return encoding.codec.name == own.codec.name and (
            not own.codec.has_sums or np.array_equal(encoding.valid, own.valid)
        )

    def stored_chunk(self, frames: range, encoding: Encoding, allocate: Allocator) -> EncodedChunk | None:
        index = self.chunk_holding(frames.start)
        chunk = self.chunks[index]
        if not self.has_chunks_of(encoding) or chunk.frame_range != frames:
            return None
        with stage("read"):
            data, found = self.read_chunk(index, allocate)
        return EncodedChunk(
            chunk.first, chunk.frames, data, tuple(array.size for array in chunk.arrays), checksum=found
        )

    def cut(self, positions: Indices | range) -> list[slice]:
        first, last = (self.chunk_holding(int(positions[end])) for end in (0, -1))
        return cut_at(positions, [chunk.first for chunk in self.chunks[first + 1 : last + 1]])

    def block_of(self, frame: int) -> range:
        chunk = self.chunks[self.chunk_holding(frame)]
        length = self.encoding.codec.block_frames(chunk.frames)
        return chunk.frame_range[(frame - chunk.first) // length * length :][:length]

    def stored_bytes(self, frames: int) -> int:
        chunk = self.chunks[0]
        return chunk.size * -(-frames // chunk.frames)

    def with_cache(self, chunks: int, decoder: Backend) -> "ChunkReader":
        room = min(available_memory(), decoder.free_memory) // 8 // max(chunk.size for chunk in self.chunks)
        return _CachingReader(self, min(chunks, room), decoder)

    def loaded_by(self, backend: Backend, index: int, allocate: Allocator) -> LoadedChunk:
        """Load a chunk into a backend's memory."""
        frames = self.read(self.chunks[index].frame_range, allocate)
        if isinstance(frames.chunks[0], LoadedChunk):
            return frames.chunks[0]
        return backend.load(self.encoding, frames, backend.arena(1))

    def for_backend(self, index: int, allocate: Allocator) -> StoredChunk | LoadedChunk:
        """Return a chunk in the form in which a backend decodes it."""
        chunk = self.chunks[index]
        data, _ = self.read_chunk(index, allocate)
        with self.naming_faults(chunk):
            return StoredChunk(chunk, data, self.encoding.codec.tables(self.encoding, chunk, data))

    def chunk_holding(self, frame: int) -> int:
        """Return the index of the chunk that holds a frame."""
        return bisect_right(self.chunks, frame, key=attrgetter("first")) - 1

    def damage(self, error: DamagedStreamError) -> DamagedFileError:
        """Turn a decoder's error into one that names the file and the scan positions."""
        return self.loss(self.chunks[self.chunk_holding(error.frame)].frame_range, error)

    def loss(self, frames: range, cause: object) -> DamagedFileError:
        """Make the error for frames that cannot be read."""
        return damaged(self.name, f"{positions_text([frames], self.encoding.shape)} cannot be read: {cause}")

    @contextmanager
    def naming_faults(self, chunk: Chunk) -> Iterator[None]:
        """Turn a FormatError in a chunk into an error that names the file and the positions."""
        try:
            yield
        except FormatError as error:
            raise self.loss(chunk.frame_range, error) from None

    def _chunks_holding(self, positions: Indices | range) -> Iterable[int]:
        first, last = (self.chunk_holding(int(positions[end])) for end in (0, -1))
        if first == last or isinstance(positions, range):
            return range(first, last + 1)
        return [self.chunk_holding(int(positions[share.start])) for share in ChunkReader.cut(self, positions)]


class _CachingReader(ChunkReader):
    """A reader that keeps the chunks that it read last in a backend's memory."""

    def __init__(self, reader: ChunkReader, most: int, decoder: Backend) -> None:
        super().__init__(reader.name, reader.encoding, reader.chunks)
        self._reader = reader
        self._cached = lru_cache(most)(partial(reader.loaded_by, decoder))

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        return self._reader.read_chunk(index, allocate)

    def cut(self, positions: Indices | range) -> list[slice]:
        return self._reader.cut(positions)

    def with_cache(self, chunks: int, decoder: Backend) -> "ChunkReader":
        return self

    def for_backend(self, index: int, allocate: Allocator) -> StoredChunk | LoadedChunk:
        return self._cached(index, allocate)


@dataclass(frozen=True, eq=False)
class EncodedSource(Source):
    """A scan whose counts are in the chunks of a .qem codec."""

    reader: ChunkReader
    description: Description
    keeps_chunks: bool = True  # a copy in the same codec has the same body
    folder: Path = Path()  # where the files that its origin names are, if that is known

    @property
    def encoding(self) -> Encoding:
        return self.reader.encoding

    @property
    def scientific(self) -> Json:
        return self.description.scientific

    def was_converted_from(self, path: Path) -> bool:
        origin = self.description.origin
        location = origin.location if origin else recorded_location(self.description.metadata)
        # quantem.gpu's Swift writer records the .qem that it read, which is no original.
        return path.suffix != ".qem" and location == location_of(path)

    @property
    def dark_frame(self) -> HostArray | None:
        return self.encoding.codec.dark_frame(self.description.others, self.shape[2:])

    @property
    def file_stamps(self) -> list[FileStamp]:
        return [(str(file.path), file.size, None) for file in self.files]

    def check_unchanged(self) -> None:
        """Do nothing, since every chunk is checked as it is read."""

    def was_touched(self) -> bool:
        return False

    def with_added_flags(self, mask: object) -> "EncodedSource":
        """Return the source with a user's mask applied.

        A copy records the flags as `convert` does, so it can still be verified against the first source.
        """
        if mask is None:
            return self
        flags = self.valid & read_added_flags(mask, self.shape[2:])
        if not flags.any():
            return self
        valid = self.valid & ~flags
        origin = self.description.origin
        if origin and DERIVATION_KEY not in origin.selection:
            origin = replace(origin, selection=origin.selection | {"flags": pack_mask(~valid)})
        return replace(self, valid=valid, description=replace(self.description, origin=origin))

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.folder / name)) for name in relative_names)

    def facts(self) -> Json:
        origin, codec, chunks = self.description.origin, self.encoding.codec, self.reader.chunks
        embedded = [file.name for file in self.description.embedded(self.name) if file.role not in PARTS]
        date = self.description.metadata.get(DATE_KEY)
        sizes = Counter(header=self.size - chunks[-1].stop)
        for index, role in enumerate(codec.array_roles):
            sizes[role] += sum(chunk.arrays[index].size for chunk in chunks)
        return {
            "kind": "qem",
            "codec": codec.label,
            "codec_name": codec.name,
            "stored_dtype": self.encoding.stored_dtype.name,
            "chunks": len(chunks),
            "byte_ledger": {**sizes, "padding": self.size - sizes.total()},
            "embedded_files": embedded,
            "scan_shape_from": origin.scan_shape_from if origin else None,
            "axes": (origin.axes or None) if origin else None,
            "axes_from": (origin.axes_from or None) if origin else None,
            "acquired": date if isinstance(date, str) else None,
            "notes": self.description.notes,
            "amendments": copy.deepcopy(list(self.description.amendments)),
            "series": asdict(origin.part) if origin and origin.part else None,
            "complete": origin.complete if origin else None,
            "left_out": list(origin.left_out) if origin else [],
            "must_keep": list(origin.must_keep) if origin else [],
        }

    def encodings(self, codec: str = AUTO) -> list[Encoding]:
        """Return the one way to store the scan in this codec.

        The stored values are carried over as they are, so the header's records of narrowing still hold.
        """
        own, stored = replace(self.encoding, valid=self.valid), self.encoding.stored_dtype
        if codec == AUTO:
            return [own]
        if own.codec.is_lossy:
            raise UsageError(
                f"{self.name} holds scaled codes, which only its own codec can. Leave out --codec."
            )
        wanted = codec_for(codec, stored, own.pixels)
        return [own if isinstance(own.codec, type(wanted)) else replace(own, codec=wanted)]

    def is_copied_by(self, encoding: Encoding) -> bool:
        """Tell whether a copy in this encoding takes the chunks over unchanged."""
        return self.keeps_chunks and self.reader.has_chunks_of(encoding)

    def frame_bytes(self, encoding: Encoding) -> int:
        return sum(chunk.size for chunk in self.reader.chunks) // self.frames + 1

    def chunk_ranges(self, encoding: Encoding) -> list[range]:
        if self.is_copied_by(encoding):
            return [chunk.frame_range for chunk in self.reader.chunks]
        return super().chunk_ranges(encoding)

    def describe(
        self, encoding: Encoding, overrides: Quantities, *, source_hashes: bool = False
    ) -> tuple[Description, int]:
        if not (encoding.codec.has_valid or self.valid.all()):
            raise OutputError(
                f"Cannot rewrite {self.name} with a mask: its codec, {encoding.codec.name}, has no place "
                "for one. Keep the mask in a .npy file, and pass it whenever you open the scan."
            )
        if self.is_copied_by(encoding):
            body_offset = body_offset_for(self.description, encoding, self.reader.chunks)
        else:
            body_offset = body_offset_bound(self.description, encoding)
        if body_offset > LATEST_BODY_OFFSET:
            raise OutputError(
                f"Cannot rewrite {self.name}: its metadata would outgrow the 16 MiB header. "
                "Copy the file as it is."
            )
        return self.description, body_offset

    def description_of_copy(self) -> Description:
        return self.description

    def _omissions_in(self, header: Header, name: object) -> Origin:
        """List what a copy lacks: this source's omissions, and dropped metadata."""
        in_copy = list(_contents(Description.of(header), name))
        omissions = [
            f"{item[0]} of {Path(self.name).name}"
            for item in _contents(self.description, self.name)
            if item not in in_copy
        ]
        origin = self.description.origin or Origin()
        must_keep = (*origin.must_keep, *([self.name] if omissions else []))
        return replace(origin, left_out=(*origin.left_out, *omissions), must_keep=must_keep)


def _contents(description: Description, name: object) -> Iterator[tuple[str, object]]:
    """Yield all that a header says about a scan, as pairs of a name for messages and a value."""
    description = description.without_folders()
    scientific = dict(description.scientific)
    for record in scientific.pop("processing"):
        if record["operation"] not in NARROWING_OPERATIONS:
            yield f"the record {record['operation']}", record
    extensions = {
        key: value for key, value in scientific.pop("extensions", {}).items() if key != EXTENSION_KEY
    }
    yield from ((f"the amendment of {each['date']}", each) for each in description.amendments)
    files = list(description.unpacked(name))
    yield from ((f"the embedded {role_text(file.role)}", content) for file, content in files)
    skipped = _STORAGE_KEYS | embedding_entries([file for file, _ in files])[0].keys()
    metadata = {key: value for key, value in description.metadata.items() if key not in skipped}
    for section in (scientific, extensions, additions(description.scientific), metadata, description.others):
        yield from ((f"the {key}", value) for key, value in section.items() if value)


def in_ranges(frames: CodedFrames, ranges: Iterable[range]) -> Iterator[CodedFrames]:
    """Split coded frames into batches, each with only the chunks that it needs."""
    for part in ranges:
        chunks = [
            each
            for each in frames.chunks
            if each.chunk.first < part.stop and each.chunk.frame_range.stop > part.start
        ]
        yield frames._replace(positions=part, chunks=chunks)


def cut_at(positions: Indices | range, edges: Sequence[int]) -> list[slice]:
    """Cut rising positions into slices, at the frame numbers `edges`."""
    if isinstance(positions, range):
        cuts = [edge - positions.start for edge in edges]
    else:
        cuts = np.searchsorted(positions, edges).tolist()
    return [slice(start, stop) for start, stop in pairwise([0, *cuts, len(positions)]) if start < stop]


def segments_under(chunk: Chunk) -> range:
    """Return the numbers of the body's SHA-256 segments that a chunk touches."""
    return range(chunk.offset // envelope.SEGMENT_BYTES, envelope.segment_count(chunk.stop))
