"""The checks of one chunk that go beyond its checksum: layout, streams and spatial sums."""

from collections.abc import Iterator, Sequence

import numpy as np

from qem_dask.backends.base import Array, Backend, Block, DamagedRunError, Runs
from qem_dask.backends.choice import get_backend
from qem_dask.backends.decoder import (
    blocks_of,
    chunk_runs,
    decode_values,
    frames_of,
    hold,
    in_batches,
    restore,
)
from qem_dask.backends.host import block_runs
from qem_dask.format.codecs import Chunk
from qem_dask.format.encoding import Encoding
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.memory import Bytes
from qem_dask.reading.file import BodyReader, damaged


def read_well_formed(body: BodyReader, index: int, backend: Backend) -> Bytes:
    chunk, data = body.chunks[index], body.read_chunk(index, backend.host_buffer)
    if problem := _layout_problem(body.encoding, chunk, data):
        raise damaged(body.name, f"in {chunk}, {problem}")
    padding = np.empty(
        min(-chunk.stop % body.encoding.codec.alignment, body.body_bytes - chunk.stop), np.uint8
    )
    if padding.size:
        with body.opened() as descriptor:
            body.fill(descriptor, padding, chunk.stop)
        if padding.any():
            raise damaged(body.name, f"the padding after {chunk} is not zero")
    return data


def batch_ranges(backend: Backend, encoding: Encoding, chunk: Chunk, data: Bytes) -> list[range]:
    """The frames that `checked_frames` yields at a time."""
    blocks = hold(encoding, chunk, data).streams
    return [frames_of(batch) for batch in in_batches(blocks, encoding.lanes, backend.batch_counts)]


def checked_frames(backend: Backend, encoding: Encoding, chunk: Chunk, data: Bytes) -> Iterator[Array]:
    """Decode every stream, and compare the stored sums with the counts."""
    stored_sums = hold(encoding, chunk, data).sums
    blocks = hold(encoding, chunk, backend.upload(data)).streams
    for batch in in_batches(blocks, encoding.lanes, backend.batch_counts):
        values = decode_values(backend, encoding, batch)
        if stored_sums:
            actual = Runs(*map(backend.download, backend.encode_sums(values, encoding.valid)))
            expected = blocks_of(actual, encoding.fields, frames_of(batch), BLOCK_FRAMES)
            _compare_sums(stored_sums[batch[0].index_in_chunk :], expected)
        yield restore(backend, encoding, values)
        del values


def _layout_problem(encoding: Encoding, chunk: Chunk, data: Bytes) -> str | None:
    for before, after in zip(chunk.arrays, chunk.arrays[1:], strict=False):
        if data[before.stop - chunk.offset : after.offset - chunk.offset].any():
            return "the padding between arrays is not zero"
    for runs, (boundary, unit) in zip(chunk_runs(chunk, data), (("<u4", 1), ("<u8", 4)), strict=False):
        boundaries = runs.boundaries.view(boundary)
        spare = runs.data.size // unit - int(boundaries[-1])
        # Some writers give a chunk of zeros one byte of payload; bit lanes may have any spare.
        may_have_spare = unit == 1 and (not encoding.codec.has_sums or not boundaries[-1])
        if (
            boundaries[0]
            or (boundaries[1:] < boundaries[:-1]).any()
            or spare < 0
            or (spare and not may_have_spare)
        ):
            return "the boundaries do not divide up their array"
    if (
        not encoding.codec.has_sums
        and np.diff(chunk_runs(chunk, data)[0].boundaries.view("<u4")).max() > 2 * chunk.frames
    ):
        return "a stream is longer than its raw values"
    return None


def _compare_sums(stored: Sequence[Block], expected: Sequence[Block]) -> None:
    for found, wanted in zip(stored, expected, strict=False):
        if all(map(np.array_equal, _packed(found), _packed(wanted))):
            continue
        # A writer may use more bits than it needs, so other bytes can still be the same sums.
        reader = get_backend("cpu")
        for field in np.arange(found.runs)[:, None]:
            if not np.array_equal(reader.total_fields([found], field), reader.total_fields([wanted], field)):
                frames = f"frames {found.first}-{found.first + found.frames - 1}"
                raise DamagedRunError(
                    f"spatial sum {field[0]} of {frames} is not the sum of the counts", found.first
                )


def _packed(block: Block) -> tuple[Bytes, Bytes, Bytes]:
    words, boundaries, widths = block_runs(block, 8)
    positions = boundaries.view("<u8")
    return words[4 * int(positions[0]) : 4 * int(positions[-1])], np.diff(positions), widths
