"""A large detector is worked on in bands of rows. The `boxed` backend, like any GPU, takes whole frames."""

import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from messages import raises_naming
from qem_files import body_of

import qem_dask


def counts(detector, dtype=np.uint16, scan=(2, 3)):
    return np.random.default_rng(0).poisson(2, (*scan, *detector)).astype(dtype)


@pytest.mark.parametrize(
    ("detector", "dtype", "storage"),
    [
        ((512, 512), np.uint16, {}),
        ((403, 391), np.uint16, {}),  # no band ends with a block of LZ4, and the last has part of a tile
        ((403, 391), np.uint8, {"chunks": None}),
        ((150, 1030), np.uint32, {}),
    ],
)
def test_bands_give_the_bytes_of_whole_frames(tmp_path, detector, dtype, storage):
    data, mask = counts(detector, dtype), np.zeros(detector, np.uint32)
    mask[-40, 7], data[..., -40, 7] = 1, np.iinfo(dtype).max
    data[1, 1, -1, -1] = np.iinfo(dtype).max & 0xFFFF
    master = write_acquisition(tmp_path, data, 4, mask=mask, **storage)
    banded, whole = (
        qem_dask.convert(master, tmp_path / f"{name}.qem", codec="standard", via_hdf5=True, backend=name)
        for name in ("cpu", "boxed")
    )
    assert body_of(banded.output) == body_of(whole.output)
    assert (banded.counts_compared, banded.saturated_counts) == (data.size, whole.saturated_counts)
    assert qem_dask.verify(banded.output, whole.output, backend="cpu").counts_compared == data.size


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int16, np.float32])
def test_compact_bands_give_the_bytes_of_whole_frames(tmp_path, dtype):
    data = counts((403, 391), dtype)
    data[0, 1, 100:300:7, ::5] = np.array(70_001).astype(dtype)
    data[..., 200:210, :] += np.array(0.1).astype(dtype)
    master = write_acquisition(tmp_path, data, 4)
    banded, whole = (
        qem_dask.convert(master, tmp_path / f"{name}.qem", codec="compact", via_hdf5=True, backend=name)
        for name in ("cpu", "boxed")
    )
    assert body_of(banded.output) == body_of(whole.output)
    assert qem_dask.verify(banded.output, whole.output, backend="cpu").counts_compared == data.size


def test_long_compact_streams_are_joined_and_cut(tmp_path):
    data = np.zeros((1, 160, 403, 391), np.uint16)
    data[..., ::50, 3] = np.random.default_rng(0).integers(2**16, size=(160, 9))
    report = qem_dask.convert(data, tmp_path / "scan.qem", codec="compact", verify=True, backend="cpu")
    assert np.array_equal(qem_dask.open(report.output)[..., 3], data[..., 3])


@pytest.mark.parametrize("codec", ["standard", "compact"])
def test_a_difference_is_found_at_its_pixel_of_the_whole_frame(tmp_path, codec):
    data = counts((403, 391))
    copy = qem_dask.convert(data, tmp_path / "scan.qem", codec=codec, backend="cpu").output
    data[1, 2, 300, 17] += 1
    with raises_naming(qem_dask.MismatchError, (1, 2, 300, 17)):
        qem_dask.verify(copy, write_acquisition(tmp_path, data), backend="cpu")


@pytest.mark.parametrize(
    "damage",
    [
        lambda chunk: chunk[:8],
        lambda chunk: chunk[: len(chunk) // 2],
        lambda chunk: chunk[:-1],
        lambda chunk: bytes(8) + chunk[8:],
        lambda chunk: chunk[:12] + b"\xff" * 4 + chunk[16:],
    ],
    ids=["no block", "half", "a byte short", "frame size", "block size"],
)
def test_a_damaged_frame_is_refused(tmp_path, damage):
    master = write_acquisition(tmp_path, counts((403, 391)))
    with h5py.File(shard := shard_of(master, 1), "r+") as file:
        frames = file["entry/data/data"].id
        frames.write_direct_chunk((4, 0, 0), damage(frames.read_direct_chunk((4, 0, 0))[1]))
    with raises_naming(qem_dask.SourceError, shard.name, 4):
        qem_dask.convert(master, codec="standard", backend="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["auto", "compact"])
def test_no_block_is_ever_held_as_dense_counts(tmp_path, codec):
    shape = (512, 2048, 1024)
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        frames = file.create_dataset("data", shape, "u2", chunks=(1, *shape[1:]), **hdf5plugin.Bitshuffle())
        frames[0] = np.eye(*shape[1:])
        _, chunk = frames.id.read_direct_chunk((0, 0, 0))
        for index in range(1, shape[0]):
            frames.id.write_direct_chunk((index, 0, 0), chunk)
    tracemalloc.start()
    try:
        report = qem_dask.convert(path, scan_shape=(16, 32), codec=codec, verify=True, backend="cpu")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (report.verified, peak < 2 * np.prod(shape)) == (True, True)
