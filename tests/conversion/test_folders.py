"""Converting every acquisition below some folders."""

import json
import os
import re
import threading

import faults
import hdf5plugin
import numpy as np
import pytest
from acquisitions import cli, poisson, shard_of, write_acquisition
from command_line import run
from layouts import write_file
from qem_files import flip_bit
from systems import CAN_LINK, meets_a_hang

import qem_dask
from qem_dask import UsageError

NAMES = ["a", "monday/a", "monday/late/b"]


def counts(seed):
    return poisson((4, 8, 6, 6), seed=seed)


def write(root, name, data):
    return write_acquisition((root / name).parent, data, 20, stem=(root / name).name)


@pytest.fixture
def night(tmp_path):
    for seed, name in enumerate(NAMES):
        write(tmp_path / "night", name, counts(seed))
    return tmp_path / "night"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def files_below(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def printed(*words):
    return run(*words).stdout


def verdicts(batch):
    return [(report.status, report.verified) for report in batch.reports]


def test_the_tree_is_mirrored(night, out):
    (night / "._a_master.h5").write_bytes(b"left by macOS")
    (night / "notes.txt").write_text("a good night")
    batch = qem_dask.convert([night, night / "monday"], out, verify=True)
    assert (verdicts(batch), batch.failures) == ([("converted", True)] * 3, ())
    assert files_below(out) == [f"{name}.qem" for name in NAMES]
    for seed, name in enumerate(NAMES):
        assert np.array_equal(qem_dask.open(out / f"{name}.qem")[...], counts(seed))


def test_without_out_each_file_goes_beside_its_source_and_a_dry_run_makes_nothing(night, out):
    assert verdicts(qem_dask.convert(night, out, dry=True)) == [("dry", False)] * 3
    assert not out.exists()
    qem_dask.convert(night)
    assert [name for name in files_below(night) if ".qem" in name] == [f"{name}.qem" for name in NAMES]


def test_one_file_is_encoded_while_another_is_published(night, out, monkeypatch):
    both = threading.Barrier(2, timeout=faults.DEADLINE)
    for skipped in (0, 1):
        faults.at(monkeypatch.setattr, "sync", lambda _: both.wait(), skipped=skipped)
    assert verdicts(qem_dask.convert(night / "monday", out)) == [("converted", False)] * 2


def test_bad_acquisitions_do_not_stop_the_rest(night, out):
    shard_of(write(night, "aborted", counts(5)), 2).unlink()
    write(night, "orphan", counts(6)).unlink()
    (night / "broken_master.h5").write_bytes(b"not HDF5")
    links = {"dangling": "nowhere", "loop": "loop_master.h5"} if CAN_LINK else {}
    for name, target in links.items():
        (night / f"{name}_master.h5").symlink_to(target)
    batch = qem_dask.convert([night, night / "missing"], out)
    assert files_below(out) == [f"{name}.qem" for name in NAMES]
    errors = {failure.source.name.split("_")[0]: failure.error for failure in batch.failures}
    assert sorted(errors) == ["aborted", "broken", *links, "missing", "orphan"]
    assert all(name in error for name, error in errors.items()), errors
    assert not [error for error in errors.values() if re.search(r"\b[A-Z]\w*Error\b", error)]  # Python's own
    assert "master" in errors["orphan"]


def test_a_second_run_skips_what_is_done_or_verifies_it(night, out):
    qem_dask.convert(night, out)
    (out / "a.qem").unlink()
    kept = (out / "monday/a.qem").stat()
    assert verdicts(qem_dask.convert(night, out)) == [("converted", False), *[("existing", False)] * 2]
    assert verdicts(qem_dask.convert(night, out, scan_shape=(4, 8))) == [("existing", False)] * 3
    assert verdicts(qem_dask.convert(night, out, verify=True)) == [("existing", True)] * 3
    assert (out / "monday/a.qem").stat().st_mtime_ns == kept.st_mtime_ns
    assert verdicts(qem_dask.convert(night, out, verify=True)) == [("existing", False)] * 3
    assert files_below(out) == [f"{name}.qem{ending}" for name in NAMES for ending in ("", ".verified")]


def test_a_source_that_was_only_copied_is_verified_instead_of_trusted(night, out):
    qem_dask.convert(night, out)
    os.utime(night / "a_data_000001.h5", (1, 1))
    assert verdicts(qem_dask.convert(night, out)) == [("existing", True), *[("existing", False)] * 2]
    assert verdicts(qem_dask.convert(night, out)) == [("existing", False)] * 3


@pytest.mark.parametrize("change", ["cut in its body", "truncated output", "flipped bit"])
def test_a_damaged_output_is_flagged_and_kept(night, out, change):
    qem_dask.convert(night, out)
    if change == "cut in its body":
        os.truncate(out / "a.qem", (out / "a.qem").stat().st_size - 10)
    elif change == "truncated output":
        os.truncate(out / "a.qem", 100)
    else:
        flip_bit(out / "a.qem", -10)
    stale = (out / "a.qem").read_bytes()
    batch = qem_dask.convert(night, out, verify=change == "flipped bit")
    (failure,) = batch.failures
    assert (failure.output, len(batch.reports)) == (out / "a.qem", 2)
    assert "--overwrite" in failure.error
    assert (out / "a.qem").read_bytes() == stale
    assert verdicts(qem_dask.convert(night, out, overwrite=True, verify=True)) == [("converted", True)] * 3
    assert files_below(out) == ["a.qem", "a~2.qem", *(f"{name}.qem" for name in NAMES[1:])]
    assert (out / "a~2.qem").read_bytes() == stale


def test_an_output_made_with_another_scan_shape_does_not_pass_for_done(tmp_path, out):
    night = write(tmp_path / "night", "a", counts(0).reshape(32, 6, 6)).parent
    qem_dask.convert(night, out, scan_shape=(4, 8))
    (failure,) = qem_dask.convert(night, out, scan_shape=(8, 4)).failures
    assert (failure.output, "4x8" in failure.error, "8x4" in failure.error) == (out / "a.qem", True, True)


@pytest.mark.parametrize("given", ["folder", "files"])
def test_a_shape_and_axes_go_only_to_scans_that_record_none(tmp_path, out, given):
    night = tmp_path / "night"
    files = [write(night, "bare", counts(0).reshape(32, 6, 6)), write(night, "recorded", counts(1))]
    options = {"scan_shape": "2x16", "delete_source": True, "patience": 0}
    batch = qem_dask.convert(night if given == "folder" else files, out, **options)
    assert [(each.shape[:2], bool(each.deleted)) for each in batch.reports] == [
        ((2, 16), True),
        ((4, 8), True),
    ]


def test_an_error_is_not_judged_by_its_words(tmp_path):
    (folder := tmp_path / "truncated_octahedra").mkdir()
    np.save(folder / "image.npy", counts(0)[0, 0])
    (failure,) = qem_dask.convert([folder / "image.npy"]).failures
    assert not failure.still_being_written


@pytest.mark.parametrize("name", ["a", "A"])
def test_two_sources_that_would_share_an_output_are_both_refused(night, out, tmp_path, name):
    other = write(tmp_path / "day", name, counts(7))
    batch = qem_dask.convert([night, other.parent], out, overwrite=True)
    assert [failure.source for failure in batch.failures] == [night / "a_master.h5", other]
    assert all("--keep-folder-names" in failure.error for failure in batch.failures)
    assert files_below(out) == [f"{name}.qem" for name in NAMES[1:]]


def test_an_empty_folder_fails_and_out_must_be_a_folder(night, out, tmp_path):
    out.mkdir()
    (failure,) = qem_dask.convert(out).failures
    assert (failure.source, str(out) in failure.error) == (out, True)
    with pytest.raises(UsageError, match=r"all\.qem.*--out"):
        qem_dask.convert(night, tmp_path / "all.qem")


@pytest.mark.slow
def test_the_command_ends_with_a_table_or_json_and_fails_if_any_did(night, out):
    (night / "broken_master.h5").write_bytes(b"not HDF5")
    result = cli("convert", night, "--out", out, "--verify")
    _, *rows, total = result.stdout.split("\n\n")[0].splitlines()
    assert (result.returncode, total.split()[0]) == (1, "4")
    assert [row.endswith("%  converted, verified, complete") for row in rows] == [True, False, True, True]
    assert rows[1].rsplit(maxsplit=1) == [str(night / "broken_master.h5"), "FAILED"]
    assert "Traceback" not in result.stderr

    (night / "broken_master.h5").unlink()
    result = cli("convert", night, "--out", out, "--json")
    batch = json.loads(result.stdout)
    assert (result.returncode, batch["failures"]) == (0, [])
    assert [(each["status"], each["output_bytes"]) for each in batch["reports"]] == [
        ("existing", (out / f"{name}.qem").stat().st_size) for name in NAMES
    ]


def test_a_guessed_scan_shape_is_in_the_verdict(tmp_path):
    write(tmp_path, "guessed", counts(0).reshape(32, 6, 6)[:25])
    write(tmp_path, "recorded", counts(0))
    for _ in ("converted", "skipped"):
        guessed, recorded = printed("convert", tmp_path).splitlines()[1:3]
        assert ("5x5 GUESSED" in guessed, "GUESSED" in recorded) == (True, False)
    assert [each.scan_shape_guessed for each in qem_dask.convert(tmp_path).reports] == [True, False]


def test_a_second_run_says_which_options_it_did_not_apply(night, out):
    options = {"codec": "compact", "voltage_kv": 80, "source_hashes": True}
    qem_dask.convert(night, out)
    storing, calibration = qem_dask.convert(night, out, **options).reports[0].warnings
    assert re.findall(r"--[a-z-]+", storing) == ["--codec", "--source-hashes", "--overwrite"]
    assert "amend" in calibration
    qem_dask.convert(night, out, overwrite=True, **options)
    assert not qem_dask.convert(night, out, **options).reports[0].warnings


def test_a_folder_shows_exact_dry_sizes_and_each_profile(tmp_path):
    masters = [write_acquisition(tmp_path, counts(seed), stem=f"scan{seed}") for seed in range(2)]
    table = printed("convert", tmp_path, "--dry", "--profile")
    for master in masters:
        assert f" {qem_dask.convert(master).output_bytes:,} " in table
        assert "encode" in table.partition(f"{master}:\n")[2]


def test_files_that_look_like_scans_are_listed(night, out):
    write_file(night / "stack.h5", {"frames": counts(4)[0]})
    write_file(night / "image.h5", {"image": counts(4)[0, 0]})
    (night / "events.tpx3").write_bytes(b"TPX3")
    (night / "notes.txt").write_text("a good night")
    batch = qem_dask.convert(night, out)
    assert ([each.path.name for each in batch.passed_over], batch.failures) == (
        ["stack.h5", "events.tpx3"],
        (),
    )
    assert re.search("/frames.*8x6x6", batch.as_dict()["passed_over"][0]["reason"])
    table = printed("convert", night, "--out", out)
    assert [each.path for each in batch.passed_over if str(each.path) not in table] == []
    named = qem_dask.convert([night, night / "stack.h5"], out / "named")
    assert [each.path.name for each in named.passed_over] == ["events.tpx3"]


SABOTAGE = """
import os, h5py, psutil
def sabotaged(function, *cues):
    def call(self, *arguments, **options):
        name = str(arguments[0] if isinstance(self, h5py.File) else self.file.filename)
        while "hangs" in cues and "hangs" in name:
            pass
        if any(cue in name for cue in cues):
            os.abort()
        return function(self, *arguments, **options)
    return call
h5py.File.__init__ = sabotaged(h5py.File.__init__, "opens", "hangs")
h5py.Dataset.__getitem__ = sabotaged(h5py.Dataset.__getitem__, "decodes_data")
# Processor time passes six times as fast, so that the hang is found sooner.
cpu_times = psutil.Process.cpu_times
psutil.Process.cpu_times = lambda self: (times := cpu_times(self))._replace(user=6 * times.user)
"""


@pytest.mark.slow
@meets_a_hang
def test_a_library_that_crashes_or_hangs_costs_only_that_acquisition(night, out, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    write(night, "opens", counts(5))
    write(night / "monday", "hangs", counts(5))
    write_acquisition(night, counts(5), stem="decodes", chunks=(1, 6, 6), **hdf5plugin.Blosc())
    write_file(night / "opens too.h5", {"frames": counts(4)})
    batch = json.loads(cli("convert", night, "--out", out, "--verify", "--json").stdout)
    assert files_below(out) == [f"{name}.qem" for name in NAMES]
    failed = [night / f"{name}_master.h5" for name in ("decodes", "opens", "monday/hangs")]
    assert [each["source"] for each in batch["failures"]] == list(map(str, failed))
    assert all(
        each["source"] in each["error"] and "HDF5 library" in each["error"] for each in batch["failures"]
    )
    crashed = [each["path"] for each in batch["passed_over"] if "HDF5 library" in each["reason"]]
    assert crashed == [str(night / "opens too.h5")]
