"""The products that give a number for each pixel: the mean, the maximum and the variance of some frames."""

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.access import ScanAccess, Subject
from qem_dask.analysis.engine import Pass, Product, compute
from qem_dask.analysis.exact import LANE_BITS, as_exact, from_digits, from_lanes
from qem_dask.analysis.indexing import fetch
from qem_dask.backends.backend import Backend
from qem_dask.sources.source import Reader
from qem_dask.util.memory import HostArray, Indices, Mask, as_range


class _Sums(NamedTuple):
    """What `Reductions.sum_frames` gives for some frames. Whole counts have a row of each for every lane."""

    terms: HostArray | int
    totals: HostArray
    squares: HostArray  # these two are empty without the spread
    highest: HostArray

    def plus(self, other: "_Sums") -> "_Sums":
        with np.errstate(invalid="ignore", over="ignore"):  # flagged pixels may hold anything
            return _Sums(
                self.terms + other.terms,
                self.totals + other.totals,
                self.squares + other.squares,
                np.maximum(self.highest, other.highest),
            )


class _FrameSums(Product):
    def __init__(self, scan: ScanAccess, spread: bool, origin: HostArray | None) -> None:
        self._dtype, self._pixels = scan.source.dtype, scan.source.valid.size
        self._spread, self._origin = spread, origin

    def of(self, backend: Backend, reader: Reader, positions: Indices | range) -> _Sums:
        rows = backend.reduce(
            reader.read(positions, backend.host_buffer),
            None,
            lambda sums, counts: sums.sum_frames(counts, self._spread, self._origin),
        )
        if self._dtype.kind not in "ui":
            totals, terms, squares, highest = np.split(rows, [1, 2, 3])
            return _Sums(terms[0], totals, squares, highest)
        lanes = len(rows) // 3 if self._spread else len(rows)
        totals, squares, highest = np.split(rows, [lanes, 3 * lanes - 1])
        all_lanes = max(self._dtype.itemsize // 2, 1)  # narrowed counts come with fewer
        if self._spread:
            squares = _padded(squares, 2 * all_lanes - 1)
        return _Sums(len(positions), _padded(totals, all_lanes), squares, highest)

    def part_bytes(self, frames: int) -> int:
        return 8 * self._pixels * max(self._dtype.itemsize // 2, 2) * (3 if self._spread else 1)

    def join(self, parts: Sequence[_Sums]) -> _Sums:
        return reduce(_Sums.plus, parts)


def _padded(rows: HostArray, count: int) -> HostArray:
    return rows if len(rows) == count else np.pad(rows, [(0, count - len(rows)), (0, 0)])


class _Total:
    """Adds up parts in the order of their frames, so that floats give the same total in each run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.restart()

    def restart(self) -> None:
        self.sums: _Sums | None = None
        self._next = 0
        self._early: dict[int, tuple[int, _Sums]] = {}

    def take(self, rows: range, part: _Sums) -> None:
        with self._lock:
            self._early[rows.start] = rows.stop, part
            while self._next in self._early:
                self._next, part = self._early.pop(self._next)
                self.sums = part if self.sums is None else self.sums.plus(part)


def mean_of(scan: ScanAccess, positions: Indices | range) -> HostArray:
    """Return the mean of each pixel's finite values in a few frames, bad pixels included."""
    (sums,) = _summed([scan], [positions], spread=False, here=True)
    return _mean(scan, sums)


def mean_patterns(subjects: Sequence[Subject], region: Mask | None) -> HostArray:
    return _patterns(subjects, region, lambda subject, sums: _mean(subject.scan, sums), spread=False)


def max_patterns(subjects: Sequence[Subject], region: Mask | None) -> HostArray:
    return _patterns(subjects, region, _maximum, spread=True)


def variance_patterns(subjects: Sequence[Subject], region: Mask | None) -> HostArray:
    return _patterns(subjects, region, _variance, spread=True, from_first=True)


def _patterns(
    subjects: Sequence[Subject],
    region: Mask | None,
    finish: Callable[[Subject, _Sums | None], HostArray],
    **options: bool,
) -> HostArray:
    """Sum the region of each scan, and stack what `finish` makes of the sums, with 0 for bad pixels."""
    scans = [subject.scan for subject in subjects]
    sums = _summed(scans, [_positions(subject, region) for subject in subjects], **options)
    patterns = []
    for subject, own in zip(subjects, sums, strict=True):
        patterns.append(finish(subject, own))
        patterns[-1][~subject.usable] = 0
    return np.asarray(np.stack(patterns))


def _positions(subject: Subject, region: Mask | None) -> Indices | range:
    if subject.lost is not None:
        region = ~subject.lost if region is None else region & ~subject.lost
    return range(subject.source.frames) if region is None else as_range(np.flatnonzero(region))


def _summed(
    scans: Sequence[ScanAccess],
    positions: Sequence[Indices | range],
    *,
    spread: bool,
    from_first: bool = False,
    here: bool = False,
) -> list[_Sums | None]:
    """Sum the frames at each scan's positions, or give None if it has none.

    With `from_first`, floats are measured from the first of their frames, which keeps a small variance exact.
    """
    totals, passes = [_Total() for _ in scans], []
    for scan, own, total in zip(scans, positions, totals, strict=True):
        if len(own):
            origin = _frame(scan, own[0]) if from_first and scan.source.dtype.kind not in "ui" else None
            passes.append(Pass(scan, own, _FrameSums(scan, spread, origin), total))
    compute(passes, here=here)
    return [total.sums for total in totals]


def _frame(scan: ScanAccess, position: int) -> HostArray:
    """Read one frame as float64, with 0 for values that are not finite."""
    backend = scan.backend_for(device=False)
    (frame,) = fetch(scan.reader_for(backend), backend, np.array([position]), None)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nan_to_num(frame.astype(np.float64), nan=0, posinf=0, neginf=0))


def _mean(scan: ScanAccess, sums: _Sums | None) -> HostArray:
    source = scan.source
    if sums is None:
        return np.full(source.shape[2:], np.nan)
    totals = sums.totals[0]
    if source.dtype.kind in "ui":
        totals = from_lanes(sums.totals.view(np.int64), source.dtype, sums.terms)
    with np.errstate(invalid="ignore"):
        mean: HostArray = (totals / sums.terms).astype(np.float64, copy=False).reshape(source.shape[2:])
        return mean if source.dark_frame is None else mean - source.dark_frame


def _maximum(subject: Subject, sums: _Sums | None) -> HostArray:
    """Return the highest values in the scan's own type, or in float64 if a dark frame is subtracted."""
    source, detector = subject.source, subject.source.shape[2:]
    dtype: np.dtype[Any] = source.dtype
    if dtype.kind in "ui":
        if sums is None:
            return np.zeros(detector, dtype)
        sign_bit = np.uint64(1 << 8 * dtype.itemsize - 1 if dtype.kind == "i" else 0)
        return np.asarray(
            (sums.highest ^ sign_bit).astype(f"u{dtype.itemsize}").view(dtype).reshape(detector)
        )
    highest = np.full(detector, np.nan) if sums is None else sums.highest.reshape(detector)
    highest = np.where(highest == -np.inf, np.nan, highest)
    return highest.astype(dtype) if source.dark_frame is None else highest - source.dark_frame


def _variance(subject: Subject, sums: _Sums | None) -> HostArray:
    detector = subject.source.shape[2:]
    if sums is None:
        return np.full(detector, np.nan)
    terms, totals, squares = sums.terms, sums.totals[0], sums.squares[0]
    if subject.source.dtype.kind in "ui":
        usable = subject.usable.ravel()  # so that a flagged pixel's huge values cost no time
        squares = from_digits(list(as_exact(sums.squares * usable)), LANE_BITS)
        totals = from_digits(list(as_exact(sums.totals * usable)), LANE_BITS).astype(squares.dtype)
        # Measure from the whole part of the mean, exactly. Little is then left to cancel.
        whole, rest = totals // terms, totals % terms
        squares = (squares - whole * (totals + rest)).astype(np.float64)
        totals = rest.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.maximum((squares - totals * (totals / terms)) / terms, 0).reshape(detector))
