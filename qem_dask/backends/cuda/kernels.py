"""The kernels of an NVIDIA GPU, as launches of the CUDA code in kernels/cuda."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from qem_dask.backends.cpu.kernels import unpack_on_host
from qem_dask.backends.cuda.mask_images import CudaMaskImages
from qem_dask.backends.cuda.work_queue import DeviceBytes, Uint64
from qem_dask.codecs.base import field_count, tile_grid
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.constants import (
    BLOCK_FRAMES,
    COMPACT_TABLES,
    FRAMES_PER_THREAD,
    LARGE_TILE,
    LZ4_SHORTEST_SEQUENCE,
    MEASURE_THREADS,
    PREFIX_SUM_THREADS,
    TABLE_SLOTS,
    TOKENS,
    WARP,
)
from qem_dask.codecs.kernels import (
    Block,
    Buffer,
    DeviceMatrix,
    DoesNotFitError,
    Kernels,
    LaneStatistics,
    PackedFrames,
    RaggedArray,
)
from qem_dask.codecs.standard import rans_tables
from qem_dask.codecs.steps import Steps, ValueType
from qem_dask.util.memory import KIB, HostArray, Indices, Mask, rounded_size

_SHARED_BYTES = 48 * KIB  # what every GPU gives a thread block without being asked
_UNPACK_WARPS = 4
_TABLE_ENTRY_BYTES = 3 * 8
_ENCODE_THREADS = 256
_SLOT_SLACK = 64  # try_rans may write this far past the raw length

# Packs streams together. Call it once the queue has finished: the host must know their total length.
_Completion = Callable[[], RaggedArray]


class CudaKernels(CudaMaskImages, Kernels):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._tables = self.constant(rans_tables())

    def unpack(self, packed: PackedFrames, counts: DeviceMatrix) -> None:
        if _plane_room(packed.block_bytes, counts.columns * counts.itemsize) > _SHARED_BYTES:
            unpack_on_host(self, packed, counts)
            return
        stored, table = self.upload(packed.data), self.upload(_chunk_table([packed]))
        self._start_unpacking(stored, table, packed.block_bytes, counts, self.fault(packed.damage))

    def packed_lanes(
        self,
        pieces: Sequence[PackedFrames],
        pixels: int,
        itemsize: int,
        lanes: int,
        markers: HostArray | None,
    ) -> DeviceMatrix | None:
        """Unpack the frames on memory that the queue keeps, so that it can repeat this and their encoding."""
        block_bytes, *others = {piece.block_bytes for piece in pieces}
        if others or itemsize == 8 or _plane_room(block_bytes, pixels * itemsize) > _SHARED_BYTES:
            return None
        edges = list(accumulate((piece.data.size for piece in pieces), initial=0))
        chunks, frames = _chunk_table(pieces), sum(piece.rows.size for piece in pieces)
        sizes = (rounded_size(edges[-1]), chunks.nbytes)
        stored, table = self.queue.repeatable(("allocate", sizes), lambda: [*map(self.empty, sizes)])
        for piece, (start, stop) in zip(pieces, pairwise(edges), strict=True):
            self.queue.copy(stored[start:stop], piece.data)
        self.queue.copy(table, chunks)
        fault = self.fault(partial(_damage_in, pieces))

        def unpack() -> DeviceMatrix:
            counts = self.new_matrix(frames, pixels, itemsize)
            self._start_unpacking(stored, table, block_bytes, counts, fault)
            return (
                counts.as_items_of(2) if pixels * itemsize == 2 * lanes else self.recast(counts, 2, markers)
            )

        key = ("unpack", block_bytes, pixels, itemsize, lanes, _as_key(markers))
        return self.queue.repeatable(key, unpack)

    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        result = self.new_matrix(matrix.rows, matrix.columns, itemsize)
        job = (
            matrix.data,
            self.upload_optional(markers),
            matrix.rows,
            matrix.columns,
            result.data,
            self.fault(DoesNotFitError),
        )
        self.launch(
            f"recast_{matrix.itemsize}_{itemsize}",
            matrix.columns,
            *job,
            y=-(-matrix.rows // FRAMES_PER_THREAD),
        )
        return result

    def take(
        self,
        matrix: DeviceMatrix,
        rows: Indices | None,
        columns: Indices | None,
        into: DeviceMatrix,
        places: Indices | None = None,
    ) -> None:
        if columns is None and not (matrix.columns * matrix.itemsize | matrix.data.ptr | into.data.ptr) % 8:
            matrix, into = matrix.as_items_of(8), into.as_items_of(8)
        items = (matrix.rows if rows is None else rows.size) * into.columns
        indices = map(self.upload_optional, (rows, columns, places))
        job = (matrix.data, matrix.columns, *indices, into.data, into.columns, Uint64(items))
        self.launch(f"take_{matrix.itemsize}", items, *job)

    def same_bytes(self, pairs: Sequence[tuple[DeviceBytes, DeviceBytes]]) -> bool:
        if any(left.size != right.size for left, right in pairs):
            return False
        differences: list[int] = []
        word = self.queue.word(differences.append)
        for left, right in pairs:
            self.launch("compare_bytes", -(-left.size // 16), left, right, Uint64(left.size), word)
        self.queue.finish()
        return not differences

    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        def start() -> tuple[list[_Completion], DeviceBytes]:
            streams, maxima = self._start_streams(values)
            return [streams] if valid is None else [streams, self._start_sums(values, valid)], maxima

        key = ("encode", values.data.ptr, values.rows, values.columns, _as_key(valid))
        completions, maxima = self.queue.repeatable(key, start)
        highest = self.download(maxima).view(np.uint16).reshape(-1, values.columns)
        return [complete() for complete in completions], highest

    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        complete = self._start_sums(values, valid)
        self.queue.finish()
        return complete()

    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        data, frames, lanes, _ = values
        choices, centres, maxima = self.empty(lanes), self.empty(2 * lanes), self.empty(2 * lanes)
        histograms = self.upload(np.zeros((COMPACT_TABLES, TOKENS), np.uint32))
        job = (data, frames, lanes, choices, centres, maxima, histograms)
        self.launch("measure_lanes", lanes, *job, block=MEASURE_THREADS)
        highest = self.download_later(maxima).view(np.uint16)
        counted = self.download(histograms).view(np.uint32).reshape(COMPACT_TABLES, TOKENS)
        return LaneStatistics(choices, centres, counted, highest)

    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Buffer, HostArray]:
        data, frames, lanes, _ = values
        slot_bytes = COMPACT.stream_bound(frames)
        slots = self.empty(lanes * slot_bytes)
        lengths = self.empty(4 * lanes)
        job = (data, frames, lanes, statistics.choices, statistics.centres, slots, slot_bytes, lengths)
        self.launch("encode_compact", lanes, self.upload(tables), *job, block=64)
        gather = self._start_gathering(slots, lengths, statistics.choices)
        on_host = self.download(lengths).view(np.uint32)
        return gather().data, on_host

    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self.launch_on_streams("decode_streams", self.place(blocks), self.upload_lanes(lanes), values.data)

    def decode_compact(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        tables = self.upload(np.array([block.table.ptr for block in blocks], np.uint64))
        slots = self.empty(len(blocks) * COMPACT_TABLES * TABLE_SLOTS)
        self.launch("expand_tables", COMPACT_TABLES * WARP, tables, slots, y=len(blocks))
        wanted = self.upload_optional(None if lanes is None else lanes.astype(np.uint32))
        placed = self.place(blocks)
        job = (tables, slots, *placed.arguments, wanted, values.columns, values.data)
        self.launch(
            "decode_compact", values.columns, *job, self.block_fault(blocks), y=len(blocks), block=128
        )

    def find_misfits(self, values: DeviceMatrix, value_type: ValueType) -> HostArray:
        misfits = self.zeros(4 * values.as_items_of(value_type.item_bytes).columns)
        self._launch_on_pixels("find_misfits", values, value_type, values.data, misfits)
        return self.download(misfits).view(np.uint32)

    def find_units(self, values: DeviceMatrix, steps: Steps) -> HostArray:
        pixels = steps.numbers.size
        units = self.zeros(8 * pixels)
        job = (*steps.type, values.rows, pixels, self.upload(steps.numbers), values.data, units)
        self.launch("find_units", pixels, *job)
        return self.download(units).view(np.uint64)

    def take_steps(self, values: DeviceMatrix, steps: Steps, units: HostArray) -> DeviceMatrix:
        lanes = self.new_matrix(values.rows, steps.lanes)
        layout = (self.upload(steps.numbers), self.upload(steps.edges), self.upload(units))
        self._launch_on_pixels("take_steps", values, steps.type, *layout, values.data, lanes.data)
        return lanes

    def undo_steps(self, lanes: DeviceMatrix, steps: Steps, values: DeviceMatrix) -> None:
        layout = (self.upload(steps.numbers), self.upload(steps.edges))
        self._launch_on_pixels("undo_steps", values, steps.type, *layout, values.data, lanes.data)

    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Buffer:
        placed = self.place(blocks, of_sums=True)
        totals = self.zeros(8 * placed.rows)
        self.add_fields(placed, self.upload_indices(fields), totals)
        return totals

    def _launch_on_pixels(
        self, kernel: str, values: DeviceMatrix, value_type: ValueType, *buffers: DeviceBytes
    ) -> None:
        """Queue a kernel of steps.cu."""
        pixels = values.as_items_of(value_type.item_bytes).columns
        job = (*value_type, values.rows, pixels, *buffers)
        self.launch(kernel, pixels, *job, y=-(-values.rows // FRAMES_PER_THREAD))

    def _start_unpacking(
        self, stored: DeviceBytes, table: DeviceBytes, block_bytes: int, counts: DeviceMatrix, fault: Uint64
    ) -> None:
        """Queue the decompression of the chunks that a `_chunk_table` lists."""
        count, frame_bytes = table.size // _TABLE_ENTRY_BYTES, counts.columns * counts.itemsize
        shuffled_bytes = frame_bytes - frame_bytes % (8 * counts.itemsize)
        blocks = -(-shuffled_bytes // block_bytes)
        starts = self.empty(4 * count * blocks)
        job = (stored, table, count, frame_bytes, block_bytes, counts.itemsize, starts, counts.data, fault)
        self.launch("locate_blocks", count, *job, block=WARP)
        sequences = (self.empty(4 * (stored.size // LZ4_SHORTEST_SEQUENCE + 1)), self.empty(starts.size))
        self.launch("locate_sequences", count * blocks, *job, *sequences, block=2 * WARP)
        plane_room = _plane_room(block_bytes, frame_bytes)
        warps = min(_UNPACK_WARPS, _SHARED_BYTES // plane_room)
        shape = {"block": warps * WARP, "shared": warps * plane_room}
        self.launch("unpack_blocks", count * blocks * WARP, *job, *sequences, plane_room, **shape)

    def _start_streams(self, values: DeviceMatrix) -> tuple[_Completion, DeviceBytes]:
        """Queue the encoding of standard streams. Also return where their maxima will be."""
        data, frames, lanes, _ = values
        blocks = -(-frames // BLOCK_FRAMES)
        streams = blocks * lanes
        slot_bytes = 4 * -(-min(frames, BLOCK_FRAMES) // 2) + _SLOT_SLACK  # whole words
        slots, lengths, models, maxima = (self.empty(streams * size) for size in (slot_bytes, 4, 1, 2))
        job = (self._tables, data, frames, lanes, slots, slot_bytes, lengths, models, maxima)
        self.launch("encode_streams", lanes, *job, y=blocks, block=_ENCODE_THREADS)
        return self._start_gathering(slots, lengths, models), maxima

    def _start_gathering(self, slots: DeviceBytes, lengths: DeviceBytes, tags: DeviceBytes) -> _Completion:
        """Queue the prefix sum of the lengths of streams that lie at the ends of slots."""
        streams = tags.size
        boundaries, total = self._accumulate(lengths, 4)

        def complete() -> RaggedArray:
            payload = self.empty(total.pop())
            job = (slots, slots.size // streams, boundaries, streams, payload)
            self.launch("gather_streams", streams * WARP, *job)
            return RaggedArray(payload, boundaries, tags)

        return complete

    def _start_sums(self, values: DeviceMatrix, valid: Mask) -> _Completion:
        """Queue the summing of tiles, and the measuring of their packed lengths."""
        frames = values.rows
        fields = field_count(valid.shape)
        streams = -(-frames // BLOCK_FRAMES) * fields
        down, across = tile_grid(valid.shape, LARGE_TILE)
        sums, widths, lengths = (self.empty(streams * size) for size in (4 * BLOCK_FRAMES, 1, 4))
        job = (values.data, self.upload(valid), frames, *valid.shape, sums)
        self.launch("sum_tiles", frames * down * across * WARP, *job)
        self.launch("measure_sums", streams * WARP, sums, frames, fields, streams, widths, lengths)
        boundaries, total = self._accumulate(lengths, 8)

        def complete() -> RaggedArray:
            words = self.empty(4 * total.pop())
            self.launch("pack_sums", streams * WARP, sums, frames, fields, streams, widths, boundaries, words)
            return RaggedArray(words, boundaries, widths)

        return complete

    def _accumulate(self, lengths: DeviceBytes, boundary_bytes: int) -> tuple[DeviceBytes, list[int]]:
        """Queue a prefix sum of uint32 lengths.

        Returns the boundaries, and a list that gains their total when the queue finishes.
        """
        boundaries = self.empty((lengths.size // 4 + 1) * boundary_bytes)
        total: list[int] = []
        job = (lengths, lengths.size // 4, boundaries, self.queue.word(total.append))
        self.launch(f"accumulate_u{8 * boundary_bytes}", PREFIX_SUM_THREADS, *job, block=PREFIX_SUM_THREADS)
        return boundaries, total


def _plane_room(block_bytes: int, frame_bytes: int) -> int:
    """Return the shared memory in which a warp decompresses a block."""
    return -(-min(block_bytes, frame_bytes) // 16) * 16


def _chunk_table(pieces: Sequence[PackedFrames]) -> Indices:
    """List every chunk's start, then every size, then every row, for pieces that lie one after another."""
    starts, offset = [], 0
    for piece in pieces:
        starts.append(piece.starts + offset if offset else piece.starts)  # adding releases the GIL
        offset += piece.data.size
    columns = [*starts, *(piece.sizes for piece in pieces), *(piece.rows for piece in pieces)]
    return np.frombuffer(b"".join(column.tobytes() for column in columns), np.int64)


def _damage_in(pieces: Sequence[PackedFrames], index: int) -> Exception:
    """Return the error for a chunk of a `_chunk_table`."""
    for piece in pieces:
        if index < piece.rows.size:
            break
        index -= piece.rows.size
    return piece.damage(index)


def _as_key(array: HostArray | None) -> Hashable:
    return None if array is None else (array.shape, array.tobytes())
