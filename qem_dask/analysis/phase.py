"""Integrating the phase of a thin specimen, whose gradient moves each frame's centre of mass."""

import math

import numpy as np

from qem_dask.analysis.descan import descan_of
from qem_dask.analysis.masks import pixel_distances
from qem_dask.format.calibration import Calibration
from qem_dask.util.memory import HostArray, Mask

_PLANCK_TIMES_C, _ELECTRON_REST_ENERGY = 12.39841984, 510.99895  # keV angstrom, keV
_SLOW_WAVES = 2  # across the scan. Slower ones may be the microscope's own, so they weigh no more
_CLEAR_SKEW = 0.1
_CLEAR_CORRELATION, _FEWEST_POSITIONS = 0.5, 64  # chance gives 0.125 with so few
_LEAST_SCATTERING_CONTRAST = 1e-5  # as a share of the counts. Less may be rounding


def wavelength_a(voltage_kv: float) -> float:
    """Return the relativistic wavelength of the electrons, in angstrom."""
    return _PLANCK_TIMES_C / math.sqrt(voltage_kv * (voltage_kv + 2 * _ELECTRON_REST_ENERGY))


def reciprocal_steps(calibration: Calibration) -> tuple[float, float] | None:
    """Return the detector's steps in 1/angstrom, if the calibration gives them."""
    if (angles := calibration.detector_sampling_mrad) and calibration.voltage_kv:
        per_mrad = 1e-3 / wavelength_a(calibration.voltage_kv)
        return angles[0] * per_mrad, angles[1] * per_mrad
    return calibration.detector_sampling_inv_a


def radius_of_semiangle(calibration: Calibration) -> float | None:
    """Return the radius that the recorded semi-angle gives the bright-field disk, in detector pixels."""
    angles = calibration.detector_sampling_mrad
    if (steps := calibration.detector_sampling_inv_a) and calibration.voltage_kv:
        per_step = 1e3 * wavelength_a(calibration.voltage_kv)
        angles = steps[0] * per_step, steps[1] * per_step
    semiangle = calibration.semiangle_mrad
    return semiangle / math.sqrt(angles[0] * angles[1]) if semiangle and angles else None


def gives_radians(calibration: Calibration) -> bool:
    """Tell whether the calibration suffices for a phase in radians."""
    return bool(calibration.scan_sampling_a and reciprocal_steps(calibration))


def beam_shifts(centers: HostArray, descan: bool = True) -> HostArray:
    """Return the centres of mass less their descan, or else their mean. Unknown ones stay NaN."""
    known = np.isfinite(centers).all(axis=0)
    if not known.any():
        return np.full(centers.shape, np.nan)
    # An even shift cannot be told from where the beam was put on the detector.
    mean = centers[:, known].mean(axis=1)[:, None, None]
    rest = descan_of(centers).over(known.shape) if descan else mean
    return np.where(known, centers - rest, np.nan)


def dark_field_mask(pattern: HostArray, usable: Mask) -> Mask:
    """Return the usable pixels beyond twice the radius that holds half of a pattern's counts."""
    counts = np.where(usable & np.isfinite(pattern), pattern, 0).clip(min=0)
    if not counts.any():
        return np.zeros_like(usable)
    center = (np.indices(counts.shape) * counts).sum(axis=(1, 2)) / counts.sum()
    distance = pixel_distances(counts.shape, center)
    within = np.bincount(distance.astype(int).ravel(), counts.ravel()).cumsum()
    half_radius = np.searchsorted(within, within[-1] / 2) + 1
    return np.asarray(usable & (distance > 2 * half_radius))


def fit_orientation(
    centers: HostArray, calibration: Calibration, mirrored: bool | None, scattering: HostArray | None
) -> tuple[float, bool]:
    """Find the rotation, and the mirroring unless it is given, that leave the shifts the least curl.

    Turned by an angle a, a field's curl is cos(a) curl + sin(a) divergence. Its power is a quadratic form in
    (cos a, sin a), so the best angle is an eigenvector. Half a turn more does as well, but inverts the
    phase. `scattering`, a dark-field image with NaN where it is unknown, helps to choose between the two.
    """
    slopes, steps = _slopes(centers, calibration), calibration.scan_sampling_a or (1, 1)
    if min(slopes.shape[1:]) < 2:
        return 0.0, bool(mirrored)
    fields = [_curl_and_divergence(turned(slopes, 0, each), steps) for each in (False, True)]
    shape = fields[0].shape[1:]
    damping = _damping(shape, steps)
    fits = []
    for spectra in map(np.fft.rfft2, fields):
        weighted = (spectra * np.sqrt(damping)).reshape(2, -1)
        fits.append(np.linalg.eigh((weighted @ weighted.conj().T).real))
    if mirrored is None:  # only if that is better by more than chance
        (plain, strongest), (flipped, _) = (powers for powers, _ in fits)
        mirrored = bool(flipped + strongest / 1000 < plain * (1 - min(4 / math.sqrt(math.prod(shape)), 0.5)))
    powers, directions = fits[mirrored]
    if not powers.any():
        return 0.0, mirrored
    cos, sin = directions[:, 0]
    if cos < 0:
        cos, sin = -cos, -sin
    curl, divergence = fields[mirrored]
    charge = sin * curl - cos * divergence  # minus the Laplacian of the phase
    if _is_inverted(np.fft.irfft2(np.fft.rfft2(charge) * damping, shape), charge, scattering):
        cos, sin = -cos, -sin
    return math.degrees(math.atan2(sin, cos)), mirrored


def _is_inverted(phase: HostArray, charge: HostArray, scattering: HostArray | None) -> bool:
    """Tell whether a phase is upside down. `phase` and `charge` lie between the scan's positions."""
    # Matter both raises the phase and scatters, whether it is atoms in vacuum or a film with holes.
    if scattering is not None and (known := np.isfinite(scattering)).sum() >= _FEWEST_POSITIONS:
        padded = np.pad(phase, 1, "edge")
        at_positions = padded[1:, 1:] + padded[1:, :-1] + padded[:-1, 1:] + padded[:-1, :-1]
        if at_positions[known].std() and scattering[known].std() > _LEAST_SCATTERING_CONTRAST:
            correlation = np.corrcoef(at_positions[known], scattering[known])[0, 1]
            if abs(correlation) > _CLEAR_CORRELATION:
                return bool(correlation < 0)
    # Atoms are peaks of the phase, which bears noise better, and of the charge, which bears dense atoms.
    return _skewness(phase) + _skewness(charge) < -_CLEAR_SKEW


def integrated_phase(
    centers: HostArray, calibration: Calibration, rotation_deg: float, mirrored: bool, descan: bool
) -> HostArray:
    """Integrate centres of mass into a phase, in arbitrary units unless the calibration `gives_radians`."""
    slopes = _slopes(beam_shifts(centers, descan), calibration)
    down, across = np.nan_to_num(turned(slopes, rotation_deg, mirrored))
    return _integrated(down, across, calibration.scan_sampling_a or (1, 1))


def turned(shifts: HostArray, rotation_deg: float, mirrored: bool) -> HostArray:
    """Put (2, ...) shifts on the scan's axes: reverse the detector's rows if `mirrored`, then turn."""
    cos, sin = math.cos(math.radians(rotation_deg)), math.sin(math.radians(rotation_deg))
    return np.tensordot(np.array([[cos, -sin], [sin, cos]]) * (-1 if mirrored else 1, 1), shifts, 1)


def _slopes(shifts: HostArray, calibration: Calibration) -> HostArray:
    """Return the slopes of the phase that shift the beam by so many pixels, along the detector's axes."""
    steps = reciprocal_steps(calibration) or calibration.detector_sampling_mrad or (1, 1)
    return np.asarray(2 * np.pi * np.reshape(steps, (2, 1, 1)) * shifts)


def _curl_and_divergence(field: HostArray, steps: tuple[float, float]) -> HostArray:
    """Return the curl and divergence between each four positions, less their means, and 0 where unknown."""
    down, across = np.diff(field, axis=1) / steps[0], np.diff(field, axis=2) / steps[1]
    down, across = (down[..., 1:] + down[..., :-1]) / 2, (across[:, 1:] + across[:, :-1]) / 2
    both = np.stack([down[1] - across[0], down[0] + across[1]])
    known = np.isfinite(both).all(axis=0)
    means = both.sum(axis=(1, 2), where=known, keepdims=True) / max(known.sum(), 1)
    return np.where(known, both - means, 0)


def _damping(shape: tuple[int, ...], steps: tuple[float, float]) -> HostArray:
    """Return 1 / k^2, which undoes how much two derivatives favour the noise of short waves."""
    down, across = np.fft.fftfreq(shape[0], steps[0]), np.fft.rfftfreq(shape[1], steps[1])
    slowest = _SLOW_WAVES / max(shape[0] * steps[0], shape[1] * steps[1])
    damping: HostArray = 1 / (down[:, None] ** 2 + across**2 + slowest**2)
    damping[0, 0] = 0
    return damping


def _skewness(image: HostArray) -> float:
    spread, centered = image.std(), image - image.mean()
    return float(np.mean(centered**2 * centered) / spread**3) if spread**3 else 0.0


def _integrated(down: HostArray, across: HostArray, steps: tuple[float, float]) -> HostArray:
    """Integrate a gradient by least squares in Fourier space.

    The field is mirrored to make it periodic, so that no edge leaks into another.
    """
    rows, columns = down.shape
    down = np.block([[down, down[:, ::-1]], [-down[::-1], -down[::-1, ::-1]]])
    across = np.block([[across, -across[:, ::-1]], [across[::-1], -across[::-1, ::-1]]])
    k_down, k_across = np.fft.fftfreq(2 * rows, steps[0])[:, None], np.fft.rfftfreq(2 * columns, steps[1])
    squared = k_down**2 + k_across**2
    squared[0, 0] = np.inf  # the mean phase is 0
    spectrum = (k_down * np.fft.rfft2(down) + k_across * np.fft.rfft2(across)) / squared / (2j * np.pi)
    return np.fft.irfft2(spectrum, down.shape)[:rows, :columns].copy()
