"""Encoding, decoding, comparing, summing and loading frames on one device, a chunk at a time.

A backend takes bytes and returns host arrays. It reads no source and starts no thread. The codec decides
the steps, and the device's `Kernels` run them.
"""

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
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
from qem_dask.codecs.compact import Compact
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import (
    Block,
    Buffer,
    DamagedStreamError,
    Device,
    DeviceMatrix,
    DoesNotFitError,
    Kernels,
    LaneStatistics,
    RaggedArray,
    blocks_of,
)
from qem_dask.codecs.reductions import Counts, ImageUpdate, Reductions, Streams, Weights
from qem_dask.errors import GpuMemoryError
from qem_dask.util.memory import GIB, MIB, Bytes, HostArray, Indices, as_indices, as_slice, new_table
from qem_dask.util.progress import stage
from qem_dask.util.threads import Budget, Result

# A GPU works in half of its free memory, since a pool wastes some. More than this gains nothing.
_MOST_GPU_SCRATCH = 3 * GIB
LEAST_FREE_MEMORY = 512 * MIB
SCRATCH_PER_COUNT = 12  # bytes, to compare narrowed uint32 frames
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
        self.has_arrays = kernels.has_arrays
        self.keeps_images = kernels.keeps_images
        self.is_current = kernels.is_current
        self.host_buffer = kernels.host_buffer
        self.user_array = kernels.user_array
        self.binned = kernels.binned
        self._scratch = Budget(lambda: self.scratch_bytes)
        self.measure_memory()

    @_retry_when_out_of_memory
    def encode(self, encoding: Encoding, frames: Frames) -> EncodedChunk:
        """Encode a chunk, or consecutive blocks of one, into host memory.

        Raises DoesNotFitError if a count is too large for the stored type.
        """
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
            return self._encode(encoding, frames, self.host_buffer)

    def encoded_bytes(self, encoding: Encoding, frames: Frames) -> int:
        """Return the size of the chunk that `encode` would make."""
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
            return sum(self._encode(encoding, frames, self.host_buffer).sizes)

    def measure(self, encoding: Encoding, frames: Frames) -> LaneStatistics:
        """Do only the first pass of `encode`, for the compact codec and on a CPU."""
        assert isinstance(encoding.codec, Compact)
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
            values = self._lanes_to_encode(encoding, frames)
            with stage("encode"):
                return encoding.codec.measure(self._kernels, encoding, values)

    @_retry_when_out_of_memory
    def decode(self, frames: Frames, pixels: Indices | None, into: Any, rows: Indices | range) -> None:
        """Put the frames, or some pixels of each, at `rows` of a NumPy array or a `user_array`."""
        with self._working(frames, 2 + frames.dtype.itemsize):
            self._decode(frames, pixels, into, rows)

    @_retry_when_out_of_memory
    def apply(
        self, frames: Frames, pixels: Indices | None, function: Callable[[Any], Result], *, on_host: bool
    ) -> Result:
        """Decode the frames into an array on the device, or `on_host`, and return `function` of that array.

        The function runs inside the device's queue, so it may call `binned`, and no other method.
        """
        shape = (len(frames.positions), frames.pixels if pixels is None else pixels.size, frames.dtype)
        with self._working(frames, 2 + frames.dtype.itemsize):
            counts = new_table(self.host_buffer, *shape) if on_host else self._kernels.scratch_array(*shape)
            self._decode(frames, pixels, counts, range(len(counts)))
            return function(counts)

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
    def reduce(
        self, frames: Frames, pixels: Indices | None, function: Callable[[Reductions, Counts], Result]
    ) -> Result:
        """Return `function` of the device's sums and of some pixels of the frames, which decode on demand."""
        with self._working(frames, 4):
            return function(self._kernels, self._counts(frames, _on_device(self._kernels, frames), pixels))

    @_retry_when_out_of_memory
    def sum_tiles(self, frames: CodedFrames, fields: Indices, pixels: Indices, weights: Weights) -> HostArray:
        """Do `sum_weighted` for one set, and add the stored sums of `fields`. The frames must have those."""
        with self._working(frames, 4):
            loaded = _on_device(self._kernels, frames)
            sums = _joined([chunk.sums for chunk in loaded])
            start = self._kernels.total_fields(sums[_blocks_under(sums, frames.positions)], fields)
            return self._kernels.sum_weighted(self._counts(frames, loaded, pixels), weights, start)

    def update_images(self, updates: Sequence[ImageUpdate]) -> HostArray:
        """Do the device's `update_images`, which needs no scratch memory to speak of."""
        with self._kernels.working():
            self._kernels.hurry()
            return self._kernels.update_images(updates)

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
        self.scratch_bytes = min(max(free - reserved, 0) // 2, _MOST_GPU_SCRATCH if self.is_gpu else free)
        self._batch_counts = min(self._kernels.batch_counts, self.scratch_bytes // SCRATCH_PER_COUNT)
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
            first = frames.chunks[0]
            if isinstance(first, LoadedChunk):
                block = first.streams[0].frames
            else:
                block = frames.encoding.codec.block_frames(first.chunk.frames)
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
                    if isinstance(frames, CodedFrames) and isinstance(frames.chunks[0], LoadedChunk):
                        self._kernels.hurry()
                    elif not is_alone:  # what is uploaded, and the tables: a third as much as the counts
                        self._kernels.stock(needed // 3)
                    yield
        except GpuMemoryError:
            self.release(host=False)
            raise

    # Encoding

    def _encode(self, encoding: Encoding, frames: Frames, allocate: Callable[[int], Any]) -> EncodedChunk:
        kernels, values = self._kernels, self._lanes_to_encode(encoding, frames)
        with stage("encode"):
            arrays, maxima = encoding.codec.encode(kernels, encoding, values)
            first = int(frames.positions[0])
            encoded, copies = encoding.codec.lay_out(range(first, first + values.rows), arrays, allocate)
            kernels.copy(copies)
            return encoded._replace(statistics=self._count_statistics(encoding, values, maxima))

    def _lanes_to_encode(self, encoding: Encoding, frames: Frames) -> DeviceMatrix:
        with stage("decode"):
            if isinstance(frames, CodedFrames):  # another codec has the same lanes
                return _one_batch(self._kernels, frames).values()
            if encoding.codec.has_kernel_streams and (still_packed := self._packed_lanes(encoding, frames)):
                return still_packed
            counts = _one_batch(self._kernels, frames).counts()
            if encoding.lanes_are_bytes:
                return counts.as_items_of(2)
            return self._as_lanes(counts, encoding.markers())

    def _packed_lanes(self, encoding: Encoding, frames: RawFrames) -> DeviceMatrix | None:
        """Leave frames that are all packed for the device to unpack as it encodes, if it can."""
        if frames.dense is not None:
            return None
        layout = (frames.pixels, frames.dtype.itemsize, encoding.lanes)
        return self._kernels.packed_lanes(frames.packed, *layout, encoding.markers())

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

    def _decode(self, frames: Frames, pixels: Indices | None, into: Any, rows: Indices | range) -> None:
        kernels = self._kernels
        buffer = kernels.buffer_of(into)
        result = None if buffer is None else DeviceMatrix(buffer, len(into), into.shape[1], into.itemsize)
        loaded = _on_device(kernels, frames)
        most = sys.maxsize if result and _decodes_in_place(frames, loaded, rows) else self._batch_counts
        for batch in _in_batches(kernels, frames, loaded, into.shape[1], most):
            own = rows[batch.rows]
            places = slice(own.start, own.stop) if isinstance(own, range) else as_slice(own)
            room = result.part(places) if result and isinstance(places, slice) else None
            counts = batch.counts(pixels, room)
            if result is None and isinstance(places, slice):  # the kernels cannot write to `into`
                kernels.download_into(np.frombuffer(into[places].view(np.uint8), np.uint8), counts.data)
            elif result is None:
                into[places] = self._on_host(counts, frames.dtype)
            elif room is None or counts.data is not room.data:
                kernels.take(counts, None, None, result, as_indices(own))
            del counts  # so that the next batch can reuse its memory

    def _counts(self, frames: Frames, loaded: Sequence[LoadedChunk], pixels: Indices | None) -> Counts:
        """Prepare some pixels of the frames for a sum."""
        width = frames.pixels if pixels is None else pixels.size
        dtype = frames.dtype
        if isinstance(frames, CodedFrames) and not frames.encoding.codec.is_lossy:
            dtype = frames.encoding.stored_dtype
        batches = _in_batches(self._kernels, frames, loaded, width, self._reduced_counts)
        if dtype.itemsize == 1 and dtype.kind not in "ui":
            widened = (self._as_float32(batch.counts(pixels), dtype) for batch in batches)
            return Counts(np.dtype(np.float32), len(frames.positions), width, widened)
        return Counts(dtype, len(frames.positions), width, (batch.lanes(pixels) for batch in batches))

    def _as_float32(self, counts: DeviceMatrix, dtype: np.dtype[Any]) -> DeviceMatrix:
        """Widen floats of a type that only the host knows, and return their lanes."""
        widened = self._on_host(counts, dtype).astype(np.float32)
        return DeviceMatrix(self._kernels.upload(widened), counts.rows, 2 * counts.columns)

    def _on_host(self, matrix: DeviceMatrix, dtype: np.dtype[Any]) -> HostArray:
        return self._kernels.download(matrix.data).view(dtype).reshape(matrix.rows, matrix.columns)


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

    def lanes(self, pixels: Indices | None) -> DeviceMatrix | Streams:
        """Return the lanes of the stored type, which are left encoded if they are whole blocks."""
        frames = self.frames
        if isinstance(frames, RawFrames) or frames.encoding.codec.is_lossy:
            counts = self.counts(pixels)
            return self.kernels.recast(counts, 2) if counts.itemsize == 1 else counts.as_items_of(2)
        if isinstance(frames.positions, range) and frames.encoding.codec.has_kernel_streams:
            rows = self.streams[-1].stop - self.streams[0].first
            if self.picks == slice(0, rows):
                return Streams(
                    self.streams, frames.encoding.lanes_of(pixels), rows, partial(self.values, pixels)
                )
        return self.values(pixels)

    def values(self, pixels: Indices | None = None, room: DeviceMatrix | None = None) -> DeviceMatrix:
        """Decode the uint16 lanes of encoded frames."""
        kernels, frames = self.kernels, self.frames
        assert isinstance(frames, CodedFrames)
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
            is_on_host = isinstance(frames.dense, np.ndarray)
            data = self.kernels.upload(frames.dense) if is_on_host else self.kernels.buffer_of(frames.dense)
            counts = DeviceMatrix(data, *shape)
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


def _decodes_in_place(frames: Frames, loaded: Sequence[LoadedChunk], rows: Indices | range) -> bool:
    """Tell whether the frames are whole blocks that go to consecutive rows, without scratch memory."""
    positions = frames.positions
    if isinstance(frames, RawFrames) or not (isinstance(rows, range) and isinstance(positions, range)):
        return False
    encoding, blocks = frames.encoding, _joined([chunk.streams for chunk in loaded])
    under = _blocks_under(blocks, positions)
    is_whole = range(blocks[under.start].first, blocks[under.stop - 1].stop) == positions
    return (
        is_whole
        and encoding.lanes_are_bytes
        and encoding.codec.has_kernel_streams
        and not encoding.codec.is_lossy
    )


def _joined(lists: Sequence[list[Block]]) -> list[Block]:
    return lists[0] if len(lists) == 1 else [block for blocks in lists for block in blocks]


def _blocks_under(blocks: Sequence[Block], positions: Indices | range) -> slice:
    """Find the blocks from the one with the first position to the one with the last."""
    start = bisect_right(blocks, positions[0], key=attrgetter("stop"))
    return slice(start, bisect_right(blocks, positions[-1], key=attrgetter("first")))


def _split_into_batches(
    kernels: Kernels, frames: Frames, loaded: Sequence[LoadedChunk], length: int
) -> list[_Batch]:
    """Make batches of `length` blocks, leaving out the blocks that have no wanted frame."""
    positions = frames.positions
    if isinstance(frames, RawFrames):
        return [_Batch(kernels, frames, slice(0, len(positions)))]
    blocks = _joined([chunk.streams for chunk in loaded])
    batches = []

    if isinstance(positions, range):  # without NumPy, each call of which would release the GIL
        under = _blocks_under(blocks, positions)
        for at in range(under.start, under.stop, length):
            part = slice(at, min(at + length, under.stop))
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
