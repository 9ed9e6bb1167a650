"""A file being written under a temporary name."""

import errno
import math
import mmap
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.pipeline.output import Output
from qem_dask.sources.source import opened_for_reading, reading
from qem_dask.support import system
from qem_dask.support.memory import KIB, MIB, Bytes, Mask
from qem_dask.support.text import reason, warn_user
from qem_dask.support.threads import Background, per_process, usable_cores

# Writing waits for the disk this far behind its head. Much closer, and a fast disk's queue runs dry.
_DIRTY_BYTES = 384 * MIB
# The page cache holds a file in pieces up to this large, and writes each back whole.
_FOLIO_BYTES = 2 * MIB
_DIRECT_UNIT, _DIRECT_BYTES = 64 * KIB, 16 * MIB
_OUTCOMES_KEPT = 64
_THREADS = 6
_WORTH_MAPPING = 4 * MIB


class PartialFile:
    def __init__(self, output: Output, path: Path, *, create: bool, keep_cached: bool = True) -> None:
        """Without `create` it must exist, so a task that outlives its run finds nothing to write to."""
        self.output, self.path, self._keep_cached = output, path, keep_cached
        # Starting write-back takes time too, so it has a thread of its own.
        self._flusher = Background("flush")
        self._started: deque[tuple[int, int, Future[None]]] = deque()
        with output.writing():
            self._descriptor = (
                output.create(path, os.O_RDWR | os.O_EXCL) if create else system.open_file(path, os.O_RDWR)
            )
        self._mapped = MappedWriter(self._descriptor)

    def write(self, data: bytes | Bytes, offset: int) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, data, offset)

    def append(self, data: Bytes, offset: int) -> Future[None] | None:
        """Write at rising offsets, keeping the dirty pages bounded. `data` must not change afterwards.

        Returns the copy, if that is still under way.
        """
        if self._mapped.suits(data):
            with self.output.writing():
                return self._mapped.start(data, offset)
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
        return None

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
        _drop(self._descriptor, self.output.path)

    def close(self) -> None:
        self._flusher.stop()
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


class MappedWriter:
    """On a tmpfs, `write` holds the file's lock while it copies. Copies into mappings run side by side."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._threads = Background("copy", _THREADS)
        self._copies: deque[Future[None]] = deque()

    def suits(self, data: Bytes) -> bool:
        """It takes more processor time than a plain write, so it needs cores to spare."""
        has_cores = usable_cores() > _THREADS
        return data.size >= _WORTH_MAPPING and has_cores and system.is_in_memory(self._descriptor)

    def start(self, data: Bytes, offset: int) -> Future[None]:
        """`data` must stay as it is until `wait` returns."""
        # Without room this fails, where the copy would kill the process.
        os.posix_fallocate(self._descriptor, offset, data.size)
        self._copies.append(copy := self._threads.start(partial(self._copy, data, offset)))
        self.wait(leaving=_THREADS)
        return copy

    def wait(self, leaving: int = 0) -> None:
        """Raise what the copies raised."""
        while len(self._copies) > leaving:
            self._copies.popleft().result()

    def stop(self) -> None:
        """Let the copies end, so that the file can be closed."""
        wait(self._copies)
        self._threads.stop()

    def _copy(self, data: Bytes, offset: int) -> None:
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._descriptor, skipped + data.size, offset=offset - skipped) as mapping:
            np.frombuffer(mapping, np.uint8)[skipped:] = data


class Target(NamedTuple):
    """A partial file, as a task on another host finds it."""

    output: Output
    path: Path
    body_offset: int

    def opened(self) -> closing[PartialFile]:
        return closing(PartialFile(self.output, self.path, create=False))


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


def evict(path: Path, stretch: range) -> bool:
    """Wait until storage has a stretch of a file, and drop it from the cache. False unless that is sure."""
    start, size = whole_folios(stretch.start), -whole_folios(-stretch.stop) - whole_folios(stretch.start)
    with opened_for_reading(path) as descriptor:
        if system.is_in_memory(descriptor):
            return True
        if system.cached_pages(descriptor, start, 1) is None:
            return False
        with Output(path).syncing():
            system.write_back(descriptor, start, size, wait=True)

        def kept_pages() -> Mask:
            _drop(descriptor, path, start, size)
            pages = system.cached_pages(descriptor, stretch.start, len(stretch))
            return np.ones(1, bool) if pages is None else pages

        if not (kept := kept_pages()).any():
            return True
        _flush(descriptor, path)  # NFS, for one, keeps what its server has yet to commit
        # A page that was gone once has been read ahead since, which is from storage too.
        return not (kept & kept_pages()).any()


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


def can_read_storage(target: Target) -> bool:
    """Tell whether a file that is being written can be read back past the page cache."""
    path, first_byte = target.path, range(target.body_offset, target.body_offset + 1)
    with reading(path):
        return system.read_past_cache(path, 0, _DIRECT_UNIT) is not None or evict(path, first_byte)


def forget_cached(path: Path) -> None:
    """Sync a file, and drop as much of it from the page cache as the system will."""
    with opened_for_reading(path) as descriptor:
        _flush(descriptor, path)
        _drop(descriptor, path)


def _reads_as_stored(path: Path) -> bool:
    """Show that a file has left the page cache, or else that the disk holds the same bytes as the cache."""
    forget_cached(path)
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        pages = system.cached_pages(file.fileno(), 0, size)
        if system.is_in_memory(file.fileno()) or (pages is not None and not pages.any()):
            return True  # a tmpfs has no other storage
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


def _drop(descriptor: int, path: Path, offset: int = 0, size: int = 0) -> None:
    try:
        system.drop_cached(descriptor, offset, size)
    except OSError as error:
        raise OutputError(
            f"Cannot make {path} be read back from storage: {reason(error)}. Keep the source, and use "
            "another disk."
        ) from None
