"""The files of a folder that no .qem holds: counted, copied, and given back with the scans."""

import errno
import os
import shutil
import threading

import faults
import h5py
import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from command_line import run, run_json
from file_server import FileServer
from messages import assert_names, raises_naming
from qem_files import flip_bit
from systems import IS_WINDOWS, make_pipe, needs_pipes, needs_symlinks, posix_only

import qem_dask
from qem_dask import SourceError, UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::qem_dask.errors.QemWarning")]
DATA = poisson((4, 4, 6, 6))
COPYING = {"copy_other_files": True, "backend": "cpu"}
LOG = "qem_dask-copied.log"
LONG_NAME = "n" * (80 if IS_WINDOWS else 255)
MARCH = 1_772_323_200 * 10**9


@pytest.fixture
def out(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def back(tmp_path):
    return tmp_path / "back"


def write(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.name if text is None else text, encoding="utf-8")
    os.utime(path, ns=(MARCH, MARCH))
    return path


def tree_of(folder):
    """Map each name to the date and the bytes of a file. A shard is compressed anew, and has no bytes."""
    return {
        path.relative_to(folder).as_posix(): path.is_file()
        and (path.stat().st_mtime_ns, "_data_" in path.name or path.read_bytes())
        for path in folder.rglob("*")
    }


def statuses(batch):
    assert not batch.failures
    return {each.source.name: each.status for each in batch.other_files}


def test_they_are_counted_with_the_way_to_keep_them(raw, out):
    write_acquisition(raw, DATA)
    names = ["scan.png", ".hidden", "spectrum.msa", "größe.txt"]
    for path in (raw / names[0], raw / names[1], raw / "eds" / names[2], raw / ".sync" / names[3]):
        write(path)
    (raw / "empty").mkdir()
    assert_names(
        run("convert", raw, "--out", out).stdout,
        "4 other files",
        "1 empty folder",
        "--copy-other-files",
        *names,
    )
    assert names_in(out) == ["scan.qem"]
    assert statuses(qem_dask.convert(raw, out, dry=True, **COPYING)) == dict.fromkeys(
        [*names, "empty"], "dry"
    )
    assert names_in(out) == ["scan.qem"]
    for _ in range(2):  # beside the sources, our own files do not count
        assert statuses(qem_dask.convert(raw, parity=True)) == dict.fromkeys(names, "left")


def test_the_whole_tree_comes_back_and_they_are_never_deleted(raw, out, back):
    master = write_acquisition(raw / "monday", DATA)
    others = [write(raw / name) for name in ("monday/scan.png", ".sync/.id", "no scans/a.parity", LONG_NAME)]
    others.append(write(raw / "nothing", ""))
    (raw / "empty/inner").mkdir(parents=True)
    before = tree_of(raw)
    options = {"delete_source": True, "patience": 0, **COPYING}
    batch = qem_dask.convert(raw, out, **options)
    assert [(each.status, each.verified) for each in batch.other_files] == [("copied", True)] * 6
    assert sorted(path for path in raw.rglob("*") if path.is_file()) == sorted(others)
    assert set(statuses(qem_dask.convert(raw, out, **options)).values()) == {"existing"}

    found = run_json("restore", out, back)
    assert tree_of(back) == before
    (scan,) = found["reports"]
    restored = back / "monday" / master.name
    assert (scan["byte_for_byte"], scan["same_contents"]) == ([str(restored)], [str(shard_of(restored, 1))])
    assert (len(found["other_files"]), scan["was_there"]) == (6, False)

    for path in (restored, back / "monday/scan.png"):  # as after a kill
        path.unlink()
    for expected in (False, True):
        (scan,) = qem_dask.restore(out, back).reports
        assert (scan.was_there, scan.verified, tree_of(back)) == (expected, True, before)


def test_an_edit_is_copied_again_and_loses_nothing(raw, out, back):
    for text, aside in (("one", None), ("one, two", None), ("two, one", "notes~2.txt"), ("", "notes~3.txt")):
        write(raw / "notes.txt", text)  # with the same date each time
        (report,) = qem_dask.convert(raw, out, **COPYING).other_files
        assert (report.status, report.moved_aside) == ("copied", aside and out / aside)
    qem_dask.restore(out, back)
    assert {path.name: path.read_text() for path in back.iterdir()} == {
        "notes.txt": "",
        "notes~2.txt": "one, two",
        "notes~3.txt": "two, one",
    }


def test_a_copy_that_reads_back_wrong_gets_no_name_and_the_others_go_on(raw, out, monkeypatch):
    write(raw / "bad.txt"), write(raw / "good.txt")

    def spoil(original, descriptor, data, offset):
        original(descriptor, b"BAD.txt" if bytes(data) == b"bad.txt" else data, offset)

    faults.wrap(monkeypatch.setattr, "write all", spoil)
    assert_names(run("convert", raw, "--out", out, "--copy-other-files", status=1).stdout, "bad.txt")
    assert names_in(out) == ["good.txt", LOG]


def test_a_file_that_changes_meanwhile_waits_for_the_next_run(raw, out, monkeypatch):
    path = write(raw / "notes.txt")
    faults.at(monkeypatch.setattr, "write", lambda _: path.write_text("more"))
    (failure,) = qem_dask.convert(raw, out, **COPYING).failures
    assert (failure.source, failure.still_being_written, names_in(out)) == (path, True, [])


def test_what_a_kill_leaves_is_cleared_away_and_never_copied(raw, out, tmp_path, monkeypatch):
    write(raw / "notes.txt")
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "rename", lambda path: shutil.copy(path, raw))
        qem_dask.convert(raw, tmp_path / "first", **COPYING)
    (partial,) = raw.glob("notes.txt.*")
    out.mkdir()
    shutil.copy(partial, out)
    write(raw / "scan.qem.qem_dask.journal"), write(raw / "my.partial-notes")
    assert statuses(qem_dask.convert(raw, out, **COPYING)) == {
        "notes.txt": "copied",
        "my.partial-notes": "copied",
    }
    assert names_in(out) == ["my.partial-notes", "notes.txt", LOG]


def test_the_files_of_a_failed_scan_are_its_own_and_a_declined_one_is_copied(raw, out, back):
    shard_of(write_acquisition(raw, DATA, 6, stem="cut"), 2).unlink()
    write(raw / "cut.png")
    write_acquisition(raw / "noise", np.full((4, 4, 128, 128), 9999, np.uint16))
    batch = qem_dask.convert(raw, out, skip_larger=True, codec="standard", **COPYING)
    assert ([each.status for each in batch.reports], len(batch.failures)) == (["declined"], 1)
    assert_names(batch.failures[0].error, "cut_data_000003.h5")
    assert [each.source.name for each in batch.other_files] == ["cut.png", *names_in(raw / "noise")]
    assert not qem_dask.restore(out, back).failures
    assert tree_of(back / "noise") == tree_of(raw / "noise")


def test_a_file_that_its_scan_does_not_hold_whole_comes_back_as_it_was(raw, out, back):
    shard = shard_of(write_acquisition(raw, DATA, 8), 1)
    with h5py.File(shard, "a") as file:
        file["more"] = np.random.default_rng(0).random((300, 300, 30))
    batch = qem_dask.convert(raw, out, **COPYING)
    assert shard in batch.reports[0].must_keep
    (report,) = qem_dask.restore(out, back).reports
    assert (report.lacks, back / shard.name in report.byte_for_byte) == ((), True)
    assert qem_dask.restore(out / "scan.qem", out / "alone").lacks
    assert (tree_of(back), (back / shard.name).read_bytes()) == (tree_of(raw), shard.read_bytes())


def test_a_qem_among_the_sources_stays_a_file_and_takes_no_name_of_ours(raw, out, back):
    write_acquisition(raw, DATA, stem="gone")
    qem_dask.convert(raw, delete_source=True, patience=0)
    qem_dask.convert(write_acquisition(raw, DATA), parity=True)
    for status in ("copied", "existing"):
        assert set(statuses(qem_dask.convert(raw, out, parity=True, **COPYING)).values()) == {status}
    assert len(qem_dask.validate(out).reports) == 3
    assert not qem_dask.restore(out, back).failures
    assert tree_of(back) == tree_of(raw)


def test_an_output_inside_the_input_is_no_source(raw):
    write(raw / "notes.txt")
    for status in ("copied", "existing"):
        assert statuses(qem_dask.convert(raw, raw / "archive", **COPYING)) == {"notes.txt": status}
        assert statuses(qem_dask.restore(raw / "archive", raw / "archive/back")) == {"notes.txt": status}


def test_no_copy_replaces_a_source_or_another_folders_copy(raw, out, tmp_path):
    write(raw / "notes.txt", "outer"), write(raw / "raw/notes.txt", "inner"), write(tmp_path / "b/notes.txt")
    (failure,) = qem_dask.convert(raw, tmp_path, **COPYING).failures
    assert (failure.source, (raw / "notes.txt").read_text()) == (raw / "raw/notes.txt", "outer")
    assert names_in(raw) == ["notes.txt", "raw"]
    first, _ = qem_dask.convert([raw, tmp_path / "b"], out, **COPYING).failures
    assert_names(first.error, "notes.txt", "--keep-folder-names")
    assert not qem_dask.convert([raw, tmp_path / "b"], out, keep_folder_names=True, **COPYING).failures
    for source, target in ((raw, None), (raw, raw), (raw / "notes.txt", out)):
        with raises_naming(UsageError, "--copy-other-files"):
            qem_dask.convert(source, target, **COPYING)


def test_a_folder_that_is_not_mounted_is_named_as_missing(tmp_path, out):
    with raises_naming(SourceError, "unmounted"):
        qem_dask.convert(tmp_path / "unmounted", out, **COPYING)


@needs_symlinks
@needs_pipes
def test_links_are_copied_as_links_and_what_cannot_be_is_named(raw, out, back):
    links = {"circle": ".", "broken.qem": "nowhere", "latest": "notes.txt"}
    for name, target in links.items():
        (raw / name).symlink_to(target)
    write(raw / "notes.txt"), write(raw / ".snapshot/hourly/notes.txt"), make_pipe(raw / "pipe")
    assert_names(run("convert", raw, "--out", out, "--copy-other-files").stdout, "pipe", ".snapshot", *links)
    assert not qem_dask.restore(out, back).failures
    assert {path.name: os.readlink(path) for path in back.iterdir() if path.name != "notes.txt"} == links


@needs_symlinks
def test_a_folder_that_takes_the_name_of_a_link_or_a_file_goes_into_the_archive(raw, out, back, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (raw / "latest").symlink_to(elsewhere), write(raw / "data"), write(raw / "empty")
    qem_dask.convert(raw, out, **COPYING)
    for name in ("latest", "data", "empty"):
        (raw / name).unlink(), (raw / name).mkdir()
    write_acquisition(raw / "latest", DATA), write(raw / "data/notes.txt")
    before = tree_of(raw)
    assert not qem_dask.convert(raw, out, delete_source=True, patience=0, **COPYING).failures
    assert (names_in(elsewhere), (out / "latest/scan.qem").is_file()) == ([], True)
    assert qem_dask.validate(out).failures + qem_dask.restore(out, back).failures == ()
    restored = tree_of(back)
    assert before.items() <= restored.items()
    assert restored.keys() - before.keys() == {"latest~2", "data~2", "empty~2"}


def test_a_hidden_folder_that_cannot_be_read_is_named(raw, out, monkeypatch):
    write(raw / ".closed/notes.txt"), write(raw / "notes.txt")
    scandir = os.scandir

    def refusing(folder):
        if folder == raw / ".closed":
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    assert [each.source for each in qem_dask.convert(raw, out, **COPYING).failures] == [raw / ".closed"]


@posix_only("modes")
def test_no_copy_is_more_open_than_its_original(raw, out, back):
    modes = {"private": 0o600, "script": 0o755, "read-only": 0o444}
    for name, mode in modes.items():
        write(raw / name).chmod(mode)
    write(raw / "closed/notes").parent.chmod(0o700)
    qem_dask.convert(raw, out, **COPYING)
    qem_dask.restore(out, back)
    for folder in (out, back):
        assert {name: (folder / name).stat().st_mode & 0o777 for name in modes} == modes
        assert (folder / "closed").stat().st_mode & 0o777 == 0o700


def test_restoring_goes_past_damage_and_replaces_nothing(raw, out, back):
    for stem in ("damaged", "fine", "taken"):
        write_acquisition(raw, DATA, stem=stem), write(raw / f"{stem}.txt")
    qem_dask.convert(raw, out, **COPYING)
    flip_bit(out / "damaged.qem", (out / "damaged.qem").stat().st_size - 20)
    write(out / "damaged.txt", "Damaged.txt")
    write_acquisition(back, DATA + 1, stem="taken"), write(back / "taken.txt", "mine")
    before = tree_of(back)
    failures = run_json("restore", out, back, status=1)["failures"]
    assert sorted(os.path.basename(each["source"]) for each in failures) == [
        f"{stem}.{ending}" for stem in ("damaged", "taken") for ending in ("qem", "txt")
    ]
    assert tree_of(back) == before | {name: each for name, each in tree_of(raw).items() if "fine" in name}


def test_scans_of_one_name_a_series_and_a_saved_array_all_come_back(raw, out, back):
    for data in (DATA, DATA + 1):
        write_acquisition(raw, data)
        qem_dask.convert(raw, out, delete_source=True, patience=0)
    np.save(raw / "tilts.npy", np.stack([DATA] * 2))
    for _ in range(2):
        assert not qem_dask.convert([raw, raw / "tilts.npy"], out, axes="time,y,x,ky,kx").other_files
    qem_dask.convert(DATA, out / "array.qem")
    batch = qem_dask.restore(out, back)
    assert (batch.failures, batch.reports[-1].byte_for_byte) == ((), (back / "tilts.npy",))
    assert names_in(back) == ["array.qem", "scan_data_000001.h5", "scan_master.h5", "scan~2", "tilts.npy"]
    assert np.array_equal(qem_dask.open(back / "scan~2/scan_master.h5")[...], DATA + 1)


def test_two_copies_of_one_source_give_it_back_once(raw, out, back, monkeypatch):
    (report,) = qem_dask.convert(write_acquisition(raw, DATA, 6).parent, out).reports
    shutil.copy(report.output, out / "twin.qem")
    comparisons = faults.calls_to(monkeypatch.setattr, "verdict")
    assert (qem_dask.restore(out, back).failures, tree_of(back)) == ((), tree_of(raw))
    assert len(comparisons) == 2  # so the second did not write the files too, and then begin again


def test_a_copy_that_has_vanished_is_named(raw, out, back):
    write(raw / "notes.txt"), write(raw / "more.txt")
    qem_dask.convert(raw, out, **COPYING)
    qem_dask.convert(DATA, out / "array.qem")
    (out / "notes.txt").unlink()
    assert_names(run("validate", out).stdout, out / "notes.txt")
    assert_names(run("restore", out, back, status=1).stdout, out / "notes.txt")
    assert names_in(back) == ["array.qem", "more.txt"]


@pytest.mark.parametrize("name", ["notes.txt", ".sync/deep/id", "earlier~2.txt", "by rsync.txt"])
def test_damage_to_any_copy_fails_validate_and_restore_even_with_a_new_date(raw, out, back, name):
    write_acquisition(raw, DATA), write(raw / "notes.txt"), write(raw / ".sync/deep/id")
    out.mkdir()
    shutil.copy2(write(raw / "by rsync.txt"), out)
    for text in ("one", "other"):
        write(raw / "earlier.txt", text)
        qem_dask.convert(raw, out, **COPYING)
    assert list(statuses(qem_dask.validate(out)).values()) == ["valid"] * 5
    flip_bit(out / name, 0)
    for batch in (qem_dask.validate(out), qem_dask.restore(out, back)):
        assert [each.source for each in batch.failures] == [out / name]
    assert not (back / name).exists()


def test_a_copied_qem_may_be_amended_in_the_archive(raw, out, back):
    qem_dask.convert(DATA, raw / "array.qem", parity=True)
    qem_dask.convert(raw, out, **COPYING)
    qem_dask.amend(out, voltage_kv=80)
    assert qem_dask.validate(out).failures + qem_dask.restore(out, back).failures == ()


def test_folders_get_their_dates_back_after_nights_of_deleting_and_a_move_without_dates(raw, out, back):
    write_acquisition(raw / "week/monday", DATA), write(raw / "week/notes/a.txt")
    folders = [".", "week", "week/monday", "week/notes"]
    for name in folders:
        os.utime(raw / name, ns=(MARCH, MARCH))
    before, logs = tree_of(raw), []
    for _ in range(2):
        qem_dask.convert(raw, out, delete_source=True, patience=0, **COPYING)
        logs.append({path: path.read_bytes() for path in out.rglob(LOG)})
    assert logs[0] == logs[1]
    qem_dask.restore(shutil.copytree(out, out.with_name("moved"), copy_function=shutil.copy), back)
    assert tree_of(back) == before
    assert [(back / name).stat().st_mtime_ns for name in folders] == [MARCH] * 4


def test_the_report_of_one_scan_has_the_fields_that_it_had_in_0_2_0(raw, back):
    report = run_json("restore", qem_dask.convert(write_acquisition(raw, DATA)).output, back)
    expected = {
        "format": "source-files",
        "verified": True,
        "lacks": [],
        "salvaged": False,
        "lost_positions": [],
    }
    assert expected.items() <= report.items()
    assert {"source", "output", "files", "output_bytes", "seconds", "counts_compared"} <= report.keys()


def test_a_folder_comes_back_from_a_url_with_its_dates(raw, out, back, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_acquisition(raw / "day 1", DATA)
    write(raw / "day 1/größe #2.txt"), write(raw / ".sync/.id"), write(raw / "nothing", "")
    qem_dask.convert(raw, out, parity=True, **COPYING)
    os.utime(raw / "nothing", ns=(0, 2 * MARCH))
    assert statuses(qem_dask.convert(raw, out, **COPYING))["nothing"] == "existing"
    with FileServer() as server:
        server.reset(out.parent)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert not qem_dask.restore(f"http://{server.host}/archive", back).failures
        finally:
            server.shutdown()
    assert tree_of(back) == tree_of(raw)
