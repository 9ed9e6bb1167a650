"""The kernels as calls into kernels/cpu. A buffer is a NumPy array of bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask import _native
from qem_dask.codecs.base import field_count
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.constants import (
    BLOCK_FRAMES,
    COMPACT_TABLES,
    TOKENS,
)
from qem_dask.codecs.kernels import (
    Block,
    DeviceMatrix,
    DoesNotFitError,
    Kernels,
    LaneStatistics,
    PackedFrames,
    RaggedArray,
)
from qem_dask.codecs.standard import join_boundaries, rans_tables
from qem_dask.util.memory import (
    MIB,
    BufferPool,
    Bytes,
    HostArray,
    Indices,
    Mask,
    aligned_bytes,
    as_slice,
    available_memory,
    plain_bytes,
)
from qem_dask.util.threads import usable_cores

# Below this the C library reuses freed memory by itself.
_WORTH_POOLING = MIB


class CpuKernels(Kernels):
    is_gpu = False
    batch_counts = 512 * 192 * 192

    def __init__(self, name: str) -> None:
        self.name, self._vectors = name, _native.best_vectors() if name == "cpu" else 0
        self._pool = BufferPool(aligned_bytes, min(usable_cores() * 128 * MIB, available_memory() // 4))

    def host_buffer(self, size: int) -> Bytes:
        return self._pool.take(size) if size >= _WORTH_POOLING else plain_bytes(size)

    def persistent_buffer(self, size: int) -> Bytes:
        return plain_bytes(size)

    def free_memory(self) -> int:
        return available_memory()

    def release(self, *, host: bool) -> None:
        if host:
            self._pool.clear()

    def buffer_of(self, array: Any) -> Bytes:
        return self.upload(array)

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def empty(self, size: int) -> Bytes:
        return self.host_buffer(size)

    def upload(self, array: HostArray) -> Bytes:
        return array.ravel().view(np.uint8)

    def download(self, buffer: Any) -> Bytes:
        return np.asarray(buffer)

    def copy(self, pairs: Sequence[tuple[Bytes, Bytes]]) -> None:
        for target, source in pairs:
            target[:] = source

    def unpack(self, packed: PackedFrames, counts: DeviceMatrix) -> None:
        layout = (counts.columns * counts.itemsize, packed.block_bytes, counts.itemsize)
        damaged = _native.unpack_frames(
            packed.data, packed.starts, packed.sizes, packed.rows, *layout, counts.data, self._vectors
        )
        if damaged is not None:
            raise packed.damage(damaged)

    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        result = self.new_matrix(matrix.rows, matrix.columns, itemsize)
        source, target = as_array(matrix), as_array(result)
        if (matrix.itemsize, itemsize) == (4, 2):
            markers = np.zeros(matrix.columns, np.uint32) if markers is None else markers
            if _native.narrow_counts(source, markers, target, self._vectors) is not None:
                raise DoesNotFitError
            return result
        if itemsize < matrix.itemsize and source.max(initial=0) > np.iinfo(target.dtype).max:
            raise DoesNotFitError
        target[...] = source
        if markers is not None:
            target[:, np.flatnonzero(markers)] += np.uint32(0xFFFFFFFF)
        return result

    def take(
        self,
        matrix: DeviceMatrix,
        rows: Indices | None,
        columns: Indices | None,
        into: DeviceMatrix,
        places: Indices | None = None,
    ) -> None:
        part = as_array(matrix) if rows is None else as_array(matrix)[rows]
        as_array(into)[... if places is None else as_slice(places)] = (
            part if columns is None else part.take(columns, axis=1)
        )

    def same_bytes(self, pairs: Sequence[tuple[Bytes, Bytes]]) -> bool:
        return all(
            left.size == right.size and np.array_equal(_as_words(left), _as_words(right))
            for left, right in pairs
        )

    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        blocks, lanes, parts = _blocks_of(values), values.columns, []
        maxima = np.empty((len(blocks), lanes), np.uint16)
        for block, highest in zip(blocks, maxima, strict=True):
            room = self.host_buffer(block.nbytes)
            boundaries, models = np.empty(lanes + 1, np.uint32), np.empty(lanes, np.uint8)
            _native.encode_streams(
                rans_tables(), block, len(block), lanes, room, boundaries, models, highest, self._vectors
            )
            parts.append(RaggedArray(room[: boundaries[-1]], boundaries.view(np.uint8), models))
        return [_joined(parts, "<u4"), *([] if valid is None else [self.encode_sums(values, valid)])], maxima

    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        (rows, columns), fields = valid.shape, field_count(valid.shape)
        usable, parts = valid * np.uint16(0xFFFF), []
        for block in _blocks_of(values):
            words = np.empty(len(block) * fields, np.uint32)
            boundaries, widths = np.empty(fields + 1, np.uint64), np.empty(fields, np.uint8)
            _native.encode_sums(
                block, usable, len(block), rows, columns, words, boundaries, widths, self._vectors
            )
            parts.append(
                RaggedArray(words[: boundaries[-1]].view(np.uint8), boundaries.view(np.uint8), widths)
            )
        return _joined(parts, "<u8")

    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        choices, centres, maxima = (
            np.empty(values.columns, kind) for kind in (np.uint8, np.uint16, np.uint16)
        )
        histograms = np.zeros((COMPACT_TABLES, TOKENS), np.uint32)
        _native.measure_lanes(
            values.data, values.rows, values.columns, choices, centres, maxima, histograms, self._vectors
        )
        return LaneStatistics(choices, centres.view(np.uint8), histograms, maxima)

    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Bytes, HostArray]:
        data, frames, lanes, _ = values
        room, lengths = self.host_buffer(lanes * COMPACT.stream_bound(frames)), np.empty(lanes, np.uint32)
        _native.encode_compact(
            tables, data, frames, lanes, statistics.choices, statistics.centres, room, lengths, self._vectors
        )
        return room[: lengths.sum()], lengths

    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode(_native.decode_streams, blocks, lanes, values)

    def decode_compact(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode(_native.decode_compact, blocks, lanes, values)

    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Bytes:
        totals, wanted = np.zeros(sum(block.frames for block in blocks), np.int64), fields.astype(np.uint32)
        for block, rows in _rows_of(blocks, totals):
            words, boundaries, widths = block_streams(block, 8)
            damaged = _native.add_sums(words, boundaries, widths, block.frames, wanted, rows, self._vectors)
            if damaged is not None:
                raise block.damage("spatial sum", damaged)
        return totals.view(np.uint8)

    def weighted_sums(self, values: DeviceMatrix, weights: NDArray[np.int16]) -> Bytes:
        totals = np.empty(values.rows * len(weights), np.int64)
        _native.weighted_sums(
            values.data, weights.ravel(), values.rows, values.columns, len(weights), totals, self._vectors
        )
        return totals.view(np.uint8)

    def total_lanes(self, values: DeviceMatrix, totals: Bytes) -> None:
        # 65,536 rows of uint16 fit uint32, which NumPy adds twice as fast as int64.
        for row in range(0, values.rows, 65536):
            totals.view(np.int64)[:] += as_array(values)[row : row + 65536].sum(0, np.uint32)

    def _decode(
        self,
        decode: Callable[..., int | None],
        blocks: Sequence[Block],
        lanes: Indices | None,
        values: DeviceMatrix,
    ) -> None:
        wanted = (
            np.arange(blocks[0].stream_count, dtype=np.uint32) if lanes is None else lanes.astype(np.uint32)
        )
        for block, rows in _rows_of(blocks, as_array(values)):
            table = rans_tables() if block.table is None else block.table
            if (
                damaged := decode(table, *block_streams(block, 4), block.frames, wanted, rows, self._vectors)
            ) is not None:
                raise block.damage("stream", damaged)


def as_array(matrix: DeviceMatrix) -> HostArray:
    array: HostArray = matrix.data.view(f"u{matrix.itemsize}").reshape(matrix.rows, matrix.columns)
    return array


def block_streams(block: Block, boundary_bytes: int) -> RaggedArray:
    """The chunk's data, with the boundaries and tags of this block alone."""
    first, stop = block.first_stream, block.first_stream + block.stream_count
    boundaries = block.arrays.boundaries[first * boundary_bytes : (stop + 1) * boundary_bytes]
    return RaggedArray(block.arrays.data, boundaries, block.arrays.tags[first:stop])


def _as_words(data: Bytes) -> HostArray:
    return data if data.size % 8 else data.view(np.uint64)


def _blocks_of(values: DeviceMatrix) -> list[HostArray]:
    return [as_array(values)[row : row + BLOCK_FRAMES] for row in range(0, values.rows, BLOCK_FRAMES)]


def _rows_of(blocks: Sequence[Block], output: HostArray) -> Iterator[tuple[Block, HostArray]]:
    row = 0
    for block in blocks:
        yield block, output[row : row + block.frames]
        row += block.frames


def _joined(parts: Sequence[RaggedArray], boundary: str) -> RaggedArray:
    if len(parts) == 1:
        return parts[0]
    data, boundaries, tags = zip(*parts, strict=True)
    return RaggedArray(*map(np.concatenate, (data, join_boundaries(boundaries, boundary), tags)))
