"""What the standard codec fixes: the tables of its streams, and the detector tiles that it sums."""

from decimal import Decimal, localcontext
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from qem_dask.util.memory import Bytes

BLOCK_FRAMES = 512
ROWS, ESCAPE, SLOTS = 64, 32, 1024
SMALL_TILE, LARGE_TILE = 8, 32


@cache
def frequencies() -> NDArray[np.int64]:
    table = files(__package__).joinpath("rans_frequencies.txt").read_text()
    return np.loadtxt(table.splitlines(), np.int64)


@cache
def starts() -> NDArray[np.int64]:
    return np.cumsum(frequencies(), axis=1) - frequencies()


@cache
def slot_symbols() -> NDArray[np.int64]:
    return np.stack([np.repeat(np.arange(ESCAPE + 1), row) for row in frequencies()])


@cache
def lowest_means() -> NDArray[np.int64]:
    """The mean from which each row applies, times 2^32.

    The format's rule is row = round(63 ln(mean / 0.002) / ln 16000). Decimal arithmetic gives the
    same thresholds on every machine, which a floating-point logarithm does not promise.
    """
    with localcontext(prec=40):
        step = Decimal(16000).ln() / (ROWS - 1)
        means = (Decimal("0.002") * (step * (row - Decimal("0.5"))).exp() for row in range(1, ROWS))
        return np.array([0, *(int(mean * 2**32) for mean in means)], np.int64)


@cache
def rans_tables() -> Bytes:
    """As the kernels read them: `RansTables` in kernels/streams.h."""
    widths, firsts, symbols = frequencies(), starts(), slot_symbols()
    logarithms = np.searchsorted(1 << np.arange(12), widths)  # ceil(log2(frequency))
    ranges = widths | firsts << 11 | logarithms << 22
    reciprocals = -(-(1 << 31 + logarithms) // widths)
    offsets = np.arange(SLOTS) - np.take_along_axis(firsts, symbols, axis=1)
    steps = np.take_along_axis(widths, symbols, axis=1) | offsets << 11 | symbols << 22
    members = (
        lowest_means().astype("<u8"),
        np.stack([ranges, reciprocals], axis=-1).astype("<u4"),
        symbols.astype("u1"),
        steps.astype("<u4"),
    )
    return np.concatenate([member.ravel().view(np.uint8) for member in members])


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
