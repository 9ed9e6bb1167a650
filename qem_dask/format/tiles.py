"""The detector tiles whose totals the integer codec stores for every frame."""

import numpy as np
from numpy.typing import NDArray

SMALL_TILE, LARGE_TILE = 8, 32


def tile_grid(detector: tuple[int, ...], tile: int) -> tuple[int, int]:
    return -(-detector[0] // tile), -(-detector[1] // tile)


def field_count(detector: tuple[int, ...]) -> int:
    """Fields are all small tiles, row by row, then all large ones."""
    grids = (tile_grid(detector, tile) for tile in (SMALL_TILE, LARGE_TILE))
    return sum(rows * columns for rows, columns in grids)


def tile_totals(images: NDArray[np.generic], tile: int) -> NDArray[np.int64]:
    """Totals over square tiles of the last two axes; tiles at the edges are cut off."""
    totals = images.astype(np.int64)
    for axis in (-2, -1):
        totals = np.add.reduceat(totals, np.arange(0, totals.shape[axis], tile), axis=axis)
    return totals
