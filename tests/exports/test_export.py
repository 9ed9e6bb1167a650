"""Every way out gives the source's type and values, or leaves nothing behind."""

import errno
import json
import os
import sys
from pathlib import Path

import faults
import h5py
import numpy as np
import pytest
from acquisitions import SPECIFIC, cli, names_in, poisson, shard_of, write_acquisition
from distributed import Client, LocalCluster
from messages import assert_names, raises_naming, warns_naming
from qem_files import flip_bit
from systems import CAN_LINK, posix_only

import qem_dask
from qem_dask import DamagedFileError, OutputError, QemWarning, UsageError

ENDINGS = [".npy", ".zarr", "_master.h5", ".hspy", ".emd"]
ARRAYS = {".hspy": "Experiments/scan/data", ".emd": "datacube_root/datacube/data"}
every_format = pytest.mark.parametrize("ending", ENDINGS)


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch, short_chunks):
    """Tasks, Zarr chunks and shards so small that no two share their edges."""
    faults.swap(monkeypatch.setattr, "export task bytes", 40_000)
    faults.swap(monkeypatch.setattr, "export chunk bytes", 10_000)
    faults.swap(monkeypatch.setattr, "shard frames", 300)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def converted(source, folder, **options):
    return qem_dask.convert(source, folder / "scan.qem", backend="cpu", **options).output


def read_back(path, shape):
    """Through each format's own library."""
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".zarr":
        return pytest.importorskip("zarr").open_array(str(path), mode="r")[...]
    with h5py.File(path) as file:
        if path.suffix in ARRAYS:
            return file[ARRAYS[path.suffix]][()]
        return np.concatenate([shard[()] for shard in file["entry/data"].values()]).reshape(shape)


def assert_same_bits(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert found.tobytes() == wanted.tobytes()


def write_stem_companion(path, rows, columns):
    with h5py.File(path, "w") as file:
        sizes = {"NumPixelsY": [rows], "NumPixelsX": [columns], "IsPixelSizeCalibrated": [1]}
        file.create_group("STEM Metadata").attrs.update(
            sizes | {"Pixel Size": [0.05], "Camera Length": [0.2]}
        )
        file["HAADF"] = np.arange(rows * columns).reshape(rows, columns)
    return path


def write_serpentine_companion(path, rows, columns):
    with h5py.File(path, "w") as file:
        scan = file.create_group("electron_microscope/scan_controller/regular_scan")
        scan.update(n_pixels_y=rows, n_pixels_x=columns, scan_pattern="serpentine")
        for axis in "yx":
            scan[f"pixel_size_{axis}"] = 4e-11
            scan[f"pixel_size_{axis}"].attrs["units"] = "m"
    return path


@every_format
def test_counts_and_markers_come_back(tmp_path, out, ending, backend_name):
    data, mask = poisson((23, 29, 5, 7), np.uint32), np.zeros((5, 7), np.uint32)
    data[..., 1, 2], mask[1, 2] = 2**32 - 1, 16
    qem = converted(write_acquisition(tmp_path, data, 250, mask=mask), tmp_path)
    assert qem_dask.info(qem)["stored_dtype"] == "uint16"

    report = qem_dask.export(qem, out / f"a{ending}", backend=backend_name, verify=True)

    assert (report.verified, report.counts_compared) == (True, data.size)
    assert_same_bits(read_back(report.output, data.shape), data)
    assert names_in(out) == sorted(path.name for path in report.files)
    assert report.output_bytes == sum(path.stat().st_size for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize("ending", ENDINGS[:3])
def test_a_chunk_of_several_batches_is_read_once(tmp_path, out, monkeypatch, ending, backend_name):
    faults.swap(monkeypatch.setattr, "chunk frames", 2048)
    faults.swap(monkeypatch.setattr, "export batch bytes", 1)
    data = poisson((64, 64, 4, 4))
    qem, loads = converted(data, tmp_path), faults.calls_to(monkeypatch.setattr, "load")
    report = qem_dask.export(qem, out / f"a{ending}", backend=backend_name)
    assert_same_bits(read_back(report.output, data.shape), data)
    assert len(loads) == 2


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 1, 1), "u1"), ((3, 301, 9, 8), "u2"), ((601, 1, 3, 11), "i8"), ((7, 3, 60, 90), "f2")],
)
def test_awkward_shapes_and_types(tmp_path, out, ending, shape, dtype):
    data = np.frombuffer(np.random.default_rng(1).bytes(np.prod(shape) * int(dtype[1])), dtype).reshape(shape)
    report = qem_dask.export(converted(data, tmp_path), out / f"a{ending}", verify=True)
    assert_same_bits(read_back(report.output, shape), data)


@every_format
def test_negative_zero_is_not_taken_for_nothing(tmp_path, out, ending):
    data = np.full((2, 3, 4, 4), -0.0, np.float32)
    report = qem_dask.export(converted(data, tmp_path), out / f"a{ending}")
    assert_same_bits(read_back(report.output, data.shape), data)


@every_format
@pytest.mark.parametrize("name", ["u8-interval-boundary", "u16-multiple-chunks", "float32-special-bits"])
def test_files_of_other_writers(shared, out, ending, name):
    qem = shared / "qem/conformance" / f"{name}.qem"
    wanted = np.load(qem.with_suffix(".npy"))
    assert_same_bits(read_back(qem_dask.export(qem, out / f"a{ending}").output, wanted.shape), wanted)


@every_format
def test_a_source_is_exported_directly(tmp_path, out, ending):
    data = poisson((6, 5, 8, 8))
    report = qem_dask.export(write_acquisition(tmp_path, data, 7), out / f"a{ending}")
    assert_same_bits(read_back(report.output, data.shape), data)


def test_on_a_cluster(tmp_path, out):
    data = poisson((23, 29, 5, 7))
    qem, loopback = converted(data, tmp_path), {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, processes=False, protocol="tcp://", **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for ending in ENDINGS:
            report = qem_dask.export(qem, out / f"a{ending}", client=client)
            assert_same_bits(read_back(report.output, data.shape), data)


@pytest.mark.parametrize("zarr_format", [None, 2, 3])
def test_zarr_formats_and_attributes(tmp_path, out, zarr_format):
    zarr, data, flags = pytest.importorskip("zarr"), poisson((9, 50, 6, 6)), np.zeros((6, 6))
    flags[4, 1], newest = 1, min(int(zarr.__version__[0]), 3)
    qem = converted(data, tmp_path, mask=flags, voltage_kv=80, scan_sampling_a=(0.5, 0.25))
    if (zarr_format or 0) > newest:
        with raises_naming(UsageError, zarr.__version__, 3):
            qem_dask.export(qem, out / "a.zarr", zarr_format=zarr_format)
        assert names_in(out) == []
        return

    path = qem_dask.export(qem, out / "a.zarr", zarr_format=zarr_format).output

    array, wanted = zarr.open_array(str(path), mode="r"), zarr_format or newest
    assert json.loads((path / {2: ".zarray", 3: "zarr.json"}[wanted]).read_text())["zarr_format"] == wanted
    assert_same_bits(array[...], data)
    assert array.attrs["calibration"] == {"voltage_kv": 80, "scan_sampling_a": [0.5, 0.25]}
    assert array.attrs["axes"][1] == {"name": "scan_column", "step": 0.25, "unit": "angstrom"}
    assert array.attrs["flagged_pixels"] == [[4, 1]]


def test_zarr_is_optional(tmp_path, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with raises_naming(UsageError, "pip install zarr"):
        qem_dask.export(converted(poisson((2, 2, 4, 4)), tmp_path), out / "a.zarr")


@pytest.mark.filterwarnings("error:.*(b_master|b_em_metadata|/b).h5:qem_dask.errors.QemWarning")
class TestDectris:
    def test_mask_calibration_and_companion_come_back(self, tmp_path, out):
        data, mask = poisson((20, 35, 6, 8)), np.zeros((6, 8), np.uint32)
        mask[0, 3], mask[5, 5] = 2, 20
        companion = write_stem_companion(tmp_path / "scan.h5", 20, 35)
        qem = converted(write_acquisition(tmp_path, data.reshape(-1, 6, 8), mask=mask), tmp_path)

        master = qem_dask.export(qem, out / "b_master.h5").output

        assert names_in(out) == ["b.h5", *(f"b_data_00000{n}.h5" for n in (1, 2, 3)), "b_master.h5"]
        assert (out / "b.h5").read_bytes() == companion.read_bytes()
        assert qem_dask.open(master).calibration == qem_dask.open(qem).calibration
        with h5py.File(master) as file, h5py.File(shard_of(master, 3)) as shard:
            assert_same_bits(file[f"{SPECIFIC}/pixel_mask"][()], mask)
            frames = shard["entry/data/data"]
            assert (frames.attrs["image_nr_low"], frames.attrs["image_nr_high"]) == (601, 700)
            assert frames.chunks == (1, 6, 8)
            assert frames.id.get_create_plist().get_filter(0)[0] == 32008
        again = qem_dask.convert(master, verify=True)
        assert again.complete
        assert_same_bits(qem_dask.open(again.output)[...], data)

    @pytest.mark.parametrize("flag", [np.uint8(2), np.float32(0.5), np.uint64(2**32)])
    def test_no_flag_is_lost_from_a_mask_of_another_type(self, tmp_path, out, flag):
        own, added = np.zeros((4, 4), flag.dtype), np.eye(4)
        own[0, 1] = flag
        qem = converted(write_acquisition(tmp_path, poisson((2, 2, 4, 4)), mask=own), tmp_path, mask=added)
        exported = qem_dask.open(qem_dask.export(qem, out / "b_master.h5").output)
        assert np.array_equal(exported.valid, (own == 0) & (added == 0))

    def test_an_array_gets_a_master_and_a_companion(self, tmp_path, out):
        flags = np.eye(4, 6)
        qem = converted(poisson((3, 5, 4, 6)), tmp_path, mask=flags, voltage_kv=60, scan_sampling_a=0.7)
        scan = qem_dask.open(qem_dask.export(qem, out / "b_master.h5").output)
        assert scan.shape == (3, 5, 4, 6)
        assert np.array_equal(scan.valid, flags == 0)
        assert scan.calibration == qem_dask.Calibration(voltage_kv=60, scan_sampling_a=(0.7, 0.7))

    @pytest.mark.parametrize("name", ["scan_em_metadata.h5", "linked.h5", "scan.h5"])
    def test_a_serpentine_scan_returns_to_its_recorded_order(self, tmp_path, out, monkeypatch, name):
        faults.swap(monkeypatch.setattr, "chunk frames", 1024)
        faults.swap(monkeypatch.setattr, "export batch bytes", 1)
        recorded = poisson((5 * 301, 9, 8))
        source = write_acquisition(tmp_path, recorded)
        write_serpentine_companion(tmp_path / name, 5, 301)
        with h5py.File(source, "a") as file:
            file["entry/instrument/electron_microscope"] = h5py.ExternalLink(name, "/electron_microscope")
        qem = converted(source, tmp_path)
        assert_same_bits(qem_dask.open(qem)[1, 0], recorded[601])

        master = qem_dask.export(qem, out / "b_master.h5").output

        assert_same_bits(read_back(master, recorded.shape), recorded)
        assert_same_bits(qem_dask.open(master)[...], qem_dask.open(qem)[...])

    @pytest.mark.parametrize("write_companion", [write_stem_companion, write_serpentine_companion])
    def test_an_aborted_scan_becomes_a_whole_one(self, tmp_path, out, write_companion):
        source = write_acquisition(tmp_path, poisson((64, 4, 4)), 22)
        write_companion(tmp_path / "scan.h5", 8, 8)
        shard_of(source, 3).unlink()
        scan = qem_dask.open(converted(source, tmp_path, allow_incomplete=True))

        again = qem_dask.open(qem_dask.export(scan.path, out / "b_master.h5").output)

        assert again.shape == (5, 8, 4, 4)
        assert_same_bits(again[...], scan[...])
        assert again.calibration == scan.calibration
        assert again.calibration.scan_sampling_a

    @pytest.mark.parametrize("write_companion", [None, write_stem_companion, write_serpentine_companion])
    @pytest.mark.parametrize("steps", [(1, 2), (3, 3)])
    def test_the_calibration_in_force_comes_back(self, tmp_path, out, write_companion, steps):
        source = write_acquisition(tmp_path, poisson((3, 5, 4, 6)))
        if write_companion:
            write_companion(tmp_path / "scan.h5", 3, 5)
        given = {"voltage_kv": 60, "semiangle_mrad": 30}
        qem = converted(source, tmp_path, **given, scan_sampling_a=steps, detector_sampling_mrad=0.4)

        report = qem_dask.export(qem, out / "b_master.h5", verify=True)

        assert names_in(out) == sorted(path.name for path in report.files)
        assert qem_dask.open(report.output).calibration == qem_dask.open(qem).calibration
        with h5py.File(out / "b.h5") as stem, h5py.File(report.output) as master:
            facts = {name: value[0] for name, value in stem["STEM Metadata"].attrs.items()}
            assert (facts["NumPixelsY"], facts["NumPixelsX"], facts["High Tension"]) == (3, 5, 60e3)
            assert facts.get("Pixel Size") == (0.3 if steps == (3, 3) else None)
            step = master["entry/instrument/electron_microscope/scan_controller/regular_scan/pixel_size_x"]
            assert (step[()], step.attrs["units"]) == (pytest.approx(steps[1] * 1e-10, abs=0), b"m")

    def test_the_rotation_comes_back(self, tmp_path, out):
        qem = converted(poisson((2, 2, 4, 4)), tmp_path, rotation_deg=-20, mirrored=False)
        found = qem_dask.open(qem_dask.export(qem, out / "b_master.h5").output).calibration
        assert (found.rotation_deg, found.mirrored) == (-20, False)

    def test_calibration_that_is_lost_is_named(self, tmp_path, out):
        source = write_acquisition(tmp_path, poisson((3, 5, 4, 6)))
        with h5py.File(write_serpentine_companion(tmp_path / "scan.h5", 3, 5), "r+") as file:
            file["electron_microscope/scan_controller/scan_type"] = "irregular"  # so no reader uses it
        qem = converted(source, tmp_path, scan_shape=(3, 5), semiangle_mrad=30)
        with warns_naming(QemWarning, "b_master.h5", "semiangle_mrad"):
            qem_dask.export(qem, out / "b_master.h5")

    @pytest.mark.parametrize("name", ["arina-binned/test_arina_master.h5", "arina-empty/test_00_master.h5"])
    def test_real_acquisitions(self, shared, tmp_path, out, name):
        source = qem_dask.open(shared / "real" / name)
        again = qem_dask.open(qem_dask.export(converted(source.path, tmp_path), out / "b_master.h5").output)
        assert_same_bits(again[...], source[...])
        assert again.calibration == source.calibration
        assert np.array_equal(again.valid, source.valid)

    @pytest.mark.parametrize("name", ["b_master.h5", "b_data_000001.h5", "b.h5", "b_em_metadata.h5"])
    def test_no_file_of_another_acquisition_is_replaced_or_adopted(self, tmp_path, out, name):
        (out / name).write_bytes(b"precious")
        with raises_naming(OutputError, out / name):
            qem_dask.export(converted(poisson((2, 2, 4, 4)), tmp_path), out / "b_master.h5", overwrite=True)
        assert {path.name: path.read_bytes() for path in out.iterdir()} == {name: b"precious"}


@pytest.mark.parametrize("ending", ARRAYS)
def test_one_file_keeps_its_calibration_and_mask_and_is_never_replaced(tmp_path, out, ending):
    given = {"voltage_kv": 60, "semiangle_mrad": 30}
    given |= {
        "scan_sampling_a": (1, 2),
        "detector_sampling_mrad": (0.25, 0.5),
        "rotation_deg": 20,
        "mirrored": True,
    }
    scan = qem_dask.open(converted(poisson((3, 5, 4, 6)), tmp_path, mask=np.eye(4, 6), **given))
    again = qem_dask.open(qem_dask.export(scan.path, dest := out / f"a{ending}").output)
    assert (again.shape, again.calibration) == (scan.shape, scan.calibration)
    assert np.array_equal(again.valid, scan.valid)
    with raises_naming(OutputError, dest):
        qem_dask.export(scan.path, dest, overwrite=True)


@posix_only("modes")
@every_format
def test_no_export_is_more_open_than_its_source(tmp_path, out, ending):
    (qem := converted(poisson((3, 5, 4, 6)), tmp_path, semiangle_mrad=30)).chmod(0o600)
    qem_dask.export(qem, out / f"a{ending}")
    assert {path.stat().st_mode & 0o077 for path in out.rglob("*")} == {0}


@pytest.mark.parametrize("ending", [".npy", *ARRAYS])
def test_verifying_finds_a_count_that_was_written_wrongly(tmp_path, out, monkeypatch, ending):
    qem = converted(poisson((3, 5, 4, 6)), tmp_path)
    faults.wrap(monkeypatch.setattr, "write", lambda write, file, data, at: write(file, data ^ 1, at))
    with raises_naming(qem_dask.MismatchError, out / f"a{ending}", (0, 0, 0, 0)):
        qem_dask.export(qem, out / f"a{ending}", verify=True)
    assert names_in(out) == []


@pytest.mark.parametrize("ending", [".npy", ".zarr"])
def test_replacing_needs_overwrite_and_a_whole_export(tmp_path, out, ending):
    old, new, dest = poisson((30, 30, 4, 4)), poisson((2, 3, 4, 4), seed=1), out / f"a{ending}"
    qem_dask.export(converted(old, tmp_path), dest)
    qem = converted(new, tmp_path, overwrite=True)
    with raises_naming(OutputError, dest, "--overwrite"):
        qem_dask.export(qem, dest)
    flip_bit(qem, -1)
    with pytest.raises(DamagedFileError):
        qem_dask.export(qem, dest, overwrite=True)
    assert_same_bits(read_back(dest, old.shape), old)

    flip_bit(qem, -1)
    qem_dask.export(qem, dest, overwrite=True)

    assert_same_bits(read_back(dest, new.shape), new)
    assert names_in(out) == [dest.name]


@every_format
def test_a_damaged_file_leaves_nothing(tmp_path, out, ending):
    qem = converted(poisson((40, 40, 5, 7)), tmp_path)
    flip_bit(qem, -1)
    with raises_naming(DamagedFileError, qem):
        qem_dask.export(qem, out / f"a{ending}")
    assert names_in(out) == []


@pytest.mark.parametrize("ending", ENDINGS[:-1])
def test_a_full_disk_leaves_nothing(tmp_path, out, ending):
    resource = pytest.importorskip("resource")
    qem = converted(poisson((20, 20, 32, 32)), tmp_path)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    result = cli("export", qem, out / f"a{ending}", "--backend", "cpu", preexec_fn=limit_files)

    errors = [line for line in result.stderr.splitlines() if not line.startswith("Warning: ")]
    assert (result.returncode, len(errors)) == (1, 1), result.stderr
    assert_names(errors[0], out / f"a{ending}", os.strerror(errno.EFBIG))
    assert names_in(out) == []


def test_sources_are_never_replaced(tmp_path):
    folder = tmp_path / "all.zarr"
    master = write_acquisition(folder, poisson((2, 2, 4, 4)))
    qem = converted(master, folder)
    (folder / "zarr.json").touch()
    (Path.symlink_to if CAN_LINK else Path.hardlink_to)(folder / "link.npy", qem)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for dest in (master, qem, folder, folder / "link.npy"):
        with raises_naming(OutputError, dest):
            qem_dask.export(qem, dest, overwrite=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.h5", {}),
        ("a.npy", {"zarr_format": 2}),
        ("a.zarr", {"codec": "standard"}),
        ("a.zarr", {"zarr_format": 4}),
    ],
)
def test_wrong_usage(tmp_path, out, name, options):
    with pytest.raises(UsageError):
        qem_dask.export(converted(poisson((2, 2, 4, 4)), tmp_path), out / name, **options)
    assert names_in(out) == []
