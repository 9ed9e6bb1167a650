"""Opening a .qem, and reading parts of its body. Nothing is handed out unchecked."""

import copy
import hashlib
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qem_dask.backends.frames import CodedFrames, StoredChunk
from qem_dask.codecs.base import Chunk, UnsupportedCodecError, checksum
from qem_dask.errors import DamagedFileError, SourceError, UsageError, damaged
from qem_dask.format import envelope, parity
from qem_dask.format.envelope import Description
from qem_dask.format.header import Header, read_header
from qem_dask.metadata.selection import Selection
from qem_dask.metadata.verdict import Verdict
from qem_dask.sources import Family
from qem_dask.sources.encoded import ChunkReader, EncodedSource, in_ranges, segments_under
from qem_dask.sources.source import Source
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, opened_for_reading, reading, starts_with
from qem_dask.storage.system import read_into
from qem_dask.storage.urls import Url
from qem_dask.util.fields import FormatError, Json
from qem_dask.util.memory import MIB, Allocator, Bytes, plain_bytes, split_range
from qem_dask.util.progress import stage

# Large enough that threads seldom trade the GIL, which costs more than missing the processor's cache.
PIECE_BYTES = 16 * MIB
WRONG_CHECKSUM = "their bytes fail their checksum"
# Files that may have been given a .qem's name, each with where its signature lies, and that signature.
_OTHER_KINDS = (
    ("an HDF5 file", 0, HDF5_SIGNATURE),
    ("a zip", 0, b"PK\3\4"),
    ("a NumPy .npy", 0, np.lib.format.MAGIC_PREFIX),
    ("a Merlin .mib", 0, b"MQ1,"),
    ("a blockfile", 0, b"IMGBLO"),
    ("an MRC file", 208, b"MAP "),
    ("a Gatan .dm3", 0, b"\0\0\0\3"),
    ("a Gatan .dm4", 0, b"\0\0\0\4"),
    ("a MATLAB file", 0, b"MATLAB "),
    ("a TIFF image", 0, (b"II*\0", b"MM\0*", b"II+\0")),
    ("a PNG image", 0, b"\x89PNG"),
    ("compressed by gzip", 0, b"\x1f\x8b\x08"),
    ("an XML file", 0, b"<?xml"),
    ("a web page", 0, (b"<!DOCTYPE", b"<!doctype", b"<html")),
    ("a Git LFS pointer", 0, b"version https://git-lfs"),
    ("a parity file", 0, parity.MAGIC),
)
_SIGNATURE_BYTES = 256


def is_qem(path: Path) -> bool:
    """Tell whether a file is meant as a .qem. The suffix suffices, since the first bytes may be damaged."""
    return path.suffix == ".qem" or starts_with(path, envelope.MAGIC)


def open_qem(path: Path | Url, selection: Selection) -> EncodedSource:
    """Open a .qem as a source. Of the selection, only a mask may be given."""
    has_choices = replace(selection, mask=None).chooses_frames or selection.allow_incomplete
    if has_choices and not selection.is_recorded:
        raise UsageError(f"{path} is a .qem, whose shape and channel are settled. Leave those options out.")
    source = qem_source(path, open_header(path))
    # A recorded mask may be that of a copy of some other scan, which verifying then tells.
    is_foreign = selection.is_recorded and np.asarray(selection.mask).shape != source.shape[2:]
    return source.with_added_flags(None if is_foreign else selection.mask)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RemoteSource(EncodedSource):
    """A .qem at a URL. It has no `files`, and its `path` serves only to give it a name and a stem."""

    url: Url
    file_bytes: int

    @property
    def name(self) -> str:
        return str(self.url)

    @property
    def size(self) -> int:
        return self.file_bytes


def qem_source(path: Path | Url, header: Header, name: object = None) -> EncodedSource:
    """Make a source of a .qem whose header has been read. `name` is what messages call the file."""
    warning = (
        f"{path} was rewritten by another program, or by a later qem_dask. "
        "Flagged pixels that held 4,294,967,295 in its source read as 0."
    )
    make = (
        partial(_RemoteSource, url=path, file_bytes=header.body_offset + header.body_bytes)
        if isinstance(path, Url)
        else partial(EncodedSource, files=[SourceFile.at(path)])
    )
    return make(
        Path(str(path)),
        BodyReader(path, header, name),
        header.encoding.shape,
        header.encoding.valid,
        warnings=[warning] if header.has_lost_markers else [],
        description=Description.of(header),
    )


FAMILY = Family(0, is_qem, open_qem, suffixes=[".qem"], signature=envelope.MAGIC)


def open_header(path: Path | Url, name: object = None) -> Header:
    """Read and check the header of a .qem. `name` is what messages call the file."""
    with _opened(path) as (file, size):
        try:
            return read_header(file, size)
        except UnsupportedCodecError as error:
            raise DamagedFileError(f"{name or path} cannot be read: {error}.") from None
        except FormatError as error:
            file.seek(0)
            start = file.read(len(envelope.MAGIC))
            if isinstance(path, Url) and start != envelope.MAGIC:  # such as a page that asks to log in
                raise SourceError(
                    f"{path} does not begin as a .qem does. Check the URL, or download the file: "
                    "no other format is read from a URL."
                ) from None
            if isinstance(path, Path):
                refuse_other_kind(path)
            if start != envelope.MAGIC and not str(name or path).endswith(".qem"):
                raise SourceError(f"{path} does not begin as a .qem does. Pass a .qem file.") from None
            raise damaged(name or path, error) from None


def refuse_other_kind(path: Path) -> None:
    """Refuse a file that has another format's signature. It is no damaged .qem, whatever its name."""
    with reading(path), path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
    for kind, at, signature in () if start.startswith(envelope.MAGIC) else _OTHER_KINDS:
        if start.startswith(signature, at):
            raise SourceError(
                f"{path} is {kind}. Pass a .qem here; verify takes it first. "
                "If this file is a source, it needs its own format's ending."
            ) from None


@contextmanager
def _opened(path: Path | Url) -> Iterator[tuple[BinaryIO, int]]:
    """Open a file or a URL for reading, and yield the stream and its size."""
    if isinstance(path, Url):
        remote = path.open()
        yield remote, remote.size
        return
    if os.path.exists(path) and not os.path.isfile(path):
        raise SourceError(f"{path} is not a file. Pass a .qem file.")
    with reading(path), path.open("rb") as file:
        yield file, os.fstat(file.fileno()).st_size


class BodyReader(ChunkReader):
    """Reads the chunks of a .qem, and checks each against the header's checksums."""

    def __init__(self, path: Path | Url, header: Header, name: object = None) -> None:
        super().__init__(str(name or path), header.encoding, header.chunks)
        self.path, self.digests = path, header.digests
        self.body_offset, self.body_bytes = header.body_offset, header.body_bytes
        self._checksums = header.extension.chunk_checksums if header.extension else None
        # Other programs' files have none. There hashing a segment, once, gives the xxh3 of its pieces.
        self._pieces: dict[int, list[tuple[range, str]]] = {}
        self._hashing: dict[int, threading.Lock] = {}
        # Of all the chunks, even in a part: a segment reaches beyond it.
        self._offsets, self._firsts = np.array([(chunk.offset, chunk.first) for chunk in header.chunks]).T

    def __getstate__(self) -> Json:
        return vars(self) | {"_pieces": {}, "_hashing": {}}

    def part(self, frames: range) -> "BodyReader":
        kept = slice(self.chunk_holding(frames[0]), self.chunk_holding(frames[-1]) + 1)
        part = copy.copy(self)
        part.chunks = self.chunks[kept]
        part._checksums = self._checksums and self._checksums[kept]
        return part

    def read_chunk(self, index: int, allocate: Allocator) -> tuple[Bytes, str]:
        chunk = self.chunks[index]
        padded = allocate(self._padded_stop(chunk) - chunk.offset)
        self._fill(padded, chunk.offset)
        data, padding = padded[: chunk.size], padded[chunk.size :]
        found = checksum(data)
        if self._checksums is None:
            self._check_pieces(chunk, padded)
        elif found != self._checksums[index]:
            self.check_not_replaced()
            raise self.loss(chunk.frame_range, WRONG_CHECKSUM)
        if any(padding.data):
            raise self.loss(chunk.frame_range, "the padding after them is not zero")
        return data, found

    def further_checks(self, allocate: Allocator) -> list[Callable[[], None]]:
        """Return a check of the SHA-256 of each segment that begins in this reader's chunks."""
        ends = (self.chunks[0].offset, self._padded_stop(self.chunks[-1]))
        return [
            partial(self.check_segment, segment, allocate)
            for segment in range(*map(envelope.segment_count, ends))
        ]

    def read_strictly(self, frames: range, length: int, allocate: Allocator) -> Iterator[CodedFrames]:
        index = self.chunk_holding(frames.start)
        chunk = self.chunks[index]
        with stage("read back"), self.naming_faults(chunk):
            data, _ = self.read_chunk(index, allocate)
            self.encoding.codec.check_layout(chunk, data)
            stored = StoredChunk(chunk, data, self.encoding.codec.tables(self.encoding, chunk, data))
        whole = CodedFrames(chunk.frame_range, self.encoding, [stored], self.damage, strict=True)
        return in_ranges(whole, split_range(chunk.frame_range, length))

    def check_segment(self, segment: int, allocate: Allocator = plain_bytes) -> None:
        """Raise DamagedFileError unless a segment has the SHA-256 that the header records."""
        hasher, buffer, pieces = hashlib.sha256(), allocate(PIECE_BYTES), []
        with stage("hash"):
            for piece in self._pieces_of(segment):
                data = buffer[: len(piece)]
                self._fill(data, piece.start)
                hasher.update(data.data)
                if self._checksums is None:
                    pieces.append((piece, checksum(data)))
        if hasher.hexdigest() != self.digests[segment]:
            self.check_not_replaced()
            for index in range(len(self.chunks)) if self._checksums else ():  # they may say where exactly
                if segment in segments_under(self.chunks[index]):
                    self.read_chunk(index, allocate)
            raise self.loss(self._frames_at(envelope.segment_range(segment, self.body_bytes)), WRONG_CHECKSUM)
        self._pieces[segment] = pieces

    def _frames_at(self, byte_range: range) -> range:
        """Return the frames of the chunks that overlap a range of the body's bytes."""
        first, stop = np.searchsorted(self._offsets, [byte_range[0], byte_range[-1]], "right")
        edges = [*self._firsts.tolist(), self.encoding.frames]
        return range(edges[first - 1], edges[stop])

    def _padded_stop(self, chunk: Chunk) -> int:
        return min(chunk.stop + -chunk.stop % self.encoding.codec.alignment, self.body_bytes)

    def _pieces_of(self, segment: int) -> list[range]:
        """Cut a segment into the pieces in which it is read and hashed.

        If chunks are to be checked by their pieces, no piece reaches across the edge of a chunk.
        """
        whole = envelope.segment_range(segment, self.body_bytes)
        low, high = (
            bisect_left(self.chunks, end, key=attrgetter("offset")) for end in (whole.start, whole.stop)
        )
        chunks = self.chunks[max(low - 1, 0) : high] if self._checksums is None else ()
        edges = {
            edge for chunk in chunks for edge in (chunk.offset, self._padded_stop(chunk)) if edge in whole
        }
        parts = pairwise(sorted({whole.start, *edges, whole.stop}))
        return [piece for part in parts for piece in split_range(range(*part), PIECE_BYTES)]

    def _check_pieces(self, chunk: Chunk, padded: Bytes) -> None:
        """Check a chunk of another program's file, which has no checksum of its own."""
        for segment in segments_under(chunk):
            with self._hashing.setdefault(segment, threading.Lock()):
                if segment not in self._pieces:
                    self.check_segment(segment)
            for piece, expected in self._pieces[segment]:
                at = piece.start - chunk.offset
                if 0 <= at < padded.size and checksum(padded[at : at + len(piece)]) != expected:
                    raise self.loss(chunk.frame_range, "their bytes changed after they were checked")

    def _fill(self, data: Bytes, offset: int) -> None:
        if isinstance(self.path, Url):
            self.path.read_into(data.data, self.body_offset + offset)
            return
        with opened_for_reading(self.path) as descriptor:
            got = read_into(descriptor, data, self.body_offset + offset)
        if got < data.size:
            self.check_not_replaced()
            first = self._frames_at(range(offset + got, offset + got + 1)).start
            raise self.loss(range(first, self.encoding.frames), "it is truncated")

    def check_not_replaced(self) -> None:
        """Raise SourceError if the path now leads to another valid .qem."""
        with suppress(DamagedFileError):
            now = open_header(self.path)
            if (now.body_offset, now.digests) != (self.body_offset, self.digests):
                raise SourceError(f"{self.name} was replaced after it was opened. Open it again.")


def was_verified(source: Source) -> bool | None:
    """Tell whether a .qem was ever verified against its original. Returns None if nothing says."""
    if not isinstance(source, EncodedSource):
        return None
    reader, origin = source.reader, source.description.origin
    when_written = origin.verified if origin else None
    if not when_written and isinstance(reader, BodyReader) and Verdict.beside(reader.path, reader.digests):
        return True
    return when_written


def known_omissions(source: EncodedSource) -> list[str]:
    """List what a .qem lacks of its source: by its header, and by its latest verification."""
    reader, origin = source.reader, source.description.origin
    verdict = Verdict.beside(reader.path, reader.digests) if isinstance(reader, BodyReader) else None
    found = verdict.left_out if verdict and isinstance(verdict.left_out, list) else []
    return list(dict.fromkeys([*(origin.left_out if origin else ()), *map(str, found)]))
