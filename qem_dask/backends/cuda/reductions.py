"""The sums of an NVIDIA GPU, as launches of kernels/cuda/reductions.cu and decode.cu."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from qem_dask.backends.cuda.decoding import CudaDecoder
from qem_dask.backends.cuda.work_queue import DeviceBytes, Uint64
from qem_dask.codecs.constants import (
    BINNED_FRAMES,
    FEW_SET_TILES,
    FRAMES_PER_THREAD,
    MANY_SET_TILES,
    SEGMENT_FRAMES,
    SUM_THREADS,
    TILE_FRAMES,
    TILE_SETS,
    WARP,
    WARP_FRAME_TILES,
    WEIGHTED_FRAMES,
    WEIGHTED_LANES,
)
from qem_dask.codecs.kernels import Block, Buffer, DeviceMatrix
from qem_dask.codecs.reductions import Counts, Reductions, Streams, Weights, dense
from qem_dask.util.memory import KIB, HostArray, Indices

_WEIGHTS_WORTH_KEEPING = 512 * KIB


class CudaReductions(CudaDecoder, Reductions):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._preparing = threading.Lock()

    def sum_weighted(self, counts: Counts, weights: Weights, start: Buffer | None = None) -> HostArray:
        is_float = counts.dtype.kind == "f"
        shape = (1 if is_float else counts.lanes_per_pixel, len(weights.rows), counts.frames)
        totals: Any = start or self.zeros(8 * shape[0] * shape[1] * shape[2])
        if counts.pixels and is_float:
            self._weigh_floats(counts, self._prepared(weights, self.upload), shape[1], totals)
        elif counts.pixels:
            arranged = self._prepared(weights, partial(self.arranged, counts.lanes_per_pixel), shape[0])
            self._weigh_lanes(counts, arranged, shape[0] * shape[1], totals)
        return self.download(totals).view(np.float64 if is_float else np.int64).reshape(shape)

    def sum_segments(self, counts: Counts, edges: Indices) -> HostArray:
        is_float, segments = counts.dtype.kind == "f", edges.size - 1
        lanes = 1 if is_float else counts.lanes_per_pixel
        totals, on_device = self.zeros(8 * lanes * counts.frames * segments), self.upload(edges)

        def launch(matrix: DeviceMatrix, row: int) -> None:
            threads = -(-matrix.rows // SEGMENT_FRAMES) * segments * WARP
            job = (matrix.data, on_device, totals[8 * row * segments :])
            sizes = (segments, matrix.rows, counts.pixels)
            if is_float:
                self.launch("sum_float_segments", threads, *job, *sizes, counts.dtype.itemsize)
            else:
                stride = Uint64(counts.frames * segments)
                self.launch("sum_segments", threads, *job, stride, *sizes, counts.sign_bit, y=lanes)

        fused = ("sum_segments_of_streams", on_device, _flips(counts), totals, segments)
        self._each_batch(counts, launch, fused if lanes == 1 and not is_float else None)
        return self.download(totals).view(np.float64 if is_float else np.int64).reshape(lanes, -1, segments)

    def sum_frames(self, counts: Counts, spread: bool, origin: HostArray | None = None) -> HostArray:
        if counts.dtype.kind == "f":
            return self._sum_float_frames(counts, spread, origin)
        lanes, pixels = counts.lanes_per_pixel, counts.pixels
        rows = self.zeros(8 * pixels * (3 * lanes if spread else lanes))

        def launch(matrix: DeviceMatrix, row: int) -> None:
            job = (matrix.data, rows, 2 * lanes, matrix.rows, pixels, counts.sign_bit, int(spread))
            self.launch("sum_frames", pixels, *job, y=-(-matrix.rows // FRAMES_PER_THREAD))

        fused = ("spread_of_streams" if spread else "total_streams", rows)
        self._each_batch(counts, launch, fused if lanes == 1 and not counts.sign_bit else None)
        return self.download(rows).view(np.uint64).reshape(-1, pixels)

    def binned(self, frames: Any, side: int, dtype: np.dtype[Any]) -> Any:
        if isinstance(frames, np.ndarray):
            return super().binned(frames, side, dtype)
        frames = cupy.ascontiguousarray(frames)
        count, height, width = frames.shape
        sums = cupy.empty((count, height * width // side**2), dtype)
        job = [self.buffer_of(frames), self.buffer_of(sums), count, height, width, side, frames.itemsize]
        kernel = "bin_floats"
        if dtype.kind != "f":
            kernel = "bin_counts"
            job += [dtype.itemsize, 1 << 8 * frames.itemsize - 1 if dtype.kind == "i" else 0]
        self.launch(kernel, sums.shape[1], *job, y=-(-count // BINNED_FRAMES))
        return sums

    def _each_batch(
        self,
        counts: Counts,
        launch: Callable[[DeviceMatrix, int], None],
        fused: tuple[Any, ...] | None = None,
    ) -> None:
        """Call `launch` with each batch, decoded, and its first row.

        `fused` is the name and the arguments of a kernel that does the same as it decodes standard streams.
        That needs no scratch memory, so one launch takes all such batches.
        """
        blocks: list[Block] = []
        first_rows: list[int] = []
        lanes, row = None, 0
        for batch in counts.batches:
            if fused and isinstance(batch, Streams) and batch.blocks[0].table is None:
                shift = row - batch.blocks[0].first
                blocks += batch.blocks
                first_rows += [block.first + shift for block in batch.blocks]
                lanes = batch.lanes
            else:
                launch(dense(batch), row)
            row += batch.rows
        if fused and blocks:
            of_bytes = counts.dtype.itemsize == 1
            placed, wanted = self.place(blocks, first_rows), self.upload_lanes(lanes)
            self.launch_on_streams(fused[0], placed, wanted, *fused[1:], of_bytes=of_bytes)

    def _prepared(
        self, weights: Weights, prepare: Callable[[HostArray], DeviceBytes], form: int = 0
    ) -> DeviceBytes:
        """Put weights on the GPU. Large ones stay there for all streams, in each `form`."""
        if weights.rows.nbytes < _WEIGHTS_WORTH_KEEPING:
            return prepare(weights.rows)
        with self._preparing:
            if (self, form) not in weights.records:
                prepared = prepare(weights.rows)
                self.wait()
                weights.records[self, form] = prepared
        kept: DeviceBytes = weights.records[self, form]
        return kept

    def arranged(self, lanes_per_pixel: int, weights: HostArray) -> DeviceBytes:
        """Upload int16 weights, as the tiles that the tensor cores take."""
        sets, pixels = weights.shape
        set_tiles = -(-sets * lanes_per_pixel // TILE_SETS)
        threads = -(-pixels * lanes_per_pixel // WARP) * WARP
        arranged = self.empty(8 * threads * set_tiles)
        job = (self.upload(weights), sets, pixels, lanes_per_pixel, arranged)
        self.launch("arrange_weights", threads, *job, y=set_tiles)
        return arranged

    def _weigh_lanes(self, counts: Counts, weights: DeviceBytes, sets: int, totals: DeviceBytes) -> None:
        flips, stride = _flips(counts), Uint64(counts.frames)
        is_few = sets <= 2 * FEW_SET_TILES * TILE_SETS
        set_groups = -(-sets // (TILE_SETS * (FEW_SET_TILES if is_few else MANY_SET_TILES)))

        def launch(matrix: DeviceMatrix, row: int) -> None:
            frame_groups = -(-matrix.rows // (SUM_THREADS // WARP * WARP_FRAME_TILES * TILE_FRAMES))
            self.launch(
                "sum_few_weighted" if is_few else "sum_many_weighted",
                frame_groups * set_groups * SUM_THREADS,
                *(
                    matrix.data,
                    weights,
                    totals[8 * row :],
                    flips,
                    stride,
                    matrix.rows,
                    matrix.columns,
                    sets,
                    0,
                ),
                y=-(-matrix.columns // WEIGHTED_LANES),
                block=SUM_THREADS,
            )

        fused = ("sum_weighted_streams", weights, flips, totals, stride, sets)
        self._each_batch(counts, launch, fused if sets <= TILE_SETS else None)

    def _weigh_floats(self, counts: Counts, weights: DeviceBytes, sets: int, totals: DeviceBytes) -> None:
        def launch(matrix: DeviceMatrix, row: int) -> None:
            job = (matrix.data, weights, totals[8 * row :], Uint64(counts.frames), counts.dtype.itemsize)
            threads = -(-matrix.rows // WEIGHTED_FRAMES) * SUM_THREADS
            sizes = (matrix.rows, counts.pixels, sets)
            self.launch(
                "sum_weighted_floats", threads, *job, *sizes, y=-(-sets // TILE_SETS), block=SUM_THREADS
            )

        self._each_batch(counts, launch)

    def _sum_float_frames(self, counts: Counts, spread: bool, origin: HostArray | None) -> HostArray:
        start = np.zeros((4, counts.pixels))
        start[3] = -np.inf
        rows, origins = self.upload(start), self.upload_optional(origin)

        def launch(matrix: DeviceMatrix, row: int) -> None:
            job = (matrix.data, origins, rows, counts.dtype.itemsize, matrix.rows, counts.pixels, int(spread))
            self.launch("sum_float_frames", -(-counts.pixels // WARP) * SUM_THREADS, *job, block=SUM_THREADS)

        self._each_batch(counts, launch)
        return self.download(rows).view(np.float64).reshape(4, -1)[: 4 if spread else 2]


def _flips(counts: Counts) -> Uint64:
    """Return the sign bits of four consecutive lanes."""
    last_lanes = range(counts.lanes_per_pixel - 1, 4, counts.lanes_per_pixel)
    return Uint64(sum(counts.sign_bit << 16 * lane for lane in last_lanes))
