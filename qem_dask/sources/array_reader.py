"""Reading frames from a NumPy, Zarr or Dask array."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from qem_dask.errors import QemError, SourceError
from qem_dask.memory import Allocator, HostArray, plain_bytes
from qem_dask.sources.dense import Key, read_slots
from qem_dask.sources.stored import DenseFrames, Indices, StoredFrames, positions_of
from qem_dask.text import reason

# An array may be huge, or hold open files, so it is never pickled: tasks of this process look it up.
_readers: "weakref.WeakValueDictionary[str, ArrayReader]" = weakref.WeakValueDictionary()


def _registered(token: str) -> "ArrayReader":
    if token not in _readers:
        raise SourceError(
            "An array source can only be read in the process that holds it. Use a threaded scheduler."
        )
    return _readers[token]


def refuse_masked(array: object) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise SourceError("A masked array would lose its mask. Pass its .data, and flag pixels with mask=.")


class ArrayReader:
    is_local = True

    def __init__(self, array: Any, compute: Callable[[Any], Any]) -> None:
        """`compute` turns a slice of a lazy array into values."""
        self._array, self._compute = array, compute
        self.dtype: np.dtype[Any] = np.dtype(array.dtype).newbyteorder("=")
        self.detector: tuple[int, int] = (int(array.shape[-2]), int(array.shape[-1]))
        self._token = uuid.uuid4().hex
        _readers[self._token] = self

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _registered, (self._token,)

    def read(self, positions: Indices | range, allocate: Allocator) -> list[StoredFrames]:
        return [DenseFrames(self._frames(positions_of(positions), allocate), np.arange(len(positions)))]

    def read_independently(self, positions: Indices) -> HostArray:
        return self._frames(positions, plain_bytes)

    def boundaries(self) -> list[int]:
        return [0]

    def part(self, frames: range) -> "ArrayReader":
        return self

    def stored_bytes(self, frames: int) -> int:
        return 2 * frames * self.detector[0] * self.detector[1] * self.dtype.itemsize

    def check_unchanged(self) -> None:
        """An array has no time stamp; only verification can tell."""

    def recorded_order(self, positions: Indices) -> Indices:
        return positions

    def _frames(self, positions: Indices, allocate: Allocator) -> HostArray:
        frames = allocate(self.stored_bytes(positions.size) // 2).view(self.dtype).reshape(positions.size, -1)
        read_slots(self._slice, tuple(self._array.shape), positions, frames)
        return frames

    def _slice(self, key: Key) -> Any:
        try:
            piece = self._array[key]
            computed = self._compute(piece) if hasattr(piece, "dask") else piece
            refuse_masked(computed)
            values = np.asarray(computed)
        except QemError:
            raise
        except Exception as error:  # a lazy array runs its owner's code
            raise SourceError(
                f"Reading the array failed: {reason(error)}. Check that it computes."
            ) from error
        # A lazy array's declared type is a promise that its chunks need not keep.
        if values.dtype.newbyteorder("=") != self.dtype or values.shape != tuple(piece.shape):
            raise SourceError(
                f"The array declares {self.dtype} {tuple(piece.shape)} but gives {values.dtype} "
                f"{values.shape}. "
                "Correct its dtype or chunks."
            )
        return values
