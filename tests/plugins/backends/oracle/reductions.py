"""The sums, in plain NumPy."""

from itertools import pairwise

import numpy as np

from qem_dask.backends.cpu.kernels import as_array
from qem_dask.codecs.reductions import Reductions, Streams


def values_of(counts):
    """Floats as 1 x frames x pixels, or whole counts as lanes x frames x pixels with the sign flipped."""
    matrices = (each.decode() if isinstance(each, Streams) else each for each in counts.batches)
    lanes = np.concatenate([as_array(matrix).copy() for matrix in matrices])
    if counts.dtype.kind == "f":
        return lanes.view(counts.dtype).astype(np.float64).reshape(1, counts.frames, counts.pixels)
    lanes = lanes.reshape(counts.frames, counts.pixels, counts.lanes_per_pixel).astype(np.int64)
    lanes[..., -1] ^= counts.sign_bit
    return np.moveaxis(lanes, -1, 0)


class OracleReductions(Reductions):
    @np.errstate(all="ignore")
    def sum_weighted(self, counts, weights, start=None):
        values = values_of(counts)
        sums = np.stack(
            [(values[..., row != 0] * row[row != 0]).sum(axis=-1) for row in weights.rows], axis=1
        )
        return sums if start is None else sums + start.view(np.int64).reshape(sums.shape)

    @np.errstate(all="ignore")
    def sum_segments(self, counts, edges):
        values = values_of(counts)
        return np.stack([values[..., low:high].sum(axis=-1) for low, high in pairwise(edges)], axis=-1)

    @np.errstate(all="ignore")
    def sum_frames(self, counts, spread, origin=None):
        if counts.dtype.kind == "f":
            (values,) = values_of(counts)
            finite = np.isfinite(values)
            shifted = np.where(finite, values - (0 if origin is None else origin), 0)
            highest = values.max(axis=0, where=finite, initial=-np.inf)
            rows = [shifted.sum(axis=0), finite.sum(axis=0), (shifted**2).sum(axis=0), highest]
            return np.array(rows if spread else rows[:2])
        lanes = values_of(counts).astype(np.uint64)
        if not spread:
            return lanes.sum(axis=1)
        squares = np.zeros((2 * len(lanes) - 1, counts.pixels), np.uint64)
        for i, j in np.ndindex(len(lanes), len(lanes)):
            squares[i + j] += (lanes[i] * lanes[j]).sum(axis=0)
        highest = sum(lane << np.uint64(16 * i) for i, lane in enumerate(lanes)).max(axis=0)
        return np.vstack([lanes.sum(axis=1), squares, highest])
