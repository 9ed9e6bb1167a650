"""The tables of a compact chunk: its laws, and the lengths of its streams."""

import numpy as np
from numpy.typing import NDArray

from qem_dask.format.fields import require

LONGEST_STREAM = 2048  # frames
LAWS, FIRST_CENTRED_LAW = 256, 192
TOKENS, PLAIN_TOKENS = 64, 16
LAW_SLOTS = 2048
_LONG = 255  # a length byte that says: see the list of long lengths

Frequencies = NDArray[np.uint32]  # laws x tokens; a row of zeros for a law that is not used
_Bytes = NDArray[np.uint8]


def stream_bound(frames: int) -> int:
    """The most bytes that a stream takes (COMPACT_STREAM_BYTES in kernels/compact.h)."""
    return 3 * frames + frames // 8 + 16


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


def pack_laws(frequencies: Frequencies) -> _Bytes:
    rows = frequencies.astype("<u2").tobytes()
    kept = [rows[at : at + 2 * TOKENS].rstrip(b"\0") for at in range(0, len(rows), 2 * TOKENS)]
    kept = [row + bytes(len(row) % 2) for row in kept]
    return np.frombuffer(bytes(len(row) // 2 for row in kept) + b"".join(kept), np.uint8)


def unpack_laws(packed: _Bytes) -> Frequencies:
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


def pack_lengths(lengths: NDArray[np.uint32]) -> list[_Bytes]:
    """A byte for each stream, then a uint16 for each long one."""
    return [
        np.minimum(lengths, _LONG).astype(np.uint8),
        lengths[lengths >= _LONG].astype("<u2").view(np.uint8),
    ]


def unpack_boundaries(packed: _Bytes, lanes: int, payload_bytes: int) -> NDArray[np.uint32]:
    lengths = np.zeros(lanes + 1, np.int64)
    lengths[1:] = packed[:lanes]
    is_long = lengths == _LONG
    require(packed.size == lanes + 2 * np.count_nonzero(is_long), "the stream lengths have the wrong size")
    lengths[is_long] = packed[lanes:].view("<u2")
    boundaries = np.cumsum(lengths)
    require(boundaries[-1] == payload_bytes, "the stream lengths do not add up to the payload")
    return boundaries.astype(np.uint32)
