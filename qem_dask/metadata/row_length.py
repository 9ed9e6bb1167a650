"""Checking a guessed square against a sample of the counts.

Under the true row length a frame resembles the one a row later, and the frames jump only where a row ends.
A lattice has many lengths at which frames resemble each other, so resemblance alone refuses nothing: the
row ends must speak against the square too. In any doubt the square stands, and remains a guess.
"""

import math
from collections.abc import Callable

import numpy as np

from qem_dask.util.memory import HostArray, Indices

_LARGEST_RATIO = 16  # other rows are at most so many times longer or shorter than the square's
_SHORTEST_ROW = 3
_FIRST_PAIRS, _PAIRS = 48, 256  # of frames: for a first look at every length, and for judging one
_MOST_JUDGED = 4  # lengths
_LONGEST_PERIOD = 16  # of a lattice, in scan steps, that is looked for
_SMALLEST_POOL = 128
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class FrameSummaries:
    """A few numbers that sum up each frame in `span`. A frame is read when it is first needed."""

    def __init__(self, summarise: Callable[[Indices], HostArray], span: range) -> None:
        self._summarise, self.span = summarise, span
        self._known: dict[int, HostArray] = {}

    def fetch(self, positions: Indices) -> None:
        """Read those of the frames that are not known yet."""
        if new := sorted(set(positions.ravel().tolist()) - self._known.keys()):
            self._known.update(zip(new, self._summarise(np.array(new)), strict=True))

    def distances(self, firsts: Indices, lags: Indices | int) -> HostArray:
        """Return how much each frame differs from the one that is `lags` later."""
        if not firsts.size:
            return np.empty(0)
        pairs = np.stack([firsts, firsts + lags])
        self.fetch(pairs)
        earlier, later = (np.array([self._known[each] for each in row]) for row in pairs.tolist())
        return np.asarray(np.linalg.norm(later - earlier, axis=1))

    def spread(self, count: int, reach: int) -> Indices:
        """Return positions from all over the span that have `reach` more frames after them."""
        room = len(self.span) - reach
        # Every reach shares the same positions, so that their frames are read once.
        offsets = np.arange(room) if room <= count else _spread(count, len(self.span))
        return np.asarray(self.span.start + np.unique(offsets % max(room, 1)))

    def row_ends(self, length: int, besides: int | None = None) -> Indices:
        """Return the last positions of rows of `length`, without those that end rows of `besides` too."""
        starts = np.arange(-(-(self.span.start + 2) // length) * length, self.span.stop - 1, length)
        starts = starts[starts % besides != 0] if besides else starts
        return np.asarray(starts[_spread(_PAIRS // 2, starts.size)] - 1)

    def exact_period(self) -> int | None:
        """Return after how many frames the very same ones come again, as in data made for benchmarks."""
        last_seen: dict[bytes, int] = {}
        repeats = []
        for position, values in sorted(self._known.items()):
            if values.tobytes() in last_seen and values.any():
                repeats.append((-np.abs(values).sum(), position - last_seen[values.tobytes()]))
            last_seen[values.tobytes()] = position
        periods = list(dict.fromkeys(period for _, period in sorted(repeats)))  # bright frames seldom agree
        return next(
            (each for each in periods[:2] if not self.distances(self.spread(_PAIRS, each), each).any()), None
        )


def better_row_length(summaries: FrameSummaries, side: int) -> int | None:
    """Return a row length that fits the frames clearly better than `side`, if there is one."""
    longest = min(side * _LARGEST_RATIO, len(summaries.span) // 2)
    lengths = range(max(side // _LARGEST_RATIO, _SHORTEST_ROW), longest + 1)
    others = [length for length in lengths if side**2 % length == 0 and length != side]
    if not others or side > longest:
        return None
    first_look = [
        summaries.spread(_FIRST_PAIRS, max(each, side)) + lag for each in others for lag in (0, side, each)
    ]
    summaries.fetch(np.concatenate(first_look))  # in one go, on all cores
    promising = [
        each for each in others if _rows_are_more_alike(summaries, each, side, _FIRST_PAIRS, sigmas=1)
    ]
    promising.sort(key=lambda each: summaries.distances(summaries.spread(_FIRST_PAIRS, each), each).mean())
    fitting = [
        each
        for each in promising[:_MOST_JUDGED]
        if _rows_are_more_alike(summaries, each, side, _PAIRS, sigmas=3)
        and _row_ends_agree(summaries, each, side)
    ]
    if not fitting or _repeats_a_pool(summaries, side, fitting):
        return None
    # Two true rows make a row that fits too, so a longer row has to be better, not just as good.
    divisors = [each for each in promising if each > side and any(length % each == 0 for length in fitting)]
    best, *longer = sorted({*fitting, *divisors})
    firsts = summaries.spread(_PAIRS, max(fitting))
    for length in longer:
        rows, shorter_rows = summaries.distances(firsts, length), summaries.distances(firsts, best)
        ends = summaries.row_ends(best, besides=length)
        if _is_less(rows, shorter_rows, ratio=1, sigmas=2) and not _jump(summaries, ends):
            best = length
    return best


def _repeats_a_pool(summaries: FrameSummaries, side: int, fitting: list[int]) -> bool:
    """Tell whether frames are reused. A short, smooth period that fits is rather a row without noise."""
    if not (period := summaries.exact_period()):
        return False
    firsts = summaries.spread(_PAIRS, side)
    is_smooth = _is_less(summaries.distances(firsts, 1), summaries.distances(firsts, side), ratio=0.5)
    return period >= _SMALLEST_POOL or period not in fitting or not is_smooth


def _rows_are_more_alike(
    summaries: FrameSummaries, length: int, side: int, pairs: int, sigmas: float
) -> bool:
    """Tell whether a frame is more like the one `length` later than the one a row of the square later."""
    firsts = summaries.spread(pairs, max(length, side))

    def beats(positions: Indices, lags: Indices | int, sigmas: float) -> bool:
        return _is_less(
            summaries.distances(positions, length), summaries.distances(positions, lags), sigmas=sigmas
        )

    if not beats(firsts, side, sigmas):
        return False
    if length < side:
        # A lattice may fit across the ends of the square's rows, or within them. True rows do both.
        for columns in (side - 1 - firsts % length, firsts % (side - length)):
            group = np.unique(firsts - firsts % side + columns)
            group = group[(group >= summaries.span.start) & (group + side < summaries.span.stop)]
            if not beats(group, side, sigmas - 1):
                return False
    # With drift or layers, a frame that is only a part of a row later does as well.
    return beats(firsts, length // 4 + 1 + np.arange(firsts.size) % (length // 2), sigmas - 1)


def _row_ends_agree(summaries: FrameSummaries, length: int, side: int) -> bool:
    """Tell whether the frames run on where the square's rows would end, and no lattice explains that."""
    square_ends = summaries.row_ends(side, besides=length)
    if _jump(summaries, square_ends):
        return False
    firsts = summaries.spread(_PAIRS, max(length, side))
    steps, rows, square_rows = (summaries.distances(firsts, lag) for lag in (1, length, side))
    is_streaky = _is_less(steps, square_rows, ratio=0.7)  # as a square
    if rows.mean() < steps.mean() / 3 or _rows_are_equal(summaries, length):
        # The square would show a perfect lattice or layers, so the least sign of those counts.
        is_rough = steps.mean() > max(0.85 * square_rows.mean(), 2 * rows.mean())
        runs_on = is_streaky and not _jump(summaries, square_ends, sigmas=1)
        if not (is_rough or runs_on) or _is_periodic(summaries, length, side):
            return False
    ends = summaries.row_ends(length, besides=side if length % side else None)
    if _jump(summaries, ends):
        return True
    if _oscillates(summaries, length):
        return False
    # The scan's two edges look alike, as they may in a lattice or around a particle.
    if not square_ends.size:  # then only empty edges speak for the shorter rows
        return bool(ends.size) and _is_less(
            summaries.distances(ends, 1), np.full(ends.size, steps.mean()), ratio=0.7
        )
    return is_streaky or (
        _is_less(rows, square_rows, ratio=0.5) and not _is_periodic(summaries, length, side)
    )


def _rows_are_equal(summaries: FrameSummaries, length: int) -> bool:
    """Tell whether the next row but one is as close as the next."""
    if not (firsts := summaries.spread(_PAIRS, 2 * length)).size:
        return True
    return not _is_less(
        summaries.distances(firsts, length), summaries.distances(firsts, 2 * length), ratio=0.85
    )


def _is_periodic(summaries: FrameSummaries, length: int, side: int) -> bool:
    """Tell whether a similar frame comes within a row of the square, nearly as after `length`."""
    firsts = summaries.spread(_PAIRS // 4, max(length, side))
    longest = min(length // 2, side // 2, _LONGEST_PERIOD)
    firsts = np.unique(
        np.maximum(firsts - np.maximum(firsts % side + longest + 1 - side, 0), summaries.span.start)
    )
    row = summaries.distances(firsts, length).mean()
    steps = np.array([summaries.distances(firsts, lag).mean() for lag in range(1, longest + 1)])
    peaks = np.maximum.accumulate(steps)
    return bool(((peaks > 1.25 * row) & (steps < (row + peaks) / 2)).any())


def _oscillates(summaries: FrameSummaries, length: int) -> bool:
    """Tell whether a fraction of `length` fits as well, even across its row ends, as flicker does."""
    firsts, ends = summaries.spread(_FIRST_PAIRS, length), summaries.row_ends(length)
    row, step = (summaries.distances(firsts, lag).mean() for lag in (length, 1))
    for parts in range(2, min(length // _SHORTEST_ROW, _LARGEST_RATIO) + 1):
        period = round(length / parts)
        before = (ends[:, None] - np.arange(period)).ravel()
        before = before[(before >= summaries.span.start) & (before + period < summaries.span.stop)]
        before = before[_spread(_FIRST_PAIRS, before.size)]
        whole, half = (summaries.distances(before, lag) for lag in (period, period // 2))
        if before.size and whole.mean() < 1.15 * max(row, step / 2) < half.mean() / 1.5:
            return True
    return False


def _jump(summaries: FrameSummaries, ends: Indices, sigmas: float = 3) -> bool:
    """Tell whether the frames change more after these positions than just before and just after."""
    if not ends.size:
        return False
    before, at, after = (summaries.distances(ends + shift, 1) for shift in (-1, 0, 1))
    beside = np.concatenate([before, after])
    # One large jump counts, so the error comes from the other steps alone.
    error = beside.std() * math.sqrt(1.5 / ends.size)
    return bool(at.mean() > 1.1 * beside.mean() + sigmas * error)


def _is_less(first: HostArray, second: HostArray, *, ratio: float = 0.94, sigmas: float = 3) -> bool:
    """Compare paired distances: the first must be below `ratio` of the second, and not by chance."""
    if first.size < 3:
        return False
    gains = second - first
    error = gains.std(ddof=1) / math.sqrt(gains.size) * (1 + 4 / gains.size)  # a few pairs prove less
    return bool(first.mean() < ratio * second.mean() and gains.mean() > sigmas * error)


def _spread(count: int, stop: int) -> Indices:
    """Return up to `count` numbers below `stop`. They cover it evenly, in step with no row and no lattice."""
    if stop <= count:
        return np.arange(stop)
    return np.unique((np.arange(count) * _GOLDEN_RATIO % 1 * stop).astype(np.int64))
