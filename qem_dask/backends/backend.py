"""Encoding, decoding, comparing, summing and loading frames on one device, a chunk at a time.

A backend takes bytes and returns host arrays. It reads no source and starts no thread. The codec decides
the steps, and the device's `Kernels` run them.
"""

import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce, wraps
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from qem_dask.backends.frames import (
    CodedFrames,
    ComparisonResult,
    Frames,
    LoadedChunk,
    RawFrames,
    StoredChunk,
    differences,
)
from qem_dask.codecs.base import CountStatistics, EncodedChunk, Encoding
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import (
    Block,
    Buffer,
    DamagedStreamError,
    Device,
    DeviceMatrix,
    DoesNotFitError,
    Kernels,
    RaggedArray,
    blocks_of,
)
from qem_dask.errors import GpuMemoryError
from qem_dask.util.memory import GIB, MIB, Bytes, HostArray, Indices, as_indices, as_slice, split_range
from qem_dask.util.progress import stage
from qem_dask.util.threads import Budget, Result

# A GPU works in half of its free memory, since a pool wastes some. More than this gains nothing.
_MOST_GPU_SCRATCH = 3 * GIB
LEAST_FREE_MEMORY = 512 * MIB
SCRATCH_PER_COUNT = 12  # bytes, to compare narrowed uint32 frames
_COUNTS_WIDENED_AT_ONCE = 2**21
_MOST_BLOCKS = 1024  # in one launch, where each compact block takes 512 KiB of tables
_SLAB_ALIGNMENT = 256
_Arguments = ParamSpec("_Arguments")
_runs_alone = ContextVar("runs_alone", default=False)


class Arena:
    """An allocator of persistent device memory. It takes large slabs, since each allocation stalls a GPU."""

    def __init__(self, device: Device, pieces: int) -> None:
        """Expect about `pieces` allocations of similar size, so that the last slab wastes little."""
        self._device = device
        self._pieces = pieces
        self._rest: Buffer | None = None
        self._lock = threading.Lock()

    def take(self, size: int) -> Buffer:
        """Allocate a buffer. Threads may call this at the same time."""
        with self._lock:
            if self._rest is None or self._rest.size < size:
                wanted = min(self._pieces * (size + size // 16 + _SLAB_ALIGNMENT), self._device.slab_bytes)
                self._rest = self._device.persistent_buffer(max(wanted, size))
            piece = self._rest[:size]
            self._rest = self._rest[size + -size % _SLAB_ALIGNMENT :]
            self._pieces -= 1
        return piece

    def close(self) -> None:
        """Drop the unused end of the last slab, so that the slab is freed with its last buffer."""
        self._rest = None


def _retry_when_out_of_memory(method: Callable[_Arguments, Result]) -> Callable[_Arguments, Result]:
    """Repeat a call that ran out of GPU memory once, with the device to itself.

    The GPU may have less memory than was measured. Running out also measures it again.
    """

    @wraps(method)
    def with_retry(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Result:
        with suppress(GpuMemoryError):
            return method(*arguments, **options)
        token = _runs_alone.set(True)
        try:
            return method(*arguments, **options)
        finally:
            _runs_alone.reset(token)

    return with_retry


class Backend:
    """The operations on frames, for one device. Threads may share a backend."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.name = kernels.name
        self.is_gpu = kernels.is_gpu
        self.is_current = kernels.is_current
        self.host_buffer = kernels.host_buffer
        self.user_array = kernels.user_array
        self._scratch = Budget(lambda: self._scratch_bytes)
        self.measure_memory()

    @_retry_when_out_of_memory
    def encode(self, encoding: Encoding, frames: Frames) -> EncodedChunk:
        """Encode a chunk, or consecutive blocks of one, into host memory.

        Raises DoesNotFitError if a count is too large for the stored type.
        """
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
            return self._encode(encoding, frames, self.host_buffer)

    @_retry_when_out_of_memory
    def decode(self, frames: Frames, pixels: Indices | None, into: Any, rows: Indices) -> None:
        """Put the frames, or some pixels of each, at `rows` of a NumPy array or a `user_array`."""
        kernels = self._kernels
        buffer = kernels.buffer_of(into)
        result = None if buffer is None else DeviceMatrix(buffer, len(into), into.shape[1], into.itemsize)
        with self._working(frames, 2 + frames.dtype.itemsize):
            loaded = _on_device(kernels, frames)
            for batch in _in_batches(kernels, frames, loaded, into.shape[1], self._batch_counts):
                places = as_slice(rows[batch.rows])
                room = result.part(places) if result and isinstance(places, slice) else None
                counts = batch.counts(pixels, room)
                if result is None:  # the kernels cannot write to `into`
                    into[places] = self._on_host(counts, frames.dtype)
                elif room is None or counts.data is not room.data:
                    kernels.take(counts, None, None, result, rows[batch.rows])
                del counts  # so that the next batch can reuse its memory

    @_retry_when_out_of_memory
    def compare(
        self, frames: Frames, original: Frames | None, sampled: Indices
    ) -> tuple[ComparisonResult, HostArray]:
        """Compare every count with `original`. With no original, only check that the frames decode.

        Also returns the `sampled` rows of the decoded frames.
        """
        with self._working(frames, 2 * frames.dtype.itemsize + 2), stage("check"):
            counts = _one_batch(self._kernels, frames).counts()
            result = ComparisonResult(counts.rows * counts.columns)
            if original is not None:
                expected = self._reference_counts(original)
                if not self._kernels.same_bytes([(counts.data, expected.data)]):
                    both = (self._on_host(each, frames.dtype) for each in (counts, expected))
                    result = differences(frames.positions, *both)
            if not sampled.size:
                return result, np.empty((0, frames.pixels), frames.dtype)
            samples = _select(self._kernels, counts, as_slice(sampled), None)
            return result, self._on_host(samples, frames.dtype)

    @_retry_when_out_of_memory
    def weighted_sums(
        self, frames: Frames, pixels: Indices | None, weights: HostArray, fields: Indices | None = None
    ) -> HostArray:
        """Return `counts[:, pixels] @ weights.T`, for up to three rows of integer weights.

        Integer counts add up exactly. The stored sums of `fields` are added to the result; the frames must
        then be a range of whole blocks that have sums.
        """
        kernels = self._kernels
        largest_weight = int(np.abs(weights).max(initial=0))
        with self._working(frames, 4):
            loaded = _on_device(kernels, frames)
            batches = _in_batches(kernels, frames, loaded, weights.shape[1], self._reduced_counts)
            if largest_weight >= 2**15 or not _kernels_can_sum(frames):
                parts = self._widened(batches, pixels, largest_weight * weights.shape[1])
                return np.concatenate([_weighted_sums_on_host(part, weights) for part in parts])
            short = weights.astype(np.int16)
            totals = []
            if weights.size or fields is None:
                totals += [kernels.weighted_sums(batch.values(pixels), short) for batch in batches]
            if fields is not None:
                sums = [block for chunk in loaded for block in chunk.sums if block.first in frames.positions]
                totals += [
                    kernels.total_fields(sums[at : at + _MOST_BLOCKS], fields)
                    for at in range(0, len(sums), _MOST_BLOCKS)
                ]
            # One term for the pixels and one for the fields, where both are asked for.
            terms = self._download_joined(totals).view(np.int64)
            terms = terms.reshape(-1, len(frames.positions), len(weights))
            return np.asarray(terms[0] + terms[1] if len(terms) == 2 else terms[0].copy())

    @_retry_when_out_of_memory
    def total(self, frames: Frames, terms: int) -> HostArray:
        """Sum each pixel over the frames, in a type that is wide enough for a sum of `terms` frames."""
        with self._working(frames, 4):
            loaded = _on_device(self._kernels, frames)
            batches = _in_batches(self._kernels, frames, loaded, frames.pixels, self._reduced_counts)
            if not _kernels_can_sum(frames):
                return sum_exactly(part.sum(axis=0) for part in self._widened(batches, None, terms))
            totals = self._kernels.upload(np.zeros(frames.pixels, np.int64))
            for batch in batches:
                self._kernels.total_lanes(batch.values(), totals)
            return np.array(self._kernels.download(totals).view(np.int64))

    @_retry_when_out_of_memory
    def load(self, encoding: Encoding, frames: Frames, arena: Arena) -> LoadedChunk:
        """Keep a chunk in the backend's memory, encoded: one stored chunk, or raw frames to encode."""
        codec = encoding.codec
        if isinstance(frames, RawFrames):
            with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
                encoded = self._encode(encoding, frames, arena.take)
            chunk = codec.place(encoded)
            return LoadedChunk(chunk, encoded.data, *codec.blocks(encoding, chunk, encoded.data, []))
        (stored,) = frames.chunks
        assert isinstance(stored, StoredChunk)
        with self._working(frames, 0):
            data = self._kernels.buffer_of(stored.data)
            if data is None:
                data, *tables = self._persistent_copies([stored.data, *stored.tables], arena)
            else:  # the device reads host memory, so the chunk stays where it is
                tables = self._persistent_copies(stored.tables, arena)
        return LoadedChunk(stored.chunk, data, *codec.blocks(encoding, stored.chunk, data, tables))

    def with_sums(self, frames: CodedFrames, arena: Arena) -> LoadedChunk:
        """Return a loaded chunk with spatial sums added, for a codec that stores none."""
        (loaded,) = frames.chunks
        encoding = frames.encoding
        assert isinstance(loaded, LoadedChunk)
        with self._working(frames, 4):
            sums = self._kernels.encode_sums(_one_batch(self._kernels, frames).values(), encoding.valid)
            kept = RaggedArray(*self._persistent_copies(sums, arena))
        return loaded._replace(sums=blocks_of(kept, encoding.fields, loaded.chunk.frame_range, BLOCK_FRAMES))

    def bytes_of(self, loaded: LoadedChunk) -> Bytes:
        """Copy a loaded chunk's bytes to the host."""
        with self._kernels.working():
            return self._kernels.download(loaded.data)

    # Memory

    def batch_frames(self, lanes: int, block: int, at_least: int = 1) -> int:
        """Return how many frames to pass in one call: whole blocks, and `at_least` so many."""
        return max(self._batch_counts // (block * lanes), -(-at_least // block)) * block

    def measure_memory(self, reserved: int = 0) -> int:
        """Size the batches to the free memory less `reserved`, and return the free bytes."""
        free = self.free_memory = self._kernels.free_memory()
        self._scratch_bytes = min(max(free - reserved, 0) // 2, _MOST_GPU_SCRATCH if self.is_gpu else free)
        self._batch_counts = min(self._kernels.batch_counts, self._scratch_bytes // SCRATCH_PER_COUNT)
        # A reduction keeps no other scratch, so it can afford the larger batches that fill a GPU.
        self._reduced_counts = self._batch_counts * (2 if self.is_gpu else 1)
        return free

    def has_room(self) -> bool:
        """Return False for a GPU that has too little free memory to be worth using."""
        return (
            not self.is_gpu
            or self.free_memory >= LEAST_FREE_MEMORY
            or self.measure_memory() >= LEAST_FREE_MEMORY
        )

    def arena(self, pieces: int) -> Arena:
        return Arena(self._kernels, pieces)

    def release(self, *, host: bool) -> None:
        """Give back scratch memory on the device, and on the host if asked."""
        self._kernels.release(host=host)
        self.measure_memory()

    @contextmanager
    def _working(self, frames: Frames, bytes_per_count: int) -> Iterator[None]:
        """Wait until scratch memory for these frames is free, then work on the device."""
        decoded = len(frames.positions)
        if isinstance(frames, CodedFrames):  # a single frame still costs its block
            block = frames.encoding.codec.block_frames(frames.chunks[0].chunk.frames)
            if not isinstance(frames.positions, range):
                decoded *= block
            decoded = max(min(decoded, self._batch_counts // frames.pixels), block)
        is_alone = _runs_alone.get()
        needed = sys.maxsize if is_alone else decoded * frames.pixels * bytes_per_count
        try:
            with self._scratch.holding(needed):
                if is_alone:  # the others have left their scratch memory behind
                    self._kernels.release(host=False)
                with _naming_the_file(frames), self._kernels.working():
                    yield
        except GpuMemoryError:
            self.release(host=False)
            raise

    # Encoding

    def _encode(self, encoding: Encoding, frames: Frames, allocate: Callable[[int], Any]) -> EncodedChunk:
        kernels = self._kernels
        with stage("decode"):
            if isinstance(frames, CodedFrames):  # another codec has the same lanes
                values = _one_batch(kernels, frames).values()
            elif encoding.lanes_are_bytes:
                values = _one_batch(kernels, frames).counts().as_items_of(2)
            else:
                values = self._as_lanes(_one_batch(kernels, frames).counts(), encoding.markers())
        with stage("encode"):
            arrays, maxima = encoding.codec.encode(kernels, encoding, values)
            first = int(frames.positions[0])
            encoded, copies = encoding.codec.lay_out(range(first, first + values.rows), arrays, allocate)
            kernels.copy(copies)
            return encoded._replace(statistics=self._count_statistics(encoding, values, maxima))

    def _as_lanes(self, counts: DeviceMatrix, markers: HostArray | None) -> DeviceMatrix:
        """Cast counts of 1, 4 or 8 bytes to one uint16 lane each."""
        if counts.itemsize == 8:  # with each half narrowed, a number that fits is that number as uint32
            counts = self._kernels.recast(counts.as_items_of(4), 2).as_items_of(4)
        return self._kernels.recast(counts, 2, markers)

    def _count_statistics(
        self, encoding: Encoding, values: DeviceMatrix, maxima: HostArray
    ) -> CountStatistics:
        """Find the highest lane, and count the saturated values of valid pixels."""
        highest = int(maxima.max())
        all_ones = 0xFF if encoding.dtype.itemsize == 1 else 0xFFFF
        if encoding.dtype.kind != "u" or encoding.is_narrowed or highest != all_ones:
            return CountStatistics(highest)
        # A pixel can have been saturated only if each of its lanes has reached all ones.
        reached = (maxima.max(axis=0).reshape(encoding.pixels, -1) == all_ones).all(axis=1)
        candidates = np.flatnonzero(reached & encoding.valid.ravel())
        if not candidates.size:
            return CountStatistics(highest)
        selected = _select(self._kernels, values, None, encoding.lanes_of(candidates))
        lanes = self._on_host(selected, np.dtype(np.uint16)).reshape(values.rows, candidates.size, -1)
        return CountStatistics(highest, int((lanes == all_ones).all(axis=2).sum()))

    def _persistent_copies(self, pieces: Sequence[Any], arena: Arena) -> list[Buffer]:
        """Copy buffers into persistent memory, with one allocation."""
        if not pieces:
            return []
        starts = list(accumulate((piece.size + -piece.size % 8 for piece in pieces), initial=0))
        buffer = arena.take(starts[-1])
        copies = [buffer[start : start + piece.size] for start, piece in zip(starts, pieces, strict=False)]
        self._kernels.copy(list(zip(copies, pieces, strict=True)))
        return copies

    # Decoding

    def _reference_counts(self, frames: Frames) -> DeviceMatrix:
        """Decode the frames that others are compared with.

        A device reports damage only when it is waited for. Waiting before and after blames the right file.
        """
        if isinstance(frames, RawFrames):
            return _one_batch(self._kernels, frames).counts()
        self._kernels.wait()
        with _naming_the_file(frames):
            counts = _one_batch(self._kernels, frames).counts()
            self._kernels.wait()
        return counts

    def _widened(
        self, batches: Sequence["_Batch"], pixels: Indices | None, growth: int
    ) -> Iterator[HostArray]:
        """Yield a few rows at a time, on the host, in a type that fits `growth` times any count."""
        for batch in batches:
            counts = self._on_host(batch.counts(pixels), batch.frames.dtype)
            kind: Any = np.float64
            if counts.dtype.kind in "ui":
                largest = max(int(counts.max(initial=0)), -int(counts.min(initial=0)))
                kind = np.int64 if largest * growth < 2**63 else object
            rows_at_once = _COUNTS_WIDENED_AT_ONCE // max(counts.shape[1], 1) + 1
            for rows in split_range(range(len(counts)), rows_at_once):
                with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
                    yield counts[rows.start : rows.stop].astype(kind)

    def _on_host(self, matrix: DeviceMatrix, dtype: np.dtype[Any]) -> HostArray:
        return self._kernels.download(matrix.data).view(dtype).reshape(matrix.rows, matrix.columns)

    def _download_joined(self, buffers: Sequence[Buffer]) -> Bytes:
        """Copy buffers to one host array, with a single wait."""
        stops = list(accumulate(buffer.size for buffer in buffers))
        joined = self.host_buffer(stops[-1])
        self._kernels.copy(
            [(joined[stop - part.size : stop], part) for stop, part in zip(stops, buffers, strict=True)]
        )
        return joined


@contextmanager
def _naming_the_file(frames: Frames) -> Iterator[None]:
    """Turn damage that the kernels find in encoded frames into the error that names their file."""
    try:
        yield
    except (DamagedStreamError, DoesNotFitError) as error:
        if isinstance(frames, RawFrames):
            raise
        if isinstance(error, DamagedStreamError):
            raise frames.damage(error) from None
        first, last = int(frames.positions[0]), int(frames.positions[-1])
        problem = f"frames {first}-{last} hold a value too large for {frames.encoding.stored_dtype}"
        raise frames.damage(DamagedStreamError(problem, first)) from None


def _kernels_can_sum(frames: Frames) -> bool:
    """Return True if each count is one uint16 lane, which is all that the kernels can sum."""
    if isinstance(frames, CodedFrames):
        return frames.encoding.lanes_are_counts
    return frames.dtype in (np.uint8, np.uint16)


def _weighted_sums_on_host(counts: HostArray, weights: HostArray) -> HostArray:
    return np.stack([(counts * row.astype(counts.dtype)).sum(axis=1) for row in weights], axis=1)


def sum_exactly(parts: Iterable[HostArray]) -> HostArray:
    """Add arrays in their own type, without warnings of overflow or NaN."""
    with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
        return reduce(np.add, parts)


# Decoding frames a batch at a time, on a device that is `working`


class _Batch(NamedTuple):
    """Frames that are decoded together."""

    kernels: Kernels
    frames: Frames
    rows: slice  # the batch's share of the frames' positions
    streams: Sequence[Block] = ()  # the blocks to decode
    picks: slice | Indices | None = None  # the wanted rows of the decoded blocks
    sums: Sequence[Block] = ()  # stored sums to check against the decoded blocks

    def counts(self, pixels: Indices | None = None, room: DeviceMatrix | None = None) -> DeviceMatrix:
        """Decode to the source's type and values. The result may be written into `room`, or not."""
        kernels, frames = self.kernels, self.frames
        if isinstance(frames, RawFrames):
            unpacked = self._unpacked(frames, room if pixels is None else None)
            return _select(kernels, unpacked, None, pixels)
        encoding = frames.encoding
        if encoding.codec.is_lossy:
            matrix = self.values(pixels)
            codes = kernels.download(matrix.data).view(np.uint16).reshape(matrix.rows, matrix.columns)
            values = encoding.codec.values_of(codes, as_indices(frames.positions[self.rows]))
            return DeviceMatrix(kernels.upload(values), *codes.shape, values.itemsize)
        if encoding.lanes_are_bytes:
            return self.values(pixels, room).as_items_of(frames.dtype.itemsize)
        return kernels.recast(self.values(pixels), frames.dtype.itemsize, encoding.markers(pixels))

    def values(self, pixels: Indices | None = None, room: DeviceMatrix | None = None) -> DeviceMatrix:
        """Decode to uint16: the lanes of encoded frames, or raw uint8 or uint16 counts."""
        kernels, frames = self.kernels, self.frames
        if isinstance(frames, RawFrames):
            counts = self.counts(pixels)
            return counts if counts.itemsize == 2 else kernels.recast(counts, 2)
        encoding = frames.encoding
        lanes = encoding.lanes_of(pixels)
        rows = sum(block.frames for block in self.streams)
        if not (room and room.rows == rows and isinstance(self.picks, slice)):
            room = kernels.new_matrix(rows, encoding.lanes if lanes is None else lanes.size)
        values = room.as_items_of(2)
        encoding.codec.decode(kernels, self.streams, lanes, values)
        if self.sums:
            stored = frames.chunks[0]
            encoding.codec.check_sums(kernels, encoding, self.sums, stored.chunk.split(stored.data), values)
        if encoding.stored_dtype.itemsize == 1:
            kernels.recast(values, 1)  # only to check that the values fit uint8
        return _select(kernels, values, self.picks, None)

    def _unpacked(self, frames: RawFrames, room: DeviceMatrix | None) -> DeviceMatrix:
        shape = (len(frames.positions), frames.pixels, frames.dtype.itemsize)
        if frames.dense is None:
            counts = room or self.kernels.new_matrix(*shape)
        else:
            counts = DeviceMatrix(self.kernels.upload(frames.dense), *shape)
        for packed in frames.packed:
            self.kernels.unpack(packed, counts)
        return counts


def _one_batch(kernels: Kernels, frames: Frames) -> _Batch:
    """Make a single batch of all the frames."""
    (batch,) = _split_into_batches(kernels, frames, _on_device(kernels, frames), sys.maxsize)
    return batch


def _in_batches(
    kernels: Kernels, frames: Frames, loaded: Sequence[LoadedChunk], pixels: int, counts: int
) -> list[_Batch]:
    """Split frames into batches of about `counts` values, when `pixels` are taken of each frame."""
    block_counts = 0
    if isinstance(frames, CodedFrames):
        block_counts = loaded[0].streams[0].frames * pixels * frames.encoding.lanes_per_pixel
    length = max(counts // max(block_counts, 1), 1)
    return _split_into_batches(kernels, frames, loaded, min(length, _MOST_BLOCKS))


def _on_device(kernels: Kernels, frames: Frames) -> list[LoadedChunk]:
    """Return the chunks of encoded frames in device memory, uploading those that are on the host."""
    if isinstance(frames, RawFrames):
        return []
    loaded = []
    for each in frames.chunks:
        if isinstance(each, StoredChunk):
            data = kernels.upload(each.data)
            tables = [kernels.upload(table) for table in each.tables]
            streams, sums = frames.encoding.codec.blocks(frames.encoding, each.chunk, data, tables)
            loaded.append(LoadedChunk(each.chunk, data, streams, sums))
        else:
            loaded.append(each)
    return loaded


def _select(
    kernels: Kernels, matrix: DeviceMatrix, rows: slice | Indices | None, columns: Indices | None
) -> DeviceMatrix:
    """Return `matrix[rows][:, columns]`, as a view if that is possible. None selects everything."""
    if isinstance(rows, slice):
        matrix, rows = matrix.part(rows), None
    if rows is None and columns is None:
        return matrix
    shape = (matrix.rows if rows is None else rows.size, matrix.columns if columns is None else columns.size)
    result = kernels.new_matrix(*shape, matrix.itemsize)
    kernels.take(matrix, rows, columns, result)
    return result


def _split_into_batches(
    kernels: Kernels, frames: Frames, loaded: Sequence[LoadedChunk], length: int
) -> list[_Batch]:
    """Make batches of `length` blocks, leaving out the blocks that have no wanted frame."""
    positions = frames.positions
    if isinstance(frames, RawFrames):
        return [_Batch(kernels, frames, slice(0, len(positions)))]
    blocks = [block for chunk in loaded for block in chunk.streams]
    batches = []

    if isinstance(positions, range):  # without NumPy, each call of which would release the GIL
        start = bisect_right(blocks, positions.start, key=attrgetter("stop"))
        stop = bisect_left(blocks, positions.stop, key=attrgetter("first"))
        for at in range(start, stop, length):
            part = slice(at, min(at + length, stop))
            origin = blocks[at].first
            low = max(positions.start, origin)
            high = min(positions.stop, blocks[part.stop - 1].stop)
            rows = slice(low - positions.start, high - positions.start)
            picks = slice(low - origin, high - origin)
            sums = loaded[0].sums[part] if frames.strict else ()
            batches.append(_Batch(kernels, frames, rows, blocks[part], picks, sums))
        return batches

    # Scattered positions: find each block's share of them, and the rows at which those are decoded.
    edges = [block.first for block in blocks] + [blocks[-1].stop]
    cuts = pairwise(np.searchsorted(positions, edges).tolist())
    wanted = [
        (block, slice(low, high)) for block, (low, high) in zip(blocks, cuts, strict=True) if low < high
    ]
    for at in range(0, len(wanted), length):
        streams, shares = zip(*wanted[at : at + length], strict=True)
        first_rows = accumulate((block.frames for block in streams), initial=0)
        picked = [
            positions[share] + (first_row - block.first)
            for block, share, first_row in zip(streams, shares, first_rows, strict=False)
        ]
        rows = slice(shares[0].start, shares[-1].stop)
        batches.append(_Batch(kernels, frames, rows, streams, as_slice(np.concatenate(picked))))
    return batches
