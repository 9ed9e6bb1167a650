"""A source that holds several scans becomes a .qem for each, which are verified and complete together."""

import os
import shutil
import threading
from functools import partial
from pathlib import Path

import dask.array
import faults
import h5py
import numpy as np
import pytest
import zarr
from acquisitions import DETECTOR, SPECIFIC, names_in, shard_of, write_acquisition
from command_line import run, run_json
from detectors import write_dm, write_emd, write_hspy
from layouts import REGULAR, counts, edit, flat, write_file, write_nxem_companion, write_nxmx, write_virtual
from merlins import files_in, in_rows, records_of, write_recording
from messages import assert_names, messages_of, raises_naming, warns_naming
from qem_files import flip_bit, header_of
from systems import posix_only

import qem_dask

pytestmark = pytest.mark.slow

DATA = counts(3, 4, 5, detector=(6, 8))
AXES = {"axes": "time,y,x,ky,kx"}
DELETING = {"delete_source": True, "patience": 0}
PARTS = [f"scan_000{index}.qem" for index in range(3)]
HYPERSPY_AXES = [
    ("tilt", 2.5, "deg", True),
    *((name, 0.2, "nm", True) for name in "yx"),
    *((name, 0.5, "mrad", False) for name in ("ky", "kx")),
]


class Killed(BaseException):
    pass


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def npy(folder, data=DATA):
    np.save(folder / "scan.npy", data)
    return folder / "scan.npy"


def dectris(folder, data=DATA, repeats=3, **fields):
    """Shards of 14 frames, so that most hold the end of one scan and the start of the next."""
    master = write_acquisition(folder, flat(data), 14)
    step = {f"{REGULAR}/pixel_size_{axis}": 2e-11 for axis in "yx"}
    step |= {f"{key}@units": "m" for key in step}
    fields = {f"{REGULAR}/{key}": value for key, value in {"n_frames": repeats, **fields}.items()}
    write_nxem_companion(master, *data.shape[1:3], step | fields)
    return edit(master, {f"{DETECTOR}/frame_time": 1e-3})


def merlin(folder, exposures=250, **settings):
    settings = {"ScanY": 4, "ScanX": 5} | settings
    return write_recording(folder, "scan", records_of(flat(DATA), exposures), 25, **settings)


def store(folder):
    zarr.save_array(str(folder / "scan.zarr"), DATA)
    return folder / "scan.zarr"


def channels(folder):
    master = write_nxmx(folder, np.moveaxis(DATA.reshape(3, 20, 6, 8), 0, 1), 7, ("low", "mid", "high"))
    return edit(master, {"@scan_shape": [4, 5]})


def channels_in_files(folder, width=1):
    """Each of three channels is the first of the `width` in a file of its own."""
    master = edit(channels(folder), {"entry/data/data": None})
    parts = []
    for index, scan in enumerate(DATA):
        stored = np.stack([flat(scan) + extra for extra in range(width)], axis=1)
        path = write_file(folder / f"threshold_{index}.h5", {"frames": stored}, chunks=(1, 1, 6, 8))
        parts.append((np.s_[:, index], h5py.VirtualSource(path.name, "frames", stored.shape)[:, 0]))
    for shard in folder.glob("scan_data_*"):
        shard.unlink()
    return write_virtual(master, "entry/data/data", (20, 3, 6, 8), parts)


def scans_in_files(folder, rows_of_last=4):
    parts = []
    for index, rows in enumerate((4, 4, rows_of_last)):
        with h5py.File(folder / f"tilt_{index}.h5", "w") as file:
            stored = file.create_dataset("data", DATA.shape[1:], DATA.dtype, chunks=(1, 5, 6, 8))
            stored[:rows] = DATA[index, :rows]
        parts.append((index, h5py.VirtualSource(f"tilt_{index}.h5", "data", DATA.shape[1:])))
    return write_virtual(folder / "scan.h5", "data", DATA.shape, parts)


def assert_holds(paths, data=DATA):
    assert np.array_equal([scan[...] for scan in qem_dask.open(list(paths))], data)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


SOURCES = {
    "npy": (npy, AXES, True),
    "Fortran npy": (lambda folder: npy(folder, np.asfortranarray(DATA)), AXES, True),
    "series last": (
        lambda folder: npy(folder, np.moveaxis(DATA, 0, 4).copy()),
        {"axes": "y,x,ky,kx,tilt"},
        True,
    ),
    "stack": (lambda folder: npy(folder, flat(DATA)), {"scan_shape": "4x5", "axes": "frame,ky,kx"}, True),
    "Gatan": (lambda folder: write_dm(folder / "scan.dm4", DATA), AXES, True),
    "Merlin": (merlin, {}, True),
    "Zarr": (store, AXES, True),
    "HyperSpy": (
        lambda folder: write_hspy(folder / "scan.hspy", DATA, HYPERSPY_AXES, chunks=True),
        {},
        False,
    ),
    "Dectris": (dectris, {}, False),
    "channels": (channels, {}, False),
    "channels in files of their own": (channels_in_files, {}, False),
    "scans in files of their own": (scans_in_files, AXES, False),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_series_is_converted_deleted_and_restored(raw, out, tmp_path, kind):
    write, options, is_byte_for_byte = SOURCES[kind]
    source = write(raw)
    before = contents(raw)
    report = qem_dask.convert(source, out, **options, **DELETING)
    assert (report.verified, report.complete, report.not_deleted) == (True, True, None)
    assert report.counts_compared == DATA.size
    assert [path.name for path in report.outputs] == PARTS
    assert names_in(raw) == []
    assert_holds(report.outputs)

    restored = qem_dask.restore(out / PARTS[1], tmp_path / "back")
    assert (restored.verified, restored.lacks) == (True, ())
    after = contents(tmp_path / "back")
    assert after == before if is_byte_for_byte else after.keys() == before.keys()
    verdict = qem_dask.verify(out, restored.output, via_hdf5=True)
    assert (verdict.verified, verdict.complete, len(verdict.parts)) == (True, True, 3)


@pytest.mark.parametrize("wrap", [np.asarray, dask.array.from_array, zarr.array])
def test_an_array_gives_a_series(out, wrap):
    report = qem_dask.convert(wrap(DATA), out / "scan.qem", verify=True)
    assert (report.verified, report.complete, names_in(out)) == (True, True, PARTS)
    assert qem_dask.verify(out / "scan.qem", DATA).counts_compared == DATA.size
    assert qem_dask.verify(out / PARTS[2], DATA[2]).verified
    with pytest.raises(qem_dask.MismatchError):
        qem_dask.verify(out / PARTS[0], np.concatenate([DATA[:2], DATA[:1]]))
    with pytest.raises(qem_dask.OutputError):
        qem_dask.convert(DATA[::-1], out / "scan.qem")
    assert_holds([out])


def test_each_part_has_the_calibration_its_place_and_its_time_or_angle(raw, out):
    qem_dask.convert(dectris(raw), out)
    facts = qem_dask.info(out / PARTS[2])
    assert facts["calibration"]["scan_sampling_a"] == pytest.approx([0.2, 0.2])
    assert [facts["series"][key] for key in ("index", "count", "value", "unit")] == [2, 3, 0.04, "s"]
    assert_names(run("info", out / PARTS[2]).stdout, "0.04 s")
    assert qem_dask.open(merlin(raw)).coordinates == pytest.approx([0, 0.005, 0.01], abs=1e-6)

    tilts = write_hspy(raw / "tilts.hspy", DATA, HYPERSPY_AXES)
    edit(tilts, {"Experiments/scan/axis-0@offset": -5.0})
    series = qem_dask.load(list(qem_dask.convert(tilts).outputs))
    assert series.coordinates.tolist() == [-5, -2.5, 0]
    assert series[2].calibration.detector_sampling_mrad == (0.5, 0.5)


def test_uneven_angles_are_kept(out):
    xarray = pytest.importorskip("xarray")
    tilts = ("tilt", [0, 3.0, -3], {"units": "deg"})
    array = xarray.DataArray(DATA, {"tilt": tilts}, ("tilt", "y", "x", "ky", "kx"))
    qem_dask.convert(array, out / "scan.qem")
    assert qem_dask.open(out).coordinates.tolist() == [0, 3, -3]


def test_a_source_with_several_scans_opens_as_a_series_and_a_part_as_a_scan(raw, out):
    master = dectris(raw)
    qem_dask.convert(master, out)
    for series in (qem_dask.open(master), qem_dask.load(master), qem_dask.load(out)):
        assert np.array_equal(series.virtual_image(np.ones((6, 8), bool)), DATA.sum(axis=(3, 4)))
    for scan in (qem_dask.open(out / PARTS[1]), qem_dask.open(master, channel=1)):
        assert np.array_equal(scan[...], DATA[1])
    for given, name in ((master, "source.png"), (out, "folder.png"), (out / PARTS[0], "first.png")):
        qem_dask.preview(given, raw / name)
    assert (raw / "folder.png").read_bytes() == (raw / "first.png").read_bytes()


def test_each_scan_of_a_series_is_exported(raw, out, tmp_path):
    source = npy(raw)
    before = files_in(raw)
    qem_dask.convert(source, out)
    for given, name in ((source, "a.npy"), (out, "b.npy")):
        report = qem_dask.export(given, tmp_path / name, crop=np.s_[:2], verify=True)
        assert np.array_equal([np.load(file) for file in report.files], DATA[:, :2])
        assert (report.scans, report.verified, report.counts_compared) == (3, True, DATA[:, :2].size)
    (tmp_path / "small").mkdir()
    report = qem_dask.export(out, tmp_path / "small" / "scan.qem", codec="compact")
    assert [file.name for file in report.files] == PARTS
    assert len(qem_dask.restore(tmp_path / "small", tmp_path / "back").reports) == 1
    assert files_in(tmp_path / "back") == before


@pytest.mark.parametrize("write", [npy, dectris, merlin])
def test_channel_picks_one_scan_which_is_never_complete(raw, out, write):
    source = write(raw)
    report = qem_dask.convert(source, out, channel=1, **DELETING)
    assert (report.output.name, report.verified, report.complete) == ("scan.qem", True, False)
    assert not report.deleted
    assert_holds([report.output], DATA[1:2])
    assert qem_dask.info(report.output)["series"]["index"] == 1
    with pytest.raises(qem_dask.QemError):
        qem_dask.restore(report.output, out / "back")
    (later,) = qem_dask.convert(raw, out).reports
    assert (later.complete, len(later.parts)) == (True, 3)


def test_channels_of_repeated_scans_are_one_series(raw, out):
    data = counts(3, 4, 5, 2)
    master = write_nxmx(raw, data.reshape(60, 2, 6, 8), 14, ("low", "high"))
    report = qem_dask.convert(master, out, scan_shape="4x5", verify=True)
    assert report.complete
    assert_holds(report.outputs, np.moveaxis(data, 3, 0).reshape(6, 4, 5, 6, 8))
    assert np.array_equal(qem_dask.open(master, scan_shape="4x5", channel="high/2")[...], data[2, :, :, 1])
    (restored,) = qem_dask.restore(out, out / "back").reports
    with h5py.File(restored.output) as file:
        assert np.array_equal(file["entry/data/data"], data.reshape(60, 2, 6, 8))


def test_repeated_serpentine_scans_are_each_put_in_raster_order(raw, out):
    recorded = DATA.copy()
    recorded[:, 1::2] = DATA[:, 1::2, ::-1]
    master = dectris(raw, recorded, scan_pattern="serpentine")
    assert_holds(qem_dask.convert(master, out, via_hdf5=True).outputs)
    assert qem_dask.restore(out, out / "back").reports[0].verified
    exported = qem_dask.export(out / PARTS[1], raw / "one_master.h5").output
    assert np.array_equal(qem_dask.open(exported)[...], DATA[1])
    assert qem_dask.verify(out / PARTS[1], exported).verified
    with pytest.warns(qem_dask.QemWarning):
        joined = qem_dask.convert(master, scan_shape="12x5", via_hdf5=True)
    assert_holds([joined.output], recorded.reshape(1, 12, 5, 6, 8))


def test_a_repeated_serpentine_scan_with_an_odd_number_of_rows_is_refused(raw):
    with raises_naming(qem_dask.SourceError, "scan_em_metadata.h5", "--scan-shape"):
        qem_dask.convert(dectris(raw, DATA.reshape(3, 5, 4, 6, 8), scan_pattern="serpentine"))


def test_a_recorded_scan_is_cut_only_between_its_rows_and_keeps_its_calibration(raw):
    master = dectris(raw, DATA.reshape(1, 12, 5, 6, 8), repeats=1)
    with raises_naming(qem_dask.SourceError, "5x4", 60):
        qem_dask.convert(master, scan_shape="5x4")
    report = qem_dask.convert(master, scan_shape="4x5", verify=True)
    assert_holds(report.outputs)
    assert all("scan_sampling_a" in part.calibration for part in report.parts)


def test_each_repeat_has_its_own_flyback_frames(raw, out):
    with pytest.warns(qem_dask.QemWarning):
        report = qem_dask.convert(merlin(raw, in_rows(*[5] * 12), ScanX=4), out, verify=True)
    assert_holds(report.outputs)
    images = qem_dask.open(out).center_of_mass()
    assert np.isnan(images[..., 4]).all()
    assert not np.isnan(images[..., :4]).any()


def test_several_frames_at_each_position_are_no_series(raw):
    master = edit(write_acquisition(raw, flat(DATA)), {f"{SPECIFIC}/nimages": 3, f"{SPECIFIC}/ntrigger": 20})
    hdr = merlin(raw / "merlin", **{"Frames per Trigger (Number)": 3})
    for source, options in ((master, {"scan_shape": "4x5"}), (hdr, {})):
        with raises_naming(qem_dask.SourceError, "--scan-shape"):
            qem_dask.convert(source, **options)


@pytest.mark.parametrize("frames", [20, 40, 50])
def test_an_aborted_series_is_refused_and_never_complete(raw, out, frames):
    master = write_acquisition(raw, flat(DATA)[:frames], 14)
    write_nxem_companion(master, 4, 5, {f"{REGULAR}/n_frames": 3})
    with pytest.raises(qem_dask.IncompleteSourceError):
        qem_dask.convert(master, out)
    report = qem_dask.convert(master, out, allow_incomplete=True, **DELETING)
    assert (report.verified, report.complete, report.deleted) == (True, False, ())
    kept = [flat(scan[...]) for scan in qem_dask.open(list(report.outputs))]
    assert np.array_equal(np.concatenate(kept), flat(DATA)[:frames])
    assert qem_dask.verify(report.output, master).verified


@pytest.mark.parametrize("exposures", [250, in_rows(*[5] * 4)])
def test_the_first_scan_of_a_merlin_series_is_not_all_of_it(raw, exposures):
    records = records_of(flat(DATA[0]), exposures)
    with raises_naming(qem_dask.IncompleteSourceError, 20, 60):
        qem_dask.convert(write_recording(raw, "scan", records, planned=60, ScanY=4, ScanX=5))


def test_a_store_that_lacks_a_scan_is_refused(raw, out):
    stored = zarr.open_array(
        str(raw / "scan.zarr"), mode="w", shape=DATA.shape, chunks=DATA[:1].shape, dtype="u2"
    )
    stored[:2] = DATA[:2]
    with raises_naming(qem_dask.IncompleteSourceError, "scan 2", "0-19"):
        qem_dask.convert(raw / "scan.zarr", out, **AXES, **DELETING)
    assert (names_in(raw), names_in(out)) == (["scan.zarr"], [])


def test_a_series_whose_last_scan_was_never_written_is_refused(raw, out):
    with h5py.File(raw / "scan.h5", "w") as file:
        file.create_dataset("data", DATA.shape, DATA.dtype, chunks=(1, 1, 5, 6, 8))[:2] = DATA[:2]
    with pytest.raises(qem_dask.IncompleteSourceError):
        qem_dask.convert(raw / "scan.h5", out, **AXES, **DELETING)
    assert (names_in(raw), names_in(out)) == (["scan.h5"], [])
    assert np.array_equal(qem_dask.open(raw / "scan.h5", channel=1)[...], DATA[1])


def test_a_series_is_not_complete_if_its_source_holds_more(raw, out):
    source = write_file(raw / "scan.h5", {"series": DATA, "more": counts(2, 2)})
    report = qem_dask.convert(source, out, **AXES, **DELETING)
    assert (report.verified, report.complete, report.must_keep) == (True, False, (source,))
    assert not qem_dask.info(out / PARTS[1])["complete"]


def test_a_missing_part_is_named_and_converted_again(raw, out):
    source = npy(raw)
    qem_dask.convert(source, out, verify=True)
    assert all(facts["complete"] for facts in qem_dask.catalog(out).files)
    (out / PARTS[1]).unlink()
    assert not any(facts["complete"] for facts in qem_dask.catalog(out).files)
    for words, status in (
        (["info", out / PARTS[0]], 0),
        (["catalog", out], 0),
        (["verify", out / PARTS[2], source], 1),
        (["restore", out, out / "back"], 1),
    ):
        assert_names(run(*words, status=status).output, PARTS[1])
    with raises_naming(qem_dask.IncompleteSourceError, PARTS[1]):
        qem_dask.open(out)
    with warns_naming(qem_dask.QemWarning, PARTS[1]):
        qem_dask.load(sorted(out.glob("*.qem")))
    report = run_json("convert", source, "--out", out, "--verify")
    assert [part["status"] for part in report["parts"]] == ["existing", "converted", "existing"]
    assert (report["verified"], report["complete"]) == (True, True)


def test_a_part_of_another_source_is_never_taken_for_one(raw, out, tmp_path):
    source = npy(raw)
    qem_dask.convert(source, out)
    stamp = source.stat().st_mtime_ns
    other = DATA.copy()
    other[1] += 1
    os.utime(npy(raw, other), ns=(stamp, stamp))  # the same name, place, size and time
    qem_dask.convert(source, f"{tmp_path}/other/")
    shutil.copy(tmp_path / "other" / PARTS[1], out)
    assert qem_dask.info(out / PARTS[0])["series"]["missing"] == [PARTS[1]]
    with raises_naming(qem_dask.IncompleteSourceError, PARTS[1]):
        qem_dask.restore(out / PARTS[0], tmp_path / "back")


def test_parts_may_be_renamed_swapped_amended_and_encoded_again(raw, out, tmp_path):
    source = npy(raw)
    before = files_in(raw)
    qem_dask.convert(source, out, **AXES)
    (out / PARTS[0]).rename(out / "start.qem")
    (out / PARTS[2]).rename(out / PARTS[0])
    qem_dask.amend(out / PARTS[0], scan_shape="5x4", mask=np.eye(6, 8), note="Drifted")
    qem_dask.export(out / PARTS[1], out / "middle.qem", codec="compact")
    (out / PARTS[1]).unlink()
    qem_dask.export(out / "middle.qem", out / "binned.qem", bin=2)  # which is no part
    report = qem_dask.convert(source, out, **DELETING)
    assert [path.name for path in report.outputs] == ["start.qem", "middle.qem", PARTS[0]]
    assert (report.status, names_in(raw)) == ("existing", [])
    qem_dask.restore(out / "middle.qem", tmp_path / "back")
    assert files_in(tmp_path / "back") == before


def test_a_damaged_part_keeps_the_source(raw, out):
    source = npy(raw)
    qem_dask.convert(source, out, verify=True, **AXES)
    flip_bit(out / PARTS[2], (out / PARTS[2]).stat().st_size - 20)
    with raises_naming(qem_dask.DamagedFileError, PARTS[2]):
        qem_dask.convert(source, out, **DELETING)
    assert source.exists()


def test_an_interrupted_series_resumes(raw, out, monkeypatch):
    master = dectris(raw)
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "publish", faults.interrupt, skipped=2)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(master, out, **DELETING)
    assert master.exists()
    report = qem_dask.convert(master, out, **DELETING)
    assert sorted(part.status for part in report.parts) == ["converted", "existing", "existing"]
    assert (report.verified, names_in(raw)) == (True, [])


@pytest.mark.parametrize("is_folder", [False, True])
def test_an_interrupted_deletion_is_finished_only_with_every_part(raw, out, monkeypatch, is_folder):
    master, unlink = dectris(raw), Path.unlink
    given = raw if is_folder else master

    def die_at_the_second_shard(path, **options):
        if path == shard_of(master, 2):
            raise Killed
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Path, "unlink", die_at_the_second_shard)
        qem_dask.convert(given, out, **DELETING)
    left = names_in(raw)
    (out / PARTS[2]).rename(out / "aside")
    words = ["convert", given, "--out", out, "--delete-source", "--patience", 0]
    assert_names(run(*words, status=1).stdout, PARTS[2])
    assert names_in(raw) == left
    (out / "aside").rename(out / PARTS[2])
    run(*words)
    assert names_in(raw) == []
    run(*words)
    assert_holds([out])


def test_a_second_folder_run_needs_no_flags_and_finds_a_moved_source(raw, out):
    write_acquisition(raw, flat(DATA), 14)
    qem_dask.convert(raw, out, scan_shape="4x5")
    (again,) = qem_dask.convert(raw, out).reports
    assert (again.status, again.complete, again.counts_compared) == ("existing", True, 0)
    (moved,) = qem_dask.convert(raw.rename(raw.with_name("moved")), out, **DELETING).reports
    assert (moved.status, moved.verified) == ("existing", True)
    assert_holds([out])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_name_that_is_used_again_loses_neither_series(raw, out, tmp_path, overwrite):
    other = DATA.copy()
    other[2] += 1  # so the first parts are equal
    for data in (DATA, other):
        npy(raw, data)
        assert qem_dask.convert(raw, out, overwrite=overwrite, **AXES, **DELETING).reports[0].deleted
    firsts = sorted(out.glob("*_0000*.qem"))
    restored = [np.load(qem_dask.restore(each, tmp_path / each.name).output) for each in firsts]
    assert np.array_equal(restored, [other, DATA] if overwrite else [DATA, other])


def test_a_new_series_does_not_take_the_choices_of_one_that_begins_alike(raw, out):
    npy(raw)
    qem_dask.convert(raw, out, mask=np.eye(6, 8))
    npy(raw, DATA[[0, 2, 1]])
    (report,) = qem_dask.convert(raw, out).reports
    assert (report.output.name, qem_dask.info(report.output)["flagged_pixels"]) == ("scan~2_0000.qem", 0)
    (again,) = qem_dask.convert(raw, out).reports
    assert (again.status, again.outputs) == ("existing", report.outputs)


def test_a_folder_run_adds_a_missing_part_with_the_choices_of_the_others(raw, out):
    write_acquisition(raw, flat(DATA), 14)
    qem_dask.convert(raw, out, scan_shape="4x5", mask=np.eye(6, 8))
    (out / PARTS[2]).unlink()
    assert qem_dask.convert(raw, out, verify=True).reports[0].verified
    assert qem_dask.info(out / PARTS[2])["flagged_pixels"] == qem_dask.info(out / PARTS[0])["flagged_pixels"]
    assert_holds([out])


def test_overwrite_replaces_the_parts_of_the_same_series(raw, out):
    source = npy(raw)
    qem_dask.convert(source, out)
    report = qem_dask.convert(source, out, codec="compact", overwrite=True)
    assert (report.status, names_in(out)) == ("converted", PARTS)


def test_a_dry_run_gives_the_size_of_the_series(raw, out):
    master = dectris(raw)
    dry = qem_dask.convert(master, out, dry=True)
    assert names_in(out) == []
    qem_dask.convert(master, out)
    assert dry.output_bytes == sum(path.stat().st_size for path in out.iterdir())
    assert dry.source_bytes == sum(path.stat().st_size for path in raw.iterdir())


def test_a_watch_converts_a_series(raw, out):
    dectris(raw)
    done, outcomes = threading.Event(), []

    def log(outcome):
        outcomes.append(outcome)
        done.set()

    qem_dask.watch(raw, out, settle=0.01, patience=0.01, log=log, stop=done, delete_source=True)
    assert [(each.verified, each.complete, len(each.parts)) for each in outcomes] == [(True, True, 3)]
    assert names_in(raw) == []


def test_a_part_is_added_only_if_it_is_like_the_others_and_takes_their_calibration(raw, out):
    master = write_acquisition(raw, flat(DATA), 14)
    given = {"voltage_kv": 80, "scan_sampling_a": (0.2, 0.3), "rotation_deg": 12}
    before = qem_dask.convert(master, out, scan_shape="4x5", **given).calibration
    qem_dask.amend(out / PARTS[0], semiangle_mrad=7)  # of this scan alone
    (out / PARTS[1]).unlink()
    for other in ({"scan_shape": "5x4"}, {"scan_shape": "4x5", "mask": np.eye(6, 8)}):
        with pytest.raises(qem_dask.MismatchError):
            qem_dask.convert(master, out, **other)
        assert not (out / PARTS[1]).exists()
    qem_dask.convert(raw, out)
    assert qem_dask.info(out / PARTS[1])["calibration"] == before


def test_a_scan_that_is_named_like_a_part_keeps_its_name(raw, out):
    npy(raw)
    for index in (0, 1):
        np.save(raw / f"scan_000{index}.npy", DATA[index] + 1)
    for status in ("converted", "existing"):
        batch = qem_dask.convert(raw, out)
        assert [each.status for each in batch.reports] == [status] * 3
    assert_holds([out / PARTS[0], out / PARTS[1]], DATA[:2] + 1)
    assert_holds(batch.reports[0].outputs)


@pytest.mark.parametrize("noisy", [1, 3])
def test_skip_larger_judges_the_whole_series(raw, out, noisy, recwarn):
    data = counts(3, 16, 16, detector=(16, 16)).astype(np.uint8)
    data[:noisy] = np.random.default_rng(0).integers(0, 255, data[:noisy].shape)
    report = qem_dask.convert(npy(raw, data), out, skip_larger=True, verify=True)
    warnings = messages_of(recwarn, qem_dask.QemWarning)
    assert (report.complete, report.verified, len(warnings)) == (noisy == 1, noisy == 1, noisy == 3)
    assert names_in(out) == (PARTS if noisy == 1 else [])


def test_the_first_time_or_angle_need_not_be_zero(raw):
    steps = [(2.5, "deg", 4.0), *((step, unit, 0.0) for _, step, unit, _ in HYPERSPY_AXES[1:])]
    assert qem_dask.open(write_dm(raw / "scan.dm4", DATA, steps)).coordinates.tolist() == [-10, -7.5, -5]

    group = zarr.open_group(str(raw / "scan.zarr"), mode="w")
    group["array0"] = DATA
    axes = [dict(zip(("label", "sampling", "units"), axis, strict=False)) for axis in HYPERSPY_AXES]
    axes[0]["offset"] = -10
    group.attrs["metadata0"] = {"axes": {f"axis_{index}": axis for index, axis in enumerate(axes)}}
    assert qem_dask.open(raw / "scan.zarr").coordinates.tolist() == [-10, -7.5, -5]

    axes = [("Rotation", 2.5, "deg"), *((name, 1, "pixels") for name in ("Rx", "Ry", "Qx", "Qy"))]
    emd = write_emd(raw / "scan.emd", DATA, axes, first=0)
    edit(emd, {"signals/calibration@R_pixel_size": 0.3, "signals/calibration@R_pixel_units": "A"})
    assert qem_dask.open(emd).coordinates.tolist() == [1, 3.5, 6]


def test_an_axis_that_hyperspy_leaves_undefined_gives_no_times(raw):
    source = write_hspy(raw / "scan.hspy", DATA, [("_None_", 1.0, "_None_", True), *HYPERSPY_AXES[1:]])
    assert [qem_dask.info(source)["series"][key] for key in ("axis", "value", "unit")] == ["", None, ""]


def test_a_focal_series_is_cut_along_its_defocus(raw, out):
    stored = np.moveaxis(DATA, 0, 2).copy()
    for name in ("defocus", "z"):
        axes = [*HYPERSPY_AXES[1:3], (name, 5, "nm", True), *HYPERSPY_AXES[3:]]
        series = qem_dask.open(write_hspy(raw / f"{name}.hspy", stored, axes))
        assert np.array_equal([scan[...] for scan in series], DATA)
        assert series.coordinates.tolist() == [0, 5, 10]
    axes = [*[("", 5, "nm", True)] * 3, *HYPERSPY_AXES[3:]]
    report = qem_dask.convert(write_hspy(raw / "unnamed.hspy", stored, axes), out, **DELETING)
    assert (report.axes_from, report.deleted) == ("assumed", ())


@pytest.mark.parametrize("width", [2, 3])
def test_channels_are_not_complete_if_their_files_hold_more(raw, out, width):
    report = qem_dask.convert(channels_in_files(raw, width), out, **DELETING)
    assert (report.verified, report.complete, report.deleted) == (True, False, ())


def test_a_series_whose_last_file_is_half_written_is_refused(raw, out):
    master = scans_in_files(raw, rows_of_last=2)
    with raises_naming(qem_dask.IncompleteSourceError, "tilt_2.h5"):
        qem_dask.convert(master, out, **AXES, **DELETING)
    assert np.array_equal(qem_dask.open(master, channel=1)[...], DATA[1])


def test_a_series_is_not_verified_by_one_scan(raw, out):
    source = npy(raw)
    qem_dask.convert(source, out)
    for other, options in ((DATA[0], {}), (out / PARTS[0], {}), (source, {"channel": 0})):
        with raises_naming(qem_dask.UsageError, PARTS[0]):
            qem_dask.verify(out, other, **options)


def test_the_shape_for_a_folder_does_not_cut_up_a_larger_scan(raw, out):
    rows, columns = np.mgrid[:32, :32]
    image = 50 + 40 * np.exp(-((rows - 12) ** 2 + (columns - 9) ** 2) / 90) + rows + columns
    frames = np.random.default_rng(0).poisson(image.reshape(-1, 1, 1) * np.ones((6, 8))).astype(np.uint16)
    master = write_acquisition(raw, frames, 1024)
    (failure,) = qem_dask.convert(raw, out, scan_shape="16x16").failures
    assert_names(failure.error, "32x32", "16x16")
    assert len(qem_dask.convert(master, out, scan_shape="16x16").parts) == 4


@pytest.mark.parametrize("scans", [2, 4])
def test_a_series_that_may_be_one_larger_scan_is_deleted_only_on_its_own(raw, out, scans):
    master = write_acquisition(raw, flat(counts(scans, 3, 3)), 36)
    for given in ("3x3", None):  # the second run takes the shape from the copy
        (report,) = qem_dask.convert(raw, out, scan_shape=given, **DELETING).reports
        assert (report.complete, report.deleted) == (True, ())
        assert_names(report.not_deleted, 9 * scans, "--scan-shape 3x3")
    assert qem_dask.convert(master, out, scan_shape="3x3", **DELETING).deleted


def test_a_scan_whose_counts_belie_the_shape_for_its_folder_is_not_deleted(raw, out):
    rows, columns = np.mgrid[:16, :64]
    image = 50 + 40 * np.exp(-((rows - 8) ** 2 + (columns - 9) ** 2) / 90) + rows + columns
    frames = np.random.default_rng(0).poisson(image.reshape(-1, 1, 1) * np.ones((6, 8))).astype(np.uint16)
    write_acquisition(raw, frames, 1024)
    (report,) = qem_dask.convert(raw, out, scan_shape="32x32", **DELETING).reports
    assert_names(report.not_deleted, "--scan-shape 32x32")
    qem_dask.amend(report.output, scan_shape="16x64")
    assert qem_dask.convert(raw, out, **DELETING).reports[0].deleted


def chunked_store(folder, scans=3, is_stack=False):
    """Each chunk is one scan row, and its file is named after the scan or the row."""
    data = counts(scans, 4, 5, detector=(6, 8))
    stored, chunks = (flat(data), (5, 6, 8)) if is_stack else (data, (1, 1, 5, 6, 8))
    array = zarr.open_array(
        str(folder / "scan.zarr"), mode="w", shape=stored.shape, chunks=chunks, dtype=data.dtype
    )
    array[...] = stored
    return folder / "scan.zarr", {"scan_shape": "4x5", "axes": "frame,ky,kx"} if is_stack else AXES


def looks_at_files(folder, scans, write):
    """Count how often each command asks for the status of a source's files, or lists its folders."""
    (folder / "raw").mkdir(parents=True)
    source, options = write(folder / "raw", scans)
    commands = [
        lambda: qem_dask.convert(source, folder / "scan.qem", verify=True, **options),
        lambda: qem_dask.convert(source, folder / "scan.qem", **options),
        lambda: qem_dask.verify(folder / PARTS[0], source),
        lambda: qem_dask.restore(folder / PARTS[0], folder / "back"),
        lambda: qem_dask.convert(source, folder / "scan.qem", **options, **DELETING),
    ]
    looks, totals = [], []

    def noted(original):
        return lambda path=".", *rest, **named: looks.append(path) or original(path, *rest, **named)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat", "scandir"):
            patch.setattr(os, name, noted(getattr(os, name)))
        for command in commands:
            command()
            totals.append(sum(any(each in str(path) for each in (".zarr", ".h5", ".mib")) for path in looks))
            looks.clear()
    assert not source.exists()
    return np.array(totals)


def many_shards(folder, scans=3):
    master = write_acquisition(folder, flat(counts(scans, 4, 5, detector=(6, 8))), 5)
    write_nxem_companion(master, 4, 5, {f"{REGULAR}/n_frames": scans})
    return master, {}


def many_mibs(folder, scans=3):
    records = records_of(flat(counts(scans, 4, 5, detector=(6, 8))), 250)
    return write_recording(folder, "scan", records, 5, ScanY=4, ScanX=5), {}


def a_file_for_each_scan(folder, scans=3):
    data = counts(scans, 4, 5, detector=(6, 8))
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for index, scan in enumerate(data):
        write_file(folder / f"part{index}.h5", {"data": scan})
        layout[index] = h5py.VirtualSource(f"part{index}.h5", "data", scan.shape)
    with h5py.File(folder / "scan.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    return folder / "scan.h5", AXES


@pytest.mark.parametrize(
    "write",
    [chunked_store, partial(chunked_store, is_stack=True), many_shards, many_mibs, a_file_for_each_scan],
)
def test_the_work_on_a_sources_files_grows_in_proportion_to_its_scans(tmp_path, write):
    two, four, six = (looks_at_files(tmp_path / str(scans), scans, write) for scans in (2, 4, 6))
    assert all(four > two)
    assert all(six - four <= 1.3 * (four - two))  # the frames that are read twice are drawn at random


@pytest.mark.parametrize("per_file", [1, 2])
def test_a_virtual_series_of_files_that_hold_stacks_of_frames(raw, out, tmp_path, per_file):
    data = counts(4, 3, 5)
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for first in range(0, 4, per_file):
        stack = flat(data[first : first + per_file])
        write_file(raw / f"part{first}.h5", {"data": stack})
        layout[first : first + per_file] = h5py.VirtualSource(f"part{first}.h5", "data", stack.shape)
    with h5py.File(raw / "scan.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    report = qem_dask.convert(raw / "scan.h5", out, via_hdf5=True, **AXES)
    assert (report.verified, report.complete) == (True, True)
    assert np.array_equal([qem_dask.open(path)[...] for path in report.outputs], data)
    with h5py.File(qem_dask.restore(report.output, tmp_path / "back").output) as file:
        assert np.array_equal(file["data"], data)


def test_a_virtual_series_names_the_scan_that_it_maps_to_no_file(raw, out):
    data = counts(3, 2, 2)
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for index in (0, 2):
        write_file(raw / f"part{index}.h5", {"data": data[index]})
        layout[index] = h5py.VirtualSource(f"part{index}.h5", "data", data[index].shape)
    with h5py.File(raw / "scan.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    with raises_naming(qem_dask.IncompleteSourceError, "scan.h5", "scan 1"):
        qem_dask.convert(raw / "scan.h5", out, **AXES)


def test_a_virtual_series_with_a_scan_that_was_never_written(raw, out):
    source, options = a_file_for_each_scan(raw)
    with h5py.File(raw / "part2.h5", "w") as file:
        file.create_dataset("data", (4, 5, 6, 8), np.uint16, chunks=(1, 5, 6, 8))[0] = 1
    with raises_naming(qem_dask.IncompleteSourceError, "part2.h5"):
        qem_dask.convert(source, out, **options)


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".h5", "<u2"), (".h5", ">u2"), (".zarr", "<u2"), (".zarr", ">u2")]
)
def test_a_chunk_that_spans_scans_is_decoded_once_to_convert_and_once_to_verify(
    raw, out, monkeypatch, suffix, dtype
):
    data, source, chunks = counts(6, 4, 5).astype(dtype), raw / f"scan{suffix}", (4, 2, 5, 6, 8)
    if suffix == ".h5":
        write_file(source, {"data": data}, chunks=chunks, compression="gzip")
    else:
        zarr.open_array(str(source), mode="w", shape=data.shape, chunks=chunks, dtype=dtype)[...] = data
    faults.swap(monkeypatch.setattr, "files at once", 1)
    calls = faults.calls_to(monkeypatch.setattr, "decode chunks")
    report = qem_dask.convert(source, out, verify=True, **AXES)
    if dtype == "<u2":
        decoded = sum(len(arguments[2]) for _, arguments in calls)
        assert 2 * 4 <= decoded <= 4 * 4  # of its 4 chunks; the sample for the codec may take another pass
    assert (report.verified, report.complete) == (True, True)
    assert np.array_equal([qem_dask.open(path)[...] for path in report.outputs], data)


def chunks_in(store):
    files = (path for path in store.rglob("*") if path.is_file() and path.name[0].isdigit())
    return sorted(files, key=lambda path: (len(str(path)), path))


def overwrite_secretly(store):
    """Change a chunk of the second scan, and keep the size and date of its file."""
    chunk = chunks_in(store)[5]
    status, content = chunk.stat(), bytearray(chunk.read_bytes())
    content[len(content) // 2] ^= 0xFF
    chunk.write_bytes(content)
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "same size and date": overwrite_secretly,
    "new date": lambda store: os.utime(chunks_in(store)[5], (0, 0)),
    "removed": lambda store: chunks_in(store)[5].unlink(),
    "added": lambda store: (store / "notes.txt").write_text("late"),
}


def during_the_last_part(patch, action):
    faults.swap(patch, "files at once", 1)
    faults.at(patch, "verdict", lambda _: action(), skipped=2)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("command", ["convert", "verify", "delete"])
def test_a_change_to_a_part_that_is_done_is_noticed(raw, out, monkeypatch, change, command):
    source, options = chunked_store(raw)
    if command != "convert":
        qem_dask.convert(source, out, **options)
    commands = {
        "convert": lambda: qem_dask.convert(source, out, verify=True, **options),
        "verify": lambda: qem_dask.verify(out, source),
        "delete": lambda: qem_dask.convert(source, out, **options, **DELETING),
    }
    during_the_last_part(monkeypatch.setattr, lambda: CHANGES[change](source))
    with raises_naming((qem_dask.SourceError, qem_dask.MismatchError), source.name):
        commands[command]()
    assert source.exists()


@pytest.mark.parametrize("options", [{"verify": True}, DELETING])
def test_a_change_to_a_shard_that_is_done_is_noticed(raw, out, monkeypatch, options):
    master, _ = many_shards(raw)
    before = names_in(raw)
    during_the_last_part(monkeypatch.setattr, lambda: os.utime(shard_of(master, 6), (0, 0)))
    with raises_naming(qem_dask.SourceError, shard_of(master, 6).name):
        qem_dask.convert(master, out, **options)
    assert names_in(raw) == before


def test_a_later_part_lists_the_files_with_its_frames(raw, out):
    qem_dask.convert(merlin(raw), out)
    listed = ([file["name"] for file in header_of(out / part)["metadata"]["source_files"]] for part in PARTS)
    numbers = [[name[-5] for name in names if name.endswith(".mib")] for names in listed]
    assert numbers == [["1", "2", "3"], ["1", "2"], ["1", "2", "3"]]


def test_a_later_part_alone_keeps_every_shard(raw, out):
    master, _ = many_shards(raw)
    qem_dask.convert(master, out)
    (out / PARTS[0]).unlink()
    assert set(qem_dask.verify(out / PARTS[1], master).must_keep) == set(raw.iterdir())


@posix_only("permission bits")
def test_a_series_whose_file_was_only_touched_is_verified(raw, out, monkeypatch):
    source, options = chunked_store(raw)
    during_the_last_part(monkeypatch.setattr, lambda: chunks_in(source)[5].chmod(0o600))
    assert qem_dask.convert(source, out, verify=True, **options).verified
    assert chunks_in(source)[5].stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("is_stack", [False, True])
def test_a_second_run_notices_a_secret_change_to_a_later_scan(raw, out, is_stack):
    source, options = chunked_store(raw, is_stack=is_stack)
    qem_dask.convert(source, out, **options)
    overwrite_secretly(source)
    with raises_naming((qem_dask.SourceError, qem_dask.MismatchError), source.name):
        qem_dask.convert(source, out, **options)
