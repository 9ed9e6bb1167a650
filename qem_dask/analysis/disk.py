"""Finding the direct beam in a diffraction pattern.

A disk is known by its edge, a step down all the way round a circle. So a halo and overlapping neighbours
matter little. Of circles inside one another, the outermost sharp one is the aperture's edge, unless it only
cuts off the scattering. Every reflection is a copy of the direct beam, so the strongest edge gives the radius
of them all, and the direct beam is the copy that the rest of the pattern lies around.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from qem_dask.analysis.edges import (
    BROAD_RADIUS,
    FAINTEST_BEAM,
    LEAST_SIGNAL_TO_NOISE,
    POOR,
    WHOLE,
    Circle,
    EdgeFinder,
    halved,
    pixel_noise,
)
from qem_dask.analysis.halo import find_halo
from qem_dask.analysis.masks import Point, pixel_distances
from qem_dask.util.memory import HostArray, Mask

_MOST_PIXELS = 512 * 512  # a larger pattern is searched binned first
_WIDEST_SEAM = 8  # pixels between two chips

_SIZE_PREFERENCE = 0.25  # a power of the radius
_EXPECTED_PREFERENCE, _EXPECTED_WITHIN = 3, 1.25
_DETAIL_CONTRAST = 2.5  # what lies inside a disk is a detail of it, unless its step is so many times higher
_BEAM_CONTRAST = 30  # a step so many times higher than that of the circle around it is never a detail
_WIDEST_BEAM, _SMALL_DETAIL = 1 / 3, 1 / 7  # as shares of the radius of the circle around them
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
    smooth = np.where(pattern - medians > LEAST_SIGNAL_TO_NOISE * pixel_noise(pattern), medians, pattern)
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
        coarse = _coarsely_first(halved(pattern), count / 4, expected_radius and expected_radius / 2, find)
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
        self._pattern, self._expected_radius = pattern, expected_radius
        self._finder = EdgeFinder(pattern, count)

    def direct_beam(self) -> Beam | None:
        edges = self._edges()
        rivals = [edge for edge in edges if not edge.outlined and edge.step > edges[0].step / 2]
        patches = [edge for edge in rivals if self._finder.is_ragged(edge)]
        if patches and edges[0] in patches:  # then only the clearest edges are those of disks
            clear = [edge for edge in rivals if edge.is_sharp and edge not in patches]
            edges = [edge for edge in edges if edge.outlined or edge in clear]
        if not edges or not (beam := self._most_central(self._candidates(edges))):
            return None
        # Patches and partial outlines show that disks were missed, and the beam may be one of those.
        is_incomplete = patches or 0 < edges[0].outlined < WHOLE
        if is_incomplete and math.dist(beam.center, self._center_of_mass()) > beam.radius:
            return None
        is_weaker_blur = not (beam.is_sharp or edges[0].outlined or beam is edges[0])
        if is_weaker_blur and (patches or self._finder.is_ragged(beam)):
            return None
        nestings = [self._nesting(edges[0], outer) for outer in edges if outer.encloses(edges[0])]
        return None if _Nesting.UNCLEAR in nestings or self._is_shadowed(beam) else self._measured(beam)

    def strongest_disk(self) -> Beam | None:
        edges = self._edges()
        return self._measured(edges[0]) if edges else None

    def _edges(self) -> list[Circle]:
        """Return the best disks of all sizes, the strongest first. Some are there more than once."""
        guesses = sorted(self._finder.guesses(), key=self._strength, reverse=True)
        edges = self._finder.outlines()
        for guess in guesses:
            if edges and self._strength(guess) < max(map(self._strength, edges)) / 5:
                break
            if any(_rules_out(edge, guess) for edge in edges):
                continue
            if (edge := self._finder.fitted(guess)) and not any(_rules_out(other, edge) for other in edges):
                edges.append(edge)
        edges = self._disks_among(sorted(edges, key=self._strength, reverse=True))
        return edges if edges and self._stands_out(edges[0], guesses) else []

    def _disks_among(self, edges: list[Circle]) -> list[Circle]:
        """Drop the details inside disks and the rings around them, working from the outside in."""
        for outer in sorted(edges, key=lambda edge: -edge.radius):
            inside = [edge for edge in edges if outer.encloses(edge)]
            if inside and outer in edges:
                nesting = self._nesting(inside[0], outer)
                reflections = [
                    edge for edge in inside if edge.outlined > POOR and edge.has_size_of(inside[0])
                ]
                if nesting is _Nesting.DISK_IN_FIELD or len(reflections) > 3:
                    edges.remove(outer)
                elif nesting is _Nesting.DETAIL_IN_DISK:
                    edges = [edge for edge in edges if not outer.encloses(edge)]
        return edges

    def _stands_out(self, edge: Circle, guesses: list[Circle]) -> bool:
        """Tell a disk from the bumps that any pattern has: by a clear outline, or else by its height."""
        if edge.is_sharp and edge.radius > 1.5 * BROAD_RADIUS:
            return True
        low, median = np.percentile(self._pattern, [1, 50])
        peak = self._pattern[self._distances(edge.center) <= edge.radius + 1].max(initial=median)
        is_high = peak - median > 2.5 * (median - low) or edge.step > 0.8 * (peak - low)
        return bool(is_high) and all(self._strength(edge) > 0.8 * self._strength(each) for each in guesses)

    def _candidates(self, edges: list[Circle]) -> list[Circle]:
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
        bright = [edge for edge in edges if edge.step > FAINTEST_BEAM * strongest.step]
        outlined = [edge for edge in bright if edge.outlined and edge.has_size_of(strongest)]
        disks = [strongest]
        for edge in sorted(
            [*outlined, *self._finder.copies(strongest, outlined), *wider], key=self._strength, reverse=True
        ):
            if not any(edge.coincides_with(disk) for disk in disks):
                disks.append(edge)
        # A dim beam may be too faint to stand out by itself. Its reflections show where to look.
        for gap, _ in _gaps(disks):
            if not any(math.dist(gap, disk.center) < disk.radius for disk in disks):
                guess = Circle(gap, strongest.radius, FAINTEST_BEAM * strongest.step)
                if dim := self._finder.fitted_copy(guess):
                    disks.append(dim)
        return [*disks, *self._hemmed_in(disks)]

    def _hemmed_in(self, disks: list[Circle]) -> list[Circle]:
        """Return the disk between two others whose edge no fit can follow, as brighter disks touch it."""
        strongest, center_of_mass = disks[0], self._center_of_mass()
        for first, second in combinations([disk for disk in disks[:8] if disk.outlined], 2):
            between = Circle((first.center + second.center) / 2, strongest.radius, 0, is_sharp=True)
            has_room = all(math.dist(between.center, disk.center) > 1.8 * disk.radius for disk in disks)
            if has_room and math.dist(between.center, center_of_mass) < between.radius:
                step = self._finder.step_across(between)
                return [replace(between, step=step)] if step > strongest.step / 3 else []
        return []

    def _most_central(self, disks: list[Circle]) -> Circle | None:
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

        def brightness(disk: Circle) -> float:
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

    def _is_shadowed(self, beam: Circle) -> bool:
        """Tell whether a disk is darker in the middle than outside, as is the glow around a beam stop."""
        distance = self._distances(beam.center)
        core = self._pattern[distance <= max(beam.radius / 6, 0.75)]
        around = self._pattern[np.abs(distance / beam.radius - 1.3) < 0.1]
        return bool(core.size and around.size and core.mean() < np.median(around) / 2 - beam.step / 20)

    def _center_of_mass(self) -> HostArray:
        """Return the centre of mass of what stands above the background."""
        weights = (self._pattern - np.median(self._pattern)).clip(min=1e-9)
        return np.array(ndimage.center_of_mass(weights))

    def _measured(self, disk: Circle) -> Beam:
        """Turn an edge into the beam's centre and a radius that takes in the whole beam."""
        row, column = disk.center if disk.is_sharp and disk.radius > _PIXEL_BLUR else self._centroid(disk)
        return Beam((float(row), float(column)), math.hypot(disk.radius, _PIXEL_BLUR), disk.is_sharp)

    def _centroid(self, beam: Circle) -> HostArray:
        """Return the centre of a beam that is too small or too soft to have a clear edge."""
        distance = self._distances(beam.center) - (1.5 * beam.radius + 1)
        near, rim = distance < 0.5, np.abs(distance) < 1
        if not rim.any():
            return beam.center
        weights = (self._pattern[near] - np.percentile(self._pattern[rim], 75)).clip(min=0)
        return np.asarray(weights @ np.argwhere(near) / weights.sum()) if weights.any() else beam.center

    def _preference(self, edge: Circle) -> float:
        """Return the factor by which an edge gains for having the radius of the recorded semi-angle."""
        ratio = edge.radius / self._expected_radius if self._expected_radius else math.inf
        return _EXPECTED_PREFERENCE if 1 / _EXPECTED_WITHIN < ratio < _EXPECTED_WITHIN else 1

    def _strength(self, edge: Circle) -> float:
        """Return the score by which edges are ranked: high for a tall step, and a little for size."""
        return float(edge.step * self._preference(edge) * edge.radius**_SIZE_PREFERENCE)

    def _nesting(self, inner: Circle, outer: Circle) -> _Nesting:
        """Tell which is a disk's edge: `outer`, or `inner`, the strongest circle inside it."""
        contrast, size = inner.step / outer.step, inner.radius / outer.radius
        is_expected = self._preference(inner) > self._preference(outer)
        if is_expected or contrast > _BEAM_CONTRAST or self._is_ring_around(outer, inner):
            return _Nesting.DISK_IN_FIELD
        if self._preference(outer) > self._preference(inner):
            return _Nesting.DETAIL_IN_DISK
        is_in_group = inner.outlined > outer.outlined and self._fades(inner, outer)
        if outer.outlined < WHOLE and (is_in_group or self._finder.is_ragged(outer)):
            return _Nesting.DISK_IN_FIELD  # the scalloped outline of a group of disks
        is_in_middle = math.dist(inner.center, outer.center) < outer.radius / 4
        is_faint = contrast < _DETAIL_CONTRAST * (1 if is_in_middle or inner.outlined else 2)
        is_wide = size > (_WIDEST_BEAM if inner.is_sharp else _SMALL_DETAIL)
        if is_faint or is_wide or (not inner.outlined and self._finder.is_ragged(inner)):
            return _Nesting.DETAIL_IN_DISK
        if self._fades(inner, outer):
            return _Nesting.DISK_IN_FIELD if inner.outlined or is_in_middle else _Nesting.UNCLEAR
        if size > _SMALL_DETAIL or not is_in_middle:
            return _Nesting.DETAIL_IN_DISK
        # A speck in the middle of an even disk. A camera's round field of view would span the detector.
        spans_detector = outer.radius > 0.42 * min(self._pattern.shape)
        return _Nesting.DISK_IN_FIELD if spans_detector else _Nesting.UNCLEAR

    def _is_ring_around(self, outer: Circle, inner: Circle) -> bool:
        """Tell whether a circle is the edge of a hollow ring, with a disk in its middle."""
        if outer.radius < 3 * inner.radius or math.dist(outer.center, inner.center) > outer.radius / 4:
            return False
        distance = self._distances(outer.center) / outer.radius
        inside, outside = self._pattern[distance < 1], self._pattern[np.abs(distance - 1.2) < 0.1]
        return bool(outside.size and np.median(inside) - np.median(outside) < outer.step / 3)

    def _fades(self, inner: Circle, outer: Circle) -> bool:
        """Tell whether the pattern between two circles fades away from the inner one, as scattering does."""
        distance = self._distances(inner.center)
        margin = inner.radius / (10 if inner.outlined else 2) + 2
        between = (distance > inner.radius + margin) & (self._distances(outer.center) < 0.9 * outer.radius)
        levels = self._pattern[between][np.argsort(distance[between])]
        if levels.size < 3:
            return False
        near, _, far = np.array_split(levels, 3)
        return bool(near.mean() - far.mean() > 0.3 * outer.step)

    def _dark_gaps(self, disks: list[Circle]) -> Iterator[HostArray]:
        """Yield the gaps in the lattice that lie in shadow."""
        for gap, clearance in _gaps(disks):
            distance = self._distances(gap)
            inside = self._pattern[distance <= disks[0].radius + 1]
            around = self._pattern[distance <= clearance]
            if inside.size and around.size and inside.mean() <= np.percentile(around, 60) / 2:
                yield gap

    def _distances(self, center: HostArray) -> HostArray:
        return pixel_distances(self._pattern.shape, center)


def _rules_out(known: Circle, other: Circle) -> bool:
    """Tell whether a circle only repeats a known one, or strays across its outline."""
    if other.has_size_of(known):
        return other.coincides_with(known) and known.is_sharp
    apart = math.dist(known.center, other.center)
    crosses = abs(known.radius - other.radius) - 1 < apart < max(known.radius, other.radius)
    return bool(known.outlined) and crosses and other.radius < 1.5 * known.radius


def _gaps(disks: list[Circle]) -> list[tuple[HostArray, float]]:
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
