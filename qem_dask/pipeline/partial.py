"""A file being written under a temporary name."""

import errno
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.pipeline.output import Output
from qem_dask.sources.source import opened_for_reading, reading
from qem_dask.support import system
from qem_dask.support.memory import KIB, MIB, Bytes
from qem_dask.support.text import reason, warn_user
from qem_dask.support.threads import Background, per_process

# Writing waits for the disk this far behind its head. Much closer, and a fast disk's queue runs dry.
_DIRTY_BYTES = 384 * MIB
# The page cache holds a file in pieces up to this large, and writes each back whole.
_FOLIO_BYTES = 2 * MIB
_DIRECT_UNIT, _DIRECT_BYTES = 64 * KIB, 16 * MIB
_OUTCOMES_KEPT = 64
_DROPS, _SECONDS_BETWEEN_DROPS = 4, 0.02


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
        _drop(self._descriptor, self.output.path)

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


class FromStorage:
    """Finished files whose reads, on any host, must give what storage holds, and not just a page cache."""

    def __init__(self, paths: Sequence[Path], warn: Callable[[str], None] = warn_user) -> None:
        self._paths, self._token = paths, uuid.uuid4().hex
        self.is_sure = self.ensure()
        if not self.is_sure:
            warn(not_from_storage(paths[0]))

    def ensure(self) -> bool:
        """Call it on a host before reading there. Returns False if that host cannot be sure."""
        outcomes, lock = _outcomes_here()
        with lock:
            if self._token not in outcomes:
                outcomes[self._token] = all(list(map(_reads_as_stored, self._paths)))
                if len(outcomes) > _OUTCOMES_KEPT:
                    del outcomes[next(iter(outcomes))]
            return outcomes[self._token]


@per_process
def _outcomes_here() -> tuple[dict[str, bool], threading.Lock]:
    return {}, threading.Lock()


def not_from_storage(name: object) -> str:
    return (
        f"{name} is not verified: this system may have read it from its memory, and not from the disk. "
        "Keep the source, and verify from another computer."
    )


def can_read_storage(path: Path, offset: int) -> bool:
    """Tell whether a file that is being written can be read past the page cache, trying at `offset`."""
    with reading(path):
        if system.read_past_cache(path, 0, _DIRECT_UNIT) is not None:
            return True
    with opened_for_reading(path) as descriptor:
        return _leaves_cache(path, descriptor, offset, 1)


def _leaves_cache(path: Path, descriptor: int, offset: int, size: int) -> bool:
    """Drop a file from the page cache, and tell whether each page of a range was seen to be gone.

    Other processes of this host may be reading it already. What they bring back comes from storage too.
    """
    if system.is_in_memory(descriptor):  # a tmpfs has no other storage
        return True
    _flush(descriptor, path)
    always_cached = np.ones(1, bool)
    for _ in range(_DROPS):
        _drop(descriptor, path)
        if (pages := system.cached_pages(descriptor, offset, size)) is None:
            return False
        if not (always_cached := always_cached & pages).any():
            return True
        time.sleep(_SECONDS_BETWEEN_DROPS)
    return False


def forget_cached(path: Path) -> None:
    """Sync a file, and drop as much of it from the page cache as the system will."""
    with opened_for_reading(path) as descriptor:
        _flush(descriptor, path)
        _drop(descriptor, path)


def _reads_as_stored(path: Path) -> bool:
    """Show that a file has left the page cache, or else that the disk holds the same bytes as the cache."""
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if _leaves_cache(path, file.fileno(), 0, size):
            return True
        for offset in range(0, size, _DIRECT_BYTES):
            if (stored := system.read_past_cache(path, offset, _DIRECT_BYTES)) is None:
                return False
            if bytes(stored) != file.read(_DIRECT_BYTES):
                raise DamagedFileError(
                    f"The disk does not hold {path} as it was written. Keep the source, and check that disk."
                )
    return True


def _flush(descriptor: int, path: Path) -> None:
    try:
        system.sync_file(descriptor)
    except OSError as error:
        # Read-only media have nothing to sync, and Windows cannot sync what it opened for reading.
        if error.errno not in (errno.EINVAL, errno.EROFS, errno.EBADF, errno.ENOTSUP):
            raise OutputError(
                f"Cannot sync {path}: {reason(error)}. Keep the source, and check the disk."
            ) from None


def _drop(descriptor: int, path: Path) -> None:
    try:
        system.drop_cached(descriptor)
    except OSError as error:
        raise OutputError(
            f"Cannot make {path} be read back from storage: {reason(error)}. Keep the source, and use "
            "another disk."
        ) from None
