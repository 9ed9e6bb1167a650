"""What it takes to be called verified: storage was read, and by something that cannot vouch for itself."""

import os
import sys

import faults
import numpy as np
import pytest
from acquisitions import names_in, poisson, write_acquisition
from command_line import run_json
from messages import raises_naming, warns_naming

import qem_dask
from qem_dask import DamagedFileError, MismatchError, QemWarning

DATA = poisson((8, 8, 12, 12))
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems are imitated on Linux")


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "raw", DATA)


@pytest.fixture
def copy(master, tmp_path):
    return qem_dask.convert(master, tmp_path / "scan.qem").output


@pytest.fixture
def lasting_cache(monkeypatch):
    """A system on which a file cannot be made to leave the page cache."""
    monkeypatch.delattr(os, "posix_fadvise")
    faults.swap(monkeypatch.setattr, "is in memory", lambda descriptor: False)


@linux_only
@pytest.mark.usefixtures("lasting_cache")
@pytest.mark.parametrize("is_valid", [True, False])
def test_where_the_cache_cannot_be_dropped_the_disk_is_read_past_it(master, tmp_path, monkeypatch, is_valid):
    read = faults.current("read past cache")
    if read(master, 0, 65536) is None:
        pytest.skip("this file system has no direct reads")

    def from_disk(*place):
        data = read(*place)
        data[-1] ^= not is_valid
        return data

    faults.swap(monkeypatch.setattr, "read past cache", from_disk)
    if is_valid:
        assert qem_dask.convert(master, tmp_path / "scan.qem", verify=True).verified
    else:
        with raises_naming(DamagedFileError, "scan.qem"):
            qem_dask.convert(master, tmp_path / "scan.qem", verify=True)
        assert names_in(tmp_path) == ["raw"]


@linux_only
@pytest.mark.usefixtures("lasting_cache")
def test_where_neither_can_be_done_nothing_says_verified(master, copy, tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "read past cache", lambda *_: None)
    calls = [
        lambda: qem_dask.convert(master, tmp_path / "new.qem", verify=True),
        lambda: qem_dask.verify(copy, master),
        *(
            lambda name=name: qem_dask.export(copy, tmp_path / name, verify=True)
            for name in ("a.qem", "a.npy", "a.zarr", "a_master.h5", "a_embedded.zip")
        ),
    ]
    for call in calls:
        with warns_naming(QemWarning, tmp_path):
            assert call().verified is False
    assert [each["verified_earlier"] for each in qem_dask.catalog(tmp_path).files] == [False] * 3
    for line in (["verify", copy, master], ["convert", master, "--verify"]):
        report = run_json(*line, status=1)
        assert (report["verified"], report["counts_compared"]) == (False, DATA.size)


@linux_only
def test_without_fadvise_a_mapping_is_invalidated_as_macos_needs(master, copy, monkeypatch):
    drop, calls = os.posix_fadvise, []

    def msync(address, size, flags):
        calls.append((size, flags))
        with copy.open("rb") as file:
            drop(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    monkeypatch.delattr(os, "posix_fadvise")
    faults.swap(monkeypatch.setattr, "msync", msync)
    faults.swap(monkeypatch.setattr, "read past cache", lambda *_: None)
    assert qem_dask.verify(copy, master).verified
    assert calls == [(copy.stat().st_size, 2)]


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("writer", ["convert", "verify later", "save"])
def test_a_webgpu_adapter_does_not_vouch_for_its_own_encoding(master, tmp_path, monkeypatch, writer):
    """Its fault is in what encoding and comparing share, so that it would find its own copy right."""
    wrong = DATA.reshape(64, -1) + (np.arange(64) == 20)[:, None].astype(DATA.dtype)

    def faulty(original, backend, first, frames, *rest):
        if backend.name.startswith("webgpu") and frames is not None:
            frames = frames._replace(dense=wrong[frames.positions], packed=())
        return original(backend, first, frames, *rest)

    for point in ("encode", "load", "compare"):
        faults.wrap(monkeypatch.setattr, point, faulty)
    faults.swap(monkeypatch.setattr, "random frames", 0)
    out = tmp_path / "scan.qem"
    write = {
        "convert": lambda: qem_dask.convert(master, out, verify=True, backend="webgpu"),
        "verify later": lambda: qem_dask.verify(
            qem_dask.convert(master, out, backend="webgpu").output, master, backend="webgpu"
        ),
        "save": lambda: qem_dask.load(master, backend="webgpu").save(out, verify=True),
    }[writer]
    with raises_naming(MismatchError, 144, f"{DATA.size:,}"):
        write()


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
@pytest.mark.parametrize("verify", [False, True])
def test_a_saved_scan_remembers_whether_it_was_verified(master, tmp_path, opener, verify):
    path = opener(master).save(tmp_path / "scan.qem", verify=verify)
    assert bool(qem_dask.info(path)["verified_earlier"]) is verify
