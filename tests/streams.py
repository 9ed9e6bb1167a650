"""Seeded streams of every kind that a coder treats differently."""

from functools import cache

import h5py
import hdf5plugin
import numpy as np

EDGES = [0, 1, 15, 16, 31, 32, 33, 128, 129, 255, 256, 65535]


def random_stream(rng, frames):
    kind = rng.integers(9)
    if kind == 0:
        return np.full(frames, rng.choice(EDGES))
    if kind == 1:
        return rng.choice(EDGES, frames) * (rng.random(frames) < 3 / frames)
    if kind == 2:
        return rng.integers(0, 65536, frames)
    if kind == 3:
        return rng.choice(EDGES, frames)
    if kind == 4:  # rare symbols cost ten bits each, the most that a SIMD window must hold
        return rng.integers(0, 32, frames) * (rng.random(frames) < rng.random())
    if kind == 6:  # a narrow distribution around any value, the ends of the range included
        return rng.choice([*EDGES, rng.integers(65536)]) + rng.normal(0, rng.uniform(0, 200), frames).astype(
            int
        )
    counts = rng.poisson(10 ** rng.uniform(-3, 1.8), frames)
    if kind == 5:
        counts[-1] = rng.choice(EDGES)
    return counts


def random_values(seed, frames, lanes, highest=65535):
    rng = np.random.default_rng(seed)
    streams = [random_stream(rng, frames) for _ in range(lanes)]
    return np.ascontiguousarray(np.transpose(streams).clip(0, highest), np.uint16)


def stored_chunks(frames, block_elements=0):
    with h5py.File("chunks", "w", driver="core", backing_store=False) as file:
        options = hdf5plugin.Bitshuffle(block_elements, cname="lz4")
        dataset = file.create_dataset("frames", data=frames, chunks=(1, frames.shape[1]), **options)
        file.flush()
        return [dataset.id.read_direct_chunk((row, 0))[1] for row in range(len(frames))]


def dim_values(frames, lanes):
    """Under one count a pixel, with rare outliers: whole groups of these have a decoder of their own."""
    return _dim_values(frames, lanes).copy()


@cache
def _dim_values(frames, lanes):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.geomspace(0.01, 0.7, lanes), (frames, lanes))
    outliers = rng.choice([4, 5, 6, 7, 31, 32, 500], counts.shape)
    return np.where(rng.random(counts.shape) < 0.002, outliers, counts).astype(np.uint16)


def every_kind_of_value(dtype, scan, seed=0):
    """A scan of 4x9 pixels that take every step of the compact codec, and lie at the edges of each."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    shape, edges = (*scan, 4, 9), [0, 2**7, 2**15, 2**16, 2**21, 2**24, 2**31, 2**32, 2**53]
    numbers = rng.poisson(3, shape).astype(np.float64)
    numbers[..., 1, :] = edges - numbers[..., 1, :]
    numbers[..., 2, :] = numbers[..., 2, :] - edges
    numbers[..., 3, :] *= [-1, 0.25, 0.1, -1e-7, 1e-42, 1, 1, 1, 1]
    with np.errstate(all="ignore"):
        values = (numbers.astype(np.int64) if dtype.kind in "ui" else numbers).astype(dtype)
        if dtype.kind not in "ui":
            values[0, 0, 0, :6] = np.array([np.nan, -np.nan, np.inf, -0.0, 65535, 65534]).astype(dtype)
    bits = values.view(f"u{dtype.itemsize}")
    bits[..., 3, 6] = rng.integers(0, np.iinfo(bits.dtype).max, scan, bits.dtype, endpoint=True)
    bits[..., 3, 7] = np.iinfo(bits.dtype).max
    return values
