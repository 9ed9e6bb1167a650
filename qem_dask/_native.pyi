"""The CPU kernels, compiled from kernels/cpu. Most return the index of the first damaged item, or None."""

from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def best_vectors() -> int: ...  # 0 for none, 1 for AVX2, 2 for AVX-512
def unpack_frames(
    stored: _Array,
    starts: _Array,
    sizes: _Array,
    rows: _Array,
    frame_bytes: int,
    block_bytes: int,
    element_bytes: int,
    frames: _Array,
    vectors: int,
    /,
) -> int | None: ...
def encode_streams(
    tables: _Array,
    values: _Array,
    frames: int,
    lanes: int,
    payload: _Array,
    boundaries: _Array,
    models: _Array,
    maxima: _Array,
    vectors: int,
    /,
) -> None: ...
def decode_streams(
    tables: _Array,
    payload: _Array,
    boundaries: _Array,
    models: _Array,
    frames: int,
    lanes: _Array,
    values: _Array,
    vectors: int,
    /,
) -> int | None: ...
def encode_sums(
    values: _Array,
    usable: _Array,
    frames: int,
    rows: int,
    columns: int,
    words: _Array,
    boundaries: _Array,
    widths: _Array,
    vectors: int,
    /,
) -> None: ...
def add_sums(
    words: _Array,
    boundaries: _Array,
    widths: _Array,
    frames: int,
    fields: _Array,
    totals: _Array,
    vectors: int,
    /,
) -> int | None: ...
def narrow_counts(counts: _Array, markers: _Array, stored: _Array, vectors: int, /) -> int | None: ...
def weighted_sums(
    values: _Array, weights: _Array, frames: int, lanes: int, sets: int, totals: _Array, vectors: int, /
) -> None: ...
def index_chunks(
    descriptor: int,
    root: int,
    file_bytes: int,
    largest_gap: int,
    grid: _Array,
    chunk: _Array,
    addresses: _Array,
    sizes: _Array,
    skipped: _Array,
    /,
) -> int: ...

decode_compact = decode_streams

def measure_lanes(
    values: _Array,
    frames: int,
    lanes: int,
    choices: _Array,
    centres: _Array,
    maxima: _Array,
    histograms: _Array,
    vectors: int,
    /,
) -> None: ...
def encode_compact(
    tables: _Array,
    values: _Array,
    frames: int,
    lanes: int,
    choices: _Array,
    centres: _Array,
    payload: _Array,
    lengths: _Array,
    vectors: int,
    /,
) -> None: ...
def rebase_chunks(stored: _Array, addresses: _Array, starts: _Array, /) -> int | None: ...
def pack_frames(
    frames: _Array, frame_bytes: int, element_bytes: int, chunks: _Array, sizes: _Array, vectors: int, /
) -> None: ...
def decode_chunks(
    stored: _Array,
    chunks: _Array,
    filters: _Array,
    axes: _Array,
    values: _Array,
    is_big_endian: bool,
    zstd_frames: _Array,
    are_decoded: bool,
    zstd_tally: _Array,
    vectors: int,
    /,
) -> int | None: ...
def read_runs(
    descriptor: int,
    offset: int,
    stride: int,
    runs: int,
    into: _Array,
    swapped_bytes: int,
    flipped_bytes: int,
    vectors: int,
    /,
) -> int | None: ...
def fit_tables(histograms: _Array, tables: _Array, packed: _Array, /) -> int: ...
def unpack_tables(packed: _Array, tables: _Array, /) -> int | None: ...
def pack_lengths(lengths: _Array, packed: _Array, /) -> int: ...
def unpack_boundaries(packed: _Array, payload_bytes: int, boundaries: _Array, /) -> int | None: ...
