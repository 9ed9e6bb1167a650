"""The order of the axes, and the calibration, of other programs' arrays."""

import itertools
import json
import tracemalloc
from functools import partial
from types import SimpleNamespace

import faults
import h5py
import numpy as np
import pytest
from acquisitions import DETECTOR, names_in, write_acquisition
from command_line import run
from detectors import write_emd, write_hspy
from layouts import DATA, assert_converts, assert_refused, counts, edit, flat, write_file, write_virtual
from messages import assert_names, raises_naming
from qem_files import join, split

import qem_dask
from qem_dask import Calibration
from qem_dask.format.calibration import DETECTOR_STEP, SCAN_STEP, VOLTAGE, measured

SCAN = counts(3, 5)
STEPS = {"scan_sampling_a": (2.5, 3.0), "detector_sampling_mrad": (0.8, 0.9)}
FULL = SimpleNamespace(free=0)
AXES = [("", 0.25, "nm"), ("", 0.3, "nm"), ("", 0.8, "mrad"), ("", 0.9, "mrad")]


def calibration_of(report):
    return qem_dask.open(report.output).calibration


@pytest.mark.parametrize(
    ("unit", "step", "stored_unit"),
    [
        *((unit, 20, "angstrom") for unit in ("nm", "[n_m]", "nanometres", " NM ")),
        *((unit, 2, "angstrom") for unit in ("A", "Å", "\u212b", "Angstroms", "ang", r"$\AA$")),
        *((unit, 2e4, "angstrom") for unit in ("um", "µm", "μm", "micron")),
        ("pm", 0.02, "angstrom"),
        *((unit, 0.2, "1/angstrom") for unit in ("1/nm", "1 / nm", "nm^-1", "[n_m^-1]", "nm⁻¹", "$nm^{-1}$")),
        *((unit, 2, "1/angstrom") for unit in ("A^-1", "1/Å", "Å-1", "inv_A")),
        *((unit, 2, "mrad") for unit in ("mrad", "[m_r_a_d]", "milliradians")),
        ("rad", 2000, "mrad"),
    ],
)
def test_units(unit, step, stored_unit):
    found = [measured(path[0], 2, unit, "") for path in (SCAN_STEP, DETECTOR_STEP)]
    assert [(each.value, each.unit) for each in found if each] == [(step, stored_unit)]


@pytest.mark.parametrize("unit", ["", "pixels", "px", "eV", "1/s", "a.u.", "[]"])
def test_what_is_no_unit_of_a_step(unit):
    assert [measured(path[0], 2, unit, "") for path in (SCAN_STEP, DETECTOR_STEP)] == [None, None]


@pytest.mark.parametrize(
    ("value", "unit", "kilovolts"),
    [
        *((3, unit, 3000) for unit in ("MeV", "MV", "MEV", "mev", "[M_e_V]", "megavolts")),
        *((80, unit, 80) for unit in ("kV", "KV", "keV", "kilo electronvolts")),
        *((2e5, unit, 200) for unit in ("V", "eV")),
        (2e8, "mV", 200),
        *((value, unit, None) for value, unit in ((3, "meV"), (2e5, "kV"), (200, "V"), (200, "MeV"))),
    ],
)
def test_a_voltage_is_read_in_its_unit_unless_it_is_impossible(value, unit, kilovolts):
    found = measured(VOLTAGE, value, unit, "")
    assert (found and found.value) == kilovolts


def test_megavolts_in_a_file(tmp_path):
    path = edit(tmp_path / "scan.h5", {"data": SCAN, "beam_energy": 3, "beam_energy@units": "MeV"})
    assert qem_dask.open(path).calibration.voltage_kv == 3000


@pytest.mark.parametrize("voltage", [200_000, 30_000, 0.3])
def test_an_impossible_voltage_cannot_be_given(tmp_path, voltage):
    copy = qem_dask.convert(SCAN, tmp_path / "scan.qem").output
    for call in (partial(qem_dask.convert, SCAN, dry=True), partial(qem_dask.amend, copy)):
        with raises_naming(qem_dask.UsageError, "--voltage-kv", 0.5, 5000):
            call(voltage_kv=voltage)


def test_emd_as_hyperspy_saves_it(tmp_path, backend_name):
    axes = [("", step, f"[{'_'.join(unit)}]") for _, step, unit in AXES]
    path = write_emd(tmp_path / "scan.emd", SCAN.T, axes[::-1], signal_type="")
    report = assert_converts(edit(path, {"microscope@voltage": 200}), SCAN, backend=backend_name)
    assert calibration_of(report) == Calibration(voltage_kv=200, **STEPS)
    assert (report.axes, report.axes_from) == ("kx,ky,x,y", "file")
    assert_names(report, "kx,ky,x,y")


def test_what_rosettasciio_writes(tmp_path):
    axes = [
        {"name": "", "size": size, "index_in_array": index, "navigate": index < 2, "offset": 0.0}
        | {"scale": step, "units": unit}
        for index, (size, (_, step, unit)) in enumerate(zip(SCAN.shape, AXES, strict=True))
    ]
    metadata = {"General": {"title": "a scan"}, "Signal": {"signal_type": ""}}
    signal = {"data": SCAN, "axes": axes, "metadata": metadata, "original_metadata": {}}
    pytest.importorskip("rsciio.emd").file_writer(str(tmp_path / "scan.emd"), signal)
    assert calibration_of(assert_converts(tmp_path / "scan.emd", SCAN)) == Calibration(**STEPS)


def test_hyperspys_emd_without_units_is_still_backwards(tmp_path):
    assert_converts(write_emd(tmp_path / "scan.emd", SCAN.T, [("", 1, "[]")] * 4, signal_type=""), SCAN)


def test_py4dstem_keeps_its_order_and_is_found_among_its_results(tmp_path):
    axes = [(name, 1, "pixels") for name in ("Rx", "Ry", "Qx", "Qy")]
    path = write_emd(tmp_path / "scan.h5", SCAN, axes, first=0, group="root/datacube")
    known = {"R_pixel_size": 0.2, "R_pixel_units": "nm", "Q_pixel_size": 0.05, "Q_pixel_units": "A^-1"}
    edit(path, {f"root/metadatabundle/calibration/{key}": value for key, value in known.items()})
    report = assert_converts(edit(path, {"root/probe/data": counts(2, 2)}), SCAN, keep=["scan.h5"])
    assert calibration_of(report) == Calibration(scan_sampling_a=(2, 2), detector_sampling_inv_a=(0.05, 0.05))


def test_a_real_py4dstem_file(shared, tmp_path):
    path = shared / "real/others/py4DSTEM_size2x3x4x5.h5"
    (signal,) = (name for name in arrays_in(path) if name.endswith("datacube/data"))
    with h5py.File(path) as file:
        assert_converts(path, file[signal][...], out=tmp_path / "a.qem")


def arrays_in(path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
    return names


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 3, 0, 1), (0, 2, 1, 3)])
@pytest.mark.parametrize("evidence", ["units", "names", "flags"])
def test_hspy(tmp_path, order, evidence):
    names = ["y", "x", "ky", "kx"] if evidence == "names" else [""] * 4
    axes = [
        (
            names[axis],
            AXES[axis][1],
            AXES[axis][2] * (evidence == "units"),
            (axis if evidence == "flags" else place) < 2,
        )
        for place, axis in enumerate(order)
    ]
    report = assert_converts(write_hspy(tmp_path / "scan.hspy", SCAN.transpose(order), axes), SCAN)
    microscope = {"voltage_kv": 300, "camera_length_mm": 145, "semiangle_mrad": 21.5}
    assert calibration_of(report) == Calibration(**microscope, **STEPS if evidence == "units" else {})
    assert qem_dask.info(report.output)["acquired"] == "2025-03-04T05:06:07"


@pytest.mark.parametrize(
    ("in_matlab", "shape"), [(SCAN, "3x5"), (np.moveaxis(counts(15, detector=(6, 6)), 0, 2), "3x5")]
)
def test_matlab_is_column_major(tmp_path, in_matlab, shape):
    path = edit(tmp_path / "scan.mat", {"cube": in_matlab.T, "cube@MATLAB_class": np.bytes_("uint16")})
    expected = in_matlab if in_matlab.ndim == 4 else np.moveaxis(in_matlab, 2, 0).reshape(3, 5, 6, 6)
    assert assert_converts(path, expected, scan_shape=shape).axes_from == "assumed"


def test_a_velox_stack_has_its_frames_last(tmp_path):
    about = {
        "Optics": {"AccelerationVoltage": "200000", "CameraLength": "0.091"},
        "BinaryResult": {
            "PixelSize": {"height": "1e8", "width": "2e8"},
            "PixelUnitX": "1/m",
            "PixelUnitY": "1/m",
        },
        "Acquisition": {"AcquisitionStartDatetime": {"DateTime": "86400"}},
    }
    text = np.frombuffer(json.dumps(about).encode().ljust(900, b"\0"), np.uint8)
    arrays = {
        "Data/Image/0f/Data": np.moveaxis(flat(SCAN), 0, 2),
        "Data/Image/0f/Metadata": np.tile(text, (15, 1)).T,
    }
    report = assert_converts(write_file(tmp_path / "scan.emd", arrays), SCAN, scan_shape="3x5")
    expected = Calibration(voltage_kv=200, camera_length_mm=91, detector_sampling_inv_a=(0.01, 0.02))
    assert (calibration_of(report), qem_dask.info(report.output)["acquired"][:10]) == (expected, "1970-01-02")


def test_nexus(tmp_path):
    names = ["k_y", "k_x", "scan_x", "scan_y"]
    fields = {"entry/scan/counts": SCAN.transpose(2, 3, 1, 0), "entry/scan@axes": names}
    for name, axis in zip(names, (2, 3, 1, 0), strict=True):
        fields[f"entry/scan/{name}"] = 7 + AXES[axis][1] * np.arange(SCAN.shape[axis])
        fields[f"entry/scan/{name}@units"] = AXES[axis][2]
    fields |= {"entry/instrument/source/voltage": 8e4, "entry/instrument/source/voltage@units": "V"}
    fields |= {"entry/instrument/detector/voltage": 120, "entry/start_time": "2024-01-02T03:04:05+01:00"}
    report = assert_converts(edit(tmp_path / "scan.nxs", fields), SCAN)
    assert calibration_of(report) == Calibration(voltage_kv=80, **STEPS)
    assert qem_dask.info(report.output)["acquired"] == "2024-01-02T03:04:05+01:00"


def test_dimension_scales_as_netcdf_has_them(tmp_path):
    with h5py.File(tmp_path / "scan.nc", "w") as file:
        file["counts"] = SCAN.T
        for axis, name in enumerate(["y", "x", "ky", "kx"]):
            file[name] = (AXES[axis][1] * np.arange(SCAN.shape[axis])).astype(np.float32)
            file[name].attrs["units"] = AXES[axis][2]
            file[name].make_scale(name)
            file["counts"].dims[3 - axis].attach_scale(file[name])
    assert calibration_of(assert_converts(tmp_path / "scan.nc", SCAN)) == Calibration(**STEPS)


def test_uneven_coordinates_give_no_step(tmp_path):
    path = edit(write_emd(tmp_path / "scan.emd", SCAN, AXES), {"signals/scan/dim1": [0, 1, 5]})
    edit(path, {"signals/scan/dim1@units": "nm"})
    assert qem_dask.open(path).calibration == Calibration(detector_sampling_mrad=(0.8, 0.9))


def test_an_xarray_in_memory(tmp_path):
    pytest.importorskip("xarray")
    first = qem_dask.convert(SCAN, tmp_path / "a.qem", voltage_kv=60, **STEPS)
    array = qem_dask.open(first.output).to_xarray().transpose()
    report = qem_dask.convert(array, tmp_path / "b.qem", verify=True)
    assert np.array_equal(qem_dask.open(report.output)[...], SCAN)
    assert calibration_of(report) == Calibration(voltage_kv=60, **STEPS)


def test_stempy_gives_width_then_height(tmp_path):
    path = edit(tmp_path / "scan.h5", {"frames": flat(SCAN), "frames@scan_dimensions": [5, 3]})
    assert not assert_converts(path, SCAN).scan_shape_guessed
    (tmp_path / "scan.qem").unlink()
    assert_refused(edit(path, {"scan_positions": np.arange(15)[::-1]}), "scan_positions", "--scan-shape")


def test_every_order_can_be_given(tmp_path):
    for order in itertools.permutations(range(4)):
        np.save(tmp_path / "scan.npy", SCAN.transpose(order))
        scan = qem_dask.open(tmp_path / "scan.npy", axes=[("y", "x", "ky", "kx")[axis] for axis in order])
        assert np.array_equal(scan[...], SCAN)
        assert np.array_equal(scan[1:, 2], SCAN[1:, 2])


def test_the_order_taken_is_stated_and_can_be_set(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"data": SCAN.T})
    assert_names(run("convert", path, "--dry").stdout, "y,x,ky,kx", "ASSUMED", "--axes")
    report = assert_converts(path, SCAN, axes="KX, KY, x, y")
    assert [qem_dask.info(report.output)[key] for key in ("axes", "axes_from")] == ["kx,ky,x,y", "user"]
    from_array = qem_dask.convert(SCAN.T, tmp_path / "b.qem", axes="kx,ky,x,y")
    assert qem_dask.verify(from_array.output, SCAN.T).verified


@pytest.mark.parametrize("axes", ["y,x,ky", "x,x,ky,kx", "row,col,ky,kx", "", 5])
def test_an_order_that_is_none(tmp_path, axes):
    with raises_naming(qem_dask.UsageError, repr(axes), "kx,ky,x,y"):
        qem_dask.convert(SCAN, tmp_path / "a.qem", axes=axes)


def test_an_order_that_does_not_fit(tmp_path):
    assert_refused(write_file(tmp_path / "a.h5", {"data": SCAN}), "3x5x6x8", "--axes", axes="frame,ky,kx")
    assert_refused(write_acquisition(tmp_path, SCAN, 8), "scan_master.h5", "--axes", axes="ky,kx,frame")


@pytest.mark.parametrize("data", [SCAN, counts(4, 4, detector=(4, 4))], ids=["oblong", "square"])
def test_a_copy_that_an_earlier_release_transposed_is_not_verified_but_restored(tmp_path, data):
    path = write_emd(tmp_path / "scan.emd", data.T, AXES[::-1], signal_type="")
    header, body = split(qem := qem_dask.convert(path, axes="y,x,ky,kx").output)
    ours = header["scientific_metadata"]["extensions"]["qem_dask"]
    del ours["axes"], ours["axes_from"], ours["selection"]["axes"]
    ours["scan_shape_from"] = "array"
    with pytest.raises(qem_dask.MismatchError):
        qem_dask.verify(join(qem, header, body), path)
    assert [report.status for report in qem_dask.convert(tmp_path).reports] in ([], ["converted"])
    assert np.array_equal(qem_dask.open(qem_dask.restore(qem, tmp_path / "back").output)[...], data)


@pytest.mark.parametrize("place", range(5))
def test_an_axis_of_length_1_falls_away(tmp_path, place):
    assert_converts(write_file(tmp_path / "scan.h5", {"data": np.expand_dims(SCAN, place)}), SCAN)


def test_a_series_is_named_and_one_scan_can_be_chosen(tmp_path):
    series = counts(2, 3, 5)
    path = write_file(tmp_path / "scan.h5", {"series": series, "virtual": counts(4)}, chunks=True)
    assert_refused(path, "/series", "--channel", "0, 1", channel=2)
    report = assert_converts(path, series[1], channel=1, keep=["scan.h5"])
    assert_names(report.left_out[0], "channels", 0)
    last = np.moveaxis(series, 0, 4)
    for axes in ("y,x,ky,kx,channel", "y,x,ky,kx,frame"):
        report = qem_dask.convert(last, tmp_path / "b.qem", axes=axes, channel=1, overwrite=True)
        assert np.array_equal(qem_dask.open(report.output)[...], series[1])
    assert qem_dask.verify(report.output, last).verified


def test_an_event_list_is_named(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"stem/images": counts(4)})
    with h5py.File(path, "a") as file:
        file.create_dataset("electron_events/frames", (16,), h5py.vlen_dtype(np.uint32))[3] = [1, 2]
    assert_refused(path, "/electron_events/frames", "--dataset")
    assert_names(qem_dask.convert(tmp_path).passed_over[0].reason, "/electron_events/frames")


@pytest.fixture
def small_tiles(monkeypatch, short_chunks):
    faults.swap(monkeypatch.setattr, "tile bytes", 2**16)


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (1, 3, 70, 80), "compression": "gzip"}], ids=["flat", "chunked"]
)
def test_a_detector_first_source_is_read_a_few_times_only(
    tmp_path, small_tiles, monkeypatch, storage, backend_name
):
    data, calls = counts(80, 70), faults.calls_to(monkeypatch.setattr, "read box")
    path = write_file(tmp_path / "scan.h5", {"data": data.T}, **storage)
    qem_dask.convert(path, axes="kx,ky,x,y", backend=backend_name)
    times, reads = np.zeros(data.T.shape, int), [box for _, (_, box, _) in calls]
    for box in reads:
        times[box[:2]] += 1
    assert times.max() == 1
    assert max(times[box].size for box in reads) * 2 <= 2**16
    assert names_in(tmp_path) == ["scan.h5", "scan.qem"]
    assert_converts(path, data, axes="kx,ky,x,y", backend=backend_name)
    assert np.array_equal(qem_dask.load(path, axes="kx,ky,x,y", backend=backend_name)[...], data)


def test_without_room_for_scratch_it_is_slower_and_says_so(tmp_path, small_tiles, monkeypatch):
    np.save(tmp_path / "scan.npy", np.asfortranarray(data := counts(80, 70)))
    faults.swap(monkeypatch.setattr, "scratch disks", SimpleNamespace(disk_usage=lambda path: FULL))
    report = qem_dask.convert(tmp_path / "scan.npy")
    assert any("TMPDIR" in warning for warning in report.warnings)
    assert np.array_equal(qem_dask.open(report.output)[...], data)


def test_a_transposed_array_that_was_never_written(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("data", (2000, 2000, 4096, 4096), "u2", chunks=(1, 1, 64, 64))
    tracemalloc.start()
    with raises_naming(qem_dask.IncompleteSourceError, "scan.h5"):
        qem_dask.convert(tmp_path / "scan.h5", axes="kx,ky,x,y")
    assert tracemalloc.get_traced_memory()[1] < 2**26
    tracemalloc.stop()


def test_boolean_frames(tmp_path):
    bits = SCAN > 2
    assert_converts(write_file(tmp_path / "a.h5", {"data": bits}), bits.astype(np.uint8))
    assert_converts(write_acquisition(tmp_path, bits), bits.astype(np.uint8))
    assert_converts(write_file(tmp_path / "b.h5", {"data": bits.T}), bits.astype(np.uint8), axes="kx,ky,x,y")
    assert qem_dask.convert(bits, tmp_path / "c.qem", verify=True).dtype == "uint8"


@pytest.mark.parametrize(("data", "options"), [(SCAN, {}), (counts(4, 3), {"scan_shape": "4x3"})])
def test_a_grid_from_a_dectris_detector(tmp_path, data, options):
    path = edit(tmp_path / "scan.h5", {DATA: data, f"{DETECTOR}/description": "Dectris EIGER2"})
    assert_converts(path, data, **options)


def write_modules(folder, data, rows):
    """Each module has some `rows` of the frames, as a stack."""
    parts = []
    for number, own in enumerate(rows):
        stack = flat(data)[:, own]
        write_file(folder / f"module{number}.h5", {"data": stack})
        parts.append((np.s_[..., own, :], h5py.VirtualSource(f"module{number}.h5", "data", stack.shape)))
    return write_virtual(folder / "scan.h5", "data", data.shape, parts)


@pytest.mark.parametrize("data", [SCAN, flat(SCAN)], ids=["grid", "stack"])
def test_modules_are_joined_and_the_gap_between_them_is_flagged(tmp_path, data):
    path, expected = write_modules(tmp_path, data, [slice(0, 3), slice(4, 6)]), SCAN.copy()
    expected[:, :, 3] = 0
    report = assert_converts(path, expected, scan_shape="3x5")
    assert np.argwhere(~qem_dask.open(report.output).valid).tolist() == [[3, column] for column in range(8)]


@pytest.mark.parametrize("fault", ["absent", "unmapped", "short", "never written", "overlapping"])
def test_a_module_that_is_not_all_there(tmp_path, fault):
    second = {"unmapped": [], "overlapping": [slice(2, 5)]}.get(fault, [slice(3, 6)])
    path, module = write_modules(tmp_path, SCAN, [slice(0, 3), *second]), tmp_path / "module1.h5"
    if fault in ("absent", "short", "never written"):
        module.unlink()
    if fault == "short":
        write_file(module, {"data": flat(SCAN)[:-1, 3:]})
    if fault == "never written":
        with h5py.File(module, "w") as file:
            file.create_dataset("data", (15, 3, 8), "u2", chunks=(1, 3, 8))[:9] = 1
    assert_refused(path, {"unmapped": "missing", "overlapping": "overlap"}.get(fault, "module1.h5"))


@pytest.mark.parametrize(
    ("names", "detector_step", "origin"),
    [
        (["y", "x", "ky", "kx"], (55, "um"), "file"),
        ([""] * 4, (0.1, "mm"), "assumed"),
        (["", "z", "y", "x"], (1, "nm"), "assumed"),
    ],
    ids=["named", "pitch", "as HyperSpy reads MRC"],
)
def test_a_detector_with_lengths_is_not_taken_for_the_scan(tmp_path, names, detector_step, origin):
    axes = [(name, *((1, "px") if axis < 2 else detector_step), axis < 2) for axis, name in enumerate(names)]
    write_hspy(tmp_path / "scan.hspy", SCAN, axes)
    (report,) = qem_dask.convert(tmp_path).reports
    assert (report.shape, report.axes_from) == (SCAN.shape, origin)
    assert "scan_sampling_a" not in report.calibration
