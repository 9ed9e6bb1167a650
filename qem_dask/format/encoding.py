"""Everything that decides the bytes of a body, apart from the counts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask.format.codecs import Codec
from qem_dask.format.tiles import field_count

Shape = tuple[int, int, int, int]
Mask = NDArray[np.bool_]
LONGEST_AXIS = 2**24 - 1


@dataclass(frozen=True, eq=False)
class Encoding:
    codec: Codec
    shape: Shape
    dtype: np.dtype[Any]  # the source's, which readers return
    stored_dtype: np.dtype[Any]
    valid: Mask
    # Flagged uint32 pixels that hold the all-ones marker in every frame, and are stored as 0.
    marker_pixels: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def frames(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def detector(self) -> tuple[int, int]:
        return self.shape[2], self.shape[3]

    @property
    def pixels(self) -> int:
        return self.shape[2] * self.shape[3]

    @property
    def lanes_per_pixel(self) -> int:
        return max(self.stored_dtype.itemsize // 2, 1)

    @property
    def lanes(self) -> int:
        """The uint16 values that stand for one frame."""
        return self.pixels * self.lanes_per_pixel

    @property
    def fields(self) -> int:
        return field_count(self.detector)

    @property
    def is_narrowed(self) -> bool:
        return self.stored_dtype != self.dtype

    @property
    def is_stored_as_is(self) -> bool:
        """True if the lanes of a frame are its very bytes."""
        return self.stored_dtype.itemsize > 1 and not self.is_narrowed

    @property
    def lanes_are_counts(self) -> bool:
        """True if each lane's value is a pixel's count, not some bits of it."""
        return self.stored_dtype in (np.uint8, np.uint16)

    @cached_property
    def chunk_frames(self) -> int:
        return self.codec.chunk_frames(self.lanes)

    @property
    def chunk_count(self) -> int:
        return -(-self.frames // self.chunk_frames)

    def chunk_ranges(self, frames: range) -> list[range]:
        """The chunks that we cut `frames` into, which starts on a chunk boundary."""
        return split_range(frames, self.chunk_frames)


def split_range(whole: range, length: int) -> list[range]:
    return [range(start, min(start + length, whole.stop)) for start in whole[::length]]


def pack_mask(mask: Mask) -> str:
    return np.packbits(mask).tobytes().hex()


def unpack_mask(text: str, detector: tuple[int, int]) -> Mask:
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8))
    return bits[: detector[0] * detector[1]].astype(bool).reshape(detector)
