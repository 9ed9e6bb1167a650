"""In a folder, a given scan shape or order of axes goes only to the scans that record none."""

import shutil

import numpy as np
import pytest
from acquisitions import write_acquisition
from detectors import write_hspy
from layouts import counts, flat, write_stem_companion
from messages import assert_names
from qem_files import header_of

import qem_dask
from qem_dask import IncompleteSourceError, SourceError

SCAN = counts(2, 8)
DETECTOR = SCAN.shape[2:]


def origin_of(copy):
    """Return a copy's shape, where that and its axes came from, and the axes that a user chose."""
    header = header_of(copy)
    ours = header["scientific_metadata"]["extensions"]["qem_dask"]
    return tuple(header["shape"]), ours["scan_shape_from"], ours["axes_from"], ours["selection"].get("axes")


def converted_in_folder(path, **flags):
    (report,) = qem_dask.convert(path.parent, verify=True, **flags).reports
    origin = origin_of(report.output)
    report.output.unlink()
    return origin


def converted_in_list(path, **flags):
    """For arrays that converting their folder would skip, since they do not say that they are scans."""
    twin = shutil.copy(path, path.with_stem("twin"))
    report, _ = qem_dask.convert([path, twin], verify=True, overwrite=True, **flags).reports
    return origin_of(report.output)


def saved(folder, array):
    np.save(folder / "scan.npy", array)
    return folder / "scan.npy"


def test_a_dectris_scan_keeps_its_shape_and_axes(tmp_path):
    master, flags = write_acquisition(tmp_path, flat(SCAN)), {"scan_shape": (8, 2), "axes": "ky,kx,frame"}
    assert converted_in_folder(master, **flags) == ((8, 2, *DETECTOR), "user", "", None)
    write_stem_companion(master, 2, 8)
    assert converted_in_folder(master, **flags) == (SCAN.shape, "companion", "", None)


def test_a_4d_array_records_its_shape_but_not_its_axes(tmp_path):
    path = saved(tmp_path, SCAN.T.copy())
    assert converted_in_list(path, scan_shape=(4, 4)) == (SCAN.T.shape, "array", "assumed", None)
    assert converted_in_list(path, scan_shape=(4, 4), axes="kx,ky,x,y") == (
        SCAN.shape,
        "array",
        "user",
        "kx,ky,x,y",
    )


def test_a_stack_takes_the_shape_and_not_axes_that_do_not_fit(tmp_path):
    found = converted_in_list(saved(tmp_path, flat(SCAN)), scan_shape=(2, 8), axes="kx,ky,x,y")
    assert found == (SCAN.shape, "user", "assumed", None)


def test_named_axes_stay(tmp_path):
    axes = [("y", 1, "nm", True), ("x", 1, "nm", True), ("ky", 1, "1/nm", False), ("kx", 1, "1/nm", False)]
    path = write_hspy(tmp_path / "scan.hspy", SCAN, axes)
    assert converted_in_folder(path, axes="kx,ky,x,y") == (SCAN.shape, "array", "file", None)


@pytest.mark.parametrize(("given", "origin"), [(None, "guess"), ("4x4", "user")])
def test_opened_as_its_copy_says_a_guess_stays_a_guess(tmp_path, given, origin):
    path = saved(tmp_path, flat(SCAN))
    copy = qem_dask.convert(path, scan_shape=given).output
    assert origin_of(copy)[1:3] == (origin, "assumed")
    (again,) = qem_dask.convert([path], verify=True).reports
    assert (again.status, again.verified, again.scan_shape_guessed) == ("existing", True, given is None)
    (kept,) = qem_dask.convert([path], delete_source=True, patience=0).reports
    assert_names(kept.not_deleted, "--axes frame,ky,kx" if given else "--scan-shape 4x4")
    assert qem_dask.restore(copy, tmp_path / "back").output.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("shape", "is_short"), [("4x8", True), ("2x3", False)])
def test_too_few_frames_have_their_own_type_and_keep_the_advice_apart(tmp_path, shape, is_short):
    with pytest.raises(SourceError) as caught:
        qem_dask.convert(saved(tmp_path, flat(SCAN)), scan_shape=shape)
    assert isinstance(caught.value, IncompleteSourceError) == is_short
    assert ("--allow-incomplete" in str(caught.value)) == is_short
    assert "--allow-incomplete" not in caught.value.args[0]
