"""Handing a scan to other packages. Each of them is optional, so its tests skip without it."""

import pickle

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask

DATA = poisson((9, 70, 6, 8))


@pytest.fixture(scope="module")
def qem(tmp_path_factory):
    folder, mask = tmp_path_factory.mktemp("interop"), np.zeros((6, 8), np.uint32)
    mask[2, 5] = 2
    steps = {"scan_sampling_a": (0.5, 0.25), "detector_sampling_mrad": (2, 3)}
    return qem_dask.convert(write_acquisition(folder, DATA, mask=mask), **steps).output


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr("qem_dask.analysis.array._DASK_CHUNK_BYTES", 30_000)


@pytest.mark.parametrize("opener", ["open", "load"])
@pytest.mark.parametrize("name", ["scan.qem", "scan_master.h5"])
def test_to_dask(qem, opener, name):
    array = getattr(qem_dask, opener)(qem.with_name(name)).to_dask()
    assert (array.dtype, array.chunks) == (DATA.dtype, ((3, 3, 3), (70,), (6,), (8,)))
    for key in (..., np.s_[4, 69], np.s_[::-2, 5:9, 1, [7, 0, 0]], np.s_[2:2], np.s_[None, 1, 2, 3, 4]):
        assert np.array_equal(array[key].compute(), DATA[key])
    assert np.array_equal(pickle.loads(pickle.dumps(array)).sum((2, 3)).compute(), DATA.sum((2, 3)))


def test_to_dask_with_chunks_that_cut_frames(qem):
    array = qem_dask.open(qem).to_dask((4, 33, 4, 5))
    assert array.numblocks == (3, 3, 2, 2)
    assert np.array_equal(array.compute(), DATA)


def test_to_xarray(qem):
    pytest.importorskip("xarray")
    array = qem_dask.open(qem).to_xarray()
    assert array.dims == ("scan_row", "scan_column", "detector_row", "detector_column")
    assert array.chunks
    assert [array[name].units for name in array.dims] == ["angstrom", "angstrom", "mrad", "mrad"]
    assert np.array_equal(array.sel(scan_row=1.0, scan_column=1.0, detector_row=4), DATA[2, 4, 2])
    assert np.argwhere(~array.valid.values).tolist() == [[2, 5]]
    assert array.attrs["voltage_kv"] == 300


def test_the_reader_leaves_unknown_scales_out(qem):
    (signal,) = qem_dask.file_reader(qem.with_name("scan_master.h5"))
    assert np.array_equal(signal["data"], DATA)
    assert [axis["navigate"] for axis in signal["axes"]] == [True, True, False, False]
    assert not any("scale" in axis or "units" in axis for axis in signal["axes"])


@pytest.mark.parametrize("lazy", [True, False])
def test_hyperspy(qem, tmp_path, lazy):
    hs = pytest.importorskip("hyperspy.api")

    signal = hs.load(qem, lazy=lazy, file_format=qem_dask)

    assert type(signal).__name__ == ("LazySignal2D" if lazy else "Signal2D")
    manager = signal.axes_manager
    assert [(axis.name, axis.size, axis.scale, axis.units) for axis in manager.navigation_axes] == [
        ("scan_column", 70, 0.25, "Å"),
        ("scan_row", 9, 0.5, "Å"),
    ]
    assert [(axis.scale, axis.units) for axis in manager.signal_axes] == [(3, "mrad"), (2, "mrad")]
    assert signal.metadata.Acquisition_instrument.TEM.beam_energy == 300
    assert np.array_equal(np.asarray(signal.inav[60, 3].data), DATA[3, 60])
    signal.save(tmp_path / "copy.hspy")
    assert np.array_equal(hs.load(tmp_path / "copy.hspy").data, DATA)


def test_py4dstem(qem):
    py4DSTEM = pytest.importorskip("py4DSTEM")

    cube = py4DSTEM.DataCube(qem_dask.open(qem)[...])

    assert (cube.Rshape, cube.Qshape) == ((9, 70), (6, 8))
    assert np.allclose(cube.get_dp_mean().data, DATA.mean((0, 1)))


def test_libertem(qem):
    api = pytest.importorskip("libertem.api")
    from libertem.udf.sumsigudf import SumSigUDF

    with api.Context.make_with("inline") as context:
        dataset = context.load("dask", qem_dask.open(qem).to_dask(), sig_dims=2)
        totals = context.run_udf(dataset, SumSigUDF())["intensity"].data

    assert np.array_equal(totals, DATA.sum((2, 3)))


def test_rosettasciio_opens_an_export(tmp_path, monkeypatch):
    arina = pytest.importorskip("rsciio.arina")
    monkeypatch.setattr("qem_dask.exports.dectris.SHARD_FRAMES", 10)
    data = poisson((6, 6, 8, 8))
    source = qem_dask.convert(write_acquisition(tmp_path, data), scan_sampling_a=0.3).output

    (signal,) = arina.file_reader(qem_dask.export(source, tmp_path / "back_master.h5").output)

    assert np.array_equal(signal["data"], data)
    assert signal["axes"][0]["scale"] == pytest.approx(0.3)
