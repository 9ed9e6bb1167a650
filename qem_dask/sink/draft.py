"""An output in the making: its partial file and journal, from the first byte to the final name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from types import TracebackType

import numpy as np

from qem_dask.backends.encoder import EncodedChunk, checksum
from qem_dask.errors import DiskFullError, OutputError, QemError, SourceUnreadableError, WorkerError
from qem_dask.format.codecs import Chunk
from qem_dask.format.encoding import Encoding
from qem_dask.sink.journal import Contents, Heading, Journal
from qem_dask.sink.ledger import Ledger
from qem_dask.sink.output import Output, new_token, remove
from qem_dask.sink.partial import PartialFile

# After these the bytes written so far are still good. After anything else they are removed.
_WORTH_RESUMING = (KeyboardInterrupt, SystemExit, DiskFullError, SourceUnreadableError, WorkerError)


def _name_of(encoding: Encoding) -> str:
    """The codec alone will not do: compact holds uint32 both narrowed and whole."""
    return f"{encoding.codec.name} {encoding.stored_dtype}"


class Draft:
    def __init__(
        self,
        output: Output,
        identity: str | None,
        warn: Callable[[str], None],
        *,
        shared: bool = False,
        to_verify: bool = False,
    ) -> None:
        """Work is resumed only under the same `identity`, so never under None.

        A file `to_verify` leaves the page cache, so that its check reads what storage holds.
        """
        self._to_verify = to_verify
        self.output, self._identity, self._warn, self._shared = output, identity, warn, shared
        self._file: PartialFile | None = None
        self._journal = Journal(output)
        self._recorded = self._body_offset = 0
        try:
            self._earlier = self._find_earlier_work()
        except BaseException:
            self._journal.close(keep=True)
            raise

    @property
    def file(self) -> PartialFile:
        assert self._file, "begin comes first"
        return self._file

    @property
    def journal_path(self) -> Path:
        return self._journal.path

    def remaining(self, encodings: Sequence[Encoding]) -> Sequence[Encoding]:
        """Leave out the encodings that an earlier run found too narrow."""
        names = [_name_of(encoding) for encoding in encodings]
        begun = self._earlier.heading.encoding if self._earlier else None
        return encodings[names.index(begun) :] if begun in names else encodings

    def bytes_kept(self) -> int:
        return sum(sum(chunk.sizes) for chunk in self._earlier.chunks) if self._earlier else 0

    def begin(self, encoding: Encoding, body_offset: int) -> Iterator[EncodedChunk]:
        """Start a body. Yields the chunks that an earlier run wrote, each read back and checked."""
        earlier, self._body_offset = self._earlier, body_offset
        if self._file:
            self._file.close()
        old_path = self._usable_partial(earlier, encoding)
        # In any other case a late writer may hold the old file, so it must become a dead one.
        in_place = bool(earlier and old_path and self._journal.is_locked and not earlier.heading.shared)
        token, ledger, kept = new_token(), Ledger(encoding.codec), []
        path = self.output.partial_path(token)
        with self.output.writing():
            self.output.remove_partials(keep=old_path)
        self._file = None if in_place else self._open(path, create=True)

        if earlier and old_path:
            for encoded in self._read_back(old_path, earlier.chunks, encoding, ledger):
                chunk = ledger.add(encoded)
                if self._file:
                    self._file.append(encoded.data, body_offset + chunk.offset)
                kept.append(encoded._replace(data=None))
                yield encoded
            if len(kept) < len(earlier.chunks):
                self._warn(
                    f"The bytes written earlier to {old_path} are incomplete or have changed. "
                    f"Starting afresh from frame {ledger.frames}."
                )
            if in_place:
                # Some mounts lock within one host only. A rival on another must find nothing to publish.
                with self.output.writing():
                    old_path.rename(path)
                self._file = self._open(path, create=False)
        self._journal.begin(Heading(self._identity or "", _name_of(encoding), token, self._shared), kept)
        self._recorded, self._earlier = len(kept), None
        self.file.truncate(body_offset + ledger.size)
        if old_path:
            remove(old_path)

    def store(self, encoded: EncodedChunk, chunk: Chunk) -> None:
        self.file.append(encoded.data, self._body_offset + chunk.offset)
        self.record(encoded)

    def record(self, encoded: EncodedChunk) -> None:
        self._journal.record(encoded)
        self._recorded += 1

    def seal(self, envelope: bytes) -> None:
        """Write the header, last, and make the whole file durable."""
        self.file.write(envelope, 0)
        self.file.sync()
        if self._to_verify:
            self.file.drop_cached()
        self.file.close()

    def publish(self) -> None:
        if not self.file.path.exists():
            raise OutputError(
                f"{self.file.path} was removed, perhaps by another run with the same output. Run again."
            )
        self.output.publish(self.file.path)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        has_work = self._identity is not None and (self._recorded or self._earlier)
        keep = bool(has_work) and isinstance(error, _WORTH_RESUMING)
        if self._file:
            with suppress(QemError):
                self._file.close()
        if not keep and self._file:
            remove(self._file.path)
        # Where there are no locks, any other partial file may be that of a run that took over.
        if not keep and self._journal.is_locked:
            with suppress(OSError):
                self.output.remove_partials()
        self._journal.close(keep=keep)
        if keep and error:
            error.add_note(
                f"Run the same command again to resume. To discard the work instead, delete "
                f"{self._journal.path} and {self.output.partial_path('*').name}."
            )

    def _open(self, path: Path, *, create: bool) -> PartialFile:
        return PartialFile(self.output, path, create=create, keep_cached=not self._to_verify)

    def _find_earlier_work(self) -> Contents | None:
        earlier, path = self._journal.read(), self.output.path
        if earlier and earlier.heading.identity != self._identity:
            self._warn(f"The source or the options changed since {path} was begun. Starting afresh.")
            return None
        with self.output.writing():
            if not earlier and self.output.partials():
                self._warn(f"{path} was begun, but its journal is missing or damaged. Starting afresh.")
        return earlier

    def _usable_partial(self, earlier: Contents | None, encoding: Encoding) -> Path | None:
        if not earlier or not earlier.chunks or earlier.heading.encoding != _name_of(encoding):
            return None
        path = self.output.partial_path(earlier.heading.token)
        # With a second name it is a published file, which must never be written to.
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink <= 1:
            return path
        self._warn(f"{path} is gone. Starting afresh.")
        return None

    def _read_back(
        self, path: Path, listed: list[EncodedChunk], encoding: Encoding, ledger: Ledger
    ) -> Iterator[EncodedChunk]:
        """The listed chunks, up to the first that is not as it was written."""
        with closing(PartialFile(self.output, path, create=False)) as old:
            old.sync()
            old.drop_cached()
            room = path.stat().st_size - self._body_offset
            for encoded, frames in zip(listed, encoding.chunk_ranges(range(encoding.frames)), strict=False):
                bounds = encoding.codec.array_bounds(len(frames), encoding.lanes, encoding.fields)
                if (encoded.first, encoded.frames, len(encoded.sizes)) != (
                    frames.start,
                    len(frames),
                    len(bounds),
                ):
                    return
                chunk = ledger.next_place(encoded)
                if chunk.stop > room or not all(map(range.__contains__, bounds, encoded.sizes)):
                    return
                stretch = np.empty(chunk.stop - ledger.size, np.uint8)
                whole = old.read(stretch, self._body_offset + ledger.size) == stretch.size
                padding, data = np.split(stretch, [chunk.offset - ledger.size])
                if not whole or padding.any() or checksum(data) != encoded.checksum:
                    return
                yield encoded._replace(data=data)
