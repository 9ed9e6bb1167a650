"""Our smaller codec, specified in docs/reference/compact-codec.md.

A chunk is one block. Frequency tables are fitted to each chunk and stored with it, and each stream is coded
with one of them.
"""

from collections.abc import Sequence
from typing import Any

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
    TABLE_SLOTS,
    TOKENS,
    UNPACK_WRONG_SIZE,
)
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels, RaggedArray
from qem_dask.util.fields import require
from qem_dask.util.memory import Bytes, HostArray, Indices, plain_bytes

_MOST_COUNTS = 2**30  # a chunk's payload then stays below 2^32


class _Compact(Codec):
    name = "qem-dask-compact-v1"
    label = choice = "compact"
    dtypes = ("uint8", "uint16", "uint32")
    array_roles = ("streams", "stream tables", "stream tables", "frequency tables")
    array_names = ("payload", "length", "choice", "law")  # as the header spells them
    has_kernel_streams = True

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
        statistics = kernels.measure_lanes(values)
        tables, packed_tables = fitted_tables(statistics.histograms)
        payload, lengths = kernels.encode_compact(values, statistics, tables)
        room = plain_bytes(3 * values.columns)
        packed_lengths = room[: _native.pack_lengths(lengths, room)]
        return [[payload], [packed_lengths], [statistics.choices], [packed_tables]], statistics.maxima[None]

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        payload, packed_lengths, _, packed_tables = chunk.split(data)
        boundaries = plain_bytes(4 * (encoding.lanes + 1))
        fault = _native.unpack_boundaries(packed_lengths, payload.size, boundaries)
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


COMPACT = _Compact()
CODECS = [COMPACT]


def fitted_tables(histograms: HostArray) -> tuple[HostArray, Bytes]:
    """Fit a frequency table to each histogram. Return the kernels' form and the stored form."""
    tables = np.empty((COMPACT_TABLES, TOKENS), np.uint32)
    room = plain_bytes(PACKED_TABLES_BYTES)
    return tables, room[: _native.fit_tables(histograms, tables, room)]
