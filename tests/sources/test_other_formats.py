"""Merlin, EMPAD, DM, MRC, blockfile, .npy and Zarr, by path."""

import importlib
import shutil
import sys
import zipfile

import faults
import numpy as np
import pytest
from acquisitions import names_in, write_acquisition
from detectors import (
    hyperspy_attributes,
    write_blockfile,
    write_dm,
    write_emd,
    write_empad,
    write_merlin,
    write_mrc,
)
from layouts import assert_converts, assert_refused, counts, flat, write_file
from messages import assert_names, raises_naming
from qem_files import flip_bit

import qem_dask
from qem_dask import Calibration

pytest.importorskip("rsciio.blockfile")
SCAN = counts(3, 5)
WIDE = counts(2, 3, detector=(128, 128), dtype=np.float32)
SQUARE = counts(3, 5, detector=(6, 6), dtype=np.uint8)
DM_STEPS = [(0.25, "nm"), (0.3, "nm"), (0.5, "1/nm"), (0.5, "1/nm")]


def write_npy(path, data):
    np.save(path, data)
    return path


WRITERS = {
    "merlin": lambda folder: (write_merlin(folder / "scan.mib", SCAN), SCAN),
    "empad": lambda folder: (write_empad(folder / "scan.xml", WIDE), WIDE),
    "dm3": lambda folder: (write_dm(folder / "scan.dm3", SCAN), SCAN),
    "dm4": lambda folder: (write_dm(folder / "scan.dm4", SCAN, DM_STEPS), SCAN),
    "mrc": lambda folder: (write_mrc(folder / "scan.mrc", SCAN, extended=b"notes" * 9), SCAN),
    "blockfile": lambda folder: (write_blockfile(folder / "scan.blo", SQUARE), SQUARE),
    "npy": lambda folder: (write_npy(folder / "scan.npy", SCAN), SCAN),
}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".qem")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_comes_back(source, expected, tmp_path, **options):
    """The source's folder holds nothing else."""
    report = assert_converts(source, expected, restores=False, **options)
    back = tmp_path / "back"
    assert qem_dask.restore(report.output, back).output == back / source.name
    assert contents(back) == contents(source.parent)
    return qem_dask.info(report.output)


def as_rosettasciio_reads(plugin, path, **options):
    return importlib.import_module(f"rsciio.{plugin}").file_reader(str(path), **options)[0]["data"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "night").mkdir()
    return tmp_path / "night"


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_comes_back_byte_for_byte(folder, tmp_path, kind, backend_name):
    source, data = WRITERS[kind](folder)
    facts = assert_comes_back(source, data, tmp_path, backend=backend_name)
    expected = {
        "merlin": {"dwell_time_us": 500},
        "empad": {
            "voltage_kv": 300,
            "camera_length_mm": 722.5,
            "dwell_time_us": 1000,
            "scan_sampling_a": [1, 1],
        },
        "dm4": {"scan_sampling_a": [2.5, 3], "detector_sampling_inv_a": [0.05, 0.05]},
        "blockfile": {"voltage_kv": 200, "camera_length_mm": 200, "scan_sampling_a": [30, 20]},
    }
    dates = {"merlin": "2024-07-02", "empad": "2019-06-06", "blockfile": "2015-12-01"}
    assert (facts["calibration"], (facts["acquired"] or "")[:10]) == (
        expected.get(kind, {}),
        dates.get(kind, ""),
    )


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_refused(folder, kind):
    source, _ = WRITERS[kind](folder)
    largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-70])
    with raises_naming(qem_dask.IncompleteSourceError, largest.name):
        qem_dask.convert(source)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_of_another_kind_under_that_ending(folder, kind):
    source, _ = WRITERS[kind](folder)
    source.write_bytes(b"notes\n" * 300)
    assert_refused(source, source.name)


@pytest.mark.parametrize(("depth", "dtype"), [(1, np.uint8), (6, np.uint8), (12, np.uint16), (24, np.uint32)])
@pytest.mark.parametrize("columns", [256, 512], ids=["single", "quad"])
def test_merlins_depths(folder, tmp_path, depth, dtype, columns):
    data = np.random.default_rng(0).integers(2**depth, size=(2, 3, 4, columns), dtype=dtype)
    source = write_merlin(folder / "scan.mib", data, depth)
    assert np.array_equal(as_rosettasciio_reads("quantumdetector", source, navigation_shape=(3, 2)), data)
    assert_comes_back(source, data, tmp_path)


def test_merlins_scan_shape(folder):
    def shape(**options):
        facts = qem_dask.info(write_merlin(folder / "scan.mib", counts(2, 8), **options))
        return *facts["shape"][:2], facts["scan_shape_from"]

    assert shape(header={"Frames per Trigger (Number)": 8}) == (2, 8, "companion")
    assert shape(header={}, pause_every=8) == (2, 8, "timestamps")
    assert shape(header={}, pause_every=7) == shape(header={}) == (4, 4, "guess")


@pytest.mark.parametrize(("record", "facts"), [(None, ["frame 7"]), (3, ["frame 7", " 4"])])
def test_a_merlin_frame_that_is_lost_or_out_of_place(folder, record, facts):
    source = write_merlin(folder / "scan.mib", SCAN)
    records = np.fromfile(source, np.uint8).reshape(15, -1)
    records[7] = 0 if record is None else records[record]
    records.tofile(source)
    assert_refused(source, "scan.mib", *facts)


def test_an_aborted_merlin_scan_with_a_flyback(folder):
    lines = {"ScanX": 4, "ScanY": 3, "Frames in Acquisition (Number)": 15}
    source = write_merlin(folder / "scan.mib", flat(SCAN)[:12], header=lines)
    assert_refused(source, " 15 ", "3x4", "--scan-shape", allow_incomplete=True)
    options = {"scan_shape": "3x5", "allow_incomplete": True}
    assert_converts(source, SCAN[:2], keep=["scan.mib"], restores=False, **options)


def test_an_export_never_replaces_the_original(folder):
    source = write_npy(folder / "series.npy", counts(2, 3, 5))
    with raises_naming(qem_dask.OutputError, "series.npy", "source"):
        qem_dask.export(qem_dask.convert(source, channel=0).output, source, overwrite=True)


def test_a_dataset_yaml_may_name_either_file_of_a_pair(folder):
    entry = "{a: {master: scan_x3_y2.raw, scan_sampling_A: [2, 2]}}"
    (folder / "dataset.yaml").write_text(f"{{schema: quantem.dataset/2, files: {entry}}}")
    assert qem_dask.open(write_empad(folder / "scan.xml", WIDE)).calibration.scan_sampling_a == (2, 2)


@pytest.mark.parametrize("missing", [70, 2 * (384 + 96)], ids=["inside a frame", "whole frames"])
def test_an_aborted_merlin_scan(folder, missing):
    source = write_merlin(folder / "scan.mib", SCAN)
    source.write_bytes(source.read_bytes()[:-missing])
    assert_refused(source, "--allow-incomplete")
    report = assert_converts(source, SCAN[:2], allow_incomplete=True, keep=["scan.mib"], restores=False)
    with raises_naming(qem_dask.UsageError, "scan.qem", ".zarr"):
        qem_dask.restore(report.output, folder / "back")


def test_other_bytes_that_differ_or_do_not_fit(folder, monkeypatch):
    source = write_merlin(folder / "scan.mib", SCAN)
    report = qem_dask.convert(source)
    flip_bit(source, 5 * (384 + 96) + 380)
    with raises_naming(qem_dask.MismatchError, "embedded", "scan.mib"):
        qem_dask.verify(report.output, source)
    faults.swap(monkeypatch.setattr, "largest remainder", 2**20 + 1000)
    report = assert_converts(source, SCAN, keep=["scan.mib"], restores=False)
    assert_names(*report.left_out, "scan.mib")


def test_many_frames_headers_fit(folder, tmp_path):
    data = counts(90, 100, detector=(2, 2))
    assert (
        assert_comes_back(write_merlin(folder / "scan.mib", data), data, tmp_path)["byte_ledger"]["header"]
        < 5e4
    )


def test_either_file_of_a_pair_can_be_named(folder, tmp_path):
    write_empad(folder / "scan.xml", WIDE)
    assert_comes_back(folder / "scan_x3_y2.raw", WIDE, tmp_path)
    (folder / "scan.xml").unlink()
    assert_converts(folder / "scan_x3_y2.raw", WIDE)
    assert_converts(write_merlin(folder / "b.mib", SCAN).with_suffix(".hdr"), SCAN)


def test_dm_with_the_detector_first(folder, tmp_path):
    stored, tags = SCAN.transpose(2, 3, 0, 1), {"Microscope Info": {"Voltage": 3e5}}
    source = write_dm(folder / "scan.dm4", stored, DM_STEPS[2:] + DM_STEPS[:2], tags)
    assert assert_comes_back(source, SCAN, tmp_path)["calibration"]["voltage_kv"] == 300
    for array, swapped in ((stored, 0), (SCAN, 1)):
        tags = {"Meta Data": {"Format": "Diffraction image", "Data Order Swapped": swapped}}
        assert np.array_equal(qem_dask.open(write_dm(source, array, tags=tags))[...], SCAN)


@pytest.mark.parametrize(
    ("dtype", "options"), [("i2", {"order": ">"}), ("f4", {}), ("u1", {}), ("i1", {"version": 20140})]
)
def test_mrc_types(folder, tmp_path, dtype, options):
    data = (SCAN.astype(int) - 3).astype(dtype)
    assert_comes_back(write_mrc(folder / "scan.mrc", data, **options), data, tmp_path)


def test_direct_electrons_info_file(folder, tmp_path):
    info = "Scan - Enable = Enable\nScan - Size X = 5\nScan - Size Y = 3\nScan - Type = {}\n"
    source = write_mrc(folder / "day_movie.mrc", flat(SCAN))
    (folder / "day_info.txt").write_text(info.format("Spiral"))
    assert_refused(source, "--scan-shape", "Spiral")
    (folder / "day_info.txt").write_text(info.format("Raster"))
    assert_comes_back(source, SCAN, tmp_path)


@pytest.mark.parametrize(
    "stored",
    [np.asfortranarray(SCAN), SCAN.astype(">f8"), SCAN > 2],
    ids=["Fortran", "big-endian", "boolean"],
)
def test_npy_layouts(folder, tmp_path, stored):
    expected = stored.astype(np.uint8) if stored.dtype == bool else stored
    assert_comes_back(write_npy(folder / "scan.npy", stored), expected, tmp_path)


def test_a_large_detector_first_file_comes_back(folder, tmp_path, monkeypatch):
    faults.swap(monkeypatch.setattr, "tile bytes", 2**16)
    faults.swap(monkeypatch.setattr, "stored piece bytes", 1000)
    data = counts(80, 70)
    assert_comes_back(
        write_npy(folder / "scan.npy", np.ascontiguousarray(data.T)), data, tmp_path, axes="kx,ky,x,y"
    )


def test_what_is_no_scan(folder):
    assert_refused(write_npy(folder / "a.npy", SCAN[0, 0]), "a.npy", "6x8")
    assert_refused(write_npy(folder / "b.npy", SCAN.astype(object)), "b.npy", "object")
    (folder / "c.raw").write_bytes(bytes(99))
    assert_refused(folder / "c.raw", "c.raw", ".xml")


def test_without_the_extra(folder, monkeypatch):
    source = write_merlin(folder / "scan.mib", SCAN)
    monkeypatch.setitem(sys.modules, "rsciio.quantumdetector", None)
    assert_refused(source, "scan.mib", "pip install", "rosettasciio[blockfile]")
    write_acquisition(folder, SCAN, stem="arina")
    batch = qem_dask.convert(folder)
    assert (len(batch.reports), batch.failures) == (1, ())
    assert "rosettasciio[blockfile]" in batch.passed_over[0].reason


def test_a_folder_run_takes_only_scans(folder):
    for kind, write in WRITERS.items():
        (folder / kind).mkdir()
        write(folder / kind)
    write_emd(folder / "saved.emd", SCAN.T, [("", 1, "")] * 4, signal_type="")
    write_dm(folder / "image.dm4", SCAN[0, 0])
    write_dm(folder / "spectra.dm4", SCAN[0], [(1.0, "eV"), (0.5, "nm"), (0.5, "nm")])
    write_merlin(folder / "frame.mib", SCAN[:1, :1], header={"ScanX": 256, "ScanY": 256})
    (folder / "scan_x2_y2.raw").write_bytes(bytes(4 * 128 * 128 * 2))
    write_npy(folder / "mask.npy", SCAN[0, 0])
    (folder / "notes.xml").write_text("<notes/>")
    write_npy(folder / "series.npy", counts(2, 3, 5))
    doubtful = [
        folder / "scan_x2_y2.raw",
        write_npy(folder / "colours.npy", SCAN[..., :3]),
        write_mrc(folder / "tilts.mrc", flat(SCAN)),
        write_npy(folder / "waves.npy", SCAN.astype(complex)),
        write_file(folder / "bare.h5", {"data": SCAN}),
        shutil.copy(folder / "notes.xml", folder / "broken.dm3"),
    ]
    batch = qem_dask.convert(folder, verify=True)
    assert batch.failures == ()
    assert {each.path for each in batch.passed_over} == set(doubtful)
    assert [(each.verified, each.complete) for each in batch.reports] == [(True, True)] * (len(WRITERS) + 2)
    assert {each.status for each in qem_dask.convert(folder).reports} == {"existing"}


def test_files_that_share_a_stem_keep_their_copies_apart_on_every_night(folder):
    write_merlin(folder / "scan.mib", SCAN)
    qem_dask.export(qem_dask.convert(folder).reports[0].output, folder / "scan.npy")
    write_acquisition(folder, SCAN, stem="b")
    write_npy(folder / "b.npy", SCAN + 1)
    for _ in range(2):
        assert qem_dask.convert(folder).failures == ()
        copies = [name for name in names_in(folder) if name.endswith(".qem")]
        assert copies == ["b.npy.qem", "b.qem", "scan.npy.qem", "scan.qem"]


class TestZarr:
    @pytest.fixture
    def zarr(self):
        return pytest.importorskip("zarr", "3")

    @pytest.mark.parametrize("version", [2, 3])
    def test_an_export_converts_to_what_it_was(self, zarr, folder, tmp_path, version):
        options = {"voltage_kv": 80, "scan_sampling_a": (1, 2), "mask": np.eye(6, 8)}
        first = qem_dask.convert(SCAN, tmp_path / "a.qem", **options).output
        store = qem_dask.export(first, folder / "scan.zarr", zarr_format=version).output
        again = qem_dask.open(assert_converts(store, SCAN).output)
        assert again.calibration == Calibration(voltage_kv=80, scan_sampling_a=(1, 2))
        assert np.array_equal(again.valid, np.eye(6, 8) == 0)

    def test_zspy_transposed_with_its_other_arrays(self, zarr, folder, tmp_path):
        group = zarr.open_group(store := folder / "scan.zspy", zarr_format=2)
        group.create_array("Experiments/scan/data", data=SCAN.transpose(2, 3, 0, 1), chunks=(2, 3, 3, 5))
        group.create_array("Experiments/scan/navigator", data=SCAN[:, :, 0, :2])
        axes = [("", step, unit, index < 2) for index, (step, unit) in enumerate(DM_STEPS[2:] + DM_STEPS[:2])]
        for name, attributes in hyperspy_attributes(axes).items():
            group.require_group(name).attrs.update(attributes)
        facts = assert_comes_back(store, SCAN, tmp_path, source_hashes=True)
        assert (facts["calibration"]["scan_sampling_a"], facts["calibration"]["voltage_kv"]) == (
            [2.5, 3],
            300,
        )
        assert [each.status for each in qem_dask.convert(folder).reports] == ["existing"]

    def test_xarrays_coordinates(self, zarr, folder):
        coordinates = {
            "x": ("x", np.arange(5) * 0.3, {"units": "nm"}),
            "y": ("y", [4, 2, 0], {"units": "pm"}),
        }
        array = pytest.importorskip("xarray").DataArray(SCAN.T, coordinates, ["kx", "ky", "x", "y"], "counts")
        array.to_zarr(folder / "scan.zarr", consolidated=False)
        report = assert_converts(folder / "scan.zarr", SCAN[::-1])
        assert report.calibration == {"scan_sampling_a": [0.02, 3]}

    def test_chunks_that_are_missing_or_damaged(self, zarr, folder):
        zarr.create_array(store := folder / "scan.zarr", data=SCAN, chunks=(1, 5, 6, 8))
        (store / "c/1/0/0/0").write_bytes(b"nothing")
        assert_refused(store, "scan.zarr")
        shutil.rmtree(store / "c/1")
        assert_refused(store, "scan.zarr", "5-9")
        shutil.rmtree(store / "c")
        assert_refused(store, "scan.zarr", "dimension_separator")


class TestRealFiles:
    def test_merlin(self, shared, tmp_path):
        for archive in (shared / "real/merlin").iterdir():
            zipfile.ZipFile(archive).extractall(tmp_path / "all")
        paths = sorted((tmp_path / "all").glob("*.mib"))
        assert len(paths) == 4
        for path in paths:
            (own := tmp_path / path.stem / "night").mkdir(parents=True)
            shutil.copy(path.with_suffix(".hdr"), own)
            expected = as_rosettasciio_reads("quantumdetector", path, navigation_shape=(4, 2))
            assert_comes_back(own / shutil.copy(path, own), expected, own.parent)

    @pytest.mark.parametrize(
        ("name", "shape", "camera_length"),
        [("map4x4.xml", (4, 4), 722.5), ("EMPAD_v1.2.2_x32_y64_size0.8.xml", (64, 32), 369)],
    )
    def test_empad(self, shared, folder, name, shape, camera_length):
        with (folder / f"scan_x{shape[1]}_y{shape[0]}.raw").open("wb") as raw:
            raw.truncate(shape[0] * shape[1] * 130 * 128 * 4)
        scan = qem_dask.open(shutil.copy(shared / "real/empad" / name, folder))
        assert scan.shape == (*shape, 128, 128)
        assert (scan.calibration.voltage_kv, scan.calibration.camera_length_mm) == (300, camera_length)

    @pytest.mark.parametrize(
        ("name", "plugin", "shape"),
        [
            ("test_stackbuilder_imagestack.dm3", "digitalmicrograph", (1, 3)),
            ("20241021_00405_movie.mrc", "mrc", (4, 8)),
            ("test2.blo", "blockfile", None),
        ],
    )
    def test_others(self, shared, folder, tmp_path, name, plugin, shape):
        path = folder / shutil.copy(shared / "real/others" / name, folder)
        data = as_rosettasciio_reads(plugin, path)
        assert_comes_back(
            path, data.reshape(*shape or data.shape[:2], *data.shape[-2:]), tmp_path, scan_shape=shape
        )


def test_a_qem_is_recognised_under_the_suffix_of_another_format(tmp_path):
    misnamed = qem_dask.convert(SCAN, tmp_path / "scan.qem").output.rename(tmp_path / "scan.npy")
    assert qem_dask.info(misnamed)["kind"] == "qem"
    assert np.array_equal(qem_dask.open(misnamed)[...], SCAN)
