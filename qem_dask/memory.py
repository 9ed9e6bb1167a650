"""Reusing large buffers, and bounding how many bytes are in use at once."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

KIB, MIB, GIB = 2**10, 2**20, 2**30
_CACHE_LINE = 64

Bytes = NDArray[np.uint8]
HostArray = NDArray[Any]
Allocator = Callable[[int], Bytes]


def plain_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def aligned_bytes(size: int) -> Bytes:
    """On a cache line, which lets the decoders store whole lines."""
    buffer = plain_bytes(size + _CACHE_LINE)
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size]


def rounded_size(size: int) -> int:
    """One of four sizes in each octave, so that buffers of about equal size can be exchanged."""
    step = 1 << max(size.bit_length() - 3, 12)
    return max(-(-size // step), 1) * step


class BufferPool:
    """Hands out byte arrays, and takes each back once nothing refers to it or to a view of it.

    Fresh memory costs a page fault for every page, and fresh pinned memory much more.
    """

    def __init__(self, allocate: Allocator, idle_limit: int) -> None:
        self._allocate = allocate
        self._idle_limit = idle_limit
        # Finalisers may run inside `take`, so there is no lock; deque operations are atomic.
        self._idle: defaultdict[int, deque[Bytes]] = defaultdict(deque)

    def take(self, size: int) -> Bytes:
        capacity = rounded_size(size)
        buffer = self._reuse(capacity)
        if buffer is None:
            self._trim(self._idle_limit - capacity)
            buffer = self._allocate(capacity)
        # Through a memoryview, so that views of the array keep it alive, not just the buffer.
        array = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(array, self._idle[buffer.size].append, buffer).atexit = False
        return array

    def clear(self) -> None:
        """Free the idle buffers, and forget those in use."""
        self._idle = defaultdict(deque)

    def _reuse(self, capacity: int) -> Bytes | None:
        candidate = capacity
        while candidate < 2 * capacity:
            if idle := self._idle[candidate]:
                with suppress(IndexError):  # another thread was quicker
                    return idle.pop()
            candidate = rounded_size(candidate + 1)
        return None

    def _trim(self, limit: int) -> None:
        queues = list(self._idle.items())
        idle = sum(capacity * len(queue) for capacity, queue in queues)
        for capacity, queue in queues:
            with suppress(IndexError):
                while idle > limit:
                    queue.popleft()
                    idle -= capacity


class Budget:
    """A semaphore counted in bytes, first come, first served.

    A request for more than the whole budget waits until it is alone.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        self._held = 0
        self._changed = threading.Condition()
        self._queue = threading.Lock()

    def acquire(self, size: int) -> None:
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + size <= self._total)
            self._held += size

    def release(self, size: int) -> None:
        with self._changed:
            self._held -= size
            self._changed.notify()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.acquire(size)
        try:
            yield
        finally:
            self.release(size)


def available_memory() -> int:
    """Bytes that this process may still take, within its container's limit if it has one."""
    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            used = psutil.Process().memory_info().rss
            available = min(available, int(Path(limit).read_text()) - used)
    return max(available, 0)
