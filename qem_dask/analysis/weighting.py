"""Weighted sums of each frame: which pixels to decode, and the weights as a device takes them.

A mask's whole tiles come from the sums that a file stores, so only the pixels along its edge are decoded.
"""

from functools import lru_cache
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
_SIGNS = np.array([-1, 1], np.int16)
_FIELDS_PER_PIXEL = 4  # so many stored sums are read in the time that one pixel is decoded


class Weighting:
    """Sets x pixels of weights, prepared for counts of one type. They are boolean, integer or float64."""

    def __init__(self, weights: HostArray, dtype: np.dtype[Any], used: Mask | None = None) -> None:
        """Prepare the weights. A caller that knows which pixels have any gives those as `used`."""
        self._dtype, self._sets = dtype, len(weights)
        used = np.ravel(weights.any(axis=0) if used is None else used)
        count = np.count_nonzero(used)
        self.pixels: Indices | None = None
        if count < _SHARE_WORTH_PICKING * used.size:
            wanted = np.flatnonzero(used)
            self.pixels = np.append(wanted, wanted[-1:].repeat(-count % _PIXELS_AT_ONCE))
            weights = weights.take(self.pixels, axis=1)
            weights[:, count:] = 0
        self._units: HostArray | None = None
        if dtype.kind not in "ui":
            self.weights = Weights(np.ascontiguousarray(weights, np.float64))
            return
        if weights.dtype.kind == "f":
            digits, self._units = float_digits(weights)
        else:
            digits = integer_digits(weights)
        self.weights = Weights(
            np.ascontiguousarray(digits).reshape(len(digits) * self._sets, weights.shape[1])
        )
        self._totals = self.weights.rows.sum(axis=1, keepdims=True) if dtype.kind == "i" else 0

    def sums(self, backend: Backend, frames: Frames) -> HostArray:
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
    pixels: Indices
    signs: HostArray

    @property
    def cost(self) -> int:
        return self.pixels.size + self.fields.size // _FIELDS_PER_PIXEL

    def sums(self, backend: Backend, frames: CodedFrames) -> HostArray:
        spare = -self.pixels.size % _PIXELS_AT_ONCE
        pixels, signs = np.pad(self.pixels, (0, spare)), np.pad(self.signs, (0, spare))
        return np.asarray(backend.sum_tiles(frames, self.fields, pixels, Weights(signs[None]))[0])


class Tiles:
    """The tiles of a detector whose stored sums hold the `valid` pixels."""

    def __init__(self, valid: Mask) -> None:
        self._valid = valid
        self._halves = _tile_counts(valid, SMALL_TILE) // 2

    @staticmethod
    @lru_cache(4)
    def of(packed_valid: bytes, shape: tuple[int, int]) -> "Tiles":
        """Return the tiles for a mask that is given as by `np.packbits`."""
        bits = np.unpackbits(np.frombuffer(packed_valid, np.uint8), count=shape[0] * shape[1])
        return Tiles(bits.view(bool).reshape(shape))

    def cover(self, mask: Mask) -> Tiling:
        # A tile that is mostly inside is taken whole, less the pixels outside: fewer to decode.
        small = _tile_counts(mask, SMALL_TILE) > self._halves
        covered = _enlarged(small, SMALL_TILE, mask.shape) & self._valid
        ratio = LARGE_TILE // SMALL_TILE
        large = _tile_counts(~small, ratio) == 0
        alone = small > _enlarged(large, ratio, small.shape)
        (fields,) = np.concatenate([alone, large], axis=None).nonzero()
        return Tiling(fields, *differences(mask, covered))


def differences(mask: Mask, other: Mask) -> tuple[Indices, HostArray]:
    """Return the pixels, and their signs as int16, that turn a sum over `other` into one over `mask`."""
    (pixels,) = (mask != other).ravel().nonzero()
    return pixels, _SIGNS.take(mask.take(pixels).view(np.uint8))


class StackSums:
    """Sums each frame with a stack of masks or weights, in the cheapest way that the frames allow."""

    def __init__(self, weights: HostArray, dtype: np.dtype[Any]) -> None:
        self._weights, self._dtype = weights, dtype
        self._tilings: dict[bytes, list[Tiling]] = {}
        self._may_tile = weights.dtype == bool and len(weights) <= _MOST_TILED_MASKS
        # Preparing a large stack takes milliseconds, so it is done before the threads that would all do it.
        self._plain = None if self._may_tile else self._prepared()

    def sums(self, backend: Backend, frames: Frames) -> HostArray:
        # The stored sums hold any pixel that was flagged after they were made.
        if self._may_tile and isinstance(frames, CodedFrames) and frames.has_sums:
            sums = [tiling.sums(backend, frames) for tiling in self._tiled(frames.encoding.valid)]
            if sums:
                return sums[0] if len(sums) == 1 else np.concatenate(sums)
        self._plain = self._plain or self._prepared()
        return self._plain.sums(backend, frames)

    def _prepared(self) -> Weighting:
        return Weighting(self._weights.reshape(len(self._weights), -1), self._dtype)

    def _tiled(self, valid: Mask) -> list[Tiling]:
        """Return a tiling of each mask, or none if those together cost more than one pass for all."""
        key = np.packbits(valid).tobytes()
        if key not in self._tilings:
            tilings = list(map(Tiles.of(key, valid.shape).cover, self._weights))
            is_cheaper = sum(each.cost for each in tilings) < np.count_nonzero(self._weights.any(axis=0))
            self._tilings[key] = tilings if is_cheaper else []
        return self._tilings[key]


def _tile_counts(mask: Mask, size: int) -> HostArray:
    """Count the true pixels of each square tile. Tiles at the edges may be smaller."""
    if mask.shape[0] % size or mask.shape[1] % size:
        mask = np.pad(mask, [(0, -length % size) for length in mask.shape])
    bands = np.add.reduce(mask.view(np.uint8).reshape(-1, size, mask.shape[1]), axis=1, dtype=np.uint8)
    # The bytes of a number add up in its top byte when it is multiplied by 0x0101...01.
    words = np.ascontiguousarray(bands).view(f"u{size}")
    return np.asarray(words * words.dtype.type((256**size - 1) // 255) >> words.dtype.type(8 * size - 8))


def _enlarged(tiles: Mask, size: int, shape: tuple[int, ...]) -> Mask:
    return tiles.repeat(size, axis=1).repeat(size, axis=0)[: shape[0], : shape[1]]
