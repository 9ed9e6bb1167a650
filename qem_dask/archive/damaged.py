"""What is left of a damaged file, its parity and its copies, and the sound bytes that they add up to.

Every way of mending only proposes bytes. The file's own checksums decide, so no proposal can do harm.
"""

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from qem_dask.archive.guessing import blended, is_other_version, with_a_bit_flipped, with_new_prefix
from qem_dask.codecs.base import Chunk
from qem_dask.conversion.parity import Parity, parities_beside, prefix_of
from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.format import envelope
from qem_dask.format.header import Header, read_header
from qem_dask.format.parity import parity_path
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, starts_with
from qem_dask.util.fields import FormatError, naming_damage
from qem_dask.util.memory import Bytes
from qem_dask.verification.checksums import (
    SECTOR_BYTES,
    ChecksummedRange,
    checksummed_ranges,
    cut_at_multiples,
    read_leniently,
)

Read = Callable[[range], Bytes]  # a place in the file, as one copy has it
_MOST_SECTORS_TOLD_APART = 10


class DamagedFile:
    def __init__(self, path: Path, copies: Sequence[Path] = (), *, trust_header: bool = False) -> None:
        """`trust_header` takes one that fails its checksum, if nothing mends it and it makes sense."""
        self.path, self._files = path, [path, *copies]
        for file in self._files:
            if not os.path.isfile(file) or starts_with(file, HDF5_SIGNATURE):
                open_header(file)  # which says what it is instead
        self.own: Read = partial(read_leniently, path)
        parities = [parity for file in self._files for parity in parities_beside(file)]
        self.has_parity = any(each.label.prefix == prefix_of(path) for each in parities)
        self.head = self._sound_head(parities) or b""
        self.is_header_checked = bool(self.head)
        if trust_header and not self.head:
            self.head = next(filter(_makes_sense, map(with_new_prefix, _heads_in(path))), b"")
        if not self.head:
            raise DamagedFileError(
                f"{path} is damaged: its header is lost, and with it every scan position.",
                self.advice(),
            )
        if not _makes_sense(self.head):
            open_header(path)  # which tells an unknown codec from damage
        with naming_damage(path):
            self.header = _parsed(self.head)
        self.stretches = checksummed_ranges(self.header)
        self._starts = [each.place.start for each in self.stretches]
        self._copies: list[Read] = [self.own, *map(self._reader_of, copies)]
        fitting = [each for each in parities if self.head.startswith(each.label.prefix)]
        self._menders = [ColumnMender(parity, self._copies).read for parity in fitting]
        self.has_parity = bool(fitting)
        self.recovered = lru_cache(2)(self._recovered)  # a segment holds several chunks

    def chunk_bytes(self, chunk: Chunk) -> tuple[Bytes, bool]:
        """The best that can be had, and whether that is sound."""
        start, stop = (self.header.body_offset + end for end in (chunk.offset, chunk.stop))
        first, last = (bisect_right(self._starts, at) - 1 for at in (start, stop - 1))
        under = self.stretches[first : last + 1]
        parts, verdicts = zip(*map(self.recovered, under), strict=True)
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined[start - under[0].place.start :][: chunk.size], all(verdicts)

    def advice(self) -> str:
        parity = parity_path(self.path)
        state = (
            "Its parity is not enough for this damage"
            if self.has_parity
            else f"{parity} is damaged, or stale"
            if os.path.lexists(parity)
            else "It has no parity"
        )
        more = "more copies" if self._files[1:] else "a copy"
        return f"{state}. Give {more} with repair --from, even if damaged too, or convert its source again."

    def _recovered(self, stretch: ChecksummedRange) -> tuple[Bytes, bool]:
        versions = []
        for read in (*self._copies, *self._menders):
            versions.append(data := read(stretch.place))
            if stretch.is_valid([data]):
                return data, True
        # Parity leaves alone what it cannot mend, so the plain file would only vote twice.
        found = blended(
            versions[bool(self._menders) :], stretch.place.start, lambda data: stretch.is_valid([data])
        )
        return (versions[-1 if self._menders else 0], False) if found is None else (found, True)

    def _sound_head(self, parities: Sequence[Parity]) -> bytes | None:
        """Everything before the body."""
        if own := next(filter(_is_sealed, _heads_in(self.path)), None):
            return own
        for head in filter(_is_sealed, self._proposed_heads(parities)):
            if not is_other_version(self.own(range(2 * len(head))).tobytes(), head):
                return head
        return None

    def _proposed_heads(self, parities: Sequence[Parity]) -> Iterator[bytes]:
        copies = [partial(read_leniently, file) for file in self._files]
        for parity in parities:
            for size in _head_sizes(parity.label.prefix):
                yield ColumnMender(parity, copies).read(range(size)).tobytes()
        yield from chain.from_iterable(map(_heads_in, self._files[1:]))
        for size in {size for file in self._files for size in _head_sizes(prefix_of(file))}:
            found = blended(
                [read(range(size)) for read in copies], 0, lambda head: _is_sealed(head.tobytes())
            )
            yield b"" if found is None else found.tobytes()
        yield from map(with_a_bit_flipped, _heads_in(self.path))

    def _reader_of(self, copy: Path) -> Read:
        """One that was amended at another time has the same body, behind another header."""
        shift = 0
        if head := next(filter(_is_sealed, _heads_in(copy)), None):
            with naming_damage(copy):
                if _parsed(head).digests != self.header.digests:
                    raise SourceError(
                        f"{copy} is not a copy of {self.path}: it holds other counts, or has another mask "
                        "or codec. Leave it out."
                    )
            shift = len(head) - len(self.head)

        def read(place: range) -> Bytes:
            start = max(place.start + shift, 0)
            data = read_leniently(copy, range(start, max(place.stop + shift, 0)))
            return np.pad(data, (len(place) - data.size, 0)) if data.size < len(place) else data

        return read


def _head_sizes(prefix: bytes) -> set[int]:
    """Two of its fields say where the body starts."""
    _, length, body_offset, _ = envelope.PREFIX.unpack(prefix)
    lengths = (length, body_offset - envelope.PREFIX.size)
    return {envelope.PREFIX.size + each for each in lengths if 0 < each <= envelope.LARGEST_HEADER}


def _heads_in(path: Path) -> Iterator[bytes]:
    sizes, most = _head_sizes(prefix_of(path)), SourceFile.at(path).size
    return (read_leniently(path, range(size)).tobytes() for size in sorted(sizes) if size <= most)


def _is_sealed(head: bytes) -> bool:
    return len(head) > envelope.PREFIX.size and with_new_prefix(head) == head


def _parsed(head: bytes) -> Header:
    return read_header(io.BytesIO(head), None)


def _makes_sense(head: bytes) -> bool:
    with suppress(FormatError):
        return bool(_parsed(head))
    return False


class ColumnMender:
    """Reads a file through its parity. The pieces of a column, with its parity piece, add up to zero."""

    def __init__(self, parity: Parity, copies: Sequence[Read]) -> None:
        self._parity, self._grid, self._copies = parity, parity.grid, copies
        self._hopeless: set[int] = set()  # or each of a column's bad pieces would have it read again

    def read(self, place: range) -> Bytes:
        """What it cannot mend stays as it is."""
        size = self._grid.piece_bytes
        parts = cut_at_multiples(place, size)
        return np.concatenate(
            [self._mended(part.start // size)[part.start % size :][: len(part)] for part in parts]
        )

    def _piece(self, index: int) -> tuple[Bytes, bool]:
        """From the first copy in which it is sound, or else from the file itself."""
        grid, pieces = self._grid, []
        place = range(index * grid.piece_bytes, (index + 1) * grid.piece_bytes)
        for read in self._copies:
            pieces.append(piece := read(place))
            piece[max(grid.file_bytes - place.start, 0) :] = 0
            if self._parity.vouches_for(index, piece):
                return piece, True
        return pieces[0], False

    def _mended(self, index: int) -> Bytes:
        grid, (piece, is_valid) = self._grid, self._piece(index)
        if is_valid or (column := index % grid.columns) in self._hopeless:
            return piece
        error = self._parity.piece(column)
        bad = int(not self._parity.vouches_for(grid.pieces + column, error))
        for other, is_valid in map(self._piece, range(column, grid.pieces, grid.columns)):
            error ^= other
            bad += not is_valid
        if bad == 1:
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
            self._hopeless.add(column)
        return piece
