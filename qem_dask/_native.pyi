"""The CPU kernels. Most return the index of the first damaged item, or None."""

from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def has_avx2() -> bool: ...
def unpack_frames(
    stored: _Array,
    starts: _Array,
    sizes: _Array,
    rows: _Array,
    frame_bytes: int,
    block_bytes: int,
    element_bytes: int,
    frames: _Array,
    avx2: bool,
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
    peaks: _Array,
    avx2: bool,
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
    avx2: bool,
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
    avx2: bool,
    /,
) -> None: ...
def add_sums(
    words: _Array,
    boundaries: _Array,
    widths: _Array,
    frames: int,
    fields: _Array,
    totals: _Array,
    avx2: bool,
    /,
) -> int | None: ...
def narrow_counts(counts: _Array, markers: _Array, stored: _Array, avx2: bool, /) -> int | None: ...
def weigh_frames(
    values: _Array, weights: _Array, frames: int, lanes: int, sets: int, totals: _Array, avx2: bool, /
) -> None: ...
def index_chunks(
    descriptor: int,
    root: int,
    file_bytes: int,
    largest_gap: int,
    shape: _Array,
    written: _Array,
    packed: _Array,
    addresses: _Array,
    sizes: _Array,
    /,
) -> int: ...

decode_compact = decode_streams

def survey_lanes(
    values: _Array,
    frames: int,
    lanes: int,
    laws: _Array,
    centres: _Array,
    peaks: _Array,
    histograms: _Array,
    avx2: bool,
    /,
) -> None: ...
def encode_compact(
    table: _Array,
    values: _Array,
    frames: int,
    lanes: int,
    laws: _Array,
    centres: _Array,
    payload: _Array,
    lengths: _Array,
    avx2: bool,
    /,
) -> None: ...
def rebase_chunks(stored: _Array, addresses: _Array, starts: _Array, /) -> int | None: ...
def unshuffle_bits(
    planes: _Array, block_bytes: int, itemsize: int, elements: _Array, avx2: bool, /
) -> None: ...
def decode_lzf(stored: _Array, decoded: _Array, /) -> int | None: ...
def read_runs(
    descriptor: int,
    offset: int,
    stride: int,
    runs: int,
    into: _Array,
    swapped_bytes: int,
    flipped_bytes: int,
    avx2: bool,
    /,
) -> int | None: ...
def fit_laws(histograms: _Array, laws: _Array, packed: _Array, /) -> int: ...
def unpack_laws(packed: _Array, laws: _Array, /) -> int | None: ...
def pack_lengths(lengths: _Array, packed: _Array, /) -> int: ...
def unpack_boundaries(packed: _Array, payload_bytes: int, boundaries: _Array, /) -> int | None: ...
