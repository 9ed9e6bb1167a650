"""Every way that HDF5 stores frames, and every way that it can lack some."""

import ctypes
import struct
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from layouts import (
    BSLZ4,
    DATA,
    assert_converts,
    assert_damaged,
    assert_incomplete,
    assert_refused,
    by_frame,
    counts,
    flat,
    write_file,
)

import qem_dask
from qem_dask.sources.hdf5.layout import describe_array, read_chunk_index
from qem_dask.storage.files import SourceFile

SCAN = counts(4, 4, detector=(9, 11))  # three elements are left over after the last block
FRAME = {"chunks": (1, 9, 11)}
ZSTD = dict(hdf5plugin.Bitshuffle(cname="zstd"))
BY_THE_CPU = {
    "bitshuffle+zstd": FRAME | ZSTD,
    "bitshuffle": FRAME | dict(hdf5plugin.Bitshuffle(cname="none")),
    "LZ4": FRAME | dict(hdf5plugin.LZ4(nbytes=64)),
    "gzip": FRAME | {"compression": "gzip"},
    "shuffle+gzip+checksum": FRAME | {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "bitshuffle+LZ4+checksum": FRAME | BSLZ4 | {"fletcher32": True},
    "zstd": FRAME | dict(hdf5plugin.Zstd()),
    "LZF": FRAME | {"compression": "lzf"},
    "Blosc": FRAME | dict(hdf5plugin.Blosc()),
    "bzip2": FRAME | dict(hdf5plugin.BZip2()),
    "uncompressed": FRAME,
    "contiguous": {"chunks": None},
    "bitshuffle+LZ4 of several frames": BSLZ4 | {"chunks": (3, 9, 11)},
    "bitshuffle+LZ4 of parts of frames": BSLZ4 | {"chunks": (2, 4, 5)},
    "bitshuffle+LZ4 of big-endian values": FRAME | BSLZ4 | {"dtype": ">u2"},
}
# The limits of the axes decide which kind of chunk index the newest file format uses.
INDEXES = {
    "v1 B-tree": ("earliest", (None, 4, 9, 11)),
    "v1 B-tree, second axis unlimited": ("earliest", (4, None, 9, 11)),
    "fixed array": ("latest", (4, 4, 9, 11)),
    "fixed array with room": ("latest", (7, 6, 20, 11)),
    "extensible array": ("latest", (None, 5, 9, 11)),
    "extensible array, second axis unlimited": ("latest", (4, None, 9, 11)),
    "v2 B-tree": ("latest", (None, None, 9, 11)),
}


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i2", "f4"])
@pytest.mark.parametrize("block", [0, 8, 40])
def test_storage_that_the_kernels_decode(tmp_path, dtype, block, backend_name):
    master = write_acquisition(tmp_path, SCAN.astype(dtype), 7, **FRAME, **hdf5plugin.Bitshuffle(block))
    assert qem_dask.info(master)["storage"] == "bitshuffle+LZ4, decoded by the kernels"
    assert_converts(master, SCAN.astype(dtype), backend=backend_name)


def test_blocks_larger_than_a_detector_writes(tmp_path, backend_name):
    data = counts(1, 3, detector=(300, 301))
    master = write_acquisition(tmp_path, data, chunks=(1, 300, 301), **hdf5plugin.Bitshuffle(65536))
    assert_converts(master, data, backend=backend_name)


@pytest.mark.parametrize("storage", BY_THE_CPU)
def test_other_storage(tmp_path, storage):
    master = write_acquisition(tmp_path, SCAN, 8, **BY_THE_CPU[storage])
    assert qem_dask.info(master)["storage"] == f"{storage.partition(' of ')[0]}, decoded on the CPU"
    assert_converts(master, SCAN)


@pytest.mark.parametrize("dtype", ["i1", ">i2", "i4", "i8", "u8", "f2", "f4", ">f8"])
def test_signed_and_float_values_keep_every_bit(tmp_path, dtype):
    data = np.frombuffer(np.random.default_rng(0).bytes(SCAN.size * np.dtype(dtype).itemsize), dtype)
    data = data.reshape(SCAN.shape)
    report = assert_converts(
        write_file(tmp_path / "scan.h5", {"scan": data}, **by_frame(data)), data, codec="standard"
    )
    assert "bit-lanes" in qem_dask.info(report.output)["codec_name"]


def test_skipped_filters_and_mixed_shards(tmp_path, backend_name):
    master = write_acquisition(tmp_path, SCAN, 8)
    with h5py.File(shard_of(master, 1), "a") as file:
        del file[DATA]
        dataset = file.create_dataset(DATA, (8, 9, 11), "u2", **FRAME, **BSLZ4)
        for slot in reversed(range(8)):
            if slot % 3:
                dataset[slot] = flat(SCAN)[slot]
            else:
                dataset.id.write_direct_chunk((slot, 0, 0), flat(SCAN)[slot].tobytes(), filter_mask=1)
    shard_of(master, 2).unlink()
    write_file(shard_of(master, 2), {DATA: flat(SCAN)[8:]}, compression="gzip")
    assert_converts(master, SCAN, backend=backend_name)


def test_a_user_block_shifts_nothing(tmp_path):
    master = write_acquisition(tmp_path, SCAN)
    with h5py.File(shard_of(master, 1), "w", userblock_size=512) as file:
        file.create_dataset(DATA, data=flat(SCAN), **FRAME, **BSLZ4)
    assert_converts(master, SCAN)


@pytest.mark.skipif(
    sys.platform == "win32", reason="h5py's own module does not lead to HDF5's functions there"
)
@pytest.mark.parametrize(
    ("filters", "user_block"),
    [("shuffle", 0), ("shuffle", 512), ("shuffle deflate fletcher32", 0), ("szip", 512), ("blosc2", 0)],
)
def test_edge_chunks_that_are_left_unfiltered(tmp_path, filters, user_block):
    def write(file, name, values, chunks):
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_chunk(chunks)
        for each in filters.split():
            if each == "blosc2":
                settings.set_filter(hdf5plugin.BLOSC2_ID, 0, hdf5plugin.Blosc2().filter_options)
            else:
                getattr(settings, f"set_{each}")(
                    *((h5py.h5z.SZIP_NN_OPTION_MASK, 8) if each == "szip" else ())
                )
        dont_filter_partial_chunks = 2  # h5py has no call for this
        library = ctypes.CDLL(h5py.h5p.__file__)
        assert not library.H5Pset_chunk_opts(ctypes.c_int64(settings.id), dont_filter_partial_chunks)
        space = h5py.h5s.create_simple(values.shape)
        h5py.h5d.create(file.id, name.encode(), h5py.h5t.STD_U16LE, space, settings)
        file[name][...] = values

    with h5py.File(path := tmp_path / "scan.h5", "w", libver="latest", userblock_size=user_block) as file:
        write(file, "scan", SCAN, (2, 3, 4, 11))
        write(file, "currents", np.arange(300) // 7, (256,))
    assert_converts(path, SCAN)


def write_indexed(path, index, storage, skipped=None):
    libver, limits = INDEXES[index]
    with h5py.File(path, "w", libver=libver) as file:
        dataset = file.create_dataset("scan", SCAN.shape, "u2", maxshape=limits, **storage)
        for position in reversed(list(np.ndindex(4, 4))):
            if position != skipped:
                dataset[position] = SCAN[position]
    return path


@pytest.mark.parametrize("index", INDEXES)
def test_every_kind_of_chunk_index(tmp_path, index, backend_name):
    assert_converts(write_indexed(tmp_path / "scan.h5", index, by_frame(SCAN)), SCAN, backend=backend_name)


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("storage", [by_frame(SCAN), {"chunks": (1, 1, 5, 11)}], ids=["kernels", "h5py"])
def test_a_chunk_that_was_never_written(tmp_path, index, storage):
    path = write_indexed(tmp_path / "scan.h5", index, storage, skipped=(2, 1))
    assert_incomplete(path, "scan.h5", "9", "--allow-incomplete")
    assert_converts(path, SCAN[:2], allow_incomplete=True, keep=["scan.h5"])


def test_half_a_frame_that_was_never_written(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        dataset = file.create_dataset("scan", SCAN.shape, "u2", chunks=(1, 1, 5, 11))
        dataset[:, :, :5], dataset[:3, :, 5:] = SCAN[:, :, :5], SCAN[:3, :, 5:]
    assert_incomplete(tmp_path / "scan.h5", "12-15")


def test_a_hole_that_only_a_task_finds(tmp_path):
    master = write_acquisition(tmp_path, np.ones((150, 200, 2, 4), np.uint8))
    with h5py.File(shard_of(master, 1), "w") as file:
        file.create_dataset(DATA, (10_000, 2, 4), "u1", chunks=(1, 2, 4), **BSLZ4)[:9_999] = 1
    assert_incomplete(master, "scan_data_000001.h5", "9999")


@pytest.mark.parametrize("chunks", [None, SCAN.shape, (1, 1, 9, 11)])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_array_that_was_never_written(tmp_path, chunks, libver):
    with h5py.File(tmp_path / "scan.h5", "w", libver=libver) as file:
        file.create_dataset("scan", SCAN.shape, "u2", chunks=chunks)
    assert_incomplete(tmp_path / "scan.h5", "0-15", allow_incomplete=True)


def allocated_early():
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return {"dcpl": settings}


@pytest.mark.parametrize(
    "storage",
    [
        {"chunks": (6, 9, 11)},
        {"chunks": (16, 9, 11), "fillvalue": 65535},
        {"fillvalue": 65535},
        FRAME | allocated_early() | {"fillvalue": 65535},
        FRAME | BSLZ4 | allocated_early() | {"fillvalue": 65535},
    ],
)
def test_an_abort_inside_storage_that_exists(tmp_path, storage):
    with h5py.File(tmp_path / "scan.h5", "w", libver="latest") as file:
        file.create_dataset("scan", (16, 9, 11), "u2", **storage)[:9] = flat(SCAN)[:9]
    assert_incomplete(tmp_path / "scan.h5", "9-15")
    assert_converts(tmp_path / "scan.h5", SCAN[:2], scan_shape="4x4", allow_incomplete=True, keep=["scan.h5"])


def test_dark_frames_at_the_end_are_data(tmp_path):
    data = SCAN * (np.arange(4) < 3).astype("u2")[:, None, None, None]
    assert_converts(write_file(tmp_path / "scan.h5", {"scan": data}), data)


def test_frames_in_raw_files_outside_hdf5(tmp_path):
    outside = [(str(tmp_path / "raw.bin"), 0, SCAN.nbytes)]
    assert_refused(write_file(tmp_path / "scan.h5", {"scan": SCAN}, external=outside), "scan.h5", "h5repack")


def test_a_filter_that_is_not_installed(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("scan", SCAN.shape, "u2", compression=40000, allow_unknown_filter=True)
    assert_refused(tmp_path / "scan.h5", "40000", "h5repack")


DAMAGE = {
    "decoded size": lambda chunk: struct.pack(">Q", 2**33) + chunk[8:],
    "block size": lambda chunk: chunk[:8] + struct.pack(">I", 7) + chunk[12:],
    "block length": lambda chunk: chunk[:12] + struct.pack(">I", 2**30) + chunk[16:],
    "block": lambda chunk: chunk[:16] + b"\xff" * (len(chunk) - 16),
    "cut short": lambda chunk: chunk[:-9],
    "header only": lambda chunk: chunk[:5],
}


def damaged_acquisition(folder, damage, storage):
    master = write_acquisition(folder, SCAN, 8, **FRAME, **storage)
    with h5py.File(shard_of(master, 2), "a") as file:
        _, chunk = file[DATA].id.read_direct_chunk((3, 0, 0))
        file[DATA].id.write_direct_chunk((3, 0, 0), DAMAGE[damage](chunk))
    return master


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_lz4_block(tmp_path, damage, backend_name):
    master = damaged_acquisition(tmp_path, damage, BSLZ4)
    assert_damaged(master, "scan_data_000002.h5", "frame 11", backend=backend_name)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("storage", [ZSTD, dict(hdf5plugin.LZ4()), {"compression": "gzip"}], ids=str)
def test_a_damaged_block_of_other_storage(tmp_path, damage, storage):
    master = damaged_acquisition(tmp_path, damage, storage)
    assert_damaged(master, "scan_data_000002.h5", "frame 11")


def assert_index_is_h5pys(path):
    with h5py.File(path) as file:
        dataset, listed = file[DATA], []
        dataset.id.chunk_iter(listed.append)
        array = describe_array(SourceFile.at(path), file, dataset)
    index = read_chunk_index(array)
    origins = np.transpose(np.unravel_index(index.cells, array.grid)) * array.chunks
    ours = list(zip(map(tuple, origins), index.skipped, index.addresses, index.sizes, strict=True))
    assert ours == listed


@pytest.mark.parametrize("leading", [(1,), (64,), (65,), (5000,), (40, 3)])
@pytest.mark.parametrize(
    ("libver", "options"),
    [("earliest", {}), ("v108", {}), ("v108", {"track_order": True, "track_times": True})],
    ids=["v1 header", "v2 header", "v2 header with all fields"],
)
def test_our_index_reader_agrees_with_h5py(tmp_path, leading, libver, options):
    data = counts(*leading, detector=(2, 4))
    with h5py.File(tmp_path / "shard.h5", "w", libver=(libver, "v108")) as file:
        dataset = file.create_dataset(DATA, data.shape, "u2", **by_frame(data), **options)
        for slot in np.random.default_rng(0).permutation(len(data))[: len(data) - len(data) // 100]:
            dataset[slot] = data[slot]
        dataset.attrs.update({f"note {index}": np.arange(50) for index in range(6)})
    assert_index_is_h5pys(tmp_path / "shard.h5")


def test_our_index_reader_on_real_shards(shared):
    shards = [*shared.glob("real/arina*/*_data_*.h5"), *shared.glob("real/eiger2/*bslz4*.h5")]
    assert len(shards) == 5
    for shard in shards:
        assert_index_is_h5pys(shard)


def test_a_damaged_chunk_index(tmp_path):
    shard = shard_of(master := write_acquisition(tmp_path, SCAN), 1)
    shard.write_bytes(shard.read_bytes().replace(b"TREE\x01", b"TRUE\x01"))
    assert_damaged(master, "scan_data_000001.h5")
