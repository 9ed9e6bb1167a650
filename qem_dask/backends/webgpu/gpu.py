"""One WebGPU device: its limits, its buffers, and the pipelines that are compiled for it."""

import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import wgpu

from qem_dask.backends.webgpu.shaders import FIRST_OPERAND_BINDING, JOB_BYTES, Shader
from qem_dask.errors import GpuLimitError, GpuMemoryError
from qem_dask.util.memory import GIB, available_memory
from qem_dask.util.text import size_text

_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
INLINE_DATA = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_DST
READBACK = _USAGE.MAP_READ | _USAGE.COPY_DST
_BINDING_ALIGNMENT = 256
_ADDRESSABLE = 2 * GIB  # shaders count bytes in 32 bits, and add to them
_MOST_BIND_GROUPS = 4096
_SHORTAGE_SECONDS = 60


class Memory:
    """A buffer of the device, which is freed with this object."""

    _serials = itertools.count()

    def __init__(self, buffer: wgpu.GPUBuffer, page_bytes: int) -> None:
        self.buffer = buffer
        self.size = buffer.size
        self.serial = next(self._serials)
        self.fits_a_binding = self.size <= page_bytes


class BufferSlice:
    """A part of a buffer, starting at any byte. Scratch memory is in use while a slice has its lease."""

    __slots__ = ("lease", "memory", "size", "start")

    def __init__(self, memory: Memory, start: int, size: int, lease: object = None) -> None:
        self.memory, self.start, self.size, self.lease = memory, start, size, lease

    def __getitem__(self, part: slice, /) -> "BufferSlice":
        start, stop, _ = part.indices(self.size)
        return BufferSlice(self.memory, self.start + start, max(stop - start, 0), self.lease)

    def bound_range(self) -> "BoundRange":
        """Return the range to bind: if possible the whole buffer, which other slices can share."""
        memory = self.memory
        stop = self.start + max(self.size, 1)
        if memory.fits_a_binding:
            return BoundRange(memory, 0, memory.size)
        stop = min(stop + -stop % 4, memory.size)
        return BoundRange(memory, min(self.start, stop - 4) // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT, stop)


class BoundRange(NamedTuple):
    """The bytes of a buffer that a shader is bound to. They may take several bindings."""

    memory: Memory
    start: int
    stop: int

    def buffer_slice(self) -> BufferSlice:
        return BufferSlice(self.memory, self.start, self.stop - self.start)


class Pipeline(NamedTuple):
    compiled: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout
    takes_arrays: bool


class Gpu:
    """A wgpu device, with its limits, its allocations, and caches of its pipelines and bind groups."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        self.device = device
        self.name = device.adapter.info["device"]
        limits = device.limits
        self.largest_buffer = min(limits["max-buffer-size"], _ADDRESSABLE) // 4 * 4
        page_bytes = min(limits["max-storage-buffer-binding-size"], self.largest_buffer)
        self.page_bytes = page_bytes - page_bytes % _BINDING_ALIGNMENT
        self.groups_across = limits["max-compute-workgroups-per-dimension"]
        self._most_bindings = limits["max-storage-buffers-per-shader-stage"]
        self._pipelines: dict[tuple[object, ...], Pipeline] = {}
        self._bind_groups: dict[tuple[object, ...], wgpu.GPUBindGroup] = {}
        self._sizes: dict[int, tuple[int, bool]] = {}  # of each buffer, and whether it is persistent
        self._capacity = 0
        self._short_until = 0.0

    def allocate(self, size: int, usage: int = STORAGE, *, persistent: bool = False) -> Memory:
        """Create a buffer. A `persistent` one is not scratch memory, and threads may share it."""
        if size > self.largest_buffer:
            raise self.too_large(size)
        try:
            buffer = self.device.create_buffer(size=max(size + -size % 4, 4), usage=usage)
        except wgpu.GPUError as error:
            # wgpu reports some of these as errors of validation.
            if not isinstance(error, wgpu.GPUOutOfMemoryError) and "memory" not in str(error):
                raise
            raise self.ran_out() from None
        if persistent:
            # wgpu would clear the buffer when a thread first binds it, perhaps over another's write.
            encoder = self.device.create_command_encoder()
            encoder.clear_buffer(buffer)
            self.device.queue.submit([encoder.finish()])
        memory = Memory(buffer, self.page_bytes)
        self._sizes[memory.serial] = (size, persistent)
        weakref.finalize(memory, self._forget, memory.serial).atexit = False
        return memory

    def free_memory(self) -> int:
        """Estimate the free bytes, which WebGPU does not report.

        The host's free memory stands in, since many GPUs share it. For a while after the GPU has run out,
        the bytes that were allocated at that moment are taken as its capacity.
        """
        if time.monotonic() > self._short_until:
            return available_memory()
        in_use = sum(size for size, persistent in self._sizes.copy().values() if persistent)
        return min(max(self._capacity - in_use, 0), available_memory())

    def pipeline(self, shader: Shader, ranges: Sequence[BoundRange]) -> Pipeline:
        """Compile a shader for operands of these sizes, or return it from the cache."""
        pages = [-(-(bound.stop - bound.start) // self.page_bytes) for bound in ranges]
        key = (shader.name, *pages)
        if known := self._pipelines.get(key):
            return known
        device = self.device
        bindings = shader.bindings(pages)
        if len(bindings) - 1 > self._most_bindings:
            raise self.too_large(sum(bound.stop - bound.start for bound in ranges))
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
                for binding, kind in bindings.items()
            ]
        )
        module = device.create_shader_module(label=shader.name, code=shader.linked(pages, self.page_bytes))
        compiled = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return self._pipelines.setdefault(key, Pipeline(compiled, layout, shader.takes_arrays))

    def bind_group(
        self, pipeline: Pipeline, inline_data: Memory, status: Memory, ranges: Sequence[BoundRange]
    ) -> wgpu.GPUBindGroup:
        """Return the bind group for a dispatch. They are cached: making one outlasts many a kernel."""
        key = (
            pipeline,
            inline_data.serial,
            *[(memory.serial, start, stop) for memory, start, stop in ranges],
        )
        if known := self._bind_groups.get(key):
            return known
        pages = [
            BoundRange(memory, at, min(at + self.page_bytes, stop))
            for memory, start, stop in ranges
            for at in range(start, stop, self.page_bytes)
        ]
        common = {0: BoundRange(inline_data, 0, JOB_BYTES), 1: BoundRange(status, 0, status.size)}
        if pipeline.takes_arrays:
            common[2] = BoundRange(inline_data, 0, inline_data.size)
        entries: list[Any] = [
            {"binding": binding, "resource": {"buffer": memory.buffer, "offset": start, "size": stop - start}}
            for binding, (memory, start, stop) in (*common.items(), *enumerate(pages, FIRST_OPERAND_BINDING))
        ]
        if len(self._bind_groups) > _MOST_BIND_GROUPS:
            self._bind_groups = {}
        group = self._bind_groups[key] = self.device.create_bind_group(
            layout=pipeline.layout, entries=entries
        )
        return group

    def _forget(self, serial: int) -> None:
        del self._sizes[serial]
        self._bind_groups = {}  # they would keep the buffer alive

    def ran_out(self) -> GpuMemoryError:
        """Record that memory has run out, and return the error to raise."""
        self._capacity = sum(size for size, _ in self._sizes.copy().values())
        self._short_until = time.monotonic() + _SHORTAGE_SECONDS
        return GpuMemoryError(f"The GPU ({self.name}) has too little free memory.")

    def too_large(self, size: int) -> GpuLimitError:
        """Return the error for a buffer beyond the device's limits."""
        return GpuLimitError(
            f"The GPU ({self.name}) cannot take {size_text(size)} at once, which these frames need."
        )
