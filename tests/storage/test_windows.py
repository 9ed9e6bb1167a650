"""What Windows does in its own way: locking, publishing, resuming, reading, and names."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import faults
import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from clusters import finish, make_sample, start_driver
from faults import CHUNK_FRAMES, DEADLINE
from messages import assert_names, raises_naming
from qem_files import body_of
from systems import IS_WINDOWS, KILLED, windows_only

import qem_dask
from qem_dask import OutputError
from qem_dask.storage import system

if IS_WINDOWS:
    from qem_dask.storage import windows

pytestmark = windows_only
DATA = poisson((4, 4, 6, 6))


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "raw", DATA, 6)


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open_file(path, flags=os.O_RDWR | os.O_CREAT):
            stack.callback(os.close, descriptor := system.open_file(path, flags))
            return descriptor

        yield open_file


def test_a_lock_keeps_a_second_run_out_but_lets_the_journal_be_read(master, tmp_path, monkeypatch):
    output, read = tmp_path / "scan.qem", []

    def run_a_rival(journal):
        read.append(journal.path.read_bytes())
        with raises_naming(OutputError, output):
            qem_dask.convert(master, output)

    faults.at(monkeypatch.setattr, "begin", run_a_rival)
    assert qem_dask.convert(master, output, verify=True).verified
    assert (read, names_in(tmp_path)) == ([b""], ["raw", "scan.qem"])


@pytest.mark.slow
def test_a_killed_run_frees_its_lock_and_is_resumed_in_place(tmp_path, output):
    sample = make_sample(tmp_path)
    assert finish(start_driver("seal", "die", "convert", sample.master, "--out", output))[0] == KILLED
    number = next(output.parent.glob("*.partial-*")).stat().st_ino
    assert qem_dask.convert(sample.master, output).resumed_frames == 40 * CHUNK_FRAMES
    assert (body_of(output), output.stat().st_ino) == (sample.body, number)
    assert names_in(output.parent) == [output.name]


def test_publishing_replaces_only_when_asked(tmp_path):
    (new := tmp_path / "new").write_text("new")
    (old := tmp_path / "old").write_text("old")
    with pytest.raises(FileExistsError):
        system.rename_without_replacing(new, tmp_path / "OLD")
    assert old.read_text() == "old"
    system.replace(new, old)
    assert (names_in(tmp_path), old.read_text()) == (["old"], "new")


def test_a_file_is_synced_before_it_is_named_and_the_name_is_written_through(master, monkeypatch):
    steps, move = [], windows._kernel.MoveFileExW
    monkeypatch.setattr(system, "sync_file", lambda descriptor: steps.append("sync"))
    monkeypatch.setattr(windows._kernel, "MoveFileExW", lambda *given: steps.append(given[2]) or move(*given))
    qem_dask.convert(master)
    assert steps == ["sync", 8]  # MOVEFILE_WRITE_THROUGH


def test_publishing_waits_for_a_virus_scanner(master, monkeypatch):
    output, scanners = master.with_name("scan.qem"), []

    def scanned_first(rename, partial, target):
        scanners.append(partial.open("rb"))
        with monkeypatch.context() as patch:
            patch.setattr(windows, "sleep", lambda seconds: scanners.pop().close())
            rename(partial, target)

    faults.wrap(monkeypatch.setattr, "rename", scanned_first)
    qem_dask.convert(master, output)
    assert not scanners
    assert np.array_equal(qem_dask.open(output)[...], DATA)


def test_a_file_that_a_program_holds_is_not_replaced(master, monkeypatch):
    monkeypatch.setattr(windows, "_TIMEOUT_SECONDS", 0)
    output = qem_dask.convert(master).output
    before = output.read_bytes()
    with output.open("rb"), raises_naming(OutputError, output):
        qem_dask.convert(master, codec="compact", overwrite=True)
    assert output.read_bytes() == before
    assert qem_dask.convert(master, codec="compact", overwrite=True, verify=True).verified


def test_reads_and_writes_do_not_wait_for_each_other(tmp_path, opened, monkeypatch):
    """No call gets to the system until all four are inside ours."""
    together, found = threading.Barrier(4, timeout=DEADLINE), np.zeros((2, 3), np.uint8)
    (path := tmp_path / "file").write_bytes(b"abcdef")
    for name in ("ReadFile", "WriteFile"):
        call = getattr(windows._kernel, name)
        monkeypatch.setattr(
            windows._kernel, name, lambda *given, call=call: (together.wait(), call(*given))[1]
        )
    jobs = [(system.read_into, found[0], 3), (system.read_into, found[1], 0)]
    jobs += [(system.write_at, b"\n\x1a", 8), (system.write_at, b"gh", 6)]
    descriptor = opened(path)
    threads = [threading.Thread(target=job, args=(descriptor, *given)) for job, *given in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    monkeypatch.undo()
    assert found.tobytes() == b"defabc"
    assert os.read(opened(path), 99) == b"abcdefgh\n\x1a"


def test_offsets_past_four_gigabytes(tmp_path, opened):
    descriptor, found = opened(tmp_path / "sparse"), np.ones(8, np.uint8)
    system.write_at(descriptor, b"far", 2**32 + 1)
    assert found[: system.read_into(descriptor, found, 2**32)].tobytes() == b"\0far"
    (tmp_path / "sparse").unlink()


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (65_535, 2), (70_001, 99_999), (199_990, 99)])
def test_reading_past_the_cache(tmp_path, offset, size):
    (path := tmp_path / "file").write_bytes(content := np.random.default_rng(0).bytes(200_000))
    assert windows.read_from_disk(path, offset, size) == content[offset : offset + size]


@pytest.mark.parametrize("part", ["header", "body"])
def test_no_source_goes_if_the_disk_differs_from_the_cache(master, monkeypatch, part):
    read, before = windows.read_from_disk, names_in(master.parent)

    def flawed(path, offset, size):
        data = read(path, offset, size)
        if len(data):
            data[-1 if part == "body" else 100] ^= 1
        return data

    monkeypatch.setattr(windows, "read_from_disk", flawed)
    with raises_naming(qem_dask.DamagedFileError, "scan.qem"):
        qem_dask.convert(master, master.parent.with_name("scan.qem"), delete_source=True, patience=0)
    assert names_in(master.parent) == before


def test_the_copy_is_synced_under_its_name_before_a_source_goes(master, monkeypatch):
    output, synced = master.parent.with_name("scan.qem"), []
    monkeypatch.setattr(system, "sync_path", lambda path: synced.append((path, master.exists())))
    qem_dask.convert(master, output, delete_source=True, patience=0)
    assert ((output, True) in synced, master.exists()) == (True, False)


def test_no_file_goes_if_one_is_read_only(master, monkeypatch):
    before, access = names_in(master.parent), os.access
    # Wine lets the administrator write to any file.
    monkeypatch.setattr(
        os, "access", lambda path, mode: (path, mode) != (master, os.W_OK) and access(path, mode)
    )
    report = qem_dask.convert(master, master.parent.with_name("scan.qem"), delete_source=True, patience=0)
    assert_names(report.not_deleted, master.name)
    assert names_in(master.parent) == before


def test_a_writer_is_told_from_a_reader(master):
    shard = shard_of(master, 2)
    with master.open("rb"):
        assert not any(map(system.is_open_for_writing, [master, shard, master.with_name("absent")]))
        with shard.open("ab"):
            assert list(map(system.is_open_for_writing, [master, shard])) == [False, True]


@pytest.mark.parametrize(
    "spelling", ["{drive}{rest}", "{drive}{slashed}", "{drive}{upper}", "{rest}", r"\\?\{drive}{rest}"]
)
def test_ways_to_spell_a_path(tmp_path, monkeypatch, spelling):
    master = write_acquisition(tmp_path / "Åsa's grid 試料", DATA, 6, stem="négatif 1")
    monkeypatch.chdir(tmp_path)
    drive, rest = os.path.splitdrive(master)
    given = spelling.format(drive=drive, rest=rest, slashed=rest.replace("\\", "/"), upper=rest.upper())
    report = qem_dask.convert(given, verify=True)
    assert (report.verified, report.complete, report.output.parent.samefile(master.parent)) == (True,) * 3
    assert np.array_equal(qem_dask.open(report.output)[...], DATA)


@pytest.mark.slow
def test_the_command_expands_patterns_and_prints_any_name_to_a_pipe(tmp_path):
    master = write_acquisition(tmp_path / "試料 é", DATA, 6)
    line = [sys.executable, "-m", "qem_dask", "convert", master.with_name("*_master.h5"), "--verify"]
    finished = subprocess.run(line, capture_output=True)
    assert (finished.returncode, b"verified" in finished.stdout) == (0, True), finished.stderr
    assert np.array_equal(qem_dask.open(master.with_name("scan.qem"))[...], DATA)
