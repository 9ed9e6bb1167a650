"""Complete means that `restore` gives everything back. layouts.assert_converts restores every layout too."""

import base64
import hashlib
import io
import os
import shutil
import zlib
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import names_in, shard_of, write_acquisition
from command_line import run_json
from layouts import DATA, counts, edit, flat, write_file, write_nxmx, write_stem_companion
from messages import assert_names, raises_naming, warns_naming
from qem_files import header_of, join, split

import qem_dask
from qem_dask import OutputError, QemWarning

SCAN = counts(4, 6)
STATE = h5py.enum_dtype({"idle": 0, "live": 1}, "i1")


@pytest.fixture
def master(tmp_path):
    master = write_acquisition(tmp_path / "raw", SCAN, 10)
    write_stem_companion(master, 4, 6)
    return master


def as_in_the_first_release(path):
    header, body = split(path)
    header["scientific_metadata"]["extensions"]["qem_dask"].pop("embedded")
    return join(path, header, body)


def field_names(file):
    file["entry/stage"] = np.array([(1.5, 30.0)], [("x_um", "f8"), ("tilt_deg", "f8")])
    return lambda file: file["entry/stage"]["tilt_deg"] == 30


def an_enum(file):
    file[DATA].attrs.create("state", 1, dtype=STATE)
    return lambda file: (
        h5py.check_enum_dtype(file[DATA].attrs.get_id("state").dtype) == {"idle": 0, "live": 1}
    )


def an_empty_group(file):
    file.create_group("entry/batch17")
    return lambda file: "entry/batch17" in file


def a_class(file):
    file.create_group("entry/sample").attrs["NX_class"] = "NXsample"
    file["entry/sample/name"] = "gold"
    return lambda file: file["entry/sample"].attrs["NX_class"] == "NXsample"


def comments(file):
    names = (b".", b"entry", DATA.encode())
    for name in names:
        file.id.set_comment(name, b"on " + name)
    return lambda file: all(file.id.get_comment(name) == b"on " + name for name in names)


def a_long_array(file):
    file["entry/times"] = np.arange(1000.0)
    return lambda file: file["entry/times"][999] == 999


def a_hard_link(file):
    file["entry/frames"] = file[DATA]
    return lambda file: file["entry/frames"] == file[DATA]


def a_dimension_scale(file):
    file["entry/number"] = np.arange(10)
    file["entry/number"].make_scale("number")
    file[DATA].dims[0].attach_scale(file["entry/number"])
    return lambda file: file[DATA].dims[0][0].name == "/entry/number"


def a_named_type(file):
    file["entry/state"] = STATE
    return lambda file: h5py.check_enum_dtype(file["entry/state"].dtype)


def a_name_that_is_not_utf8(file):
    file[b"5 \xb5m"] = np.arange(100)
    return lambda file: file[b"5 \xb5m"][5] == 5


EXTRAS = [field_names, an_enum, an_empty_group, a_class, comments, a_long_array, a_hard_link]
EXTRAS += [a_dimension_scale, a_named_type, a_name_that_is_not_utf8]


@pytest.mark.parametrize("add", EXTRAS)
def test_what_a_shard_holds_comes_back_or_the_copy_is_not_complete(master, tmp_path, add):
    earlier = qem_dask.convert(master, tmp_path / "earlier.qem").output
    with h5py.File(shard_of(master, 2), "r+") as file:
        is_there = add(file)
    report = qem_dask.convert(master, tmp_path / "scan.qem", verify=True)
    assert report.complete
    restored = qem_dask.restore(report.output, tmp_path / "again")
    with h5py.File(shard_of(restored.output, 2)) as file:
        assert is_there(file)
    assert qem_dask.verify(report.output, restored.output).complete
    for lacking in (earlier, as_in_the_first_release(report.output)):
        assert qem_dask.verify(lacking, master).must_keep == (shard_of(master, 2), master)


@pytest.mark.parametrize(
    "storage",
    [
        {
            "chunks": (1, 6, 8),
            "maxshape": (None, 6, 8),
            "fillvalue": 65535,
            **hdf5plugin.Bitshuffle(16, "zstd"),
        },
        {
            "chunks": (3, 3, 8),
            "compression": "gzip",
            "compression_opts": 2,
            "shuffle": True,
            "fletcher32": True,
        },
        {"dtype": ">u2"},
    ],
    ids=["bitshuffle", "gzip", "contiguous"],
)
def test_files_come_back_with_their_names_ranges_and_storage(tmp_path, storage):
    master = write_acquisition(tmp_path / "raw", SCAN, 10, **storage)
    companion = write_stem_companion(master, 4, 6)
    copy = qem_dask.export(qem_dask.convert(master).output, tmp_path / "small.qem", codec="compact").output
    (master.parent / "scan.qem").unlink()
    result = run_json("restore", copy, folder := tmp_path / "again")
    assert (result["verified"], result["lacks"], names_in(folder)) == (True, [], names_in(master.parent))
    assert [(folder / each.name).read_bytes() for each in (master, companion)] == [
        master.read_bytes(),
        companion.read_bytes(),
    ]

    def facts(dataset):
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(index)[:3] for index in range(settings.get_nfilters())]
        return (
            dataset.maxshape,
            dataset.chunks,
            dataset.dtype,
            dataset.fillvalue,
            filters,
            dict(dataset.attrs),
            dataset[...].tolist(),
        )

    with h5py.File(master) as original, h5py.File(folder / master.name) as restored:
        for name in original["entry/data"]:
            assert facts(restored["entry/data"][name]) == facts(original["entry/data"][name])


def test_the_real_acquisitions_come_back(shared, tmp_path):
    for master in sorted(shared.glob("real/arina-[be]*/*_master.h5")):
        copy = qem_dask.convert(master, tmp_path / f"{master.parent.name}.qem").output
        restored = qem_dask.restore(copy, tmp_path / master.parent.name)
        assert (restored.output.read_bytes(), restored.lacks) == (master.read_bytes(), ())
        assert names_in(restored.output.parent) == names_in(master.parent)
        assert qem_dask.verify(copy, restored.output, via_hdf5=True).complete
    assert len(list(tmp_path.glob("*.qem"))) == 2


def test_many_shards_share_one_skeleton(tmp_path):
    master = write_acquisition(tmp_path, counts(20, 6), 1, chunks=(1, 6, 8), maxshape=(None, 6, 8))
    (record,) = header_of(qem_dask.convert(master).output)["scientific_metadata"]["extensions"]["qem_dask"][
        "embedded"
    ]
    assert len(record["data"]) < 120 * 30


def test_a_user_block_comes_back(tmp_path):
    with h5py.File(path := tmp_path / "scan.h5", "w", userblock_size=1024) as file:
        file["scan"] = SCAN
    with path.open("r+b") as file:
        file.write(b"MATLAB, or whoever")
    report = qem_dask.convert(path, verify=True)
    assert report.complete
    assert (
        qem_dask.restore(report.output, tmp_path / "again")
        .output.read_bytes()
        .startswith(b"MATLAB, or whoever")
    )


def test_a_large_master_that_deflates_is_kept(master, tmp_path):
    edit(master, {"entry/sample/omega": np.zeros(1_200_000)})
    report = qem_dask.convert(master, verify=True)
    assert (master.stat().st_size > 2**23, report.complete) == (True, True)
    assert "source_master_file" not in header_of(report.output)["metadata"]  # the format allows 8 MiB there
    assert qem_dask.restore(report.output, tmp_path / "again").output.read_bytes() == master.read_bytes()


@pytest.mark.parametrize("layout", ["links", "virtual"])
def test_a_file_of_the_first_release_is_restored_as_far_as_it_can_be(tmp_path, layout):
    data = counts(5, 50)
    master = (
        write_acquisition(tmp_path, data, 100)
        if layout == "links"
        else write_nxmx(tmp_path, flat(data)[:, None], 100)
    )
    edit(shard_of(master, 2), {"entry/temperature": 21.5})
    copy = as_in_the_first_release(qem_dask.convert(master, scan_shape=(5, 50)).output)
    assert qem_dask.verify(copy, master).complete
    restored = qem_dask.restore(copy, tmp_path / "again")
    assert restored.output.read_bytes() == master.read_bytes()
    (made_up,) = restored.lacks
    assert_names(made_up, "shards")
    assert made_up in str(restored)
    with h5py.File(shard_of(restored.output, 2)) as file:
        assert (file["entry/temperature"][()], len(file[DATA]), file[DATA].attrs["image_nr_low"]) == (
            21.5,
            100,
            101,
        )


def test_a_skeleton_of_the_first_release_is_restored(tmp_path):
    path = write_file(tmp_path / "scan.h5", {"scan": SCAN, "dark": np.eye(9)})
    header, body = split(qem_dask.convert(path).output)
    with h5py.File(skeleton := io.BytesIO(), "w") as file:
        file["dark"] = np.eye(9)
        file.create_dataset("scan", dtype=SCAN.dtype)
    header["metadata"]["source_skeleton_file"] |= {
        "data": base64.b64encode(zlib.compress(skeleton.getvalue())).decode(),
        "sha256": hashlib.sha256(skeleton.getvalue()).hexdigest(),
    }
    copy = join(tmp_path / "scan.qem", header, body)
    assert qem_dask.verify(copy, path).complete
    restored = qem_dask.restore(copy, tmp_path / "again")
    with h5py.File(restored.output) as file:
        assert (np.array_equal(file["scan"], SCAN), len(restored.lacks)) == (True, 1)


def test_nothing_is_replaced(master, tmp_path):
    copy = qem_dask.convert(master, tmp_path / "scan.qem").output
    (folder := tmp_path / "again").mkdir()
    (folder / "scan_data_000002.h5").write_text("mine")
    with raises_naming(OutputError, folder / "scan_data_000002.h5"):
        qem_dask.restore(copy, folder)
    assert names_in(folder) == ["scan_data_000002.h5"]


def test_shards_in_another_folder_stay_inside_the_one_given(tmp_path):
    master = write_acquisition(tmp_path / "night" / "masters", SCAN)
    (tmp_path / "night" / "frames").mkdir()
    shutil.move(shard_of(master, 1), tmp_path / "night" / "frames")
    edit(master, {f"{DATA}_000001": h5py.ExternalLink("../frames/scan_data_000001.h5", DATA)})
    restored = qem_dask.restore(qem_dask.convert(master).output, tmp_path / "again")
    found = sorted(str(path.relative_to(tmp_path / "again")) for path in restored.files)
    assert found == [os.path.join("frames", "scan_data_000001.h5"), os.path.join("master", master.name)]


@pytest.mark.parametrize("name", ["../../../outside.h5", "/outside.h5"])
def test_a_name_in_the_header_cannot_leave_the_folder(master, tmp_path, name):
    header, body = split(copy := qem_dask.convert(master, tmp_path / "scan.qem").output)
    header["metadata"]["source_companion_files"][0]["name"] = name
    with raises_naming(qem_dask.MismatchError, "outside.h5"):
        qem_dask.restore(join(copy, header, body), tmp_path / "deep" / "er" / "again")
    assert [
        *tmp_path.rglob("outside.h5"),
        *tmp_path.parent.glob("outside.h5"),
        *Path("/").glob("outside.h5"),
    ] == []


def test_an_export_keeps_what_lay_beside_the_frames_and_can_be_verified_against(tmp_path):
    data = np.stack([flat(SCAN), flat(SCAN) + 1], axis=1)
    master = write_nxmx(tmp_path, data, 10, ("threshold_1", "threshold_2"))
    edit(master, {"entry/data@operator": "night shift", "entry/data/start_time": np.arange(24) * 1e-5})
    edit(shard_of(master, 2), {"entry/temperature": 21.5})
    copy = qem_dask.convert(master, channel=1, scan_shape="4x6").output
    with warns_naming(QemWarning, "out_master.h5", "scan_data_000002.h5", "restore"):
        exported = qem_dask.export(copy, tmp_path / "out_master.h5").output
    with h5py.File(exported) as file:
        assert (file["entry/data"].attrs["operator"], file["entry/data/start_time"].size) == (
            "night shift",
            24,
        )
    verdict = qem_dask.verify(copy, exported)
    assert (verdict.counts_compared, verdict.complete) == (SCAN.size, False)
    with h5py.File(shard_of(exported, 1), "r+") as file:
        file[DATA][3, 0, 0] += 1
    with raises_naming(qem_dask.MismatchError, "1,152", (0, 3, 0, 0)):
        qem_dask.verify(copy, exported)


def test_shards_that_differ_only_in_a_fill_value_or_a_mapping(tmp_path):
    master = write_acquisition(tmp_path / "night", counts(2, 2), 2)
    for number in (1, 2):
        with h5py.File(shard_of(master, number), "a") as file:
            file.create_dataset("tilt", (), "f8", fillvalue=number * 1.5)
            layout, file["table"] = h5py.VirtualLayout((1,), "i8"), [10, 20, 30]
            layout[:] = h5py.VirtualSource(".", "table", (3,))[number : number + 1]
            file.create_virtual_dataset("row", layout)
    back = qem_dask.restore(qem_dask.convert(master).output, tmp_path / "back").output
    with h5py.File(shard_of(back, 2)) as file:
        assert (file["tilt"][()], file["row"][0]) == (3, 30)
