"""Compress frames into bitshuffle+LZ4 chunks, and write those into HDF5 files, several files at once.

h5py takes one chunk a call, and holds its lock and the GIL for each. So HDF5 writes only a shard's first
chunk. The rest are appended to the file in bulk, and then their index: a version 1 B-tree, as the HDF5 File
Format Specification describes it in section III.A.1.
"""

import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, groupby, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from qem_dask import _native
from qem_dask.backends.choice import get_backend
from qem_dask.storage.output import Output, PartialFile
from qem_dask.util.memory import MIB, Bytes, HostArray, Indices, as_indices
from qem_dask.util.threads import Background

# A system lets one thread at a time write to a file, and one thread cannot keep up with all cores.
FILES_AT_ONCE = 8
_MOST_WAITING_BYTES = 1024 * MIB
_SIMD_LEVEL = _native.best_vectors()
# HDF5's oldest superblock, which an ARINA writes too. It has no checksum, and fixes the size of a node.
_OLDEST_SUPERBLOCK = b"\x89HDF\r\n\x1a\n\x00"
_END_OF_FILE_FIELD = 40
_NODE_CHILDREN = 64
_NODE_SIGNATURE = b"TREE\x01"  # of a tree of chunks
_NO_ADDRESS = -1


class Chunks(NamedTuple):
    """The compressed chunks of consecutive frames, one after another."""

    frames: range
    data: Bytes
    edges: Indices  # where each chunk starts in `data`, and where the last one ends

    @classmethod
    def joined(cls, frames: range, chunks: Sequence[bytes]) -> "Chunks":
        edges = np.cumsum([0, *map(len, chunks)], dtype=np.int64)
        return cls(frames, np.frombuffer(b"".join(chunks), np.uint8), edges)

    def part(self, frames: range) -> "Chunks":
        """Return the chunks that are among these frames."""
        first, stop = max(frames.start, self.frames.start), min(frames.stop, self.frames.stop)
        edges = self.edges[first - self.frames.start : stop - self.frames.start + 1]
        return Chunks(range(first, stop), self.data[edges[0] : edges[-1]], edges - edges[0])


def pack_frames(frames: range, values: HostArray) -> Chunks:
    """Compress each row of `values`, without the GIL."""
    frame_bytes, allocate = values[0].nbytes, get_backend("cpu").host_buffer
    room = allocate(len(values) * (frame_bytes + frame_bytes // 128 + 64))  # for LZ4 at its worst
    edges = np.zeros(len(values) + 1, np.int64)
    _native.pack_frames(values, frame_bytes, values.itemsize, room, edges[1:], _SIMD_LEVEL)
    edges = edges.cumsum()
    data = allocate(int(edges[-1]))  # so that the chunks take little memory while they wait
    data[:] = room[: data.size]
    return Chunks(frames, data, edges)


@contextmanager
def writing_hdf5(path: Path, mode: str = "w") -> Iterator[h5py.File]:
    """Open an HDF5 file for writing, so that a failed write becomes one plain OSError.

    HDF5's own error is a dump of its state, and closing the file then fails too.
    """
    try:
        file = h5py.File(path, mode, locking=False)
        try:
            yield file
        except BaseException:
            with suppress(OSError, RuntimeError):
                file.close()
            raise
        try:
            file.close()
        except RuntimeError as error:
            number = re.search(r"errno = (\d+)", str(error))
            raise OSError(number and int(number[1]), f"HDF5 could not finish {path.name}") from error
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, os.strerror(error.errno)) from None
        raise


class ShardWriter:
    """Adds frames to a data set that stores each as one chunk. Nothing else may write to its file."""

    def __init__(self, output: Output, path: Path, name: str, frames: range, slots: range) -> None:
        """Prepare to put `frames` of the scan at `slots`, the flat indices along the leading axes."""
        self.frames = frames
        self._output, self._path, self._name, self._slots = output, path, name, slots
        self._next = frames.start
        self._early: dict[int, Chunks] = {}  # by their first frame
        self._tree: _ChunkTree | None = None

    def add(self, chunks: Chunks) -> None:
        """Take chunks in any order. They are written in the order of their frames, which reads fastest."""
        self._early[chunks.frames.start] = chunks
        while due := self._early.pop(self._next, None):
            self._next = due.frames.stop
            if due.frames.start == self.frames.start:
                self._begin(due)
                due = due.part(due.frames[1:])
            if self._tree:
                self._tree.append(due)
            else:
                self._write_through_hdf5(due)
        if self._tree and self._next == self.frames.stop:
            self._tree.finish(self._origins(self.frames))

    def close(self) -> None:
        if self._tree:
            self._tree.close()

    def _begin(self, chunks: Chunks) -> None:
        """Have HDF5 write the first chunk, and take its index over if that is of the kind that we write."""
        first = chunks.part(chunks.frames[:1])
        with writing_hdf5(self._path, "r+") as file:
            dataset = file[self._name]
            self._shape, extent = dataset.shape, (*dataset.chunks, dataset.dtype.itemsize)
            (origin,) = self._origins(first.frames).tolist()
            is_empty = not dataset.id.get_storage_size()  # or else it has another scan of a series
            dataset.id.write_direct_chunk(origin, first.data)
            if not is_empty:
                return
            address = dataset.id.get_chunk_info(0).byte_offset
        content = self._path.read_bytes()
        numbers = (_NO_ADDRESS, _NO_ADDRESS, first.data.size, *origin, 0, address)
        root = content.find(_NODE_SIGNATURE + struct.pack(f"<BH{len(numbers)}q", 0, 1, *numbers))
        if content.startswith(_OLDEST_SUPERBLOCK) and root >= 0:
            file = PartialFile(self._output, self._path, create=False)
            self._tree = _ChunkTree(file, root, extent, (address, first.data.size), len(content))

    def _write_through_hdf5(self, chunks: Chunks) -> None:
        edges = chunks.edges.tolist()
        with writing_hdf5(self._path, "r+") as file:
            write = file[self._name].id.write_direct_chunk
            for origin, start, stop in zip(
                self._origins(chunks.frames).tolist(), edges, edges[1:], strict=False
            ):
                write(origin, chunks.data[start:stop])

    def _origins(self, frames: range) -> Indices:
        """Return, for each frame, the indices of its first value in the data set."""
        slots = self._slots.start + self._slots.step * (as_indices(frames) - self.frames.start)
        return np.stack(np.unravel_index(slots, (*self._shape[:-2], 1, 1)), axis=1)


class _ChunkTree:
    """The chunks of one data set as they are appended to its file, and the B-tree that lists them."""

    def __init__(
        self, file: PartialFile, root: int, extent: tuple[int, ...], first: tuple[int, int], end: int
    ) -> None:
        """Start from a tree whose `root` lists one chunk, of which `first` gives the address and size.

        `extent` is a chunk's shape, and then the bytes of one value, which HDF5 counts as a further axis.
        """
        self._file, self._root, self._extent, self._end = file, root, extent, end
        self._addresses, self._sizes = [np.array(first[:1])], [np.array(first[1:])]
        self.close = file.close

    def append(self, chunks: Chunks) -> None:
        self._addresses.append(self._end + chunks.edges[:-1])
        self._sizes.append(np.diff(chunks.edges))
        self._append(chunks.data)

    def finish(self, origins: Indices) -> None:
        """Write the tree, from its leaves up to the root, then sync and close the file."""
        # A key is a chunk's size, with no filter skipped, and its origin. One more key bounds the last chunk.
        keys = np.zeros((len(origins) + 1, 1 + len(self._extent)), np.int64)
        keys[:-1, 0], keys[:-1, 1:-1] = np.concatenate(self._sizes), origins
        keys[-1, 1:] = keys[-2, 1:] + self._extent
        children, level = np.concatenate(self._addresses), 0
        while len(children) > _NODE_CHILDREN:
            nodes, children = _nodes(level, keys, children, self._end)
            self._append(nodes)
            keys, level = np.concatenate([keys[:-1:_NODE_CHILDREN], keys[-1:]]), level + 1
        self._file.write(_nodes(level, keys, children, self._root)[0], self._root)
        self._file.write(struct.pack("<Q", self._end), _END_OF_FILE_FIELD)
        self._file.sync()
        self.close()

    def _append(self, data: Bytes) -> None:
        self._file.append(data, self._end)
        self._end += data.size


def _nodes(level: int, keys: Indices, children: Indices, start: int) -> tuple[Bytes, Indices]:
    """Lay out one level of a B-tree at the address `start`. Returns its bytes, and each node's address.

    In words of 8 bytes, a node is its signature, level and length; its two neighbours' addresses; and then
    a key before and after each child's address.
    """
    count, entry_words = -(-len(children) // _NODE_CHILDREN), keys.shape[1] + 1
    entries = np.zeros((count * _NODE_CHILDREN + 1, entry_words), np.int64)
    entries[: len(keys), :-1], entries[: len(children), -1] = keys, children
    numbers = np.arange(count, dtype=np.int64)
    lengths = np.minimum(len(children) - _NODE_CHILDREN * numbers, _NODE_CHILDREN)
    heads = int.from_bytes(_NODE_SIGNATURE + bytes([level]), "little") | lengths << 48
    last_keys = entries[_NODE_CHILDREN::_NODE_CHILDREN, :-1]
    neighbours = np.full((count, 2), _NO_ADDRESS)
    nodes = np.column_stack([heads, neighbours, entries[:-1].reshape(count, -1), last_keys])
    addresses = start + nodes[0].nbytes * numbers
    nodes[1:, 1], nodes[:-1, 2] = addresses[:-1], addresses[1:]
    return nodes.ravel().view(np.uint8), addresses


def overlapping(runs: Sequence[range], frames: range) -> range:
    """Return the indices of those of some consecutive runs that hold any of these frames."""
    first = bisect_right(runs, frames.start, key=attrgetter("stop"))
    return range(first, bisect_left(runs, frames.stop, key=attrgetter("start")))


def in_writing_order(shards: Sequence[ShardWriter], parts: Sequence[range]) -> list[range]:
    """Order consecutive parts of a scan so that a few shards take turns, and so are written in parallel."""
    runs = [shard.frames for shard in shards]
    by_shard = [list(own) for _, own in groupby(parts, lambda part: overlapping(runs, part).stop)]
    groups = (by_shard[first : first + FILES_AT_ONCE] for first in range(0, len(by_shard), FILES_AT_ONCE))
    return [part for group in groups for part in chain.from_iterable(zip_longest(*group)) if part]


def write_shards(shards: Sequence[ShardWriter], parts: Iterable[Chunks]) -> None:
    """Write every part of a scan into the shards that hold it, which are in the order of their frames."""
    runs = [shard.frames for shard in shards]
    writes: deque[tuple[Future[None], int]] = deque()  # each with its bytes
    threads = [Background("shard") for _ in range(FILES_AT_ONCE)]
    with ExitStack() as stack:
        for shard in shards:
            stack.callback(shard.close)
        for thread in threads:
            stack.callback(thread.stop)
        for chunks in parts:
            for index in overlapping(runs, chunks.frames):
                share = chunks.part(runs[index])
                write = threads[index % FILES_AT_ONCE].start(partial(shards[index].add, share))
                writes.append((write, share.data.size))
            while writes and (writes[0][0].done() or sum(size for _, size in writes) > _MOST_WAITING_BYTES):
                writes.popleft()[0].result()
        for unfinished, _ in writes:
            unfinished.result()
