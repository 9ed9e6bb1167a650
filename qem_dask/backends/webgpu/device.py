"""One WebGPU adapter as a `Device`. Its buffers slice at any byte, though WebGPU moves whole words."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import wgpu

from qem_dask.backends.webgpu.gpu import BufferSlice, Gpu
from qem_dask.backends.webgpu.work_queue import UnfinishedWorkError, WebGpuQueue
from qem_dask.codecs.kernels import Device, DeviceMatrix
from qem_dask.errors import GpuError, GpuMemoryError
from qem_dask.util.memory import GIB, BufferPool, Bytes, HostArray, Indices, aligned_bytes, available_memory

# Threads that work at once. Their copies to and from wgpu's own host buffers overlap with the kernels.
_QUEUES = 4
_MOST_BATCH_COUNTS = 4096 * 192 * 192


class WebGpuDevice(Device):
    is_gpu = True

    def __init__(self, device: wgpu.GPUDevice) -> None:
        gpu = self._gpu = Gpu(device)
        self.name = f"webgpu ({gpu.name}, {device.adapter.info['backend_type']})"
        # Four bytes a count should take one binding, and eight must fit a buffer.
        self.batch_counts = min(_MOST_BATCH_COUNTS, gpu.page_bytes // 4, gpu.largest_buffer // 8)
        self.slab_bytes = gpu.page_bytes  # a dispatch reads the blocks of one slab
        self._host = BufferPool(aligned_bytes, idle_limit=min(5 * GIB // 2, available_memory() // 4))
        self._idle_queues: queue.LifoQueue[WebGpuQueue] = queue.LifoQueue()
        self._current = threading.local()
        self._failure: str | None = None
        for _ in range(_QUEUES):
            self._idle_queues.put(WebGpuQueue(gpu))

    @property
    def queue(self) -> WebGpuQueue:
        """The queue that this thread is `working` on."""
        current: WebGpuQueue = self._current.queue
        return current

    def host_buffer(self, size: int) -> Bytes:
        return self._host.take(size)

    def persistent_buffer(self, size: int) -> BufferSlice:
        with self._guarded():
            try:
                return BufferSlice(self._gpu.allocate(size, persistent=True), 0, size)
            except GpuMemoryError:
                self.release(host=False)
                return BufferSlice(self._gpu.allocate(size, persistent=True), 0, size)

    def free_memory(self) -> int:
        return self._gpu.free_memory()

    def release(self, *, host: bool) -> None:
        idle = []
        try:
            with suppress(queue.Empty):
                while True:
                    idle.append(self._idle_queues.get_nowait())
            for work in idle:
                work.release(host=host)
        finally:
            for work in reversed(idle):
                self._idle_queues.put(work)
        if host:
            self._host.clear()

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._guarded():
            work = self._current.queue = self._idle_queues.get()
            try:
                yield
                work.finish()
            except BaseException:
                work.abandon()
                raise
            finally:
                del self._current.queue
                self._idle_queues.put(work)

    def empty(self, size: int) -> BufferSlice:
        return self.queue.empty(size)

    def upload(self, array: HostArray) -> BufferSlice:
        data = _bytes_of(array)
        uploaded = self.empty(array.nbytes)
        whole = data.size - data.size % 4
        self.queue.write(uploaded, data[:whole])
        if whole < data.size:
            last_word = np.frombuffer(data[whole:].tobytes().ljust(4, b"\0"), np.uint8)
            self.queue.write(uploaded[whole:], last_word)
        return uploaded

    def download_later(self, part: BufferSlice) -> Bytes:
        """Queue a copy to the host. The result is filled when the queue next finishes."""
        on_host = self.host_buffer(part.size)
        self.queue.read(on_host, part)
        return on_host

    def copy(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        moves = []  # after the writes, each of which would otherwise submit the moves before it
        for target, source in pairs:
            if not isinstance(source, BufferSlice):
                source = _bytes_of(source)
            if target.size != source.size:
                raise ValueError(f"cannot copy {source.size} bytes into {target.size}")
            if isinstance(target, BufferSlice) and isinstance(source, BufferSlice):
                moves.append((target, source))
            elif isinstance(target, BufferSlice):
                moves.append(self._write(target, source))
            elif isinstance(source, BufferSlice):
                self.queue.read(target, source)
            else:
                target[:] = source
        for target, source in moves:
            if source.size:
                self.move_rows(
                    DeviceMatrix(source, 1, source.size, 1), DeviceMatrix(target, 1, source.size, 1), 1
                )
        self.queue.finish()

    def move_rows(
        self,
        matrix: DeviceMatrix,
        into: DeviceMatrix,
        count: int,
        rows: Indices | None = None,
        columns: Indices | None = None,
        places: Indices | None = None,
    ) -> None:
        """Do `Kernels.take` for `count` rows. Without `columns`, longer rows are cut short."""
        row_bytes = into.columns * into.itemsize
        row_words = -(-row_bytes // 4) + bool((row_bytes | into.data.start) % 4)
        self.queue.launch(
            "take",
            threads=count * row_words,
            counts_each=4,
            matrix=matrix.data,
            into=into.data,
            rows=as_words(rows),
            columns=as_words(columns),
            places=as_words(places),
            itemsize=matrix.itemsize,
            pitch=matrix.columns * matrix.itemsize,
            row_bytes=row_bytes,
            row_words=row_words,
        )

    def _write(self, target: BufferSlice, source: Bytes) -> tuple[BufferSlice, BufferSlice]:
        """Write as many whole words as possible. Return the (target, source) move for the rest."""
        whole = 0 if target.start % 4 else source.size - source.size % 4
        self.queue.write(target, source[:whole])
        return target[whole:], self.upload(source[whole:])

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn wgpu's errors into ours, and refuse a device that has failed before.

        wgpu ends the process if a failed device is used again.
        """
        if not self._failure:
            try:
                yield
                return
            except wgpu.GPUOutOfMemoryError:
                raise self._gpu.ran_out() from None
            except (wgpu.GPUError, UnfinishedWorkError) as error:
                self._failure = _cause(error)
        raise GpuError(f"The GPU ({self._gpu.name}) failed: {self._failure}.")


def _cause(error: Exception) -> str:
    """Pick the line that explains an error: a compiler's first complaint, or else wgpu's last cause."""
    lines = str(error).strip().split("\n")
    return next((line for line in lines if "error:" in line), lines[-1]).strip(" .") or type(error).__name__


def as_words(numbers: HostArray | None) -> HostArray | None:
    """Cast an optional array to uint32, the only integer size that shaders have."""
    return None if numbers is None else numbers.astype(np.uint32)


def _bytes_of(array: HostArray) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
