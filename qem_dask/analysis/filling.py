"""Replacing the values of bad pixels, in frames of any type, in NumPy's arrays or CuPy's."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from qem_dask.errors import UsageError
from qem_dask.util.memory import HostArray, Indices, Mask

FILL_METHODS = ("median", "zero")


def check_fill(method: str | None, good: Mask, name: str) -> None:
    """Raise `UsageError` if the scan called `name` cannot be filled by `method`."""
    if method is not None and method not in FILL_METHODS:
        raise UsageError(f"There is no fill {method!r}. Choose {' or '.join(FILL_METHODS)}.")
    if method == "median" and not good.any():
        raise UsageError(f"Every pixel of {name} is flagged, so there is no median. Check the mask.")


class Filler:
    """Replaces those of the `wanted` pixels that are not `good`, after subtracting any dark frame.

    `wanted` is None for whole frames. A median takes the values of good neighbours, called donors.
    `lost` marks the scan positions whose frames are blanked in a hand-off, if there are any.
    """

    def __init__(
        self,
        good: Mask,
        method: str | None,
        wanted: Indices | None,
        dark_frame: HostArray | None = None,
        lost: Mask | None = None,
    ) -> None:
        self._method, self._lost = method, lost
        pixels = np.arange(good.size) if wanted is None else wanted
        self._length = pixels.size
        self._places = np.flatnonzero(~good.ravel()[pixels]) if method else pixels[:0]
        self.filled: Indices = pixels[self._places]
        self.donors = [donors_of(good, pixel) for pixel in self.filled.tolist()] if method == "median" else []
        self.needed = wanted  # the wanted pixels, and then any other donors
        if wanted is not None and self.donors:
            self.needed = pixels = np.concatenate([wanted, np.setdiff1d(np.concatenate(self.donors), wanted)])
        self._dark = None if dark_frame is None else dark_frame.ravel()[pixels]
        # Pixels with equally many donors are sorted together. Each row is a place, and then its donors'.
        place_of, groups = np.empty(good.size, np.int64), defaultdict(list)
        place_of[pixels] = np.arange(pixels.size)
        for place, donors in zip(self._places, self.donors, strict=False):
            groups[donors.size].append(np.append(place, place_of[donors]))
        self._groups = [np.array(rows) for rows in groups.values()]

    def __call__(self, frames: Any) -> Any:
        """Fill frames x `needed` pixels in place, and return frames x wanted pixels."""
        if self._dark is not None:
            frames -= np.asarray(self._dark, frames.dtype, like=frames)  # `like` puts it on their GPU
        if self._method == "zero" and self._places.size:
            frames[:, self._places] = 0
        for group in self._groups:
            frames[:, group[:, 0]] = _median(frames[:, group[:, 1:]])
        return frames[:, : self._length]

    def at(self, positions: Indices, frames: Any) -> Any:
        """Fill the frames of these scan positions, and blank those that are lost as images do."""
        frames = self(frames)
        if self._lost is not None:
            frames[np.flatnonzero(self._lost.ravel()[positions])] = blank_value(frames.dtype)
        return frames


def blank_value(dtype: np.dtype[Any]) -> Any:
    """Return what stands at a lost position: NaN, or 0 in a type that has none."""
    return np.nan if dtype.kind in "fc" else np.zeros((), dtype)[()]


def donors_of(good: Mask, pixel: int) -> Indices:
    """Return the good pixels of the smallest square around `pixel` that has any."""
    center = divmod(pixel, good.shape[1])
    for reach in itertools.count(1):
        top, left = (max(at - reach, 0) for at in center)
        rows, columns = np.nonzero(good[top : center[0] + reach + 1, left : center[1] + reach + 1])
        if rows.size:
            break
    return np.asarray((rows + top) * good.shape[1] + columns + left)


def _median(values: Any) -> Any:
    """Return the median along the last axis, without overflow. An integer's half goes to the even number."""
    values, count = np.sort(values), values.shape[-1]
    low, high = values[..., (count - 1) // 2], values[..., count // 2]
    if values.dtype.kind not in "ui":
        return low / 2 + high / 2
    floor = (low >> 1) + (high >> 1) + (low & high & 1)
    return floor + ((low ^ high) & floor & 1)
