"""Reading an HDF5 source's frames, shard by shard."""

import math
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask import _native
from qem_dask.backends.frames import RawFrames
from qem_dask.codecs.kernels import PackedFrames
from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.sources.hdf5.checked import CheckedDataset, UnreadableChunkError
from qem_dask.sources.hdf5.chunk_index import LARGEST_GAP, ChunkIndex, cached_index
from qem_dask.sources.hdf5.filters import DEFAULT_BLOCK_BYTES
from qem_dask.sources.hdf5.opening import open_hdf5
from qem_dask.sources.hdf5.shards import Shard
from qem_dask.sources.reader import Reader, serpentine_order
from qem_dask.sources.stored import read_slots
from qem_dask.storage.system import read_into
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices, as_indices, new_table, runs_in
from qem_dask.util.text import ranges_text

_BLOCK_SIZE_FIELD = np.arange(8, 12)


class _Request(NamedTuple):
    shard: Shard
    slots: Indices
    rows: Indices

    def only(self, chosen: HostArray) -> "_Request":
        return _Request(self.shard, self.slots[chosen], self.rows[chosen])

    def damage(self, slot: int) -> SourceError:
        self.shard.array.file.check_unchanged()
        frame = (slot - self.shard.slot) // self.shard.stride
        return SourceError(
            f"{self.shard.array.file.path} is damaged: its frame {frame} (frame {self.shard.first + frame} "
            f"of the scan) has bad {self.shard.array.storage} data. "
            "Copy it again from where it was recorded."
        )


class ShardReader(Reader):
    def __init__(
        self, shards: Sequence[Shard], serpentine_columns: int | None = None, token: str = ""
    ) -> None:
        """`serpentine_columns` is set if every other scan row was recorded backwards."""
        self.shards, self.serpentine_columns = tuple(shards), serpentine_columns
        self.token = token or uuid.uuid4().hex  # no index outlives its run
        if shards:
            self.dtype, self.pixels = shards[0].array.dtype, math.prod(shards[0].array.detector)
            self.frames_per_chunk = math.prod((shards[0].array.chunks or ())[:-2])

    def read(self, positions: Indices | range, allocate: Allocator) -> RawFrames:
        """Bitshuffle+LZ4 chunks stay as they are, for the kernels. Any other kind is decoded here."""
        dense, packed = None, self._read_orderly(positions, allocate) if isinstance(positions, range) else []
        for request in () if packed else self._requests(as_indices(positions)):
            index = self._index_of_written(request)
            is_packed = index.packed[request.slots]
            if is_packed.any():
                packed += _read_packed(request.only(is_packed), index, allocate)
            if not is_packed.all():
                dense = (
                    new_table(allocate, len(positions), self.pixels, self.dtype) if dense is None else dense
                )
                _read_dense(request.only(~is_packed), dense)
        return RawFrames(positions, self.pixels, self.dtype, dense, packed)

    def boundaries(self) -> list[int]:
        return [shard.first for shard in self.shards]

    def middle_frames(self) -> dict[Path, int]:
        return {shard.array.file.path: shard.first + shard.frames // 2 for shard in self.shards}

    def part(self, frames: range) -> "ShardReader":
        margin = self.serpentine_columns or 0
        low, high = np.searchsorted(self._stops, [frames.start - margin, frames.stop - 1 + margin], "right")
        return ShardReader(self.shards[low : high + 1], self.serpentine_columns, self.token)

    def stored_bytes(self, frames: int) -> int:
        dense, array = self.pixels * self.dtype.itemsize, self.shards[0].array
        return frames * (min(dense, array.file.size // array.slots) if array.kernels_decode else 2 * dense)

    def check_unchanged(self) -> None:
        for file in {shard.array.file for shard in self.shards}:
            file.check_unchanged()

    def recorded_order(self, positions: Indices) -> Indices:
        return serpentine_order(positions, self.serpentine_columns)

    def unwritten_frames(self, shard: Shard) -> list[range]:
        written = cached_index(shard.array, self.token).written
        return runs_in(~written[shard.slot :: shard.stride][: shard.frames], shard.first)

    @cached_property
    def _stops(self) -> Indices:
        return np.array([shard.stop for shard in self.shards], np.int64)

    def _read_orderly(self, frames: range, allocate: Allocator) -> list[PackedFrames]:
        """Frames that lie as a detector writes them, with hardly a NumPy call: each would trade the GIL."""
        if self.serpentine_columns:
            return []
        stored = []
        for shard in self.shards[bisect_right(self.shards, frames.start, key=attrgetter("stop")) :]:
            if shard.first >= frames.stop:
                break
            first, stop = max(shard.first, frames.start), min(shard.stop, frames.stop)
            slots = range(shard.slot + first - shard.first, shard.slot + stop - shard.first)
            index = cached_index(shard.array, self.token)
            request = _Request(
                shard, _counting(slots), _counting(range(first - frames.start, stop - frames.start))
            )
            if (
                shard.stride != 1
                or not index.is_orderly
                or not (packed := _read_stretch(request, index, allocate))
            ):
                return []
            stored.append(packed)
        return stored

    def _requests(self, positions: Indices) -> Iterator[_Request]:
        frames = self.recorded_order(positions)
        owners = np.searchsorted(self._stops, frames, "right")
        for owner in np.flatnonzero(np.bincount(owners)):
            shard, rows = self.shards[owner], np.flatnonzero(owners == owner)
            yield _Request(shard, shard.slot + (frames[rows] - shard.first) * shard.stride, rows)

    def _index_of_written(self, request: _Request) -> ChunkIndex:
        index = cached_index(request.shard.array, self.token)
        if not index.written[request.slots].all():
            request.shard.array.file.check_unchanged()
            problem = never_written(request.shard, self.unwritten_frames(request.shard))
            raise IncompleteSourceError(problem, advice=ALLOW_INCOMPLETE_HINT)
        return index


ALLOW_INCOMPLETE_HINT = (
    "If the run was aborted, convert --allow-incomplete keeps the whole scan rows before the gap."
)


def never_written(shard: Shard, frames: list[range]) -> str:
    noun, verb = ("frame", "was") if sum(map(len, frames)) == 1 else ("frames", "were")
    return f"{shard.array.file.path}: {noun} {ranges_text(frames)} of the scan {verb} never written."


def _read_packed(request: _Request, index: ChunkIndex, allocate: Allocator) -> Iterator[PackedFrames]:
    request = request.only(np.argsort(index.addresses[request.slots], kind="stable"))
    sizes = index.sizes[request.slots]
    data, starts = _read_extents(request, index.addresses[request.slots], sizes, allocate)
    if sizes.min() <= _BLOCK_SIZE_FIELD[-1]:
        raise request.damage(int(request.slots[sizes.argmin()]))
    block_sizes = data[starts[:, None] + _BLOCK_SIZE_FIELD].view(">u4").ravel()
    for block_bytes in set(block_sizes.tolist()):
        chosen = block_sizes == block_bytes
        yield _packed_frames(request.only(chosen), data, starts[chosen], sizes[chosen], block_bytes)


@lru_cache(maxsize=1)
def _small_numbers() -> Indices:
    return np.arange(2**16)


def _counting(numbers: range) -> Indices:
    known = _small_numbers()
    return known[numbers.start : numbers.stop] if numbers.stop <= known.size else as_indices(numbers)


def _read_stretch(request: _Request, index: ChunkIndex, allocate: Allocator) -> PackedFrames | None:
    """Consecutive slots of an orderly array. None unless their chunks all start alike."""
    slots = slice(int(request.slots[0]), int(request.slots[-1]) + 1)
    addresses, sizes = index.addresses[slots], index.sizes[slots]
    data, starts = allocate(int(addresses[-1] + sizes[-1] - addresses[0])), np.empty(sizes.size, np.int64)
    with request.shard.array.file.opened() as descriptor:
        whole = read_into(descriptor, data, int(addresses[0])) == data.size
    if not whole or _native.rebase_chunks(data, addresses, starts) is not None:
        return None
    return _packed_frames(request, data, starts, sizes, int.from_bytes(data[8:12].data, "big"))


def _packed_frames(
    request: _Request, data: Bytes, starts: Indices, sizes: Indices, block_bytes: int
) -> PackedFrames:
    def damage(index: int) -> SourceError:
        return request.damage(int(request.slots[index]))

    block_bytes = block_bytes or DEFAULT_BLOCK_BYTES
    if block_bytes >= 2**31 or block_bytes % (8 * request.shard.array.dtype.itemsize):
        raise damage(0)
    return PackedFrames(data, starts, sizes, request.rows, block_bytes, damage)


def _read_extents(
    request: _Request, addresses: Indices, sizes: Indices, allocate: Allocator
) -> tuple[Bytes, Indices]:
    """Read chunks at rising addresses into one buffer. Also returns where each starts in it."""
    ends = np.maximum.accumulate(addresses + sizes)
    opens_stretch = np.concatenate([[True], addresses[1:] - ends[:-1] > LARGEST_GAP])
    firsts = np.flatnonzero(opens_stretch)
    lengths = np.maximum.reduceat(ends, firsts) - addresses[firsts]
    places = np.cumsum(lengths) - lengths
    data = allocate(int(lengths.sum()))
    with request.shard.array.file.opened() as descriptor:
        for first, place, length in zip(firsts.tolist(), places.tolist(), lengths.tolist(), strict=True):
            if read_into(descriptor, data[place : place + length], int(addresses[first])) < length:
                raise request.damage(int(request.slots[first]))
    return data, addresses + (places - addresses[firsts])[np.cumsum(opens_stretch) - 1]


def _read_dense(request: _Request, frames: HostArray) -> None:
    array = request.shard.array
    with open_hdf5(array.file.path) as file:
        try:
            read_slots(CheckedDataset(file[array.name]), request.slots, frames, request.rows)
        except UnreadableChunkError as error:
            first = np.ravel_multi_index(error.origin[:-2], array.shape[:-2])
            raise request.damage(int(request.slots[request.slots >= first].min())) from None
