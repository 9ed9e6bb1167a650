"""Merlin as it is recorded: in numbered files, with flyback frames, and with strays."""

import re
import threading
from datetime import timedelta

import faults
import numpy as np
import pytest
from layouts import assert_converts
from merlins import START, assert_restores, counts_of, files_in, in_rows, records_of, write_recording
from messages import assert_names, raises_naming

import qem_dask
from qem_dask import IncompleteSourceError, SourceError, UsageError

pytest.importorskip("rsciio.quantumdetector")
FRAMES = counts_of(72)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "night"


def scan_of(rows, columns, skipped=0, frames=FRAMES):
    return frames[skipped:][: rows * columns].reshape(rows, columns, *frames.shape[1:])


def write_scan(folder, name="scan", per_file=5, frames=FRAMES[:24], **options):
    """Write a scan with rows of 6, whose .hdr says so."""
    return write_recording(folder, name, records_of(frames), per_file, ScanX=6, ScanY=4, **options)


def write_timed(folder, exposures, per_file=None, **options):
    records = records_of(FRAMES[: len(exposures)], exposures)
    return write_recording(folder, "scan", records, per_file, **options)


def assert_comes_back(source, expected, **options):
    report = assert_converts(source, expected, restores=False, **options)
    assert_restores(report.output, source.parent, source.parent.with_name("back"))
    return report


class TestNumberedFiles:
    @pytest.mark.parametrize("named", ["scan.hdr", "scan1.mib", "scan3.mib", "scan5.mib"])
    def test_any_file_names_the_whole_scan(self, folder, named):
        write_scan(folder)
        assert assert_comes_back(folder / named, scan_of(4, 6)).output == folder / "scan.qem"
        assert [each.status for each in qem_dask.convert(folder).reports] == ["existing"]

    @pytest.mark.parametrize(
        ("name", "per_file", "digits"), [("scan", 1, 1), ("20kV_x10", 2, 1), ("run_", 2, 4), ("7", 24, 1)]
    )
    def test_names_with_digits(self, folder, name, per_file, digits):
        write_scan(folder, name, per_file, digits=digits)
        (report,) = qem_dask.convert(sorted(folder.iterdir())).reports
        assert report.output == folder / f"{name}.qem"
        assert_comes_back(folder / f"{name}.hdr", scan_of(4, 6))

    @pytest.mark.parametrize(
        "per_files",
        [
            {"scan": 5, "scan1": 5, "scan2": 24},
            {"scan1": 2, "scan2": 1},
            {"scan": None, "scan1": None, "scan2": None, "scan11": None},
            {"scan": 5, "scan9": None, "scan10": 12},
        ],
    )
    def test_acquisitions_whose_names_differ_by_a_number(self, folder, tmp_path, per_files):
        frames = {name: counts_of(24, seed=seed) for seed, name in enumerate(per_files)}
        for name, per_file in per_files.items():
            write_scan(folder, name, per_file, frames[name])
        originals = files_in(folder)
        batch = qem_dask.convert(folder, tmp_path / "out", delete_source=True, patience=0)
        assert (batch.failures, batch.passed_over, files_in(folder)) == ((), (), {})
        for name in per_files:
            copy = tmp_path / "out" / f"{name}.qem"
            assert np.array_equal(qem_dask.open(copy)[...], scan_of(4, 6, frames=frames[name]))
            qem_dask.restore(copy, folder)
        assert files_in(folder) == originals

    def test_a_file_that_starts_another_recording_is_left_alone(self, folder):
        write_scan(folder)
        (folder / "scan6.mib").write_bytes(b"".join(records_of(FRAMES[:2])))
        report = qem_dask.convert(folder / "scan2.mib", delete_source=True, patience=0)
        assert (len(report.deleted), list(files_in(folder))) == (6, ["scan6.mib"])

    def test_without_a_hdr(self, folder):
        write_timed(folder, in_rows(6, 6, 6, 6), per_file=2).unlink()
        assert assert_comes_back(folder / "scan12.mib", scan_of(4, 6)).output == folder / "scan.qem"

    @pytest.mark.parametrize("has_hdr", [True, False])
    @pytest.mark.parametrize("missing", [["scan01.mib"], ["scan02.mib", "scan04.mib"]])
    def test_a_missing_file_is_named(self, folder, missing, has_hdr):
        write_scan(folder, digits=2)
        for name in missing + ([] if has_hdr else ["scan.hdr"]):
            (folder / name).unlink()
        with raises_naming(IncompleteSourceError, *missing):
            qem_dask.open(folder / "scan03.mib")
        batch = qem_dask.convert(folder)
        assert (batch.reports, len(batch.failures)) == ((), 1)
        assert_names(batch.failures[0].error, *missing)

    def test_files_numbered_from_zero_after_a_separator(self, folder):
        source = write_scan(folder)
        for number in range(5):
            (folder / f"scan{number + 1}.mib").rename(folder / f"scan_{number:03}.MIB")
        assert_comes_back(source, scan_of(4, 6))
        (folder / "scan_000.MIB").unlink()
        with raises_naming(IncompleteSourceError, "scan_000.MIB"):
            qem_dask.open(source)

    def test_a_missing_file_does_not_spoil_a_scan_of_a_shorter_name(self, folder):
        write_scan(folder, "scan", 8)
        write_scan(folder, "scan1", 2)
        (folder / "scan11.mib").unlink()
        batch = qem_dask.convert(folder)
        assert ([each.output.name for each in batch.reports], len(batch.failures)) == (["scan.qem"], 1)
        assert_names(batch.failures[0].error, "scan11.mib")

    def test_missing_last_files_are_named_and_the_rest_can_be_kept(self, folder):
        source = write_scan(folder)
        (folder / "scan4.mib").unlink()
        (folder / "scan5.mib").unlink()
        with raises_naming(IncompleteSourceError, "scan4.mib", "scan5.mib", "--allow-incomplete"):
            qem_dask.open(source)
        assert_converts(source, scan_of(2, 6), keep=files_in(folder), restores=False, allow_incomplete=True)

    @pytest.mark.parametrize("size", [0, 384, 500])
    def test_a_file_that_is_cut_short_is_named(self, folder, size):
        source = write_scan(folder)
        (folder / "scan3.mib").write_bytes(files_in(folder)["scan3.mib"][:size])
        with raises_naming(IncompleteSourceError, "scan3.mib", size):
            qem_dask.open(source)

    @pytest.mark.parametrize("planned", [24, 0])
    @pytest.mark.parametrize("size", [0, 384])
    def test_a_last_file_without_a_frame_is_kept(self, folder, size, planned):
        source = write_scan(folder, per_file=12, planned=planned)
        (folder / "scan3.mib").write_bytes(records_of(FRAMES[:1], first=25)[0][:size])
        assert_comes_back(source, scan_of(4, 6))

    def test_a_lost_frame_fails_a_folder_run(self, folder):
        write_scan(folder)
        second = files_in(folder)["scan2.mib"]
        (folder / "scan2.mib").write_bytes(second.replace(b"MQ1,000008", bytes(10)))
        (failure,) = qem_dask.convert(folder).failures
        assert_names(failure.error, "scan2.mib", "frame 2")

    def test_files_that_an_earlier_recording_has_left(self, folder):
        write_scan(folder, per_file=6)
        records = records_of(FRAMES[24:36], start=START + timedelta(hours=1))
        source = write_recording(folder, "scan", records, 6, planned=24, ScanX=6, ScanY=4)
        with raises_naming(SourceError, "scan3.mib", "scan2.mib"):
            qem_dask.open(source)

    def test_frame_numbers_that_run_out_of_digits(self, folder):
        records = records_of(FRAMES[:24], first=10**6 - 9)
        assert_comes_back(write_recording(folder, "scan", records, 5, ScanX=6, ScanY=4), scan_of(4, 6))

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
    def test_a_hdr_as_windows_saves_it(self, folder, encoding):
        source = write_scan(folder)
        source.write_bytes(("Note:\t5 µm\r\n" + source.read_bytes().decode()).encode(encoding))
        assert_comes_back(source.rename(folder / "scan.HDR"), scan_of(4, 6))

    def test_watch_waits_for_the_last_file(self, folder, tmp_path):
        write_scan(folder)
        last = (folder / "scan5.mib").rename(tmp_path / "scan5.mib")
        outcomes, stop = [], threading.Event()

        def log(outcome):
            outcomes.append(outcome)
            if last.exists():
                last.rename(folder / last.name)
            else:
                stop.set()

        (deadline := threading.Timer(20, stop.set)).start()
        qem_dask.watch(folder, tmp_path / "out", settle=0.05, patience=0.1, log=log, stop=stop)
        deadline.cancel()
        assert_names(outcomes[0].error, "scan5.mib")
        assert_restores(outcomes[1].output, folder, tmp_path / "back")


class TestTiming:
    @pytest.mark.parametrize(("first", "column"), [(False, 8), (True, 0)])
    @pytest.mark.parametrize("settings", [{}, {"ScanX": 8, "ScanY": 8}, {"ScanX": 9, "ScanY": 8}])
    def test_flyback_frames_are_kept_and_named(self, folder, first, column, settings):
        source = write_timed(folder, in_rows(*[9] * 8, first=first), 16, **settings)
        report = assert_comes_back(source, scan_of(8, 9))
        assert report.calibration == {"dwell_time_us": 250}
        assert_names(report.warnings[0], "8", f"column {column}")

    @pytest.mark.parametrize(("first", "column"), [(False, 8), (True, 0)])
    def test_flyback_frames_are_left_out_of_images(self, folder, first, column):
        report = qem_dask.convert(write_timed(folder, in_rows(*[9] * 8, first=first)))
        expected = scan_of(8, 9)
        totals, is_flyback = expected.sum(axis=(2, 3)), np.arange(9) == column
        scan = qem_dask.open(report.output, keep_hot_pixels=True)
        assert np.array_equal(scan.virtual_image(np.ones((4, 8), bool)), np.where(is_flyback, 0, totals))
        seen = []
        mapped = scan.map(lambda frames: seen.append(len(frames)) or frames.sum(axis=(1, 2)))
        assert np.array_equal(mapped, np.where(is_flyback, 0, totals))
        assert sum(seen) == (~np.broadcast_to(is_flyback, totals.shape)).sum()
        assert np.allclose(scan.mean_pattern(), expected[:, ~is_flyback].mean(axis=(0, 1)))
        assert (np.isnan(scan.center_of_mass()) == is_flyback).all()
        assert (np.isnan(scan.integrated_dpc()) == is_flyback).all()
        cropped = scan.derive(crop=np.s_[2:, ::-2]).virtual_image(np.ones((4, 8), bool))
        assert np.array_equal(cropped, np.where(is_flyback, 0, totals)[2:, ::-2])

    def test_hand_offs_blank_flyback_frames(self, folder):
        copy = qem_dask.convert(write_timed(folder, in_rows(*[9] * 8))).output
        scan = qem_dask.open(copy, keep_hot_pixels=True)
        blanked = scan_of(8, 9) * (np.arange(9) != 8)[:, None, None]
        for fill, expected in (("zero", blanked), ("median", blanked), (None, scan_of(8, 9))):
            assert np.array_equal(scan.to_dask((3, 4, 2, 8), fill=fill).compute(), expected)
            for positions, frames in scan.batches(7, shuffle=True, fill=fill):
                assert np.array_equal(frames, expected[tuple(positions.T)])
        totals = scan.to_dask().sum(axis=(2, 3)).compute()
        assert np.array_equal(totals, scan.virtual_image(np.ones((4, 8), bool)))
        assert np.array_equal(scan.derive(crop=np.s_[2:, ::-2]).to_dask().compute(), blanked[2:, ::-2])
        assert np.array_equal(qem_dask.file_reader(copy, keep_hot_pixels=True)[0]["data"], blanked)
        assert np.array_equal(scan[...], scan_of(8, 9))

    @pytest.mark.parametrize(
        ("first", "crop", "column"),
        [(False, np.s_[:, :], 8), (True, np.s_[:, :], 0), (False, np.s_[2:, ::-2, 1:], 0)],
    )
    def test_export_names_flyback_columns_and_the_crop_without_them(self, folder, first, crop, column):
        copy = qem_dask.convert(write_timed(folder, in_rows(*[9] * 8, first=first))).output
        report = qem_dask.export(copy, folder / "all.npy", crop=crop)
        assert np.array_equal(np.load(report.output), scan_of(8, 9)[crop])
        assert report.flyback_columns == (column,)
        assert_names(str(report), f"column {column}", f"--crop {report.crop_without_flyback}")
        cropped = qem_dask.export(copy, folder / "cropped.npy", crop=report.crop_without_flyback)
        assert np.array_equal(np.load(cropped.output), np.delete(scan_of(8, 9)[crop], column, axis=1))
        assert (cropped.flyback_columns, cropped.crop_without_flyback) == ((), None)

    @pytest.mark.parametrize("columns", [(13, 14, 15), (0, 1), (0, 15)])
    @pytest.mark.parametrize("has_shape", [False, True])
    def test_several_flyback_frames_in_each_row(self, folder, columns, has_shape):
        is_flyback = np.isin(np.arange(16), columns)
        settings = {"ScanX": 16 - len(columns), "ScanY": 4} if has_shape else {}
        source = write_timed(folder, np.tile(np.where(is_flyback, 3000, 250), 4), **settings)
        report = assert_comes_back(source, scan_of(4, 16))
        assert_names(report.warnings[0], 4 * len(columns), *columns)
        assert (np.isnan(qem_dask.open(report.output).center_of_mass()) == is_flyback).all()

    @pytest.mark.parametrize(
        "row", [[250] * 7 + [3000] * 2, [3000] * 2 + [250] * 7, [3000, *[250] * 7, 3000]]
    )
    def test_strays_before_rows_with_two_flyback_frames(self, folder, row):
        source = write_timed(folder, [250] * 3 + row * 6)
        with raises_naming(SourceError, "--skip-frames 3"):
            qem_dask.open(source)
        assert_comes_back(source, scan_of(6, 9, 3), skip_frames=3)

    @pytest.mark.parametrize(
        ("rows", "columns", "lacking", "settings"),
        [
            (8, [8], 1, {}),
            (8, [8], 1, {"ScanX": 8, "ScanY": 8}),
            (8, [8], 1, {"ScanX": 9, "ScanY": 8, "per_file": 16}),
            (8, [8], 1, {"ScanX": 8, "ScanY": 8, "planned": 72}),
            (8, [8], 1, {"planned": 0}),
            (3, [8], 1, {"ScanX": 8, "ScanY": 3}),
            (8, [6, 7, 8], 3, {"ScanX": 6, "ScanY": 8}),
            (8, [6, 7, 8], 1, {}),
            (3, [6, 7, 8], 1, {}),
            (8, [0, 8], 1, {"ScanX": 7, "ScanY": 8}),
        ],
    )
    def test_the_last_row_needs_no_flyback(self, folder, rows, columns, lacking, settings):
        is_flyback = np.isin(np.arange(9), columns)
        source = write_timed(folder, np.tile(np.where(is_flyback, 3000, 250), rows)[:-lacking], **settings)
        expected = scan_of(rows, 9).copy()
        expected[-1, -lacking:] = 0
        report = assert_comes_back(source, expected)
        assert report.verified
        assert report.complete
        assert (np.isnan(qem_dask.open(report.output).center_of_mass()) == is_flyback).all()

    def test_raw_mode_with_strays_and_no_last_flyback(self, folder):
        records = records_of(FRAMES[:56], [250] * 3 + in_rows(*[9] * 6)[:-1], raw=True)
        expected = scan_of(6, 9, 3).copy()
        expected[-1, -1] = 0
        assert_comes_back(write_recording(folder, "scan", records), expected, skip_frames=3)

    def test_a_series_needs_no_last_flyback(self, folder, tmp_path):
        source = write_timed(folder, in_rows(*[9] * 8)[:-1], ScanX=8, ScanY=4)
        (tmp_path / "out").mkdir()
        with pytest.warns(qem_dask.QemWarning):
            report = qem_dask.convert(source, tmp_path / "out", verify=True)
        assert report.complete
        series = qem_dask.open(tmp_path / "out")
        assert np.array_equal(series[1][:, :8], scan_of(4, 9, 36)[:, :8])
        assert (np.isnan(series.center_of_mass()) == (np.arange(9) == 8)).all()
        assert_restores(report.outputs[0], folder, tmp_path / "back")

    @pytest.mark.parametrize(
        ("rows", "width", "settings", "options"),
        [
            (3, 1, {}, {}),
            (2, 1, {"ScanX": 6, "ScanY": 2, "per_file": 5}, {}),
            (2, 2, {}, {"scan_shape": "2x8"}),
            (3, 1, {"ScanX": 7, "ScanY": 3, "planned": 63}, {}),
        ],
    )
    def test_every_scan_of_a_series_may_lack_its_last_flyback(self, folder, rows, width, settings, options):
        exposures = (([250] * 6 + [3000] * width) * rows)[:-width]
        source, frames = write_timed(folder, exposures * 3, **settings), len(exposures)
        with pytest.warns(qem_dask.QemWarning):
            report = qem_dask.convert(source, via_hdf5=True, **options)
        assert (report.verified, report.complete, len(report.parts)) == (True, True, 3)
        for index, path in enumerate(report.outputs):
            expected = np.pad(FRAMES[index * frames :][:frames], ((0, width), (0, 0), (0, 0)))
            scan = qem_dask.open(path)
            assert np.array_equal(scan[...], scan_of(rows, 6 + width, frames=expected))
            assert (np.isnan(scan.center_of_mass()) == (np.arange(6 + width) >= 6)).all()
            seconds = qem_dask.info(path)["series"]["value"]
            assert seconds == pytest.approx(index * sum(exposures) / 1e6, abs=1e-6)
        assert_restores(report.outputs[0], folder, folder.with_name("back"))

    def test_an_aborted_series_of_scans_that_lack_their_last_flyback(self, folder):
        source = write_timed(folder, (in_rows(7, 7, 7)[:-1] * 3)[:50], planned=60, ScanX=6, ScanY=3)
        with pytest.raises(IncompleteSourceError):
            qem_dask.convert(source)
        with pytest.warns(qem_dask.QemWarning):
            report = qem_dask.convert(source, allow_incomplete=True, verify=True)
        assert (report.verified, report.complete, len(report.parts)) == (True, False, 3)
        assert np.array_equal(qem_dask.open(report.outputs[2])[...], scan_of(1, 7, 40))

    @pytest.mark.parametrize(("width", "lacking"), [(1, 1), (2, 0), (2, 2)])
    def test_a_scan_of_two_rows(self, folder, width, lacking):
        exposures = ([250] * 6 + [3000] * width) * 2
        source = write_timed(folder, exposures[: len(exposures) - lacking], ScanX=6, ScanY=2)
        expected = scan_of(2, 6 + width).copy()
        expected[-1, 6 + width - lacking :] = 0
        report = assert_comes_back(source, expected)
        assert (np.isnan(qem_dask.open(report.output).center_of_mass()) == (np.arange(6 + width) >= 6)).all()

    @pytest.mark.parametrize(("width", "scans"), [(2, 1), (1, 2), (1, 3)])
    def test_the_advice_for_two_rows_without_a_shape_or_a_last_flyback_works(self, folder, width, scans):
        source = write_timed(folder, ([250] * 6 + [3000] * width + [250] * 6) * scans)
        with raises_naming(SourceError, f"--scan-shape 2x{6 + width}"):
            qem_dask.convert(source)
        with pytest.warns(qem_dask.QemWarning):
            report = qem_dask.convert(source, scan_shape=(2, 6 + width))
        assert len(report.outputs) == scans
        last = qem_dask.open(report.outputs[-1])
        assert np.array_equal(last[1, :6], FRAMES[: scans * (12 + width)][-6:])

    def test_one_long_frame_in_the_middle_is_no_flyback(self, folder):
        assert_comes_back(
            write_timed(folder, [250] * 12 + [3000] + [250] * 12, ScanX=5, ScanY=5), scan_of(5, 5)
        )

    def test_a_given_shape_may_take_the_frames_without_a_last_flyback(self, folder):
        assert_comes_back(write_timed(folder, in_rows(*[9] * 8)[:-1]), scan_of(1, 71), scan_shape="1x71")

    @pytest.mark.parametrize(("frames", "first"), [(70, False), (62, False), (71, True)])
    def test_a_recording_that_lacks_a_scan_position_is_incomplete(self, folder, frames, first):
        source = write_timed(folder, in_rows(*[9] * 8, first=first)[:frames], planned=72)
        with pytest.raises(IncompleteSourceError):
            qem_dask.convert(source)

    def test_rows_that_do_not_fill_a_square_count(self, folder):
        report = assert_comes_back(write_timed(folder, in_rows(*[9] * 8)[:64]), scan_of(7, 9))
        assert_names(report.warnings[0], "1 frame", "restore")

    def test_flyback_frames_that_the_hdr_contradicts(self, folder):
        source = write_timed(folder, in_rows(*[9] * 8)[:64], ScanX=8, ScanY=8)
        with raises_naming(SourceError, "--scan-shape 7x9", "--scan-shape 8x8"):
            qem_dask.open(source)
        assert_converts(source, scan_of(8, 8), scan_shape="8x8")
        assert_comes_back(source, scan_of(7, 9), scan_shape="7x9")

    def test_rows_of_unequal_length_are_no_square(self, folder):
        with raises_naming(SourceError, "7", "--scan-shape 1x64"):
            qem_dask.open(write_timed(folder, in_rows(7, 7, 7, 7, 7, 7, 6, 7, 9)))

    def test_two_counters_in_turn_are_no_series(self, folder):
        records = records_of(FRAMES[:48])
        records[1::2] = [each.replace(b",0,0,0,3RX", b",1,0,0,3RX") for each in records[1::2]]
        source = write_recording(folder, "scan", records, planned=24, ScanX=6, ScanY=4)
        for shape in (None, "4x6"):
            with raises_naming(SourceError, "4x12"):
                qem_dask.convert(source, scan_shape=shape)
        assert_comes_back(source, scan_of(4, 12), scan_shape="4x12")

    def test_an_aborted_scan(self, folder):
        source = write_timed(folder, in_rows(*[9] * 8)[:40], planned=72)
        with raises_naming(IncompleteSourceError, "8x9", "--allow-incomplete"):
            qem_dask.open(source)
        assert qem_dask.open(source, allow_incomplete=True).shape[:2] == (4, 9)

    @pytest.mark.parametrize("jitter", [0, 3])
    def test_pauses_beside_a_longer_one(self, folder, jitter):
        pauses = np.random.default_rng(0).integers(jitter + 1, size=72)
        pauses[11::12] += 90
        pauses[40] += 10**6
        source = write_recording(folder, "scan", records_of(FRAMES, pauses=pauses))
        facts = qem_dask.info(source)
        assert (facts["shape"][:2], facts["scan_shape_from"], facts["warnings"]) == (
            [6, 12],
            "timestamps",
            [],
        )

    def test_rows_longer_than_ten_thousand_frames(self, folder):
        pauses = np.arange(20_002) == 10_000
        source = write_recording(folder, "scan", records_of(counts_of(20_002, 6, (1, 2)), 9, 50 * pauses))
        assert qem_dask.info(source)["shape"][:2] == [2, 10_001]

    def test_headers_of_early_software(self, folder):
        records = records_of(FRAMES, in_rows(*[9] * 8, first=True))
        records = [re.sub(rb"MQ1A.*?ns,12,", lambda found: bytes(len(found[0])), each) for each in records]
        report = assert_comes_back(write_recording(folder, "scan", records), scan_of(8, 9))
        assert report.calibration == {"dwell_time_us": 250}


class TestStrays:
    @pytest.mark.parametrize("per_file", [None, 2])
    @pytest.mark.parametrize(("strays", "first"), [((3, 4), False), ((4, 5), False), ((2,), True)])
    def test_strays_are_counted_skipped_and_restored(self, folder, per_file, strays, first):
        source, count = write_timed(folder, in_rows(*strays, *[9] * 6, first=first), per_file), sum(strays)
        for skipped in (0, count + 2):
            with raises_naming(SourceError, "9", f"--skip-frames {count}"):
                qem_dask.convert(source, skip_frames=skipped)
        assert_comes_back(source, scan_of(6, 9, count), skip_frames=count)

    @pytest.mark.parametrize("scans", [1, 2])
    def test_strays_that_do_not_fit_the_header_keep_the_source(self, folder, monkeypatch, scans):
        faults.swap(monkeypatch.setattr, "largest remainder", 2**20 + 1000)
        source = write_scan(folder, per_file=None, frames=FRAMES[: 3 + 24 * scans])
        report = qem_dask.convert(source, skip_frames=3, delete_source=True, patience=0)
        assert (report.verified, report.complete, report.deleted) == (True, False, ())
        assert folder / "scan.mib" in report.must_keep
        assert not qem_dask.verify(report.output, source).complete
        with raises_naming(UsageError, report.output, "scan.mib", ".npy"):
            qem_dask.restore(report.output, folder.with_name("back"))

    def test_strays_push_the_last_row_off_the_end(self, folder):
        assert_comes_back(write_scan(folder), scan_of(3, 6, 2), skip_frames=2)

    def test_a_few_frames_more_than_the_hdr_says(self, folder):
        source = write_scan(folder, frames=FRAMES[:26])
        with raises_naming(SourceError, "--skip-frames 2", "--scan-shape 4x6"):
            qem_dask.open(source)
        assert_converts(source, scan_of(4, 6, 2), skip_frames=2)
        assert_comes_back(source, scan_of(4, 6), scan_shape="4x6")

    @pytest.mark.parametrize("options", [{"skip_frames": 2}, {"scan_shape": "4x6"}])
    def test_a_few_frames_more_than_a_series_has(self, folder, options):
        source = write_scan(folder, frames=FRAMES[:50])
        with raises_naming(SourceError, "--skip-frames 2", "--scan-shape 4x6"):
            qem_dask.convert(source)
        report = qem_dask.convert(source, verify=True, **options)
        expected = scan_of(8, 6, options.get("skip_frames", 0))
        assert np.array_equal(np.concatenate([qem_dask.open(each)[...] for each in report.outputs]), expected)
        assert_restores(report.output, folder, folder.with_name("back"))

    def test_without_timing(self, folder):
        source = write_recording(folder, "scan", records_of(FRAMES[:27]))
        assert_comes_back(source, scan_of(4, 6, 3), skip_frames=3, scan_shape="4x6")

    def test_in_a_folder_only_a_scan_with_strays_loses_them(self, folder):
        write_timed(folder, in_rows(3, 4, *[9] * 6))
        write_scan(folder, "whole")
        np.save(folder / "array.npy", scan_of(4, 6, frames=counts_of(24, detector=(8, 8))))
        assert_names(qem_dask.convert(folder, dry=True).failures[0].error, "--skip-frames 7")
        batch = qem_dask.convert(folder, skip_frames=7)
        shapes = {each.output.name: each.shape[:2] for each in batch.reports}
        assert shapes == {"array.qem": (4, 6), "scan.qem": (6, 9), "whole.qem": (4, 6)}
        assert [each.verified for each in qem_dask.convert(folder, verify=True).reports] == [True] * 3

    @pytest.mark.parametrize(
        ("skipped", "kind"), [(-1, UsageError), (1.5, UsageError), (24, SourceError), (10**30, SourceError)]
    )
    def test_a_number_that_cannot_be_skipped(self, folder, skipped, kind):
        with raises_naming(kind, "--skip-frames"):
            qem_dask.convert(write_scan(folder), skip_frames=skipped)

    def test_other_formats_refuse_it(self):
        with raises_naming(UsageError, "--skip-frames 8"):
            qem_dask.convert(FRAMES, dry=True, skip_frames=8)
