"""Disks that fill or fail, file systems that lack features, and sources that vanish."""

import errno
import itertools
import os
import shutil
import stat
from types import SimpleNamespace

import faults
import file_systems
import pytest
from acquisitions import names_in, shard_of
from clusters import make_sample
from qem_files import body_of, flip_bit
from systems import IS_WINDOWS, literal, posix_only

import qem_dask
from qem_dask import DamagedFileError, OutputError, SourceError

JOURNAL = literal("scan.qem.qem_dask.journal")  # which an error names if its work can be resumed


@pytest.fixture
def sample(tmp_path):
    return make_sample(tmp_path, 8)


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def test_too_little_space_is_refused_before_any_work(sample, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OutputError, match=r"scan\.qem.*\b1 kB"):
        qem_dask.convert(sample.master, output)
    assert names_in(output.parent) == []


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_disk_that_fills_keeps_the_work_for_later(sample, output, monkeypatch, number):
    with monkeypatch.context() as patch:
        file_systems.fail(patch.setattr, "write all", number, lambda _, data, at: at > len(sample.body) // 2)
        with pytest.raises(OutputError, match=f"(?s){literal(output)}.*{os.strerror(number)}.*{JOURNAL}"):
            qem_dask.convert(sample.master, output)
    assert not output.exists()
    assert qem_dask.convert(sample.master, output).resumed_frames >= 3 * faults.CHUNK_FRAMES
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


@pytest.mark.parametrize("call", ["sync", "write back"])
@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_sync_that_fails_once_is_an_error_and_nothing_is_kept(sample, output, monkeypatch, call, number):
    output.write_bytes(b"old")
    calls = itertools.count()
    file_systems.fail(monkeypatch.setattr, call, number, lambda *_: not next(calls))
    with pytest.raises(OutputError, match=f"{literal(output)}.*{os.strerror(number)}"):
        qem_dask.convert(sample.master, output, overwrite=True)
    assert (output.read_bytes(), names_in(output.parent)) == (b"old", [output.name])


@posix_only("way to sync a folder")
def test_a_folder_that_fails_to_sync_is_an_error(sample, output, monkeypatch):
    file_systems.fail(monkeypatch.setattr, "sync", errno.EIO, is_folder)
    with pytest.raises(OutputError, match=f"{literal(output)}.*{os.strerror(errno.EIO)}"):
        qem_dask.convert(sample.master, output)


@posix_only("way to sync a folder")
def test_the_file_is_synced_before_it_is_named_and_the_folder_after(sample, output, monkeypatch):
    synced = []
    file_systems.observe(
        monkeypatch.setattr, "sync", lambda each: synced.append((is_folder(each), output.exists()))
    )
    qem_dask.convert(sample.master, output)
    assert synced == [(False, False), (True, True)]


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_an_unwritable_folder_is_named(sample, output, monkeypatch, number):
    file_systems.fail(monkeypatch.setattr, "open", number, lambda path, *_: path.parent == output.parent)
    with pytest.raises(OutputError, match=f"{literal(output)}.*{os.strerror(number)}"):
        qem_dask.convert(sample.master, output)
    assert names_in(output.parent) == []


def test_short_writes_are_completed(sample, output, monkeypatch):
    file_systems.write_at_most(monkeypatch.setattr, 999)
    assert body_of(qem_dask.convert(sample.master, output).output) == sample.body


def test_bytes_that_storage_changed_are_not_published(sample, output, monkeypatch):
    faults.at(monkeypatch.setattr, "seal", lambda _: flip_bit(next(output.parent.glob("*.partial-*")), -5000))
    with pytest.raises(DamagedFileError, match=literal(output)):
        qem_dask.convert(sample.master, output, verify=True)
    assert names_in(output.parent) == []


def test_a_source_that_vanishes_is_named_and_resumed_when_it_returns(sample, output, monkeypatch, tmp_path):
    folder, away = sample.master.parent, tmp_path / "unmounted"
    with monkeypatch.context() as patch:
        faults.at(patch.setattr, "record", lambda _: folder.rename(away))
        # A small scan may be read to its end before anything is written.
        faults.narrow_window(patch.setattr)
        with pytest.raises(
            SourceError, match=f"(?s){literal(folder / 'scan_')}.*(No such file|not found).*{JOURNAL}"
        ):
            qem_dask.convert(sample.master, output)
    assert not output.exists()
    away.rename(folder)
    assert qem_dask.convert(sample.master, output).resumed_frames
    assert body_of(output) == sample.body


def test_a_source_that_changes_during_the_run_is_not_published(sample, output, monkeypatch):
    faults.at(monkeypatch.setattr, "record", lambda _: os.utime(shard_of(sample.master, 1), (1, 1)))
    with pytest.raises(SourceError, match=r"scan_data_000001\.h5"):
        qem_dask.convert(sample.master, output)
    assert names_in(output.parent) == []


@pytest.fixture(params=["nothing", "no-replace renames", "hard links too", "every special call"])
def lacking(request, monkeypatch):
    """What the file system, or the operating system, does not have."""
    if IS_WINDOWS and request.param != "nothing":
        pytest.skip("Windows has calls of its own for these")
    if request.param != "nothing":
        file_systems.lack_no_replace_renames(monkeypatch.setattr)
    if request.param in ("hard links too", "every special call"):
        monkeypatch.setattr(os, "link", file_systems.failing(os.link, errno.EPERM))
    if request.param == "every special call":
        monkeypatch.setattr("fcntl.flock", file_systems.failing(None, errno.ENOLCK))
        file_systems.lack_write_back(monkeypatch.setattr)
        for name in ("preadv", "posix_fadvise"):
            monkeypatch.delattr(os, name, raising=False)


@pytest.mark.usefixtures("lacking")
def test_publishing_works_everywhere_and_replaces_nothing(sample, output, monkeypatch):
    assert body_of(qem_dask.convert(sample.master, output, verify=True).output) == sample.body
    assert names_in(output.parent) == [output.name]
    output.unlink()
    faults.at(monkeypatch.setattr, "publish", lambda _: output.write_bytes(b"somebody else's"))
    with pytest.raises(OutputError, match="--overwrite"):
        qem_dask.convert(sample.master, output)
    assert (output.read_bytes(), names_in(output.parent)) == (b"somebody else's", [output.name])


@posix_only("need to publish by a link")
def test_a_link_that_nfs_made_but_denies_counts_as_made(sample, output, monkeypatch):
    link = os.link

    def link_and_deny(source, target):
        link(source, target)
        raise FileExistsError

    file_systems.lack_no_replace_renames(monkeypatch.setattr)
    monkeypatch.setattr(os, "link", link_and_deny)
    qem_dask.convert(sample.master, output)
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


@pytest.mark.parametrize(
    ("refusal", "expected"), [(None, "full"), (errno.ENOTSUP, "plain"), (errno.EIO, "EIO")]
)
def test_macos_flushes_the_drive_and_falls_back_only_where_it_cannot(monkeypatch, refusal, expected):
    assert file_systems.sync_as_macos(monkeypatch.setattr, refusal) == [expected]
