"""The detector tiles whose totals the standard codec stores for every frame."""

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
    rows, columns = tile_grid(images.shape[-2:], tile)
    padded = np.zeros((*images.shape[:-2], rows * tile, columns * tile), images.dtype)
    padded[..., : images.shape[-2], : images.shape[-1]] = images
    bands = padded.reshape(*images.shape[:-2], rows, tile, columns * tile).sum(axis=-2, dtype=np.int64)
    totals: NDArray[np.int64] = bands.reshape(*images.shape[:-2], rows, columns, tile).sum(axis=-1)
    return totals
