"""The products that give some numbers for each frame: virtual images, centres of mass and radial profiles.

Each function takes scans of one shape, and returns one array with a first axis for them.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.engine import Pass, Piece, Product, compute, read
from qem_dask.analysis.exact import as_integers, from_lanes
from qem_dask.analysis.loading import LastImage
from qem_dask.analysis.masks import Point, pixel_distances, usable_weights
from qem_dask.analysis.weighting import StackSums, Weighting, difference
from qem_dask.backends.backend import Backend
from qem_dask.errors import UsageError
from qem_dask.util.memory import HostArray, Indices, Mask

# A job on a GPU gives about so many numbers. Its thread then finishes them while the GPU does the next job.
_NUMBERS_AT_ONCE = 2**20
_FEWEST_FRAMES_AT_ONCE = 8192


class _PerFrame(Product):
    """A product whose parts are frames x `width` numbers."""

    joins_scans = True

    def __init__(self, width: int, compute_all: Callable[[Backend, Any], HostArray]) -> None:
        """`compute_all` takes the frames of several pieces, and returns one array for all."""
        self._width, self._compute_all = width, compute_all

    def of(self, backend: Backend, pieces: Sequence[Piece]) -> list[HostArray]:
        numbers = self._compute_all(backend, read(backend, pieces))
        edges = accumulate((len(piece.positions) for piece in pieces), initial=0)
        return [numbers[start:stop] for start, stop in pairwise(edges)]

    def frames_at_once(self, backend: Backend) -> int:
        return max(_NUMBERS_AT_ONCE // self._width, _FEWEST_FRAMES_AT_ONCE)

    def part_bytes(self, frames: int) -> int:
        return 8 * self._width * frames

    def join(self, parts: Sequence[HostArray]) -> HostArray:
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _Rows:
    """Collects parts in the rows of an array. Numbers that its type cannot hold are kept aside."""

    def __init__(self, array: HostArray) -> None:
        self.array = array
        self.too_large: list[tuple[range, HostArray]] = []

    def restart(self) -> None:
        self.too_large = []

    def take(self, rows: range, part: HostArray) -> None:
        if self.array.dtype.kind in "ui":
            part = as_integers(part, self.array.dtype)
            if part.dtype == object:
                self.too_large.append((rows, part))
                return
        self.array[rows.start : rows.stop] = part


class _RememberedRows(_Rows):
    """Collects a mask's image, and keeps it. With `last`, the parts are changes to that image."""

    def __init__(self, array: HostArray, last: LastImage | None) -> None:
        super().__init__(array)
        self._last = last
        self._parts: dict[int, HostArray] = {}

    def restart(self) -> None:
        self._parts = {}

    def take(self, rows: range, part: HostArray) -> None:
        if self._last:
            part += self._last.totals[rows.start : rows.stop]
        self._parts[rows.start] = part
        super().take(rows, part)

    def totals(self) -> HostArray:
        parts = [self._parts[start] for start in sorted(self._parts)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


# Virtual images


def virtual_images(subjects: Sequence[Subject], weights: HostArray) -> HostArray:
    """Sum each frame with a mask, weights or a stack of either, as scans x stack x rows x columns."""
    stack = weights.reshape(-1, *weights.shape[-2:])
    first = subjects[0].source
    images = np.empty((len(subjects), len(stack), first.frames), _image_type(subjects, stack))
    is_one_mask = stack.dtype == bool and len(stack) == 1
    plans: dict[object, _ImagePlan] = {}
    passes, collectors = [], list[_Rows]()
    for subject, own_images in zip(subjects, images, strict=True):
        source, resident = subject.source, subject.scan.own_resident
        key = (subject.usable_key, source.dtype)
        plan = plans[key] = plans.get(key) or _ImagePlan(usable_weights(stack, subject.usable), source.dtype)
        if resident and stack.dtype == bool:
            resident.make_sums()
        if resident and is_one_mask and resident.encoding.lanes_are_counts:
            last = resident.last_image
            product = plan.from_last(last, resident.summed_pixels) if last else None
            collectors.append(_RememberedRows(own_images.T, last if product else None))
        else:
            product = None
            collectors.append(_Rows(own_images.T))
        passes.append(Pass(subject.scan, range(source.frames), product or plan.product, collectors[-1]))
    compute(passes)

    if any(collector.too_large for collector in collectors):
        images = images.astype(object)
    for subject, own_images, collector in zip(subjects, images, collectors, strict=True):
        own_weights = plans[subject.usable_key, subject.source.dtype].weights
        for rows, part in collector.too_large:
            own_images.T[rows.start : rows.stop] = part
        if isinstance(collector, _RememberedRows) and subject.scan.resident:
            subject.scan.resident.last_image = LastImage(own_weights, collector.totals())
        _correct(own_images.T, subject, _dark_sums(subject, own_weights))
    return images.reshape(len(subjects), *weights.shape[:-2], *first.shape[:2])


def _image_type(subjects: Sequence[Subject], weights: HostArray) -> type[np.generic]:
    kinds = {subject.source.dtype.kind for subject in subjects}
    if weights.dtype.kind == "c":
        return np.complex128
    if (
        weights.dtype.kind == "f"
        or kinds - {"u", "i"}
        or (weights.dtype.kind == "u" and weights.max() >= 2**63)
    ):
        return np.float64
    return np.int64 if "i" in kinds or (weights.dtype.kind == "i" and weights.min() < 0) else np.uint64


class _ImagePlan:
    """The products that make one stack of images, which scans with the same bad pixels and type share."""

    def __init__(self, weights: HostArray, dtype: np.dtype[Any]) -> None:
        self.weights, self._dtype = weights, dtype
        is_complex = weights.dtype.kind == "c"
        self._sums = StackSums(np.concatenate([weights.real, weights.imag]) if is_complex else weights, dtype)
        self.product = _PerFrame(len(weights) * (1 + is_complex), _Images(self._sums, is_complex))
        self._changes: dict[int, _PerFrame | None] = {}

    def from_last(self, last: LastImage, summed: Mask | None) -> _PerFrame | None:
        """Return the product that gives the change from the last image, if that is less work."""
        key = id(last.mask)  # the scans of a series share theirs
        if key not in self._changes:
            changed = np.count_nonzero(self.weights != last.mask)
            self._changes[key] = None
            if changed < self._sums.cost(summed):
                self._changes[key] = _PerFrame(1, _Images(difference(self.weights, last.mask), False))
        return self._changes[key]


class _Images:
    """Computes frames x images. Complex weights come as all real parts, and then all imaginary ones."""

    def __init__(self, sums: StackSums | Weighting, is_complex: bool) -> None:
        self._sums, self._is_complex = sums, is_complex

    def __call__(self, backend: Backend, frames: Any) -> HostArray:
        sums = self._sums.sums(backend, frames)
        if not self._is_complex:
            return sums.T
        images = np.empty((len(sums) // 2, sums.shape[1]), np.complex128)
        images.real, images.imag = np.split(sums, 2)
        return images.T


def sampled_sums(subject: Subject, masks: Mask, positions: Indices | range) -> HostArray:
    """Sum a few frames over each of some masks, in this process, as masks x positions in float64."""
    sums = np.empty((len(masks), len(positions)))
    product = _ImagePlan(masks, subject.source.dtype).product
    compute([Pass(subject.scan, positions, product, _Rows(sums.T))], here=True)
    return np.asarray(sums - np.reshape(_dark_sums(subject, masks), (-1, 1)))


# Centres of mass


def moments(subjects: Sequence[Subject], mask: Mask | None) -> HostArray:
    """Return each frame's total and the row and column of its centre, as scans x 3 x rows x columns."""
    first = subjects[0].source
    result = np.empty((len(subjects), 3, first.frames))
    passes = []
    for subject, own in zip(subjects, result, strict=True):
        used = subject.usable if mask is None else subject.usable & mask
        product = _PerFrame(3 * _MOMENTS_COST, _Moments(subject, used))
        passes.append(Pass(subject.scan, range(first.frames), product, _Rows(own.T)))
    compute(passes)
    for subject, own in zip(subjects, result, strict=True):
        _correct(own.T, subject)
    return result.reshape(len(subjects), 3, *first.shape[:2])


_MOMENTS_COST = 5  # dividing takes the host some times as long as copying, so its jobs are shorter


class _Moments:
    def __init__(self, subject: Subject, used: Mask) -> None:
        index_type = np.int16 if max(used.shape) < 2**15 else np.int64
        rows = np.arange(used.shape[0], dtype=index_type)[:, None]
        columns = np.arange(used.shape[1], dtype=index_type)
        weights = np.stack([used.astype(index_type), used * rows, used * columns])
        self._weighting = Weighting(weights.reshape(3, -1), subject.source.dtype)
        self._dark = np.reshape(_dark_sums(subject, weights), (-1, 1))

    def __call__(self, backend: Backend, frames: Any) -> HostArray:
        sums = self._weighting.sums(backend, frames).astype(np.float64)
        with np.errstate(invalid="ignore", divide="ignore"):
            if self._dark.any():
                sums -= self._dark
            sums[1:] /= np.where(sums[0] == 0, np.nan, sums[0])
        return sums.T


# Radial profiles


def radial_profiles(subjects: Sequence[Subject], centers: Sequence[Point]) -> HostArray:
    """Average each frame over rings around its scan's centre, as scans x rows x columns x rings."""
    first = subjects[0].source
    rings = [pixel_distances(first.shape[2:], center).astype(np.int64) for center in centers]
    count = max(int(each.max()) for each in rings) + 1
    if count > 2 * sum(first.shape[2:]):
        raise UsageError(f"The centre lies far outside the detector of {first.name}. Give one in pixels.")
    result = np.empty((len(subjects), first.frames, count))
    means = [_RingMeans(subject, own, count) for subject, own in zip(subjects, rings, strict=True)]
    compute(
        [
            Pass(subject.scan, range(first.frames), _PerFrame(count, own_means), _Rows(own))
            for subject, own_means, own in zip(subjects, means, result, strict=True)
        ]
    )
    for subject, own_means, own in zip(subjects, means, result, strict=True):
        _correct(own, subject, own_means.dark)
    return result.reshape(len(subjects), *first.shape[:2], count)


class _RingMeans:
    """Computes frames x rings. The pixels are decoded ring by ring, so that each ring is one segment."""

    def __init__(self, subject: Subject, rings: Indices, count: int) -> None:
        usable = np.flatnonzero(subject.usable)
        own_rings = rings.ravel()[usable]
        self._dtype = subject.source.dtype
        self._pixels = usable[np.argsort(own_rings.astype(np.min_scalar_type(count)), kind="stable")]
        self._sizes = np.bincount(own_rings, minlength=count)
        self._edges = np.append(0, self._sizes.cumsum())
        self._divisors = np.where(self._sizes, self._sizes, np.nan)
        self.dark: HostArray | float = 0.0
        if (dark := subject.source.dark_frame) is not None:
            self.dark = np.bincount(own_rings, dark.ravel()[usable], count) / self._divisors

    def __call__(self, backend: Backend, frames: Any) -> HostArray:
        if not self._pixels.size:
            return np.full((sum(len(each.positions) for each in frames), self._sizes.size), np.nan)
        lanes = backend.reduce(
            frames, self._pixels, lambda sums, counts: sums.sum_segments(counts, self._edges)
        )
        sums = from_lanes(lanes, self._dtype, self._sizes) if self._dtype.kind in "ui" else lanes[0]
        if sums.dtype == object:
            sums = sums.astype(np.float64)
        return np.asarray(np.divide(sums, self._divisors, out=sums.view(np.float64)))


def _dark_sums(subject: Subject, weights: HostArray) -> HostArray | float:
    """Return what the dark frame adds to each frame's sum, for each of a stack of weights."""
    dark = subject.source.dark_frame
    return 0.0 if dark is None else np.asarray((weights * dark).sum(axis=(1, 2)))


def _correct(numbers: HostArray, subject: Subject, dark: HostArray | float = 0.0) -> None:
    """Subtract the dark frame's share from frames x numbers, and blank the lost frames."""
    if isinstance(dark, np.ndarray):
        numbers -= dark
    subject.blank_lost(numbers)
