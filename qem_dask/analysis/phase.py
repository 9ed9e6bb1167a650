"""The phase of a thin specimen, whose gradient is what moves each frame's centre of mass."""

import math

import numpy as np

from qem_dask.analysis.descan import descan_of
from qem_dask.format.calibration import Calibration
from qem_dask.util.memory import HostArray

_PLANCK_TIMES_C, _ELECTRON_REST_ENERGY = 12.39841984, 510.99895  # keV angstrom, keV
_SLOW_WAVES = 2  # across the scan. Slower ones may be the microscope's own, so they weigh no more
_CLEAR_SKEW = 0.1


def wavelength_a(voltage_kv: float) -> float:
    return _PLANCK_TIMES_C / math.sqrt(voltage_kv * (voltage_kv + 2 * _ELECTRON_REST_ENERGY))


def reciprocal_steps(calibration: Calibration) -> tuple[float, float] | None:
    """The detector's steps in 1/angstrom."""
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


def orientation(
    centers: HostArray,
    calibration: Calibration,
    rotation_deg: float | None = None,
    mirrored: bool | None = None,
) -> tuple[float, bool]:
    """Return the rotation and the mirroring: each as given, or else as recorded, or else fitted."""
    rotation_deg = calibration.rotation_deg if rotation_deg is None else rotation_deg
    mirrored = calibration.mirrored if mirrored is None else mirrored
    if rotation_deg is None or mirrored is None:
        fitted, mirrored = fit_orientation(centers, calibration, mirrored)
        rotation_deg = fitted if rotation_deg is None else rotation_deg
    return rotation_deg, bool(mirrored)


def fit_orientation(
    centers: HostArray, calibration: Calibration, mirrored: bool | None
) -> tuple[float, bool]:
    """Find the rotation, and the mirroring unless it is given, that leave the shifts the least curl.

    Turned by an angle a, a field's curl is cos(a) curl + sin(a) divergence. Its power is a quadratic form in
    (cos a, sin a), so the best angle is an eigenvector. Half a turn more does as well, but makes atoms dark.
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
    # Atoms are peaks of the phase, and of minus its Laplacian. The first bears noise, the second dense atoms.
    charge = sin * curl - cos * divergence
    if _skewness(np.fft.irfft2(np.fft.rfft2(charge) * damping, shape)) + _skewness(charge) < -_CLEAR_SKEW:
        cos, sin = -cos, -sin
    return math.degrees(math.atan2(sin, cos)), mirrored


def integrated_phase(
    centers: HostArray, calibration: Calibration, rotation_deg: float, mirrored: bool, descan: bool = True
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
    """Return both in the middle of each four positions, less the means that descan gives. Unknown is 0."""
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
    """By least squares in Fourier space. Mirrored, the field is periodic, so no edge leaks into another."""
    rows, columns = down.shape
    down = np.block([[down, down[:, ::-1]], [-down[::-1], -down[::-1, ::-1]]])
    across = np.block([[across, -across[:, ::-1]], [across[::-1], -across[::-1, ::-1]]])
    k_down, k_across = np.fft.fftfreq(2 * rows, steps[0])[:, None], np.fft.rfftfreq(2 * columns, steps[1])
    squared = k_down**2 + k_across**2
    squared[0, 0] = np.inf  # the mean phase is 0
    spectrum = (k_down * np.fft.rfft2(down) + k_across * np.fft.rfft2(across)) / squared / (2j * np.pi)
    return np.fft.irfft2(spectrum, down.shape)[:rows, :columns].copy()
