"""The sums of a WebGPU adapter. Its shaders do the commonest, and the host does the others."""

from typing import Any

import numpy as np

from qem_dask.backends.cpu.kernels import CpuKernels
from qem_dask.backends.webgpu.device import WebGpuDevice
from qem_dask.codecs.constants import WEIGHTED_FRAMES, WORKGROUP_THREADS
from qem_dask.codecs.kernels import Buffer, DeviceMatrix
from qem_dask.codecs.reductions import Counts, Reductions, Weights, dense
from qem_dask.util.memory import HostArray, Indices
from qem_dask.util.threads import per_process

_MOST_SETS = 3  # of weighted_sums.wgsl
# These keep the loops of each thread short (see common.wgsl).
_LANES_AT_ONCE = 2**20
_FRAMES_TOTALLED = 128


class WebGpuReductions(WebGpuDevice, Reductions):
    def sum_weighted(self, counts: Counts, weights: Weights, start: Buffer | None = None) -> HostArray:
        if not (_suits_shaders(counts) and counts.pixels):
            on_host = None if start is None else self.download(start)
            return _host().sum_weighted(self._on_host(counts), weights, on_host)
        groups = [weights.rows[at : at + _MOST_SETS] for at in range(0, len(weights.rows), _MOST_SETS)]
        totals = [self.empty(8 * counts.frames * len(group)) for group in groups]
        row = 0
        for batch in map(dense, counts.batches):
            for group, total in zip(groups, totals, strict=True):
                self._weigh(batch, group, total[8 * row * len(group) :])
            row += batch.rows
            del batch  # so that the next can reuse its memory
        sums = np.concatenate([self._integers(total).reshape(counts.frames, -1).T for total in totals])[None]
        return sums if start is None else sums + self._integers(start).reshape(sums.shape)

    def sum_segments(self, counts: Counts, edges: Indices) -> HostArray:
        return _host().sum_segments(self._on_host(counts), edges)

    def sum_frames(self, counts: Counts, spread: bool, origin: HostArray | None = None) -> HostArray:
        if spread or not _suits_shaders(counts):
            return _host().sum_frames(self._on_host(counts), spread, origin)
        totals = self.upload(np.zeros(counts.pixels, np.uint64))
        for batch in map(dense, counts.batches):
            self.queue.launch(
                "total_lanes",
                threads=-(-batch.columns // 2) * -(-batch.rows // _FRAMES_TOTALLED),
                counts_each=_FRAMES_TOTALLED // 2,
                values=batch.data,
                totals=totals,
                frames=batch.rows,
                lanes=batch.columns,
                per_thread=_FRAMES_TOTALLED,
            )
            del batch
        return self.download(totals).view(np.uint64)[None]

    def _weigh(self, values: DeviceMatrix, weights: HostArray, totals: Any) -> None:
        """Queue `totals = values @ weights.T`."""
        data, frames, lanes, _ = values
        if lanes % 2:
            weights = np.pad(weights, [(0, 0), (0, 1)])
        for first in range(0, lanes, _LANES_AT_ONCE):
            some = weights[:, first : first + _LANES_AT_ONCE]
            self.queue.launch(
                "weighted_sums",
                threads=-(-frames // WEIGHTED_FRAMES) * WORKGROUP_THREADS,
                counts_each=some.shape[1] // WORKGROUP_THREADS,
                values=data[2 * first :],
                totals=totals,
                weights=some,
                sets=len(some),
                pairs=some.shape[1] // 2,
                frames=frames,
                lanes=lanes,
                continues=first > 0,
            )

    def _integers(self, buffer: Buffer) -> HostArray:
        return self.download(buffer).view(np.int64)

    def _on_host(self, counts: Counts) -> Counts:
        """Return the same counts, which the adapter decodes and sends to the host a batch at a time."""
        batches = (batch._replace(data=self.download(batch.data)) for batch in map(dense, counts.batches))
        return counts._replace(batches=batches)


def _suits_shaders(counts: Counts) -> bool:
    return counts.dtype in (np.uint8, np.uint16)


@per_process
def _host() -> CpuKernels:
    return CpuKernels("cpu")
