"""One flipped bit anywhere in a shard's structure, and small files that declare much."""

import os

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from layouts import BSLZ4, DATA, counts

import qem_dask
from qem_dask.backends.choice import get_backend
from qem_dask.sources import open_source
from qem_dask.sources.options import Selection
from qem_dask.sources.reader import frames_at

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
    "growing": FRAME | BSLZ4 | {"maxshape": (None, 8, 9)},
    "uncompressed": FRAME,
    "contiguous": {"chunks": None},
}
FLIPS = os.environ.get("QEM_DASK_FLIPS", "120")  # or "all"


def flip(path, bit):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, bit // 8)[0]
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
    """What converting with --via-hdf5 asks of the source."""
    try:
        source = open_source(master, Selection())
        source.description_of_copy()
        frames = frames_at(source.reader, get_backend("cpu"), np.arange(source.frames))
        again = source.witness.read(np.arange(source.frames))
    except qem_dask.SourceError as error:
        return "refused" if "scan_" in str(error) else f"refused without a name: {error}"
    if frames.tobytes() != again.tobytes():
        return "the readers disagree"
    if source.shape == SCAN.shape and frames.tobytes() == SCAN.tobytes():
        return "unchanged"
    with h5py.File(shard_of(master, 1)) as file:
        is_retyped = not file[DATA].id.get_type().equal(h5py.h5t.STD_U16LE)
    return "of another type" if is_retyped else "other counts"


@pytest.mark.timeout(0 if FLIPS == "all" else 300)
@pytest.mark.parametrize("storage", STORAGES)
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
    assert found == {}
    assert capfd.readouterr() == ("", "")
