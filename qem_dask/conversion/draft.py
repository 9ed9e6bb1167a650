"""Writing the file: the body chunk by chunk, and the header last, under a temporary name.

The journal, for resuming, and the parity are kept in step with the body. Each has a module of its own.
"""

import hashlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from qem_dask.codecs.base import Chunk, Codec, CountStatistics, EncodedChunk, checksum
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.conversion.journal import EarlierWork, Heading, Journal, encoding_name
from qem_dask.conversion.parity import ParityWriter
from qem_dask.conversion.plan import Plan
from qem_dask.errors import DiskFullError, OutputError, QemError, SourceUnreadableError, WorkerError
from qem_dask.format import envelope
from qem_dask.format.envelope import Body
from qem_dask.format.parity import parity_path
from qem_dask.storage import system
from qem_dask.storage.output import Output, PartialFile, new_token, remove
from qem_dask.util.memory import Bytes
from qem_dask.util.progress import stage
from qem_dask.util.threads import Background, usable_cores

# After these errors the bytes written so far are still good. After anything else they are removed.
_WORTH_RESUMING = (KeyboardInterrupt, SystemExit, DiskFullError, SourceUnreadableError, WorkerError)
Store = Callable[[EncodedChunk, Chunk], None]
# Takes a chunk's bytes, its place, and the end of the chunk before. Returns the work that it starts on them.
Observer = Callable[[Bytes, Chunk, int], Future[None]]
_MOST_HASHERS = 16
# So many hashers outrun any one writer, and a longer backlog before a slow disk would only take memory.
_HASHERS_WHILE_STORING = 6


class Draft:
    """A .qem under its temporary name. A draft holds the output's lock until `close`."""

    def __init__(
        self, plan: Plan, output: Output, warn: Callable[[str], None], *, takes_over: bool = False
    ) -> None:
        """Lock the output, and look for an earlier run's work.

        With `takes_over`, take the lock even from a frozen worker of this run.
        """
        self._plan, self._output, self._identity = plan, output, plan.identity
        self._token = new_token()
        self.path = output.partial_path(self._token)
        self.resumed_frames = 0
        self.is_doubtful = False  # the source was touched after some of the chunks were written
        self._file: PartialFile | None = None
        # A file that has parity is replaced by one that has.
        has_parity = os.path.isfile(output.path) and os.path.isfile(parity_path(output.path))
        self._parity = ParityWriter(output, plan) if plan.options.parity or has_parity else None
        self.body = BodyWriter(plan.encoding.codec, self._store, self._parity.add if self._parity else None)
        self._journal = Journal(output, takes_over=takes_over)
        try:
            self._earlier = EarlierWork.find(self._journal, plan.identity, warn)
            wider_types = tuple(f" {each.stored_dtype}" for each in plan.wider_encodings)
            if self._earlier and self._earlier.heading.encoding.endswith(wider_types):
                raise DoesNotFitError  # as the earlier run has found
        except BaseException:
            self._journal.close(keep=True)
            raise
        self._has_work = self._earlier is not None

    def begin(self, check_running: Callable[[], None]) -> None:
        """Make the file, and start its body with the chunks of an earlier run that are still valid."""
        plan, output, earlier = self._plan, self._output, self._earlier
        # The estimate is rough, so only what surely cannot fit is refused.
        likely = min(plan.frame_bytes * plan.encoding.frames, plan.source.size)
        output.check_space(plan.body_offset + likely // 2 - (earlier.size if earlier else 0))
        old_path = earlier.usable_partial(plan.encoding) if earlier else None
        self._journal.remove_partials(keep=old_path)

        # Without a lock, a late writer may hold the old file, so the chunks move to a new one.
        in_place = old_path is not None and self._journal.is_exclusive
        self._file = None if in_place else self._open(create=True)
        kept = []
        for encoded in earlier.read_back(old_path, plan) if earlier and old_path else ():
            check_running()
            chunk = self.body.append(encoded, is_stored=True)
            if self._file:
                self._file.append(encoded.data, plan.body_offset + chunk.offset)
            kept.append(encoded._replace(data=None))
        if old_path and in_place:
            # Some mounts lock within one host only. A rival on another must find nothing to publish.
            with output.writing():
                system.replace(old_path, self.path)
        self._file = self._file or self._open(create=False)

        if earlier and kept and self._identity and earlier.heading.identity != self._identity:
            self.is_doubtful, self._identity = True, self._identity.split()[0]  # for any later run too
        self._journal.begin(Heading(self._identity or "", encoding_name(plan.encoding), self._token), kept)
        self._has_work, self.resumed_frames = bool(kept), self.body.frames
        self._file.truncate(plan.body_offset + self.body.size)
        if old_path:
            remove(old_path)

    def seal(self, header: bytes) -> None:
        """Write the header, last, and make the whole file durable."""
        assert self._file
        with stage("sync"):
            self._file.write(header, 0)
            self._file.sync()
            self._file.close()
            if self._parity:
                self._parity.seal(header, self.path)

    def check_not_taken_over(self) -> None:
        if not (self.path.exists() and self._journal.is_ours):
            raise OutputError(
                f"{self.path} was removed, perhaps by another run with the same output. Run again."
            )

    def publish(self, output: Output) -> None:
        """Give the sealed file its name, which may be another one in the same folder."""
        self.check_not_taken_over()
        output.publish(self.path)
        if self._parity:
            self._parity.publish(output.path)

    def close(self, cause: type[BaseException] | None = None) -> str | None:
        """Unlock the output.

        If the error `cause` leaves work that can be resumed, keep the work and return a note that says how.
        """
        self.body.close()
        if self._parity:
            self._parity.close()
        is_resumable = cause is not None and issubclass(cause, _WORTH_RESUMING)
        keep = is_resumable and self._has_work and self._identity is not None
        if self._file:
            with suppress(QemError):
                self._file.close()
            if not keep:
                remove(self.path)
        # Where there are no locks, any other partial file may be that of a run that took over.
        if not keep and self._journal.is_locked:
            with suppress(OutputError):
                self._journal.remove_partials()
        self._journal.close(keep=keep)
        if not keep:
            return None
        return (
            f"Run the same command again to resume. To discard the work instead, delete "
            f"{self._journal.path} and {self._output.partial_path('*').name}."
        )

    def _open(self, *, create: bool) -> PartialFile:
        # What is verified afterwards must leave the page cache, which costs no time behind the writer.
        return PartialFile(self._output, self.path, create=create, keep_cached=not self._plan.options.verify)

    def _store(self, encoded: EncodedChunk, chunk: Chunk) -> None:
        assert self._file
        self._file.append(encoded.data, self._plan.body_offset + chunk.offset)
        self._journal.record(encoded)
        self._has_work = True


class BodyWriter:
    """Places chunks in the body, in order, and hashes and stores each in the background.

    One thread stores. SHA-256 is serial within a segment, so each segment has one hashing thread.
    """

    def __init__(self, codec: Codec, store: Store | None = None, observe: Observer | None = None) -> None:
        """Start the threads. Without `store`, as in a dry run, chunks are only hashed."""
        self._codec, self._store, self._observe = codec, store, observe
        self.chunks: list[Chunk] = []
        self.statistics = CountStatistics()
        self._checksums: list[str] = []
        self._writer = Background("write")
        self._hash_threads = [Background("hash") for _ in range(min(max(usable_cores(), 2), _MOST_HASHERS))]
        self._hashers: list[hashlib._Hash] = []
        self._backlog: deque[tuple[int, list[Future[Any]]]] = deque()
        self._has_failed = False

    @property
    def size(self) -> int:
        return self.chunks[-1].stop if self.chunks else 0

    @property
    def frames(self) -> int:
        return self.chunks[-1].frame_range.stop if self.chunks else 0

    def append(self, encoded: EncodedChunk, *, is_stored: bool = False) -> Chunk:
        """Queue the next chunk to be hashed and, unless it `is_stored`, written.

        Blocks while the queue is full.
        """
        if encoded.first != self.frames:
            raise AssertionError(f"the chunk at frame {encoded.first} arrived when {self.frames} was due")
        stores = self._store is not None and not is_stored
        hashers = min(len(self._hash_threads), _HASHERS_WHILE_STORING if stores else _MOST_HASHERS)
        self._wait_for_backlog(hashers * envelope.SEGMENT_BYTES - encoded.data.size)

        start, chunk = self.size, self._codec.place(encoded, self.size)
        self.chunks.append(chunk)
        self._checksums.append(encoded.checksum)
        self.statistics = CountStatistics.of([self.statistics, encoded.statistics])
        jobs = self._start_hashing(encoded, chunk, start)
        if stores:
            jobs.append(self._writer.start(partial(self._write, encoded, chunk)))
        if self._observe:
            jobs.append(self._observe(encoded.data, chunk, start))
        self._backlog.append((chunk.size, jobs))
        return chunk

    def finish(self) -> Body:
        """Wait until every chunk is hashed and stored."""
        self._wait_for_backlog(0)
        return Body(self.chunks, self._checksums, [hasher.hexdigest() for hasher in self._hashers])

    def close(self) -> None:
        for wait in (False, True):
            for thread in (self._writer, *self._hash_threads):
                thread.stop(wait=wait)
        self._backlog.clear()

    def _start_hashing(self, encoded: EncodedChunk, chunk: Chunk, start: int) -> list[Future[Any]]:
        """Start a job for each segment that the chunk, or the padding from `start` on, reaches into."""
        size, jobs = envelope.SEGMENT_BYTES, []
        for segment in range(start // size, envelope.segment_count(chunk.stop)):
            if segment == len(self._hashers):
                self._hashers.append(hashlib.sha256())
            part = range(max(start, segment * size), min(chunk.stop, (segment + 1) * size))
            thread = self._hash_threads[segment % len(self._hash_threads)]
            jobs.append(thread.start(partial(_hash, self._hashers[segment], part, encoded, chunk)))
        if self._store:  # the writer does not wait for this check; sealing does
            jobs.append(thread.start(partial(_check_unchanged, encoded, chunk)))
        return jobs

    def _write(self, encoded: EncodedChunk, chunk: Chunk) -> None:
        if self._has_failed or not self._store:  # the first error is on its way; nothing may follow a gap
            return
        try:
            with stage("write"):
                self._store(encoded, chunk)
        except BaseException:
            self._has_failed = True
            raise

    def _wait_for_backlog(self, limit: int) -> None:
        """Raise what the oldest jobs raised, and wait until at most `limit` bytes are pending."""
        pending = sum(size for size, _ in self._backlog)
        while self._backlog and (pending > limit or all(job.done() for job in self._backlog[0][1])):
            size, jobs = self._backlog.popleft()
            for job in jobs:
                job.result()
            pending -= size


def _hash(hasher: "hashlib._Hash", part: range, encoded: EncodedChunk, chunk: Chunk) -> None:
    """Add the `part` of the body that a chunk covers to a segment's hash."""
    with stage("hash"):
        first, stop = part.start - chunk.offset, part.stop - chunk.offset
        hasher.update(bytes(max(-first, 0)))
        hasher.update(encoded.data[max(first, 0) : stop].data)


def _check_unchanged(encoded: EncodedChunk, chunk: Chunk) -> None:
    with stage("hash"):
        if encoded.data.size != chunk.size or checksum(encoded.data) != encoded.checksum:
            raise WorkerError(
                f"The bytes of {chunk} changed between encoding and writing. "
                "Check the workers' memory and network, then run again."
            )
