"""Finding the frames: Dectris layouts, lone shards, other HDF5 files, arrays, and awkward places."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
import zlib

import dask.array
import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import DETECTOR, SPECIFIC, cli, shard_of, write_acquisition, write_frames
from layouts import (
    DATA,
    assert_converts,
    assert_refused,
    by_frame,
    counts,
    edit,
    flat,
    write_file,
    write_nxem_companion,
    write_nxmx,
    write_stem_companion,
)
from messages import assert_names, raises_naming
from qem_files import header_of
from systems import needs_symlinks

import qem_dask

pytestmark = pytest.mark.slow

SCAN = counts(4, 4)
CHANNELS = ("threshold_1", "threshold_2")
SHARDS = [f"scan_data_{number:06}.h5" for number in (1, 2, 3, 4)]


def test_shards_of_5_5_5_and_1_frames(tmp_path, backend_name):
    assert_converts(write_acquisition(tmp_path, SCAN, 5), SCAN, backend=backend_name)


@pytest.mark.parametrize("name", [DATA, f"{DATA}_000001"])
def test_frames_inside_the_master(tmp_path, name):
    master = write_frames(tmp_path / "scan_master.h5", flat(SCAN), name=name)
    edit(master, {f"{SPECIFIC}/flatfield": np.arange(480.0), f"{SPECIFIC}/flatfield@note": "ünits"})
    header = header_of(assert_converts(master, SCAN).output)
    skeleton = header["metadata"]["source_skeleton_file"]
    with h5py.File(io.BytesIO(zlib.decompress(base64.b64decode(skeleton["data"])))) as file:
        assert np.array_equal(file[f"{SPECIFIC}/flatfield"], np.arange(480.0))
        assert (file[name].id.get_storage_size(), file[name].attrs["image_nr_high"]) == (0, 16)


@pytest.mark.parametrize("shard_frames", [None, 5])
def test_one_channel_just_works(tmp_path, shard_frames, backend_name):
    master = write_nxmx(tmp_path, flat(SCAN)[:, None], shard_frames)
    assert qem_dask.info(master)["storage"] == "bitshuffle+LZ4, decoded by the kernels"
    assert_converts(master, SCAN, backend=backend_name)


@pytest.mark.parametrize("shard_frames", [None, 5])
@pytest.mark.parametrize("channel", ["threshold_2", 1])
def test_one_of_several_channels(tmp_path, shard_frames, channel, backend_name):
    data = counts(16, 2)
    master = write_nxmx(tmp_path, data, shard_frames, CHANNELS)
    keep = [master.name, *(SHARDS if shard_frames else [])]
    report = assert_converts(
        master, data[:, 1].reshape(SCAN.shape), channel=channel, keep=keep, backend=backend_name
    )
    assert report.left_out == ("other channels (threshold_1)",)
    assert np.array_equal(~qem_dask.open(report.output).valid, np.eye(6, 8, 1))


@pytest.mark.parametrize("dataset", [None, DATA, f"{DETECTOR}/data"])
def test_channels_are_never_a_scan_axis(tmp_path, dataset):
    master = write_nxmx(tmp_path, counts(16, 2), 5, CHANNELS)
    report = qem_dask.convert(master, dataset=dataset, scan_shape="4x4", dry=True)
    assert [part.shape for part in report.parts] == [(4, 4, 6, 8)] * 2
    assert_refused(master, "'difference'", "threshold_1", channel="difference", dataset=dataset)


def test_a_channel_is_refused_where_there_are_none(tmp_path):
    assert_refused(write_acquisition(tmp_path, SCAN), "scan_master.h5", "--channel", channel=0)


@pytest.mark.parametrize("dangling", [False, True])
def test_dectris_em_format(tmp_path, dangling):
    zstd = {"chunks": (1, 1, 6, 8), **hdf5plugin.Bitshuffle(cname="zstd")}
    master = write_nxmx(tmp_path, flat(SCAN)[:, None], 9, **zstd)
    companion = write_nxem_companion(master, 2, 8)
    if dangling:
        companion.unlink()
    assert_converts(master, SCAN if dangling else SCAN.reshape(2, 8, 6, 8))


def test_a_lone_shard(tmp_path):
    assert_converts(write_frames(tmp_path / SHARDS[2], flat(SCAN), 2001), SCAN)


@pytest.mark.parametrize("kind", ["bslz4", "bslz4_uint8", "bslz4_uint32", "lz4"])
def test_real_lone_shards(shared, tmp_path, kind, backend_name):
    shard = shared / f"real/eiger2/eiger2_simread7_2datafiles_4images_{kind}_data_000001.h5"
    with h5py.File(shard) as file:
        expected = file[DATA][...][None]
    assert_converts(shard, expected, out=tmp_path / "lone.qem", scan_shape="1x2", backend=backend_name)


@pytest.mark.parametrize("master_name", ["scan_master.h5", "renamed.h5"])
@pytest.mark.parametrize("part", [SHARDS[1], "scan.h5", "scan_em_metadata.h5"])
def test_a_part_points_to_its_master(tmp_path, part, master_name):
    master = write_acquisition(tmp_path, SCAN, 5)
    write_stem_companion(master, 4, 4)
    write_nxem_companion(master, 4, 4)
    assert_refused(tmp_path / part, str(master.rename(tmp_path / master_name)))


def test_a_scan_named_like_a_companion_can_be_chosen(tmp_path):
    write_acquisition(tmp_path, SCAN)
    assert_converts(write_file(tmp_path / "scan.h5", {"binned": SCAN // 2}), SCAN // 2, dataset="binned")


@pytest.mark.parametrize("name", ["other_master.h5", "scan.h5", "no ending"])
def test_a_renamed_master_finds_its_shards_and_companion(tmp_path, name):
    master = write_acquisition(tmp_path, flat(SCAN), 5)
    edit(
        write_nxem_companion(master, 2, 8).with_name(master.name),
        {"entry/instrument/electron_microscope": None},
    )
    assert_converts(master.rename(tmp_path / name), SCAN.reshape(2, 8, 6, 8))


@needs_symlinks
def test_a_symbolic_link_to_a_master(tmp_path):
    master = write_acquisition(tmp_path / "real", flat(SCAN), 5)
    write_stem_companion(master, 2, 8)
    (tmp_path / master.name).symlink_to(master)
    assert_converts(tmp_path / master.name, SCAN.reshape(2, 8, 6, 8))


def test_an_emd_file(tmp_path):
    cube = "root/datacube"
    path = write_file(tmp_path / "scan.emd", {f"{cube}/data": counts(3, 5)}, chunks=True, compression="gzip")
    fields = {f"{cube}/dim0": [0.0, 0.2], f"{cube}@emd_group_type": "array", "root/image": np.ones((30, 50))}
    edit(path, fields | {"root/labels": ["Rx", "Ry"], "root/empty": h5py.Empty("f"), "@authors": ["ä", "b"]})
    assert_converts(path, counts(3, 5))


def test_a_hyperspy_file(tmp_path):
    data, group = counts(3, 5, dtype=np.float32), "Experiments/__unnamed__"
    path = write_file(tmp_path / "scan.hspy", {f"{group}/data": data}, chunks=(2, 2, 6, 8), shuffle=True)
    assert_converts(edit(path, {f"{group}/axis-0@navigate": True, f"{group}/axis-0@units": "nm"}), data)


@pytest.mark.parametrize("dataset", [None, "/entry/sensor/data", "entry/alias/data", "entry/soft"])
def test_a_nexus_file_with_many_names_for_one_array(tmp_path, dataset):
    path = write_file(tmp_path / "scan.nxs", {"entry/sensor/data": SCAN}, **by_frame(SCAN))
    with h5py.File(path, "a") as file:
        file[DATA] = file["entry/sensor/data"]
        file["entry/alias"] = file["entry/sensor"]
        file["entry/sensor/loop"] = file["entry"]
        file["entry/soft"] = h5py.SoftLink("sensor/data")
    assert_converts(path, SCAN, dataset=dataset)


def test_several_arrays_need_a_choice(tmp_path):
    path = write_file(tmp_path / "two.h5", {"a/raw": SCAN, "b": counts(16), "flat": np.ones((9, 9))})
    assert_refused(path, "--dataset", "/a/raw (4x4x6x8), /b (16x6x8)")
    assert_refused(path, "/c", "/a/raw", dataset="c")
    assert_refused(path, "/flat", "3D", "--dataset", dataset="flat")
    assert assert_converts(path, SCAN, dataset="/a/raw", keep=["two.h5"]).left_out == ("/b in two.h5",)


@pytest.mark.parametrize("kind", ["numpy", "strided", "big-endian", "dask", "zarr", "three axes"])
def test_arrays(tmp_path, kind):
    array = {
        "numpy": lambda: SCAN,
        "strided": lambda: np.asfortranarray(SCAN),
        "big-endian": lambda: SCAN.astype(">u2"),
        "dask": lambda: dask.array.from_array(SCAN, (3, 3, 4, 5)),
        "zarr": lambda: pytest.importorskip("zarr").array(SCAN, chunks=(3, 3, 4, 5)),
        "three axes": lambda: flat(SCAN),
    }[kind]()
    assert_converts(array, SCAN, out=tmp_path / "array.qem")


@pytest.mark.parametrize(
    ("array", "fact"),
    [
        (SCAN[0, 0], "(6, 8)"),
        (SCAN[:0], "(0, 4, 6, 8)"),
        (SCAN.astype(complex), "complex128"),
        (np.ma.masked_equal(SCAN, 0), "mask="),
        (dask.array.from_array(SCAN).map_blocks(np.ma.masked_equal, 0, dtype=SCAN.dtype), "mask="),
        (dask.array.from_array(SCAN).map_blocks(np.sqrt, dtype=SCAN.dtype), "float32"),
    ],
)
def test_unfit_arrays(tmp_path, array, fact):
    with raises_naming(qem_dask.SourceError, fact):
        qem_dask.convert(array, tmp_path / "array.qem")


def test_a_folder_with_an_awkward_name(tmp_path):
    assert_converts(write_acquisition(tmp_path / "Ångström [1] (ü) 样品", SCAN, 5, stem="é [a] 5%"), SCAN)


def test_a_read_only_folder(tmp_path):
    master = write_acquisition(tmp_path / "raw", SCAN, 5)
    files = {path: path.stat().st_mtime_ns for path in (master.parent, *master.parent.iterdir())}
    for path in files:
        path.chmod(0o555)
    try:
        assert_converts(master, SCAN, out=tmp_path / "scan.qem")
        assert files == {path: path.stat().st_mtime_ns for path in files}
    finally:
        master.parent.chmod(0o755)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_source_that_another_process_holds_locked(tmp_path, libver):
    path = write_file(tmp_path / "held.h5", {"scan": SCAN}, libver, **by_frame(SCAN))
    hold = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, path], **pipes) as holder:
        holder.stdout.readline()
        assert_converts(path, SCAN)
        forced = cli("info", path, env=os.environ | {"HDF5_USE_FILE_LOCKING": "TRUE"})
    assert_names(forced.stderr, "held.h5", "HDF5_USE_FILE_LOCKING")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_source_that_this_process_has_open(tmp_path, mode):
    path = write_file(tmp_path / "held.h5", {"scan": SCAN}, **by_frame(SCAN))
    with h5py.File(path, mode) as file:
        assert_converts(path, SCAN)
        assert np.array_equal(file["scan"], SCAN)


def test_a_thousand_shards_with_few_file_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    data = counts(25, 40, detector=(2, 4))
    master = write_acquisition(tmp_path, data, 1)
    result = cli(
        "convert",
        master,
        "--verify",
        "--json",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["complete"]
    assert np.array_equal(qem_dask.open(tmp_path / "scan.qem")[...], data)


@pytest.mark.parametrize("detector", [(3, 37), (1065, 1030)])
def test_detectors_of_any_shape(tmp_path, detector, backend_name):
    data = counts(1, 2, detector=detector)
    master = write_acquisition(tmp_path, data, mask=np.zeros(detector, np.uint32))
    assert_converts(master, data, backend=backend_name)


def test_absolute_links_after_a_move_or_a_copy(tmp_path):
    original = write_acquisition(tmp_path / "old", SCAN)
    edit(original, {f"{DATA}_000001": h5py.ExternalLink(shard_of(original, 1), DATA)})
    master = shutil.copytree(original.parent, tmp_path / "new") / original.name
    copy = assert_converts(master, SCAN, restores=False).output
    with raises_naming(qem_dask.OutputError, shard_of(original, 1)):
        qem_dask.restore(copy, tmp_path / "restored")
    write_acquisition(original.parent, SCAN + 1, stem="later")
    shard_of(original.with_name("later_master.h5"), 1).replace(shard_of(original, 1))
    assert_refused(master, str(master), str(shard_of(original, 1)))
    shutil.rmtree(original.parent)
    assert_converts(master, SCAN)
