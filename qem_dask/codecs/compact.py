"""Our smaller codec, specified in docs/reference/compact-codec.md.

A chunk is one block. Each stream follows one of the laws that are fitted to the chunk and stored with it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qem_dask import _native
from qem_dask.codecs.base import Arrays, Chunk, Codec, Encoding, exactly
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels, RaggedArray
from qem_dask.util.fields import require
from qem_dask.util.memory import Bytes, HostArray, Indices, plain_bytes

LONGEST_STREAM = 2048  # frames
LAWS, TOKENS = 256, 64
LAW_SLOTS = 2048
_MOST_LAW_BYTES = LAWS * (1 + 2 * TOKENS)
_WRONG_SIZE = 0  # as in kernels/cpu/kernels.h
_MOST_COUNTS = 2**30  # a chunk's payload then stays below 2^32


class _Compact(Codec):
    name = "qem-dask-compact-v1"
    label = choice = "compact"
    dtypes = ("uint8", "uint16", "uint32")
    array_roles = ("streams", "stream tables", "stream tables", "laws")
    array_names = ("payload", "length", "choice", "law")

    def chunk_frames(self, lanes: int) -> int:
        return min(super().chunk_frames(lanes), LONGEST_STREAM, _MOST_COUNTS // lanes)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        fits = frames <= LONGEST_STREAM and frames * lanes <= _MOST_COUNTS
        require(fits, f"a chunk of {frames:,} frames is over the size limit")
        return [
            range(2**32),
            range(lanes, 3 * lanes + 1),
            exactly(lanes),
            range(LAWS, _MOST_LAW_BYTES + 1),
        ]

    def stream_bound(self, frames: int) -> int:
        return 3 * frames + frames // 8 + 16  # COMPACT_STREAM_BYTES in kernels/compact.h

    def likely_bits(self, values: HostArray) -> HostArray:
        return np.asarray(0.05 + 1.7 * np.log2(1 + values) ** 0.7)

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        statistics = kernels.survey_lanes(values)
        (laws, packed_laws), packed = fitted_laws(statistics.histograms), plain_bytes(3 * values.columns)
        payload, lengths = kernels.encode_compact(values, statistics, laws)
        packed = packed[: _native.pack_lengths(lengths, packed)]
        return [[payload], [packed], [statistics.laws], [packed_laws]], statistics.peaks[None]

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        payload, lengths, _, packed_laws = chunk.split(data)
        boundaries, laws = plain_bytes(4 * (encoding.lanes + 1)), plain_bytes(4 * LAWS * TOKENS)
        fault = _native.unpack_boundaries(lengths, payload.size, boundaries)
        require(fault != _WRONG_SIZE, "the stream lengths have the wrong size")
        require(fault is None, "the stream lengths do not add up to the payload")
        fault = _native.unpack_laws(packed_laws, laws)
        require(fault != _WRONG_SIZE, "the laws have the wrong size")
        require(fault is None, f"a law does not add up to {LAW_SLOTS}")
        return [boundaries, laws]

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        (payload, _, choices, _), (boundaries, laws) = chunk.split(data), tables
        return [
            Block(
                RaggedArray(payload, boundaries, choices), 0, encoding.lanes, chunk.first, chunk.frames, laws
            )
        ], []

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        kernels.decode_compact(blocks, lanes, values)


COMPACT = _Compact()
CODECS = [COMPACT]


def fitted_laws(histograms: HostArray) -> tuple[HostArray, Bytes]:
    """As the kernels read them, and as a chunk stores them."""
    laws, packed = np.empty((LAWS, TOKENS), np.uint32), plain_bytes(_MOST_LAW_BYTES)
    return laws, packed[: _native.fit_laws(histograms, laws, packed)]
