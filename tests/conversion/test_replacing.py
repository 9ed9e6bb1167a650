"""The one rule for replacing a .qem: whatever is typed, no scan is lost."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from layouts import counts, edit, write_file, write_stem_companion
from numpy.testing import assert_equal
from qem_files import flip_bit
from systems import needs_symlinks

import qem_dask
from qem_dask import OutputError, QemWarning

MONDAY, TUESDAY = (poisson((4, 8, 6, 6), seed=seed) for seed in (1, 2))
ALMOST_MONDAY = MONDAY + (np.arange(MONDAY.size) == 7 * 36).reshape(MONDAY.shape)
OTHER_SCANS = {
    "counts": TUESDAY,
    "one count": ALMOST_MONDAY,
    "frames": MONDAY[:3],
    "detector": MONDAY[..., :5],
    "type": MONDAY.astype("u4"),
}
FROZEN = Path(__file__).parents[1] / "format/frozen"
WRITERS = {
    "convert": lambda master, out: qem_dask.convert(master, out, overwrite=True),
    "folder": lambda master, out: qem_dask.convert(master.parent, out.parent, overwrite=True),
    "array": lambda master, out: qem_dask.convert(TUESDAY, out, overwrite=True),
    "export": lambda master, out: qem_dask.export(qem_dask.convert(master).output, out, overwrite=True),
    "save": lambda master, out: qem_dask.load(master).save(out, overwrite=True),
    "graph": lambda master, out: qem_dask.conversion_graph(master, out, overwrite=True).compute(),
}


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "microscope", MONDAY)


@pytest.fixture
def copy(master, tmp_path):
    """Monday's, in the archive."""
    return qem_dask.convert(master, f"{tmp_path}/archive/", parity=True).output


def record_again(master, data):
    shutil.rmtree(master.parent)
    return write_acquisition(master.parent, data)


def scans_in(folder):
    return {path.name: qem_dask.open(path)[...] for path in folder.glob("*.qem")}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_moves_an_only_copy_aside_with_its_parity(master, copy, writer):
    record_again(master, TUESDAY)
    with pytest.warns(QemWarning, match=r"scan~2\.qem"):
        WRITERS[writer](master, copy)
    assert_equal(scans_in(copy.parent), {"scan.qem": TUESDAY, "scan~2.qem": MONDAY})
    assert [each.protected for each in qem_dask.validate(copy.parent).reports] == [True, True]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", OTHER_SCANS)
def test_a_new_scan_under_a_used_name_is_kept_beside_the_old_and_found_again(master, copy, kind, overwrite):
    record_again(master, data := OTHER_SCANS[kind])
    (report,) = qem_dask.convert(master.parent, copy.parent, overwrite=overwrite, verify=True).reports
    new, old = ("scan.qem", "scan~2.qem") if overwrite else ("scan~2.qem", "scan.qem")
    assert (report.output.name, report.verified) == (new, True)
    moved = master.parent.rename(master.parent.with_name("moved"))
    for _ in range(2):
        (again,) = qem_dask.convert(moved, copy.parent).reports
        assert (again.status, again.output) == ("existing", report.output)
    assert_equal(scans_in(copy.parent), {old: MONDAY, new: data})


def test_a_name_that_is_used_every_night(master, tmp_path):
    for night in range(4):
        if night:
            record_again(master, MONDAY + night)
        (report,) = qem_dask.convert(master.parent, tmp_path / "out", delete_source=True, patience=0).reports
        assert report.deleted
    names = ["scan.qem", "scan~2.qem", "scan~3.qem", "scan~4.qem"]
    assert_equal(scans_in(tmp_path / "out"), {name: MONDAY + night for night, name in enumerate(names)})


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("place", ["master", "shard", "one file"])
def test_two_blank_scans_whose_other_data_differ_both_survive(tmp_path, place, overwrite):
    raw, out, blank = tmp_path / "raw", tmp_path / "out", np.zeros_like(MONDAY)
    for night in range(2):
        shutil.rmtree(raw, ignore_errors=True)
        raw.mkdir()
        if place == "one file":
            write_file(source := raw / "scan.h5", {"frames": blank, "current": np.full(9, night)})
        else:
            source = write_acquisition(raw, blank)
            edit(source if place == "master" else shard_of(source, 1), {"current": np.full(9, night)})
        assert qem_dask.convert([source], out, overwrite=overwrite).reports[0].complete
    assert names_in(out) == ["scan.qem", "scan~2.qem"]


@pytest.mark.parametrize(
    "options", [{}, {"codec": "compact"}, {"scan_shape": "8x4"}, {"voltage_kv": 80}, {"mask": np.eye(6)}]
)
def test_a_new_file_that_loses_nothing_replaces_the_old(master, copy, options):
    assert qem_dask.convert(master, copy, overwrite=True, **options).moved_aside is None
    assert names_in(copy.parent) == ["scan.qem", "scan.qem.parity"]


@pytest.mark.parametrize("kind", ["hdf5", "npy", "zarr"])
def test_a_second_conversion_of_another_format_replaces_the_first(tmp_path, kind):
    source = tmp_path / f"scan.{kind}"
    if kind == "hdf5":
        write_file(source, {"frames": MONDAY, "current": np.arange(9)})
    else:
        qem_dask.export(qem_dask.convert(MONDAY, tmp_path / "array.qem").output, source)
    for _ in range(2):
        assert qem_dask.convert(source, tmp_path / "scan.qem", overwrite=True).moved_aside is None


def test_an_aborted_copy_gives_way_to_the_whole_scan(tmp_path):
    master = write_acquisition(tmp_path / "raw", MONDAY, 8)
    late = shard_of(master, 4).rename(tmp_path / "late")
    qem_dask.convert(master.parent, tmp_path / "out", allow_incomplete=True)
    late.rename(shard_of(master, 4))
    assert qem_dask.convert(master.parent, tmp_path / "out").reports[0].complete
    assert_equal(scans_in(tmp_path / "out"), {"scan.qem": MONDAY})


@pytest.mark.parametrize("given", [{"voltage_kv": 80}, {"mask": np.eye(6)}, {"scan_shape": "2x16"}])
def test_unasked_nothing_replaces_what_a_person_gave(master, tmp_path, given):
    first = qem_dask.convert(master, f"{tmp_path}/out/", **given).output
    before = first.read_bytes()
    write_stem_companion(master, 4, 8)
    assert qem_dask.convert(master.parent, first.parent).reports[0].complete
    assert first.read_bytes() == before


@pytest.mark.parametrize("origin", ["array", "derived"])
def test_what_can_be_made_again_is_replaced_unless_it_was_amended(master, tmp_path, origin):
    def write(number):
        if origin == "array":
            return qem_dask.convert(MONDAY + number, out, overwrite=True)
        return qem_dask.open(master).derive(crop=np.s_[number:]).save(out, overwrite=True)

    (folder := tmp_path / "out").mkdir()
    out = folder / "result.qem"
    write(1)
    write(2)
    assert names_in(folder) == ["result.qem"]
    qem_dask.amend(out, note="For the paper")
    write(3)
    assert qem_dask.info(folder / "result~2.qem")["notes"][0]["text"] == "For the paper"


def test_amendments_are_never_lost(master, copy):
    qem_dask.amend(copy, voltage_kv=80)
    aside = qem_dask.convert(master, copy, overwrite=True).moved_aside
    assert qem_dask.info(aside)["calibration"]["voltage_kv"] == 80


@pytest.mark.parametrize("damage", ["first bytes", "header", "body", "cut short"])
def test_a_damaged_copy_is_moved_aside_and_can_still_be_repaired(master, copy, damage):
    whole = copy.read_bytes()
    if damage == "cut short":
        os.truncate(copy, len(whole) - 10)
    else:
        flip_bit(copy, {"first bytes": 2, "header": 70, "body": -10}[damage])
    aside = qem_dask.convert(master, copy, overwrite=True, verify=True).moved_aside
    assert qem_dask.repair(aside).repaired
    assert (aside.read_bytes(), qem_dask.validate(copy).protected) == (whole, True)


@pytest.mark.parametrize("kept", [-10, 100])
def test_damage_to_an_earlier_scan_does_not_hold_up_a_new_one(master, copy, kept):
    copy.write_bytes(copy.read_bytes()[:kept])
    os.utime(copy, (0, time.time() - 1))
    record_again(master, TUESDAY)
    assert qem_dask.convert(master.parent, copy.parent).reports[0].output.name == "scan~2.qem"


@pytest.mark.parametrize("name", ["dectris-0.1.0.qem", "amended-0.2.0.qem"])
def test_the_files_of_earlier_releases_are_kept_too(master, copy, name):
    shutil.copyfile(FROZEN / name, copy)
    aside = qem_dask.convert(master, copy, overwrite=True).moved_aside
    assert aside.read_bytes() == (FROZEN / name).read_bytes()


def test_without_overwrite_one_acquisition_is_refused(master, copy):
    with pytest.raises(OutputError, match=r"scan\.qem.*--overwrite"):
        qem_dask.convert(record_again(master, TUESDAY), copy.parent)
    assert_equal(scans_in(copy.parent), {"scan.qem": MONDAY})


def test_no_other_format_replaces_a_qem_of_any_name(master, tmp_path):
    path = qem_dask.convert(master, tmp_path / "scan.png").output
    with pytest.raises(OutputError, match=r"scan\.png"):
        qem_dask.preview(master, path, overwrite=True)
    assert_equal(qem_dask.open(path)[...], MONDAY)


def test_folder_names_keep_the_nights_apart(tmp_path):
    monday, tuesday = write_acquisition(tmp_path / "monday/late", MONDAY), tmp_path / "tuesday"
    given = [monday.parents[1], write_acquisition(tuesday, TUESDAY)]
    assert not qem_dask.convert(given, tmp_path / "archive", keep_folder_names=True).failures
    for name, data in (("monday/late", MONDAY), ("tuesday", TUESDAY)):
        assert_equal(qem_dask.open(tmp_path / "archive" / name / "scan.qem")[...], data)


@pytest.mark.parametrize("way", ["two folders", "one folder", pytest.param("a link", marks=needs_symlinks)])
def test_two_nights_with_equal_names_sizes_and_times(tmp_path, way):
    for seed in range(2):
        folder = tmp_path / ("night" if way == "one folder" else f"night{seed}")
        shutil.rmtree(folder, ignore_errors=True)
        write_acquisition(folder, counts(2, 2, seed=seed), chunks=None)
        for path in folder.iterdir():
            os.utime(path, (1, 1))
        if way == "a link":
            (link := tmp_path / "latest").unlink(missing_ok=True)
            link.symlink_to(folder)
        qem_dask.convert(link if way == "a link" else folder, tmp_path / "out")
    expected = {"scan.qem": counts(2, 2, seed=0), "scan~2.qem": counts(2, 2, seed=1)}
    assert_equal(scans_in(tmp_path / "out"), expected)


def test_a_zarr_group_whose_arrays_are_named_like_chunks(tmp_path):
    group = pytest.importorskip("zarr").open_group(str(tmp_path / "mine.zarr"))
    group["0"] = counts(2)
    qem = qem_dask.convert(counts(2, 2), tmp_path / "a.qem").output
    with pytest.raises(qem_dask.OutputError, match=r"mine\.zarr"):
        qem_dask.export(qem, tmp_path / "mine.zarr", overwrite=True)
    assert_equal(group["0"][...], counts(2))
