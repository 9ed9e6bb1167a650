"""Two nights with equal scan names, and one archive."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from layouts import counts
from qem_files import flip_bit
from systems import literal, needs_symlinks

import qem_dask
from qem_dask import OutputError

MONDAY, TUESDAY = (poisson((4, 8, 6, 6), seed=seed) for seed in (1, 2))
ALMOST_MONDAY = MONDAY + (np.arange(MONDAY.size) == MONDAY.size - 1).reshape(MONDAY.shape)
FROZEN = Path(__file__).parents[1] / "format/frozen/standard-uint16.qem"


@pytest.fixture
def copy(tmp_path):
    """Monday's, in the archive."""
    master = write_acquisition(tmp_path / "monday", MONDAY)
    return qem_dask.convert(master, f"{tmp_path}/archive/").output


def refusal(folder, copy, **options):
    before = copy.read_bytes()
    (failure,) = qem_dask.convert(folder, copy.parent, **options).failures
    assert copy.read_bytes() == before
    assert ("--overwrite" in failure.error, "--keep-folder-names" in failure.error) == (False, True)
    return failure.error


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "data",
    [TUESDAY, ALMOST_MONDAY, MONDAY[:3], MONDAY[..., :5], MONDAY.astype("u4")],
    ids=["counts", "one count", "frames", "detector", "type"],
)
def test_another_nights_copy_is_named_and_never_replaced(tmp_path, copy, data, overwrite):
    shutil.rmtree(tmp_path / "monday")
    tuesday = write_acquisition(tmp_path / "tuesday", data).parent
    error = refusal(tuesday, copy, overwrite=overwrite)
    assert f"{copy} is the copy of {tmp_path / 'monday/scan_master.h5'}, and holds other counts" in error


def test_one_acquisition_is_told_whose_copy_is_in_its_way(tmp_path, copy):
    master = write_acquisition(tmp_path / "tuesday", TUESDAY)
    with pytest.raises(OutputError, match=f"is the copy of {literal(tmp_path / 'monday')}") as caught:
        qem_dask.convert(master, copy.parent)
    assert "--overwrite" not in str(caught.value)
    assert qem_dask.convert(master, copy.parent, keep_folder_names=True).output.parent.name == "tuesday"


@needs_symlinks
def test_a_link_that_now_leads_to_another_night_does_not_make_the_copy_that_nights(tmp_path):
    for name, data in (("monday", MONDAY), ("tuesday", TUESDAY)):
        write_acquisition(tmp_path / name, data)
    (latest := tmp_path / "latest").symlink_to("monday")
    (report,) = qem_dask.convert(latest, tmp_path / "archive").reports
    latest.unlink()
    latest.symlink_to("tuesday")
    assert "other counts" in refusal(tmp_path / "tuesday", report.output, overwrite=True)


def test_a_moved_source_replaces_its_own_copy_even_in_another_shape(tmp_path, copy):
    moved = (tmp_path / "monday").rename(tmp_path / "moved")
    assert qem_dask.convert(moved, copy.parent).reports[0].status == "existing"
    (failure,) = qem_dask.convert(moved, copy.parent, scan_shape=(8, 4)).failures
    assert "--overwrite replaces it" in failure.error
    assert not qem_dask.convert(moved, copy.parent, scan_shape=(8, 4), overwrite=True).failures
    assert np.array_equal(qem_dask.open(copy)[...], MONDAY.reshape(8, 4, 6, 6))


@pytest.mark.parametrize("damage", ["header", "body", "cut short"])
def test_a_damaged_copy_gives_way_only_to_its_own_source(tmp_path, copy, damage):
    if damage == "cut short":
        os.truncate(copy, copy.stat().st_size - 10)
    else:
        flip_bit(copy, 70 if damage == "header" else -10)
    tuesday = write_acquisition(tmp_path / "tuesday", TUESDAY).parent
    for overwrite in (False, True):
        assert f"is the copy of {tmp_path / 'monday'}" in refusal(tuesday, copy, overwrite=overwrite)
    assert qem_dask.convert(tmp_path / "monday", copy.parent, overwrite=True, verify=True).reports[0].verified


def test_a_released_file_that_names_no_source_gives_way_only_to_its_counts(tmp_path, copy):
    shutil.copyfile(FROZEN, copy)
    assert "other counts" in refusal(tmp_path / "monday", copy, overwrite=True)
    same = write_acquisition(tmp_path / "same", qem_dask.open(copy)[...]).parent
    assert not qem_dask.convert(same, copy.parent, overwrite=True).failures


def test_folder_names_keep_the_nights_apart(tmp_path):
    monday, tuesday = write_acquisition(tmp_path / "monday/late", MONDAY), tmp_path / "tuesday"
    given = [monday.parents[1], write_acquisition(tuesday, TUESDAY)]
    assert not qem_dask.convert(given, tmp_path / "archive", keep_folder_names=True).failures
    for name, data in (("monday/late", MONDAY), ("tuesday", TUESDAY)):
        assert np.array_equal(qem_dask.open(tmp_path / "archive" / name / "scan.qem")[...], data)


@needs_symlinks
def test_a_link_that_leads_to_another_night_now(tmp_path):
    for seed, night in enumerate(("monday", "tuesday")):
        write_acquisition(tmp_path / night, counts(2, 2, seed=seed))
        (latest := tmp_path / "latest").unlink(missing_ok=True)
        latest.symlink_to(night)
        batch = qem_dask.convert(latest, tmp_path / "archive", overwrite=True)
    assert f"is the copy of {tmp_path / 'monday'}" in batch.failures[0].error


def test_two_nights_with_equal_names_sizes_and_times(tmp_path):
    for seed, night in enumerate(("monday", "tuesday")):
        write_acquisition(tmp_path / night, counts(2, 2, seed=seed), chunks=None)
        for path in (tmp_path / night).iterdir():
            os.utime(path, (1, 1))
        batch = qem_dask.convert(tmp_path / night, tmp_path / "archive")
    assert f"is the copy of {tmp_path / 'monday'}" in batch.failures[0].error


def test_a_zarr_group_whose_arrays_are_named_like_chunks(tmp_path):
    group = pytest.importorskip("zarr").open_group(str(tmp_path / "mine.zarr"))
    group["0"] = counts(2)
    qem = qem_dask.convert(counts(2, 2), tmp_path / "a.qem").output
    with pytest.raises(qem_dask.OutputError, match="neither a file nor a Zarr array"):
        qem_dask.export(qem, tmp_path / "mine.zarr", overwrite=True)


def test_a_name_that_the_microscope_uses_again_is_first_advised_to_keep_both(tmp_path, copy):
    shutil.rmtree(tmp_path / "monday")
    (failure,) = qem_dask.convert(
        write_acquisition(tmp_path / "monday", TUESDAY).parent, copy.parent
    ).failures
    assert "may be an earlier scan's only copy" in failure.error.partition("--overwrite")[0]


def test_so_is_such_a_scan_that_is_converted_by_name(tmp_path, copy):
    with pytest.raises(OutputError, match=r"already exists\. Use --overwrite"):
        qem_dask.convert(tmp_path / "monday/scan_master.h5", copy.parent)
    shutil.rmtree(tmp_path / "monday")
    with pytest.raises(OutputError, match=r"may be an earlier scan's only copy.*--overwrite replaces it"):
        qem_dask.convert(write_acquisition(tmp_path / "monday", TUESDAY[:3]), copy.parent)
