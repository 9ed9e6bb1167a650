"""Reductions of frames, and the masks for them. Integers add up exactly, and floats in float64."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend, sum_exactly
from qem_dask.backends.frames import CodedFrames, Frames
from qem_dask.codecs.base import tile_grid
from qem_dask.codecs.constants import LARGE_TILE, SMALL_TILE
from qem_dask.codecs.standard import tile_totals
from qem_dask.errors import UsageError
from qem_dask.sources.source import UNIT_COUNTS, Reader
from qem_dask.util.memory import HostArray, Indices, Mask, new_table

Point = tuple[float, float]
_DIGIT_BITS = 15


class Product(ABC):
    """A reduction that is computed for each partition of a scan's frames, and then joined."""

    def positions(self, frames: int) -> Indices | range:
        """Return the positions to read, of a scan with so many frames."""
        return range(frames)

    @abstractmethod
    def of(self, backend: Backend, frames: Frames) -> HostArray:
        """Compute the product of one partition."""

    def join(self, parts: Sequence[HostArray]) -> HostArray:
        """Join the results of consecutive partitions. The result can be joined again."""
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def jobs(
        self, backend: Backend, reader: Reader, partitions: Iterable[Indices | range]
    ) -> list[Callable[[], HostArray]]:
        """Return a function for each partition, which reads it and computes its product."""

        def reduce_partition(positions: Indices | range) -> HostArray:
            return self.of(backend, reader.read(positions, backend.host_buffer))

        return [partial(reduce_partition, positions) for positions in partitions]

    def partitions(self, reader: Reader, frames: int) -> list[Indices | range]:
        """Cut the positions into the parts that `reader` reads best."""
        positions = self.positions(frames)
        return [positions[partition] for partition in reader.cut(positions)]


class MaskedSum(Product):
    """For each frame, the total of the pixels in a mask. `chosen` limits it to some positions."""

    def __init__(self, mask: Mask, chosen: Indices | range | None = None) -> None:
        self._mask = mask
        self._chosen = chosen
        self._tiling: _Tiling | None = None

    def positions(self, frames: int) -> Indices | range:
        return range(frames) if self._chosen is None else self._chosen

    def of(self, backend: Backend, frames: Frames) -> HostArray:
        if isinstance(frames, CodedFrames) and frames.has_sums:
            # The stored sums hold any pixel that was flagged after they were made.
            if self._tiling is None:
                self._tiling = _tiling(self._mask, frames.encoding.valid)
            fields, pixels, signs = self._tiling
            return backend.weighted_sums(frames, pixels, signs[None], fields)[:, 0]
        pixels = np.flatnonzero(self._mask)
        return backend.weighted_sums(frames, pixels, np.ones((1, pixels.size), np.int64))[:, 0]


class WeightedSum(Product):
    """For each frame, the total of its pixels times their weights, which are int64 or float64.

    Kernels take 16-bit integer weights, three rows at a time. So for whole counts a float weight is cut into
    three such digits, which keep 44 bits of the largest weight and give the same total on every backend.
    """

    def __init__(self, weights: HostArray, dtype: np.dtype[Any]) -> None:
        self._pixels = np.flatnonzero(weights)
        self._rows = weights.ravel()[None, self._pixels]
        self._places: HostArray | None = None
        if weights.dtype.kind == "f" and dtype.kind in "ui":
            exponent = np.frexp(np.abs(weights).max())[1]
            rest, digits = np.ldexp(self._rows[0], -exponent - 1), []
            for _ in range(3):
                rest = np.ldexp(rest, _DIGIT_BITS)
                digits.append(np.rint(rest))
                rest = rest - digits[-1]
            self._rows = np.array(digits, np.int64)
            self._places = np.ldexp(1.0, exponent + 1 - _DIGIT_BITS * np.arange(1, 4))

    def of(self, backend: Backend, frames: Frames) -> HostArray:
        totals = backend.weighted_sums(frames, self._pixels, self._rows)
        return (
            totals[:, 0] if self._places is None else (totals.astype(np.float64) * self._places).sum(axis=1)
        )


class Moments(Product):
    """For each frame: the total of the pixels in a mask, and their first moments in row and column."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    @property
    def weights(self) -> HostArray:
        return np.stack([self._mask, *(np.indices(self._mask.shape) * self._mask)])

    def of(self, backend: Backend, frames: Frames) -> HostArray:
        weights = self.weights.reshape(3, -1)
        # Whole frames decode faster, and a weight of 0 hides any count, though not a NaN.
        if frames.dtype in (np.uint8, np.uint16, np.uint32) and self._mask.mean() > 0.5:
            return backend.weighted_sums(frames, None, weights)
        pixels = np.flatnonzero(self._mask)
        return backend.weighted_sums(frames, pixels, weights.take(pixels, axis=1))


class PixelTotals(Product):
    """For each pixel, its total over the chosen positions."""

    def __init__(self, chosen: Indices | range) -> None:
        self._chosen, self._terms = chosen, len(chosen)

    def __getstate__(self) -> dict[str, int]:
        """Leave the positions out of a pickle, since each task is sent its own."""
        return {"_terms": self._terms}

    def positions(self, frames: int) -> Indices | range:
        return self._chosen

    def of(self, backend: Backend, frames: Frames) -> HostArray:
        return backend.total(frames, self._terms)

    def join(self, parts: Sequence[HostArray]) -> HostArray:
        return sum_exactly(parts)


class FiniteTotals(PixelTotals):
    """For each pixel of float frames: the total of its finite values, and how many those are."""

    def partitions(self, reader: Reader, frames: int) -> list[Indices | range]:
        """Cut the positions into partitions that are small enough to decode whole, on the host."""
        most = max(UNIT_COUNTS // reader.pixels, reader.block_frames)
        wholes = super().partitions(reader, frames)
        return [whole[start : start + most] for whole in wholes for start in range(0, len(whole), most)]

    def of(self, backend: Backend, frames: Frames) -> HostArray:
        values = new_table(backend.host_buffer, len(frames.positions), frames.pixels, frames.dtype)
        backend.decode(frames, None, values, np.arange(len(values)))
        with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
            totals, terms = values.sum(axis=0, dtype=np.float64), np.full(frames.pixels, len(values))
            not_finite = np.flatnonzero(~np.isfinite(totals))
            values = values[:, not_finite]
            finite = np.isfinite(values)
            totals[not_finite] = values.sum(axis=0, dtype=np.float64, where=finite)
            terms[not_finite] = finite.sum(axis=0)
        return np.stack([totals, terms])


class _Tiling(NamedTuple):
    """A mask as stored sums, plus or minus single pixels."""

    fields: Indices
    pixels: Indices
    signs: HostArray


def _tiling(mask: Mask, valid: Mask) -> _Tiling:
    # A tile that is mostly inside is taken whole, less the pixels outside: fewer to decode.
    small = 2 * tile_totals(mask, SMALL_TILE) > tile_totals(valid, SMALL_TILE)
    covered = _spread(small, SMALL_TILE, mask.shape) & valid
    ratio = LARGE_TILE // SMALL_TILE
    large = tile_totals(~small, ratio) == 0
    alone = small & ~_spread(large, ratio, tile_grid(mask.shape, SMALL_TILE))
    pixels = np.flatnonzero(covered != mask)
    fields = np.flatnonzero(np.concatenate([alone.ravel(), large.ravel()]))
    signs = np.where(mask.flat[pixels], 1, -1)
    spare = np.zeros(-pixels.size % 8, np.int64)  # the GPU sums eight pixels at a time if it can
    return _Tiling(fields, np.append(pixels, spare), np.append(signs, spare))


def _spread(tiles: Mask, size: int, shape: tuple[int, ...]) -> Mask:
    return tiles.repeat(size, axis=0).repeat(size, axis=1)[: shape[0], : shape[1]]


def ring_mask(detector: tuple[int, ...], center: Point, inner: float, outer: float) -> Mask:
    """Return the pixels from `inner` to `outer` away from `center`, both included."""
    if np.shape(center) != (2,) or not np.isfinite(center).all() or not 0 <= inner <= outer:
        raise UsageError(
            f"Give a (row, column) centre and 0 <= inner <= outer, not {center}, {inner}, {outer}."
        )
    distance = pixel_distances(detector, center)
    return np.asarray((distance >= inner) & (distance <= outer))


def pixel_distances(detector: tuple[int, ...], center: Point | HostArray) -> HostArray:
    """Return each pixel's distance from `center`."""
    rows, columns = np.ogrid[: detector[0], : detector[1]]
    return np.asarray(np.sqrt((rows - center[0]) ** 2 + (columns - center[1]) ** 2))
