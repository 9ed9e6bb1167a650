"""A pretend GPU, which shows that a backend needs no NumPy-like arrays and no change outside its folder.

Its buffers have a size and can be sliced, and that is all. Its memory is limited, and like a real GPU it
reports damage late. The portable C kernels do the work. `auto` takes it if QEM_DASK_TEST_BOXED is set.
"""

import os
import threading
import weakref
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from qem_dask.backends import Kind
from qem_dask.backends.cpu.kernels import CpuKernels, as_array
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels, RaggedArray
from qem_dask.codecs.reductions import dense
from qem_dask.errors import GpuMemoryError

HOST = CpuKernels("portable")


class Box:
    def __init__(self, content):
        self._content, self.size = content, content.size

    def __getitem__(self, part):
        assert isinstance(part, slice)
        return Box(self._content[part])


def opened(item):
    if isinstance(item, DeviceMatrix):
        return item._replace(data=item.data._content)
    if isinstance(item, Block):
        return replace(
            item, arrays=RaggedArray(*map(opened, item.arrays)), table=item.table and item.table._content
        )
    if type(item) in (list, tuple):
        return [opened(each) for each in item]
    return item._content if isinstance(item, Box) else item


def queued(name):
    def kernel(self, *arguments):
        faults = self._current.faults
        try:
            getattr(HOST, name)(*opened(arguments))
        except Exception as fault:
            faults.append(fault)

    return kernel


class BoxedKernels(Kernels):
    name, is_gpu, batch_counts = "boxed", True, 2**24
    capacity, keeps_images = 2**31, True

    def __init__(self, _):
        self._sizes, self._current = {}, threading.local()

    unpack, take, decode_streams, decode_compact, undo_steps = map(
        queued, ("unpack", "take", "decode_streams", "decode_compact", "undo_steps")
    )

    def host_buffer(self, size):
        return np.full(size, 0xA5, np.uint8)

    def persistent_buffer(self, size):
        if size > self.free_memory():
            raise GpuMemoryError("The pretend GPU has too little free memory.")
        content, key = self.host_buffer(size), object()
        self._sizes[key] = size
        weakref.finalize(content, self._sizes.pop, key)
        return Box(content)

    def free_memory(self):
        return max(self.capacity - sum(self._sizes.copy().values()), 0)

    def release(self, *, host):
        pass

    @contextmanager
    def working(self):
        assert not hasattr(self._current, "faults")
        self._current.faults = []
        try:
            yield
            self.wait()
        finally:
            del self._current.faults

    def empty(self, size):
        assert hasattr(self._current, "faults")
        return self.persistent_buffer(size)

    def upload(self, array):
        box = self.empty(array.nbytes)
        box._content[:] = HOST.upload(array)
        return box

    def copy(self, pairs):
        HOST.copy(opened(pairs))
        faults, self._current.faults = self._current.faults, []
        if faults:
            raise faults[0]

    def recast(self, matrix, itemsize, markers=None):
        result = self._now("recast", matrix, itemsize, markers)
        return result._replace(data=self.upload(result.data))

    def same_bytes(self, pairs):
        return self._now("same_bytes", pairs)

    def encode_streams(self, values, valid):
        ragged, maxima = self._now("encode_streams", values, valid)
        return [RaggedArray(*map(self.upload, each)) for each in ragged], maxima

    def encode_sums(self, values, valid):
        return RaggedArray(*map(self.upload, self._now("encode_sums", values, valid)))

    def total_fields(self, blocks, fields):
        return self.upload(self._now("total_fields", blocks, fields))

    def measure_lanes(self, values):
        statistics = self._now("measure_lanes", values)
        return statistics._replace(
            choices=self.upload(statistics.choices), centres=self.upload(statistics.centres)
        )

    def encode_compact(self, values, statistics, table):
        statistics = statistics._replace(
            choices=statistics.choices._content, centres=statistics.centres._content
        )
        payload, lengths = self._now("encode_compact", values, statistics, table)
        return self.upload(payload), lengths

    def find_misfits(self, values, value_type):
        return self._now("find_misfits", values, value_type)

    def find_units(self, values, steps):
        return self._now("find_units", values, steps)

    def take_steps(self, values, steps, units):
        lanes = self._now("take_steps", values, steps, units)
        return lanes._replace(data=self.upload(lanes.data))

    def sum_weighted(self, counts, weights, start=None):
        return self._sum("sum_weighted", counts, weights, start)

    def sum_segments(self, counts, edges):
        return self._sum("sum_segments", counts, edges)

    def sum_frames(self, counts, spread, origin=None):
        return self._sum("sum_frames", counts, spread, origin)

    def update_images(self, updates):
        for image, fields, pixels, signs in updates:
            if fields is not None:
                image.record = self.total_fields(image.sums, fields)
            values = self.new_matrix(image.streams[-1].stop, pixels.size)
            self.decode_streams(image.streams, pixels, values)
            if image.is_bytes:
                self.recast(values, 1)
            image.record._content.view(np.int64)[:] += as_array(opened(values)) @ signs.astype(np.int64)
        self.wait()
        return np.stack([each.image.record._content.view(np.int64) for each in updates])

    def _sum(self, name, counts, *arguments):
        sums = self._now(name, counts._replace(batches=map(opened, map(dense, counts.batches))), *arguments)
        self.wait()
        return sums

    def _now(self, name, *arguments):
        self.wait()
        return getattr(HOST, name)(*opened(arguments))


def find(asked):
    return [0] if asked == "boxed" or os.environ.get("QEM_DASK_TEST_BOXED") else []


KIND = Kind(("boxed",), 5, find, BoxedKernels)
