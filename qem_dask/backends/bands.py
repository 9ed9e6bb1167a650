"""Encoding and comparing the frames of a large detector in bands of detector rows.

One block of a 1024x1024 detector is 1 GiB of dense counts, which is too much for each core to hold. The
standard codec codes every pixel alone, and sums tiles that no band cuts. So a band can be treated as the
frames of a small detector, and the bands' chunks joined give the very bytes of the whole. The same holds for
the compact codec, once its frequency tables have been fitted to all the bands.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import CodedFrames, ComparisonResult, Frames, RawFrames, StoredChunk
from qem_dask.codecs.base import Arrays, Codec, CountStatistics, EncodedChunk, Encoding, tile_grid
from qem_dask.codecs.compact import Compact, packed_lengths
from qem_dask.codecs.constants import BITSHUFFLE_HEADER_BYTES, BLOCK_FRAMES, LARGE_TILE, SMALL_TILE
from qem_dask.codecs.kernels import LaneStatistics, PackedFrames, RaggedArray
from qem_dask.codecs.standard import STANDARD, join_boundaries
from qem_dask.util.memory import (
    KIB,
    Allocator,
    Bytes,
    HostArray,
    Indices,
    new_table,
    plain_bytes,
    split_range,
)

LARGE_DETECTOR = 384 * 384  # with more pixels than this, a chunk is a single block
_BAND_PIXELS = 32_768
_USUAL_LZ4_BLOCKS = range(KIB, 32 * KIB + 1)  # in bytes. A band must hold a few whole ones
# Runs jobs that each take so many bytes, and returns their results in order.
RunAll = Callable[[Sequence[Callable[[], Any]], int], list[Any]]


def is_banded(encoding: Encoding) -> bool:
    """Tell whether the CPU works on such chunks in bands."""
    codec = encoding.codec
    return encoding.pixels > LARGE_DETECTOR and (codec.name == STANDARD.name or isinstance(codec, Compact))


def allocator_for_blocks(backend: Backend) -> Allocator:
    """Choose the memory into which a large detector's blocks are read. A CPU's pool would hoard it."""
    return backend.host_buffer if backend.is_gpu else plain_bytes


def encode_in_bands(backend: Backend, run_all: RunAll, encoding: Encoding, frames: Frames) -> EncodedChunk:
    """Do what `Backend.encode` does: band by band, if the frames and the codec allow that."""
    if backend.is_gpu or not (is_banded(encoding) and _can_cut(frames)):
        return backend.encode(encoding, frames)
    bands, cut = _bands(encoding), _cutter(backend, frames, encoding.shape[3])

    def measure(rows: range) -> LaneStatistics:
        return backend.measure(_band_encoding(encoding, rows), cut(rows))

    def encode(rows: range, codec: Codec) -> EncodedChunk:
        part = backend.encode(replace(_band_encoding(encoding, rows), codec=codec), cut(rows))
        return part._replace(data=part.data.copy())  # out of the pool, which would keep one for every band

    codecs = [encoding.codec] * len(bands)
    if isinstance(encoding.codec, Compact):
        measured = run_all([partial(measure, rows) for rows in bands], _band_bytes(encoding))
        histograms = sum(each.histograms for each in measured)
        codecs = [encoding.codec.with_statistics(each._replace(histograms=histograms)) for each in measured]
    parts = run_all([partial(encode, *job) for job in zip(bands, codecs, strict=True)], _band_bytes(encoding))
    join = _joined_compact if isinstance(encoding.codec, Compact) else _joined_standard
    positions = range(parts[0].first, parts[0].first + parts[0].frames)
    whole = _chunk_of(encoding.codec, positions, join(encoding, parts))
    return whole._replace(statistics=CountStatistics.of([part.statistics for part in parts]))


def compare_in_bands(
    backend: Backend, run_all: RunAll, frames: Frames, original: Frames | None, sampled: Indices
) -> tuple[ComparisonResult, HostArray]:
    """Do what `Backend.compare` does: band by band, if both sets of frames allow that."""
    can_cut = _can_cut(frames) and (original is None or _can_cut(original))
    if backend.is_gpu or not (can_cut and isinstance(frames, CodedFrames)):
        return backend.compare(frames, original, sampled)
    columns = frames.encoding.shape[3]
    cut_copy = _cutter(backend, frames, columns)
    cut_original = None if original is None else _cutter(backend, original, columns)
    samples = np.empty((sampled.size, frames.pixels), frames.dtype)

    def compare(rows: range) -> ComparisonResult:
        pixels = slice(rows.start * columns, rows.stop * columns)
        expected = cut_original(rows) if cut_original else None
        result, samples[:, pixels] = backend.compare(cut_copy(rows), expected, sampled)
        first = tuple(each._replace(pixel=pixels.start + each.pixel) for each in result.first)
        return result._replace(first=first)

    jobs = [partial(compare, rows) for rows in _bands(frames.encoding)]
    return ComparisonResult.of(run_all(jobs, _band_bytes(frames.encoding))), samples


def _bands(encoding: Encoding) -> list[range]:
    """List the detector rows of each band."""
    rows, columns = encoding.shape[2:]
    return split_range(range(rows), LARGE_TILE * max(_BAND_PIXELS // (LARGE_TILE * columns), 1))


def _band_bytes(encoding: Encoding) -> int:
    """Estimate the memory that the work on one band takes: its dense counts, twice."""
    return 2 * BLOCK_FRAMES * len(_bands(encoding)[0]) * encoding.shape[3] * max(encoding.dtype.itemsize, 2)


def _band_encoding(encoding: Encoding, rows: range) -> Encoding:
    columns = encoding.shape[3]
    markers = encoding.marker_pixels - rows.start * columns
    return replace(
        encoding,
        shape=(*encoding.shape[:2], len(rows), columns),
        valid=encoding.valid[rows.start : rows.stop],
        marker_pixels=markers[(markers >= 0) & (markers < len(rows) * columns)],
    )


def _can_cut(frames: Frames) -> bool:
    if isinstance(frames, RawFrames):
        is_usual = all(packed.block_bytes in _USUAL_LZ4_BLOCKS for packed in frames.packed)
        return is_usual and len(frames.positions) <= BLOCK_FRAMES
    first, *others = frames.chunks
    is_one_block = not others and first.chunk.frames <= BLOCK_FRAMES
    return is_one_block and isinstance(first, StoredChunk) and is_banded(frames.encoding)


def _cutter(backend: Backend, frames: Frames, columns: int) -> Callable[[range], Frames]:
    """Return a function that gives some detector rows of the frames."""
    if isinstance(frames, CodedFrames):
        return partial(
            _compact_band if isinstance(frames.encoding.codec, Compact) else _standard_band, frames
        )
    frame_bytes = frames.pixels * frames.dtype.itemsize
    block_starts = [_block_starts(packed, frame_bytes) for packed in frames.packed]
    return lambda rows: _raw_band(
        backend, frames, block_starts, range(rows.start * columns, rows.stop * columns)
    )


def _chunk_of(codec: Codec, frames: range, arrays: Arrays) -> EncodedChunk:
    chunk, copies = codec.lay_out(frames, arrays, plain_bytes)
    for target, piece in copies:
        target[:] = piece
    return chunk


# Frames as a source stores them


def _raw_band(backend: Backend, frames: RawFrames, block_starts: list[Indices], pixels: range) -> RawFrames:
    """Take some pixels of each frame. They stay compressed if they fill whole blocks of LZ4."""
    itemsize, count = frames.dtype.itemsize, len(frames.positions)
    step = math.lcm(*(packed.block_bytes // itemsize for packed in frames.packed))
    start, stop = pixels.start - pixels.start % step, min(pixels.stop + -pixels.stop % step, frames.pixels)
    place = range(start * itemsize, stop * itemsize)
    packed = [
        _packed_part(each, starts, place, frames.pixels * itemsize)
        for each, starts in zip(frames.packed, block_starts, strict=True)
    ]
    dense = None if frames.dense is None else frames.dense[:, start:stop].copy()
    covering = frames._replace(pixels=stop - start, dense=dense, packed=packed)
    if covering.pixels == len(pixels):
        return covering
    counts = new_table(backend.host_buffer, count, covering.pixels, frames.dtype)
    backend.decode(covering, None, counts, np.arange(count))
    wanted = counts[:, pixels.start - start : pixels.stop - start].copy()
    return frames._replace(pixels=len(pixels), dense=wanted, packed=())


def _block_starts(packed: PackedFrames, frame_bytes: int) -> Indices:
    """Find where each block of LZ4 starts in `packed.data`, as blocks x frames. Each begins with its size."""
    sizes_at = np.ndarray((max(packed.data.size - 3, 0),), ">u4", packed.data, strides=(1,))
    starts = np.empty((frame_bytes // packed.block_bytes + 1, packed.starts.size), np.int64)
    starts[0] = packed.starts + BITSHUFFLE_HEADER_BYTES
    ends = packed.starts + packed.sizes
    for block in range(1, len(starts)):
        if (is_cut_short := starts[block - 1] + 4 > ends).any():
            raise packed.damage(int(is_cut_short.argmax()))
        starts[block] = starts[block - 1] + 4 + sizes_at[starts[block - 1]]
    if (is_cut_short := starts[-1] > ends).any():
        raise packed.damage(int(is_cut_short.argmax()))
    return starts


def _packed_part(packed: PackedFrames, block_starts: Indices, place: range, frame_bytes: int) -> PackedFrames:
    """Make chunks of the bytes `place` of each frame, which begin at a block and end at one or at the end."""
    starts = block_starts[place.start // packed.block_bytes]
    is_last = place.stop == frame_bytes
    stops = packed.starts + packed.sizes if is_last else block_starts[place.stop // packed.block_bytes]
    headers = packed.data[packed.starts[:, None] + np.arange(BITSHUFFLE_HEADER_BYTES)]
    # A header begins with the frame's size. Lowering that, and not replacing it, keeps a wrong one wrong.
    headers[:, :8].view(">u8")[:] -= np.uint64(frame_bytes - len(place))
    pieces = []
    for header, start, stop in zip(headers, starts.tolist(), stops.tolist(), strict=True):
        pieces += [header.data, packed.data[start:stop].data]
    sizes = BITSHUFFLE_HEADER_BYTES + stops - starts
    data = np.frombuffer(b"".join(pieces), np.uint8)  # NumPy would release the GIL for each piece
    return packed._replace(data=data, starts=np.cumsum(sizes) - sizes, sizes=sizes)


# Chunks of the standard codec


def _joined_standard(encoding: Encoding, parts: Sequence[EncodedChunk]) -> Arrays:
    """Join the arrays of all the bands."""
    streams, small_sums, large_sums = [], [], []
    for rows, part in zip(_bands(encoding), parts, strict=True):
        arrays = STANDARD.place(part).split(part.data)
        sums, small = RaggedArray(*arrays[3:]), _tiles(encoding, rows, SMALL_TILE)
        streams.append(RaggedArray(*arrays[:3]))
        small_sums.append(_some_sums(sums, range(len(small))))
        large_sums.append(_some_sums(sums, range(len(small), sums.tags.size)))
    return _standard_arrays(streams, small_sums + large_sums)


def _standard_band(frames: CodedFrames, rows: range) -> CodedFrames:
    (stored,), encoding = frames.chunks, frames.encoding
    arrays, columns = stored.chunk.split(stored.data), encoding.shape[3]
    lanes = range(rows.start * columns, rows.stop * columns)
    streams = _some_streams(RaggedArray(*arrays[:3]), lanes, "<u4", 1)
    sums = RaggedArray(*arrays[3:])
    small, large = _tiles(encoding, rows, SMALL_TILE), _tiles(encoding, rows, LARGE_TILE)
    first_large = math.prod(tile_grid(encoding.shape[2:], SMALL_TILE))
    large = range(first_large + large.start, first_large + large.stop)
    own = _standard_arrays([streams], [_some_sums(sums, small), _some_sums(sums, large)])
    band = _chunk_of(STANDARD, stored.chunk.frame_range, own)
    chunk = StoredChunk(STANDARD.place(band), band.data, [])
    return frames._replace(encoding=_band_encoding(encoding, rows), chunks=[chunk])


def _tiles(encoding: Encoding, rows: range, tile: int) -> range:
    """Number the tiles of one size that cover some detector rows."""
    across = tile_grid(encoding.shape[2:], tile)[1]
    return range(rows.start // tile * across, -(-rows.stop // tile) * across)


def _some_streams(whole: RaggedArray, streams: range, boundary: str, item_bytes: int) -> RaggedArray:
    """Take consecutive streams, with boundaries that start at 0. The decoders check those."""
    boundaries = whole.boundaries.view(boundary)[streams.start : streams.stop + 1]
    data = whole.data[int(boundaries[0]) * item_bytes : int(boundaries[-1]) * item_bytes]
    from_zero: Bytes = (boundaries - boundaries[0]).view(np.uint8)
    return RaggedArray(data, from_zero, whole.tags[streams.start : streams.stop])


def _some_sums(whole: RaggedArray, fields: range) -> RaggedArray:
    return _some_streams(whole, fields, "<u8", 4)


def _standard_arrays(streams: list[RaggedArray], sums: list[RaggedArray]) -> Arrays:
    """Make a chunk's arrays from the pieces of its streams and of its sums."""
    arrays = []
    for pieces, boundary in ((streams, "<u4"), (sums, "<u8")):
        data, boundaries, tags = zip(*pieces, strict=True)
        arrays += [list(data), join_boundaries(boundaries, boundary), list(tags)]
    return arrays


# Chunks of the compact codec. Their arrays are the payload, lengths, choices and tables, and any steps.


def _joined_compact(encoding: Encoding, parts: Sequence[EncodedChunk]) -> Arrays:
    """Join the arrays of all the bands, which have the same tables."""
    arrays_of_parts = [encoding.codec.place(part).split(part.data) for part in parts]
    payloads, lengths, choices, tables, *steps = map(list, zip(*arrays_of_parts, strict=True))
    # A band's lengths are a byte for each stream, and then the long ones.
    short = [each[: own.size] for each, own in zip(lengths, choices, strict=True)]
    long = [each[own.size :] for each, own in zip(lengths, choices, strict=True)]
    return [payloads, short + long, choices, tables[:1], *steps]


def _compact_band(frames: CodedFrames, rows: range) -> CodedFrames:
    (stored,), encoding = frames.chunks, frames.encoding
    assert isinstance(stored, StoredChunk)
    assert isinstance(encoding.codec, Compact)
    arrays = payload, _, choices, tables, *steps = stored.chunk.split(stored.data)
    boundaries, unpacked_tables = stored.tables
    pixels = range(rows.start * encoding.shape[3], rows.stop * encoding.shape[3])
    lanes = encoding.codec.lanes_of_pixels(encoding, arrays, pixels)
    streams = _some_streams(RaggedArray(payload, boundaries, choices), lanes, "<u4", 1)
    own = [streams.data, packed_lengths(np.diff(streams.boundaries.view("<u4"))), streams.tags, tables]
    own += [each[pixels.start : pixels.stop] for each in steps]
    band = _chunk_of(encoding.codec, stored.chunk.frame_range, [[array] for array in own])
    chunk = StoredChunk(encoding.codec.place(band), band.data, [streams.boundaries, unpacked_tables])
    return frames._replace(encoding=_band_encoding(encoding, rows), chunks=[chunk])
