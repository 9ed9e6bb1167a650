"""Simulated acquisitions are what the benchmarks take them for."""

import faults
import h5py
import numpy as np
import pytest
from acquisitions import names_in, shard_of
from messages import raises_naming

import qem_dask
from qem_dask.exports.specimens import Crystal, PhaseObject


@pytest.mark.parametrize(
    ("preset", "side", "radius", "bits"),
    [("standard", 192, 40, 2.32), ("bright", 96, 27, 4.37), ("sparse", 192, 40, 0.378)],
)
def test_presets(tmp_path, preset, side, radius, bits):
    master = qem_dask.simulate(tmp_path, preset=preset, scan_shape=(13, 13))  # one cell of the lattice

    scan = qem_dask.load(master)
    assert (scan.shape, scan.dtype) == ((13, 13, side, side), np.uint16)
    with h5py.File(shard_of(master, 1)) as shard:
        frames = shard["entry/data/data"]
        assert 8 * frames.id.get_storage_size() / frames.size == pytest.approx(bits, rel=0.01)
    center, found = scan.find_disk()
    assert (*center, found) == pytest.approx((side / 2 - 0.5, side / 2 - 0.5, radius), abs=1)
    assert scan.calibration == qem_dask.Calibration(
        voltage_kv=200, dwell_time_us=49.5, camera_length_mm=145, scan_sampling_a=(0.3, 0.3)
    )


def test_the_crystal_has_bragg_disks_that_outshine_its_beam(tmp_path):
    scan = qem_dask.load(qem_dask.simulate(tmp_path, preset="crystal", scan_shape=(12, 12)))
    assert (scan.calibration.semiangle_mrad, scan.calibration.detector_sampling_mrad) == (2.5, (0.5, 0.5))
    assert not scan.find_hot_pixels().any()
    for part in (scan, scan.derive(crop=np.s_[11:, :4])):
        center, radius = part.find_disk()
        assert (*center, radius) == pytest.approx((*Crystal.center, Crystal.radius), abs=0.3)
    # The twin's 200 is at 2 / 4.078 of an inverse angstrom, which is 24.6 pixels.
    dark_field = scan.virtual_image(scan.disk((60.8, 91.1), 4))
    is_bright = dark_field > dark_field.max(axis=1, keepdims=True) / 2
    assert np.array_equal(is_bright, Crystal().grain_at(*np.indices((12, 12)), (12, 12)))
    assert scan[11, 0].argmax() not in np.flatnonzero(scan.disk(center, radius))


def test_the_phase_object_gives_its_truth_with_no_arguments(tmp_path):
    scan = qem_dask.load(qem_dask.simulate(tmp_path, preset="phase", scan_shape=(32, 40)))
    truth = PhaseObject().phase(*np.indices((32, 40)), (32, 40))
    assert np.argwhere(scan.find_hot_pixels()).tolist() == [list(PhaseObject.hot_pixel)]
    assert scan.find_rotation() == (pytest.approx(PhaseObject.rotation_deg, abs=1), False)
    np.testing.assert_allclose(scan.integrated_dpc(), truth - truth.mean(), atol=0.05)
    assert np.corrcoef(scan.integrated_dpc(descan=False).ravel(), truth.ravel())[0, 1] < 0.5


def test_the_seed_alone_decides_the_counts(tmp_path, monkeypatch):
    def counts(name, seed, cores):
        faults.swap(monkeypatch.setattr, "simulator cores", lambda: cores)
        master = qem_dask.simulate(tmp_path / name, preset="bright", scan_shape="3x100", seed=seed)
        return qem_dask.open(master)[...]

    first = counts("a", 5, 1)
    assert np.array_equal(first, counts("b", 5, 3))
    assert not np.array_equal(first, counts("c", 6, 3))


def test_repeat_tiles_the_scan_across_shards(tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "shard frames", 1000)
    scan = qem_dask.open(qem_dask.simulate(tmp_path, preset="bright", scan_shape=(34, 35), repeat=True))
    assert len(names_in(tmp_path)) == 4
    assert np.array_equal(scan[32:, 32:], scan[:2, :3])
    assert not np.array_equal(scan[0, 0], scan[13, 13])


def test_nothing_is_replaced(tmp_path):
    (tmp_path / "standard_data_000001.h5").write_bytes(b"precious")
    with raises_naming(qem_dask.OutputError, "standard_data_000001.h5"):
        qem_dask.simulate(tmp_path, scan_shape=(2, 2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]


@pytest.mark.parametrize("options", [{"preset": "dim"}, {"seed": -1}, {"scan_shape": (0, 4)}])
def test_wrong_usage(tmp_path, options):
    with pytest.raises(qem_dask.UsageError):
        qem_dask.simulate(tmp_path / "new", **options)
    assert names_in(tmp_path) == []
