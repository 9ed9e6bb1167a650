"""The backend protocol as launches of the kernels in kernels/cuda."""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate

import cupy
import numpy as np

from qem_dask.backends.base import Array, Block, DoesNotFitError, Encoded, LaneSurvey, Runs
from qem_dask.backends.cpu import CpuBackend
from qem_dask.backends.cuda.device import CudaDevice
from qem_dask.backends.cuda.work_queue import Word
from qem_dask.backends.tables import rans_tables
from qem_dask.format.encoding import Mask
from qem_dask.format.laws import LAW_SLOTS, LAWS, TOKENS, stream_bound
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.format.tiles import LARGE_TILE, field_count, tile_grid
from qem_dask.memory import KIB, HostArray
from qem_dask.sources.stored import PackedFrames

_WARP = 32
_SHARED_BYTES = 48 * KIB  # what every GPU gives a thread block without being asked
_UNPACK_WARPS = 4
_SCAN_THREADS = 1024  # as in boundaries.cu
_SURVEY_THREADS = 128  # as in compact.cu
_FRAMES_PER_THREAD, _FRAMES_PER_WARP = 64, 4  # as in counts.cu
_SLOT_SLACK = 64  # try_rans may run this far past the raw length
_BLOCK_RECORD = struct.Struct("<QQQII")  # StreamBlock and SumBlock

# Finishes runs whose lengths the host had to learn first.
_Completion = Callable[[], Runs]


class CudaBackend(CudaDevice):
    name = "cuda"
    batch_counts = 4096 * 192 * 192

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._tables = self.lasting_buffer(rans_tables().size)
        with self.working(0):
            self.copy([(self._tables, rans_tables())])

    def unpack(self, packed: PackedFrames, frames: Array) -> None:
        count, frame_bytes = packed.rows.size, frames.shape[1] * frames.itemsize
        plane_room = -(-min(packed.block_bytes, frame_bytes) // 16) * 16
        if plane_room > _SHARED_BYTES:
            self._unpack_on_host(packed, frames)
            return
        blocks = -(-(frame_bytes - frame_bytes % (8 * frames.itemsize)) // packed.block_bytes)
        columns = b"".join(column.tobytes() for column in (packed.starts, packed.sizes, packed.rows))
        table, starts = (
            self.upload(np.frombuffer(columns, np.int64)),
            self.empty((count * blocks,), np.uint32),
        )
        layout = (count, frame_bytes, packed.block_bytes, frames.itemsize)
        job = (self.upload(packed.data), table, *layout, starts, frames, self._fault(packed.damage))
        self.launch("locate_blocks", count, *job, block=_WARP)
        warps = min(_UNPACK_WARPS, _SHARED_BYTES // plane_room)
        threads = count * blocks * _WARP
        self.launch(
            "unpack_blocks", threads, *job, plane_room, block=warps * _WARP, shared=warps * plane_room
        )

    def narrow(self, frames: Array, markers: HostArray) -> Array:
        (count, pixels), values = frames.shape, self.empty(frames.shape, np.uint16)
        job = (frames, self.upload(markers), count, pixels, values, self._fault(DoesNotFitError))
        self.launch("narrow_counts", pixels, *job, y=-(-count // _FRAMES_PER_THREAD))
        return values

    def encode(self, values: Array, valid: Mask | None) -> Encoded:
        streams, peaks = self._start_streams(values)
        completions = [streams] if valid is None else [streams, self._start_sums(values, valid)]
        self.queue.finish()
        return Encoded([complete() for complete in completions], peaks)

    def encode_sums(self, values: Array, valid: Mask) -> Runs:
        complete = self._start_sums(values, valid)
        self.queue.finish()
        return complete()

    def survey_lanes(self, values: Array) -> LaneSurvey:
        frames, lanes = values.shape
        laws, centres, peaks = (self.empty((lanes,), dtype) for dtype in (np.uint8, np.uint16, np.uint16))
        histograms = self.upload(np.zeros((LAWS, TOKENS), np.uint32))
        job = (values, frames, lanes, laws, centres, peaks, histograms)
        self.launch("survey_lanes", lanes, *job, block=_SURVEY_THREADS)
        peaks = self.download_later(peaks)
        return LaneSurvey(laws, centres, self.download(histograms), peaks)

    def encode_compact(
        self, values: Array, survey: LaneSurvey, law_table: HostArray
    ) -> tuple[Array, HostArray]:
        (frames, lanes), slot_bytes = values.shape, stream_bound(len(values))
        slots, lengths = self.empty((lanes * slot_bytes,), np.uint8), self.empty((lanes,), np.uint32)
        job = (
            self.upload(law_table),
            values,
            frames,
            lanes,
            survey.laws,
            survey.centres,
            slots,
            slot_bytes,
            lengths,
        )
        self.launch("encode_compact", lanes, *job, block=64)
        gather = self._start_gathering(slots, lengths, survey.laws)
        on_host = self.download(lengths)
        return gather().data, on_host

    def decode_streams(
        self, blocks: Sequence[Block], lanes: HostArray | None = None, out: Array = None
    ) -> Array:
        count = blocks[0].runs if lanes is None else lanes.size
        wanted = Word(0) if lanes is None else self.upload(lanes.astype(np.uint32))
        table, first_rows, frames = self._place(blocks, boundary_bytes=4, data_unit=1)
        values = self.empty((frames, count), np.uint16) if out is None else out
        job = (table, first_rows, wanted, count, values, self._block_fault(blocks, "stream"))
        if blocks[0].law_table is None:
            self.launch("decode_streams", count, self._tables, *job, y=len(blocks), block=128)
        else:
            laws = self.upload(np.array([block.law_table.data.ptr for block in blocks], np.uint64))
            slots = self.empty((len(blocks) * LAWS * LAW_SLOTS,), np.uint8)
            self.launch("spread_laws", LAWS * _WARP, laws, slots, y=len(blocks))
            self.launch("decode_compact", count, laws, slots, *job, y=len(blocks), block=128)
        return values

    def total_fields(self, blocks: Sequence[Block], fields: HostArray) -> Array:
        table, first_rows, frames = self._place(blocks, boundary_bytes=8, data_unit=4)
        totals, wanted = self.empty((frames,), np.int64), self.upload(fields.astype(np.uint32))
        job = (table, first_rows, wanted, fields.size, totals, self._block_fault(blocks, "spatial sum"))
        self.launch("total_fields", BLOCK_FRAMES, *job, y=len(blocks))
        return totals

    def weigh_frames(self, values: Array, weights: HostArray) -> Array:
        (frames, lanes), sets = values.shape, len(weights)
        totals = self.empty((frames, sets), np.int64)
        job = (values, self.upload(weights.astype(np.int16, copy=False)), frames, lanes, sets, totals)
        self.launch("weigh_frames", -(-frames // _FRAMES_PER_WARP) * _WARP, *job, block=128)
        return totals

    def total_lanes(self, values: Array) -> Array:
        frames, lanes = values.shape
        totals = cupy.zeros(lanes, np.int64)
        self.launch("total_lanes", lanes, values, frames, lanes, totals, y=-(-frames // _FRAMES_PER_THREAD))
        return totals

    def same_bytes(self, pairs: Sequence[tuple[Array, Array]]) -> bool:
        if any(left.nbytes != right.nbytes for left, right in pairs):
            return False
        differences: list[int] = []
        word = self.queue.word(differences.append)
        for left, right in pairs:
            self.launch("compare_bytes", -(-left.nbytes // 16), left, right, Word(left.nbytes), word)
        self.queue.finish()
        return not differences

    def _start_streams(self, values: Array) -> tuple[_Completion, HostArray]:
        frames, lanes = values.shape
        blocks = -(-frames // BLOCK_FRAMES)
        streams, slot_bytes = blocks * lanes, 2 * min(frames, BLOCK_FRAMES) + _SLOT_SLACK
        slots, models = self.empty((streams * slot_bytes,), np.uint8), self.empty((streams,), np.uint8)
        lengths, peaks = self.empty((streams,), np.uint32), self.empty((blocks, lanes), np.uint16)
        job = (self._tables, values, frames, lanes, slots, slot_bytes, lengths, models, peaks)
        self.launch("encode_streams", lanes, *job, y=blocks, block=128)
        return self._start_gathering(slots, lengths, models), self.download_later(peaks)

    def _start_gathering(self, slots: Array, lengths: Array, tags: Array) -> _Completion:
        streams, (boundaries, total) = lengths.size, self._accumulate(lengths, 4)

        def complete() -> Runs:
            payload = self.empty((total[0],), np.uint8)
            job = (slots, slots.size // streams, boundaries, streams, payload)
            self.launch("gather_streams", streams * _WARP, *job)
            return Runs(payload, boundaries, tags)

        return complete

    def _start_sums(self, values: Array, valid: Mask) -> _Completion:
        frames, fields = len(values), field_count(valid.shape)
        runs, (down, across) = -(-frames // BLOCK_FRAMES) * fields, tile_grid(valid.shape, LARGE_TILE)
        sums = self.empty((runs * BLOCK_FRAMES,), np.uint32)
        job = (values, self.upload(valid), frames, *valid.shape, sums)
        self.launch("sum_tiles", frames * down * across * _WARP, *job)
        widths, lengths = self.empty((runs,), np.uint8), self.empty((runs,), np.uint32)
        self.launch("measure_runs", runs * _WARP, sums, frames, fields, runs, widths, lengths)
        boundaries, total = self._accumulate(lengths, 8)

        def complete() -> Runs:
            words = self.empty((4 * total[0],), np.uint8)
            self.launch("pack_runs", runs * _WARP, sums, frames, fields, runs, widths, boundaries, words)
            return Runs(words, boundaries, widths)

        return complete

    def _accumulate(self, lengths: Array, boundary_bytes: int) -> tuple[Array, list[int]]:
        """The boundaries, and a list that gets their last when the queue finishes."""
        boundaries, total = self.empty(((lengths.size + 1) * boundary_bytes,), np.uint8), list[int]()
        job = (lengths, lengths.size, boundaries, self.queue.word(total.append))
        self.launch(f"accumulate_u{8 * boundary_bytes}", _SCAN_THREADS, *job, block=_SCAN_THREADS)
        return boundaries, total

    def _place(
        self, blocks: Sequence[Block], boundary_bytes: int, data_unit: int
    ) -> tuple[Array, Array, int]:
        """The blocks' records, the first output row of each, and the rows in all."""
        for block in blocks:
            if not block.record:
                data, boundaries, tags = block.held
                places = (
                    boundaries.data.ptr + block.first_run * boundary_bytes,
                    tags.data.ptr + block.first_run,
                )
                block.record = _BLOCK_RECORD.pack(
                    data.data.ptr, *places, data.size // data_unit, block.frames
                )
        table = np.frombuffer(b"".join([block.record for block in blocks]), np.uint8)
        rows = list(accumulate([block.frames for block in blocks], initial=0))
        return self.upload(table), self.upload(np.array(rows, np.uint64)), rows[-1]

    def _fault(self, error: Callable[[int], Exception]) -> Word:
        def fail(item: int) -> None:
            raise error(item)

        self.queue.make_room()
        return self.queue.word(fail)

    def _block_fault(self, blocks: Sequence[Block], kind: str) -> Word:
        return self._fault(lambda item: blocks[item >> 32].damage(kind, item % 2**32))

    def _unpack_on_host(self, packed: PackedFrames, frames: Array) -> None:
        """For blocks too large for shared memory, which no detector writes."""
        shape = (packed.rows.size, frames.shape[1])
        dense = self.host_buffer(shape[0] * shape[1] * frames.itemsize).view(frames.dtype).reshape(shape)
        CpuBackend().unpack(packed._replace(rows=np.arange(shape[0])), dense)
        frames[self.upload(packed.rows)] = self.upload(dense)
