"""In a folder, a given scan shape or order of axes goes only to the scans that record none."""

import numpy as np
import pytest
from acquisitions import write_acquisition
from detectors import write_hspy
from layouts import counts, flat, write_stem_companion
from qem_files import header_of

import qem_dask
from qem_dask import IncompleteSourceError, SourceError
from qem_dask.metadata.selection import Selection, recorded_selection
from qem_dask.sources import open_source
from qem_dask.sources.qem import open_header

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


def opened_as_in_folder(path, **flags):
    """For arrays that converting their folder would skip, since they do not say that they are scans."""
    source = open_source(path, Selection(only_if_unrecorded=True, **flags))
    return source.shape, source.scan_shape_from, source.axes_from, source.selection.get("axes")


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
    assert opened_as_in_folder(path, scan_shape=(4, 4)) == (SCAN.T.shape, "array", "assumed", None)
    assert opened_as_in_folder(path, scan_shape=(4, 4), axes="kx,ky,x,y") == (
        SCAN.shape,
        "array",
        "user",
        "kx,ky,x,y",
    )


def test_a_stack_takes_the_shape_and_not_axes_that_do_not_fit(tmp_path):
    found = opened_as_in_folder(saved(tmp_path, flat(SCAN)), scan_shape=(2, 8), axes="kx,ky,x,y")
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
    for with_order in (False, True):
        source = open_source(path, recorded_selection(open_header(copy), copy, with_order=with_order))
        assert (source.scan_shape_from, source.axes_from, source.warnings) == (origin, "assumed", [])


@pytest.mark.parametrize(("shape", "is_short"), [("4x8", True), ("2x4", False)])
def test_too_few_frames_have_their_own_type_and_keep_the_advice_apart(tmp_path, shape, is_short):
    with pytest.raises(SourceError) as caught:
        qem_dask.convert(saved(tmp_path, flat(SCAN)), scan_shape=shape)
    assert isinstance(caught.value, IncompleteSourceError) == is_short
    assert ("--allow-incomplete" in str(caught.value)) == is_short
    assert "--allow-incomplete" not in caught.value.args[0]
