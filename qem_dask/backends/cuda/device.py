"""One GPU: its streams and its memory, and the host threads and pinned memory that feed it."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.typing import DTypeLike

from qem_dask.backends.base import Array, Result
from qem_dask.backends.cuda.pinned import transfer_buffer
from qem_dask.backends.cuda.source import cuda_source
from qem_dask.backends.cuda.work_queue import WorkQueue
from qem_dask.errors import WorkerError
from qem_dask.memory import GIB, MIB, Budget, BufferPool, Bytes, HostArray, rounded_size
from qem_dask.system import usable_cores

# Enough streams for an upload, kernels and a download to overlap.
_STREAMS = 4
_SCRATCH_BYTES = 3 * GIB
_STAGING_BYTES = 1280 * MIB
_MOST_READERS = 16
# For compute-sanitizer, which cannot see an overrun that stays inside a pool.
_EXACT_BUFFERS = bool(os.environ.get("QEM_DASK_EXACT_GPU_BUFFERS"))

# All GPUs of a process share the pinned memory, and the threads that fill it.
_pinned = BufferPool(transfer_buffer, idle_limit=5 * GIB // 2)
_staging = Budget(_STAGING_BYTES)


@cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_READERS), "qem-gpu")


class CudaDevice:
    xp: Any = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        self._pool = cupy.cuda.MemoryPool()
        self._scratch = Budget(_SCRATCH_BYTES)
        self._idle_queues: queue.LifoQueue[WorkQueue] = queue.LifoQueue()
        self._current = threading.local()
        with cupy.cuda.Device(index):
            self._module = cupy.RawModule(code=cuda_source(), options=("--std=c++17",))
            self._module.compile()
            self._kernel = cache(self._module.get_function)
            for _ in range(_STREAMS):
                self._idle_queues.put(WorkQueue())

    @property
    def queue(self) -> WorkQueue:
        """The one that this thread is `working` on."""
        current: WorkQueue = self._current.queue
        return current

    def run_all(self, jobs: Sequence[Callable[[], Result]], host_bytes: int) -> list[Result]:
        def staged(job: Callable[[], Result]) -> Result:
            with _staging.holding(host_bytes):
                return job()

        futures = [_readers().submit(staged, job) for job in jobs]
        try:
            wait(futures, return_when="FIRST_EXCEPTION")
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])

    def host_buffer(self, size: int) -> Bytes:
        return _pinned.take(size)

    def lasting_buffer(self, size: int) -> Array:
        with cupy.cuda.Device(self.index), self._reporting_failure():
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
        with self._scratch.holding(scratch_bytes), cupy.cuda.Device(self.index), self._reporting_failure():
            work = self._current.queue = self._idle_queues.get()
            try:
                work.adopt()
                with work.stream, cupy.cuda.using_allocator(self._allocate):
                    yield
                work.finish()
            except BaseException:
                work.abandon()
                raise
            finally:
                del self._current.queue
                self._idle_queues.put(work)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.ndarray(shape, dtype)

    def upload(self, array: HostArray) -> Array:
        uploaded = cupy.ndarray(array.shape, array.dtype)
        self.queue.copy(uploaded, np.ascontiguousarray(array))
        return uploaded

    def download(self, array: Array) -> HostArray:
        staged = self.download_later(array)
        self.queue.finish()
        return staged

    def download_later(self, array: Array) -> HostArray:
        """The result is filled by the time that the queue next finishes."""
        staged: HostArray = np.ndarray(array.shape, array.dtype, self.host_buffer(array.nbytes))
        self.queue.copy(staged, cupy.ascontiguousarray(array))
        return staged

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        for target, source in pairs:
            self.queue.copy(target, source)
        self.queue.finish()

    def launch(
        self, name: str, threads: int, *arguments: object, y: int = 1, block: int = 256, shared: int = 0
    ) -> None:
        """Run at least `threads` x `y` threads."""
        if threads and y:
            self.queue.launch(
                self._kernel(name).kernel.ptr, (-(-threads // block), y), block, shared, arguments
            )

    def _allocate(self, size: int) -> Any:
        if _EXACT_BUFFERS:
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
        # Few distinct sizes keep the pool from splitting its large blocks.
        return self._pool.malloc(rounded_size(size))

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise WorkerError(
                f"GPU {self.index} failed: {error}. Free its memory, or use --backend cpu."
            ) from error
