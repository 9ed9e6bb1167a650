"""One flipped bit anywhere in a shard's structure, and small files that declare much."""

import json
import os
import struct
import subprocess
import sys
import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from acquisitions import cli, shard_of, write_acquisition
from faults import swap, wait_until
from layouts import (
    BSLZ4,
    DATA,
    assert_converts,
    assert_damaged,
    assert_incomplete,
    assert_refused,
    counts,
    edit,
    flat,
    write_file,
)
from messages import assert_names
from systems import meets_a_hang

import qem_dask

SCAN = counts(3, 3, detector=(8, 9))
FRAME = {"chunks": (1, 8, 9)}
STORAGES = {
    "bitshuffle+LZ4": FRAME | BSLZ4,
    "bitshuffle+zstd": FRAME | dict(hdf5plugin.Bitshuffle(cname="zstd")),
    "zstd": FRAME | dict(hdf5plugin.Zstd()),
    "LZ4": FRAME | dict(hdf5plugin.LZ4()),
    "gzip": FRAME | {"compression": "gzip"},
    "shuffle+gzip+checksum": FRAME | {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "LZF": FRAME | {"compression": "lzf"},
    "Blosc": FRAME | dict(hdf5plugin.Blosc()),
    "several frames a chunk": BSLZ4 | {"chunks": (2, 8, 9)},
    "parts of frames": {"chunks": (4, 5, 4), "compression": "gzip"},
    "growing": FRAME | BSLZ4 | {"maxshape": (None, 8, 9)},
    "uncompressed": FRAME,
    "contiguous": {"chunks": None},
}
FLIPS = os.environ.get("QEM_DASK_FLIPS", "120")  # or "all"


def flip(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        (byte,) = file.read(1)
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def bits_of_structure(shard):
    """All but the frames' own bytes, and the room that HDF5 leaves unused."""
    content = np.fromfile(shard, np.uint8)
    chosen = np.convolve(content != 0, np.ones(49), "same") > 0
    with h5py.File(shard) as file:
        dataset, extents = file[DATA].id, []
        if file[DATA].chunks:
            dataset.chunk_iter(lambda chunk: extents.append((chunk.byte_offset, chunk.size)))
        else:
            extents.append((dataset.get_offset(), dataset.get_storage_size()))
    for start, size in extents:
        chosen[start : start + size] = False
    return np.flatnonzero(chosen.repeat(8))


def outcome(master):
    """Convert with --via-hdf5, and say what came of it."""
    try:
        report = qem_dask.convert(master, verify=True, via_hdf5=True, overwrite=True, backend="cpu")
    except qem_dask.MismatchError:
        return "the readers disagree"
    except qem_dask.SourceError as error:
        return "refused" if "scan_" in str(error) else f"refused without a name: {error}"
    frames = qem_dask.open(report.output, backend="cpu")[...]
    if frames.shape == SCAN.shape and frames.tobytes() == SCAN.tobytes():
        return "unchanged"
    with h5py.File(shard_of(master, 1)) as file:
        is_retyped = not file[DATA].id.get_type().equal(h5py.h5t.STD_U16LE)
    return "of another type" if is_retyped else "other counts"


@pytest.mark.timeout(0 if FLIPS == "all" else 300)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.slow
@meets_a_hang
def test_a_flipped_bit_is_refused_or_changes_no_count(tmp_path, storage, capfd):
    master = write_acquisition(tmp_path, SCAN, **STORAGES[storage])
    shard, found = shard_of(master, 1), {}
    bits = bits_of_structure(shard)
    for bit in bits if FLIPS == "all" else np.random.default_rng(0).choice(bits, int(FLIPS), replace=False):
        flip(shard, bit)
        found.setdefault(outcome(master), []).append(int(bit))
        flip(shard, bit)
    assert found.pop("refused")
    assert found.pop("unchanged")
    found.pop("of another type", None)
    if storage in ("uncompressed", "contiguous"):  # any bytes are counts, wherever an address leads
        found.pop("other counts", None)
    assert found == {}
    assert capfd.readouterr() == ("", "")


def flip_after(path, mark, offset, bit):
    flip(path, 8 * (path.read_bytes().index(mark) + offset) + bit)


@pytest.mark.parametrize("storage", ["bitshuffle+LZ4", "zstd", "uncompressed"])
def test_a_chunk_that_its_index_has_lost(tmp_path, storage):
    master = write_acquisition(tmp_path, SCAN, **STORAGES[storage])
    flip_after(shard_of(master, 1), b"TREE\x01", 24 + 48 * 7 + 10, 0)
    assert_damaged(master, "scan_data_000001.h5", "index")


@pytest.mark.parametrize(
    "filters",
    [
        {"shuffle": True},
        {"shuffle": True, "compression": "gzip"},
        {"shuffle": True, **hdf5plugin.Zstd()},
        dict(hdf5plugin.Bitshuffle(cname="none")),
    ],
    ids=["alone", "before gzip", "before zstd", "of bits"],
)
def test_a_shuffle_is_skipped_only_with_all_other_filters(tmp_path, filters):
    master = write_acquisition(tmp_path, SCAN, **FRAME, **filters)
    with h5py.File(shard_of(master, 1), "a") as file:
        frame = file[DATA][3].tobytes()
        for content in (frame * 2, frame):  # HDF5 stores a new mask only along with a new size
            file[DATA].id.write_direct_chunk((3, 0, 0), content, filter_mask=0xFFFFFFFF)
    assert np.array_equal(qem_dask.open(master)[:], SCAN)
    flip_after(shard_of(master, 1), b"TREE\x01", 24 + 48 * 7 + 4, 0)
    assert_damaged(master, "scan_data_000001.h5", "frame 7")


@pytest.mark.parametrize(
    ("offset", "bit"),
    [(-24, 0), (-15, 0), (-25, 7)],
    ids=["the filter's message", "the number of filters", "the fill value's size"],
)
def test_damage_with_which_hdf5_crashes_or_reads_old_memory(tmp_path, offset, bit):
    master = write_acquisition(tmp_path, SCAN)
    flip_after(shard_of(master, 1), b"bitshuffle; see", offset, bit)
    assert_damaged(master, "scan_data_000001.h5")


def test_a_plugin_never_prints_into_the_json(tmp_path):
    master = write_acquisition(tmp_path, SCAN, **STORAGES["LZ4"])
    with h5py.File(shard_of(master, 1), "a") as file:
        chunk = file[DATA].id.read_direct_chunk((4, 0, 0))[1]
        file[DATA].id.write_direct_chunk((4, 0, 0), chunk[:12] + struct.pack(">I", 9) + b"\xff" * 9)
    assert_names(json.loads(cli("convert", master, "--json").stdout)["error"], "frame 4")


def test_a_block_size_of_zero_is_the_default(tmp_path, backend_name):
    data = counts(2, 2, detector=(96, 96))
    master = write_acquisition(tmp_path, data)
    with h5py.File(shard_of(master, 1), "a") as file:
        for origin in [(frame, 0, 0) for frame in range(4)]:
            chunk = file[DATA].id.read_direct_chunk(origin)[1]
            file[DATA].id.write_direct_chunk(origin, chunk[:8] + bytes(4) + chunk[12:])
    assert_converts(master, data, backend=backend_name)


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("shape", "storage"),
    [((2**26, 4, 4), BSLZ4 | {"chunks": (1, 4, 4)}), ((2**20, 2000, 2000), {"chunks": (1, 1, 1)})],
)
def test_a_small_file_that_declares_much(tmp_path, shape, storage, peak_bytes):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("data", shape, "u2", **storage)
    assert_incomplete(tmp_path / "scan.h5", "scan.h5", f"0-{shape[0] - 1}")
    assert peak_bytes() < 50e6 + 6 * shape[0]


def test_long_empty_strings_are_not_read(tmp_path, peak_bytes):
    with h5py.File(write_file(tmp_path / "scan.h5", {"data": SCAN}), "a") as file:
        file.create_dataset("notes", (64,), "S30000000")
    assert_converts(tmp_path / "scan.h5", SCAN)
    assert peak_bytes() < 100e6


def test_names_stay_on_one_line_and_can_be_typed_as_shown(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"a\x1b[31m": flat(SCAN), "b\nverified and complete": SCAN})
    message = assert_refused(path, r"/a\x1b[31m", r"/b\nverified and complete")
    assert message.isprintable()
    assert_converts(path, SCAN, dataset=r"/b\nverified and complete", keep=["scan.h5"], restores=False)


@pytest.mark.slow
@meets_a_hang
def test_a_damaged_heap_of_text_does_not_hang_one_conversion(tmp_path, monkeypatch):
    swap(monkeypatch.setattr, "helper seconds", 5)
    master = write_acquisition(tmp_path, SCAN, 4)
    edit(shard_of(master, 2), {"entry@NX_class": "NXentry", "entry/data@NX_class": "NXdata"})
    flip_after(shard_of(master, 2), b"GCOL", 73, 0)
    assert_refused(master, "scan_master.h5", "hang")


ORPHANING = """
import functools, sys
from qem_dask.execution.isolation import isolated
orphan = f"import os; os.symlink(str(os.getpid()), {sys.argv[1]!r}); os.kill(os.getppid(), 9)"
isolated("scan.h5", functools.partial(exec, orphan + "\\nwhile True: pass"), time_factor=0.02)
"""


@pytest.mark.skipif(os.name == "nt", reason="Windows has no timer of processor time")
def test_a_hang_does_not_outlive_a_conversion_that_is_killed(tmp_path):
    def has_ended():
        try:
            return psutil.Process(helper).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert subprocess.run([sys.executable, "-c", ORPHANING, tmp_path / "pid"]).returncode == -9
    helper = int(os.readlink(tmp_path / "pid"))
    try:
        wait_until(has_ended)
    finally:
        if not has_ended():
            os.kill(helper, 9)


def test_a_side_array_of_many_chunks_that_were_never_written(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"data": SCAN})
    with h5py.File(path, "a") as file:
        file.create_dataset("side", (3_000_000,), "u1", chunks=(1,))[5] = 1
    assert_converts(path, SCAN, keep=["scan.h5"], restores=False)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_blocks_no_folder_run(tmp_path):
    write_acquisition(tmp_path, SCAN)
    for name in ("a.h5", "b_master.h5", "c.mib", "d.xml"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "e.raw").write_bytes(b"raw")
    batch = qem_dask.convert(tmp_path)
    assert (len(batch.reports), [each.source.name for each in batch.failures]) == (1, ["b_master.h5"])
