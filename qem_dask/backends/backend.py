"""A backend works a chunk at a time: encode these frames, decode, compare, reduce or hold them.

It is handed bytes and gives back host arrays. It reads no source and starts no thread. The steps are
the codec's, and the work is done by a device's `Kernels`.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce, wraps
from itertools import accumulate
from typing import Any, ParamSpec

import numpy as np

from qem_dask.backends.dense import MOST_BLOCKS, Batch, in_batches, on_device, one_batch, taken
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
from qem_dask.codecs.kernels import (
    Buffer,
    DamagedRunError,
    Device,
    DeviceMatrix,
    DoesNotFitError,
    Kernels,
    RaggedArray,
    blocks_of,
)
from qem_dask.codecs.tables import BLOCK_FRAMES
from qem_dask.errors import GpuMemoryError
from qem_dask.util.memory import GIB, MIB, Bytes, HostArray, Indices, as_slice, split_range
from qem_dask.util.threads import Budget, Result
from qem_dask.util.timeline import stage

# A GPU works in half of its free memory, since a pool wastes some. More than this gains nothing.
_MOST_GPU_SCRATCH = 3 * GIB
LEAST_FREE_MEMORY = 512 * MIB
SCRATCH_PER_COUNT = 12  # bytes, to compare narrowed uint32 frames
_COUNTS_WIDENED_AT_ONCE = 2**21
_SLAB_ALIGNMENT = 256
_Given = ParamSpec("_Given")
_works_alone = ContextVar("works_alone", default=False)


class Arena:
    """Lasting memory, taken in slabs: each allocation on a GPU stalls all of its streams."""

    def __init__(self, device: Device, pieces: int) -> None:
        """It expects about so many pieces of similar size, so that the last slab is not mostly waste."""
        self._device, self._pieces = device, pieces
        self._rest: Buffer | None = None
        self._lock = threading.Lock()

    def take(self, size: int) -> Buffer:
        with self._lock:
            if self._rest is None or self._rest.size < size:
                wanted = min(self._pieces * (size + size // 16 + _SLAB_ALIGNMENT), self._device.slab_bytes)
                self._rest = self._device.persistent_buffer(max(wanted, size))
            piece, self._rest = self._rest[:size], self._rest[size + -size % _SLAB_ALIGNMENT :]
            self._pieces -= 1
        return piece

    def close(self) -> None:
        self._rest = None


def _with_less_memory_if_need_be(verb: Callable[_Given, Result]) -> Callable[_Given, Result]:
    """There may be less than was measured. Running out measures it again, and the next try runs alone."""

    @wraps(verb)
    def twice(*arguments: _Given.args, **options: _Given.kwargs) -> Result:
        with suppress(GpuMemoryError):
            return verb(*arguments, **options)
        token = _works_alone.set(True)
        try:
            return verb(*arguments, **options)
        finally:
            _works_alone.reset(token)

    return twice


class Backend:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.name, self.is_gpu, self.is_current = kernels.name, kernels.is_gpu, kernels.is_current
        self.host_buffer, self.user_array = kernels.host_buffer, kernels.user_array
        self._scratch = Budget(lambda: self._scratch_bytes)
        self.measure_memory()

    @_with_less_memory_if_need_be
    def encode(self, encoding: Encoding, frames: Frames) -> EncodedChunk:
        """A chunk, or a run of its blocks, in host memory. Raises DoesNotFitError."""
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2)):
            return self._encoded(encoding, frames, self.host_buffer)

    @_with_less_memory_if_need_be
    def decode(self, frames: Frames, pixels: Indices | None, into: Any, rows: Indices) -> None:
        """Put the frames, or some pixels of each, at `rows` of a NumPy array or a `user_array`."""
        kernels = self._kernels
        near = kernels.buffer_of(into)
        result = None if near is None else DeviceMatrix(near, len(into), into.shape[1], into.itemsize)
        with self._working(frames, 2 + frames.dtype.itemsize):
            for batch in in_batches(
                kernels, frames, on_device(kernels, frames), into.shape[1], self._batch_counts
            ):
                places = as_slice(rows[batch.rows])
                room = result.part(places) if result and isinstance(places, slice) else None
                counts = batch.counts(pixels, room)
                if result is None:
                    into[places] = self._on_host(counts, frames.dtype)
                elif room is None or counts.data is not room.data:
                    kernels.take(counts, None, None, result, rows[batch.rows])
                del counts

    @_with_less_memory_if_need_be
    def compare(
        self, frames: Frames, original: Frames | None, sampled: Indices
    ) -> tuple[ComparisonResult, HostArray]:
        """Diff every count, or with no `original` only decode it. Also returns the `sampled` rows."""
        with self._working(frames, 2 * frames.dtype.itemsize + 2), stage("check"):
            counts = one_batch(self._kernels, frames).counts()
            findings = ComparisonResult(counts.rows * counts.columns)
            if original is not None:
                expected = self._counts_beside(original)
                if not self._kernels.same_bytes([(counts.data, expected.data)]):
                    both = (self._on_host(each, frames.dtype) for each in (counts, expected))
                    findings = differences(frames.positions, *both)
            if not sampled.size:
                return findings, np.empty((0, frames.pixels), frames.dtype)
            return findings, self._on_host(
                taken(self._kernels, counts, as_slice(sampled), None), frames.dtype
            )

    @_with_less_memory_if_need_be
    def weighted_sums(
        self, frames: Frames, pixels: Indices | None, weights: HostArray, fields: Indices | None = None
    ) -> HostArray:
        """`counts[:, pixels] @ weights.T`, for up to three rows of whole weights. Integers add up exactly.

        `fields` adds those stored sums, for a range of whole blocks that have them.
        """
        kernels, heaviest = self._kernels, int(np.abs(weights).max(initial=0))
        with self._working(frames, 4):
            held = on_device(kernels, frames)
            batches = in_batches(kernels, frames, held, weights.shape[1], self._reduced_counts)
            if heaviest >= 2**15 or not _are_short(frames):
                parts = self._widened(batches, pixels, heaviest * weights.shape[1])
                return np.concatenate([_weighed(part, weights) for part in parts])
            short, totals = weights.astype(np.int16), []
            if weights.size or fields is None:
                totals += [kernels.weigh_frames(batch.values(pixels), short) for batch in batches]
            if fields is not None:
                sums = [block for chunk in held for block in chunk.sums if block.first in frames.positions]
                totals += [
                    kernels.total_fields(sums[at : at + MOST_BLOCKS], fields)
                    for at in range(0, len(sums), MOST_BLOCKS)
                ]
            terms = self._joined(totals).view(np.int64).reshape(-1, len(frames.positions), len(weights))
            return np.asarray(terms[0] + terms[1] if len(terms) == 2 else terms[0].copy())

    @_with_less_memory_if_need_be
    def total(self, frames: Frames, terms: int) -> HostArray:
        """Each pixel's sum over the frames, in a type that holds the sum of `terms` such frames."""
        with self._working(frames, 4):
            batches = in_batches(
                self._kernels, frames, on_device(self._kernels, frames), frames.pixels, self._reduced_counts
            )
            if not _are_short(frames):
                return sum_exactly(part.sum(axis=0) for part in self._widened(batches, None, terms))
            totals = self._kernels.upload(np.zeros(frames.pixels, np.int64))
            for batch in batches:
                self._kernels.total_lanes(batch.values(), totals)
            return np.array(self._kernels.download(totals).view(np.int64))

    @_with_less_memory_if_need_be
    def hold(self, encoding: Encoding, frames: Frames, arena: Arena) -> LoadedChunk:
        """Keep one stored chunk, or raw frames as a chunk."""
        kernels, codec = self._kernels, encoding.codec
        with self._working(frames, 2 * max(frames.dtype.itemsize, 2) * isinstance(frames, RawFrames)):
            if isinstance(frames, RawFrames):
                encoded = self._encoded(encoding, frames, arena.take)
                chunk = codec.place(encoded)
                return LoadedChunk(chunk, encoded.data, *codec.blocks(encoding, chunk, encoded.data, []))
            (stored,) = frames.chunks
            assert isinstance(stored, StoredChunk)
            if (data := kernels.buffer_of(stored.data)) is None:
                data, *tables = self._kept([stored.data, *stored.tables], arena)
            else:
                tables = self._kept(stored.tables, arena)
        return LoadedChunk(stored.chunk, data, *codec.blocks(encoding, stored.chunk, data, tables))

    def with_sums(self, frames: CodedFrames, arena: Arena) -> LoadedChunk:
        """A held chunk, with the sums that its codec leaves out."""
        (held,), encoding = frames.chunks, frames.encoding
        assert isinstance(held, LoadedChunk)
        with self._working(frames, 4):
            sums = self._kernels.encode_sums(one_batch(self._kernels, frames).values(), encoding.valid)
            kept = RaggedArray(*self._kept(sums, arena))
        return held._replace(sums=blocks_of(kept, encoding.fields, held.chunk.frame_range, BLOCK_FRAMES))

    def bytes_of(self, held: LoadedChunk) -> Bytes:
        with self._kernels.working():
            return self._kernels.download(held.data)

    # Memory

    def batch_frames(self, lanes: int, block: int, at_least: int = 1) -> int:
        """How many frames to hand over at a time: whole blocks."""
        return max(self._batch_counts // (block * lanes), -(-at_least // block)) * block

    def measure_memory(self, reserved: int = 0) -> int:
        """Fit the batches to what is free, less `reserved`. Returns what is free."""
        free = self.free_memory = self._kernels.free_memory()
        self._scratch_bytes = min(max(free - reserved, 0) // 2, _MOST_GPU_SCRATCH if self.is_gpu else free)
        self._batch_counts = min(self._kernels.batch_counts, self._scratch_bytes // SCRATCH_PER_COUNT)
        # A reduction keeps no other scratch, so it can afford the larger batches that fill a GPU.
        self._reduced_counts = self._batch_counts * (2 if self.is_gpu else 1)
        return free

    def has_room(self) -> bool:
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
        decoded = len(frames.positions)
        if isinstance(frames, CodedFrames):  # a single frame still costs its block
            block = frames.encoding.codec.block_frames(frames.chunks[0].chunk.frames)
            decoded = decoded if isinstance(frames.positions, range) else decoded * block
            decoded = max(min(decoded, self._batch_counts // frames.pixels), block)
        is_alone = _works_alone.get()
        try:
            with self._scratch.holding(
                sys.maxsize if is_alone else decoded * frames.pixels * bytes_per_count
            ):
                if is_alone:  # the others have left their scratch memory behind
                    self._kernels.release(host=False)
                with _naming_damage(frames), self._kernels.working():
                    yield
        except GpuMemoryError:
            self.release(host=False)
            raise

    # The way there

    def _encoded(self, encoding: Encoding, frames: Frames, allocate: Callable[[int], Any]) -> EncodedChunk:
        kernels = self._kernels
        with stage("decode"):
            if isinstance(frames, CodedFrames):  # another codec has the same lanes
                values = one_batch(kernels, frames).values()
            elif encoding.lanes_are_bytes:
                values = one_batch(kernels, frames).counts().as_items_of(2)
            else:
                values = self._as_lanes(one_batch(kernels, frames).counts(), encoding.markers())
        with stage("encode"):
            arrays, peaks = encoding.codec.encode(kernels, encoding, values)
            first = int(frames.positions[0])
            encoded, copies = encoding.codec.lay_out(range(first, first + values.rows), arrays, allocate)
            kernels.copy(copies)
            return encoded._replace(statistics=self._survey(encoding, values, peaks))

    def _as_lanes(self, counts: DeviceMatrix, markers: HostArray | None) -> DeviceMatrix:
        if counts.itemsize == 8:  # with each half narrowed, a number that fits is that number as uint32
            counts = self._kernels.recast(counts.as_items_of(4), 2).as_items_of(4)
        return self._kernels.recast(counts, 2, markers)

    def _survey(self, encoding: Encoding, values: DeviceMatrix, peaks: HostArray) -> CountStatistics:
        highest, full_lane = int(peaks.max()), 0xFF if encoding.dtype.itemsize == 1 else 0xFFFF
        if encoding.dtype.kind != "u" or encoding.is_narrowed or highest != full_lane:
            return CountStatistics(highest)
        # Only a pixel whose lanes have all been full can have held the all-ones value.
        full = (peaks.max(axis=0).reshape(encoding.pixels, -1) == full_lane).all(axis=1)
        if not (suspects := np.flatnonzero(full & encoding.valid.ravel())).size:
            return CountStatistics(highest)
        lanes = self._on_host(
            taken(self._kernels, values, None, encoding.lanes_of(suspects)), np.dtype(np.uint16)
        )
        return CountStatistics(
            highest, int((lanes.reshape(values.rows, suspects.size, -1) == full_lane).all(axis=2).sum())
        )

    def _kept(self, pieces: Sequence[Any], arena: Arena) -> list[Buffer]:
        """Lasting copies, in one allocation."""
        if not pieces:
            return []
        starts = list(accumulate((piece.size + -piece.size % 8 for piece in pieces), initial=0))
        buffer = arena.take(starts[-1])
        copies = [buffer[start : start + piece.size] for start, piece in zip(starts, pieces, strict=False)]
        self._kernels.copy(list(zip(copies, pieces, strict=True)))
        return copies

    # The way back

    def _counts_beside(self, frames: Frames) -> DeviceMatrix:
        """While others are being decoded. A device reports damage late, so it must be told apart."""
        if isinstance(frames, RawFrames):
            return one_batch(self._kernels, frames).counts()
        self._kernels.wait()
        with _naming_damage(frames):
            counts = one_batch(self._kernels, frames).counts()
            self._kernels.wait()
        return counts

    def _widened(self, batches: Sequence[Batch], pixels: Indices | None, growth: int) -> Iterator[HostArray]:
        """Some rows at a time, on the host, in a type that holds `growth` times the largest count."""
        for batch in batches:
            counts = self._on_host(batch.counts(pixels), batch.frames.dtype)
            kind: Any = np.float64
            if counts.dtype.kind in "ui":
                largest = max(int(counts.max(initial=0)), -int(counts.min(initial=0)))
                kind = np.int64 if largest * growth < 2**63 else object
            for rows in split_range(
                range(len(counts)), _COUNTS_WIDENED_AT_ONCE // max(counts.shape[1], 1) + 1
            ):
                with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
                    yield counts[rows.start : rows.stop].astype(kind)

    def _on_host(self, grid: DeviceMatrix, dtype: np.dtype[Any]) -> HostArray:
        return self._kernels.download(grid.data).view(dtype).reshape(grid.rows, grid.columns)

    def _joined(self, buffers: Sequence[Buffer]) -> Bytes:
        """Concatenate on the way to the host, for one wait in all."""
        stops = list(accumulate(buffer.size for buffer in buffers))
        joined = self.host_buffer(stops[-1])
        self._kernels.copy(
            [(joined[stop - part.size : stop], part) for stop, part in zip(stops, buffers, strict=True)]
        )
        return joined


@contextmanager
def _naming_damage(frames: Frames) -> Iterator[None]:
    try:
        yield
    except (DamagedRunError, DoesNotFitError) as error:
        if isinstance(frames, RawFrames):
            raise
        if isinstance(error, DamagedRunError):
            raise frames.damage(error) from None
        first, last = int(frames.positions[0]), int(frames.positions[-1])
        problem = f"frames {first}-{last} hold a value too large for {frames.encoding.stored_dtype}"
        raise frames.damage(DamagedRunError(problem, first)) from None


def _are_short(frames: Frames) -> bool:
    """True if the kernels can add them up."""
    return (
        frames.encoding.lanes_are_counts
        if isinstance(frames, CodedFrames)
        else frames.dtype in (np.uint8, np.uint16)
    )


def _weighed(counts: HostArray, weights: HostArray) -> HostArray:
    return np.stack([(counts * row.astype(counts.dtype)).sum(axis=1) for row in weights], axis=1)


def sum_exactly(parts: Iterable[HostArray]) -> HostArray:
    with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
        return reduce(np.add, parts)
