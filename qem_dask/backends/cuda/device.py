"""One NVIDIA GPU as a `Device`: its CUDA streams and its memory."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from qem_dask.backends.cuda import cuda_source
from qem_dask.backends.cuda.work_queue import CudaQueue, DeviceBytes, transfer_buffer
from qem_dask.codecs.kernels import Device
from qem_dask.errors import GpuError, GpuMemoryError
from qem_dask.util.memory import GIB, BufferPool, Bytes, HostArray, available_memory, rounded_size
from qem_dask.util.threads import per_process

# Enough streams for an upload, kernels and a download to overlap.
_STREAMS = 4
_OUT_OF_MEMORY = 2  # in the statuses of both the driver and the runtime
# For compute-sanitizer, which cannot see an overrun that stays inside a pool.
_EXACT_BUFFERS = bool(os.environ.get("QEM_DASK_EXACT_GPU_BUFFERS"))


@per_process
def _pinned() -> BufferPool:
    """Return the pool of pinned host memory, which all GPUs of a process share."""
    return BufferPool(transfer_buffer, idle_limit=min(5 * GIB // 2, available_memory() // 2))


class CudaDevice(Device):
    name = "cuda"
    is_gpu = True
    batch_counts = 4096 * 192 * 192

    def __init__(self, index: int) -> None:
        self._index = index
        self._pinned = _pinned()
        self._pool = cupy.cuda.MemoryPool()
        self._idle_queues: queue.LifoQueue[CudaQueue] = queue.LifoQueue()
        self._current = threading.local()
        with self._chosen():
            self._module = cupy.RawModule(code=cuda_source(), options=("--std=c++17",))
            self._module.compile()
            self._kernel = cache(self._module.get_function)
            for _ in range(_STREAMS):
                self._idle_queues.put(CudaQueue())

    @property
    def queue(self) -> CudaQueue:
        """The queue that this thread is `working` on."""
        current: CudaQueue = self._current.queue
        return current

    def host_buffer(self, size: int) -> Bytes:
        return self._pinned.take(size)

    def persistent_buffer(self, size: int) -> DeviceBytes:
        with self._chosen():
            try:
                memory = cupy.cuda.Memory(size)
            except runtime.CUDARuntimeError:
                self._pool.free_all_blocks()
                memory = cupy.cuda.Memory(size)
        return DeviceBytes(memory.ptr, size, memory)

    def free_memory(self) -> int:
        with self._chosen():
            return int(runtime.memGetInfo()[0] + self._pool.total_bytes())

    def release(self, *, host: bool) -> None:
        with self._chosen():
            self._pool.free_all_blocks()
        if host:
            self._pinned.clear()

    def is_current(self) -> bool:
        return bool(runtime.getDevice() == self._index)

    def user_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
        with cupy.cuda.Device(self._index):
            array = cupy.empty(shape, dtype)
            # Its block may still be in use by work queued on the caller's stream.
            cupy.cuda.get_current_stream().synchronize()
        return array

    def buffer_of(self, array: Any) -> DeviceBytes | None:
        return DeviceBytes(array.data.ptr, array.nbytes, array) if isinstance(array, cupy.ndarray) else None

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._chosen():
            work = self._current.queue = self._idle_queues.get()
            try:
                work.adopt()
                with work.stream:  # the pool keeps each stream's blocks apart
                    yield
                work.finish()
            except BaseException:
                work.abandon()
                raise
            finally:
                del self._current.queue
                self._idle_queues.put(work)

    def empty(self, size: int) -> DeviceBytes:
        # Few distinct sizes keep the pool from splitting its large blocks.
        memory = cupy.cuda.Memory(size) if _EXACT_BUFFERS else self._pool.malloc(rounded_size(size))
        return DeviceBytes(memory.ptr, size, memory)

    def upload(self, array: HostArray) -> DeviceBytes:
        uploaded = self.empty(array.nbytes)
        self.queue.copy(uploaded, np.ascontiguousarray(array))
        return uploaded

    def download_later(self, buffer: DeviceBytes) -> Bytes:
        """Queue a copy to the host. The result is filled when the queue next finishes."""
        on_host = self.host_buffer(buffer.size)
        self.queue.copy(on_host, buffer)
        return on_host

    def copy(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        for target, source in pairs:
            self.queue.copy(target, source)
        self.queue.finish()

    def launch(
        self, name: str, threads: int, *arguments: object, y: int = 1, block: int = 256, shared: int = 0
    ) -> None:
        """Queue a kernel with at least `threads` x `y` threads, in thread blocks of `block`."""
        if threads and y:
            thread_blocks = (-(-threads // block), y)
            self.queue.launch(self._kernel(name).kernel.ptr, thread_blocks, block, shared, arguments)

    @contextmanager
    def _chosen(self) -> Iterator[None]:
        """Make this GPU the current one, and turn CuPy's errors into ours."""
        try:
            with cupy.cuda.Device(self._index):
                yield
        except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) == _OUT_OF_MEMORY:
                raise GpuMemoryError(f"GPU {self._index} has too little free memory.") from None
            raise GpuError(f"GPU {self._index} failed: {error}.") from error
