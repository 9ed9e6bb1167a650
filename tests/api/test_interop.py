"""Handing a scan to other packages. Each of them is optional, so its tests skip without it."""

import pickle
from importlib import metadata

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask
from qem_dask import QemWarning, UsageError
from qem_dask.exports.specimens import Crystal, PhaseObject

pytestmark = pytest.mark.slow

DATA = poisson((9, 70, 6, 8))
FILLED = DATA * (np.arange(48) != 21).reshape(6, 8)  # without the flagged pixel
DISK = np.hypot(*(np.indices((24, 32)) - np.reshape([9, 20], (2, 1, 1)))) <= 4
OFF_CENTRE = (poisson((5, 6, 24, 32)) // 20 + 100 * DISK).astype(np.uint16)


@pytest.fixture(scope="module")
def qem(tmp_path_factory):
    folder, mask = tmp_path_factory.mktemp("interop"), np.zeros((6, 8), np.uint32)
    mask[2, 5] = 2
    steps = {"scan_sampling_a": (0.5, 0.25), "detector_sampling_mrad": (2, 3)}
    return qem_dask.convert(write_acquisition(folder, DATA, mask=mask), **steps).output


@pytest.fixture(scope="module")
def off_centre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("off_centre")
    (folder / "dataset.yaml").write_text(
        "schema: quantem.dataset/2\nspecimen: {name: Gold on carbon, id: A7}"
    )
    steps = {"scan_sampling_a": 0.5, "detector_sampling_mrad": 2}
    return qem_dask.convert(write_acquisition(folder, OFF_CENTRE), **steps).output


@pytest.fixture(scope="module")
def crystal(tmp_path_factory):
    return qem_dask.load(
        qem_dask.simulate(tmp_path_factory.mktemp("gold"), preset="crystal", scan_shape=(4, 8))
    )


@pytest.fixture(scope="module")
def atoms(tmp_path_factory):
    """The simulated phase object, with its rotation recorded."""
    master = qem_dask.simulate(tmp_path_factory.mktemp("atoms"), preset="phase", scan_shape=(32, 32))
    return qem_dask.load(
        qem_dask.convert(master, rotation_deg=PhaseObject.rotation_deg, mirrored=False).output
    )


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr("qem_dask.analysis.array._DASK_CHUNK_BYTES", 30_000)


@pytest.mark.parametrize("opener", ["open", "load"])
@pytest.mark.parametrize("name", ["scan.qem", "scan_master.h5"])
def test_to_dask(qem, opener, name):
    array = getattr(qem_dask, opener)(qem.with_name(name)).to_dask()
    assert (array.dtype, array.chunks) == (DATA.dtype, ((3, 3, 3), (70,), (6,), (8,)))
    for key in (..., np.s_[4, 69], np.s_[::-2, 5:9, 1, [7, 0, 0]], np.s_[2:2], np.s_[None, 1, 2, 3, 4]):
        assert np.array_equal(array[key].compute(), FILLED[key])
    assert np.array_equal(pickle.loads(pickle.dumps(array)).sum((2, 3)).compute(), FILLED.sum((2, 3)))


def test_to_dask_with_chunks_that_cut_frames(qem):
    array = qem_dask.open(qem).to_dask((4, 33, 4, 5))
    assert array.numblocks == (3, 3, 2, 2)
    assert np.array_equal(array.compute(), FILLED)


def test_to_xarray(qem):
    pytest.importorskip("xarray")
    array = qem_dask.open(qem).to_xarray()
    assert array.dims == ("scan_row", "scan_column", "detector_row", "detector_column")
    assert array.chunks
    assert [array[name].units for name in array.dims] == ["angstrom", "angstrom", "mrad", "mrad"]
    assert np.array_equal(array.sel(scan_row=1.0, scan_column=1.0, detector_row=4), FILLED[2, 4, 2])
    assert np.argwhere(~array.valid.values).tolist() == [[2, 5]]
    assert array.attrs["voltage_kv"] == 300


@pytest.fixture
def xarray():
    if not metadata.entry_points(group="xarray.backends", name="qem_dask"):
        pytest.skip("the package was installed without its entry point; install it again")
    return pytest.importorskip("xarray")


def test_xarray_opens_a_file_lazily(qem, xarray):
    array = xarray.open_dataarray(qem)
    assert np.array_equal(array[[5, 0, 5], 3, ::-2, [7, 1]], DATA[[5, 0, 5], 3, ::-2][..., [7, 1]])
    assert (array[1, 2, 3, 4].item(), array[:0].values.shape) == (DATA[1, 2, 3, 4], (0, 70, 6, 8))
    assert not array.variable._in_memory
    assert pickle.loads(pickle.dumps(array)).identical(qem_dask.open(qem).to_xarray())
    chunked = xarray.open_dataarray(qem, chunks={}, mask=np.eye(6, 8))
    assert (chunked.chunks[0], int(chunked.valid.sum())) == ((3, 3, 3), 41)
    assert np.array_equal(chunked.sum(array.dims[2:]), FILLED[..., ~np.eye(6, 8, dtype=bool)].sum(-1))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_reads_the_zeros_of_a_zarr_export(qem, xarray, tmp_path, zarr_format):
    zarr = pytest.importorskip("zarr", "3")
    zarr.open_group(tmp_path, mode="w", zarr_format=zarr_format)
    qem_dask.export(qem, tmp_path / "scan.zarr", zarr_format=zarr_format)
    array = xarray.open_zarr(tmp_path, consolidated=False)["scan.zarr"]
    assert (array.dtype, array.dims[0]) == (DATA.dtype, "scan_row")
    assert np.array_equal(array, DATA)
    assert xarray.open_dataarray(tmp_path / "scan.zarr").identical(xarray.open_dataarray(qem))


def test_the_reader_leaves_unknown_scales_out(qem):
    (signal,) = qem_dask.file_reader(qem.with_name("scan_master.h5"))
    assert np.array_equal(signal["data"], FILLED)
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
    assert np.array_equal(np.asarray(signal.inav[60, 3].data), FILLED[3, 60])
    signal.save(tmp_path / "copy.hspy")
    assert np.array_equal(hs.load(tmp_path / "copy.hspy").data, FILLED)


@pytest.mark.parametrize("side", [1, 2])
def test_to_hyperspy_puts_the_origin_at_the_disk(off_centre, tmp_path, side):
    hs = pytest.importorskip("hyperspy.api")

    signal = qem_dask.open(off_centre).derive(bin=side).to_hyperspy()

    assert type(signal).__name__.startswith("Lazy")
    columns, rows = signal.axes_manager.signal_axes
    assert (rows.scale, rows.units) == (2 * side, "mrad")
    centre = [(at + 0.5) / side - 0.5 for at in (9, 20)]
    assert [-axis.offset / axis.scale for axis in (rows, columns)] == pytest.approx(centre, abs=0.2)
    assert signal.metadata.Acquisition_instrument.TEM.beam_energy == 300
    assert (signal.metadata.Sample.description, signal.metadata.Sample.id) == ("Gold on carbon", "A7")
    signal.save(tmp_path / "copy.hspy")
    assert np.array_equal(hs.load(tmp_path / "copy.hspy").data.sum((2, 3)), OFF_CENTRE.sum((2, 3)))


def test_pyxems_virtual_detector_lands_on_the_disk(off_centre):
    pytest.importorskip("pyxem")
    from hyperspy.api import roi

    signal = qem_dask.load(off_centre).to_hyperspy()

    assert type(signal).__name__ == "LazyElectronDiffraction2D"
    assert signal.calibration.center == pytest.approx([20, 9], abs=0.01)  # pyxem has x first
    image = signal.get_integrated_intensity(roi.CircleROI(cx=0, cy=0, r=11))
    assert (np.asarray(image.data) >= OFF_CENTRE[..., DISK].sum(axis=-1)).all()
    assert (np.asarray(image.data) < OFF_CENTRE.sum(axis=(2, 3))).all()


def test_pyxem_understands_reciprocal_units(tmp_path):
    pytest.importorskip("pyxem")
    from hyperspy.api import signals

    written = signals.Signal2D(OFF_CENTRE, metadata={"Acquisition_instrument": {"TEM": {"beam_energy": 200}}})
    for axis in written.axes_manager.signal_axes:
        axis.scale, axis.units = 0.4, "1/nm"
    written.save(tmp_path / "scan.hspy")
    signal = qem_dask.open(tmp_path / "scan.hspy").to_hyperspy()
    signal.calibration.convert_signal_units("mrad")
    assert signal.axes_manager.signal_axes[0].scale == pytest.approx(0.04 * 25.079, rel=1e-3)


def test_to_hyperspy_reads_only_a_sample(qem, monkeypatch):
    pytest.importorskip("hyperspy")
    monkeypatch.setattr("qem_dask.analysis.array.fetch", None)  # what the Dask array reads with
    assert qem_dask.open(qem).to_hyperspy().data.chunks == ((3, 3, 3), (70,), (6,), (8,))


def test_to_hyperspy_without_a_disk(tmp_path):
    pytest.importorskip("hyperspy")
    scan = qem_dask.open(qem_dask.convert(np.zeros((2, 2, 5, 8), np.uint8), tmp_path / "dark.qem").output)
    with pytest.warns(QemWarning, match="no bright-field disk"):
        assert [axis.offset for axis in scan.to_hyperspy().axes_manager.signal_axes] == [-3.5, -2]


def test_to_py4dstem(off_centre, qem):
    pytest.importorskip("py4DSTEM")

    cube = qem_dask.open(off_centre).derive(crop=np.s_[::2, ::2, :, 8:]).to_py4dstem()

    assert np.allclose(cube.get_dp_mean().data, OFF_CENTRE[::2, ::2, :, 8:].mean((0, 1)))
    assert (cube.R_pixel_size, cube.R_pixel_units) == (1, "A")
    assert (cube.Q_pixel_size, cube.Q_pixel_units) == (pytest.approx(2e-3 / 0.019687, rel=1e-4), "A^-1")
    assert cube.calibration.get_origin_mean() == pytest.approx((9, 12), abs=0.1)
    with pytest.warns(QemWarning, match="has two"), pytest.warns(QemWarning, match="has no origin"):
        assert qem_dask.open(qem).to_py4dstem().R_pixel_units == "pixels"


@pytest.mark.parametrize("flip", [1, -1])
def test_py4dstem_finds_the_orientation_of_gold(crystal, tmp_path, flip):
    py4dstem = pytest.importorskip("py4DSTEM")
    path = crystal.save(tmp_path / "gold.qem")
    qem_dask.amend(path, rotation_deg=25, mirrored=False)
    cube = qem_dask.open(path).derive(crop=np.s_[3:, ::4, ::flip]).to_py4dstem()  # the matrix, then the twin

    disk = np.clip(5.5 - np.hypot(*np.fft.fftfreq(128, 1 / 128)[np.indices((128, 128))]), 0, 1)
    peaks = cube.find_Bragg_disks(
        disk - disk.mean(), minRelativeIntensity=0.05, minPeakSpacing=12, edgeBoundary=6
    )
    peaks.setcal(center=True, pixel=True, rotate=True)
    faces = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    gold = py4dstem.process.diffraction.Crystal(faces, 79, Crystal.lattice_a)
    gold.calculate_structure_factors(1.3)
    gold.orientation_plan(angle_step_zone_axis=4, accel_voltage=200e3, progress_bar=False)

    for column, degrees in enumerate(Crystal.grains_deg):
        axes = gold.match_single_pattern(peaks.cal[0, column]).matrix[0]  # each row is a crystal axis
        assert np.sort(np.abs(axes[:, 2])) == pytest.approx(np.sqrt([0, 0.5, 0.5]), abs=0.1)
        down, across, _ = axes[np.abs(axes[:, 2]).argmin()]
        assert (np.degrees(np.arctan2(across, down)) - degrees - 25 + 90) % 180 == pytest.approx(90, abs=3)


@pytest.mark.parametrize("crop", [np.s_[:], np.s_[:, :, ::-1], np.s_[..., ::-1]])
def test_py4dstems_dpc_gives_the_phase(atoms, crop):
    py4dstem = pytest.importorskip("py4DSTEM")
    cube = atoms.derive(crop=crop).to_py4dstem()

    dpc = py4dstem.process.phase.DPC(cube, energy=200e3, verbose=False).preprocess(
        force_com_rotation=cube.calibration.get_QR_rotation_degrees(),
        force_com_transpose=cube.calibration.get_QR_flip(),
        plot_center_of_mass=False,
        plot_rotation=False,
    )
    phase = dpc.reconstruct(max_iter=8, progress_bar=False).object_phase

    truth = PhaseObject().phase(*np.indices((32, 32)), (32, 32))
    assert correlation(phase, truth) > 0.9
    assert 2 * np.pi * np.ptp(phase) == pytest.approx(np.ptp(truth), rel=0.25)  # its phase is in turns


def test_pyxems_dark_field_shows_the_twin(crystal):
    pytest.importorskip("pyxem")
    from hyperspy.api import roi

    # In mrad: the twin's 200 is at 12.3, nearly along the detector's columns.
    image = crystal.to_hyperspy().get_integrated_intensity(roi.CircleROI(cx=12.3, cy=-0.1, r=2))

    dark_field = np.asarray(image.data)
    is_bright = dark_field > dark_field.max(axis=1, keepdims=True) / 2
    assert np.array_equal(is_bright, Crystal().grain_at(*np.indices((4, 8)), (4, 8)))


def test_pyxems_virtual_image_has_no_hot_pixel(atoms):
    pytest.importorskip("pyxem")
    from hyperspy.api import roi

    signal = atoms.to_hyperspy()
    image = signal.get_integrated_intensity(roi.CircleROI(cx=0, cy=0, r=30, r_inner=24))

    assert np.asarray(image.data).mean() == pytest.approx(0.01 * np.pi * (30**2 - 24**2), rel=0.1)
    assert signal.metadata.Acquisition_instrument.TEM.scan_rotation == PhaseObject.rotation_deg


def test_libertems_masks_give_our_images(atoms):
    api = pytest.importorskip("libertem.api")
    from libertem.udf.masks import ApplyMasksUDF

    center, radius = atoms.find_disk()
    masks = np.stack([atoms.disk(center, 1.3 * radius), atoms.ring(center, 1.3 * radius, np.inf)])
    with api.Context.make_with("inline") as context:
        dataset = context.load("dask", atoms.to_dask(), sig_dims=2)
        images = context.run_udf(dataset, ApplyMasksUDF(lambda: masks.astype(np.float32)))["intensity"].data

    assert np.array_equal(np.moveaxis(images, 2, 0), [atoms.virtual_image(mask) for mask in masks])
    truth = [20 * np.pi * PhaseObject.radius**2, 0.01 * masks[1].sum()]
    assert images.mean(axis=(0, 1)) == pytest.approx(truth, rel=0.02)


HAND_OFFS = {
    "dask": lambda path, **fill: qem_dask.open(path).to_dask(**fill),
    "dask.array": lambda path, **fill: qem_dask.load(path).to_dask((2, 3, 5, 7), **fill),
    "numpy": lambda path, **fill: next(qem_dask.open(path).batches(30, **fill))[1],
    "qem_dask": lambda path, **fill: qem_dask.file_reader(path, **fill)[0]["data"],
    "xarray": lambda path, **fill: qem_dask.open(path).to_xarray(**fill),
    "xarray.backends": lambda path, **fill: pytest.importorskip("xarray").open_dataarray(path, **fill),
    "hyperspy": lambda path, **fill: qem_dask.open(path).to_hyperspy(**fill).data,
    "py4DSTEM": lambda path, **fill: qem_dask.open(path).to_py4dstem(**fill).data,
}


@pytest.fixture(scope="module", params=["u4", "i2", "u8", "f4"])
def with_bad_pixels(request, tmp_path_factory):
    """A .qem with a flagged and a hot pixel; its counts; and those with zeros, and with medians, in both."""
    dtype = request.param
    data, flags = OFF_CENTRE.astype(dtype), np.zeros(DISK.shape, bool)
    flags[9, 20] = True
    data[..., 9, 20], data[..., 15, 7] = np.nan if dtype == "f4" else np.iinfo(dtype).max, 30_000
    path = qem_dask.convert(data, tmp_path_factory.mktemp("bad") / "scan.qem", mask=flags).output
    zeroed, medians = data.copy(), data.copy()
    for row, column in ((9, 20), (15, 7)):
        around = np.delete(data[..., row - 1 : row + 2, column - 1 : column + 2].reshape(5, 6, 9), 4, axis=2)
        zeroed[..., row, column] = 0
        medians[..., row, column] = np.median(around, axis=2).round(1 if dtype == "f4" else 0)
    return path, data, zeroed, medians


def test_products_leave_out_the_pixels_that_hand_offs_fill(with_bad_pixels):
    path, _, zeroed, _ = with_bad_pixels
    assert np.array_equal(zeroed.sum(axis=(2, 3)), qem_dask.open(path).virtual_image(np.ones_like(DISK)))


@pytest.mark.parametrize("package", HAND_OFFS)
def test_hand_offs_fill_flagged_and_hot_pixels(with_bad_pixels, request, package):
    pytest.importorskip(package)
    if package == "xarray.backends":
        request.getfixturevalue("xarray")
    path, data, zeroed, medians = with_bad_pixels

    def handed(**fill):
        return np.asarray(HAND_OFFS[package](path, **fill)).reshape(data.shape)

    np.testing.assert_array_equal(handed(), zeroed, strict=True)
    assert np.array_equal(handed(fill="median"), medians)
    assert np.array_equal(handed(fill=None), data, equal_nan=True)
    with pytest.raises(UsageError, match=r"median.*zero"):
        handed(fill="mean")


def test_a_hand_off_that_cannot_work_says_what_would(qem, monkeypatch):
    scan = qem_dask.open(qem)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install hyperspy"):
        scan.to_hyperspy()
    monkeypatch.setattr("qem_dask.exports.handoffs.available_memory", lambda: DATA.nbytes - 1)
    with pytest.raises(MemoryError, match=r"60.5 kB for .*scan.qem.*derive\("):
        scan.to_py4dstem()


def test_rosettasciio_opens_an_export(tmp_path, monkeypatch):
    arina = pytest.importorskip("rsciio.arina")
    monkeypatch.setattr("qem_dask.exports.dectris.SHARD_FRAMES", 10)
    data = poisson((6, 6, 8, 8))
    source = qem_dask.convert(write_acquisition(tmp_path, data), scan_sampling_a=0.3).output

    (signal,) = arina.file_reader(qem_dask.export(source, tmp_path / "back_master.h5").output)

    assert np.array_equal(signal["data"], data)
    assert signal["axes"][0]["scale"] == pytest.approx(0.3)
