"""Finding the circular edges in a diffraction pattern, and fitting them.

An edge is a step down all the way round a circle. `disk.py` decides which edges are those of disks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage

from qem_dask.analysis.fitting import least_absolute_fit
from qem_dask.analysis.outlines import find_outlines
from qem_dask.util.memory import HostArray

BROAD_RADIUS = 3  # pixels. A smaller beam is a spot, with no edge to speak of

# Radii that are tried, in pixels. Those of the last octave are tried again at each halving of the pattern.
_SMALL_RADII, _OCTAVE_RADII = (0.5, 1.0, 1.5, 2.0, 2.5), (3.0, 3.6, 4.3, 5.1)
LEAST_SIGNAL_TO_NOISE = 7
_RAYS = 48
_DIRECTIONS = np.stack([part(np.arange(_RAYS) * 2 * np.pi / _RAYS) for part in (np.sin, np.cos)], axis=1)

POOR, WHOLE = 0.7, 0.9  # shares of the way round that an outline is seen
_OUTLINE_SIZES = range(65, 257)  # pixels a side, of the binned patterns in which outlines are sought
FAINTEST_BEAM = 0.1  # as a share of the strongest reflection
_MOST_REFLECTIONS = 32


@dataclass(frozen=True, eq=False)
class Circle:
    """A circle on the pattern that may be the edge of a disk."""

    center: HostArray
    radius: float
    step: float  # how far the pattern falls across it
    is_sharp: bool = False
    outlined: float = 0  # the share of the way round that has a sharp outline, if most of it has

    def covers(self, other: "Circle") -> bool:
        return math.dist(self.center, other.center) < self.radius

    def coincides_with(self, other: "Circle") -> bool:
        return math.dist(self.center, other.center) < max(self.radius / 2, 1.5)

    def encloses(self, other: "Circle") -> bool:
        """Tell whether this is a sharp edge around a clearly smaller circle."""
        least_ratio = 1.05 if self.outlined else 1.3
        return self.is_sharp and self.radius > least_ratio * other.radius + 0.5 and self.covers(other)

    def has_size_of(self, other: "Circle") -> bool:
        return abs(self.radius - other.radius) < 0.15 * other.radius + 0.5

    def is_same_as(self, other: "Circle") -> bool:
        return math.dist(self.center, other.center) + abs(self.radius - other.radius) < 1.5 + self.radius / 20


class EdgeFinder:
    """Finds and fits circles in one pattern, which has no gaps and a peak of 1."""

    def __init__(self, pattern: HostArray, count: float) -> None:
        self._pattern, self._count = pattern, count
        self._noise = pixel_noise(pattern)

    def outlines(self) -> list[Circle]:
        """Return the circles with a sharp outline, which contrast inside them does not hide."""
        circles: list[Circle] = []
        binned, binning = self._pattern, 1
        while min(binned.shape) > 1 and (binning == 1 or max(binned.shape) >= _OUTLINE_SIZES.start):
            if max(binned.shape) < _OUTLINE_SIZES.stop:
                noise = np.sqrt(self._noise**2 + self._count * (binned - binned.min())) / binning
                for center, radius, share in find_outlines(binned, noise):
                    circle = Circle((center + 0.5) * binning - 0.5, radius * binning, 0, True, share)
                    step = self.step_across(circle, 1.5 * binning)
                    if step > 0 and not any(map(circle.is_same_as, circles)):
                        circles.append(self._completed(replace(circle, step=step)))
            binned, binning = halved(binned), 2 * binning
        # Arcs of several disks can line up by chance, so a poor outline needs a second disk of its size.
        return [
            circle
            for circle in circles
            if circle.outlined > POOR
            or any(other.has_size_of(circle) and not other.covers(circle) for other in circles)
        ]

    def step_across(self, circle: Circle, width: float = 1.5) -> float:
        """Return the median fall across a circle, from `width` pixels inside to as far outside."""
        steps = _Rays(self._pattern, circle, 0).steps(circle.center, circle.radius, width)
        return float(np.median(steps)) if steps.size else 0.0

    def _completed(self, outline: Circle) -> Circle:
        """Fit a partial outline to the whole edge, which may be slightly oval."""
        edge = self.fitted_copy(outline) if outline.outlined < WHOLE else None
        return (
            replace(edge, outlined=outline.outlined)
            if edge and edge.is_sharp and not self.is_ragged(edge)
            else outline
        )

    def is_ragged(self, edge: Circle) -> bool:
        """Tell whether a circle is only a patch of an uneven pattern, which varies by as much as its step."""
        rays = _Rays(self._pattern, edge, max(edge.radius / 8, 0.5))
        inside = rays.spread(edge.center, 0.6 * edge.radius, (15, 85))
        is_wide = edge.radius > 3 * BROAD_RADIUS
        if (
            is_wide and inside < 0.05 * edge.step
        ):  # a plateau, as of a saturated beam, whatever lies around it
            return False
        if is_wide and not edge.outlined and inside > 0.9 * edge.step:
            return True
        outside = rays.spread(edge.center, 1.3 * edge.radius + 1.5, (15, 85))
        beyond = rays.spread(edge.center, 2 * edge.radius + 4, (5, 50))  # the dark half, free of other disks
        return outside > 0.6 * edge.step or (not is_wide and beyond > 0.3 * edge.step)

    def guesses(self) -> Iterator[Circle]:
        """Yield the best few circles of every size, roughly placed."""
        binned, binning = self._pattern, 1
        radii: tuple[float, ...] = (*_SMALL_RADII, *_OCTAVE_RADII)
        while radii := tuple(each for each in radii if each * binning < 0.6 * max(self._pattern.shape)):
            for radius in radii:
                peaks = _peaks(binned, radius, self._noise / binning, self._count / binning**2)
                for peak in peaks[:3]:
                    yield Circle((peak.center + 0.5) * binning - 0.5, radius * binning, peak.step)
            binned, binning, radii = halved(binned), 2 * binning, _OCTAVE_RADII

    def copies(self, disk: Circle, known: list[Circle]) -> Iterator[Circle]:
        """Yield the other disks of the same size, but for those that are `known`."""
        for guess in _peaks(self._pattern, max(disk.radius, 0.5), self._noise, self._count):
            if guess.step < FAINTEST_BEAM * disk.step or any(map(guess.coincides_with, [disk, *known])):
                continue
            if edge := self.fitted_copy(guess):
                yield edge

    def fitted_copy(self, guess: Circle) -> Circle | None:
        """Fit an edge that must have the radius of `guess`."""
        edge = self.fitted(guess, is_size_known=True)
        return edge if edge and edge.has_size_of(guess) else None

    def fitted(self, guess: Circle, is_size_known: bool = False) -> Circle | None:
        """Move a circle onto the edge near it. Return None if that edge is not a disk's."""
        # Enough smoothing for each ray to see the edge through the noise.
        noise = math.sqrt(self._noise**2 + self._count * guess.step)
        blur = min(max(2 * noise / guess.step, guess.radius / 80), guess.radius / 4)
        rays = _Rays(self._pattern, guess, blur)
        if not (edge := rays.settled(guess)):
            return None
        center, radius, softness = edge
        # A soft edge is given its own width. The scalloped outline of a group of disks is not.
        narrow = max(1.5, 2 * blur)
        widths = (narrow, 3 * narrow, max(0.7 * softness, narrow), max(radius / 4, narrow))
        close, far, own, wide = (rays.steps(center, radius, width) for width in widths)
        if own.size < _RAYS / 4:
            return None
        is_sharp = not far.size or bool(np.median(close) > 0.55 * np.median(far))  # an even slope has a third
        if wide.size > 0.7 * _RAYS:
            is_disk = np.percentile(wide, 10) > np.percentile(wide, 85) / 12
        else:  # only a long, sharp edge makes a disk of what lies largely beyond the detector
            is_long = (is_size_known or radius > min(6, max(self._pattern.shape) / 4)) and radius > 5 * blur
            is_disk = is_sharp and is_long and np.percentile(close, 25) > np.percentile(close, 75) / 3
        step = float(np.percentile(own, 35))  # which most of the way round has
        return Circle(center, radius, step, is_sharp) if is_disk and step > guess.step / 2 else None


class _Rays:
    """A blurred part of the pattern around a circle, read along rays from a centre."""

    def __init__(self, pattern: HostArray, around: Circle, blur: float) -> None:
        reach = 3 * around.radius + 8
        self._corner = np.maximum(around.center - reach, 0).astype(int)
        (top, left), (bottom, right) = self._corner, (around.center + reach + 1).astype(int)
        self._image = ndimage.gaussian_filter(pattern[top:bottom, left:right], blur, mode="nearest")

    def settled(self, guess: Circle) -> tuple[HostArray, float, float] | None:
        """Return the centre, radius and width of the edge that `guess` comes to rest on, if it does."""
        center, radius = guess.center, guess.radius
        for _ in range(8):
            directions, crossings, width = self._crossings(center, radius)
            if len(crossings) < _RAYS / 4:
                return None
            fit = least_absolute_fit(np.column_stack([directions, np.ones(len(crossings))]), crossings)
            change = np.abs(fit - (0, 0, radius)).max()
            center, radius = center + fit[:2], float(fit[2])
            if not 0.2 < radius < 2 * guess.radius + 1 or math.dist(center, guess.center) > guess.radius + 1:
                return None
            if change < 0.03 + radius / 200:
                break
        return (center, radius, width) if change < 0.1 + radius / 50 else None

    def _crossings(self, center: HostArray, radius: float) -> tuple[HostArray, HostArray, float]:
        """Return the rays that fall near `radius`, the distances at which they do, and over what width."""
        reach = max(radius / 3, 1.5)
        distances, spacing = np.linspace(max(radius - reach, 0), radius + reach, 41, retstep=True)
        profiles = self._along(center, distances)
        falls = np.nan_to_num(-np.diff(profiles)).clip(min=0)
        steepest = falls.max(axis=1)
        seen = np.isfinite(profiles[:, len(distances) // 2]) & (steepest > np.percentile(steepest, 75) / 30)
        falls = falls[seen] / steepest[seen, None]
        weights = (falls**2 - 1 / 4).clip(min=0)
        crossings = weights @ (distances[:-1] + spacing / 2) / weights.sum(axis=1)
        return (
            _DIRECTIONS[seen],
            crossings,
            float(np.median(falls.sum(axis=1)) * spacing if seen.any() else 0),
        )

    def steps(self, center: HostArray, radius: float, width: float) -> HostArray:
        """Return the fall from `width` inside a circle to as far outside, for each ray on the detector."""
        inside, outside = self._along(center, np.array([max(radius - width, 0), radius + width])).T
        steps: HostArray = inside - outside
        return steps[np.isfinite(steps)]

    def spread(self, center: HostArray, radius: float, percentiles: tuple[int, int]) -> float:
        """Return how far apart two percentiles of the pattern along a circle lie."""
        levels = self._along(center, np.array([radius]))
        levels = levels[np.isfinite(levels)]
        return float(np.ptp(np.percentile(levels, percentiles))) if levels.size else 0.0

    def _along(self, center: HostArray, distances: HostArray) -> HostArray:
        """Return rays x distances, with NaN beyond the detector."""
        places = (center - self._corner)[:, None, None] + _DIRECTIONS.T[..., None] * distances
        return np.asarray(ndimage.map_coordinates(self._image, places, order=1, cval=np.nan))


def pixel_noise(pattern: HostArray) -> float:
    """Estimate the standard deviation of a pixel, from what no slope explains."""
    twists = np.abs(np.diff(np.diff(pattern, axis=0), axis=1)) / 2
    # The median ignores the disks' edges, but is 0 where most pixels have no counts.
    return float(max(1.48 * np.median(twists), twists.mean() / 2)) if twists.size else 0.0


def halved(pattern: HostArray) -> HostArray:
    """Bin a pattern by 2."""
    even = np.pad(pattern, [(0, size % 2) for size in pattern.shape], "edge")
    return np.asarray((even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2]) / 4)


def _peaks(pattern: HostArray, radius: float, noise: float, count: float) -> list[Circle]:
    """Return the circles of one radius whose step is a local maximum and no noise, the highest first."""
    width = max(radius / 4, 1.0)
    reach = math.ceil(radius + width + 0.5)
    distance = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1])
    inner, middle, outer = (np.clip(radius + each + 0.5 - distance, 0, 1) for each in (-width, 0, width))
    inside, outside = (ring / ring.sum() for ring in (middle - inner, outer - middle))
    steps = _convolved(pattern, inside - outside)
    # Shot noise grows with the step itself, which tells a beam from a few stray electrons.
    variance = (noise**2 + count * steps.clip(min=0)) * (inside**2).sum() + noise**2 * (outside**2).sum()
    is_clear = steps > np.maximum(LEAST_SIGNAL_TO_NOISE * np.sqrt(variance), 1e-6)
    is_peak = is_clear & (steps == ndimage.maximum_filter(steps, 2 * math.ceil(radius / 2) + 1))
    places = np.argwhere(is_peak)[np.argsort(-steps[is_peak], kind="stable")[:_MOST_REFLECTIONS]]
    return [Circle(place.astype(np.float64), radius, float(steps[tuple(place)])) for place in places]


def _convolved(pattern: HostArray, kernel: HostArray) -> HostArray:
    """Convolve as `scipy.signal.fftconvolve` does, whose import takes longer than the whole search."""
    reach = len(kernel) // 2
    padded = np.pad(pattern, reach, "edge")
    shape = [fft.next_fast_len(size, real=True) for size in padded.shape]
    whole = fft.irfft2(fft.rfft2(padded, shape) * fft.rfft2(kernel, shape), shape)
    return np.asarray(whole[2 * reach : padded.shape[0], 2 * reach : padded.shape[1]])
