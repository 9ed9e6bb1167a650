"""Measuring descan: the drift of the beam across the detector, in proportion to the probe's position."""

from collections.abc import Callable

import numpy as np

from qem_dask.analysis.derivation import Descan
from qem_dask.analysis.fitting import least_absolute_fit
from qem_dask.analysis.masks import Point
from qem_dask.util.memory import HostArray

_MOST_POSITIONS = 2**15
_TILES, _LONGEST_TILE = 4, 16  # along each scan axis


def descan_of(centers: HostArray) -> Descan:
    """Fit the plane that most centres of mass follow. `centers` is (2, y, x), with NaN where unknown.

    Atoms deflect the beam too, and would tilt a least-squares plane.
    """
    places = np.argwhere(np.isfinite(centers).all(axis=0))
    if len(places) > _MOST_POSITIONS:  # at random, since a regular choice could beat with a lattice
        places = places[np.random.default_rng(0).choice(len(places), _MOST_POSITIONS, replace=False)]
    return _plane_through(places, centers[:, *places.T])


def measured_descan(shape: tuple[int, int], beam_in: Callable[[slice, slice], Point | None]) -> Descan | None:
    """Fit how far the beam is from its middle place, in a few tiles of the scan. None if most show no beam.

    Unlike the centre of mass, the beam's own edge moves by the whole drift, whatever the background.
    """
    tiles = [(rows, columns) for rows in _tiles(shape[0]) for columns in _tiles(shape[1])]
    found = [(tile, beam) for tile in tiles if (beam := beam_in(*tile))]
    if 2 * len(found) <= len(tiles):
        return None
    places = np.array([[(part.start + part.stop - 1) / 2 for part in tile] for tile, _ in found])
    plane = _plane_through(places, np.array([beam for _, beam in found]).T)
    # Shifts are whole pixels, so the beam is brought to the place that leaves least to round.
    beams = plane.over(shape)
    fractions = np.angle(np.exp(2j * np.pi * beams).mean(axis=(1, 2))) / (2 * np.pi)
    target = np.rint(beams.mean(axis=(1, 2)) - fractions) + fractions
    return plane._replace(start=np.subtract(plane.start, target).tolist())


def _tiles(size: int) -> list[slice]:
    """Return a few short ranges, spread evenly along one scan axis."""
    length = min(max(size // _TILES, 1), _LONGEST_TILE)
    starts = np.unique(np.linspace(0, size - length, _TILES).round().astype(int))
    return [slice(start, start + length) for start in starts.tolist()]


def _plane_through(places: HostArray, beams: HostArray) -> Descan:
    """Fit a plane to the (2, n) positions of the beam at (n, 2) places of the scan."""
    middle = places.mean(axis=0)
    design = np.column_stack([np.ones(len(places)), places - middle])
    at_middle, *slopes = np.transpose([least_absolute_fit(design, each) for each in beams])
    return Descan((at_middle - middle @ slopes).tolist(), slopes[0].tolist(), slopes[1].tolist())
