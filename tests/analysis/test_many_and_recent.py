"""Loading a list of scans, and the blocks that are kept for the next frame."""

import os
import shutil

import faults
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition

import qem_dask

DATA = [poisson((4, 512, 8, 8), seed=seed) for seed in range(3)]


@pytest.fixture
def paths(tmp_path):
    standard = qem_dask.convert(DATA[0], tmp_path / "a.qem").output
    compact = qem_dask.convert(DATA[2], tmp_path / "c.qem", codec="compact").output
    return [standard, write_acquisition(tmp_path, DATA[1]), compact]


def counting(monkeypatch, name):
    return faults.calls_to(monkeypatch.setattr, name)


def test_a_list_gives_scans_in_its_order(paths, tmp_path, backend_name):
    scans = qem_dask.load(
        paths, mirrors=[shutil.copy(paths[2], tmp_path / "mirror.qem")], backend=backend_name
    )
    assert [np.array_equal(scan[...], data) for scan, data in zip(scans, DATA, strict=True)] == [True] * 3
    assert qem_dask.load([]) == []
    with pytest.raises(qem_dask.SourceError, match=r"2 scans.*mirrors"):
        qem_dask.load(paths[:2], mirrors=[paths[2]])


def test_a_list_that_cannot_fit_is_refused_before_the_work(paths, monkeypatch):
    faults.swap(monkeypatch.setattr, "room to work", 0)
    faults.swap(monkeypatch.setattr, "measure memory", lambda *_, **__: 2 * paths[0].stat().st_size)
    held = counting(monkeypatch, "load")
    with pytest.raises(MemoryError, match="3 scans"):
        qem_dask.load([paths[0]] * 3, backend="cpu")
    assert not held
    assert len(qem_dask.load([paths[0]] * 2, backend="cpu")) == 2


def test_a_compact_scans_sums_are_made_once_when_needed(paths, monkeypatch, backend_name):
    made, scan = counting(monkeypatch, "make sums"), qem_dask.load(paths[2], backend=backend_name)
    scan.mean_pattern()
    assert not made
    for _ in range(2):
        assert np.array_equal(scan.virtual_image(scan.valid), DATA[2].sum(axis=(2, 3)))
    assert len(made) == 1


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="this system has no owners")
def test_the_cache_is_not_asked_about_anothers_file(paths, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: paths[0].stat().st_uid + 1)
    with paths[0].open("rb") as file:
        assert faults.current("cached pages")(file.fileno(), 0, 4096) is None


@pytest.mark.parametrize("opened", [qem_dask.open, qem_dask.load])
def test_walking_along_rows_decodes_each_block_about_once(paths, monkeypatch, opened):
    scan, decoded = opened(paths[0], backend="cpu"), counting(monkeypatch, "decode")
    for row, column in np.ndindex(2, 512):
        frame = scan[row, column]
        assert np.array_equal(frame, DATA[0][row, column])
        frame[...] = 9  # it is the caller's own
    assert np.array_equal(scan[1, ::-7, 2:5, 3], DATA[0][1, ::-7, 2:5, 3])
    assert len(decoded) == 3


def test_blocks_stay_within_their_budget_and_go_with_their_scan(paths, monkeypatch):
    faults.swap(monkeypatch.setattr, "recent bytes", 2 * DATA[0][0].nbytes)
    scan, (kept, _) = qem_dask.open(paths[0], backend="cpu"), faults.current("recent blocks")()
    for row in range(4):
        assert np.array_equal(scan[row, 5], DATA[0][row, 5])
    assert [block.start for _, block in kept] == [1024, 1536]
    del scan
    assert not kept
