"""The sink proper: chunks arrive in order, and are hashed and written behind the caller's back."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

from qem_dask.backends.encoder import EncodedChunk, checksum
from qem_dask.errors import WorkerError
from qem_dask.format import envelope
from qem_dask.format.codecs import Chunk
from qem_dask.format.document import Body
from qem_dask.sink.ledger import Ledger
from qem_dask.system import usable_cores
from qem_dask.timeline import Timeline

Store = Callable[[EncodedChunk, Chunk], None]
_MOST_HASHERS = 16
# So many outrun any one writer, and a longer backlog before a slow disk would only take memory.
_HASHERS_WHILE_STORING = 6


def check_intact(encoded: EncodedChunk, chunk: Chunk) -> None:
    if encoded.data.size != chunk.size or checksum(encoded.data) != encoded.checksum:
        raise WorkerError(
            f"The bytes of {chunk} changed between encoding and writing. "
            "Check the workers' memory and network, then run again."
        )


class Sink:
    """One thread stores. SHA-256 is serial within a block, so each block has one hashing thread."""

    def __init__(self, ledger: Ledger, timeline: Timeline) -> None:
        self.ledger, self._timeline = ledger, timeline
        hashers = min(max(usable_cores(), 2), _MOST_HASHERS)
        self._hash_threads = [ThreadPoolExecutor(1, "qem-hash") for _ in range(hashers)]
        self._store_thread = ThreadPoolExecutor(1, "qem-write")
        self._hashers: list[hashlib._Hash] = []
        self._backlog: deque[tuple[int, list[Future[None]]]] = deque()
        self._failed = threading.Event()

    def append(self, encoded: EncodedChunk, store: Store | None) -> None:
        """Waits while the backlog is full. With no `store`, the chunk is only hashed."""
        hashers = min(len(self._hash_threads), _HASHERS_WHILE_STORING if store else _MOST_HASHERS)
        self._settle(hashers * envelope.HASH_BLOCK_BYTES - encoded.data.size)
        start = self.ledger.size
        chunk = self.ledger.add(encoded)
        jobs = self._hash(encoded, chunk, start)
        if store:
            jobs.append(self._store_thread.submit(self._store, store, encoded, chunk))
        self._backlog.append((chunk.size, jobs))

    def finish(self) -> Body:
        self._settle(0)
        return self.ledger.body([hasher.hexdigest() for hasher in self._hashers])

    def __enter__(self) -> "Sink":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        threads = (self._store_thread, *self._hash_threads)
        for wait in (False, True):
            for thread in threads:
                thread.shutdown(wait, cancel_futures=True)

    def _hash(self, encoded: EncodedChunk, chunk: Chunk, start: int) -> list[Future[None]]:
        """One job for each block that the chunk and the padding before it reach into."""
        jobs, size = [], envelope.HASH_BLOCK_BYTES
        for block in range(start // size, envelope.hash_block_count(chunk.stop)):
            if block == len(self._hashers):
                self._hashers.append(hashlib.sha256())
            thread = self._hash_threads[block % len(self._hash_threads)]
            stretch = range(max(start, block * size), min(chunk.stop, (block + 1) * size))
            jobs.append(thread.submit(self._update, self._hashers[block], stretch, encoded, chunk))
        return jobs

    def _update(self, hasher: "hashlib._Hash", stretch: range, encoded: EncodedChunk, chunk: Chunk) -> None:
        with self._timeline.stage("hash"):
            first, stop = stretch.start - chunk.offset, stretch.stop - chunk.offset
            hasher.update(bytes(max(-first, 0)))
            hasher.update(encoded.data[max(first, 0) : stop].data)
            # The writer does not wait for this check; publishing does.
            if stretch.stop == chunk.stop:
                check_intact(encoded, chunk)

    def _store(self, store: Store, encoded: EncodedChunk, chunk: Chunk) -> None:
        if self._failed.is_set():  # the first error is on its way; nothing may follow a gap
            return
        try:
            with self._timeline.stage("write"):
                store(encoded, chunk)
        except BaseException:
            self._failed.set()
            raise

    def _settle(self, limit: int) -> None:
        """Raise what the oldest jobs raised, and wait until at most `limit` bytes are pending."""
        pending = sum(size for size, _ in self._backlog)
        while self._backlog and (pending > limit or all(job.done() for job in self._backlog[0][1])):
            size, jobs = self._backlog.popleft()
            for job in jobs:
                job.result()
            pending -= size
