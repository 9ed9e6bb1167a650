"""Host arrays that a GPU fills directly, and that then belong to the user.

Copying a large image once more, on the host, takes longer than computing it. So the memory is pinned, and
used again once the user drops the array. It is otherwise ordinary memory, which a forked child inherits.
"""

import os
import sys
import threading
import weakref
from contextlib import suppress

from cupy.cuda import runtime

from qem_dask.backends.cuda.work_queue import registered_pages
from qem_dask.util.memory import MIB, BufferPool, Bytes, plain_bytes
from qem_dask.util.threads import per_process

_LEAST_PINNED = MIB // 4
_MOST_PINNED = 256 * MIB  # a user who keeps more images gets the others in memory that is not pinned
_pinned: "weakref.WeakValueDictionary[int, Bytes]" = weakref.WeakValueDictionary()
_pinning = per_process(threading.Lock)


def _allocate(size: int) -> Bytes:
    with _pinning():
        if sum(buffer.size for buffer in _pinned.values()) + size > _MOST_PINNED:
            raise MemoryError
        buffer = registered_pages(size, is_inherited=True)
        _pinned[id(buffer)] = buffer
    return buffer


_pool = BufferPool(_allocate, _MOST_PINNED // 2)
# After a fork the pinned pages may be the child's, so no buffer from before it is filled again.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pool.clear, after_in_parent=_pool.clear)


def result_buffer(size: int) -> Bytes:
    """Allocate memory for a result. It is pinned if that is possible, and worth the while."""
    if sys.platform == "linux" and _LEAST_PINNED <= size <= _MOST_PINNED // 2:
        with suppress(MemoryError, OSError, runtime.CUDARuntimeError):
            return _pool.take(size)
    return plain_bytes(size)


def forget_buffers() -> None:
    """Free the idle buffers, and never use again those that the user has."""
    _pool.clear()
