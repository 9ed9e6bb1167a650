"""From the bytes of a chunk to frames, on any backend."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qem_dask.backends.base import Array, Backend, Block, DamagedRunError, Runs
from qem_dask.format.codecs import Chunk
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.memory import HostArray
from qem_dask.sources.stored import Indices

_MOST_BLOCKS = 8192  # well within what one kernel launch can address


class HeldChunk(NamedTuple):
    """A chunk in a backend's memory, still encoded."""

    streams: list[Block]
    sums: list[Block]  # empty if the codec stores none


def chunk_runs(chunk: Chunk, data: Array) -> list[Runs]:
    """The streams and, if there are any, the sums, as views of `data`."""
    arrays = [data[array.offset - chunk.offset : array.stop - chunk.offset] for array in chunk.arrays]
    return [Runs(*arrays[start : start + 3]) for start in range(0, len(arrays), 3)]


def blocks_of(held: Runs, runs: int, frames: range, length: int) -> list[Block]:
    parts = split_range(frames, length)
    return [Block(held, index, runs, part.start, len(part)) for index, part in enumerate(parts)]


def hold(encoding: Encoding, chunk: Chunk, data: Array) -> HeldChunk:
    """`data` is the chunk's bytes in the backend's memory."""
    frames, length = (
        range(chunk.first, chunk.first + chunk.frames),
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
    if encoding.stored_dtype.itemsize > 1 and not encoding.is_narrowed:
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
