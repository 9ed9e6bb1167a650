"""Verification must be able to fail."""

import errno
import os
import re
from functools import partial
from itertools import groupby

import faults
import h5py
import numpy as np
import pytest
from acquisitions import DETECTOR, SPECIFIC, names_in, poisson, shard_of, write_acquisition
from layouts import write_stem_companion
from messages import assert_names, raises_naming, warns_naming
from qem_files import body_offset, flip_bit, header_of, join, split

import qem_dask
from qem_dask import DamagedFileError, MismatchError, QemWarning

SHAPE = (30, 50, 9, 9)
pytestmark = pytest.mark.usefixtures("short_chunks", "small_segments")


@pytest.fixture
def master(tmp_path):
    mask = np.zeros(SHAPE[2:], np.uint32)
    mask[2, 3] = 4
    return write_acquisition(tmp_path, poisson(SHAPE), 400, mask=mask)


@pytest.fixture
def copy(master):
    return qem_dask.convert(master).output


def test_the_report_counts_what_was_compared(master, copy, backend_name):
    report = qem_dask.verify(copy, master, backend=backend_name)
    assert (report.counts_compared, report.complete) == (np.prod(SHAPE), True)
    assert 4 * 2 <= report.frames_via_hdf5 <= 4 * 5
    assert qem_dask.verify(copy, master, via_hdf5=True, backend=backend_name).frames_via_hdf5 == 1500


@pytest.mark.parametrize(
    "position", [(0, 0, 0, 0), (17, 3, 2, 3), (29, 49, 8, 8)], ids=["first", "flagged", "last"]
)
def test_one_changed_source_count_is_found(master, copy, backend_name, position):
    shard, frame = divmod(position[0] * 50 + position[1], 400)
    with h5py.File(shard_of(master, shard + 1), "r+") as file:
        old = file["entry/data/data"][frame, *position[2:]]
        file["entry/data/data"][frame, *position[2:]] = old + 1
    with pytest.raises(MismatchError) as caught:
        qem_dask.verify(copy, master, backend=backend_name)
    assert_names(caught.value, 1, "121,500")
    difference = str(caught.value).partition(str(position))[2].splitlines()[0]
    assert re.findall(r"\d+", difference) == [str(old + 1), str(old)]


def test_a_changed_mask_or_master_is_found(master, copy):
    with h5py.File(master, "r+") as file:
        file[f"{DETECTOR}/count_time"][()] = 1.0
    with raises_naming(MismatchError, "scan_master.h5", "121,500"):
        qem_dask.verify(copy, master)
    with h5py.File(master, "r+") as file:
        file[f"{SPECIFIC}/pixel_mask"][5, 6] = 1
    with raises_naming(MismatchError, (5, 6)):
        qem_dask.verify(copy, master)


@pytest.mark.parametrize("other", [poisson((2, 2, 9, 9)), poisson(SHAPE, np.uint8), poisson((30, 50, 9, 8))])
def test_another_scan_is_a_mismatch(copy, tmp_path, other):
    with raises_naming(MismatchError, copy):
        qem_dask.verify(copy, write_acquisition(tmp_path / "other", other))


def place_of(part, path):
    start, header = body_offset(path), header_of(path)
    ends = [chunk["arrays"][5]["offset"] + chunk["arrays"][5]["count"] for chunk in header["chunks"][:-1]]
    return {
        "magic": 3,
        "header": 200,
        "header padding": start - 1,
        "body padding": start + next(end for end in ends if end % 8),
        "first block": start,
        "middle block": start + header["bytes"] // 2,
        "last block": -1,
    }[part]


@pytest.mark.parametrize(
    "part", ["magic", "header", "header padding", "body padding", "first block", "middle block", "last block"]
)
def test_a_flipped_bit_is_found(master, copy, backend_name, part, small_segments):
    position, start = place_of(part, copy) % copy.stat().st_size, body_offset(copy)
    flip_bit(copy, position)
    for check in (partial(qem_dask.verify, source=master), qem_dask.validate, qem_dask.load):
        with raises_naming(DamagedFileError, copy) as raised:
            check(copy, backend=backend_name)
        names_positions = re.search(r"\(\d+, \d+\)", str(raised.value))
        assert names_positions or position < start


@pytest.mark.parametrize(("frame", "via_hdf5"), [(0, False), (399, False), (1200, False), (777, True)])
def test_a_faulty_decoder_cannot_vouch_for_itself(master, monkeypatch, frame, via_hdf5):
    victim = poisson(SHAPE).reshape(1500, -1)[frame]

    def faulty(unpack, kernels, packed, counts):
        unpack(kernels, packed, counts)
        frames = counts.data.view(np.uint16).reshape(counts.rows, -1)
        frames[(frames == victim).all(axis=1), 5] += 1

    faults.wrap(monkeypatch.setattr, "cpu unpack", faulty)
    before = names_in(master.parent)
    with raises_naming(MismatchError, (*divmod(frame, 50), 0, 5)):
        qem_dask.convert(master, verify=True, via_hdf5=via_hdf5, backend="cpu")
    assert names_in(master.parent) == before


def test_the_file_is_synced_dropped_and_verified_before_it_is_published(master, monkeypatch):
    calls = faults.calls_to(monkeypatch.setattr, "sync", "drop cache", "compare", "rename")
    qem_dask.convert(master, verify=True)
    steps = [point for point, _ in groupby(point for point, _ in calls)]
    folder_sync = [] if os.name == "nt" else ["sync"]
    assert steps == ["sync", "drop cache", "compare", "rename", *folder_sync]


@pytest.mark.parametrize("checked", [False, True])
def test_only_a_file_to_verify_leaves_the_cache_as_it_is_written(tmp_path, monkeypatch, checked):
    faults.shrink(monkeypatch.setattr)
    faults.swap(monkeypatch.setattr, "dirty bytes", 8192)
    dropped = []
    faults.swap(monkeypatch.setattr, "drop cache", lambda _, *place: dropped.append(place))
    qem_dask.convert(poisson((8, 512, 12, 12)), tmp_path / "scan.qem", verify=checked)
    assert (any(dropped), () in dropped) == (checked, checked)


@pytest.mark.parametrize("writer", ["ours", "another"])
def test_a_scan_shape_that_the_source_contradicts(tmp_path, writer):
    master = write_acquisition(tmp_path, poisson((16, 4, 4)))
    with warns_naming(QemWarning, "4x4", "--scan-shape"):
        copy = qem_dask.convert(master).output
    if writer == "another":
        header, body = split(copy)
        del header["scientific_metadata"]["extensions"]
        join(copy, header, body)
    write_stem_companion(master, 2, 8)
    with raises_naming(MismatchError, "4x4", "2x8"):
        qem_dask.verify(copy, master)
    qem_dask.convert(master, scan_shape=(4, 4), overwrite=True)
    assert qem_dask.verify(copy, master).verified


def test_a_difference_in_one_chunk_does_not_upset_the_sample_of_the_next(tmp_path, short_chunks, monkeypatch):
    faults.swap(monkeypatch.setattr, "chunks per check", lambda *_: 4)
    faults.swap(monkeypatch.setattr, "checks at once", lambda _: 1)
    data = poisson((4, 512, 4, 4))
    copy = qem_dask.convert(data, tmp_path / "scan.qem").output
    data[0, 7, 1, 2] += 1
    with raises_naming(MismatchError, "32,768", (0, 7, 1, 2)):
        qem_dask.verify(copy, data)


def test_a_drop_that_fails_is_no_verification(master, copy, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    faults.swap(monkeypatch.setattr, "drop cache", refuse)
    with raises_naming(qem_dask.OutputError, copy, os.strerror(errno.EINVAL)):
        qem_dask.verify(copy, master)
    assert qem_dask.verify(copy, master, from_cache=True).counts_compared
    with raises_naming(qem_dask.OutputError, "other.qem", os.strerror(errno.EINVAL)):
        qem_dask.convert(master, copy.with_name("other.qem"), verify=True)
    assert not list(copy.parent.glob("other*"))


def test_a_master_that_differs_still_gets_a_word_on_the_counts(master, copy):
    with h5py.File(master, "r+") as file:
        file["entry/note"] = "added"
    with raises_naming(MismatchError, master.name, "121,500"):
        qem_dask.verify(copy, master)


def test_a_header_that_harms_the_first_chunk_is_never_published(master, tmp_path, monkeypatch):
    def harm(draft):
        flip_bit(draft.path, len(draft.path.read_bytes()) - draft.body.size)

    faults.at(monkeypatch.setattr, "seal", harm, is_after=True)
    with raises_naming(DamagedFileError, tmp_path / "new.qem", (0, 0)) as raised:
        qem_dask.convert(master, tmp_path / "new.qem", verify=True)
    assert "--salvage" not in str(raised.value)  # there is no file to salvage
    assert not list(tmp_path.glob("new*"))
