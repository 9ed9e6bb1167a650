"""Finding a scan's rows in the timing of its frames.

The beam takes time to fly back to the start of a row. If each trigger ends the frame before it, that time
goes into one long frame a row, the flyback frame. Otherwise it is a pause between two frames.
"""

from typing import NamedTuple

import numpy as np

from qem_dask.sources.merlin.headers import Timing
from qem_dask.util.memory import HostArray, Mask

_LONG_EXPOSURE = 1.2  # times the usual one
_JITTER_NS = 1000  # a pause that is no longer than this is no flyback
_JITTER_FACTOR = 10  # nor is one within so many times the clock's usual scatter
_FEWEST_SURE_ROWS = 3  # fewer flybacks may be chance, so their rows must fill the acquisition exactly


class Rows(NamedTuple):
    """The rows that the timing shows."""

    length: int
    strays: int | None  # the frames before the first row; None if the rows are of unequal length
    flyback: range  # the flyback frames, if there are any


def usual(values: HostArray) -> int:
    """Return the lower median, which is a scan position's own value even in rows of two."""
    return int(np.quantile(values, 0.5, method="lower"))


def find_rows(timing: Timing, planned: int) -> Rows | None:
    """Find the rows of an acquisition of `planned` frames, of which `timing` may have only the first."""
    is_long = timing.exposures > _LONG_EXPOSURE * usual(timing.exposures)
    if np.count_nonzero(is_long) > 1 and (rows := _rows_ending_at(is_long, planned, has_flyback=True)):
        return rows
    waits = np.diff(timing.starts)
    if waits.size < 3 or not timing.starts.all():
        return None
    pauses = np.append(waits - usual(waits), 0)
    # The flyback may be far shorter than a pause of another kind, such as the wait for the scan to start.
    least = max(_JITTER_NS, _JITTER_FACTOR * usual(np.abs(pauses)))
    while least < pauses.max():
        rows = _rows_ending_at(pauses > least, planned, has_flyback=False)
        least *= 4
        # A detector's two counters may take turns, a little unevenly.
        if rows and rows.strays is not None and (rows.length > 2 or least >= pauses.max()):
            return rows
    return None


def _rows_ending_at(is_slow: Mask, planned: int, *, has_flyback: bool) -> Rows | None:
    """Find rows that each have one slow frame in the same place. A few other frames may be slow too."""
    slow = np.flatnonzero(is_slow)
    steps = np.diff(slow) if slow.size > 1 else slow + 1
    length = _commonest(steps)
    if length < 2:
        return None
    # The scan's last frame may have no flyback after it.
    expected = np.arange(_commonest(slow % length), is_slow.size - (not is_slow[-1]), length)
    missed = expected[~is_slow[expected]]
    regular = expected[expected > missed.max(initial=-1)]
    first = int(regular[0]) if regular.size else is_slow.size
    others = np.count_nonzero(slow >= first) - regular.size
    if first > max(is_slow.size // 2, length) or not regular.size or others > regular.size // 4:
        repeats = np.count_nonzero(steps == length)
        is_uneven = repeats >= _FEWEST_SURE_ROWS and 2 * repeats > steps.size
        return Rows(length, None, range(0)) if is_uneven else None
    strays = first + 1
    if first == 0 and (has_flyback or not planned % length):
        strays = 0  # the flyback comes first in each row
    elif first == length and has_flyback and not planned % length:
        strays = 0  # likewise, but for the first row
    elif strays >= length and not is_slow[max(strays - length, 1) : first].any():
        strays -= length
    elif has_flyback and not (planned - first) % length:
        strays = first
    if regular.size < _FEWEST_SURE_ROWS and (strays or others or planned % length):
        return None
    return Rows(length, strays, range(first, int(regular[-1]) + 1, length) if has_flyback else range(0))


def _commonest(values: HostArray) -> int:
    """Return the value that occurs most often, and of several such the largest."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts == counts.max()][-1])
