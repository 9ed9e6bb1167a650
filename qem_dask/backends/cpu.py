"""The compiled CPU backend: AVX2 where the processor has it, portable C elsewhere."""

from collections.abc import Iterator, Sequence

import numpy as np

from qem_dask import _native
from qem_dask.backends.base import Block, DoesNotFitError, LaneSurvey, Runs
from qem_dask.backends.host import HostBackend, block_runs, join_runs
from qem_dask.backends.tables import rans_tables
from qem_dask.format.encoding import Mask
from qem_dask.format.laws import LAWS, TOKENS, stream_bound
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.format.tiles import field_count
from qem_dask.memory import Bytes, HostArray
from qem_dask.sources.stored import PackedFrames


class CpuBackend(HostBackend):
    name = "cpu"

    def __init__(self, *, portable: bool = False) -> None:
        super().__init__()
        self._avx2 = _native.has_avx2() and not portable

    def unpack(self, packed: PackedFrames, frames: HostArray) -> None:
        layout = (frames[0].nbytes, packed.block_bytes, frames.itemsize)
        damaged = _native.unpack_frames(
            packed.data, packed.starts, packed.sizes, packed.rows, *layout, frames, self._avx2
        )
        if damaged is not None:
            raise packed.damage(damaged)

    def narrow(self, frames: HostArray, markers: HostArray) -> HostArray:
        values = self.empty(frames.shape, np.uint16)
        if _native.narrow_counts(frames, markers, values, self._avx2) is not None:
            raise DoesNotFitError
        return values

    def encode_streams(self, values: HostArray) -> tuple[Runs, HostArray]:
        lanes = values.shape[1]
        parts, peaks = [], []
        for block in _blocks_of(values):
            room = self.host_buffer(block.nbytes)
            boundaries, models = np.empty(lanes + 1, np.uint32), np.empty(lanes, np.uint8)
            peaks.append(np.empty(lanes, np.uint16))
            _native.encode_streams(
                rans_tables(), block, len(block), lanes, room, boundaries, models, peaks[-1], self._avx2
            )
            payload = self.host_buffer(int(boundaries[-1]))
            payload[:] = room[: payload.size]
            parts.append(Runs(payload, boundaries.view(np.uint8), models))
        return join_runs(parts, np.uint32), np.stack(peaks)

    def encode_sums(self, values: HostArray, valid: Mask) -> Runs:
        (rows, columns), fields = valid.shape, field_count(valid.shape)
        usable = valid * np.uint16(0xFFFF)
        parts = []
        for block in _blocks_of(values):
            words = np.empty(len(block) * fields, np.uint32)
            boundaries, widths = np.empty(fields + 1, np.uint64), np.empty(fields, np.uint8)
            _native.encode_sums(
                block, usable, len(block), rows, columns, words, boundaries, widths, self._avx2
            )
            parts.append(Runs(words[: boundaries[-1]].view(np.uint8), boundaries.view(np.uint8), widths))
        return join_runs(parts, np.uint64)

    def survey_lanes(self, values: HostArray) -> LaneSurvey:
        frames, lanes = values.shape
        laws, centres, peaks = (np.empty(lanes, dtype) for dtype in (np.uint8, np.uint16, np.uint16))
        histograms = np.zeros((LAWS, TOKENS), np.uint32)
        _native.survey_lanes(values, frames, lanes, laws, centres, peaks, histograms, self._avx2)
        return LaneSurvey(laws, centres, histograms, peaks)

    def encode_compact(
        self, values: HostArray, survey: LaneSurvey, law_table: HostArray
    ) -> tuple[Bytes, HostArray]:
        frames, lanes = values.shape
        room, lengths = self.host_buffer(lanes * stream_bound(frames)), np.empty(lanes, np.uint32)
        _native.encode_compact(
            law_table, values, frames, lanes, survey.laws, survey.centres, room, lengths, self._avx2
        )
        return room[: lengths.sum()], lengths

    def decode_streams(
        self, blocks: Sequence[Block], lanes: HostArray | None = None, out: HostArray | None = None
    ) -> HostArray:
        wanted = np.arange(blocks[0].runs, dtype=np.uint32) if lanes is None else lanes.astype(np.uint32)
        shape = (sum(block.frames for block in blocks), wanted.size)
        values = self.empty(shape, np.uint16) if out is None else out
        for block, rows in _rows_of(blocks, values):
            payload, boundaries, models = block_runs(block, 4)
            is_compact = block.law_table is not None
            decode = _native.decode_compact if is_compact else _native.decode_streams
            tables = block.law_table if is_compact else rans_tables()
            damaged = decode(tables, payload, boundaries, models, block.frames, wanted, rows, self._avx2)
            if damaged is not None:
                raise block.damage("stream", damaged)
        return values

    def total_fields(self, blocks: Sequence[Block], fields: HostArray) -> HostArray:
        totals = np.zeros(sum(block.frames for block in blocks), np.int64)
        for block, rows in _rows_of(blocks, totals):
            words, boundaries, widths = block_runs(block, 8)
            damaged = _native.add_sums(
                words, boundaries, widths, block.frames, fields.astype(np.uint32), rows, self._avx2
            )
            if damaged is not None:
                raise block.damage("spatial sum", damaged)
        return totals

    def weigh_frames(self, values: HostArray, weights: HostArray) -> HostArray:
        (frames, lanes), sets = values.shape, len(weights)
        totals = np.empty((frames, sets), np.int64)
        _native.weigh_frames(values, weights.astype(np.int16), frames, lanes, sets, totals, self._avx2)
        return totals


def _blocks_of(values: HostArray) -> Iterator[HostArray]:
    return (values[row : row + BLOCK_FRAMES] for row in range(0, len(values), BLOCK_FRAMES))


def _rows_of(blocks: Sequence[Block], output: HostArray) -> Iterator[tuple[Block, HostArray]]:
    row = 0
    for block in blocks:
        yield block, output[row : row + block.frames]
        row += block.frames
