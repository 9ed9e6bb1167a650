"""The CPU's sums."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from qem_dask.codecs.reductions import Counts, Reductions, Streams, Weights
from qem_dask.util.memory import HostArray, Indices


class CpuReductions(Reductions):
    """The steps of `Reductions`, which documents each, on one core."""

    @np.errstate(all="ignore")
    def sum_weighted(self, counts: Counts, weights: Weights, start: Any = None) -> HostArray:
        parts = [
            np.stack([(values[..., row != 0] * row[row != 0]).sum(axis=-1) for row in weights.rows], axis=1)
            for values in _values_of(counts)
        ]
        sums = np.concatenate(parts, axis=2)
        return sums if start is None else sums + start.view(np.int64).reshape(sums.shape)

    @np.errstate(all="ignore")
    def sum_segments(self, counts: Counts, edges: Indices) -> HostArray:
        parts = [
            np.stack([values[..., low:high].sum(axis=-1) for low, high in pairwise(edges)], axis=-1)
            for values in _values_of(counts)
        ]
        return np.concatenate(parts, axis=1)

    @np.errstate(all="ignore")
    def sum_frames(self, counts: Counts, spread: bool, origin: HostArray | None = None) -> HostArray:
        parts = np.array([_sum_frames(values, spread, origin) for values in _values_of(counts)])
        totals: HostArray = parts.sum(axis=0)
        if spread:
            totals[-1] = parts[:, -1].max(axis=0)
        return totals


def _sum_frames(values: HostArray, spread: bool, origin: HostArray | None) -> list[HostArray]:
    if values.dtype.kind == "f":
        finite = np.isfinite(values[0])
        shifted = np.where(finite, values[0] - (0 if origin is None else origin), 0)
        highest = values[0].max(axis=0, where=finite, initial=-np.inf)
        rows = [shifted.sum(axis=0), finite.sum(axis=0), (shifted**2).sum(axis=0), highest]
        return rows if spread else rows[:2]
    lanes = values.view(np.uint64)
    rows = list(lanes.sum(axis=1))
    if spread:
        squares = np.zeros((2 * len(lanes) - 1, lanes.shape[2]), np.uint64)
        for i, j in np.ndindex(len(lanes), len(lanes)):
            squares[i + j] += (lanes[i] * lanes[j]).sum(axis=0)
        rows += [*squares, np.max(sum(lane << np.uint64(16 * i) for i, lane in enumerate(lanes)), axis=0)]
    return rows


def _values_of(counts: Counts) -> Iterator[HostArray]:
    """Yield a few frames at a time, as lanes of a pixel x frames x pixels."""
    for batch in counts.batches:
        matrix = batch.decode() if isinstance(batch, Streams) else batch
        lanes = matrix.data.view(np.uint16).reshape(matrix.rows, counts.pixels * counts.lanes_per_pixel)
        for first in range(0, len(lanes), 128):
            part = lanes[first : first + 128]
            if counts.dtype.kind == "f":
                yield part.view(counts.dtype).astype(np.float64)[None]
            else:
                whole = part.reshape(len(part), counts.pixels, counts.lanes_per_pixel).astype(np.int64)
                whole[..., -1] ^= counts.sign_bit
                yield np.moveaxis(whole, -1, 0)
