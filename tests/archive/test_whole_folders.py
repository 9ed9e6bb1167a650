"""`verify`, `export`, `repair` and `amend` of folders."""

import itertools
import os
import shutil
from functools import partial

import faults
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from command_line import run, run_json
from detectors import write_empad
from merlins import counts_of, in_rows, records_of, write_recording
from messages import assert_names
from qem_files import flip_bit
from systems import needs_symlinks

import qem_dask

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")]
SHAPE = (4, 5, 8, 8)
COPIES = ["día 1/a.qem", "día 1/deep/a.qem", "tuesday/b_0000.qem", "tuesday/b_0001.qem"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    write_acquisition(root / "raw" / "día 1", poisson(SHAPE), stem="a")
    write_acquisition(root / "raw" / "día 1" / "deep", poisson(SHAPE, seed=1), stem="a")
    (root / "raw" / "tuesday").mkdir()
    np.save(series := root / "raw" / "tuesday" / "b.npy", poisson((2, *SHAPE)))
    options = {"codec": "standard", "verify": True, "parity": True, "backend": "cpu"}
    qem_dask.convert(root / "raw" / "día 1", root / "archive" / "día 1", **options)
    qem_dask.convert(series, f"{root / 'archive' / 'tuesday'}/", axes="time,y,x,ky,kx", **options)
    return root


@pytest.fixture
def raw(made, tmp_path):
    """The originals, moved since they were converted."""
    return shutil.copytree(made / "raw", tmp_path / "raw")


@pytest.fixture
def archive(made, tmp_path):
    return shutil.copytree(made / "archive", tmp_path / "archive")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_verify_pairs_each_copy_with_its_original_and_counts_a_series_once(archive, raw):
    (archive / COPIES[0]).rename(renamed := archive / "día 1" / "gold.qem")
    (archive / f"{COPIES[0]}.parity").unlink()
    batch = qem_dask.verify(archive, raw)
    assert (batch.failures, batch.passed_over) == ((), ())
    assert {each.output: (each.source, each.verified, len(each.parts)) for each in batch.reports} == {
        renamed: (raw / "día 1" / "a_master.h5", True, 0),
        archive / COPIES[1]: (raw / "día 1" / "deep" / "a_master.h5", True, 0),
        archive / COPIES[2]: (raw / "tuesday" / "b.npy", True, 2),
    }


def test_verify_takes_either_tree_from_higher_up_or_one_file(archive, raw):
    assert len(run_json("verify", archive, raw / "día 1")["reports"]) == 2
    assert len(run_json("verify", archive, raw / "día 1" / "deep", raw / "tuesday")["reports"]) == 2
    assert len(run_json("verify", archive / "día 1", raw, status=1)["reports"]) == 2
    assert [each.verified for each in qem_dask.verify(archive / COPIES[1], raw).reports] == [True]
    one = qem_dask.verify(archive, raw / "día 1" / "deep" / "a_master.h5")
    assert ([each.output for each in one.reports], one.passed_over) == ([archive / COPIES[1]], ())


def test_verify_names_whatever_it_did_not_find_equal(archive, raw):
    new = write_acquisition(raw / "wednesday", poisson(SHAPE))
    shutil.rmtree(raw / "día 1" / "deep")
    flip_bit(archive / COPIES[0], -1)
    for ending in ("", ".parity"):
        (archive / f"{COPIES[3]}{ending}").unlink()
    batch = qem_dask.verify(archive, raw)
    assert {each.source for each in batch.failures} == {new, archive / COPIES[0]}
    assert [each.repairable for each in batch.failures if each.source != new] == [True]
    assert [each.path for each in batch.passed_over] == [archive / COPIES[1]]
    assert [(each.verified, each.complete) for each in batch.reports] == [(False, False)]
    printed = run("verify", archive, raw, status=1).output
    assert_names(printed, new, archive / COPIES[0], archive / COPIES[1], "b_0001.qem")


def test_verify_compares_the_other_files_too(archive, raw):
    for name, copied in {"same.txt": "gold", "changed.txt": "lead", "new.txt": None}.items():
        (raw / "tuesday" / name).write_text("gold")
        if copied:
            (archive / "tuesday" / name).write_text(copied)
    batch = qem_dask.verify(archive, raw)
    assert {each.source.name: each.status for each in batch.other_files} == {
        "same.txt": "equal",
        "new.txt": "left",
    }
    assert [each.source.name for each in batch.failures] == ["changed.txt"]
    assert_names(batch, "new.txt", "changed.txt")


def test_verify_fails_if_it_compared_nothing(archive, tmp_path):
    (tmp_path / "unmounted").mkdir()
    assert run_json("verify", archive, tmp_path / "unmounted", status=1)["reports"] == []
    assert run_json("verify", archive, archive, status=1)["reports"] == []


def test_verify_finds_the_copy_of_a_name_that_is_used_every_day(tmp_path):
    for seed in range(2):
        shutil.rmtree(tmp_path / "raw", ignore_errors=True)
        write_acquisition(tmp_path / "raw", poisson(SHAPE, seed=seed))
        (latest,) = qem_dask.convert(tmp_path / "raw", tmp_path / "raw-copies").reports
    batch = qem_dask.verify(tmp_path / "raw-copies", tmp_path / "raw")
    assert ([each.output for each in batch.reports], batch.failures) == ([latest.output], ())
    assert len(batch.passed_over) == 1


def test_verify_compares_two_archives(archive, made):
    for ending in ("", ".parity"):
        (archive / f"{COPIES[0]}{ending}").unlink()
    batch = qem_dask.verify(archive, made / "archive")
    assert [(each.verified, each.complete) for each in batch.reports] == [(True, True)] * 3
    assert [each.source for each in batch.failures] == [made / "archive" / COPIES[0]]
    (archive / COPIES[3]).unlink()
    assert [each.complete for each in qem_dask.verify(archive, made / "archive").reports] == [True, False]


def test_an_unreadable_folder_is_named_and_stops_no_other(archive, made, monkeypatch):
    scandir = os.scandir

    def denying(folder):
        if folder == archive / "tuesday":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", denying)
    for batch in (qem_dask.verify(made / "archive", archive), qem_dask.repair(archive)):
        assert (len(batch.reports), [each.source for each in batch.failures]) == (2, [archive / "tuesday"])


@pytest.mark.parametrize("format", ["qem", "npy", "hspy", "emd", "zarr", "dectris-hdf5"])
def test_export_mirrors_a_folder_and_a_second_run_only_compares(archive, format):
    archive = archive / "día 1"
    out = archive / "inside"
    first = qem_dask.export(archive, out, format=format)
    assert [each.output.parent for each in first.reports] == [out, out / "deep"]
    assert np.array_equal(qem_dask.open(first.reports[1].output)[:], poisson(SHAPE, seed=1))
    written = contents(out)
    again = run_json("export", archive, out, "--format", format, "--verify")
    assert [(each["status"], each["verified"]) for each in again["reports"]] == [("existing", True)] * 2
    assert contents(out) == written


@pytest.mark.parametrize("format", ["qem", "hspy"])
def test_export_takes_no_other_output_for_done(archive, tmp_path, format):
    folder, out = archive / "día 1" / "deep", tmp_path / "out"
    qem_dask.export(folder, out, format=format)
    assert qem_dask.export(folder, out, format=format, bin=2).reports == ()
    assert qem_dask.export(archive / "día 1", out, format=format).failures[0].source == archive / COPIES[0]
    qem_dask.amend(folder, voltage_kv=80)
    assert qem_dask.export(folder, out, format=format).reports == ()
    assert bool(qem_dask.export(folder, out, format=format, overwrite=True).reports) == (format == "qem")


@pytest.mark.parametrize("format", ["qem", "npy", "emd", "zarr", "dectris-hdf5"])
def test_export_keeps_an_output_only_if_all_that_it_holds_is_current(tmp_path, format):
    counts, changed = poisson(SHAPE), poisson(SHAPE)
    changed[1, 1, 2, 2] += 1
    calibration = {"voltage_kv": 200, "detector_sampling_mrad": 0.5}

    def export_of(name, counts, **options):
        qem_dask.convert(counts, tmp_path / "scan.qem", **calibration | options)
        (tmp_path / name).mkdir()
        (tmp_path / "scan.qem").rename(tmp_path / name / "scan.qem")
        return [
            each.status for each in qem_dask.export(tmp_path / name, tmp_path / "out", format=format).reports
        ]

    assert export_of("first", counts) == ["written"]
    assert export_of("recoded", counts, codec="standard") == ["existing"]
    assert export_of("other count", changed) == []
    if format != "npy":
        assert export_of("other voltage", counts, voltage_kv=80) == []
        assert export_of("other mask", counts, mask=np.eye(8)) == []


def test_reencoding_an_amended_archive_leaves_its_exports_current(archive, tmp_path):
    folder = archive / "día 1" / "deep"
    qem_dask.amend(folder, voltage_kv=80)
    export = partial(qem_dask.export, folder, tmp_path / "out", format="zarr")
    export(zarr_format=2)
    qem_dask.export(folder, folder, codec="compact")
    assert [each.status for each in export().reports] == ["existing"]
    assert export(zarr_format=3).reports == ()


@pytest.mark.parametrize("command", ["verify", "restore", "export", "amend", "protect"])
@pytest.mark.parametrize("place", [70, -1], ids=["header", "body"])
def test_every_command_says_whether_damage_can_be_repaired(archive, raw, tmp_path, command, place):
    for name in COPIES[:2]:
        flip_bit(archive / name, place)
    (archive / f"{COPIES[1]}.parity").unlink()
    flip_bit(archive / COPIES[1], -2)  # one bit of a header could be guessed
    words = {"verify": [raw], "amend": ["--note", "gold"], "protect": []}.get(command, [tmp_path / "out"])
    verdicts = {
        each["source"]: each["repairable"]
        for each in run_json(command, archive, *words, status=1)["failures"]
    }
    assert [verdicts[str(archive / name)] for name in COPIES[:2]] == [True, False]


def test_a_new_file_that_is_written_badly_is_not_blamed_on_the_old_one(archive, monkeypatch):
    before = contents(archive)
    faults.at(monkeypatch.setattr, "seal", lambda draft: flip_bit(draft.path, -1), is_after=True)
    (failure,) = qem_dask.amend([archive / COPIES[0]], note="gold").failures
    assert (failure.repairable, contents(archive)) == (None, before)


@pytest.fixture
def interrupt(monkeypatch, tmp_path):
    """Run a command, one file at a time, and press Ctrl-C when a point has been passed twice."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    faults.swap(monkeypatch.setattr, "files at once", 1)

    def interrupt(point, *command):
        def press(original, *arguments, **options):
            if next(calls) >= 2:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        calls = itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            faults.wrap(patch.setattr, point, press)
            run(*command, status=130)

    return interrupt


@pytest.mark.parametrize(
    ("command", "point"),
    [("verify", "verdict"), ("validate", "scrub header"), ("repair", "repair"), ("protect", "protect")],
)
def test_a_check_resumes_once_and_reads_again_what_has_changed(archive, raw, interrupt, command, point):
    words = [command, archive, raw] if command == "verify" else [command, archive]
    interrupt(point, *words)
    flip_bit(archive / COPIES[0], -1)
    (archive / f"{COPIES[0]}.parity").unlink()  # so that repair fails too
    resumed = run_json(*words, status=1)
    assert resumed["checked_earlier"] == [str(archive / COPIES[1])]
    assert [each["source"] for each in resumed["failures"]] == [str(archive / COPIES[0])]
    again = run_json(*words, status=1)
    assert (again["checked_earlier"], len(again["reports"])) == ([], len(resumed["reports"]) + 1)


def test_protect_resumes_past_the_parity_that_it_wrote_unless_that_has_gone(archive, interrupt):
    for parity in list(archive.rglob("*.parity")):
        parity.unlink()
    interrupt("protect", "protect", archive)
    (archive / f"{COPIES[0]}.parity").unlink()
    batch = qem_dask.protect(archive)
    assert (batch.checked_earlier, batch.failures) == ((archive / COPIES[1],), ())
    assert [each.protected for each in qem_dask.validate(archive).reports] == [True] * 4


def test_one_command_does_not_resume_another(archive, interrupt):
    interrupt("protect", "protect", archive)
    assert qem_dask.repair(archive).checked_earlier == ()


def test_verify_resumes_past_no_changed_original_and_not_weeks_later(archive, raw, interrupt, tmp_path):
    interrupt("verdict", "verify", archive, raw)
    os.utime(raw / "día 1" / "a_data_000001.h5", (1, 1))
    batch = qem_dask.verify(archive, raw)
    assert batch.checked_earlier == (archive / COPIES[1],)
    assert_names(batch, archive / COPIES[1])
    interrupt("verdict", "verify", archive, raw)
    (record,) = (tmp_path / "cache" / "qem_dask").iterdir()
    os.utime(record, (1, 1))
    assert qem_dask.verify(archive, raw).checked_earlier == ()


def test_an_interrupted_export_resumes_without_reading_its_outputs(archive, interrupt, tmp_path):
    words = ["export", archive, tmp_path / "out"]
    interrupt("publish", *words)
    for expected in ([False] * 4, [True] * 4):
        assert [bool(each["counts_compared"]) for each in run_json(*words)["reports"]] == expected


def test_export_names_a_missing_part(archive, tmp_path):
    for ending in ("", ".parity"):
        (archive / f"{COPIES[3]}{ending}").unlink()
    batch = qem_dask.export(archive / "tuesday", tmp_path / "out")
    assert (len(batch.reports), [each.source for each in batch.failures]) == (1, [archive / COPIES[3]])


def test_export_refuses_what_cannot_be_meant(archive, tmp_path):
    before = contents(archive)
    run("export", archive, tmp_path / "all.hspy", status=2)
    run("export", archive, tmp_path / "out", "--format", "tiff", status=2)
    run("export", archive, archive, status=2)
    run("export", archive, archive, "--codec", "compact", "--bin", 2, "--overwrite", status=2)
    clash = run_json("export", archive / COPIES[0], archive / COPIES[1], tmp_path / "out", status=1)
    assert (len(clash["failures"]), contents(archive), list(tmp_path.iterdir())) == (2, before, [archive])


def test_reencoding_keeps_all_but_the_codec(archive, raw, tmp_path):
    qem_dask.amend(archive / COPIES[0], voltage_kv=80, note="gold")
    before = qem_dask.catalog(archive).files
    batch = run_json("export", archive, archive, "--codec", "compact")
    assert [each["verified"] for each in batch["reports"]] == [True] * 4
    kept = ("path", "amendments", "series", "embedded_files", "verified_earlier", "complete", "protected")
    for old, new in zip(before, qem_dask.catalog(archive).files, strict=True):
        assert (new["codec"], new["verified_earlier"], new["complete"]) == ("compact", True, True)
        assert [new[key] for key in kept] == [old[key] for key in kept]
    assert [each.protected for each in qem_dask.validate(archive).reports] == [True] * 4
    written = contents(archive)
    again = run_json("export", archive, archive, "--codec", "compact", "--verify")
    assert ({each["status"] for each in again["reports"]}, contents(archive)) == ({"existing"}, written)
    assert [(each.verified, each.complete) for each in qem_dask.verify(archive, raw).reports] == [
        (True, True)
    ] * 3
    restored = qem_dask.restore(archive / COPIES[2], tmp_path / "back").output
    assert restored.read_bytes() == (raw / "tuesday" / "b.npy").read_bytes()


def test_reencoding_keeps_a_verification_that_came_later(raw):
    folder = raw / "día 1" / "deep"
    copy = qem_dask.convert(folder / "a_master.h5", codec="standard").output
    qem_dask.verify(folder, folder)
    qem_dask.export(folder, folder, codec="compact")
    assert (qem_dask.info(copy)["codec"], qem_dask.info(copy)["verified_earlier"]) == ("compact", True)


def test_reencoding_leaves_a_file_that_is_damaged_or_does_not_read_back(archive, monkeypatch):
    flip_bit(archive / COPIES[0], -1)
    before = contents(archive)
    faults.encode_instead(monkeypatch.setattr, poisson(SHAPE, seed=9))
    assert len(qem_dask.export(archive, archive, codec="compact").failures) == 4
    assert contents(archive) == before


@pytest.mark.parametrize("point", ["publish", "publish parity"])
def test_an_interrupted_reencoding_is_finished_by_the_next_run(archive, point):
    with pytest.MonkeyPatch.context() as patch:
        faults.at(patch.setattr, point, faults.interrupt, skipped=1)
        run("export", archive, archive, "--codec", "compact", status=130)
    run("export", archive, archive, "--codec", "compact")
    assert [(each.codec, each.protected) for each in qem_dask.validate(archive).reports] == [
        ("compact", True)
    ] * 4
    assert set(contents(archive)) == {name + ending for name in COPIES for ending in ("", ".parity")}


def test_repair_uses_parity_and_a_mirror_and_gets_past_what_is_lost(archive, made, tmp_path):
    backup = shutil.copytree(archive, tmp_path / "backup")
    (backup / COPIES[2]).unlink()
    flip_bit(archive / COPIES[0], -1)
    for name in COPIES[1:3]:
        flip_bit(archive / name, -1)
        (archive / f"{name}.parity").unlink()
    batch = run_json("repair", archive, "--from", backup, status=1)
    assert [each["repaired"] for each in batch["reports"]] == [True, True, False]
    assert [each["source"] for each in batch["failures"]] == [str(archive / COPIES[2])]
    assert qem_dask.repair(archive / COPIES[2], copies=made / "archive" / "tuesday").repaired
    assert contents(archive).items() <= contents(made / "archive").items()
    run("repair", archive, "--from", tmp_path / "unmounted", status=1)


def test_a_mirror_in_another_codec_fails_no_file_that_can_do_without_it(archive, made):
    qem_dask.export(folder := archive / "día 1", folder, codec="compact")
    flip_bit(archive / COPIES[0], -1)
    batch = qem_dask.repair(folder, copies=made / "archive" / "día 1")
    assert ([each.repaired for each in batch.reports], batch.failures) == ([True, False], ())


def test_export_into_a_parent_folder_replaces_none_of_its_own_inputs(tmp_path):
    (inner := tmp_path / "a" / "a").mkdir(parents=True)
    outer = qem_dask.convert(poisson(SHAPE), tmp_path / "a" / "scan.qem").output
    qem_dask.convert(poisson(SHAPE, seed=1), inner / "scan.qem")
    batch = qem_dask.export(tmp_path / "a", tmp_path, overwrite=True)
    assert [each.source for each in batch.failures] == [inner / "scan.qem"]
    assert np.array_equal(qem_dask.open(outer)[:], poisson(SHAPE))


def test_amend_corrects_a_night_once(archive):
    flip_bit(archive / COPIES[0], 100)
    first = run_json("amend", archive, "--voltage-kv", 80, "--note", "wrong kV", status=1)
    assert [each["changes"]["voltage_kv"]["now"] for each in first["reports"]] == [80] * 3
    written = contents(archive)
    again = qem_dask.amend([archive / "tuesday", archive / COPIES[1]], voltage_kv=80, note="wrong kV")
    assert ([each.amended for each in again.reports], contents(archive)) == ([False] * 3, written)


def test_amend_of_a_folder_leaves_a_recorded_scan_shape(archive):
    assert len(qem_dask.amend(archive / "día 1", scan_shape="5x4").failures) == 2
    assert qem_dask.amend([archive / COPIES[0]], scan_shape="5x4").reports[0].amended


@needs_symlinks
def test_a_file_with_two_names_is_changed_once(archive):
    (link := archive / "best.qem").symlink_to(archive / COPIES[0])
    batch = qem_dask.amend(archive, note="gold")
    assert (len(batch.reports), batch.failures, link.is_symlink()) == (4, (), True)
    (link := archive / "tuesday" / "reference.qem").symlink_to(archive / COPIES[0])
    assert [each.source for each in qem_dask.amend(archive / "tuesday", note="lead").failures] == [link]
    assert len(qem_dask.info(link)["notes"]) == 1


def test_a_crowded_folder_hides_no_shard_from_a_later_run(tmp_path):
    write_acquisition(tmp_path, poisson(SHAPE))
    for index in range(1000):
        (tmp_path / f"scan{index}.txt").touch()
    assert qem_dask.convert(tmp_path, dry=True).reports[0].complete
    shutil.copy(tmp_path / "scan_data_000001.h5", unlinked := tmp_path / "scan_data_000002.h5")
    assert unlinked in qem_dask.convert(tmp_path, dry=True).reports[0].must_keep


def test_a_shard_that_comes_just_before_a_deletion_stops_it_in_a_crowded_folder(tmp_path, monkeypatch):
    master = write_acquisition(raw := tmp_path / "raw", poisson(SHAPE))
    for index in range(100):
        (raw / f"scan{index}.txt").touch()
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    shard = partial(shutil.copy, raw / "scan_data_000001.h5", raw / "scan_data_000002.h5")
    faults.at(monkeypatch.setattr, "check before deleting", lambda _: shard())
    (report,) = qem_dask.convert(raw, tmp_path / "out", delete_source=True, patience=0).reports
    assert (report.verified, report.deleted, master.exists()) == (True, (), True)


def write_numbered_files(folder, count, *, with_settings=False):
    """Write recordings of two files each. Returns the frames of a third."""
    records = records_of(counts_of(24), in_rows(*[4] * 6))
    for index in range(count):
        settings = write_recording(folder, f"scan_{index:02}_", records[:16], 8)
        if not with_settings:
            settings.unlink()
    return b"".join(records[16:])


@pytest.mark.parametrize(("with_settings", "out"), [(False, "raw"), (True, "out")])
def test_deleting_scans_reads_each_neighbour_only_a_few_times(tmp_path, monkeypatch, with_settings, out):
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    faults.swap(monkeypatch.setattr, "large folder", 2)
    write_numbered_files(tmp_path / "raw", count := 24, with_settings=with_settings)
    calls = faults.calls_to(monkeypatch.setattr, "merlin's first header")
    batch = qem_dask.convert(tmp_path / "raw", tmp_path / out, delete_source=True, patience=0)
    assert [len(each.deleted) for each in batch.reports] == [2 + with_settings] * count
    assert count <= len(calls) < count * count * 2 / 3


@pytest.mark.parametrize("command", ["verify", "convert by name"])
def test_listing_numbered_files_reads_each_only_a_few_times(tmp_path, monkeypatch, command):
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    faults.swap(monkeypatch.setattr, "large folder", 2)
    write_numbered_files(folder := tmp_path / "raw", count := 24)
    qem_dask.convert(folder, out := tmp_path / "out")
    calls = faults.calls_to(monkeypatch.setattr, "merlin's first header")
    batch = (
        qem_dask.verify(out, folder)
        if command == "verify"
        else qem_dask.convert(sorted(folder.iterdir()), out)
    )
    assert len(batch.reports) == count
    assert count <= len(calls) < count * count * 2 / 3


def test_raw_files_without_metadata_share_one_search_for_it(tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    faults.swap(monkeypatch.setattr, "large folder", 2)
    (folder := tmp_path / "raw").mkdir()
    (folder / "notes.xml").write_text("<notes/>")
    for number in range(count := 12):
        np.full((4, 130, 128), number, "f4").tofile(folder / f"scan{number}_x2_y2.raw")
    calls = faults.calls_to(monkeypatch.setattr, "empad's raw name")
    assert len(qem_dask.convert(folder, tmp_path / "out").reports) == count
    assert 0 < len(calls) < count


def test_a_numbered_file_that_comes_between_two_deletions_stops_the_second(tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    faults.swap(monkeypatch.setattr, "large folder", 2)
    faults.swap(monkeypatch.setattr, "files at once", 1)
    third = write_numbered_files(raw := tmp_path / "raw", 3)
    late = raw / "scan_02_3.mib"
    faults.at(monkeypatch.setattr, "check before deleting", lambda _: late.write_bytes(third), skipped=2)
    batch = qem_dask.convert(raw, tmp_path / "out", delete_source=True, patience=0)
    assert [len(each.deleted) for each in batch.reports] == [2, 2, 0]


@pytest.mark.parametrize("point", ["empad's raw name", "merlin's first header"])
def test_finding_scans_reads_each_neighbour_only_a_few_times(tmp_path, monkeypatch, point):
    faults.swap(monkeypatch.setattr, "listing lifetime", 10**9)
    faults.swap(monkeypatch.setattr, "large folder", 2)
    write_empad(tmp_path / "a.xml", np.ones((2, 2, 128, 128)))
    (folder := tmp_path / "flat").mkdir()
    for index in range(count := 16):
        if point.startswith("empad"):
            shutil.copy(tmp_path / "scan_x2_y2.raw", folder / f"{index}.raw")
            shutil.copy(tmp_path / "a.xml", folder / f"{index}.xml")
        else:
            (folder / f"scan_{index:02}.mib").write_bytes(b"".join(records_of(counts_of(4))))
    calls = faults.calls_to(monkeypatch.setattr, point)
    batch = qem_dask.convert(folder, dry=True)
    assert len(batch.reports + batch.passed_over) == count
    assert count <= len(calls) < count * count / 2
