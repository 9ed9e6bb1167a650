"""Finding the direct beam in a diffraction pattern.

A disk is known by its edge, a step down all the way round a circle. So a halo, contrast inside the disk and
overlapping neighbours matter little. Every reflection is a copy of the direct beam, so the strongest edge
gives the radius of them all, and the direct beam is the copy that the rest of the pattern lies around.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from qem_dask.analysis.fitting import least_absolute_fit
from qem_dask.analysis.halo import find_halo
from qem_dask.analysis.products import Point, pixel_distances
from qem_dask.util.memory import HostArray, Mask

BROAD_RADIUS = 3  # pixels. A smaller beam is a spot, with no edge to speak of
_MOST_PIXELS = 512 * 512  # a larger pattern is searched binned first
_WIDEST_SEAM = 8  # pixels between two chips

# Radii that are tried, in pixels. Those of the last octave are tried again at each halving of the pattern.
_SMALL_RADII, _OCTAVE_RADII = (0.5, 1.0, 1.5, 2.0, 2.5), (3.0, 3.6, 4.3, 5.1)
_LEAST_SIGNAL_TO_NOISE = 7
_RAYS = 48
_DIRECTIONS = np.stack([part(np.arange(_RAYS) * 2 * np.pi / _RAYS) for part in (np.sin, np.cos)], axis=1)

_SIZE_PREFERENCE = 0.25  # a power of the radius
_EXPECTED_PREFERENCE, _EXPECTED_WITHIN = 3, 1.25
_DETAIL_CONTRAST = 2.5  # what lies inside a disk is a detail of it, unless its step is so many times higher
_FAINTEST_BEAM = 0.1  # as a share of the strongest reflection
_MOST_REFLECTIONS = 32
_RING_WIDTH = 0.4  # pixels
_NO_SYMMETRY = 0.4  # an asymmetry beyond this tells nothing
# How much each clue counts towards the direct beam. The root of the asymmetry counts 1.
_BRIGHTNESS_WEIGHT, _HALO_WEIGHT, _RING_WEIGHT, _OFF_CENTER_WEIGHT = 0.4, 0.7, 0.6, 0.25
_PIXEL_BLUR = 1.65  # added to the radius in quadrature, so that a beam of a few pixels lies wholly inside


class Beam(NamedTuple):
    """The direct beam's disk, in detector pixels."""

    center: Point
    radius: float
    is_sharp: bool  # it has a disk's edge, rather than a halo's slope


class _Circle(NamedTuple):
    """A circle on the pattern that may be the edge of a disk."""

    center: HostArray
    radius: float
    step: float  # how far the pattern falls across it
    is_sharp: bool = False

    def covers(self, other: "_Circle") -> bool:
        return math.dist(self.center, other.center) < self.radius

    def coincides_with(self, other: "_Circle") -> bool:
        return math.dist(self.center, other.center) < max(self.radius / 2, 1.5)


def find_beam(pattern: HostArray, usable: Mask, count: float, expected_radius: float | None) -> Beam | None:
    """Return the direct beam, or None if the pattern shows none.

    `count` is what one electron adds to `pattern`. `expected_radius` is preferred, if the pattern allows.
    """
    if (scaled := _prepared(pattern, usable, count)) is None:
        return None
    pattern, count = scaled
    beam = _coarsely_first(pattern, count, expected_radius, _Search.direct_beam)
    if beam is None or beam.radius > BROAD_RADIUS:
        return beam
    # Beside a real disk, something so small is an X-ray or a fault of the detector.
    medians = ndimage.median_filter(pattern, 5)
    smooth = np.where(pattern - medians > _LEAST_SIGNAL_TO_NOISE * _pixel_noise(pattern), medians, pattern)
    broad = _coarsely_first(smooth, count, expected_radius, _Search.direct_beam)
    return broad if broad and _outweighs(broad, beam, smooth) else beam


def _outweighs(broad: Beam, speck: Beam, smooth: HostArray) -> bool:
    """Tell whether a disk of the despeckled pattern is the beam, rather than the speck's halo or aperture."""
    if not broad.is_sharp or broad.radius < 1.5 * BROAD_RADIUS:
        return False
    if math.dist(speck.center, broad.center) < max(broad.radius / 4, BROAD_RADIUS):
        return False
    distance = pixel_distances(smooth.shape, broad.center) / broad.radius
    inside, outside = smooth[distance <= 1], smooth[np.abs(distance - 1.3) < 0.15]
    under_speck = smooth[pixel_distances(smooth.shape, speck.center) <= speck.radius]
    if not (inside.size and outside.size and under_speck.size):
        return False
    return bool(np.median(outside) < inside.mean() / 2 and under_speck.mean() < 1.5 * inside.mean())


def strongest_disk(pattern: HostArray, usable: Mask, count: float) -> Beam | None:
    """Return the disk that stands out most, be it the direct beam or a reflection."""
    if (scaled := _prepared(pattern, usable, count)) is None:
        return None
    return _coarsely_first(*scaled, None, _Search.strongest_disk)


def _coarsely_first(
    pattern: HostArray, count: float, expected_radius: float | None, find: Callable[["_Search"], Beam | None]
) -> Beam | None:
    """Search a large pattern binned, which is quicker and as good unless its disks are small."""
    if pattern.size > _MOST_PIXELS:
        coarse = _coarsely_first(_halved(pattern), count / 4, expected_radius and expected_radius / 2, find)
        if coarse and coarse.radius > 3 * BROAD_RADIUS:
            (row, column), radius, is_sharp = coarse
            return Beam((2 * row + 0.5, 2 * column + 0.5), 2 * radius, is_sharp)
    return find(_Search(pattern, count, expected_radius))


def _prepared(pattern: HostArray, usable: Mask, count: float) -> tuple[HostArray, float] | None:
    """Fill the pattern's gaps, and scale it and `count` to a peak of 1. Return None if it is blank."""
    known = usable & np.isfinite(pattern)
    if not known.any() or np.ptp(pattern[known]) == 0:
        return None
    scale, counted = np.abs(pattern[known]).max(), np.where(known, pattern, 0)
    known &= ~_seams(counted.sum(axis=1))[:, None] & ~_seams(counted.sum(axis=0))
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return pattern[tuple(nearest)] / scale, count / scale


def _seams(totals: HostArray) -> Mask:
    """Return the empty rows or columns between a detector's chips, given the total of each."""
    seams = np.zeros(totals.shape, bool)
    for (run,) in ndimage.find_objects(ndimage.label(totals == 0)[0]):
        if run.start >= 3 and run.stop + 3 <= len(totals) and run.stop - run.start <= _WIDEST_SEAM:
            # A seam cuts the pattern off, where disks taper towards the space between them.
            near, far = totals[[run.start - 1, run.stop]], totals[[run.start - 3, run.stop + 2]]
            seams[run] = (far > 0).all() and (near > 0.85 * far).all()
    return seams


class _Search:
    """The search for disks in one pattern, which has no gaps and a peak of 1."""

    def __init__(self, pattern: HostArray, count: float, expected_radius: float | None) -> None:
        self._pattern, self._count, self._expected_radius = pattern, count, expected_radius
        self._noise = _pixel_noise(pattern)

    def direct_beam(self) -> Beam | None:
        edges = self._edges()
        beam = self._most_central(self._candidates(edges)) if edges else None
        return self._measured(beam) if beam and not self._is_shadowed(beam) else None

    def strongest_disk(self) -> Beam | None:
        edges = self._edges()
        return self._measured(edges[0]) if edges else None

    def _edges(self) -> list[_Circle]:
        """Return the best disks of all sizes, the strongest first. Some are there more than once."""
        guesses = sorted(self._guesses(), key=self._strength, reverse=True)
        edges: list[_Circle] = []
        for guess in guesses:
            if edges and self._strength(guess) < max(map(self._strength, edges)) / 5:
                break
            if edge := self._fitted(guess):
                edges.append(edge)
        edges = [edge for edge in edges if not any(self._is_ring_around(edge, other) for other in edges)]
        edges = [edge for edge in edges if not any(self._is_detail(edge, other) for other in edges)]
        if not edges:
            return []
        edges.sort(key=self._strength, reverse=True)
        return edges if self._stands_out(edges[0], guesses[0]) else []

    def _stands_out(self, edge: _Circle, best_guess: _Circle) -> bool:
        """Tell a disk from the bumps that any pattern has: by a clear outline, or else by its height."""
        if edge.is_sharp and edge.radius > 1.5 * BROAD_RADIUS:
            return True
        low, median = np.percentile(self._pattern, [1, 50])
        peak = self._pattern[self._distances(edge.center) <= edge.radius + 1].max(initial=median)
        is_high = peak - median > 2.5 * (median - low) or edge.step > 0.8 * (peak - low)
        return bool(is_high) and self._strength(edge) > 0.8 * self._strength(best_guess)

    def _candidates(self, edges: list[_Circle]) -> list[_Circle]:
        """Return the strongest disk, and then the others that could be the direct beam."""
        strongest = edges[0]
        # A saturated beam spreads, so it may be wider and softer than its reflections.
        wider = [
            edge
            for edge in edges
            if edge.radius > strongest.radius
            and self._strength(edge) > self._strength(strongest) / 3
            and not any(
                edge.covers(other) and self._strength(other) > self._strength(edge) for other in edges
            )
        ]
        disks = [strongest]
        for edge in sorted([*self._copies(strongest), *wider], key=self._strength, reverse=True):
            if not any(edge.coincides_with(disk) for disk in disks):
                disks.append(edge)
        # A dim beam may be too faint to stand out by itself. Its reflections show where to look.
        for gap, _ in _gaps(disks):
            if not any(math.dist(gap, disk.center) < disk.radius for disk in disks):
                guess = _Circle(gap, strongest.radius, _FAINTEST_BEAM * strongest.step)
                if dim := self._fitted_copy(guess):
                    disks.append(dim)
        return disks

    def _most_central(self, disks: list[_Circle]) -> _Circle | None:
        """Return the disk that the others lie around, or None if they lie around a beam stop."""
        strongest, pattern = disks[0], self._pattern
        if len(disks) == 1:
            return strongest
        # On a logarithmic scale, faint reflections and the diffuse background have a say.
        smooth = ndimage.gaussian_filter(pattern, max(strongest.radius / 3, 1), mode="nearest")
        heights = (smooth - np.percentile(smooth, 10)).clip(min=0) + strongest.step / 100
        levels = np.log(heights)
        middle = (np.array(pattern.shape) - 1) / 2

        centers = np.array([disk.center for disk in disks])
        near_disks = np.any([self._distances(disk.center) < 1.2 * disk.radius + 2 for disk in disks], axis=0)
        halo = find_halo(pattern, near_disks, strongest.radius)
        halo_reach = max(0.75 * strongest.radius, max(pattern.shape) / 40)

        # In one crystal, most disks have others around them in rings.
        has_many_grains = np.median([_share_on_rings(centers, center) for center in centers]) < 0.3

        def is_at_halo(center: HostArray) -> bool:
            return halo is not None and math.dist(center, halo.center) < halo_reach

        def brightness(disk: _Circle) -> float:
            inside = heights[self._distances(disk.center) <= disk.radius + 0.5]
            return math.log(inside.mean() * disk.radius**_SIZE_PREFERENCE) if inside.size else -math.inf

        def score(center: HostArray, brightness: float) -> float:
            return float(
                _BRIGHTNESS_WEIGHT * brightness
                - math.sqrt(_asymmetry(levels, center))
                + (_HALO_WEIGHT if is_at_halo(center) else 0)
                + (_RING_WEIGHT * _share_on_rings(centers, center) if has_many_grains else 0)
                - _OFF_CENTER_WEIGHT * math.dist(center, middle) / max(pattern.shape)
            )

        brightnesses = np.array([brightness(disk) for disk in disks])
        if len(disks) > 4:  # several strong reflections can drain the beam, so dimness then tells little
            brightnesses = brightnesses.clip(min=np.sort(brightnesses)[-4] - math.log(1.5))
        scores = [score(disk.center, each) for disk, each in zip(disks, brightnesses, strict=True)]
        # A beam stop may hide a beam that is as bright as the strongest disk.
        hidden = list(self._dark_gaps(disks))
        if halo and halo.is_blocked:
            hidden.append(halo.center)
        if any(score(center, brightness(strongest)) > max(scores) for center in hidden):
            return None
        return disks[np.argmax(scores)]

    def _is_shadowed(self, beam: _Circle) -> bool:
        """Tell whether a disk is darker in the middle than outside, as is the glow around a beam stop."""
        distance = self._distances(beam.center)
        core = self._pattern[distance <= max(beam.radius / 6, 0.75)]
        around = self._pattern[np.abs(distance / beam.radius - 1.3) < 0.1]
        return bool(core.size and around.size and core.mean() < np.median(around) / 2 - beam.step / 20)

    def _measured(self, disk: _Circle) -> Beam:
        """Turn an edge into the beam's centre and a radius that takes in the whole beam."""
        row, column = disk.center if disk.is_sharp and disk.radius > _PIXEL_BLUR else self._centroid(disk)
        return Beam((float(row), float(column)), math.hypot(disk.radius, _PIXEL_BLUR), disk.is_sharp)

    def _centroid(self, beam: _Circle) -> HostArray:
        """Return the centre of a beam that is too small or too soft to have a clear edge."""
        distance = self._distances(beam.center) - (1.5 * beam.radius + 1)
        near, rim = distance < 0.5, np.abs(distance) < 1
        if not rim.any():
            return beam.center
        weights = (self._pattern[near] - np.percentile(self._pattern[rim], 75)).clip(min=0)
        return np.asarray(weights @ np.argwhere(near) / weights.sum()) if weights.any() else beam.center

    def _preference(self, edge: _Circle) -> float:
        """Return the factor by which an edge gains for having the radius of the recorded semi-angle."""
        ratio = edge.radius / self._expected_radius if self._expected_radius else math.inf
        return _EXPECTED_PREFERENCE if 1 / _EXPECTED_WITHIN < ratio < _EXPECTED_WITHIN else 1

    def _strength(self, edge: _Circle) -> float:
        """Return the score by which edges are ranked: high for a tall step, and a little for size."""
        return float(edge.step * self._preference(edge) * edge.radius**_SIZE_PREFERENCE)

    def _is_ring_around(self, edge: _Circle, other: _Circle) -> bool:
        """Tell whether an edge is that of a hollow ring, with the other disk in its middle."""
        if edge.radius < 3 * other.radius or math.dist(edge.center, other.center) > edge.radius / 4:
            return False
        distance = self._distances(edge.center) / edge.radius
        inside, outside = self._pattern[distance < 1], self._pattern[np.abs(distance - 1.2) < 0.1]
        return bool(outside.size and np.median(inside) - np.median(outside) < edge.step / 3)

    def _is_detail(self, edge: _Circle, other: _Circle) -> bool:
        """Tell whether an edge is only contrast inside the other disk."""
        own, others = (each.step * self._preference(each) for each in (edge, other))
        is_inside = other.radius > 1.3 * edge.radius and other.covers(edge)
        # In the middle, it may be the beam itself, seen through a round aperture.
        contrast = _DETAIL_CONTRAST * (1 if math.dist(edge.center, other.center) < other.radius / 4 else 2)
        return other.is_sharp and is_inside and own < contrast * others

    def _guesses(self) -> Iterator[_Circle]:
        """Yield the best few circles of every size, roughly placed."""
        binned, binning = self._pattern, 1
        radii: tuple[float, ...] = (*_SMALL_RADII, *_OCTAVE_RADII)
        while radii := tuple(each for each in radii if each * binning < 0.6 * max(self._pattern.shape)):
            for radius in radii:
                peaks = _peaks(binned, radius, self._noise / binning, self._count / binning**2)
                for peak in peaks[:3]:
                    yield _Circle((peak.center + 0.5) * binning - 0.5, radius * binning, peak.step)
            binned, binning, radii = _halved(binned), 2 * binning, _OCTAVE_RADII

    def _copies(self, disk: _Circle) -> Iterator[_Circle]:
        """Yield the other disks of the same size."""
        for guess in _peaks(self._pattern, max(disk.radius, 0.5), self._noise, self._count):
            if guess.step < _FAINTEST_BEAM * disk.step or guess.coincides_with(disk):
                continue
            if edge := self._fitted_copy(guess):
                yield edge

    def _fitted_copy(self, guess: _Circle) -> _Circle | None:
        """Fit an edge that must have the radius of `guess`."""
        edge = self._fitted(guess, is_size_known=True)
        return edge if edge and abs(edge.radius - guess.radius) < 0.15 * guess.radius + 0.5 else None

    def _dark_gaps(self, disks: list[_Circle]) -> Iterator[HostArray]:
        """Yield the gaps in the lattice that lie in shadow."""
        for gap, clearance in _gaps(disks):
            distance = self._distances(gap)
            inside = self._pattern[distance <= disks[0].radius + 1]
            around = self._pattern[distance <= clearance]
            if inside.size and around.size and inside.mean() <= np.percentile(around, 60) / 2:
                yield gap

    def _fitted(self, guess: _Circle, is_size_known: bool = False) -> _Circle | None:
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
        return _Circle(center, radius, step, is_sharp) if is_disk and step > guess.step / 2 else None

    def _distances(self, center: HostArray) -> HostArray:
        return pixel_distances(self._pattern.shape, center)


class _Rays:
    """A blurred part of the pattern around a circle, read along rays from a centre."""

    def __init__(self, pattern: HostArray, around: _Circle, blur: float) -> None:
        reach = 3 * around.radius + 8
        self._corner = np.maximum(around.center - reach, 0).astype(int)
        (top, left), (bottom, right) = self._corner, (around.center + reach + 1).astype(int)
        self._image = ndimage.gaussian_filter(pattern[top:bottom, left:right], blur, mode="nearest")

    def settled(self, guess: _Circle) -> tuple[HostArray, float, float] | None:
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

    def _along(self, center: HostArray, distances: HostArray) -> HostArray:
        """Return rays x distances, with NaN beyond the detector."""
        places = (center - self._corner)[:, None, None] + _DIRECTIONS.T[..., None] * distances
        return np.asarray(ndimage.map_coordinates(self._image, places, order=1, cval=np.nan))


def _pixel_noise(pattern: HostArray) -> float:
    """Estimate the standard deviation of a pixel, from what no slope explains."""
    twists = np.abs(np.diff(np.diff(pattern, axis=0), axis=1)) / 2
    # The median ignores the disks' edges, but is 0 where most pixels have no counts.
    return float(max(1.48 * np.median(twists), twists.mean() / 2)) if twists.size else 0.0


def _halved(pattern: HostArray) -> HostArray:
    """Bin a pattern by 2."""
    even = np.pad(pattern, [(0, size % 2) for size in pattern.shape], "edge")
    return np.asarray((even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2]) / 4)


def _peaks(pattern: HostArray, radius: float, noise: float, count: float) -> list[_Circle]:
    """Return the circles of one radius whose step is a local maximum and no noise, the highest first."""
    width = max(radius / 4, 1.0)
    reach = math.ceil(radius + width + 0.5)
    distance = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1])
    inner, middle, outer = (np.clip(radius + each + 0.5 - distance, 0, 1) for each in (-width, 0, width))
    inside, outside = (ring / ring.sum() for ring in (middle - inner, outer - middle))
    steps = _convolved(pattern, inside - outside)
    # Shot noise grows with the step itself, which tells a beam from a few stray electrons.
    variance = (noise**2 + count * steps.clip(min=0)) * (inside**2).sum() + noise**2 * (outside**2).sum()
    is_clear = steps > np.maximum(_LEAST_SIGNAL_TO_NOISE * np.sqrt(variance), 1e-6)
    is_peak = is_clear & (steps == ndimage.maximum_filter(steps, 2 * math.ceil(radius / 2) + 1))
    places = np.argwhere(is_peak)[np.argsort(-steps[is_peak], kind="stable")[:_MOST_REFLECTIONS]]
    return [_Circle(place.astype(np.float64), radius, float(steps[tuple(place)])) for place in places]


def _convolved(pattern: HostArray, kernel: HostArray) -> HostArray:
    """Convolve as `scipy.signal.fftconvolve` does, whose import takes longer than the whole search."""
    reach = len(kernel) // 2
    padded = np.pad(pattern, reach, "edge")
    shape = [fft.next_fast_len(size, real=True) for size in padded.shape]
    whole = fft.irfft2(fft.rfft2(padded, shape) * fft.rfft2(kernel, shape), shape)
    return np.asarray(whole[2 * reach : padded.shape[0], 2 * reach : padded.shape[1]])


def _gaps(disks: list[_Circle]) -> list[tuple[HostArray, float]]:
    """Return the empty places halfway between two bright disks, with the distance to the nearest disk."""
    centers = np.array([disk.center for disk in disks])
    spacing = min((math.dist(*pair) for pair in combinations(centers, 2)), default=0)
    gaps = []
    for first, second in combinations(centers[:8], 2):
        gap = (first + second) / 2
        clearance = float(np.hypot(*(centers - gap).T).min())
        if clearance > 0.75 * spacing:
            gaps.append((gap, clearance))
    return gaps


def _share_on_rings(disks: HostArray, center: HostArray) -> float:
    """Return the share of the disks that lie on rings around `center`, as those of many grains do."""
    radii = np.hypot(*(disks - center).T)
    on_same_ring = np.abs(radii[:, None] - radii) < _RING_WIDTH
    return float(np.mean(on_same_ring.sum(axis=1) >= 3))


def _asymmetry(levels: HostArray, center: HostArray) -> float:
    """Return how much half a turn about `center` changes the image, from 0 to `_NO_SYMMETRY`."""
    row, column = np.rint(2 * center).astype(int).clip(min=0)
    part = levels[
        max(row - levels.shape[0] + 1, 0) : row + 1, max(column - levels.shape[1] + 1, 0) : column + 1
    ]
    if not part.size or not (variance := part.var()):
        return _NO_SYMMETRY
    asymmetry = min(np.mean((part - part[::-1, ::-1]) ** 2) / (2 * variance), _NO_SYMMETRY)
    # What has no counterpart on the detector tells nothing.
    share = min(variance * part.size / (levels.var() * levels.size), 1)
    return float(share * asymmetry + (1 - share) * _NO_SYMMETRY)
