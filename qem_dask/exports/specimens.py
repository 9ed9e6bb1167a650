"""Simulated specimens whose truth is known, for testing analysis. Each gives the mean of its frames."""

import math
from itertools import product
from typing import Any

import numpy as np

from qem_dask.analysis.phase import wavelength_a
from qem_dask.util.memory import HostArray

VOLTAGE_KV, SCAN_STEP_A = 200, 0.3
Raster = tuple[int, int]


class Crystal:
    """Twinned gold along [011]. Where it is thickest, its Bragg disks outshine the direct beam."""

    pixels, center, radius, step_mrad = 128, (61.0, 66.5), 5.0, 0.5
    lattice_a = 4.078
    grains_deg = (20.0, 90.53)  # from the detector's rows to each grain's [100], anticlockwise

    def __init__(self) -> None:
        self._distance = _distances(self.pixels, *self.center)
        self._reflections = np.stack([self._grain(degrees) for degrees in self.grains_deg])

    def grain_at(self, rows: HostArray, columns: HostArray, raster: Raster) -> HostArray:
        """Return 1 in the twin, which is a slanting band, and 0 around it."""
        return np.asarray(np.abs(columns / raster[1] - 0.4 * rows / raster[0] - 0.3) < 0.15, np.int64)

    def means(self, rows: HostArray, columns: HostArray, raster: Raster) -> HostArray:
        thickness = (0.2 + 0.8 * rows / raster[0])[:, None, None]
        direct = _disk(self._distance, self.radius) * (1 - 0.6 * thickness)
        bragg = 0.5 * thickness * self._reflections[self.grain_at(rows, columns, raster)]
        halo = 0.02 * thickness / (1 + (self._distance / 20) ** 2)
        return np.asarray(100 * (direct + bragg + halo))

    def _grain(self, degrees: float) -> HostArray:
        """Return the reflections h, k, -k with all odd or all even indices. The nearest are 1 high."""
        per_index = wavelength_a(VOLTAGE_KV) / self.lattice_a / (1e-3 * self.step_mrad)  # in pixels
        turn, pattern = np.exp(1j * math.radians(degrees)), np.zeros((self.pixels, self.pixels))
        for h, k in product(range(-6, 7), repeat=2):
            if (h + k) % 2 == 0 and (h or k):
                offset = per_index * (h + 1j * math.sqrt(2) * k) * turn
                distance = _distances(self.pixels, self.center[0] + offset.real, self.center[1] + offset.imag)
                pattern += 3 / (h * h + 2 * k * k) * _disk(distance, self.radius)
        return pattern


class PhaseObject:
    """A round island of atoms, seen by a turned detector with descan and a hot pixel."""

    pixels, center, radius, step_mrad = 64, (31.0, 33.0), 16.0, 1.0
    rotation_deg = 60.0
    descan = ((2.0, 0.5), (-1.0, 3.0))  # the beam's drift, in pixels, down the whole scan and across it
    hot_pixel, hot_counts = (9, 52), 30_000
    _SPACING, _SIGMA, _HEIGHT = 9.0, 1.7, 0.3  # of the atoms: in scan steps, and in radians

    def phase(self, rows: HostArray, columns: HostArray, raster: Raster) -> HostArray:
        """Return the phase in radians, at positions that need not be whole."""
        places = rows - (raster[0] - 1) / 2 + 1j * (columns - (raster[1] - 1) / 2)
        first, second = self._SPACING * np.exp(1j * np.radians([10, 70]))
        area = (first.conjugate() * second).imag
        along_first, along_second = (places.conjugate() * second).imag, (first.conjugate() * places).imag
        nearest = np.rint(along_first / area) * first + np.rint(along_second / area) * second
        phase = np.zeros(places.shape)
        for i, j in product((-1, 0, 1), repeat=2):
            atom = nearest + i * first + j * second
            bump = np.exp(-(np.abs(places - atom) ** 2) / (2 * self._SIGMA**2))
            phase += self._HEIGHT * bump * (np.abs(atom) < 0.4 * min(raster))
        return phase

    def means(self, rows: HostArray, columns: HostArray, raster: Raster) -> HostArray:
        nudge = 1e-4
        down, across = (
            (self.phase(rows + a, columns + b, raster) - self.phase(rows - a, columns - b, raster))
            / (2 * nudge)
            for a, b in ((nudge, 0), (0, nudge))
        )
        slope_per_pixel = 2 * np.pi * SCAN_STEP_A * 1e-3 * self.step_mrad / wavelength_a(VOLTAGE_KV)
        shifts = (down + 1j * across) / slope_per_pixel * np.exp(-1j * math.radians(self.rotation_deg))
        drift = (np.column_stack([rows, columns]) / raster - 0.5) @ self.descan
        beams = self.center + drift + np.column_stack([shifts.real, shifts.imag])
        means = 20 * _disk(_distances(self.pixels, *beams.T[..., None, None]), self.radius) + 0.01
        means[:, *self.hot_pixel] = self.hot_counts
        return np.asarray(means)


def _distances(pixels: int, row: Any, column: Any) -> HostArray:
    return np.asarray(np.hypot(np.arange(pixels)[:, None] - row, np.arange(pixels) - column))


def _disk(distance: HostArray, radius: float) -> HostArray:
    return np.clip(radius + 0.5 - distance, 0, 1)


SPECIMENS: dict[str, type[Crystal] | type[PhaseObject]] = {"crystal": Crystal, "phase": PhaseObject}
