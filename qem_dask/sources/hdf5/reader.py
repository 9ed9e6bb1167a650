"""Read an acquisition's frames from its shards, and tell which frames were never written."""

import math
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask import _native
from qem_dask.backends.frames import RawFrames
from qem_dask.codecs.constants import (
    BITSHUFFLE_DEFAULT_BLOCK_BYTES,
    BITSHUFFLE_HEADER_BYTES,
)
from qem_dask.codecs.kernels import PackedFrames
from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.sources.chunk_layers import LayerCache, held_bytes
from qem_dask.sources.hdf5.boxes import DamagedChunkError, StoredDataset
from qem_dask.sources.hdf5.layout import (
    LARGEST_GAP,
    ChunkIndex,
    FrameArray,
    cached,
    chunk_index,
    counting,
    read_extents,
    stored_frames,
)
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.source import Reader, serpentine_order
from qem_dask.sources.stored import read_slots
from qem_dask.storage.system import read_into
from qem_dask.util.memory import (
    Allocator,
    Bytes,
    HostArray,
    Indices,
    Mask,
    as_indices,
    new_table,
    runs_in,
)
from qem_dask.util.text import ranges_text

_BLOCK_SIZE_FIELD = np.arange(8, BITSHUFFLE_HEADER_BYTES)  # of a chunk's header
ALLOW_INCOMPLETE_HINT = (
    "If the run was aborted, convert --allow-incomplete keeps the whole scan rows before the gap."
)
_MOST_COUNTS_READ = 2**24


class Shard(NamedTuple):
    """A run of frames in one array: frame `first + i` of the acquisition is slot `slot + i * stride`."""

    array: FrameArray
    first: int
    frames: int
    slot: int = 0
    stride: int = 1

    @property
    def stop(self) -> int:
        return self.first + self.frames


class Gap(NamedTuple):
    """A place where frames are missing. An aborted run can be converted up to its first gap."""

    frame: int
    problem: str
    is_damage: bool = False  # something is there, but wrong, so waiting will not bring those frames

    @classmethod
    def from_error(cls, frame: int, error: SourceError) -> "Gap":
        return cls(frame, str(error), is_damage=not isinstance(error, IncompleteSourceError))


class _ShardRequest(NamedTuple):
    """The `slots` to read from one shard, and the `rows` of the result that they fill."""

    shard: Shard
    slots: Indices
    rows: Indices

    def only(self, chosen: HostArray) -> "_ShardRequest":
        return _ShardRequest(self.shard, self.slots[chosen], self.rows[chosen])

    def damage(self, slot: int) -> SourceError:
        """Make the error for a slot whose data is bad, unless the file has changed."""
        self.shard.array.file.check_unchanged()
        frame = (slot - self.shard.slot) // self.shard.stride
        return SourceError(
            f"{self.shard.array.file.path} is damaged: its frame {frame} (frame {self.shard.first + frame} "
            f"of the scan) has bad {self.shard.array.storage} data. "
            "Copy it again from where it was recorded."
        )


class ShardReader(Reader):
    """Reads an acquisition's frames from its shards."""

    def __init__(
        self,
        shards: Sequence[Shard],
        serpentine_columns: int | None = None,
        token: str = "",
        layers: LayerCache | None = None,
    ) -> None:
        """Take the shards in order. `serpentine_columns` is set if every other row was recorded backwards."""
        self.shards, self.serpentine_columns = tuple(shards), serpentine_columns
        self.token = token or uuid.uuid4().hex  # no index outlives its run
        self._layers = layers
        if shards:
            self.dtype, self.pixels = shards[0].array.dtype, math.prod(shards[0].array.detector)
            self.frames_per_chunk = math.prod((shards[0].array.chunks or ())[:-2])
            if self.frames_per_chunk > 1:
                self._layers = layers or LayerCache()

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        """Read frames. Bitshuffle+LZ4 chunks stay packed, for the kernels; any other kind is decoded here."""
        if isinstance(positions, range) and (packed := self._read_orderly(positions, allocate)):
            return RawFrames(positions, self.pixels, self.dtype, None, packed)
        dense, packed = None, []
        for request in self._requests(as_indices(positions)):
            self._check_written(request)
            array = request.shard.array
            if array.kernels_decode:  # then each cell is a slot
                index = cached(chunk_index, array, self.token)
                chunks = index.at(np.searchsorted(index.cells, request.slots))
                is_packed = chunks.skipped == 0
                if is_packed.any():
                    packed += _read_packed(request.only(is_packed), chunks.at(is_packed), allocate)
                request = request.only(~is_packed)
            if request.slots.size:
                if dense is None:
                    dense = new_table(allocate, len(positions), self.pixels, self.dtype)
                self._read_dense(request, dense)
        return RawFrames(positions, self.pixels, self.dtype, dense, packed)

    def boundaries(self) -> list[int]:
        return [shard.first for shard in self.shards]

    def middle_frames(self) -> dict[Path, int]:
        return {shard.array.file.path: shard.first + shard.frames // 2 for shard in self.shards}

    def part(self, frames: range) -> "ShardReader":
        margin = self.serpentine_columns or 0
        low, high = np.searchsorted(self._stops, [frames.start - margin, frames.stop - 1 + margin], "right")
        return ShardReader(self.shards[low : high + 1], self.serpentine_columns, self.token, self._layers)

    def stored_bytes(self, frames: int) -> int:
        dense, array = self.pixels * self.dtype.itemsize, self.shards[0].array
        if array.kernels_decode:
            return frames * min(dense, array.file.size // array.slots)
        return frames * dense + max(frames * dense // 4, held_bytes(StoredDataset(array, self.token)))

    def batch_frames(self, most: int, block: int) -> int:
        """Take the longest batches of chunks that all cores can decode together.

        A few such batches are under way, and finish in turn, so the GPU and the sink work meanwhile. A small
        batch for each core would have them all wait for the GPU at once, and all reach the sink at the end.
        """
        array = self.shards[0].array
        if array.format and array.chunks and array.has_addresses and not array.kernels_decode:
            return most
        return super().batch_frames(most, block)

    def check_unchanged(self) -> None:
        for file in {shard.array.file for shard in self.shards}:
            file.check_unchanged()

    def recorded_order(self, positions: Indices) -> Indices:
        return serpentine_order(positions, self.serpentine_columns)

    def unwritten_frames(self, shard: Shard) -> list[range]:
        """List the runs of a shard's frames that were never written, by their numbers in the scan."""
        written = cached(_written_slots, shard.array, self.token)
        wanted = written[shard.slot :: shard.stride][: shard.frames]
        return [] if wanted.all() else runs_in(~wanted, shard.first)

    @cached_property
    def _stops(self) -> Indices:
        return np.array([shard.stop for shard in self.shards], np.int64)

    def _read_orderly(self, frames: range, allocate: Allocator) -> list[PackedFrames]:
        """Read frames that lie as a detector writes them. Returns nothing if they lie otherwise.

        This is the hot path. It makes hardly a NumPy call, since each would hand the GIL to another thread.
        """
        if self.serpentine_columns:
            return []
        stored = []
        for shard in self.shards[bisect_right(self.shards, frames.start, key=attrgetter("stop")) :]:
            if shard.first >= frames.stop:
                break
            first, stop = max(shard.first, frames.start), min(shard.stop, frames.stop)
            slots = range(shard.slot + first - shard.first, shard.slot + stop - shard.first)
            if shard.stride != 1 or not shard.array.kernels_decode:
                return []
            index = cached(chunk_index, shard.array, self.token)
            request = _ShardRequest(
                shard, counting(slots), counting(range(first - frames.start, stop - frames.start))
            )
            packed = _read_consecutive(request, index, allocate) if index.is_orderly else None
            if not packed:
                return []
            stored.append(packed)
        return stored

    def _requests(self, positions: Indices) -> Iterator[_ShardRequest]:
        frames = self.recorded_order(positions)
        owners = np.searchsorted(self._stops, frames, "right")
        for owner in np.flatnonzero(np.bincount(owners)):
            shard, rows = self.shards[owner], np.flatnonzero(owners == owner)
            yield _ShardRequest(shard, shard.slot + (frames[rows] - shard.first) * shard.stride, rows)

    def _check_written(self, request: _ShardRequest) -> None:
        if not cached(_written_slots, request.shard.array, self.token)[request.slots].all():
            request.shard.array.file.check_unchanged()
            problem = never_written(request.shard, self.unwritten_frames(request.shard))
            raise IncompleteSourceError(problem, advice=ALLOW_INCOMPLETE_HINT)

    def _read_dense(self, request: _ShardRequest, frames: HostArray) -> None:
        shard, array = request.shard, request.shard.array
        stored, width = StoredDataset(array, self.token), math.prod(array.shape[1:-2])
        takes_whole_rows = shard.stride == 1 and not shard.slot % width and not shard.frames % width
        try:
            cached = self._layers.around(stored) if self._layers and takes_whole_rows else stored
            read_slots(cached, request.slots, frames, request.rows)
        except DamagedChunkError as error:
            first = np.ravel_multi_index(error.origin[:-2], array.shape[:-2])
            slot = request.slots[request.slots >= first].min(initial=request.slots.max())
            raise request.damage(int(slot)) from None


def never_written(shard: Shard, frames: list[range]) -> str:
    noun, verb = ("frame", "was") if sum(map(len, frames)) == 1 else ("frames", "were")
    return f"{shard.array.file.path}: {noun} {ranges_text(frames)} of the scan {verb} never written."


def _read_packed(request: _ShardRequest, chunks: ChunkIndex, allocate: Allocator) -> Iterator[PackedFrames]:
    """Read a request's chunks, which lie anywhere in their file, and group them by their block size."""
    order = np.argsort(chunks.addresses, kind="stable")
    request, sizes = request.only(order), chunks.sizes[order]
    data, starts = read_extents(
        request.shard.array.file, chunks.addresses[order], sizes, LARGEST_GAP, allocate
    )
    if sizes.min() <= _BLOCK_SIZE_FIELD[-1]:
        raise request.damage(int(request.slots[sizes.argmin()]))
    block_sizes = data[starts[:, None] + _BLOCK_SIZE_FIELD].view(">u4").ravel()
    for block_bytes in set(block_sizes.tolist()):
        chosen = block_sizes == block_bytes
        yield _packed_frames(request.only(chosen), data, starts[chosen], sizes[chosen], block_bytes)


def _read_consecutive(request: _ShardRequest, index: ChunkIndex, allocate: Allocator) -> PackedFrames | None:
    """Read consecutive slots of an orderly array at once. Returns None if their chunks' headers differ."""
    slots = slice(int(request.slots[0]), int(request.slots[-1]) + 1)
    addresses, sizes = index.addresses[slots], index.sizes[slots]
    data, starts = allocate(int(addresses[-1] + sizes[-1] - addresses[0])), np.empty(sizes.size, np.int64)
    with request.shard.array.file.opened() as descriptor:
        whole = read_into(descriptor, data, int(addresses[0])) == data.size
    if not whole or _native.rebase_chunks(data, addresses, starts) is not None:
        return None
    return _packed_frames(
        request, data, starts, sizes, int.from_bytes(data[8:BITSHUFFLE_HEADER_BYTES].data, "big")
    )


def _packed_frames(
    request: _ShardRequest, data: Bytes, starts: Indices, sizes: Indices, block_bytes: int
) -> PackedFrames:
    def damage(index: int) -> SourceError:
        return request.damage(int(request.slots[index]))

    block_bytes = block_bytes or BITSHUFFLE_DEFAULT_BLOCK_BYTES
    if block_bytes >= 2**31 or block_bytes % (8 * request.shard.array.dtype.itemsize):
        raise damage(0)
    return PackedFrames(data, starts, sizes, request.rows, block_bytes, damage)


def _written_slots(array: FrameArray, token: str) -> Mask:
    """Tell for each slot whether its frame was written."""
    written = stored_frames(array, token)
    if not array.allocates_by_frame:
        with open_hdf5(array.file.path) as file:
            fill = np.full(1, file[array.name].fillvalue, array.dtype)
        _drop_trailing_fill(StoredDataset(array, token), fill.view(f"u{fill.itemsize}"), written)
    return written


def _drop_trailing_fill(array: StoredDataset, fill: HostArray, written: Mask) -> None:
    """Mark the last frames as never written if they hold only the fill value.

    Where frames share their storage, nothing else shows an abort. Zeros are also what a dark frame holds, so
    zeros count only just before chunks that are missing.
    """
    if written.all() and not fill.any():
        return
    stop = written.size if written.all() else int(written.argmin())
    count = 1  # of frames to look at next, going backwards
    pixels = math.prod(array.shape[-2:])
    while stop:
        slots = np.arange(max(stop - count, 0), stop)
        frames = np.empty((slots.size, pixels), array.dtype)
        try:
            read_slots(array, slots, frames)
        except DamagedChunkError:
            return  # reading those frames will say so
        real = slots[(frames.view(fill.dtype) != fill).any(axis=1)]
        first_blank = real[-1] + 1 if real.size else slots[0]
        written[first_blank:stop] = False
        if real.size:
            return
        stop = int(slots[0])
        count = min(2 * count, _MOST_COUNTS_READ // pixels + 1)
