"""The journal: which chunks a partial file holds. Its lock keeps two runs from sharing an output.

It is JSON lines, each ending in the xxh3 of its text. It is never synced: a resumed run reads every
listed chunk back and checks it, so a journal that is ahead of the disk costs only time.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from qem_dask import system
from qem_dask.backends.encoder import EncodedChunk, Survey
from qem_dask.errors import OutputError
from qem_dask.memory import MIB
from qem_dask.sink.output import TOKEN, Output, remove

_MARK = "qem_dask journal 1"
_LARGEST_JOURNAL = 64 * MIB


class Heading(NamedTuple):
    identity: str  # of the source and the options
    encoding: str
    token: str  # names the partial file
    shared: bool  # other hosts wrote to that file, and may still


class Contents(NamedTuple):
    heading: Heading
    chunks: list[EncodedChunk]  # without their data


def journal_path(output: Output) -> Path:
    return output.path.with_name(output.path.name + ".journal")


class Journal:
    def __init__(self, output: Output) -> None:
        self._output, self.path = output, journal_path(output)
        self._size = 0
        with output.writing():
            self._descriptor, self.is_locked = self._open_locked()

    def read(self) -> Contents | None:
        with self._output.writing(), open(self._descriptor, "rb", closefd=False) as file:
            return parse_journal(file.read(_LARGEST_JOURNAL))

    def begin(self, heading: Heading, chunks: list[EncodedChunk]) -> None:
        """Write it anew, over the old one: a resumed run lists the same chunks, so a crash loses none."""
        self._size = 0
        self._append(_line([_MARK, *heading]) + b"".join(map(_chunk_line, chunks)))
        with self._output.writing():
            os.ftruncate(self._descriptor, self._size)

    def record(self, chunk: EncodedChunk) -> None:
        self._append(_chunk_line(chunk))

    def close(self, *, keep: bool) -> None:
        if not keep:
            remove(self.path)  # while the lock is held
        os.close(self._descriptor)
        if not keep and not self.is_locked:
            remove(self.path)  # Windows cannot remove an open file

    def _append(self, lines: bytes) -> None:
        with self._output.writing():
            system.write_at(self._descriptor, lines, self._size)
        self._size += len(lines)

    def _open_locked(self) -> tuple[int, bool]:
        while True:
            descriptor = system.open_file(self.path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0))
            locked, status = system.try_lock(descriptor), os.fstat(descriptor)
            # The run that held the lock may have removed this file since we opened it.
            if locked is not False and self.path.exists() and os.path.samestat(status, self.path.stat()):
                if status.st_nlink <= 1:
                    return descriptor, bool(locked)
                self.path.unlink()  # writing to it would change a file of another name
            os.close(descriptor)
            if locked is False:
                raise OutputError(
                    f"Another run is writing {self._output.path}. Wait for it, or choose another output."
                )


def parse_journal(content: bytes) -> Contents | None:
    """As much as is intact, or None."""
    lines = _intact_lines(content)
    match next(lines, None):
        case [str(mark), str(identity), str(encoding), str(token), bool(shared)] if (
            mark == _MARK and TOKEN.fullmatch(token)
        ):
            contents = Contents(Heading(identity, encoding, token, shared), [])
        case _:
            return None
    for line in lines:
        match line:
            case [str(checksum), *numbers] if len(numbers) > 4 and all(
                type(n) is int and n >= 0 for n in numbers
            ):
                first, frames, highest, saturated, *sizes = numbers
                contents.chunks.append(
                    EncodedChunk(first, frames, None, tuple(sizes), Survey(highest, saturated), checksum)
                )
            case _:
                break
    return contents


def _chunk_line(chunk: EncodedChunk) -> bytes:
    return _line([chunk.checksum, chunk.first, chunk.frames, *chunk.survey, *chunk.sizes])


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
