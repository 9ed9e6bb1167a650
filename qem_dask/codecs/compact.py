"""Our smaller codec, specified in docs/reference/compact-codec.md.

A chunk is one block. Frequency tables are fitted to each chunk and stored with it, and each stream is coded
with one of them. Version 1 codes unsigned counts as they are. Version 2 takes every other type, and is
version 1 after a reversible step for each pixel. Version 3 adds a step for float32 and float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

import numpy as np

from qem_dask import _native
from qem_dask.codecs.base import Arrays, Chunk, Codec, Encoding, exactly
from qem_dask.codecs.constants import (
    COMPACT_EXTRA_BYTES,
    COMPACT_FRAMES,
    COMPACT_TABLES,
    COMPACT_VALUE_BYTES,
    COMPACT_VALUES_PER_SPARE_BYTE,
    PACKED_TABLES_BYTES,
    STEP_COUNT,
    STEP_MULTIPLE,
    STEP_PARTS,
    STEP_SHORT_PARTS,
    TABLE_SLOTS,
    TOKENS,
    UNPACK_WRONG_SIZE,
)
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels, LaneStatistics, RaggedArray
from qem_dask.codecs.lanes import TYPED_LANES
from qem_dask.codecs.steps import Steps, ValueType
from qem_dask.util.fields import require
from qem_dask.util.memory import Bytes, HostArray, Indices, plain_bytes

_MOST_COUNTS = 2**30  # a chunk's payload then stays below 2^32
_MOST_STEPPED_LANES = 2**28  # 512 MiB of values, which as noisy floats take six times that to encode


class Compact(Codec):
    name = "qem-dask-compact-v1"
    label = choice = "compact"
    dtypes: tuple[str, ...] = ("uint8", "uint16", "uint32")
    array_roles: tuple[str, ...] = ("streams", "stream tables", "stream tables", "frequency tables")
    array_names: tuple[str, ...] = ("payload", "length", "choice", "law")  # as the header spells them
    has_kernel_streams = True

    def __init__(self, statistics: LaneStatistics | None = None) -> None:
        self._statistics = statistics

    def measure(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> LaneStatistics:
        """Measure the lanes that `encode` would code."""
        return kernels.measure_lanes(values)

    def with_statistics(self, statistics: LaneStatistics) -> Self:
        """Return a codec for the one chunk that was measured. Its histograms may count other lanes too."""
        return type(self)(statistics)

    def lanes_of_pixels(self, encoding: Encoding, arrays: Sequence[Bytes], pixels: range) -> range:
        """Return the streams that store consecutive pixels, in a chunk of these arrays."""
        return range(pixels.start * encoding.lanes_per_pixel, pixels.stop * encoding.lanes_per_pixel)

    def chunk_frames(self, lanes: int) -> int:
        return min(super().chunk_frames(lanes), COMPACT_FRAMES, _MOST_COUNTS // lanes)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        fits = frames <= COMPACT_FRAMES and frames * lanes <= _MOST_COUNTS
        require(fits, f"a chunk of {frames:,} frames is over the size limit")
        return [
            range(2**32),
            range(lanes, 3 * lanes + 1),
            exactly(lanes),
            range(COMPACT_TABLES, PACKED_TABLES_BYTES + 1),
        ]

    def stream_bound(self, frames: int) -> int:
        return COMPACT_VALUE_BYTES * frames + frames // COMPACT_VALUES_PER_SPARE_BYTE + COMPACT_EXTRA_BYTES

    def likely_bits(self, values: HostArray) -> HostArray:
        return np.asarray(0.05 + 1.7 * np.log2(1 + values) ** 0.7)

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        statistics = self._statistics or kernels.measure_lanes(values)
        tables, packed_tables = fitted_tables(statistics.histograms)
        payload, lengths = kernels.encode_compact(values, statistics, tables)
        arrays: Arrays = [[payload], [packed_lengths(lengths)], [statistics.choices], [packed_tables]]
        return arrays, statistics.maxima[None]

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        payload, lengths, choices, packed_tables, *_ = chunk.split(data)
        boundaries = plain_bytes(4 * (choices.size + 1))
        fault = _native.unpack_boundaries(lengths, payload.size, boundaries)
        require(fault != UNPACK_WRONG_SIZE, "the stream lengths have the wrong size")
        require(fault is None, "the stream lengths do not add up to the payload")
        tables = plain_bytes(4 * COMPACT_TABLES * TOKENS)
        fault = _native.unpack_tables(packed_tables, tables)
        require(fault != UNPACK_WRONG_SIZE, "the frequency tables have the wrong size")
        require(fault is None, f"a frequency table does not add up to {TABLE_SLOTS}")
        return [boundaries, tables]

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        payload, _, choices, _ = chunk.split(data)
        boundaries, frequency_tables = tables
        streams = RaggedArray(payload, boundaries, choices)
        return [Block(streams, 0, encoding.lanes, chunk.first, chunk.frames, frequency_tables)], []

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        kernels.decode_compact(blocks, lanes, values)


@dataclass(slots=True, eq=False, kw_only=True)
class _SteppedBlock(Block):
    """A block whose lanes came from steps."""

    value_type: ValueType
    stored_steps: Any  # a Buffer
    # On the host, once they have been needed: the same steps, and how many lanes each makes.
    steps: Any = None
    widths: bytes = b""


class _SteppedCompact(Compact):
    """Version 2. A step makes at most twice the lanes that its type has."""

    name = "qem-dask-compact-v2"
    dtypes: tuple[str, ...] = tuple(name for name in TYPED_LANES.dtypes if name not in Compact.dtypes)
    array_roles = (*Compact.array_roles, "stream tables")
    array_names = (*Compact.array_names, "step")
    has_kernel_streams = False
    last_step = STEP_PARTS

    def chunk_frames(self, lanes: int) -> int:
        return min(super().chunk_frames(2 * lanes), max(_MOST_STEPPED_LANES // lanes, 1))

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        payload, _, _, tables = super().array_bounds(frames, 2 * lanes, fields)
        return [payload, range(1, 6 * lanes + 1), range(1, 2 * lanes + 1), tables, range(1, lanes + 1)]

    def stream_bound(self, frames: int) -> int:
        return 2 * super().stream_bound(frames)

    def measure(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> LaneStatistics:
        return kernels.measure_lanes(self._stepped(kernels, encoding, values)[1])

    def lanes_of_pixels(self, encoding: Encoding, arrays: Sequence[Bytes], pixels: range) -> range:
        widths = ValueType.of(encoding.stored_dtype).step_lanes[arrays[-1][: pixels.stop]]
        return range(int(widths[: pixels.start].sum()), int(widths.sum()))

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        steps, lanes = self._stepped(kernels, encoding, values)
        arrays, _ = super().encode(kernels, encoding, lanes)
        bounds = np.full((encoding.pixels, encoding.lanes_per_pixel), 0xFFFF, np.uint16)
        if encoding.stored_dtype.kind == "u":
            bounds[steps.numbers == STEP_COUNT, 1:] = 0
        return [*arrays, [steps.numbers]], bounds.reshape(1, -1)

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        arrays = _, _, choices, _, steps = chunk.split(data)
        require(steps.size == encoding.pixels and steps.max() <= self.last_step, "a pixel has no known step")
        lanes = self.lanes_of_pixels(encoding, arrays, range(encoding.pixels))
        require(len(lanes) == choices.size, "the number of streams does not suit the pixels' steps")
        return super().tables(encoding, chunk, data)

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        payload, _, choices, _, steps = chunk.split(data)
        boundaries, frequency_tables = tables
        place = (RaggedArray(payload, boundaries, choices), 0, choices.size, chunk.first, chunk.frames)
        value_type = ValueType.of(encoding.stored_dtype)
        return [_SteppedBlock(*place, frequency_tables, value_type=value_type, stored_steps=steps)], []

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        stepped = [block for block in blocks if isinstance(block, _SteppedBlock)]
        value_type = stepped[0].value_type
        width = value_type.item_bytes // 2
        pixels = slice(None) if lanes is None else lanes[::width] // width
        _fetch_steps(kernels, [block for block in stepped if not block.widths])
        row = 0
        # Blocks whose pixels have equally many lanes are decoded at once, which fills a GPU.
        for _, alike in groupby(stepped, attrgetter("widths")):
            group = list(alike)
            steps = Steps.of(value_type, group[0].steps[pixels])
            wanted = (
                None if isinstance(pixels, slice) else Steps.of(value_type, group[0].steps).lanes_of(pixels)
            )
            decoded = kernels.new_matrix(sum(block.frames for block in group), steps.lanes)
            kernels.decode_compact(group, wanted, decoded)
            first_row = row
            for block in group:
                share = decoded.part(slice(row - first_row, row - first_row + block.frames))
                own = steps._replace(numbers=block.steps[pixels])
                kernels.undo_steps(share, own, values.part(slice(row, row + block.frames)))
                row += block.frames

    def _stepped(
        self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix
    ) -> tuple[Steps, DeviceMatrix]:
        """Choose each pixel's step, and take it."""
        value_type = ValueType.of(encoding.stored_dtype)
        steps = Steps.first_to_fit(value_type, kernels.find_misfits(values, value_type))
        units = np.zeros(encoding.pixels, np.uint64)
        if self.last_step >= STEP_MULTIPLE and steps.numbers.max() >= STEP_SHORT_PARTS:
            units = kernels.find_units(values, steps)
            steps = steps.with_multiples(units)
        return steps, kernels.take_steps(values, steps, units)


class _CompactWithMultiples(_SteppedCompact):
    """Version 3, in which counts that were multiplied by a gain take little more room than the counts."""

    name = "qem-dask-compact-v3"
    dtypes = ("float32", "float64")
    last_step = STEP_MULTIPLE


COMPACT = Compact()
CODECS = [COMPACT, _CompactWithMultiples(), _SteppedCompact()]  # the first that takes a type writes it


def _fetch_steps(kernels: Kernels, blocks: Sequence[_SteppedBlock]) -> None:
    """Copy the steps of blocks to the host, with one wait for all. Threads may do so at the same time."""
    copies = [(plain_bytes(block.stored_steps.size), block.stored_steps) for block in blocks]
    if copies:
        kernels.copy(copies)
    for block, (steps, _) in zip(blocks, copies, strict=True):
        block.steps = steps
        block.widths = block.value_type.step_lanes.take(steps).tobytes()


def packed_lengths(lengths: HostArray) -> Bytes:
    """Make a chunk's `length` array from the uint32 length of each stream."""
    room = plain_bytes(3 * lengths.size)
    return room[: _native.pack_lengths(lengths, room)]


def fitted_tables(histograms: HostArray) -> tuple[HostArray, Bytes]:
    """Fit a frequency table to each histogram. Return the kernels' form and the stored form."""
    tables = np.empty((COMPACT_TABLES, TOKENS), np.uint32)
    room = plain_bytes(PACKED_TABLES_BYTES)
    return tables, room[: _native.fit_tables(histograms, tables, room)]
