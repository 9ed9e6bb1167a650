"""The protocol that every backend implements, and the values that cross it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import DTypeLike, NDArray

from qem_dask.format.encoding import Mask
from qem_dask.format.fields import FormatError
from qem_dask.memory import Bytes, HostArray
from qem_dask.sources.stored import PackedFrames

Array = Any  # a NumPy or a CuPy array, as the backend holds it
Result = TypeVar("Result")


class Runs(NamedTuple):
    """Runs of varying length, as three byte arrays laid out as in a file.

    For streams: payload, uint32 boundaries, models. For sums: words, uint64 boundaries, widths.
    """

    data: Array
    boundaries: Array
    tags: Array


class Encoded(NamedTuple):
    runs: list[Runs]  # the streams, then any sums
    peaks: HostArray  # the highest value of each stream, as blocks x lanes


class LaneSurvey(NamedTuple):
    """How the compact codec would code some values."""

    laws: Array  # uint8, for each lane
    centres: Array  # uint16, for each lane
    histograms: HostArray  # uint32, laws x tokens
    peaks: HostArray  # the highest value of each lane


@dataclass(slots=True, eq=False)
class Block:
    """The frames that one stream covers, and where their runs are."""

    held: Runs
    index_in_chunk: int
    runs: int  # lanes for streams, fields for sums
    first: int
    frames: int
    law_table: Array = None  # of a compact block: the `law_ranges` of its chunk
    record: bytes = b""  # for a backend to keep its own description of the block in

    @property
    def first_run(self) -> int:
        return self.index_in_chunk * self.runs

    def damage(self, kind: str, run: int) -> "DamagedRunError":
        last = self.first + self.frames - 1
        return DamagedRunError(f"{kind} {run} of frames {self.first}-{last} is malformed", self.first)


class DamagedRunError(FormatError):
    def __init__(self, message: str, frame: int) -> None:
        super().__init__(message)
        self.frame = frame


class DoesNotFitError(Exception):
    """A count is too large for the narrowed type. The caller starts again with a wider codec."""


class Backend(Protocol):
    """Arrays are C-contiguous. `values` are uint16, a row for each frame and a column for each lane.

    Everything from `empty` on may be called only inside `working`, and what it returns is valid only there.
    A backend may queue the work, and raise its errors at the next call that waits, or on leaving.
    """

    name: str
    xp: Any  # numpy or cupy
    batch_counts: int  # how many counts it likes to hold dense at a time

    def run_all(self, jobs: Sequence[Callable[[], Result]], host_bytes: int) -> list[Result]:
        """Work through a task's jobs, each of which needs `host_bytes` of host memory."""

    def host_buffer(self, size: int) -> Bytes:
        """Host memory that the backend copies to and from at full speed."""

    def lasting_buffer(self, size: int) -> Array:
        """Bytes in the backend's own memory, freed with the last reference."""

    def free_memory(self) -> int:
        """Bytes left for `lasting_buffer`."""

    def release(self, *, host: bool) -> None:
        """Give back scratch memory on the device, and on the host if asked."""

    def working(self, scratch_bytes: int) -> AbstractContextManager[None]:
        """Wait for room to work in. All work is finished on leaving."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def upload(self, array: HostArray) -> Array: ...

    def download(self, array: Array) -> HostArray: ...

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Copy (target, source) arrays of equal type, each on the host or the device, and wait."""

    def unpack(self, packed: PackedFrames, frames: Array) -> None:
        """Decode into the rows of `frames`, or raise `packed.damage`."""

    def narrow(self, frames: Array, markers: NDArray[Any]) -> Array:
        """uint32 frames as values, or raise DoesNotFitError (see kernels/narrow.h)."""

    def encode(self, values: Array, valid: Mask | None) -> Encoded:
        """The streams of consecutive blocks and, given the usable pixels, their sums."""

    def encode_sums(self, values: Array, valid: Mask) -> Runs: ...

    def survey_lanes(self, values: Array) -> LaneSurvey: ...

    def encode_compact(
        self, values: Array, survey: LaneSurvey, law_table: HostArray
    ) -> tuple[Array, HostArray]:
        """The payload of one compact chunk, and the uint32 length of each stream."""

    def decode_streams(
        self, blocks: Sequence[Block], lanes: NDArray[Any] | None = None, out: Array = None
    ) -> Array:
        """The values of the blocks' frames, for all lanes or those listed, in `out` if it is given."""

    def total_fields(self, blocks: Sequence[Block], fields: NDArray[Any]) -> Array:
        """For each frame, the int64 total of the listed fields' stored sums."""

    def weigh_frames(self, values: Array, weights: NDArray[Any]) -> Array:
        """`values @ weights.T` in int64, for up to three rows of int16 weights."""

    def total_lanes(self, values: Array) -> Array:
        """`values.sum(axis=0)` in int64."""

    def same_bytes(self, pairs: Sequence[tuple[Array, Array]]) -> bool: ...
