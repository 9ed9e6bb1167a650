"""Our smaller codec, specified in docs/compact-codec.md.

A chunk is one block. Each stream follows one of the laws that are fitted to the chunk and stored with it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask.codecs.base import Arrays, Chunk, Codec, Encoding, exactly
from qem_dask.codecs.kernels import Block, Grid, Kernels, Runs
from qem_dask.support.fields import require
from qem_dask.support.memory import Bytes, HostArray, Indices

LONGEST_STREAM = 2048  # frames
LAWS, FIRST_CENTRED_LAW = 256, 192
TOKENS, PLAIN_TOKENS = 64, 16
LAW_SLOTS = 2048
_LONG = 255  # a length byte that says: see the list of long lengths
_MOST_COUNTS = 2**30  # a chunk's payload then stays below 2^32

Frequencies = NDArray[np.uint32]  # laws x tokens; a row of zeros for a law that is not used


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
            range(LAWS, LAWS * (1 + 2 * TOKENS) + 1),
        ]

    def stream_bound(self, frames: int) -> int:
        return 3 * frames + frames // 8 + 16  # COMPACT_STREAM_BYTES in kernels/compact.h

    def likely_bits(self, values: HostArray) -> HostArray:
        return np.asarray(0.05 + 1.7 * np.log2(1 + values) ** 0.7)

    def encode(self, kernels: Kernels, encoding: Encoding, values: Grid) -> tuple[Arrays, HostArray]:
        survey = kernels.survey_lanes(values)
        fitted = fit_frequencies(survey.histograms)
        payload, lengths = kernels.encode_compact(values, survey, law_ranges(fitted))
        return [[payload], pack_lengths(lengths), [survey.laws], [pack_laws(fitted)]], survey.peaks[None]

    def tables(self, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[Bytes]:
        payload, lengths, _, laws = chunk.split(data)
        boundaries = unpack_boundaries(lengths, encoding.lanes, payload.size)
        return [table.ravel().view(np.uint8) for table in (boundaries, law_ranges(unpack_laws(laws)))]

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        (payload, _, choices, _), (boundaries, laws) = chunk.split(data), tables
        return [
            Block(Runs(payload, boundaries, choices), 0, encoding.lanes, chunk.first, chunk.frames, laws)
        ], []

    def decode(self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: Grid) -> None:
        kernels.decode_compact(blocks, lanes, values)


COMPACT = _Compact()
CODECS = [COMPACT]


def fit_frequencies(histograms: NDArray[np.uint32]) -> Frequencies:
    """Every token that occurs gets a slot and its share of the rest; the commonest gets what is left."""
    totals = histograms.sum(axis=1, dtype=np.int64)
    used = np.flatnonzero(totals)
    counts = histograms[used].astype(np.int64)
    fitted = np.minimum(counts, 1)
    fitted += counts * (LAW_SLOTS - fitted.sum(axis=1, keepdims=True)) // totals[used, None]
    fitted[np.arange(used.size), counts.argmax(axis=1)] += LAW_SLOTS - fitted.sum(axis=1)
    frequencies = np.zeros((LAWS, TOKENS), np.uint32)
    frequencies[used] = fitted
    return frequencies


def law_ranges(frequencies: Frequencies) -> NDArray[np.uint32]:
    """As the kernels read them: the frequency in the low half, and the start in the high half."""
    starts = np.cumsum(frequencies, axis=1, dtype=np.uint32) - frequencies
    return np.asarray(starts << 16 | frequencies, np.uint32)


def pack_laws(frequencies: Frequencies) -> Bytes:
    rows = frequencies.astype("<u2").tobytes()
    kept = [rows[at : at + 2 * TOKENS].rstrip(b"\0") for at in range(0, len(rows), 2 * TOKENS)]
    kept = [row + bytes(len(row) % 2) for row in kept]
    return np.frombuffer(bytes(len(row) // 2 for row in kept) + b"".join(kept), np.uint8)


def unpack_laws(packed: Bytes) -> Frequencies:
    sizes = packed[:LAWS]
    require(
        sizes.max() <= TOKENS and packed.size == LAWS + 2 * int(sizes.sum()), "the laws have the wrong size"
    )
    frequencies = np.zeros((LAWS, TOKENS), np.uint32)
    frequencies[np.arange(TOKENS) < sizes[:, None]] = packed[LAWS:].view("<u2")
    require(
        np.array_equal(frequencies.sum(axis=1), (sizes > 0) * LAW_SLOTS),
        f"a law does not add up to {LAW_SLOTS}",
    )
    return frequencies


def pack_lengths(lengths: NDArray[np.uint32]) -> list[Bytes]:
    """A byte for each stream, then a uint16 for each long one."""
    return [
        np.minimum(lengths, _LONG).astype(np.uint8),
        lengths[lengths >= _LONG].astype("<u2").view(np.uint8),
    ]


def unpack_boundaries(packed: Bytes, lanes: int, payload_bytes: int) -> NDArray[np.uint32]:
    lengths = np.zeros(lanes + 1, np.int64)
    lengths[1:] = packed[:lanes]
    is_long = lengths == _LONG
    require(packed.size == lanes + 2 * np.count_nonzero(is_long), "the stream lengths have the wrong size")
    lengths[is_long] = packed[lanes:].view("<u2")
    boundaries = np.cumsum(lengths)
    require(boundaries[-1] == payload_bytes, "the stream lengths do not add up to the payload")
    return boundaries.astype(np.uint32)
