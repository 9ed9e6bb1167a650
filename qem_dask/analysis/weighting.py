"""Weighted sums of each frame: which pixels to decode, the weights as a device takes them, and two shortcuts.

One shortcut takes a mask's whole tiles from the sums that a file stores. The other corrects the last image
of a loaded scan, by the few pixels in which a moved mask differs.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.exact import DIGIT_BITS, float_digits, from_digits, from_lanes, integer_digits
from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import CodedFrames, Frames
from qem_dask.codecs.constants import LARGE_TILE, SMALL_TILE
from qem_dask.codecs.reductions import Weights
from qem_dask.util.memory import HostArray, Indices, Mask

_SHARE_WORTH_PICKING = 0.75  # of the pixels. Beyond it, whole frames are quicker
_PIXELS_AT_ONCE = 8  # a GPU loads so many in one piece
_MOST_TILED_MASKS = 8
_FIELDS_PER_PIXEL = 4  # so many stored sums are read in the time that one pixel is decoded


class Weighting:
    """Sets x pixels of weights, prepared for counts of one type. They are boolean, integer or float64."""

    def __init__(self, weights: HostArray, dtype: np.dtype[Any]) -> None:
        self._dtype, self._sets = dtype, len(weights)
        used = weights[0] != 0 if len(weights) == 1 else weights.any(axis=0)
        self.cost = int(np.count_nonzero(used))  # in pixels to decode
        self.pixels: Indices | None = None
        if self.cost < _SHARE_WORTH_PICKING * used.size:
            wanted = np.flatnonzero(used)
            self.pixels = np.append(wanted, wanted[-1:].repeat(-self.cost % _PIXELS_AT_ONCE))
            weights = weights.take(self.pixels, axis=1)
            weights[:, self.cost :] = 0
        self._units: HostArray | None = None
        if dtype.kind not in "ui":
            self.weights = Weights(np.ascontiguousarray(weights, np.float64))
            return
        if weights.dtype.kind == "f":
            digits, self._units = float_digits(weights)
        else:
            digits = integer_digits(weights)
        self.weights = Weights(np.concatenate(digits, dtype=np.int16, casting="unsafe"))
        self._totals = self.weights.rows.sum(axis=1, keepdims=True) if dtype.kind == "i" else 0

    def sums(self, backend: Backend, frames: Sequence[Frames]) -> HostArray:
        """Return sets x frames: an exact array for whole counts and weights, and else float64."""
        lanes = backend.reduce(
            frames, self.pixels, lambda sums, counts: sums.sum_weighted(counts, self.weights)
        )
        if self._dtype.kind not in "ui":
            return np.asarray(lanes[0])
        digits = list(from_lanes(lanes, self._dtype, self._totals).reshape(-1, self._sets, lanes.shape[-1]))
        if self._units is None:
            return from_digits(digits, DIGIT_BITS)
        total = digits[-1].astype(np.float64)
        for digit in digits[-2::-1]:
            total *= 1 << DIGIT_BITS
            total += digit.astype(np.float64)
        total *= self._units
        return total


class Tiling(NamedTuple):
    """A mask as stored sums, plus or minus single pixels."""

    fields: Indices
    rest: Weighting

    @classmethod
    def of(cls, mask: Mask, valid: Mask) -> "Tiling":
        """Tile a mask, for stored sums that hold the `valid` pixels."""
        # A tile that is mostly inside is taken whole, less the pixels outside: fewer to decode.
        small = 2 * _tile_counts(mask, SMALL_TILE) > _tile_counts(valid, SMALL_TILE)
        covered = _spread(small, SMALL_TILE, mask.shape) & valid
        ratio = LARGE_TILE // SMALL_TILE
        large = _tile_counts(~small, ratio) == 0
        alone = small & ~_spread(large, ratio, small.shape)
        return cls(np.flatnonzero(np.concatenate([alone.ravel(), large.ravel()])), difference(mask, covered))

    @property
    def cost(self) -> int:
        return self.rest.cost + self.fields.size // _FIELDS_PER_PIXEL

    def sums(self, backend: Backend, frames: Sequence[Frames]) -> HostArray:
        return np.asarray(backend.sum_tiles(frames, self.fields, self.rest.pixels, self.rest.weights)[0])


def difference(mask: Mask, other: Mask) -> Weighting:
    """Return the weights that turn a sum over `other` into one over `mask`, for counts of one lane."""
    signs = mask.view(np.int8) - other.view(np.int8)
    return Weighting(signs.reshape(1, -1), np.dtype(np.uint16))


class StackSums:
    """Sums each frame with a stack of masks or weights, in the cheapest way that the frames allow."""

    def __init__(self, weights: HostArray, dtype: np.dtype[Any]) -> None:
        self._weights, self._dtype = weights, dtype
        self._tilings: dict[bytes, list[Tiling] | None] = {}

    @cached_property
    def _plain(self) -> Weighting:
        return Weighting(self._weights.reshape(len(self._weights), -1), self._dtype)

    @cached_property
    def _plain_cost(self) -> int:
        return int(np.count_nonzero(self._weights.any(axis=0)))

    def cost(self, summed: Mask | None) -> int:
        """Count the pixels to decode, if the stored sums hold the pixels `summed`, or None are stored."""
        tilings = self._tiled(summed)
        return sum(tiling.cost for tiling in tilings) if tilings else self._plain_cost

    def sums(self, backend: Backend, frames: Sequence[Frames]) -> HostArray:
        first = frames[0]
        has_sums = all(isinstance(each, CodedFrames) and each.has_sums for each in frames)
        # The stored sums hold any pixel that was flagged after they were made.
        tilings = self._tiled(first.encoding.valid) if has_sums and isinstance(first, CodedFrames) else None
        if not tilings:
            return self._plain.sums(backend, frames)
        sums = [tiling.sums(backend, frames) for tiling in tilings]
        return sums[0] if len(sums) == 1 else np.concatenate(sums)

    def _tiled(self, summed: Mask | None) -> list[Tiling] | None:
        """Return a tiling of each mask, if those together are cheaper than one pass for all."""
        if summed is None or self._weights.dtype != bool or len(self._weights) > _MOST_TILED_MASKS:
            return None
        key = np.packbits(summed).tobytes()
        if key not in self._tilings:
            tilings = [Tiling.of(mask, summed) for mask in self._weights]
            self._tilings[key] = tilings if sum(each.cost for each in tilings) < self._plain_cost else None
        return self._tilings[key]


def _tile_counts(mask: Mask, size: int) -> HostArray:
    """Count the true pixels of each square tile. Tiles at the edges may be smaller."""
    rows, columns = (-(-length // size) for length in mask.shape)
    padded = np.zeros((rows * size, columns * size), np.uint8)
    padded[: mask.shape[0], : mask.shape[1]] = mask
    bands = padded.reshape(rows, size, -1).sum(axis=1, dtype=np.uint8)
    return np.asarray(bands.reshape(rows, columns, size).sum(axis=2, dtype=np.uint8))


def _spread(tiles: Mask, size: int, shape: tuple[int, ...]) -> Mask:
    return tiles.repeat(size, axis=1).repeat(size, axis=0)[: shape[0], : shape[1]]
