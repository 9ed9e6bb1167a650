"""The sums that each kind of device computes from counts, and the form in which it gets the counts.

Whole counts are summed lane by lane, so that no sum overflows and every device gives the same one. A signed
count has its sign bit flipped first, which adds 2^(bits - 1) and leaves a number that is not negative.
Floats are summed in float64, in an order that is the same in each run on one device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qem_dask.util.memory import HostArray, Indices

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Blocks, Buffer, DeviceMatrix

LARGEST_WEIGHT = 2**14  # in size, for whole counts


class Streams(NamedTuple):
    """A matrix of lanes that is not decoded yet. A device may sum it as it decodes it, or call `decode`.

    The blocks are compact if they have a `table`, and standard if not. Whoever decodes them raises
    `Block.damage` for a malformed stream, and DoesNotFitError for a lane above 255 in a type of one byte.
    """

    blocks: "Blocks"
    lanes: Indices | None  # the wanted lanes, in the order of the columns. None stands for all
    rows: int
    decode: Callable[[], "DeviceMatrix"]


def dense(batch: "DeviceMatrix | Streams") -> "DeviceMatrix":
    """Return a batch as a matrix, decoding it if need be."""
    return batch.decode() if isinstance(batch, Streams) else batch


class Counts(NamedTuple):
    """Frames to sum, as batches of consecutive rows. Each batch's memory may be reused for the next.

    A batch has a column for each uint16 lane. A pixel's lanes are adjacent, with the lowest first. A type of
    one byte has a lane for each count.
    """

    dtype: np.dtype[Any]  # any integer type, float16, float32 or float64
    frames: int
    pixels: int
    batches: Iterable["DeviceMatrix | Streams"]

    @property
    def lanes_per_pixel(self) -> int:
        return max(self.dtype.itemsize // 2, 1)

    @property
    def sign_bit(self) -> int:
        """The bit to flip in each pixel's last lane, or 0."""
        if self.dtype.kind != "i":
            return 0
        return 0x80 if self.dtype.itemsize == 1 else 0x8000


@dataclass(eq=False)
class Weights:
    """Sets x pixels of weights: int16 up to LARGEST_WEIGHT for whole counts, and float64 for floats."""

    rows: HostArray
    # For each device to keep its own form of the weights in, from one call to the next.
    records: dict[object, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        return Weights, (self.rows,)


@dataclass(eq=False)
class KeptImage:
    """A loaded scan of the standard codec, for which a device keeps an int64 for each frame."""

    streams: "Blocks"
    sums: "Blocks"
    is_bytes: bool  # its lanes may not pass 255
    record: Any = None  # the device's own


class ImageUpdate(NamedTuple):
    """Adds signed pixels to a kept image. With `fields`, their stored sums replace the image first."""

    image: KeptImage
    fields: Indices | None
    pixels: Indices
    signs: HostArray  # int16


class Reductions(ABC):
    """A device's sums. Call them inside `working`. Each waits, and returns an array that the caller owns."""

    keeps_images = False

    def update_images(self, updates: Sequence[ImageUpdate]) -> HostArray:
        """Update the images of scans of one length, and return them as scans x frames, fit to give to a user.

        Updates that share their `pixels` array share all but the image.
        Only a device that `keeps_images` can do this.
        """
        raise NotImplementedError

    @abstractmethod
    def sum_weighted(self, counts: Counts, weights: Weights, start: "Buffer | None" = None) -> HostArray:
        """Sum each frame's counts times each set of weights. There may be no pixel at all.

        Whole counts give int64, as lanes of a pixel x sets x frames. The sums are added to `start`, if that
        is given: scratch memory of the same type and shape, which may be overwritten.

        Floats give float64, as 1 x sets x frames. A weight of 0 hides any value, also one that is no number.
        """

    @abstractmethod
    def sum_segments(self, counts: Counts, edges: Indices) -> HostArray:
        """Sum each frame's counts over the pixels from each edge to the next. The edges do not fall.

        Whole counts give int64, as lanes of a pixel x frames x segments. Floats give float64, as
        1 x frames x segments.
        """

    @abstractmethod
    def sum_frames(self, counts: Counts, spread: bool, origin: HostArray | None = None) -> HostArray:
        """Sum each pixel over the frames, and return rows of a value for each pixel.

        Whole counts of L lanes give uint64: first L rows, with the total of each lane. With `spread`, 2L - 1
        rows follow, of which row n totals lane[i] * lane[j] over all i + j = n, and then the highest count.

        Floats give float64, and only finite values take part. The rows are the total of value - `origin`,
        and the number of values. With `spread`, the total of (value - `origin`)^2 follows, and then the
        highest value, which is -inf if there is none. `origin` has a finite float64 for each pixel.
        """
