"""Faults planted in the planner and the decoders, which only the reference reader can tell."""

from dataclasses import replace

import faults
import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import names_in, write_acquisition
from layouts import (
    REGULAR,
    assert_converts,
    counts,
    flat,
    write_file,
    write_nxem_companion,
    write_nxmx,
    write_stem_companion,
    write_virtual,
)
from messages import raises_naming

import qem_dask
from qem_dask import MismatchError, QemError

SCAN = counts(4, 6)


def legacy(folder):
    return write_acquisition(folder, SCAN, 6), {}


def with_companion(folder):
    master = write_acquisition(folder, flat(SCAN), 6)
    write_stem_companion(master, 4, 6)
    return master, {}


def serpentine(folder):
    master = write_acquisition(folder, flat(SCAN), 6)
    write_nxem_companion(master, 4, 6, {f"{REGULAR}/scan_pattern": "serpentine"})
    return master, {}


def two_channels(folder):
    data = np.stack([flat(SCAN), flat(SCAN) + 1], axis=1)
    return write_nxmx(folder, data, 6, ("threshold_1", "threshold_2")), {
        "channel": "threshold_2",
        "scan_shape": "4x6",
    }


def generic(folder):
    return write_file(folder / "scan.h5", {"scan": SCAN}), {}


def reading(change):
    def plant(source):
        shards, columns = change(list(source.reader.shards), source.reader.serpentine_columns)
        return replace(source, reader=type(source.reader)(shards, columns))

    return plant


@reading
def swapped(shards, columns):
    shards[1:3] = shards[2]._replace(first=6), shards[1]._replace(first=12)
    return shards, columns


@reading
def repeated(shards, columns):
    return [*shards[:3], shards[2]._replace(first=18)], columns


@reading
def other_channel(shards, columns):
    return [shard._replace(slot=0) for shard in shards], columns


@reading
def rows_turned(shards, columns):
    return shards, None if columns else 6


def scan_transposed(source):
    return replace(source, shape=(6, 4, 6, 8), own_raster=None)


def detector_transposed(source):
    return replace(source, shape=(4, 6, 8, 6), valid=source.valid.T.copy())


def last_shard_dropped(source):
    return replace(source, shape=(3, 6, 6, 8))


@pytest.mark.parametrize("via_hdf5", [False, True])
@pytest.mark.parametrize(
    ("write", "fault"),
    [
        (legacy, swapped),
        (legacy, repeated),
        (legacy, rows_turned),
        (legacy, scan_transposed),
        (legacy, detector_transposed),
        (legacy, last_shard_dropped),
        (with_companion, scan_transposed),
        (serpentine, rows_turned),
        (two_channels, swapped),
        (two_channels, other_channel),
        (generic, scan_transposed),
    ],
)
def test_a_wrong_plan_is_not_verified(tmp_path, monkeypatch, write, fault, via_hdf5):
    path, options = write(tmp_path)
    before = names_in(tmp_path)
    faults.wrap(monkeypatch.setattr, "open acquisition", lambda original, *given: fault(original(*given)))
    with pytest.raises(MismatchError):
        qem_dask.convert(path, verify=True, via_hdf5=via_hdf5, **options)
    assert names_in(tmp_path) == before


@pytest.mark.parametrize(("position", "via_hdf5"), [((3, 5), False), ((1, 2), True)])
def test_a_wrong_decoder_is_not_verified(tmp_path, monkeypatch, position, via_hdf5):
    """The last frame is always in the sample. Any other is sure to be read twice only with `via_hdf5`."""

    def faulty(original, format, stored, chunks, box, into):
        original(format, stored, chunks, box, into)
        into[(into == SCAN[position]).all(axis=(-2, -1)), -1, -1] += 1

    path = write_file(tmp_path / "scan.h5", {"scan": SCAN}, chunks=(2, 2, 4, 5), compression="lzf")
    faults.wrap(monkeypatch.setattr, "decode chunks", faulty)
    with raises_naming(QemError, path, str((*position, 5, 7))):
        qem_dask.convert(path, verify=True, via_hdf5=via_hdf5)
    assert names_in(tmp_path) == ["scan.h5"]


def compressed(**storage):
    return lambda path, data: write_file(
        path, {"scan": data}, chunks=(1,) * (data.ndim - 2) + (6, 8), **storage
    )


def in_a_store(path, data):
    pytest.importorskip("zarr").save_array(str(path.with_suffix(".zarr")), data)
    return path.with_suffix(".zarr")


@pytest.mark.parametrize(
    ("write", "shape", "was_converted"),
    [
        (compressed(compression="lzf"), (4, 6), False),
        (compressed(**hdf5plugin.Blosc()), (4, 6), True),
        (compressed(**hdf5plugin.Zstd()), (2, 4, 6), False),
        (compressed(**hdf5plugin.LZ4()), (2, 4, 6), True),
        (in_a_store, (4, 6), False),
    ],
)
def test_no_source_is_deleted_on_the_word_of_our_own_decoder(
    tmp_path, monkeypatch, write, shape, was_converted
):
    """The decoder spoils one frame, which the reference reader's sample leaves out."""
    data = counts(*shape)

    def faulty(original, format, stored, chunks, box, into):
        original(format, stored, chunks, box, into)
        into[(into == flat(data)[-9]).all(axis=(-2, -1)), -1, -1] += 1

    path = write(tmp_path / "scan.h5", data)
    options = {"axes": "time,y,x,ky,kx" if len(shape) > 2 else "y,x,ky,kx"}
    faults.swap(monkeypatch.setattr, "random frames", 0)
    with monkeypatch.context() as patch:
        faults.wrap(patch.setattr, "decode chunks", faulty)
        if was_converted:
            assert qem_dask.convert(path, verify=True, **options).verified
        with raises_naming(QemError, path, "(2, 3, 5, 7)"):
            qem_dask.convert(path, delete_source=True, patience=0, **options)
    assert path.exists()
    assert qem_dask.convert(path, delete_source=True, patience=0, overwrite=True, **options).deleted
    assert not path.exists()


@pytest.mark.parametrize("tile_bytes", [2**15, 2**26])
@pytest.mark.parametrize(("axes", "chunks"), [("ky,kx,y,x", (1, 2, 80, 70)), ("y,x,ky,kx", (80, 70, 1, 2))])
def test_deep_chunks_are_read_again_in_a_few_passes(tmp_path, monkeypatch, axes, chunks, tile_bytes):
    data = counts(80, 70)
    stored = data.transpose(2, 3, 0, 1) if axes.startswith("k") else data
    path = write_file(tmp_path / "scan.h5", {"scan": stored}, chunks=chunks, compression="lzf")
    options = {"axes": axes, "delete_source": True, "patience": 0}

    def faulty(original, format, stored, chunks, box, into):
        original(format, stored, chunks, box, into)
        if all(part.stop == size for part, size in zip(box, shape, strict=True)):
            into[-1, -1, -1, -1] = data[-1, -1, -1, -1] + 1

    shape = stored.shape
    faults.swap(monkeypatch.setattr, "tile bytes", tile_bytes)
    faults.swap(monkeypatch.setattr, "random frames", 1)
    with monkeypatch.context() as patch:
        faults.wrap(patch.setattr, "decode chunks", faulty)
        with raises_naming(QemError, path, "(79, 69, 5, 7)"):
            qem_dask.convert(path, **options)

    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *given: reads.append(given[1]) or read(*given))
    assert qem_dask.convert(path, **options).deleted
    assert 0 < len(reads) < 40  # half as many as there are rows


def test_a_virtual_data_set_that_was_made_on_windows(tmp_path):
    data = counts(4)
    write_file(tmp_path / "part.h5", {"data": data})
    source = h5py.VirtualSource(r"D:\data\part.h5", "data", data.shape)
    path = write_virtual(tmp_path / "scan.h5", "data", data.shape, [(slice(None), source)])
    assert_converts(path, data.reshape(2, 2, 6, 8))
