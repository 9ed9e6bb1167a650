"""The image of one mask, for loaded scans of the standard codec, in the least time.

The GPU needs only tens of microseconds for a scan, so Python's share counts. Each scan keeps its blocks'
records and its last image on the GPU, and costs one launch and one copy.
"""

import mmap
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qem_dask.backends.cuda.decoding import PlacedBlocks
from qem_dask.backends.cuda.reductions import CudaReductions
from qem_dask.backends.cuda.results import forget_buffers, result_buffer
from qem_dask.backends.cuda.work_queue import DeviceBytes, Uint64
from qem_dask.codecs.reductions import ImageUpdate, KeptImage
from qem_dask.util.memory import HostArray

_UNWRITTEN = -1  # no image has this value
_SCANS_AT_ONCE = 64  # so that their fault words fit the queue without a wait
_PAGE_ITEMS = mmap.PAGESIZE // 8


class _OnGpu(NamedTuple):
    """What a scan keeps."""

    totals: DeviceBytes
    streams: PlacedBlocks
    sums: PlacedBlocks


class _Change(NamedTuple):
    """An update on the GPU."""

    fields: DeviceBytes | None
    lanes: DeviceBytes
    weights: DeviceBytes


class CudaMaskImages(CudaReductions):
    keeps_images = True

    def update_images(self, updates: Sequence[ImageUpdate]) -> HostArray:
        frames = updates[0].image.streams[-1].stop
        images = result_buffer(8 * len(updates) * frames).view(np.int64).reshape(-1, frames)
        of_each_page = images.ravel()[::_PAGE_ITEMS]
        of_each_page[...] = _UNWRITTEN
        uploaded: dict[int, _Change] = {}
        jobs = []
        for update, row in zip(updates, images, strict=True):
            if id(update.pixels) not in uploaded:  # the scans of a series share theirs
                uploaded[id(update.pixels)] = self._upload_change(update)
            update.image.record = update.image.record or self._keep(update.image)
            jobs.append(partial(self._update, update.image, uploaded[id(update.pixels)], row))
        for first in range(0, len(jobs), _SCANS_AT_ONCE):
            self.queue.run_in_turns(jobs[first : first + _SCANS_AT_ONCE])
            self.wait()
        # A fork that Python did not see may have moved this process off the pages that the GPU wrote.
        if of_each_page.min() == _UNWRITTEN:
            forget_buffers()
            return np.stack([self.download(each.image.record.totals).view(np.int64) for each in updates])
        return images

    def _upload_change(self, update: ImageUpdate) -> _Change:
        fields = None if update.fields is None else self.upload_indices(update.fields)
        return _Change(fields, self.upload_indices(update.pixels), self.arranged(1, update.signs[None]))

    def _update(self, image: KeptImage, change: _Change, into: HostArray) -> None:
        totals, streams, sums = image.record
        if change.fields is not None:
            self.queue.clear(totals)
        arguments = (change.weights, Uint64(0), totals, Uint64(streams.rows), 1)
        self.launch_on_streams(
            "sum_weighted_streams", streams, change.lanes, *arguments, of_bytes=image.is_bytes
        )
        if change.fields is not None:
            self.add_fields(sums, change.fields, totals)
        self.queue.copy(into, totals)

    def _keep(self, image: KeptImage) -> _OnGpu:
        streams, sums = self.place(image.streams), self.place(image.sums, of_sums=True)
        first, second = 8 * streams.rows, 8 * streams.rows + streams.table.size
        memory = self.persistent_buffer(second + sums.table.size)
        self.copy([(memory[first:second], streams.table), (memory[second:], sums.table)])
        streams, sums = streams._replace(table=memory[first:second]), sums._replace(table=memory[second:])
        return _OnGpu(memory[:first], streams, sums)
