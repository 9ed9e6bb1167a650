"""HyperSpy, py4DSTEM and RosettaSciIO open our exports. `make interop` has the first two."""

import numpy as np
import pytest
from messages import warns_naming

import qem_dask

CALIBRATION = {"voltage_kv": 200, "semiangle_mrad": 20}
CALIBRATION |= {"scan_sampling_a": 0.5, "detector_sampling_mrad": 2.5, "rotation_deg": 10}
BEAM = (14, 17)


@pytest.fixture(scope="module")
def counts():
    """A scan that is not square, of a disk that is off the centre."""
    rows, columns = np.indices((32, 32))
    disk = np.hypot(rows - BEAM[0], columns - BEAM[1]) < 8
    return np.random.default_rng(0).poisson(20 * disk + 0.1, (48, 64, 32, 32)).astype(np.uint16)


@pytest.fixture(scope="module")
def qem(tmp_path_factory, counts):
    return qem_dask.convert(counts, tmp_path_factory.mktemp("scan") / "scan.qem", **CALIBRATION).output


@pytest.mark.parametrize("lazy", [False, True])
def test_hyperspy_opens_a_hspy(tmp_path, qem, counts, lazy):
    hyperspy = pytest.importorskip("hyperspy.api")
    signal = hyperspy.load(qem_dask.export(qem, tmp_path / "a.hspy", verify=True).output, lazy=lazy)
    handed = qem_dask.open(qem).to_hyperspy()
    assert (signal.data.dtype, np.array_equal(signal.data, counts)) == (counts.dtype, True)
    assert signal.axes_manager.as_dictionary() == handed.axes_manager.as_dictionary()
    assert [axis.value2index(0) for axis in signal.axes_manager.signal_axes] == list(BEAM[::-1])
    microscope = signal.metadata.Acquisition_instrument.TEM.as_dictionary()
    assert microscope.items() >= handed.metadata.Acquisition_instrument.TEM.as_dictionary().items()
    assert signal.metadata.Signal.signal_type == "electron_diffraction"
    signal.inav[:2, :2].save(tmp_path / "again.hspy")


def test_rosettasciio_opens_a_hspy(tmp_path, qem, counts):
    (signal,) = pytest.importorskip("rsciio.hspy").file_reader(
        qem_dask.export(qem, tmp_path / "a.hspy").output
    )
    assert np.array_equal(signal["data"], counts)
    assert [(axis["scale"], axis["units"]) for axis in signal["axes"]] == [(0.5, "Å")] * 2 + [
        (2.5, "mrad")
    ] * 2


def test_a_hspy_has_the_instruments_settings_and_the_specimen(tmp_path):
    hspy = pytest.importorskip("rsciio.hspy")
    master = qem_dask.simulate(tmp_path, preset="bright", scan_shape=(2, 2))
    specimen = "specimen: {name: gold, components: {film: {chemical_formula: Au}}}"
    (tmp_path / "dataset.yaml").write_text(
        f"schema: quantem.dataset/2\n{specimen}\nfiles: {{1: {{master: {master.name}}}}}"
    )
    (signal,) = hspy.file_reader(qem_dask.export(master, tmp_path / "a.hspy").output)
    microscope = signal["metadata"]["Acquisition_instrument"]["TEM"]
    assert (microscope["dwell_time"], microscope["camera_length"]) == (pytest.approx(49.5e-6), 145)
    assert signal["metadata"]["Sample"]["description"] == "gold"


def test_py4dstem_opens_an_emd(tmp_path, qem, counts):
    py4dstem = pytest.importorskip("py4DSTEM")
    cube = py4dstem.read(str(qem_dask.export(qem, tmp_path / "a.emd", verify=True).output))
    assert isinstance(cube, py4dstem.DataCube)
    assert (cube.data.dtype, np.array_equal(cube.data, counts)) == (counts.dtype, True)
    handed = qem_dask.open(qem).to_py4dstem().calibration
    for name in set(handed.keys) - {"_root_treepath"}:
        expected = handed[name]
        assert cube.calibration[name] == (
            expected if isinstance(expected, str | list) else pytest.approx(expected)
        )
    assert cube.calibration.get_origin_mean() == pytest.approx(BEAM, abs=0.1)
    assert (cube.calibration.R_pixel_size, cube.calibration.Q_pixel_units) == (0.5, "A^-1")
    assert cube.root.metadata["microscope"]["voltage_kv"] == 200
    assert np.allclose(cube.get_dp_mean().data, counts.mean(axis=(0, 1)))
    py4dstem.save(str(tmp_path / "again.emd"), cube)


@pytest.mark.parametrize("package", ["hyperspy.api", "py4DSTEM"])
def test_a_scan_with_no_calibration_and_no_beam_opens_too(tmp_path, package):
    module, data = pytest.importorskip(package), np.ones((1, 3, 5, 6), np.float32)
    load, name = (module.read, "a.emd") if package == "py4DSTEM" else (module.load, "a.hspy")
    path = qem_dask.export(qem_dask.convert(data, tmp_path / "scan.qem").output, tmp_path / name).output
    assert np.array_equal(load(str(path)).data, data)


def test_py4dstem_reads_a_dectris_export_as_the_warning_says(tmp_path, qem, counts):
    py4dstem = pytest.importorskip("py4DSTEM")
    with warns_naming(qem_dask.QemWarning, "scan_width=48"):
        master = qem_dask.export(qem, tmp_path / "a_master.h5").output
    cube = py4dstem.import_file(str(master), filetype="arina", scan_width=48)
    assert (np.array_equal(cube.data, counts), cube.calibration.R_pixel_size) == (True, 0.5)


def test_rosettasciio_reads_a_dectris_export_as_the_warning_says(tmp_path, qem, counts):
    arina = pytest.importorskip("rsciio.arina")
    with warns_naming(qem_dask.QemWarning, "navigation_shape=(48, 64)"):
        master = qem_dask.export(qem, tmp_path / "a_master.h5").output
    (signal,) = arina.file_reader(master, navigation_shape=(48, 64))
    assert (np.array_equal(signal["data"], counts), signal["axes"][0]["scale"]) == (True, 0.5)
