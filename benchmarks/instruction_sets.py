"""`python -m benchmarks.instruction_sets`: the CPU kernels, with each instruction set of this processor.

Every core works at once, since cores that share a cache or an execution unit favour other code than one core
alone. Each figure is processor time, in nanoseconds a count. Every set must give the same result.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np

import qem_dask
from qem_dask import _native
from qem_dask.backends.cpu.kernels import CpuKernels
from qem_dask.codecs.compact import fitted_tables
from qem_dask.codecs.constants import BITSHUFFLE_DEFAULT_BLOCK_BYTES, BLOCK_FRAMES
from qem_dask.codecs.kernels import Block, PackedFrames, RaggedArray
from qem_dask.codecs.reductions import Counts, Streams, Weights
from qem_dask.util.threads import usable_cores

_TURNS = 3


def steps_of(kernels: CpuKernels, frames: h5py.Dataset) -> dict[str, Callable[[], Any]]:
    """Return the steps to time, on the first block of a shard. Each returns an array to compare."""
    chunks = [frames.id.read_direct_chunk((row, 0, 0))[1] for row in range(BLOCK_FRAMES)]
    sizes = np.array([len(chunk) for chunk in chunks])
    places = (np.cumsum(sizes) - sizes, sizes, np.arange(BLOCK_FRAMES))
    packed = PackedFrames(
        np.frombuffer(b"".join(chunks), np.uint8), *places, BITSHUFFLE_DEFAULT_BLOCK_BYTES, ValueError
    )
    valid = np.ones(frames.shape[1:], bool)
    lanes = kernels.packed_lanes([packed], valid.size, 2, valid.size, None)
    assert lanes
    statistics = kernels.measure_lanes(lanes)
    tables = fitted_tables(statistics.histograms)[0]
    payload, lengths = kernels.encode_compact(lanes, statistics, tables)
    boundaries = np.cumsum([0, *lengths]).astype(np.uint32).view(np.uint8)
    compact = Block(
        RaggedArray(payload, boundaries, statistics.choices), 0, valid.size, 0, BLOCK_FRAMES, tables
    )
    standard = Block(kernels.encode_streams(lanes, None)[0][0], 0, valid.size, 0, BLOCK_FRAMES)
    masks = Weights(np.random.default_rng(0).integers(0, 2, (48, valid.size), np.int16))

    def counts(block: Block) -> Counts:
        return Counts(
            frames.dtype, BLOCK_FRAMES, valid.size, [Streams([block], None, BLOCK_FRAMES, lambda: lanes)]
        )

    return {
        "unpack, encode and sum": lambda: kernels.encode_streams(lanes, valid)[0][0].data,
        "decode and total": lambda: kernels.sum_frames(counts(standard), False),
        "decode, 48 masks": lambda: kernels.sum_weighted(counts(standard), masks),
        "unpack and measure": lambda: kernels.measure_lanes(lanes).choices,
        "unpack and encode, compact": lambda: kernels.encode_compact(lanes, statistics, tables)[0],
        "decode and total, compact": lambda: kernels.sum_frames(counts(compact), False),
    }


def nanoseconds(step: Callable[[], Any], _: int) -> int:
    times = []
    for _ in range(_TURNS):
        started = time.thread_time_ns()
        step()
        times.append(time.thread_time_ns() - started)
    return min(times)


def main() -> None:
    cores, levels = usable_cores(), range(_native.best_vectors() + 1)
    print(
        f"{'':38}" + "".join(f"{name:>14}" for name in ["portable", "AVX2 or NEON", "AVX-512"][: len(levels)])
    )
    for preset in ("standard", "bright"):
        with TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
            master = qem_dask.simulate(folder, preset=preset, scan_shape=(16, 32))
            with h5py.File(next(master.parent.glob("*_data_*"))) as file:
                frames = file["entry/data/data"]
                counts = frames.size
                sets = [steps_of(CpuKernels("cpu", level), frames) for level in levels]
                for name in sets[0]:
                    assert all(np.array_equal(steps[name](), sets[0][name]()) for steps in sets[1:]), name
                    times = [
                        np.median(list(pool.map(partial(nanoseconds, steps[name]), range(cores))))
                        for steps in sets
                    ]
                    print(f"{preset:10}{name:28}" + "".join(f"{each / counts:14.2f}" for each in times))


if __name__ == "__main__":
    main()
