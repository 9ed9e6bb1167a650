"""The kernels of a WebGPU adapter, as dispatches of the shaders in kernels/webgpu."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import wgpu

from qem_dask.backends.cpu.kernels import CpuKernels, unpack_on_host
from qem_dask.backends.webgpu.device import as_words
from qem_dask.backends.webgpu.gpu import BoundRange, BufferSlice
from qem_dask.backends.webgpu.reductions import WebGpuReductions
from qem_dask.backends.webgpu.work_queue import Listener
from qem_dask.codecs.base import field_count, tile_grid
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.constants import (
    BLOCK_FRAMES,
    BLOCK_RECORD_WORDS,
    CODE_LENGTH_MASK,
    COMPACT_TABLES,
    SMALL_TILE,
    TOKENS,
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
from qem_dask.util.memory import KIB, HostArray, Indices, Mask

# These keep the loops of each thread short (see common.wgsl).
_LARGEST_LZ4_BLOCK = 32 * KIB
_MOST_LZ4_BLOCKS = 2**14
_FIELDS_AT_ONCE = 2**14
_WORDS_AT_ONCE = 8

_SLOT_SLACK = 20  # try_rans may write this far past the raw length
_BLOCK_RECORD = struct.Struct(f"<{BLOCK_RECORD_WORDS}I")  # Block in blocks.wgsl

# Packs streams together. Call it once the queue has finished: the host must know their total length.
_Completion = Callable[[], RaggedArray]


class WebGpuKernels(WebGpuReductions, Kernels):
    def __init__(self, device: wgpu.GPUDevice) -> None:
        super().__init__(device)
        self._tables = self.persistent_buffer(rans_tables().size)
        with self.working():
            self.copy([(self._tables, rans_tables())])

    def unpack(self, packed: PackedFrames, counts: DeviceMatrix) -> None:
        chunks = packed.rows.size
        frame_bytes = counts.columns * counts.itemsize
        group_bytes = 8 * counts.itemsize  # bitshuffle works on groups of eight counts
        shuffled_bytes = frame_bytes - frame_bytes % group_bytes
        blocks = -(-shuffled_bytes // packed.block_bytes)
        if shuffled_bytes < frame_bytes:  # the remainder counts as one more block
            blocks += 1
        longest = min(packed.block_bytes, frame_bytes)
        if longest > _LARGEST_LZ4_BLOCK or blocks > _MOST_LZ4_BLOCKS:
            unpack_on_host(self, packed, counts)
            return
        # Room for every row, so that one buffer serves wherever a shard ends.
        planes = self.empty(counts.rows * _padded(frame_bytes))[: chunks * _padded(frame_bytes)]
        words = planes.size // 4
        self.queue.launch("clear", -(-words // _WORDS_AT_ONCE), _WORDS_AT_ONCE, cleared=planes, words=words)
        layout: dict[str, Any] = {
            "planes": planes,
            "frame_bytes": frame_bytes,
            "block_bytes": packed.block_bytes,
        }
        self.queue.launch(
            "decompress",
            threads=chunks * blocks,
            counts_each=longest // 2 + blocks,
            fault=_raising(packed.damage),
            stored=self.upload(packed.data),
            starts=as_words(packed.starts),
            sizes=as_words(packed.sizes),
            blocks=blocks,
            shuffled_bytes=shuffled_bytes,
            **layout,
        )
        with self._in_whole_words(counts, packed.rows) as (target, rows):
            self.queue.launch(
                "unshuffle",
                threads=chunks * -(-frame_bytes // group_bytes),
                counts_each=2,
                counts=target,
                rows=as_words(rows),
                itemsize=counts.itemsize,
                **layout,
            )

    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        result = self.new_matrix(matrix.rows, matrix.columns, itemsize)
        self.queue.launch(
            "recast",
            threads=_padded(result.data.size) // 4,
            counts_each=2,
            fault=_raising(DoesNotFitError),
            matrix=matrix.data,
            result=result.data,
            markers=markers,
            columns=matrix.columns,
            items=matrix.rows * matrix.columns,
            old_size=matrix.itemsize,
            new_size=itemsize,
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
        self.move_rows(matrix, into, matrix.rows if rows is None else rows.size, rows, columns, places)

    def same_bytes(self, pairs: Sequence[tuple[BufferSlice, BufferSlice]]) -> bool:
        if any(left.size != right.size for left, right in pairs):
            return False
        differences: list[int] = []
        for left, right in pairs:
            self.queue.launch(
                "compare",
                threads=-(-left.size // (4 * _WORDS_AT_ONCE)),
                counts_each=_WORDS_AT_ONCE,
                fault=differences.append,
                left=left,
                right=right,
                size=left.size,
            )
        self.queue.finish()
        return not differences

    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        data, frames, lanes, _ = values
        streams = -(-frames // BLOCK_FRAMES) * lanes
        longest = min(frames, BLOCK_FRAMES)
        slot_bytes = _padded(2 * longest + _SLOT_SLACK)
        slots, codes, maxima = (self.empty(streams * size) for size in (slot_bytes, 4, 4))
        self.queue.launch(
            "encode_streams",
            threads=streams,
            counts_each=longest,
            tables=self._tables,
            values=data,
            slots=slots,
            codes=codes,
            maxima=maxima,
            frames=frames,
            lanes=lanes,
            slot_bytes=slot_bytes,
        )
        completions = [self._start_gathering(slots, codes)]
        if valid is not None:
            completions.append(self._start_sums(values, valid))
        highest = self.download(maxima).view(np.uint32).reshape(-1, lanes)
        return [complete() for complete in completions], highest

    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        complete = self._start_sums(values, valid)
        self.queue.finish()
        return complete()

    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        """Measure the lanes. Here `centres` has a word for each choice, then each centre."""
        data, frames, lanes, _ = values
        statistics = self.empty(3 * 4 * lanes)
        histograms = self.upload(np.zeros((COMPACT_TABLES, TOKENS), np.uint32))
        self.queue.launch(
            "measure_lanes",
            threads=lanes,
            counts_each=frames,
            values=data,
            statistics=statistics,
            histograms=histograms,
            frames=frames,
        )
        choices = self.recast(DeviceMatrix(statistics, 1, lanes, 4), 1).data
        maxima = self.download_later(statistics[8 * lanes :]).view(np.uint32)
        counted = self.download(histograms).view(np.uint32).reshape(COMPACT_TABLES, TOKENS)
        return LaneStatistics(choices, statistics[: 8 * lanes], counted, maxima)

    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Buffer, HostArray]:
        data, frames, lanes, _ = values
        slot_bytes = _padded(COMPACT.stream_bound(frames))
        slots = self.empty(lanes * slot_bytes)
        codes = self.empty(4 * lanes)
        self.queue.launch(
            "encode_compact",
            threads=lanes,
            counts_each=frames,
            values=data,
            choices=statistics.centres,
            slots=slots,
            codes=codes,
            tables=tables,
            frames=frames,
            slot_bytes=slot_bytes,
        )
        gather = self._start_gathering(slots, codes)
        lengths = self.download(codes).view(np.uint32) & np.uint32(CODE_LENGTH_MASK)
        return gather().data, lengths

    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode("decode_streams", blocks, lanes, values)

    def decode_compact(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        self._decode("decode_compact", blocks, lanes, values)

    # The compact codec's steps are left to the host.

    def find_misfits(self, values: DeviceMatrix, value_type: ValueType) -> HostArray:
        return self._cpu.find_misfits(self._downloaded(values), value_type)

    def find_units(self, values: DeviceMatrix, steps: Steps) -> HostArray:
        return self._cpu.find_units(self._downloaded(values), steps)

    def take_steps(self, values: DeviceMatrix, steps: Steps, units: HostArray) -> DeviceMatrix:
        lanes = self._cpu.take_steps(self._downloaded(values), steps, units)
        return lanes._replace(data=self.upload(lanes.data))

    def undo_steps(self, lanes: DeviceMatrix, steps: Steps, values: DeviceMatrix) -> None:
        on_host = values._replace(data=self.host_buffer(values.data.size))
        self._cpu.undo_steps(self._downloaded(lanes), steps, on_host)
        self.copy([(values.data, on_host.data)])

    @cached_property
    def _cpu(self) -> CpuKernels:
        return CpuKernels("cpu")

    def _downloaded(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return matrix._replace(data=self.download(matrix.data))

    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Buffer:
        totals = self.empty(8 * sum([block.frames for block in blocks]))
        for group, placed in self._placed(blocks, boundary_bytes=8):
            for first in range(0, max(fields.size, 1), _FIELDS_AT_ONCE):
                some = fields[first : first + _FIELDS_AT_ONCE]
                fault = _block_fault(group, "spatial sum", some, some.size)
                self.queue.launch(
                    "total_fields",
                    threads=len(group) * BLOCK_FRAMES,
                    counts_each=some.size,
                    fault=fault,
                    totals=totals,
                    fields=as_words(some),
                    count=some.size,
                    continues=first > 0,
                    **placed,
                )
        return totals

    def _decode(
        self, shader: str, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        with self._in_whole_words(values) as (target, _):
            for group, placed in self._placed(blocks, boundary_bytes=4):
                fault = _block_fault(group, "stream", lanes, values.columns)
                self.queue.launch(
                    shader,
                    threads=len(group) * -(-values.columns // 2),
                    counts_each=2 * group[0].frames,
                    fault=fault,
                    values=target,
                    lanes=as_words(lanes),
                    columns=values.columns,
                    **placed,
                )

    def _start_gathering(self, slots: BufferSlice, codes: BufferSlice) -> _Completion:
        """Queue the prefix sum of the lengths of streams that lie at the ends of slots."""
        streams = codes.size // 4
        boundaries, models, total = self._accumulate(codes, 4)

        def complete() -> RaggedArray:
            payload = self.empty(int(total[0]))
            self.queue.launch(
                "gather_streams",
                threads=_padded(payload.size) // 4,
                counts_each=8,
                slots=slots,
                boundaries=boundaries,
                payload=payload,
                streams=streams,
                slot_bytes=slots.size // streams,
                size=payload.size,
            )
            return RaggedArray(payload, boundaries, models)

        return complete

    def _start_sums(self, values: DeviceMatrix, valid: Mask) -> _Completion:
        """Queue the summing of tiles, and the measuring of their packed lengths."""
        frames = values.rows
        fields = field_count(valid.shape)
        down, across = tile_grid(valid.shape, SMALL_TILE)
        streams = -(-frames // BLOCK_FRAMES) * fields
        launch = self.queue.launch
        table: dict[str, Any] = {"sums": self.empty(4 * frames * fields), "fields": fields}
        launch(
            "sum_small_tiles",
            threads=frames * down * across,
            counts_each=SMALL_TILE**2 // 4,
            values=values.data,
            valid=np.packbits(valid, axis=1, bitorder="little"),
            rows=valid.shape[0],
            columns=valid.shape[1],
            **table,
        )
        launch("sum_large_tiles", frames * (fields - down * across), 4, down=down, across=across, **table)
        codes = self.empty(4 * streams)
        launch("measure_sums", streams, BLOCK_FRAMES, codes=codes, frames=frames, **table)
        boundaries, widths, total = self._accumulate(codes, 8)

        def complete() -> RaggedArray:
            words = self.empty(4 * int(total[0]))
            packing: dict[str, Any] = {"boundaries": boundaries, "widths": widths, "words": words}
            launch("pack_sums", words.size // 4, 8, streams=streams, frames=frames, **packing, **table)
            return RaggedArray(words, boundaries, widths)

        return complete

    def _accumulate(
        self, codes: BufferSlice, boundary_bytes: int
    ) -> tuple[BufferSlice, BufferSlice, HostArray]:
        """Queue a prefix sum of the lengths in `codes`.

        Returns the streams' boundaries, their tags, and an array that receives their total when the queue
        finishes.
        """
        streams = codes.size // 4
        per_thread = _padded(math.isqrt(streams))
        threads = -(-streams // per_thread)
        boundaries = self.empty((streams + 1) * boundary_bytes)
        tags = self.empty(streams)
        job: dict[str, Any] = {
            "codes": codes,
            "subtotals": self.empty(4 * threads),
            "streams": streams,
            "per_thread": per_thread,
        }
        self.queue.launch("subtotal", threads, per_thread, **job)
        self.queue.launch(
            "accumulate",
            threads=threads,
            counts_each=per_thread,
            boundaries=boundaries,
            tags=tags,
            boundary_words=boundary_bytes // 4,
            **job,
        )
        return boundaries, tags, self.download_later(boundaries[-boundary_bytes:]).view(np.uint32)

    def _placed(
        self, blocks: Sequence[Block], boundary_bytes: int
    ) -> Iterator[tuple[Sequence[Block], dict[str, Any]]]:
        """Group the blocks that share their bindings. Yield each group with its shader arguments."""
        groups: defaultdict[tuple[BoundRange, ...], list[tuple[Block, int]]] = defaultdict(list)
        row = 0
        for block in blocks:
            if not block.record:
                block.record = self._record(block, boundary_bytes)
            groups[block.record[0]].append((block, row))
            row += block.frames
        for ranges, members in groups.items():
            group, first_rows = zip(*members, strict=True)
            names = ("data", "boundaries", "tags", "tables")  # as in blocks.wgsl and decode.wgsl
            arguments: dict[str, Any] = {
                name: bound.buffer_slice() for name, bound in zip(names, ranges, strict=True)
            }
            arguments["blocks"] = b"".join([block.record[1] for block in group])
            arguments["first_rows"] = struct.pack(f"<{len(group)}I", *first_rows)
            yield group, arguments

    def _record(self, block: Block, boundary_bytes: int) -> tuple[tuple[BoundRange, ...], bytes]:
        """Return the ranges to bind for a block, and its `Block` struct, which counts from their starts."""
        arrays = (*block.arrays, block.table or self._tables)
        ranges = tuple(array.bound_range() for array in arrays)
        data, boundaries, tags, table = (
            array.start - bound.start for array, bound in zip(arrays, ranges, strict=True)
        )
        boundaries += block.first_stream * boundary_bytes
        tags += block.first_stream
        return ranges, _BLOCK_RECORD.pack(data, boundaries, tags, table, block.arrays.data.size, block.frames)

    @contextmanager
    def _in_whole_words(
        self, matrix: DeviceMatrix, rows: Indices | None = None
    ) -> Iterator[tuple[BufferSlice, Indices | None]]:
        """Give a shader somewhere to write `rows` of a matrix, each starting on a word.

        Yields that memory and the row numbers in it. If the matrix is not aligned so, the memory is a
        padded copy, which is moved into the matrix afterwards.
        """
        row_bytes = matrix.columns * matrix.itemsize
        if not (row_bytes | matrix.data.start) % 4:
            yield matrix.data, rows
            return
        padded = self.new_matrix(matrix.rows if rows is None else rows.size, _padded(row_bytes), 1)
        yield padded.data, None
        self.move_rows(padded, matrix, padded.rows, places=rows)


def _padded(size: int) -> int:
    """Round a size up to whole words."""
    return size + -size % 4


def _raising(error: Callable[[int], Exception]) -> Listener:
    """Make a listener that raises the error for a reported item."""

    def fail(item: int) -> None:
        raise error(item)

    return fail


def _block_fault(blocks: Sequence[Block], kind: str, streams: Indices | None, count: int) -> Listener:
    """Make a listener for items of the form block * count + place in `streams`."""

    def damage(item: int) -> Exception:
        block, place = divmod(item, count)
        return blocks[block].damage(kind, place if streams is None else int(streams[place]))

    return _raising(damage)
