"""Restored files have their modes and dates again, and are never more open than the source."""

import os
import stat
from pathlib import Path
from tempfile import TemporaryDirectory

import faults
import pytest
from acquisitions import shard_of, write_acquisition
from detectors import write_merlin
from layouts import counts, write_stem_companion
from qem_files import join, split
from systems import posix_only

import qem_dask

pytestmark = posix_only("modes")
SCAN, LONG_AGO = counts(4, 4), 1_500_000_000_123_456_000


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def stamps(folder):
    return {path.relative_to(folder): (mode_of(path), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def write(kind, folder):
    if kind == "hdf5":
        write_stem_companion(master := write_acquisition(folder, SCAN, 8), 4, 4)
        return master
    folder.mkdir()
    if kind == "merlin":
        pytest.importorskip("rsciio.quantumdetector")
        return write_merlin(folder / "scan.mib", SCAN)
    pytest.importorskip("zarr", "3").create_array(folder / "scan.zarr", data=SCAN, chunks=(2, 4, 6, 8))
    return folder / "scan.zarr"


@pytest.mark.parametrize("kind", ["hdf5", "merlin", "zarr"])
def test_modes_and_dates_come_back(tmp_path, kind):
    source = write(kind, tmp_path / "night")
    for index, path in enumerate(sorted(source.parent.rglob("*"))):
        path.chmod([0o750, 0o550, 0o700][index % 3] if path.is_dir() else [0o640, 0o400, 0o664][index % 3])
        os.utime(path, ns=(0, LONG_AGO + index * 10**9))
    source.parent.chmod(0o750)
    qem_dask.restore(qem_dask.convert(source, tmp_path / "scan.qem").output, tmp_path / "new" / "back")
    assert stamps(tmp_path / "new" / "back") == stamps(source.parent)
    assert [mode_of(tmp_path / name) for name in ("new", "new/back")] == [0o750, 0o750]


@pytest.mark.parametrize("kind", ["hdf5", "merlin", "zarr"])
def test_restored_files_are_private_while_they_are_written(tmp_path, monkeypatch, kind):
    copy, seen = qem_dask.convert(write(kind, tmp_path / "night")).output, []

    def look(_):
        (staging,) = (tmp_path / "back").iterdir()
        seen.extend(mode_of(path) & 0o077 for path in (staging.parent, staging, *staging.iterdir()))

    faults.at(monkeypatch.setattr, "compare", look)
    qem_dask.restore(copy, tmp_path / "back")
    assert set(seen) == {0}


def test_no_setuid_bit_comes_back(tmp_path):
    (master := write("hdf5", tmp_path / "night")).chmod(0o6755)
    header, body = split(copy := qem_dask.convert(master).output)
    assert header["metadata"]["source_files"][0]["mode"] == 0o755
    header["metadata"]["source_files"][0]["mode"] = 0o7755
    assert mode_of(qem_dask.restore(join(copy, header, body), tmp_path / "back").output) == 0o755


def test_rights_of_a_group_go_to_no_other(tmp_path, monkeypatch):
    (master := write("hdf5", tmp_path / "night")).chmod(0o660)
    header, body = split(copy := qem_dask.convert(master).output)
    header["metadata"]["source_files"][0]["group"] += 1

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    assert mode_of(qem_dask.restore(join(copy, header, body), tmp_path / "back").output) == 0o600


def test_files_that_only_their_folder_kept_private_stay_so(tmp_path):
    master = write("hdf5", tmp_path / "night")
    master.parent.chmod(0o700)
    copy = qem_dask.convert(master).output
    qem_dask.restore(copy, tmp_path / "new")
    assert (mode_of(tmp_path / "new"), mode_of(shard_of(tmp_path / "new" / master.name, 1))) == (0o700, 0o644)
    with TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        if not all(mode_of(each) & stat.S_IXOTH for each in Path(public).resolve().parents):
            pytest.skip("the folder for temporary files is private")
        assert {mode_of(path) for path in qem_dask.restore(copy, public).files} == {0o600}


@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o644, 0o755)])
def test_an_older_file_gives_back_none_more_open_than_itself(tmp_path, mode, folder_mode):
    header, body = split(qem_dask.convert(write("hdf5", tmp_path / "night")).output)
    metadata = header["metadata"]
    metadata["source_files"] = [
        {key: each[key] for key in ("name", "bytes")} for each in metadata["source_files"]
    ]
    del metadata["source_folder"]
    (old := join(tmp_path / "old.qem", header, body)).chmod(mode)
    assert {mode_of(path) for path in qem_dask.restore(old, tmp_path / "back").files} == {mode}
    assert mode_of(tmp_path / "back") == folder_mode
