"""The CPU kernels, compiled from kernels/cpu. Most return the index of the first damaged item, or None."""

from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]
_Source = tuple[
    int, int, int, _Array, _Array, _Array, _Array, _Array, int, int, int
]  # backends/cpu/kernels.py
_Sums = tuple[int, int, _Array, _Array, _Array, _Array]

def best_vectors() -> int: ...  # 0 for none, 1 for AVX2 or NEON, 2 for AVX-512
def free_workspaces() -> None: ...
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
    source: _Source,
    tables: _Array,
    payload: _Array,
    boundaries: _Array,
    models: _Array,
    maxima: _Array,
    sums: _Sums,
    vectors: int,
    /,
) -> int | None: ...
def encode_sums(source: _Source, sums: _Sums, vectors: int, /) -> None: ...
def decode_lanes(source: _Source, values: _Array, vectors: int, /) -> int | None: ...
def reduce_counts(
    source: _Source,
    number: str,
    itemsize: int,
    kind: int,
    operand: _Array,
    results: int,
    first: int,
    frames: int,
    totals: _Array,
    vectors: int,
    /,
) -> int | None: ...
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
def run_steps(
    steps_pass: int,
    value_type: tuple[int, int, int, int, int],
    frames: int,
    pixels: int,
    values: _Array,
    misfits_or_steps: _Array,
    units: _Array,
    lanes: _Array,
    vectors: int,
    /,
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
def measure_lanes(
    source: _Source, choices: _Array, centres: _Array, maxima: _Array, histograms: _Array, vectors: int, /
) -> int | None: ...
def encode_compact(
    source: _Source,
    tables: _Array,
    choices: _Array,
    centres: _Array,
    payload: _Array,
    lengths: _Array,
    vectors: int,
    /,
) -> int | None: ...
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
