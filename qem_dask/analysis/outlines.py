"""Finding sharp, circular outlines in a pattern, however bright or dark it is inside them.

This is a Hough transform: each point of a sharp edge has one vote, whatever the height of the edge.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from qem_dask.util.memory import HostArray, Mask

_LEAST_RADIUS = 5  # pixels
_BLUR = 0.8  # pixels
_EDGE_REACH, _SLOPE_LEFT = (
    2.5,
    0.4,
)  # so many pixels from a sharp edge, at most this share of its slope is left
_SECTORS = 36
_LEAST_SHARE = 0.55  # of a circle must be seen
_MOST_TRIALS = 24


class Outline(NamedTuple):
    """A circle along which the pattern falls sharply."""

    center: HostArray
    radius: float
    share: float  # of the part of the circle that lies on the detector


class _EdgePoints(NamedTuple):
    """Points on sharp edges, as points x 2, with the unit vector uphill at each."""

    places: HostArray
    uphill: HostArray


def find_outlines(pattern: HostArray, noise: HostArray) -> list[Outline]:
    """Return the circles that sharp edges follow for most of the way round. `noise` is each pixel's."""
    points = _edge_points(pattern, noise)
    outlines: list[Outline] = []
    for center, radius in _most_voted(points, pattern.shape):
        outline = _fitted(points, center, radius, pattern.shape)
        if outline and not any(
            math.dist(outline.center, other.center) + abs(outline.radius - other.radius) < 2
            for other in outlines
        ):
            outlines.append(outline)
    return outlines


def _edge_points(pattern: HostArray, noise: HostArray) -> _EdgePoints:
    """Return the places where the slope is steepest, clear of the noise, and short."""
    gradient = np.array(np.gradient(ndimage.gaussian_filter(pattern, _BLUR, mode="nearest")))
    slope = np.hypot(*gradient)
    is_steep = slope > 0.8 * noise + 1e-4
    places, height = np.argwhere(is_steep), slope[is_steep]
    uphill = (gradient[:, is_steep] / height).T
    foot, below, above, top = (
        ndimage.map_coordinates(slope, (places + distance * uphill).T, order=1, mode="nearest")
        for distance in (-_EDGE_REACH, -1, 1, _EDGE_REACH)
    )
    is_edge = (height > below) & (height >= above) & (np.minimum(foot, top) < _SLOPE_LEFT * height)
    shift = (above - below)[is_edge] / (4 * height - 2 * (above + below))[is_edge]  # to a parabola's top
    return _EdgePoints(places[is_edge] + shift[:, None] * uphill[is_edge], uphill[is_edge])


def _most_voted(points: _EdgePoints, shape: tuple[int, ...]) -> list[tuple[HostArray, float]]:
    """Return the circles that most points lie on for their size, roughly placed."""
    circles = []
    radius: float = _LEAST_RADIUS
    while radius < 0.6 * max(shape):
        cell = max(radius / 8, 1)
        cells = np.ceil(np.divide(shape, cell)).astype(int)
        votes = ((points.places + radius * points.uphill) // cell).astype(int)
        votes = votes[((votes >= 0) & (votes < cells)).all(axis=1)]
        tally = np.bincount(votes @ (cells[1], 1), minlength=cells.prod()).reshape(cells)
        tally = 9 * ndimage.uniform_filter(tally / (2 * np.pi * radius), 3, mode="constant")
        for _ in range(_MOST_TRIALS):
            if (share := tally.max()) < _LEAST_SHARE / 2:
                break
            row, column = divmod(int(tally.argmax()), cells[1])
            circles.append((share, (np.array([row, column]) + 0.5) * cell, radius))
            tally[max(row - 3, 0) : row + 4, max(column - 3, 0) : column + 4] = 0
        radius += cell
    chosen: list[tuple[HostArray, float]] = []
    for _, center, radius in sorted(circles, key=lambda circle: -circle[0]):
        if all(math.dist(center, at) + abs(radius - size) > max(size / 6, 2.5) for at, size in chosen):
            chosen.append((center, radius))
            if len(chosen) == _MOST_TRIALS:
                break
    return chosen


def _fitted(points: _EdgePoints, center: HostArray, radius: float, shape: tuple[int, ...]) -> Outline | None:
    """Move a circle onto the points near it. Return None if they leave too much of it out."""

    def near(tolerance: float) -> tuple[HostArray, HostArray]:
        """Return the direction and distance of the points that lie on the circle and face its centre."""
        offsets = points.places - center
        distances = np.hypot(*offsets.T)
        facing: Mask = -(offsets * points.uphill).sum(axis=1) > 0.9 * distances
        chosen = facing & (np.abs(distances - radius) < tolerance)
        return offsets[chosen] / distances[chosen, None], distances[chosen]

    tolerance = 0.5 + radius / 60
    for slack in (radius / 8, radius / 16, radius / 32, 0, 0):
        directions, distances = near(tolerance + slack)
        if len(distances) < 2 * max(radius, _LEAST_RADIUS):
            return None
        fit = np.linalg.lstsq(np.column_stack([directions, np.ones(len(distances))]), distances, rcond=None)[
            0
        ]
        center, radius = center + fit[:2], float(fit[2])
    sectors = max(min(_SECTORS, int(4 * radius)), 1)
    turns = np.arctan2(*near(tolerance)[0].T) / (2 * np.pi) % 1
    share = len(np.unique((turns * sectors).astype(int))) / sectors
    if (
        radius < _LEAST_RADIUS or share < _LEAST_SHARE + 1 / radius
    ):  # a small circle fits more easily by chance
        return None
    angles = np.linspace(0, 2 * np.pi, _SECTORS, endpoint=False)
    rim = center + radius * np.column_stack([np.sin(angles), np.cos(angles)])
    on_detector = ((rim > 1) & (rim < np.subtract(shape, 2))).all(axis=1).mean()
    return Outline(center, radius, share / max(float(on_detector), share))
