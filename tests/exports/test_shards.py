"""HDF5 itself reads, and can add to, the chunks and the chunk indices that we write."""

import faults
import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import poisson, shard_of, write_acquisition
from layouts import DATA

import qem_dask
from qem_dask import _native


def contents(kind, dtype, size, random):
    if kind == "noise":
        return np.frombuffer(random.bytes(size * dtype.itemsize), dtype)
    if kind == "runs":
        return np.repeat(random.integers(0, 200, size), 37)[:size].astype(dtype)
    mean = {"zeros": 0, "sparse": 0.01, "bright": 5, "negative": 0.05}[kind]
    return (random.poisson(mean, size) * (-1 if kind == "negative" else 1)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.dtype(f"u{size}") for size in (1, 2, 4, 8)])
def test_the_kernel_packs_what_the_plugin_unpacks(tmp_path, dtype):
    random, block = np.random.default_rng(0), 8192 // dtype.itemsize
    kinds = ["noise", "runs", "zeros", "sparse", "bright", "negative"]
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        for size in (1, 7, 8, 9, 16, 24, 31, 33, 72, 513, block - 1, block, block + 8, 3 * block + 43):
            frames = np.stack([contents(kind, dtype, size, random) for kind in kinds])
            frame_bytes, results = frames[0].nbytes, set()
            for vectors in {0, _native.best_vectors()}:
                room = np.zeros(len(frames) * (frame_bytes + frame_bytes // 128 + 64), np.uint8)
                sizes = np.empty(len(frames), np.int64)
                _native.pack_frames(frames, frame_bytes, dtype.itemsize, room, sizes, vectors)
                results.add(tuple(map(bytes, np.split(room, sizes.cumsum())[:-1])))
            (chunks,) = results
            stored = file.create_dataset(
                str(size), frames.shape, dtype, chunks=(1, size), **hdf5plugin.Bitshuffle()
            )
            for index, chunk in enumerate(chunks):
                stored.id.write_direct_chunk((index, 0), chunk)
            assert np.array_equal(stored, frames)


def test_the_kernel_refuses_too_little_room():
    frames, sizes = np.zeros(64, np.uint8), np.empty(1, np.int64)
    with pytest.raises(ValueError, match="buffer"):
        _native.pack_frames(frames, 64, 1, np.empty(127, np.uint8), sizes, 0)


@pytest.mark.parametrize("preset", ["standard", "bright", "sparse"])
def test_an_export_is_about_as_small_as_the_detector_would_make_it(tmp_path, preset):
    master = qem_dask.simulate(tmp_path, preset=preset, scan_shape=(6, 6))
    exported = qem_dask.export(master, tmp_path / "again_master.h5").output
    assert shard_of(exported, 1).stat().st_size < 1.04 * shard_of(master, 1).stat().st_size


@pytest.mark.parametrize("frames", [1, 2, 64, 65, 128, 4096, 4097])
def test_an_index_of_any_depth_is_one_that_hdf5_can_use(tmp_path, frames):
    data = poisson((1, frames, 3, 3))
    qem = qem_dask.convert(data, tmp_path / "scan.qem", backend="cpu").output
    master = qem_dask.export(qem, tmp_path / "a_master.h5", verify=True).output
    with h5py.File(shard_of(master, 1), "r+") as file:
        assert np.array_equal(file[DATA], data[0])
        file[DATA].resize(frames + 70, axis=0)
        file[DATA][frames // 2 :] = 1000
    with h5py.File(shard_of(master, 1)) as file:
        assert file[DATA].id.get_num_chunks() == frames + 70
        assert np.array_equal(file[DATA][: frames // 2], data[0, : frames // 2])
        assert (file[DATA][frames // 2 :] == 1000).all()


@pytest.mark.parametrize("shard_frames", [170, 512, 700])
def test_shards_that_are_written_in_turns_hold_their_frames_in_order(
    tmp_path, monkeypatch, short_chunks, shard_frames
):
    faults.swap(monkeypatch.setattr, "export task bytes", 1)
    faults.swap(monkeypatch.setattr, "shard frames", shard_frames)
    data = poisson((61, 61, 3, 3))
    qem = qem_dask.convert(data, tmp_path / "scan.qem", backend="cpu").output
    with h5py.File(qem_dask.export(qem, tmp_path / "a_master.h5").output) as file:
        shards = list(file["entry/data"].values())
        assert np.array_equal(np.concatenate(shards).reshape(data.shape), data)
        for shard in shards:
            chunks = []
            shard.id.chunk_iter(chunks.append)
            assert (np.diff([chunk.byte_offset for chunk in chunks]) > 0).all()


@pytest.mark.parametrize(
    "options", [{"libver": "v108"}, {"libver": "latest"}, {"userblock_size": 512}], ids=str
)
def test_shards_in_other_versions_of_hdf5_are_restored(tmp_path, options):
    data = poisson((10, 14, 4, 6))
    master = write_acquisition(tmp_path / "raw", data, 70)
    for number, frames in enumerate(data.reshape(2, 70, 4, 6), 1):
        with h5py.File(shard_of(master, number), "w", **options) as file:
            layout = {"chunks": (1, 4, 6), "maxshape": (None, 4, 6), **hdf5plugin.Bitshuffle()}
            file.create_dataset(DATA, data=frames, **layout)
    restored = qem_dask.restore(qem_dask.convert(master).output, tmp_path / "again").output
    with h5py.File(restored) as file:
        assert np.array_equal(np.concatenate(list(file["entry/data"].values())).reshape(data.shape), data)
