"""Reductions of a piece. Integers add up exactly, and floats in float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from qem_dask.backends.base import Array, Backend
from qem_dask.backends.decoder import download_joined
from qem_dask.format.encoding import Mask, split_range
from qem_dask.format.tiles import LARGE_TILE, SMALL_TILE, tile_grid, tile_totals
from qem_dask.memory import HostArray
from qem_dask.reading.pieces import EncodedPiece, Piece
from qem_dask.sources.stored import Indices

_COUNTS_WIDENED_AT_ONCE = 2**21


class Product(Protocol):
    def of(self, piece: Piece) -> HostArray: ...

    def join(self, parts: Sequence[HostArray]) -> HostArray:
        """Of consecutive pieces. The result can be joined again."""

    def wants(self, frames: range) -> bool: ...


class _PerFrame:
    def join(self, parts: Sequence[HostArray]) -> HostArray:
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def wants(self, frames: range) -> bool:
        return True


class MaskedSum(_PerFrame):
    """For each frame, the total of the usable pixels in a mask."""

    def __init__(self, mask: Mask, valid: Mask) -> None:
        self._mask = mask & valid
        self._tiling = _tiling(self._mask, valid)

    def of(self, piece: Piece) -> HostArray:
        if not (isinstance(piece, EncodedPiece) and piece.sums):
            pixels = np.flatnonzero(self._mask)
            return _weigh(piece, pixels, np.ones((1, pixels.size), np.int64))[:, 0]
        fields, pixels, signs = self._tiling
        totals = piece.total_fields(fields)
        if pixels.size:
            totals += _weigh(piece, pixels, signs[None])[:, 0]
        return totals


class Moments(_PerFrame):
    """For each frame: the total of the pixels in a mask, and their first moments in row and column."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    def of(self, piece: Piece) -> HostArray:
        weights = np.stack([self._mask, *(np.indices(self._mask.shape) * self._mask)]).reshape(3, -1)
        # Whole frames decode faster, and a weight of 0 hides any count, though not a NaN.
        if piece.holds_counts and self._mask.mean() > 0.5:
            return _weigh(piece, None, weights)
        pixels = np.flatnonzero(self._mask)
        return _weigh(piece, pixels, weights.take(pixels, axis=1))


class PixelTotals(NamedTuple):
    """For each pixel, its total over the chosen positions, or over all."""

    chosen: Mask | None
    frames: int  # the number of those positions

    def of(self, piece: Piece) -> HostArray:
        backend, by_kernel, totals = piece.backend, 0, []
        for positions, counts in piece.counts(None, self.chosen):
            if self.chosen is not None and not self.chosen[positions].all():
                counts = counts[backend.upload(np.flatnonzero(self.chosen[positions]))]
            if counts.dtype == np.uint16:
                by_kernel = backend.total_lanes(counts) + by_kernel
            else:
                totals += [part.sum(axis=0) for part in _widened(backend, counts, self.frames)]
            del counts
        return self.join(totals) if totals else backend.download(by_kernel)

    def join(self, parts: Sequence[HostArray]) -> HostArray:
        with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
            total: HostArray = sum(parts[1:], parts[0])
        return total

    def wants(self, frames: range) -> bool:
        return self.chosen is None or bool(self.chosen[frames.start : frames.stop].any())


def _weigh(piece: Piece, pixels: Indices | None, weights: HostArray) -> HostArray:
    backend, heaviest = piece.backend, int(np.abs(weights).max(initial=0))
    short_weights = weights.astype(np.int16)
    by_kernel, by_numpy = [], []
    for _, counts in piece.counts(pixels):
        if counts.dtype == np.uint16 and heaviest < 2**15:
            by_kernel.append(backend.weigh_frames(counts, short_weights))
        else:
            for part in _widened(backend, counts, heaviest * weights.shape[1]):
                by_numpy.append(
                    np.stack([(part * row.astype(part.dtype)).sum(axis=1) for row in weights], axis=1)
                )
        del counts
    return download_joined(backend, by_kernel) if by_kernel else np.concatenate(by_numpy)


def _widened(backend: Backend, counts: Array, growth: int) -> Any:
    """Some rows at a time, on the host, in a type that holds `growth` times the largest count."""
    counts = backend.download(counts)
    kind: Any = np.float64
    if counts.dtype.kind in "ui":
        largest = max(int(counts.max(initial=0)), -int(counts.min(initial=0)))
        kind = np.int64 if largest * growth < 2**63 else object
    for rows in split_range(range(len(counts)), _COUNTS_WIDENED_AT_ONCE // max(counts.shape[1], 1) + 1):
        with np.errstate(invalid="ignore", over="ignore"):
            yield counts[rows.start : rows.stop].astype(kind)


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
    spare = np.zeros(-pixels.size % 8, np.int64)  # the GPU weighs eight pixels at a time if it can
    return _Tiling(fields, np.append(pixels, spare), np.append(signs, spare))


def _spread(tiles: Mask, size: int, shape: tuple[int, ...]) -> Mask:
    return tiles.repeat(size, axis=0).repeat(size, axis=1)[: shape[0], : shape[1]]
