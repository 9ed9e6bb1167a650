"""Virtual data sets, which HDF5 itself would read as fill values wherever a source is lacking."""

import h5py
import numpy as np
import pytest
from acquisitions import shard_of
from h5py import VirtualSource, h5s
from layouts import (
    DATA,
    assert_converts,
    assert_damaged,
    assert_incomplete,
    assert_refused,
    by_frame,
    counts,
    edit,
    flat,
    write_file,
    write_nxmx,
    write_virtual,
)

SCAN = counts(4, 4)
FRAMES = flat(SCAN)


def part(folder, name, data):
    write_file(folder / name, {"frames": data}, **by_frame(data))
    return VirtualSource(name, "frames", data.shape)


def joined(folder, parts, shape=FRAMES.shape, name="scan.h5"):
    return write_virtual(folder / name, "scan", shape, parts)


@pytest.mark.parametrize(
    "indices",
    [
        [np.s_[9:], np.s_[:9]],
        [np.s_[0::3], np.s_[1::3], np.s_[2::3]],
        [[0, 1, 5, 6, 7, 15], [2, 3, 4, 8, 9, 10, 11, 12, 13, 14]],
    ],
    ids=["blocks", "round robin", "irregular"],
)
def test_sources_fill_any_frames(tmp_path, indices, backend_name):
    parts = [(index, part(tmp_path, f"{n}.h5", FRAMES[index])) for n, index in enumerate(indices)]
    assert_converts(joined(tmp_path, parts), SCAN, backend=backend_name)


@pytest.mark.parametrize("index", [lambda n: n, lambda n: np.s_[:, n]], ids=["rows", "columns"])
def test_a_source_for_each_line_of_a_4d_scan(tmp_path, index):
    parts = [(index(n), part(tmp_path, f"{n}.h5", SCAN[index(n)])) for n in range(4)]
    assert_converts(joined(tmp_path, parts, SCAN.shape), SCAN)


def test_a_4d_view_of_frames_in_the_same_file(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"frames": FRAMES})
    joined(tmp_path, [(..., VirtualSource(".", "frames", FRAMES.shape))], (2, 8, 6, 8))
    assert_converts(path, SCAN.reshape(2, 8, 6, 8), dataset="scan")


def test_nested_virtual_data_sets(tmp_path):
    halves = [(np.s_[n::2], part(tmp_path, f"{n}.h5", FRAMES[n::2])) for n in range(2)]
    joined(tmp_path, halves, name="inner.h5")
    path = joined(tmp_path, [(..., VirtualSource("inner.h5", "scan", FRAMES.shape))])
    assert_converts(path, SCAN)
    (tmp_path / "1.h5").unlink()
    assert_incomplete(path, "1.h5", overwrite=True)


def test_sources_reached_through_the_masters_own_links(tmp_path):
    part(tmp_path, "shard.h5", FRAMES)
    master = edit(tmp_path / "scan_master.h5", {f"{DATA}_000001": h5py.ExternalLink("shard.h5", "frames")})
    write_virtual(master, DATA, FRAMES.shape, [(..., VirtualSource(".", f"{DATA}_000001", FRAMES.shape))])
    assert_converts(master, SCAN)


def test_frames_that_no_mapping_takes_must_be_kept(tmp_path):
    source = part(tmp_path, "long.h5", counts(20))
    path = joined(tmp_path, [(..., source[2:18])])
    assert_converts(path, counts(20)[2:18].reshape(SCAN.shape), keep=["scan.h5", "long.h5"])


def test_frames_taken_twice_do_not_make_up_for_others(tmp_path):
    source = part(tmp_path, "all.h5", FRAMES)
    path = joined(tmp_path, [(np.s_[:8], source[:8]), (np.s_[8:], source[:8])])
    assert_converts(path, SCAN[[0, 1, 0, 1]], keep=["scan.h5", "all.h5"])


def test_the_sources_of_other_virtual_data_sets_must_be_kept(tmp_path):
    path = joined(tmp_path, [(..., part(tmp_path, "all.h5", FRAMES))])
    write_file(tmp_path / "haadf.h5", {"image": SCAN[0, 0]})
    write_virtual(path, "haadf", (6, 8), [(..., VirtualSource("haadf.h5", "image", (6, 8)))])
    assert_converts(path, SCAN, keep=["scan.h5", "haadf.h5"])


def test_channels_in_files_of_their_own(tmp_path):
    parts = [(np.s_[:, n], part(tmp_path, f"{n}.h5", FRAMES + n)) for n in range(2)]
    master = write_virtual(tmp_path / "scan_master.h5", DATA, (16, 2, 6, 8), parts)
    assert_converts(master, SCAN + 1, channel=1, keep=[master.name, "0.h5"])
    (tmp_path / "0.h5").unlink()
    assert_converts(master, SCAN + 1, channel=1, keep=[master.name])


def test_a_missing_source_is_not_taken_from_the_working_directory(tmp_path, monkeypatch):
    master = write_nxmx(tmp_path, FRAMES[:, None], 5)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    shard_of(master, 3).rename("scan_data_000003.h5")
    shard_of(master, 4).rename(tmp_path / "scan_data_000004.h5.tmp")
    assert_incomplete(master, "000003.h5", "000004.h5.tmp")
    assert_converts(
        master,
        SCAN[:2],
        allow_incomplete=True,
        keep=[master.name, "scan_data_000002.h5", "scan_data_000004.h5.tmp"],
    )


@pytest.mark.parametrize(
    ("second", "fact"),
    [
        ({"frames": FRAMES[8:13]}, "13-15"),
        ({"other": FRAMES[8:]}, "/frames"),
        ({"frames": FRAMES[8:].astype("u4")}, "uint32"),
        ({"frames": FRAMES[8:, :3]}, "3x8"),
    ],
)
def test_a_source_that_is_not_what_was_mapped(tmp_path, second, fact):
    write_file(tmp_path / "1.h5", second)
    parts = [
        (np.s_[:8], part(tmp_path, "0.h5", FRAMES[:8])),
        (np.s_[8:], VirtualSource("1.h5", "frames", (8, 6, 8))),
    ]
    assert_refused(joined(tmp_path, parts), "1.h5", fact)


def test_a_source_with_shorter_rows_would_shift_the_frames(tmp_path):
    part(tmp_path, "all.h5", SCAN[:, :3])
    path = joined(tmp_path, [(..., VirtualSource("all.h5", "frames", (5, 4, 6, 8))[:4])], SCAN.shape)
    assert_damaged(path, "scan.h5", "/scan", allow_incomplete=True)


def test_frames_that_are_mapped_to_nothing(tmp_path):
    path = joined(tmp_path, [(np.s_[:13], part(tmp_path, "0.h5", FRAMES[:13]))])
    assert_incomplete(path, "scan.h5", "13-15")


@pytest.mark.parametrize(
    "indices", [(np.s_[:, :4], np.s_[:, 3:]), (np.s_[:9], np.s_[8:])], ids=["tiles", "frames"]
)
def test_mappings_that_overlap(tmp_path, indices):
    parts = [(index, part(tmp_path, f"{n}.h5", FRAMES[index])) for n, index in enumerate(indices)]
    assert_damaged(joined(tmp_path, parts), "scan.h5", "/scan", "virtual")


def test_a_virtual_data_set_that_is_its_own_source(tmp_path):
    assert_damaged(joined(tmp_path, [(..., VirtualSource(".", "scan", FRAMES.shape))]), "/scan", "virtual")


@pytest.mark.parametrize(
    "halves", [(np.s_[:8], np.s_[8:]), (np.s_[:, :3], np.s_[:, 3:])], ids=["frames", "modules"]
)
def test_two_absent_sources_are_not_replaced_by_one_namesake(tmp_path, halves):
    shape = part(tmp_path, "half.h5", FRAMES[halves[0]]).shape
    absent = [tmp_path / folder / "half.h5" for folder in ("first", "second")]
    parts = [(half, VirtualSource(path, "frames", shape)) for half, path in zip(halves, absent, strict=True)]
    assert_refused(joined(tmp_path, parts), *map(str, absent))


def test_swapped_shards(tmp_path):
    master = write_nxmx(tmp_path, FRAMES[:, None], 4)
    second, third = shard_of(master, 2).read_bytes(), shard_of(master, 3).read_bytes()
    shard_of(master, 2).write_bytes(third)
    shard_of(master, 3).write_bytes(second)
    assert_damaged(master, "000002.h5", 9, 5)


def unlimited(path, mappings):
    """Each mapping is a file name, the first scan row that it fills, and the step to its next."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5s.create_simple((0, 4, 6, 8), (h5s.UNLIMITED, 4, 6, 8))
    endless, row = (h5s.UNLIMITED, 1, 1, 1), (1, 4, 6, 8)
    for name, first, step in mappings:
        space.select_hyperslab((first, 0, 0, 0), endless, (step, 1, 1, 1), row)
        source = h5s.create_simple(row, None if "%b" in name else (h5s.UNLIMITED, 4, 6, 8))
        if "%b" not in name:
            source.select_hyperslab((0, 0, 0, 0), endless, None, row)
        settings.set_virtual(space, name.encode(), b"frames", source)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"scan", h5py.h5t.NATIVE_UINT16, space, settings)
    return path


def test_numbered_sources(tmp_path):
    for row in range(4):
        part(tmp_path, f"row{row}.h5", SCAN[row : row + 1])
    path = unlimited(tmp_path / "scan.h5", [("row%b.h5", 0, 1)])
    assert_converts(path, SCAN)
    (tmp_path / "row2.h5").unlink()
    assert_incomplete(path, "row2.h5", overwrite=True)
    assert_converts(path, SCAN[:2], allow_incomplete=True, keep=["scan.h5", "row3.h5"])


@pytest.mark.parametrize("rows", [2, 4])
def test_unlimited_sources(tmp_path, rows):
    for n in range(2):
        part(tmp_path, f"{n}.h5", SCAN[n:rows:2])
    path = unlimited(tmp_path / "scan.h5", [("0.h5", 0, 2), ("1.h5", 1, 2)])
    assert_converts(path, SCAN[:rows])
    (tmp_path / "1.h5").unlink()
    assert_incomplete(path, "1.h5", overwrite=True)
