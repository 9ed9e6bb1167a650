"""convert --delete-source. After each test, either the source is whole or its copy holds it."""

import errno
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path

import faults
import file_systems
import h5py
import numpy as np
import pytest
import zarr
from acquisitions import names_in, poisson, shard_of, write_acquisition
from command_line import run, run_json
from detectors import write_empad, write_merlin
from faults import wait_until
from layouts import edit, write_nxem_companion, write_stem_companion
from messages import assert_names
from qem_files import flip_bit
from systems import KILLED, needs_symlinks, needs_tmpfs, posix_only

import qem_dask
from qem_dask import DamagedFileError, MismatchError, SourceError, UsageError

DATA = poisson((4, 4, 6, 6))
AXES = {"axes": "y,x,ky,kx"}
LOG = "qem_dask-deleted.log"
COPY = [LOG, "scan.qem", "scan.qem.parity"]
FILES = ["scan.h5", *(f"scan_data_00000{number}.h5" for number in (1, 2, 3)), "scan_master.h5"]


class Killed(BaseException):
    pass


@pytest.fixture
def master(tmp_path):
    master = write_acquisition(tmp_path / "raw", DATA, 6)
    write_stem_companion(master, 4, 4)
    return master


@pytest.fixture
def qem(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/scan.qem"


def write_store(path, data=DATA):
    zarr.array(data, store=str(path), chunks=(1, 4, 6, 6))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_stays(source, qem, why, **options):
    """`why` is a fact that the reason must name. Returns the report."""
    before = contents(source.parent)
    report = qem_dask.convert(source, qem, delete_source=True, patience=0, **options)
    assert why in report.not_deleted
    assert why in str(report)
    assert (report.deleted, contents(source.parent)) == ((), before)
    assert not list(qem.parent.glob("*.deleting"))
    return report


def kill_at(monkeypatch, number):
    """Before the removal with this number, counted from 0. The record's own is the last."""
    calls, unlink = iter(range(999)), Path.unlink

    def dying(path, *arguments):
        is_counted = path.suffix == ".deleting" or ".qem" not in path.name
        if is_counted and next(calls) == number:
            raise Killed
        unlink(path, *arguments)

    monkeypatch.setattr(Path, "unlink", dying)


def interrupt(monkeypatch, number, *arguments, **options):
    with monkeypatch.context() as patch:
        kill_at(patch, number)
        with pytest.raises(Killed):
            qem_dask.convert(*arguments, delete_source=True, patience=0, **options)


@pytest.mark.parametrize("earlier", [False, True])
def test_exactly_the_files_that_the_copy_holds_go(master, qem, tmp_path, earlier):
    others = ["dataset.yaml", "mask.npy", "scan.txt", "scan2_data_000001.h5", "scan2_master.h5"]
    write_acquisition(master.parent, DATA, stem="scan2")
    np.save(master.with_name("mask.npy"), np.eye(6))
    master.with_name("dataset.yaml").write_text("schema: quantem.dataset/2")
    master.with_name("scan.txt").write_text("a good night")
    original, options = master.read_bytes(), {"mask": master.with_name("mask.npy")}
    if earlier:
        qem_dask.convert(master, qem, **options)
    report = qem_dask.convert(master, qem, delete_source=True, patience=0, **options)
    assert (report.status, report.counts_compared) == ("existing" if earlier else "converted", DATA.size)
    assert sorted(path.name for path in report.deleted) == FILES
    assert (names_in(master.parent), names_in(qem.parent)) == (
        others,
        [*COPY, "scan.qem.verified"] if earlier else COPY,
    )
    assert qem_dask.restore(qem, tmp_path / "back").output.read_bytes() == original
    assert np.array_equal(qem_dask.open(qem)[...], DATA)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_dry_run_lists_them(master, qem, earlier):
    if earlier:
        qem_dask.convert(master, qem)
    before = contents(master.parent.parent)
    line = [
        "convert",
        str(master.parent),
        "--out",
        str(qem.parent),
        "--delete-source",
        "--patience=0",
        "--dry",
    ]
    assert all(name in run(*line).stdout for name in FILES)
    (report,) = run_json(*line)["reports"]
    assert (sorted(map(os.path.basename, report["would_delete"])), report["deleted"]) == (FILES, [])
    assert contents(master.parent.parent) == before


@pytest.mark.parametrize("kind", ["merlin", "empad", "npy", "zarr"])
@pytest.mark.parametrize("killed_at", [None, 1])
def test_other_formats(tmp_path, qem, monkeypatch, kind, killed_at):
    (raw := tmp_path / "raw").mkdir()
    data, options = DATA, {"axes": "y,x,ky,kx"}
    if kind == "merlin":
        data, options = poisson((2, 2, 256, 256)), {"scan_shape": (2, 2)}
        write_merlin(source := raw / "scan.mib", data.reshape(4, 256, 256))
    elif kind == "empad":
        data, options = poisson((2, 2, 128, 128), np.float32), {}
        write_empad(source := raw / "scan.xml", data)
    elif kind == "npy":
        np.save(source := raw / "scan.npy", data)
    else:
        zarr.array(data, store=str(source := raw / "scan.zarr"), chunks=(1, 4, 6, 6))
    if killed_at:
        interrupt(monkeypatch, killed_at, source, f"{qem.parent}/", **options)
        assert kind != "zarr" or not source.exists()  # what is left of it would read as zeros
    assert (
        qem_dask.convert(source, f"{qem.parent}/", delete_source=True, patience=0, **options).not_deleted
        is None
    )
    assert (names_in(raw), names_in(qem.parent)) == ([], COPY)
    assert np.array_equal(qem_dask.open(qem)[...], data)


def test_whatever_else_was_in_a_store_can_be_restored(tmp_path, qem):
    zarr.array(DATA, store=str(source := tmp_path / "scan.zarr"), chunks=(1, 4, 6, 6))
    names = ["notes.txt", "2026.03", "4.0.0.0"]
    for name in names:
        (source / name).write_text(name)
    assert qem_dask.convert(source, qem, axes="y,x,ky,kx", delete_source=True, patience=0).deleted
    restored = qem_dask.restore(qem, tmp_path / "back").output
    assert [(restored / name).read_text() for name in names] == names


def test_a_cropped_copy_keeps_the_source(master, qem, tmp_path):
    qem_dask.export(qem_dask.convert(master, tmp_path / "whole.qem").output, qem, crop="0:2")
    report = assert_stays(master, qem, "crop")
    assert not report.complete
    assert report.left_out[0] in report.not_deleted


def test_once_it_is_done_the_same_command_succeeds(master, qem):
    master.with_name("scan.txt").write_text("a good night")
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).deleted
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).status == "existing"


@pytest.mark.parametrize("earlier", [False, True])
def test_a_guessed_shape_keeps_the_source_until_it_is_confirmed(tmp_path, qem, earlier):
    master = write_acquisition(tmp_path / "raw", DATA.reshape(16, 6, 6))
    if earlier:
        qem_dask.convert(master, qem)
    assert_stays(master, qem, "--scan-shape 4x4")
    result = run("convert", master.parent, "--out", qem.parent, "--delete-source", "--patience=0", status=1)
    assert "--scan-shape 4x4" in result.stdout
    with pytest.raises(MismatchError):
        qem_dask.convert(master, qem, delete_source=True, patience=0, scan_shape="2x8")
    assert qem_dask.convert(master, qem, delete_source=True, patience=0, scan_shape="4x4").deleted


def test_assumed_axes_keep_the_source(tmp_path, qem):
    (tmp_path / "raw").mkdir()
    np.save(source := tmp_path / "raw/scan.npy", DATA)
    assert_stays(source, qem, "--axes y,x,ky,kx")
    assert_stays(source, qem, "--axes y,x,ky,kx", scan_shape="4x4")
    assert qem_dask.convert(source, qem, delete_source=True, patience=0, axes="y,x,ky,kx").deleted == (
        source,
    )


def test_an_incomplete_copy_keeps_the_source(master, qem):
    shard_of(master, 3).unlink()
    report = assert_stays(master, qem, "aborted", allow_incomplete=True)
    assert not report.complete
    assert report.left_out[0] in report.not_deleted


def test_a_companion_that_came_after_the_copy_keeps_the_source(tmp_path, qem):
    master = write_acquisition(tmp_path / "raw", DATA)
    qem_dask.convert(master, qem, verify=True)
    write_stem_companion(master, 4, 4)
    assert_stays(master, qem, "scan.h5")
    assert len(qem_dask.convert(master, qem, delete_source=True, patience=0, overwrite=True).deleted) == 3


def test_a_companion_that_is_still_to_come_keeps_the_source(master, qem):
    write_nxem_companion(master, 4, 4).unlink()
    assert_stays(master, qem, "scan_em_metadata.h5")


def test_a_declined_copy_keeps_the_source(tmp_path, qem):
    (tmp_path / "raw").mkdir()
    np.save(source := tmp_path / "raw/scan.npy", DATA)
    assert assert_stays(source, qem, "--skip-larger", skip_larger=True, **AXES).status == "declined"


def test_an_open_file_keeps_the_source(master, qem):
    with shard_of(master, 2).open("ab"):
        assert_stays(master, qem, shard_of(master, 2).name)
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).deleted


@posix_only("need to ask, since it reads past its cache")
def test_a_check_that_may_not_have_read_the_disk_keeps_the_source(master, qem, monkeypatch):
    qem_dask.convert(master, qem)
    faults.swap(monkeypatch.setattr, "drop cache", lambda *_: None)
    faults.swap(monkeypatch.setattr, "read past cache", lambda *_: None)
    report = assert_stays(master, qem, qem.name)
    assert (report.complete, report.counts_compared, report.verified) == (True, DATA.size, False)


@needs_tmpfs
@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_a_copy_in_memory_keeps_a_source_on_a_disk(master, kind):
    with master.open("rb") as file:
        if faults.current("is in memory")(file.fileno()):
            pytest.skip("the tests' own folder is in memory")
    source, options = (master, {}) if kind == "hdf5" else (write_store(master.with_name("a.zarr")), AXES)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        report = assert_stays(source, Path(memory, "scan.qem"), "--out", **options)
    assert (report.verified, report.complete, str(report.output) in report.not_deleted) == (True, True, True)


def test_a_full_disk_keeps_the_source(master, qem, monkeypatch):
    qem_dask.convert(master, qem)
    file_systems.fail(monkeypatch.setattr, "open", errno.ENOSPC, lambda path, *_: ".deleting" in path.name)
    assert_stays(master, qem, os.strerror(errno.ENOSPC))


def test_a_damaged_copy_keeps_the_source_though_it_was_verified_once(master, qem):
    qem_dask.convert(master, qem, verify=True)
    flip_bit(qem, qem.stat().st_size - 40)
    with pytest.raises(DamagedFileError):
        qem_dask.convert(master, qem, delete_source=True, patience=0)
    assert names_in(master.parent) == FILES


def test_a_new_scan_of_the_same_name_costs_neither_of_them(master, qem):
    qem_dask.convert(master, qem, delete_source=True, patience=0)
    write_stem_companion(write_acquisition(master.parent, DATA + 1, 6), 4, 4)
    with pytest.raises(MismatchError, match="--overwrite"):
        qem_dask.convert(master, qem, delete_source=True, patience=0)
    assert names_in(master.parent) == FILES
    report = qem_dask.convert(master, qem, delete_source=True, patience=0, overwrite=True)
    assert (names_in(master.parent), qem_dask.validate(report.moved_aside).protected) == ([], True)
    assert np.array_equal([qem_dask.open(path)[...] for path in (report.moved_aside, qem)], [DATA, DATA + 1])


@pytest.mark.parametrize("step", [1, 5])
@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_a_new_scan_under_the_name_of_a_half_deleted_one_is_converted(tmp_path, qem, monkeypatch, kind, step):
    def record(data):
        return write_acquisition(raw, data, 4) if kind == "hdf5" else write_store(raw / "scan.zarr", data)

    (raw := tmp_path / "raw").mkdir()
    record(DATA)
    interrupt(monkeypatch, step, raw, qem.parent, **AXES)
    for path in raw.glob("*.h5"):
        path.unlink()
    record(DATA + 1)
    (report,) = qem_dask.convert(raw, qem.parent, delete_source=True, patience=0, **AXES).reports
    assert (report.status, report.verified, names_in(raw)) == ("converted", True, [])
    assert np.array_equal([qem_dask.open(path)[...] for path in (qem, report.output)], [DATA, DATA + 1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of these writers")
@pytest.mark.parametrize("writer", ["hard link", "mapping", "in a store"])
def test_a_paused_writer_that_no_process_lists_keeps_the_source(master, qem, tmp_path, writer):
    source = write_store(master.with_name("a.zarr")) if writer == "in a store" else master
    written = next(source.glob("c/*/*/*/*")) if source.is_dir() else shard_of(master, 2)
    os.link(written, link := tmp_path / "link")
    with link.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
        if writer == "mapping":
            file.close()
        assert_stays(source, qem, f" {written} ", **AXES if source.is_dir() else {})
        mapping.close()
    with link.open("rb"):
        assert qem_dask.convert(
            source, qem, delete_source=True, patience=0, **AXES if source.is_dir() else {}
        ).deleted


@posix_only("need to ask the processes")
def test_where_the_kernel_will_not_tell_the_processes_are_asked(master, qem, tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "is open for writing", lambda path: None)
    os.link(master, link := tmp_path / "link")
    if sys.platform == "linux":
        with link.open("ab"):
            assert_stays(master, qem, master.name)
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).deleted


def test_files_must_stay_unchanged_for_patience_seconds_whatever_date_they_claim(master, qem):
    started = time.monotonic()
    for path in master.parent.iterdir():
        os.utime(path, (0, 0))
    assert qem_dask.convert(master, qem, delete_source=True, patience=1).deleted
    assert time.monotonic() - started > 0.95


def test_a_write_during_the_wait_keeps_the_source(master, qem):
    def write_once_it_is_copied():
        wait_until(qem.exists)
        edit(master, {"note": 1})

    (writer := threading.Thread(target=write_once_it_is_copied)).start()
    report = qem_dask.convert(master, qem, delete_source=True, patience=3)
    writer.join()
    assert ("changed" in report.not_deleted, names_in(master.parent)) == (True, FILES)


def test_newer_sources_are_converted_and_stay(master, qem):
    for path in (old := write_acquisition(master.with_name("old"), DATA + 1)).parent.iterdir():
        os.utime(path, (0, time.time() - 8 * 86_400))
    line = ["convert", str(master.parent), f"--out={qem.parent}", "--delete-source", "--patience=0"]
    for compared in (DATA.size, 0):
        new = run_json(*line, "--older-than", 7)["reports"][0]
        assert (new["too_new"], new["counts_compared"]) == (True, compared)
    assert (names_in(master.parent), names_in(old.parent)) == (["old", *FILES], [])
    run("convert", master, "--older-than", 7, status=2)
    run(*line, "--older-than", "nan", status=2)


def test_the_comparison_is_the_cpus_whatever_encodes(master, qem, monkeypatch):
    calls = faults.calls_to(monkeypatch.setattr, "compare")
    report = qem_dask.convert(master, qem, delete_source=True, patience=0, backend="boxed")
    checkers = {backend.name for _, (backend, *_) in calls}
    assert (report.backend, checkers, bool(report.deleted)) == ("boxed", {"cpu"}, True)


def test_each_neighbour_is_opened_once_however_many_go(tmp_path, qem, monkeypatch):
    for number in range(4):
        write_acquisition(tmp_path / "raw", DATA + number, stem=f"scan{number}")
    calls = faults.calls_to(monkeypatch.setattr, "open neighbour")
    batch = qem_dask.convert(tmp_path / "raw", qem.parent, delete_source=True, patience=0)
    assert [bool(each.deleted) for each in batch.reports] == [True] * 4
    opened = [name for _, (name, _) in calls]
    assert max(map(opened.count, opened)) <= 2  # as a neighbour, and as one of the run's sources


@pytest.mark.parametrize("change", ["rewritten with its old time", "stray shard", "companion"])
def test_a_change_after_verifying_keeps_the_source(master, qem, monkeypatch, change):
    shard = shard_of(master, 2)

    def changing(_):
        if change == "stray shard":
            shutil.copy(shard, shard_of(master, 4))
        elif change == "companion":
            shutil.copy(master.with_name("scan.h5"), master.with_name("scan_em_metadata.h5"))
        else:
            before = shard.stat()
            shard.write_bytes(shard.read_bytes())
            os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))

    faults.at(monkeypatch.setattr, "check before deleting", changing)
    assert "changed" in qem_dask.convert(master, qem, delete_source=True, patience=0).not_deleted
    assert set(names_in(master.parent)) >= set(FILES)


@pytest.mark.parametrize("link", ["shard", "master", "external", "folder"])
@needs_symlinks
def test_no_link_is_followed(master, qem, tmp_path, link):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = master if link == "master" else shard_of(master, 2)
    moved.rename(elsewhere / moved.name)
    if link in ("shard", "master"):
        moved.symlink_to(elsewhere / moved.name)
    else:
        master.with_name("inner").symlink_to(elsewhere)
        way = "../elsewhere" if link == "external" else "inner"
        edit(master, {"entry/data/data_000002": h5py.ExternalLink(f"{way}/{moved.name}", "/entry/data/data")})
    report = assert_stays(master, qem, moved.name)
    assert (report.verified, report.complete) == (True, True)
    assert_names(report.not_deleted.replace(str(tmp_path), ""), "link")
    assert names_in(elsewhere) == [moved.name]


@needs_symlinks
def test_the_folder_itself_may_be_reached_through_a_link(master, qem, tmp_path):
    (tmp_path / "latest").symlink_to(master.parent)
    assert qem_dask.convert(tmp_path / "latest" / master.name, qem, delete_source=True, patience=0).deleted
    assert names_in(master.parent) == []


def test_shards_that_are_hard_links_of_each_other(tmp_path, qem):
    master = write_acquisition(tmp_path / "raw", np.stack([DATA[0]] * 2), 4)
    edit(shard_of(master, 1), {"entry/data/data@image_nr_low": None, "entry/data/data@image_nr_high": None})
    shard_of(master, 2).unlink()
    os.link(shard_of(master, 1), shard_of(master, 2))
    assert len(qem_dask.convert(master, qem, delete_source=True, patience=0).deleted) == 3


def test_what_a_second_master_needs_goes_with_the_last_of_them(master, qem):
    twin = Path(shutil.copy(master, master.with_name("twin_master.h5")))
    report = qem_dask.convert(master, qem, delete_source=True, patience=0)
    assert (report.deleted, [path.name for path in report.spared]) == ((master,), FILES[:-1])
    assert np.array_equal(qem_dask.open(twin)[...], DATA)
    qem_dask.convert(twin, qem.with_name("twin.qem"), delete_source=True, patience=0)
    assert names_in(master.parent) == []


def test_a_folder_run_leaves_no_shared_file_behind(master, qem):
    shutil.copy(master, master.with_name("twin_master.h5"))
    batch = qem_dask.convert(master.parent, qem.parent, delete_source=True, patience=0)
    assert (batch.failures, names_in(master.parent)) == ((), [])
    assert names_in(qem.parent) == [*COPY, "twin.qem", "twin.qem.parity"]


def test_a_virtual_data_set_below_keeps_its_shard(master, qem):
    (inner := master.with_name("inner")).mkdir()
    layout = h5py.VirtualLayout((6, 6, 6), np.uint16)
    layout[:] = h5py.VirtualSource("../scan_data_000002.h5", "entry/data/data", (6, 6, 6))
    with h5py.File(inner / "part.nxs", "w") as file:
        file.create_virtual_dataset("frames", layout)
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).spared[-1] == shard_of(master, 2)
    assert names_in(master.parent) == ["inner", "scan.h5", "scan_data_000002.h5"]


def test_a_file_that_links_to_the_master_keeps_it_all(master, qem):
    edit(master.with_name("session.nxs"), {"scan": h5py.ExternalLink(master.name, "/entry")})
    assert_stays(master, qem, "session.nxs")


def test_a_neighbour_that_cannot_say_what_it_needs_keeps_it_all(master, qem):
    master.with_name("twin_master.h5").write_bytes(master.read_bytes()[:2000])
    assert_stays(master, qem, "twin_master.h5")


@pytest.mark.parametrize("given", ["master", "folder", "folder, in place"])
@pytest.mark.parametrize("step", [0, 1, 4, 5])
def test_the_same_command_finishes_after_a_kill(master, qem, monkeypatch, given, step):
    qem = master.with_name(qem.name) if "in place" in given else qem
    arguments = {"master": (master, qem), "folder": (master.parent, qem.parent)}.get(given, (master.parent,))
    interrupt(monkeypatch, step, *arguments)
    assert len(set(names_in(master.parent)) & set(FILES)) == len(FILES) - step
    for _ in range(2):  # a kill may come after the last step too
        line = [
            "convert",
            str(arguments[0]),
            *(f"--out={out}" for out in arguments[1:]),
            "--delete-source",
            "--patience=0",
        ]
        run(*line)
        assert sorted({*names_in(master.parent), *names_in(qem.parent)}) == COPY
    assert np.array_equal(qem_dask.open(qem)[...], DATA)


@pytest.mark.slow
def test_after_a_real_kill(master, qem):
    script = (
        "import psutil, sys, qem_dask.cli\n"
        "sys.addaudithook(lambda event, given: event == 'os.remove' and '000002' in str(given[0]) "
        "and psutil.Process().kill())\n"
        "qem_dask.cli.main()"
    )
    line = ["convert", str(master.parent), "--out", str(qem.parent), "--delete-source", "--patience=0"]
    assert subprocess.run([sys.executable, "-c", script, *line], check=False).returncode == KILLED
    assert len(names_in(master.parent)) == len(FILES) - 1
    run(*line)
    assert (names_in(master.parent), names_in(qem.parent)) == ([], COPY)


def test_what_is_left_never_replaces_the_copy(master, qem, monkeypatch):
    interrupt(monkeypatch, 1, master, qem)
    with pytest.raises(SourceError, match=r"scan_data_000001|whole"):
        qem_dask.convert(master, qem, overwrite=True, allow_incomplete=True)
    assert qem_dask.convert(master, qem, overwrite=True, delete_source=True, patience=0).status == "existing"
    assert np.array_equal(qem_dask.open(qem)[...], DATA)


@pytest.mark.parametrize("mishap", ["damaged copy", "other copy", "changed file", "new neighbour"])
def test_finishing_checks_the_copy_and_the_files_again(master, qem, monkeypatch, mishap):
    interrupt(monkeypatch, 1, master, qem)
    if mishap == "damaged copy":
        flip_bit(qem, qem.stat().st_size - 40)
    elif mishap == "other copy":
        qem_dask.convert(DATA + 1, qem.with_name("other.qem")).output.replace(qem)
    elif mishap == "changed file":
        edit(master, {"note": 1})
    else:
        shutil.copy(master, master.with_name("twin_master.h5"))
    before = contents(master.parent)
    batch = qem_dask.convert([master], qem.parent, delete_source=True, patience=0)
    assert batch.failures or batch.reports[0].not_deleted
    assert contents(master.parent) == before


def test_what_is_no_source_is_refused(master, qem):
    with pytest.raises(UsageError, match="array"):
        qem_dask.convert(DATA, qem, delete_source=True, patience=0)
    qem_dask.convert(master, qem)
    other = Path(shutil.copy(qem, master.with_name("other.qem")))
    for source in (qem, other):
        with pytest.raises((SourceError, UsageError)):
            qem_dask.convert(source, qem, delete_source=True, patience=0)
        assert source.exists()


@pytest.mark.parametrize(("chunks", "present"), [((2, 4, 3, 3), 5), ((4, 4, 1, 6), 3)])
def test_a_store_that_stops_within_its_frames_stays(tmp_path, qem, chunks, present):
    zarr.array(DATA + 1, store=str(store := tmp_path / "scan.zarr"), chunks=chunks)
    for path in sorted(store.glob("c/*/*/*/*"))[present:]:
        path.unlink()
    with pytest.raises(qem_dask.IncompleteSourceError):
        qem_dask.convert(store, qem, delete_source=True, patience=0, **AXES)


@posix_only("locks of HDF5's kind")
def test_a_writer_that_the_kernel_hides_shows_by_its_lock(master, qem, monkeypatch):
    faults.swap(monkeypatch.setattr, "is open for writing", lambda path: None)
    monkeypatch.setattr("psutil.process_iter", lambda _: [])
    fcntl = pytest.importorskip("fcntl")
    with shard_of(master, 2).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as HDF5 does
        assert_stays(master, qem, shard_of(master, 2).name)
    assert qem_dask.convert(master, qem, delete_source=True, patience=0).deleted


def test_a_copy_in_another_shape_than_the_source_records_needs_that_confirmed(master, qem):
    qem_dask.convert(master, qem, scan_shape="2x8")
    (report,) = qem_dask.convert(master.parent, qem.parent, delete_source=True, patience=0).reports
    assert "4x4" in report.not_deleted
    assert "--scan-shape 2x8" in report.not_deleted
    assert qem_dask.convert(master, qem, delete_source=True, patience=0, scan_shape="2x8").deleted


def test_a_half_deleted_store_is_finished_after_a_chmod_and_holds_up_no_other(tmp_path, qem, monkeypatch):
    (raw := tmp_path / "raw").mkdir()
    interrupt(monkeypatch, 2, write_store(raw / "scan.zarr"), qem, **AXES)
    for path in raw.rglob("*"):
        path.chmod(0o770)
    assert_stays(
        write_store(raw / "scan.zarr", DATA + 1), tmp_path / "other.qem", ".scan.zarr.deleting", **AXES
    )
    (report,) = qem_dask.convert(raw, qem.parent, delete_source=True, patience=0, **AXES).reports
    assert (report.output.name, names_in(raw)) == ("scan~2.qem", [])


def logged(folder):
    return [json.loads(line) for line in (folder / LOG).read_text(encoding="utf-8").splitlines()]


def test_each_deletion_leaves_one_line_and_a_dry_run_none(master, qem):
    write_acquisition(master.parent, DATA, stem="größe")
    qem_dask.convert(master.parent, qem.parent, delete_source=True, dry=True)
    assert names_in(qem.parent) == []
    for _ in range(2):
        qem_dask.convert(master.parent, qem.parent, delete_source=True, patience=0)
    other, line = sorted(logged(qem.parent), key=lambda line: line["source"])
    assert (line["event"], line["source"], line["held_by"]) == ("deleted", str(master), ["scan.qem"])
    assert sorted(Path(name).name for name in line["files"]) == FILES
    assert abs(datetime.fromisoformat(line["time"]).timestamp() - time.time()) < faults.DEADLINE
    assert other["held_by"][0] in (qem.parent / LOG).read_text(encoding="utf-8")


def test_the_line_is_there_before_any_file_goes_and_follows_a_torn_one(master, qem, monkeypatch):
    (qem.parent / LOG).write_text('{"time": "20')
    interrupt(monkeypatch, 0, master, qem)
    assert names_in(master.parent) == FILES
    assert json.loads((qem.parent / LOG).read_text("utf-8").splitlines()[1])["source"] == str(master)


def test_finishing_a_deletion_logs_the_rest(master, qem, monkeypatch):
    interrupt(monkeypatch, 2, master, qem)
    qem_dask.convert(master, qem, delete_source=True, patience=0)
    assert [len(line["files"]) for line in logged(qem.parent)] == [5, 3]


def test_nothing_is_deleted_without_its_line(master, qem):
    (qem.parent / LOG).mkdir()
    assert_stays(master, qem, LOG)


@posix_only("control characters in names, nor modes")
def test_a_name_stays_text_in_the_log_which_is_as_private_as_the_source(tmp_path, qem):
    master = write_acquisition(tmp_path / 'a"\n\x1b[2J\x9b\u202e\u2028', DATA)
    master.parent.chmod(0o700)
    qem_dask.convert(master, qem, delete_source=True, patience=0)
    assert (qem.parent / LOG).read_text("utf-8").removesuffix("\n").isprintable()
    assert [line["source"] for line in logged(qem.parent)] == [str(master)]
    assert (qem.parent / LOG).stat().st_mode & 0o777 == 0o600
