"""Recovering the valid bytes of a damaged file from the file itself, its parity and its copies.

Every method of recovery only proposes bytes. The file's own checksums decide, so no proposal can do harm.
"""

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.archive.guessing import is_other_version, merge_versions, with_a_bit_flipped, with_new_prefix
from qem_dask.codecs.base import Chunk
from qem_dask.conversion.parity import Parity, parities_beside, parity_place
from qem_dask.errors import DamagedFileError, SourceError, SourceUnreadableError
from qem_dask.format import envelope
from qem_dask.format.header import Header, read_header
from qem_dask.sources.qem import open_header, refuse_other_kind
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, starts_with
from qem_dask.storage.urls import Url
from qem_dask.util.fields import FormatError, naming_damage
from qem_dask.util.memory import Bytes
from qem_dask.verification.checksums import (
    SECTOR_BYTES,
    ChecksummedRange,
    checksummed_ranges,
    cut_at_multiples,
    read_leniently,
)

Read = Callable[[range], Bytes]  # reads a range of the file's bytes from one copy
_MOST_SECTORS_TOLD_APART = 10


class DamagedFile:
    """A .qem that may be damaged. Its `head` is all that comes before the body: the prefix and the header."""

    def __init__(
        self, path: Path | Url, copies: Sequence[Path | Url] = (), *, trust_header: bool = False
    ) -> None:
        """Recover the header. With `trust_header`, a header that only fails its checksum is a last resort."""
        self.path = path
        self._files = list(map(_File.at, [path, *copies]))
        own, *others = self._files
        self.read_own: Read = own.read
        self.size = own.size
        parities = [parity for file in self._files for parity in file.parities()]
        # For the advice below. Once the header is known, it decides which parity is this file's.
        self.has_parity = any(each.label.prefix == own.prefix() for each in parities)
        self.head = self._valid_head(parities) or b""
        self.is_header_checked = bool(self.head)
        if trust_header and not self.head:
            self.head = next(filter(_can_be_parsed, map(with_new_prefix, own.heads())), b"")
        if not self.head:
            with suppress(SourceUnreadableError):  # which is damage
                if isinstance(path, Path):
                    refuse_other_kind(path)
            raise DamagedFileError(
                f"{path} is damaged: its header is lost, and with it every scan position.",
                self.advice(),
            )
        if not _can_be_parsed(self.head):
            open_header(path)  # raises an error that tells an unknown codec from damage
        with naming_damage(path):
            self.header = _parsed(self.head)
        self.ranges = checksummed_ranges(self.header)
        self._starts = [each.place.start for each in self.ranges]
        self._copies: list[Read] = [self.read_own, *map(self._reader_of, others)]
        matching = [each for each in parities if self.head.startswith(each.label.prefix)]
        self._parity_readers = [ParityReader(parity, self._copies).read for parity in matching]
        self.has_parity = bool(matching)
        self.recover = lru_cache(2)(self._recover)  # a segment holds several chunks

    def is_head_valid(self) -> bool:
        """Tell whether the file itself has the head that was recovered."""
        return self.read_own(range(len(self.head))).tobytes() == self.head

    def chunk_bytes(self, chunk: Chunk) -> tuple[Bytes, bool]:
        """Return the best bytes that can be had for a chunk, and whether they are valid."""
        start, stop = (self.header.body_offset + end for end in (chunk.offset, chunk.stop))
        first, last = (bisect_right(self._starts, at) - 1 for at in (start, stop - 1))
        under = self.ranges[first : last + 1]
        parts, verdicts = zip(*map(self.recover, under), strict=True)
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined[start - under[0].place.start :][: chunk.size], all(verdicts)

    def advice(self) -> str:
        """Say what the user can try when recovery has failed."""
        parity = parity_place(self.path)
        if self.has_parity:
            state = "Its parity is not enough for this damage"
        elif has_parity_file(self.path):
            state = f"{parity} is damaged, or stale"
        else:
            state = "It has no parity"
        more = "more copies" if self._files[1:] else "a copy"
        return f"{state}. Give {more} with repair --from, even if damaged too, or convert its source again."

    def _recover(self, checksummed: ChecksummedRange) -> tuple[Bytes, bool]:
        """Return the best bytes that can be had for a checksummed range, and whether they are valid."""
        versions = []
        for read in (*self._copies, *self._parity_readers):
            data = read(checksummed.place)
            versions.append(data)
            if checksummed.is_valid([data]):
                return data, True
        if self._parity_readers:
            # Parity leaves alone what it cannot repair, so the plain file would only vote twice.
            candidates, fallback = versions[1:], versions[-1]
        else:
            candidates, fallback = versions, versions[0]
        found = merge_versions(candidates, checksummed.place.start, lambda data: checksummed.is_valid([data]))
        return (fallback, False) if found is None else (found, True)

    def _valid_head(self, parities: Sequence[Parity]) -> bytes | None:
        """Return the file's own head if its checksum holds, or else the first proposal that fits."""
        if own := next(filter(_passes_checksum, self._files[0].heads()), None):
            return own
        for head in filter(_passes_checksum, self._proposed_heads(parities)):
            if not is_other_version(self.read_own(range(2 * len(head))).tobytes(), head):
                return head
        return None

    def _proposed_heads(self, parities: Sequence[Parity]) -> Iterator[bytes]:
        copies = [file.read for file in self._files]
        for parity in parities:
            for size in _head_sizes(parity.label.prefix):
                yield ParityReader(parity, copies).read(range(size)).tobytes()
        yield from chain.from_iterable(file.heads() for file in self._files[1:])
        for size in {size for file in self._files for size in _head_sizes(file.prefix())}:
            found = merge_versions(
                [read(range(size)) for read in copies], 0, lambda head: _passes_checksum(head.tobytes())
            )
            yield b"" if found is None else found.tobytes()
        yield from map(with_a_bit_flipped, self._files[0].heads())

    def _reader_of(self, copy: "_File") -> Read:
        """Return a reader of a copy. A copy amended at another time has the same body at another offset."""
        shift = 0
        if head := next(filter(_passes_checksum, copy.heads()), None):
            with naming_damage(copy.path):
                if _parsed(head).digests != self.header.digests:
                    raise SourceError(
                        f"{copy.path} is not a copy of {self.path}: it holds other counts, or has another "
                        "mask or codec. Leave it out."
                    )
            shift = len(head) - len(self.head)

        def read(place: range) -> Bytes:
            start = max(place.start + shift, 0)
            data = copy.read(range(start, max(place.stop + shift, 0)))
            return np.pad(data, (len(place) - data.size, 0)) if data.size < len(place) else data

        return read


class _File(NamedTuple):
    """One copy of a file, on a disk or at a URL. It may have any length, and any bytes."""

    path: Path | Url
    size: int

    @classmethod
    def at(cls, path: Path | Url) -> "_File":
        if isinstance(path, Url):
            return cls(path, path.size())
        if not os.path.isfile(path) or starts_with(path, HDF5_SIGNATURE):
            open_header(path)  # raises an error that says what the file is
        return cls(path, SourceFile.at(path).size)

    def read(self, place: range) -> Bytes:
        """Read a range, with zeros for what lies past the end."""
        data = read_leniently(self.path, range(place.start, min(place.stop, self.size)))
        return np.pad(data, (0, len(place) - data.size)) if data.size < len(place) else data

    def prefix(self) -> bytes:
        return self.read(range(envelope.PREFIX.size)).tobytes()

    def heads(self) -> Iterator[bytes]:
        sizes = sorted(_head_sizes(self.prefix()))
        return (self.read(range(size)).tobytes() for size in sizes if size <= self.size)

    def parities(self) -> Iterable[Parity]:
        is_absent = isinstance(self.path, Url) and not has_parity_file(self.path)
        return () if is_absent else parities_beside(self.path)


def has_parity_file(path: Path | Url) -> bool:
    """Tell whether anything has the name of a file's parity, valid or not."""
    parity = parity_place(path)
    return parity.exists() if isinstance(parity, Url) else os.path.lexists(parity)


def _head_sizes(prefix: bytes) -> set[int]:
    """Return the sizes that a prefix gives its head. Two fields give one, and either may be damaged."""
    _, length, body_offset, _ = envelope.PREFIX.unpack(prefix)
    lengths = (length, body_offset - envelope.PREFIX.size)
    return {envelope.PREFIX.size + each for each in lengths if 0 < each <= envelope.LARGEST_HEADER}


def _passes_checksum(head: bytes) -> bool:
    return len(head) > envelope.PREFIX.size and with_new_prefix(head) == head


def _parsed(head: bytes) -> Header:
    return read_header(io.BytesIO(head), None)


def _can_be_parsed(head: bytes) -> bool:
    with suppress(FormatError):
        return bool(_parsed(head))
    return False


class ParityReader:
    """Reads a file through its parity. The pieces of a column, with its parity piece, add up to zero."""

    def __init__(self, parity: Parity, copies: Sequence[Read]) -> None:
        self._parity = parity
        self._layout = parity.layout
        self._copies = copies
        # Remembered, or each of a column's bad pieces would have the column read again.
        self._unrepairable_columns: set[int] = set()

    def read(self, place: range) -> Bytes:
        """Read a range of the file. A piece that cannot be repaired is returned as it is."""
        size = self._layout.piece_bytes
        parts = cut_at_multiples(place, size)
        return np.concatenate(
            [self._repaired_piece(part.start // size)[part.start % size :][: len(part)] for part in parts]
        )

    def _piece(self, index: int) -> tuple[Bytes, bool]:
        """Return a piece and whether it is valid: from the first copy where it is, or else the file's own."""
        layout = self._layout
        pieces = []
        place = range(index * layout.piece_bytes, (index + 1) * layout.piece_bytes)
        for read in self._copies:
            piece = read(place)
            pieces.append(piece)
            piece[max(layout.file_bytes - place.start, 0) :] = 0
            if self._parity.vouches_for(index, piece):
                return piece, True
        return pieces[0], False

    def _repaired_piece(self, index: int) -> Bytes:
        layout = self._layout
        column = index % layout.columns
        piece, is_valid = self._piece(index)
        if is_valid or column in self._unrepairable_columns:
            return piece
        error = self._parity.piece(column)
        bad_pieces = 0 if self._parity.vouches_for(layout.pieces + column, error) else 1
        for other, is_valid in map(self._piece, range(column, layout.pieces, layout.columns)):
            error ^= other
            if not is_valid:
                bad_pieces += 1
        if bad_pieces == 1:
            return piece ^ error
        # The errors of several pieces have added up. Unless they overlap, some of the sectors are this one's.
        sectors = error.reshape(-1, min(SECTOR_BYTES, error.size))
        wrong = np.flatnonzero(sectors.any(axis=1)).tolist()
        sizes = range(1, len(wrong) + 1) if len(wrong) <= _MOST_SECTORS_TOLD_APART else [len(wrong)]
        for chosen in map(list, chain.from_iterable(combinations(wrong, size) for size in sizes)):
            trial = piece.copy()
            trial.reshape(sectors.shape)[chosen] ^= sectors[chosen]
            if self._parity.vouches_for(index, trial):
                return trial
        if len(wrong) > _MOST_SECTORS_TOLD_APART and self._parity.has_sound_table:
            self._unrepairable_columns.add(column)
        return piece
