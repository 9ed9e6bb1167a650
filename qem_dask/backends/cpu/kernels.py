"""The CPU's kernels, as calls of the C code in kernels/cpu. A buffer is a NumPy array of bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask import _native
from qem_dask.backends.cpu.reductions import CpuReductions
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


class CpuKernels(CpuReductions, Kernels):
    """The steps of `Kernels`, which documents each, on one core."""

    is_gpu = False
    batch_counts = 512 * 192 * 192

    def __init__(self, name: str) -> None:
        self.name = name
        self._simd_level = _native.best_vectors() if name == "cpu" else 0  # 0 is the portable code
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
            packed.data, packed.starts, packed.sizes, packed.rows, *layout, counts.data, self._simd_level
        )
        if damaged is not None:
            raise packed.damage(damaged)

    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        result = self.new_matrix(matrix.rows, matrix.columns, itemsize)
        source, target = as_array(matrix), as_array(result)
        if (matrix.itemsize, itemsize) == (4, 2):
            markers = np.zeros(matrix.columns, np.uint32) if markers is None else markers
            if _native.narrow_counts(source, markers, target, self._simd_level) is not None:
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
        part = as_array(matrix)
        if rows is not None:
            part = part[rows]
        if columns is not None:
            part = part.take(columns, axis=1)
        as_array(into)[... if places is None else as_slice(places)] = part

    def same_bytes(self, pairs: Sequence[tuple[Bytes, Bytes]]) -> bool:
        return all(
            left.size == right.size and np.array_equal(_as_words(left), _as_words(right))
            for left, right in pairs
        )

    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        blocks = _blocks_of(values)
        lanes = values.columns
        parts = []
        maxima = np.empty((len(blocks), lanes), np.uint16)
        for block, highest in zip(blocks, maxima, strict=True):
            room = self.host_buffer(block.nbytes)
            boundaries = np.empty(lanes + 1, np.uint32)
            models = np.empty(lanes, np.uint8)
            _native.encode_streams(
                rans_tables(), block, len(block), lanes, room, boundaries, models, highest, self._simd_level
            )
            parts.append(RaggedArray(room[: boundaries[-1]], boundaries.view(np.uint8), models))
        streams = _joined(parts, "<u4")
        if valid is None:
            return [streams], maxima
        return [streams, self.encode_sums(values, valid)], maxima

    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        rows, columns = valid.shape
        fields = field_count(valid.shape)
        usable = valid * np.uint16(0xFFFF)
        parts = []
        for block in _blocks_of(values):
            words = np.empty(len(block) * fields, np.uint32)
            boundaries = np.empty(fields + 1, np.uint64)
            widths = np.empty(fields, np.uint8)
            _native.encode_sums(
                block, usable, len(block), rows, columns, words, boundaries, widths, self._simd_level
            )
            parts.append(
                RaggedArray(words[: boundaries[-1]].view(np.uint8), boundaries.view(np.uint8), widths)
            )
        return _joined(parts, "<u8")

    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        data, frames, lanes, _ = values
        choices = np.empty(lanes, np.uint8)
        centres = np.empty(lanes, np.uint16)
        maxima = np.empty(lanes, np.uint16)
        histograms = np.zeros((COMPACT_TABLES, TOKENS), np.uint32)
        _native.measure_lanes(data, frames, lanes, choices, centres, maxima, histograms, self._simd_level)
        return LaneStatistics(choices, centres.view(np.uint8), histograms, maxima)

    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Bytes, HostArray]:
        data, frames, lanes, _ = values
        room = self.host_buffer(lanes * COMPACT.stream_bound(frames))
        lengths = np.empty(lanes, np.uint32)
        _native.encode_compact(
            tables,
            data,
            frames,
            lanes,
            statistics.choices,
            statistics.centres,
            room,
            lengths,
            self._simd_level,
        )
        return room[: lengths.sum()], lengths

    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode(_native.decode_streams, blocks, lanes, values)

    def decode_compact(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode(_native.decode_compact, blocks, lanes, values)

    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Bytes:
        totals = np.zeros(sum(block.frames for block in blocks), np.int64)
        wanted = fields.astype(np.uint32)
        for block, rows in _rows_of(blocks, totals):
            words, boundaries, widths = block_streams(block, 8)
            damaged = _native.add_sums(
                words, boundaries, widths, block.frames, wanted, rows, self._simd_level
            )
            if damaged is not None:
                raise block.damage("spatial sum", damaged)
        return totals.view(np.uint8)

    def weighted_sums(self, values: DeviceMatrix, weights: NDArray[np.int16]) -> Bytes:
        totals = np.empty(values.rows * len(weights), np.int64)
        _native.weighted_sums(
            values.data, weights.ravel(), values.rows, values.columns, len(weights), totals, self._simd_level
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
        if lanes is None:
            wanted = np.arange(blocks[0].stream_count, dtype=np.uint32)
        else:
            wanted = lanes.astype(np.uint32)
        for block, rows in _rows_of(blocks, as_array(values)):
            table = rans_tables() if block.table is None else block.table
            damaged = decode(table, *block_streams(block, 4), block.frames, wanted, rows, self._simd_level)
            if damaged is not None:
                raise block.damage("stream", damaged)


def unpack_on_host(kernels: Kernels, packed: PackedFrames, counts: DeviceMatrix) -> None:
    """Do a GPU's `unpack` on the CPU, and upload the result. No detector writes blocks that need this."""
    host = CpuKernels("cpu")
    dense = host.new_matrix(packed.rows.size, counts.columns, counts.itemsize)
    host.unpack(packed._replace(rows=np.arange(dense.rows)), dense)
    kernels.take(dense._replace(data=kernels.upload(dense.data)), None, None, counts, packed.rows)


def as_array(matrix: DeviceMatrix) -> HostArray:
    """View a matrix in host memory as a NumPy array of unsigned numbers."""
    array: HostArray = matrix.data.view(f"u{matrix.itemsize}").reshape(matrix.rows, matrix.columns)
    return array


def block_streams(block: Block, boundary_bytes: int) -> RaggedArray:
    """Return the chunk's data, with the boundaries and tags of this block alone."""
    first = block.first_stream
    stop = first + block.stream_count
    boundaries = block.arrays.boundaries[first * boundary_bytes : (stop + 1) * boundary_bytes]
    return RaggedArray(block.arrays.data, boundaries, block.arrays.tags[first:stop])


def _as_words(data: Bytes) -> HostArray:
    """View bytes as uint64 if their size allows, since NumPy compares those faster."""
    return data if data.size % 8 else data.view(np.uint64)


def _blocks_of(values: DeviceMatrix) -> list[HostArray]:
    return [as_array(values)[row : row + BLOCK_FRAMES] for row in range(0, values.rows, BLOCK_FRAMES)]


def _rows_of(blocks: Sequence[Block], output: HostArray) -> Iterator[tuple[Block, HostArray]]:
    """Pair each block with its rows of `output`."""
    row = 0
    for block in blocks:
        yield block, output[row : row + block.frames]
        row += block.frames


def _joined(parts: Sequence[RaggedArray], boundary: str) -> RaggedArray:
    """Concatenate ragged arrays whose boundaries have the type `boundary`."""
    if len(parts) == 1:
        return parts[0]
    data, boundaries, tags = zip(*parts, strict=True)
    return RaggedArray(*map(np.concatenate, (data, join_boundaries(boundaries, boundary), tags)))
