"""Weighted images against exact arithmetic, and integrated DPC against a phase that is known."""

import numpy as np
import pytest

import qem_dask
from qem_dask import QemWarning, UsageError

WAVELENGTH = 0.0250793  # angstrom, at 200 kV


@pytest.fixture(scope="module")
def full(tmp_path_factory, backend_name):
    data = np.random.default_rng(0).integers(65_000, 65_536, (2, 3, 9, 31), np.uint16)
    path = qem_dask.convert(data, tmp_path_factory.mktemp("full") / "scan.qem").output
    return qem_dask.load(path, backend=backend_name), data.astype(object)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 5, np.uint64), (32_700, 32_768, np.uint64), (-32_767, 9, np.int64), (-(2**40), 2**20, object)],
)
def test_whole_weights_are_exact(full, low, high, dtype):
    (scan, data), weights = full, np.random.default_rng(1).integers(low, high, (9, 31))
    image = scan.virtual_image(weights)
    assert (image.dtype, image.tolist()) == (dtype, (data * weights.astype(object)).sum(axis=(2, 3)).tolist())


@pytest.mark.parametrize("scale", [1e-30, 1, -3e20])
def test_float_weights_keep_thirteen_digits(full, scale):
    (scan, data), weights = full, scale * np.random.default_rng(1).random((9, 31))
    expected = (data.astype(np.float64) * weights).sum(axis=(2, 3))
    np.testing.assert_allclose(scan.virtual_image(weights), expected, rtol=1e-13)


def test_masked_and_flagged_pixels_weigh_nothing(full, backend_name):
    (scan, data), hidden = full, np.eye(9, 31, dtype=bool)
    expected = 3 * data[..., ~hidden].sum(axis=-1)
    assert np.array_equal(scan.virtual_image(np.ma.array(np.full((9, 31), 3), mask=hidden)), expected)
    flagged = qem_dask.load(scan.path, mask=hidden, backend=backend_name)
    assert np.array_equal(flagged.virtual_image(np.where(hidden, np.nan, 3)), expected)
    assert not flagged.virtual_image(2.5 * hidden).any()


def test_bad_weights_and_angles_are_refused(full):
    with pytest.raises(UsageError, match="finite"):
        full[0].virtual_image(np.full((9, 31), np.inf))
    with pytest.raises(UsageError, match="rotation_deg"):
        full[0].integrated_dpc("90")


@pytest.fixture(scope="module")
def specimen():
    """The patterns of a probe that crosses a phase object, and that phase as the probe blurs it."""
    pixel, size = 0.1, 32  # angstrom; pixels
    y, x = np.mgrid[:96, :128] * pixel
    phase = sum(
        height * np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * 0.7**2))
        for height, row, column in ((1, 4, 4.5), (-0.6, 5.5, 8))
    )
    intensity = np.exp(-(np.hypot(*np.mgrid[:size, :size] - size / 2) ** 2) / (2 * 2**2))

    def under_probe(image):
        return np.lib.stride_tricks.sliding_window_view(image, (size, size))[::2, ::3]

    waves = np.fft.fft2(np.sqrt(intensity) * under_probe(np.exp(1j * phase)))
    patterns = np.fft.fftshift(np.abs(waves) ** 2, axes=(2, 3)).astype(np.float32)
    blurred = (under_probe(phase) * intensity).sum(axis=(2, 3)) / intensity.sum()
    steps = {"scan_sampling_a": (0.2, 0.3), "detector_sampling_mrad": 1e3 * WAVELENGTH / (size * pixel)}
    return patterns, blurred - blurred.mean(), steps


@pytest.mark.parametrize("turns", [0, 1])
def test_integrated_dpc_gives_the_phase_in_radians(specimen, tmp_path, turns):
    patterns, phase, steps = specimen
    turned = np.rot90(patterns, -turns, axes=(2, 3))  # clockwise
    scan = qem_dask.load(qem_dask.convert(turned, tmp_path / "s.qem", voltage_kv=200, **steps).output)
    np.testing.assert_allclose(scan.integrated_dpc(rotation_deg=90 * turns), phase, atol=0.01)


def test_an_uncalibrated_phase_says_so_and_survives_an_empty_frame(specimen, tmp_path):
    patterns, phase, steps = specimen
    patterns = patterns.copy()
    patterns[0, 0] = 0
    scan = qem_dask.load(qem_dask.convert(patterns, tmp_path / "s.qem", **steps).output)
    with pytest.warns(QemWarning, match="amend"):
        assert np.corrcoef(scan.integrated_dpc().ravel(), phase.ravel())[0, 1] > 0.999
