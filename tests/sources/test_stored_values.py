"""What a file says of its values is honoured: packing, falling axes and a mask."""

import itertools

import faults
import h5py
import numpy as np
import pytest
from detectors import write_emd, write_hspy
from layouts import assert_converts, assert_refused, counts, edit, write_file
from messages import raises_naming
from numpy.testing import assert_array_equal
from qem_files import header_of

import qem_dask

SCAN = counts(3, 5)
DIMS = ("y", "x", "ky", "kx")
AXES = [("y", 2, "nm"), ("x", 3, "nm"), ("ky", 0.5, "mrad"), ("kx", 0.25, "mrad")]
STEPS = {"scan_sampling_a": [20, 30], "detector_sampling_mrad": [0.5, 0.25]}
FLIPS = [(0,), (1,), (2,), (3,), (0, 1, 2, 3)]


@pytest.fixture
def xarray():
    return pytest.importorskip("xarray")


@pytest.fixture
def labelled(xarray):
    coordinates = {
        name: (name, step * np.arange(size), {"units": unit})
        for (name, step, unit), size in zip(AXES, SCAN.shape, strict=True)
    }
    return xarray.DataArray(SCAN, coordinates, DIMS, "counts")


def to_store(array, path, zarr_format=2, **encoding):
    pytest.importorskip("zarr", minversion="3")
    array.to_zarr(path, zarr_format=zarr_format, consolidated=False, encoding={"counts": encoding})
    return path


def packed_file(folder, codes, **attributes):
    path = write_emd(folder / "scan.emd", codes, AXES)
    return edit(path, {f"signals/scan/data@{key}": value for key, value in attributes.items()})


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "uint16", "scale_factor": 0.25, "add_offset": 10, "_FillValue": 65535},
        {"dtype": "int32", "scale_factor": 0.1, "_FillValue": -1},
        {"dtype": "uint16", "_FillValue": 9999},
        {"dtype": "float32", "_FillValue": -9999.0},
    ],
)
def test_a_packed_store_reads_as_in_xarray(xarray, labelled, tmp_path, encoding, zarr_format):
    values = labelled + 10.0
    values[1, 2, 0, 1] = np.nan
    store = to_store(values, tmp_path / "scan.zarr", zarr_format, **encoding)
    expected = xarray.open_zarr(store, consolidated=False)["counts"].values
    assert np.isnan(expected).sum() == 1
    report = qem_dask.convert(store, verify=True)
    assert report.complete
    exported = qem_dask.export(report.output, tmp_path / "exported.npy").output
    for found in (qem_dask.open(store), qem_dask.load(report.output).derive(), np.load(exported)):
        assert_array_equal(found[...], expected)
    back = qem_dask.restore(report.output, tmp_path / "back").output
    codes = [xarray.open_zarr(each, consolidated=False, mask_and_scale=False) for each in (store, back)]
    assert codes[0].identical(codes[1])
    in_memory = qem_dask.convert(codes[0]["counts"], tmp_path / "undecoded.qem", verify=True)
    assert_array_equal(qem_dask.open(in_memory.output)[...], expected)


@pytest.mark.parametrize(("offset", "dtype"), [(10.0, np.float32), (2.0**30, np.float64)])
def test_every_code_is_restored_and_each_kind_of_missing_value(tmp_path, offset, dtype):
    codes = np.arange(2**16).astype(">i2").reshape(4, 4, 64, 64)
    path = packed_file(tmp_path, codes, scale_factor=0.25, add_offset=offset, _FillValue=-1, missing_value=7)
    copy = qem_dask.convert(path, verify=True, via_hdf5=True).output
    scan = qem_dask.open(copy)
    assert scan.dtype == dtype
    assert_array_equal(scan[...], np.where(np.isin(codes, (-1, 7)), np.nan, codes * 0.25 + offset))
    with h5py.File(qem_dask.restore(copy, tmp_path / "back").output) as file:
        assert file["signals/scan/data"][...].tobytes() == codes.tobytes()


def test_a_fill_value_of_0_leaves_plain_counts_alone(tmp_path):
    assert_converts(packed_file(tmp_path, SCAN, _FillValue=0, scale_factor=1.0, add_offset=0.0), SCAN)


def test_packing_that_would_round_is_refused(tmp_path):
    assert_refused(packed_file(tmp_path, SCAN * 1e-30, add_offset=1.0), "scan.emd", "add_offset")


@pytest.mark.parametrize("flipped", FLIPS)
def test_falling_coordinates_give_the_same_scan(labelled, tmp_path, flipped):
    falling = labelled.isel({DIMS[axis]: slice(None, None, -1) for axis in flipped})
    for array in (falling, falling.transpose()):
        assert assert_converts(array, SCAN, out=tmp_path / "array.qem").calibration == STEPS
    report = assert_converts(to_store(falling, tmp_path / "scan.zarr"), SCAN)
    assert report.calibration == STEPS
    record = header_of(report.output)["scientific_metadata"]["processing"][1]
    assert (record["operation"], record["axes"]) == ("axis_reversal", [DIMS[axis] for axis in flipped])


@pytest.mark.parametrize(("flipped", "convention"), list(itertools.product(FLIPS, ["hspy", "emd"])))
def test_negative_steps_in_hdf5(tmp_path, flipped, convention):
    signed = [(name, -step if at in flipped else step, unit) for at, (name, step, unit) in enumerate(AXES)]
    path, stored = tmp_path / f"scan.{convention}", np.flip(SCAN, flipped)
    if convention == "hspy":
        write_hspy(path, stored, [(*axis, at < 2) for at, axis in enumerate(signed)], chunks=(2, 2, 3, 3))
    else:
        write_emd(path, stored, signed)
    assert assert_converts(path, SCAN).calibration.items() >= STEPS.items()
    assert_array_equal(qem_dask.open(path, axes="y,x,ky,kx")[1:, 1:4], SCAN[1:, 1:4])


def test_uneven_coordinates_may_fall_too(labelled, tmp_path):
    assert_converts(labelled.assign_coords(y=[9, 5, 4]), SCAN[::-1], out=tmp_path / "falls.qem")
    assert_converts(labelled.assign_coords(y=[9, 4, 5]), SCAN, out=tmp_path / "wanders.qem")


def test_a_copy_of_the_stored_numbers_is_not_verified_but_restored(tmp_path, monkeypatch):
    """Release 0.2.0 wrote such copies."""
    path = edit(packed_file(tmp_path, SCAN, scale_factor=0.5), {"signals/scan/dim3": [1, 0]})
    with monkeypatch.context() as patch:
        as_stored = faults.current("reading")()
        faults.swap(patch.setattr, "reading", lambda *_: as_stored)
        copy = qem_dask.convert(path).output
    with pytest.raises(qem_dask.MismatchError):
        qem_dask.verify(copy, path)
    with h5py.File(qem_dask.restore(copy, tmp_path / "back").output) as file:
        assert_array_equal(file["signals/scan/data"], SCAN)


def test_the_mask_of_an_xarray_is_kept(tmp_path):
    pytest.importorskip("xarray")
    flags, more = np.zeros((2, *SCAN.shape[2:]), bool)
    flags[0, 1] = more[2, 2] = True
    array = qem_dask.open(qem_dask.convert(SCAN, tmp_path / "first.qem", mask=flags).output).to_xarray()
    turned = array.isel(detector_row=slice(None, None, -1)).transpose()
    sources = [array, turned, to_store(turned, tmp_path / "scan.zarr")]
    for number, source in enumerate(sources):
        copy = qem_dask.convert(source, tmp_path / f"{number}.qem", mask=more).output
        assert_array_equal(qem_dask.open(copy).valid, ~(flags | more))
        assert qem_dask.verify(copy, source).complete
    assert_array_equal(qem_dask.open(qem_dask.restore(copy, tmp_path / "back").output).valid, ~flags)


def test_the_mask_in_a_netcdf_file(tmp_path):
    valid = np.ones(SCAN.shape[2:], np.int8)
    valid[1, 0] = 0
    path = edit(tmp_path / "scan.nc", {"counts": SCAN, "counts@coordinates": "valid", "valid": valid})
    assert_array_equal(qem_dask.open(assert_converts(path, SCAN).output).valid, valid)


def test_a_copy_that_took_the_axes_as_stored_is_refused_for_that(tmp_path):
    """Version 0.1.0 recorded no order of axes."""
    stored = counts(3, 5).T
    source = write_file(tmp_path / "scan.h5", {"scan": stored})
    copy = qem_dask.convert(source).output
    with h5py.File(source, "a") as file:
        for dimension, name in zip(file["scan"].dims, ("kx", "ky", "x", "y"), strict=True):
            dimension.label = name
    with raises_naming(qem_dask.MismatchError, copy, "kx,ky,x,y", "y,x,ky,kx"):
        qem_dask.verify(copy, source)
