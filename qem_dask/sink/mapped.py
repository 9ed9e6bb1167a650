"""Writing to a tmpfs with several threads.

There a write is only a copy, but `write` holds the file's lock while it copies, so one core sets
the pace. Copies into mappings take no such lock.
"""

import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from qem_dask import system
from qem_dask.memory import MIB, Bytes

_THREADS = 6
_WORTH_MAPPING = 4 * MIB


class MappedWriter:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._threads = ThreadPoolExecutor(_THREADS, "qem-copy")
        self._copies: deque[Future[None]] = deque()

    def suits(self, data: Bytes) -> bool:
        """It takes more processor time than a plain write, so it needs cores to spare."""
        has_cores = system.usable_cores() > _THREADS
        return data.size >= _WORTH_MAPPING and has_cores and system.is_in_memory(self._descriptor)

    def start(self, data: Bytes, offset: int) -> None:
        """`data` must stay as it is until `wait` returns."""
        # Without room this fails, where the copy would kill the process.
        os.posix_fallocate(self._descriptor, offset, data.size)
        self._copies.append(self._threads.submit(self._copy, data, offset))
        self.wait(leaving=_THREADS)

    def wait(self, leaving: int = 0) -> None:
        """Raise what the copies raised."""
        while len(self._copies) > leaving:
            self._copies.popleft().result()

    def stop(self) -> None:
        """Let the copies end, so that the file can be closed."""
        self._threads.shutdown()

    def _copy(self, data: Bytes, offset: int) -> None:
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._descriptor, skipped + data.size, offset=offset - skipped) as mapping:
            np.frombuffer(mapping, np.uint8)[skipped:] = data
