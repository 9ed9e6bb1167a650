"""Passing once over a scan, in batches. One frame costs decoding its block, so whole blocks are shuffled.

A few chunks are drawn from anywhere in the file, and read once. Their blocks are dealt into pools, and each
pool is decoded with its frames in a random order, while the caller works on the one before.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np

from qem_dask.analysis.indexing import decode_into, gpu_batch_frames
from qem_dask.backends.backend import Backend
from qem_dask.codecs.base import Encoding
from qem_dask.errors import UsageError
from qem_dask.sources.source import Reader
from qem_dask.util.memory import MIB, BufferPool, Indices, aligned_bytes, as_indices, new_table, split_range
from qem_dask.util.text import warn_user
from qem_dask.util.threads import Background

# The order must follow from the seed and the scan alone, so none of these looks at the machine.
_POOL_BYTES, _LONGEST_RUN_BYTES = 320 * MIB, 256 * MIB
_FEWEST_RUNS = 4  # in a shuffled pool, however large its frames
_CHUNKS_DRAWN = 8
Pool = tuple[Indices, Any]  # frame numbers, and frames x pixels


def check_batching(size: int, seed: int | None) -> None:
    """Raise `UsageError` for a batch size or a seed that cannot be used."""
    if not isinstance(size, Integral) or size < 1:
        raise UsageError(f"A batch cannot have {size!r} frames. Give a whole number from 1.")
    if not (seed is None or (isinstance(seed, Integral) and seed >= 0)):
        raise UsageError(f"{seed!r} is not a seed. Give a whole number from 0, or None for a new order.")


def plan_pools(encoding: Encoding, shuffle: bool, seed: int | None, gpu: Backend | None) -> Iterator[Indices]:
    """Yield the frame numbers of each pool, in the order in which they are handed out.

    In scan order the pools change no result, so the `gpu` that is to hold them may have larger ones.
    """
    frame_bytes = encoding.pixels * encoding.dtype.itemsize
    block = encoding.codec.block_frames(encoding.chunk_frames)
    # A run is the unit of shuffling: a block, or an even part of one that is too large.
    runs_per_block = math.ceil(block * frame_bytes / _LONGEST_RUN_BYTES)
    run = math.ceil(block / runs_per_block)
    pool_runs = max(_POOL_BYTES // (run * frame_bytes), _FEWEST_RUNS if shuffle else 1)
    chunks = [split_range(chunk, run) for chunk in split_range(range(encoding.frames), encoding.chunk_frames)]
    if not shuffle:
        if gpu:
            pool_runs = max(gpu_batch_frames(gpu, frame_bytes) // run, pool_runs)
        yield from map(as_indices, split_range(range(encoding.frames), pool_runs * run))
        return
    random = np.random.default_rng(seed)
    drawn = max(_CHUNKS_DRAWN, pool_runs // len(chunks[0]))
    for group in _split_evenly(random.permutation(len(chunks)), drawn):
        # The chunks take turns, so that a pool mixes as many as it can and each core gets an equal share.
        shuffled = [[chunks[index][at] for at in random.permutation(len(chunks[index]))] for index in group]
        runs = [each for turn in zip_longest(*shuffled) for each in turn if each]
        for pool in _split_evenly(np.arange(len(runs)), pool_runs):
            yield random.permutation(np.concatenate([as_indices(runs[index]) for index in pool]))


def _split_evenly(items: Indices, most: int) -> list[Indices]:
    """Split items into even parts of at most `most`, so that the last is mixed as well as the others."""
    return np.array_split(items, -(-items.size // most))


def decoded_ahead(
    pools: Iterable[Indices], reader: Reader, backend: Backend, *, device: bool
) -> Iterator[Pool]:
    """Yield each pool decoded, while a background thread decodes the next."""
    # Fresh memory would cost as much as decoding. A buffer returns when the caller lets go of its batches.
    buffers = BufferPool(aligned_bytes, 2 * _FEWEST_RUNS * _LONGEST_RUN_BYTES)
    allocate: Callable[..., Any] = (
        backend.user_array
        if device
        else lambda shape, dtype: new_table(buffers.take, shape[0], shape[1], dtype)
    )
    kept = reader.with_cache(_CHUNKS_DRAWN, backend)

    def decode(positions: Indices, frames: Any) -> Pool:
        decode_into(frames, kept, backend, positions, None)
        return positions, frames

    with reader.staged(None, lambda frames: None, warn_user):
        decoder = Background("batches")
        started = []
        try:
            for positions in pools:
                # A GPU's array is taken in the caller's thread, whose stream may still be using that memory.
                shape = (positions.size, reader.pixels)
                started.append(decoder.start(partial(decode, positions, allocate(shape, reader.dtype))))
                if len(started) > 1:
                    yield started.pop(0).result()
            yield started.pop().result()
        finally:
            decoder.stop()


def in_batches(pools: Iterable[Pool], size: int) -> Iterator[Pool]:
    """Cut pools into batches. A batch is a view of its pool, unless it lies across several."""
    parts: list[Pool] = []
    for positions, frames in pools:
        start = 0
        while start < len(positions):
            stop = start + size - sum(len(part) for part, _ in parts)
            parts.append((positions[start:stop], frames[start:stop]))
            if stop <= len(positions):
                yield _joined(parts)
                parts = []
            start = stop
    if parts:
        yield _joined(parts)


def _joined(parts: list[Pool]) -> Pool:
    if len(parts) == 1:
        return parts[0]
    positions, frames = zip(*parts, strict=True)
    return np.concatenate(positions), np.concatenate(frames)  # NumPy leaves CuPy's arrays to CuPy
