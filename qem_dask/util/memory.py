"""Host arrays, reusing large buffers, and how much memory this process may take."""

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

KIB, MIB, GIB = 2**10, 2**20, 2**30
_CACHE_LINE = 64
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For the controllers of a version 2 and a version 1 group: its limit's file, and the figures in
# memory.stat that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_UNLIMITED = 2**62
_process_limit = _UNLIMITED

Bytes = NDArray[np.uint8]
HostArray = NDArray[Any]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Allocator = Callable[[int], Bytes]


def plain_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def aligned_bytes(size: int) -> Bytes:
    """Allocate bytes that start on a cache line, which lets the decoders store whole lines."""
    buffer = plain_bytes(size + _CACHE_LINE)
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size]


def new_table(allocate: Allocator, rows: int, columns: int, dtype: np.dtype[Any]) -> HostArray:
    return allocate(rows * columns * dtype.itemsize).view(dtype).reshape(rows, columns)


def as_indices(numbers: Indices | range) -> Indices:
    return np.arange(numbers.start, numbers.stop, dtype=np.int64) if isinstance(numbers, range) else numbers


def as_slice(rows: Indices) -> slice | Indices:
    """Turn consecutive rows into a slice, which copies faster. Other rows are returned as they are."""
    consecutive = rows.size and (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else rows


def as_range(numbers: Indices | range) -> range | Indices:
    """Turn consecutive numbers into a range. Others are returned as they are."""
    if isinstance(numbers, range):
        return numbers
    part = as_slice(numbers)
    return range(part.start, part.stop) if isinstance(part, slice) else part


def runs_in(numbers: Indices | Mask, first: int = 0, most: int = 21) -> list[range]:
    """Find the first `most` runs of consecutive numbers, or of true items of a mask, counted from `first`."""
    if numbers.dtype == bool:
        edges = np.flatnonzero(np.diff(numbers, prepend=False, append=False))[: 2 * most].reshape(-1, 2)
        return [range(first + start, first + stop) for start, stop in edges.tolist()]
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1)[:most] + 1)[:most]
    return [range(first + run[0], first + run[-1] + 1) for run in runs if run.size]


def split_range(whole: range, length: int) -> list[range]:
    return [range(start, min(start + length, whole.stop)) for start in whole[::length]]


def rounded_size(size: int) -> int:
    """Round up to one of four sizes in each octave, so that buffers of about equal size can be exchanged."""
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
        while candidate <= 2 * capacity:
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


def limit_process(size: int | None) -> None:
    """Keep within a limit that only somebody else enforces, as Dask does for a worker."""
    global _process_limit
    _process_limit = size or _UNLIMITED


def available_memory() -> int:
    """Return the bytes that this process may still take, within its machine, container and own limit."""
    own = _process_limit - psutil.Process().memory_info().rss if _process_limit < _UNLIMITED else _UNLIMITED
    return max(min(psutil.virtual_memory().available, own, *_room_in_cgroups()), 0)


def _room_in_cgroups() -> Iterator[int]:
    for folder, limit, counted in _limited_cgroups(_OWN_CGROUPS, _CGROUP_ROOT):
        with suppress(OSError):
            figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            limit -= sum(int(figures.get(name, 0)) for name in counted)
        yield limit


@cache
def _limited_cgroups(own: Path, root: Path) -> list[tuple[Path, int, tuple[str, ...]]]:
    """List this process's cgroup and those above it that limit memory.

    SLURM limits the job, and runs each step further down.
    """
    groups: list[tuple[Path, int, tuple[str, ...]]] = []
    for line in os.fsdecode(own.read_bytes()).splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            limit_file, counted = _CGROUP_FILES[controller]
            group = Path(name.lstrip("/"))
            for folder in (root / controllers / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError):  # outside this container's view, or "max"
                    if (limit := int((folder / limit_file).read_text())) < _UNLIMITED:
                        groups.append((folder, limit, counted))
    return groups
