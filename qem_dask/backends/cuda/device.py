"""One GPU: its streams, its memory, and launching kernels on it."""

import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import DTypeLike

from qem_dask.backends.base import Array, Result
from qem_dask.backends.cuda.source import cuda_source
from qem_dask.errors import WorkerError
from qem_dask.memory import GIB, MIB, Budget, BufferPool, Bytes, HostArray, rounded_size
from qem_dask.system import usable_cores
from qem_dask.text import size_text

THREADS_PER_BLOCK = 256
_NO_FAULT = 2**64 - 1
# Enough streams for an upload, kernels and a download to overlap.
_STREAMS = 4
_SCRATCH_BYTES = 3 * GIB
_STAGING_BYTES = 768 * MIB
_MOST_READERS = 16


def _pinned_bytes(size: int) -> Bytes:
    memory = cupy.cuda.PinnedMemory(size, runtime.hostAllocPortable)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


# All GPUs of a process share the pinned memory, and the threads that fill it.
_pinned = BufferPool(_pinned_bytes, idle_limit=2 * GIB)
_staging = Budget(_STAGING_BYTES)


@cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_READERS), "qem-gpu")


class _Lane:
    """A stream, and what the work queued on it needs."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # A blocking event sleeps where a stream's own wait would spin, and the cores have work.
        self._finished = cupy.cuda.Event(block=True, disable_timing=True)
        self.word = _pinned_bytes(8)
        self.in_flight: list[object] = []

    def finish(self) -> None:
        self._finished.record(self.stream)
        self._finished.synchronize()
        self.in_flight.clear()


class CudaDevice:
    xp: Any = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        self._pool = cupy.cuda.MemoryPool()
        self._scratch = Budget(_SCRATCH_BYTES)
        self._idle_lanes: queue.LifoQueue[_Lane] = queue.LifoQueue()
        self._current = threading.local()
        with cupy.cuda.Device(index):
            self._kernel = cache(cupy.RawModule(code=cuda_source(), options=("--std=c++17",)).get_function)
            for _ in range(_STREAMS):
                self._idle_lanes.put(_Lane())

    def run_all(self, jobs: Sequence[Callable[[], Result]], host_bytes: int) -> list[Result]:
        def staged(job: Callable[[], Result]) -> Result:
            with _staging.holding(host_bytes):
                return job()

        futures = [_readers().submit(staged, job) for job in jobs]
        try:
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])

    def host_buffer(self, size: int) -> Bytes:
        return _pinned.take(size)

    def lasting_buffer(self, size: int) -> Array:
        with cupy.cuda.Device(self.index), self._reporting_memory():
            return cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0))

    def free_memory(self) -> int:
        with cupy.cuda.Device(self.index):
            return int(runtime.memGetInfo()[0] + self._pool.free_bytes())

    def release(self, *, host: bool) -> None:
        with cupy.cuda.Device(self.index):
            self._pool.free_all_blocks()
        if host:
            _pinned.clear()

    @contextmanager
    def working(self, scratch_bytes: int) -> Iterator[None]:
        with self._scratch.holding(scratch_bytes), cupy.cuda.Device(self.index):
            lane = self._current.lane = self._idle_lanes.get()
            try:
                with lane.stream, cupy.cuda.using_allocator(self._allocate), self._reporting_memory():
                    try:
                        yield
                    finally:
                        lane.finish()
            finally:
                del self._current.lane
                self._idle_lanes.put(lane)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.empty(shape, dtype)

    def upload(self, array: HostArray) -> Array:
        array = np.ascontiguousarray(array)
        uploaded = cupy.empty(array.shape, array.dtype)
        self._queue_copy(uploaded, array)
        return uploaded

    def download(self, array: Array) -> HostArray:
        staged = self.host_buffer(array.nbytes)
        self.copy([(staged, cupy.ascontiguousarray(array))])
        return np.ndarray(array.shape, array.dtype, staged)

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        for target, source in pairs:
            self._queue_copy(target, source)
        self._current.lane.finish()

    def launch(
        self,
        name: str,
        threads: int,
        *arguments: object,
        y: int = 1,
        block: int = THREADS_PER_BLOCK,
        shared: int = 0,
    ) -> None:
        """Run at least `threads` x `y` threads. A plain int is passed as a u32."""
        if threads and y:
            typed = tuple(np.uint32(item) if type(item) is int else item for item in arguments)
            self._kernel(name)((math.ceil(threads / block), y), (block,), typed, shared_mem=shared)

    def last_item(self, array: Array) -> int:
        """Wait for the work so far, and fetch the end of an unsigned array."""
        word = self._current.lane.word[: array.itemsize]
        self.copy([(word, array[-1:])])
        return int.from_bytes(word.data, "little")

    def new_fault(self) -> Array:
        fault = cupy.empty(1, np.uint64)
        fault.data.memset_async(0xFF, fault.nbytes, self._current.lane.stream)
        return fault

    def reported(self, fault: Array) -> int | None:
        item = self.last_item(fault)
        return None if item == _NO_FAULT else item

    def _allocate(self, size: int) -> Any:
        # Few distinct sizes keep the pool from splitting its large blocks.
        return self._pool.malloc(rounded_size(size))

    def _queue_copy(self, target: Array, source: Array) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes into {target.nbytes}")
        if source.nbytes:
            lane = self._current.lane
            lane.in_flight += (target, source)
            runtime.memcpyAsync(
                address(target), address(source), source.nbytes, runtime.memcpyDefault, lane.stream.ptr
            )

    @contextmanager
    def _reporting_memory(self) -> Iterator[None]:
        try:
            yield
        except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError) as error:
            free = f", {size_text(self.free_memory())} free" if isinstance(error, MemoryError) else ""
            raise WorkerError(
                f"GPU {self.index} failed ({error}{free}). Free its memory, or use --backend cpu."
            ) from error


def address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
