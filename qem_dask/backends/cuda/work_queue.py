"""A CUDA stream that takes work without letting go of the GIL.

CuPy releases the GIL for every launch and copy. Each takes microseconds, but with a dozen threads
waiting, getting the GIL back takes a hundred, and that, not the GPU, then sets the pace. So these
calls go straight to the driver, and only waiting releases the GIL.
"""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from qem_dask.backends.base import Array
from qem_dask.backends.cuda.pinned import pinned_bytes
from qem_dask.memory import MIB, Bytes, HostArray

_NO_FAULT = 2**64 - 1
_WORDS = 512
_STAGING_BYTES = 4 * MIB
_STAGING_ALIGNMENT = 16
_PARAMETER_BUFFER, _PARAMETER_SIZE = 1, 2  # tags in cuLaunchKernel's `extra`

_pointer, _uint = ctypes.c_void_p, ctypes.c_uint
_driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
_driver.cuLaunchKernel.argtypes = [_pointer, *[_uint] * 7, _pointer, _pointer, _pointer]
_driver.cuMemcpyAsync.argtypes = [_pointer, _pointer, ctypes.c_size_t, _pointer]
_driver.cuMemHostGetFlags.argtypes = _driver.cuEventRecord.argtypes = [_pointer, _pointer]
_driver.cuStreamQuery.argtypes = _driver.cuCtxSetCurrent.argtypes = [_pointer]


class Word(int):
    """A 64-bit kernel argument, such as an address. A plain int is passed as 32 bits."""


def address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


class WorkQueue:
    """For one thread at a time."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._context = cupy.cuda.driver.ctxGetCurrent()
        # A blocking event sleeps where a stream's own wait would spin, and the cores have work.
        self._finished = cupy.cuda.Event(block=True, disable_timing=True)
        self._staging, self._staged = pinned_bytes(_STAGING_BYTES), 0
        # Kernels write faults and totals straight to these words, which saves a copy for each.
        self._words = pinned_bytes(8 * _WORDS).view(np.uint64)
        self._first_word = address(self._words)
        self._listeners: list[Callable[[int], None]] = []
        self._in_flight: list[Array] = []

    def adopt(self) -> None:
        """Make the driver's calls work in this thread."""
        _check(_driver.cuCtxSetCurrent(self._context))

    def launch(
        self, kernel: Any, grid: tuple[int, int], block: int, shared: int, arguments: tuple[Any, ...]
    ) -> None:
        layout = "".join("I" if type(item) is int else "Q" for item in arguments)
        values = (item if isinstance(item, int) else item.data.ptr for item in arguments)
        packed = ctypes.create_string_buffer(struct.pack(layout, *values))
        size = ctypes.c_size_t(len(packed) - 1)
        extra = (_pointer * 5)(
            _PARAMETER_BUFFER, ctypes.addressof(packed), _PARAMETER_SIZE, ctypes.addressof(size)
        )
        _check(_driver.cuLaunchKernel(kernel, *grid, 1, block, 1, 1, shared, self.stream.ptr, None, extra))

    def copy(self, target: Array, source: Array) -> None:
        """Between contiguous arrays, each on the host or the device."""
        size = source.nbytes
        if target.nbytes != size:
            raise ValueError(f"cannot copy {size} bytes into {target.nbytes}")
        if not size:
            return
        if isinstance(source, np.ndarray) and isinstance(target, np.ndarray):
            target.data.cast("B")[:] = source.tobytes()
            return
        if size <= _STAGING_BYTES // 8 and isinstance(source, np.ndarray):
            source = self._stage(source)
        on_host = [array for array in (target, source) if isinstance(array, np.ndarray)]
        self._in_flight += on_host
        job = (address(target), address(source), size)
        if all(map(_is_pinned, on_host)):
            _check(_driver.cuMemcpyAsync(*job, self.stream.ptr))
        else:  # this one blocks, so the GIL should go
            cupy.cuda.runtime.memcpyAsync(*job, cupy.cuda.runtime.memcpyDefault, self.stream.ptr)

    def word(self, listener: Callable[[int], None]) -> Word:
        """A word for a kernel to write. If one does, `finish` hands the value to `listener`."""
        slot = len(self._listeners)
        self._words[slot] = _NO_FAULT
        self._listeners.append(listener)
        return Word(self._first_word + 8 * slot)

    def make_room(self) -> None:
        """Call between steps: a word that has been handed out must not be recycled before its launch."""
        if len(self._listeners) > _WORDS // 2:
            self.finish()

    def finish(self) -> None:
        """Wait for the work so far, and tell the listeners in order."""
        listeners, self._listeners = self._listeners, []
        self._wait()
        for listener, value in zip(listeners, self._words[: len(listeners)].tolist(), strict=True):
            if value != _NO_FAULT:
                listener(value)

    def abandon(self) -> None:
        self._listeners = []
        self._wait()

    def _wait(self) -> None:
        if _driver.cuStreamQuery(self.stream.ptr):  # not ready, or an error that the wait will raise
            _check(_driver.cuEventRecord(self._finished.ptr, self.stream.ptr))
            self._finished.synchronize()
        self._in_flight.clear()
        self._staged = 0

    def _stage(self, array: HostArray) -> Bytes:
        if self._staged + array.nbytes > _STAGING_BYTES:
            self._wait()
        staged = self._staging[self._staged : self._staged + array.nbytes]
        staged.data[:] = array.tobytes()  # NumPy's own copy would release the GIL
        self._staged += array.nbytes + -array.nbytes % _STAGING_ALIGNMENT
        return staged


def _is_pinned(array: HostArray) -> bool:
    return not _driver.cuMemHostGetFlags(ctypes.byref(_uint()), address(array))
