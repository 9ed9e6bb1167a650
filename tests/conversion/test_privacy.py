"""Nothing that is written is more open than its source."""

import os
import stat

import file_systems
import h5py
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from systems import IS_WINDOWS, posix_only

import qem_dask

pytestmark = posix_only("modes")
DATA = poisson((4, 4, 6, 6))
OTHER_GROUP = 4242


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def source_with(tmp_path, file_mode, folder_mode, group=-1):
    master = write_acquisition(tmp_path / "raw/monday", DATA)
    for path in (*master.parent.iterdir(), master.parent):
        os.chown(path, -1, group)
        path.chmod(folder_mode if path.is_dir() else file_mode)
    return master


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [
        (0o600, 0o700, 0o600),
        (0o644, 0o700, 0o600),
        (0o600, 0o755, 0o600),
        (0o640, 0o750, 0o640),
        (0o444, 0o755, 0o644),
        (0o666, 0o777, 0o644),
    ],
)
def test_copies_and_all_that_is_made_from_them(tmp_path, file_mode, folder_mode, expected):
    master = source_with(tmp_path, file_mode, folder_mode)
    (report,) = qem_dask.convert(tmp_path / "raw", tmp_path / "archive", parity=True).reports
    qem_dask.verify(copy := report.output, master)
    assert [mode_of(path) for path in copy.parent.iterdir()] == [expected] * 3
    assert mode_of(copy.parent) == folder_mode & 0o755

    (out := tmp_path / "out").mkdir()
    qem_dask.amend(copy, note="Private")
    for name in ("a.qem", "a.npy", "a.zarr", "a_master.h5", "a_embedded.zip"):
        qem_dask.export(copy, out / name)
    qem_dask.protect(out / "a.qem")
    qem_dask.load(master).save(out / "loaded.qem")
    qem_dask.open(master).derive(bin=2).save(out / "binned.qem")
    qem_dask.conversion_graph(master, out / "graph.qem").compute(scheduler="threads")
    qem_dask.preview(master, out / "a.png")
    assert {path.name for path in out.rglob("*") if mode_of(path) & ~0o111 != expected} == set()


def test_a_file_is_private_while_it_is_written(tmp_path, monkeypatch):
    master = source_with(tmp_path, 0o600, 0o700)
    modes = set()
    file_systems.observe(
        monkeypatch.setattr, "write all", lambda descriptor: modes.add(os.fstat(descriptor).st_mode)
    )
    qem_dask.convert(master, tmp_path / "scan.qem", parity=True)
    assert set(map(stat.S_IMODE, modes)) == {0o600}


def test_a_replacement_is_no_more_open_than_its_source_or_the_file_that_it_replaces(tmp_path):
    master = source_with(tmp_path, 0o640, 0o755)
    for before, after in ((0o644, 0o640), (0o400, 0o400)):
        qem_dask.convert(master, out := tmp_path / "scan.qem", overwrite=True)
        out.chmod(before)
        qem_dask.convert(master, out, overwrite=True)
        assert mode_of(out) == after


@pytest.mark.skipif(IS_WINDOWS or os.geteuid() != 0, reason="only root can give a file to any group")
@pytest.mark.parametrize("may_change_group", [True, False])
def test_what_a_group_may_read_no_other_group_gets(tmp_path, monkeypatch, may_change_group):
    master = source_with(tmp_path, 0o640, 0o755, OTHER_GROUP)
    if not may_change_group:
        monkeypatch.setattr(os, "chown", lambda *_: None)
    copy = qem_dask.convert(master, tmp_path / "scan.qem").output
    expected = (OTHER_GROUP, 0o640) if may_change_group else (os.getegid(), 0o600)
    assert (copy.stat().st_gid, mode_of(copy)) == expected


@pytest.mark.parametrize("library", ["numpy", "h5py", "zarr"])
def test_an_array_that_lies_in_a_private_file(tmp_path, library):
    path = tmp_path / "private"
    if library == "numpy":
        array = np.lib.format.open_memmap(path, "w+", DATA.dtype, DATA.shape)
    elif library == "h5py":
        array = h5py.File(path, "w").create_dataset("frames", data=DATA)
    else:
        array = pytest.importorskip("zarr").array(DATA, store=str(path))
    path.chmod(0o700)
    assert mode_of(qem_dask.convert(array, tmp_path / "scan.qem").output) == 0o600
