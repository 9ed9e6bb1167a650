"""The steps that codecs are made of, which each kind of device implements, and the data that they take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from qem_dask.codecs.reductions import Reductions
from qem_dask.codecs.steps import Steps, ValueType
from qem_dask.util.fields import FormatError
from qem_dask.util.memory import MIB, Bytes, HostArray, Indices, Mask, new_table, split_range


class Buffer(Protocol):
    """Bytes in a device's memory. A buffer has a size and can be sliced; nothing else is asked of it."""

    @property
    def size(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


class DeviceMatrix(NamedTuple):
    """A matrix in a device's memory, with a row for each frame.

    A matrix that is called `counts` has a column for each pixel. One called `values` has a column for each
    uint16 lane.
    """

    data: Any  # a Buffer
    rows: int
    columns: int
    itemsize: int = 2

    def part(self, rows: slice) -> "DeviceMatrix":
        """Return a view of consecutive rows."""
        count = rows.stop - rows.start
        if count == self.rows:
            return self
        row_bytes = self.columns * self.itemsize
        return self._replace(data=self.data[rows.start * row_bytes : rows.stop * row_bytes], rows=count)

    def as_items_of(self, itemsize: int) -> "DeviceMatrix":
        """Return a view of the same bytes as items of another size."""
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
    """Streams of varying length, as three buffers that are laid out as in a file.

    For counts they are the payload, uint32 boundaries and models. For sums they are the words, uint64
    boundaries and bit widths.
    """

    data: Any
    boundaries: Any  # where each stream starts in `data`, and where the last one ends
    tags: Any  # a byte for each stream that says how it is coded


class LaneStatistics(NamedTuple):
    """What the compact codec measures of a chunk's lanes before it codes them."""

    choices: Any  # a Buffer of uint8: the number of each lane's frequency table
    centres: Any  # a Buffer of uint16, for each lane
    histograms: HostArray  # uint32, tables x tokens
    maxima: HostArray  # the highest value of each lane


@dataclass(slots=True, eq=False)
class Block:
    """Consecutive frames that are coded together, and where their streams are."""

    arrays: RaggedArray  # of the whole chunk
    index_in_chunk: int
    stream_count: int  # one for each lane, or for each field
    first: int
    frames: int
    table: Any = None  # a Buffer, if the chunk has frequency tables of its own
    record: Any = None  # for a device to keep its own description of the block in

    @property
    def first_stream(self) -> int:
        """The index of the block's first stream in `arrays`."""
        return self.index_in_chunk * self.stream_count

    @property
    def stop(self) -> int:
        return self.first + self.frames

    def damage(self, kind: str, run: int) -> "DamagedStreamError":
        """Return the error for a malformed stream of this block."""
        return DamagedStreamError(
            f"{kind} {run} of frames {self.first}-{self.stop - 1} is malformed", self.first
        )


Blocks = Sequence[Block]


def blocks_of(arrays: RaggedArray, stream_count: int, frames: range, length: int) -> list[Block]:
    """Divide a chunk's frames into blocks of `length`."""
    parts = split_range(frames, length)
    return [Block(arrays, index, stream_count, part.start, len(part)) for index, part in enumerate(parts)]


class DamagedStreamError(FormatError):
    """A stored stream is malformed. `frame` is the first frame of its block."""

    def __init__(self, message: str, frame: int) -> None:
        super().__init__(message)
        self.frame = frame


class DoesNotFitError(Exception):
    """A count is too large for the narrower type."""


def sum_squares(frames: HostArray, side: int, dtype: np.dtype[Any]) -> HostArray:
    """Bin frames x rows x columns into frames x pixels of `dtype`, by squares of `side` pixels.

    Adding whole rows and then columns is many times faster than NumPy's sum.
    """
    with np.errstate(invalid="ignore", over="ignore"):  # flagged floats may hold anything
        rows = frames[:, ::side].astype(dtype)
        for offset in range(1, side):
            rows += frames[:, offset::side]
        sums: HostArray = rows[:, :, ::side] + rows[:, :, 1::side]
        for offset in range(2, side):
            sums += rows[:, :, offset::side]
    return sums.reshape(len(frames), -1)


class Device(ABC):
    """A device's memory and its queue of work.

    The methods from `empty` on may be called only inside `working`, and their results are valid only there.
    A device may queue the work, and raise its errors at the next call that waits, or when `working` ends.
    """

    name: str  # in reports
    is_gpu: bool
    has_arrays = False  # of its own, which are CuPy's
    batch_counts: int  # how many counts are best decoded at a time
    slab_bytes = 256 * MIB  # the most persistent memory to allocate ahead of need

    @abstractmethod
    def host_buffer(self, size: int) -> Bytes:
        """Allocate host memory that the device copies to and from at full speed."""

    @abstractmethod
    def persistent_buffer(self, size: int) -> Buffer:
        """Allocate device memory that outlives `working`, until no reference or slice is left."""

    @abstractmethod
    def free_memory(self) -> int:
        """Return the free bytes. The device's own scratch memory counts as free."""

    @abstractmethod
    def release(self, *, host: bool) -> None:
        """Give back scratch memory on the device, and on the host if asked."""

    def is_current(self) -> bool:
        """Return False if the user's own code has chosen another device of this kind."""
        return True

    def user_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
        """Allocate a CuPy array. Only a kind of device that `gives_arrays` can."""
        raise NotImplementedError

    def buffer_of(self, array: Any) -> Buffer | None:
        """Return a NumPy or CuPy array's own bytes, if kernels can read and write there."""
        return None

    @abstractmethod
    def working(self) -> AbstractContextManager[None]:
        """Give this thread a queue, whose work is finished when the context ends.

        Running out of memory inside the context raises GpuMemoryError.
        """

    @abstractmethod
    def empty(self, size: int) -> Buffer:
        """Allocate scratch memory."""

    @abstractmethod
    def upload(self, array: HostArray) -> Buffer:
        """Copy a host array to scratch memory."""

    @abstractmethod
    def copy(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Copy bytes for each (target, source), either of which may be on the host, and wait."""

    def scratch_array(self, rows: int, columns: int, dtype: np.dtype[Any]) -> Any:
        """Allocate an array to compute with: CuPy's if the device has those, and else NumPy's.

        Work on the array joins the queue. The array stays valid after `working`.
        """
        return new_table(self.host_buffer, rows, columns, dtype)

    def binned(self, frames: Any, side: int, dtype: np.dtype[Any]) -> Any:
        """Do `sum_squares` on frames that were made from a `scratch_array`."""
        return sum_squares(frames, side, dtype)

    def hurry(self) -> None:
        """Say that the cores have nothing else to do, so that waits may spin until `working` ends."""
        return

    def stock(self, size: int) -> None:
        """Say that many pieces of scratch memory will be needed, of about `size` bytes in all."""
        return

    def wait(self) -> None:
        """Wait for the queued work, and raise its errors."""
        self.copy([])

    def download(self, buffer: Any) -> Bytes:
        """Copy a buffer to the host, and wait."""
        on_host = self.host_buffer(buffer.size)
        self.copy([(on_host, buffer)])
        return on_host

    def download_into(self, target: Bytes, buffer: Any) -> None:
        """Copy a buffer into host memory of any kind, and wait."""
        target[:] = self.download(buffer)

    def new_matrix(self, rows: int, columns: int, itemsize: int = 2) -> DeviceMatrix:
        """Allocate a matrix in scratch memory."""
        return DeviceMatrix(self.empty(rows * columns * itemsize), rows, columns, itemsize)


class Kernels(Device, Reductions):
    """A device with the steps that encode, decode, compare and sum frames."""

    @abstractmethod
    def unpack(self, packed: PackedFrames, counts: DeviceMatrix) -> None:
        """Decompress frames into their rows of `counts`, or raise `packed.damage`."""

    def packed_lanes(
        self,
        pieces: Sequence[PackedFrames],
        pixels: int,
        itemsize: int,
        lanes: int,
        markers: HostArray | None,
    ) -> DeviceMatrix | None:
        """Return the lanes of frames that are to be encoded, or None if `unpack` would be as fast.

        A frame's bytes are its `lanes`, or each count is one lane, cast as `recast` does with `markers`. Only
        `encode_streams`, `measure_lanes`, `encode_compact` and a `take` of columns may be given the result.
        The frames may be unpacked only then, so these raise what `unpack` and `recast` would.
        """
        return None

    @abstractmethod
    def recast(self, matrix: DeviceMatrix, itemsize: int, markers: HostArray | None = None) -> DeviceMatrix:
        """Cast unsigned numbers to or from uint16, or raise DoesNotFitError.

        Between uint16 and uint32, `markers` is all ones for each column in which a stored 0 stands for the
        all-ones marker (see kernels/narrow.h). Widening adds `markers`, so only a stored 0 becomes the
        marker.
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
        """Do `into[places] = matrix[rows][:, columns]`. An index of None selects everything."""

    @abstractmethod
    def same_bytes(self, pairs: Sequence[tuple[Any, Any]]) -> bool:
        """Return True if the two buffers of every pair are equal."""

    @abstractmethod
    def encode_streams(self, values: DeviceMatrix, valid: Mask | None) -> tuple[list[RaggedArray], HostArray]:
        """Encode consecutive blocks in the standard codec.

        Returns the streams of counts, followed by the streams of sums if `valid` is given, and the maximum
        of each stream of counts as blocks x lanes.
        """

    @abstractmethod
    def decode_streams(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        """Decode standard streams into `values`, for all lanes or for the listed ones."""

    @abstractmethod
    def encode_sums(self, values: DeviceMatrix, valid: Mask) -> RaggedArray:
        """Sum the valid pixels of each tile in each frame, and bit-pack the sums."""

    @abstractmethod
    def total_fields(self, blocks: Sequence[Block], fields: Indices) -> Buffer:
        """Add up the stored sums of the listed fields. Return an int64 for each frame."""

    @abstractmethod
    def measure_lanes(self, values: DeviceMatrix) -> LaneStatistics:
        """Choose each lane's frequency table and centre, and count the tokens of each table."""

    @abstractmethod
    def encode_compact(
        self, values: DeviceMatrix, statistics: LaneStatistics, tables: HostArray
    ) -> tuple[Buffer, HostArray]:
        """Encode one compact chunk. Return its payload, and each stream's length as uint32."""

    @abstractmethod
    def decode_compact(self, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix) -> None:
        """Decode compact streams into `values`, for all lanes or for the listed ones."""

    @abstractmethod
    def find_misfits(self, values: DeviceMatrix, value_type: ValueType) -> HostArray:
        """Return a uint32 for each pixel, with a bit for each step that does not fit all its values."""

    @abstractmethod
    def find_units(self, values: DeviceMatrix, steps: Steps) -> HostArray:
        """Return a uint64 for each pixel: the bits of the unit of which its values are multiples, or 0.

        Only float32 and float64 have units, and only in the pixels that `steps` cuts into parts.
        """

    @abstractmethod
    def take_steps(self, values: DeviceMatrix, steps: Steps, units: HostArray) -> DeviceMatrix:
        """Return the lanes that the steps make of each pixel's values, with its unit if it has one."""

    @abstractmethod
    def undo_steps(self, lanes: DeviceMatrix, steps: Steps, values: DeviceMatrix) -> None:
        """Fill `values` with what the steps made these lanes of."""
