"""What EMPAD, MRC, Gatan, abTEM and other files say of their shape, order and calibration is what counts."""

import os
import shutil
import zipfile

import cloudpickle
import faults
import h5py
import numpy as np
import psutil
import pytest
from detectors import write_dm, write_emd, write_empad, write_mrc, write_velox
from layouts import assert_converts, assert_refused, counts, edit, flat
from messages import assert_names, raises_naming, unnamed
from qem_files import join, split
from systems import IS_WINDOWS

import qem_dask

pytest.importorskip("rsciio")
SCAN = counts(3, 5)
WIDE = counts(2, 3, detector=(128, 128), dtype=np.float32)
WITH_FOOTERS = np.pad(WIDE, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=7)
BLAME = ["damaged", "truncated", "--allow-incomplete"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "night").mkdir()
    return tmp_path / "night"


def assert_folder_comes_back(folder, expected):
    """A folder run takes the one scan, and `restore` gives every file back. Returns the copy's facts."""
    originals = {path.name: path.read_bytes() for path in folder.iterdir()}
    (report,) = qem_dask.convert(folder, verify=True).reports
    assert (report.verified, report.complete, report.scan_shape_guessed) == (True, True, False)
    assert np.array_equal(qem_dask.open(report.output)[...], expected)
    restored = qem_dask.restore(report.output, folder.with_name("back"))
    assert {path.name: path.read_bytes() for path in restored.files} == originals
    return qem_dask.info(report.output)


def assert_refused_without_blame(source, *facts):
    with raises_naming(qem_dask.SourceError, source.name, *facts) as caught:
        qem_dask.convert(source)
    assert not isinstance(caught.value, qem_dask.IncompleteSourceError)
    assert unnamed(str(caught.value).replace(str(source.parent), ""), *BLAME) == BLAME


def passed_over_in(folder):
    np.save(folder / "other.npy", SCAN)
    return {each.path.name: each.reason for each in qem_dask.convert(folder).passed_over}


def with_beam(rows, columns, height):
    """Make EMPAD frames of `height` rows, with a noisy disk that drifts."""
    random = np.random.default_rng(0)
    centre = 60 + np.linspace(0, 4, rows * columns).reshape(rows, columns, 1, 1)
    disk = np.hypot(np.arange(height)[:, None] - centre, np.arange(128) - 64) < 20
    frames = (50 * disk + random.normal(0, 3, disk.shape)).astype("<f4")
    frames[:, :, 128:] = 0
    frames[:, :, 128:, :4] = np.nan
    return frames


class TestEmpad:
    def write_xml(self, folder, raw, search=(32, 32), acquire=(2, 3)):
        modes = "".join(
            f'<scan_parameters mode="{mode}"><scan_resolution_y>{rows}</scan_resolution_y>'
            f"<scan_resolution_x>{columns}</scan_resolution_x></scan_parameters>"
            for mode, (rows, columns) in (("acquire", acquire), ("search", search))
        )
        view = (
            "<full_scan_field_of_view><x>3e-10</x><scale_factor>0.5</scale_factor></full_scan_field_of_view>"
        )
        text = f'<root><raw_file filename="{raw}"/>{modes}<iom_measurements>{view}</iom_measurements></root>'
        (folder / "run.xml").write_text(text, "utf-8")
        return folder / "run.xml"

    @pytest.mark.parametrize("stored", [WITH_FOOTERS, WIDE], ids=["EMPAD", "EMPAD2"])
    @pytest.mark.parametrize(
        ("named", "name"),
        [("scan_A&amp;B.raw", "scan_A&B.raw"), ("/home/a/grain.raw", "grain.raw"), ("old.raw", "run.raw")],
    )
    def test_a_raw_file_of_any_name(self, folder, stored, named, name):
        stored.tofile(folder / name)
        self.write_xml(folder, named)
        assert assert_folder_comes_back(folder, WIDE)["calibration"] == {"scan_sampling_a": [2, 2]}

    def test_a_search_scan_is_taken_unless_it_could_be_an_aborted_acquisition(self, folder):
        WITH_FOOTERS.tofile(folder / "a.raw")
        assert qem_dask.open(self.write_xml(folder, "a.raw", (2, 3), (2, 2))).shape == WIDE.shape
        assert_refused(
            source := self.write_xml(folder, "a.raw", (2, 3), (6, 6)), "2x3", "6x6", "--scan-shape"
        )
        assert_converts(source, WIDE, scan_shape="2x3")

    def test_the_second_generation_by_its_size(self, folder):
        WIDE.tofile(folder / "scan_x3_y2.raw")
        assert_folder_comes_back(folder, WIDE)

    def test_the_second_generations_xml(self, folder):
        WIDE.tofile(raw := folder / "scan_x3_y2.raw")
        (folder / "run.xml").write_text(
            f"<root><rawfile><filename>{raw.name}</filename></rawfile>"
            "<scan><exposure_time>0.0001</exposure_time></scan><iom_measurements>"
            "<ColumnSourceHighVoltage>300000</ColumnSourceHighVoltage></iom_measurements></root>"
        )
        calibration = assert_folder_comes_back(folder, WIDE)["calibration"]
        assert calibration == {"voltage_kv": 300, "dwell_time_us": 100}
        flat(WIDE)[:4].tofile(raw)
        assert np.array_equal(
            qem_dask.open(qem_dask.convert(raw, overwrite=True, allow_incomplete=True).output)[...], WIDE[:1]
        )

    @pytest.mark.parametrize(
        "stored", [flat(WIDE)[:4], WIDE.astype(np.uint16), WIDE.astype(np.uint32)], ids=["short", "u2", "u4"]
    )
    def test_no_flag_makes_frames_of_a_raw_file_that_is_in_doubt(self, folder, stored):
        stored.tofile(raw := folder / "scan_x3_y2.raw")
        assert_refused_without_blame(raw, "EMPAD2")
        assert_refused(raw, "EMPAD2", allow_incomplete=True)

    def test_a_cut_file_whose_xml_does_not_tell_the_generation(self, folder):
        (folder / "a.raw").write_bytes(WIDE.tobytes()[:-1000])
        assert_refused(self.write_xml(folder, "a.raw"), "a.raw", "EMPAD2", allow_incomplete=True)

    @pytest.mark.parametrize("frames", [4, 20])
    def test_whole_frames_of_the_first_generation_prove_nothing(self, folder, frames):
        noise = counts(5, 5, detector=(128, 128), dtype=np.float32)
        (raw := folder / "scan_x5_y5.raw").write_bytes(noise.tobytes()[: frames * 130 * 512])
        assert_refused(raw, raw.name, "EMPAD2", allow_incomplete=True)

    @pytest.mark.parametrize(
        ("rows", "size"),
        [(128, 50 * 130), (128, 64 * 128), (130, 72 * 128), (130, 50 * 130), (130, 50 * 128 + 3)],
    )
    def test_the_beam_shows_the_generation_of_a_cut_file(self, folder, rows, size):
        """`size` is in detector rows, and may be that of the other generation's whole scan."""
        stored = with_beam(9, 8, rows)
        (raw := folder / "scan_x8_y9.raw").write_bytes(stored.tobytes()[: size * 512])
        with pytest.raises(qem_dask.IncompleteSourceError):
            qem_dask.convert(raw)
        copy = qem_dask.convert(raw, allow_incomplete=True).output
        assert np.array_equal(qem_dask.open(copy)[...], stored[: size // rows // 8, :, :128])

    def test_65_frames_of_the_second_generation_are_not_64_of_the_first(self, folder):
        stored = with_beam(5, 13, 128)
        stored.tofile(raw := folder / "scan_x8_y8.raw")
        assert_refused(raw, "65", "8x8")
        assert_converts(raw, stored, scan_shape="5x13")

    @pytest.mark.parametrize("stored", [WITH_FOOTERS, WIDE], ids=["EMPAD", "EMPAD2"])
    def test_repeated_scans_of_either_generation(self, folder, stored):
        stored.tofile(raw := folder / "scan_x3_y1.raw")
        assert np.array_equal([qem_dask.open(each)[0] for each in qem_dask.convert(raw).outputs], WIDE)

    def test_a_first_generation_scan_that_is_cut_to_the_size_of_the_second(self, folder):
        source, raw = write_empad(folder / "scan.xml", WIDE), folder / "scan_x3_y2.raw"
        raw.write_bytes(raw.read_bytes()[: WIDE.nbytes])
        assert_refused(source, raw.name, "EMPAD2", allow_incomplete=True)
        assert_names(passed_over_in(folder)["scan.xml"], "EMPAD2")


class TestVelox:
    @pytest.fixture(autouse=True)
    def _library(self):
        pytest.importorskip("mrcfile")

    def test_the_extended_header(self, folder):
        area = {"left": 0, "top": 0, "right": 5, "bottom": 3, "width_m": 1e-9, "height_m": 6e-10}
        optics = {"volts": 2e5, "camera_m": 0.46, "pixel_x": 2e8, "pixel_y": 1e8, "dwell_s": 0.003}
        write_velox(folder / "scan.mrc", flat(SCAN), days=45000.5, **area, **optics)
        facts = assert_folder_comes_back(folder, SCAN)
        assert facts["acquired"] == "2023-03-15T12:00:00"
        assert facts["calibration"] == {
            "voltage_kv": 200,
            "dwell_time_us": 3000,
            "camera_length_mm": 460,
            "scan_sampling_a": [2, 2],
            "detector_sampling_inv_a": [0.01, 0.02],
        }

    def test_a_part_of_the_field_has_its_shape_and_no_step(self, folder):
        area = {"left": 10, "top": 20, "right": 15, "bottom": 23, "width_m": 1e-9, "height_m": 6e-10}
        write_velox(folder / "scan.mrc", flat(SCAN), **area)
        assert assert_folder_comes_back(folder, SCAN)["calibration"] == {}

    def test_a_copy_whose_shape_an_earlier_release_guessed_is_not_verified_but_restored(
        self, folder, tmp_path
    ):
        source = write_velox(folder / "scan.mrc", counts(16), right=8, bottom=2)
        header, body = split(copy := qem_dask.convert(source, scan_shape="4x4").output)
        header["scientific_metadata"]["extensions"]["qem_dask"]["scan_shape_from"] = "guess"
        with raises_naming(qem_dask.MismatchError, "4x4", "2x8"):
            qem_dask.verify(join(copy, header, body), source)
        assert qem_dask.restore(copy, tmp_path).output.read_bytes() == source.read_bytes()

    def test_an_aborted_scan_is_no_square(self, folder):
        source = write_velox(folder / "scan.mrc", flat(SCAN)[:9], right=5, bottom=3, pixel_x=1e8, pixel_y=1e8)
        assert_refused(source, "3x5", "--allow-incomplete")

    def test_a_tilt_series_of_scanned_images_is_no_scan(self, folder):
        source = write_velox(
            folder / "tilts.mrc", flat(SCAN), right=8, bottom=6, pixel_x=1e-10, pixel_y=1e-10
        )
        assert "--allow-incomplete" not in assert_refused(source, "--scan-shape")
        np.save(folder / "scan.npy", SCAN)
        batch = qem_dask.convert(folder)
        assert (len(batch.reports), batch.failures, batch.passed_over) == (1, (), ())


class TestDirectElectron:
    def write(self, folder, changes=(), frames=15, movie="day_movie.mrc", encoding="utf-8"):
        settings = {"Scan - Enable": "Enable", "Scan - Size X": 5, "Scan - Size Y": 3} | dict(changes)
        text = "".join(f"{key:50} = {value}\n" for key, value in settings.items())
        (folder / "day_info.txt").write_text(text, encoding)
        return write_mrc(folder / movie, flat(SCAN)[:frames])

    @pytest.mark.parametrize(
        ("movie", "encoding"), [("day_movie.mrc", "utf-8"), ("day_0_movie.mrc", "utf-16")]
    )
    def test_the_calibration(self, folder, movie, encoding):
        settings = {"Instrument Accelerating Voltage (V)": 200000, "Scan - Dwell Time (microseconds)": 50}
        settings |= {"Diffraction Pixel Size Y": 0.25, "Diffraction Pixel Size X": 0.5, "Scan - Enable": "On"}
        settings |= {"Instrument Project Camera Length (centimeters)": -1}
        self.write(folder, settings, movie=movie, encoding=encoding)
        expected = {"voltage_kv": 200, "dwell_time_us": 50, "detector_sampling_inv_a": [0.025, 0.05]}
        assert assert_folder_comes_back(folder, SCAN)["calibration"] == expected

    @pytest.mark.parametrize(
        "changes",
        [{"Scan - Subsampling": 0.6}, {"Scan - ROI Enable": "Enable", "Scan - ROI Type": "Random"}],
    )
    def test_scattered_positions_are_no_aborted_scan(self, folder, changes):
        assert_refused_without_blame(self.write(folder, changes, 9), list(changes)[-1], "--scan-shape")


class TestGatan:
    @pytest.mark.parametrize("is_swapped", [0, 1])
    def test_the_tags_outrank_a_detector_in_nanometres(self, folder, is_swapped):
        order = (0, 1, 2, 3) if is_swapped else (2, 3, 0, 1)
        steps = [(1.0, "") if axis < 2 else (0.05, "nm") for axis in order]
        tags = {"Meta Data": {"Format": "Diffraction image", "Data Order Swapped": is_swapped}}
        write_dm(folder / "scan.dm4", SCAN.transpose(order), steps, tags)
        facts = assert_folder_comes_back(folder, SCAN)
        assert (facts["calibration"], facts["axes_from"]) == ({}, "file")

    def test_larger_images_beside_the_scan(self, folder):
        others = [counts(1, detector=(90, 90))[0], counts(40, seed=1)]
        tags = {"SI": {"Acquisition": {"Pixel time (s)": 0.002}}}
        write_dm(folder / "scan.dm4", SCAN, tags=tags, others=others)
        assert assert_folder_comes_back(folder, SCAN)["calibration"] == {"dwell_time_us": 2000}

    def test_a_colour_image_is_named(self, folder):
        assert_refused_without_blame(write_dm(folder / "a.dm3", SCAN[0, 0].astype("u4"), data_type=23), "RGB")


class TestAbtem:
    STORED = SCAN.transpose(1, 0, 3, 2).astype(np.float32)
    CALIBRATION = (
        ("voltage_kv", 200),
        ("semiangle_mrad", 25),
        ("scan_sampling_a", [0.25, 0.3]),
        ("detector_sampling_inv_a", [0.125, 0.2]),
    )

    def write(self, path, is_old=False):
        zarr = pytest.importorskip("zarr", "3")
        axes = [("x", "Å", 0.3), ("y", "Å", 0.25), ("kx", "1/Å", 0.2), ("ky", "1/Å", 0.125)]
        axes = [dict(zip(("label", "units", "sampling"), axis, strict=True)) for axis in axes]
        probe = {"energy": 2e5, "semiangle_cutoff": 25}
        attributes = {"metadata0": probe | {"axes": {f"axis_{at}": axis for at, axis in enumerate(axes)}}}
        if is_old:
            arguments = {"sampling": [0.2, 0.125], "ensemble_axes_metadata": axes[:2], "metadata": probe}
            attributes = {"kwargs0": arguments, "type0": "DiffractionPatterns"}
        with (
            zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else zarr.storage.LocalStore(path)
        ) as store:
            group = zarr.group(store, attributes=attributes, zarr_format=2 if is_old else 3)
            group.create_array("array0", data=self.STORED, chunks=(2, 3, 8, 6))
        return path

    @pytest.mark.parametrize("name", ["scan.zarr", "scan.zip"])
    @pytest.mark.parametrize("is_old", [False, True])
    def test_its_axes_and_probe(self, folder, name, is_old):
        report = assert_converts(self.write(folder / name, is_old), SCAN.astype(np.float32))
        assert (report.calibration, report.axes_from) == (dict(self.CALIBRATION), "file")
        assert [each.status for each in qem_dask.convert(folder).reports] == ["existing"]

    @pytest.mark.parametrize("kind", ["PolarMeasurements", "Images"])
    def test_other_measurements_are_no_patterns(self, folder, kind):
        group = pytest.importorskip("zarr", "3").open_group(source := self.write(folder / "scan.zarr"))
        group.attrs["metadata0"] |= {"type": kind}
        assert_refused_without_blame(source, kind)
        assert "scan.zarr" in passed_over_in(folder)
        assert "detector_sampling_inv_a" not in qem_dask.convert(source, scan_shape="3x5").calibration

    def test_a_zip_comes_back_as_a_zip(self, folder, tmp_path):
        def contents(path):
            with zipfile.ZipFile(path) as archive:
                return {name: archive.read(name) for name in archive.namelist()}

        source = self.write(folder / "scan.zip")
        assert contents(qem_dask.restore(qem_dask.convert(source).output, tmp_path).output) == contents(
            source
        )

    def test_a_zip_is_not_held_open_since_windows_could_not_delete_it(self, folder):
        source = self.write(folder / "scan.zip")
        scan = qem_dask.open(source)
        assert np.array_equal(scan[...], SCAN)
        if not IS_WINDOWS:  # where the deletion itself would fail
            assert os.path.realpath(source) not in [file.path for file in psutil.Process().open_files()]
        assert qem_dask.convert(source, delete_source=True, patience=0).deleted == (source,)

    def test_a_zips_graph_can_be_sent_to_a_worker(self, folder):
        graph = qem_dask.conversion_graph(self.write(folder / "scan.zip"))
        report = cloudpickle.loads(cloudpickle.dumps(graph)).compute(scheduler="threads")
        assert np.array_equal(qem_dask.open(report.output)[...], SCAN)

    def test_a_zipped_folder_among_other_zips(self, folder, tmp_path):
        shutil.make_archive(folder / "scan", "zip", tmp_path, self.write(tmp_path / "a.zarr").name)
        with zipfile.ZipFile(folder / "notes.zip", "w") as archive:
            archive.writestr("notes.txt", "none")
        batch = qem_dask.convert(folder, verify=True)
        assert ([each.complete for each in batch.reports], batch.passed_over) == ([True], ())
        assert_refused_without_blame(folder / "notes.zip", "Zarr")

    def test_a_zip_with_a_comment_or_without_all_its_parts(self, folder):
        source = self.write(folder / "scan.zip")
        with zipfile.ZipFile(source, "a") as archive:
            archive.comment = b"a note"
        assert qem_dask.convert(source).must_keep == (source,)
        with zipfile.ZipFile(source) as whole, zipfile.ZipFile(folder / "part.zip", "w") as part:
            for name in set(whole.namelist()) - {"array0/c/1/0/0/0"}:
                part.writestr(name, whole.read(name))
        (folder / "cut.zip").write_bytes(source.read_bytes()[:-100])
        for name in ("part.zip", "cut.zip"):
            with raises_naming(qem_dask.IncompleteSourceError, name):
                qem_dask.convert(folder / name)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda path: np.save(path.with_suffix(".npy"), SCAN), "NumPy"),
        (lambda path: np.savez(path.with_suffix(".npz"), SCAN), "zip"),
        (lambda path: write_mrc(path.with_suffix(".mrc"), flat(SCAN)), "MRC"),
        (lambda path: write_dm(path.with_suffix(".dm4"), SCAN), "Gatan"),
        (lambda path: h5py.File(path.with_suffix(".h5"), "w").close(), "HDF5"),
    ],
)
def test_another_kind_of_file_is_no_damaged_qem(folder, write, kind):
    write(path := folder / "scan.qem")
    next(folder.iterdir()).rename(path)
    for function in (qem_dask.open, qem_dask.validate, qem_dask.repair):
        with pytest.raises(qem_dask.SourceError) as caught:
            function(path)
        assert unnamed(caught.value, "scan.qem", kind, *BLAME) == BLAME


def test_a_folder_run_takes_a_de5(folder):
    axes = [(name, 1, "[pix]") for name in ("R_x", "R_y", "Q_x", "Q_y")]
    write_emd(folder / "day_movie.de5", SCAN, axes, group="4DSTEM_experiment/data/datacubes/datacubes_0")
    (report,) = qem_dask.convert(folder, verify=True).reports
    assert report.complete
    assert np.array_equal(qem_dask.open(report.output)[...], SCAN)


def test_small_tables_beside_a_scan_are_held(folder, tmp_path):
    tables = {
        "DAC/data": counts(3, detector=(5, 27)).astype("u1"),
        "Threshold/data": np.ones((3, 5, 8), "f4"),
    }
    axes = [(name, 1, "") for name in ("scanY", "scanX", "detY", "detX")]
    source = edit(write_emd(folder / "scan.hdf5", SCAN, axes, group="fpd_data"), tables)
    copy = assert_converts(source, SCAN).output
    with h5py.File(qem_dask.restore(copy, tmp_path / "back").output) as file:
        assert all(np.array_equal(file[name], table) for name, table in tables.items())
    with raises_naming(qem_dask.MismatchError, "scan.hdf5"):
        qem_dask.verify(copy, edit(source, {"DAC/data": tables["DAC/data"] + 1}))
    assert_converts(edit(source, {"stack": flat(SCAN)}), SCAN, keep=["scan.hdf5"], dataset="fpd_data/data")


def test_a_real_fpd_file_is_complete(shared, tmp_path):
    report = qem_dask.convert(shared / "real/others/FPD_HDF5.hdf5", tmp_path / "fpd.qem")
    assert (report.shape, report.complete) == ((16, 16, 256, 256), True)
    assert report.calibration.keys() == {"voltage_kv", "camera_length_mm", "scan_sampling_a"}


def test_a_copy_without_the_tables_is_verified_and_never_complete(folder, monkeypatch):
    """Release 0.2.0 wrote such copies."""
    source = edit(folder / "scan.h5", {"datacube": SCAN, "table": np.ones((3, 5, 2))})
    with monkeypatch.context() as patch:
        faults.swap(patch.setattr, "table bytes", 0)
        copy = assert_converts(source, SCAN, keep=["scan.h5"]).output
    verdict = qem_dask.verify(copy, source)
    assert (verdict.verified, verdict.must_keep) == (True, (source,))


def test_a_topspin_scan_is_named(folder):
    group = "18d9446f-22bf-4fb1-8d13-338174e75d20"
    source = edit(folder / "a.app5", {f"{group}/{at}/Data": frame for at, frame in enumerate(SCAN[0])})
    assert_refused_without_blame(source, "Topspin")
    assert_names(passed_over_in(folder)["a.app5"], "Topspin")


def test_a_type_that_numpy_lacks_beside_the_frames(folder):
    with h5py.File(folder / "scan.h5", "w") as file:
        file["scan"], kind = SCAN, h5py.h5t.STD_U32LE.copy()
        kind.set_size(3)
        h5py.h5d.create(file.id, b"clock", kind, h5py.h5s.create_simple((2,))).write(
            h5py.h5s.ALL, h5py.h5s.ALL, np.arange(2)
        )
    assert_converts(folder / "scan.h5", SCAN, keep=["scan.h5"], restores=False)


@pytest.mark.parametrize(("mode", "fact"), [(101, "4-bit"), (16, "RGB"), (2002, "compressed")])
def test_an_mrc_mode_that_is_not_read_is_named(folder, mode, fact):
    content = bytearray(write_mrc(source := folder / "a.mrc", flat(SCAN)).read_bytes())
    content[12:16] = mode.to_bytes(4, "little")
    source.write_bytes(content)
    assert_refused_without_blame(source, fact, mode)
    assert_names(passed_over_in(folder)["a.mrc"], fact)


def test_an_old_big_endian_mrc_has_no_stamp(folder):
    content = bytearray(write_mrc(folder / "a.mrc", SCAN, order=">").read_bytes())
    content[208:216] = bytes(8)
    (folder / "a.mrc").write_bytes(content)
    assert_folder_comes_back(folder, SCAN)
