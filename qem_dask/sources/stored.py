"""Frames as a source hands them over: still compressed where a kernel can decode them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from qem_dask.memory import Allocator, Bytes, HostArray

Indices = NDArray[np.int64]


class PackedFrames(NamedTuple):
    """Bitshuffle+LZ4 chunks of one frame each, which share a block size."""

    data: Bytes
    starts: Indices
    sizes: Indices
    rows: Indices  # where each frame goes in the result
    block_bytes: int
    damage: Callable[[int], Exception]  # the error for the chunk with this index


class DenseFrames(NamedTuple):
    values: HostArray  # frames x pixels, in native byte order
    rows: Indices


StoredFrames = PackedFrames | DenseFrames


class FrameReader(Protocol):
    """Reads frames by their raster position. It is picklable, and safe to share between threads."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def detector(self) -> tuple[int, int]: ...

    @property
    def is_local(self) -> bool:
        """True if only this process can read it."""

    def read(self, positions: Indices | range, allocate: Allocator) -> list[StoredFrames]: ...

    def read_independently(self, positions: Indices) -> HostArray:
        """Frames x pixels, by a route that shares no decoder with `read`."""

    def boundaries(self) -> list[int]:
        """The frame numbers at which a shard starts."""

    def recorded_order(self, positions: Indices) -> Indices:
        """Raster positions as frame numbers of the acquisition, or the other way round."""

    def part(self, frames: range) -> "FrameReader":
        """A reader that is cheap to send to a task, and need serve only these positions."""

    def stored_bytes(self, frames: int) -> int:
        """About how much memory `read` takes for this many frames."""

    def check_unchanged(self) -> None: ...


def positions_of(frames: Indices | range) -> Indices:
    return np.arange(frames.start, frames.stop, dtype=np.int64) if isinstance(frames, range) else frames


def as_slice(rows: Indices) -> slice | Indices:
    """Consecutive rows as a slice, which copies faster."""
    consecutive = rows.size and (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else rows
