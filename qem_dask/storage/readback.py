"""Reading a finished file from storage, and not merely from the page cache."""

import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from qem_dask.errors import DamagedFileError, OutputError
from qem_dask.storage import system
from qem_dask.storage.files import opened_for_reading, reading
from qem_dask.util.memory import KIB, MIB
from qem_dask.util.text import reason, warn_user
from qem_dask.util.threads import per_process

_DIRECT_UNIT, _DIRECT_BYTES = 64 * KIB, 16 * MIB
_OUTCOMES_KEPT = 64
_DROPS, _SECONDS_BETWEEN_DROPS = 4, 0.02


class FromStorage:
    """Makes reads of finished files, on any host, give what storage holds and not what a page cache does."""

    def __init__(self, paths: Sequence[Path], warn: Callable[[str], None] = warn_user) -> None:
        self._paths, self._token = paths, uuid.uuid4().hex
        self.is_sure = self.ensure()
        if not self.is_sure:
            warn(not_from_storage(paths[0]))

    def ensure(self) -> bool:
        """Prepare this host for reading the files.

        Returns False if it cannot be sure to read from storage.
        """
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
