"""Putting chunks in order into the body of a file: placing, hashing and storing each."""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from qem_dask.codecs.base import Chunk, Codec, CountStatistics, EncodedChunk, checksum
from qem_dask.errors import WorkerError
from qem_dask.format import envelope
from qem_dask.format.document import Body
from qem_dask.util.memory import Bytes
from qem_dask.util.threads import Background, usable_cores
from qem_dask.util.timeline import stage

Store = Callable[[EncodedChunk, Chunk], None]
# It is given a chunk's bytes, their place, and where the chunk before ends. It returns its work on them.
Observer = Callable[[Bytes, Chunk, int], Future[None]]
_MOST_HASHERS = 16
# So many outrun any one writer, and a longer backlog before a slow disk would only take memory.
_HASHERS_WHILE_STORING = 6


class BodyWriter:
    """One thread stores. SHA-256 is serial within a segment, so each segment has one hashing thread."""

    def __init__(self, codec: Codec, store: Store | None = None, observe: Observer | None = None) -> None:
        """Without `store`, as in a dry run, it only hashes."""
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
        """Queue the next chunk to be hashed, and stored unless it is. Blocks while the queue is full."""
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
    with stage("hash"):
        first, stop = part.start - chunk.offset, part.stop - chunk.offset
        hasher.update(bytes(max(-first, 0)))
        hasher.update(encoded.data[max(first, 0) : stop].data)
        # The writer does not wait for this check; sealing does.
        is_last = part.stop == chunk.stop
        if is_last and (encoded.data.size != chunk.size or checksum(encoded.data) != encoded.checksum):
            raise WorkerError(
                f"The bytes of {chunk} changed between encoding and writing. "
                "Check the workers' memory and network, then run again."
            )
