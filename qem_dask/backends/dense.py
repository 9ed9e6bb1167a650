"""Making frames dense on a device that is `working`, a batch at a time."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from qem_dask.backends.frames import CodedFrames, Frames, LoadedChunk, RawFrames, StoredChunk
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels
from qem_dask.util.memory import Indices, as_indices, as_slice

MOST_BLOCKS = 1024  # in one launch, where each compact block takes 512 KiB of tables


class Batch(NamedTuple):
    kernels: Kernels
    frames: Frames
    rows: slice  # the batch's share of the frames' positions
    streams: Sequence[Block] = ()
    picks: slice | Indices | None = None  # the rows wanted of what the streams decode to
    sums: Sequence[Block] = ()  # to compare with what they decode to

    def counts(self, pixels: Indices | None = None, room: DeviceMatrix | None = None) -> DeviceMatrix:
        """With the source's type and values. They may be put in `room`."""
        frames = self.frames
        if isinstance(frames, RawFrames):
            return taken(self.kernels, self._unpacked(frames, room if pixels is None else None), None, pixels)
        if frames.encoding.codec.is_lossy:
            grid = self.values(pixels)
            codes = self.kernels.download(grid.data).view(np.uint16).reshape(grid.rows, grid.columns)
            values = frames.encoding.codec.values_of(codes, as_indices(frames.positions[self.rows]))
            return DeviceMatrix(self.kernels.upload(values), *codes.shape, values.itemsize)
        if frames.encoding.lanes_are_bytes:
            return self.values(pixels, room).as_items_of(frames.dtype.itemsize)
        return self.kernels.recast(
            self.values(pixels), frames.dtype.itemsize, frames.encoding.markers(pixels)
        )

    def values(self, pixels: Indices | None = None, room: DeviceMatrix | None = None) -> DeviceMatrix:
        """The lanes of coded frames, or raw uint8 or uint16 counts as uint16."""
        kernels, frames = self.kernels, self.frames
        if isinstance(frames, RawFrames):
            counts = self.counts(pixels)
            return counts if counts.itemsize == 2 else kernels.recast(counts, 2)
        encoding, lanes = frames.encoding, frames.encoding.lanes_of(pixels)
        rows = sum(block.frames for block in self.streams)
        if not (room and room.rows == rows and isinstance(self.picks, slice)):
            room = kernels.new_grid(rows, encoding.lanes if lanes is None else lanes.size)
        values = room.as_items_of(2)
        encoding.codec.decode(kernels, self.streams, lanes, values)
        if self.sums:
            stored = frames.chunks[0]
            encoding.codec.check_sums(kernels, encoding, self.sums, stored.chunk.split(stored.data), values)
        if encoding.stored_dtype.itemsize == 1:
            kernels.recast(values, 1)  # to see that they fit
        return taken(kernels, values, self.picks, None)

    def _unpacked(self, frames: RawFrames, room: DeviceMatrix | None) -> DeviceMatrix:
        shape = (len(frames.positions), frames.pixels, frames.dtype.itemsize)
        if frames.dense is None:
            counts = room or self.kernels.new_grid(*shape)
        else:
            counts = DeviceMatrix(self.kernels.upload(frames.dense), *shape)
        for packed in frames.packed:
            self.kernels.unpack(packed, counts)
        return counts


def one_batch(kernels: Kernels, frames: Frames) -> Batch:
    (batch,) = _cut(kernels, frames, on_device(kernels, frames), sys.maxsize)
    return batch


def in_batches(
    kernels: Kernels, frames: Frames, held: Sequence[LoadedChunk], pixels: int, counts: int
) -> list[Batch]:
    """Each decodes to about `counts` values, if `pixels` are taken of every frame."""
    block_counts = (
        held[0].streams[0].frames * pixels * frames.encoding.lanes_per_pixel
        if isinstance(frames, CodedFrames)
        else 0
    )
    return _cut(kernels, frames, held, min(max(counts // max(block_counts, 1), 1), MOST_BLOCKS))


def on_device(kernels: Kernels, frames: Frames) -> list[LoadedChunk]:
    if isinstance(frames, RawFrames):
        return []

    def uploaded(stored: StoredChunk) -> LoadedChunk:
        data, *tables = map(kernels.upload, (stored.data, *stored.tables))
        return LoadedChunk(
            stored.chunk, data, *frames.encoding.codec.blocks(frames.encoding, stored.chunk, data, tables)
        )

    return [uploaded(each) if isinstance(each, StoredChunk) else each for each in frames.chunks]


def taken(
    kernels: Kernels, grid: DeviceMatrix, rows: slice | Indices | None, columns: Indices | None
) -> DeviceMatrix:
    if isinstance(rows, slice):
        grid, rows = grid.part(rows), None
    if rows is None and columns is None:
        return grid
    shape = (grid.rows if rows is None else rows.size, grid.columns if columns is None else columns.size)
    result = kernels.new_grid(*shape, grid.itemsize)
    kernels.take(grid, rows, columns, result)
    return result


def _cut(kernels: Kernels, frames: Frames, held: Sequence[LoadedChunk], length: int) -> list[Batch]:
    """Runs of `length` blocks, leaving out the blocks that hold no position."""
    positions = frames.positions
    if isinstance(frames, RawFrames):
        return [Batch(kernels, frames, slice(0, len(positions)))]
    blocks, batches = [block for chunk in held for block in chunk.streams], []
    if isinstance(positions, range):  # without NumPy, each call of which would trade the GIL
        start = bisect_right(blocks, positions.start, key=attrgetter("stop"))
        stop = bisect_left(blocks, positions.stop, key=attrgetter("first"))
        for at in range(start, stop, length):
            part = slice(at, min(at + length, stop))
            origin = blocks[at].first
            low, high = max(positions.start, origin), min(positions.stop, blocks[part.stop - 1].stop)
            rows, picks = (slice(low - zero, high - zero) for zero in (positions.start, origin))
            batches.append(
                Batch(kernels, frames, rows, blocks[part], picks, held[0].sums[part] if frames.strict else ())
            )
        return batches
    cuts = np.searchsorted(positions, [*(block.first for block in blocks), blocks[-1].stop]).tolist()
    wanted = [
        (block, slice(*cut)) for block, cut in zip(blocks, pairwise(cuts), strict=True) if cut[0] < cut[1]
    ]
    for at in range(0, len(wanted), length):
        streams, shares = zip(*wanted[at : at + length], strict=True)
        origins = accumulate((block.frames for block in streams), initial=0)
        picked = [
            positions[share] + (origin - block.first)
            for block, share, origin in zip(streams, shares, origins, strict=False)
        ]
        batches.append(
            Batch(
                kernels,
                frames,
                slice(shares[0].start, shares[-1].stop),
                streams,
                as_slice(np.concatenate(picked)),
            )
        )
    return batches
