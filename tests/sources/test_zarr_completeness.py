"""Zarr stores that are aborted, half copied or sparse, or that hold other files than their own."""

import errno
import os
import shutil
import sys

import faults
import numpy as np
import pytest
from layouts import assert_converts, assert_refused, counts, processing_of
from messages import assert_names, raises_naming
from qem_files import header_of
from systems import make_pipe, needs_pipes, needs_symlinks

import qem_dask
from qem_dask import IncompleteSourceError, SourceError

zarr = pytest.importorskip("zarr", "3")
SCAN = counts(8, 4)
ROW = (1, 4, 6, 8)
LAYOUTS = {
    "zarr 2": {"zarr_format": 2},
    "zarr 2, nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "zarr 3": {},
    "zarr 3, flat": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "zarr 3, old keys": {"chunk_key_encoding": {"name": "v2"}},
    "one shard": {"shards": SCAN.shape},
    "several shards": {"shards": (2, 4, 6, 8)},
}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "night" / "scan.zarr"


def write_rows(store, rows, data=SCAN, chunks=ROW, **layout):
    array = zarr.create_array(store, shape=data.shape, dtype=data.dtype, chunks=chunks, **layout)
    for row in rows:
        array[row] = data[row]
    return array


def tree(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_aborted_store_is_refused_or_cut_short(store, layout):
    write_rows(store, range(3), **LAYOUTS[layout])
    with raises_naming(IncompleteSourceError, 5, 8, "12-31") as caught:
        qem_dask.convert(store)
    assert "--allow-incomplete" in caught.value.advice
    report = assert_converts(store, SCAN[:3], keep=["scan.zarr"], allow_incomplete=True)
    assert processing_of(report)["incomplete_scan_truncation"]["planned_scan_shape"] == [8, 4]


@pytest.mark.parametrize("layout", ["zarr 2", "zarr 3", "several shards"])
def test_a_store_with_frames_after_its_gaps_keeps_them_all(store, layout):
    array = write_rows(store, [0, 1, 5, 6], **LAYOUTS[layout])
    assert_refused(store, "8-19, 28-31")
    report = assert_converts(store, array[...], keep=["scan.zarr"], allow_incomplete=True)
    assert_names(report.left_out[0], "8-19, 28-31")


def test_absent_chunks_are_found_whichever_axes_are_the_scans(store):
    array = zarr.create_array(store, shape=SCAN.T.shape, dtype=SCAN.dtype, chunks=(4, 6, 4, 2))
    array[..., :6] = SCAN.T[..., :6]
    assert_refused(store, "24-31", axes="kx,ky,x,y")
    assert_converts(store, SCAN[:6], keep=["scan.zarr"], axes="kx,ky,x,y", allow_incomplete=True)


def test_a_blank_part_of_the_detector_needs_no_chunks(store, tmp_path):
    data = SCAN.copy()
    data[..., 4:] = 0
    write_rows(store, range(8), data, chunks=(1, 4, 6, 4))
    qem_dask.restore(assert_converts(store, data).output, tmp_path / "back")
    assert tree(tmp_path / "back" / store.name) == tree(store)


def test_without_a_fill_value_every_chunk_is_needed(store):
    write_rows(store, range(8), chunks=(1, 4, 6, 4), zarr_format=2, fill_value=None)
    (store / "6.0.0.1").unlink()
    assert_refused(store, "24-27")


def test_blank_frames_that_have_their_chunks_come_back_with_them(store):
    data = SCAN.copy()
    data[2] = data[7] = 0
    write_rows(store, range(8), data, config={"write_empty_chunks": True})
    assert_converts(store, data)


@pytest.mark.parametrize(
    ("layout", "length"), [("zarr 3", 0), ("several shards", 20), ("several shards", -50)]
)
def test_a_chunk_that_is_cut_short(store, layout, length):
    write_rows(store, range(8), **LAYOUTS[layout])
    (chunk := store / "c/3/0/0/0").write_bytes(chunk.read_bytes()[:length])
    with raises_naming(IncompleteSourceError, chunk):
        qem_dask.convert(store)


def test_a_shard_that_its_disk_fails_to_find_is_not_blank(store, monkeypatch):
    def stat(path, **options):
        if os.fspath(path) == str(shard):
            monkeypatch.undo()
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_stat(path, **options)

    write_rows(store, range(8), **LAYOUTS["several shards"])
    scan, shard, real_stat = qem_dask.open(store), store / "c/1/0/0/0", os.stat
    monkeypatch.setattr(os, "stat", stat)
    with raises_naming(SourceError, shard):
        scan[2]


@pytest.mark.parametrize("item_bytes", [3, 16])
def test_blosc_with_items_of_an_odd_size_is_not_taken_for_damaged(store, item_bytes):
    blosc = zarr.codecs.BloscCodec(shuffle="bitshuffle", typesize=item_bytes)
    write_rows(store, range(8), compressors=blosc)
    assert_converts(store, SCAN)


@pytest.mark.parametrize("version", [2, 3])
def test_stray_files_and_empty_folders_come_back(store, tmp_path, version):
    write_rows(store, range(8), zarr_format=version)
    strays = {2: ["c/0/0/0/0", "c.0.0.0.0", "00.0.0.0", "8.0.0.0"], 3: ["0.0.0.0", "c/0.0.0.0", "c/0/0/0/00"]}
    odd_names = [os.fsdecode(b"caf\xe9")] if sys.platform == "linux" else []
    for name in (*strays[version], "0/0/0/0", "notes/2026.03", *odd_names):
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_bytes(os.fsencode(name))
    (store / "empty" / "too").mkdir(parents=True)
    qem_dask.restore(assert_converts(store, SCAN).output, tmp_path / "back")
    assert tree(tmp_path / "back" / store.name) == tree(store)


def test_a_stray_file_cannot_stand_in_for_a_chunk(store):
    write_rows(store, range(8))
    shutil.move(store / "c/7/0/0/0", store / "7.0.0.0")
    assert_refused(store, "28-31")


@needs_pipes
@needs_symlinks
def test_what_could_not_be_read_to_its_end_is_refused(store):
    write_rows(store, range(8))
    make_pipe(store / "pipe")
    assert_refused(store, str(store / "pipe"))
    (store / "pipe").unlink()
    (store / "loop").symlink_to(store)
    assert_refused(store, str(store / "loop"))


@pytest.mark.parametrize("name", ["c/late", "notes", "zarr.json", "c/0/0/0/0"])
def test_every_file_of_a_store_is_watched(store, tmp_path, name, monkeypatch):
    def touch(_):
        (store / name).touch()
        os.utime(store / name, (1e9, 1e9))

    def fingerprint():
        header = header_of(qem_dask.convert(store, tmp_path / "copy.qem", overwrite=True).output)
        return header["scientific_metadata"]["extensions"]["qem_dask"]["fingerprint"]

    write_rows(store, range(8))
    (store / "notes").write_text("a note")
    before = fingerprint()
    faults.at(monkeypatch.setattr, "encode", touch, is_after=True)
    with raises_naming(IncompleteSourceError, "scan.zarr", "changed"):
        qem_dask.convert(store)
    assert fingerprint() != before


def test_a_falling_scan_axis_puts_the_gap_first(store):
    coordinates = {"y": ("y", -np.arange(8.0), {"units": "nm"})}
    labelled = pytest.importorskip("xarray").DataArray(SCAN, coordinates, ["y", "x", "ky", "kx"], "counts")
    labelled.to_dataset().to_zarr(store, consolidated=False, encoding={"counts": {"chunks": ROW}})
    shutil.rmtree(store / "counts/c/7")
    assert_refused(store, "0-3")
