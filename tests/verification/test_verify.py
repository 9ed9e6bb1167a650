"""Verification must be able to fail."""

import errno
import os

import faults
import h5py
import numpy as np
import pytest
from acquisitions import DETECTOR, SPECIFIC, names_in, poisson, shard_of, write_acquisition
from layouts import write_stem_companion
from qem_files import body_offset, flip_bit, header_of, join, split

import qem_dask
from qem_dask import DamagedFileError, MismatchError, QemWarning
from qem_dask.backends.cpu.kernels import CpuKernels, as_array
from qem_dask.storage import system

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
    assert "1 of 121,500 counts differ" in str(caught.value)
    assert f"at {position}: {old + 1} in the source, {old} in the file" in str(caught.value)


def test_a_changed_mask_or_master_is_found(master, copy):
    with h5py.File(master, "r+") as file:
        file[f"{DETECTOR}/count_time"][()] = 1.0
    with pytest.raises(MismatchError, match=r"embedded master scan_master\.h5 differs"):
        qem_dask.verify(copy, master)
    with h5py.File(master, "r+") as file:
        file[f"{SPECIFIC}/pixel_mask"][5, 6] = 1
    with pytest.raises(MismatchError, match=r"masks differ at pixels \(5, 6\)"):
        qem_dask.verify(copy, master)


@pytest.mark.parametrize("other", [poisson((2, 2, 9, 9)), poisson(SHAPE, np.uint8), poisson((30, 50, 9, 8))])
def test_another_scan_is_a_mismatch(copy, tmp_path, other):
    with pytest.raises(MismatchError, match=r"scan\.qem"):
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
    named = r"scan\.qem is damaged: scan positions \(" if position >= start else r"scan\.qem"
    with pytest.raises(DamagedFileError, match=named):
        qem_dask.verify(copy, master, backend=backend_name)
    with pytest.raises(DamagedFileError, match=named):
        qem_dask.validate(copy, backend=backend_name)
    with pytest.raises(DamagedFileError, match=named):
        qem_dask.load(copy, backend=backend_name)


@pytest.mark.parametrize(("frame", "via_hdf5"), [(0, False), (399, False), (1200, False), (777, True)])
def test_a_faulty_decoder_cannot_vouch_for_itself(master, monkeypatch, frame, via_hdf5):
    unpack, victim = CpuKernels.unpack, poisson(SHAPE).reshape(1500, -1)[frame]

    def faulty(self, packed, counts):
        unpack(self, packed, counts)
        frames = as_array(counts)
        frames[(frames == victim).all(axis=1), 5] += 1

    monkeypatch.setattr(CpuKernels, "unpack", faulty)
    before = names_in(master.parent)
    with pytest.raises(MismatchError, match=rf"at \({frame // 50}, {frame % 50}, 0, 5\)"):
        qem_dask.convert(master, verify=True, via_hdf5=via_hdf5, backend="cpu")
    assert names_in(master.parent) == before


def test_the_file_is_synced_dropped_and_verified_before_it_is_published(master, monkeypatch):
    steps = []

    def noting(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **more: steps.append(name) or function(*args, **more))

    for name in ("sync_file", "drop_cached", "rename_without_replacing"):
        noting(system, name)
    faults.at(monkeypatch.setattr, "compare", lambda _: steps.append("compare"))
    qem_dask.convert(master, verify=True)
    folder_sync = [] if os.name == "nt" else ["sync_file"]
    assert steps == [
        "sync_file",
        "sync_file",
        "drop_cached",
        "compare",
        "rename_without_replacing",
        *folder_sync,
    ]


@pytest.mark.parametrize("checked", [False, True])
def test_only_a_file_to_verify_leaves_the_cache_as_it_is_written(tmp_path, monkeypatch, checked):
    faults.shrink(monkeypatch.setattr)
    monkeypatch.setattr("qem_dask.storage.output._DIRTY_BYTES", 8192)
    dropped = []
    monkeypatch.setattr(system, "drop_cached", lambda _, *place: dropped.append(place))
    qem_dask.convert(poisson((8, 512, 12, 12)), tmp_path / "scan.qem", verify=checked)
    assert (any(dropped), () in dropped) == (checked, checked)


@pytest.mark.parametrize("writer", ["ours", "another"])
def test_a_scan_shape_that_the_source_contradicts(tmp_path, writer):
    master = write_acquisition(tmp_path, poisson((16, 4, 4)))
    with pytest.warns(QemWarning, match="4x4 is a guess"):
        copy = qem_dask.convert(master).output
    if writer == "another":
        header, body = split(copy)
        del header["scientific_metadata"]["extensions"]
        join(copy, header, body)
    write_stem_companion(master, 2, 8)
    with pytest.raises(MismatchError, match="its scan is 4x4, the source's 2x8"):
        qem_dask.verify(copy, master)
    qem_dask.convert(master, scan_shape=(4, 4), overwrite=True)
    assert qem_dask.verify(copy, master).verified


def test_a_difference_in_one_chunk_does_not_upset_the_sample_of_the_next(tmp_path, short_chunks, monkeypatch):
    monkeypatch.setattr("qem_dask.verification.comparison.chunks_per_span", lambda *_: 4)
    monkeypatch.setattr("qem_dask.verification.comparison.tasks_at_once", lambda _: 1)
    data = poisson((4, 512, 4, 4))
    copy = qem_dask.convert(data, tmp_path / "scan.qem").output
    data[0, 7, 1, 2] += 1
    with pytest.raises(MismatchError, match=r"\b1 of 32,768 counts differ"):
        qem_dask.verify(copy, data)


def test_a_drop_that_fails_is_no_verification(master, copy, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr("qem_dask.storage.system.drop_cached", refuse)
    with pytest.raises(qem_dask.OutputError, match=r"scan\.qem be read back from storage"):
        qem_dask.verify(copy, master)
    assert qem_dask.verify(copy, master, from_cache=True).counts_compared
    with pytest.raises(qem_dask.OutputError, match="read back from storage"):
        qem_dask.convert(master, copy.with_name("other.qem"), verify=True)
    assert not list(copy.parent.glob("other*"))


def test_a_master_that_differs_still_gets_a_word_on_the_counts(master, copy):
    with h5py.File(master, "r+") as file:
        file["entry/note"] = "added"
    with pytest.raises(MismatchError, match=r"embedded master .* differs .* All 121,500 counts are equal"):
        qem_dask.verify(copy, master)


def test_a_header_that_harms_the_first_chunk_is_never_published(master, tmp_path, monkeypatch):
    def harm(draft):
        flip_bit(draft.path, len(draft.path.read_bytes()) - draft.body.size)

    faults.at(monkeypatch.setattr, "seal", harm, is_after=True)
    with pytest.raises(DamagedFileError, match="It was not kept"):
        qem_dask.convert(master, tmp_path / "new.qem", verify=True)
    assert not list(tmp_path.glob("new*"))
