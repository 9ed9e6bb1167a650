"""Opening a .qem, and reading parts of its body. Nothing is handed out unchecked."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from qem_dask.backends.base import DamagedRunError
from qem_dask.backends.encoder import checksum
from qem_dask.errors import DamagedFileError, SourceError, damaged
from qem_dask.format import envelope
from qem_dask.format.codecs import Chunk, UnsupportedCodecError
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.format.fields import FormatError
from qem_dask.format.header import Header, read_header
from qem_dask.memory import MIB, Allocator, Bytes, plain_bytes
from qem_dask.sources.files import opened_for_reading, reading, starts_as_hdf5
from qem_dask.system import read_into

# Large enough that threads seldom trade the GIL, which costs more than missing the processor's cache.
PIECE_BYTES = 16 * MIB


def open_header(path: Path, name: object = None) -> Header:
    """`name` is what messages call the file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise SourceError(f"{path} is not a file. Pass a .qem file.")
    with reading(path), path.open("rb") as file:
        try:
            return read_header(file, os.fstat(file.fileno()).st_size)
        except UnsupportedCodecError as error:
            raise DamagedFileError(f"{name or path} cannot be read: {error}.") from None
        except FormatError as error:
            if starts_as_hdf5(path):
                raise SourceError(
                    f"{path} is an HDF5 file. Pass a .qem here; verify takes it first."
                ) from None
            raise damaged(name or path, error) from None


@dataclass(frozen=True, eq=False)
class BodyReader:
    path: Path
    name: str
    encoding: Encoding
    body_offset: int
    body_bytes: int
    digests: Sequence[str]
    chunks: Sequence[Chunk]
    checksums: Sequence[str] | None  # None in other programs' files
    # For those files: the xxh3 of each piece of a block that has passed its SHA-256.
    _pieces: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, header: Header, name: object = None) -> "BodyReader":
        checksums = header.extension.chunk_checksums if header.extension else None
        layout = (header.encoding, header.body_offset, header.body_bytes, header.digests, header.chunks)
        return cls(path, str(name or path), *layout, checksums)

    def part(self, chunks: range) -> "BodyReader":
        """A reader for some of the chunks, cheap to send to a task."""
        kept = slice(chunks.start, chunks.stop)
        return replace(
            self, chunks=self.chunks[kept], checksums=self.checksums and self.checksums[kept], _pieces={}
        )

    def chunk_holding(self, frame: int) -> int:
        return _chunk_holding(self.chunks, frame)

    def read_chunk(self, index: int, allocate: Allocator) -> Bytes:
        chunk = self.chunks[index]
        stop = min(chunk.stop + -chunk.stop % self.encoding.codec.alignment, self.body_bytes)
        if self.checksums is None:
            padded = self._read_by_pieces(chunk.offset, stop, allocate)
        else:
            padded = allocate(stop - chunk.offset)
            with opened_for_reading(self.path) as descriptor:
                self.fill(descriptor, padded, chunk.offset)
        data, padding = padded[: chunk.size], padded[chunk.size :]
        if padding.any():
            self.check_block(chunk.stop // envelope.HASH_BLOCK_BYTES)
            raise damaged(self.name, f"the padding after {chunk} is not zero")
        if self.checksums is not None and (found := checksum(data)) != self.checksums[index]:
            for block in _blocks_under(chunk):
                self.check_block(block)
            place = f"{chunk} in {_where(self.chunks, chunk.first)}"
            raise damaged(self.name, f"{place} have xxh3 {found}, not the recorded {self.checksums[index]}")
        return data

    def check_block(self, block: int, allocate: Allocator = plain_bytes) -> None:
        hasher, pieces = hashlib.sha256(), []
        buffer = allocate(PIECE_BYTES)
        with opened_for_reading(self.path) as descriptor:
            for piece in split_range(envelope.hash_block_range(block, self.body_bytes), PIECE_BYTES):
                data = buffer[: len(piece)]
                self.fill(descriptor, data, piece.start)
                hasher.update(data.data)
                if self.checksums is None:
                    pieces.append(checksum(data))
        self.compare_digest(block, hasher.hexdigest())
        self._pieces[block] = pieces

    def compare_digest(self, block: int, found: str) -> None:
        if found != self.digests[block]:
            self._check_not_replaced()
            raise damaged(
                self.name, f"block {block} has SHA-256 {found}, not the recorded {self.digests[block]}"
            )

    def fill(self, descriptor: int, data: Bytes, offset: int) -> None:
        """Unchecked bytes from a body offset."""
        got = read_into(descriptor, data, self.body_offset + offset)
        if got < data.size:
            self._check_not_replaced()
            raise damaged(
                self.name, f"it is truncated in block {(offset + got) // envelope.HASH_BLOCK_BYTES}"
            )

    def naming_damage(self) -> AbstractContextManager[None]:
        return naming_damage(self.name, self.chunks)

    def _check_not_replaced(self) -> None:
        with suppress(DamagedFileError):
            now = open_header(self.path)
            if (now.body_offset, now.digests) != (self.body_offset, self.digests):
                raise SourceError(f"{self.name} was replaced after it was opened. Open it again.")

    def _read_by_pieces(self, offset: int, stop: int, allocate: Allocator) -> Bytes:
        for block in range(offset // envelope.HASH_BLOCK_BYTES, envelope.hash_block_count(stop)):
            if block not in self._pieces:
                self.check_block(block)
        start = offset - offset % PIECE_BYTES
        data = allocate(min(stop + -stop % PIECE_BYTES, self.body_bytes) - start)
        with opened_for_reading(self.path) as descriptor:
            self.fill(descriptor, data, start)
        for at in range(0, data.size, PIECE_BYTES):
            block, within = divmod(start + at, envelope.HASH_BLOCK_BYTES)
            if checksum(data[at : at + PIECE_BYTES]) != self._pieces[block][within // PIECE_BYTES]:
                raise damaged(self.name, f"block {block} changed after it was checked")
        return data[offset - start : stop - start]


@contextmanager
def naming_damage(name: str, chunks: Sequence[Chunk]) -> Iterator[None]:
    """Turn what a decoder finds into an error that names the file and the block."""
    try:
        yield
    except DamagedRunError as error:
        raise damaged(name, f"{error} ({_where(chunks, error.frame)})") from None


def _chunk_holding(chunks: Sequence[Chunk], frame: int) -> int:
    return bisect_right(chunks, frame, key=lambda chunk: chunk.first) - 1


def _blocks_under(chunk: Chunk) -> range:
    return range(chunk.offset // envelope.HASH_BLOCK_BYTES, envelope.hash_block_count(chunk.stop))


def _where(chunks: Sequence[Chunk], frame: int) -> str:
    """The SHA-256 blocks under the chunk that holds a frame."""
    blocks = _blocks_under(chunks[_chunk_holding(chunks, frame)])
    return f"block {blocks[0]}" if len(blocks) == 1 else f"blocks {blocks[0]}-{blocks[-1]}"
