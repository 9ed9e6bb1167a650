"""What a source hands over: frames as they are stored, for a backend to decode."""

import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import Frames
from qem_dask.codecs.base import EncodedChunk, Encoding
from qem_dask.errors import SourceError
from qem_dask.util.memory import MIB, Allocator, HostArray, Indices, split_range
from qem_dask.util.timeline import stage

UNIT_COUNTS = 512 * 192 * 192
_BATCH_BYTES = 80 * MIB


class ReferenceReader(NamedTuple):
    """What a source holds according to a reader that shares nothing with ours, nor with our planning."""

    frames: int
    detector: tuple[int, ...]
    dtype: np.dtype[Any]
    raster: tuple[int, int] | None  # the scan shape that it records
    read: Callable[[Indices], HostArray]  # frames x pixels, at raster positions
    library: str = "h5py"


class Reader(ABC):
    """Reads frames by their raster position. It is picklable, and safe to share between threads."""

    dtype: np.dtype[Any]
    pixels: int
    block_frames = 1  # reading any frame costs decoding so many
    frames_per_chunk = 1  # of a foreign source, which decompresses so many to give one
    name = ""  # what messages call it, if that is not its source's name
    is_local = False  # only this process can read it
    is_scattered = False  # reading any frame costs reading much of the source

    @abstractmethod
    def read(self, positions: Indices | range, allocate: Allocator) -> Frames:
        """The positions must not fall."""

    def read_in_batches(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:
        for batch in split_range(frames, length):
            with stage("read"):
                stored = self.read(batch, allocate)
            yield stored
            del stored  # so that its buffer can take the next batch

    def read_strictly(self, frames: range, length: int, allocate: Allocator) -> Iterator[Frames]:
        """One share of `cut`, with everything checked that its format asks for."""
        return self.read_in_batches(frames, length, allocate)

    def further_checks(self, allocate: Allocator) -> list[Callable[[], None]]:
        """What else validating its part takes. The parts of a whole check everything once."""
        return []

    def stored_chunk(self, frames: range, encoding: Encoding, allocate: Allocator) -> EncodedChunk | None:
        """These very frames as one chunk of this encoding, if that is how they are stored."""
        return None

    def cut(self, positions: Indices | range) -> list[slice]:
        """Shares of rising positions, each worth reading on its own and small enough to decode at once."""
        length = max(UNIT_COUNTS // max(self.pixels, 64), 1)  # a launch takes only so many frames
        return [slice(part.start, part.stop) for part in split_range(range(len(positions)), length)]

    def block_of(self, frame: int) -> range:
        """The frames that are decoded along with this one."""
        return range(frame, frame + 1)

    def boundaries(self) -> list[int]:
        """The frame numbers at which a shard starts."""
        return [0]

    def middle_frames(self) -> dict[Path, int]:
        """For each file with frames, one that lies in its middle."""
        return {}

    def recorded_order(self, positions: Indices) -> Indices:
        """Raster positions as frame numbers of the acquisition, or the other way round."""
        return positions

    def part(self, frames: range) -> "Reader":
        """A reader that is cheap to send to a task, and need serve only these positions."""
        return self

    def keeping(self, chunks: int, decoder: Backend) -> "Reader":
        """For a caller in this process who will come back to the last few chunks of a file.

        They are held in the memory of `decoder`, so no other backend can take them.
        """
        return self

    def stored_bytes(self, frames: int) -> int:
        """About how much memory `read` takes for this many frames."""
        return 2 * frames * self.pixels * self.dtype.itemsize

    def gathered(
        self, folder: Path | None, advance: Callable[[int], None], warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Within it, scattered frames are quick to read in this process. `folder` is for scratch files."""
        return nullcontext()

    def batch_frames(self, most: int, block: int) -> int:
        """Whole blocks, of few stored bytes, so that many threads can read at once in little memory."""
        return (
            most
            if self.block_frames > 1
            else min(most, max(_BATCH_BYTES // max(self.stored_bytes(block), 1), 1) * block)
        )

    def check_unchanged(self) -> None:
        """Raise if what was read may have changed meanwhile."""
        return


_local: "weakref.WeakValueDictionary[str, Local]" = weakref.WeakValueDictionary()


class Local:
    """It may be huge, or hold open files, so it is never pickled: tasks of this process look it up."""

    is_local = True

    def __reduce__(self) -> tuple[object, tuple[str]]:
        token = vars(self).setdefault("_token", uuid.uuid4().hex)
        _local[token] = self
        return _look_up, (token,)


def _look_up(token: str) -> Local:
    if token not in _local:
        raise SourceError(
            "An array source can only be read in the process that holds it. Use a threaded scheduler."
        )
    return _local[token]


def serpentine_order(positions: Indices, columns: int | None) -> Indices:
    """Reverse every other row of `columns` positions. With None, no row."""
    if not columns:
        return positions
    row, column = np.divmod(positions, columns)
    return np.where(row % 2, positions + columns - 1 - 2 * column, positions)


def frames_at(reader: Reader, backend: Backend, positions: Indices) -> HostArray:
    """A few frames x pixels, at rising positions."""
    frames = np.empty((positions.size, reader.pixels), reader.dtype)
    for share in reader.cut(positions):
        backend.decode(
            reader.read(positions[share], backend.host_buffer),
            None,
            frames,
            np.arange(share.start, share.stop),
        )
    return frames
