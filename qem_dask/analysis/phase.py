"""The phase of a thin specimen, whose gradient is what moves each frame's centre of mass."""

import math

import numpy as np

from qem_dask.format.calibration import Calibration
from qem_dask.support.memory import HostArray

_PLANCK_TIMES_C, _ELECTRON_REST_ENERGY = 12.39841984, 510.99895  # keV angstrom, keV


def wavelength_a(voltage_kv: float) -> float:
    return _PLANCK_TIMES_C / math.sqrt(voltage_kv * (voltage_kv + 2 * _ELECTRON_REST_ENERGY))


def reciprocal_steps(calibration: Calibration) -> tuple[float, float] | None:
    """The detector's steps in 1/angstrom."""
    if (angles := calibration.detector_sampling_mrad) and calibration.voltage_kv:
        per_mrad = 1e-3 / wavelength_a(calibration.voltage_kv)
        return angles[0] * per_mrad, angles[1] * per_mrad
    return calibration.detector_sampling_inv_a


def gives_radians(calibration: Calibration) -> bool:
    return bool(calibration.scan_sampling_a and reciprocal_steps(calibration))


def integrated_phase(centers: HostArray, calibration: Calibration, rotation_deg: float) -> HostArray:
    """From `Scan.center_of_mass`. Its unit is arbitrary unless the calibration `gives_radians`."""
    known = np.isfinite(centers).all(axis=0)
    if not known.any():
        return np.zeros(known.shape)
    # The mean shift cannot be told from where the beam was put on the detector.
    shifts = np.where(known, centers - centers[:, known].mean(axis=1)[:, None, None], 0)
    detector = reciprocal_steps(calibration) or calibration.detector_sampling_mrad or (1, 1)
    cos, sin = math.cos(math.radians(rotation_deg)), math.sin(math.radians(rotation_deg))
    to_gradient = 2 * np.pi * np.array([[cos, -sin], [sin, cos]]) * detector
    down, across = np.tensordot(to_gradient, shifts, 1)
    return _integrated(down, across, calibration.scan_sampling_a or (1, 1))


def _integrated(down: HostArray, across: HostArray, steps: tuple[float, float]) -> HostArray:
    """By least squares in Fourier space. Mirrored, the field is periodic, so no edge leaks into another."""
    rows, columns = down.shape
    down = np.block([[down, down[:, ::-1]], [-down[::-1], -down[::-1, ::-1]]])
    across = np.block([[across, -across[:, ::-1]], [across[::-1], -across[::-1, ::-1]]])
    k_down, k_across = np.fft.fftfreq(2 * rows, steps[0])[:, None], np.fft.rfftfreq(2 * columns, steps[1])
    squared = k_down**2 + k_across**2
    squared[0, 0] = np.inf  # the mean phase is 0
    spectrum = (k_down * np.fft.rfft2(down) + k_across * np.fft.rfft2(across)) / squared / (2j * np.pi)
    return np.fft.irfft2(spectrum, down.shape)[:rows, :columns].copy()
