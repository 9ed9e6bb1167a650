"""Finding the direct beam in a diffraction pattern.

A disk is known by its edge, a step down all the way round a circle. So a halo and overlapping neighbours
matter little. Of circles inside one another, the outermost sharp one is the aperture's edge, unless it only
cuts off the scattering. Every reflection is a copy of the direct beam, so the strongest edge gives the radius
of them all, and the direct beam is the copy that the rest of the pattern lies around.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from qem_dask.analysis.fitting import least_absolute_fit
from qem_dask.analysis.halo import find_halo
from qem_dask.analysis.masks import Point, pixel_distances
from qem_dask.analysis.outlines import find_outlines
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
_BEAM_CONTRAST = 30  # a step so many times higher than that of the circle around it is never a detail
_WIDEST_BEAM, _SMALL_DETAIL = 1 / 3, 1 / 7  # as shares of the radius of the circle around them
_POOR, _WHOLE = 0.7, 0.9  # shares of the way round that an outline is seen
_OUTLINE_SIZES = range(65, 257)  # pixels a side, of the binned patterns in which outlines are sought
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


@dataclass(frozen=True, eq=False)
class _Circle:
    """A circle on the pattern that may be the edge of a disk."""

    center: HostArray
    radius: float
    step: float  # how far the pattern falls across it
    is_sharp: bool = False
    outlined: float = 0  # the share of the way round that has a sharp outline, if most of it has

    def covers(self, other: "_Circle") -> bool:
        return math.dist(self.center, other.center) < self.radius

    def coincides_with(self, other: "_Circle") -> bool:
        return math.dist(self.center, other.center) < max(self.radius / 2, 1.5)

    def encloses(self, other: "_Circle") -> bool:
        """Tell whether this is a sharp edge around a clearly smaller circle."""
        least_ratio = 1.05 if self.outlined else 1.3
        return self.is_sharp and self.radius > least_ratio * other.radius + 0.5 and self.covers(other)

    def has_size_of(self, other: "_Circle") -> bool:
        return abs(self.radius - other.radius) < 0.15 * other.radius + 0.5

    def is_same_as(self, other: "_Circle") -> bool:
        return math.dist(self.center, other.center) + abs(self.radius - other.radius) < 1.5 + self.radius / 20


class _Nesting(Enum):
    """What two circles are, of which one lies inside the other."""

    DETAIL_IN_DISK = auto()
    DISK_IN_FIELD = auto()  # the outer circle is a ring, or an aperture that cuts the scattering off
    UNCLEAR = auto()


def find_beam(pattern: HostArray, usable: Mask, count: float, expected_radius: float | None) -> Beam | None:
    """Return the direct beam, or None if the pattern shows none or leaves it in doubt.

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
        rivals = [edge for edge in edges if not edge.outlined and edge.step > edges[0].step / 2]
        patches = [edge for edge in rivals if self._is_ragged(edge)]
        if patches and edges[0] in patches:  # then only the clearest edges are those of disks
            clear = [edge for edge in rivals if edge.is_sharp and edge not in patches]
            edges = [edge for edge in edges if edge.outlined or edge in clear]
        if not edges or not (beam := self._most_central(self._candidates(edges))):
            return None
        # Patches and partial outlines show that disks were missed, and the beam may be one of those.
        is_incomplete = patches or 0 < edges[0].outlined < _WHOLE
        if is_incomplete and math.dist(beam.center, self._center_of_mass()) > beam.radius:
            return None
        is_weaker_blur = not (beam.is_sharp or edges[0].outlined or beam is edges[0])
        if is_weaker_blur and (patches or self._is_ragged(beam)):
            return None
        nestings = [self._nesting(edges[0], outer) for outer in edges if outer.encloses(edges[0])]
        return None if _Nesting.UNCLEAR in nestings or self._is_shadowed(beam) else self._measured(beam)

    def strongest_disk(self) -> Beam | None:
        edges = self._edges()
        return self._measured(edges[0]) if edges else None

    def _edges(self) -> list[_Circle]:
        """Return the best disks of all sizes, the strongest first. Some are there more than once."""
        guesses = sorted(self._guesses(), key=self._strength, reverse=True)
        edges = self._outlines()
        for guess in guesses:
            if edges and self._strength(guess) < max(map(self._strength, edges)) / 5:
                break
            if any(_rules_out(edge, guess) for edge in edges):
                continue
            if (edge := self._fitted(guess)) and not any(_rules_out(other, edge) for other in edges):
                edges.append(edge)
        edges = self._disks_among(sorted(edges, key=self._strength, reverse=True))
        return edges if edges and self._stands_out(edges[0], guesses) else []

    def _disks_among(self, edges: list[_Circle]) -> list[_Circle]:
        """Drop the details inside disks and the rings around them, working from the outside in."""
        for outer in sorted(edges, key=lambda edge: -edge.radius):
            inside = [edge for edge in edges if outer.encloses(edge)]
            if inside and outer in edges:
                nesting = self._nesting(inside[0], outer)
                reflections = [
                    edge for edge in inside if edge.outlined > _POOR and edge.has_size_of(inside[0])
                ]
                if nesting is _Nesting.DISK_IN_FIELD or len(reflections) > 3:
                    edges.remove(outer)
                elif nesting is _Nesting.DETAIL_IN_DISK:
                    edges = [edge for edge in edges if not outer.encloses(edge)]
        return edges

    def _outlines(self) -> list[_Circle]:
        """Return the circles with a sharp outline, which contrast inside them does not hide."""
        circles: list[_Circle] = []
        binned, binning = self._pattern, 1
        while min(binned.shape) > 1 and (binning == 1 or max(binned.shape) >= _OUTLINE_SIZES.start):
            if max(binned.shape) < _OUTLINE_SIZES.stop:
                noise = np.sqrt(self._noise**2 + self._count * (binned - binned.min())) / binning
                for center, radius, share in find_outlines(binned, noise):
                    circle = _Circle((center + 0.5) * binning - 0.5, radius * binning, 0, True, share)
                    step = self._step_across(circle, 1.5 * binning)
                    if step > 0 and not any(map(circle.is_same_as, circles)):
                        circles.append(self._completed(replace(circle, step=step)))
            binned, binning = _halved(binned), 2 * binning
        # Arcs of several disks can line up by chance, so a poor outline needs a second disk of its size.
        return [
            circle
            for circle in circles
            if circle.outlined > _POOR
            or any(other.has_size_of(circle) and not other.covers(circle) for other in circles)
        ]

    def _step_across(self, circle: _Circle, width: float = 1.5) -> float:
        """Return the median fall across a circle, from `width` pixels inside to as far outside."""
        steps = _Rays(self._pattern, circle, 0).steps(circle.center, circle.radius, width)
        return float(np.median(steps)) if steps.size else 0.0

    def _completed(self, outline: _Circle) -> _Circle:
        """Fit a partial outline to the whole edge, which may be slightly oval."""
        edge = self._fitted_copy(outline) if outline.outlined < _WHOLE else None
        return (
            replace(edge, outlined=outline.outlined)
            if edge and edge.is_sharp and not self._is_ragged(edge)
            else outline
        )

    def _stands_out(self, edge: _Circle, guesses: list[_Circle]) -> bool:
        """Tell a disk from the bumps that any pattern has: by a clear outline, or else by its height."""
        if edge.is_sharp and edge.radius > 1.5 * BROAD_RADIUS:
            return True
        low, median = np.percentile(self._pattern, [1, 50])
        peak = self._pattern[self._distances(edge.center) <= edge.radius + 1].max(initial=median)
        is_high = peak - median > 2.5 * (median - low) or edge.step > 0.8 * (peak - low)
        return bool(is_high) and all(self._strength(edge) > 0.8 * self._strength(each) for each in guesses)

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
        bright = [edge for edge in edges if edge.step > _FAINTEST_BEAM * strongest.step]
        outlined = [edge for edge in bright if edge.outlined and edge.has_size_of(strongest)]
        disks = [strongest]
        for edge in sorted(
            [*outlined, *self._copies(strongest, outlined), *wider], key=self._strength, reverse=True
        ):
            if not any(edge.coincides_with(disk) for disk in disks):
                disks.append(edge)
        # A dim beam may be too faint to stand out by itself. Its reflections show where to look.
        for gap, _ in _gaps(disks):
            if not any(math.dist(gap, disk.center) < disk.radius for disk in disks):
                guess = _Circle(gap, strongest.radius, _FAINTEST_BEAM * strongest.step)
                if dim := self._fitted_copy(guess):
                    disks.append(dim)
        return [*disks, *self._hemmed_in(disks)]

    def _hemmed_in(self, disks: list[_Circle]) -> list[_Circle]:
        """Return the disk between two others whose edge no fit can follow, as brighter disks touch it."""
        strongest, center_of_mass = disks[0], self._center_of_mass()
        for first, second in combinations([disk for disk in disks[:8] if disk.outlined], 2):
            between = _Circle((first.center + second.center) / 2, strongest.radius, 0, is_sharp=True)
            has_room = all(math.dist(between.center, disk.center) > 1.8 * disk.radius for disk in disks)
            if has_room and math.dist(between.center, center_of_mass) < between.radius:
                step = self._step_across(between)
                return [replace(between, step=step)] if step > strongest.step / 3 else []
        return []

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

    def _center_of_mass(self) -> HostArray:
        """Return the centre of mass of what stands above the background."""
        weights = (self._pattern - np.median(self._pattern)).clip(min=1e-9)
        return np.array(ndimage.center_of_mass(weights))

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

    def _nesting(self, inner: _Circle, outer: _Circle) -> _Nesting:
        """Tell which is a disk's edge: `outer`, or `inner`, the strongest circle inside it."""
        contrast, size = inner.step / outer.step, inner.radius / outer.radius
        is_expected = self._preference(inner) > self._preference(outer)
        if is_expected or contrast > _BEAM_CONTRAST or self._is_ring_around(outer, inner):
            return _Nesting.DISK_IN_FIELD
        if self._preference(outer) > self._preference(inner):
            return _Nesting.DETAIL_IN_DISK
        is_in_group = inner.outlined > outer.outlined and self._fades(inner, outer)
        if outer.outlined < _WHOLE and (is_in_group or self._is_ragged(outer)):
            return _Nesting.DISK_IN_FIELD  # the scalloped outline of a group of disks
        is_in_middle = math.dist(inner.center, outer.center) < outer.radius / 4
        is_faint = contrast < _DETAIL_CONTRAST * (1 if is_in_middle or inner.outlined else 2)
        is_wide = size > (_WIDEST_BEAM if inner.is_sharp else _SMALL_DETAIL)
        if is_faint or is_wide or (not inner.outlined and self._is_ragged(inner)):
            return _Nesting.DETAIL_IN_DISK
        if self._fades(inner, outer):
            return _Nesting.DISK_IN_FIELD if inner.outlined or is_in_middle else _Nesting.UNCLEAR
        if size > _SMALL_DETAIL or not is_in_middle:
            return _Nesting.DETAIL_IN_DISK
        # A speck in the middle of an even disk. A camera's round field of view would span the detector.
        spans_detector = outer.radius > 0.42 * min(self._pattern.shape)
        return _Nesting.DISK_IN_FIELD if spans_detector else _Nesting.UNCLEAR

    def _is_ring_around(self, outer: _Circle, inner: _Circle) -> bool:
        """Tell whether a circle is the edge of a hollow ring, with a disk in its middle."""
        if outer.radius < 3 * inner.radius or math.dist(outer.center, inner.center) > outer.radius / 4:
            return False
        distance = self._distances(outer.center) / outer.radius
        inside, outside = self._pattern[distance < 1], self._pattern[np.abs(distance - 1.2) < 0.1]
        return bool(outside.size and np.median(inside) - np.median(outside) < outer.step / 3)

    def _fades(self, inner: _Circle, outer: _Circle) -> bool:
        """Tell whether the pattern between two circles fades away from the inner one, as scattering does."""
        distance = self._distances(inner.center)
        margin = inner.radius / (10 if inner.outlined else 2) + 2
        between = (distance > inner.radius + margin) & (self._distances(outer.center) < 0.9 * outer.radius)
        levels = self._pattern[between][np.argsort(distance[between])]
        if levels.size < 3:
            return False
        near, _, far = np.array_split(levels, 3)
        return bool(near.mean() - far.mean() > 0.3 * outer.step)

    def _is_ragged(self, edge: _Circle) -> bool:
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

    def _copies(self, disk: _Circle, known: list[_Circle]) -> Iterator[_Circle]:
        """Yield the other disks of the same size, but for those that are `known`."""
        for guess in _peaks(self._pattern, max(disk.radius, 0.5), self._noise, self._count):
            if guess.step < _FAINTEST_BEAM * disk.step or any(map(guess.coincides_with, [disk, *known])):
                continue
            if edge := self._fitted_copy(guess):
                yield edge

    def _fitted_copy(self, guess: _Circle) -> _Circle | None:
        """Fit an edge that must have the radius of `guess`."""
        edge = self._fitted(guess, is_size_known=True)
        return edge if edge and edge.has_size_of(guess) else None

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

    def spread(self, center: HostArray, radius: float, percentiles: tuple[int, int]) -> float:
        """Return how far apart two percentiles of the pattern along a circle lie."""
        levels = self._along(center, np.array([radius]))
        levels = levels[np.isfinite(levels)]
        return float(np.ptp(np.percentile(levels, percentiles))) if levels.size else 0.0

    def _along(self, center: HostArray, distances: HostArray) -> HostArray:
        """Return rays x distances, with NaN beyond the detector."""
        places = (center - self._corner)[:, None, None] + _DIRECTIONS.T[..., None] * distances
        return np.asarray(ndimage.map_coordinates(self._image, places, order=1, cval=np.nan))


def _rules_out(known: _Circle, other: _Circle) -> bool:
    """Tell whether a circle only repeats a known one, or strays across its outline."""
    if other.has_size_of(known):
        return other.coincides_with(known) and known.is_sharp
    apart = math.dist(known.center, other.center)
    crosses = abs(known.radius - other.radius) - 1 < apart < max(known.radius, other.radius)
    return bool(known.outlined) and crosses and other.radius < 1.5 * known.radius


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
