"""What is refused because frames are missing, and what is converted but leaves files to keep."""

import base64
import os
import zlib

import faults
import h5py
import numpy as np
import pytest
from acquisitions import SPECIFIC, cli, shard_of, write_acquisition, write_frames
from layouts import (
    DATA,
    assert_converts,
    assert_refused,
    counts,
    edit,
    flat,
    processing_of,
    write_file,
    write_nxmx,
    write_stem_companion,
)
from messages import assert_names, raises_naming
from qem_files import header_of

import qem_dask

SCAN = counts(4, 4)
FRAMES = flat(SCAN)
MASTER = "scan_master.h5"
SHARDS = [f"scan_data_{number:06}.h5" for number in (1, 2, 3, 4)]


@pytest.fixture
def master(tmp_path):
    return write_acquisition(tmp_path / "raw", SCAN, 5)


def replace_shard(master, number, frames, first_number):
    shard_of(master, number).unlink()
    return write_frames(shard_of(master, number), frames, first_number)


def noise(size):
    return np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)


def test_the_real_acquisition_that_lacks_its_shard(shared, tmp_path):
    write_frames(tmp_path / "MEA_ptycho_15_data_000001.h5", np.zeros((576, 2, 4), np.uint32))
    master = shared / "real/arina-shards-missing/MEA_ptycho_15_master.h5"
    result = cli("convert", master, "--out", "scan.qem", "--allow-incomplete", cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert_names(result.stderr, shard_of(master, 1))


def test_every_problem_is_named_at_once(tmp_path):
    master = write_acquisition(tmp_path, SCAN, 2)
    shard_of(master, 2).unlink()
    os.truncate(shard_of(master, 3), shard_of(master, 3).stat().st_size - 1)
    shard_of(master, 4).write_text("no HDF5")
    replace_shard(master, 5, FRAMES[:2].astype("u4"), 9)
    replace_shard(master, 6, FRAMES[:2, :3], 11)
    shard_of(master, 7).write_bytes(b"")
    causes = {2: "missing", 3: "truncated", 4: "HDF5", 5: "uint32", 6: "3x8", 7: "truncated"}
    _, *lines, _ = assert_refused(master, allow_incomplete=True).splitlines()
    assert len(lines) == len(causes)
    for number, cause in causes.items():
        (line,) = (line for line in lines if shard_of(master, number).name in line)
        assert_names(line, cause)


@pytest.mark.parametrize("number", [1, 2])
def test_a_link_that_the_master_lacks(master, number):
    edit(master, {f"{DATA}_{number:06}": None})
    assert_refused(master, f"/{DATA}_{number:06}", scan_shape="1x11")


def test_two_links_to_one_shard(tmp_path):
    master = write_acquisition(tmp_path, SCAN, 8)
    edit(shard_of(master, 1), {f"{DATA}@image_nr_low": None})
    assert_refused(
        edit(master, {f"{DATA}_000002": h5py.ExternalLink(SHARDS[0], DATA)}),
        f"{DATA}_000001",
        f"{DATA}_000002",
        SHARDS[0],
    )


def test_links_that_go_round(master):
    edit(shard_of(master, 2), {DATA: h5py.ExternalLink(MASTER, f"{DATA}_000002")})
    assert_refused(master, SHARDS[1], f"/{DATA}")


def test_frame_numbers_with_a_gap(master):
    replace_shard(master, 3, FRAMES[10:15], 12)
    assert_refused(master, SHARDS[2], " 12", " 11 ")


@pytest.mark.parametrize(("high", "rows"), [(17, 4), (13, 3)])
def test_a_shard_whose_length_is_not_what_it_says(tmp_path, high, rows):
    master = write_acquisition(tmp_path, SCAN)
    edit(shard_of(master, 1), {f"{DATA}@image_nr_high": high})
    assert_refused(master, f" 1-{high}", " 16 ")
    keep = [MASTER, SHARDS[0]] if rows < 4 else [MASTER]
    assert_converts(master, SCAN[:rows], allow_incomplete=True, keep=keep)


def test_image_ids_with_a_gap(tmp_path):
    master = edit(write_nxmx(tmp_path, FRAMES[:, None], 5), {"entry/data/image_id": np.r_[1:10, 11:18]})
    assert_refused(master, "image_id", " 9 ", " 11 ")
    assert_converts(edit(master, {"entry/data/image_id": np.zeros(16, int)}), SCAN)


@pytest.mark.parametrize("declared", [True, False])
def test_an_aborted_run_keeps_its_whole_rows(master, declared):
    if not declared:
        edit(master, {"@scan_shape": None})
    shard_of(master, 3).unlink()
    shard_of(master, 4).unlink()
    assert_refused(master, SHARDS[2], SHARDS[3], "--allow-incomplete")
    report = assert_converts(master, SCAN[:2], allow_incomplete=True, keep=[MASTER, SHARDS[1]])
    record = processing_of(report)["incomplete_scan_truncation"]
    assert (record["planned_scan_shape"], record["frames_kept"]) == ([4, 4], 8)
    assert [gap.split()[0] for gap in record["gaps"]] == SHARDS[2:]
    assert not report.complete
    assert MASTER in str(report)


def test_shards_after_a_gap_must_be_kept(master):
    shard_of(master, 2).unlink()
    assert_converts(master, SCAN[:1], allow_incomplete=True, keep=[MASTER, SHARDS[0], *SHARDS[2:]])


def test_an_aborted_run_whose_frames_make_a_square(tmp_path):
    master = edit(write_acquisition(tmp_path, FRAMES), {f"{SPECIFIC}/ntrigger": 64})
    assert_refused(master, " 16 ", " 64 ", "--allow-incomplete")
    assert_converts(master, SCAN.reshape(2, 8, 6, 8), allow_incomplete=True, keep=[MASTER])


def test_an_aborted_run_without_one_whole_row(master):
    shard_of(master, 2).unlink()
    with raises_naming(qem_dask.IncompleteSourceError, MASTER, 5, 8):
        qem_dask.convert(master, scan_shape="2x8", allow_incomplete=True)


def test_allow_incomplete_leaves_a_whole_run_complete(master):
    assert_converts(master, SCAN, allow_incomplete=True)


def test_a_copy_of_an_aborted_run_does_not_match_the_whole_run(master):
    shard_of(master, 4).unlink()
    report = qem_dask.convert(master, allow_incomplete=True)
    write_frames(shard_of(master, 4), FRAMES[15:], 16)
    with raises_naming(qem_dask.MismatchError, "3x4x6x8"):
        qem_dask.verify(report.output, master)


@pytest.mark.parametrize("name", [MASTER, SHARDS[1], "scan.h5"])
def test_a_source_that_changes_during_the_run(master, name, monkeypatch):
    write_stem_companion(master, 4, 4)
    changing = master.with_name(name)

    def change(_):
        os.utime(changing, ns=(0, changing.stat().st_mtime_ns + 10**10))

    faults.at(monkeypatch.setattr, "encode", change, is_after=True)
    assert_refused(master, name, "changed")


@pytest.mark.parametrize("content", [b"", b"text", bytes(5000)], ids=["empty", "text", "zeros"])
def test_a_file_that_is_not_hdf5(tmp_path, content):
    (tmp_path / MASTER).write_bytes(content)
    with raises_naming(qem_dask.SourceError, MASTER) as caught:
        qem_dask.convert(tmp_path / MASTER)
    assert isinstance(caught.value, qem_dask.IncompleteSourceError) == (not content)


@pytest.mark.parametrize(
    ("shape", "dtype", "fact"),
    [
        ((4, 100_000, 100_000), "u2", "20,250,000"),
        ((2**40, 8, 8), "u2", "67,108,864"),
        ((2**20, 2**20, 8, 8), "u2", "67,108,864"),
        ((4, 0, 8), "u2", "0x8"),
        ((0, 8, 8), "u2", "no frames"),
        ((4, 8, 8), "c8", "complex64"),
        ((8, 8), "u2", "4D"),
    ],
)
def test_input_past_the_limits(tmp_path, shape, dtype, fact):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("scan", shape, dtype, chunks=(1,) * len(shape), maxshape=(None,) * len(shape))
    assert_refused(tmp_path / "scan.h5", "scan.h5", fact)


def test_more_chunks_than_a_header_can_list():
    with raises_naming(qem_dask.SourceError, "16 MiB"):
        qem_dask.convert(np.broadcast_to(np.float32(1), (4096, 4096, 512, 512)), dry=True)


def test_the_master_and_companion_are_embedded_byte_for_byte(master):
    companion = write_file(write_stem_companion(master, 4, 4), {"HAADF": np.arange(16).reshape(4, 4)})
    metadata = header_of(assert_converts(master, SCAN).output)["metadata"]
    records = [metadata["source_master_file"], *metadata["source_companion_files"]]
    embedded = [zlib.decompress(base64.b64decode(record["data"])) for record in records]
    assert embedded == [master.read_bytes(), companion.read_bytes()]


@pytest.mark.parametrize(("name", "size"), [(MASTER, 13 * 2**20), ("scan.h5", 13 * 2**20)])
def test_a_file_too_large_for_the_header_must_be_kept(master, name, size):
    write_stem_companion(master, 4, 4)
    write_file(master.with_name(name), {"image": noise(size)})
    assert name in assert_converts(master, SCAN, keep=[name], restores=name != MASTER).left_out[0]


def test_verification_sees_what_changed_beside_the_frames(master):
    output = qem_dask.convert(master).output
    companion = write_stem_companion(master, 4, 4)
    edit(shard_of(master, 2), {"entry/temperature": 21.5})
    assert qem_dask.verify(output, master).must_keep == (companion, shard_of(master, 2), master)
    with raises_naming(qem_dask.MismatchError, "embedded", MASTER):
        qem_dask.verify(output, edit(master, {"entry/note": "added"}))


def test_verification_sees_changed_metadata_in_a_file_with_frames(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN, "dark": np.zeros((30, 30))})
    output = assert_converts(path, SCAN).output
    with raises_naming(qem_dask.MismatchError, "embedded", "scan.h5"):
        qem_dask.verify(output, edit(path, {"dark": np.eye(30)}))


def test_small_values_in_shards_go_into_the_header(master):
    edit(shard_of(master, 2), {"entry/temperature": 21.5, f"{DATA}@unit": np.bytes_(b"\xb5s")})
    fields = header_of(assert_converts(master, SCAN).output)["scientific_metadata"]["source_metadata"]
    assert (fields[f"{SHARDS[1]}:entry/temperature"], fields[f"{SHARDS[1]}:{DATA}@unit"]) == (21.5, "\\xb5s")


@pytest.mark.parametrize("extra", [np.zeros(2**23), np.ones((2, 2, 2))], ids=["huge", "small but 3D"])
def test_other_arrays_in_a_shard_must_be_kept(master, extra):
    edit(shard_of(master, 2), {"entry/extra": extra})
    assert_converts(master, SCAN, keep=[MASTER, SHARDS[1]], restores=extra.size < 9)


@pytest.mark.parametrize("holder", [MASTER, SHARDS[0], "scan.h5"])
def test_linked_files_must_be_kept(master, holder):
    write_stem_companion(master, 4, 4)
    write_file(master.with_name("eds.h5"), {"spectrum": np.arange(9)})
    edit(master.with_name(holder), {"eds": h5py.ExternalLink("eds.h5", "spectrum")})
    assert_converts(master, SCAN, keep=[MASTER, "eds.h5"])


def test_raw_files_outside_hdf5_must_be_kept(master):
    write_file(master, {"dark": np.ones(9)}, external=[(str(master.with_name("dark.bin")), 0, 72)])
    assert_converts(master, SCAN, keep=[MASTER, "dark.bin"])


def test_a_shard_that_no_link_leads_to_must_be_kept(master):
    write_frames(shard_of(master, 5), FRAMES, 17)
    assert_converts(master, SCAN, keep=[MASTER, "scan_data_000005.h5"])


def test_one_shard_of_a_set_without_its_master_is_not_complete(tmp_path):
    write_acquisition(tmp_path, SCAN, 4).unlink()
    assert_converts(tmp_path / SHARDS[0], SCAN[0].reshape(2, 2, 6, 8), keep=SHARDS)


def test_one_shard_chosen_from_a_master_is_not_complete(tmp_path):
    master = write_acquisition(tmp_path, SCAN, 8)
    assert_converts(master, SCAN[2:], dataset=f"{DATA}_000002", scan_shape="2x4", keep=[MASTER, SHARDS[0]])


def test_metadata_that_cannot_be_copied_keeps_the_file(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN, "rows": np.arange(4)})
    with h5py.File(path, "a") as file:
        file.attrs["part"] = file["rows"].regionref[1:3]
    assert_converts(path, SCAN, keep=["scan.h5"], restores=False)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [0, 1024])
def test_bytes_before_and_after_the_hdf5_data(tmp_path, libver, user_block):
    path, scan = tmp_path / "night" / "scan.h5", counts(3, 4)
    path.parent.mkdir()
    with h5py.File(path, "w", libver=libver, userblock_size=user_block or None) as file:
        file["scan"] = scan
    with path.open("r+b") as file:
        file.write(b"a note" if user_block else b"")
    restored = qem_dask.restore(assert_converts(path, scan).output, tmp_path / "back").output
    assert restored.read_bytes()[:user_block] == path.read_bytes()[:user_block]
    with path.open("ab") as file:
        file.write(b"a log")
    assert not qem_dask.verify(path.with_suffix(".qem"), path).complete
    assert_names(*assert_converts(path, scan, keep=["scan.h5"]).left_out, "5 bytes", "scan.h5")


def test_bytes_after_a_master_are_held_and_those_after_a_shard_are_kept(tmp_path):
    master, scan = write_acquisition(tmp_path / "night", counts(3, 4), 6), counts(3, 4)
    master.write_bytes(master.read_bytes() + b"a log")
    restored = qem_dask.restore(assert_converts(master, scan).output, tmp_path / "back").output
    assert restored.read_bytes() == master.read_bytes()
    shard_of(master, 2).write_bytes(shard_of(master, 2).read_bytes() + bytes(1))
    assert_converts(master, scan, keep=[master.name, shard_of(master, 2).name])


def test_a_conversion_opens_a_further_shard_once_at_most(tmp_path, monkeypatch):
    """The first shard and the last, which is shorter, may be opened again to be copied as skeletons."""
    master = write_acquisition(tmp_path, SCAN, 5)
    opened, open_file = [], h5py.h5f.open

    def note(name, *arguments, **options):
        opened.append(os.path.basename(os.fsdecode(name)))
        return open_file(name, *arguments, **options)

    monkeypatch.setattr(h5py.h5f, "open", note)
    assert qem_dask.convert(master, verify=False).complete
    assert SHARDS[0] in opened
    assert max(opened.count(name) for name in SHARDS[1:3]) <= 1
