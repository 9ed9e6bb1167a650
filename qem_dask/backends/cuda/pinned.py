"""Page-locked host memory, which a GPU reads and writes by itself."""

import mmap
import sys
import weakref
from contextlib import suppress

import cupy
import numpy as np
from cupy.cuda import runtime

from qem_dask.memory import MIB, Bytes

_HUGE_PAGE_BYTES = 2 * MIB
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which the mmap module does not name
_REGISTER_PORTABLE = 1


def pinned_bytes(size: int) -> Bytes:
    """The driver's own kind, whose addresses are good in a kernel too."""
    memory = cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


def transfer_buffer(size: int) -> Bytes:
    """For copies only. The driver pins small pages in one thread; huge ones are ready many times sooner."""
    if sys.platform == "linux" and size >= _HUGE_PAGE_BYTES:
        with suppress(OSError, runtime.CUDARuntimeError):
            return _registered_huge_pages(size)
    return pinned_bytes(size)


def _registered_huge_pages(size: int) -> Bytes:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    # After a fork, copy-on-write could move this process off the pages that the GPU uses.
    mapping.madvise(_WIPE_ON_FORK)
    buffer = np.frombuffer(mapping, np.uint8)
    buffer[:: mmap.PAGESIZE] = 0  # here threads fault side by side; inside the driver they would queue
    runtime.hostRegister(buffer.ctypes.data, size, _REGISTER_PORTABLE)
    weakref.finalize(buffer, _unregister, buffer.ctypes.data, mapping).atexit = False
    return buffer


def _unregister(address: int, mapping: mmap.mmap) -> None:
    """It takes the mapping to keep it alive until the driver has let go."""
    with suppress(runtime.CUDARuntimeError):  # in a forked child, or after the GPU failed
        runtime.hostUnregister(address)
