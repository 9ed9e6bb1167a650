"""Finding a scan's rows in the timing of its frames.

The beam takes time to fly back to the start of a row. If each trigger ends the frame before it, that time
goes into one long frame a row, or a few: the flyback frames. Otherwise it is a pause between two frames.
"""

from collections.abc import Sequence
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
    flyback: Sequence[range] = ()  # the flyback frames, for each column that they fill

    @property
    def extra(self) -> int:
        """The frames by which a row may be longer than the scan is wide."""
        return len(self.flyback) or 1

    def lacking_flyback(self, frames: int) -> int:
        """Return how many frames the last row lacks if they are all flyback frames, and otherwise 0."""
        lacking = -frames % self.length
        columns = {each.start % self.length for each in self.flyback}
        is_flyback = self.strays == 0 and columns.issuperset(range(self.length - lacking, self.length))
        return lacking if is_flyback else 0

    def continued(self, frames: int, lacking: int) -> "Rows":
        """Return these rows with flyback frames in their last `lacking` columns, to the end of `frames`."""
        flyback = [
            range(each.start, frames, each.step)
            if each.start % self.length >= self.length - lacking
            else each
            for each in self.flyback
        ]
        return self._replace(flyback=flyback)


class ShortScans(NamedTuple):
    """Scans that each end without the flyback of their last row."""

    rows: Rows  # as if none were lacking
    frames: int  # that each scan has
    height: int  # each scan's rows

    @property
    def raster(self) -> tuple[int, int]:
        return self.height, self.rows.length

    def is_sure(self, named: Sequence[tuple[int, int]]) -> bool:
        """Tell whether chance is ruled out. Two rows have one flyback, so their shape must be `named`."""
        shapes = {self.raster, (self.height, self.rows.length - self.rows.extra)}
        return self.height >= _FEWEST_SURE_ROWS or not shapes.isdisjoint(named)


def usual(values: HostArray) -> int:
    """Return the lower median, which is a scan position's own value even in rows of two."""
    return int(np.quantile(values, 0.5, method="lower"))


def find_rows(timing: Timing, planned: int) -> Rows | None:
    """Find the rows of an acquisition of `planned` frames, of which `timing` may have only the first."""
    is_long = _is_long(timing)
    if np.count_nonzero(is_long) > 1 and (rows := _rows_with_flyback(is_long, planned)):
        return rows
    waits = np.diff(timing.starts)
    if waits.size < 3 or not timing.starts.all():
        return None
    pauses = np.append(waits - usual(waits), 0)
    # The flyback may be far shorter than a pause of another kind, such as the wait for the scan to start.
    least = max(_JITTER_NS, _JITTER_FACTOR * usual(np.abs(pauses)))
    while least < pauses.max():
        rows = _rows_ending_at(pauses > least, planned, 0)
        least *= 4
        # A detector's two counters may take turns, a little unevenly.
        if rows and rows.strays is not None and (rows.length > 2 or least >= pauses.max()):
            return rows
    return None


def find_short_scans(timing: Timing) -> ShortScans | None:
    """Find scans whose rows all end in flyback frames, but for each scan's last row."""
    is_long = _is_long(timing)
    columns = int(is_long.argmax())
    if not columns or is_long[columns:].all():
        return None
    length = columns + int(is_long[columns:].argmin())
    is_flyback = np.arange(is_long.size) % length >= columns
    missed = np.flatnonzero(is_flyback & ~is_long)
    frames = int(missed[0]) if missed.size else is_long.size
    height = -(-frames // length)
    if frames % length < columns:
        return None
    expected = np.resize(is_flyback[:frames], is_long.size)
    others = is_long & ~expected
    others[frames - 1 :: frames] = False  # a scan's last frame may go on until the next scan begins
    if (expected & ~is_long).any() or others.sum() > expected.sum() // 4:
        return None
    padded = is_long.size + is_long.size // frames * (height * length - frames)
    flyback = [range(column, padded, length) for column in range(columns, length)]
    return ShortScans(Rows(length, 0, flyback), frames, height)


def _is_long(timing: Timing) -> Mask:
    return timing.exposures > _LONG_EXPOSURE * usual(timing.exposures)


def _rows_with_flyback(is_long: Mask, planned: int) -> Rows | None:
    """Find rows that each have a run of long frames in the same place."""
    starts, stops = np.flatnonzero(np.diff(is_long, prepend=False, append=False)).reshape(-1, 2).T
    widths = stops - starts
    if np.ptp(widths):  # either end may have cut a run short
        widths = widths[(starts > 0) & (stops < is_long.size)]
    width = _commonest(widths) if widths.size > 1 else 1
    is_last = is_long.copy()
    if width > 1:
        is_last[:] = False
        is_last[stops[(stops < is_long.size) | (stops - starts >= width)] - 1] = True
    rows = _rows_ending_at(is_last, planned, width)
    # The scan's last frame may have no flyback after it.
    return rows and rows._replace(flyback=[each if is_long[each[-1]] else each[:-1] for each in rows.flyback])


def _rows_ending_at(is_slow: Mask, planned: int, width: int) -> Rows | None:
    """Find rows that each have one slow frame in the same place. A few other frames may be slow too.

    That frame is the last of `width` flyback frames, or else comes before a pause.
    """
    slow = np.flatnonzero(is_slow)
    steps = np.diff(slow) if slow.size > 1 else slow + 1
    length = _commonest(steps)
    if length < 2 or length <= width:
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
        return Rows(length, None) if is_uneven else None
    strays = first + 1
    begin = strays - width  # of the first flyback
    if begin <= 0 or (first == 0 and not planned % length):
        strays = 0  # the flyback comes first in each row
    elif begin == length and width and not planned % length:
        strays = 0  # likewise, but for the first row
    elif strays >= length and not is_slow[max(strays - length, 1) : first].any():
        strays -= length
    elif (planned - begin) % length < width:
        strays = begin + (planned - begin) % length  # each row begins with some or all of a flyback
    if regular.size < _FEWEST_SURE_ROWS and (strays or others or -planned % length > width):
        return None
    firsts = sorted(frame if frame >= 0 else frame + length for frame in range(begin, first + 1))
    columns = (range(frame, is_slow.size, length) for frame in firsts)
    return Rows(length, strays, [each for each in columns if each])


def _commonest(values: HostArray) -> int:
    """Return the value that occurs most often, and of several such the largest."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts == counts.max()][-1])
