"""Validating folders and parity, and the archive's commands."""

import re
import shutil

import faults
import pytest
from command_line import run, run_json
from damage import overwrite, parity_of
from messages import assert_names, raises_naming
from qem_files import flip_bit, rehash, split

import qem_dask
from qem_dask import DamagedFileError


def test_all_damage_is_named_by_scan_position(scan):
    flip_bit(scan, 5000)
    flip_bit(scan, -1)
    lost = ["(0, 0)", "(15, 63)", "(32, 0)", "(47, 63)", "2,048", "3,072"]
    with raises_naming(DamagedFileError, *lost, "repair", "--salvage"):
        qem_dask.validate(scan)


@pytest.mark.parametrize("place", [0, 40, 119, 120, 9000, -200, -130, -1, "cut", "longer"])
def test_any_damage_to_parity_is_noticed(protected, place):
    parity = parity_of(protected)
    if isinstance(place, int):
        flip_bit(parity, place)
    else:
        parity.write_bytes(parity.read_bytes()[:-1] if place == "cut" else parity.read_bytes() * 2)
    with raises_naming(DamagedFileError, parity, "damaged", "protect"):
        qem_dask.validate(protected)
    assert qem_dask.protect(protected).written
    assert qem_dask.validate(protected).protected


def test_one_line_scrubs_a_tree(scan, tmp_path):
    names = ["bare", "damaged", "gone", "intact", "stale"]
    (folder := tmp_path / "archive/2026/01").mkdir(parents=True)
    _, damaged, gone, _, stale = paths = [shutil.copy(scan, folder / f"{name}.qem") for name in names]
    assert run_json("protect", tmp_path / "archive")["failures"] == []
    parity_of(paths[0]).unlink()
    overwrite(damaged, 5000, 100)
    gone.unlink()
    qem_dask.amend(scan, note="other")
    shutil.copy(scan, stale)
    (folder / "._intact.qem").write_text("macOS")
    (folder / "new.qem.partial-0123456789abcdef").write_text("under way")

    report = qem_dask.validate(tmp_path / "archive")
    assert [(each.path.stem, each.protected) for each in report.reports] == [
        ("bare", False),
        ("intact", True),
    ]
    assert [each.source for each in report.failures] == [damaged, gone, stale]
    for failure, cause in zip(report.failures, ("(15, 63)", "missing", parity_of(stale)), strict=True):
        assert_names(failure.error, cause)
    assert_names(report.failures[2].error.replace("stale.qem", ""), "stale")
    result = run("validate", *folder.glob("intact*"), tmp_path / "archive", status=1)
    assert result.stderr.count("Error: ") == 3
    files, failed, without_parity, *_ = re.findall(r"\d+", result.stdout.splitlines()[-1])
    assert (files, failed, without_parity) == ("5", "3", "1")

    assert run_json("repair", damaged)["positions_repaired"] == [[[0, 0], [15, 63]]]
    run("protect", folder, status=1)
    parity_of(gone).unlink()
    assert run("validate", folder).stderr == ""


def test_only_what_was_verified_and_is_unchanged_goes_undecoded(scan, counts):
    verified = qem_dask.convert(counts, scan.with_name("verified.qem"), verify=True).output
    assert [each.counts_decoded for each in qem_dask.validate(scan.parent).reports] == [counts.size, 0]
    assert qem_dask.validate(verified).counts_decoded == counts.size
    header, body = split(verified)
    body[100] ^= 1
    rehash(scan, header, body)
    flip_bit(verified, -1)
    first, last = qem_dask.validate(scan.parent).failures
    assert_names(first.error, scan, "(0, 0)")
    assert_names(last.error, verified, "(47, 63)")


def test_a_folder_without_files_is_no_success(tmp_path):
    assert str(tmp_path) in run("validate", tmp_path, status=1).stderr
    assert [each.source for each in qem_dask.validate(tmp_path).failures] == [tmp_path]


def test_a_scrub_reads_the_disk(protected, monkeypatch):
    dropped = faults.calls_to(monkeypatch.setattr, "drop cache")
    qem_dask.validate(protected.parent)
    assert len(dropped) == 2


def test_the_commands_take_their_flags(scan, whole):
    other = shutil.copy(scan, scan.with_name("other.qem"))
    overwrite(scan, 5000, 100)
    assert "--from" in run_json("repair", scan, status=1)["error"]
    saved = run_json("export", scan, scan.with_suffix(".npy"), "--salvage")
    assert saved["lost_positions"] == [[[0, 0], [7, 63]]]
    assert_names(run("repair", scan, "--from", other, "--from", other).stdout, "(0, 0)", "(15, 63)")
    assert scan.read_bytes() == whole
    amended = run_json("amend", scan, "--note", "a", "--note", "b", "--scan-shape", "64x48")
    assert (amended["notes"], amended["changes"]["scan_shape"]["now"]) == (["a", "b"], [64, 48])
    run("amend", scan, status=2)


@pytest.mark.parametrize("moment", ["scrub header", "scrub body", "scrub parity"])
def test_an_amendment_meanwhile_raises_no_alarm(protected, monkeypatch, moment):
    notes = ["Meanwhile " * 1000]

    def amend(_):
        qem_dask.amend(protected, note=notes.pop())

    qem_dask.verify(protected, qem_dask.open(protected)[...])
    faults.at(monkeypatch.setattr, moment, amend, is_after=moment == "scrub header")
    report = qem_dask.validate(protected.parent)
    assert (notes, report.failures, report.reports[0].protected) == ([], (), True)
