"""A source that was touched is not called changed. One whose bytes changed is, whatever its time says."""

import os
import shutil
from functools import partial

import faults
import h5py
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from qem_files import body_of

import qem_dask
from qem_dask import MismatchError, SourceError

DATA = poisson((4, 512, 4, 4))


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "raw", DATA, 700, chunks=None)


def chmod(master):
    shard_of(master, 1).chmod(0o444)


def hard_link(master):
    os.link(shard_of(master, 1), master.parent.parent / "backup")


def new_inode(master):
    os.replace(shutil.copy2(shard_of(master, 1), master.parent.parent), shard_of(master, 1))


def rewrite(master):
    shard = shard_of(master, 1)
    before = shard.stat()
    with h5py.File(shard) as file:
        start = file["entry/data/data"].id.get_offset()
    with shard.open("r+b") as file:
        file.seek(start + 64)
        file.write(b"\x77")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def after(monkeypatch, point, action):
    faults.at(monkeypatch.setattr, point, lambda _: action(), is_after=True)


def interrupted(master, output):
    with pytest.MonkeyPatch.context() as patch:
        faults.at(patch.setattr, "seal", faults.interrupt)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(master, output)


@pytest.mark.parametrize("touch", [chmod, hard_link, new_inode])
def test_a_touch_ends_no_run_and_discards_no_work(master, output, monkeypatch, touch):
    interrupted(master, output)
    touch(master)
    assert qem_dask.convert(master, output).resumed_frames == 2048
    (master.parent.parent / "backup").unlink(missing_ok=True)
    after(monkeypatch, "finish", lambda: touch(master))
    assert qem_dask.convert(master, output, overwrite=True).verified
    (master.parent.parent / "backup").unlink(missing_ok=True)
    after(monkeypatch, "compare", lambda: touch(master))
    assert qem_dask.verify(output, master).verified


def test_bytes_that_change_during_a_conversion(master, output, monkeypatch):
    after(monkeypatch, "finish", lambda: rewrite(master))
    with pytest.raises(SourceError, match=r"scan_\w+\.h5"):
        qem_dask.convert(master, output)
    assert names_in(output.parent) == []
    assert qem_dask.convert(master, output, verify=True).verified  # the change was the only fault


def test_bytes_that_change_during_a_verification(master, output, monkeypatch):
    qem_dask.convert(master, output)
    faults.at(monkeypatch.setattr, "verdict", lambda _: rewrite(master))  # no task sees it half done
    with pytest.raises(MismatchError, match=r"\b1\D+32,768"):
        qem_dask.verify(output, master)


def test_bytes_that_change_between_runs_are_remembered_through_a_second_interruption(master, output):
    interrupted(master, output)
    rewrite(master)
    interrupted(master, output)
    again, fresh = (qem_dask.convert(master, path) for path in (output, output.with_name("fresh.qem")))
    assert (again.resumed_frames, len(again.warnings)) == (0, len(fresh.warnings) + 1)
    assert body_of(output) == body_of(fresh.output)


@pytest.mark.parametrize("call", [partial(qem_dask.convert, dry=True), qem_dask.load], ids=["dry", "load"])
def test_a_master_that_is_emptied_before_it_is_embedded(master, monkeypatch, call):
    """These two need the master's bytes only at their end."""
    after(monkeypatch, "read box", lambda: master.write_bytes(b""))
    with pytest.raises(qem_dask.IncompleteSourceError, match=master.name):
        call(master)


def test_a_dry_run_does_not_keep_that_error_for_its_end(master, monkeypatch):
    faults.shrink(monkeypatch.setattr)
    faults.narrow_window(monkeypatch.setattr)
    encoded = faults.calls_to(monkeypatch.setattr, "encode")
    qem_dask.convert(master, dry=True)
    whole_pass = len(encoded)
    encoded.clear()
    after(monkeypatch, "read box", lambda: master.write_bytes(b""))
    with pytest.raises(qem_dask.IncompleteSourceError, match=master.name):
        qem_dask.convert(master, dry=True)
    assert len(encoded) < whole_pass
