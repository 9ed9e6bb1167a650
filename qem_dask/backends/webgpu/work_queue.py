"""Collecting one thread's work, and submitting it to the device's only queue.

Each call into wgpu costs tens of microseconds and releases the GIL. So dispatches are collected and
submitted as one pass, with their jobs and small arrays in one upload. A wait reads everything back through
one mapping.
"""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import wgpu

from qem_dask.backends.webgpu.gpu import INLINE_DATA, READBACK, BoundRange, BufferSlice, Gpu, Memory, Pipeline
from qem_dask.backends.webgpu.shaders import JOB_BYTES, shader
from qem_dask.codecs.constants import NO_ARRAY, WORKGROUP_THREADS
from qem_dask.util.memory import KIB, MIB, Bytes, rounded_size

# The most counts in a dispatch, and about the most in a submission. A desktop's watchdog allows two
# seconds, in which even a GPU some hundred times slower than a data centre's does as many.
COUNTS_AT_ONCE = 2**29
_STATUS_WORDS = 256
_STATUS_BYTES = 4 * _STATUS_WORDS
_LARGEST_READBACK = 64 * MIB
_LEAST_BUFFER = 256 * KIB  # for jobs and for reading back, so that they are seldom replaced
_MOST_IDLE_SCRATCH = 1280 * MIB  # what comparing a chunk takes
_LARGEST_COARSE_SCRATCH = 64 * MIB

Listener = Callable[[int], None]


class _Dispatch(NamedTuple):
    pipeline: Pipeline
    ranges: list[BoundRange]
    job_offset: int
    groups: tuple[int, int]


class _Download(NamedTuple):
    target: Bytes
    source: BufferSlice
    place: int  # of its first word in the readback buffer


class _Lease:
    """A token that all slices of one scratch buffer refer to. The buffer is idle once the token is gone."""


class UnfinishedWorkError(Exception):
    """The device did not run all of its work. Metal can drop work without wgpu noticing."""


class WebGpuQueue:
    """Dispatches, uploads and downloads that run in order. One thread uses a queue at a time.

    Because of that order, scratch memory can be reused without a wait.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._queue = gpu.device.queue
        self._status = gpu.allocate(_STATUS_BYTES)
        self._scratch: defaultdict[int, dict[Memory, weakref.ref[_Lease]]] = defaultdict(dict)
        self._transfer_buffers: dict[int, Memory] = {}
        self._submitted = self._read_back = 0  # dispatches, which the device counts too
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._dispatches: list[_Dispatch] = []
        self._inline_data = bytearray()
        self._counts = 0
        self._listeners: list[Listener] = []
        self._downloads: list[_Download] = []
        self._readback_bytes = _STATUS_BYTES
        self._is_busy = False

    def empty(self, size: int) -> BufferSlice:
        """Allocate scratch memory, in an idle buffer if one fits."""
        # Sizes that follow the counts differ from chunk to chunk, and each new buffer stalls every thread.
        rounded = 1 << (size - 1).bit_length() if size < _LARGEST_COARSE_SCRATCH else size
        capacity = max(min(rounded_size(rounded), self._gpu.largest_buffer), size)
        memory = self._idle(capacity)
        if memory is None:
            if sum(each.size for each in self._all_idle()) + capacity > _MOST_IDLE_SCRATCH:
                self.release(host=False)
            memory = self._gpu.allocate(capacity)
        lease = _Lease()
        self._scratch[memory.size][memory] = weakref.ref(lease)
        return BufferSlice(memory, 0, size, lease)

    def release(self, *, host: bool) -> None:
        """Free the idle scratch buffers and, with `host`, the transfer buffers."""
        for memory in self._all_idle():
            del self._scratch[memory.size][memory]
        if host:
            self._transfer_buffers = {}

    def write(self, target: BufferSlice, source: Bytes) -> None:
        """Upload whole words. WebGPU writes them ahead of the next submission."""
        if not source.size:
            return
        if any(bound.memory is target.memory for each in self._dispatches for bound in each.ranges):
            self._submit()
        self._queue.write_buffer(target.memory.buffer, target.start, source)
        self._is_busy = True

    def read(self, target: Bytes, source: BufferSlice) -> None:
        """Queue a download. The next `finish` fills `target` with what `source` has at that time."""
        room = min(_LARGEST_READBACK, self._gpu.largest_buffer)
        for at in range(0, source.size, room // 2):
            part = source[at : at + room // 2]
            if self._readback_bytes + _words_around(part).size > room:
                self.finish()
            self._downloads.append(_Download(target[at : at + part.size], part, self._readback_bytes))
            self._readback_bytes += _words_around(part).size

    def launch(
        self, name: str, threads: int, counts_each: int, fault: Listener | None = None, **arguments: Any
    ) -> None:
        """Queue a shader, whose threads each handle about `counts_each` counts.

        `arguments` are the shader's operands and the fields of its Job. If the shader reports a fault,
        `finish` calls `fault` with the item.
        """
        if len(self._listeners) + 1 == _STATUS_WORDS:
            self.finish()
        source = shader(name)
        slices = [arguments[operand.name] for operand in source.operands]
        ranges = [part.bound_range() for part in slices]
        pipeline = self._gpu.pipeline(source, ranges)
        groups = -(-threads // WORKGROUP_THREADS)
        if fault:
            self._listeners.append(fault)
        starts = [part.start - bound.start for part, bound in zip(slices, ranges, strict=True)]
        counts_of_group = WORKGROUP_THREADS * max(counts_each, 1)
        step = min(max(COUNTS_AT_ONCE // counts_of_group, 1), self._gpu.groups_across**2)
        for first in range(0, groups, step):
            count = min(step, groups - first)
            down = -(-count // self._gpu.groups_across)
            across = -(-count // down)
            fields = [self._word_for(arguments[field]) for field in source.fields]
            job = (first, first + count, across, threads, len(self._listeners), *starts, *fields)
            offset = self._append_inline(struct.pack(f"<{len(job)}I", *job).ljust(JOB_BYTES, b"\0"))
            self._dispatches.append(_Dispatch(pipeline, ranges, offset, (across, down)))
            self._counts += count * counts_of_group
            enough = COUNTS_AT_ONCE if self._is_busy else COUNTS_AT_ONCE // 8  # an idle GPU may as well begin
            if self._counts >= enough or len(self._inline_data) >= self._gpu.page_bytes // 4:
                self._submit()

    def finish(self) -> None:
        """Wait for the queued work, fill the downloads, then call the listeners in order."""
        if not (self._is_busy or self._dispatches or self._downloads):
            return
        if not self._dispatches and self._submitted == self._read_back:
            self._reset_status()
        readback = self._transfer_buffer(READBACK, self._readback_bytes).buffer
        listeners, downloads, size = self._listeners, self._downloads, self._readback_bytes
        self._submit(readback)
        self._start_afresh()
        try:
            readback.map_sync(wgpu.MapMode.READ, 0, size)
        except BaseException as error:  # after an interrupt, it will be mapped with nobody to unmap it
            del self._transfer_buffers[READBACK]
            if isinstance(error, RuntimeError):
                raise UnfinishedWorkError("its results cannot be read") from error
            raise
        try:
            mapped = np.frombuffer(readback.read_mapped(copy=False), np.uint8)
            finished, *faults = struct.unpack_from(f"<{1 + len(listeners)}I", mapped.data)
            for target, source, place in downloads:
                target[:] = mapped[place + source.start % 4 :][: source.size]
        finally:
            readback.unmap()
        if finished != self._submitted % 2**32:
            raise UnfinishedWorkError("it left some work undone")
        self._read_back = self._submitted
        if any(faults):
            self._reset_status()
        for listener, fault in zip(listeners, faults, strict=True):
            if fault:
                listener(fault ^ 0xFFFFFFFF)  # report_fault stores the item's complement

    def abandon(self) -> None:
        """Drop the work that is not yet submitted.

        Submitted work runs to its end, before anything that could reuse its memory.
        """
        self._start_afresh()
        self._reset_status()

    def _reset_status(self) -> None:
        """Clear the fault words.

        This counts as a dispatch, so that an earlier readback cannot pass for the next result.
        """
        self._submitted += 1
        status = struct.pack("<I", self._submitted % 2**32).ljust(_STATUS_BYTES, b"\0")
        self._queue.write_buffer(self._status.buffer, 0, status)

    def _submit(self, readback: wgpu.GPUBuffer | None = None) -> None:
        encoder = self._gpu.device.create_command_encoder()
        if self._dispatches:
            inline_data = self._transfer_buffer(INLINE_DATA, len(self._inline_data))
            self._queue.write_buffer(inline_data.buffer, 0, self._inline_data)
            compute = encoder.begin_compute_pass()
            for pipeline, ranges, job_offset, groups in self._dispatches:
                compute.set_pipeline(pipeline.compiled)
                group = self._gpu.bind_group(pipeline, inline_data, self._status, ranges)
                compute.set_bind_group(0, group, [job_offset])
                compute.dispatch_workgroups(*groups)
            compute.end()
        if readback:
            for _, source, place in self._downloads:
                words = _words_around(source)
                encoder.copy_buffer_to_buffer(words.memory.buffer, words.start, readback, place, words.size)
            encoder.copy_buffer_to_buffer(self._status.buffer, 0, readback, 0, _STATUS_BYTES)
        self._queue.submit([encoder.finish()])
        self._submitted += len(self._dispatches)
        self._dispatches = []
        self._inline_data = bytearray()
        self._counts = 0
        self._is_busy = True

    def _word_for(self, argument: Any) -> int:
        """Return the value of a Job field: a number, or the place of an inline array."""
        if isinstance(argument, np.ndarray | bytes):
            return self._append_inline(argument if isinstance(argument, bytes) else argument.tobytes()) // 4
        return NO_ARRAY if argument is None else int(argument)

    def _append_inline(self, data: bytes) -> int:
        """Add bytes to the next submission's inline data, and return their offset."""
        offset = len(self._inline_data)
        self._inline_data += data
        self._inline_data += bytes(-len(data) % JOB_BYTES)
        return offset

    def _transfer_buffer(self, usage: int, size: int) -> Memory:
        if usage not in self._transfer_buffers or self._transfer_buffers[usage].size < size:
            most = self._gpu.page_bytes if usage == INLINE_DATA else self._gpu.largest_buffer
            if size > most:
                raise self._gpu.too_large(size)
            capacity = min(max(rounded_size(size + size // 4), _LEAST_BUFFER), most)
            self._transfer_buffers[usage] = self._gpu.allocate(capacity, usage)
        return self._transfer_buffers[usage]

    def _idle(self, capacity: int) -> Memory | None:
        """Find an idle scratch buffer for `capacity` bytes.

        The first of the smallest is taken, so that similar work gets the same buffers and their bind
        groups.
        """
        for size in sorted(size for size in self._scratch if capacity <= size <= 2 * capacity):
            for memory, lease in self._scratch[size].items():
                if lease() is None:
                    return memory
        return None

    def _all_idle(self) -> list[Memory]:
        return [
            memory for each in self._scratch.values() for memory, lease in each.items() if lease() is None
        ]


def _words_around(part: BufferSlice) -> BufferSlice:
    """Widen a slice to whole words."""
    size = part.start % 4 + part.size
    return BufferSlice(part.memory, part.start - part.start % 4, size + -size % 4)
