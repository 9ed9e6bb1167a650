"""A file being written under a temporary name."""

import errno
import os
from pathlib import Path

from qem_dask import system
from qem_dask.errors import OutputError
from qem_dask.memory import MIB, Bytes
from qem_dask.sink.output import Output
from qem_dask.sources.files import reading
from qem_dask.text import reason

# Writing waits for the disk this far behind its head, so that the last fsync has little left to do.
_DIRTY_BYTES = 128 * MIB


class PartialFile:
    def __init__(self, output: Output, path: Path, *, create: bool) -> None:
        """Without `create` it must exist, so a task that outlives its run finds nothing to write to."""
        self.output, self.path = output, path
        self._settled: int | None = None
        with output.writing():
            self._descriptor = system.open_file(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0))

    def write(self, data: bytes | Bytes, offset: int) -> None:
        with self.output.writing():
            system.write_at(self._descriptor, data, offset)

    def append(self, data: Bytes, offset: int) -> None:
        """Write at rising offsets, keeping the dirty pages bounded."""
        self.write(data, offset)
        # Only whole pages are sent off: the next write would have to wait for a partial one.
        start, stop = (at - at % system.PAGE_BYTES for at in (offset, offset + data.size))
        self._settled = start if self._settled is None else self._settled
        with self.output.syncing():
            if stop > start:
                system.write_back(self._descriptor, start, stop - start, wait=False)
            if (size := stop - _DIRTY_BYTES // 2 - self._settled) >= _DIRTY_BYTES // 2:
                system.write_back(self._descriptor, self._settled, size, wait=True)
                self._settled += size

    def read(self, data: Bytes, offset: int) -> int:
        with self.output.writing():
            return system.read_into(self._descriptor, data, offset)

    def truncate(self, size: int) -> None:
        with self.output.writing():
            os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        with self.output.syncing():
            system.sync_file(self._descriptor)

    def drop_cached(self) -> None:
        """Make the next read come from storage. Only synced pages can be dropped."""
        system.drop_cached(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with self.output.syncing():  # a network file system may report a failed write only now
                os.close(descriptor)


def flush_and_drop(path: Path) -> None:
    """Make the next read of a finished file come from storage."""
    with reading(path):
        descriptor = system.open_file(path)
    try:
        try:
            system.sync_file(descriptor)
        except OSError as error:
            # Read-only media have nothing to sync, and Windows cannot sync what it opened for reading.
            if error.errno not in (errno.EINVAL, errno.EROFS, errno.EBADF, errno.ENOTSUP):
                raise OutputError(
                    f"Cannot sync {path}: {reason(error)}. Keep the source, and check the disk."
                ) from None
        system.drop_cached(descriptor)
    finally:
        os.close(descriptor)
