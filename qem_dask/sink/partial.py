"""A file being written under a temporary name."""

import errno
import math
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from qem_dask import system
from qem_dask.errors import OutputError
from qem_dask.memory import MIB, Bytes
from qem_dask.sink.mapped import MappedWriter
from qem_dask.sink.output import Output
from qem_dask.sources.files import opened_for_reading
from qem_dask.text import reason

# Writing waits for the disk this far behind its head. Much closer, and a fast disk's queue runs dry.
_DIRTY_BYTES = 384 * MIB
# The page cache holds a file in pieces up to this large, and writes each back whole.
_FOLIO_BYTES = 2 * MIB


class PartialFile:
    def __init__(self, output: Output, path: Path, *, create: bool, keep_cached: bool = True) -> None:
        """Without `create` it must exist, so a task that outlives its run finds nothing to write to."""
        self.output, self.path, self._keep_cached = output, path, keep_cached
        # Starting write-back takes time too, so it has a thread of its own.
        self._flusher = ThreadPoolExecutor(1, "qem-flush")
        self._started: deque[tuple[int, int, Future[None]]] = deque()
        with output.writing():
            self._descriptor = system.open_file(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0))
        self._mapped = MappedWriter(self._descriptor)

    def write(self, data: bytes | Bytes, offset: int) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, data, offset)

    def append(self, data: Bytes, offset: int) -> None:
        """Write at rising offsets, keeping the dirty pages bounded. `data` must not change afterwards."""
        if self._mapped.suits(data):
            with self.output.writing():
                self._mapped.start(data, offset)
            return
        self.write(data, offset)
        # Only whole folios are sent off: the next write would have to wait for a partial one.
        start, stop = (at - at % _FOLIO_BYTES for at in (offset, offset + data.size))
        if stop > start:
            flush = self._flusher.submit(system.write_back, self._descriptor, start, stop - start, wait=False)
            self._started.append((start, stop, flush))
        with self.output.syncing():
            if self._started and stop - self._started[0][0] > _DIRTY_BYTES:
                first, last = self._started[0][0], self._join_flushes(stop - _DIRTY_BYTES)
                system.write_back(self._descriptor, first, last - first, wait=True)
                if not self._keep_cached:  # now it costs no time
                    self._flusher.submit(system.drop_cached, self._descriptor, first, last - first)

    def read(self, data: Bytes, offset: int) -> int:
        with self.output.writing():
            self._mapped.wait()
            return system.read_into(self._descriptor, data, offset)

    def truncate(self, size: int) -> None:
        with self.output.writing():
            self._mapped.wait()
            os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        with self.output.syncing():
            self._mapped.wait()
            self._join_flushes(math.inf)
            system.sync_file(self._descriptor)

    def drop_cached(self) -> None:
        """Make the next read come from storage. Only synced pages can be dropped."""
        system.drop_cached(self._descriptor)

    def close(self) -> None:
        self._flusher.shutdown(cancel_futures=True)
        self._mapped.stop()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with self.output.syncing():  # a network file system may report a failed write only now
                os.close(descriptor)
                self._mapped.wait()
                self._join_flushes(math.inf)

    def _join_flushes(self, before: float) -> int:
        """Raise what the flushes that start before an offset raised. Returns where they stop."""
        stop = 0
        while self._started and self._started[0][0] < before:
            _, stop, flush = self._started.popleft()
            if not flush.cancelled():
                flush.result()
        return stop


def write_whole(output: Output, content: bytes) -> None:
    with output.staged() as path, closing(PartialFile(output, path, create=True)) as file:
        file.write(content, 0)
        file.sync()


def flush_and_drop(path: Path) -> None:
    """Make the next read of a finished file come from storage."""
    with opened_for_reading(path) as descriptor:
        try:
            system.sync_file(descriptor)
        except OSError as error:
            # Read-only media have nothing to sync, and Windows cannot sync what it opened for reading.
            if error.errno not in (errno.EINVAL, errno.EROFS, errno.EBADF, errno.ENOTSUP):
                raise OutputError(
                    f"Cannot sync {path}: {reason(error)}. Keep the source, and check the disk."
                ) from None
        system.drop_cached(descriptor)
