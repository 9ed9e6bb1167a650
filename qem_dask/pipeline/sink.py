"""The sink, which writes every .qem: chunks arrive in order, and are hashed, written, synced and published.

It holds the output's lock throughout. Its file has a temporary name until it is whole.
"""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qem_dask.codecs.base import Chunk, EncodedChunk, Encoding, Survey, checksum
from qem_dask.errors import DiskFullError, OutputError, QemError, SourceUnreadableError, WorkerError
from qem_dask.format import envelope
from qem_dask.format.document import Body
from qem_dask.pipeline.output import Output, new_token, remove
from qem_dask.pipeline.parity import ParityInStep
from qem_dask.pipeline.partial import PartialFile, Target
from qem_dask.pipeline.plan import Options, Plan
from qem_dask.pipeline.resume import Contents, EarlierWork, Heading, Journal, encoding_name
from qem_dask.sources.source import Expectation
from qem_dask.support import system
from qem_dask.support.threads import Background, usable_cores
from qem_dask.support.timeline import stage

_MOST_HASHERS = 16
# So many outrun any one writer, and a longer backlog before a slow disk would only take memory.
_HASHERS_WHILE_STORING = 6
# After these the bytes written so far are still good. After anything else they are removed.
_WORTH_RESUMING = (KeyboardInterrupt, SystemExit, DiskFullError, SourceUnreadableError, WorkerError)


class Sink:
    """One thread stores. SHA-256 is serial within a segment, so each segment has one hashing thread."""

    def __init__(
        self,
        output: Output | None,
        identity: str | None,
        options: Options,
        warn: Callable[[str], None],
        begun: Contents | None = None,
        *,
        keep_cached: bool = True,
    ) -> None:
        """With no `output` it only hashes. Work is resumed only under the same `identity`."""
        self._output, self._identity, self._keep_cached = output, identity, keep_cached
        self.is_shared = options.every_host_writes and output is not None  # workers write, and it records
        self.chunks: list[Chunk] = []
        self.checksums: list[str] = []
        self.survey, self.resumed_frames = Survey(), 0
        self.is_doubtful = False  # the source was touched after some of the chunks were written
        self._file: PartialFile | None = None
        self._wants_parity = options.parity
        self._parity: ParityInStep | None = None
        self._recorded = 0
        self._writer = Background("write")
        self._hash_threads = [Background("hash") for _ in range(min(max(usable_cores(), 2), _MOST_HASHERS))]
        self._hashers: list[hashlib._Hash] = []
        self._backlog: deque[tuple[int, list[Future[Any]]]] = deque()
        self._jobs: list[list[Future[Any]]] = []  # of each chunk
        self._landed = 0
        self._has_failed = False
        self._journal = output and Journal(output)
        try:
            self._earlier = self._journal and EarlierWork.find(self._journal, identity, warn, begun)
        except BaseException:
            if self._journal:
                self._journal.close(keep=True)
            raise

    @property
    def expectations(self) -> list[Expectation]:
        """The journal has just been made, so a worker that sees it sees this very folder."""
        return [(os.fspath(self._journal.path), None, None)] if self._journal and self.is_shared else []

    @property
    def target(self) -> Target:
        assert self._file, "begin comes first"
        return Target(self._file.output, self._file.path, self._plan.body_offset)

    def remaining(self, encodings: Sequence[Encoding]) -> Sequence[Encoding]:
        return self._earlier.remaining(encodings) if self._earlier else encodings

    def begin(self, plan: Plan) -> Iterator[int]:
        """Start a body, or start over. Yields the frames of each chunk that an earlier run wrote."""
        self._settle(0)
        self._plan, self.chunks, self.checksums, self.survey, self._hashers = plan, [], [], Survey(), []
        self._jobs, self._landed = [], 0
        output, journal, earlier, kept = self._output, self._journal, self._earlier, []
        if not (output and journal):
            return
        # The estimate is rough, so only what surely cannot fit is refused.
        likely = min(plan.frame_bytes * plan.encoding.frames, plan.source.size)
        output.check_space(plan.body_offset + likely // 2 - (earlier.size if earlier else 0))
        if self._file:
            self._file.close()
        if self._parity:
            self._parity.close()
        self._parity = ParityInStep.of(output, plan, is_asked=self._wants_parity)
        old_path, token = earlier.usable_partial(plan.encoding) if earlier else None, new_token()
        # In any other case a late writer may hold the old file, so it must become a dead one.
        in_place = bool(earlier and old_path and journal.is_locked and not earlier.heading.shared)
        opened = partial(PartialFile, output, output.partial_path(token), keep_cached=self._keep_cached)
        with output.writing():
            output.remove_partials(keep=old_path)
        self._file = None if in_place else opened(create=True)
        for encoded in earlier.read_back(old_path, plan) if earlier and old_path else ():
            chunk = self.place(encoded) if self.is_shared else self._enqueue(encoded, store=False)
            if self._file:
                self._file.append(encoded.data, plan.body_offset + chunk.offset)
            kept.append(encoded._replace(data=None))
            yield encoded.frames
        if old_path and in_place:
            # Some mounts lock within one host only. A rival on another must find nothing to publish.
            with output.writing():
                system.replace(old_path, output.partial_path(token))
        self._file = self._file or opened(create=False)
        if earlier and kept and self._identity and earlier.heading.identity not in ("", self._identity):
            self.is_doubtful, self._identity = True, self._identity.split()[0]  # for any later run too
        journal.begin(
            Heading(self._identity or "", encoding_name(plan.encoding), token, self.is_shared), kept
        )
        self._recorded, self._earlier, self.resumed_frames = (
            len(kept),
            None,
            sum(each.frames for each in kept),
        )
        self._file.truncate(plan.body_offset + self._size)
        if old_path:
            remove(old_path)
        if self.is_shared:
            self._file.sync()  # what this host copied or cut off must be settled before the others write

    def append(self, encoded: EncodedChunk) -> None:
        """It is hashed and written behind the caller's back. Waits while the backlog is full."""
        self._enqueue(encoded, store=self._file is not None)

    def place(self, encoded: EncodedChunk) -> Chunk:
        due = self.chunks[-1].frame_range.stop if self.chunks else 0
        if encoded.first != due:
            raise AssertionError(f"the chunk at frame {encoded.first} arrived when {due} was due")
        self.chunks.append(self._plan.encoding.codec.place(encoded, self._size))
        self.checksums.append(encoded.checksum)
        self.survey = Survey.of([self.survey, encoded.survey])
        return self.chunks[-1]

    def record(self, encoded: EncodedChunk) -> None:
        """A placed chunk has been written."""
        assert self._journal
        self._journal.record(encoded)
        self._recorded += 1

    def stored(self, count: int) -> Body:
        """For one other thread: the first chunks, once they are written. The last digest may be void."""
        for job in (job for jobs in self._jobs[self._landed : count] for job in jobs):
            if copy := job.result():
                copy.result()
        self._landed, segments = count, envelope.segment_count(self.chunks[count - 1].stop)
        return Body(
            self.chunks[:count],
            self.checksums[:count],
            [each.hexdigest() for each in self._hashers[:segments]],
        )

    def finish(self, digests: list[str] | None = None) -> Body:
        """`digests` are those of a body that workers wrote."""
        self._settle(0)
        return Body(self.chunks, self.checksums, digests or [hasher.hexdigest() for hasher in self._hashers])

    def seal(self, header: bytes) -> Path:
        """Write the header, last, and make the whole file durable. Returns its temporary name."""
        assert self._file
        with stage("sync"):
            self._file.write(header, 0)
            self._file.sync()
            self._file.close()
            if self._parity:
                self._parity.seal(header, self._file.path)
        return self._file.path

    def publish(self, output: Output) -> None:
        """Give the sealed file its name, which may be another one in the folder of the sink's own output."""
        path = self.target.path
        if not path.exists():
            raise OutputError(f"{path} was removed, perhaps by another run with the same output. Run again.")
        output.publish(path)
        if self._parity:
            self._parity.publish(output.path)

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for wait in (False, True):
            for thread in (self._writer, *self._hash_threads):
                thread.stop(wait=wait)
        if self._parity:
            self._parity.close()
        if not (self._output and self._journal):
            return
        has_work = self._identity is not None and (self._recorded or self._earlier)
        keep = bool(has_work) and isinstance(error, _WORTH_RESUMING)
        if self._file:
            with suppress(QemError):
                self._file.close()
            if not keep:
                remove(self._file.path)
        # Where there are no locks, any other partial file may be that of a run that took over.
        if not keep and self._journal.is_locked:
            with suppress(OSError):
                self._output.remove_partials()
        self._journal.close(keep=keep)
        if keep and error:
            error.add_note(
                f"Run the same command again to resume. To discard the work instead, delete "
                f"{self._journal.path} and {self._output.partial_path('*').name}."
            )

    @property
    def _size(self) -> int:
        return self.chunks[-1].stop if self.chunks else 0

    def _enqueue(self, encoded: EncodedChunk, *, store: bool) -> Chunk:
        """A job for each segment that the chunk and the padding before it reach into, and one to store."""
        size, hashers = envelope.SEGMENT_BYTES, _HASHERS_WHILE_STORING if store else _MOST_HASHERS
        self._settle(min(len(self._hash_threads), hashers) * size - encoded.data.size)
        start, chunk, jobs = self._size, self.place(encoded), list[Future[Any]]()
        for segment in range(start // size, envelope.segment_count(chunk.stop)):
            if segment == len(self._hashers):
                self._hashers.append(hashlib.sha256())
            stretch = range(max(start, segment * size), min(chunk.stop, (segment + 1) * size))
            thread = self._hash_threads[segment % len(self._hash_threads)]
            jobs.append(thread.start(partial(_hash, self._hashers[segment], stretch, encoded, chunk)))
        if store:
            jobs.append(self._writer.start(partial(self._store, encoded, chunk)))
        if self._parity:
            jobs.append(self._parity.add(encoded.data, chunk, start))
        self._backlog.append((chunk.size, jobs))
        self._jobs.append(jobs)
        return chunk

    def _store(self, encoded: EncodedChunk, chunk: Chunk) -> Future[None] | None:
        if self._has_failed or not self._file:  # the first error is on its way; nothing may follow a gap
            return None
        try:
            with stage("write"):
                copy = self._file.append(encoded.data, self._plan.body_offset + chunk.offset)
                self.record(encoded)
                return copy
        except BaseException:
            self._has_failed = True
            raise

    def _settle(self, limit: int) -> None:
        """Raise what the oldest jobs raised, and wait until at most `limit` bytes are pending."""
        pending = sum(size for size, _ in self._backlog)
        while self._backlog and (pending > limit or all(job.done() for job in self._backlog[0][1])):
            size, jobs = self._backlog.popleft()
            for job in jobs:
                job.result()
            pending -= size


def _hash(hasher: "hashlib._Hash", stretch: range, encoded: EncodedChunk, chunk: Chunk) -> None:
    with stage("hash"):
        first, stop = stretch.start - chunk.offset, stretch.stop - chunk.offset
        hasher.update(bytes(max(-first, 0)))
        hasher.update(encoded.data[max(first, 0) : stop].data)
        # The writer does not wait for this check; publishing does.
        if stretch.stop == chunk.stop:
            check_intact(encoded, chunk)


def check_intact(encoded: EncodedChunk, chunk: Chunk) -> None:
    if encoded.data.size != chunk.size or checksum(encoded.data) != encoded.checksum:
        raise WorkerError(
            f"The bytes of {chunk} changed between encoding and writing. "
            "Check the workers' memory and network, then run again."
        )
