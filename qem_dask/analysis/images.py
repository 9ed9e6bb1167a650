"""The products that give some numbers for each frame: virtual images, centres of mass and radial profiles.

Each function takes scans of one shape, and returns one array with a first axis for them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.engine import Pass, Product, compute
from qem_dask.analysis.exact import as_integers, from_lanes
from qem_dask.analysis.masks import Point, pixel_distances, usable_weights
from qem_dask.analysis.moving import moved_images
from qem_dask.analysis.weighting import StackSums, Weighting
from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import Frames
from qem_dask.errors import UsageError
from qem_dask.sources.source import Reader
from qem_dask.util.memory import HostArray, Indices, Mask
from qem_dask.util.threads import in_parallel

# The host has more to do for each number of a centre of mass, and a profile has too many for short jobs.
_MOMENTS_AT_ONCE, _RINGS_AT_ONCE = 3 * 2**16, 2**22
_FEWEST_FRAMES_AT_ONCE = 8192
_DIVIDED_AT_ONCE = 2**19


class _PerFrame(Product):
    """A product whose parts are frames x `width` numbers."""

    def __init__(
        self, width: int, function: Callable[[Backend, Frames], HostArray], at_once: int = 2**20
    ) -> None:
        """A job on a GPU gives about `at_once` numbers, which the host finishes during the next."""
        self._width, self._function, self._at_once = width, function, at_once

    def of(self, backend: Backend, reader: Reader, positions: Indices | range) -> HostArray:
        return self._function(backend, reader.read(positions, backend.host_buffer))

    def frames_at_once(self, backend: Backend) -> int:
        return max(self._at_once // self._width, _FEWEST_FRAMES_AT_ONCE)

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


# Virtual images


def virtual_images(subjects: Sequence[Subject], weights: HostArray) -> HostArray:
    """Sum each frame with a mask, weights or a stack of either, as scans x stack x rows x columns."""
    stack = weights.reshape(-1, *weights.shape[-2:])
    images = None
    if stack.dtype == bool and len(stack) == 1 and (moved := moved_images(subjects, stack[0])) is not None:
        images = moved.view(np.uint64)[:, None]
    if images is None:
        images = _summed(subjects, stack)
    for subject, own in zip(subjects, images, strict=True):
        if subject.source.dark_frame is not None:
            own -= np.reshape(_dark_sums(subject, usable_weights(stack, subject.usable)), (-1, 1))
        subject.blank_lost(own.T)
    return images.reshape(len(subjects), *weights.shape[:-2], *subjects[0].source.shape[:2])


def _summed(subjects: Sequence[Subject], stack: HostArray) -> HostArray:
    """Return scans x stack x frames. Scans with the same bad pixels and type share their weights."""
    frames = subjects[0].source.frames
    images = np.empty((len(subjects), len(stack), frames), _image_type(subjects, stack))
    products: dict[object, _PerFrame] = {}
    collectors, passes = [_Rows(own.T) for own in images], []
    for subject, collector in zip(subjects, collectors, strict=True):
        key = subject.usable_key, subject.source.dtype
        if key not in products:
            products[key] = _images(usable_weights(stack, subject.usable), subject.source.dtype)
        if (resident := subject.scan.own_resident) and stack.dtype == bool:
            resident.make_sums()
        passes.append(Pass(subject.scan, range(frames), products[key], collector))
    compute(passes)
    for index, collector in enumerate(collectors):
        for rows, part in collector.too_large:
            images = images.astype(object, copy=False)
            images[index, :, rows.start : rows.stop] = part.T
    return images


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


def _images(weights: HostArray, dtype: np.dtype[Any]) -> _PerFrame:
    """Return the product that gives frames x images. Complex weights are summed as two real ones."""
    if weights.dtype.kind != "c":
        return _PerFrame(len(weights), partial(_real_images, StackSums(weights, dtype)))
    parts = np.concatenate([weights.real, weights.imag])
    return _PerFrame(len(parts), partial(_complex_images, StackSums(parts, dtype)))


def _real_images(stack: StackSums, backend: Backend, frames: Frames) -> HostArray:
    return stack.sums(backend, frames).T


def _complex_images(stack: StackSums, backend: Backend, frames: Frames) -> HostArray:
    real, imaginary = np.split(stack.sums(backend, frames), 2)
    images = np.empty(real.shape, np.complex128)
    images.real, images.imag = real, imaginary
    return images.T


def sampled_sums(subject: Subject, masks: Mask, positions: Indices | range) -> HostArray:
    """Sum a few frames over each of some masks, in this process, as masks x positions in float64."""
    sums = np.empty((len(masks), len(positions)))
    product = _images(masks, subject.source.dtype)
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
        product = _PerFrame(3, _Moments(subject, used), _MOMENTS_AT_ONCE)
        passes.append(Pass(subject.scan, range(first.frames), product, _Rows(own.T)))
    compute(passes)
    for subject, own in zip(subjects, result, strict=True):
        subject.blank_lost(own.T)
    return result.reshape(len(subjects), 3, *first.shape[:2])


class _Moments:
    def __init__(self, subject: Subject, used: Mask) -> None:
        index_type = np.int16 if max(used.shape) < 2**15 else np.int64
        rows = np.arange(used.shape[0], dtype=index_type)[:, None]
        columns = np.arange(used.shape[1], dtype=index_type)
        weights = np.empty((3, *used.shape), index_type)
        weights[0] = used
        np.multiply(weights[0], rows, out=weights[1])
        np.multiply(weights[0], columns, out=weights[2])
        self._weighting = Weighting(weights.reshape(3, -1), subject.source.dtype, used)
        self._dark = np.reshape(_dark_sums(subject, weights), (-1, 1))

    def __call__(self, backend: Backend, frames: Frames) -> HostArray:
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
    sums = [_RingSums(subject, own, count) for subject, own in zip(subjects, rings, strict=True)]
    compute(
        [
            Pass(
                subject.scan,
                range(first.frames),
                _PerFrame(count, own_sums, _RINGS_AT_ONCE),
                _Quotients(own, own_sums.divisors),
            )
            for subject, own_sums, own in zip(subjects, sums, result, strict=True)
        ]
    )
    for subject, own_sums, own in zip(subjects, sums, result, strict=True):
        if own_sums.dark is not None:
            own -= own_sums.dark
        subject.blank_lost(own)
    return result.reshape(len(subjects), *first.shape[:2], count)


class _RingSums:
    """Sums frames x rings. The pixels are decoded ring by ring, so that each ring is one segment."""

    def __init__(self, subject: Subject, rings: Indices, count: int) -> None:
        usable = np.flatnonzero(subject.usable)
        own_rings = rings.ravel()[usable]
        self._dtype = subject.source.dtype
        self._pixels = usable[np.argsort(own_rings.astype(np.min_scalar_type(count)), kind="stable")]
        self._sizes = np.bincount(own_rings, minlength=count)
        self._edges = np.append(0, self._sizes.cumsum())
        self.divisors = np.where(self._sizes, self._sizes, np.nan)
        self.dark: HostArray | None = None
        if (dark := subject.source.dark_frame) is not None:
            self.dark = np.bincount(own_rings, dark.ravel()[usable], count) / self.divisors

    def __call__(self, backend: Backend, frames: Frames) -> HostArray:
        if not self._pixels.size:
            return np.zeros((len(frames.positions), self._sizes.size))
        lanes = backend.reduce(
            frames, self._pixels, lambda sums, counts: sums.sum_segments(counts, self._edges)
        )
        sums = from_lanes(lanes, self._dtype, self._sizes) if self._dtype.kind in "ui" else lanes[0]
        return sums.astype(np.float64) if sums.dtype == object else sums


class _Quotients(_Rows):
    """Divides parts as it collects them, which saves a pass over a large result."""

    def __init__(self, array: HostArray, divisors: HostArray) -> None:
        super().__init__(array)
        self._divisors = divisors

    def take(self, rows: range, part: HostArray) -> None:
        quotients = self.array[rows.start : rows.stop]
        length = max(_DIVIDED_AT_ONCE // part.shape[1], 1)
        # Writing to fresh memory is slow, so the cores share a large part.
        shares = [slice(start, start + length) for start in range(0, len(part), length)]
        in_parallel(
            [partial(np.divide, part[share], self._divisors, out=quotients[share]) for share in shares]
        )


def _dark_sums(subject: Subject, weights: HostArray) -> HostArray | float:
    """Return what the dark frame adds to each frame's sum, for each of a stack of weights."""
    dark = subject.source.dark_frame
    return 0.0 if dark is None else np.asarray((weights * dark).sum(axis=(1, 2)))
