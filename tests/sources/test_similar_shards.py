"""HDF5 opens one shard, and the others only if their metadata differs from its."""

import os
import shutil
from itertools import accumulate, pairwise

import faults
import h5py
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from layouts import BSLZ4, DATA, assert_converts, counts, edit, flat
from qem_files import header_of

import qem_dask

SCAN = counts(4, 5)
FLIPS = os.environ.get("QEM_DASK_FLIPS", "40")  # or "all"


def write_shard(path, frames, low, libver="v108"):
    """A shard with times, and with so many attributes that the last lie behind the frames."""
    storage = {"chunks": (1, *frames.shape[1:]), "maxshape": (None, *frames.shape[1:]), **BSLZ4}
    with h5py.File(path, "w", libver=(libver, "v110")) as file:
        file.create_group("entry").attrs["NX_class"] = np.bytes_("NXentry")
        dataset = file.create_dataset(DATA, data=frames, track_times=True, **storage)
        dataset.attrs.update(gains=np.arange(30), image_nr_low=low, image_nr_high=low + len(frames) - 1)


def write_shards(folder, libver, lengths=(4, 4, 4, 4, 4)):
    master = write_acquisition(folder, SCAN, 4)
    for number, (first, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), 1):
        write_shard(shard_of(master, number), flat(SCAN)[first:stop], first + 1, libver)
    return master


@pytest.mark.parametrize(
    ("libver", "lengths", "by_hdf5"),
    [("earliest", (5, 5, 3, 5, 2), 1), ("v108", (5, 5, 3, 5, 2), 1), ("v108", (4, 4, 6, 5, 1), 3)],
)
def test_one_shard_stands_for_those_like_it(tmp_path, monkeypatch, libver, lengths, by_hdf5):
    master = write_shards(tmp_path, libver, lengths)
    opened = faults.calls_to(monkeypatch.setattr, "take inventory")
    header = header_of(qem_dask.convert(master).output)
    assert len(opened) == by_hdf5
    faults.swap(monkeypatch.setattr, "shard template", lambda *_: None)
    again = header_of(assert_converts(master, SCAN).output)
    assert again["metadata"] == header["metadata"]
    for part in (header, again):
        part["scientific_metadata"]["extensions"]["qem_dask"].pop("verified")
    assert again["scientific_metadata"] == header["scientific_metadata"]


@pytest.mark.parametrize("libver", ["earliest", "v108"])
def test_what_only_one_shard_holds_is_kept(tmp_path, libver):
    master = write_shards(tmp_path, libver)
    with h5py.File(shard_of(master, 3), "a") as file:
        file[DATA].attrs.modify("gains", np.arange(30) + 1)
    edit(shard_of(master, 4), {"entry/more": SCAN})
    report = assert_converts(master, SCAN, keep=[master.name, shard_of(master, 4).name])
    fields = header_of(report.output)["scientific_metadata"]["source_metadata"]
    assert [fields[f"{shard_of(master, number).name}:{DATA}@gains"][0] for number in (2, 3, 5)] == [0, 1, 0]


FRAMES = flat(SCAN)[8:12]  # of the third shard
FAULTS = {
    "fewer frames": lambda path: write_shard(path, FRAMES[:3], 9),
    "more frames": lambda path: write_shard(path, flat(SCAN)[8:13], 9),
    "other numbers": lambda path: write_shard(path, FRAMES, 13),
    "another type": lambda path: write_shard(path, FRAMES.astype(np.int16), 9),
    "another shape": lambda path: write_shard(path, FRAMES.reshape(4, 8, 6), 9),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_shard_in_the_middle_is_refused_before_any_work(tmp_path, monkeypatch, fault):
    master = write_shards(tmp_path, "v108")
    FAULTS[fault](shard_of(master, 3))
    before, begun = set(tmp_path.iterdir()), faults.calls_to(monkeypatch.setattr, "encode")
    with pytest.raises(qem_dask.SourceError, match=r"_data_00000[34]") as ours:
        qem_dask.convert(master)
    assert (set(tmp_path.iterdir()), len(begun)) == (before, 0)
    faults.swap(monkeypatch.setattr, "shard template", lambda *_: None)
    with pytest.raises(qem_dask.SourceError) as by_hdf5:
        qem_dask.convert(master)
    assert repr(ours.value) == repr(by_hdf5.value)


def test_bytes_after_a_shard_in_the_middle_keep_it(tmp_path):
    master = write_shards(tmp_path, "v108")
    with shard_of(master, 3).open("ab") as file:
        file.write(b"notes")
    assert_converts(master, SCAN, keep=[master.name, shard_of(master, 3).name])


def what_is_found(master):
    try:
        found = qem_dask.info(master)
    except qem_dask.SourceError as error:
        return str(error)
    return found["shape"], found["left_out"]


@pytest.mark.timeout(0 if FLIPS == "all" else 300)
@pytest.mark.parametrize("libver", ["earliest", "v108"])
def test_damage_is_found_as_hdf5_finds_it(tmp_path, monkeypatch, libver):
    master = write_shards(tmp_path, libver)
    shard, results = shard_of(master, 3), set()
    content = shard.read_bytes()
    differing = np.frombuffer(content[:800], np.uint8) != np.fromfile(shard_of(master, 1), np.uint8, 800)
    used = np.flatnonzero(np.frombuffer(content, np.uint8))
    chosen = used if FLIPS == "all" else np.random.default_rng(0).choice(used, int(FLIPS) // 4)
    for at in [*np.flatnonzero(differing), *chosen]:
        shard.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        ours = what_is_found(master)
        with monkeypatch.context() as patch:
            faults.swap(patch.setattr, "shard template", lambda *_: None)
            assert what_is_found(master) == ours
        results.add(type(ours))
    assert str in results


def test_real_shards_are_alike(shared, tmp_path, monkeypatch):
    master = write_acquisition(tmp_path, SCAN, 10)
    for number in (1, 2):
        shutil.copy(shared / "real/arina-empty/test_00_data_000001.h5", shard_of(master, number))
    with h5py.File(shard_of(master, 2), "a") as file:
        frames = len(file[DATA])
        for key in ("image_nr_low", "image_nr_high"):
            file[DATA].attrs.modify(key, file[DATA].attrs[key] + frames)
    opened = faults.calls_to(monkeypatch.setattr, "take inventory")
    assert qem_dask.open(master, scan_shape=(2, frames)).shape[:2] == (2, frames)
    assert len(opened) == 1
