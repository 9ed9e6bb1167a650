"""The constants of a stream, and the integer rule that picks its row of frequencies."""

from decimal import Decimal, localcontext
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

BLOCK_FRAMES = 512
ROWS, ESCAPE, SLOTS = 64, 32, 1024
LOWEST_STATE = 2**23
SPARSE, ZERO, RAW, CONSTANT = 252, 253, 254, 255
SPARSE_LARGEST = 128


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


def choose_rows(clipped_sums: NDArray[np.int64], frames: int) -> NDArray[np.int64]:
    """The row for streams of `frames` values, from their sums of min(value, ESCAPE)."""
    return np.searchsorted(lowest_means() * frames, clipped_sums << 32, side="right") - 1
