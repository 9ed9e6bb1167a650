"""Writing parity (docs/reference/parity.md): of a finished file, or of one that the sink is writing."""

import hashlib
import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from qem_dask.codecs.base import Chunk
from qem_dask.conversion.journal import locked
from qem_dask.conversion.plan import Plan
from qem_dask.errors import QemError
from qem_dask.format import envelope
from qem_dask.format.parity import (
    CHECKSUM_BYTES,
    ENDING,
    LABEL_BYTES,
    Label,
    ParityLayout,
    is_parity_of,
    is_protected,
    parity_path,
)
from qem_dask.sources.qem import open_header
from qem_dask.storage import system
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output, PartialFile, new_token, remove
from qem_dask.storage.urls import Url
from qem_dask.util.fields import FormatError, naming_damage
from qem_dask.util.memory import MIB, Bytes
from qem_dask.util.progress import Progress
from qem_dask.util.threads import Background
from qem_dask.verification.checksums import cut_at_multiples, damaged_ranges, read_leniently, unreadable

_LARGEST_ROW_IN_MEMORY = 256 * MIB
_STEP_BYTES = 2 * MIB  # whole pieces
# The sink has only an estimate of the size. So it sums a wider row, which has many ways to be folded.
_SPARE_WIDTH, _FOLDS = 2, 12
_SUMMING_THREADS = 3  # one is slower than a fast disk


class Sums:
    """Accumulates the XOR of each column and the checksum of each piece.

    Any thread may add any bytes, once.
    """

    def __init__(self, layout: ParityLayout, output: Output) -> None:
        self.layout, self._output, self._lock = layout, output, threading.Lock()
        self._step_locks = [threading.Lock() for _ in range(0, layout.row_bytes, _STEP_BYTES)]
        self._checksums: dict[int, bytes] = {}
        self._begun: dict[int, tuple[Bytes, int]] = {}  # pieces, and how much of each has come
        is_large = layout.row_bytes > _LARGEST_ROW_IN_MEMORY
        self._row = np.zeros(0 if is_large else layout.row_bytes, np.uint8)
        with output.writing():
            self._scratch = tempfile.TemporaryFile(dir=output.path.parent) if is_large else None  # noqa: SIM115

    def add(self, data: Bytes, offset: int) -> None:
        size = self.layout.piece_bytes
        for part in cut_at_multiples(range(offset, offset + data.size), size):
            self._hash(data[part.start - offset : part.stop - offset], *divmod(part.start, size))
        while data.size:
            at = offset % self.layout.row_bytes
            length = min(data.size, self.layout.row_bytes - at, _STEP_BYTES - at % _STEP_BYTES)
            with self._step_locks[at // _STEP_BYTES], self._output.writing():
                total = self._part_of_row(at, length)
                total ^= data[:length]
                if self._scratch:
                    system.write_at(self._scratch.fileno(), total, at)
            data, offset = data[length:], offset + length

    def write(self, label: Label, like: Path) -> Path:
        """Write and sync the parity file under a temporary name, and return that name.

        The label's columns must divide the number that were summed.
        """
        layout, path = label.layout, self._output.partial_path(new_token())
        self._checksums |= {index: xxh3_64_digest(piece.data) for index, (piece, _) in self._begun.items()}
        table = bytearray().join(self._checksums[index] for index in range(layout.pieces))
        try:
            with closing(PartialFile(self._output, path, create=True)) as file:
                for part in cut_at_multiples(range(layout.row_bytes), _STEP_BYTES):
                    total = np.zeros(len(part), np.uint8)
                    with self._output.writing():
                        for at in range(part.start, self.layout.row_bytes, layout.row_bytes):
                            total ^= self._part_of_row(at, total.size)
                    table += _checksums_of(total, layout)
                    file.append(total, LABEL_BYTES + part.start)
                file.write(bytes(table) + hashlib.sha256(table).digest() + label.pack(), layout.table_offset)
                file.write(label.pack(), 0)
                file.sync()
            self._output.access.grant(path, like)
        except BaseException:
            remove(path)
            raise
        return path

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def _hash(self, data: Bytes, index: int, at: int) -> None:
        size = self.layout.piece_bytes
        if data.size < size:
            with self._lock:
                piece, filled = self._begun.pop(index, (np.zeros(size, np.uint8), 0))
                piece[at : at + data.size] = data
                if filled + data.size < size:
                    self._begun[index] = piece, filled + data.size
                    return
            data = piece
        self._checksums[index] = xxh3_64_digest(data.data)

    def _part_of_row(self, at: int, length: int) -> Bytes:
        if not self._scratch:
            return self._row[at : at + length]
        system.read_into(self._scratch.fileno(), part := np.zeros(length, np.uint8), at)
        return part


def _checksums_of(pieces: Bytes, layout: ParityLayout) -> bytes:
    return b"".join(xxh3_64_digest(piece.data) for piece in pieces.reshape(-1, layout.piece_bytes))


class Parity:
    """A parity file that may be damaged. One of its two labels is enough to open it."""

    def __init__(self, path: Path | Url, size: int, label: Label) -> None:
        self.path, self._size, self.label, self.layout = path, size, label, label.layout
        table = self._read(range(self.layout.table_offset, self.layout.parity_bytes - LABEL_BYTES))
        self._table = table[: self.layout.table_bytes].tobytes()
        self.has_sound_table = hashlib.sha256(self._table).digest() == table[len(self._table) :].tobytes()

    @classmethod
    def at(cls, path: Path | Url) -> "Parity | None":
        """Open the parity file at a path.

        Returns None if there is none, or it is too damaged to repair anything.
        """
        if isinstance(path, Url):
            size = path.size()
        else:
            size = SourceFile.at(path).size if os.path.isfile(path) else 0
        for packed in _labels_in(path, size):
            with suppress(FormatError):
                label = Label.unpack(packed)
                layout = label.layout
                # Cut that short, it has lost the checksums without which it can repair nothing.
                if layout.parity_bytes <= 2 * size and layout.table_bytes <= _LARGEST_ROW_IN_MEMORY:
                    return cls(path, size, label)
        return None

    def piece(self, column: int) -> Bytes:
        start = LABEL_BYTES + column * self.layout.piece_bytes
        return self._read(range(start, start + self.layout.piece_bytes))

    def vouches_for(self, index: int, piece: Bytes) -> bool:
        """Tell whether a piece has the recorded checksum.

        The parity's own pieces are numbered after the file's.
        """
        return (
            xxh3_64_digest(piece.data) == self._table[CHECKSUM_BYTES * index : CHECKSUM_BYTES * (index + 1)]
        )

    def is_valid(self) -> bool:
        layout = self.layout
        return (
            self.has_sound_table
            and self._size == layout.parity_bytes
            and _labels_in(self.path, self._size) == [self.label.pack()] * 2
            and all(self.vouches_for(layout.pieces + at, self.piece(at)) for at in range(layout.columns))
        )

    def _read(self, place: range) -> Bytes:
        data = read_leniently(self.path, range(place.start, min(place.stop, self._size)))
        return data if data.size == len(place) else np.pad(data, (0, len(place) - data.size))


def _labels_in(path: Path | Url, size: int) -> list[bytes]:
    starts = (0, size - LABEL_BYTES) if size >= LABEL_BYTES else ()
    return [read_leniently(path, range(start, start + LABEL_BYTES)).tobytes() for start in starts]


def prefix_of(path: Path | Url) -> bytes:
    return read_leniently(path, range(envelope.PREFIX.size)).tobytes()


def parity_place(path: Path | Url) -> Path | Url:
    return path.with_ending(ENDING) if isinstance(path, Url) else parity_path(path)


def parities_beside(path: Path | Url) -> Iterator[Parity]:
    """Yield a file's parity, and then any that a killed run left under a temporary name."""
    if own := Parity.at(place := parity_place(path)):
        yield own
    with suppress(OSError):
        yield from filter(None, map(Parity.at, Output(place).partials() if isinstance(place, Path) else ()))


def parity_fault(path: Path | Url, head: bytes) -> str | None:
    """Say why a file's parity cannot be relied on, or return None. `head` is the file's valid first bytes."""
    fault = "is damaged"
    for parity in parities_beside(path):
        if not head.startswith(parity.label.prefix):
            fault = "is stale: it was made for another file, or for another version of this one"
        elif parity.is_valid():
            return None
    return fault


def _is_up_to_date(parity: Path, prefix: bytes) -> bool:
    return is_parity_of(parity, prefix) and bool((found := Parity.at(parity)) and found.is_valid())


def protect_file(progress: Progress, path: Path) -> bool:
    """Write parity for a file.

    Returns False if it had valid parity. A damaged file is refused, and keeps the parity that it has.
    """
    # Parity gives the counts away as its file does.
    header, output = open_header(path), Output(parity_path(path), overwrite=True).made_from([path])
    if _is_up_to_date(output.path, prefix_of(path)):
        return False
    with (
        locked(Output(output.path.with_suffix(""))),
        progress.task("Protecting", path.name, header.encoding) as advance,
    ):
        output.publish(_parity_from_reading(path, output, advance))
        with output.writing():
            output.remove_partials()
    return True


def _parity_from_reading(path: Path, output: Output, advance: Callable[[int], None]) -> Path:
    before, header = SourceFile.at(path), open_header(path)
    head = read_leniently(path, range(header.body_offset))
    with naming_damage(path):  # these very bytes are summed, so these must be valid
        envelope.read_envelope(io.BytesIO(head.tobytes()))
    label = Label(ParityLayout.for_size(before.size), head[: envelope.PREFIX.size].tobytes())
    output.check_space(label.layout.parity_bytes)
    with closing(Sums(label.layout, output)) as sums:
        sums.add(head, 0)
        if damaged := damaged_ranges(path, header, advance, sums.add):
            raise unreadable(path, header, damaged)
        before.check_unchanged()
        return sums.write(label, like=path)


class ParityWriter:
    """Sums the chunks as the sink writes them, and publishes the parity right after the file."""

    def __init__(self, output: Output, plan: Plan) -> None:
        self._file, self._plan = output.path, plan
        self._output = Output(output.path.with_name(output.path.name + ENDING), True, output.access)
        self._threads = Background("parity", _SUMMING_THREADS)
        self._sums: Sums | None = None
        self._staged: Path | None = None

    def add(self, data: Bytes, chunk: Chunk, after: int) -> Future[None]:
        """Start summing a chunk, with the padding before it from body offset `after`.

        The first chunk settles the layout.
        """
        plan, start = self._plan, self._plan.body_offset
        if self._sums is None:
            frames = plan.encoding.frames
            layout = ParityLayout.for_size(
                start + max(chunk.size * frames // chunk.frames, plan.frame_bytes * frames)
            )
            columns = _SPARE_WIDTH * layout.columns
            self._sums = Sums(layout._replace(columns=columns + -columns % _FOLDS), self._output)
        sums = self._sums

        def add() -> None:
            sums.add(np.zeros(chunk.offset - after, np.uint8), start + after)
            sums.add(data, start + chunk.offset)

        return self._threads.start(add)

    def seal(self, header: bytes, sealed: Path) -> None:
        """Write the parity under a temporary name.

        The sealed file is read again only if its size is far from the estimate.
        """
        prefix = header[: envelope.PREFIX.size]
        if _is_up_to_date(self._output.path, prefix):
            return
        if self._sums and (layout := self._sums.layout.folded_for(SourceFile.at(sealed).size)):
            self._sums.add(np.frombuffer(header, np.uint8), 0)
            self._staged = self._sums.write(Label(layout, prefix), like=sealed)
        else:
            self._staged = _parity_from_reading(sealed, self._output, lambda frames: None)
        self._output.sync_folder()

    def publish(self, file: Path) -> None:
        self._file, output = file, replace(self._output, path=file.with_name(file.name + ENDING))
        if not (self._staged or is_protected(file)):  # what was up to date has been moved aside with its file
            self._staged = _parity_from_reading(file, output, lambda frames: None)
        if self._staged:
            with output.writing():
                output.access.grant(self._staged, like=file)
                output.publish(self._staged)
                self._output.remove_partials()

    def close(self) -> None:
        """Stop, and remove the temporary parity unless the file that it protects has been published."""
        self._threads.stop()
        if self._sums:
            self._sums.close()
        with suppress(QemError):
            if self._staged and not (
                self._file.exists() and is_parity_of(self._staged, prefix_of(self._file))
            ):
                remove(self._staged)
