"""From the bytes of a chunk to frames, on any backend."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qem_dask.backends.arena import Arena
from qem_dask.backends.base import Array, Backend, Block, DamagedRunError, Runs
from qem_dask.format import laws
from qem_dask.format.codecs import COMPACT, Chunk
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.format.fields import FormatError
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.memory import Bytes, HostArray
from qem_dask.sources.stored import Indices

_MOST_BLOCKS = 1024  # in one launch, where each compact block takes 512 KiB of tables


class HeldChunk(NamedTuple):
    """A chunk in a backend's memory, still encoded."""

    streams: list[Block]
    sums: list[Block]  # empty if the codec stores none


def chunk_arrays(chunk: Chunk, data: Array) -> list[Array]:
    return [data[array.offset - chunk.offset : array.stop - chunk.offset] for array in chunk.arrays]


def chunk_runs(chunk: Chunk, data: Array) -> list[Runs]:
    """Of any codec but compact: the streams and, if there are any, the sums."""
    arrays = chunk_arrays(chunk, data)
    return [Runs(*arrays[start : start + 3]) for start in range(0, len(arrays), 3)]


def blocks_of(held: Runs, runs: int, frames: range, length: int) -> list[Block]:
    parts = split_range(frames, length)
    return [Block(held, index, runs, part.start, len(part)) for index, part in enumerate(parts)]


def hold_uploaded(backend: Backend, encoding: Encoding, chunk: Chunk, data: Bytes) -> HeldChunk:
    """From the chunk's bytes on the host, for as long as the backend is `working`."""
    if encoding.codec is not COMPACT:
        return _hold_runs(encoding, chunk, backend.upload(data))
    _, lengths, _, packed_laws = chunk_arrays(chunk, data)
    tables = map(backend.upload, _compact_tables(encoding, chunk, lengths, packed_laws))
    return HeldChunk([_compact_block(encoding, chunk, backend.upload(data), *tables)], [])


def hold_lastingly(
    backend: Backend, encoding: Encoding, chunk: Chunk, data: Array, arena: Arena
) -> HeldChunk:
    """From the chunk's bytes in the backend's memory. Sums that the file leaves out are made again."""
    if encoding.codec is not COMPACT:
        return _hold_runs(encoding, chunk, data)
    with backend.working(3 * chunk.frames * encoding.lanes):
        _, lengths, _, packed_laws = chunk_arrays(chunk, data)
        tables = _compact_tables(encoding, chunk, backend.download(lengths), backend.download(packed_laws))
        sums: Sequence[Array] = ()
        if encoding.lanes_are_counts:
            block = _compact_block(encoding, chunk, data, *map(backend.upload, tables))
            sums = backend.encode_sums(decode_values(backend, encoding, [block]), encoding.valid)
        kept = _kept(backend, arena, [*tables, *sums])
    frames = chunk.frame_range
    sum_blocks = blocks_of(Runs(*kept[2:]), encoding.fields, frames, BLOCK_FRAMES) if sums else []
    return HeldChunk([_compact_block(encoding, chunk, data, *kept[:2])], sum_blocks)


def _kept(backend: Backend, arena: Arena, arrays: Sequence[Array]) -> list[Array]:
    """Lasting copies of byte arrays, in one allocation."""
    starts = list(accumulate((array.size + -array.size % 8 for array in arrays), initial=0))
    buffer = arena.take(starts[-1])
    copies = [buffer[start : start + array.size] for start, array in zip(starts, arrays, strict=False)]
    backend.copy(list(zip(copies, arrays, strict=True)))
    return copies


def _compact_tables(
    encoding: Encoding, chunk: Chunk, lengths: Bytes, packed_laws: Bytes
) -> tuple[Bytes, Bytes]:
    try:
        boundaries = laws.unpack_boundaries(lengths, encoding.lanes, chunk.arrays[0].size)
        return boundaries.view(np.uint8), laws.law_ranges(laws.unpack_laws(packed_laws)).ravel().view(
            np.uint8
        )
    except FormatError as error:
        raise DamagedRunError(f"in {chunk}, {error}", chunk.first) from None


def _compact_block(
    encoding: Encoding, chunk: Chunk, data: Array, boundaries: Array, law_table: Array
) -> Block:
    payload, _, choices, _ = chunk_arrays(chunk, data)
    return Block(Runs(payload, boundaries, choices), 0, encoding.lanes, chunk.first, chunk.frames, law_table)


def _hold_runs(encoding: Encoding, chunk: Chunk, data: Array) -> HeldChunk:
    frames, length = (
        chunk.frame_range,
        encoding.codec.block_frames(chunk.frames),
    )
    streams, *sums = chunk_runs(chunk, data)
    return HeldChunk(
        blocks_of(streams, encoding.lanes, frames, length),
        blocks_of(sums[0], encoding.fields, frames, length) if sums else [],
    )


def blocks_per_batch(block_frames: int, lanes: int, counts: int) -> int:
    return min(max(counts // max(block_frames * lanes, 1), 1), _MOST_BLOCKS)


def in_batches(blocks: Sequence[Block], lanes: int, counts: int) -> Iterator[Sequence[Block]]:
    """Consecutive groups of blocks that decode to about `counts` values."""
    step = blocks_per_batch(blocks[0].frames if blocks else 0, lanes, counts)
    return (blocks[start : start + step] for start in range(0, len(blocks), step))


def frames_of(blocks: Sequence[Block]) -> range:
    return range(blocks[0].first, blocks[-1].first + blocks[-1].frames)


def lanes_of(encoding: Encoding, pixels: Indices | None) -> Indices | None:
    width = encoding.lanes_per_pixel
    return pixels if pixels is None or width == 1 else (pixels[:, None] * width + np.arange(width)).ravel()


def decode_values(
    backend: Backend, encoding: Encoding, blocks: Sequence[Block], pixels: Indices | None = None
) -> Array:
    values = backend.decode_streams(blocks, lanes_of(encoding, pixels))
    if encoding.stored_dtype.itemsize == 1 and values.size and int(values.max()) > 0xFF:
        frames = frames_of(blocks)
        message = (
            f"frames {frames.start}-{frames.stop - 1} hold a value too large for {encoding.stored_dtype}"
        )
        raise DamagedRunError(message, frames.start)
    return values


def restore(backend: Backend, encoding: Encoding, values: Array, pixels: Indices | None = None) -> Array:
    """Decoded values as frames x pixels, with the source's type and values."""
    if encoding.is_stored_as_is:
        return values.view(encoding.dtype)
    frames = backend.empty(values.shape, encoding.dtype if encoding.is_narrowed else np.uint8)
    frames[...] = values
    markers = encoding.marker_pixels
    if markers.size:
        columns = markers if pixels is None else np.flatnonzero(np.isin(pixels, markers))
        # Added, not assigned: a stored value other than 0 then cannot pass for the marker.
        frames[:, backend.upload(columns)] += np.uint32(0xFFFFFFFF)
    return frames.view(encoding.dtype)


def download_joined(backend: Backend, parts: Sequence[Array]) -> HostArray:
    """Concatenate along the first axis on the way to the host, for one wait in all."""
    shape, dtype = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype
    joined: HostArray = np.ndarray(shape, dtype, backend.host_buffer(math.prod(shape) * dtype.itemsize))
    stops = accumulate(map(len, parts))
    backend.copy([(joined[stop - len(part) : stop], part) for stop, part in zip(stops, parts, strict=True)])
    return joined
