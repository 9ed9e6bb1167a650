"""The phase with no arguments, whichever way the detector is turned and the beam drifts."""

import itertools

import numpy as np
import pytest

import qem_dask
from qem_dask import NoBeamError

STEPS = {"voltage_kv": 200, "scan_sampling_a": (0.3, 0.4), "detector_sampling_mrad": 0.5}
POSITIONS = np.indices((22, 18))
OFFSETS = [
    POSITIONS * np.reshape([0.3, 0.4], (2, 1, 1)) - np.reshape(at, (2, 1, 1))
    for at in ((2, 2), (2.5, 5), (4.6, 3))
]
BUMPS = [0.3 * np.exp(-(offset**2).sum(axis=0) / (2 * 0.55**2)) for offset in OFFSETS]
PHASE = sum(BUMPS) - sum(BUMPS).mean()
# In detector pixels, for a wavelength of 0.0250793 angstrom.
SHIFTS = (
    sum(-offset / 0.55**2 * bump for offset, bump in zip(OFFSETS, BUMPS, strict=True))
    * 0.0250793
    / (np.pi * 1e-3)
)


def frames_around(centers):
    distance = np.hypot(*(np.indices((30, 30))[:, None, None] - centers[..., None, None]))
    return (100 * np.clip(7.5 - distance, 0, 1)).astype(np.float32)


def scan_of(folder, degrees=0, is_flipped=False, drift=0, **recorded):
    turned = (SHIFTS[0] + 1j * SHIFTS[1]) * np.exp(-1j * np.radians(degrees))
    frames = frames_around(14.5 + np.stack([turned.real, turned.imag]) + drift * (POSITIONS[::-1] / 20 - 0.5))
    frames = frames[:, :, ::-1] if is_flipped else frames
    return qem_dask.load(qem_dask.convert(frames, folder / "scan.qem", **STEPS, **recorded).output)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(("degrees", "drift"), [(0, 1), (60, 0), (170, 3), (-100, 2)])
def test_the_orientation_is_fitted_and_descan_taken_out(tmp_path, degrees, mirrored, drift):
    scan = scan_of(tmp_path, degrees, mirrored, drift)
    assert scan.find_rotation() == (pytest.approx(degrees, abs=1), mirrored)
    np.testing.assert_allclose(scan.integrated_dpc(), PHASE, atol=0.025)
    np.testing.assert_allclose(scan.integrated_dpc(degrees + 180), -PHASE, atol=0.025)
    assert (np.abs(scan.integrated_dpc(descan=False) - PHASE).max() < 0.01) == (drift == 0)


@pytest.mark.parametrize("sign", [1, -1], ids=["particles", "holes"])
def test_the_phase_is_high_where_the_specimen_scatters(tmp_path, sign):
    turned = sign * (SHIFTS[0] + 1j * SHIFTS[1]) * np.exp(-1j * np.radians(35))
    scattered = 1 + 2 * sign * PHASE[..., None, None]
    means = frames_around(14.5 + np.stack([turned.real, turned.imag])) + scattered
    counts = np.random.default_rng(0).poisson(means).astype(np.uint16)
    scan = qem_dask.open(qem_dask.convert(counts, tmp_path / "scan.qem", **STEPS).output)
    assert scan.find_rotation() == (pytest.approx(35, abs=3), False)
    assert np.corrcoef(scan.integrated_dpc().ravel(), sign * PHASE.ravel())[0, 1] > 0.95


def test_what_is_recorded_comes_before_the_fit_and_what_is_given_before_both(tmp_path):
    scan = scan_of(tmp_path, 30, True, rotation_deg=210, mirrored=True)
    np.testing.assert_allclose(scan.integrated_dpc(), -PHASE, atol=0.025)
    np.testing.assert_allclose(scan.integrated_dpc(30), PHASE, atol=0.025)
    assert np.abs(scan.integrated_dpc(30, mirrored=False) - PHASE).max() > 0.1
    assert scan.find_rotation() == (pytest.approx(30, abs=1), True)


def test_the_recorded_orientation_follows_every_flip(tmp_path):
    scan = scan_of(tmp_path, 25, rotation_deg=25, mirrored=False)
    for crop in itertools.product([np.s_[:], np.s_[::-1]], repeat=4):
        flipped = scan.derive(crop=crop)
        recorded = flipped.calibration
        assert flipped.find_rotation() == (pytest.approx(recorded.rotation_deg, abs=1), recorded.mirrored)
        np.testing.assert_allclose(flipped.integrated_dpc(), PHASE[crop[:2]], atol=0.025)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (6, 6)])
@pytest.mark.parametrize("value", [0, 3])
def test_a_scan_without_contrast_has_a_flat_phase(tmp_path, shape, value):
    path = qem_dask.convert(np.full((*shape, 4, 4), value, np.uint8), tmp_path / "scan.qem").output
    assert qem_dask.open(path).find_rotation() == (0, False)
    np.testing.assert_allclose(qem_dask.open(path).integrated_dpc(), 0, atol=1e-9)


def test_aligning_undoes_whole_shifts_on_any_background(tmp_path):
    rows, columns = np.indices((6, 4))
    data = (frames_around(np.stack([11.2 + rows, 16.6 + columns - rows])) + 30).astype(np.uint16)
    data[..., 2, 3] = 50_000
    path = qem_dask.convert(data, tmp_path / "scan.qem").output
    aligned = qem_dask.open(path).derive(align=True, crop=np.s_[:, :, 4:-4, 5:-5])
    assert (np.ptp(np.maximum(aligned[...], 30), axis=(0, 1)) <= 1).all()
    saved = aligned.save(tmp_path / "aligned.qem", verify=True)
    assert "descan_alignment" in qem_dask.info(saved)["processing"]
    assert qem_dask.verify(saved, path).verified


def test_an_aligned_scan_keeps_its_phase(tmp_path):
    aligned = scan_of(tmp_path, 40, drift=4).derive(align=True, crop=np.s_[..., ::-1], bin=2)
    scan = qem_dask.open(aligned.save(tmp_path / "aligned.qem"))
    assert np.abs(np.diff(scan.center_of_mass()[:, ::21, ::17].reshape(2, 4))).max() < 0.5
    np.testing.assert_allclose(scan.integrated_dpc(), PHASE, atol=0.03)


def test_a_scan_without_a_beam_cannot_be_aligned(tmp_path):
    path = qem_dask.convert(np.zeros((3, 3, 8, 8), np.uint8), tmp_path / "scan.qem").output
    with pytest.raises(NoBeamError, match=r"scan\.qem"):
        qem_dask.open(path).derive(align=True)
