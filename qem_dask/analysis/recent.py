"""Caching the last blocks that the CPU decoded, since one frame costs a block and people walk along rows."""

import threading
import weakref
from collections import OrderedDict

from qem_dask.analysis.indexing import fetch
from qem_dask.backends.backend import Backend
from qem_dask.sources.source import Reader
from qem_dask.util.memory import MIB, HostArray, Indices, as_indices, available_memory
from qem_dask.util.threads import per_process

MOST_BYTES = 512 * MIB  # for all scans of a process, and at most an eighth of the free memory


class RecentBlocks:
    """The cached blocks of one scan, which are freed with the scan."""

    def __init__(self) -> None:
        self._key = object()
        self._last = range(0)
        weakref.finalize(self, _forget, self._key).atexit = False

    def fetch(
        self, reader: Reader, backend: Backend, positions: Indices, pixels: Indices | None
    ) -> HostArray:
        """Read positions x pixels, from the cache if they all lie in one cached block."""
        block = reader.block_of(int(positions[0])) if positions.size else range(0)
        is_inside = len(block) > 1 and block.start <= positions.min() and positions.max() < block.stop
        frames = self._frames_of(reader, backend, block) if is_inside and not backend.is_gpu else None
        if frames is None:
            found: HostArray = fetch(reader, backend, positions, pixels)
            return found
        rows = positions - block.start
        return frames[rows] if pixels is None else frames[rows[:, None], pixels]

    def _frames_of(self, reader: Reader, backend: Backend, block: range) -> HostArray | None:
        """Return a decoded block, or None if caching it does not pay.

        A jump across the scan caches nothing, since storing a block takes longer than picking one frame.
        """
        blocks, lock = _cache()
        key = (self._key, block)
        last, self._last = self._last, block
        with lock:
            if (frames := blocks.get(key)) is not None:
                blocks.move_to_end(key)
                return frames
        if not last or last.start > block.stop or last.stop < block.start:
            return None
        size = len(block) * reader.pixels * reader.dtype.itemsize
        room = min(MOST_BYTES, available_memory() // 8)
        if size > room:
            return None
        decoded: HostArray = fetch(reader, backend, as_indices(block), None)
        with lock:
            blocks[key] = decoded
            while sum(each.nbytes for each in list(blocks.values())) > room:
                blocks.popitem(last=False)
        return decoded


@per_process
def _cache() -> tuple[OrderedDict[tuple[object, range], HostArray], threading.RLock]:
    """Return this process's cache, with the least recently used block first, and its lock."""
    return OrderedDict(), threading.RLock()


def _forget(owner: object) -> None:
    """Drop the blocks of one scan."""
    blocks, lock = _cache()
    with lock:
        for key in [key for key in list(blocks) if key[0] is owner]:
            del blocks[key]
