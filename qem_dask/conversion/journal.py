"""Resuming an interrupted conversion: the journal, and what a killed run leaves behind.

A journal lists the chunks of a partial file, and its lock keeps two runs from sharing an output. It holds
JSON lines, each ending in the xxh3 of its text. It is never synced: a resumed run reads every listed chunk
back, so a journal that is ahead of the disk costs only time.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from qem_dask.codecs.base import CountStatistics, EncodedChunk, Encoding, checksum
from qem_dask.conversion.plan import Plan
from qem_dask.errors import OutputError
from qem_dask.format.parity import is_protected, parity_path
from qem_dask.storage import system
from qem_dask.storage.output import Output, PartialFile, is_token, remove
from qem_dask.util.memory import MIB

_MARK = "qem_dask journal 1"
_LARGEST_JOURNAL = 64 * MIB


class Heading(NamedTuple):
    """A journal's first line."""

    identity: str  # of the source and the options
    encoding: str
    token: str  # names the partial file


class Contents(NamedTuple):
    heading: Heading
    chunks: list[EncodedChunk]  # without their data


def journal_path(output: Output) -> Path:
    return output.path.with_name(f"{output.path.name}.qem_dask.journal")


class Journal:
    """An output's journal, open and locked."""

    def __init__(self, output: Output, *, takes_over: bool = False) -> None:
        """Open and lock an output's journal. With `takes_over`, one that is locked is replaced."""
        self.output, self.path, self._size = output, journal_path(output), 0
        self._taken_over: bytes | None = None
        with output.writing():
            self._descriptor, self.is_locked = self._open_locked(takes_over)
        self.is_exclusive = self.is_locked and not takes_over  # nobody else can have the partial file open

    @property
    def is_ours(self) -> bool:
        """Whether the file at the journal's path is still this one, so that no other run has taken over."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        return False

    def read(self) -> Contents | None:
        with self.output.writing():
            return parse_journal(self._taken_over or _read(self._descriptor))

    def begin(self, heading: Heading, chunks: list[EncodedChunk]) -> None:
        """Write the journal anew, over the old one.

        A resumed run lists the same chunks, so a crash loses none.
        """
        self._size = 0
        self._append(_line([_MARK, *heading]) + b"".join(map(_chunk_line, chunks)))
        with self.output.writing():
            os.ftruncate(self._descriptor, self._size)

    def record(self, chunk: EncodedChunk) -> None:
        self._append(_chunk_line(chunk))

    def remove_partials(self, keep: Path | None = None) -> None:
        """Remove the output's partial files, or raise if another run has taken over."""
        with self.output.writing():
            # Listed first: a run that takes over replaces the journal before it makes its own file.
            partials = self.output.partials()
        if not self.is_ours:
            raise OutputError(f"Another run has taken over {self.output.path}. Wait for it.")
        for path in partials:
            if path != keep:
                remove(path)

    def close(self, *, keep: bool) -> None:
        if not keep and self.is_ours:
            remove(self.path)  # while the lock is held
        os.close(self._descriptor)

    def _append(self, lines: bytes) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, lines, self._size)
        self._size += len(lines)

    def _open_locked(self, takes_over: bool) -> tuple[int, bool]:
        while True:
            descriptor = system.open_file(self.path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0))
            locked, status = system.try_lock(descriptor), os.fstat(descriptor)
            if locked is False and takes_over:
                self._taken_over, takes_over = _read(descriptor), False
                # On a Windows share, a file that is only deleted keeps its name while it is open.
                aside = self.path.with_name(f".{os.urandom(8).hex()}.journal")
                with suppress(FileNotFoundError):
                    system.replace(self.path, aside)
                remove(aside)
            elif locked is False:
                os.close(descriptor)
                raise OutputError(
                    f"Another run is writing {self.output.path}. Wait for it, or choose another output."
                )
            # The run that held the lock may have removed this file since we opened it.
            elif self.path.exists() and os.path.samestat(status, self.path.stat()):
                if status.st_nlink <= 1:
                    self.output.access.grant(self.path)
                    return descriptor, bool(locked)
                self.path.unlink()  # writing to it would change a file of another name
            os.close(descriptor)


def _read(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(min(os.fstat(descriptor).st_size, _LARGEST_JOURNAL))


@contextmanager
def locked(output: Output) -> Iterator[None]:
    """Keep other runs from an output, without writing it. Work that can be resumed stays."""
    journal, has_work = Journal(output), True
    try:
        has_work = journal.read() is not None
        yield
    finally:
        journal.close(keep=has_work)


def parse_journal(content: bytes) -> Contents | None:
    """Parse a journal up to its first damaged line. Returns None if the heading is damaged."""
    lines = _intact_lines(content)
    match next(lines, None):
        case [str(mark), str(identity), str(encoding), str(token)] if mark == _MARK and is_token(token):
            contents = Contents(Heading(identity, encoding, token), [])
        case _:
            return None
    for line in lines:
        match line:
            case [str(checksum), *numbers] if len(numbers) > 4 and all(
                type(n) is int and n >= 0 for n in numbers
            ):
                first, frames, highest, saturated, *sizes = numbers
                contents.chunks.append(
                    EncodedChunk(
                        first, frames, None, tuple(sizes), CountStatistics(highest, saturated), checksum
                    )
                )
            case _:
                break
    return contents


def _chunk_line(chunk: EncodedChunk) -> bytes:
    return _line([chunk.checksum, chunk.first, chunk.frames, *chunk.statistics, *chunk.sizes])


def _line(items: list[object]) -> bytes:
    text = json.dumps(items).encode()
    return text + b" " + xxhash.xxh3_64_hexdigest(text).encode() + b"\n"


def _intact_lines(content: bytes) -> Iterator[Any]:
    for line in content.split(b"\n"):
        text, _, recorded = line.rpartition(b" ")
        if xxhash.xxh3_64_hexdigest(text).encode() != recorded:
            return
        try:
            yield json.loads(text)
        except (ValueError, RecursionError):
            return


def encoding_name(encoding: Encoding) -> str:
    """Name an encoding for the journal.

    The codec alone will not do: compact holds uint32 both narrowed and whole.
    """
    return f"{encoding.codec.name} {encoding.stored_dtype}"


class EarlierWork(NamedTuple):
    """The chunks that an interrupted run of the same conversion has listed in its journal."""

    output: Output
    heading: Heading
    chunks: list[EncodedChunk]  # without their data
    warn: Callable[[str], None]

    @classmethod
    def find(
        cls, journal: Journal, identity: str | None, warn: Callable[[str], None]
    ) -> "EarlierWork | None":
        output, contents = journal.output, journal.read()
        if contents and identity and contents.heading.identity.split()[:1] == identity.split()[:1]:
            return cls(output, *contents, warn)
        with output.writing():
            if contents:
                warn(f"The source or the options changed since {output.path} was begun. Starting afresh.")
            elif output.partials():
                warn(f"{output.path} was begun, but its journal is missing or damaged. Starting afresh.")
        return None

    @property
    def size(self) -> int:
        return sum(sum(chunk.sizes) for chunk in self.chunks)

    def usable_partial(self, encoding: Encoding) -> Path | None:
        """Return the earlier run's partial file, if it still exists and has this encoding."""
        if not self.chunks or self.heading.encoding != encoding_name(encoding):
            return None
        path = self.output.partial_path(self.heading.token)
        # With a second name it is a published file, which must never be written to.
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink <= 1:
            return path
        self.warn(f"{path} is gone. Starting afresh.")
        return None

    def read_back(self, path: Path, plan: Plan) -> Iterator[EncodedChunk]:
        """Read the listed chunks from storage, up to the first that is not as it was written."""
        encoding, end = plan.encoding, 0
        with closing(PartialFile(self.output, path, create=False)) as old:
            old.sync()
            old.drop_cached()
            room = path.stat().st_size - plan.body_offset
            for encoded, frames in zip(self.chunks, plan.chunks, strict=False):
                bounds = encoding.codec.array_bounds(len(frames), encoding.lanes, encoding.fields)
                chunk = encoding.codec.place(encoded, end)
                fits = len(bounds) == len(encoded.sizes) and all(
                    map(range.__contains__, bounds, encoded.sizes)
                )
                if fits and chunk.frame_range == frames and chunk.stop <= room:
                    stored = np.empty(chunk.stop - end, np.uint8)
                    whole = old.read(stored, plan.body_offset + end) == stored.size
                    padding, data = np.split(stored, [chunk.offset - end])
                    if whole and not padding.any() and checksum(data) == encoded.checksum:
                        yield encoded._replace(data=data)
                        end = chunk.stop
                        continue
                self.warn(
                    f"The bytes written earlier to {path} are incomplete or have changed. "
                    f"Starting afresh from frame {frames.start}."
                )
                return


def was_just_published(path: Path) -> bool:
    """Tell whether a run died between publishing this file and removing its journal."""
    output = Output(path)
    if not (os.path.isfile(path) and os.path.isfile(journal_path(output))):
        return False
    return all(each.samefile(path) for each in output.partials() if each.exists())


def clear_abandoned_claim(path: Path) -> None:
    """Remove the empty file with which a killed run had claimed this name.

    Publishing makes such a file first on a file system without hard links.
    """
    output = Output(path)
    with output.writing():
        if journal_path(output).is_file() and path.is_file() and not path.stat().st_size:
            journal = Journal(output)  # refused while that run lives
            try:
                if not path.stat().st_size:
                    path.unlink()
            finally:
                journal.close(keep=True)


def tidy_up(path: Path) -> None:
    """Remove what killed runs have left beside a whole file, unless a run is writing to its name."""
    outputs = Output(path), Output(parity_path(path))
    with suppress(OSError, OutputError):
        if journal_path(outputs[0]).exists() or any(output.partials() for output in outputs):
            finish_publishing(outputs[0])
            if is_protected(path):  # or else that may be its only parity
                outputs[1].remove_partials()


def finish_publishing(output: Output) -> None:
    """Remove a killed run's temporary files and sync the folder, as follows publishing."""
    journal = Journal(output)
    try:
        journal.remove_partials()
        output.sync_folder()
    finally:
        journal.close(keep=False)
