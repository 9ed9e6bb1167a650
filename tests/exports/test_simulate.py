"""Simulated acquisitions are what the benchmarks take them for."""

import h5py
import numpy as np
import pytest
from acquisitions import names_in, shard_of

import qem_dask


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


def test_the_seed_alone_decides_the_counts(tmp_path, monkeypatch):
    def counts(name, seed, cores):
        monkeypatch.setattr("qem_dask.exports.simulation.usable_cores", lambda: cores)
        master = qem_dask.simulate(tmp_path / name, preset="bright", scan_shape="3x100", seed=seed)
        return qem_dask.open(master)[...]

    first = counts("a", 5, 1)
    assert np.array_equal(first, counts("b", 5, 3))
    assert not np.array_equal(first, counts("c", 6, 3))


def test_repeat_tiles_the_scan_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("qem_dask.exports.dectris.SHARD_FRAMES", 1000)
    scan = qem_dask.open(qem_dask.simulate(tmp_path, preset="bright", scan_shape=(34, 35), repeat=True))
    assert len(names_in(tmp_path)) == 4
    assert np.array_equal(scan[32:, 32:], scan[:2, :3])
    assert not np.array_equal(scan[0, 0], scan[13, 13])


def test_nothing_is_replaced(tmp_path):
    (tmp_path / "standard_data_000001.h5").write_bytes(b"precious")
    with pytest.raises(qem_dask.OutputError, match="may be an original"):
        qem_dask.simulate(tmp_path, scan_shape=(2, 2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]


@pytest.mark.parametrize("options", [{"preset": "dim"}, {"seed": -1}, {"scan_shape": (0, 4)}])
def test_wrong_usage(tmp_path, options):
    with pytest.raises(qem_dask.UsageError):
        qem_dask.simulate(tmp_path / "new", **options)
    assert names_in(tmp_path) == []
