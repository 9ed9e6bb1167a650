"""The steps that codecs are made of, which each kind of device implements.

Memory on a device is a `Buffer`: it has a size and can be sliced, and nothing else is asked of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from qem_dask.util.fields import FormatError
from qem_dask.util.memory import MIB, Bytes, HostArray, Indices, Mask, split_range


class Buffer(Protocol):
    @property
    def size(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


class DeviceMatrix(NamedTuple):
    """A table in a device's memory, with a row for each frame.

    Its columns are pixels, or in `values` the uint16 lanes that stand for them.
    """

    data: Any  # a Buffer
    rows: int
    columns: int
    itemsize: int = 2

    def part(self, rows: slice) -> "DeviceMatrix":
        if rows.stop - rows.start == self.rows:
            return self
        width = self.columns * self.itemsize
        return self._replace(
            data=self.data[rows.start * width : rows.stop * width], rows=rows.stop - rows.start
        )

    def as_items_of(self, itemsize: int) -> "DeviceMatrix":
        return DeviceMatrix(self.data, self.rows, self.columns * self.itemsize // itemsize, itemsize)


class PackedFrames(NamedTuple):
    """Bitshuffle+LZ4 chunks of one frame each, which share a block size."""

    data: Bytes
    starts: Indices
    sizes: Indices
    rows: Indices  # where each frame goes in the result
    block_bytes: int
    damage: Callable[[int], Exception]  # the error for the chunk with this index


class RaggedArray(NamedTuple):
    """Runs of varying length, as three buffers laid out as in a file.

    For streams: payload, uint32 boundaries, models. For sums: words, uint64 boundaries, widths.
    """

    data: Any
    boundaries: Any
    tags: Any


class LaneStatistics(NamedTuple):
    """How the compact codec would code some values."""

    choices: Any  # a Buffer of uint8, for each lane
    centres: Any  # a Buffer of uint16, for each lane
    histograms: HostArray  # uint32, choices x tokens
    maxima: HostArray  # the highest value of each lane


@dataclass(slots=True, eq=False)
class Block:
    """The frames that one stream covers, and where their runs are."""

    arrays: RaggedArray
    index_in_chunk: int
    stream_count: int  # lanes for streams, fields for sums
    first: int
    frames: int
    table: Any = None  # a Buffer, if the chunk has frequencies of its own
    record: Any = None  # for a device to keep its own description of the block in

    @property
    def first_stream(self) -> int:
        return self.index_in_chunk * self.stream_count

    @property
    def stop(self) -> int:
        return self.first + self.frames

    def damage(self, kind: str, run: int) -> "DamagedStreamError":
        return DamagedStreamError(
            f"{kind} {run} of frames {self.first}-{self.stop - 1} is malformed", self.first
        )


def blocks_of(arrays: RaggedArray, stream_count: int, frames: range, length: int) -> list[Block]:
    parts = split_range(frames, length)
    return [Block(arrays, index, stream_count, part.start, len(part)) for index, part in enumerate(parts)]


class DamagedStreamError(FormatError):
    def __init__(self, message: str, frame: int) -> None:
        super().__init__(message)
        self.frame = frame


DamagedRunError = DamagedStreamError  # FORWARD


class DoesNotFitError(Exception):
    """A count is too large for the narrower type."""


class Device(ABC):
    """Memory, and a place to queue work.

    Everything from `empty` on may be called only inside `working`, and what it returns is valid only there.
    A device may queue the work, and raise its errors at the next call that waits, or on leaving.
    """

    name: str  # in reports
    is_gpu: bool
    batch_counts: int  # how many counts it likes to hold dense at a time
    slab_bytes = 256 * MIB  # the most lasting memory to take ahead of need

    @abstractmethod
    def host_buffer(self, size: int) -> Bytes:
        """Host memory that the device copies to and from at full speed."""

    @abstractmethod
    def persistent_buffer(self, size: int) -> Buffer:
        """Freed with the last reference to it or to a slice of it."""

    @abstractmethod
    def free_memory(self) -> int:
        """Its own scratch memory counts as free."""

    @abstractmethod
    def release(self, *, host: bool) -> None:
        """Give back scratch memory on the device, and on the host if asked."""

    def is_current(self) -> bool:
        """False if the user's own code has chosen another device of this kind."""
        return True

    def user_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
        """A new CuPy array, if its kind `gives_arrays`."""
        raise NotImplementedError

    def buffer_of(self, array: Any) -> Buffer | None:
        """The very bytes of a NumPy array or a `user_array`, if kernels can write there."""
        return None

    @abstractmethod
    def working(self) -> AbstractContextManager[None]:
        """All work is finished on leaving. Exhausted memory is a GpuMemoryError."""

    @abstractmethod
    def empty(self, size: int) -> Buffer: ...

    @abstractmethod
    def upload(self, array: HostArray) -> Buffer: ...

    @abstractmethod
    def copy(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Copy (target, source) bytes, each a Buffer or on the host, and wait."""

    def wait(self) -> None:
        self.copy([])

    def download(self, buffer: Any) -> Bytes:
        on_host = self.host_buffer(buffer.size)
        self.copy([(on_host, buffer)])
        return on_host

    def new_matrix(self, rows: int, columns: int, itemsize: int = 2) -> DeviceMatrix:
        return DeviceMatrix(self.empty(rows * columns * itemsize), rows, columns, itemsize)


class Kernels(Device):
    @abstractmethod
    def unpack(self, packed: PackedFrames, counts: DeviceMatrix) -> None:
        """Decode into the rows of `counts`, or raise `packed.damage`."""

    @abstractmethod
    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        """The same unsigned numbers in another size, to or from uint16, or DoesNotFitError.

        Between uint16 and uint32, `markers` is all ones for each column in which a stored 0 stands for the
        all-ones marker (see kernels/narrow.h). Widening adds it, so that no other value passes for it.
        """

    @abstractmethod
    def take(
        self,
        matrix: DeviceMatrix,
        rows: Indices | None,
        columns: Indices | None,
        into: DeviceMatrix,
        places: Indices | None = None,
    ) -> None:
        """`into[places] = matrix[rows][:, columns]`, where None is all of them."""

    @abstractmethod
    def same_bytes(self, pairs: Sequence[tuple[Any, Any]]) -> bool: ...

    @abstractmethod
    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        """The standard streams of consecutive blocks and, given the usable pixels, their sums.

        Also the highest value of each stream, as blocks x lanes.
        """

    @abstractmethod
    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        """Fill `values` with the blocks' frames, for all lanes or those listed."""

    @abstractmethod
    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray: ...

    @abstractmethod
    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Buffer:
        """For each frame, the int64 total of the listed fields' stored sums."""

    @abstractmethod
    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics: ...

    @abstractmethod
    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Buffer, HostArray]:
        """The payload of one compact chunk, and the uint32 length of each stream."""

    @abstractmethod
    def decode_compact(
        self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None: ...

    @abstractmethod
    def weighted_sums(self, values: DeviceMatrix, weights: NDArray[np.int16]) -> Buffer:
        """`values @ weights.T` in int64, for up to three rows of weights."""

    @abstractmethod
    def total_lanes(self, values: DeviceMatrix, totals: Any) -> None:
        """Add `values.sum(axis=0)` to a Buffer of int64."""
