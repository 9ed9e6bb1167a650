"""The CPU's kernels, as calls of the C code in kernels/cpu. A buffer is a NumPy array of bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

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
from qem_dask.codecs.reductions import Counts, Streams, Weights
from qem_dask.codecs.standard import rans_tables
from qem_dask.codecs.steps import Steps, ValueType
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
    split_range,
)
from qem_dask.util.threads import usable_cores

# Below this the C library reuses freed memory by itself.
_WORTH_POOLING = MIB
_UNPACKED_AT_ONCE = 16 * MIB
_NOTHING = np.empty(0, np.uint8)
_DENSE, _PACKED, _STANDARD, _COMPACT = range(4)  # SourceKind, in kernels/cpu/kernels.h
_WEIGHTED, _SEGMENTS, _FRAMES, _FRAMES_WITH_SPREAD = range(4)  # ReductionKind, likewise
_FIND_MISFITS, _FIND_UNITS, _TAKE_STEPS, _UNDO_STEPS = range(4)  # StepsPass, likewise


class Source(NamedTuple):
    """Frames of lanes as the C kernels take them: dense, packed or coded. They read a stripe at a time."""

    kind: int
    frames: int
    lanes: int
    data: HostArray
    starts: HostArray = _NOTHING  # of each packed frame; or the boundaries of the streams
    sizes: HostArray = _NOTHING  # of each packed frame; or the tags of the streams
    of_lanes: HostArray = _NOTHING  # uint32: each lane's marker; or its stream, unless all are wanted
    tables: HostArray = _NOTHING
    frame_bytes: int = 0  # these three describe a packed frame
    block_bytes: int = 0
    element_bytes: int = 0


@dataclass(frozen=True)
class _PackedBuffer:
    """Stands for the bytes of a matrix whose frames are still packed. It is cut only between rows."""

    source: Source
    damage: Callable[[int], Exception]

    @property
    def size(self) -> int:
        return 2 * self.source.frames * self.source.lanes

    def __getitem__(self, part: slice, /) -> Self:
        source = self.source
        first, stop = part.start // (2 * source.lanes), part.stop // (2 * source.lanes)
        cut = source._replace(
            frames=stop - first, starts=source.starts[first:stop], sizes=source.sizes[first:stop]
        )
        return replace(self, source=cut, damage=lambda frame: self.damage(first + frame))


class _SumsRoom(NamedTuple):
    """Where the C kernels put the spatial sums of some frames. With no rows, they make none."""

    rows: int = 0
    columns: int = 0
    usable: HostArray = _NOTHING
    words: HostArray = _NOTHING
    boundaries: HostArray = _NOTHING
    widths: HostArray = _NOTHING

    def filled(self) -> RaggedArray:
        return RaggedArray(
            self.words[: 4 * int(self.boundaries[-1])], self.boundaries.view(np.uint8), self.widths
        )


class CpuKernels(Kernels):
    """The steps of `Kernels`, which documents each, on one core."""

    is_gpu = False
    batch_counts = 512 * 192 * 192

    def __init__(self, name: str, simd_level: int | None = None) -> None:
        """Use the best instruction set under the name "cpu", and else the portable code, whose level is 0."""
        self.name = name
        usual_level = _native.best_vectors() if name == "cpu" else 0
        self._simd_level = usual_level if simd_level is None else simd_level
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
            _native.free_workspaces()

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

    def packed_lanes(
        self,
        pieces: Sequence[PackedFrames],
        pixels: int,
        itemsize: int,
        lanes: int,
        markers: HostArray | None,
    ) -> DeviceMatrix | None:
        packed, *others = pieces
        if others or (itemsize == 8 and lanes < 4 * pixels) or not isinstance(as_slice(packed.rows), slice):
            return None
        if markers is None:
            markers = np.zeros(pixels, np.uint32) if (itemsize, lanes) == (4, pixels) else _NOTHING
        arrays = (packed.data, packed.starts, packed.sizes, markers, _NOTHING)
        source = Source(
            _PACKED, packed.rows.size, lanes, *arrays, pixels * itemsize, packed.block_bytes, itemsize
        )
        return DeviceMatrix(_PackedBuffer(source, packed.damage), source.frames, lanes)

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
        if isinstance(matrix.data, _PackedBuffer):
            assert rows is None and places is None  # noqa: PT018
            for some in split_range(range(matrix.rows), _UNPACKED_AT_ONCE // (2 * matrix.columns) + 1):
                share, dense = slice(some.start, some.stop), self.new_matrix(len(some), matrix.columns)
                self._run(_native.decode_lanes, matrix.part(share), dense.data)
                self.take(dense, None, columns, into.part(share))
            return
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
        maxima = np.empty((-(-values.rows // BLOCK_FRAMES), values.columns), np.uint16)
        payload = self.host_buffer(2 * values.rows * values.columns)
        boundaries = self.host_buffer(4 * (maxima.size + 1))
        models = plain_bytes(maxima.size)
        sums = self._room_for_sums(values.rows, valid)
        self._run(_native.encode_streams, values, rans_tables(), payload, boundaries, models, maxima, sums)
        streams = RaggedArray(payload[: boundaries.view(np.uint32)[-1]], boundaries, models)
        return [streams] if valid is None else [streams, sums.filled()], maxima

    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        sums = self._room_for_sums(values.rows, valid)
        self._run(_native.encode_sums, values, sums)
        return sums.filled()

    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        choices = np.empty(values.columns, np.uint8)
        centres = np.empty(values.columns, np.uint16)
        maxima = np.empty(values.columns, np.uint16)
        histograms = np.zeros((COMPACT_TABLES, TOKENS), np.uint32)
        self._run(_native.measure_lanes, values, choices, centres, maxima, histograms)
        return LaneStatistics(choices, centres.view(np.uint8), histograms, maxima)

    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Bytes, HostArray]:
        room = self.host_buffer(values.columns * COMPACT.stream_bound(values.rows))
        lengths = np.empty(values.columns, np.uint32)
        self._run(
            _native.encode_compact, values, tables, statistics.choices, statistics.centres, room, lengths
        )
        return room[: lengths.sum()], lengths

    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        wanted = None if lanes is None else lanes.astype(np.uint32)
        for block, rows in _rows_of(blocks, as_array(values)):
            self._run(_native.decode_lanes, _Coded(block, wanted), rows)

    decode_compact = decode_streams

    def find_misfits(self, values: DeviceMatrix, value_type: ValueType) -> HostArray:
        misfits = np.zeros(values.as_items_of(value_type.item_bytes).columns, np.uint32)
        self._run_steps(_FIND_MISFITS, value_type, values, misfits, _NOTHING, _NOTHING)
        return misfits

    def find_units(self, values: DeviceMatrix, steps: Steps) -> HostArray:
        units = np.zeros(steps.numbers.size, np.uint64)
        self._run_steps(_FIND_UNITS, steps.type, values, steps.numbers, units, _NOTHING)
        return units

    def take_steps(self, values: DeviceMatrix, steps: Steps, units: HostArray) -> DeviceMatrix:
        lanes = self.new_matrix(values.rows, steps.lanes)
        self._run_steps(_TAKE_STEPS, steps.type, values, steps.numbers, units, lanes.data)
        return lanes

    def undo_steps(self, lanes: DeviceMatrix, steps: Steps, values: DeviceMatrix) -> None:
        self._run_steps(_UNDO_STEPS, steps.type, values, steps.numbers, _NOTHING, lanes.data)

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

    def sum_weighted(self, counts: Counts, weights: Weights, start: Any = None) -> HostArray:
        rows = np.ascontiguousarray(weights.rows)
        totals = _zeros_for(counts, len(rows), counts.frames)
        if start is not None:
            totals[...] = start.view(np.int64).reshape(totals.shape)
        return self._reduce(counts, _WEIGHTED, rows, len(rows), totals)

    def sum_segments(self, counts: Counts, edges: Indices) -> HostArray:
        totals = _zeros_for(counts, counts.frames, len(edges) - 1)
        return self._reduce(counts, _SEGMENTS, np.ascontiguousarray(edges, np.int64), len(edges) - 1, totals)

    def sum_frames(self, counts: Counts, spread: bool, origin: HostArray | None = None) -> HostArray:
        kind = _FRAMES_WITH_SPREAD if spread else _FRAMES
        if counts.dtype.kind != "f":
            rows = counts.lanes_per_pixel * (3 if spread else 1)
            return self._reduce(counts, kind, _NOTHING, 0, np.zeros((rows, counts.pixels), np.uint64))
        totals = np.zeros((4 if spread else 2, counts.pixels))
        totals[3:] = -np.inf
        origin = np.zeros(counts.pixels) if origin is None else np.ascontiguousarray(origin, np.float64)
        return self._reduce(counts, kind, origin, 0, totals)

    def _reduce(
        self, counts: Counts, kind: int, operand: HostArray, results: int, totals: HostArray
    ) -> HostArray:
        """Add each batch's share of a sum to `totals`, and return those."""
        summed = (counts.dtype.kind, counts.dtype.itemsize, kind, operand, results)
        first = 0
        for batch in counts.batches:
            parts: Sequence[DeviceMatrix | _Coded]
            if isinstance(batch, Streams):
                wanted = None if batch.lanes is None else batch.lanes.astype(np.uint32)
                parts = [_Coded(block, wanted) for block in batch.blocks]
            else:
                parts = [batch]
            for part in parts:
                self._run(_native.reduce_counts, part, *summed, first, counts.frames, totals)
                first += part.rows
        return totals

    def _run_steps(
        self,
        steps_pass: int,
        value_type: ValueType,
        values: DeviceMatrix,
        of_pixels: HostArray,
        units: HostArray,
        lanes: Bytes,
    ) -> None:
        arrays = (values.data, of_pixels, units, lanes)
        _native.run_steps(steps_pass, value_type, values.rows, of_pixels.size, *arrays, self._simd_level)

    def _room_for_sums(self, frames: int, valid: Mask | None) -> _SumsRoom:
        if valid is None:
            return _SumsRoom()
        fields = field_count(valid.shape)
        streams = -(-frames // BLOCK_FRAMES) * fields
        arrays = self.host_buffer(4 * frames * fields), np.empty(streams + 1, np.uint64), plain_bytes(streams)
        return _SumsRoom(valid.shape[0], valid.shape[1], valid * np.uint16(0xFFFF), *arrays)

    def _run(
        self, kernel: Callable[..., int | None], lanes: "DeviceMatrix | _Coded", *arguments: Any
    ) -> None:
        """Call a C kernel that reads these lanes, and raise the error for whatever it finds wrong."""
        try:
            damaged = kernel(_source_of(lanes), *arguments, self._simd_level)
        except OverflowError:
            raise DoesNotFitError from None
        if damaged is not None:
            raise (
                lanes.block.damage("stream", damaged)
                if isinstance(lanes, _Coded)
                else lanes.data.damage(damaged)
            )


class _Coded(NamedTuple):
    """Some streams of a block, as uint32 numbers, or all."""

    block: Block
    wanted: HostArray | None = None

    @property
    def rows(self) -> int:
        return self.block.frames


def _source_of(lanes: DeviceMatrix | _Coded) -> Source:
    if isinstance(lanes, _Coded):
        block, wanted = lanes
        kind, tables = (_STANDARD, rans_tables()) if block.table is None else (_COMPACT, block.table)
        count, wanted = (block.stream_count, _NOTHING) if wanted is None else (wanted.size, wanted)
        return Source(kind, block.frames, count, *block_streams(block, 4), wanted, tables)
    if isinstance(lanes.data, _PackedBuffer):
        return lanes.data.source
    return Source(_DENSE, lanes.rows, lanes.columns, lanes.data)


def _zeros_for(counts: Counts, rows: int, columns: int) -> HostArray:
    """Make the totals of a sum over pixels: one table for floats, and one for each lane of whole counts."""
    if counts.dtype.kind == "f":
        return np.zeros((1, rows, columns))
    return np.zeros((counts.lanes_per_pixel, rows, columns), np.int64)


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


def _rows_of(blocks: Sequence[Block], output: HostArray) -> Iterator[tuple[Block, HostArray]]:
    """Pair each block with its rows of `output`."""
    row = 0
    for block in blocks:
        yield block, output[row : row + block.frames]
        row += block.frames
