"""Every common filter and shape of chunks, in HDF5 and in Zarr: right, read once, and refused if damaged."""

import zlib

import faults
import h5py
import hdf5plugin
import numpy as np
import pytest
from hdf5plugin import Bitshuffle, Blosc
from layouts import assert_converts, assert_damaged, counts, write_file

import qem_dask

SCAN = counts(7, 9, detector=(30, 41))
GZIP = {"compression": "gzip"}
BLOSC_CODECS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
FILTERS = {
    "none": {},
    "gzip": GZIP,
    "stored by gzip": GZIP | {"compression_opts": 0},
    "shuffle+gzip+checksum": GZIP | {"shuffle": True, "fletcher32": True, "compression_opts": 9},
    "shuffle+LZF": {"compression": "lzf", "shuffle": True},
    "checksum": {"fletcher32": True},
    "LZ4": hdf5plugin.LZ4(nbytes=1000),
    "shuffle+zstd": {"shuffle": True, **hdf5plugin.Zstd()},
    "shuffle+bzip2": {"shuffle": True, **hdf5plugin.BZip2()},
    "Blosc without compression": Blosc(clevel=0),
    **{f"bitshuffle+{name}": Bitshuffle(cname=name) for name in ("none", "lz4", "zstd")},
    **{f"Blosc {name} {shuffle}": Blosc(name, 5, shuffle) for name in BLOSC_CODECS for shuffle in range(3)},
}


def values_in(path, **options):
    return qem_dask.open(path, backend="cpu", **options)[...]


def varied(dtype):
    """Counts, noise, zeros and a far repeat, so that a compressor needs every kind of its codes."""
    data = counts(3, 8, detector=(64, 97), dtype=dtype)
    data[0, 1] = np.frombuffer(np.random.default_rng(0).bytes(data[0, 1].nbytes), dtype).reshape(64, 97)
    data[0, 2], data[0, 3], data[2, 2:] = 0, data[0, 1], 0
    return data


@pytest.mark.parametrize("filters", FILTERS)
def test_every_filter_gives_every_bit(tmp_path, filters):
    layouts = {"u1": (1, 1, 64, 97), "u2": (3, 8, 64, 97), ">i4": (2, 3, 33, 7), "f8": (1, 4, 64, 97)}
    for index, (dtype, chunks) in enumerate(layouts.items()):
        data = varied(dtype)
        path = write_file(tmp_path / f"{index}.h5", {"scan": data}, chunks=chunks, **FILTERS[filters])
        assert values_in(path).tobytes() == data.astype(data.dtype.newbyteorder("=")).tobytes()
    assert "h5py" not in qem_dask.info(path)["storage"]


@pytest.mark.parametrize("strategy", [zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE])
def test_gzip_of_any_strategy_and_with_the_longest_codes(tmp_path, strategy):
    data = np.random.default_rng(0).geometric(0.4, (2, 2, 200, 200)).astype(np.uint8)
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        packer = zlib.compressobj(9, memLevel=9, strategy=strategy)
        chunk = packer.compress(data[0]) + packer.flush(zlib.Z_SYNC_FLUSH)
        chunk += packer.compress(data[1]) + packer.flush()
        dataset = file.create_dataset("scan", data.shape, "u1", chunks=data.shape, **GZIP)
        dataset.id.write_direct_chunk((0, 0, 0, 0), chunk)
    assert np.array_equal(values_in(tmp_path / "scan.h5"), data)


def test_a_checksum_before_the_shuffle_as_netcdf_has_it(tmp_path):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((2, 2, 15, 41))
    settings.set_fletcher32()
    settings.set_shuffle()
    settings.set_deflate(4)
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN.astype("f8")}, dcpl=settings)
    assert qem_dask.info(path)["storage"].startswith("checksum+shuffle+gzip")
    assert np.array_equal(values_in(path), SCAN)


@pytest.mark.parametrize(
    "chunks", [True, SCAN.shape, (1, 1, 2, 3), (4, 4, 8, 8), (7, 9, 1, 5), (1, 4, 30, 41)]
)
@pytest.mark.parametrize(("filters", "libver"), [({}, "earliest"), (GZIP, "earliest"), (GZIP, "latest")])
def test_any_part_of_any_shape_of_chunks(tmp_path, chunks, filters, libver):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, libver, chunks=chunks, **filters)
    scan = qem_dask.open(path, backend="cpu")
    for key in (np.s_[5, 3], np.s_[1:6, 2:7], np.s_[::2, ::-3], ..., np.s_[:, 8]):
        assert np.array_equal(scan[key], SCAN[key])


@pytest.mark.parametrize("axes", ["kx,ky,x,y", "ky,y,kx,x"])
def test_chunks_with_their_axes_in_another_order(tmp_path, axes):
    stored = SCAN.transpose([["y", "x", "ky", "kx"].index(axis) for axis in axes.split(",")])
    path = write_file(tmp_path / "scan.h5", {"scan": stored}, chunks=(4, 3, 5, 6), dtype=">u2", **GZIP)
    assert np.array_equal(values_in(path, axes=axes), SCAN)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((48, 50), (16, 16, 3, 4)),
        ((48, 50), (5, 7, 6, 8)),
        ((48, 50), (48, 50, 6, 8)),
        ((48, 50), (48, 50, 1, 2)),
        ((2304,), (700, 3, 8)),
    ],
)
@pytest.mark.parametrize("tile_bytes", [2**14, 2**26])
def test_each_chunk_is_decoded_once(tmp_path, monkeypatch, shape, chunks, tile_bytes):
    data = counts(*shape)
    path = write_file(tmp_path / "scan.h5", {"scan": data}, chunks=chunks, compression="lzf")
    faults.shrink(monkeypatch.setattr)
    faults.swap(monkeypatch.setattr, "tile bytes", tile_bytes)
    calls = faults.calls_to(monkeypatch.setattr, "decode chunks")
    report = qem_dask.convert(
        path, scan_shape=(48, data[..., 0, 0].size // 48), backend="cpu", codec="standard"
    )
    decoded = [format.origin_of(box, row[0]) for _, (format, _, rows, box, _) in calls for row in rows]
    # Planning looks at the first frame.
    later = [origin for origin in decoded if origin[0]]
    assert len(later) == len(set(later))
    assert len(decoded) <= 2 * len(set(decoded))
    assert values_in(report.output).tobytes() == data.tobytes()


@pytest.mark.parametrize("filters", [name for name in FILTERS if name != "none" and name[-1] not in "02"])
def test_a_chunk_of_another_size_is_refused(tmp_path, filters):
    """A short chunk and a long one, which must not make up for each other."""
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, chunks=(1, 1, 30, 41), **FILTERS[filters])
    with h5py.File(path, "a") as file:
        for column, rows in ((3, 29), (4, 31)):
            other = file.create_dataset(
                None, data=np.ones((rows, 41), "u2"), chunks=(rows, 41), **FILTERS[filters]
            )
            skipped, chunk = other.id.read_direct_chunk((0, 0))
            file["scan"].id.write_direct_chunk((2, column, 0, 0), chunk, skipped)
    assert_damaged(path, "scan.h5", "frame 21")


@pytest.mark.parametrize("filters", ["gzip", "checksum", "Blosc zlib 1"])
def test_a_checksum_shows_any_flipped_bit(tmp_path, filters):
    data = counts(1, 2, detector=(12, 11)) % 4
    path = write_file(tmp_path / "scan.h5", {"scan": data}, chunks=data.shape, **FILTERS[filters])
    with h5py.File(path) as file:
        chunk = file["scan"].id.get_chunk_info(0)
    content = path.read_bytes()
    for at in range(chunk.byte_offset + chunk.size - 9, chunk.byte_offset + chunk.size, 2):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(qem_dask.SourceError):
            values_in(path)


def test_a_large_box_is_decoded_on_all_cores(tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "serial bytes", 10_000)
    faults.swap(monkeypatch.setattr, "decoded batch bytes", 5_000)
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, chunks=(1, 1, 16, 41), **GZIP)
    assert np.array_equal(values_in(path), SCAN)
    with h5py.File(path, "a") as file:
        file["scan"].id.write_direct_chunk((4, 2, 16, 0), b"not gzip")
    assert_damaged(path, "scan.h5", "frame 38")


def test_a_shortened_axis_is_refused(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, chunks=(1, 1, 30, 41), **GZIP)
    shape = np.array(SCAN.shape, "<u8")
    path.write_bytes(
        path.read_bytes().replace(shape.tobytes(), (shape - [0, 0, 0, 1]).astype("<u8").tobytes(), 1)
    )
    assert_damaged(path, "scan.h5")


def test_other_filters_are_left_to_their_plugins(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, chunks=(4, 4, 30, 41), **hdf5plugin.Blosc2())
    assert "h5py" in qem_dask.info(path)["storage"]
    assert_converts(path, SCAN)
    with h5py.File(path, "a") as file:
        chunk = file["scan"].id.read_direct_chunk((4, 0, 0, 0))[1]
        file["scan"].id.write_direct_chunk((4, 0, 0, 0), chunk[:-20])
    assert_damaged(path, "scan.h5", "frame 36", overwrite=True)


@pytest.mark.parametrize("axes", [None, "kx,ky,x,y"])
def test_h5py_verifies_deep_chunks_in_helper_processes(tmp_path, monkeypatch, axes):
    faults.swap(monkeypatch.setattr, "costly bytes", 50_000)
    stored, chunks = (SCAN.T, (2, 30, 9, 7)) if axes else (SCAN, (7, 9, 2, 41))
    path = write_file(tmp_path / "scan.h5", {"scan": stored}, chunks=chunks, **GZIP)
    assert_converts(path, SCAN, axes=axes, restores=False)


def test_values_that_this_process_has_yet_to_flush(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN // 2}, chunks=(1, 1, 30, 41), **GZIP)
    with h5py.File(path, "a") as file:
        dataset = file["scan"]
        dataset[...] = SCAN
        try:
            assert np.array_equal(values_in(path), SCAN)
        except qem_dask.IncompleteSourceError:  # reading made HDF5 write them, so the file has changed
            assert np.array_equal(values_in(path), SCAN)


def write_store(path, data, name, **options):
    zarr, numcodecs = pytest.importorskip("zarr", "3"), pytest.importorskip("numcodecs")
    codecs = zarr.codecs
    settings = {
        "zstd": {},
        "plain": {"compressors": None},
        "gzip": {"compressors": codecs.GzipCodec()},
        "Blosc": {"compressors": codecs.BloscCodec(cname="zstd", shuffle="bitshuffle")},
        "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
        "sharded": {"shards": (4, 8, 32, 48)},
        "transposed": {"filters": codecs.TransposeCodec(order=(3, 2, 1, 0))},
        "checksum": {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
        "old Blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        "old zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        "old bzip2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
        "old Fortran": {"zarr_format": 2, "order": "F"},
    }[name]
    zarr.create_array(path, data=data, chunks=(2, 4, 16, 24), **settings, **options)
    return path


STORES = ["zstd", "plain", "gzip", "Blosc", "sharded", "old Blosc", "old zlib", "old bzip2"]


@pytest.mark.parametrize("name", [*STORES, "big-endian", "transposed", "checksum", "old Fortran"])
def test_a_store_with_any_codec_and_some_blank_chunks(tmp_path, name):
    data = SCAN.astype(">u2" if name == "old zlib" else "u2")
    data[2:6, :, :16, 24:] = 7
    path = write_store(tmp_path / "scan.zarr", data, name, fill_value=7)
    assert np.array_equal(values_in(path), data)


@pytest.mark.parametrize("name", STORES)
def test_a_store_with_a_file_that_is_cut_short(tmp_path, name):
    path = write_store(tmp_path / "scan.zarr", SCAN, name)
    chunk = path / ("1.1.0.0" if name.startswith("old") else "c/1/1/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-3])
    with pytest.raises(qem_dask.SourceError) as raised:
        values_in(path)
    assert str(chunk) in str(raised.value)
