"""The checks of one chunk that go beyond its checksum: layout, streams and spatial sums."""

from collections.abc import Iterator, Sequence

import numpy as np

from qem_dask.backends.base import Array, Backend, Block, DamagedRunError, Runs
from qem_dask.backends.decoder import (
    blocks_of,
    blocks_per_batch,
    chunk_runs,
    decode_values,
    frames_of,
    hold_uploaded,
    in_batches,
    restore,
)
from qem_dask.errors import damaged
from qem_dask.format.codecs import COMPACT, Chunk
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.memory import Bytes
from qem_dask.reading.file import BodyReader


def read_well_formed(body: BodyReader, index: int, backend: Backend) -> Bytes:
    chunk, data = body.chunks[index], body.read_chunk(index, backend.host_buffer)
    if problem := _layout_problem(body.encoding, chunk, data):
        raise damaged(body.name, f"in {chunk}, {problem}")
    return data


def batch_ranges(backend: Backend, encoding: Encoding, chunk: Chunk) -> list[range]:
    """The frames that `checked_frames` yields at a time."""
    block = encoding.codec.block_frames(chunk.frames)
    length = block * blocks_per_batch(min(block, chunk.frames), encoding.lanes, backend.batch_counts)
    return split_range(chunk.frame_range, length)


def checked_frames(backend: Backend, encoding: Encoding, chunk: Chunk, data: Bytes) -> Iterator[Array]:
    """Decode every stream, and compare the stored sums with the counts."""
    streams, sums = hold_uploaded(backend, encoding, chunk, data)
    for batch in in_batches(streams, encoding.lanes, backend.batch_counts):
        values = decode_values(backend, encoding, batch)
        if sums:
            stored = sums[batch[0].index_in_chunk :][: len(batch)]
            _check_sums(
                backend, stored, chunk_runs(chunk, data)[1], backend.encode_sums(values, encoding.valid)
            )
        yield restore(backend, encoding, values)
        del values


def _layout_problem(encoding: Encoding, chunk: Chunk, data: Bytes) -> str | None:
    if encoding.codec is COMPACT:  # it has no padding, and its tables are checked as they are unpacked
        return None
    for before, after in zip(chunk.arrays, chunk.arrays[1:], strict=False):
        if data[before.stop - chunk.offset : after.offset - chunk.offset].any():
            return "the padding between arrays is not zero"
    for runs, (boundary, unit) in zip(chunk_runs(chunk, data), (("<u4", 1), ("<u8", 4)), strict=False):
        boundaries = runs.boundaries.view(boundary)
        spare = runs.data.size // unit - int(boundaries[-1])
        # Some writers give a chunk of zeros one byte of payload; bit lanes may have any spare.
        may_have_spare = unit == 1 and (not encoding.codec.has_sums or not boundaries[-1])
        # The decoders see to it that no boundary lies before the one before it.
        if boundaries[0] or spare < 0 or (spare and not may_have_spare):
            return "the boundaries do not divide up their array"
    if (
        not encoding.codec.has_sums
        and np.diff(chunk_runs(chunk, data)[0].boundaries.view("<u4")).max() > 2 * chunk.frames
    ):
        return "a stream is longer than its raw values"
    return None


def _check_sums(backend: Backend, stored: Sequence[Block], on_host: Runs, actual: Runs) -> None:
    first, stop = stored[0].first_run, stored[-1].first_run + stored[-1].runs
    start, end = (int(on_host.boundaries.view("<u8")[run]) for run in (first, stop))
    words, boundaries, widths = stored[0].held
    rebased = actual.boundaries.view(np.uint64) + np.uint64(start) if start else actual.boundaries
    pairs = [
        (words[4 * start : 4 * end], actual.data),
        (boundaries[8 * first : 8 * (stop + 1)], rebased),
        (widths[first:stop], actual.tags),
    ]
    if backend.same_bytes(pairs):
        return
    # A writer may use more bits than it needs, so other bytes can still be the same sums.
    expected = blocks_of(actual, stored[0].runs, frames_of(stored), BLOCK_FRAMES)
    for field in np.arange(stored[0].runs)[:, None]:
        if not backend.same_bytes(
            [(backend.total_fields(stored, field), backend.total_fields(expected, field))]
        ):
            frames = f"frames {stored[0].first}-{frames_of(stored)[-1]}"
            raise DamagedRunError(
                f"spatial sum {field[0]} of {frames} is not the sum of the counts", stored[0].first
            )
