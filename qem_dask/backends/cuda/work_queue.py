"""A CUDA stream that takes work without releasing the GIL.

CuPy releases the GIL for every launch and copy. Each takes microseconds, but with a dozen threads waiting,
getting the GIL back takes a hundred, and the GIL then sets the pace instead of the GPU. So launches and
copies go straight to the driver, and only waiting releases the GIL.

Preparing a launch takes Python longer still. So a queue keeps the steps of one chunk, with their memory, and
repeats them for the next.
"""

import ctypes
import mmap
import struct
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from qem_dask.backends.cuda.driver import DRIVER
from qem_dask.util.memory import MIB, Bytes, HostArray
from qem_dask.util.threads import Result

_NO_FAULT = 2**64 - 1
_WORDS = 512
_STAGING_BYTES = 4 * MIB
_STAGING_ALIGNMENT = 16
_PARAMETER_BUFFER, _PARAMETER_SIZE = 1, 2  # tags in cuLaunchKernel's `extra`

_pointer, _uint = ctypes.c_void_p, ctypes.c_uint
_driver = ctypes.PyDLL(DRIVER)
_driver.cuLaunchKernel.argtypes = [_pointer, *[_uint] * 7, _pointer, _pointer, _pointer]
_driver.cuMemcpyAsync.argtypes = [_pointer, _pointer, ctypes.c_size_t, _pointer]
_driver.cuMemsetD8Async.argtypes = [_pointer, ctypes.c_ubyte, ctypes.c_size_t, _pointer]
_driver.cuStreamWaitEvent.argtypes = [_pointer, _pointer, _uint]
_driver.cuMemHostGetFlags.argtypes = _driver.cuEventRecord.argtypes = [_pointer, _pointer]
_driver.cuStreamQuery.argtypes = _driver.cuCtxSetCurrent.argtypes = [_pointer]
_HUGE_PAGE_BYTES = 2 * MIB
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which the mmap module does not name
_REGISTER_PORTABLE = 1


class Uint64(int):
    """A 64-bit kernel argument, such as an address. A plain int is passed as 32 bits."""


class DeviceBytes:
    """A range of GPU memory. Slicing a CuPy array would take many times as long."""

    __slots__ = ("_owner", "ptr", "size")

    def __init__(self, ptr: int, size: int, owner: object) -> None:
        self.ptr, self.size, self._owner = ptr, size, owner

    def __getitem__(self, part: slice, /) -> "DeviceBytes":
        start, stop, _ = part.indices(self.size)
        return DeviceBytes(self.ptr + start, max(stop - start, 0), self._owner)

    @property
    def nbytes(self) -> int:
        return self.size


def address(memory: HostArray | DeviceBytes) -> int:
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.ptr


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


class _Launch(NamedTuple):
    kernel: int
    shape: tuple[int, ...]  # the grid, the thread block and the shared bytes
    packed_arguments: bytes
    arguments: tuple[Any, ...]  # they keep their memory allocated


class _KeptStep(NamedTuple):
    """What one call of `CudaQueue.repeatable` queued and returned."""

    key: Hashable
    launches: list[_Launch]
    listeners: list[Callable[[int], None]]
    result: Any


class CudaQueue:
    """A CUDA stream, with the words in which its kernels report back. One thread uses it at a time."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._others = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        self._ready = cupy.cuda.Event(disable_timing=True)
        self.spins = False
        self._context = cupy.cuda.driver.ctxGetCurrent()
        # A blocking event sleeps where a stream's own wait would spin, and the cores have work.
        self._finished = cupy.cuda.Event(block=True, disable_timing=True)
        self._staging = pinned_bytes(_STAGING_BYTES)
        self._staged = 0
        # Kernels write faults and totals straight to these words, which saves a copy for each.
        self._words = pinned_bytes(8 * _WORDS).view(np.uint64)
        self._first_word = address(self._words)
        self._listeners: list[Callable[[int], None]] = []
        self._in_flight: list[HostArray] = []
        self._steps: list[_KeptStep] = []  # of this turn
        self._earlier_steps: list[_KeptStep] = []  # of the last turn, as far as they may yet be repeated
        self._recorded: list[_Launch] | None = None
        # The driver copies a launch's arguments at once, so one buffer serves all.
        self._arguments, self._arguments_size = ctypes.create_string_buffer(256), ctypes.c_size_t()
        buffer, size = ctypes.addressof(self._arguments), ctypes.addressof(self._arguments_size)
        self._extra = (_pointer * 5)(_PARAMETER_BUFFER, buffer, _PARAMETER_SIZE, size)

    def adopt(self) -> None:
        """Start a thread's turn with the queue."""
        _check(_driver.cuCtxSetCurrent(self._context))
        self.spins = False
        self._earlier_steps, self._steps = self._steps, []

    def repeatable(self, key: Hashable, step: Callable[[], Result]) -> Result:
        """Call `step`, or queue its launches again if the last turn had the same keys up to this one.

        A step may allocate, launch, and upload what the keys determine. It must not wait or download.
        """
        earlier, first_word = self._earlier_steps, len(self._listeners)
        if earlier and earlier[0].key == (key, first_word):
            kept = earlier.pop(0)
            for listener in kept.listeners:
                self.word(listener)
            for launch in kept.launches:
                self._issue(launch)
        else:
            earlier.clear()
            launches = self._recorded = []
            try:
                made = step()
            finally:
                self._recorded = None
            kept = _KeptStep((key, first_word), launches, self._listeners[first_word:], made)
        self._steps.append(kept)
        result: Result = kept.result
        return result

    def drop_other_steps(self) -> None:
        """Free the last turn's memory if this turn has begun otherwise. Call this before allocating."""
        if not self._steps:
            self._earlier_steps = []

    def drop_steps(self) -> None:
        """Free the memory of all kept steps, once nothing else refers to it. Any thread may call this."""
        self._earlier_steps, self._steps = [], []

    def launch(
        self, kernel: Any, thread_blocks: tuple[int, int], block: int, shared: int, arguments: tuple[Any, ...]
    ) -> None:
        """Queue a kernel. Each argument is an int, a Uint64 or DeviceBytes."""
        layout = "".join(["I" if type(item) is int else "Q" for item in arguments])
        values = [item if isinstance(item, int) else item.ptr for item in arguments]
        launch = _Launch(
            kernel, (*thread_blocks, 1, block, 1, 1, shared), struct.pack(layout, *values), arguments
        )
        if self._recorded is not None:
            self._recorded.append(launch)
        self._issue(launch)

    def _issue(self, launch: _Launch) -> None:
        self._arguments.raw = launch.packed_arguments
        self._arguments_size.value = len(launch.packed_arguments)
        _check(_driver.cuLaunchKernel(launch.kernel, *launch.shape, self.stream.ptr, None, self._extra))

    def copy(self, target: HostArray | DeviceBytes, source: HostArray | DeviceBytes) -> None:
        """Queue a copy between contiguous arrays, each on the host or on the device."""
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
        if all(map(is_pinned, on_host)):
            _check(_driver.cuMemcpyAsync(*job, self.stream.ptr))
        else:  # a copy of pageable memory blocks, so let CuPy release the GIL
            cupy.cuda.runtime.memcpyAsync(*job, cupy.cuda.runtime.memcpyDefault, self.stream.ptr)

    def run_in_turns(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Have independent jobs queue their work on three streams in turn, so that it overlaps.

        All of it follows what is queued already. The jobs must not allocate, free or wait.
        """
        own, others = self.stream, self._others[: len(jobs) - 1]
        for other in others:
            self._order(own, other)
        try:
            for job, stream in zip(jobs, cycle([own, *others])):
                self.stream = stream
                job()
        finally:
            self.stream = own
            for other in others:
                self._order(other, own)

    def _order(self, earlier: Any, later: Any) -> None:
        """Make one stream wait for what another has been given so far."""
        _check(_driver.cuEventRecord(self._ready.ptr, earlier.ptr))
        _check(_driver.cuStreamWaitEvent(later.ptr, self._ready.ptr, 0))

    def clear(self, memory: DeviceBytes) -> None:
        """Queue the setting of memory to zeros."""
        _check(_driver.cuMemsetD8Async(memory.ptr, 0, memory.size, self.stream.ptr))

    def word(self, listener: Callable[[int], None]) -> Uint64:
        """Return the address of a word for a kernel to write. `finish` passes its value to `listener`.

        The listener is not called if no kernel writes the word.
        """
        slot = len(self._listeners)
        self._words[slot] = _NO_FAULT
        self._listeners.append(listener)
        return Uint64(self._first_word + 8 * slot)

    def make_room(self) -> None:
        """Finish the queued work if few words are left.

        Call this between steps only: a word that has been handed out must not be recycled before its
        launch.
        """
        if len(self._listeners) > _WORDS // 2:
            self.finish()

    def finish(self) -> None:
        """Wait for the queued work, then call the listeners in order."""
        listeners, self._listeners = self._listeners, []
        self._wait()
        for listener, value in zip(listeners, self._words[: len(listeners)].tolist(), strict=True):
            if value != _NO_FAULT:
                listener(value)

    def abandon(self) -> None:
        """Wait for the queued work, and call no listener."""
        self._listeners = []
        self._wait()

    def _wait(self) -> None:
        if _driver.cuStreamQuery(self.stream.ptr):  # not ready, or an error that the wait will raise
            if self.spins:  # waking from sleep can take longer than the work
                self.stream.synchronize()
            else:
                _check(_driver.cuEventRecord(self._finished.ptr, self.stream.ptr))
                self._finished.synchronize()
        self._in_flight.clear()
        self._staged = 0

    def _stage(self, array: HostArray) -> Bytes:
        """Copy a small array to pinned memory, from which the GPU can fetch it asynchronously."""
        if self._staged + array.nbytes > _STAGING_BYTES:
            self._wait()
        staged = self._staging[self._staged : self._staged + array.nbytes]
        staged.data[:] = array.tobytes()  # NumPy's own copy would release the GIL
        self._staged += array.nbytes + -array.nbytes % _STAGING_ALIGNMENT
        return staged


def is_pinned(array: HostArray) -> bool:
    return not _driver.cuMemHostGetFlags(ctypes.byref(_uint()), address(array))


def pinned_bytes(size: int) -> Bytes:
    """Allocate pinned host memory from the driver. Kernels can use its addresses too."""
    memory = cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


def transfer_buffer(size: int) -> Bytes:
    """Allocate pinned host memory for copies only.

    The driver pins small pages in one thread. Huge pages are ready many times sooner.
    """
    if sys.platform == "linux" and size >= _HUGE_PAGE_BYTES:
        with suppress(OSError, runtime.CUDARuntimeError):
            return registered_pages(size, is_inherited=False)
    return pinned_bytes(size)


def registered_pages(size: int, *, is_inherited: bool) -> Bytes:
    """Allocate huge pages, on Linux, and pin them. A forked child gets zeros, unless they are inherited."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    if not is_inherited:  # copy-on-write could move this process off the pages that the GPU uses
        mapping.madvise(_WIPE_ON_FORK)
    buffer = np.frombuffer(mapping, np.uint8)
    # Here threads take the page faults in parallel. Inside the driver they would queue.
    buffer[:: mmap.PAGESIZE] = 0
    runtime.hostRegister(buffer.ctypes.data, size, _REGISTER_PORTABLE)
    weakref.finalize(buffer, _unregister, buffer.ctypes.data, mapping).atexit = False
    return buffer


def _unregister(address: int, mapping: mmap.mmap) -> None:
    """Unpin a buffer. The `mapping` argument keeps the memory alive until the driver has let go."""
    with suppress(runtime.CUDARuntimeError):  # in a forked child, or after the GPU failed
        runtime.hostUnregister(address)
