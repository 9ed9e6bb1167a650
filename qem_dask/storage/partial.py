"""A file being written under a temporary name."""

import math
import os
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

from qem_dask.errors import MismatchError
from qem_dask.storage import system
from qem_dask.storage.files import reading
from qem_dask.storage.output import Output
from qem_dask.storage.readback import FromStorage
from qem_dask.util.memory import MIB, Bytes
from qem_dask.util.threads import Background

# Writing waits for the disk this far behind its head. Much closer, and a fast disk's queue runs dry.
_DIRTY_BYTES = 384 * MIB
# The page cache holds a file in pieces up to this large, and writes each back whole.
_FOLIO_BYTES = 2 * MIB


class PartialFile:
    def __init__(self, output: Output, path: Path, *, create: bool, keep_cached: bool = True) -> None:
        self.output, self.path, self._keep_cached = output, path, keep_cached
        # Starting write-back takes time too, so it has a thread of its own.
        self._flusher = Background("flush")
        self._started: deque[tuple[int, int, Future[None]]] = deque()
        with output.writing():
            self._descriptor = (
                output.create(path, os.O_RDWR | os.O_EXCL) if create else system.open_file(path, os.O_RDWR)
            )

    def write(self, data: bytes | Bytes, offset: int) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, data, offset)

    def append(self, data: Bytes, offset: int) -> None:
        """Write at rising offsets, keeping the dirty pages bounded."""
        self.write(data, offset)
        # Only whole folios are sent off: the next write would have to wait for a partial one.
        start, stop = whole_folios(offset), whole_folios(offset + data.size)
        if stop > start:
            flush = self._flusher.start(
                partial(system.write_back, self._descriptor, start, stop - start, wait=False)
            )
            self._started.append((start, stop, flush))
        with self.output.syncing():
            if self._started and stop - self._started[0][0] > _DIRTY_BYTES:
                first, last = self._started[0][0], self._join_flushes(stop - _DIRTY_BYTES)
                system.write_back(self._descriptor, first, last - first, wait=True)
                if not self._keep_cached:  # now it costs no time
                    self._flusher.start(partial(system.drop_cached, self._descriptor, first, last - first))

    def read(self, data: Bytes, offset: int) -> int:
        with self.output.writing():
            return system.read_into(self._descriptor, data, offset)

    def truncate(self, size: int) -> None:
        with self.output.writing():
            os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        with self.output.syncing():
            self._join_flushes(math.inf)
            system.sync_file(self._descriptor)

    def drop_cached(self) -> None:
        """Make the next read come from storage. Only synced pages can be dropped."""
        with self.output.writing():
            system.drop_cached(self._descriptor)

    def close(self) -> None:
        self._flusher.stop()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with self.output.syncing():  # a network file system may report a failed write only now
                os.close(descriptor)
                self._join_flushes(math.inf)

    def _join_flushes(self, before: float) -> int:
        """Raise what the flushes that start before an offset raised. Returns where they stop."""
        stop = 0
        while self._started and self._started[0][0] < before:
            _, stop, flush = self._started.popleft()
            if not flush.cancelled():
                flush.result()
        return stop


def write_whole(output: Output, content: bytes, *, verify: bool = False) -> bool:
    """Write and publish a small file. Returns whether it was read back from storage first."""
    with output.staged() as path:
        with closing(PartialFile(output, path, create=True)) as file:
            file.write(content, 0)
            file.sync()
        if not verify:
            return False
        storage = FromStorage([path])
        with reading(path):
            if path.read_bytes() != content:
                raise MismatchError(f"{output.path} did not read back as written. Check its disk.")
        return storage.is_sure


def whole_folios(offset: int) -> int:
    return offset - offset % _FOLIO_BYTES
