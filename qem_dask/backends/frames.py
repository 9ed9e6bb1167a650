"""The frames that a backend takes, raw or encoded, and the result of comparing two sets of them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from qem_dask.codecs.base import Chunk, Encoding
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import Block, Buffer, DamagedStreamError, PackedFrames
from qem_dask.util.memory import Bytes, HostArray, Indices

_DIFFERENCES_SHOWN = 10


class RawFrames(NamedTuple):
    """Frames as a source stores them. Each row is either in `dense` or in one of `packed`."""

    positions: Indices | range
    pixels: int
    dtype: np.dtype[Any]
    dense: Any  # None, or positions x pixels in native byte order: NumPy's, or from `Backend.apply`
    packed: Sequence[PackedFrames] = ()


class StoredChunk(NamedTuple):
    """An encoded chunk in host memory."""

    chunk: Chunk
    data: Bytes
    tables: list[Bytes]


class LoadedChunk(NamedTuple):
    """An encoded chunk in a backend's memory, or the blocks of several, with no `data` of their own."""

    chunk: Chunk
    data: Buffer
    streams: list[Block]
    sums: list[Block]


class CodedFrames(NamedTuple):
    """Some frames of encoded chunks."""

    positions: Indices | range  # rising, and all inside the chunks
    encoding: Encoding
    chunks: Sequence[StoredChunk | LoadedChunk]
    damage: Callable[[DamagedStreamError], Exception]  # the error that names the file
    strict: bool = False  # also compare the stored sums with the counts; whole blocks of one chunk only

    @property
    def pixels(self) -> int:
        return self.encoding.pixels

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.encoding.dtype

    @property
    def has_sums(self) -> bool:
        """True if the frames are consecutive whole blocks, and their tile sums are stored."""
        first, last, positions = self.chunks[0], self.chunks[-1], self.positions
        are_stored = bool(first.sums) if isinstance(first, LoadedChunk) else self.encoding.codec.has_sums
        if not (are_stored and isinstance(positions, range)):
            return False
        return _is_block_edge(first, positions.start) and _is_block_edge(last, positions.stop)


def _is_block_edge(chunk: StoredChunk | LoadedChunk, frame: int) -> bool:
    """Tell whether a block of the chunk's sums starts at `frame`, or the chunk stops there."""
    if frame == chunk.chunk.frame_range.stop:
        return True
    if isinstance(chunk, StoredChunk):
        return (frame - chunk.chunk.first) % BLOCK_FRAMES == 0
    return chunk.sums[bisect_right(chunk.sums, frame, key=attrgetter("first")) - 1].first == frame


Frames = RawFrames | CodedFrames


class Difference(NamedTuple):
    """One count that differs between a copy and its source."""

    frame: int
    pixel: int
    found: Any
    expected: Any


class ComparisonResult(NamedTuple):
    """How many counts were compared and how many differ, with the first few differences."""

    compared: int = 0
    differing: int = 0
    first: tuple[Difference, ...] = ()
    frames_read_twice: int = 0  # that a second, independent reader confirmed
    from_cache: bool = False  # some host could not show that it read the copy from storage

    @classmethod
    def of(cls, parts: Sequence["ComparisonResult"]) -> "ComparisonResult":
        """Combine the results for several parts of a scan."""
        return cls(
            sum(part.compared for part in parts),
            sum(part.differing for part in parts),
            tuple(sorted(item for part in parts for item in part.first)[:_DIFFERENCES_SHOWN]),
            sum(part.frames_read_twice for part in parts),
            any(part.from_cache for part in parts),
        )


def differences(positions: Indices | range, found: HostArray, expected: HostArray) -> ComparisonResult:
    """Compare two arrays of frames bit for bit, so that NaNs and negative zeros count too."""
    bits = f"u{found.itemsize}"
    differs = found.view(bits) != expected.view(bits)
    first = [
        Difference(int(positions[row]), int(pixel), found[row, pixel].item(), expected[row, pixel].item())
        for row in np.flatnonzero(differs.any(axis=1))[:_DIFFERENCES_SHOWN]
        for pixel in np.flatnonzero(differs[row])[:_DIFFERENCES_SHOWN]
    ]
    return ComparisonResult(found.size, int(np.count_nonzero(differs)), tuple(first[:_DIFFERENCES_SHOWN]))
