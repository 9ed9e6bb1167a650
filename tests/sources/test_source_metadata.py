"""Scan shape, calibration and masks."""

import numpy as np
import pytest
from acquisitions import DETECTOR, SPECIFIC, write_acquisition
from command_line import run_json
from layouts import (
    REGULAR,
    assert_converts,
    assert_refused,
    counts,
    edit,
    flat,
    processing_of,
    write_nxem_companion,
    write_stem_companion,
)
from messages import assert_names, raises_naming

import qem_dask

FRAMES = counts(16)
SERPENTINE = {f"{REGULAR}/scan_pattern": "serpentine"}


def shaped(rows, columns, frames=FRAMES):
    return frames.reshape(rows, columns, *frames.shape[1:])


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path, FRAMES, 5)


def test_each_origin_of_the_shape_wins_over_those_before(master):
    def check(origin, rows, columns, **options):
        report = assert_converts(master, shaped(rows, columns), **options)
        assert qem_dask.info(report.output)["scan_shape_from"] == origin
        assert (
            report.scan_shape_guessed
            == any("--scan-shape" in each for each in report.warnings)
            == (origin == "guess")
        )

    check("guess", 4, 4)
    write_stem_companion(master, 2, 8)
    check("companion", 2, 8)
    write_nxem_companion(master, 8, 2)
    check("companion", 8, 2)
    edit(master, {"entry/data@scan_shape": [1, 16]})
    check("attribute", 1, 16)
    check("user", 16, 1, scan_shape=(16, 1))


@pytest.mark.parametrize("given", ["2x8", "2X8", "2×8", "2,8", " 2 x 8", (2, 8), np.array([2, 8])])
def test_ways_to_give_the_shape(master, given):
    assert qem_dask.info(master, scan_shape=given)["shape"] == [2, 8, 6, 8]


@pytest.mark.parametrize("given", ["16", "2x8x1", "0x4", "-4x-4", "2.0x8", "", (2.5, 8), 16])
def test_what_is_no_shape(master, given):
    with raises_naming(qem_dask.UsageError, repr(given), "512x256"):
        qem_dask.info(master, scan_shape=given)


@pytest.mark.parametrize("allow_incomplete", [False, True])
def test_flyback_frames(tmp_path, allow_incomplete):
    master = write_acquisition(tmp_path, counts(20))
    assert_refused(master, "--scan-shape", "4x5", allow_incomplete=allow_incomplete)
    write_stem_companion(master, 4, 4, **{"Camera Length": 0.1})
    assert_refused(master, "scan.h5", "4x4", "flyback", "4x5, 5x4", allow_incomplete=allow_incomplete)
    report = assert_converts(master, shaped(4, 5, counts(20)), scan_shape="4x5")
    assert (report.warnings, report.calibration["camera_length_mm"]) == ((), 100)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"scan_controller/scan_type": "irregular"}, "irregular"),
        ({f"{REGULAR}/scan_pattern": "spiral"}, "'spiral'"),
    ],
)
def test_scans_that_are_not_one_raster(master, fields, cause):
    write_nxem_companion(master, 2, 2, fields)
    assert_refused(master, "scan_em_metadata.h5", cause, "8x2")
    assert_converts(master, shaped(8, 2), scan_shape="8x2")


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_a_serpentine_scan_is_stored_in_raster_order(tmp_path, storage, backend_name):
    raster = counts(5, 300)
    recorded = raster.copy()
    recorded[1::2] = raster[1::2, ::-1]
    master = write_acquisition(tmp_path, flat(recorded), 170, **storage)
    write_nxem_companion(master, 5, 300, SERPENTINE)
    assert "serpentine_to_raster" in processing_of(assert_converts(master, raster, backend=backend_name))
    assert np.array_equal(qem_dask.open(master)[3, 5:200:7], raster[3, 5:200:7])


def test_rows_of_another_length_are_not_reversed(master):
    write_nxem_companion(master, 4, 4, SERPENTINE)
    report = assert_converts(master, shaped(2, 8), scan_shape="2x8")
    assert all(fact in report.warnings[0] for fact in ("serpentine", "4x4", "2x8"))
    assert "serpentine_to_raster" not in processing_of(report)


def calibration_of(master, **options):
    return qem_dask.info(qem_dask.convert(master, overwrite=True, **options).output)["calibration"]


def test_calibration_from_the_master(master):
    assert calibration_of(master) == {"voltage_kv": 300, "dwell_time_us": 50}
    edit(master, {f"{DETECTOR}/count_time": 0.0, f"{DETECTOR}/description": "Dectris EIGER2"})
    assert calibration_of(master) == {}
    energy, period = f"{DETECTOR}/incident_energy", f"{DETECTOR}/frame_time"
    edit(master, {energy: 80.0, f"{energy}@units": "keV", period: 2, f"{period}@units": "ms"})
    assert calibration_of(master) == {"voltage_kv": 80, "dwell_time_us": 2000}


@pytest.mark.parametrize("calibrated", [0, 1])
def test_calibration_from_the_older_companion(master, calibrated):
    settings = {"High Tension": 2e5, "Camera Length": 0.145, "Pixel Size": 0.025}
    write_stem_companion(master, 4, 4, IsPixelSizeCalibrated=calibrated, **settings)
    step = {"scan_sampling_a": [0.25, 0.25]} if calibrated else {}
    assert calibration_of(master) == {"voltage_kv": 200, "dwell_time_us": 50, "camera_length_mm": 145} | step


def test_calibration_from_the_newer_companion_and_from_flags(master):
    quantities = {
        "electron_source/accelerating_voltage": (6e4, "V"),
        "illumination_system/semi_convergence_angle": (0.03, "rad"),
        "imaging_system/camera_length": (0.0, "m"),
        "imaging_system/reciprocal_pixel_size_y": (0.5, "mrad"),
        f"{REGULAR}/pixel_size_y": (2.5e-11, "m"),
        f"{REGULAR}/pixel_size_x": (0.05, "nm"),
        f"{REGULAR}/dwell_time": (20, "µs"),
    }
    units = {f"{key}@units": unit for key, (_, unit) in quantities.items()}
    write_nxem_companion(master, 4, 4, {key: value for key, (value, _) in quantities.items()} | units)
    recorded = {"voltage_kv": 60, "semiangle_mrad": 30, "dwell_time_us": 20, "scan_sampling_a": [0.25, 0.5]}
    assert calibration_of(master) == recorded

    flags = "--voltage-kv 80 --semiangle-mrad 21.4 --scan-sampling-a 0.1 --detector-sampling-mrad 1,2"
    result = run_json("convert", master, "--overwrite", *flags.split())
    assert qem_dask.info(result["output"])["calibration"] == {
        "voltage_kv": 80,
        "semiangle_mrad": 21.4,
        "dwell_time_us": 20,
        "scan_sampling_a": [0.1, 0.1],
        "detector_sampling_mrad": [1, 2],
    }


def test_an_unreadable_companion_is_embedded_but_not_used(master):
    master.with_name("scan.h5").write_text("notes")
    report = assert_converts(master, shaped(4, 4), scan_shape="4x4")
    assert_names(report.warnings[0], "scan.h5", "HDF5")
    assert qem_dask.info(report.output)["embedded_files"] == [master.name, "scan.h5"]


@pytest.mark.parametrize(
    ("mask", "flagged", "fact"),
    [
        (None, 0, "no pixel mask"),
        (np.eye(6, 8, dtype=np.uint8), 6, "uint8"),
        (np.eye(6, 8, dtype=bool), 6, "bool"),
        (np.eye(6, 8), 6, "float64"),
        (np.eye(8, 6, dtype=np.uint32), 0, "8x6"),
        ("removed", 0, "array"),
    ],
)
def test_an_odd_mask_gives_one_warning(master, mask, flagged, fact):
    edit(master, {f"{SPECIFIC}/pixel_mask": mask, "@scan_shape": [4, 4]})
    with pytest.warns(qem_dask.QemWarning) as caught:
        report = assert_converts(master, shaped(4, 4))
    assert [
        fact in str(each.message) for each in caught if "mask" in str(each.message).partition(".h5")[2]
    ] == [True]
    assert qem_dask.info(report.output)["flagged_pixels"] == flagged


def test_a_mask_file_adds_flagged_pixels(master, tmp_path):
    edit(master, {f"{SPECIFIC}/pixel_mask": np.eye(6, 8, dtype=np.uint32) << 4})
    np.save(tmp_path / "more.npy", np.eye(6, 8, 2))
    report = assert_converts(master, shaped(4, 4), mask=tmp_path / "more.npy")
    assert np.array_equal(~qem_dask.open(report.output).valid, np.eye(6, 8) + np.eye(6, 8, 2))


def test_unfit_mask_files(master, tmp_path):
    np.save(tmp_path / "small.npy", np.ones((2, 2)))
    np.savez(tmp_path / "zipped.npz", np.ones((6, 8)))
    for name in ("small.npy", "zipped.npz", "absent.npy"):
        assert_refused(master, name, "6x8", mask=tmp_path / name)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_an_all_ones_value_on_an_unflagged_pixel(tmp_path, dtype, backend_name):
    data = counts(4, 4, dtype=dtype)
    data[..., 1, 1] = data[3, 3, 2, 5] = np.iinfo(dtype).max
    master = write_acquisition(tmp_path, data, 5, mask=np.eye(6, 8, dtype=np.uint32))
    assert assert_converts(master, data, backend=backend_name).saturated_counts == 1


def test_verification_compares_the_shape_of_a_4d_source(tmp_path):
    output = assert_converts(shaped(2, 8), shaped(2, 8), out=tmp_path / "scan.qem").output
    with raises_naming(qem_dask.MismatchError, "2x8", "8x2"):
        qem_dask.verify(output, shaped(8, 2))
    assert_converts(shaped(2, 8), shaped(8, 2), out=output, scan_shape="8x2")


def test_the_older_companion_fills_in_what_the_newer_lacks(tmp_path):
    master = write_acquisition(tmp_path, counts(16))
    write_stem_companion(master, 2, 8, **{"High Tension": 8e4})
    write_nxem_companion(master, 0, 0)
    scan = qem_dask.open(master)
    assert (scan.shape[:2], scan.calibration.voltage_kv) == ((2, 8), 80)


def test_a_renamed_master_is_serpentine_whichever_companion_bears_its_name(master):
    write_stem_companion(master, 4, 4).rename(master.with_name("new.h5"))
    write_nxem_companion(master, 4, 4, SERPENTINE)
    edit(master, {"entry/instrument/electron_microscope": None})
    scan = qem_dask.open(master.rename(master.with_name("new_master.h5")))
    assert np.array_equal(scan[1], FRAMES[7:3:-1])
