"""One NVIDIA GPU as a `Device`: its CUDA streams and its memory."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from qem_dask.backends.cuda import cuda_source
from qem_dask.backends.cuda.results import forget_buffers
from qem_dask.backends.cuda.work_queue import CudaQueue, DeviceBytes, Uint64, is_pinned, transfer_buffer
from qem_dask.codecs.kernels import Device
from qem_dask.errors import GpuError, GpuMemoryError
from qem_dask.util.memory import GIB, BufferPool, Bytes, HostArray, available_memory, rounded_size
from qem_dask.util.threads import per_process

# Enough streams for an upload, kernels and a download to overlap.
_STREAMS = 4
COMPILER_OPTIONS: tuple[str, ...] = ("--std=c++17",)
_MULTIPROCESSORS, _MOST_SHARED_BYTES = 16, 97  # of cudaDeviceAttr
_OUT_OF_MEMORY = 2  # in the statuses of both the driver and the runtime
# For compute-sanitizer, which cannot see an overrun that stays inside a pool.
_EXACT_BUFFERS = bool(os.environ.get("QEM_DASK_EXACT_GPU_BUFFERS"))


@per_process
def _pinned() -> BufferPool:
    """Return the pool of pinned host memory, which all GPUs of a process share."""
    return BufferPool(transfer_buffer, idle_limit=min(5 * GIB // 2, available_memory() // 2))


class CudaDevice(Device):
    name = "cuda"
    is_gpu = has_arrays = True
    batch_counts = 4096 * 192 * 192

    def __init__(self, index: int) -> None:
        self._index = index
        self._pinned = _pinned()
        self._pool = cupy.cuda.MemoryPool()
        self._idle_queues: queue.LifoQueue[CudaQueue] = queue.LifoQueue()
        self._stocked: set[CudaQueue] = set()
        self._current = threading.local()
        with self._chosen():
            self._module = cupy.RawModule(code=cuda_source(), options=COMPILER_OPTIONS)
            self._module.compile()
            self._kernel = cache(self._module.get_function)
            self.multiprocessors: int = runtime.deviceGetAttribute(_MULTIPROCESSORS, index)
            self._queues = [CudaQueue() for _ in range(_STREAMS)]
        for work in self._queues:
            self._idle_queues.put(work)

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
                self._free_unused()
                memory = cupy.cuda.Memory(size)
        return DeviceBytes(memory.ptr, size, memory)

    def constant(self, table: Bytes) -> DeviceBytes:
        """Copy a table to persistent memory."""
        kept = self.persistent_buffer(table.size)
        with self.working():
            self.copy([(kept, table)])
        return kept

    def free_memory(self) -> int:
        with self._chosen():
            unused = cupy.get_default_memory_pool().free_bytes()
            return int(runtime.memGetInfo()[0] + self._pool.total_bytes() + unused)

    def release(self, *, host: bool) -> None:
        with self._chosen():
            self._free_unused()
        if host:
            self._pinned.clear()
            forget_buffers()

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
                # The pool keeps each stream's blocks apart.
                with work.stream, cupy.cuda.using_allocator(self._pool.malloc):
                    yield
                work.finish()
            except BaseException:
                work.abandon()
                raise
            finally:
                del self._current.queue
                self._idle_queues.put(work)

    def hurry(self) -> None:
        self.queue.spins = True

    def stock(self, size: int) -> None:
        """Put one block in the pool, for it to split. Each allocation by the driver stalls every stream."""
        if size and self.queue not in self._stocked:
            self._stocked.add(self.queue)
            self.empty(size)

    def empty(self, size: int) -> DeviceBytes:
        self.queue.drop_other_steps()
        # Few distinct sizes keep the pool from splitting its large blocks.
        if _EXACT_BUFFERS:
            memory = cupy.cuda.Memory(size + -size % 4)  # the decoders load whole words
        else:
            memory = self._pool.malloc(rounded_size(size))
        return DeviceBytes(memory.ptr, size, memory)

    def zeros(self, size: int) -> DeviceBytes:
        """Allocate scratch memory that is set to zeros."""
        zeros = self.empty(size)
        self.queue.clear(zeros)
        return zeros

    def scratch_array(self, rows: int, columns: int, dtype: np.dtype[Any]) -> Any:
        return cupy.empty((rows, columns), dtype)

    def upload(self, array: HostArray) -> DeviceBytes:
        uploaded = self.empty(array.nbytes)
        self.queue.copy(uploaded, np.ascontiguousarray(array))
        return uploaded

    def upload_optional(self, array: HostArray | None) -> DeviceBytes | Uint64:
        """Upload an array, or give the null pointer for None."""
        return Uint64(0) if array is None else self.upload(array)

    def download_later(self, buffer: DeviceBytes) -> Bytes:
        """Queue a copy to the host. The result is filled when the queue next finishes."""
        on_host = self.host_buffer(buffer.size)
        self.queue.copy(on_host, buffer)
        return on_host

    def download_into(self, target: Bytes, buffer: DeviceBytes) -> None:
        if is_pinned(target):
            self.copy([(target, buffer)])
        else:  # the driver would copy on one thread for all streams
            super().download_into(target, buffer)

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

    def most_shared_bytes(self) -> int:
        """Return the shared memory that a thread block can have by asking for it."""
        return int(runtime.deviceGetAttribute(_MOST_SHARED_BYTES, self._index))

    def allow_shared_bytes(self, names: Sequence[str], size: int) -> int:
        """Let kernels have `size` bytes of shared memory. Return that size, or 0 if they cannot."""
        with self._chosen():
            kernels = [self._kernel(name) for name in names]
            if size + max(kernel.shared_size_bytes for kernel in kernels) > self.most_shared_bytes():
                return 0
            for kernel in kernels:
                kernel.max_dynamic_shared_size_bytes = size
        return size

    def fault(self, error: Callable[[int], Exception]) -> Uint64:
        """Return a word in which a kernel can report an item, for which `error` is then raised."""

        def fail(item: int) -> None:
            raise error(item)

        self.queue.make_room()
        return self.queue.word(fail)

    def _free_unused(self) -> None:
        """Give back the unused blocks of our pool, and of CuPy's own, where batches for users have been."""
        for work in self._queues:
            work.drop_steps()
        self._stocked.clear()
        self._pool.free_all_blocks()
        cupy.get_default_memory_pool().free_all_blocks()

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
